package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/lnetgo/lnetgo/bench"
	"github.com/lnetgo/lnetgo/internal/escape"
	"github.com/lnetgo/lnetgo/wire"
)

// Leader is rank 0, with every other rank joined.
type Leader struct {
	job   *Job
	links []*link // by rank; nil for 0
	nids  []wire.NID
}

// Lead waits for the other ranks. Its own node has nid.
func Lead(ctx context.Context, job *Job, nid wire.NID) (*Leader, error) {
	listener, err := net.Listen("tcp", ":"+strconv.Itoa(job.Port+1))
	if err != nil {
		return nil, fmt.Errorf("%w; choose another --port", err)
	}
	ctx, cancel := context.WithTimeout(ctx, JoinTimeout)
	defer cancel()
	context.AfterFunc(ctx, func() { listener.Close() })

	l := &Leader{job: job, links: make([]*link, len(job.Hosts)), nids: make([]wire.NID, len(job.Hosts))}
	l.nids[0] = nid
	var mu sync.Mutex
	var greeting sync.WaitGroup
	for {
		conn, err := listener.Accept()
		if err != nil {
			break
		}
		greeting.Go(func() {
			keep := context.AfterFunc(ctx, func() { conn.Close() })
			rank := newLink(conn)
			hello, err := rank.receive()
			mu.Lock()
			defer mu.Unlock()
			if err != nil || !l.admits(rank, hello) || !keep() {
				conn.Close()
				return
			}
			l.links[hello.Rank], l.nids[hello.Rank] = rank, hello.NID
			if len(l.missing()) == 0 {
				cancel()
			}
		})
	}
	cancel()
	greeting.Wait()
	if missing := l.missing(); len(missing) > 0 {
		l.Close()
		return nil, fmt.Errorf("no rank joined from %s; check that they can reach %s", strings.Join(missing, ", "), job.LeaderAddress(context.WithoutCancel(ctx)))
	}
	return l, nil
}

func (l *Leader) admits(rank *link, hello note) bool {
	if hello.Job == l.job.ID && hello.Version != protocolVersion {
		_ = rank.send(note{Error: "the ranks run different releases of lnet"}) // a courtesy
		return false
	}
	return hello.Job == l.job.ID && hello.Rank > 0 && hello.Rank < len(l.links) && l.links[hello.Rank] == nil && hello.NID.IsValid()
}

func (l *Leader) missing() (hosts []string) {
	for rank, nid := range l.nids {
		if !nid.IsValid() {
			hosts = append(hosts, l.job.Hosts[rank])
		}
	}
	return hosts
}

// Close lets the other ranks exit.
func (l *Leader) Close() {
	for _, rank := range l.links {
		if rank != nil {
			_ = rank.send(note{End: true}) // one that has gone needs no telling
			rank.conn.Close()
		}
	}
}

// Measure runs the spec at that index of every rank's list. Each rank loads the
// next, in a ring, so that a slow node shows in two pairs and can be told from its
// partners. With allPairs, further rounds have each load every other.
func (l *Leader) Measure(ctx context.Context, index int, spec bench.Spec, allPairs bool, run Runner) ([]bench.Result, error) {
	var rounds [][]bench.Result
	var err error
	for step := 1; step < len(l.nids) && err == nil && (step == 1 || allPairs); step++ {
		var results []bench.Result
		if results, err = l.round(ctx, index, spec, step, run); len(results) > 0 {
			rounds = append(rounds, results)
		}
	}
	results := combine(rounds, bench.Chain)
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

func (l *Leader) round(ctx context.Context, index int, spec bench.Spec, step int, run Runner) ([]bench.Result, error) {
	outcomes := make([]note, len(l.nids))
	live := liveSum{ranks: len(l.nids), report: spec.Progress, sums: make(map[liveKey]*liveEntry)}
	var all sync.WaitGroup
	for rank := range l.nids {
		target := l.nids[(rank+step)%len(l.nids)]
		seen := make(map[bench.Op]int)
		take := func(n note) {
			if n.Sample == nil {
				outcomes[rank] = n
				return
			}
			seen[n.SampleOp]++
			live.add(liveKey{n.SampleOp, seen[n.SampleOp]}, *n.Sample)
		}
		all.Go(func() {
			if rank == 0 {
				perform(ctx, spec, target, run, take)
			} else if err := l.links[rank].order(ctx, note{Spec: index, Target: target}, spec, take); err != nil {
				take(note{Error: "it has gone: " + err.Error()})
			}
		})
	}
	all.Wait()

	var parts [][]bench.Result
	var lost []bench.Pair
	var errs []error
	for rank, outcome := range outcomes {
		parts = append(parts, outcome.Results)
		if outcome.Error != "" {
			errs = append(errs, fmt.Errorf("rank %d on %s: %s", rank, l.job.Hosts[rank], escape.Line(outcome.Error)))
		}
		if len(outcome.Results) == 0 {
			lost = append(lost, bench.Pair{From: l.nids[rank], To: l.nids[(rank+step)%len(l.nids)], Error: outcome.Error})
		}
	}
	results := combine(parts, func(alike []bench.Result) bench.Result {
		alike[0].Pairs = slices.Concat(alike[0].Pairs, lost)
		return bench.Merge(alike)
	})
	return results, cmp.Or(ctx.Err(), errors.Join(errs...))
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
	if sum.ranks++; sum.ranks == l.ranks {
		delete(l.sums, key)
		if l.report != nil {
			l.report(sum.Sample)
		}
	}
}
