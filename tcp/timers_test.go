package tcp

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestStalledSessionsAreCheckedInTurnAtABoundedRate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const sessions, seconds = 8000, 10
		ticker, visits, end := &newTimers().stalled, map[*session]int{}, time.Now().Add(seconds*time.Second)
		ticker.visit = func(s *session) {
			if !time.Now().After(end) {
				visits[s]++
				ticker.add(s)
			}
		}
		for range sessions {
			ticker.add(new(session))
		}
		time.Sleep(2 * seconds * time.Second)
		ticker.mu.Lock()
		defer ticker.mu.Unlock()
		const want = seconds * 4000 / sessions
		for _, n := range visits {
			if n != want {
				t.Fatalf("a session was checked %d times in %d s, want %d", n, seconds, want)
			}
		}
		if len(visits) != sessions || ticker.running {
			t.Errorf("%d sessions were checked, and the timer runs: %v", len(visits), ticker.running)
		}
	})
}
