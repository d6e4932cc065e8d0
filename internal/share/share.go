// Package share divides a limited resource among the peers that can make a node
// hold it, so that none of them can take it from the others.
//
// A [Pool] has a limit, and each holder has an [Account] with it. An account may
// take more only while it holds less than a third of what is free. One greedy
// holder therefore stops at a quarter of the pool, the next at a quarter of the
// rest, and an account that holds nothing is served for as long as anything is
// left. A holder that makes no progress forfeits what it has once others wait.
//
// The package reads no clock: callers pass the time, counted from any fixed start.
package share

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/internal/list"
)

// Rules describe a Pool.
type Rules struct {
	// Limit is the number of units in the pool.
	Limit int64
	// Floor is how many units any account may hold, if they are free.
	Floor int64
	// Fixed, unless it is zero, is the share of every Claim.From, however much is free.
	Fixed int64
	// Patience is how long a holder may go without progress before it forfeits.
	Patience time.Duration
}

// Pool is a count of units. Its methods are safe for concurrent use, and take a lock
// only while a claim waits. It must be set up with Init.
type Pool struct {
	rules      Rules
	batch      int64 // units that a Stock takes at a time
	stockBelow int64 // stocks keep units only while fewer than this are out

	out     atomic.Int64 // units that are held, or in stocks
	peak    atomic.Int64
	stocked atomic.Bool
	waiting atomic.Int32 // claims, for any reason

	mu    sync.Mutex // guards the queue of the pool and of each of its accounts
	empty queue      // claims that wait because nothing is free
}

// Init sets the rules of a pool that is not in use yet.
func (p *Pool) Init(r Rules) {
	p.rules, p.batch = r, max(4, r.Limit/1024)
	if r.Limit/8 >= 2*p.batch {
		p.stockBelow = r.Limit / 8
	}
}

// Limit returns the number of units.
func (p *Pool) Limit() int64 { return p.rules.Limit }

// Out returns the number of units that are held or in stocks.
func (p *Pool) Out() int64 { return p.out.Load() }

// Peak returns the most units that were held. It counts other shards' stocks too.
func (p *Pool) Peak() int64 { return p.peak.Load() }

// Waiting returns the number of claims that wait.
func (p *Pool) Waiting() int { return int(p.waiting.Load()) }

// Account is one holder's standing with one Pool. The zero value holds nothing.
type Account struct {
	held       atomic.Int64
	progressAt atomic.Int64 // the last progress, or when it began to hold
	large      atomic.Bool
	suspended  atomic.Bool
	full       atomic.Pointer[queue] // claims that wait because the share is used up
}

// queue returns the account's queue, which is made when it is first needed.
func (a *Account) queue() *queue {
	if a.full.Load() == nil {
		a.full.CompareAndSwap(nil, new(queue))
	}
	return a.full.Load()
}

func (a *Account) hasQueue() bool {
	if a == nil {
		return false
	}
	q := a.full.Load()
	return q != nil && q.length.Load() > 0
}

// Held returns the number of units that the account holds.
func (a *Account) Held() int64 { return a.held.Load() }

// Enlarge lets the account grow to half of the pool. That suits a router, which
// stands for many nodes.
func (a *Account) Enlarge() { a.large.Store(true) }

// Suspend limits an account that has forfeited to one claim at a time, and refuses
// further claims to it without a wait. That lasts until it makes progress, or has
// held nothing for the pool's Patience.
func (a *Account) Suspend() { a.suspended.Store(true) }

// Suspended reports whether Suspend is in force.
func (a *Account) Suspended() bool { return a.suspended.Load() }

func (a *Account) stamp(now time.Duration) {
	if a.progressAt.Load() != int64(now) { // a load is cheaper than a store
		a.progressAt.Store(int64(now))
	}
}

// Claim is a number of units and the accounts that are charged for them. From is
// the peer that causes the claim, and To the peer that it is for. Either may be nil.
type Claim struct {
	From, To *Account
	Units    int64
}

// Stock is a shard's cache of one pool's units, which spares the shard the pool's
// cache line. It is not safe for concurrent use. Stocks keep units only while seven
// eighths of the pool are free, so a limit is met early by an eighth at most, and
// only until they are flushed.
type Stock struct{ units int64 }

// Units returns the number of units in the stock.
func (s *Stock) Units() int64 { return s.units }

// TakeStocked is Take for a claim with no account. It is small enough to be inlined, and
// serves only from the stock.
func (p *Pool) TakeStocked(stock *Stock, units int64) bool {
	if stock.units < units || p.waiting.Load() > 0 {
		return false
	}
	stock.units -= units
	return true
}

// GiveStocked is Give for such a claim. It returns false, and does nothing, unless the
// stock can simply keep the units.
func (p *Pool) GiveStocked(stock *Stock, units int64) bool {
	if stock.units > 2*p.batch || p.out.Load() > p.stockBelow || !p.stocked.Load() {
		return false
	}
	stock.units += units
	return true
}

// Take grants a claim, unless the pool or a share is used up or other claims wait for
// the same. The stock may be nil.
func (p *Pool) Take(stock *Stock, c Claim, now time.Duration) bool {
	if p.waiting.Load() > 0 && p.hasQueue(c) {
		return false
	}
	return p.try(stock, c, now) == nil
}

// Force grants a claim whatever the limit and the shares.
func (p *Pool) Force(c Claim, now time.Duration) {
	p.out.Add(c.Units)
	p.charge(c.From, c.Units, now)
	p.charge(c.To, c.Units, now)
}

// try grants a claim, or returns the queue in which it has to wait.
func (p *Pool) try(stock *Stock, c Claim, now time.Duration) *queue {
	out := p.out.Load()
	if c.From != nil && !p.admits(c.From, out, p.rules.Fixed) {
		return c.From.queue()
	}
	if c.To != nil && !p.admits(c.To, out, 0) {
		return c.To.queue()
	}
	if stock != nil && stock.units >= c.Units {
		stock.units -= c.Units
	} else if out = p.draw(stock, c.Units); out < 0 {
		return &p.empty
	}
	if stock != nil {
		out -= stock.units
	}
	if out > p.peak.Load() {
		p.peak.Store(out)
	}
	p.charge(c.From, c.Units, now)
	p.charge(c.To, c.Units, now)
	return nil
}

func (p *Pool) admits(a *Account, out, fixed int64) bool {
	held, free := a.held.Load(), p.rules.Limit-out
	switch {
	case held == 0:
		return true
	case a.suspended.Load():
		return false
	case fixed > 0:
		return held < fixed
	case a.large.Load():
		return held < max(free, p.rules.Floor)
	}
	return 3*held < free || held < p.rules.Floor
}

// draw takes units from the pool itself, with a batch for the stock if there are
// plenty. It returns how many are then out, or -1 if too few are free.
func (p *Pool) draw(stock *Stock, units int64) int64 {
	for {
		out, extra := p.out.Load(), int64(0)
		if out+units > p.rules.Limit {
			return -1
		}
		if stock != nil && out+units+p.batch <= p.stockBelow {
			extra = p.batch
		}
		if p.out.CompareAndSwap(out, out+units+extra) {
			if extra > 0 {
				p.addToStock(stock, extra)
			}
			return out + units + extra
		}
	}
}

func (p *Pool) addToStock(stock *Stock, units int64) {
	stock.units += units
	if !p.stocked.Load() {
		p.stocked.Store(true)
	}
}

func (p *Pool) charge(a *Account, units int64, now time.Duration) {
	if a == nil || a.held.Add(units) != units {
		return
	}
	if a.suspended.Load() && now-time.Duration(a.progressAt.Load()) > p.rules.Patience {
		a.suspended.Store(false)
	}
	a.stamp(now)
}

// Give returns the units of a granted claim. With progress, they did their work. The
// result lists the waiters whose wait has ended.
func (p *Pool) Give(stock *Stock, c Claim, now time.Duration, progress bool) Woken {
	c.From.credit(c.Units, now, progress)
	c.To.credit(c.Units, now, progress)
	if stock == nil || p.out.Load() > p.stockBelow {
		p.out.Add(-c.Units)
	} else if p.addToStock(stock, c.Units); stock.units > 2*p.batch+c.Units {
		p.out.Add(p.batch - stock.units)
		stock.units = p.batch
	}
	if p.waiting.Load() == 0 || !p.hasQueue(c) {
		return Woken{}
	}
	return p.serveAfter(c, now)
}

func (a *Account) credit(units int64, now time.Duration, progress bool) {
	if a == nil {
		return
	}
	left := a.held.Add(-units)
	if left < 0 {
		panic("share: given back twice")
	}
	suspended := a.suspended.Load()
	if progress && suspended {
		a.suspended.Store(false)
	}
	if progress || suspended && left == 0 {
		a.stamp(now)
	}
}

// Flush empties a stock into the pool. Its shard does so now and then.
func (p *Pool) Flush(stock *Stock, now time.Duration) Woken {
	if stock.units == 0 {
		return Woken{}
	}
	units := stock.units
	stock.units = 0
	return p.Give(nil, Claim{Units: units}, now, false)
}

// Stocked reports whether a stock may have been filled since the last call. A caller
// that needs the limit to be exact then flushes every stock, and tries again.
func (p *Pool) Stocked() bool { return p.stocked.Load() && p.stocked.Swap(false) }

// Forfeits reports whether an account is to lose what it holds: it has made no
// progress for the pool's Patience, and claims wait or the pool is all but empty.
func (p *Pool) Forfeits(a *Account, now time.Duration) bool {
	stalled := a.suspended.Load() || now-time.Duration(a.progressAt.Load()) >= p.rules.Patience
	wanted := p.waiting.Load() > 0 || p.rules.Limit-p.out.Load() < p.rules.Limit/16
	return stalled && wanted && a.held.Load() > 0
}

type queue struct {
	length  atomic.Int32
	waiters list.List[Waiter]
}
