package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/lnetgo/lnetgo/bench"
	"github.com/lnetgo/lnetgo/internal/escape"
	"github.com/lnetgo/lnetgo/wire"
)

func (l *Leader) blame(rank int, cause string) error {
	return fmt.Errorf("rank %d on %s: %s", rank, l.job.Hosts[rank], escape.Line(cause))
}

// Measure runs the spec at that index of every rank's list. Each rank loads the
// next, in a ring, so that a slow node shows in two pairs and can be told from its
// partners. With allPairs, further rounds have each load every other. A rank that fails
// makes the result partial, and the others go on.
func (l *Leader) Measure(ctx context.Context, index int, spec bench.Spec, allPairs bool, run Runner) ([]bench.Result, error) {
	var rounds [][]bench.Result
	ring, failures := l.Present(), make([]string, len(l.nids))
	for step := 1; step < len(ring) && ctx.Err() == nil && (step == 1 || allPairs); step++ {
		if results := l.round(ctx, index, spec, ring, step, run, failures); len(results) > 0 {
			rounds = append(rounds, results)
		}
	}
	var errs []error
	for rank, failure := range failures {
		if l.absent[rank] != nil {
			failure = l.absent[rank].Error()
		}
		if failure != "" {
			errs = append(errs, l.blame(rank, failure))
		}
	}
	results, err := combine(rounds, bench.Chain), cmp.Or(ctx.Err(), errors.Join(errs...))
	for i := range results {
		if r := &results[i]; err != nil {
			r.Partial, r.Error = true, cmp.Or(r.Error, err.Error())
		}
	}
	return results, err
}

// combine joins the first results of all lists, then the second of a duplex run.
func combine(lists [][]bench.Result, join func([]bench.Result) bench.Result) (joined []bench.Result) {
	for i := 0; ; i++ {
		var alike []bench.Result
		for _, list := range lists {
			if i < len(list) {
				alike = append(alike, list[i])
			}
		}
		if len(alike) == 0 {
			return joined
		}
		joined = append(joined, join(alike))
	}
}

// round has each rank of the ring load the one that many steps on. It enters the first failure
// of each rank.
func (l *Leader) round(ctx context.Context, index int, spec bench.Spec, ring []int, step int, run Runner, failures []string) []bench.Result {
	targets := make(map[int]wire.NID)
	for i, rank := range ring {
		if target := ring[(i+step)%len(ring)]; l.absent[rank] == nil && l.absent[target] == nil {
			targets[rank] = l.nids[target]
		}
	}
	outcomes := make([]note, len(l.nids))
	live := liveSum{ranks: len(targets), report: spec.Progress, sums: make(map[liveKey]*liveEntry)}
	var all sync.WaitGroup
	for rank, target := range targets {
		seen := make(map[bench.Op]int)
		take := func(n note) {
			if n.Sample != nil {
				seen[n.SampleOp]++
				live.add(liveKey{n.SampleOp, seen[n.SampleOp]}, *n.Sample)
			} else if outcomes[rank] = n; len(seen) == 0 {
				live.leave()
			}
		}
		all.Go(func() {
			if rank == 0 {
				perform(ctx, spec, target, run, take)
			} else if err := l.links[rank].order(ctx, note{Spec: index, Target: target}, spec, take); err != nil {
				l.absent[rank] = fmt.Errorf("it has gone: %w", err)
				take(note{Error: l.absent[rank].Error()})
			}
		})
	}
	all.Wait()

	var parts [][]bench.Result
	var lost []bench.Pair
	for rank, outcome := range outcomes {
		parts, failures[rank] = append(parts, outcome.Results), cmp.Or(failures[rank], outcome.Error)
		if target, took := targets[rank]; took && len(outcome.Results) == 0 {
			lost = append(lost, bench.Pair{From: l.nids[rank], To: target, Error: outcome.Error})
		}
	}
	return combine(parts, func(alike []bench.Result) bench.Result {
		alike[0].Pairs = slices.Concat(alike[0].Pairs, lost)
		return bench.Merge(alike)
	})
}

// order has a rank run one round, and passes on what it reports.
func (l *link) order(ctx context.Context, order note, spec bench.Spec, take func(note)) error {
	if err := l.send(order); err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { _ = l.send(note{Stop: true}) })() // a failure shows in receive
	// A working rank reports every second, except while it connects, warms up or drains.
	patience := spec.Warmup + 4*max(spec.Timeout, 5*time.Second)
	for {
		if err := l.conn.SetReadDeadline(time.Now().Add(patience)); err != nil {
			return err
		}
		n, err := l.receive()
		if err != nil {
			return err
		}
		if take(n); n.Sample == nil {
			return nil
		}
	}
}

// liveSum adds up the ranks' samples of each second.
type liveSum struct {
	ranks  int
	report func(bench.Sample)
	mu     sync.Mutex
	sums   map[liveKey]*liveEntry
}

type liveKey struct {
	op     bench.Op
	second int
}

type liveEntry struct {
	bench.Sample
	ranks int
}

// leave stops waiting for a rank that has failed before its first sample.
func (l *liveSum) leave() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.ranks--
}

func (l *liveSum) add(key liveKey, s bench.Sample) {
	l.mu.Lock()
	defer l.mu.Unlock()
	sum := l.sums[key]
	if sum == nil {
		sum = &liveEntry{Sample: bench.Sample{Op: key.op, Seconds: s.Seconds}}
		l.sums[key] = sum
	}
	sum.BytesPerSecond += s.BytesPerSecond
	sum.MessagesPerSecond += s.MessagesPerSecond
	sum.P50, sum.P99 = max(sum.P50, s.P50), max(sum.P99, s.P99)
	if sum.ranks++; sum.ranks >= l.ranks {
		delete(l.sums, key)
		if l.report != nil {
			l.report(sum.Sample)
		}
	}
}
