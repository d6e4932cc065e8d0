package tcp

import (
	"os"
	"time"

	"github.com/lnetgo/lnetgo/internal/backend"
	"github.com/lnetgo/lnetgo/lnd"
)

const (
	// drainTimeout is how long a reader waits for more after its session has ended.
	drainTimeout = time.Second
	// lostDelay is the longest that Lost waits for responses still to be read.
	lostDelay = 250 * time.Millisecond

	// closeStallTimeout is how long Close waits for a peer that takes no more data.
	// peerCloseTimeout is how long it waits for a peer that has all the data to close
	// its side.
	closeStallTimeout = time.Second
	peerCloseTimeout  = 250 * time.Millisecond
	closePoll         = time.Millisecond
	// maxCloseWait bounds the wait for a peer that takes data slowly.
	maxCloseWait = 5 * time.Second
)

// A closeMode says what becomes of a session's connections. A higher value overrides
// a lower one.
type closeMode uint8

const (
	// drain reads each connection to its end, because the peer closed one and may have
	// sent on the others before it did.
	drain closeMode = iota + 1
	// stop closes them, and leaves TCP to deliver what was written.
	stop
	// reset closes them and discards what was written.
	reset
)

// end ends the epoch with the result r. If it has ended already, only the closeMode
// can still change. It needs the lock.
func (s *session) end(r lnd.Result, how closeMode) {
	if how <= s.closeMode {
		return
	}
	s.closeMode = how
	for _, c := range s.conns {
		c.interruptReader()
	}
	if s.ended {
		return
	}
	r.Epoch = s.epoch
	s.ended, s.result = true, r
	for _, c := range s.conns {
		c.interruptWriter()
	}
	s.dial.interrupt()
	signal(s.wakeDialer)
	if s.sentTimer != nil {
		s.sentTimer.Stop()
	}
	// Lost takes its place in the order now, before a later session can report.
	lost, reported := len(s.conns) > 0 && r.Status != lnd.Canceled, make(chan struct{})
	failed := make(chan struct{})
	s.reports.Post(func() {
		defer close(reported)
		if lost {
			<-failed
			s.reportLost()
		}
	})
	go func() {
		s.failMessages(lost)
		close(failed)
		s.workers.Wait()
		<-reported
		s.ni.forget(s)
	}()
}

// failMessages ends the sends that an ended session holds, once no writer has any.
func (s *session) failMessages(lost bool) {
	s.mu.Lock()
	for s.writers > 0 {
		s.idle.Wait()
	}
	var sent, unsent lnd.Queue
	sent.Take(&s.unreported)
	unsent.Take(&s.waiting)
	for _, c := range s.conns {
		sent.Take(&c.done)
		unsent.Take(&c.out)
		unsent.Take(&c.queue)
		if s.closeMode == drain {
			c.socket.CloseWrite()
		}
	}
	failed := s.result
	if lost && failed.Status != lnd.LocalDropped {
		failed.Status = lnd.RemoteDropped // The peer has at most a part, so it can be resent.
	}
	s.mu.Unlock()
	close(s.settled)

	s.recordOutcome()
	s.mu.Lock()
	defer s.mu.Unlock()
	for sent.Len() > 0 {
		s.complete(sent.Pop(), lnd.Result{})
	}
	s.goCallback(func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.report(&unsent, failed, nil, false)
	})
	for s.callbacks > 0 {
		s.idle.Wait()
	}
}

// recordOutcome leaves the back-off for the peer's next session.
func (s *session) recordOutcome() {
	n := s.ni
	n.mu.Lock()
	defer n.mu.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	o := backend.Outcome{At: time.Now(), Silent: s.watch.silent}
	if o.DialFailed = len(s.conns) == 0 && s.result.Status != lnd.Canceled; o.DialFailed {
		n.counters.Add(backend.DialFailures, 1)
		o.Diagnosis = s.dial.hungUp
	}
	if !s.peer.PID.IsUser() {
		n.backoffs.Record(s.peer, o)
	}
}

// reportLost first gives the readers a moment for the responses that have arrived.
func (s *session) reportLost() {
	select {
	case <-s.whenFinished():
	case <-time.After(lostDelay):
	}
	s.ni.config.Logger.Debug("connections lost", "peer", s.peer, "error", s.result.Err)
	s.ni.handler.PathChanged(s.peer, lnd.Lost, s.result)
}

// whenFinished returns a channel that is closed once the readers and the dialer have gone.
func (s *session) whenFinished() <-chan struct{} {
	finished := make(chan struct{})
	go func() {
		s.workers.Wait()
		close(finished)
	}()
	return finished
}

func (n *ni) forget(s *session) {
	n.mu.Lock()
	if n.sessions[s.peer] == s {
		delete(n.sessions, s.peer)
		n.index.Delete(s.peer)
	}
	delete(n.replaced, s)
	n.mu.Unlock()
	n.newest.CompareAndSwap(s, nil)
	n.tasks.Done()
}

// broken returns how the session ends when one of its connections fails with err.
func (s *session) broken(err error) (lnd.Result, closeMode) {
	if isHangUp(err) {
		return failure(lnd.RemoteDropped, lnd.StageTransfer, "", "%s closed the connection (%w)", s.peer.NID, cause(err)), drain
	}
	// TCP gave up, and reports either that or the last ICMP error.
	return failure(lnd.NetworkTimeout, lnd.StageTransfer, "check the path to it", "lost the connection to %s: %w", s.peer.NID, cause(err)), reset
}

// timeoutResult returns the result of a session that has made no progress.
func (s *session) timeoutResult(silent bool) lnd.Result {
	switch {
	case len(s.conns) == 0:
		return s.dialProgress(lnd.ConnectError)
	case silent:
		return failure(lnd.NetworkTimeout, lnd.StageTransfer, "check the path to it, and its MTU if small messages pass",
			"%s acknowledges nothing: %w", s.peer.NID, os.ErrDeadlineExceeded)
	}
	return failure(lnd.RemoteTimeout, lnd.StageTransfer, "", "%s has stalled for %v: %w", s.peer.NID, s.ni.config.Timeout, os.ErrDeadlineExceeded)
}

// startClose cancels all that the session holds, and ends it once the peer has
// what was reported as sent.
func (s *session) startClose() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closing = true
	for s.waiting.Len() > 0 {
		s.complete(s.waiting.Pop(), s.dialProgress(lnd.Canceled))
	}
	for _, c := range s.conns {
		if !s.ended { // TCP delivers the rest of a frame to a slow peer even after we have gone.
			c.socket.AllowUnsent()
		}
		c.interruptReader()
		c.interruptWriter()
	}
	signal(s.wakeDialer)
	s.ni.tasks.Go(s.closeGracefully)
}

// closeGracefully closes in the order that a kernel needs. A kernel logs an error
// for a handshake that is cut short, and for the reset that closing with unread
// input would send. At the first end of stream it closes all our connections,
// whether it has read them or not.
func (s *session) closeGracefully() {
	s.awaitDialer()
	if s.awaitDelivery(s.sendEOF) {
		s.awaitDelivery(func(pending []*conn) bool { return len(pending) == 0 })
	}
	// Once the peer has closed one connection, the readers drain the others and exit.
	select {
	case <-s.whenFinished():
	case <-time.After(peerCloseTimeout):
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.end(closedResult(), stop)
}

// sendEOF ends the stream of one connection once all the others have delivered their
// data, and reports whether it did. That one may still have data under way, because
// the end of stream follows it.
func (s *session) sendEOF(pending []*conn) bool {
	switch {
	case s.writers > 0 || s.corks > 0 || s.spinner != nil || len(pending) > 1:
		return false
	case len(pending) == 1:
		pending[0].closeWrite()
	default:
		s.pick(bulkFrame).closeWrite()
	}
	return true
}

// awaitDelivery polls until done accepts the connections with unacknowledged data.
// It reports false if the session ends or the peer stops taking data first.
func (s *session) awaitDelivery(done func(pending []*conn) bool) bool {
	var mark uint64
	start := time.Now()
	progressed := start
	for pause := closePoll; ; pause = min(2*pause, 16*closePoll) {
		s.mu.Lock()
		if s.ended || s.watch.silent || len(s.conns) == 0 {
			s.mu.Unlock()
			return false
		}
		var pending []*conn
		var sum uint64
		for _, c := range s.conns {
			d := c.socket.Delivery()
			if sum += d.Mark; d.Pending {
				pending = append(pending, c)
			}
		}
		finished := done(pending)
		s.mu.Unlock()

		if sum != mark {
			mark, progressed = sum, time.Now()
		}
		if finished || time.Since(progressed) > closeStallTimeout || time.Since(start) > maxCloseWait {
			return finished
		}
		select {
		case <-s.settled:
		case <-time.After(pause):
		}
	}
}
