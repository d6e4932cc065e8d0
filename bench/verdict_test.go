package bench

import (
	"encoding/csv"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/wire"
)

func TestSlowTargetsDrainDoesNotLowerTheRates(t *testing.T) {
	onFakeClock(t, func(t *testing.T, l lab) {
		fast, slow := l.server("tcp"), l.server("tcp")
		alone := l.run(Spec{Targets: []wire.NID{fast}, Size: 64}, l.Client("tcp"))[0]
		l.SetDelay(slow, 450*time.Millisecond)
		for _, spec := range []Spec{{Time: time.Second}, {Count: 20}} {
			spec.Targets, spec.Size = []wire.NID{fast, slow}, 64
			if r := l.run(spec, l.Client("tcp"))[0]; r.Pairs[0].MessagesPerSecond < 0.8*alone.MessagesPerSecond || r.SlowestNode != slow {
				t.Errorf("alone %v a second, and now %+v", alone.MessagesPerSecond, r.Pairs)
			}
		}
	})
}

func TestRunGoesOnWithoutATargetThatIsDeadFromTheStart(t *testing.T) {
	for _, selftest := range []bool{false, true} {
		onFakeClock(t, func(t *testing.T, l lab) {
			dead, live := l.server("tcp"), l.server("tcp")
			l.Cut(dead)
			results, err := Run(t.Context(), Spec{Targets: []wire.NID{dead, live}, Size: 64, Selftest: selftest}, l.Client("tcp"))
			if err == nil || len(results) != 1 || !results[0].Partial || results[0].Pairs[0].Error == "" || results[0].Pairs[1].MessagesPerSecond == 0 {
				t.Errorf("selftest %v: %+v, %v", selftest, results, err)
			}
		})
	}
}

func TestRailIsSlowestOnlyIfNoTargetExplainsIt(t *testing.T) {
	onFakeClock(t, func(t *testing.T, l lab) {
		client := l.Client("tcp", "tcp1", "tcp2")
		spec := Spec{Targets: []wire.NID{l.server("tcp", "tcp1")}, Size: 64, Depth: 4, Time: 2 * time.Second}
		l.SetDelay(client.NIDs()[1], 20*oneWay)
		if r := l.run(spec, client)[0]; r.SlowestRail.IsValid() || !strings.Contains(fmt.Sprint(r.notes()), "either end") {
			t.Errorf("with one target: %q", r.notes())
		}
		spec.Targets = append(spec.Targets, l.server("tcp", "tcp1"))
		if r := l.run(spec, client)[0]; len(r.Rails) != 2 || r.SlowestRail != client.NIDs()[1] {
			t.Errorf("with two: %q", r.notes())
		}
	})
}

func TestPartnerOfASlowRailIsNotSlowest(t *testing.T) {
	first, _ := wire.MustParseNIDList("10.0.0.[1-5]@tcp").Expand(5)
	second, _ := wire.MustParseNIDList("10.1.0.[1-5]@tcp1").Expand(5)
	// The third node's second rail is slow, and it is its partners that use theirs least.
	part := func(from, to int) Result {
		r, messages := Result{}, map[bool]int64{true: 5, false: 100}[to == 2]
		if from == 2 {
			messages = 10
		}
		r.Pairs = []Pair{r.pair(first[from], first[to], 200)}
		r.Rails = []Rail{{NID: first[from], Node: first[from], Messages: 200 - messages}, {NID: second[from], Node: first[from], Messages: messages}}
		return r
	}
	var rounds []Result
	for step := 1; step < 5; step++ {
		var parts []Result
		for from := range 5 {
			parts = append(parts, part(from, (from+step)%5))
		}
		rounds = append(rounds, Merge(parts))
		if got := Chain(rounds).SlowestRail; got != second[2] {
			t.Errorf("after %d rounds of a ring: %v", step, got)
		}
	}
	if got := Merge([]Result{part(0, 1), part(0, 2)}).SlowestRail; got.IsValid() {
		t.Errorf("a client of two targets: %v", got)
	}
}

func TestSharesOfANodeAddUp(t *testing.T) {
	a, b := wire.MustParseNID("10.0.0.1@tcp"), wire.MustParseNID("10.1.0.1@tcp1")
	round := func(onA, onB int64) Result {
		return Result{Rails: []Rail{{NID: a, Node: a, Messages: onA}, {NID: b, Node: a, Messages: onB}}}
	}
	if r := Chain([]Result{round(30, 0), round(20, 50)}); math.Abs(r.Rails[0].Share-0.5)+math.Abs(r.Rails[1].Share-0.5) > 1e-9 || r.SlowestRail.IsValid() {
		t.Errorf("got %+v", r)
	}
}

func TestCompareAndCSVSeeEachPair(t *testing.T) {
	nids, _ := wire.MustParseNIDList("10.0.0.[1-6]@tcp").Expand(6)
	ring := func(third float64) *Report {
		r := Result{Op: Put, Size: 1, MessagesPerSecond: 500 + third}
		for i, nid := range nids {
			r.Pairs = append(r.Pairs, r.pair(nid, nids[(i+1)%6], 100))
		}
		r.Pairs[2] = r.pair(nids[2], nids[3], third)
		return &Report{Results: []Result{r}}
	}
	changes := Compare(ring(100), ring(70))
	var text strings.Builder
	if err := WriteChanges(&text, changes); err != nil || !strings.Contains(text.String(), "10.0.0.3@tcp to 10.0.0.4@tcp: -30.0%") {
		t.Errorf("%v:\n%s", err, &text)
	}
	if c := changes[0]; !c.Below(0.95) || c.Below(0.7) {
		t.Errorf("got %+v", c)
	}
	rows, err := csv.NewReader(strings.NewReader(written(t, ring(70).WriteCSV))).ReadAll()
	if err != nil || len(rows) != 8 || rows[4][slices.Index(rows[0], "from")] != "10.0.0.3@tcp" || rows[4][slices.Index(rows[0], "bytes_per_second")] != "70" {
		t.Errorf("%v: %q", err, rows)
	}
}
