package blame

import (
	"slices"
	"time"
)

// noise has, for each class, the rate and the round trip of the worst tenth of the tests between
// sound rails on busy hosts. Among many rails, some will keep falling that low by chance.
type noise map[class]Usual

// findNoise leaves out the tests that cross the cut, and those of hosts that stood still for long.
func (s *Survey) findNoise(apart cut) noise {
	rates, latencies := make(map[class][]float64), make(map[class][]time.Duration)
	for i := range s.tests {
		t := &s.tests[i]
		from, to := t.ends()
		sound := s.ends[from].cleared && s.ends[to].cleared && !apart.crosses(t.Pair)
		if sound && t.Busy() && t.Paused < t.Usual.Paused+0.5 && !t.Skipped && t.Failure == 0 {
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
		if known && t.Busy() && !t.Skipped && t.Failure == 0 &&
			(symptom == Slow && t.Rate >= SlowBelow*worst.Rate || symptom == Delayed && t.Latency <= delayedTimes*worst.Latency) {
			count++
		}
	}
	return count
}

// Busy reports whether most tests ran on busy hosts, so that the usual figures may be the hosts'.
func (s *Survey) Busy() bool { return Summarize(s.tests).Busy() }

// Stalls say how busy the hosts of a test were. Each figure is the sum for both ends.
type Stalls struct {
	// Waiting is how many threads were waiting for a processor, on average.
	Waiting float64 `json:"waiting_threads,omitempty"`
	// Paused is the share of the time in which a process did not run at all. A process that is
	// starved or stopped has few threads that wait.
	Paused float64 `json:"paused_share,omitempty"`
}

// Busy reports whether the hosts were short of processor time.
func (s Stalls) Busy() bool { return max(s.Waiting, s.Paused) > 0.2 }

// Add adds the stalls of the other end.
func (s *Stalls) Add(other Stalls) {
	s.Waiting, s.Paused = s.Waiting+other.Waiting, s.Paused+other.Paused
}

// beyond returns the share of a test's time that it may have lost to more stalls than the usual
// rate was reached with. They count twice, since a pipe that has run empty takes time to fill.
func (s Stalls) beyond(usual Stalls) float64 {
	return 2 * max(s.Waiting-usual.Waiting, s.Paused-usual.Paused, 0)
}

func medianStalls(all []Stalls) Stalls {
	var waiting, paused []float64
	for _, s := range all {
		waiting, paused = append(waiting, s.Waiting), append(paused, s.Paused)
	}
	return Stalls{median(waiting), median(paused)}
}

// mayBeBusyHosts reports whether a finding is an unproven one of a kind that busy hosts also
// cause, and they were busy. A shortfall from Expect that blames nobody always stands.
func (s *Survey) mayBeBusyHosts(f Finding) bool {
	return f.Likely && f.Evidence.Symptom <= Slow && f.Evidence.Busy() && (f.Place != Undecided || s.options.Expect == 0)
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
		tests := slices.DeleteFunc(s.pick(end.tests), func(t Test) bool { return t.Skipped || !t.Busy() || s.suspect(t.other(e)) })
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
