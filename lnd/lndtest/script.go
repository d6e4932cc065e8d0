package lndtest

import (
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/lnd/intercept"
	"github.com/lnetgo/lnetgo/wire"
)

// Cut silently separates nid from everything, as a dead switch port does.
// Messages wait in their connection's buffer and dials hang. Whoever has sent or
// dialled is told lnd.Silent after 250 ms, and after its Config.Timeout the
// epoch ends, with lnd.NetworkTimeout or for a dial lnd.ConnectError, and what
// waited is lost.
func (n *Network) Cut(nid wire.NID) { n.change(nid, func(s *site) { s.cut = true }) }

// Heal undoes Cut. What still waits is delivered, and an end whose peer has given
// up meanwhile learns of it.
func (n *Network) Heal(nid wire.NID) { n.change(nid, func(s *site) { s.cut = false }) }

// CutPair is Cut for the path between two NIDs alone, in both directions.
func (n *Network) CutPair(a, b wire.NID) {
	n.change(a, func(s *site) {
		n.cutPairs[[2]*site{s, n.site(b)}] = true
		n.cutPairs[[2]*site{n.site(b), s}] = true
	})
}

// HealPair undoes CutPair.
func (n *Network) HealPair(a, b wire.NID) {
	n.change(a, func(s *site) {
		delete(n.cutPairs, [2]*site{s, n.site(b)})
		delete(n.cutPairs, [2]*site{n.site(b), s})
	})
}

// SetLink takes the link of nid down or brings it up. The NIs there are told at
// once; to their peers a link that is down is a Cut.
func (n *Network) SetLink(nid wire.NID, up bool) {
	n.change(nid, func(s *site) {
		if s.down != up {
			return
		}
		s.down = !up
		for _, at := range s.nis {
			at.post(event{kind: linkEvent, up: up})
			if !up {
				at.endAll(failure(lnd.LocalDropped, lnd.StageTransfer, errLinkDown), abruptly)
			}
		}
	})
}

// Reset breaks the connections between a and b, or all of a's if b is
// wire.AnyNID(). Both ends see lnd.RemoteDropped, and unread messages are lost.
func (n *Network) Reset(a, b wire.NID) {
	n.change(a, func(s *site) {
		for c := range s.conns {
			other := c.far
			if other == s {
				other = c.ni.site
			}
			if c.other != nil && (b.IsAny() || other.nid == b) {
				c.end(failure(lnd.RemoteDropped, lnd.StageTransfer, errReset), abruptly)
			}
		}
	})
}

// FailDials makes every dial to nid fail with a status, normally one of
// lnd.AddressError, lnd.Unreachable, lnd.ConnectError and lnd.Rejected, until it
// is called with lnd.OK. Connections that exist are left alone.
func (n *Network) FailDials(nid wire.NID, status lnd.Status) {
	n.change(nid, func(s *site) { s.dialFailure = status })
}

// SetDelay makes every message to or from nid take d longer. It is counted once
// for each end that has it.
func (n *Network) SetDelay(nid wire.NID, d time.Duration) {
	n.change(nid, func(s *site) { s.delay = d })
}

// Pause stops the NIs at nid from reading, as SIGSTOP does. Their senders are not
// told lnd.Silent; they fill their buffers, wait, and end with lnd.RemoteTimeout.
func (n *Network) Pause(nid wire.NID) { n.change(nid, func(s *site) { s.paused = true }) }

// Resume undoes Pause.
func (n *Network) Resume(nid wire.NID) { n.change(nid, func(s *site) { s.paused = false }) }

// Message is one hop of an LNet message, and Action what an interceptor does to it.
type (
	Message = intercept.Message
	Action  = intercept.Action
)

// Intercept has f decide the fate of every message as it is sent, until remove
// is called. Of several interceptors, the oldest that acts prevails. f runs on
// the senders' goroutines; it may call the Network, and must not block.
func (n *Network) Intercept(f func(Message) Action) (remove func()) {
	return n.interceptors.AddOutgoing(f)
}

// Release ends the wait of the messages whose Action had that Tag.
func (n *Network) Release(tag any) { n.interceptors.Release(tag) }

// Reorder lets small messages overtake bulk, until stop is called. So they do over TCP,
// where they have a connection of their own. Each message of 1 KiB or more takes up to
// 2 ms longer, by a choice that the same seed and the same order of sends repeat.
func (n *Network) Reorder(seed uint64) (stop func()) {
	const leastBulk, longest = 1 << 10, 2 * time.Millisecond
	var mu sync.Mutex
	random := rand.New(rand.NewPCG(seed, 0))
	return n.reordering.AddOutgoing(func(m Message) Action {
		if wire.HeaderSize+m.Payload.Len() < leastBulk {
			return Action{}
		}
		mu.Lock()
		defer mu.Unlock()
		return Action{Delay: 1 + time.Duration(random.Int64N(int64(longest)))}
	})
}

// Observe shows f every message just before its receiver sees it, until remove
// is called. f runs on the receivers' goroutines; it may call the Network.
func (n *Network) Observe(f func(Message)) (remove func()) { return n.observers.add(f) }

// hooks is a list of functions that is read without a lock.
type hooks[F any] struct {
	mu      sync.Mutex
	current atomic.Pointer[[]*F]
}

func (h *hooks[F]) list() []*F {
	if list := h.current.Load(); list != nil {
		return *list
	}
	return nil
}

func (h *hooks[F]) add(f F) (remove func()) {
	h.edit(func(list []*F) []*F { return append(list, &f) })
	return func() {
		h.edit(func(list []*F) []*F { return slices.DeleteFunc(list, func(g *F) bool { return g == &f }) })
	}
}

func (h *hooks[F]) edit(change func([]*F) []*F) {
	h.mu.Lock()
	defer h.mu.Unlock()
	list := change(slices.Clone(h.list()))
	h.current.Store(&list)
}
