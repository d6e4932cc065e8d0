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
	// minDirectPayload is the size from which a system call a message is cheaper
	// than a copy out of the read buffer.
	minDirectPayload = 32 << 10
	// quickReads is how many reads in a row may bypass the scheduler.
	quickReads = 64
	// bulkWakeMark is how much of a large payload gathers before its reader wakes.
	bulkWakeMark = 256 << 10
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

	reads    int
	timed    bool      // a read deadline is set
	stalled  time.Time // when a deadline first passed since the last byte came
	wakeMark int
}

// fill reads once: into dst, then into c.unread, which holds at most a part of a
// header. It returns the bytes stored in dst, of the left that the payload lacks.
// It may return with none read, to let the caller attend to the session.
func (c *conn) fill(dst lnd.Buffer, left int) (int, error) {
	wokeOthers := c.corked > 0 && !c.uncork() && left == 0
	c.unread = c.carry[:copy(c.carry[:], c.unread)]
	c.dst, c.ahead, c.stored, c.receiveErr = dst, scratchSize, 0, nil
	if c.large && left == dst.Len() {
		c.ahead = c.inFormat.HeaderSize()
	}
	if !c.readEagerly(wokeOthers, left) {
		c.readParked(left)
	}
	c.dst = lnd.Buffer{}
	return c.stored, c.receiveErr
}

// readParked makes one read, waiting in the runtime's poller, unless it is interrupted.
func (c *conn) readParked(left int) {
	var patience time.Duration // without end
	if c.draining {
		patience = drainPatience
	} else if left > 0 || len(c.unread) > 0 {
		patience = c.session.ni.config.Timeout
	}
	// The deadline is left running, so that a busy connection seldom reads the clock.
	if patience > 0 && !c.timed {
		c.timed = true
		_ = c.socket.SetReadDeadline(time.Now().Add(patience / 4))
	}
	if c.attention.Load() { // we may just have undone the interruption
		return
	}
	if left >= 2*minDirectPayload {
		c.setWakeMark(min(left, bulkWakeMark))
	} else {
		c.setWakeMark(1)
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
	case patience == 0 || c.receiveOnce(sock.Quick): // less than the mark is progress too
	case c.stalled.IsZero():
		c.stalled = time.Now()
	case time.Since(c.stalled) >= patience:
		c.receiveErr = errStalled
	}
}

func (c *conn) setWakeMark(bytes int) {
	if max(c.wakeMark, 1) != bytes {
		c.wakeMark = bytes
		c.socket.WakeAt(bytes)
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
