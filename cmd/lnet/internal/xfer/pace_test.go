package xfer

import (
	"testing"
	"time"
)

func TestPaceFillsTheRailsAndLittleMore(t *testing.T) {
	const ms = time.Millisecond
	for _, c := range []struct {
		name             string
		rails            int
		chunk, roundTrip time.Duration // to put one chunk on a rail, and beyond that
		least, most      int
	}{
		{"fast", 1, ms / 10, 0, 8, 16},
		{"gigabit", 2, 9 * ms, 0, 4, 10},
		{"many slow rails", 4, 90 * ms, 0, 8, 14},
		{"long", 1, 2 * ms, 100 * ms, 48, 48},
		{"crawling", 2, 2000 * ms, 0, 2, 2},
	} {
		p := pace{depth: firstDepth, rails: c.rails, most: 48}
		p.acknowledged(100, ms/100) // a small first chunk says nothing of the others
		p.acknowledged(chunkSize, c.chunk+c.roundTrip)
		for range 200 {
			p.acknowledged(chunkSize, max(c.chunk+c.roundTrip, c.chunk*time.Duration(p.depth)/time.Duration(c.rails)))
		}
		if p.depth < c.least || p.depth > c.most {
			t.Errorf("%s: the depth is %d, want %d to %d", c.name, p.depth, c.least, c.most)
		}
	}
}
