package blame

import (
	"cmp"
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/wire"
)

const (
	// SlowBelow is the share of the usual rate under which a test is slow. It lies
	// between half speed and the noise of a healthy link.
	SlowBelow = 0.7

	lossyShare, lossyPackets = 0.003, 2

	// A round trip is long only if it is so both as a multiple of the usual and by a margin.
	// The margin grows by a scheduler's time slice for each thread that waits for a processor.
	delayedTimes, delayedBy, timeSlice = 5, time.Millisecond, 5 * time.Millisecond
)

// Usual is what the tests of one network and link speed give, between the same kinds of node.
type Usual struct {
	Rate    float64
	Latency time.Duration
	Stalls
}

// A class is the tests that can be compared.
type class struct {
	net      wire.Net
	speed    float64
	from, to Kind
}

func (s *Survey) classOf(p Pair) class {
	from, to := &s.rails[p.From], &s.rails[p.To]
	speed := min(cmp.Or(from.Speed, to.Speed), cmp.Or(to.Speed, from.Speed))
	like := func(k Kind) Kind { // with a Member at the other end, these two are tested alike
		if k == Passive {
			return Kernel
		}
		return k
	}
	return class{from.NID.Net(), speed, like(from.Kind), like(to.Kind)}
}

func median[T cmp.Ordered](values []T) (middle T) {
	if len(values) == 0 {
		return middle
	}
	return slices.Sorted(slices.Values(values))[len(values)/2]
}

// UsualRate returns the rate of the healthy ones among these, even if most are slow.
func UsualRate(rates []float64) float64 {
	if len(rates) == 0 {
		return 0
	}
	sorted := slices.Sorted(slices.Values(rates))
	high := sorted[len(sorted)*9/10]
	first, _ := slices.BinarySearch(sorted, 0.6*high)
	return median(sorted[first:])
}

// UsualOf returns what the healthy ones among some comparable tests give.
func UsualOf(tests []*Test) Usual {
	var rates []float64
	var stalls []Stalls
	var latencies []time.Duration
	for _, t := range tests {
		if t.Rate > 0 {
			rates = append(rates, t.Rate)
		}
		if t.Latency > 0 {
			latencies = append(latencies, t.Latency)
		}
	}
	rate := UsualRate(rates)
	for _, t := range tests {
		if t.Rate >= SlowBelow*rate {
			stalls = append(stalls, t.Stalls)
		}
	}
	return Usual{rate, median(latencies), medianStalls(stalls)}
}

// usuals leaves the retests out where it can, since those are mostly of sick rails.
func (s *Survey) usuals() map[class]Usual {
	const enough = 8
	classes := make(map[class][]*Test)
	for i := range s.tests {
		t := &s.tests[i]
		if c := s.classOf(t.Pair); !t.Skipped && t.Failure == 0 && (!t.retest || len(classes[c]) < enough) {
			classes[c] = append(classes[c], t)
		}
	}
	usuals := make(map[class]Usual)
	for c, tests := range classes {
		usuals[c] = UsualOf(tests)
	}
	return usuals
}

// Lossy reports whether the outcome has more loss than a sound link does.
func (o *Outcome) Lossy() bool {
	return o.Lost >= lossyPackets && float64(o.Lost) >= lossyShare*float64(o.Packets)
}

// Judge returns the symptom of an outcome. A rate below floor is slow, unless the hosts'
// stalls explain that, or pace does: the share of the usual that good pairs had just then.
func (o *Outcome) Judge(usual Usual, floor, pace float64) Symptom {
	stalled := o.beyond(usual.Stalls)
	switch {
	case o.Skipped, o.Failure != 0 && stalled > 1:
		return Unknown
	case o.Failure != 0:
		return o.Failure
	case o.Lossy():
		return Lossy
	case o.Rate > 0 && o.Rate < floor*min(pace, 1-stalled):
		return Slow
	case o.Rate > 0 && o.Rate < floor:
		return Unknown
	case o.Latency > max(delayedTimes*usual.Latency, usual.Latency+delayedBy+time.Duration(o.Waiting*float64(timeSlice))):
		if stalled > 1 {
			return Unknown
		}
		return Delayed
	}
	return Good
}

// paces returns, for each round, the share of their usual rate that healthy pairs had in it.
// In a retest those are the controls, and in screening the best of the round.
func (s *Survey) paces() map[int]float64 {
	const enough = 6
	controls, screened := make(map[int][]float64), make(map[int][]float64)
	for i := range s.tests {
		switch t := &s.tests[i]; {
		case t.Rate == 0 || t.Usual.Rate == 0:
		case t.control:
			controls[t.Round] = append(controls[t.Round], t.Rate/t.Usual.Rate)
		case !t.retest:
			screened[t.Round] = append(screened[t.Round], t.Rate/t.Usual.Rate)
		}
	}
	paces := make(map[int]float64)
	for round, shares := range controls {
		paces[round] = median(shares)
	}
	for round, shares := range screened {
		if len(shares) >= enough {
			paces[round] = UsualRate(shares)
		}
	}
	return paces
}

// judge gives each test its symptom, and each end its state.
func (s *Survey) judge() {
	usuals := s.usuals()
	for i := range s.tests {
		s.tests[i].Usual = usuals[s.classOf(s.tests[i].Pair)]
	}
	paces := s.paces()
	for i := range s.tests {
		t, pace := &s.tests[i], 1.0
		// Against a fixed figure, a round that is only a little slow excuses nothing.
		if p := paces[t.Round]; p > 0 && (s.options.Expect == 0 || p < SlowBelow) {
			pace = p
		}
		t.Symptom = t.Judge(t.Usual, cmp.Or(s.options.Expect, SlowBelow*t.Usual.Rate), pace)
		if t.Symptom == Slow && s.options.Expect > 0 && s.hasConsole(t.Pair) {
			t.Symptom = t.Judge(t.Usual, SlowBelow*t.Usual.Rate, pace) // the figure is not meant for the console's link
		}
	}
	for e := range s.ends {
		s.judgeEnd(e)
	}
	s.noise = s.findNoise(cut{})
}

func (s *Survey) hasConsole(p Pair) bool {
	return s.rails[p.From].Kind == Console || s.rails[p.To].Kind == Console
}

// judgeEnd does not let a partner that cannot keep up clear an end of being slow.
func (s *Survey) judgeEnd(e int) {
	var good, goodAtSpeed, slowAtSpeed bool
	end := &s.ends[e]
	end.bad = 0
	for _, i := range end.tests {
		t := &s.tests[i]
		atSpeed := s.keepsUp(t.other(e)/2, e/2)
		good = good || t.Symptom == Good
		goodAtSpeed = goodAtSpeed || t.Symptom == Good && atSpeed
		slowAtSpeed = slowAtSpeed || t.Symptom == Slow && atSpeed
		if t.Symptom.bad() {
			end.bad++
		}
	}
	end.cleared = goodAtSpeed || good && !slowAtSpeed
}

func (s *Survey) keepsUp(partner, rail int) bool {
	p := &s.rails[partner]
	return p.Kind != Console && (p.Speed == 0 || p.Speed >= s.rails[rail].Speed)
}

func (s *Survey) suspect(e int) bool { return !s.ends[e].cleared && s.ends[e].bad > 0 }

// badWithCleared returns the bad tests of e whose other end is cleared.
func (s *Survey) badWithCleared(e int) (tests []int) {
	for _, i := range s.ends[e].tests {
		if t := &s.tests[i]; t.Symptom.bad() && s.ends[t.other(e)].cleared {
			tests = append(tests, i)
		}
	}
	return tests
}

// witnessed returns the bad tests that only e can be blamed for.
func (s *Survey) witnessed(e int) []int {
	if s.ends[e].cleared {
		return nil
	}
	return s.badWithCleared(e)
}

// unexplained returns the bad tests of e that neither end can be blamed for.
func (s *Survey) unexplained(e int) []int {
	if !s.ends[e].cleared {
		return nil
	}
	return s.badWithCleared(e)
}

// count returns how many different partners e had in the tests, and how many were retests.
func (s *Survey) count(e int, tests []int) (partners, retests int) {
	seen := make(map[int]bool)
	for _, i := range tests {
		seen[s.tests[i].other(e)] = true
		if s.tests[i].retest {
			retests++
		}
	}
	return len(seen), retests
}

// Summarize returns the typical one of some tests: the medians of their figures, the sums
// of their packets, and their commonest symptom.
func Summarize(tests []Test) (sum Test) {
	var rates, usualRates []float64
	var stalls []Stalls
	var latencies, usualLatencies []time.Duration
	var votes [Down + 1]int
	for _, t := range tests {
		if t.Rate > 0 {
			rates, usualRates = append(rates, t.Rate), append(usualRates, t.Usual.Rate)
		}
		if t.Latency > 0 {
			latencies, usualLatencies = append(latencies, t.Latency), append(usualLatencies, t.Usual.Latency)
		}
		sum.Packets, sum.Lost, stalls = sum.Packets+t.Packets, sum.Lost+t.Lost, append(stalls, t.Stalls)
		sum.Error = cmp.Or(t.Error, sum.Error)
		if votes[t.Symptom]++; votes[t.Symptom] > votes[sum.Symptom] || votes[t.Symptom] == votes[sum.Symptom] && t.Symptom < sum.Symptom {
			sum.Symptom = t.Symptom
		}
	}
	sum.Rate, sum.Latency, sum.Usual = median(rates), median(latencies), Usual{Rate: median(usualRates), Latency: median(usualLatencies)}
	sum.Stalls = medianStalls(stalls)
	// Large messages that are stuck can hold up the small ones of a later test.
	if sum.Symptom == Down && votes[LargeLost] > 0 {
		sum.Symptom = LargeLost
	}
	// Loss makes a test slow before it has counted enough packets, so the sum decides.
	if sum.Symptom == Slow && votes[Lossy] > 0 && sum.Lossy() && sum.Lost >= int64(lossyPackets*len(tests)) {
		sum.Symptom = Lossy
	}
	return sum
}
