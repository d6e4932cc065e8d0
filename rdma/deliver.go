package rdma

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma/internal/pinned"
)

// A connection's poller makes its callbacks itself, which is fastest. If one of them
// blocks, the watchdog's timer starts another poller, so that sends leave, complete
// and can be aborted. Only new arrivals wait for the blocked callback: they go to a
// backlog, which the peer's credits bound, and its goroutine hands them up in order.

// takeoverDelay is how long a poller may ignore the timer before it is replaced.
const takeoverDelay = 10 * time.Millisecond

// An event is a callback that waits for conn.mu to be released: Arrived if rx is
// set, Sent if tx is, and otherwise Received.
type event struct {
	rx     *transfer
	tx     *lnd.Tx
	id     uint64
	result lnd.Result
	// A bounce buffer is copied to its destination first, and returned.
	loan pinned.Loan
	dst  lnd.Buffer
}

// A delivery is the batch of events whose callbacks a poller is making.
type delivery struct {
	events []event
	taken  atomic.Int32 // how many have been claimed, by the poller or by a takeover

	// A takeover sets these, under conn.mu.
	replaced     bool
	ownsBacklog  bool
	holdsBuffers bool   // Arrived may be reading a payload in them.
	heldEpoch    *epoch // Lost must not overtake a Sent that is under way.
}

func (c *conn) emit(e event) { c.events = append(c.events, e) }

// deliver makes the pending callbacks. It is called with conn.mu held, releases it
// meanwhile, and holds it again only if it returns true. False means that the poller
// has been replaced, and must end.
func (p *poller) deliver() bool {
	d := &p.delivery
	if p.backlogged {
		p.deferArrivals()
	}
	if len(p.events) == 0 {
		return true
	}
	if len(p.events) > 1 && !p.watchdog.running {
		p.runWatchdog() // The first callback may block the others.
	}
	d.events, p.events = p.events, d.events[:0]
	d.taken.Store(0)
	p.delivering = d
	epoch := p.epoch.id
	p.mu.Unlock()
	p.inCallback = true
	for i := d.taken.Add(1) - 1; int(i) < len(d.events); i = d.taken.Add(1) - 1 {
		p.callHandler(&d.events[i], epoch)
	}
	p.inCallback = false
	p.mu.Lock()
	if d.replaced {
		p.finishReplaced()
		return false
	}
	clear(d.events)
	p.delivering = nil
	return true
}

func (c *conn) callHandler(e *event, epoch uint64) {
	if e.loan.Bytes != nil {
		e.dst.CopyFrom(e.loan.Bytes)
		c.adapter.sinks.Return(e.loan)
	}
	e.result.Epoch = epoch
	switch handler := c.ni.handler; {
	case e.rx != nil:
		handler.Arrived(e.rx)
	case e.tx != nil:
		handler.Sent(e.tx, e.result)
	default:
		handler.Received(e.id, e.result)
	}
}

// deferArrivals moves the pending arrivals to the backlog.
func (c *conn) deferArrivals() {
	others := c.events[:0]
	for _, e := range c.events {
		if e.rx != nil {
			c.backlog = append(c.backlog, e.rx)
		} else {
			others = append(others, e)
		}
	}
	clear(c.events[len(others):])
	c.events = others
}

// finishReplaced is the end of a poller whose callback has returned at last. It
// releases conn.mu.
func (p *poller) finishReplaced() {
	d := &p.delivery
	if d.heldEpoch != nil {
		p.mu.Unlock()
		p.ni.mu.Lock()
		p.ni.releaseEpoch(p.peer, d.heldEpoch)
		p.ni.mu.Unlock()
		p.mu.Lock()
	}
	d.heldEpoch = nil
	for d.ownsBacklog && len(p.backlog) > 0 {
		rx := p.backlog[0]
		p.backlog = p.backlog[1:]
		p.mu.Unlock()
		p.inCallback = true
		p.ni.handler.Arrived(rx)
		p.inCallback = false
		p.mu.Lock()
	}
	p.backlogged = p.backlogged && !d.ownsBacklog
	p.mu.Unlock()
	if d.holdsBuffers {
		p.buffers.Release()
	}
}

// survive is deferred by the poller's goroutine. If a callback has ended that with
// runtime.Goexit, as t.Fatal does, other goroutines take on its work.
func (p *poller) survive() {
	if !p.inCallback {
		return
	}
	p.inCallback = false
	p.replacePoller(&p.delivery)
	p.ni.workers.Go(func() {
		defer p.survive()
		p.mu.Lock()
		p.finishReplaced()
	})
}

// timerFired asks the poller for a tick, and replaces a poller that has been in the
// same batch of callbacks since the last time.
func (c *conn) timerFired() {
	c.mu.Lock()
	d, overdue := c.delivering, c.watchdog.due
	if c.watchdog.due = true; d != nil {
		c.watchdog.timer.Reset(takeoverDelay)
	}
	c.mu.Unlock()
	if d != nil && overdue && c.replacePoller(d) {
		c.ni.counters.blockedHandlers.Add(1)
	}
	c.Wake()
}

// replacePoller starts a new poller on the events of d that have not been claimed,
// unless d has ended meanwhile.
func (c *conn) replacePoller(d *delivery) bool {
	c.ni.mu.Lock()
	defer c.ni.mu.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.delivering != d {
		return false
	}
	taken := int(d.taken.Swap(int32(len(d.events))))
	if taken > len(d.events) {
		return false // It has finished, and is about to take the lock.
	}
	if taken > 0 && d.events[taken-1].tx != nil {
		d.heldEpoch = c.epoch
		c.epoch.holders++
	}
	d.replaced, d.ownsBacklog = true, !c.backlogged
	if d.holdsBuffers = d.ownsBacklog && !c.closed; d.holdsBuffers {
		c.buffers.Hold()
	}
	c.events = append(slices.Clone(d.events[taken:]), c.events...)
	c.delivering, c.backlogged = nil, true
	c.ni.workers.Go(c.run)
	return true
}
