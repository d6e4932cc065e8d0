package transport

// ACKs and REPLYs: those that come for the node's operations, and those that it owes.

import (
	"fmt"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport/internal/ops"
	"github.com/lnetgo/lnetgo/transport/internal/paths"
	"github.com/lnetgo/lnetgo/wire"
)

// lockAwaited returns the request that a response names, in a section that holds it, or
// nil and no section if no request wants that response.
func (n *Node) lockAwaited(h *wire.Header, kind wire.MsgType) (*section, *message) {
	id := h.Handle.Object
	sh := n.shardNamedBy(id)
	if sh == nil {
		return nil, nil
	}
	s := sh.lock()
	o := sh.ops.Find(id)
	if o != nil && (n.needsControl(o.Owner.(*message)) || int(h.PayloadLength) > o.Data.Len()) {
		s = s.escalate()
		if o = sh.ops.Find(id); o != nil {
			s.control(o.Owner.(*message))
		}
	}
	if o != nil && o.State() == ops.Open && n.running() {
		if m := o.Owner.(*message); m.Tx.ID != 0 && m.Tx.Header.Type == kind && m.Tx.Header.Handle == h.Handle {
			return s, m
		}
	}
	s.unlock()
	return nil, nil
}

func (n *Node) receiveAck(a *arrival, h *wire.Header) {
	s, m := n.lockAwaited(h, wire.Put)
	if m == nil {
		n.drop(a, h, notAwaited)
		return
	}
	m.retry.Arrived = true
	m.op.Answer(min(int(h.Length), m.op.Data.Len()))
	s.settle(m)
	defer a.rx.Drop()
	s.unlockCounting(receiveCount{a.rail, a.hop, wire.Ack, 0, true})
}

func (n *Node) receiveReply(a *arrival, h *wire.Header) {
	s, m := n.lockAwaited(h, wire.Get)
	if m == nil {
		n.drop(a, h, notAwaited)
		return
	}
	length := int(h.PayloadLength)
	if m.retry.Arrived = true; m.aborted() || length > m.op.Data.Len() {
		s.interrupt(m, fmt.Errorf("%w: %d bytes came for a GET of %d", ErrBadReply, length, m.op.Data.Len()))
		defer n.drop(a, h, notAwaited)
		s.unlock()
		return
	}
	if m.State() < paths.Sending { // an earlier attempt is answered while the next one waits
		m.End(n.now())
	}
	r := m.home.receive(a, h, forReply)
	r.message = m
	m.op.StartReply(r.id)
	s.accept(r, m.op.Data.Slice(0, length))
	s.unlock()
}

func (s *section) replyReceived(r *rxMessage, result *lnd.Result) {
	m, length := r.message, r.dst.Len()
	if s.release(r); s.isControl() {
		s.control(m)
	}
	if result.Status == lnd.OK {
		m.op.Answer(length)
	} else {
		m.op.LoseReply()
		t := m.troubled()
		t.failure = *result
		t.failure.MayHaveArrived = true
	}
	s.settle(m)
}

// newResponse makes the ACK or REPLY that r is owed, to go back the way that r came.
func (s *section) newResponse(kind wire.MsgType, r *rxMessage) *message {
	n := s.node
	m := s.newMessage(r.shard, roleResponse, wire.ProcessID{NID: r.header.Src, PID: r.header.SrcPID})
	m.debtor, r.owes = r.hop.Address, false
	h := &m.Tx.Header
	h.Type, h.Handle, h.SrcPID, h.DstPID = kind, r.header.Handle, n.config.PID, m.target.PID
	if r.rail == n.loop {
		return m
	}
	m.request.Dst, m.request.Source, m.request.Response, m.request.IgnorePreferred = r.origin.Cell, r.rail.Cell, true, true
	if r.hop != r.origin {
		m.request.Via = r.hop.Cell
	}
	m.path, m.rail, m.hop = n.selector.PathTo(r.rail.Cell, r.hop.Cell), r.rail, r.hop
	m.path.Dst = r.origin.Cell
	return m
}

// respond sends a response. It needs no selection unless its path is in doubt.
func (s *section) respond(m *message) {
	n := s.node
	inDoubt := m.rail != nil && m.directRx == nil &&
		(m.rail.LinkDown() || m.hop.InDoubt(m.rail) || n.peers.ViaRemovedRoute(&m.request))
	if inDoubt || n.phase.Load() >= stopping {
		s.placeLater(m)
	} else {
		s.launch(m)
	}
}

// reply answers a GET with r.dst.
func (s *section) reply(r *rxMessage) {
	s.pathTo(r.rail, r.hop).CountReceived(wire.Get, 0)
	m := s.newResponse(wire.Reply, r)
	m.Tx.Payload, m.Tx.Header.PayloadLength = r.dst, uint32(r.dst.Len())
	if r.rx.Direct() {
		m.directRx, r.rx = r.rx, nil
	}
	if r.use == forBuffer {
		m.source, r.message, m.Credited = r, m, m.directRx == nil
	}
	s.dropPayload(r)
	s.respond(m)
}

// acknowledge sends the ACK of a stored PUT, if its sender asked for one.
func (s *section) acknowledge(r *rxMessage) {
	if r.owes {
		m := s.newResponse(wire.Ack, r)
		m.Tx.Header.MatchBits, m.Tx.Header.Length = r.header.MatchBits, uint32(r.dst.Len())
		s.respond(m)
	}
}
