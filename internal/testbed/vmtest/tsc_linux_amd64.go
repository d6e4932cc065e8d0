package vmtest

import "time"

func cycles() uint64

// cycleKHz measures the rate of the time stamp counter, which an emulated guest
// shares with its host. On a busy machine the guest's own measurement fails,
// and it falls back to a clock that is slow to read.
func cycleKHz() int {
	// A reading counts only if the scheduler did not interrupt it.
	read := func() (time.Time, uint64) {
		for {
			if before, count := time.Now(), cycles(); time.Since(before) < 10*time.Microsecond {
				return before, count
			}
		}
	}
	start, first := read()
	time.Sleep(100 * time.Millisecond)
	end, last := read()
	return int(float64(last-first) / end.Sub(start).Seconds() / 1000)
}
