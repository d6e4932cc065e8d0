package probe

import (
	"testing"
	"time"
)

// Where the round trip bounds the rate, a small difference in it must not become a large one.
func TestFullLoadDoesNotDependOnTheLightLoad(t *testing.T) {
	for rpcTime := 500 * time.Microsecond; rpcTime < 20*time.Millisecond; rpcTime += rpcTime / 10 {
		rate := func(bytes int) float64 { return float64(bytes) / rpcTime.Seconds() }
		for _, light := range []float64{rate(LightDepth * LightSize), 1} {
			loads := 0
			got := FullLoad(light, func(size int) float64 {
				loads++
				return rate(LoadDepth * size)
			})
			if got != rate(LoadDepth<<20) || loads > maxLoads {
				t.Errorf("RPCs of %v: %v in %d loads", rpcTime, got, loads)
			}
		}
	}
}

func TestPauseCountsAsAStall(t *testing.T) {
	w := &watch{lastTick: time.Now().Add(-time.Minute)}
	now := w.read()
	earlier := Clock{Elapsed: time.Second, Waited: now.Waited}
	now.Elapsed = earlier.Elapsed + 2*now.Paused
	if got := now.StallsSince(earlier); now.Paused < time.Minute-watchTick || got.Paused != 0.5 || got.Waiting != 0 {
		t.Errorf("%+v gives %v", now, got)
	}
}
