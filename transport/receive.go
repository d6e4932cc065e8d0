package transport

// A message comes in through these stages, in this order:
//
//	Arrived -> (hold) -> match -> Rx.Accept -> Received -> conclude -> deliver -> acknowledge

import (
	"fmt"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/transport/internal/list"
	"github.com/lnetgo/lnetgo/transport/internal/portal"
	"github.com/lnetgo/lnetgo/wire"
)

// A receipt is an incoming message, from its header until nothing more is owed
// for it. An unlink event uses one too.
type receipt struct {
	id    uint64
	link  list.Link[receipt] // among the held, or in its attachment's events
	use   use
	event Event

	rail   *rail
	hop    *remote
	origin *remote
	handle wire.Handle
	dst    lnd.Buffer

	held   lnd.Rx // unanswered, on a lazy portal or for want of a router buffer
	heldAt instant

	attachment *attachment
	request    *message // that a REPLY answers
	scratch    []byte   // a push, or a forwarded payload
	forward    *message
}

// use is where a payload goes.
type use uint8

const (
	forBuffer use = iota
	forReply
	forPush
	forForwarding
)

// arrival is a header with what is known of its sender.
type arrival struct {
	rx          lnd.Rx
	header      *wire.Header
	from        wire.ProcessID
	rail        *rail
	hop, origin *remote
}

// verdict is what Arrived does with the Rx after it has released the lock.
type verdict struct {
	accept *receipt
	kept   bool // it is answered later, or by a direct reply
}

// Arrived implements lnd.Handler.
func (r *rail) Arrived(rx lnd.Rx) {
	a := arrival{rx: rx, header: rx.Header(), from: rx.From(), rail: r}
	n := r.lock()
	v := n.sort(&a)
	var id uint64
	var dst lnd.Buffer
	if v.accept != nil {
		id, dst = v.accept.id, v.accept.dst
	}
	n.unlock()
	if v.accept != nil {
		rx.Accept(id, dst)
	} else if !v.kept {
		rx.Drop()
	}
}

func (n *Node) sort(a *arrival) verdict {
	if n.phase != running || a.rail.ni == nil || !n.identify(a) {
		return n.drop(a)
	}
	n.wake()
	h := a.header
	if a.rail != n.loop {
		n.heard(a.rail, a.hop)
		if h.Dst != a.rail.spec.NID {
			return n.receiveForOther(a)
		}
		if a.origin != a.hop && n.config.DropAsymmetric && !n.isGatewayTo(a.hop, h.Src.Net()) {
			return n.drop(a)
		}
	}
	switch {
	case h.Type == wire.Ack:
		return n.receiveAck(a)
	case h.Type == wire.Reply:
		return n.receiveReply(a)
	case h.Portal >= wire.MaxPortals:
		return n.drop(a)
	case (h.Type == wire.Get || !h.Handle.IsNone()) && !n.mayOweResponse(a.hop):
		n.stats.Refused.Responses++
		return n.drop(a)
	case h.Portal == wire.PingPortal:
		return n.receiveOwn(a)
	}
	return n.receiveRequest(a)
}

// identify finds the records of the last hop and of the origin.
func (n *Node) identify(a *arrival) bool {
	if a.rail == n.loop {
		a.hop, a.origin = n.self, n.self
		return true
	}
	origin := wire.ProcessID{NID: a.header.Src, PID: a.header.SrcPID}
	var err error
	if a.hop = a.rail.lastHeard; a.hop == nil || a.hop.id != a.from || a.hop.cell.Removed() {
		if a.hop, err = n.remoteFor(a.from); err != nil {
			n.hangUp(a) // LNet has no other way to say no
			return false
		}
	}
	if origin == a.from {
		a.origin = a.hop
		return true
	}
	if a.origin, err = n.remoteFor(origin); err != nil {
		return false
	}
	a.origin.usedAt = n.clock.now
	return true
}

// hangUp closes the connections of the message's last hop.
func (n *Node) hangUp(a *arrival) {
	ni, from := a.rail.ni, a.from
	n.later(action{backend: func() { ni.Disconnect(from) }})
}

func (n *Node) drop(a *arrival) verdict {
	n.countDropped(a.rail, a.hop, a.header.Type, int(a.header.PayloadLength))
	return verdict{}
}

func (n *Node) newReceipt(a *arrival, use use) *receipt {
	r, id := n.receipts.New(&n.serial)
	h, e := a.header, &r.event
	r.id, r.use, r.rail, r.hop, r.origin, r.handle = id, use, a.rail, a.hop, a.origin, h.Handle
	e.Source, e.Target = wire.ProcessID{NID: h.Src, PID: h.SrcPID}, wire.ProcessID{NID: h.Dst, PID: h.DstPID}
	e.Initiator, e.Sender = e.Source, a.from
	if a.origin.known != nil {
		e.Initiator.NID = a.origin.primary()
	}
	e.Kind, e.Portal, e.MatchBits, e.HdrData, e.Requested = EventPut, h.Portal, h.MatchBits, h.HdrData, int(h.PayloadLength)
	if h.Type == wire.Get {
		e.Kind, e.Requested = EventGet, int(h.Length)
	}
	return r
}

func (n *Node) release(r *receipt) {
	n.receipts.Free(r.id)
	n.load.signal()
}

// awaited returns the request that a response names, if it still wants one.
func (n *Node) awaited(h *wire.Header, kind wire.MsgType) *message {
	m := n.messages.Find(h.Handle.Object)
	if m == nil || m.role != roleRequest || m.tx.Header.Type != kind || m.tx.Header.Handle != h.Handle ||
		m.tx.ID == 0 || m.answered || m.reply != nil {
		return nil
	}
	return m
}

func (n *Node) receiveAck(a *arrival) verdict {
	m := n.awaited(a.header, wire.Put)
	if m == nil {
		return n.drop(a)
	}
	n.countReceived(a.rail, a.hop, wire.Ack, 0)
	m.answer(min(int(a.header.Length), m.data.Len()))
	n.settle(m)
	return verdict{}
}

func (n *Node) receiveReply(a *arrival) verdict {
	m, length := n.awaited(a.header, wire.Get), int(a.header.PayloadLength)
	if m == nil || m.verdict != nil {
		return n.drop(a)
	}
	m.arrived = true
	if length > m.data.Len() {
		n.interrupt(m, fmt.Errorf("%w: %d bytes came for a GET of %d", ErrBadReply, length, m.data.Len()))
		return n.drop(a)
	}
	if m.state < sending { // an earlier attempt is answered while the next one waits
		n.withdraw(m)
		m.state = awaitingAnswer
	}
	r := n.newReceipt(a, forReply)
	r.request, r.dst, m.reply = m, m.data.Slice(0, length), r
	return verdict{accept: r}
}

func (n *Node) receiveRequest(a *arrival) verdict {
	p := n.passive.portals[a.header.Portal]
	if p == nil {
		return n.drop(a)
	}
	match, outcome := p.entries.Match(a.header, a.origin)
	if outcome == portal.None && p.lazy && a.header.Type == wire.Put {
		return n.holdLazily(a, p)
	}
	if outcome != portal.Matched {
		return n.drop(a)
	}
	r := n.newReceipt(a, forBuffer)
	n.bind(r, match)
	if a.header.Type == wire.Put {
		return verdict{accept: r}
	}
	return n.reply(a, r, r.dst)
}

// Received implements lnd.Handler.
func (r *rail) Received(id uint64, result lnd.Result) {
	n := r.node
	n.mu.Lock()
	n.received(n.receipts.At(id), &result)
	n.unlock()
}

func (n *Node) received(r *receipt, result *lnd.Result) {
	kind, length := wire.Put, r.dst.Len()
	switch r.use {
	case forReply:
		kind = wire.Reply
	case forForwarding:
		kind = r.forward.tx.Header.Type
	}
	var err error
	if result.Status == lnd.OK {
		n.countReceived(r.rail, r.hop, kind, length)
	} else {
		n.countDropped(r.rail, r.hop, kind, length)
		err = causeOf(result)
	}

	switch r.use {
	case forBuffer:
		n.conclude(r, err)
	case forPush:
		n.pushReceived(r, err)
	case forForwarding:
		n.forwardReceived(r, err)
	case forReply:
		m := r.request
		m.reply = nil
		n.release(r)
		if err == nil {
			m.answer(length)
		} else if m.state >= sending {
			m.failure = *result
			m.failure.MayHaveArrived = true
		}
		n.settle(m)
	}
}

// conclude ends the transfer of a receipt: its payload is stored, or the REPLY or
// forwarded message that it caused has ended.
func (n *Node) conclude(r *receipt, err error) {
	if r.use == forForwarding {
		n.endForwarding(r)
		return
	}
	r.event.Err = err
	r.attachment.transfers--
	n.post(r)
}

func (n *Node) mayOweResponse(hop *remote) bool {
	limit := n.config.Limits.Responses
	return n.load.responses < limit && hop.responses < max(1, limit/4)
}

// newResponse makes an ACK or REPLY that goes back the way its request came.
func (n *Node) newResponse(kind wire.MsgType, to wire.ProcessID, handle wire.Handle, r *rail, hop, origin *remote) *message {
	m := n.newMessage(roleResponse, to)
	m.debtor = hop
	hop.responses++
	n.load.responses++
	h := &m.tx.Header
	h.Type, h.Handle, h.SrcPID, h.DstPID = kind, handle, n.config.PID, to.PID
	if r != n.loop {
		m.rail, m.hop = r, hop
		m.request.Dst, m.request.Source, m.request.Response, m.request.Unpinned = origin.cell, r.cell, true, true
		if hop != origin {
			m.request.Via = hop.cell
		}
	}
	return m
}

// respond sends a response. It needs no selection unless its path is in doubt.
func (n *Node) respond(m *message) {
	sound := m.rail != nil && (m.directRx != nil || !m.rail.linkDown && m.hop.watches == 0 && !n.viaRemovedRoute(&m.request))
	if !sound || n.phase >= stopping {
		n.place(m)
		return
	}
	m.path = n.sel.PathTo(m.rail.cell, m.hop.cell)
	m.path.Dst = m.request.Dst
	n.address(m)
	n.takeCredits(m)
}

// reply answers a GET with data. The receipt may be nil.
func (n *Node) reply(a *arrival, r *receipt, data lnd.Buffer) verdict {
	h := a.header
	n.countReceived(a.rail, a.hop, wire.Get, 0)
	m := n.newResponse(wire.Reply, wire.ProcessID{NID: h.Src, PID: h.SrcPID}, h.Handle, a.rail, a.hop, a.origin)
	m.source, m.tx.Payload, m.tx.Header.PayloadLength = r, data, uint32(data.Len())
	direct := a.rx.Direct()
	if direct {
		m.directRx = a.rx
	}
	m.credited = !direct && h.Portal != wire.PingPortal
	n.respond(m)
	return verdict{kept: direct}
}

// acknowledge sends the ACK of a stored PUT, if its sender asked for one.
func (n *Node) acknowledge(r *receipt) {
	if r.handle.IsNone() {
		return
	}
	m := n.newResponse(wire.Ack, r.event.Source, r.handle, r.rail, r.hop, r.origin)
	m.tx.Header.MatchBits, m.tx.Header.Length = r.event.MatchBits, uint32(r.dst.Len())
	n.respond(m)
}

// heard records a sign of life on a path.
func (n *Node) heard(r *rail, hop *remote) {
	first := !hop.cell.EverHeard()
	n.sel.Heard(r.cell, hop.cell)
	if first {
		n.watchAiling(hop.cell.Peer())
	}
	now := n.clock.now
	r.lastHeard, r.heardAt, hop.heardAt, hop.usedAt = hop, now, now, now
	if hop.watches > 0 || hop.cell.Health() < selector.MaxHealth || n.sel.Suspect(r.cell, hop.cell) {
		n.pathAnswered(r, hop)
	}
	if r.deserted {
		n.reviewRails(now)
	}
}
