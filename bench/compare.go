package bench

import (
	"cmp"
	"fmt"
	"io"
	"math"
	"slices"
	"text/tabwriter"

	"github.com/lnetgo/lnetgo/wire"
)

// Change is one measurement in two reports.
type Change struct {
	Op    Op  `json:"op"`
	Size  int `json:"size"`
	Depth int `json:"depth"`
	// Old or New is nil if only the other report has the measurement.
	Old *Result `json:"old"`
	New *Result `json:"new"`
	// Ratio is the new message rate over the old.
	Ratio float64 `json:"ratio"`
	// Noise is the relative change that the two runs' own unsteadiness could
	// explain: twice their combined standard deviation. Zero means unknown.
	Noise   float64 `json:"noise"`
	Verdict Verdict `json:"verdict"`
	// Pairs has the old result's pairs, the one that lost most first. It is empty unless there
	// are several, and the new result has some of them.
	Pairs []PairChange `json:"pairs,omitempty"`
}

// PairChange is one pair of nodes in two results.
type PairChange struct {
	From wire.NID `json:"from"`
	To   wire.NID `json:"to"`
	// Ratio is the new message rate over the old, or zero if the new result lacks the pair.
	Ratio float64 `json:"ratio"`
}

// Below reports whether the new result is missing or partial, or has less than that share of
// the old rate, in all or for any pair.
func (c *Change) Below(share float64) bool {
	return c.Old != nil && (c.New == nil || c.New.Partial || c.New.MessagesPerSecond < share*c.Old.MessagesPerSecond ||
		len(c.Pairs) > 0 && c.Pairs[0].Ratio < share)
}

func comparePairs(before, after []Pair) (changes []PairChange) {
	rates, common := make(map[[2]wire.NID]float64), false
	for _, p := range after {
		rates[[2]wire.NID{p.From, p.To}] = p.MessagesPerSecond
	}
	for _, p := range before {
		if rate, found := rates[[2]wire.NID{p.From, p.To}]; p.MessagesPerSecond > 0 {
			changes, common = append(changes, PairChange{p.From, p.To, rate / p.MessagesPerSecond}), common || found
		}
	}
	if !common || len(before) < 2 {
		return nil
	}
	slices.SortStableFunc(changes, func(a, b PairChange) int { return cmp.Compare(a.Ratio, b.Ratio) })
	return changes
}

// Verdict says what a Change amounts to.
type Verdict string

// The verdicts.
const (
	Faster       Verdict = "faster"
	Slower       Verdict = "slower"
	WithinNoise  Verdict = "within noise"
	NoiseUnknown Verdict = "too short to judge"
	CutShort     Verdict = "partial run"
	OnlyOld      Verdict = "only in old"
	OnlyNew      Verdict = "only in new"
)

// Compare pairs the results that have the same operation, size, depth and duplex
// setting. Whatever else differs is taken to be the thing compared.
func Compare(before, after *Report) []Change {
	var changes []Change
	paired := make([]bool, len(after.Results))
	for i := range before.Results {
		old := &before.Results[i]
		c := Change{Op: old.Op, Size: old.Size, Depth: old.Depth, Old: old, Verdict: OnlyOld}
		for j := range after.Results {
			if r := &after.Results[j]; !paired[j] && r.Op == old.Op && r.Size == old.Size && r.Depth == old.Depth && r.Duplex == old.Duplex {
				paired[j], c.New = true, r
				c.judge()
				break
			}
		}
		changes = append(changes, c)
	}
	for j := range after.Results {
		if r := &after.Results[j]; !paired[j] {
			changes = append(changes, Change{Op: r.Op, Size: r.Size, Depth: r.Depth, New: r, Verdict: OnlyNew})
		}
	}
	return changes
}

func (c *Change) judge() {
	c.Pairs = comparePairs(c.Old.Pairs, c.New.Pairs)
	if c.Old.MessagesPerSecond > 0 {
		c.Ratio = c.New.MessagesPerSecond / c.Old.MessagesPerSecond
	}
	if c.Old.Noise > 0 && c.New.Noise > 0 {
		c.Noise = 2 * math.Hypot(c.Old.Noise, c.New.Noise*c.Ratio)
	}
	switch {
	case c.Old.Partial || c.New.Partial:
		c.Verdict = CutShort
	case c.Noise == 0:
		c.Verdict = NoiseUnknown
	case math.Abs(c.Ratio-1) <= c.Noise:
		c.Verdict = WithinNoise
	case c.Ratio > 1:
		c.Verdict = Faster
	default:
		c.Verdict = Slower
	}
}

// WriteChanges writes a comparison for a person to read.
func WriteChanges(w io.Writer, changes []Change) error {
	figures := func(r *Result) (rate, median string) {
		if rate, median = "-", "-"; r != nil {
			rate = speed(r.BytesPerSecond, r.MessagesPerSecond)
			if r.Latency != nil {
				median = microseconds(r.Latency.P50)
			}
		}
		return rate, median
	}
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "WORK\tOLD\tNEW\tCHANGE\tNOISE\tVERDICT\tOLD P50\tNEW P50")
	for _, c := range changes {
		change, noise := "-", "-"
		if c.Ratio > 0 {
			change = fmt.Sprintf("%+.1f%%", 100*(c.Ratio-1))
		}
		if c.Noise > 0 {
			noise = fmt.Sprintf("%.1f%%", 100*c.Noise)
		}
		oldRate, oldMedian := figures(c.Old)
		newRate, newMedian := figures(c.New)
		work := Result{Op: c.Op, Size: c.Size, Depth: c.Depth}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\t%s\t%s\n", work.label(), oldRate, newRate, change, noise, c.Verdict, oldMedian, newMedian)
	}
	for _, c := range changes {
		if c.Old != nil && c.New != nil && c.Old.Verbs != c.New.Verbs {
			fmt.Fprintf(table, "%s: verbs were %q, and are %q\n", c.Old.label(), c.Old.Verbs, c.New.Verbs)
		}
		const notable = 0.97
		for _, p := range c.Pairs[:min(len(c.Pairs), maxListed)] {
			if p.Ratio < notable {
				fmt.Fprintf(table, "%s, %s to %s: %+.1f%%\n", c.Old.label(), p.From, p.To, 100*(p.Ratio-1))
			}
		}
	}
	return table.Flush()
}
