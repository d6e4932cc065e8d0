package transport

// A message comes in through these stages, in this order:
//
//	Arrived -> identify -> match -> (wait) -> Rx.Accept -> Received -> conclude -> deliver -> acknowledge

import (
	"net/netip"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport/internal/paths"
	"github.com/lnetgo/lnetgo/transport/internal/peers"
	"github.com/lnetgo/lnetgo/transport/internal/portal"
	"github.com/lnetgo/lnetgo/transport/internal/router"
	"github.com/lnetgo/lnetgo/transport/internal/wheel"
	"github.com/lnetgo/lnetgo/wire"
)

// An arrival is a header with what is known of its sender.
type arrival struct {
	rx          lnd.Rx // nil once it has been answered
	from        wire.ProcessID
	rail        *peers.Rail
	hop, origin *peers.Remote
}

// An rxMessage is an incoming message, from its header until nothing more is owed for it.
// An unlink event uses one too. The lock of its shard guards it. That is the shard of the
// last hop, of the operation that a REPLY answers, or of a forwarded message's next hop.
type rxMessage struct {
	rxState
	// Whoever makes an rxMessage sets these, so they are not cleared for the next.
	arrival
	id     uint64
	header wire.Header
	// These say how a PUT or GET for this node came.
	path       *paths.Path
	senderAddr netip.Addr

	// These are kept with the memory.
	shard   *shard
	timer   wheel.Timer[rxMessage]
	match   portal.Message
	event   *paddedEvent
	transit *router.Transit
}

type rxState struct {
	dst lnd.Buffer

	use      use
	accepted bool // a backend is storing its payload
	waiting  bool // on a lazy portal
	owes     bool // it holds a unit of Limits.Responses

	abortCause error // why it is being cut short
	err        error // for its event

	scratch []byte   // a push, or the payload of a PUT that waits
	message *message // the request that it answers, its own REPLY, or what it is forwarded as
}

// A paddedEvent fills whole cache lines, so that shards share none.
type paddedEvent struct {
	Event
	_ [32]byte
}

// use is what becomes of an incoming message.
type use uint8

const (
	forBuffer use = iota
	forUnlink
	forReply
	forPing
	forPush
	forForwarding
)

func (sh *shard) newRxMessage(use use) *rxMessage {
	sh.use()
	r, id := sh.receiving.New(&sh.Serial)
	if r.shard == nil {
		r.shard, r.match.Owner, r.match.Header = sh, r, &r.header
	}
	r.id, r.match.ID, r.use = id, id, use
	return r
}

func (sh *shard) receive(a *arrival, h *wire.Header, use use) *rxMessage {
	r := sh.newRxMessage(use)
	r.arrival = *a
	r.header = *h
	return r
}

func (s *section) release(r *rxMessage) {
	n, sh := s.node, r.shard
	if r.owes {
		n.responses.Give(&sh.responses, responseClaim(r.hop.Address), s.now(), r.err == nil)
	}
	if !sh.timers.IsSoon(&r.timer) { // the next message in this memory may want it so
		sh.timers.Stop(&r.timer)
	}
	sh.receiving.Free(r.id)
	r.rxState, r.rx = rxState{}, nil
}

// Arrived implements lnd.Handler.
func (b *backend) Arrived(rx lnd.Rx) {
	n, h := b.node, rx.Header()
	if h.Type == wire.Ack && n.receiveUsualAck(b.rail, rx, h) {
		return
	}
	var a arrival
	a.rx, a.from, a.rail = rx, rx.From(), b.rail
	switch reason := n.identify(b, &a, h); {
	case reason != nil:
		n.drop(&a, h, reason)
	case a.rail != n.loop && h.Dst != a.rail.NID:
		n.receiveForOther(&a, h)
	case n.live.Load().DropAsymmetric && a.origin != a.hop && !n.peers.IsGatewayTo(a.hop, h.Src.Net()):
		n.drop(&a, h, asymmetric)
	case h.Type == wire.Ack:
		n.receiveAck(&a, h)
	case h.Type == wire.Reply:
		n.receiveReply(&a, h)
	case h.Portal >= wire.MaxPortals:
		n.drop(&a, h, noMatch)
	default:
		n.receiveRequest(&a, h)
	}
}

// identify finds the records of the last hop and of the origin, or says why it cannot.
func (n *Node) identify(b *backend, a *arrival, h *wire.Header) *dropReason {
	switch {
	case a.rail == n.loop:
		a.hop, a.origin = n.peers.Self, n.peers.Self
		return nil
	case !n.running() || !a.rail.Ready() && !b.awaitOpen():
		return closing
	}
	if a.hop = n.peers.Find(a.from); a.hop == nil {
		ip := a.rx.RemoteAddr()
		s := n.lockControl()
		if a.hop, _ = n.peers.RememberCaller(a.from, ip); a.hop == nil {
			s.disconnect(a.rail, a.from) // LNet has no other way to say no
		}
		if s.unlock(); a.hop == nil {
			return noRecord
		}
	}
	if !n.peers.HeardAsUsual(a.rail, a.hop, n.now()) {
		n.heard(a.rail, a.hop)
	}
	if h.Src == a.from.NID && h.SrcPID == a.from.PID {
		a.origin = a.hop
	} else if a.origin = n.recordNamedBy(a.hop, wire.ProcessID{NID: h.Src, PID: h.SrcPID}); a.origin == nil {
		return noRecord
	}
	return nil
}

// recordNamedBy returns the record of a source or destination that a last hop has named,
// or nil if the hop's address may cause no more records.
func (n *Node) recordNamedBy(hop *peers.Remote, id wire.ProcessID) *peers.Remote {
	p := n.peers.Find(id)
	if p != nil {
		p.Touch(n.now())
		return p
	}
	defer n.lockControl().unlock()
	p, _ = n.peers.Remember(id, hop.Address)
	return p
}

// heard records a sign of life on a path. The caller holds no lock.
func (n *Node) heard(r *peers.Rail, hop *peers.Remote) {
	if !n.peers.HeardAsUsual(r, hop, n.now()) {
		defer n.lockControl().unlock()
		n.peers.Heard(r, hop)
	}
}

// maxStoredAtOnce is the largest payload that is copied under the locks, from a backend that
// has read it already.
const maxStoredAtOnce = 8 << 10

func (n *Node) receiveRequest(a *arrival, h *wire.Header) {
	var payload []byte
	if rx, ok := a.rx.(lnd.BufferedRx); ok && h.Type == wire.Put && h.PayloadLength <= maxStoredAtOnce {
		if payload, ok = rx.Payload(); !ok {
			payload = nil
		}
	}
	senderAddr, sh := a.rx.RemoteAddr(), shardOf(a.hop)
	s := sh.lock()
	r, now := sh.receive(a, h, forBuffer), s.now()
	r.path, r.senderAddr = a.hop.From(&a.rail.Rail), senderAddr
	owes := h.Type == wire.Get || !h.Handle.IsNone()
	r.owes = owes && n.running() &&
		(n.responses.TakeLeased(&r.path.Responses) || n.responses.Take(&sh.responses, responseClaim(a.hop.Address), now))
	switch {
	case !n.running():
		s.dropReceived(r, closing)
	case r.owes != owes:
		n.counters.refusedResponses.Add(1)
		s.dropReceived(r, tooManyResponses)
	case h.Portal == wire.PingPortal:
		s.receiveOwn(r)
	default:
		r.match.Sender, r.match.Account, r.match.Payload = a.origin, &a.hop.Address.Portal, payload
		outcome := n.portals.Match(&r.match, now)
		if r.match.Payload = nil; outcome >= portal.Stored {
			defer a.rx.Drop()
			s.stored(r, outcome)
			return
		}
		s.proceed(r, outcome)
	}
	s.unlock()
}

// stored goes on with a PUT that the portals have stored at once, and ends the section.
func (s *section) stored(r *rxMessage, outcome portal.Outcome) {
	r.rx = nil
	r.path.CountReceived(wire.Put, r.match.Length)
	switch outcome {
	case portal.Stored:
		s.retire(r)
	case portal.Notify:
		s.later(action{deliverEvent, r})
	}
	s.unlock()
}

// resume goes on with a message that has waited. The caller holds no lock.
func (r *rxMessage) resume(outcome portal.Outcome) {
	s := r.shard.lock()
	s.proceed(r, outcome)
	s.unlock()
}

// proceed acts on what the portals have made of a PUT or GET.
func (s *section) proceed(r *rxMessage, outcome portal.Outcome) {
	r.waiting = outcome == portal.Waiting
	switch outcome {
	case portal.Matched:
		s.transfer(r)
	case portal.Deferred:
	case portal.Waiting:
		s.waitLazily(r)
	case portal.LazyFull:
		s.node.counters.refusedLazy.Add(1)
		s.dropReceived(r, lazyFull)
	case portal.TooLong:
		s.dropReceived(r, tooLong)
	default:
		s.dropReceived(r, noMatch)
	}
}

// transfer moves the payload of a message that is bound to a buffer.
func (s *section) transfer(r *rxMessage) {
	b := r.match.Buffer
	if b.Contiguous {
		r.dst = lnd.Bytes(b.First[r.match.Offset:][:r.match.Length])
	} else {
		r.dst = b.Data.Slice(r.match.Offset, r.match.Length)
	}
	switch {
	case r.abortCause != nil:
		s.countDropped(&r.arrival, &r.header)
		s.dropPayload(r)
		s.conclude(r, incomplete(lnd.Canceled, r.abortCause))
	case r.header.Type == wire.Get:
		s.reply(r)
	case r.rx == nil:
		s.storeCopy(r)
	default:
		s.accept(r)
	}
}

// accept has the backend store the payload in r.dst. Received follows.
func (s *section) accept(r *rxMessage) {
	r.accepted = true
	s.later(action{acceptPayload, r})
}

// abortReceive cuts an incoming message short, or marks it to be cut when its turn comes.
// It needs the control lock.
func (s *section) abortReceive(r *rxMessage, cause error) {
	if r.abortCause == nil {
		r.abortCause = cause
	}
	if r.accepted {
		ni, from, id := r.rail.NI, r.from, r.id
		s.later(action{callBackend, func() { ni.Abort(from, id) }})
		r.shard.timers.Soon(&r.timer, r)
	} else if r.use == forBuffer && r.message != nil {
		s.interrupt(r.message, cause)
	}
}

// Received implements lnd.Handler.
func (b *backend) Received(id uint64, result lnd.Result) {
	n, ok := b.node, result.Status == lnd.OK
	sh := n.shardNamedBy(id)
	s := sh.lock()
	r := sh.receiving.Find(id)
	if r.use == forPush || r.use == forReply && (!ok || n.needsControl(r.message)) {
		s = s.escalate()
	}
	r.accepted, r.rx = false, nil
	if r.waiting {
		s.copyReceived(r, ok)
		s.unlock()
		return
	}
	if r.use == forBuffer && ok {
		r.path.CountReceived(wire.Put, r.match.Length)
		s.conclude(r, nil)
		s.unlock()
		return
	}
	var count receiveCount
	count.rail, count.hop, count.kind, count.length, count.taken = r.rail, r.hop, r.header.Type, r.dst.Len(), ok
	switch r.use {
	case forReply:
		s.replyReceived(r, &result)
	case forForwarding:
		s.forwardReceived(r, ok)
	case forPush:
		if ok {
			s.pushReceived(r)
		}
		s.release(r)
	default:
		s.conclude(r, r.failure(&result))
	}
	s.unlockCounting(&count)
}

// failure returns the Event.Err for the result of a receive.
func (r *rxMessage) failure(result *lnd.Result) error {
	switch {
	case result.Status == lnd.OK:
		return nil
	case r.abortCause != nil:
		return incomplete(result.Status, bothErrors{r.abortCause, causeOf(result)})
	}
	return incomplete(result.Status, causeOf(result))
}

// A receiveCount is a message that has yet to be counted for the path by which it came.
type receiveCount struct {
	rail   *peers.Rail
	hop    *peers.Remote
	kind   wire.MsgType
	length int
	taken  bool
}

func (s *section) count(c *receiveCount) {
	if p := s.pathTo(c.rail, c.hop); c.taken {
		p.CountReceived(c.kind, c.length)
	} else {
		p.CountDropped(c.kind, c.length)
	}
}

// unlockCounting is unlock that also counts a message, whose last hop can be in another shard.
func (s *section) unlockCounting(c *receiveCount) {
	sh := shardOf(c.hop)
	if s.shard == sh || s.isControl() {
		s.count(c)
		s.unlock()
		return
	}
	s.unlockThen(func() {
		sh.lock().count(c)
		sh.mu.Unlock()
	})
}
