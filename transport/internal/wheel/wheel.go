// Package wheel is a timing wheel: a tick visits only the timers that are due. Its
// slots are kept in a map, so that a wheel with no timer takes no memory.
package wheel

import (
	"math"
	"time"

	"github.com/lnetgo/lnetgo/internal/list"
)

const (
	// Tick is the width of a slot, and the time between a busy node's ticks.
	Tick = 50 * time.Millisecond
	// Never is later than any time.
	Never time.Duration = math.MaxInt64
)

// Timer is an element's place in a wheel. The zero value is stopped.
type Timer[T any] struct {
	link list.Link[T]
	slot *slot[T]
}

// Running reports whether the timer is in a wheel.
func (t *Timer[T]) Running() bool { return t.slot != nil }

type slot[T any] struct {
	number int64
	timers list.List[T]
}

// Wheel holds timers. The zero value is empty. It is not safe for concurrent use.
type Wheel[T any] struct {
	next   slot[T] // timers for the next tick, whenever that is
	due    slot[T] // timers that Expire has yet to visit
	slots  map[int64]*slot[T]
	spare  *slot[T]
	passed int64 // no slot before this number is in use
	length int
}

// Len returns the number of running timers.
func (w *Wheel[T]) Len() int { return w.length }

// Soon sets a timer for the next tick. That needs no clock and no look-up, and most
// messages have ended by then.
func (w *Wheel[T]) Soon(t *Timer[T], owner *T) {
	if t.slot != &w.next {
		w.put(t, owner, &w.next)
	}
}

// IsSoon reports whether a timer is set for the next tick.
func (w *Wheel[T]) IsSoon(t *Timer[T]) bool { return t.slot == &w.next }

// At sets a timer for the first tick in the slot of when. That tick can be early by
// less than Tick, so the owner checks the time, and sets the timer again if need be.
func (w *Wheel[T]) At(t *Timer[T], owner *T, when time.Duration) {
	number := int64(when / Tick)
	if number < w.passed {
		w.Soon(t, owner)
		return
	}
	w.Stop(t)
	s := w.slots[number]
	if s == nil {
		if s, w.spare = w.spare, nil; s == nil {
			s = new(slot[T])
		}
		if w.slots == nil {
			w.slots = make(map[int64]*slot[T])
		}
		s.number, w.slots[number] = number, s
	}
	w.put(t, owner, s)
}

func (w *Wheel[T]) put(t *Timer[T], owner *T, s *slot[T]) {
	w.Stop(t)
	t.slot = s
	s.timers.PushBack(&t.link, owner)
	w.length++
}

// Stop takes a timer out of the wheel, if it is running.
func (w *Wheel[T]) Stop(t *Timer[T]) {
	if t.slot != nil {
		w.remove(t)
	}
}

func (w *Wheel[T]) remove(t *Timer[T]) {
	s := t.slot
	t.slot = nil
	s.timers.Remove(&t.link)
	w.length--
	if s != &w.next && s != &w.due && s.timers.Len() == 0 {
		delete(w.slots, s.number)
		w.spare = s
	}
}

// Expire stops the timers that are due, and calls visit for each. It is given a way to
// find an element's timer. A timer that visit sets waits for the next call.
func (w *Wheel[T]) Expire(now time.Duration, timerOf func(*T) *Timer[T], visit func(*T)) {
	last := int64(now / Tick)
	if last-w.passed > int64(len(w.slots)) { // the wheel has slept
		w.passed = min(last, int64(w.firstSlot()/Tick))
	}
	collect := func(s *slot[T]) {
		for s != nil && s.timers.Len() > 0 {
			owner := s.timers.Front().Owner()
			w.put(timerOf(owner), owner, &w.due)
		}
	}
	for ; w.passed <= last; w.passed++ {
		collect(w.slots[w.passed])
	}
	collect(&w.next)
	for w.due.timers.Len() > 0 {
		owner := w.due.timers.Front().Owner()
		w.remove(timerOf(owner))
		visit(owner)
	}
}

func (w *Wheel[T]) firstSlot() time.Duration {
	first := Never
	for number := range w.slots {
		first = min(first, time.Duration(number)*Tick)
	}
	return first
}

// Next returns when the wheel next needs a tick, or Never. It looks at every slot.
func (w *Wheel[T]) Next(now time.Duration) time.Duration {
	if w.next.timers.Len() > 0 {
		return now + Tick
	}
	return w.firstSlot()
}

// All returns the owners of the running timers, in no order.
func (w *Wheel[T]) All() []*T {
	all := make([]*T, 0, w.length)
	add := func(s *slot[T]) {
		for owner := range s.timers.All() {
			all = append(all, owner)
		}
	}
	add(&w.due)
	add(&w.next)
	for _, s := range w.slots {
		add(s)
	}
	return all
}
