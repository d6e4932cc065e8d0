package rdma

import (
	"bytes"
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
)

const (
	// lingerQuiet is how long a kernel must send nothing before we close its connection.
	lingerQuiet = 20 * time.Millisecond
	// lingerQuietWithSink allows for an RDMA write, which makes no completion at our end.
	lingerQuietWithSink = 250 * time.Millisecond
	maxLinger           = time.Second
)

// tearDown ends a failed connection. A poller that replaces this one calls it again.
func (p *poller) tearDown() {
	if !p.closed && !p.destroy() || !p.handle(nil) {
		return
	}
	p.mu.Lock()
	p.watchdog.timer.Stop()
	p.mu.Unlock()

	n, f := p.ni, p.failure.Load()
	if f.status == lnd.Canceled || f.provisional {
		n.log.Debug("connection closed", "peer", p.remote.NID, "cause", f.err)
	} else {
		n.log.Warn("connection failed", "peer", p.remote.NID, "error", f.err)
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if p.epoch.cause.provisional {
		p.epoch.cause = f
	}
	n.releaseEpoch(p.peer, p.epoch)
}

// destroy closes the queues, and returns false if the poller has been replaced. No
// buffer goes back to its owner before the queue pair is destroyed, which is what
// revokes the peer's keys.
func (p *poller) destroy() bool {
	p.ni.mu.Lock()
	p.ni.detach(p.conn)
	p.ni.mu.Unlock()

	if !p.linger() {
		return false
	}
	// What has arrived was acknowledged, so the peer has reported it as sent.
	_ = p.id.Disconnect()
	if _, ok := p.drain(); !ok {
		return false
	}
	_ = p.id.Close()

	p.mu.Lock()
	p.failAll(p.failure.Load())
	p.mu.Unlock()
	p.close()
	return true
}

// linger lets a kernel's sends complete before we close a sound connection. Otherwise 2.15
// never frees it, and can never shut its network down. We post nothing meanwhile, so the
// kernel soon has no credit left and nothing to answer. It returns false if the poller has
// been replaced.
func (p *poller) linger() bool {
	p.mu.Lock()
	busy := p.watchdog.running && !p.watchdog.silent
	quiet := lingerQuiet
	if slices.ContainsFunc(p.transfers.all, func(t *transfer) bool { return t.state == awaitingData }) {
		quiet = lingerQuietWithSink
	}
	p.mu.Unlock()
	if !busy || p.failure.Load().status != lnd.Canceled || isOwnStamp(p.remote.Stamp) {
		return true
	}
	start := time.Now()
	for heard := start; time.Since(heard) < quiet && time.Since(start) < maxLinger && p.id.Err() == nil; {
		time.Sleep(lingerQuiet / 4)
		switch count, ok := p.drain(); {
		case !ok:
			return false
		case count > 0:
			heard = time.Now()
		}
	}
	return true
}

// drain handles the completions that wait, and returns how many there were, or false if the
// poller has been replaced.
func (p *poller) drain() (total int, ok bool) {
	for {
		count, _ := p.cq.Poll(p.batch)
		if count == 0 {
			return total, true
		}
		if total += count; !p.handle(p.batch[:count]) {
			return total, false
		}
	}
}

// failAll empties a connection whose queue pair is gone.
func (c *conn) failAll(f *failure) {
	c.closed = true
	lost := f.outcome(0)
	lost.MayHaveArrived = true
	for s := &c.sends; s.retired < s.posted; s.retired++ {
		w := s.at(s.retired + 1)
		c.sources.giveBack(&w.loan)
		if w.tx != nil {
			c.emit(event{tx: w.tx, result: lost})
		}
		*w = work{}
	}
	for _, t := range c.transfers.all {
		switch t.state {
		case unused:
		case unanswered:
			t.payload = bytes.Clone(t.payload) // It must outlive its receive buffer.
		case revoking:
			c.finish(t, t.result)
		default:
			lost.MayHaveArrived = t.mayHaveArrived()
			c.finish(t, lost)
		}
	}
	for c.queue.Len() > 0 {
		c.emit(event{tx: c.queue.Pop(), result: lnd.Result{Status: f.queued, Err: f.err}})
	}
	c.sources.endRound(c)
	c.sinks.endRound(c)
	c.ni.driver.memlock.Leave(c)
	c.leaveBudgetQueue()
}
