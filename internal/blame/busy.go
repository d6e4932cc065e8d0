package blame

import "slices"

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
