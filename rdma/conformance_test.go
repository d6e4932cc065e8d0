package rdma

import (
	"net/netip"
	"testing"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
	"github.com/lnetgo/lnetgo/rdma/internal/verbstest"
	"github.com/lnetgo/lnetgo/wire"
)

// The NIDs of the tests, on a model and in a guest alike.
var (
	nidA = wire.MustParseNID("10.0.0.1@o2ib")
	nidB = wire.MustParseNID("10.0.0.2@o2ib")
	nidC = wire.MustParseNID("10.0.0.3@o2ib")

	suiteNIDs = []wire.NID{nidA, nidB, nidC}
)

// backendOn describes the driver on any verbs. newFabric is called for each
// subtest, and what it returns for each NI, which closes the Stack.
func backendOn(newFabric func(*testing.T) func(netip.Addr) (verbs.Stack, error), configure func(*Driver)) lndtest.Backend {
	return lndtest.Backend{NIDs: suiteNIDs, SurvivesGoexit: true, ReportsOpened: true, NewDriver: func(t *testing.T) lnd.Driver {
		d := &Driver{openStack: newFabric(t)}
		if configure != nil {
			configure(d)
		}
		return d
	}}
}

func TestConformance(t *testing.T) {
	for _, test := range []struct {
		name      string
		configure func(*Driver)
		memlock   int
	}{
		{"Default", nil, -1},
		{"FourDeepConnections", func(d *Driver) { d.ConnsPerPeer, d.QueueDepth = 4, 64 }, -1},
		{"LittleMemory", nil, 3584 << 10},
	} {
		t.Run(test.name, func(t *testing.T) {
			var fabric *verbstest.Fabric
			b := backendOn(func(t *testing.T) func(netip.Addr) (verbs.Stack, error) {
				fabric = verbstest.NewFabric(t)
				for _, nid := range suiteNIDs {
					fabric.Host(nid.Addr()).SetMemlock(test.memlock)
					if test.memlock >= 0 {
						fabric.Host(nid.Addr()).PinWindows()
					}
				}
				return fabric.Open
			}, test.configure)
			b.SetLink = func(_ *testing.T, nid wire.NID, up bool) { fabric.Host(nid.Addr()).SetPort(up) }
			b.SetCut = func(_ *testing.T, nid wire.NID, cut bool) { fabric.Host(nid.Addr()).SetCut(cut) }
			lndtest.Run(t, b)
		})
	}
}
