package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/bench/selftest"
	"github.com/lnetgo/lnetgo/internal/verbslist"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// Group is a measurement in which selftest nodes load each other, with this node
// as their console. Its Spec's Targets are the servers. The members count RPCs and
// nothing finer, so it has no Count, Rate, Duplex or choice of rail, and gives no
// latencies.
type Group struct {
	Spec
	Clients []wire.NID
	// Each Distribute clients use the next Span servers, as in lst [1 and 1].
	Distribute, Span int
}

func (g *Group) test() selftest.Test {
	return selftest.Test{
		Work: g.selftestWork(g.Op), Clients: g.Clients, Servers: g.Targets,
		Distribute: g.Distribute, Span: g.Span, Concurrency: g.Depth,
	}
}

// Validate reports why g cannot be run, wrapping ErrSpec.
func (g Group) Validate() error {
	g.Spec = g.withDefaults()
	g.Selftest = true
	test, one := g.test(), g.Spec
	one.Targets = g.Targets[:min(1, len(g.Targets))] // the depth is each member's, not this node's
	err := cmp.Or(test.Validate(), one.check(1))
	if g.Count > 0 || g.Rate > 0 || g.Duplex || g.OneRail || g.Source.IsValid() {
		err = errors.New("selftest members run for a time, one way, as fast as they can, on the rails they choose")
	}
	if err != nil {
		return fmt.Errorf("%w: %w", ErrSpec, err)
	}
	return nil
}

// RunGroup measures g. It returns results and errors as Run does, and always ends
// the session that it opened.
func RunGroup(ctx context.Context, g Group, console *transport.Node) (results []Result, err error) {
	if err := g.Validate(); err != nil {
		return nil, err
	}
	g.Spec = g.withDefaults()
	g.Selftest = true
	session, err := selftest.Open(ctx, console, nil, g.Timeout)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, session.Close()) }()
	m := groupMeter{Group: &g, session: session, tallies: make([]tally, len(g.Clients))}
	m.failed = session.Join(ctx, slices.Concat(g.Clients, g.Targets))
	if ctx.Err() != nil || !m.anyPairWorks() {
		return nil, cmp.Or(ctx.Err(), joinFailures(m.failed))
	}
	test := g.test()
	m.absent, test.Absent = maps.Clone(m.failed), m.failed
	if err := session.Add(ctx, test); err != nil {
		return nil, err
	}
	if err = session.Run(ctx); err == nil {
		if err = cmp.Or(m.measure(ctx), joinFailures(m.failed)); m.readings > 0 {
			result, failedRPCs := m.result()
			for _, ni := range console.Interfaces() { // The console's own verbs carry none of the load.
				result.Verbs = verbslist.Join(result.Verbs, verbslist.OfPeers(ni.Counters))
			}
			err = result.cutShort(cmp.Or(err, failedRPCs))
			results = []Result{result}
		}
	}
	stop := session.Stop
	if slices.ContainsFunc(g.Targets, func(nid wire.NID) bool { return m.failed[nid] != nil && m.absent[nid] == nil }) {
		stop = session.Abort // the RPCs to that server would never finish
	}
	return results, cmp.Or(err, stop(context.WithoutCancel(ctx)))
}

type groupMeter struct {
	*Group
	session  *selftest.Session
	tallies  []tally
	readings int
	progress progress

	// failed has the members that have failed, and absent those of them that never began.
	failed, absent map[wire.NID]error
}

// A tally is one client's work, timed by its own clock.
type tally struct {
	last         selftest.Counters
	time         time.Duration
	rpcs, errors int64
}

func (m *groupMeter) anyPairWorks() bool {
	test := m.test()
	for i, client := range m.Clients {
		if m.failed[client] == nil && slices.ContainsFunc(test.ServersOf(i), func(nid wire.NID) bool { return m.failed[nid] == nil }) {
			return true
		}
	}
	return false
}

func (m *groupMeter) measure(ctx context.Context) error {
	if err := sleep(ctx, m.Warmup); err != nil {
		return err
	}
	if _, err := m.read(ctx); err != nil {
		return err
	}
	began := time.Now()
	for elapsed := time.Duration(0); elapsed < m.Time && m.anyPairWorks(); elapsed = time.Since(began) {
		if err := sleep(ctx, min(time.Second-elapsed%time.Second, m.Time-elapsed)); err != nil {
			return err
		}
		rate, err := m.read(ctx)
		if err != nil {
			return err
		}
		s := Sample{Op: m.Op, Seconds: time.Since(began).Seconds(), MessagesPerSecond: rate, BytesPerSecond: rate * float64(m.Size)}
		m.progress.addSlice(rate)
		m.progress.keep(s)
		if m.Progress != nil {
			m.Progress(s)
		}
	}
	return nil
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// read brings the tallies up to date, and returns the rate since the last reading.
// It asks the servers too, since one that dies shows in its clients only much later.
func (m *groupMeter) read(ctx context.Context) (rate float64, err error) {
	live := slices.DeleteFunc(slices.Concat(m.Clients, m.Targets), func(nid wire.NID) bool { return m.failed[nid] != nil })
	counters, _ := m.session.Counters(ctx, live) // those that are missing have failed
	if ctx.Err() != nil {
		return 0, ctx.Err()
	}
	for _, nid := range live {
		if _, answered := counters[nid]; !answered {
			m.failed[nid] = fmt.Errorf("%s gave no counters within %v: it has died or lost its session, or is too slow for this load", nid, m.Timeout)
		}
	}
	for i, client := range m.Clients {
		t := &m.tallies[i]
		now, answered := counters[client]
		if answered && m.readings > 0 {
			failed := int64(now.Errors - t.last.Errors)
			rpcs, length := max(0, int64(now.RPCsSent-t.last.RPCsSent)-failed), now.Running-t.last.Running
			t.rpcs, t.errors, t.time = t.rpcs+rpcs, t.errors+failed, t.time+length
			rate += perSecond(rpcs, length.Seconds())
		}
		t.last = now
	}
	m.readings++
	return rate, nil
}

// result returns the result, and why RPCs failed if any did.
func (m *groupMeter) result() (r Result, err error) {
	r, test := newResult(&m.Spec, m.Op, len(m.Clients)), m.test()
	r.Noise, r.Timeline = m.progress.noise(), m.progress.timeline
	for i, t := range m.tallies {
		client, rate, servers := m.Clients[i], perSecond(t.rpcs, t.time.Seconds()), test.ServersOf(i)
		r.Messages, r.Errors = r.Messages+t.rpcs, r.Errors+t.errors
		r.Seconds, r.MessagesPerSecond = max(r.Seconds, t.time.Seconds()), r.MessagesPerSecond+rate
		var failedRPCs error
		if t.errors > 0 {
			failedRPCs = fmt.Errorf("%s: %d selftest RPCs failed; its log says why", client, t.errors)
			err = cmp.Or(err, failedRPCs)
		}
		loaded := slices.DeleteFunc(slices.Clone(servers), func(nid wire.NID) bool { return m.absent[nid] != nil })
		for _, server := range servers {
			pair := r.pair(client, server, 0)
			if m.absent[server] == nil {
				pair = r.pair(client, server, rate/float64(len(loaded)))
				pair.Estimated = len(loaded) > 1
			}
			if failure := cmp.Or(m.failed[client], m.failed[server], failedRPCs); failure != nil {
				pair.Error = failure.Error()
			}
			r.Pairs = append(r.Pairs, pair)
		}
	}
	r.derive()
	return r, err
}
