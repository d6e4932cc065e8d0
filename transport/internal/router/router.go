// Package router bounds and shares out the memory in which a router holds the messages
// that it forwards. A message is charged to the address that sent it and to its next
// hop, so that neither a sick sender nor a sick destination can take the buffers of
// the others. The package reads no clock and calls no backend.
package router

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/internal/share"
	"github.com/lnetgo/lnetgo/wire"
)

// Classes is the number of buffer sizes: tiny, small and large.
const Classes = 3

// Sizes are the payload bytes that a buffer of each class holds.
var Sizes = [Classes]int{0, 4096, wire.MTU}

// Patience is how long a sender or a next hop that makes no progress keeps buffers while
// other messages wait. It outlasts a receiver that pauses for a few seconds.
const Patience = 5 * time.Second

// ClassOf returns the class for a payload of at most wire.MTU bytes.
func ClassOf(length int) int {
	class := 0
	for length > Sizes[class] {
		class++
	}
	return class
}

// Account stands for one address, as a sender and as a next hop. The zero value is ready
// for use.
type Account struct {
	shares  atomic.Pointer[shares]
	gateway atomic.Bool
}

type shares struct{ from, to [Classes]share.Account }

// Enlarge gives the address a router's share as a sender.
func (a *Account) Enlarge() {
	a.gateway.Store(true)
	if s := a.shares.Load(); s != nil {
		s.enlargeSender()
	}
}

func (s *shares) enlargeSender() {
	for class := range s.from {
		s.from[class].Enlarge()
	}
}

func (a *Account) open() *shares {
	if s := a.shares.Load(); s != nil {
		return s
	}
	s := new(shares)
	for class := range s.to {
		s.to[class].Enlarge() // more than a sender's, so that no one sender can use it up
	}
	if a.shares.CompareAndSwap(nil, s) && a.gateway.Load() {
		s.enlargeSender()
	}
	return a.shares.Load()
}

// State is how far a Transit has come.
//
//	Idle -> (Waiting ->) Receiving -> Sending -> Idle
type State uint8

// The states.
const (
	Idle      State = iota
	Waiting         // its header is unanswered, which holds back the sender
	Receiving       // it has a buffer, which its sender fills
	Sending         // it waits for its next hop
)

// Transit is a forwarded message's hold on a buffer. The lock of its shard guards it.
type Transit struct {
	// Waiter.Owner is for the caller.
	share.Waiter

	state  State
	class  int
	since  time.Duration // it entered its state
	buffer buffer
	_      [56]byte // fills whole cache lines, so that shards share none
}

// State returns the transit's state.
func (t *Transit) State() State { return t.state }

// Since returns when the transit entered its state.
func (t *Transit) Since() time.Duration { return t.since }

func (t *Transit) become(next State, now time.Duration) { t.state, t.since = next, now }

// Cache is a shard's stock of buffers. The zero value is empty.
type Cache struct {
	stocks [Classes]share.Stock
	spare  [Classes][]buffer // never more than the stock has units
}

// Stocked returns how many buffers of a class the cache has reserved.
func (c *Cache) Stocked(class int) int { return int(c.stocks[class].Units()) }

// Router is the buffers of all classes. It is safe for concurrent use.
type Router struct {
	pools  [Classes]share.Pool
	arenas arenas
}

// New returns a router with counts[c] buffers of class c, which takes memory as it
// needs it. If perSender is not zero, it is each sender's share of each class.
func New(counts [Classes]int, perSender int, memory Memory) *Router {
	r := &Router{arenas: arenas{memory: memory, counts: counts}}
	for class, count := range counts {
		r.pools[class].Init(share.Rules{Limit: int64(count), Fixed: int64(perSender), Patience: Patience})
	}
	return r
}

// Admit reserves a buffer for an idle transit. If it cannot, the transit is Waiting: its
// Waiter turns up in this Woken or a later one, and the caller then calls Admitted.
func (r *Router) Admit(t *Transit, c *Cache, length int, from, to *Account, now time.Duration) share.Woken {
	t.class = ClassOf(length)
	t.Claim = share.Claim{From: &from.open().from[t.class], To: &to.open().to[t.class], Units: 1}
	if r.pools[t.class].Take(&c.stocks[t.class], t.Claim, now) {
		t.become(Receiving, now)
		return share.Woken{}
	}
	t.become(Waiting, now)
	return r.pools[t.class].Wait(&t.Waiter, now)
}

// Admitted ends the wait of a transit that was woken. It returns false, and leaves the
// transit idle, if its next hop has stalled.
func (t *Transit) Admitted(now time.Duration) bool {
	if t.Granted {
		t.become(Receiving, now)
	} else {
		t.become(Idle, now)
	}
	return t.Granted
}

// Cancel ends the wait of a transit, unless it has been woken already.
func (r *Router) Cancel(t *Transit, now time.Duration) (bool, share.Woken) {
	canceled, woken := r.pools[t.class].Cancel(&t.Waiter, now)
	if canceled {
		t.become(Idle, now)
	}
	return canceled, woken
}

// Buffer returns the memory of a transit that is Receiving, on the NUMA node if that is
// not negative. If it returns false, the caller calls Grow and tries again.
func (r *Router) Buffer(t *Transit, c *Cache, length, numaNode int) ([]byte, bool) {
	if t.class == 0 {
		return nil, true
	}
	spare := &c.spare[t.class]
	if last := len(*spare) - 1; last >= 0 {
		if t.buffer, *spare = (*spare)[last], (*spare)[:last]; t.buffer.arena.numaNode == numaNode {
			return t.buffer.bytes[:length], true
		}
		t.buffer.free()
	}
	if t.buffer = r.arenas.of(t.class, numaNode).take(); t.buffer.arena == nil {
		return nil, false
	}
	return t.buffer.bytes[:length], true
}

// Grow maps and registers more buffers for payloads of that length, unless some are free.
// It may block, so the caller holds no lock.
func (r *Router) Grow(length, numaNode int) error { return r.arenas.grow(ClassOf(length), numaNode) }

// Received records that the payload has come.
func (t *Transit) Received(now time.Duration) { t.become(Sending, now) }

// Release gives back the buffer of a transit that is not Waiting.
func (r *Router) Release(t *Transit, c *Cache, forwarded bool, now time.Duration) (woken share.Woken) {
	if t.state == Idle {
		return woken
	}
	t.become(Idle, now)
	b, stock := t.buffer, &c.stocks[t.class]
	t.buffer = buffer{}
	if b.arena != nil {
		c.spare[t.class] = append(slices.Grow(c.spare[t.class], 2), b) // two fill a cache line
	}
	woken = r.pools[t.class].Give(stock, t.Claim, now, forwarded)
	c.shed(t.class)
	return woken
}

func (c *Cache) shed(class int) {
	for spare := &c.spare[class]; len(*spare) > c.Stocked(class); *spare = (*spare)[:len(*spare)-1] {
		(*spare)[len(*spare)-1].free()
	}
}

// Forfeits reports whether a transit is to be dropped because whoever it waits for, its
// sender or its next hop, has stalled while other messages wait. Until such a next hop
// takes a message again, it may hold one buffer, and further messages to it are refused.
func (r *Router) Forfeits(t *Transit, now time.Duration) bool {
	pool, overdue := &r.pools[t.class], now-t.since >= Patience
	switch {
	case t.state == Receiving: // others do not wait for a suspended hop's one buffer, but they need it
		return overdue && (t.To.Suspended() || pool.Forfeits(t.From, now))
	case t.state == Sending && (overdue || t.To.Suspended()) && pool.Forfeits(t.To, now):
		t.To.Suspend()
		return true
	}
	return false
}

// Flush returns what a shard has cached, and calls wake with the waiters that this serves.
func (r *Router) Flush(c *Cache, now time.Duration, wake func(share.Woken)) {
	for class := range r.pools {
		wake(r.pools[class].Flush(&c.stocks[class], now))
		c.shed(class)
	}
}

// Usage returns how many buffers of a class are in use or cached, and the most that were.
func (r *Router) Usage(class int) (out, most int) {
	return int(r.pools[class].Out()), int(r.pools[class].Peak())
}

// Trim unmaps the memory of each class and NUMA node that is wholly unused. It may block.
func (r *Router) Trim() error { return r.arenas.trim() }
