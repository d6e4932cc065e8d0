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

// A watchdog keeps a connection's deadlines, and is guarded by conn.mu. It ticks
// while anything is under way, and otherwise waits for the keepalive. Ages are counted
// in ticks, so that no message reads the clock and a pause of this process ages nothing.
type watchdog struct {
	timer   *time.Timer
	due     bool // the timer has fired since the poller last looked
	running bool
	ticks   int
	posted  uint64 // sendQueue.posted at the last tick

	// These are ticks. A post to an idle send queue sets the first two as well.
	lastCompletion int
	lastAck        int // the last send completion
	lastDequeue    int // the last message that left conn.queue
	lastMemoryWait int // the last time that a sink waited for memory that another transfer held

	progressed bool          // there was a completion since the last tick
	waited     time.Duration // how long a completion had been awaited at the last tick
	usualWait  time.Duration // the moving average of that, which is higher on a slow path
	silent     bool

	probe     bool // a zero-length write is due
	keepalive bool // a NOOP is due
}

func (w *watchdog) age(tick int) time.Duration { return time.Duration(w.ticks-tick) * tickTime }

// startWatchdog gives the connection its timer, before anything can post.
func (c *conn) startWatchdog() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.watchdog.timer = time.AfterFunc(time.Hour, c.timerFired)
	c.idleWatchdog()
}

func (c *conn) runWatchdog() {
	c.watchdog.running = true
	c.watchdog.timer.Reset(tickTime)
}

func (c *conn) idleWatchdog() {
	c.watchdog.running = false
	if c.ni.keepalive > 0 {
		c.watchdog.timer.Reset(c.ni.keepalive)
	} else {
		c.watchdog.timer.Stop()
	}
}

func (c *conn) tick() {
	w := &c.watchdog
	if c.hasFailed() {
		return
	}
	if !w.running {
		w.keepalive = true
		return
	}
	w.ticks++
	c.credits.mayAsk = true
	c.checkSilence()
	waiting := c.checkDeadlines()
	w.probe = w.probe || waiting && w.age(w.lastCompletion) > probeAfter
	if waiting || c.sends.outstanding() > 0 || c.sends.posted != w.posted {
		c.runWatchdog()
	} else {
		c.idleWatchdog()
	}
	w.posted = c.sends.posted
}

// checkSilence looks for an overdue send completion. A paused peer causes none:
// its adapter acknowledges, and credits keep us within the buffers it has posted.
// Only a peer that speaks RoCE in software falls silent when it is paused.
func (c *conn) checkSilence() {
	w := &c.watchdog
	limit := silentAfter + 4*w.usualWait
	if w.progressed {
		w.usualWait += (min(w.waited, limit) - w.usualWait) / 4
	}
	w.progressed, w.waited = false, 0
	if c.sends.outstanding() > 0 {
		w.waited = w.age(w.lastCompletion) - tickTime
		w.silent = w.silent || w.waited >= limit
	}
}

// checkDeadlines fails the connection if anything on it is overdue, since only
// that is sure to stop the adapters. It reports whether anything waits.
func (c *conn) checkDeadlines() (waiting bool) {
	w, limit := &c.watchdog, c.ni.timeout
	if c.sends.outstanding() > 0 && w.age(w.lastAck) > limit {
		c.timeOut(lnd.NetworkTimeout, "an acknowledgement from its adapter")
	}
	for _, t := range c.transfers.all {
		if t.state == unused || t.state == unanswered {
			continue
		}
		waiting = true
		if w.age(t.since) > budgetLease {
			c.returnBudget(t)
		}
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
		case t == c.accepted.head && c.awaitsBudget:
			c.timeOut(lnd.LocalTimeout, "room in the receive buffer")
		case t == c.accepted.head && !c.ni.driver.memlock.IsFirst(c):
			c.timeOut(lnd.LocalTimeout, "locked memory")
		case t == c.accepted.head && c.sinks.queued, t == c.writes.head && c.sources.queued:
			c.timeOut(lnd.LocalTimeout, "a bounce buffer")
		}
	}
	if c.queue.Len() > 0 {
		waiting = true
		if w.age(w.lastDequeue) > limit {
			c.timeOut(lnd.RemoteTimeout, "a credit")
		}
	}
	return waiting
}

func (c *conn) timeOut(status lnd.Status, awaited string) {
	if c.hasFailed() {
		return
	}
	if c.watchdog.silent {
		status = lnd.NetworkTimeout
	}
	c.ni.counters.Add(backend.Timeouts, 1)
	err := fmt.Errorf("the connection to %s has waited %s for %s", c.remote.NID, c.ni.timeout, awaited)
	c.fail(failed(status, lnd.StageTransfer, withSentinel{err, os.ErrDeadlineExceeded}, ""))
}
