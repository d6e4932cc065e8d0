package blame

import (
	"slices"
	"time"
)

// noise has, for each class, the rate and the round trip of the worst tenth of the tests between
// sound rails on busy hosts. Among many rails, some will keep falling that low by chance.
type noise map[class]Usual

// findNoise leaves out the tests that cross the cut.
func (s *Survey) findNoise(apart cut) noise {
	rates, latencies := make(map[class][]float64), make(map[class][]time.Duration)
	for i := range s.tests {
		t := &s.tests[i]
		from, to := t.ends()
		if t.Stalled > BusyAbove && s.ends[from].cleared && s.ends[to].cleared && !t.Skipped && t.Failure == 0 && !apart.crosses(t.Pair) {
			c := s.classOf(t.Pair)
			rates[c], latencies[c] = append(rates[c], t.Rate), append(latencies[c], t.Latency)
		}
	}
	worst := make(noise)
	for c := range rates {
		slices.Sort(rates[c])
		slices.Sort(latencies[c])
		tenth := len(rates[c]) / 10
		worst[c] = Usual{Rate: rates[c][tenth], Latency: latencies[c][len(latencies[c])-1-tenth]}
	}
	return worst
}

// withinNoise counts the tests that ran on busy hosts and were, by the measure of a symptom,
// little worse than sound rails have been there.
func (s *Survey) withinNoise(n noise, tests []int, symptom Symptom) (count int) {
	for _, i := range tests {
		t := &s.tests[i]
		worst, known := n[s.classOf(t.Pair)]
		if known && t.Stalled > BusyAbove && !t.Skipped && t.Failure == 0 &&
			(symptom == Slow && t.Rate >= SlowBelow*worst.Rate || symptom == Delayed && t.Latency <= delayedTimes*worst.Latency) {
			count++
		}
	}
	return count
}

// Busy reports whether most tests ran on busy hosts, so that the usual figures may be the hosts'.
func (s *Survey) Busy() bool { return Summarize(s.tests).Stalled > BusyAbove }

// mayBeBusyHosts reports whether a finding is an unproven one of a kind that busy hosts also
// cause, and they were busy. A shortfall from Expect that blames nobody always stands.
func (s *Survey) mayBeBusyHosts(f Finding) bool {
	return f.Likely && f.Evidence.Symptom <= Slow && f.Evidence.Stalled > BusyAbove && (f.Place != Undecided || s.options.Expect == 0)
}

// Doubtful reports whether the last Findings left out a finding of that rail, because busy
// hosts may have caused it.
func (s *Survey) Doubtful(rail int) bool { return slices.Contains(s.doubtful, rail) }

// busyHosts returns a finding for each node with a rail that others does not name, and that
// kept falling short on busy hosts. Such a rail may be at fault, so it must not pass in silence.
func (s *Survey) busyHosts(others []Finding) (findings []Finding) {
	named := make(map[int]bool)
	for _, f := range others {
		for _, rail := range f.Rails {
			named[rail] = true
		}
	}
	places, evidence := make(map[int]int), make(map[int][]Test)
	for e, end := range s.ends {
		rail, node := e/2, s.rails[e/2].Node
		if end.cleared || named[rail] || s.rails[rail].Kind == Console || s.dropped[node] {
			continue
		}
		tests := slices.DeleteFunc(s.pick(end.tests), func(t Test) bool { return t.Skipped || t.Stalled <= BusyAbove || s.suspect(t.other(e)) })
		if len(tests) < witnesses {
			continue
		}
		if _, known := places[node]; !known {
			places[node], findings = len(findings), append(findings, Finding{Place: BusyHost, Likely: true})
		}
		evidence[node] = append(evidence[node], tests...)
		f := &findings[places[node]]
		f.Rails, f.Direction = slices.Compact(append(f.Rails, rail)), f.Direction|directionOf(e)
		f.Evidence, f.Failed = Summarize(evidence[node]), len(evidence[node])
	}
	return findings
}
