package doctor

import (
	"context"
	"slices"

	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// startNode puts a node in place of the probes, for the stages that need more than
// pings. It resends nothing, and tells a kernel of no NID but the one that it sends from.
// It has the routes to the given networks, and to the target's.
func (e *exam) startNode(ctx context.Context, nets []wire.Net) (*transport.Node, error) {
	c := transport.Config{DisableDiscovery: true, RetryCount: transport.Off, Logger: e.Logger}
	for _, p := range e.probes {
		c.Interfaces = append(c.Interfaces, transport.Interface{NID: p.id.NID, Driver: e.driverFor(p.id.NID.Net())})
	}
	for _, r := range e.Routes {
		if (r.Net == e.Target.NID.Net() || slices.Contains(nets, r.Net)) && e.canRoute(r) && !slices.Contains(c.Routes, r) {
			c.Routes = append(c.Routes, r)
		}
	}
	e.closeProbes() // an address can have only one o2ib NI
	return transport.New(ctx, c)
}

func (e *exam) canRoute(r transport.Route) bool {
	return len(e.probesOn(r.Net)) == 0 && len(e.probesOn(r.Gateway.Net())) > 0
}
