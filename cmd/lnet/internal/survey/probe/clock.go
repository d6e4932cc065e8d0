package probe

import (
	"fmt"
	"os"
	"path/filepath"
	"time"
)

// Clock is a reading of how long a process has existed, and how long all its threads
// together have waited for a processor. A slow test on a busy host says nothing of its rail.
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
		c.Waited += waited // goroutines move between threads, so any one thread tells too little
	}
	return c
}

// StalledSince returns how many threads were waiting on average since an earlier reading,
// or zero if either reading is missing.
func (c Clock) StalledSince(earlier Clock) float64 {
	if earlier.Elapsed <= 0 || c.Elapsed <= earlier.Elapsed {
		return 0
	}
	return max(float64(c.Waited-earlier.Waited)/float64(c.Elapsed-earlier.Elapsed), 0)
}
