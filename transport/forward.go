package transport

import (
	"errors"
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/transport/internal/list"
	"github.com/lnetgo/lnetgo/transport/internal/routerpool"
	"github.com/lnetgo/lnetgo/wire"
)

// router is the state of forwarding. A message is received whole into a pool
// buffer and then sent on. With no buffer free its header stays unanswered, which
// pushes back on the sender.
type router struct {
	on    bool
	since instant          // it was last turned on or off
	pool  *routerpool.Pool // nil unless it has ever been on
	held  list.List[receipt]
}

func newRouter(c *Config) router {
	if !c.Forward {
		return router{}
	}
	b := c.RouterBuffers
	return router{on: true, pool: routerpool.New([...]int{b.Tiny, b.Small, b.Large}, b.PerPeer)}
}

// SetForwarding turns routing on or off, and tells peers. Once off, the node still
// forwards for RouterCheckInterval plus RouterPingTimeout, by when every user of
// the route has noticed, so that no message is lost.
func (n *Node) SetForwarding(on bool) error {
	n.mu.Lock()
	defer n.unlockAside()
	switch {
	case n.phase != running:
		return ErrClosed
	case on == n.router.on:
		return nil
	case !n.discoverable():
		return invalid("a router must listen, with PID %d", wire.LustrePID)
	case n.router.pool == nil:
		c := n.config
		c.Forward = true
		n.router = newRouter(&c)
	}
	n.wake()
	n.router.on, n.router.since = on, n.clock.now
	n.reviewRails(n.clock.now)
	n.announce()
	return nil
}

func (n *Node) forwards() bool {
	return n.router.on || n.router.pool != nil && n.clock.now < n.router.since+n.config.routerSilence()
}

// canReach reports whether a local network or a route, alive or not, leads to net.
func (n *Node) canReach(net wire.Net) bool {
	return n.sel.HasNet(net) || slices.ContainsFunc(n.sel.Routes(), func(r *selector.Route) bool { return r.Spec().Net == net })
}

// receiveForOther handles a message that is not addressed to the NI it came by.
func (n *Node) receiveForOther(a *arrival) verdict {
	h := a.header
	if h.Dst.Net() == a.rail.spec.NID.Net() || n.sel.Local(h.Dst) != nil || a.rx.Direct() {
		n.warn("a message was sent to the wrong interface", "from", a.from, "to", h.Dst, "arrived_on", a.rail.spec.NID)
		n.hangUp(a)
		return n.drop(a)
	}
	if !n.forwards() {
		n.warn("dropped a message for another node: forwarding is off", "from", a.from, "to", h.Dst)
		return n.drop(a)
	}
	if !isInterfaceNID(h.Dst) || h.DstPID == wire.AnyPID {
		return n.drop(a)
	}
	if !n.canReach(h.Dst.Net()) { // before it costs a buffer or a place among the peers
		n.warn("dropped a message for another node: no route", "from", a.from, "to", h.Dst)
		return n.drop(a)
	}
	r := n.newReceipt(a, forForwarding)
	if n.startForwarding(r, h) {
		return verdict{accept: r}
	}
	r.held = a.rx
	n.router.held.PushBack(&r.link, r)
	return verdict{kept: true}
}

func (n *Node) startForwarding(r *receipt, h *wire.Header) bool {
	buffer, ok := n.router.pool.Take(int(h.PayloadLength), &r.hop.routerShare)
	if !ok {
		return false
	}
	r.scratch, r.dst = buffer, lnd.Bytes(buffer)
	m := n.newMessage(roleForward, r.event.Target)
	m.tx.Header, m.tx.Payload, m.source, m.credited = *h, r.dst, r, true
	m.request.Forward, m.reply = true, r // settle waits for the payload
	r.forward = m
	return true
}

func (n *Node) forwardReceived(r *receipt, err error) {
	m := r.forward
	m.reply = nil
	var dst *remote
	if err == nil {
		dst, err = n.remoteFor(m.target)
	}
	if err != nil {
		n.finish(m, errorOf(m, lnd.StageTransfer, err))
		return
	}
	// Only a Multi-Rail origin recognises an answer that comes from another of the destination's NIDs.
	m.request.Dst, m.request.Exact = dst.cell, !r.origin.cell.Peer().MultiRail()
	n.place(m)
}

// endForwarding frees a buffer, and gives it to the first header that can use it.
func (n *Node) endForwarding(r *receipt) {
	n.router.pool.Give(r.scratch, &r.hop.routerShare)
	n.release(r)
	for link := n.router.held.Front(); link != nil; link = link.Next() {
		if next := link.Owner(); n.startForwarding(next, next.held.Header()) {
			n.acceptHeld(next)
			return
		}
	}
}

// routerPatience is how long a silent next hop may keep buffers that others wait for.
const routerPatience = 5 * time.Second

var errDeadHop = errors.New("the next hop is silent, and the router needs the buffer")

// relieveRouter keeps one dead destination from stopping its senders' other traffic.
func (n *Node) relieveRouter(now instant) {
	if n.router.held.Len() == 0 || len(n.watched) == 0 {
		return
	}
	for m := range n.messages.All() {
		if w := n.watched[pathKey{m.rail, m.hop}]; m.role == roleForward && w != nil && w.deadAt != 0 && now >= w.deadAt {
			n.interrupt(m, errDeadHop)
		}
	}
}
