package ping

import (
	"context"
	"fmt"
	"slices"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/rails"
	"github.com/lnetgo/lnetgo/wire"
)

// pingAllPaths pings the target from each local NI, and then the other NIDs that
// it lists.
func (p *pinger) pingAllPaths(ctx context.Context, r *Result) {
	try := func(ids ...wire.ProcessID) {
		var fresh []*Series
		for _, id := range ids {
			fresh = append(fresh, p.pathsTo(ctx, id)...)
		}
		inParallel(ctx, p.Parallel, fresh, func(s *Series) {
			if s.Err == nil {
				p.ping(ctx, s)
			}
		})
		for _, s := range fresh {
			r.merge(s)
		}
		r.Paths = append(r.Paths, fresh...)
	}
	try(r.Target)
	try(rails.Others(p.node, r.Target, r.Answer.NIs)...)
}

// pathsTo returns a series for each local NI and gateway that lead to target or, if
// none does, one without a source that says why.
func (p *pinger) pathsTo(ctx context.Context, target wire.ProcessID) (paths []*Series) {
	why := fmt.Errorf("no local NI or route leads to %s", target.NID.Net())
	if p.plan.Chosen {
		if err := p.addSourceFor(ctx, target.NID); err != nil {
			why = err
		}
	}
	for _, path := range rails.PathsTo(p.node, target) {
		for _, path := range path.ThroughEachGateway(p.node) {
			paths = append(paths, &Series{Path: path})
		}
	}
	if len(paths) == 0 {
		return []*Series{{Path: rails.Path{Target: target}, Err: why}}
	}
	return paths
}

func (p *pinger) addSourceFor(ctx context.Context, target wire.NID) error {
	p.adding.Lock()
	defer p.adding.Unlock()
	source, err := p.plan.SourceFor(target)
	if err != nil || !source.IsValid() || slices.Contains(p.node.NIDs(), source) {
		return err
	}
	ni, err := p.plan.NewInterface(source)
	if err != nil {
		return err
	}
	return p.node.AddInterface(ctx, ni)
}
