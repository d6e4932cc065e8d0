package soak

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/bench/selftest"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

const (
	putPortal = 40 + iota
	getPortal
	lifePortal
	sinkPortal // takes any PUT
	workPortal // answers each PUT with another
)

// serve offers the buffers that the lanes of other members use. There are few,
// so that PUTs also wait on the lazy portal.
func (m *member) serve() {
	check(m.node.SetLazy(putPortal, true))
	registered, err := m.node.Alloc(2 * wire.MTU)
	check(err)
	for _, data := range slices.Concat(slices.Collect(slices.Chunk(registered.Bytes(), wire.MTU)), [][]byte{make([]byte, wire.MTU)}) {
		m.post(data)
	}
	for portal, data := range map[uint32][]byte{getPortal: pattern(), lifePortal: binary.BigEndian.AppendUint32(nil, m.ledger.life)} {
		_, err := m.node.Attach(transport.Buffer{Portal: portal, Data: data, Options: transport.OpGet | transport.ManageRemote})
		check(err)
	}
	_, err = m.node.Attach(transport.Buffer{Portal: sinkPortal, Data: make([]byte, wire.MTU), Options: transport.OpPut | transport.ManageRemote})
	check(err)
}

// serveThroughWorker is the usual Go server: its handler feeds a bounded channel,
// and so waits for a worker that sends. The node must close before stop is called.
func (m *member) serveThroughWorker() (stop func()) {
	node, work := m.node, make(chan transport.Request, 8)
	_, err := node.Attach(transport.Buffer{
		Portal: workPortal, Data: make([]byte, 8), Options: transport.OpPut | transport.ManageRemote,
		Handler: func(e *transport.Event) {
			if e.Kind == transport.EventPut {
				work <- e.Back()
			}
		},
	})
	check(err)
	go func() {
		for r := range work {
			time.Sleep(10 * time.Millisecond)
			r.Portal = workPortal
			_, _ = node.Put(context.Background(), r) // The client counts the replies.
		}
	}()
	return func() { close(work) }
}

func (m *member) post(data []byte) {
	_, err := m.node.Attach(transport.Buffer{
		Portal: putPortal, IgnoreBits: ^uint64(0), Data: data, Options: transport.OpPut, Threshold: 1,
		Handler: func(e *transport.Event) {
			if e.Kind == transport.EventPut && e.Err == nil {
				if err := m.ledger.enter(decodeLabel(e.MatchBits, e.HdrData), e.Data); err != nil {
					fail("from %s by %s: %v", e.Source, e.Sender, err)
				}
			}
			if e.Unlinked {
				m.post(data)
			}
		},
	})
	if !errors.Is(err, transport.ErrClosed) {
		check(err)
	}
}

// A lane runs one operation at a time towards one target.
type lane struct {
	target wire.NID
	// step returns the bytes that it verified or had acknowledged.
	step func(context.Context) (int, error)

	successes atomic.Int64
	age       atomic.Int64 // of the step under way, in the watchdog's seconds
	trouble   atomic.Pointer[error]
}

func (m *member) run(l *lane) {
	for !m.resting.Load() {
		time.Sleep(rand.N(2 * m.Pause))
		ctx, cancel := context.WithCancel(context.Background())
		if rand.N(500) == 0 {
			time.AfterFunc(rand.N(time.Millisecond), cancel)
		}
		l.age.Store(0)
		began := time.Now()
		n, err := l.step(ctx)
		if ctx.Err() == nil {
			m.waits.record(time.Since(began), err)
		}
		cancel()
		if err != nil {
			m.failed.Add(1)
			l.trouble.Store(&err)
			continue
		}
		m.succeeded.Add(1)
		m.bytes.Add(int64(n))
		if n > 0 { // a PUT without an ACK proves nothing
			l.successes.Add(1)
		}
	}
}

// randomSize is mostly small, and meets every size at which a path changes.
func randomSize() int {
	if rand.N(100) == 0 {
		return wire.MTU
	}
	return rand.N(1 << rand.N(20))
}

// A stream is the PUTs and GETs of one lane.
type stream struct {
	node   *transport.Node
	target wire.ProcessID
	last   label
	fate   fate   // of last
	life   uint32 // as last seen at the target
	sink   []byte
}

func (m *member) streamTo(target wire.NID) *lane {
	s := &stream{node: m.node, target: wire.ProcessID{NID: target}, last: label{stream: rand.Uint32()}, sink: make([]byte, wire.MTU)}
	var lifeBeforeLast uint32
	return &lane{target: target, step: func(ctx context.Context) (int, error) {
		switch choice := rand.N(20); {
		case choice == 0:
			return s.learnLife(ctx)
		case choice < 8:
			return s.get(ctx)
		}
		s.last.life, lifeBeforeLast = lifeBeforeLast, s.life
		return s.put(ctx)
	}}
}

func (s *stream) learnLife(ctx context.Context) (int, error) {
	n, err := s.node.Get(ctx, transport.Request{Target: s.target, Portal: lifePortal, Data: s.sink[:4]})
	if err == nil {
		s.life = binary.BigEndian.Uint32(s.sink)
	}
	return n, err
}

func (s *stream) get(ctx context.Context) (int, error) {
	offset, sink := rand.Uint32N(wire.MTU), s.sink[:randomSize()]
	n, err := s.node.Get(ctx, transport.Request{
		Target: s.target, Portal: getPortal, Offset: offset, Data: sink, Exact: rand.N(2) == 0, Repeatable: rand.N(2) == 0,
	})
	if err == nil && !bytes.Equal(sink[:n], pattern()[offset:][:len(sink)]) {
		fail("corrupt: a GET of %d bytes from %s gave %d wrong ones", len(sink), s.target, n)
	}
	return n, err
}

func (s *stream) put(ctx context.Context) (int, error) {
	s.last.sequence++
	s.last.length, s.last.previous = randomSize(), s.fate
	r := transport.Request{Target: s.target, Portal: putPortal, Data: s.last.payload(), Ack: rand.N(8) != 0}
	r.MatchBits, r.HdrData = s.last.encode()
	n, err := s.node.Put(ctx, r)
	switch {
	case err != nil && !errors.Is(err, transport.ErrMayHaveArrived):
		s.fate = undelivered
	case err != nil || !r.Ack:
		s.fate, n = unknown, 0
	case n != len(r.Data):
		fail("%s acknowledged %d bytes of %d", s.target, n, len(r.Data))
	default:
		s.fate = arrived
	}
	return n, err
}

// pingsTo checks that a kernel keeps describing itself as itself.
func (m *member) pingsTo(kernel wire.NID) *lane {
	return &lane{target: kernel, step: func(ctx context.Context) (int, error) {
		info, err := m.node.Ping(ctx, kernel)
		if err == nil && !slices.ContainsFunc(info.NIs, func(ni wire.PingNI) bool { return ni.NID == kernel }) {
			fail("corrupt: %s describes itself as %+v", kernel, info)
		}
		return 1, err
	}}
}

// selftestsTo writes to and reads from a kernel's lnet_selftest, which checks
// every byte. The session lasts until end is called.
func (m *member) selftestsTo(kernel wire.NID) (lanes []*lane, end func()) {
	session, err := selftest.Open(context.Background(), m.node, []wire.NID{kernel}, time.Minute)
	check(err)
	for _, kind := range []selftest.Kind{selftest.Write, selftest.Read} {
		work := selftest.Work{Kind: kind, Size: 64 << 10, Check: selftest.CheckFull}
		// The kernel holds an RPC that a fault broke off for a minute.
		check(session.Serve(context.Background(), []wire.NID{kernel}, work, 128))
		load, err := selftest.NewLoad(m.node, work)
		check(err)
		done := make(chan error, 1)
		caller := load.NewCaller(transport.Request{Target: wire.ProcessID{NID: kernel}}, func(err error) { done <- err })
		lanes = append(lanes, &lane{target: kernel, step: func(context.Context) (n int, err error) {
			caller.Start()
			select {
			case err = <-done:
			case <-time.After(m.Timeout):
				caller.Cancel()
				err = <-done
			}
			if _, corrupt := errors.AsType[*selftest.DataError](err); corrupt {
				fail("corrupt: selftest with %s: %v", kernel, err)
			}
			return work.Size, err
		}})
	}
	return lanes, func() {
		if err := session.Close(); err != nil {
			fmt.Println("ending the selftest session:", err)
		}
	}
}
