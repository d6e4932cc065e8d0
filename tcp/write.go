package tcp

// session.enqueue puts a message in conn.queue. One goroutine at a time owns the
// connection's output (conn.writing) and runs rounds. A round takes the queue,
// applies the aborts, makes one vectored write and reports what has left.

import (
	"errors"
	"os"
	"slices"

	"github.com/lnetgo/lnetgo/internal/sockwire"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

const (
	// maxCopiedPayload is the size up to which a copy is cheaper than another
	// piece in the vector.
	maxCopiedPayload = 1024
	// maxWrite bounds one write, so that earlier messages are reported in time.
	maxWrite = wire.MTU
	// maxReaderRounds bounds the writes that a reader makes before it reads again.
	maxReaderRounds = 4
)

// output is the sending half of a connection.
type output struct {
	// These are guarded by the session's lock.
	queue       lnd.Queue
	backlog     int      // bytes in queue and out
	noops       []byte   // frames that go ahead of the next message
	aborts      []uint64 // ids for the owner to look for
	writing     bool     // someone owns the fields below
	interrupted bool     // the write deadline has been moved to the past
	writeClosed bool
	seenWaiting bool          // checkCallbacks has found output with no owner since the last round
	wakeWriter  chan struct{} // nil while there is no writer goroutine

	// These belong to the owner.
	prefix    []byte    // goes before out: a HELLO, NOOPs, the rest of an aborted frame
	out       lnd.Queue // being written
	offset    int       // bytes of out's first frame that have left; if any, prefix is empty
	done      lnd.Queue // written, and not yet reported
	bytesDone int       // bytes that have gone from out in this round
	noopWaits bool      // a NOOP waits for the end of out's first frame
	full      bool      // the last write took less than it was offered
	sendErr   error
	trySend   func(uintptr) bool
}

// hasOutput reports whether a round has work. It needs the lock, and no other
// goroutine may own the output.
func (c *conn) hasOutput() bool {
	return c.queue.Len()+c.out.Len()+c.done.Len()+len(c.noops)+len(c.prefix) > 0
}

func (c *conn) claim() {
	c.writing = true
	c.session.writers++
}

func (c *conn) release() {
	c.writing, c.aborts = false, c.aborts[:0]
	c.session.endWriter()
}

// startWriter has another goroutine write the output, unless one owns it already. It
// needs the lock.
func (c *conn) startWriter() {
	if !c.writing && !c.session.ended {
		c.claim()
		c.releaseOrHandOver()
	}
}

// handOver passes ownership to the connection's writer goroutine.
func (c *conn) handOver() {
	if c.wakeWriter == nil {
		c.wakeWriter = make(chan struct{}, 1)
		go c.writeLoop(c.wakeWriter)
	}
	c.wakeWriter <- struct{}{}
}

// endWriteLoop ends the writer goroutine, which must not own the output. It needs the lock.
func (c *conn) endWriteLoop() {
	if c.wakeWriter != nil {
		close(c.wakeWriter)
		c.wakeWriter = nil
	}
}

// interruptWriter makes an owner that waits for room begin a new round.
func (c *conn) interruptWriter() {
	if c.writing && !c.interrupted {
		c.interrupted = true
		c.socket.InterruptWrite()
	}
}

// closeWrite sends the end of stream. It needs the lock, and no goroutine may own
// the output.
func (c *conn) closeWrite() {
	c.writeClosed = true
	c.socket.CloseWrite()
}

// writeLoop is the only owner that waits for room. It ends with the reader or when it is
// idle, and takeOver replaces it if a callback holds it up.
func (c *conn) writeLoop(wake <-chan struct{}) {
	for range wake {
		if !c.writeAll() {
			return
		}
	}
}

func (c *conn) writeAll() (stillWriter bool) {
	s := c.session
	s.mu.Lock()
	defer s.mu.Unlock()
	for c.hasOutput() && !s.ended {
		if !c.round(waitAndReport) {
			return false
		}
	}
	c.release()
	return true
}

// flush writes, on a reader's goroutine, what was queued while it was corked.
// It reports whether there was anything.
func (s *session) flush() (wrote bool) {
	for i := 0; i < len(s.conns) && !s.ended; i++ {
		c := s.conns[i]
		if c.writing || !c.hasOutput() {
			continue
		}
		c.claim()
		wrote = true
		rounds := maxReaderRounds
		if s.needsOwnWriter(c) {
			rounds = 0
		}
		owned := true
		for c.full = false; owned && rounds > 0 && !c.full && c.hasOutput() && !s.ended; rounds-- {
			owned = c.round(writeAndReport)
		}
		if owned {
			c.releaseOrHandOver()
		}
	}
	return wrote
}

// releaseOrHandOver ends the ownership of a goroutine that must not wait for room in
// the socket. What is left goes to the busy-polling reader or to writeLoop.
func (c *conn) releaseOrHandOver() {
	switch s := c.session; {
	case !c.hasOutput() || s.ended:
		c.release()
	case s.spinner != nil && s.uncorkedFor == 0 && !s.needsOwnWriter(c):
		c.writing = false // Its aborts stay for the next owner.
		s.endWriter()
		s.unflushed.Store(true)
		s.watchCallbacks()
	default:
		c.handOver()
	}
}

// needsOwnWriter reports whether c is one of several bulk connections, which exist
// to use several cores, and has enough queued to keep one busy.
func (s *session) needsOwnWriter(c *conn) bool {
	return len(s.conns) > 3 && c.backlog > 2*minDirectPayload
}

// sendLone writes on the caller's goroutine, where Sent may not be called. Waking
// another goroutine for that would compete with the response, so a message that
// expects one is reported by the reader that gets it.
func (c *conn) sendLone(tx *lnd.Tx) {
	s := c.session
	answered := tx.Header.Type == wire.Get || tx.Header.Type == wire.Put && !tx.Header.Handle.IsNone()
	batches := s.batches
	c.claim()
	c.round(writeOnly)
	if answered && s.batches == batches && !s.ended {
		s.deferSent(&c.done)
	}
	c.releaseOrHandOver()
}

// A writeMode says what the owner's goroutine may do in a round.
type writeMode uint8

const (
	writeOnly writeMode = iota
	writeAndReport
	waitAndReport
)

// round makes one write, and reports whether the caller still owns the connection.
// It treats the lock as session.report does.
func (c *conn) round(m writeMode) (stillOwned bool) {
	s := c.session
	c.out.Take(&c.queue)
	c.seenWaiting = false
	if c.interrupted || s.closing || len(c.aborts) > 0 {
		c.applyAborts()
	}
	if len(c.noops) > 0 && c.offset == 0 {
		c.prefix, c.noops = append(c.prefix, c.noops...), c.noops[:0]
	}
	c.noopWaits = len(c.noops) > 0
	c.watchOutput()
	wait := m == waitAndReport && c.full && c.done.Len() == 0
	if wait {
		c.socket.Attach()
	}
	s.mu.Unlock()

	c.sendErr = nil
	switch {
	case c.out.Len() == 0 && len(c.prefix) == 0:
	case wait:
		if err := c.socket.Raw.Write(c.trySend); err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			c.sendErr = err
		}
	default:
		c.sendOnce()
	}

	s.mu.Lock()
	c.backlog -= c.bytesDone
	c.bytesDone = 0
	c.watchOutput()
	if c.sendErr != nil {
		s.fail(c.sendErr)
	}
	return m == writeOnly || s.report(&c.done, lnd.Result{}, c, m == waitAndReport)
}

// applyAborts cancels the aborted messages, or all of them if the NI is closing. It
// needs the lock and ownership.
func (c *conn) applyAborts() {
	if c.interrupted {
		c.interrupted = false
		c.socket.ResumeWrites()
	}
	for c.session.closing && c.out.Len() > 0 {
		c.cancel(c.out.Front().ID)
	}
	for _, id := range c.aborts {
		c.cancel(id)
	}
	c.aborts = c.aborts[:0]
}

// cancel takes a message out. The rest of one that has begun to leave is copied
// and still sent, since the only other way to keep framing is to close.
func (c *conn) cancel(id uint64) {
	begun := c.offset > 0 && c.out.Front().ID == id
	tx := c.out.Remove(id)
	if tx == nil {
		return
	}
	if begun {
		frame := make([]byte, c.frameSize(tx))
		tx.Payload.CopyTo(frame[c.encode(frame, tx):])
		c.prefix, c.offset = frame[c.offset:], 0
	}
	c.backlog -= c.frameSize(tx)
	r := failure(lnd.Canceled, lnd.StageTransfer, "", "the message to %s was not yet written", tx.Peer.NID)
	r.MayHaveArrived = begun
	c.session.complete(tx, r)
}

// queueNoop queues a NOOP ahead of the messages that have not begun to leave. It
// needs the lock.
func (c *conn) queueNoop(frame sockwire.Frame) {
	if c.writeClosed {
		return
	}
	end := len(c.noops)
	c.noops = slices.Grow(c.noops, sockwire.NoopSize)[:end+sockwire.NoopSize]
	_, _ = c.outFormat.Encode(c.noops[end:], &frame) // Only a NID can fail to encode.
	if !c.session.leavesToReader() {
		c.startWriter()
	}
}

// nudge puts a NOOP on a connection that has nothing unacknowledged. It needs the lock.
func (s *session) nudge() {
	if s.ended || s.closing || len(s.conns) == 0 {
		return
	}
	for _, l := range []frameClass{noopFrame, smallFrame} {
		if c := s.pick(l); c.backlog == 0 && len(c.noops) == 0 && !c.socket.Delivery().Pending {
			c.queueNoop(sockwire.Frame{Type: sockwire.FrameNoop}) // Without a cookie it is harmless in every version.
			return
		}
	}
}
