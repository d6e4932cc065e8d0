package wire

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
)

func TestPatternSetAgreesWithEachPattern(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	fill := func(forms ...string) string {
		a, b := random.IntN(4), random.IntN(4)
		return fmt.Sprintf(forms[random.IntN(len(forms))], a, a+b, 21+random.IntN(12), random.IntN(2))
	}
	patterns := []Pattern{{}, MustParsePattern("*")}
	for len(patterns) < 200 {
		patterns = append(patterns, MustParsePattern(fill(
			"tcp%[4]d", "*@o2ib%[4]d", "10.0.[%[1]d-%[2]d].*@tcp*", "10.0.%[1]d.[0-%[2]d/2]@tcp%[4]d",
			"10.0.%[1]d.%[2]d/%[3]d@tcp", "fd00::%[1]d:%[2]d/1%[4]d%[2]d@tcp%[4]d", "[%[1]d-%[2]d]@gni",
		)))
	}
	set, matched := NewPatternSet(patterns), 0
	for range 1000 {
		nid := MustParseNID(fill("10.0.%[1]d.%[2]d@tcp%[4]d", "10.0.%[2]d.%[1]d@o2ib%[4]d", "fd00::%[1]d:%[2]d@tcp%[4]d", "%[2]d@gni"))
		var want []int
		for i, p := range patterns {
			if p.MatchNID(nid) {
				want = append(want, i)
			}
		}
		if got := slices.Collect(set.Matches(nid)); !slices.Equal(got, want) {
			t.Fatalf("%v matches %v, want %v", nid, got, want)
		}
		matched += len(want)
	}
	if matched < 5000 {
		t.Errorf("only %d matches were compared", matched)
	}
}
