package tcp

// For speed, callbacks run on the goroutines that read and write, and what they
// send waits until they return. A callback may wait for any length of time,
// though, even for one of those sends. So a periodic check finds output and Sent
// callbacks that are held up by one, and gives them to other goroutines.

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
)

const (
	// callbackCheckInterval is the period of that check, which acts on what it finds twice.
	callbackCheckInterval = 10 * time.Millisecond
	// uncorkedBatches is the number of a reader's batches during which sends do not
	// wait for it, once it has held some up. Its handler is likely to do so again.
	uncorkedBatches = 16
	// maxSentDelay is the longest that a lone message's Sent waits for its response.
	maxSentDelay = time.Millisecond
)

// A sentBatch is the messages for which one goroutine is calling Sent.
type sentBatch struct {
	txs    []*lnd.Tx
	result lnd.Result
	next   atomic.Int32 // the index of the first that nobody has taken

	// These are guarded by the session's lock.
	owned    *conn // the connection that the goroutine owns meanwhile, if any
	isWriter bool  // the goroutine is that connection's writeLoop
	lastSeen int32 // next, at the last check
}

var sentBatches = sync.Pool{New: func() any { return new(sentBatch) }}

// report ends the sends in q. If the caller owns a connection, the result says
// whether it still does. The lock is dropped meanwhile, and is held again even if
// a callback ends the goroutine, so the caller must defer its Unlock.
func (s *session) report(q *lnd.Queue, r lnd.Result, owned *conn, isWriter bool) (stillOwned bool) {
	if q.Len() == 0 {
		return true
	}
	r.Epoch = s.epoch
	b := sentBatches.Get().(*sentBatch)
	b.result, b.owned, b.isWriter, b.lastSeen = r, owned, isWriter, -1
	for b.next.Store(0); q.Len() > 0; {
		b.txs = append(b.txs, q.Pop())
	}
	s.reporting = append(s.reporting, b)
	s.callbacks++
	s.watchCallbacks()
	s.mu.Unlock()

	var returned bool
	defer func() {
		s.mu.Lock()
		if !returned {
			s.takeOver(b)
		}
		stillOwned = b.owned != nil
		s.reporting = slices.DeleteFunc(s.reporting, func(other *sentBatch) bool { return other == b })
		clear(b.txs)
		b.txs, b.result, b.owned = b.txs[:0], lnd.Result{}, nil
		sentBatches.Put(b)
		s.endCallback()
	}()
	for range b.txs {
		i := int(b.next.Add(1)) - 1
		if i >= len(b.txs) {
			break
		}
		s.ni.handler.Sent(b.txs[i], r)
	}
	returned = true
	return
}

// takeOver relieves b's goroutine of all but the callback that it is in. It needs the lock.
func (s *session) takeOver(b *sentBatch) {
	first := min(int(b.next.Swap(int32(len(b.txs)))), len(b.txs))
	for _, tx := range b.txs[first:] {
		s.complete(tx, b.result)
	}
	if c := b.owned; c != nil {
		if b.owned = nil; b.isWriter {
			c.wakeWriter = nil
		}
		s.uncorkedFor = uncorkedBatches // The goroutine may be the busy-polling reader.
		c.releaseOrHandOver()
	}
}

// complete ends one send on a goroutine of its own. It needs the lock.
func (s *session) complete(tx *lnd.Tx, r lnd.Result) {
	r.Epoch = s.epoch
	s.goCallback(func() { s.ni.handler.Sent(tx, r) })
}

// goCallback runs f on a goroutine that the session's end waits for. It needs the lock.
func (s *session) goCallback(f func()) {
	s.callbacks++
	go func() {
		defer func() {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.endCallback()
		}()
		f()
	}()
}

func (s *session) endCallback() {
	if s.callbacks--; s.callbacks == 0 && s.ended {
		s.idle.Broadcast()
	}
}

// watchCallbacks asks for a check, because something depends on a callback's
// return. It needs the lock.
func (s *session) watchCallbacks() {
	if !s.callbacksWatched {
		s.callbacksWatched = true
		s.ni.driver.timers.callbacks.add(s)
	}
}

func (s *session) checkCallbacks() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.callbacksWatched = false
	s.reporting = slices.DeleteFunc(s.reporting, func(b *sentBatch) bool {
		if next := b.next.Load(); next != b.lastSeen {
			b.lastSeen = next
			s.watchCallbacks()
			return false
		}
		s.takeOver(b)
		return true
	})
	for _, c := range s.conns {
		switch {
		case s.ended || c.writing || !c.hasOutput():
		case c.seenWaiting:
			s.uncorkedFor = uncorkedBatches
			c.startWriter()
		default:
			c.seenWaiting = true
			s.watchCallbacks()
		}
	}
}

// deferSent leaves the Sent of a lone message to the reader that gets its
// response, or else to a timer. It needs the lock.
func (s *session) deferSent(sent *lnd.Queue) {
	s.unreported.Take(sent)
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
	s.reportDeferred()
}

// reportDeferred treats the lock as report does.
func (s *session) reportDeferred() {
	if !s.ended {
		s.report(&s.unreported, lnd.Result{}, nil, false)
	}
}
