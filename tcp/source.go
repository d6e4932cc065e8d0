package tcp

import (
	"errors"
	"io"
	"os"
	"runtime"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/lnetgo/lnetgo/internal/sockwire"
	"github.com/lnetgo/lnetgo/lnd"
)

const (
	// minDirectPayload is the size from which a system call a message is cheaper
	// than a copy out of the read buffer.
	minDirectPayload = 32 << 10
	// quickReads is how many reads in a row may bypass the scheduler.
	quickReads = 64

	// maxSpin is how long a busy-polling reader outlasts its traffic.
	maxSpin = 100 * time.Millisecond
	// spinWakeMark keeps arrivals from waking the runtime's poller for a reader
	// that is not asleep.
	spinWakeMark = 32 << 10
)

// source is how a reader gets bytes from its socket.
type source struct {
	unread  []byte   // in scratch or carry
	scratch *scratch // nil while the reader is parked
	carry   [sockwire.MaxHeaderSize]byte
	large   bool // the last payload was large, and so the next is likely to be

	// These are the arguments and results of receiveOnce.
	dst        lnd.Buffer
	ahead      int
	stored     int
	receiveErr error
	tryReceive func(uintptr) bool

	unparked   int       // reads since the reader last found nothing
	timed      bool      // a read deadline is set
	stalled    time.Time // when a deadline first passed since the last byte came
	wakeMark   int
	wokeOthers bool // the last batch sent nothing, so its work is likely another goroutine's
}

// expect notes the size of the next payload.
func (c *conn) expect(size int) { c.large = size >= minDirectPayload }

// fill reads once: into dst, then into c.unread, which holds at most a part of a
// header. It returns the bytes stored in dst, of the left that the payload lacks.
// It may return with none read, to let the caller attend to the session.
func (c *conn) fill(dst lnd.Buffer, left int) (int, error) {
	c.uncork()
	c.unread = c.carry[:copy(c.carry[:], c.unread)]
	c.dst, c.ahead, c.stored, c.receiveErr = dst, scratchSize, 0, nil
	if c.large && left == dst.Len() {
		c.ahead = c.inFormat.HeaderSize()
	}
	var patience time.Duration
	if c.draining {
		patience = drainPatience
	} else if left > 0 || len(c.unread) > 0 {
		patience = c.session.ni.config.Timeout
	}
	err := c.await(patience)
	c.dst = lnd.Buffer{}
	return c.stored, err
}

// await makes one read, unless it is interrupted. Zero patience has no end.
func (c *conn) await(patience time.Duration) error {
	if c.session.ni.driver.BusyPoll && !c.draining && c.stalled.IsZero() && c.spin() {
		return c.receiveErr
	}
	// The deadline is left running, so that a busy connection seldom reads the clock.
	if patience > 0 && !c.timed {
		c.timed = true
		_ = c.socket.SetReadDeadline(time.Now().Add(patience / 4))
	}
	if c.attention.Load() { // we may just have undone the interruption
		return nil
	}
	c.setWakeMark(1)
	err := c.socket.Raw.Read(c.tryReceive)
	if err == nil {
		return c.receiveErr
	} else if !errors.Is(err, os.ErrDeadlineExceeded) {
		return err
	}
	c.timed = false
	_ = c.socket.SetReadDeadline(time.Time{})
	switch {
	case patience == 0:
	case c.stalled.IsZero():
		c.stalled = time.Now()
	case time.Since(c.stalled) >= patience && !c.receiveOnce():
		return errStalled
	}
	return c.receiveErr
}

func (c *conn) setWakeMark(bytes int) {
	if max(c.wakeMark, 1) != bytes {
		c.wakeMark = bytes
		c.socket.WakeAt(bytes)
	}
}

// receiveOnce makes one read, and reports false if nothing was there.
func (c *conn) receiveOnce() bool {
	if c.scratch == nil {
		c.scratch = scratchPool.Get().(*scratch)
	}
	v, b := &c.scratch.vector, c.scratch.bytes
	for dst := c.dst; dst.Len() > 0 && v.Room() > 0; dst = dst.Skip(len(dst.First())) {
		v.Add(dst.First())
	}
	direct, carried := v.Bytes(), copy(b, c.unread)
	if v.Room() > 0 {
		v.Add(b[carried:c.ahead])
	}
	c.unparked++
	n, err := c.socket.Receive(v, c.unparked%quickReads != 0)
	v.Reset()
	switch {
	case err == syscall.EAGAIN:
		c.unparked = 0
		c.returnScratch()
		return false
	case err == nil && n == 0:
		err = io.EOF
	}
	c.stored, c.receiveErr, c.stalled = min(n, direct), err, time.Time{}
	c.unread = b[:carried+n-c.stored]
	return true
}

func (c *conn) returnScratch() {
	if c.scratch != nil {
		scratchPool.Put(c.scratch)
		c.scratch = nil
	}
}

func (c *conn) stopReading() {
	c.unread = nil
	c.returnScratch()
	c.session.ni.spinner.CompareAndSwap(c, nil)
}

// spinners counts the readers that are busy-polling. Like the cores that it
// rations, it belongs to the process.
var spinners atomic.Int32

// spin polls the socket while it is the NI's busiest, and reports whether it has read.
func (c *conn) spin() bool {
	n := c.session.ni
	if c.wokeOthers {
		c.wokeOthers = false
		runtime.Gosched()
	}
	if c.receiveOnce() {
		return true
	}
	if n.spinner.Load() != c {
		n.spinner.Store(c)
	}
	// One core stays free for the poller, which serves every other connection.
	defer spinners.Add(-1)
	if others := int(spinners.Add(1)) - 1; others > 0 && others >= runtime.GOMAXPROCS(0)-1 {
		return false
	}
	c.setWakeMark(spinWakeMark)
	var start time.Time
	for turn := 1; n.spinner.Load() == c && !c.attention.Load(); turn++ {
		if c.receiveOnce() {
			return true
		}
		if turn%1024 != 0 {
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
