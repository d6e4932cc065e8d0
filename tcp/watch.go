package tcp

import (
	"slices"
	"sync"
	"time"

	"github.com/lnetgo/lnetgo/internal/backend"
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
	armed   bool
	silent  bool
	batches uint64 // the session's, at the last tick
	skipped int
}

// connWatch is one connection's part of it.
type connWatch struct {
	written    bool // since the last look
	pending    bool // at the last look
	mark       uint64
	progressed time.Time
	awaiting   time.Time // since when an acknowledgement is owed; zero if none is
}

// watchOutput notes that c is being written to. It needs the lock.
func (c *conn) watchOutput() {
	c.watched.written = true
	if s := c.session; !s.watch.armed && !s.ended {
		s.armWatch(calmTick)
	}
}

func (s *session) armWatch(d time.Duration) {
	s.watch.armed = true
	s.ni.driver.watchlist.add(s, min(d, s.ni.config.Timeout/4))
}

// A watchlist ticks all of a Driver's sessions from one timer, which runs only
// while it has any.
type watchlist struct {
	mu      sync.Mutex
	entries []watchEntry
	spare   []*session
	timer   *time.Timer
	next    time.Time // when it fires; zero if it is not set
}

type watchEntry struct {
	session *session
	due     time.Time
}

func (w *watchlist) add(s *session, after time.Duration) {
	due := time.Now().Add(after)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.entries = append(w.entries, watchEntry{s, due})
	w.fireBy(due)
}

func (w *watchlist) fireBy(due time.Time) {
	if !w.next.IsZero() && !due.Before(w.next) {
		return
	}
	if w.next = due; w.timer == nil {
		w.timer = time.AfterFunc(time.Until(due), w.fire)
	} else {
		w.timer.Reset(time.Until(due))
	}
}

// fire also takes what is nearly due, so that many sessions share few wake-ups.
func (w *watchlist) fire() {
	horizon := time.Now().Add(worriedTick)
	w.mu.Lock()
	due := w.spare
	w.spare, w.next = nil, time.Time{}
	w.entries = slices.DeleteFunc(w.entries, func(e watchEntry) bool {
		if e.due.After(horizon) {
			w.fireBy(e.due)
			return false
		}
		due = append(due, e.session)
		return true
	})
	w.mu.Unlock()

	for _, s := range due {
		s.tick()
	}
	clear(due)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.spare = due[:0]
}

// tick asks TCP what has become of the data written, and asks for another tick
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
	for _, c := range s.conns {
		if !c.watched.written && !c.watched.pending {
			continue
		}
		d := c.socket.Delivery()
		c.watched.update(d, now)
		if pending = pending || d.Pending; d.Pending && now.Sub(c.watched.progressed) >= s.ni.config.Timeout {
			s.ni.counters.Add(backend.Timeouts, 1)
			s.end(s.timeoutResult(d.Awaiting), reset)
			return
		}
		if d.Awaiting {
			owed, patience = max(owed, now.Sub(c.watched.awaiting)), max(patience, silenceAfter(d))
		}
	}
	quiet := owed
	for i := 0; i < len(s.conns) && quiet >= calmTick; i++ {
		quiet = min(quiet, s.conns[i].socket.Delivery().SinceHeard)
	}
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
	w.written, w.pending, w.mark = false, d.Pending, d.Mark
	switch {
	case !d.Awaiting:
		w.awaiting = time.Time{}
	case w.awaiting.IsZero():
		w.awaiting = now.Add(-min(d.SinceSent, calmTick))
	}
}
