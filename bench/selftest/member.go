package selftest

import (
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"

	"github.com/lnetgo/lnetgo/bench/selftest/internal/srpc"
	"github.com/lnetgo/lnetgo/internal/ratelog"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// MemberConfig describes a Member. The zero value works.
type MemberConfig struct {
	// Consoles, unless it is empty, lists the only NIDs that may control the node.
	// A Multi-Rail console sends from all of its NIDs.
	Consoles wire.NIDList
	// Logger is told of sessions, refusals and bad data.
	Logger *slog.Logger
}

// A Member lets consoles use a node as a selftest client or server. That makes it
// a traffic generator under their control.
type Member struct {
	node   *transport.Node
	config MemberConfig
	log    *slog.Logger
	tests  testServer

	closed   atomic.Bool
	handling sync.WaitGroup // framework requests, and sessions
	handlers chan struct{}
	counts   struct {
		brwErrors, pingErrors, sent, received, dropped, expired atomic.Uint32
		bulkGet, bulkPut                                        atomic.Uint64
	}

	mu      sync.Mutex
	slabs   []*slab
	session *memberSession
}

// A slab takes many requests, and is attached again when it is full.
type slab struct {
	buffer transport.Buffer
	id     transport.BufferID
}

const (
	slabsPerPortal  = 4
	requestsPerSlab = 128
	maxHandlers     = 256
)

// Serve makes node a member until Close. For lst to find it, it must listen.
func Serve(node *transport.Node, c MemberConfig) (*Member, error) {
	m := &Member{node: node, config: c, log: ratelog.New(c.Logger), handlers: make(chan struct{}, maxHandlers)}
	m.tests.member = m
	var err error
	m.mu.Lock()
	for _, portal := range []uint32{srpc.TestPortal, srpc.FrameworkPortal} {
		err = errors.Join(err, node.SetLazy(portal, true))
		for range slabsPerPortal {
			s := new(slab)
			s.buffer = transport.Buffer{
				Portal: portal, IgnoreBits: ^uint64(0), Options: transport.OpPut, MaxSize: srpc.Size,
				Data: make([]byte, requestsPerSlab*srpc.Size), Handler: m.requested, Tag: s,
			}
			m.slabs = append(m.slabs, s)
			err = errors.Join(err, m.attach(s))
		}
	}
	m.mu.Unlock()
	if err != nil {
		return nil, errors.Join(err, m.Close())
	}
	return m, nil
}

func (m *Member) attach(s *slab) (err error) {
	if !m.closed.Load() {
		s.id, err = m.node.Attach(s.buffer)
	}
	return err
}

// Close ends the member's session and tests. It does not close the node.
func (m *Member) Close() error {
	m.mu.Lock()
	m.closed.Store(true)
	// These fail only where there is nothing left to undo.
	for _, s := range m.slabs {
		_ = m.node.Unlink(s.id)
		_ = m.node.SetLazy(s.buffer.Portal, false)
	}
	m.endSession()
	m.mu.Unlock()
	m.handling.Wait()
	return m.tests.close()
}

func (m *Member) requested(e *transport.Event) {
	if e.Kind == transport.EventPut && e.Err == nil {
		m.dispatch(e)
	}
	if e.Unlinked {
		m.mu.Lock()
		defer m.mu.Unlock()
		_ = m.attach(e.Tag.(*slab)) // fails only once the node has closed
	}
}

func (m *Member) dispatch(e *transport.Event) {
	var request srpc.Message
	err := request.Decode(e.Data)
	if err != nil || request.Reply || uint64(request.Service) != e.MatchBits || request.Service.Portal() != e.Portal {
		m.counts.dropped.Add(1)
		return
	}
	m.counts.received.Add(1)
	// Everything goes back by the pair of NIDs that the request used.
	back := transport.Request{
		Target: e.Source, Source: e.Target.NID, OnlyTarget: true, Via: e.Sender.NID,
		Portal: srpc.ReplyPortal, Timeout: rpcTimeout,
	}
	if e.Portal == srpc.TestPortal {
		m.tests.serve(&request, &back)
	} else {
		m.startHandler(request, back)
	}
}

// startHandler gives a framework request a goroutine, since it may wait for bulk.
func (m *Member) startHandler(request srpc.Message, back transport.Request) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closed.Load() {
		return
	}
	select {
	case m.handlers <- struct{}{}:
	default:
		m.counts.dropped.Add(1)
		return
	}
	m.handling.Go(func() {
		defer func() { <-m.handlers }()
		reply, answer := m.handle(&request, back)
		if !answer {
			return
		}
		data := new([srpc.Size]byte)
		reply.Encode(data)
		back.MatchBits, back.Data = request.ReplyID, data[:]
		if m.node.StartPut(&transport.Op{Request: back}) != nil {
			m.counts.dropped.Add(1)
		}
	})
}
