package selftest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/lnetgo/lnetgo/bench/selftest/internal/srpc"
	"github.com/lnetgo/lnetgo/internal/parallel"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

const (
	askedAtOnce = 64
	pollEvery   = 50 * time.Millisecond
	forever     = ^uint32(0)
)

var (
	// ErrBusy means that a node is in someone else's session, which is left alone.
	ErrBusy = errors.New("busy with another selftest session")
	// ErrNotMember means that a node answers pings, but ignores or refuses this console.
	ErrNotMember = errors.New("not a selftest member")
)

// A Session holds a set of nodes for one console. Counters, Abandon and Token may be
// called at any time, and the other methods one at a time.
type Session struct {
	node    *transport.Node
	id      srpc.SessionID
	timeout time.Duration

	batch   uint64
	ran     bool       // the batch has been run, so Add begins the next
	clients []wire.NID // of the batch
	running bool

	mu      sync.Mutex
	claimed map[wire.NID]*claim // every node that may have heard MAKE_SESSION

	alive         context.Context
	stopKeepalive context.CancelFunc
	keepalive     sync.WaitGroup
}

// Open starts a session on each of the members, allowing each RPC the timeout. If
// that fails anywhere, or ctx ends, it leaves none of them in the session.
func Open(ctx context.Context, node *transport.Node, members []wire.NID, timeout time.Duration) (*Session, error) {
	self, err := nid64(node.ID().NID)
	if err != nil {
		return nil, err
	}
	s := &Session{node: node, id: srpc.NewLeasedSessionID(self), timeout: timeout, batch: 1, claimed: make(map[wire.NID]*claim)}
	s.alive, s.stopKeepalive = context.WithCancel(context.WithoutCancel(ctx))
	if err := cmp.Or(each(ctx, distinct(members), s.claim), ctx.Err()); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// Join adds members to the session, and returns why each that it could not add was left out.
func (s *Session) Join(ctx context.Context, members []wire.NID) map[wire.NID]error {
	failures := make(map[wire.NID]error)
	_ = each(ctx, distinct(members), func(ctx context.Context, nid wire.NID) error {
		if err := s.claim(ctx, nid); err != nil {
			s.mu.Lock()
			defer s.mu.Unlock()
			failures[nid] = describe(nid, err)
		}
		return nil
	})
	return failures
}

func describe(nid wire.NID, err error) error { return fmt.Errorf("selftest on %s: %w", nid, err) }

// Token identifies the session to [Member.SessionOf].
func (s *Session) Token() uint64 { return s.id.Stamp }

func distinct(nids []wire.NID) []wire.NID {
	return slices.Compact(slices.SortedFunc(slices.Values(nids), wire.NID.Compare))
}

// each runs one step on many nodes at once, and names those where it failed.
func each(ctx context.Context, nids []wire.NID, step func(context.Context, wire.NID) error) error {
	errs := make([]error, len(nids))
	parallel.Each(nids, askedAtOnce, func(i int, nid wire.NID) {
		if err := step(ctx, nid); err != nil {
			errs[i] = describe(nid, err)
		}
	})
	return errors.Join(errs...)
}

// on returns this console's side of the session on one member.
func (s *Session) on(nid wire.NID) remote {
	return remote{node: s.node, nid: nid, id: s.id, features: srpc.FeatureBulkLength, timeout: s.timeout}
}

func (s *Session) claim(ctx context.Context, nid wire.NID) error {
	if _, err := nid64(nid); err != nil {
		return err
	}
	r := s.on(nid)
	info, err := r.discover(ctx)
	if err != nil {
		return err
	}
	// Were this cut short, REMOVE_SESSION could overtake it on another rail.
	reply, err := r.ask(context.WithoutCancel(ctx), srpc.Message{Service: srpc.MakeSession, Name: "lnet-bench"}, nil)
	var refused srpc.Status
	if !errors.As(err, &refused) {
		s.mu.Lock()
		s.claimed[nid] = &claim{kernel: !info.Native, unconfirmed: err != nil}
		s.mu.Unlock()
	}
	switch {
	case refused == srpc.Busy:
		return fmt.Errorf("%w, %q of %s; if that is stale, run 'lnet bench end-session %s'", ErrBusy, reply.Name, wire.NIDFromUint64(reply.Session.NID), nid)
	case err != nil:
		return notMember(err)
	case reply.Timeout > 0: // zero is a session that never expires
		s.keepalive.Go(func() { s.keepAlive(r, time.Duration(reply.Timeout)*time.Second) })
	}
	return nil
}

// notMember explains the failure of the first request to a node that answers pings.
func notMember(err error) error {
	switch {
	case errors.Is(err, errNoAnswer):
		return fmt.Errorf("%w: %w; is the lnet_selftest module loaded there, or lnet serve --selftest running?", ErrNotMember, err)
	case errors.Is(err, srpc.NotPermitted):
		return fmt.Errorf("%w: %w", ErrNotMember, err)
	}
	return err
}

// keepAlive renews one member's session four times in its lifetime. It does not wait
// for a renewal that may have been lost before it sends the next.
func (s *Session) keepAlive(r remote, lifetime time.Duration) {

	ticker := time.NewTicker(lifetime / 4)
	defer ticker.Stop()
	r.timeout = lifetime
	for {
		select {
		case <-s.alive.Done():
			return
		case <-ticker.C:
			// A node that has gone shows itself in the test.
			s.keepalive.Go(func() { _, _ = r.ask(s.alive, srpc.Message{Service: srpc.Debug}, nil) })
		}
	}
}

// Serve makes the servers ready for about that many RPCs of work at once. Call it
// only while they carry no selftest load, which could halt a kernel.
func (s *Session) Serve(ctx context.Context, servers []wire.NID, work Work, concurrent int) error {
	if err := work.Validate(); err != nil {
		return err
	}
	m := s.testMessage(work, 1)
	m.Loop = uint32(min(max(concurrent, 1), 1<<20))
	return each(ctx, distinct(servers), func(ctx context.Context, nid wire.NID) error {
		if err := s.noteIdleLevel(ctx, nid); err != nil {
			return err
		}
		_, err := s.on(nid).ask(ctx, m, nil)
		return err
	})
}

func (s *Session) testMessage(work Work, concurrency int) srpc.Message {
	m := srpc.Message{Service: srpc.Test, BatchID: s.batch, Tested: work.service(), Concurrency: uint32(concurrency), Loop: forever}
	work.describe(&m)
	return m
}

// Add gives the members a test. Run starts those that were added since the last Run
// or, if there are none, the same ones again.
func (s *Session) Add(ctx context.Context, t Test) error {
	if err := t.Validate(); err != nil {
		return err
	}
	if s.running {
		return errors.New("stop the running tests before adding one")
	}
	if s.ran {
		s.batch, s.ran, s.clients = s.batch+1, false, nil
	}
	if !t.Served {
		if err := s.Serve(ctx, slices.DeleteFunc(slices.Clone(t.Servers), t.isAbsent), t.Work, len(t.Clients)*t.Concurrency); err != nil {
			return err
		}
	}
	var clients []wire.NID
	serversOf := make(map[wire.NID][]wire.NID)
	for i, nid := range t.Clients {
		if servers := slices.DeleteFunc(t.ServersOf(i), t.isAbsent); len(servers) > 0 && !t.isAbsent(nid) {
			clients, serversOf[nid] = append(clients, nid), servers
		}
	}
	s.clients = distinct(append(s.clients, clients...))
	return each(ctx, clients, func(ctx context.Context, nid wire.NID) error {
		var list []byte
		servers := serversOf[nid]
		for _, server := range servers {
			list = srpc.AppendDestination(list, wire.ProcessID{NID: server, PID: wire.LustrePID})
		}
		m := s.testMessage(t.Work, t.Concurrency)
		m.IsClient, m.Destinations = true, uint32(len(servers))
		// A kernel logs an error if its list is withdrawn before it has fetched it.
		_, err := s.on(nid).ask(context.WithoutCancel(ctx), m, list)
		return cmp.Or(err, ctx.Err())
	})
}

// Run starts the tests, which go on until Stop.
func (s *Session) Run(ctx context.Context) error {
	s.ran, s.running = true, true
	return each(ctx, s.clients, func(ctx context.Context, nid wire.NID) error {
		if ctx.Err() != nil {
			return ctx.Err()
		}
		// Were this cut short, the request to stop could overtake it on another rail.
		_, err := s.on(nid).control(context.WithoutCancel(ctx), srpc.Message{BatchID: s.batch, Operation: srpc.BatchRun})
		return err
	})
}

// Stop lets the RPCs under way finish, and returns once every client is idle.
func (s *Session) Stop(ctx context.Context) error { return s.stop(ctx, false) }

// Abort is Stop for RPCs that will not finish, such as those to a dead server. A
// kernel logs each as an error.
func (s *Session) Abort(ctx context.Context) error { return s.stop(ctx, true) }

func (s *Session) stop(ctx context.Context, abort bool) error {
	err := each(ctx, s.clients, func(ctx context.Context, nid wire.NID) error {
		err := s.on(nid).stop(ctx, abort, s.batch)
		s.update(nid, func(c *claim) { c.mayBeRunning = err != nil })
		return err
	})
	s.running = false
	if abort || err != nil {
		s.Abandon(s.members()...)
	}
	return err
}

func (s *Session) members() []wire.NID {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.SortedFunc(maps.Keys(s.claimed), wire.NID.Compare)
}

// Counters are a member's totals. The counts wrap at 2^32, so take differences.
type Counters struct {
	// Running is the member's own clock, since the session began.
	Running time.Duration
	// RPCsSent counts test RPCs begun as a client, and Errors those that failed.
	RPCsSent, Errors uint32
}

// Counters asks the members for their counters. With an error, it still returns
// those that it got.
func (s *Session) Counters(ctx context.Context, members []wire.NID) (map[wire.NID]Counters, error) {
	all := make(map[wire.NID]Counters)
	err := each(ctx, distinct(members), func(ctx context.Context, nid wire.NID) error {
		c, err := s.on(nid).counters(ctx)
		if err == nil {
			s.mu.Lock()
			defer s.mu.Unlock()
			all[nid] = Counters{time.Duration(c.RunningMillis) * time.Millisecond, c.RPCsSent, c.BRWErrors + c.PingErrors}
		}
		return err
	})
	return all, err
}
