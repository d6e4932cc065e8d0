package tcp

// A connection's reader decodes a header, offers it to the handler, waits for the
// answer and stores the payload. From its first callback until it next needs the
// socket it is corked: what is sent to the peer meanwhile is only queued, and the
// reader then writes it all at once.

import (
	"errors"
	"fmt"
	"io"
	"sync/atomic"

	"github.com/lnetgo/lnetgo/internal/backend"
	"github.com/lnetgo/lnetgo/internal/sockwire"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

const (
	// maxCorked is the number of messages after which a reader flushes, so that
	// the peer works on one part of a batch while we work on the next.
	maxCorked = peerCredits / 2
	// maxOwedAcks bounds the bytes of ZC-ACKs that a peer has left unread.
	maxOwedAcks = 1 << 20
)

var (
	errStopped  = errors.New("the session has ended")
	errStalled  = errors.New("nothing arrives")
	errProtocol = errors.New("protocol error")
)

// input is the receiving half of a connection.
type input struct {
	mustSync   atomic.Bool   // the reader must look at the session
	wakeReader chan struct{} // for a reader that waits for an answer

	// These are guarded by the session's lock.
	receiving   bool // a payload is awaited for receivingID
	receivingID uint64
	aborted     bool

	// These belong to the reader.
	rx       *rx // see currentRx
	corked   int // messages since the reader corked; zero if it has not
	draining bool
	closing  bool
	canceled bool // the present receive was aborted
	readState
	readPace
}

// interruptReader wakes the reader and makes it look at the session. It needs the
// lock.
func (c *conn) interruptReader() {
	c.mustSync.Store(true)
	c.socket.InterruptRead()
	signal(c.wakeReader)
}

// abortReceive cancels the receive under way, if it has that id. It needs the lock.
func (c *conn) abortReceive(id uint64) {
	if c.receiving && c.receivingID == id {
		c.aborted = true
		c.interruptReader()
	}
}

// syncWithSession brings the reader's view of the session up to date.
func (c *conn) syncWithSession() error {
	if c.mustSync.Load() {
		return c.sync()
	}
	return nil
}

func (c *conn) sync() error {
	s := c.session
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closeMode >= stop {
		return errStopped
	}
	c.mustSync.Store(false)
	c.draining, c.closing, c.canceled = s.ended, s.closing, c.aborted
	c.timed = false
	return nil
}

func (c *conn) readLoop() {
	var returned bool
	defer func() {
		if !returned {
			c.session.workers.Go(c.recoverFromExit)
		}
	}()
	var err error
	for err == nil {
		err = c.readFrame()
	}
	c.uncork()
	returned = true
	c.finishReading(err)
}

// recoverFromExit ends the session of a reader whose goroutine a callback has
// ended, as t.Fatal does in a test's handler, so that Close can still return.
func (c *conn) recoverFromExit() {
	s, r := c.session, c.currentRx()
	s.mu.Lock()
	s.end(failure(lnd.LocalAborted, lnd.StageTransfer, "", "a handler has ended the goroutine that reads from %s", s.peer), stop)
	if c.corked > 0 {
		s.corks--
	}
	r.failure = s.result
	s.mu.Unlock()
	if !r.state.CompareAndSwap(offered, abandoned) && !r.state.CompareAndSwap(awaited, abandoned) && r.accepted {
		s.workers.Go(func() { s.ni.handler.Received(r.id, r.failure) })
	}
	c.finishReading(errStopped)
}

// finishReading ends the session, and closes the socket once no writer needs it.
func (c *conn) finishReading(err error) {
	c.stopReading()
	s, n := c.session, c.session.ni
	s.mu.Lock()
	s.fail(err)
	s.mu.Unlock()
	<-s.settled

	s.mu.Lock()
	if s.closeMode == reset {
		c.socket.DiscardOnClose()
	}
	c.endWriteLoop()
	s.mu.Unlock()
	c.socket.Release()
	n.counters.Add(backend.Connections, -1)
}

// fail ends the session because a read or write failed with err. It needs the lock.
func (s *session) fail(err error) {
	n := s.ni
	switch {
	case s.ended:
	case s.closing:
		s.end(closedResult(), drain)
	case err == errStalled:
		n.counters.Add(backend.Timeouts, 1)
		s.end(s.timeoutResult(false), reset)
	case errors.Is(err, errProtocol):
		n.counters.Add(backend.ProtocolErrors, 1)
		s.end(failure(lnd.RemoteError, lnd.StageTransfer, "", "from %s: %w", s.peer, err), reset)
		n.tasks.Go(func() { n.config.Logger.Warn("closing connections", "peer", s.peer, "error", err) })
	default:
		s.end(s.broken(err))
	}
}

func (c *conn) cork() {
	if c.corked++; c.corked == 1 {
		c.startBatch()
	}
}

func (c *conn) startBatch() {
	s := c.session
	s.mu.Lock()
	defer s.mu.Unlock()
	s.corks++
	s.batches++
	s.reportDeferred()
}

// uncork writes what was queued while the reader was corked, and reports whether
// there was anything.
func (c *conn) uncork() bool {
	if c.corked == 0 {
		return false
	}
	c.corked = 0
	s := c.session
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.corks--; s.corks == 0 && s.uncorkedFor > 0 {
		s.uncorkedFor--
	}
	return s.flush()
}

func (c *conn) readFrame() error {
	if c.corked >= maxCorked {
		c.uncork()
	}
	size, err := c.readHeader()
	if err != nil {
		return err
	}
	r := c.rx
	frame := &r.frame
	// The handler may change the frame, and keep it past its answer.
	p := payload{left: int(frame.Header.PayloadLength), checksum: frame.Checksum}
	cookie := frame.ZCRequest()
	if p.checksum != 0 {
		p.sum = c.inFormat.StartChecksum(c.unread[:size])
	}
	c.unread = c.unread[size:]
	if p.left == 0 {
		if err := p.verify(); err != nil {
			return err
		}
	}
	if !frame.ZCAcks().IsEmpty() {
		return fmt.Errorf("%w: a zero-copy acknowledgement that nothing asked for", errProtocol)
	}
	if frame.Type == sockwire.FrameNoop {
		return nil
	}
	c.large = p.left >= minDirectPayload

	if !c.closing {
		c.correctAddresses(&frame.Header)
		if c.offer(r, p.left <= len(c.unread)) && r.accepted {
			err = c.deliver(r, &p)
		}
	}
	if p.checksum == 0 && p.left <= len(c.unread) {
		c.unread = c.unread[p.left:]
	} else if err == nil {
		err = c.readPayload(&p, lnd.Buffer{})
	}
	if err == nil && cookie != 0 {
		err = c.acknowledge(cookie)
	}
	return err
}

// currentRx makes the rx when it is first needed, since many connections only ever send.
func (c *conn) currentRx() *rx {
	if c.rx == nil {
		c.rx = &rx{conn: c}
	}
	return c.rx
}

// readHeader decodes the frame of c.rx from the start of c.unread and returns its size.
func (c *conn) readHeader() (int, error) {
	for {
		if err := c.syncWithSession(); err != nil {
			return 0, err
		}
		if len(c.unread) > 0 {
			size, err := c.inFormat.Decode(c.unread, &c.currentRx().frame)
			if err == nil {
				return size, nil
			} else if err != io.ErrUnexpectedEOF {
				return 0, fmt.Errorf("%w: %w", errProtocol, err)
			}
		}
		if _, err := c.fill(lnd.Buffer{}, 0); err != nil {
			return 0, err
		}
	}
}

// correctAddresses rewrites the NIDs and PID of a header that the handshake has
// shown to be wrong.
func (c *conn) correctAddresses(h *wire.Header) {
	s := c.session
	if s.peer.PID.IsUser() { // A user process cannot be a router.
		h.Src, h.SrcPID = s.peer.NID, s.peer.PID
	}
	if h.Dst == c.alias && c.alias.IsValid() {
		h.Dst = s.ni.config.NID
	}
}

// payload is what remains to be read of one message.
type payload struct {
	left     int
	checksum uint32 // zero for none
	sum      sockwire.Checksum
}

func (p *payload) verify() error {
	if p.checksum != 0 && p.checksum != p.sum.Sum() {
		return fmt.Errorf("%w: the checksum is %#08x and the data's is %#08x", errProtocol, p.checksum, p.sum.Sum())
	}
	return nil
}

// deliver stores the payload of an accepted message and calls Received. After a
// cancellation the rest is still to be read.
func (c *conn) deliver(r *rx, p *payload) error {
	s, id, dst := c.session, r.id, r.dst
	r.dst = lnd.Buffer{}
	if dst.Len() > p.left {
		dst = dst.Slice(0, p.left)
	}
	err := c.readPayload(p, dst)
	result := lnd.Result{Epoch: s.epoch}
	if !r.whole || err != nil {
		s.mu.Lock()
		c.receiving, c.aborted, c.canceled = false, false, false
		if err == errCanceled {
			result, err = s.canceledReceive(), nil
		} else if err != nil {
			s.fail(err)
			result = s.result
		}
		s.mu.Unlock()
	}
	if c.corked == 0 {
		c.cork()
	}
	r.accepted = false // Nothing more is owed for it.
	s.ni.handler.Received(id, result)
	return err
}

var errCanceled = errors.New("the receive was cancelled")

func (s *session) canceledReceive() lnd.Result {
	r := failure(lnd.Canceled, lnd.StageTransfer, "", "the payload from %s had not all arrived", s.peer.NID)
	r.Epoch = s.epoch
	return r
}

// readPayload stores the start of the payload in dst and discards the rest.
func (c *conn) readPayload(p *payload, dst lnd.Buffer) error {
	for {
		have := c.unread[:min(p.left, len(c.unread))]
		c.unread = c.unread[len(have):]
		if p.checksum != 0 {
			p.sum.Add(have)
		}
		stored := dst.CopyFrom(have)
		if p.left -= len(have); p.left == 0 {
			return p.verify()
		}
		dst = dst.Skip(stored)

		if err := c.syncWithSession(); err != nil {
			return err
		}
		if (c.canceled || c.closing) && c.isReceiving() {
			return errCanceled
		}
		n, err := c.fill(dst, p.left)
		if err != nil {
			return err
		}
		if p.checksum != 0 {
			addToChecksum(&p.sum, dst.Slice(0, n))
		}
		dst, p.left = dst.Skip(n), p.left-n
	}
}

func (c *conn) isReceiving() bool {
	c.session.mu.Lock()
	defer c.session.mu.Unlock()
	return c.receiving
}

// acknowledge returns a zero-copy cookie. Until then the sender holds its pages
// and a credit, so this is owed for a dropped message too.
func (c *conn) acknowledge(cookie uint64) error {
	s := c.session
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ended {
		return nil
	}
	via := s.pick(noopFrame)
	if len(via.noops) > maxOwedAcks {
		return fmt.Errorf("%w: it asks for zero-copy acknowledgements and reads none", errProtocol)
	}
	via.queueNoop(sockwire.ZCAck(cookie))
	s.ni.counters.zcAcks.Add(1)
	return nil
}
