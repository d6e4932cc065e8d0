package probe

import (
	"fmt"
	"os"
	"path/filepath"
	"time"
)

// Clock is a reading of how long a process has existed, and the longest that any of its
// threads has waited for a processor. A slow test on a busy host says nothing of its rail.
type Clock struct {
	Elapsed time.Duration `json:"elapsed"`
	Waited  time.Duration `json:"waited"`
}

var processStart = time.Now()

// ReadClock reads this process's clock. Only Linux tells the waits.
func ReadClock() Clock {
	c := Clock{Elapsed: time.Since(processStart)}
	threads, _ := filepath.Glob("/proc/self/task/*/schedstat") // the pattern is sound
	for _, path := range threads {
		var ran, waited time.Duration
		text, _ := os.ReadFile(path) // a thread that has gone counts for nothing
		_, _ = fmt.Sscan(string(text), &ran, &waited)
		c.Waited = max(c.Waited, waited) // they wait at the same time, so a sum would be too much
	}
	return c
}

// StalledSince returns the share of the time since an earlier reading that was spent waiting,
// or zero if either reading is missing.
func (c Clock) StalledSince(earlier Clock) float64 {
	if earlier.Elapsed <= 0 || c.Elapsed <= earlier.Elapsed {
		return 0
	}
	return min(max(float64(c.Waited-earlier.Waited)/float64(c.Elapsed-earlier.Elapsed), 0), 1)
}
