package tcp

import (
	"time"

	"github.com/lnetgo/lnetgo/tcp/internal/sock"
)

const (
	// minSilence is longer than TCP takes to resend one lost packet.
	minSilence = 250 * time.Millisecond
	// The watch looks at a session at these intervals, while it has unacknowledged data.
	calmTick    = 100 * time.Millisecond
	worriedTick = 25 * time.Millisecond
	// maxSkippedTicks bounds the ticks for which incoming messages are proof enough.
	maxSkippedTicks = 10
)

// watchState is a session's watch for silence and stalls, under its lock.
type watchState struct {
	timer   *time.Timer
	armed   bool
	silent  bool
	batches uint64 // the session's, at the last tick
	skipped int
}

// connWatch is one connection's part of it.
type connWatch struct {
	pending    bool // at the last look
	mark       uint64
	progressed time.Time
	awaiting   time.Time // since when an acknowledgement is owed; zero if none is
}

// watchOutput notes that the session is being written to. It needs the lock.
func (s *session) watchOutput() {
	if !s.watch.armed && !s.ended {
		s.armWatch(calmTick)
	}
}

func (s *session) armWatch(d time.Duration) {
	d = min(d, s.ni.config.Timeout/4)
	if s.watch.armed = true; s.watch.timer == nil {
		s.watch.timer = time.AfterFunc(d, s.tick)
	} else {
		s.watch.timer.Reset(d)
	}
}

// tick asks TCP what has become of the data written, and arms the timer again
// only while some is unacknowledged.
func (s *session) tick() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ended {
		return
	}
	w := &s.watch
	heard := w.batches != s.batches
	w.batches, w.armed = s.batches, false
	if heard && !w.silent && w.skipped < maxSkippedTicks {
		w.skipped++
		s.armWatch(calmTick)
		return
	}
	w.skipped = 0

	now := time.Now()
	var pending bool
	var owed, patience time.Duration // the longest wait for an acknowledgement, and what is normal
	unheard := time.Duration(1<<63 - 1)
	for _, c := range s.conns {
		d := c.socket.Delivery()
		c.watched.update(d, now)
		unheard = min(unheard, d.SinceHeard)
		if pending = pending || d.Pending; d.Pending && now.Sub(c.watched.progressed) >= s.ni.config.Timeout {
			s.ni.counters[countTimeouts].Add(1)
			s.end(s.timeoutResult(d.Awaiting), reset)
			return
		}
		if d.Awaiting {
			owed, patience = max(owed, now.Sub(c.watched.awaiting)), max(patience, silenceAfter(d))
		}
	}
	quiet := min(owed, unheard)
	s.setSilent(owed > 0 && quiet >= patience)
	switch {
	case quiet >= calmTick && !w.silent:
		s.armWatch(worriedTick)
	case pending:
		s.armWatch(calmTick)
	}
}

func silenceAfter(d sock.Delivery) time.Duration { return minSilence + 2*d.RoundTrip }

func (w *connWatch) update(d sock.Delivery, now time.Time) {
	if !w.pending || d.Mark != w.mark {
		w.progressed, w.awaiting = now, time.Time{}
	}
	w.pending, w.mark = d.Pending, d.Mark
	switch {
	case !d.Awaiting:
		w.awaiting = time.Time{}
	case w.awaiting.IsZero():
		w.awaiting = now.Add(-min(d.SinceSent, calmTick))
	}
}
