package tcp

// The way out: session.enqueue puts a message in conn.queue. Whoever then owns
// the connection (conn.writing) runs rounds: take the queue, apply aborts, make
// one vectored write, report what has left.

import (
	"errors"
	"os"
	"slices"
	"syscall"
	"time"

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
	// maxSentDelay is the longest that a lone message's Sent waits for its response.
	maxSentDelay = time.Millisecond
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
	wakeWriter  chan struct{} // nil until the goroutine has started

	// These belong to the owner.
	lead    []byte    // goes before out: a HELLO, NOOPs, the rest of an aborted frame
	out     lnd.Queue // being written
	offset  int       // bytes of out's first frame that have left; then lead is empty
	done    lnd.Queue // written, and not yet reported
	retired int       // bytes that have gone from out in this round
	full    bool      // the last write took less than it was offered
	sendErr error
	trySend func(uintptr) bool
}

// hasOutput needs the lock, and either ownership or no owner.
func (c *conn) hasOutput() bool {
	return c.queue.Len()+c.out.Len()+c.done.Len()+len(c.noops)+len(c.lead) > 0
}

func (c *conn) claim() {
	c.writing = true
	c.session.holders++
}

func (c *conn) disown() {
	c.writing, c.aborts = false, c.aborts[:0]
	c.session.release()
}

// startWriter sees to it that the output is written. It needs the lock.
func (c *conn) startWriter() {
	if !c.writing && !c.session.ended {
		c.claim()
		c.yield()
	}
}

// handOver passes ownership to the connection's writer goroutine.
func (c *conn) handOver() {
	if c.wakeWriter == nil {
		c.wakeWriter = make(chan struct{}, 1)
		go c.writeLoop()
	}
	c.wakeWriter <- struct{}{}
}

// interruptWriter makes an owner that waits for room begin a new round.
func (c *conn) interruptWriter() {
	if c.writing && !c.interrupted {
		c.interrupted = true
		c.socket.InterruptWrite()
	}
}

// closeWrite needs the lock, and no owner.
func (c *conn) closeWrite() {
	c.writeClosed = true
	c.socket.CloseWrite()
}

// writeLoop is the only owner that waits for room. The reader ends it.
func (c *conn) writeLoop() {
	s := c.session
	for range c.wakeWriter {
		s.mu.Lock()
		for c.hasOutput() && !s.ended {
			c.round(waitAndReport)
		}
		c.disown()
		s.mu.Unlock()
	}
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
		if s.wantsOwnCore(c) {
			rounds = 0
		}
		for c.full = false; rounds > 0 && !c.full && c.hasOutput() && !s.ended; rounds-- {
			c.round(report)
		}
		c.yield()
	}
	return wrote
}

// yield ends the ownership of one who cannot wait.
func (c *conn) yield() {
	switch s := c.session; {
	case !c.hasOutput() || s.ended:
		c.disown()
	case s.spinner != nil && !s.wantsOwnCore(c):
		c.writing = false // its aborts stay for the next owner
		s.release()
		s.unflushed.Store(true)
	default:
		c.handOver()
	}
}

// wantsOwnCore reports whether c is one of several bulk connections, which are
// there to use several cores, and has work for one.
func (s *session) wantsOwnCore(c *conn) bool {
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
		s.unreported.Take(&c.done)
		s.armSentTimer()
	}
	c.yield()
}

func (s *session) armSentTimer() {
	switch {
	case s.sentArmed:
	case s.sentTimer == nil:
		s.sentTimer = time.AfterFunc(maxSentDelay, s.sentTimerFired)
	default:
		s.sentTimer.Reset(maxSentDelay)
	}
	s.sentArmed = true
}

func (s *session) sentTimerFired() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sentArmed = false
	s.reportLone()
}

// reportLone needs the lock, and drops it meanwhile.
func (s *session) reportLone() {
	if s.unreported.Len() == 0 || s.ended {
		return
	}
	var sent lnd.Queue
	sent.Take(&s.unreported)
	s.holders++
	s.mu.Unlock()
	s.reportAll(&sent, lnd.Result{})
	s.mu.Lock()
	s.release()
}

// A manner is what the owner's goroutine may do in a round.
type manner uint8

const (
	writeOnly manner = iota
	report
	waitAndReport
)

// round makes one write. It needs the lock, and drops it meanwhile.
func (c *conn) round(m manner) {
	s := c.session
	c.out.Take(&c.queue)
	if c.interrupted || s.closing || len(c.aborts) > 0 {
		c.applyAborts()
	}
	if len(c.noops) > 0 && c.offset == 0 {
		c.lead, c.noops = append(c.lead, c.noops...), c.noops[:0]
	}
	c.watchOutput()
	wait := m == waitAndReport && c.full && c.done.Len() == 0
	if wait {
		c.socket.Attach()
	}
	s.mu.Unlock()

	c.sendErr = nil
	switch {
	case c.out.Len() == 0 && len(c.lead) == 0:
	case wait:
		if err := c.socket.Raw.Write(c.trySend); err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			c.sendErr = err
		}
	default:
		c.sendOnce()
	}
	if m != writeOnly {
		s.reportAll(&c.done, lnd.Result{})
	}

	s.mu.Lock()
	c.backlog -= c.retired
	c.retired = 0
	c.watchOutput()
	if c.sendErr != nil {
		s.fail(c.sendErr)
	}
}

// applyAborts needs the lock and ownership.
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
		c.lead, c.offset = frame[c.offset:], 0
	}
	c.backlog -= c.frameSize(tx)
	r := failure(lnd.Canceled, lnd.StageTransfer, "", "the message to %s was not yet written", tx.Peer.NID)
	r.MayHaveArrived = begun
	c.session.complete(tx, r)
}

// encode writes the headers of tx to b and returns their size.
func (c *conn) encode(b []byte, tx *lnd.Tx) int {
	n, _ := c.outFormat.EncodeMessage(b, &tx.Header) // enqueue has checked the NIDs
	if c.outFormat.Version == sockwire.V2 && c.session.ni.driver.Checksum {
		sum := c.outFormat.StartChecksum(b[:n])
		addToChecksum(&sum, tx.Payload)
		_, _ = c.outFormat.Encode(b, &sockwire.Frame{Type: sockwire.FrameLNet, Checksum: sum.Sum(), Header: tx.Header})
	}
	return n
}

func addToChecksum(sum *sockwire.Checksum, b lnd.Buffer) {
	for ; b.Len() > 0; b = b.Skip(len(b.First())) {
		sum.Add(b.First())
	}
}

// sendOnce offers the socket one batch, and reports false if it had no room.
func (c *conn) sendOnce() bool {
	sc := scratchPool.Get().(*scratch)
	c.gather(sc)
	n, err := c.socket.Send(&sc.vector)
	c.full = n < sc.vector.Bytes()
	sc.vector.Reset()
	scratchPool.Put(sc)
	if err == syscall.EAGAIN {
		return false
	}
	c.sendErr = err
	c.advance(n)
	return true
}

// gather lists what is to be written. Headers and small payloads are joined in
// sc.bytes; large payloads stay where they are.
func (c *conn) gather(sc *scratch) {
	v, b := &sc.vector, sc.bytes
	v.Add(c.lead)
	headerSize := c.outFormat.HeaderSize()
	listed, used := 0, 0 // b[listed:used] is not in v yet
	for tx, skip := c.out.Front(), c.offset; tx != nil; tx, skip = c.out.After(tx), 0 {
		if len(b)-used < headerSize+maxCopiedPayload || v.Room() < 2 || v.Bytes() >= maxWrite {
			break
		}
		if skip < headerSize {
			listed += skip
			used += c.encode(b[used:], tx)
			if first, size := tx.Payload.First(), int(tx.Header.PayloadLength); size == len(first) && size <= maxCopiedPayload {
				used += copy(b[used:], first)
				continue
			}
		}
		payload := tx.Payload.Skip(max(skip-headerSize, 0))
		if payload.Len() <= maxCopiedPayload {
			used += payload.CopyTo(b[used:])
			continue
		}
		v.Add(b[listed:used])
		listed = used
		for ; payload.Len() > 0 && v.Room() > 0; payload = payload.Skip(len(payload.First())) {
			v.Add(payload.First())
		}
	}
	v.Add(b[listed:used])
}

// advance accounts for n bytes written.
func (c *conn) advance(n int) {
	if len(c.lead) > 0 {
		if n < len(c.lead) {
			c.lead = c.lead[n:]
			return
		}
		n -= len(c.lead)
		if c.lead = c.lead[:0]; cap(c.lead) > maxCopiedPayload {
			c.lead = nil
		}
	}
	for n += c.offset; n > 0; {
		size := c.frameSize(c.out.Front())
		if n < size {
			break
		}
		n -= size
		c.retired += size
		c.done.Push(c.out.Pop())
	}
	c.offset = n
}

// queueNoop needs the lock. A NOOP overtakes the messages that have not begun.
func (c *conn) queueNoop(frame sockwire.Frame) {
	if c.writeClosed {
		return
	}
	end := len(c.noops)
	c.noops = slices.Grow(c.noops, sockwire.NoopSize)[:end+sockwire.NoopSize]
	_, _ = c.outFormat.Encode(c.noops[end:], &frame) // it has no NIDs to fail on
	if c.session.corks == 0 {
		c.startWriter()
	}
}

// nudge puts a NOOP on a connection that has nothing unacknowledged. It needs the lock.
func (s *session) nudge() {
	if s.ended || s.closing || len(s.conns) == 0 {
		return
	}
	for _, l := range []load{noopLoad, smallLoad} {
		if c := s.pick(l); c.backlog == 0 && len(c.noops) == 0 && !c.socket.Delivery().Pending {
			c.queueNoop(sockwire.Frame{Type: sockwire.FrameNoop}) // no cookie: harmless in every version
			return
		}
	}
}
