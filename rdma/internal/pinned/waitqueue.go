package pinned

import (
	"slices"
	"sync"
	"sync/atomic"
)

// A WaitQueue orders the transfers that wait for locked memory, on devices where
// each transfer registers its sink anew. The zero value is ready.
type WaitQueue struct {
	pins   atomic.Int32
	length atomic.Int32 // of waiters, so that the usual case takes no lock

	mu      sync.Mutex
	waiters []Waiter
}

// Pins returns the number of transfers that have memory pinned.
func (q *WaitQueue) Pins() int { return int(q.pins.Load()) }

// Pinned counts a transfer.
func (q *WaitQueue) Pinned() { q.pins.Add(1) }

// Unpinned undoes Pinned, and wakes the first waiter.
func (q *WaitQueue) Unpinned() {
	q.pins.Add(-1)
	if q.length.Load() > 0 {
		q.mu.Lock()
		defer q.mu.Unlock()
		wakeFirst(q.waiters)
	}
}

// IsFirst reports whether nobody is ahead of w.
func (q *WaitQueue) IsFirst(w Waiter) bool {
	if q.length.Load() == 0 {
		return true
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	return len(q.waiters) == 0 || q.waiters[0] == w
}

// Join puts w at the back of the queue, unless it is in it.
func (q *WaitQueue) Join(w Waiter) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if !slices.Contains(q.waiters, w) {
		q.waiters = append(q.waiters, w)
		q.length.Add(1)
		wakeFirst(q.waiters) // Whatever it waits for may have come meanwhile.
	}
}

// Leave takes w out of the queue, if it is in it.
func (q *WaitQueue) Leave(w Waiter) {
	if q.length.Load() > 0 {
		q.mu.Lock()
		defer q.mu.Unlock()
		q.waiters = leave(q.waiters, w)
		q.length.Store(int32(len(q.waiters)))
	}
}

// A Waiter is told when to ask again. Wake must not block or call this package.
type Waiter interface{ Wake() }

func join(waiters []Waiter, w Waiter) []Waiter {
	if w == nil || slices.Contains(waiters, w) {
		return waiters
	}
	return append(waiters, w)
}

func leave(waiters []Waiter, w Waiter) []Waiter {
	if i := slices.Index(waiters, w); i >= 0 {
		waiters = slices.Delete(waiters, i, i+1)
		wakeFirst(waiters)
	}
	return waiters
}

func wakeFirst(waiters []Waiter) {
	if len(waiters) > 0 {
		waiters[0].Wake()
	}
}
