package tcp

import (
	"slices"
	"sync"
	"time"
)

// timers make the periodic checks of all of a Driver's sessions, so that a
// thousand busy sessions cost as few wake-ups as one.
type timers struct {
	callbacks ticker // see checkCallbacks
	// These are for checkDelivery: the usual one, one for a path that is about to
	// be called silent, and one for those that are silent or make no progress.
	delivery, soon, stalled ticker
}

func newTimers() *timers {
	const all = 1<<31 - 1
	return &timers{
		callbacks: ticker{period: callbackCheckInterval, most: all, visit: (*session).checkCallbacks},
		delivery:  ticker{period: checkInterval, most: all, visit: (*session).checkDelivery},
		soon:      ticker{period: shortCheckInterval, most: all, visit: (*session).checkDelivery},
		stalled:   ticker{period: checkInterval, most: maxStalledChecks, visit: (*session).checkDelivery},
	}
}

// A ticker visits each session once for each time that it was added, at its next
// tick. Its timer runs only while it has sessions.
type ticker struct {
	period time.Duration
	most   int // visits per tick; the other sessions wait their turn
	visit  func(*session)

	mu      sync.Mutex
	waiting []*session
	timer   *time.Timer
	running bool // the timer is set, or tick is at work

	due []*session // belongs to tick
}

func (t *ticker) add(s *session) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.waiting = append(t.waiting, s)
	switch {
	case t.running:
	case t.timer == nil:
		t.timer = time.AfterFunc(t.period, t.tick)
	default:
		t.timer.Reset(t.period)
	}
	t.running = true
}

func (t *ticker) tick() {
	t.mu.Lock()
	n := min(len(t.waiting), t.most)
	t.due = append(t.due[:0], t.waiting[:n]...)
	t.waiting = slices.Delete(t.waiting, 0, n)
	t.mu.Unlock()

	for _, s := range t.due {
		t.visit(s)
	}
	clear(t.due)

	t.mu.Lock()
	defer t.mu.Unlock()
	if t.running = len(t.waiting) > 0; t.running {
		t.timer.Reset(t.period)
	}
}
