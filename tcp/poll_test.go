package tcp

import "testing"

func TestPollingBacksOffAndComesBack(t *testing.T) {
	var g pollBackoff
	tries := func(chances int, succeeded bool) (count int) {
		for range chances {
			if g.due() {
				count++
				g.record(succeeded)
			}
		}
		return count
	}
	const chances = 100 * (maxPollGap + 1)
	if got := tries(chances, false); got < 100 || got > 110 {
		t.Errorf("polling that fails was tried %d times in %d", got, chances)
	}
	if got := tries(chances, true); got < chances-maxPollGap {
		t.Errorf("polling that works was tried only %d times in %d", got, chances)
	}
}
