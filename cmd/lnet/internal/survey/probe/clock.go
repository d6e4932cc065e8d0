package probe

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/lnetgo/lnetgo/internal/blame"
)

// Clock is a reading of the time that a process has lost. A slow test on a busy host says
// nothing of its rail.
type Clock struct {
	Elapsed time.Duration `json:"elapsed"`
	// Waited is how long all its threads together have waited for a processor. Only Linux tells.
	Waited time.Duration `json:"waited"`
	// Paused is how long it did not run at all, as under a container's quota or a busy hypervisor.
	Paused time.Duration `json:"paused"`
}

// StallsSince returns the stalls since an earlier reading, or none if either reading is missing.
func (c Clock) StallsSince(earlier Clock) blame.Stalls {
	if earlier.Elapsed <= 0 || c.Elapsed <= earlier.Elapsed {
		return blame.Stalls{}
	}
	share := func(lost time.Duration) float64 { return float64(max(lost, 0)) / float64(c.Elapsed-earlier.Elapsed) }
	return blame.Stalls{Waiting: share(c.Waited - earlier.Waited), Paused: share(c.Paused - earlier.Paused)}
}

const watchTick = 5 * time.Millisecond

// A test's fake clock is earlier than this, so that real waits are not set against fake time.
var processStart = time.Now()

// A watch finds the pauses of this process from the lateness of a timer.
type watch struct {
	done <-chan struct{}

	mu       sync.Mutex
	paused   time.Duration
	lastTick time.Time
}

// startWatch returns a watch that runs until ctx ends.
func startWatch(ctx context.Context) *watch {
	w := &watch{done: ctx.Done(), lastTick: time.Now()}
	go func() {
		for ticks := time.Tick(watchTick); ; {
			select {
			case <-ticks:
				w.tick()
			case <-w.done:
				return
			}
		}
	}()
	return w
}

func (w *watch) tick() (paused time.Duration) {
	w.mu.Lock()
	defer w.mu.Unlock()
	gap := time.Since(w.lastTick)
	if gap > 2*watchTick {
		w.paused += gap - watchTick
	}
	w.lastTick = w.lastTick.Add(gap)
	return w.paused
}

func (w *watch) read() Clock {
	c := Clock{Paused: w.tick(), Elapsed: time.Since(processStart)}
	threads, _ := filepath.Glob("/proc/self/task/*/schedstat") // the pattern is sound
	for _, path := range threads {
		var ran, waited time.Duration
		text, _ := os.ReadFile(path) // a thread that has gone counts for nothing
		_, _ = fmt.Sscan(string(text), &ran, &waited)
		c.Waited += waited // goroutines move between threads, so any one thread tells too little
	}
	return c
}
