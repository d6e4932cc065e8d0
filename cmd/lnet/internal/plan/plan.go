// Package plan works out a node from a command's flags, the site's files and this
// host, and starts it.
package plan

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/exit"
	"github.com/lnetgo/lnetgo/config"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// Options are what the user has said of a node. A zero value leaves the choice to
// the files, and then to the defaults.
type Options struct {
	// Listen gives the node PID 12345 and the port. Otherwise it has a PID of its own
	// and no listener, so that it disturbs no other LNet on the host.
	Listen bool

	NIDs     []wire.NID
	Networks string
	// Files are those of --config.
	Files  []config.File
	Routes []transport.Route

	// NoKernel keeps a node that does not listen, and has no Files, from taking the
	// routes and ports of this host's kernel LNet.
	NoKernel bool
	// KernelTimeout bounds the wait for lnetctl, where that must be asked [3 s].
	KernelTimeout time.Duration

	Port, BulkPort       int
	Accept               tcp.AcceptPolicy
	Allow                wire.NIDList
	ConnsPerPeer         int
	Credits, PeerCredits int
	// Own holds values for config.Settings.Set, such as the limits.
	Own []config.Setting

	Logger *slog.Logger
	// Warn is told of NIs that are left out. With Listen or Verbose, it also gets the
	// files' warnings.
	Warn    func(string)
	Verbose bool
}

// Plan is a node that has yet to start. A command may still change it.
type Plan struct {
	transport.Config
	config.Drivers
	// Serve holds the files' flags for "lnet serve".
	Serve []config.Setting
	// Positions says where the files have each setting.
	Positions config.Positions
	// NewCredits and NewPeerCredits are for NIs that are added later.
	NewCredits, NewPeerCredits int

	options *Options
	// Chosen reports that the user named no NI, so that IP routing picks them.
	Chosen bool
	// spare lists the NIs of --config that a one-shot command can do without.
	spare []wire.NID
}

// Start runs the node. It falls back on the NIs that the targets need: on a host with
// a live mount, the kernel has the o2ib NIDs of the site's file.
func (p *Plan) Start(ctx context.Context) (*transport.Node, error) {
	node, err := transport.New(ctx, p.Config)
	if exit.Status(err) != exit.Host || len(p.spare) == 0 {
		return node, err
	}
	p.Interfaces = slices.DeleteFunc(p.Interfaces, func(ni transport.Interface) bool { return slices.Contains(p.spare, ni.NID) })
	p.Routes = slices.DeleteFunc(p.Routes, func(r transport.Route) bool {
		return slices.ContainsFunc(p.spare, func(nid wire.NID) bool { return nid.Net() == r.Gateway.Net() })
	})
	node, again := transport.New(ctx, p.Config)
	if again == nil {
		p.options.Warn(fmt.Sprintf("going on without %s: %v", JoinNIDs(p.spare), err))
	}
	p.spare = nil
	return node, again
}

// spareNIs returns the NIs whose kind of network leads to none of the targets.
func (p *Plan) spareNIs(targets []wire.NID) (spare []wire.NID) {
	needed := map[wire.NetType]bool{}
	for _, target := range targets {
		net := target.Net()
		if i := slices.IndexFunc(p.Routes, func(r transport.Route) bool { return r.Net == net }); i >= 0 {
			net = p.Routes[i].Gateway.Net()
		}
		needed[net.Type()] = true
	}
	for _, ni := range p.Interfaces {
		if !needed[ni.NID.Net().Type()] {
			spare = append(spare, ni.NID)
		}
	}
	if len(spare) == len(p.Interfaces) {
		return nil
	}
	return spare
}

// New plans a node that is fit to reach the targets. Options override the files.
func New(options Options, targets ...wire.NID) (*Plan, error) {
	o := &options
	settings, err := o.settings(o.followKernel(targets))
	if err != nil {
		return nil, err
	}
	if err := settings.CheckMatched(); err != nil && o.Listen {
		return nil, err
	}
	p := &Plan{options: o, Serve: settings.Serve, Positions: settings.Positions(), NewCredits: o.Credits, NewPeerCredits: o.PeerCredits, Chosen: len(settings.NIs) == 0}
	routes := o.Routes
	if p.Chosen {
		p.Routes = slices.Concat(o.Routes, settings.Routes)
		nids, err := p.chooseNIDs(targets)
		if err != nil {
			return p, err
		}
		settings.NIs = withNIDs(nil, nids)
		if len(targets) > 0 { // a route that no target takes would need an NI of its own
			routes = slices.DeleteFunc(slices.Clone(routes), func(r transport.Route) bool {
				return !slices.ContainsFunc(nids, func(nid wire.NID) bool { return nid.Net() == r.Gateway.Net() })
			})
		}
	}
	if p.Config, p.Drivers, err = settings.NodeConfig(); err != nil {
		return nil, err
	}
	p.Routes = overrideRoutes(p.Routes, routes)
	if !p.Chosen && len(o.NIDs) == 0 && o.Networks == "" {
		p.spare = p.spareNIs(targets)
	}
	p.applyOptions()
	return p, nil
}

// overrideRoutes puts routes in place of the old ones to the same networks.
func overrideRoutes(old, routes []transport.Route) []transport.Route {
	return append(slices.DeleteFunc(slices.Clone(old), func(old transport.Route) bool {
		return slices.ContainsFunc(routes, func(r transport.Route) bool { return r.Net == old.Net })
	}), routes...)
}

// settings reads --config, or else takes file, and puts the NIs of --networks and --nid
// in place of its own.
func (o *Options) settings(file *config.Settings) (*config.Settings, error) {
	for _, nid := range o.NIDs {
		if err := checkNet(nid.Net()); err != nil {
			return nil, err
		}
	}
	named := new(config.Settings)
	if len(o.Files) > 0 || o.Networks != "" {
		host, err := config.LocalHost()
		if err != nil {
			return nil, exit.With(exit.Host, err)
		}
		if len(o.Files) > 0 {
			file, err = config.Parse(host, o.Files...)
		}
		if o.Networks != "" && err == nil {
			named, err = config.ParseNetworks(o.Networks, host)
		}
		if err != nil {
			return nil, exit.With(exit.Usage, err)
		}
	}
	if o.Listen || o.Verbose {
		for _, warning := range slices.Concat(file.Warnings, named.Warnings) {
			o.Warn(warning.String())
		}
	}
	nis := withNIDs(named.NIs, o.NIDs)
	for i := range nis {
		if j := slices.IndexFunc(file.NIs, func(ni config.NI) bool { return ni.Net == nis[i].Net }); j >= 0 {
			nis[i].Tunables = file.NIs[j].Tunables
		}
	}
	if len(nis) > 0 {
		file.NIs = nis
	}
	for _, s := range o.Own {
		if err := file.Set(s.Name, s.Value); err != nil {
			return nil, exit.With(exit.Usage, err)
		}
	}
	return file, nil
}

// withNIDs adds the NIDs that nis lack.
func withNIDs(nis []config.NI, nids []wire.NID) []config.NI {
	for _, nid := range nids {
		if !slices.ContainsFunc(nis, func(ni config.NI) bool { return ni.NID == nid }) {
			nis = append(nis, config.NI{Net: nid.Net(), NID: nid})
		}
	}
	return nis
}

func checkNet(net wire.Net) error {
	if t := net.Type(); t != wire.TCP && t != wire.O2IB {
		return fmt.Errorf("%w: the network %s is neither tcp nor o2ib", errors.ErrUnsupported, net)
	}
	return nil
}

func (p *Plan) applyOptions() {
	o, t, r := p.options, p.TCP, p.RDMA
	p.Listen, p.Logger = o.Listen, o.Logger
	p.Forward = p.Forward && p.Listen
	if !o.Allow.IsEmpty() {
		p.Allow = o.Allow
	}
	if o.Port != 0 || o.BulkPort != 0 { // --port alone means one port
		t.BulkPort = o.BulkPort
	}
	t.Port, r.Port = cmp.Or(o.Port, t.Port), cmp.Or(o.Port, r.Port)
	t.ConnsPerPeer, r.ConnsPerPeer = cmp.Or(o.ConnsPerPeer, t.ConnsPerPeer), cmp.Or(o.ConnsPerPeer, r.ConnsPerPeer)
	if o.PeerCredits > 0 { // on o2ib it is also the queue depth, as in a kernel
		r.QueueDepth = min(max(o.PeerCredits, 8), 255)
	}
	t.Accept = cmp.Or(o.Accept, t.Accept)
	for i := range p.Interfaces {
		ni := &p.Interfaces[i]
		ni.Credits, ni.PeerCredits = cmp.Or(o.Credits, ni.Credits), cmp.Or(o.PeerCredits, ni.PeerCredits)
	}
}

// AddNIDs adds those that are not local NIs yet.
func (p *Plan) AddNIDs(nids ...wire.NID) error {
	for _, nid := range nids {
		if slices.ContainsFunc(p.Interfaces, func(ni transport.Interface) bool { return ni.NID == nid }) {
			continue
		}
		ni, err := p.NewInterface(nid)
		if err != nil {
			return err
		}
		p.Interfaces = append(p.Interfaces, ni)
	}
	return nil
}

// NewInterface describes one more local NI.
func (p *Plan) NewInterface(nid wire.NID) (transport.Interface, error) {
	ni := transport.Interface{NID: nid, Driver: p.For(nid.Net()), Credits: p.NewCredits, PeerCredits: p.NewPeerCredits}
	return ni, checkNet(nid.Net())
}

// JoinNIDs writes NIDs with commas, as lnetctl takes them.
func JoinNIDs(nids []wire.NID) string {
	texts := make([]string, len(nids))
	for i, nid := range nids {
		texts[i] = nid.String()
	}
	return strings.Join(texts, ",")
}
