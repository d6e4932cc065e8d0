package selftest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/lnetgo/lnetgo/bench/selftest/internal/srpc"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

const (
	// MaxConcurrency is the most RPCs that a member keeps under way to one server.
	MaxConcurrency = 1024

	keepaliveEvery = 20 * time.Second
	askedAtOnce    = 64
	theBatch       = 1
	forever        = ^uint32(0)

	// A kernel client allocates the bulk of all its RPCs at once, with no limit of
	// its own, and cannot swap it.
	maxClientBytes = 4 << 30
)

// ErrBusy means that a node is in someone else's session, which is left alone.
var ErrBusy = errors.New("busy with another selftest session")

// A Session holds a set of nodes for one console, with one batch of tests.
type Session struct {
	node    *transport.Node
	id      srpc.SessionID
	timeout time.Duration

	mu      sync.Mutex
	claimed []wire.NID // every node that may have heard MAKE_SESSION
	clients []wire.NID

	stopKeepalive context.CancelFunc
	keepalive     sync.WaitGroup
}

// Open starts a session on each of the members, allowing each RPC the timeout. If
// that fails anywhere, or ctx ends, it leaves none of them in the session.
func Open(ctx context.Context, node *transport.Node, members []wire.NID, timeout time.Duration) (*Session, error) {
	self, err := nid64(node.ID().NID)
	for _, member := range members {
		if err == nil {
			_, err = nid64(member)
		}
	}
	if err != nil {
		return nil, err
	}
	s := &Session{node: node, id: srpc.SessionID{NID: self, Stamp: rand.Uint64() >> 1}, timeout: timeout}
	var alive context.Context
	alive, s.stopKeepalive = context.WithCancel(context.WithoutCancel(ctx))
	if err := cmp.Or(s.each(ctx, distinct(members), s.claim), ctx.Err()); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	s.keepalive.Go(func() { s.keepAlive(alive) })
	return s, nil
}

func distinct(nids []wire.NID) []wire.NID {
	return slices.Compact(slices.SortedFunc(slices.Values(nids), wire.NID.Compare))
}

// each runs one step on many nodes at once, and names those where it failed.
func (s *Session) each(ctx context.Context, nids []wire.NID, step func(context.Context, wire.NID) error) error {
	errs := make([]error, len(nids))
	room := make(chan struct{}, askedAtOnce)
	var all sync.WaitGroup
	for i, nid := range nids {
		room <- struct{}{}
		all.Go(func() {
			defer func() { <-room }()
			ctx, cancel := context.WithTimeout(ctx, s.timeout)
			defer cancel()
			if err := step(ctx, nid); err != nil {
				errs[i] = fmt.Errorf("selftest on %s: %w", nid, err)
			}
		})
	}
	all.Wait()
	return errors.Join(errs...)
}

func (s *Session) ask(ctx context.Context, to wire.NID, m srpc.Message, bulk []byte) (srpc.Message, error) {
	m.Session = s.id
	return ask(ctx, s.node, to, m, bulk)
}

func (s *Session) claim(ctx context.Context, nid wire.NID) error {
	if _, err := s.node.Discover(ctx, nid); err != nil { // tells a dead node from one without the module
		return err
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	// Were this cut short, REMOVE_SESSION could overtake it on another rail.
	patient, cancel := context.WithTimeout(context.WithoutCancel(ctx), s.timeout)
	defer cancel()
	reply, err := s.ask(patient, nid, srpc.Message{Service: srpc.MakeSession, Name: "lnet-bench"}, nil)
	var refused srpc.Status
	if !errors.As(err, &refused) {
		s.mu.Lock()
		s.claimed = append(s.claimed, nid)
		s.mu.Unlock()
	}
	if refused == srpc.Busy {
		return fmt.Errorf("%w, %q of %s; end it there, or wait for its timeout", ErrBusy, reply.Name, wire.NIDFromUint64(reply.Session.NID))
	}
	return err
}

func (s *Session) keepAlive(ctx context.Context) {
	ticker := time.NewTicker(keepaliveEvery)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		// A node that has gone shows itself in the test.
		_ = s.each(ctx, s.claimed, func(ctx context.Context, nid wire.NID) error {
			_, err := s.ask(ctx, nid, srpc.Message{Service: srpc.Debug}, nil)
			return err
		})
	}
}

// Close ends the session on every member, which aborts its tests. A member that
// cannot be reached ends it by itself after 100 seconds.
func (s *Session) Close() error {
	s.stopKeepalive()
	s.keepalive.Wait()
	claimed := s.claimed
	s.claimed = nil
	return s.each(context.Background(), claimed, func(ctx context.Context, nid wire.NID) error {
		// Two NIDs of one node took a reference each, and each gives one back here.
		_, err := s.ask(ctx, nid, srpc.Message{Service: srpc.RemoveSession}, nil)
		if err == nil || errors.Is(err, srpc.NoSession) || errors.Is(err, srpc.Busy) {
			return nil
		}
		return fmt.Errorf("ending the session: %w", err)
	})
}

// Serve makes the servers ready for about that many RPCs of work at once.
func (s *Session) Serve(ctx context.Context, servers []wire.NID, work Work, concurrent int) error {
	if err := work.Validate(); err != nil {
		return err
	}
	m := testMessage(work, 1)
	m.Loop = uint32(min(max(concurrent, 1), 1<<20))
	return s.each(ctx, distinct(servers), func(ctx context.Context, nid wire.NID) error {
		_, err := s.ask(ctx, nid, m, nil)
		return err
	})
}

func testMessage(work Work, concurrency int) srpc.Message {
	m := srpc.Message{Service: srpc.Test, BatchID: theBatch, Tested: work.service(), Concurrency: uint32(concurrency), Loop: forever}
	work.describe(&m)
	return m
}

// Test is work between two groups of members.
type Test struct {
	Work
	Clients, Servers []wire.NID
	// Each group of Distribute clients uses the next Span servers, as in lst's
	// --distribute D:S. Zero means one.
	Distribute, Span int
	// Concurrency is how many RPCs a client keeps under way to each of its servers.
	Concurrency int
}

// ServersOf returns the servers of the i-th client.
func (t *Test) ServersOf(i int) []wire.NID {
	span := max(t.Span, 1)
	servers := make([]wire.NID, span)
	for j := range servers {
		servers[j] = t.Servers[(i/max(t.Distribute, 1)*span+j)%len(t.Servers)]
	}
	return servers
}

// Validate refuses a test that cannot be run, or would halt a kernel.
func (t *Test) Validate() error {
	switch {
	case len(t.Clients) == 0 || len(t.Servers) == 0:
		return errors.New("a test needs clients and servers")
	case len(distinct(t.Clients)) != len(t.Clients):
		return errors.New("a client is listed twice")
	case t.Concurrency < 1 || t.Concurrency > MaxConcurrency:
		return fmt.Errorf("selftest keeps 1 to %d RPCs under way, not %d", MaxConcurrency, t.Concurrency)
	case t.Distribute < 0 || t.Span < 0 || t.Span > min(len(t.Servers), srpc.MaxDestinations):
		return fmt.Errorf("cannot distribute %d:%d over %d servers (a client takes at most %d)", t.Distribute, t.Span, len(t.Servers), srpc.MaxDestinations)
	case t.Kind != Ping && int64(max(t.Span, 1)*t.Concurrency)*int64(t.Size) > maxClientBytes:
		return errors.New("each client would hold over 4 GiB of bulk; lower the depth, the size or its number of servers")
	}
	for _, server := range t.Servers {
		if _, err := nid64(server); err != nil {
			return err
		}
	}
	return t.Work.Validate()
}

// Add gives the members a test, which runs from Run until Stop.
func (s *Session) Add(ctx context.Context, t Test) error {
	if err := t.Validate(); err != nil {
		return err
	}
	if err := s.Serve(ctx, t.Servers, t.Work, len(t.Clients)*t.Concurrency); err != nil {
		return err
	}
	s.clients = distinct(append(s.clients, t.Clients...))
	return s.each(ctx, t.Clients, func(ctx context.Context, nid wire.NID) error {
		const page = 4096 // a kernel may ask for all of it
		list := make([]byte, 0, page)
		servers := t.ServersOf(slices.Index(t.Clients, nid))
		for _, server := range servers {
			list = srpc.AppendDestination(list, wire.ProcessID{NID: server, PID: wire.LustrePID})
		}
		m := testMessage(t.Work, t.Concurrency)
		m.IsClient, m.Destinations = true, uint32(len(servers))
		_, err := s.ask(ctx, nid, m, list[:page])
		return err
	})
}

func (s *Session) batch(ctx context.Context, nid wire.NID, operation uint32) (active uint32, err error) {
	reply, err := s.ask(ctx, nid, srpc.Message{Service: srpc.Batch, BatchID: theBatch, Operation: operation}, nil)
	return reply.Active, err
}

// Run starts the tests.
func (s *Session) Run(ctx context.Context) error {
	return s.each(ctx, s.clients, func(ctx context.Context, nid wire.NID) error {
		_, err := s.batch(ctx, nid, srpc.BatchRun)
		return err
	})
}

// Stop lets the RPCs under way finish, and returns once every client is idle.
func (s *Session) Stop(ctx context.Context) error {
	return s.each(ctx, s.clients, func(ctx context.Context, nid wire.NID) error {
		_, err := s.batch(ctx, nid, srpc.BatchStop)
		for err == nil {
			var active uint32
			if active, err = s.batch(ctx, nid, srpc.BatchQuery); active == 0 {
				break
			}
			time.Sleep(50 * time.Millisecond)
		}
		return err
	})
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
	err := s.each(ctx, distinct(members), func(ctx context.Context, nid wire.NID) error {
		reply, err := s.ask(ctx, nid, srpc.Message{Service: srpc.QueryStat}, nil)
		if err == nil {
			c := &reply.Counters
			s.mu.Lock()
			defer s.mu.Unlock()
			all[nid] = Counters{time.Duration(c.RunningMillis) * time.Millisecond, c.RPCsSent, c.BRWErrors + c.PingErrors}
		}
		return err
	})
	return all, err
}
