package transport

// ACKs and REPLYs: those that come for the node's operations, and those that it owes.

import (
	"fmt"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/transport/internal/ops"
	"github.com/lnetgo/lnetgo/transport/internal/paths"
	"github.com/lnetgo/lnetgo/transport/internal/peers"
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
	if o == nil {
		s.unlock()
		return nil, nil
	}
	m := o.Owner.(*message)
	if n.needsControl(m) || int(h.PayloadLength) > o.Data.Len() {
		if s = s.escalate(); sh.ops.Find(id) == nil {
			s.unlock()
			return nil, nil
		}
		s.control(m)
	}
	if sent := &m.Tx; o.State() == ops.Open && sent.ID != 0 && sent.Header.Type == kind && sent.Header.Handle == h.Handle && n.running() {
		return s, m
	}
	s.unlock()
	return nil, nil
}

// receiveUsualAck takes an ACK that comes straight back by the path of a healthy PUT, and
// reports whether it did. The operation knows the peer, so that needs no look-up.
func (n *Node) receiveUsualAck(r *peers.Rail, rx lnd.Rx, h *wire.Header) bool {
	sh := n.shardNamedBy(h.Handle.Object)
	if sh == nil || r == n.loop {
		return false
	}
	from, s := rx.From(), sh.lock()
	if o := sh.ops.Find(h.Handle.Object); o != nil && o.State() == ops.Open {
		m := o.Owner.(*message)
		if !m.controlled && m.State() == paths.Unanswered && m.rail == r && !m.routed() && m.hop.ID == from &&
			h.Src == from.NID && h.SrcPID == from.PID && h.Dst == r.NID &&
			m.Tx.Header.Type == wire.Put && m.Tx.Header.Handle == h.Handle && n.peers.HeardAsUsual(r, m.hop, s.now()) {
			o.Answer(min(int(h.Length), o.Data.Len()))
			m.Path.CountReceived(wire.Ack, 0)
			m.End(s.now())
			s.finish(m, nil)
			defer rx.Drop()
			s.unlock()
			return true
		}
	}
	sh.mu.Unlock()
	return false
}

func (n *Node) receiveAck(a *arrival, h *wire.Header) {
	s, m := n.lockAwaited(h, wire.Put)
	if m == nil {
		n.drop(a, h, notAwaited)
		return
	}
	m.retry.Arrived = true
	m.traceAnswer(a, h)
	m.op.Answer(min(int(h.Length), m.op.Data.Len()))
	defer a.rx.Drop()
	s.settle(m)
	s.unlockCounting(&receiveCount{a.rail, a.hop, wire.Ack, 0, true})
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
		defer n.drop(a, h, unwantedReply)
		s.unlock()
		return
	}
	if m.State() < paths.Sending { // an earlier attempt is answered while the next one waits
		m.End(s.now())
	}
	r := m.home.receive(a, h, forReply)
	r.message = m
	m.traceAnswer(a, h)
	m.op.StartReply(r.id)
	r.dst = m.op.Data.Slice(0, length)
	s.accept(r)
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
	m := s.newMessage(r.shard, roleResponse)
	m.target.NID, m.target.PID = r.header.Src, r.header.SrcPID
	m.debtor, r.owes = r.hop.Address, false
	h := &m.Tx.Header
	*h = wire.Header{}
	h.Type, h.Handle, h.SrcPID, h.DstPID = kind, r.header.Handle, n.config.PID, m.target.PID
	if m.request = (selector.Request{}); r.rail == n.loop {
		m.path = selector.Path{}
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
		(m.rail.LinkDown() || m.hop.InDoubt(m.rail) || m.request.Via != nil && n.peers.ViaRemovedRoute(&m.request))
	if inDoubt || n.phase.Load() >= stopping {
		s.placeLater(m)
	} else {
		s.launch(m)
	}
}

// reply answers a GET with r.dst.
func (s *section) reply(r *rxMessage) {
	r.path.CountReceived(wire.Get, 0)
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
func (s *section) acknowledge(r *rxMessage, length int) {
	if r.owes {
		m := s.newResponse(wire.Ack, r)
		m.Tx.Header.MatchBits, m.Tx.Header.Length = r.header.MatchBits, uint32(length)
		s.respond(m)
	}
}
