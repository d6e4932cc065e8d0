package selftest

import (
	"context"
	"errors"
	"log/slog"
	"slices"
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
	// A Multi-Rail console sends from all of its NIDs. A message counts as a listed
	// console's if it came from there directly, or through one of the node's gateways
	// to the console's network. A host that connects from another address than its
	// NID's needs that address on the list too.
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
	counts   struct {
		brwErrors, pingErrors, sent, received, dropped, expired atomic.Uint32
		bulkGet, bulkPut                                        atomic.Uint64
	}

	mu       sync.Mutex
	slabs    map[*slab]struct{}
	spare    []*slab
	handlers shares
	session  *memberSession
}

// A slab takes many requests. Its first request has another slab posted, because a
// request that is only half sent keeps its slab from being used again.
type slab struct {
	buffer transport.Buffer
	id     transport.BufferID
	used   bool
}

const (
	unusedSlabs     = 4 // on each portal
	requestsPerSlab = 128
	maxHandlers     = 512
)

// Serve makes node a member until Close. For lst to find it, it must listen.
func Serve(node *transport.Node, c MemberConfig) (*Member, error) {
	m := &Member{node: node, config: c, log: ratelog.New(c.Logger), slabs: make(map[*slab]struct{})}
	m.tests.member = m
	var err error
	m.mu.Lock()
	for _, portal := range []uint32{srpc.TestPortal, srpc.FrameworkPortal} {
		err = errors.Join(err, node.SetLazy(portal, true))
		for range unusedSlabs {
			err = errors.Join(err, m.postSlab(portal))
		}
	}
	m.mu.Unlock()
	if err != nil {
		return nil, errors.Join(err, m.Close())
	}
	return m, nil
}

func (m *Member) postSlab(portal uint32) (err error) {
	if m.closed.Load() {
		return nil
	}
	var s *slab
	if last := len(m.spare) - 1; last >= 0 {
		s, m.spare = m.spare[last], m.spare[:last]
	} else {
		s = new(slab)
		s.buffer = transport.Buffer{
			IgnoreBits: ^uint64(0), Options: transport.OpPut, MaxSize: srpc.Size,
			Data: make([]byte, requestsPerSlab*srpc.Size), Handler: m.requested, Tag: s,
		}
	}
	m.slabs[s] = struct{}{}
	s.used, s.buffer.Portal = false, portal
	s.id, err = m.node.Attach(s.buffer)
	return err
}

// Close ends the member's session and tests. It does not close the node.
func (m *Member) Close() error {
	m.mu.Lock()
	m.closed.Store(true)
	// These fail only where there is nothing left to undo.
	for s := range m.slabs {
		_ = m.node.Unlink(s.id)
		_ = m.node.SetLazy(s.buffer.Portal, false)
	}
	m.endSession()
	m.mu.Unlock()
	m.handling.Wait()
	return m.tests.close()
}

// SessionOf lets another service on the node obey the same console. If e comes from
// a console that the member obeys, and its HdrData is the [Session.Token] of the
// member's session, it returns a context that ends with that session.
func (m *Member) SessionOf(e *transport.Event) (context.Context, bool) {
	permitted := m.listed(e) && m.genuine(e)
	m.mu.Lock()
	defer m.mu.Unlock()
	if s := m.session; permitted && s != nil && s.id.Stamp == e.HdrData {
		return s.ctx, true
	}
	return nil, false
}

func (m *Member) listed(e *transport.Event) bool {
	return m.config.Consoles.IsEmpty() || m.config.Consoles.Contains(e.Source.NID)
}

// genuine reports whether the source in a message's header can be believed, where a
// list of consoles makes that matter. Only the last hop is known for certain.
func (m *Member) genuine(e *transport.Event) bool {
	hop, consoles := e.Sender, m.config.Consoles
	if consoles.IsEmpty() {
		return true
	}
	// Any host of a subnet may claim the NID of another, since a kernel can have several addresses.
	if from := wire.NIDFromAddr(hop.NID.Net(), e.SenderAddr); e.SenderAddr.IsValid() && from != hop.NID && !consoles.Contains(from) {
		return false
	}
	if hop.NID == e.Source.NID || consoles.Contains(hop.NID) {
		return true
	}
	return !hop.PID.IsUser() && slices.ContainsFunc(m.node.Routes(), func(r transport.RouteStatus) bool {
		return r.Net == e.Source.NID.Net() && m.node.PrimaryNID(r.Gateway) == m.node.PrimaryNID(hop.NID)
	})
}

func (m *Member) requested(e *transport.Event) {
	if e.Kind == transport.EventPut && e.Err == nil {
		m.dispatch(e)
	}
	s := e.Tag.(*slab)
	if s.used && !e.Unlinked {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if !s.used {
		s.used = true
		_ = m.postSlab(s.buffer.Portal) // fails only once the node has closed
	}
	if e.Unlinked {
		delete(m.slabs, s)
		if len(m.spare) < unusedSlabs {
			m.spare = append(m.spare, s)
		}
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
	switch {
	case e.Portal == srpc.TestPortal:
		m.tests.serve(&request, &back, e)
	case m.genuine(e):
		m.startHandler(request, back, m.listed(e))
	default: // an answer would go to a node that never asked
		m.counts.dropped.Add(1)
		m.log.Warn("dropped a selftest request that came neither from its source's address nor through a gateway to it",
			"source", e.Source.NID, "hop", e.Sender.NID, "address", e.SenderAddr, "setting", "Consoles (--selftest-from)")
	}
}

// startHandler gives a framework request a goroutine, since it may wait for bulk.
func (m *Member) startHandler(request srpc.Message, back transport.Request, listed bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closed.Load() {
		return
	}
	if !m.handlers.take(back.Via, 1, maxHandlers) {
		m.counts.dropped.Add(1)
		return
	}
	m.handling.Go(func() {
		reply, answer := m.handle(&request, back, listed)
		m.mu.Lock()
		m.handlers.give(back.Via, 1)
		m.mu.Unlock()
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
