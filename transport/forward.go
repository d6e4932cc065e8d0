package transport

import (
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport/internal/list"
	"github.com/lnetgo/lnetgo/transport/internal/routerpool"
	"github.com/lnetgo/lnetgo/wire"
)

// router is the state of forwarding. A message is received whole into a pool
// buffer and then sent on. With no buffer free its header stays unanswered, which
// pushes back on the sender.
type router struct {
	pool *routerpool.Pool // nil unless the node forwards
	held list.List[receipt]
}

func newRouter(c *Config) router {
	if !c.Forward {
		return router{}
	}
	b := c.RouterBuffers
	return router{pool: routerpool.New([...]int{b.Tiny, b.Small, b.Large}, b.PerPeer)}
}

// receiveForOther handles a message that is not addressed to the NI it came by.
func (n *Node) receiveForOther(a *arrival) verdict {
	h := a.header
	if h.Dst.Net() == a.rail.spec.NID.Net() || n.sel.Local(h.Dst) != nil || a.rx.Direct() {
		n.warn("a message was sent to the wrong interface", "from", a.from, "to", h.Dst, "arrived_on", a.rail.spec.NID)
		ni, from := a.rail.ni, a.from
		n.later(action{backend: func() { ni.Disconnect(from) }})
		return n.drop(a)
	}
	if n.router.pool == nil {
		n.warn("dropped a message for another node: forwarding is off", "from", a.from, "to", h.Dst)
		return n.drop(a)
	}
	if !isInterfaceNID(h.Dst) || h.DstPID == wire.AnyPID {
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
	m.request.Dst = dst.cell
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
