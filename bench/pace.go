package bench

import (
	"runtime"
	"time"
)

// pace offers the worker's rate until the phase has finished.
func (w *worker) pace(finished <-chan struct{}) {
	for {
		sleepUntil(w.began.Add(min(w.fill(), time.Since(w.began)+sliceLength)))
		select {
		case <-finished:
			return
		default:
		}
	}
}

// sleepUntil wakes on time, since its lateness would count as latency. Go's timers
// can be a millisecond late, and the kernel's a tenth of that.
func sleepUntil(due time.Time) {
	const coarse, fine = 2 * time.Millisecond, 100 * time.Microsecond
	for {
		switch left := time.Until(due); {
		case left <= 0:
			return
		case left > 2*coarse:
			time.Sleep(left - coarse)
		case left > fine:
			nap(left - fine)
		default:
			runtime.Gosched()
		}
	}
}
