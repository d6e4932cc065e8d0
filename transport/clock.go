package transport

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/transport/internal/ops"
	"github.com/lnetgo/lnetgo/transport/internal/paths"
	"github.com/lnetgo/lnetgo/transport/internal/wheel"
)

// trimAfter is how long an idle node keeps the memory of its last burst.
const trimAfter = 10 * time.Second

// clock is the node's one timer. It ticks every wheel.Tick while messages move, and
// otherwise sleeps until the next probe, gateway check or expiry. All times are counted
// from the node's start, and are those of the last tick, so that a message reads no clock.
type clock struct {
	born    time.Time
	time    atomic.Int64
	ticking atomic.Bool

	mu      sync.Mutex // may be taken under any other lock
	timer   *time.Timer
	stopped bool
	listed  []*shard // for the next tick

	// The control lock guards the rest.
	spare  []*shard
	ticks  uint64
	trimAt time.Duration // zero if there is nothing to trim
}

func (c *clock) lastTick() time.Duration { return time.Duration(c.time.Load()) }

// read needs the clock's lock.
func (c *clock) read() time.Duration {
	now := time.Since(c.born)
	c.time.Store(int64(now))
	return now
}

func (c *clock) stop() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.stopped = true; c.timer != nil {
		c.timer.Stop()
	}
}

// now returns the time to within a tick, and makes sure that a tick follows.
func (n *Node) now() time.Duration {
	if !n.clock.ticking.Load() {
		n.enlist(nil)
	}
	return n.clock.lastTick()
}

// now is Node.now for a section that has a message, which keeps the clock ticking.
func (s *section) now() time.Duration { return s.node.clock.lastTick() }

// enlist starts the ticks, and has the next one visit a shard unless that is nil.
func (n *Node) enlist(sh *shard) {
	c := &n.clock
	c.mu.Lock()
	defer c.mu.Unlock()
	if sh != nil {
		c.listed = append(c.listed, sh)
	}
	if !c.ticking.Load() {
		c.read()
		c.ticking.Store(true)
		n.arm(wheel.Tick)
	}
}

// arm needs the clock's lock.
func (n *Node) arm(d time.Duration) {
	switch c := &n.clock; {
	case c.stopped:
	case c.timer == nil:
		c.timer = time.AfterFunc(d, n.tick)
	default:
		c.timer.Reset(d)
	}
}

func (n *Node) tick() {
	s, c := n.lockControl(), &n.clock
	if n.phase.Load() == stopped {
		s.releaseLocks()
		return
	}
	n.background.Add(1)
	defer n.background.Done()
	defer s.unlockApart()

	c.mu.Lock()
	now, shards := c.read(), c.listed
	c.listed = c.spare[:0]
	c.ticking.Store(true)
	c.mu.Unlock()
	c.spare = shards
	c.ticks++

	n.selector.Tick()
	mostMessages := 0
	for _, sh := range shards {
		s.hold(sh)
		mostMessages, sh.mostMessages = mostMessages+sh.mostMessages, sh.messages
		s.tickShard(sh, now)
		s.yield()
	}
	n.mostMessages = max(n.mostMessages, mostMessages)
	next := wheel.Never
	if n.running() {
		next = n.peers.Tick(now)
	}
	if len(shards) > 0 {
		c.trimAt = now + trimAfter
	} else if c.trimAt != 0 && now >= c.trimAt {
		c.trimAt = 0
		s.trim()
	}
	n.scheduleTick(now, next)
}

// scheduleTick arms the timer for the next tick if a shard is listed, and otherwise for
// when something is due.
func (n *Node) scheduleTick(now, next time.Duration) {
	c := &n.clock
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.listed) > 0 {
		n.arm(wheel.Tick)
		return
	}
	c.ticking.Store(false)
	if next = min(next, n.peers.NextTimer(now)); c.trimAt != 0 {
		next = min(next, c.trimAt)
	}
	if next != wheel.Never {
		n.arm(max(next-now, time.Millisecond))
	}
}

func (s *section) tickShard(sh *shard, now time.Duration) {
	sh.ops.Tick(now,
		func(o *ops.Op) { s.timeOut(o.Owner.(*message)) },
		func(o *ops.Op) time.Duration { return s.reviewRoute(o.Owner.(*message), now) })
	sh.Tick(now, func(p *paths.Path) time.Duration { return s.reviewPath(p, now) })
	sh.timers.Expire(now, func(r *rxMessage) *wheel.Timer[rxMessage] { return &r.timer }, func(r *rxMessage) { s.reviewReceive(r, now) })
	s.flush(sh, now)
	if sh.listed = sh.used || sh.messages > 0 || sh.receiving.Len() > 0 || !sh.Idle(); sh.listed {
		s.node.enlist(sh)
	}
	sh.used = false
}

// trim gives up the memory of the last burst.
func (s *section) trim() {
	n := s.node
	s.eachShard(func(sh *shard) {
		sh.ops.Trim()
		sh.receiving.Trim()
		sh.dropSpares()
		sh.section.actions = sh.firstActions[:0]
	})
	s.actions = append([]action(nil), s.actions...)
	n.portals.Trim()
	if r := n.router.Load(); r != nil {
		s.later(action{callIndirectly, func() {
			if err := r.Trim(); err != nil {
				n.log.Warn("could not release router buffers", "cause", err)
			}
		}})
	}
}
