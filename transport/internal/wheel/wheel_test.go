package wheel

import (
	"math/rand/v2"
	"testing"
	"time"
)

type element struct {
	timer Timer[element]
	due   time.Duration // the start of its slot, or Never while it is stopped
}

func timerOf(e *element) *Timer[element] { return &e.timer }

// Timers are set, moved and stopped at random, also from inside a visit, while the
// wheel ticks and sometimes sleeps.
func TestEachTickVisitsJustTheTimersThatAreDue(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var w Wheel[element]
	elements := make([]element, 50)
	for i := range elements {
		elements[i].due = Never
	}
	now, visits := time.Duration(0), 0
	change := func() {
		switch e := &elements[random.IntN(len(elements))]; random.IntN(4) {
		case 0:
			w.Stop(&e.timer)
			e.due = Never
		case 1:
			w.Soon(&e.timer, e)
			e.due = now + 1
		default:
			when := now + time.Duration(random.Int64N(int64(2*time.Second)))
			w.At(&e.timer, e, when)
			e.due = max(when.Truncate(Tick), now+1)
		}
	}
	for range 3000 {
		change()
		if now += Tick; random.IntN(100) == 0 {
			now += time.Hour
		}
		w.Expire(now, timerOf, func(e *element) {
			if e.due > now || e.timer.Running() {
				t.Fatalf("at %v, a timer for %v was visited", now, e.due)
			}
			e.due = Never
			if visits++; random.IntN(2) == 0 {
				change()
			}
		})
		running, first := 0, Never
		for i := range elements {
			if due := elements[i].due; due <= now {
				t.Fatalf("at %v, a timer for %v was not visited", now, due)
			} else if due != Never {
				running, first = running+1, min(first, due)
			}
		}
		if w.Len() != running || len(w.All()) != running || w.Next(now) > max(first, now+Tick) {
			t.Fatalf("%d timers run, the first for %v; the wheel says %d and %v", running, first, w.Len(), w.Next(now))
		}
	}
	if visits < 1000 {
		t.Errorf("only %d timers were visited", visits)
	}
}
