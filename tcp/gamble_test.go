package tcp

import "testing"

func TestGambleBacksOffAndComesBack(t *testing.T) {
	var g gamble
	tries := func(chances int, won bool) (count int) {
		for range chances {
			if g.due() {
				count++
				g.record(won)
			}
		}
		return count
	}
	const chances = 100 * (maxGambleGap + 1)
	if got := tries(chances, false); got < 100 || got > 110 {
		t.Errorf("a losing gamble was tried %d times in %d", got, chances)
	}
	if got := tries(chances, true); got < chances-maxGambleGap {
		t.Errorf("a winning gamble was tried only %d times in %d", got, chances)
	}
}
