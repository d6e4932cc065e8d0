// Package benchnode starts the nodes at the two ends of a benchmark.
package benchnode

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/bench"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/plan"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// Workers has a node for each worker. The same one may repeat.
type Workers []*transport.Node

// Start gives each worker a node. A full node, or an o2ib NID, has one owner, so there
// they share a node that has a connection for each.
func Start(ctx context.Context, p *plan.Plan, count int) (workers Workers, err error) {
	isRDMA := func(ni transport.Interface) bool { return ni.NID.Net().Type() == wire.O2IB }
	shared := p.Listen || slices.ContainsFunc(p.Interfaces, isRDMA)
	if shared && count > 1 {
		p.TCP.ConnsPerPeer = cmp.Or(p.TCP.ConnsPerPeer, count)
		p.RDMA.ConnsPerPeer = cmp.Or(p.RDMA.ConnsPerPeer, count)
	}
	for len(workers) < count {
		node, err := p.Start(ctx)
		if err != nil {
			workers.Close()
			return nil, err
		}
		if shared {
			return slices.Repeat(Workers{node}, count), nil
		}
		workers = append(workers, node)
	}
	return workers, nil
}

// Run measures spec, with the counters of the RDMA ports in use.
func (w Workers) Run(ctx context.Context, spec bench.Spec) ([]bench.Result, error) {
	spec.Ports = portReader(w[0].NIDs())
	return bench.Run(ctx, spec, w...)
}

// Close closes the nodes.
func (w Workers) Close() {
	for _, node := range w {
		node.Close()
	}
}

// AddRails asks the targets for their NIDs, and plans a local NI for each that this host
// has a route to.
func AddRails(ctx context.Context, p *plan.Plan, targets []wire.NID, timeout time.Duration) error {
	scout, err := p.Start(ctx)
	if err != nil {
		return err
	}
	defer scout.Close()
	for _, target := range targets {
		ctx, cancel := context.WithTimeout(ctx, timeout)
		info, err := scout.Ping(ctx, target)
		cancel()
		if err != nil {
			return err
		}
		for _, ni := range info.NIs {
			if source, err := p.SourceFor(ni.NID); err == nil {
				if err := p.AddNIDs(source); err != nil {
					return err
				}
			}
		}
	}
	return nil
}
