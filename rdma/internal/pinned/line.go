package pinned

import (
	"slices"
	"sync"
	"sync/atomic"
)

// A Line takes turns at the locked memory that is left over, on devices where
// each transfer pins its sink anew. The zero value is ready.
type Line struct {
	pins   atomic.Int32
	length atomic.Int32 // of waiters, so that the usual case takes no lock

	mu      sync.Mutex
	waiters []Waiter
}

// Pins returns the number of transfers that have memory pinned.
func (l *Line) Pins() int { return int(l.pins.Load()) }

// Pinned counts a transfer.
func (l *Line) Pinned() { l.pins.Add(1) }

// Unpinned undoes Pinned, and wakes the first in line.
func (l *Line) Unpinned() {
	l.pins.Add(-1)
	if l.length.Load() > 0 {
		l.mu.Lock()
		defer l.mu.Unlock()
		wakeFirst(l.waiters)
	}
}

// IsTurnOf reports whether nobody is ahead of w.
func (l *Line) IsTurnOf(w Waiter) bool {
	if l.length.Load() == 0 {
		return true
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.waiters) == 0 || l.waiters[0] == w
}

// Join puts w at the back, unless it has a place.
func (l *Line) Join(w Waiter) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !slices.Contains(l.waiters, w) {
		l.waiters = append(l.waiters, w)
		l.length.Add(1)
		wakeFirst(l.waiters) // whatever it waits for may have come meanwhile
	}
}

// Leave takes w out, if it is in.
func (l *Line) Leave(w Waiter) {
	if l.length.Load() > 0 {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.waiters = leave(l.waiters, w)
		l.length.Store(int32(len(l.waiters)))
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
