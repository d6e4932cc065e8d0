package tcp

// While a session has unacknowledged data, it asks TCP from time to time what has
// become of it. That finds a silent path, and a peer that has stopped reading.

import (
	"time"

	"github.com/lnetgo/lnetgo/internal/backend"
	"github.com/lnetgo/lnetgo/tcp/internal/sock"
)

const (
	// minSilence is longer than TCP takes to resend one lost packet.
	minSilence = 250 * time.Millisecond
	// checkInterval is the time between checks. The short one applies just before
	// a path would be called silent.
	checkInterval      = 100 * time.Millisecond
	shortCheckInterval = 25 * time.Millisecond
	// maxStalledChecks bounds the checks per interval of sessions that are silent or
	// make no progress, since there may be thousands for as long as the timeout.
	maxStalledChecks = 400
	// maxSkippedChecks bounds the checks in a row that incoming messages make needless.
	maxSkippedChecks = 10
)

// watchState is a session's part of those checks. The session's lock guards it.
type watchState struct {
	armed   bool
	silent  bool
	batches uint64 // the session's count at the last check
	skipped int
}

// connWatch is one connection's part of them.
type connWatch struct {
	written    bool // since the last check
	pending    bool // at the last check
	mark       uint64
	progressed time.Time
	awaiting   time.Time // since when an acknowledgement is owed; zero if none is
}

// watchOutput notes that c is being written to. It needs the lock.
func (c *conn) watchOutput() {
	c.watched.written = true
	if s := c.session; !s.watch.armed && !s.ended {
		s.armWatch(&s.ni.driver.timers.delivery)
	}
}

func (s *session) armWatch(t *ticker) {
	if s.ni.config.Timeout < 4*checkInterval {
		t = &s.ni.driver.timers.soon
	}
	s.watch.armed = true
	t.add(s)
}

// checkDelivery makes one check, and asks for another while data is unacknowledged.
func (s *session) checkDelivery() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ended {
		return
	}
	w, timers := &s.watch, s.ni.driver.timers
	heard := w.batches != s.batches
	w.batches, w.armed = s.batches, false
	if heard && !w.silent && w.skipped < maxSkippedChecks {
		w.skipped++
		s.armWatch(&timers.delivery)
		return
	}
	w.skipped = 0

	hasWriter := s.endIdleWriters()
	now := time.Now()
	var pending, moving bool
	var owed, allowed time.Duration // the longest wait for an acknowledgement, and the longest normal one
	quiet := time.Duration(1<<63 - 1)
	for _, c := range s.conns {
		if !c.watched.written && !c.watched.pending {
			continue
		}
		d := c.socket.Delivery()
		c.watched.update(d, now)
		stalled := now.Sub(c.watched.progressed)
		if d.Pending && stalled >= s.ni.config.Timeout {
			s.ni.counters.Add(backend.Timeouts, 1)
			s.end(s.timeoutResult(d.Awaiting), reset)
			return
		}
		pending, moving = pending || d.Pending, moving || d.Pending && (d.Awaiting || stalled < minSilence)
		if d.Awaiting {
			owed, allowed = max(owed, now.Sub(c.watched.awaiting)), max(allowed, silenceAfter(d))
			quiet = min(quiet, d.SinceHeard)
		}
	}
	// Anything heard on another connection shows that the path works.
	quiet = min(quiet, owed)
	for _, c := range s.conns {
		if owed > 0 && quiet >= allowed && c.watched.awaiting.IsZero() {
			quiet = min(quiet, c.socket.Delivery().SinceHeard)
		}
	}
	s.setSilent(owed > 0 && quiet >= allowed)
	switch {
	case !pending && hasWriter:
		s.armWatch(&timers.delivery)
	case !pending:
	case w.silent || !moving:
		s.armWatch(&timers.stalled)
	case owed > 0 && allowed-quiet < checkInterval:
		s.armWatch(&timers.soon)
	default:
		s.armWatch(&timers.delivery)
	}
}

// endIdleWriters frees the stacks of the writer goroutines that have had nothing to do since
// the last check, and reports whether any goroutine is left.
func (s *session) endIdleWriters() (left bool) {
	for _, c := range s.conns {
		if !c.writing && !c.watched.written {
			c.endWriteLoop()
		}
		left = left || c.wakeWriter != nil
	}
	return left
}

func silenceAfter(d sock.Delivery) time.Duration { return minSilence + 2*d.RoundTrip }

func (w *connWatch) update(d sock.Delivery, now time.Time) {
	if !w.pending || d.Mark != w.mark {
		w.progressed, w.awaiting = now, time.Time{}
	}
	w.written, w.pending, w.mark = false, d.Pending, d.Mark
	switch {
	case !d.Awaiting:
		w.awaiting = time.Time{}
	case w.awaiting.IsZero():
		w.awaiting = now.Add(-min(d.SinceSent, checkInterval))
	}
}
