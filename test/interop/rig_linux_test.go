package interop

import (
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest"
)

// The first release with IPv6, and with a file system in memory.
const modern vmtest.Release = "2.17.0"

// timeout is for an emulated kernel on a busy machine, in seconds.
const timeout = 120

// bootKernel starts kernel LNet in a guest whose interfaces are yet to be plugged in.
func bootKernel(t *testing.T, lab *nstest.Lab, name string, r vmtest.Release, options vmtest.ModuleOptions) *vmtest.Kernel {
	t.Helper()
	return vmtest.BootDebug(t, lab, name).LoadLNet(t, r, options)
}

// A peer is how lnetctl describes another node.
type peer struct {
	Primary   string   `yaml:"primary nid"`
	MultiRail bool     `yaml:"Multi-Rail"`
	Spaced    []peerNI `yaml:"peer ni"`
	Joined    []peerNI `yaml:"peer_ni"` // ping and discover, from 2.17
}

type peerNI struct {
	NID        string
	Statistics struct {
		Sent     int `yaml:"send_count"`
		Received int `yaml:"recv_count"`
	}
}

func (p peer) nis() []peerNI { return slices.Concat(p.Spaced, p.Joined) }

func (p peer) nids() (nids []string) {
	for _, ni := range p.nis() {
		nids = append(nids, ni.NID)
	}
	return nids
}

// ask runs an lnetctl command that describes one peer.
func ask(t *testing.T, k *vmtest.Kernel, words string) peer {
	t.Helper()
	out := k.Lnetctl(t, words)
	var sections map[string][]peer
	err := yaml.Unmarshal([]byte(out), &sections)
	peers := sections[strings.Fields(words)[0]]
	if err != nil || len(peers) != 1 {
		t.Fatalf("lnetctl %s: %v\n%s", words, err, out)
	}
	return peers[0]
}

func sameNIDs(t *testing.T, what string, got []string, want ...string) {
	t.Helper()
	if !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(want))) {
		t.Errorf("%s lists %v, want %v", what, got, want)
	}
}
