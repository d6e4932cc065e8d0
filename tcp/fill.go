package tcp

import (
	"errors"
	"io"
	"os"
	"syscall"
	"time"

	"github.com/lnetgo/lnetgo/internal/sockwire"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/tcp/internal/sock"
)

const (
	// minDirectPayload is the size from which one system call per message is cheaper
	// than a copy out of the read buffer.
	minDirectPayload = 32 << 10
	// quickReads is how many reads in a row may bypass the scheduler.
	quickReads = 64
	// bulkLowWater is how much of a large payload gathers before its reader wakes.
	bulkLowWater = 512 << 10
)

// readState is the part of a connection that gets bytes from its socket.
type readState struct {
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

	reads    int
	timed    bool      // a read deadline is set
	stalled  time.Time // when a deadline first passed since the last byte came
	lowWater int
}

// fill makes one read, first into dst and then into c.unread, which must hold no
// more than part of a header. left is how much of the payload has not arrived. It
// returns the number of bytes stored in dst, which may be zero if the reader was
// interrupted.
func (c *conn) fill(dst lnd.Buffer, left int) (int, error) {
	othersHaveWork := c.corked > 0 && !c.uncork() && left == 0
	c.unread = c.carry[:copy(c.carry[:], c.unread)]
	c.dst, c.ahead, c.stored, c.receiveErr = dst, scratchSize, 0, nil
	if c.large && left == dst.Len() {
		c.ahead = c.inFormat.HeaderSize()
	}
	if !c.readWithoutPoller(othersHaveWork, left) {
		c.readParked(left)
	}
	c.dst = lnd.Buffer{}
	return c.stored, c.receiveErr
}

// readParked makes one read, waiting in the runtime's poller, unless it is interrupted.
func (c *conn) readParked(left int) {
	var timeout time.Duration // Zero means no limit.
	if c.draining {
		timeout = drainTimeout
	} else if left > 0 || len(c.unread) > 0 {
		timeout = c.session.ni.config.Timeout
	}
	// The deadline is left running, so that a busy connection seldom reads the clock.
	if timeout > 0 && !c.timed {
		c.timed = true
		_ = c.socket.SetReadDeadline(time.Now().Add(timeout / 4))
	}
	if c.mustSync.Load() { // The new deadline may have undone an interruption.
		return
	}
	if left >= 2*minDirectPayload {
		c.setLowWater(min(left, bulkLowWater))
	} else {
		c.setLowWater(1)
	}
	if err := c.socket.Raw.Read(c.tryReceive); err == nil {
		return
	} else if !errors.Is(err, os.ErrDeadlineExceeded) {
		c.receiveErr = err
		return
	}
	c.timed = false
	_ = c.socket.SetReadDeadline(time.Time{})
	switch {
	case timeout == 0 || c.receiveOnce(sock.Quick): // Less than the low-water mark is progress too.
	case c.stalled.IsZero():
		c.stalled = time.Now()
	case time.Since(c.stalled) >= timeout:
		c.receiveErr = errStalled
	}
}

func (c *conn) setLowWater(bytes int) {
	if max(c.lowWater, 1) != bytes {
		c.lowWater = bytes
		c.socket.SetLowWater(bytes)
	}
}

// receiveOnce makes one read, and reports false if nothing was there.
func (c *conn) receiveOnce(mode sock.ReadMode) bool {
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
	if c.reads++; c.reads%quickReads == 0 && mode == sock.Quick {
		mode = sock.Plain
	}
	n, err := c.socket.Receive(v, mode)
	v.Reset()
	switch {
	case err == syscall.EAGAIN:
		c.reads = 0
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
	c.stopSpinning()
}
