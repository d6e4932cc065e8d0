// Package paths keeps the attempts that a node has under way, their credits and their
// counters. A path is a local NI and a next hop, and has a list for each state of its
// attempts, so that news of a path visits nothing else.
//
// Each next hop belongs to one [Shard], whose lock the caller holds for every call that
// concerns the hop. The package reads no clock and calls no backend.
package paths

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/internal/list"
	"github.com/lnetgo/lnetgo/internal/share"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/transport/internal/slots"
	"github.com/lnetgo/lnetgo/transport/internal/wheel"
	"github.com/lnetgo/lnetgo/wire"
)

// creditPatience is how long an address that completes no send keeps a rail's credits
// from others.
const creditPatience = time.Second

// Rail is the sending side of a local NI, which all shards share.
type Rail struct {
	NID  wire.NID
	NI   lnd.NI
	Cell *selector.Local // nil for 0@lo
	// PeerCredits is the number of credits of each next hop.
	PeerCredits int

	credits     share.Pool
	step        int         // a shard publishes its load once that has changed by so much
	ranked      atomic.Bool // selection compares the rail with others
	load        atomic.Int64
	waiting     atomic.Int64 // attempts that wait for a credit
	mostWaiting atomic.Int64
}

// SetCredits sets the credits of a rail that is not in use yet.
func (r *Rail) SetCredits(total, perPeer int) {
	r.PeerCredits, r.step = perPeer, min(max(1, total/32), 32)
	r.credits.Init(share.Rules{Limit: int64(total), Floor: int64(perPeer), Patience: creditPatience})
}

// Rank has the rail publish its load to the selector. A node's only rail need not.
func (r *Rail) Rank() { r.ranked.Store(true) }

// Credits returns the number of credits.
func (r *Rail) Credits() int { return int(r.credits.Limit()) }

// FewestCredits returns the fewest that were free or, negated, the longest queue.
func (r *Rail) FewestCredits() int {
	return r.Credits() - int(r.credits.Peak()+r.mostWaiting.Load())
}

// HasWaiters reports whether an attempt waits for one of the rail's credits.
func (r *Rail) HasWaiters() bool { return r.waiting.Load() > 0 }

// Outbox takes the work that must be done once the shard's lock is released.
type Outbox interface {
	// Send hands an attempt to its backend.
	Send(*Attempt)
	// Wake calls Path.CreditGranted for each waiter whose Owner is a *Path.
	Wake(share.Woken)
}

// Shard holds the paths to some next hops.
type Shard struct {
	Outbox Outbox
	Serial slots.Serial
	Counters
	// Unanswered counts the attempts in that state.
	Unanswered int

	busy  wheel.Wheel[Path] // every path with an attempt, by the time of its next review
	rails []*railUse

	newRails *slots.Supply[railUse]
	newPaths *slots.Batch[Path]
}

// Supply makes a shard's paths and its parts of the rails.
type Supply struct {
	rails slots.Supply[railUse]
	paths slots.Batch[Path]
}

// SetSupply keeps what the shard makes away from other shards' memory.
func (s *Shard) SetSupply(from *Supply) { s.newRails, s.newPaths = &from.rails, &from.paths }

// railUse is one shard's part of a rail.
type railUse struct {
	rail            *Rail
	stock           share.Stock
	load, published int // attempts that hold a credit or wait for one
	counters        Counters
}

func (s *Shard) useOf(r *Rail) *railUse {
	for _, u := range s.rails {
		if u.rail == r {
			return u
		}
	}
	u := s.newRails.New()
	u.rail = r
	s.rails = append(s.rails, u)
	return u
}

// AddUse adds the shard's counters for a rail to total. It returns how many of the
// shard's attempts hold or wait for the rail's credits.
func (s *Shard) AddUse(r *Rail, total *Counters) (load int) {
	for _, u := range s.rails {
		if u.rail == r {
			total.Add(&u.counters)
			return u.load
		}
	}
	return 0
}

// ForgetRail drops the shard's record of a rail that has closed.
func (s *Shard) ForgetRail(r *Rail) {
	s.rails = slices.DeleteFunc(s.rails, func(u *railUse) bool { return u.rail == r })
}

// ResetCounters zeroes the counters of the shard and of its parts of the rails.
func (s *Shard) ResetCounters() {
	s.Counters = Counters{}
	for _, u := range s.rails {
		u.counters = Counters{}
	}
}

// Busy returns the paths that may have an attempt, in no order.
func (s *Shard) Busy() []*Path { return s.busy.All() }

// Idle reports whether the shard has no use for a tick.
func (s *Shard) Idle() bool { return s.busy.Len() == 0 }

// Tick returns the stocks of credits, and calls review for each path that is due
// or has been used since the last tick. That returns when it wants to see the path again.
func (s *Shard) Tick(now time.Duration, review func(*Path) time.Duration) {
	s.busy.Expire(now, func(p *Path) *wheel.Timer[Path] { return &p.timer }, func(p *Path) {
		p.soon = false
		if s.wake(p.Rail.credits.EndLease(&p.lease, p.account, now)); p.Len() > 0 {
			s.busy.At(&p.timer, p, now+wheel.Tick) // so that Busy lists it during the review
		}
		next := review(p)
		if p.Len() > 0 && !p.soon {
			s.busy.At(&p.timer, p, next)
		}
	})
	for _, u := range s.rails {
		s.wake(u.rail.credits.Flush(&u.stock, now))
	}
}

func (s *Shard) wake(woken share.Woken) {
	if woken.Any() {
		s.Outbox.Wake(woken)
	}
}

// Address is the part of a peer's address that sending needs. All the next hops at an
// address are in one shard, and have one share of each rail's credits.
type Address struct {
	Shard   *Shard
	credits []*railShare
}

type railShare struct {
	rail    *Rail
	account share.Account
	_       [24]byte // fills a cache line
}

func (a *Address) accountWith(r *Rail) *share.Account {
	for _, s := range a.credits {
		if s.rail == r {
			return &s.account
		}
	}
	s := &railShare{rail: r}
	a.credits = append(slices.DeleteFunc(a.credits, func(s *railShare) bool { return s.rail.closed() }), s)
	return &s.account
}

func (r *Rail) closed() bool { return r.Cell != nil && r.Cell.Removed() }

// Hop is the sending side of a peer NI.
type Hop struct {
	ID      wire.ProcessID
	Cell    *selector.PeerNI // nil for the node itself
	Address *Address
	Counters

	credits, taken, waiting, fewest int32
	unanswered                      int32 // attempts that have returned their credit and await an answer
	published                       int32
	attempts                        int32
	ranked                          atomic.Bool // selection compares the hop with others
	paths                           []*Path
}

// SetCredits sets the credits of a hop that has none yet.
func (h *Hop) SetCredits(total int) {
	if h.credits == 0 {
		h.credits, h.fewest = int32(total), int32(total)
	}
}

// Rank has the hop publish its load to the selector. That of a peer's only NI sways
// nothing, unless the peer is a gateway. It needs no lock.
func (h *Hop) Rank() { h.ranked.Store(true) }

// Credits returns the hop's credits, those that are free (negative while attempts
// wait), and the fewest that were.
func (h *Hop) Credits() (total, free, fewest int) {
	return int(h.credits), int(h.credits - h.taken - h.waiting), int(h.fewest)
}

// Busy reports whether the hop has an attempt.
func (h *Hop) Busy() bool { return h.attempts > 0 }

// Paths returns the paths that have led to the hop. The caller must not change the slice.
func (h *Hop) Paths() []*Path { return h.paths }

// Path is a rail and a next hop, with the attempts that take it.
type Path struct {
	Rail *Rail
	Hop  *Hop
	// These are for the caller's reviews.
	NudgedAt  time.Duration
	Aborting  bool
	Responses share.Lease

	lease        share.Lease // of the rail's credits
	soon         bool        // the next tick visits it
	waitsForRail bool        // waiter is in the rail's queue, or has been woken and not yet served
	shard        *Shard
	use          *railUse
	account      *share.Account
	waiter       *share.Waiter
	timer        wheel.Timer[Path]
	lists        [Unanswered - AwaitingPeerCredit + 1]list.List[Attempt]
}

// From returns the path from a rail to the hop.
func (h *Hop) From(r *Rail) *Path {
	for _, p := range h.paths {
		if p.Rail == r {
			return p
		}
	}
	return h.addPath(r)
}

func (h *Hop) addPath(r *Rail) *Path {
	s := h.Address.Shard
	p := s.newPaths.New()
	*p = Path{Rail: r, Hop: h, shard: s, use: s.useOf(r), account: h.Address.accountWith(r)}
	h.paths = append(slices.DeleteFunc(slices.Clone(h.paths), func(p *Path) bool { return p.Rail.closed() && p.Len() == 0 }), p)
	return p
}

// Shard returns the shard whose lock guards the path. It needs no lock itself.
func (p *Path) Shard() *Shard { return p.shard }

// In returns the path's attempts in a state from AwaitingPeerCredit on, oldest first.
// The caller must not change the list.
func (p *Path) In(s State) *list.List[Attempt] { return &p.lists[s-AwaitingPeerCredit] }

// Len returns the number of the path's attempts.
func (p *Path) Len() int {
	return p.lists[0].Len() + p.lists[1].Len() + p.lists[2].Len() + p.lists[3].Len()
}

// Review has the next tick visit the path.
func (p *Path) Review() {
	if !p.soon {
		p.schedule()
	}
}

//go:noinline
func (p *Path) schedule() {
	p.soon = true
	p.shard.busy.Soon(&p.timer, p)
}
