// Package ping does the work of "lnet ping": series of pings to many targets, or
// along every path to each.
package ping

import (
	"context"
	"errors"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/exit"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/plan"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/rails"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/retransmit"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/targets"
	"github.com/lnetgo/lnetgo/internal/parallel"
	"github.com/lnetgo/lnetgo/internal/verbslist"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// Options say how to ping.
type Options struct {
	Node plan.Options
	// Count is the number of pings to each target; 0 is until the context ends.
	Count int
	// Parallel is the number of targets that are pinged at once.
	Parallel          int
	Interval, Timeout time.Duration
	// Size, unless it is zero, has each ping carry that many bytes there and back.
	Size int
	// AllPaths tries every local NI against every NI of each target.
	AllPaths bool
	// OneTry gives up on a target whose first ping fails, as suits a sweep.
	OneTry bool
	// Progress may be nil. It is not called with AllPaths.
	Progress Progress
}

type pinger struct {
	Options
	alone  bool // there is one series
	plan   *plan.Plan
	node   *transport.Node
	adding sync.Mutex // an NI to node
}

// Run returns a Result for each target. It fails only if no node can start.
func Run(ctx context.Context, o Options, all []targets.Target) ([]*Result, error) {
	p := &pinger{Options: o, alone: len(all) == 1 && !o.AllPaths}
	if atOnce := min(p.Parallel, p.batchSize()); p.Count == 0 && (p.AllPaths || len(all) > atOnce) {
		return nil, exit.Usagef("-c 0 never ends, so it cannot go with --all-paths or with more than the %d NIDs that are pinged at once", atOnce)
	}
	results := make([]*Result, len(all))
	for i, target := range all {
		results[i] = &Result{Series: Series{Path: rails.Path{Target: target.ProcessID}, Name: target.Name, progress: o.Progress}}
	}
	return results, p.sweep(ctx, results)
}

// batchSize is how many targets one node pings. A node keeps its connections, and
// its unanswered dials, until it closes, and a target that it then had no descriptor
// for would look dead.
func (p *pinger) batchSize() int {
	const most, spare = 4096, 32
	perTarget := 1 + 2*max(p.Node.ConnsPerPeer, 4)
	if p.AllPaths {
		perTarget *= 4
	}
	var limit syscall.Rlimit
	if syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit) != nil {
		return most
	}
	return min(max((int(min(limit.Cur, 1<<30))-spare)/perTarget, 1), most)
}

func (p *pinger) sweep(ctx context.Context, results []*Result) error {
	nids := make([]wire.NID, len(results))
	for i, r := range results {
		nids[i] = r.Target.NID
	}
	var err error
	if p.plan, err = plan.New(p.Node, nids...); errors.Is(err, rails.ErrNoIPRoute) {
		for _, r := range results {
			_, r.Err = p.plan.SourceFor(r.Target.NID)
		}
		return nil
	} else if err != nil {
		return err
	}
	for batch := range slices.Chunk(results, p.batchSize()) {
		if p.node, err = p.plan.Start(ctx); ctx.Err() != nil && err != nil {
			break
		} else if err != nil {
			return err
		}
		inParallel(ctx, p.Parallel, batch, func(r *Result) { p.pingTarget(ctx, r) })
		p.countTCP(batch)
		if p.node.Close(); ctx.Err() != nil {
			break
		}
	}
	return nil
}

func (p *pinger) pingTarget(ctx context.Context, r *Result) {
	if p.AllPaths {
		p.pingAllPaths(ctx, r)
		return
	}
	if p.plan.Chosen {
		r.Local, r.Err = p.plan.SourceFor(r.Target.NID)
	} else if sources := rails.Sources(p.node, r.Target.NID); len(sources) == 1 {
		r.Local = sources[0] // so that a failure can be traced from it
	}
	if r.Err == nil {
		p.ping(ctx, &r.Series)
	}
}

// inParallel calls do for each item, at most width at once, until ctx ends.
func inParallel[T any](ctx context.Context, width int, items []T, do func(T)) {
	parallel.Each(items, width, func(_ int, item T) {
		if ctx.Err() == nil {
			do(item)
		}
	})
}

// verbsOf returns the verbs of the local NIs that a path can leave by. Several differ
// only on a host with RDMA devices for some of its addresses.
func (p *pinger) verbsOf(path rails.Path) string {
	sources := []wire.NID{path.Local}
	if !path.Local.IsValid() {
		sources = rails.Sources(p.node, path.Target.NID)
	}
	var verbs string
	for _, ni := range p.node.Interfaces() {
		if slices.Contains(sources, ni.NID) {
			verbs = verbslist.Join(verbs, ni.Verbs)
		}
	}
	return verbs
}

// ping runs one series.
func (p *pinger) ping(ctx context.Context, s *Series) {
	if p.alone && s.Local.Net().Type() == wire.O2IB { // RDMA's counters are those of a whole port
		meter := retransmit.Start(p.node, s.Local, s.Target.NID)
		defer func() { s.Packets = meter.Counts() }()
	}
	s.Verbs = p.verbsOf(s.Path)
	for {
		next := time.After(p.Interval)
		answer, err := s.Measure(ctx, p.node, p.Timeout, s.connected)
		if err == nil && p.Size > 0 {
			answer.RoundTrip, err = p.echo(ctx, s, answer)
		}
		if ctx.Err() != nil {
			return
		}
		s.record(answer, err)
		if s.Sent == p.Count || s.Received == 0 && (p.OneTry || isFinal(err)) {
			return
		}
		select {
		case <-next:
		case <-ctx.Done():
			return
		}
	}
}

// isFinal reports a failure that another ping would only repeat.
func isFinal(err error) bool {
	return errors.Is(err, errNoEcho) || failureStatus(err) == lnd.Rejected || exit.Status(err) != exit.Failure
}
