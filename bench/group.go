package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/bench/selftest"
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
	session, err := selftest.Open(ctx, console, slices.Concat(g.Clients, g.Targets), g.Timeout)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, session.Close()) }()
	if err := session.Add(ctx, g.test()); err != nil {
		return nil, err
	}
	m := groupMeter{Group: &g, session: session, tallies: make([]tally, len(g.Clients))}
	if err = session.Run(ctx); err == nil {
		if err = m.measure(ctx); m.readings > 0 {
			result := m.result()
			err = result.cutShort(err)
			results = []Result{result}
		}
	}
	stop := session.Stop
	if m.serverSilent {
		stop = session.Abort
	}
	if stopErr := stop(context.WithoutCancel(ctx)); err == nil {
		err = stopErr
	}
	return results, err
}

type groupMeter struct {
	*Group
	session  *selftest.Session
	tallies  []tally
	readings int
	progress progress

	serverSilent bool
}

// A tally is one client's work, timed by its own clock.
type tally struct {
	last         selftest.Counters
	time         time.Duration
	rpcs, errors int64
	silent       bool
}

func (m *groupMeter) measure(ctx context.Context) error {
	if err := sleep(ctx, m.Warmup); err != nil {
		return err
	}
	if _, err := m.read(ctx); err != nil {
		return err
	}
	began := time.Now()
	for elapsed := time.Duration(0); elapsed < m.Time; elapsed = time.Since(began) {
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
	counters, err := m.session.Counters(ctx, slices.Concat(m.Clients, m.Targets))
	if ctx.Err() != nil {
		return 0, ctx.Err()
	}
	m.serverSilent = slices.ContainsFunc(m.Targets, func(server wire.NID) bool {
		_, answered := counters[server]
		return !answered
	})
	for i, client := range m.Clients {
		t := &m.tallies[i]
		now, answered := counters[client]
		if t.silent = !answered; t.silent {
			continue
		}
		if m.readings > 0 {
			failed := int64(now.Errors - t.last.Errors)
			rpcs, length := max(0, int64(now.RPCsSent-t.last.RPCsSent)-failed), now.Running-t.last.Running
			t.rpcs, t.errors, t.time = t.rpcs+rpcs, t.errors+failed, t.time+length
			rate += perSecond(rpcs, length.Seconds())
			if failed > 0 && err == nil {
				err = fmt.Errorf("%s: %d selftest RPCs failed; its log says why", client, failed)
			}
		}
		t.last = now
	}
	m.readings++
	return rate, err
}

func (m *groupMeter) result() Result {
	r, test := newResult(&m.Spec, m.Op, len(m.Clients)), m.test()
	r.Noise, r.Timeline = m.progress.noise(), m.progress.timeline
	for i, t := range m.tallies {
		rate, servers := perSecond(t.rpcs, t.time.Seconds()), test.ServersOf(i)
		r.Messages, r.Errors = r.Messages+t.rpcs, r.Errors+t.errors
		r.Seconds, r.MessagesPerSecond = max(r.Seconds, t.time.Seconds()), r.MessagesPerSecond+rate
		for _, server := range servers {
			pair := r.pair(m.Clients[i], server, rate/float64(len(servers)))
			pair.Estimated = len(servers) > 1
			if t.silent {
				pair.Error = "the client stopped answering"
			}
			r.Pairs = append(r.Pairs, pair)
		}
	}
	r.derive()
	return r
}
