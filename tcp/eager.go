package tcp

// Parking in the runtime's poller costs three system calls more than the read
// itself. So the reader of the only busy connection of a process blocks its
// thread in the read instead, after a brief poll, and with BusyPoll one reader of
// each NI spins.

import (
	"runtime"
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/tcp/internal/sock"
)

const (
	// A reader reviews its pace once in a window of so many reads. It blocks if they
	// all came within maxWindow, and other readers have been far less busy.
	paceWindow    = 32
	maxWindow     = 10 * time.Millisecond
	maxOthersLoad = 0.25 // their windows per window of ours
	// maxBlock bounds a blocking read, which nothing can interrupt.
	maxBlock = 5 * time.Millisecond
	// Before it blocks, it polls for maxLinger. Where answers take longer than that,
	// it does so only once in maxGambleGap reads.
	maxLinger    = 40 * time.Microsecond
	maxGambleGap = 255

	// maxSpin is how long a busy-polling reader outlasts its traffic.
	maxSpin = 100 * time.Millisecond
	// spinsPerLook is the number of polls between looks at the clock.
	spinsPerLook = 1024
	// spinWakeMark keeps arrivals from waking the poller for a reader that is awake.
	spinWakeMark = 256 << 10
)

// An eager reader holds one of the runtime's processors, so like those these
// belong to the process.
var (
	allWindows atomic.Uint64 // written once per window, not for each read
	spinners   atomic.Int32
)

// pace is a reader's view of how busy it is.
type pace struct {
	blocking, spinning bool
	lingering          gamble

	windowLeft  int
	windowStart time.Time
	windowBase  uint64  // allWindows at that time
	othersLoad  float64 // a moving average
	unfit       bool    // something in this window spoke against blocking
}

// readEagerly reports whether it has read without the poller. With wokeOthers,
// the last callbacks sent nothing, and so likely left work for another goroutine,
// which runs soonest if this one makes way.
func (c *conn) readEagerly(wokeOthers bool, left int) bool {
	unwanted := c.draining || c.closing || !c.stalled.IsZero()
	if c.session.ni.driver.BusyPoll {
		if wokeOthers {
			runtime.Gosched()
		}
		if !unwanted && c.spin(left) {
			return true
		}
		c.stopSpinning()
		return false
	}
	c.judgePace(unwanted || wokeOthers || c.large)
	if c.blocking && !c.linger() && !c.receiveOnce(sock.Blocking) {
		c.unfit = true
		c.setBlocking(false)
	}
	return c.blocking
}

// linger polls for about as long as a sleep and a wake-up would cost, and reports
// whether it has read.
func (c *conn) linger() (read bool) {
	if !c.lingering.due() {
		return false
	}
	if read = c.receiveOnce(sock.Quick); read {
		return true // without a wait, which says nothing of the next one's length
	}
	for start := time.Now(); !read && time.Since(start) < maxLinger; {
		read = c.receiveOnce(sock.Quick)
	}
	c.lingering.record(read)
	return read
}

// A gamble is tried less and less often while it fails.
type gamble struct{ gap, skips int }

func (g *gamble) due() bool {
	g.skips--
	return g.skips < 0
}

func (g *gamble) record(won bool) {
	if won {
		g.gap /= 2
		g.skips = 0
	} else {
		g.gap = min(2*g.gap+1, maxGambleGap)
		g.skips = g.gap
	}
}

func (c *conn) judgePace(unfit bool) {
	c.unfit = c.unfit || unfit
	if c.windowLeft--; c.windowLeft > 0 {
		return
	}
	now, windows := time.Now(), allWindows.Add(1)
	others := min(windows-c.windowBase-1, 2)
	c.othersLoad += (float64(others) - c.othersLoad) / 4
	alone := c.othersLoad <= maxOthersLoad
	// Once it blocks, a reader keeps to it until a read finds nothing.
	fast := c.blocking || now.Sub(c.windowStart) < maxWindow && runtime.GOMAXPROCS(0) > 1
	c.setBlocking(alone && fast && !c.unfit)
	c.windowLeft, c.windowStart, c.windowBase, c.unfit = paceWindow, now, windows, false
}

func (c *conn) setBlocking(blocking bool) {
	if blocking == c.blocking {
		return
	}
	s := c.session
	s.mu.Lock()
	defer s.mu.Unlock()
	if !blocking {
		c.socket.Attach()
		c.blocking, c.timed = false, false
	} else if !c.writing {
		c.setWakeMark(1)
		c.blocking = c.socket.Detach(maxBlock)
	}
}

// spin polls the socket until it has read, or another of the NI's readers has.
// While the payload lacks enough, it lets that gather: small reads slow the sender.
func (c *conn) spin(left int) bool {
	n := c.session.ni
	if n.spinner.Load() != c {
		n.spinner.Store(c)
	}
	if !c.spinning && !c.startSpinning() {
		return false
	}
	var start time.Time
	for turn := 1; n.spinner.Load() == c && !c.attention.Load(); turn++ {
		c.flushForOthers()
		if (left < spinWakeMark || c.socket.AtMark()) && c.receiveOnce(sock.Quick) {
			return true
		}
		if turn%spinsPerLook != 0 {
			continue
		}
		if start.IsZero() {
			start = time.Now()
		} else if time.Since(start) > maxSpin {
			break
		}
		runtime.Gosched()
	}
	return false
}

// flushForOthers does the writing that would otherwise wake a goroutine.
func (c *conn) flushForOthers() {
	if s := c.session; s.unflushed.Load() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.unflushed.Store(false)
		s.flush()
	}
}

func (c *conn) startSpinning() bool {
	// One processor stays free for the poller, which serves every other connection.
	if others := int(spinners.Add(1)) - 1; others > 0 && others >= runtime.GOMAXPROCS(0)-1 {
		spinners.Add(-1)
		return false
	}
	c.spinning = true
	c.setWakeMark(spinWakeMark)
	s := c.session
	s.mu.Lock()
	defer s.mu.Unlock()
	s.spinner = c
	return true
}

func (c *conn) stopSpinning() {
	s := c.session
	if s.ni.driver.BusyPoll {
		s.ni.spinner.CompareAndSwap(c, nil)
	}
	if !c.spinning {
		return
	}
	c.spinning = false
	spinners.Add(-1)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.spinner == c {
		s.spinner = nil
		for _, other := range s.conns {
			other.startWriter()
		}
	}
}
