package transport

import (
	"math"
	"time"
)

// An instant is the time since the node was made.
type instant = time.Duration

const (
	never instant = math.MaxInt64

	// tickInterval is the resolution of every timeout. Messages read no clock:
	// the first tick that sees one starts its time.
	tickInterval = 50 * time.Millisecond
	// trimAfter is how long an idle node keeps the memory of its last burst.
	trimAfter = 10 * time.Second
)

// clock is the node's one timer. It ticks while messages move, and otherwise
// sleeps until the next probe, gateway check or expiry.
type clock struct {
	born    time.Time
	now     instant // as of the last tick, or the end of the last sleep
	timer   *time.Timer
	ticking bool
	used    bool // since the last tick
	ticks   uint64
	trimAt  instant
	sweepAt instant
}

func (c *clock) read() instant {
	c.now = time.Since(c.born)
	return c.now
}

func (c *clock) stop() {
	if c.timer != nil {
		c.timer.Stop()
	}
}

// wake notes that the node is in use, and starts the ticks.
func (n *Node) wake() {
	n.clock.used = true
	if !n.clock.ticking {
		n.clock.ticking = true
		n.clock.read()
		n.arm(tickInterval)
	}
}

func (n *Node) arm(d time.Duration) {
	switch {
	case n.phase == stopped:
	case n.clock.timer == nil:
		n.clock.timer = time.AfterFunc(d, n.tick)
	default:
		n.clock.timer.Reset(d)
	}
}

func (n *Node) tick() {
	n.mu.Lock()
	if n.phase == stopped {
		n.mu.Unlock()
		return
	}
	n.background.Add(1)
	defer n.background.Done()
	defer n.unlock()

	c := &n.clock
	now := c.read()
	c.ticks++
	c.ticking = true
	n.expireMessages(now)
	n.expireHeld(now)
	n.relieveRouter(now)
	next := never
	if n.phase == running {
		next = min(n.tendPaths(now), n.checkGateways(now), n.reviewRails(now), n.expirePeers(now))
	}
	if c.used || !n.idle() {
		c.used, c.trimAt = false, now+trimAfter
		n.arm(tickInterval)
		return
	}
	c.ticking = false
	if now < c.trimAt {
		next = min(next, c.trimAt)
	} else {
		n.trim()
	}
	if next != never {
		n.arm(max(next-now, time.Millisecond))
	}
}

func (n *Node) trim() {
	n.messages.Trim()
	n.receipts.Trim()
	n.passive.attachments.Trim()
	n.actions = append([]action(nil), n.actions...)
	if n.router.pool != nil {
		n.router.pool.Trim()
	}
}
