package transport

// A router chooses the next hop when a header arrives, receives the message whole into a
// buffer that is charged to both hops, and sends it on. While it can have no buffer the
// header stays unanswered, which holds back the sender.

import (
	"errors"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/transport/internal/paths"
	"github.com/lnetgo/lnetgo/transport/internal/peers"
	"github.com/lnetgo/lnetgo/transport/internal/router"
	"github.com/lnetgo/lnetgo/transport/internal/wheel"
	"github.com/lnetgo/lnetgo/wire"
)

// forwarding is a shard's part of a router.
type forwarding struct {
	buffers router.Cache
	routed  paths.Counts
	_       [56]byte // fills whole cache lines
}

func (b RouterBuffers) counts() [router.Classes]int { return [...]int{b.Tiny, b.Small, b.Large} }

// SetForwarding turns routing on or off, and tells peers. Once off, the node still
// forwards for RouterCheckInterval plus RouterPingTimeout, by when every user of
// the route has noticed, so that no message is lost.
func (n *Node) SetForwarding(on bool) error {
	defer n.lockControl().unlockAside()
	switch c := n.live.Load(); {
	case !n.running():
		return ErrClosed
	case on == n.forwarding():
		return nil
	case !c.discoverable():
		return invalid("a router must listen, with PID %d", wire.LustrePID)
	case n.router.Load() == nil:
		n.router.Store(router.New(c.RouterBuffers.counts(), c.RouterBuffers.PerPeer, &n.regions))
	}
	until := wheel.Never
	if !on {
		until = n.now() + n.live.Load().routerSilence()
	}
	n.forwardUntil.Store(int64(until))
	n.peers.SetForwarding(on)
	return nil
}

func (n *Node) forwarding() bool { return time.Duration(n.forwardUntil.Load()) == wheel.Never }

// receiveForOther handles a message that is not addressed to the NI that it came by.
func (n *Node) receiveForOther(a *arrival, h *wire.Header) {
	var request selector.Request
	var path selector.Path
	if reason := n.chooseNextHop(a, h, &request, &path); reason != nil {
		n.drop(a, h, reason)
		return
	}
	hop := peers.RemoteOf(path.Next)
	sh := shardOf(hop)
	s := sh.lock()
	defer s.unlock()
	r := sh.receive(a, h, forForwarding)
	if !n.running() {
		s.dropReceived(r, closing)
		return
	}
	m := s.newMessage(sh, roleForward)
	m.Tx.Header = *h
	m.request = request
	m.target.NID, m.target.PID = h.Dst, h.DstPID
	m.Credited, m.source, r.message = true, r, m
	m.setPath(&path)
	if sh.forwarding == nil {
		sh.forwarding = sh.supplies.forwarding.New()
	}
	if r.transit == nil {
		r.transit = sh.supplies.transits.New()
	}
	r.transit.Owner = r
	sh.timers.Soon(&r.timer, r)
	s.wake(n.router.Load().Admit(r.transit, &sh.forwarding.buffers, int(h.PayloadLength), &a.hop.Address.Router, &hop.Address.Router, s.now()))
	if r.transit.State() == router.Receiving {
		s.receiveIntoBuffer(r)
	}
}

// chooseNextHop selects the path of a message for another node, or says why it has none.
func (n *Node) chooseNextHop(a *arrival, h *wire.Header, request *selector.Request, path *selector.Path) *dropReason {
	switch {
	case h.Dst.Net() == a.rail.NID.Net() || n.selector.Local(h.Dst) != nil || a.rx.Direct():
		return wrongInterface
	case n.now() >= time.Duration(n.forwardUntil.Load()):
		return notForwarding
	case !peers.IsInterfaceNID(h.Dst) || h.DstPID == wire.AnyPID || !n.peers.CanReach(h.Dst.Net()):
		return noRoute // before it costs a buffer or a place among the peers
	case h.Src.Net() == h.Dst.Net():
		return forgedSource
	case harmsPingPortal(h):
		return harmful
	}
	dst := n.recordNamedBy(a.hop, wire.ProcessID{NID: h.Dst, PID: h.DstPID})
	if dst == nil {
		return noRecord
	}
	// Only a Multi-Rail origin recognises an answer that comes from another of the destination's NIDs.
	request.Dst, request.Forward, request.Exact = dst.Cell, true, !a.origin.Cell.Peer().MultiRail()
	err := n.selector.Select(request, path)
	if err == nil && path.Next != a.hop.Cell && peers.RailOf(path.Local).Ready() {
		return nil
	}
	defer n.lockControl().unlock() // which also waits for a rail that is being added
	if err != nil {
		_ = n.peers.NoPath(dst.Cell, err) // for the probes that it starts
	} else if path.Next != a.hop.Cell {
		return nil
	}
	n.counters.errors.Add(1)
	return noPath
}

// harmsPingPortal reports a request that a kernel's portal 0 cannot bear. A kernel does not
// check a GET's offset into its ping buffer, nor does 2.12 a push's. It holds a PUT that is no
// push for ever, with the connection that it came by.
func harmsPingPortal(h *wire.Header) bool {
	request := h.Type == wire.Get || h.Type == wire.Put
	return request && h.Portal == wire.PingPortal && (h.Offset != 0 || h.Type == wire.Put && h.MatchBits != wire.PingMatchBits)
}

// isBadPush reports a push whose payload is not whole ping info. A kernel believes the sizes
// that it states, and would take the rest from an earlier peer's push or from beyond its buffer.
func isBadPush(h *wire.Header, payload []byte) bool {
	if h.Type != wire.Put || h.Portal != wire.PingPortal {
		return false
	}
	_, err := wire.ParsePingInfo(payload)
	return err != nil
}

// bufferGranted ends the wait of a header. The caller holds no lock.
func (n *Node) bufferGranted(r *rxMessage) {
	s := r.shard.lock()
	defer s.unlock()
	if r.shard.timers.Soon(&r.timer, r); r.transit.Admitted(n.now()) {
		s.receiveIntoBuffer(r)
	} else {
		n.counters.refusedRouterBuffers.Add(1)
		s.dropForwarded(r, hopStalled)
	}
}

// receiveIntoBuffer takes a buffer on the NUMA node of the adapter that will fill it.
func (s *section) receiveIntoBuffer(r *rxMessage) {
	n := s.node
	pool, length, numaNode := n.router.Load(), int(r.header.PayloadLength), r.rail.Info.NUMANode
	if r.abortCause != nil {
		s.dropForwarded(r, closing)
	} else if buffer, ok := pool.Buffer(r.transit, &r.shard.forwarding.buffers, length, numaNode); ok {
		r.dst = lnd.Bytes(buffer)
		s.accept(r)
	} else {
		s.later(action{callIndirectly, func() { n.growRouter(r, length, numaNode) }})
	}
}

func (n *Node) growRouter(r *rxMessage, length, numaNode int) {
	err := n.router.Load().Grow(length, numaNode)
	s := r.shard.lock()
	defer s.unlock()
	if err != nil {
		n.counters.refusedRouterBuffers.Add(1)
		s.warn("could not allocate router buffers", "cause", err)
		s.dropForwarded(r, noMemory)
		return
	}
	s.receiveIntoBuffer(r)
}

func (s *section) forwardReceived(r *rxMessage, ok bool) {
	n, m := s.node, r.message
	if !ok || r.abortCause != nil {
		n.counters.errors.Add(1)
		s.discard(m, false)
		s.endForwarding(r, false)
		return
	}
	if isBadPush(&r.header, r.dst.First()) {
		s.dropForwarded(r, harmful)
		return
	}
	r.transit.Received(s.now())
	m.Tx.Payload = r.dst
	p := &m.path
	if n.inDoubt(p) || n.phase.Load() >= stopping || m.routed() && peers.MayLoop(p) {
		s.placeLater(m)
	} else {
		s.launch(m)
	}
}

// dropForwarded discards a message that has not been sent on.
func (s *section) dropForwarded(r *rxMessage, reason *dropReason) {
	s.discard(r.message, false)
	s.releaseBuffer(r, false)
	s.dropReceived(r, reason)
}

func (s *section) endForwarding(r *rxMessage, forwarded bool) {
	s.releaseBuffer(r, forwarded)
	s.release(r)
}

func (s *section) releaseBuffer(r *rxMessage, forwarded bool) {
	s.wake(s.node.router.Load().Release(r.transit, &r.shard.forwarding.buffers, forwarded, s.now()))
	r.transit.Owner = nil // or their pages would keep each other
}

// stopWaitingForBuffer drops a message if it waits for a buffer, and reports whether it did.
func (s *section) stopWaitingForBuffer(r *rxMessage, reason *dropReason) bool {
	if r.transit.State() != router.Waiting {
		return false
	}
	canceled, woken := s.node.router.Load().Cancel(r.transit, s.now())
	if s.wake(woken); canceled {
		s.dropForwarded(r, reason)
	}
	return canceled
}

var errStalled = errors.New("it made no progress, and the router needs the buffer")

// reviewTransit keeps a stalled sender or next hop from stopping other traffic.
func (s *section) reviewTransit(r *rxMessage, now time.Duration) {
	n, t, m := s.node, r.transit, r.message
	if t.State() == router.Waiting {
		if deadline := t.Since() + n.live.Load().TransactionTimeout; now < deadline {
			r.shard.timers.At(&r.timer, r, deadline)
		} else if s.stopWaitingForBuffer(r, noBufferCame) {
			n.counters.refusedRouterBuffers.Add(1)
		}
		return
	}
	if r.abortCause != nil || m.aborted() {
		return
	}
	if !n.router.Load().Forfeits(t, now) {
		r.shard.timers.At(&r.timer, r, now+stallCheck)
		return
	}
	n.counters.refusedRouterBuffers.Add(1)
	if t.State() == router.Receiving {
		s.logDrop(&r.arrival, &r.header, senderStalled)
		s.abortReceive(r, errStalled)
	} else {
		s.logDrop(&r.arrival, &r.header, hopStalled)
		s.interrupt(m, errStalled)
	}
}
