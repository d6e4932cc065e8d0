package selector

import (
	"fmt"
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/wire"
)

// The fast path compares local NIs four at a time.
func TestEveryCountOfLocalNIsIsRanked(t *testing.T) {
	all := strings.Fields("1 2 3 4 5 6 7 8 9")
	for count := 1; count <= len(all); count++ {
		f := newFixture(t, defaults, strings.Join(all[:count], " "))
		f.multiRail("11 12")
		r := Request{Dst: f.Lookup(wire.ProcessID{NID: nid("11")})}
		sources := func(messages int) map[*Local]int {
			used := map[*Local]int{}
			for range messages {
				var p Path
				equal(t, "the fast path applies", f.selectFast(&r, &p), true)
				used[p.Local]++
			}
			return used
		}
		used := sources(2 * count)
		for _, l := range f.Locals() {
			equal(t, fmt.Sprintf("turns of %v among %d equals", l.NID(), count), used[l], 2)
			l.SetCredits(1)
			equal(t, fmt.Sprintf("turns of %v with the most credits of %d", l.NID(), count), sources(3)[l], 3)
			l.SetCredits(0)
		}
	}
}
