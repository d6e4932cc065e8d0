package transport

import (
	"github.com/lnetgo/lnetgo/transport/internal/portal"
)

// SetLazy makes a portal hold each PUT that matches nothing until a buffer is
// attached for it, for at most Limits.LazyTimeout. Over TCP that holds up the
// sender's whole connection. Turning it off drops what waits.
func (n *Node) SetLazy(index uint32, lazy bool) error {
	if err := checkPortal(index); err != nil {
		return err
	}
	n.mu.Lock()
	defer n.unlockAside()
	if n.phase != running {
		return ErrClosed
	}
	p := n.portal(index)
	p.lazy = lazy
	for !lazy && p.held.Len() > 0 {
		n.dropHeld(p.held.Front().Owner())
	}
	return nil
}

func (n *Node) holdLazily(a *arrival, p *portalState) verdict {
	limits, length := &n.config.Limits, int64(a.header.PayloadLength)
	if n.load.lazyMessages >= limits.LazyMessages || n.load.lazyBytes+length > limits.LazyBytes {
		n.stats.Refused.Lazy++
		return n.drop(a)
	}
	n.load.lazyMessages++
	n.load.lazyBytes += length
	r := n.newReceipt(a, forBuffer)
	r.held = a.rx
	p.held.PushBack(&r.link, r)
	return verdict{kept: true}
}

// rematch offers a new buffer to the PUTs that wait on its portal, oldest first.
func (n *Node) rematch(a *attachment) {
	p := a.portal
	for link := p.held.Front(); link != nil && !a.entry.Exhausted(); {
		r := link.Owner()
		link = link.Next()
		switch match, outcome := p.entries.Match(r.held.Header(), r.origin); outcome {
		case portal.Matched:
			n.bind(r, match)
			n.acceptHeld(r)
		case portal.Refused:
			n.dropHeld(r)
		}
	}
}

func (n *Node) acceptHeld(r *receipt) {
	rx, id, dst := r.held, r.id, r.dst
	n.unhold(r)
	n.later(action{other: func() { rx.Accept(id, dst) }})
}

func (n *Node) dropHeld(r *receipt) {
	rx := r.held
	n.countDropped(r.rail, r.hop, rx.Header().Type, int(rx.Header().PayloadLength))
	n.unhold(r)
	n.release(r)
	n.later(action{other: rx.Drop})
}

func (n *Node) unhold(r *receipt) {
	r.held = nil
	if r.use == forForwarding {
		n.router.held.Remove(&r.link)
		return
	}
	n.passive.portals[r.event.Portal].held.Remove(&r.link)
	n.load.lazyMessages--
	n.load.lazyBytes -= int64(r.event.Requested)
}

// expireHeld drops the headers that have waited too long for an answer.
func (n *Node) expireHeld(now instant) {
	if n.load.lazyMessages == 0 && n.router.held.Len() == 0 {
		return
	}
	for r := range n.receipts.All() {
		timeout, refused := n.config.Limits.LazyTimeout, &n.stats.Refused.Lazy
		if r.use == forForwarding {
			timeout, refused = n.config.TransactionTimeout, &n.stats.Refused.RouterBuffers
		}
		switch {
		case r.held == nil:
		case r.heldAt == 0:
			r.heldAt = now
		case now-r.heldAt >= timeout:
			*refused++
			n.warn("no buffer came for a waiting message", "from", r.event.Source, "portal", r.event.Portal, "type", r.held.Header().Type)
			n.dropHeld(r)
		}
	}
}
