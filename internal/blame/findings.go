package blame

import (
	"cmp"
	"slices"
)

// Place is where a fault lies.
type Place uint8

// The places.
const (
	AtRail        Place = iota
	BetweenGroups       // between Rails and the rest of their network
	OnPath              // between two rails that are good with all others
	Undecided           // at one or more of Rails, or between them
	BusyHost            // Rails never passed, and their host was too busy for that to prove anything
)

// Finding is one fault.
type Finding struct {
	Place     Place
	Rails     []int
	Direction Direction
	// Likely says that the evidence falls short of proof.
	Likely bool
	// Intermittent says that the rail was good in some tests.
	Intermittent bool
	// Evidence is the typical one of the Failed tests, which were with that many Partners.
	Evidence         Test
	Failed, Partners int
}

// Findings returns what the tests so far show. Before Next has returned nil, most are Likely.
func (s *Survey) Findings() (findings []Finding) {
	s.judge()
	for _, net := range s.nets {
		groups, explained := s.groups(net)
		findings = append(findings, groups...)
		groups = slices.DeleteFunc(groups, s.mayBeBusyHosts)
		for _, rail := range net {
			if f, found := s.atRail(rail, groups, explained); found {
				findings = append(findings, f)
			}
		}
		findings = append(findings, s.onPaths(net, explained)...)
		findings = append(findings, s.undecided(net)...)
	}
	s.doubtful = nil
	for _, f := range findings {
		if s.mayBeBusyHosts(f) {
			s.doubtful = append(s.doubtful, f.Rails...)
		}
	}
	findings = slices.DeleteFunc(findings, s.mayBeBusyHosts)
	return append(findings, s.busyHosts(findings)...)
}

// atRail makes one finding of a rail's two ends. Loss one way also slows the other way, so
// only the worse symptom counts.
func (s *Survey) atRail(rail int, groups []Finding, explained map[int]bool) (f Finding, found bool) {
	if s.rails[rail].Kind == Console || s.ends[endOf(rail, Out)].bad+s.ends[endOf(rail, In)].bad == 0 {
		return f, false
	}
	var evidence []int
	for _, d := range [...]Direction{Out, In} {
		e := endOf(rail, d)
		tests, certain := s.witnessed(e), s.proven(e) && !s.mayBeInGroup(e, groups)
		if s.ends[e].cleared {
			tests = s.intermittent(e, explained)
		}
		partners, retests := s.count(e, tests)
		inGroup := slices.ContainsFunc(groups, func(g Finding) bool { return slices.Contains(g.Rails, rail) && s.alike(e, g) })
		// What no retest has borne out counts only in a survey that was cut short.
		if len(tests) == 0 || retests == 0 && s.stage > maxStages || (inGroup || s.dropped[s.rails[rail].Node]) && !certain {
			continue
		}
		this := Finding{Rails: []int{rail}, Direction: d, Likely: !certain, Intermittent: s.ends[e].cleared, Partners: partners, Evidence: Summarize(s.pick(tests))}
		switch sameProof := this.Likely == f.Likely; {
		case found && (sameProof && this.Evidence.Symptom == f.Evidence.Symptom || similar(this.Evidence, f.Evidence)):
			f.Direction, f.Partners, evidence = Both, max(f.Partners, partners), append(evidence, tests...)
			f.Likely, f.Intermittent = f.Likely && this.Likely, f.Intermittent && this.Intermittent
		case !found, sameProof && this.Evidence.Symptom > f.Evidence.Symptom, certain && f.Likely:
			f, evidence, found = this, tests, true
		}
	}
	f.Evidence, f.Failed = Summarize(s.pick(evidence)), len(evidence)
	return f, found
}

// mayBeInGroup reports whether an uplink could explain a suspect's failures, for all that it has
// been tested with. A suspect that fails as a group does must have failed twice on its own side
// of the uplink, and as badly with a rail behind it.
func (s *Survey) mayBeInGroup(e int, groups []Finding) bool {
	if _, untried := s.nextFellow(e, newPlan()); untried {
		return true
	}
	return slices.ContainsFunc(groups, func(g Finding) bool {
		if !s.alike(e, g) {
			return false
		}
		own := s.summary(e)
		inner := slices.Contains(g.Rails, e/2)
		ownSide := slices.DeleteFunc(s.witnessed(e), func(i int) bool { return slices.Contains(g.Rails, s.tests[i].other(e)/2) != inner })
		return len(ownSide) < 2 || !slices.ContainsFunc(s.pick(s.ends[e].tests), func(t Test) bool {
			return slices.Contains(g.Rails, t.other(e)/2) && t.Symptom.bad() && t.Rate <= 2*own.Rate
		})
	})
}

// alike reports whether end e fails as a group does. Rates say little there, since the tests
// that cross an uplink at once share it.
func (s *Survey) alike(e int, group Finding) bool {
	// A suspect that is not listed in the group may yet be on either side.
	crosses := group.Direction&directionOf(e) != 0 || !slices.Contains(group.Rails, e/2)
	return crosses && s.summary(e).Symptom == group.Evidence.Symptom
}

func similar(a, b Test) bool {
	return a.Symptom == b.Symptom && min(a.Rate, b.Rate) >= max(a.Rate, b.Rate)/2
}

// intermittent returns the failures of a cleared end, if they are most of its tests.
func (s *Survey) intermittent(e int, explained map[int]bool) []int {
	tests := slices.DeleteFunc(s.unexplained(e), func(i int) bool { return explained[i] })
	good := 0
	for _, i := range s.ends[e].tests {
		if s.tests[i].Symptom == Good {
			good++
		}
	}
	if partners, retests := s.count(e, tests); partners < witnesses || retests < 2 || len(tests) <= good {
		return nil
	}
	for _, i := range tests {
		explained[i] = true
	}
	return tests
}

func (s *Survey) onPaths(net []int, explained map[int]bool) (findings []Finding) {
	places := make(map[Pair]int)
	for _, rail := range net {
		failures := make(map[Pair][]int)
		for _, i := range s.unexplained(endOf(rail, Out)) {
			pair := s.tests[i].Pair
			if explained[i] || s.everGood(pair) {
				continue
			}
			if failures[pair] = append(failures[pair], i); len(failures[pair]) != witnesses {
				continue
			}
			if at, known := places[Pair{pair.To, pair.From}]; known {
				findings[at].Direction = Both
				continue
			}
			places[pair] = len(findings)
			findings = append(findings, Finding{
				Place: OnPath, Rails: []int{pair.From, pair.To}, Direction: Out, Likely: true,
				Evidence: Summarize(s.pick(failures[pair])), Failed: witnesses, Partners: 1,
			})
		}
	}
	return findings
}

// undecided gathers the bad tests whose two ends are both suspects without a witness.
func (s *Survey) undecided(net []int) []Finding {
	f := Finding{Place: Undecided, Direction: Both, Likely: true}
	var tests []int
	for _, rail := range net {
		e := endOf(rail, Out)
		for _, i := range s.ends[e].tests {
			t := &s.tests[i]
			if other := t.other(e); t.Symptom.bad() && s.unwitnessed(e) && s.unwitnessed(other) && s.suspect(e) && s.suspect(other) {
				tests, f.Rails = append(tests, i), append(f.Rails, t.From, t.To)
			}
		}
	}
	if tests == nil {
		return nil
	}
	slices.SortFunc(f.Rails, func(a, b int) int { return cmp.Compare(s.place[a], s.place[b]) })
	f.Rails, f.Evidence, f.Failed = slices.Compact(f.Rails), Summarize(s.pick(tests)), len(tests)
	return []Finding{f}
}

// unwitnessed reports that no finding names end e.
func (s *Survey) unwitnessed(e int) bool {
	return s.rails[e/2].Kind == Console || len(s.witnessed(e)) == 0
}

// Cleared returns the directions in which a rail has been good, as of the last Findings.
func (s *Survey) Cleared(rail int) (d Direction) {
	for _, way := range [...]Direction{Out, In} {
		if s.ends[endOf(rail, way)].cleared {
			d |= way
		}
	}
	return d
}

// Uncompared returns the rails whose rates had nothing to be judged against, because every
// test like theirs was one of their own.
func (s *Survey) Uncompared() (rails []int) {
	type key struct {
		class class
		rail  int
	}
	all, own := make(map[class]int), make(map[key]int)
	for _, t := range s.tests {
		if c := s.classOf(t.Pair); t.Rate > 0 {
			all[c]++
			own[key{c, t.From}]++
			own[key{c, t.To}]++
		}
	}
	compared := make(map[int]bool)
	for k, count := range own {
		compared[k.rail] = compared[k.rail] || count < all[k.class]
	}
	for rail, r := range s.rails {
		if is, measured := compared[rail]; measured && !is && r.Kind != Console {
			rails = append(rails, rail)
		}
	}
	return rails
}
