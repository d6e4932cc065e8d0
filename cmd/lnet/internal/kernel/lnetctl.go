package kernel

import (
	"context"
	"os"
	"os/exec"

	"go.yaml.in/yaml/v3"

	"github.com/lnetgo/lnetgo/config"
	"github.com/lnetgo/lnetgo/wire"
)

// lnetctl returns a command of that tool, which knows each release's ioctls and netlink messages.
func lnetctl(ctx context.Context, words ...string) *exec.Cmd {
	path, err := exec.LookPath("lnetctl")
	if err != nil {
		path = "/usr/sbin/lnetctl"
	}
	return exec.CommandContext(ctx, path, words...)
}

// show runs a show command, and decodes what it prints.
func show(ctx context.Context, into any, words ...string) error {
	out, err := lnetctl(ctx, words...).Output()
	if err != nil {
		return err
	}
	return yaml.Unmarshal(out, into)
}

// askLnetctl adds the NIs and routes to s, where debugfs is locked down or not mounted.
func (k *LNet) askLnetctl(ctx context.Context, s *config.Settings) State {
	var shown struct {
		Net []struct {
			NIs []struct{ NID string } `yaml:"local NI(s)"`
		}
		Route []shownRoute
	}
	if os.Geteuid() != 0 {
		return Unreadable
	}
	// Some releases fail if LNet is stopped, or if there is no route.
	netErr, routeErr := show(ctx, &shown, "net", "show"), show(ctx, &shown, "route", "show", "-v")
	for _, err := range []error{netErr, routeErr} {
		if _, ran := err.(*exec.ExitError); err != nil && (!ran || ctx.Err() != nil) {
			return Unreadable
		}
	}
	if len(shown.Net) == 0 {
		return Stopped
	}
	for _, net := range shown.Net {
		for _, ni := range net.NIs {
			if nid, err := wire.ParseNID(ni.NID); err == nil && nid != wire.LoopbackNID() {
				s.NIs = append(s.NIs, config.NI{Net: nid.Net(), NID: nid})
			}
		}
	}
	for _, route := range shown.Route {
		k.addRoute(s, route)
	}
	return Running
}

// MaxHealth is the health of a peer NI with no recent failure.
const MaxHealth = 1000

// A PeerNI is the kernel's record of one NI of a peer.
type PeerNI struct {
	NID    wire.NID
	Health int
}

// Peer returns the NIs of the peer that has nid, or nil if the kernel has not met it.
// It fails if lnetctl cannot be run.
func Peer(ctx context.Context, nid wire.NID) (nis []PeerNI, _ error) {
	var shown struct {
		Peer []struct {
			NIs []struct {
				NID   string
				Stats struct {
					Health *int `yaml:"health value"`
				} `yaml:"health stats"`
			} `yaml:"peer ni"`
		}
	}
	err := show(ctx, &shown, "peer", "show", "--nid", nid.String(), "-v", "2")
	if _, ran := err.(*exec.ExitError); ran && ctx.Err() == nil {
		return nil, nil
	}
	for _, peer := range shown.Peer {
		for _, ni := range peer.NIs {
			if nid, err := wire.ParseNID(ni.NID); err == nil && ni.Stats.Health != nil {
				nis = append(nis, PeerNI{nid, *ni.Stats.Health})
			}
		}
	}
	return nis, err
}
