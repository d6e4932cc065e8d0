package main

import (
	"context"
	"errors"
	"slices"
	"sync"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/rails"
	"github.com/lnetgo/lnetgo/wire"
)

// batchSize is how many targets one node pings. A node keeps its connections, and
// its unanswered dials, until it closes, and a target that it then had no descriptor
// for would look dead.
func (p *pingCommand) batchSize() int {
	const most, spare = 4096, 32
	perTarget := 1 + 2*max(p.connsPerPeer, 4)
	if p.allPaths {
		perTarget *= 4
	}
	var limit syscall.Rlimit
	if syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit) != nil {
		return most
	}
	return min(max((int(min(limit.Cur, 1<<30))-spare)/perTarget, 1), most)
}

// sweep fills in the results. It fails only if no node can start.
func (p *pingCommand) sweep(cmd *cobra.Command, results []*pingResult) error {
	nids := make([]wire.NID, len(results))
	for i, r := range results {
		nids[i] = r.target.NID
	}
	var err error
	if p.plan, err = p.nodeFlags.plan(cmd, nids...); errors.Is(err, rails.ErrNoIPRoute) {
		for _, r := range results {
			_, r.err = p.plan.sourceFor(r.target.NID)
		}
		return nil
	} else if err != nil {
		return err
	}
	ctx := cmd.Context()
	for batch := range slices.Chunk(results, p.batchSize()) {
		if p.node, err = p.plan.start(ctx); ctx.Err() != nil && err != nil {
			break
		} else if err != nil {
			return err
		}
		inParallel(ctx, p.parallel, batch, func(r *pingResult) { p.pingTarget(ctx, r) })
		if p.node.Close(); ctx.Err() != nil {
			break
		}
	}
	return nil
}

func (p *pingCommand) pingTarget(ctx context.Context, r *pingResult) {
	if p.allPaths {
		p.pingAllPaths(ctx, r)
		return
	}
	if p.plan.chosen {
		r.source, r.err = p.plan.sourceFor(r.target.NID)
	} else if sources := rails.Sources(p.node, r.target.NID); len(sources) == 1 {
		r.source = sources[0] // so that a failure can be traced from it
	}
	if r.err == nil {
		p.ping(ctx, &r.series)
	}
}

// inParallel calls do for each item, at most width at once, until ctx ends.
func inParallel[T any](ctx context.Context, width int, items []T, do func(T)) {
	var wg sync.WaitGroup
	slots := make(chan struct{}, width)
	for _, item := range items {
		if slots <- struct{}{}; ctx.Err() != nil {
			break
		}
		wg.Go(func() {
			do(item)
			<-slots
		})
	}
	wg.Wait()
}
