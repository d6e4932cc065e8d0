package rdma

import (
	"fmt"
	"os"
	"time"

	"github.com/lnetgo/lnetgo/internal/backend"
	"github.com/lnetgo/lnetgo/lnd"
)

const (
	tickTime = 50 * time.Millisecond
	// silentAfter is how long an adapter may acknowledge nothing, on a fast network.
	silentAfter = 250 * time.Millisecond
	// probeAfter is how long we await an answer before we test the path.
	probeAfter = 100 * time.Millisecond
	// abortGrace is how long a cancelled transfer has to end by itself.
	abortGrace = 100 * time.Millisecond
)

// A watchdog is a connection's sense of time. It ticks while anything is under
// way, and otherwise waits for the keepalive. Ages are counted in ticks, so that
// no message reads the clock, and a pause of this process ages nothing. conn.mu
// guards it.
type watchdog struct {
	timer    *time.Timer
	due      bool // the timer has fired since the poller last looked
	running  bool
	ticks    int
	heard    int    // tick of the last completion, or of the post that ended idleness
	acked    int    // the same for send completions alone
	dequeued int    // tick at which the queue last moved
	pinned   int    // tick at which a sink last waited for a reason that would pass
	posted   uint64 // sendQueue.posted at the last tick

	progressed bool          // there was a completion since the last tick
	quiet      time.Duration // how long the adapter had been waiting at the last tick
	pace       time.Duration // how long it usually waits; more on a slow path
	silent     bool

	probe     bool // a zero-length write is due
	keepalive bool // a NOOP is due
}

func (w *watchdog) age(tick int) time.Duration { return time.Duration(w.ticks-tick) * tickTime }

// startClock gives the connection its timer, before anything can post.
func (c *conn) startClock() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.clock.timer = time.AfterFunc(time.Hour, c.timerFired)
	c.restClock()
}

func (c *conn) runClock() {
	c.clock.running = true
	c.clock.timer.Reset(tickTime)
}

func (c *conn) restClock() {
	c.clock.running = false
	if c.ni.keepalive > 0 {
		c.clock.timer.Reset(c.ni.keepalive)
	} else {
		c.clock.timer.Stop()
	}
}

func (c *conn) tick() {
	w := &c.clock
	if c.hasFailed() {
		return
	}
	if !w.running {
		w.keepalive = true
		return
	}
	w.ticks++
	c.credits.askable = true
	c.judgeSilence()
	waiting := c.checkDeadlines()
	w.probe = w.probe || waiting && w.age(w.heard) > probeAfter
	if waiting || c.sends.outstanding() > 0 || c.sends.posted != w.posted {
		c.runClock()
	} else {
		c.restClock()
	}
	w.posted = c.sends.posted
}

// judgeSilence looks for an overdue send completion. A paused peer causes none:
// its adapter acknowledges, and credits keep us within the buffers it has posted.
func (c *conn) judgeSilence() {
	w := &c.clock
	limit := silentAfter + 4*w.pace
	if w.progressed {
		w.pace += (min(w.quiet, limit) - w.pace) / 4
	}
	w.progressed, w.quiet = false, 0
	if c.sends.outstanding() > 0 {
		w.quiet = w.age(w.heard) - tickTime
		w.silent = w.silent || w.quiet >= limit
	}
}

// checkDeadlines fails the connection if anything on it is overdue, since only
// that is sure to stop the adapters. It reports whether anything waits.
func (c *conn) checkDeadlines() (waiting bool) {
	w, limit := &c.clock, c.ni.timeout
	if c.sends.outstanding() > 0 && w.age(w.acked) > limit {
		c.timeOut(lnd.NetworkTimeout, "an acknowledgement from its adapter")
	}
	for _, t := range c.transfers.all {
		if t.state == unused || t.state == unanswered {
			continue
		}
		waiting = true
		switch {
		case t.aborted && w.age(t.abortedAt) > abortGrace:
			f := transferFailure(lnd.Canceled, "the connection to %s was closed to stop a cancelled transfer", c.remote.NID)
			f.requeue = true
			c.fail(f)
		case w.age(t.since) <= limit:
		case t.state == awaitingAck:
			c.timeOut(lnd.RemoteTimeout, "the answer to a PUT_REQ")
		case t.state == awaitingData:
			c.timeOut(lnd.RemoteTimeout, "its data")
		case t == c.accepted.head && !c.ni.driver.pins.IsTurnOf(c):
			c.timeOut(lnd.LocalTimeout, "locked memory")
		case t == c.accepted.head && c.sinks.inLine, t == c.writes.head && c.sources.inLine:
			c.timeOut(lnd.LocalTimeout, "a bounce buffer")
		}
	}
	if c.queue.Len() > 0 {
		waiting = true
		if w.age(w.dequeued) > limit {
			c.timeOut(lnd.RemoteTimeout, "a credit")
		}
	}
	return waiting
}

func (c *conn) timeOut(status lnd.Status, awaited string) {
	if c.hasFailed() {
		return
	}
	if c.clock.silent {
		status = lnd.NetworkTimeout
	}
	c.ni.counters.Add(backend.Timeouts, 1)
	err := fmt.Errorf("the connection to %s has waited %s for %s", c.remote.NID, c.ni.timeout, awaited)
	c.fail(failed(status, lnd.StageTransfer, tagged{err, os.ErrDeadlineExceeded}, ""))
}
