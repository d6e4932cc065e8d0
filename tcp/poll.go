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
	// A reader reviews its pace after each paceWindow reads. It blocks if they all
	// came within maxWindow, and other readers have been far less busy.
	paceWindow    = 32
	maxWindow     = 10 * time.Millisecond
	maxOthersLoad = 0.25 // their windows per window of ours
	// maxBlock bounds a blocking read, which nothing can interrupt.
	maxBlock = 5 * time.Millisecond
	// Before a reader blocks, it polls for maxPoll. Where answers take longer than
	// that, it polls on as few as one read in maxPollGap.
	maxPoll    = 40 * time.Microsecond
	maxPollGap = 255

	// maxSpin is how long a busy-polling reader goes on after its last read.
	maxSpin = 100 * time.Millisecond
	// spinsPerClockCheck is the number of polls between looks at the clock.
	spinsPerClockCheck = 1024
	// spinLowWater keeps arrivals from waking the poller for a reader that is awake.
	spinLowWater = 256 << 10
)

// A reader that blocks or spins holds one of the runtime's processors, which the
// whole process shares, so these counts are the process's too.
var (
	allWindows atomic.Uint64 // written once per window, not for each read
	spinners   atomic.Int32
)

// readPace is a reader's view of how busy it is.
type readPace struct {
	blocking, spinning bool
	polling            pollBackoff

	windowLeft    int
	windowStart   time.Time
	windowBase    uint64  // allWindows at that time
	othersLoad    float64 // a moving average
	avoidBlocking bool    // something in this window rules blocking out
}

// readWithoutPoller makes one read by blocking or spinning, and reports false if the
// caller must use the poller. othersHaveWork says that the last callbacks sent
// nothing, and so probably left work for another goroutine, which runs soonest if
// this one yields.
func (c *conn) readWithoutPoller(othersHaveWork bool, left int) bool {
	unwanted := c.draining || c.closing || !c.stalled.IsZero()
	if c.session.ni.driver.BusyPoll {
		if othersHaveWork {
			runtime.Gosched()
		}
		if !unwanted && c.spin(left) {
			return true
		}
		c.stopSpinning()
		return false
	}
	c.updatePace(unwanted || othersHaveWork || c.large)
	if c.blocking && !c.pollBriefly() && !c.receiveOnce(sock.Blocking) {
		c.avoidBlocking = true
		c.setBlocking(false)
	}
	return c.blocking
}

// pollBriefly polls for about as long as a sleep and a wake-up would cost, and reports
// whether it has read.
func (c *conn) pollBriefly() (read bool) {
	if !c.polling.due() {
		return false
	}
	if read = c.receiveOnce(sock.Quick); read {
		return true // There was no wait, so nothing was learnt about the next.
	}
	for start := time.Now(); !read && time.Since(start) < maxPoll; {
		read = c.receiveOnce(sock.Quick)
	}
	c.polling.record(read)
	return read
}

// A pollBackoff makes a reader poll less and less often while polling finds nothing.
type pollBackoff struct{ gap, skips int }

func (g *pollBackoff) due() bool {
	g.skips--
	return g.skips < 0
}

func (g *pollBackoff) record(succeeded bool) {
	if succeeded {
		g.gap /= 2
		g.skips = 0
	} else {
		g.gap = min(2*g.gap+1, maxPollGap)
		g.skips = g.gap
	}
}

func (c *conn) updatePace(avoidBlocking bool) {
	c.avoidBlocking = c.avoidBlocking || avoidBlocking
	if c.windowLeft--; c.windowLeft > 0 {
		return
	}
	now, windows := time.Now(), allWindows.Add(1)
	others := min(windows-c.windowBase-1, 2)
	c.othersLoad += (float64(others) - c.othersLoad) / 4
	alone := c.othersLoad <= maxOthersLoad
	// Once it blocks, a reader keeps to it until a read finds nothing.
	fast := c.blocking || now.Sub(c.windowStart) < maxWindow && runtime.GOMAXPROCS(0) > 1
	c.setBlocking(alone && fast && !c.avoidBlocking)
	c.windowLeft, c.windowStart, c.windowBase, c.avoidBlocking = paceWindow, now, windows, false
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
		c.setLowWater(1)
		c.blocking = c.socket.Detach(maxBlock)
	}
}

// spin polls the socket until it has read, or another of the NI's readers takes its
// place. While much of a payload is still to come, it waits for the low-water mark,
// because small reads slow the sender.
func (c *conn) spin(left int) bool {
	n := c.session.ni
	if n.spinner.Load() != c {
		n.spinner.Store(c)
	}
	if !c.spinning && !c.startSpinning() {
		return false
	}
	var start time.Time
	for turn := 1; n.spinner.Load() == c && !c.mustSync.Load(); turn++ {
		c.flushForOthers()
		if (left < spinLowWater || c.socket.AtLowWater()) && c.receiveOnce(sock.Quick) {
			return true
		}
		if turn%spinsPerClockCheck != 0 {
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
	c.setLowWater(spinLowWater)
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
