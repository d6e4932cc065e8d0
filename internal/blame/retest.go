package blame

import (
	"math"
	"slices"
)

const (
	// maxStages bounds the sets of retests, whatever the number of nodes.
	maxStages = 6
	// witnesses is how many cleared partners an end must fail with to be blamed.
	witnesses = 3
	// fellowTests is how many other suspects a suspect is tested with. Two that are good
	// together are behind one uplink, and neither is at fault.
	fellowTests = 3
)

// retests returns at most one test for each end that is still in question.
func (s *Survey) retests() []Pair {
	p := newPlan()
	for e := range s.ends {
		if s.rails[e/2].Kind == Console {
			continue
		}
		unexplained := s.unexplained(e)
		switch {
		case s.suspect(e):
			if !s.addFellow(p, e) && !s.proven(e) {
				s.addWitness(p, e, s.place[e/2])
			}
		case !s.ends[e].cleared: // no test of it has said anything
			s.addWitness(p, e, s.place[e/2])
		case len(unexplained) > 0:
			s.followUp(p, e, unexplained)
		}
	}
	return p.pairs
}

// proven reports whether a suspect has failed often enough, with cleared partners.
func (s *Survey) proven(e int) bool {
	partners, retests := s.count(e, s.witnessed(e))
	if retests == 0 || partners < 2 {
		return false
	}
	// A busy host only makes a test worse, so the best test shows what the rail can do.
	if s.withinNoise(s.noise, s.ends[e].tests, s.summary(e).Symptom) > 0 {
		return false
	}
	sound, _ := s.count(e, slices.DeleteFunc(s.witnessed(e), func(i int) bool { return s.mayBeAcrossUplink(e, s.tests[i].other(e)/2) }))
	if partners >= witnesses && sound >= 2 {
		return true
	}
	_, more := s.best(e/2, func(partner int) (int, bool) {
		return 0, s.ends[pairWith(e, partner).other(e)].cleared && !s.met(e, partner) && (partners < witnesses || !s.mayBeAcrossUplink(e, partner))
	})
	return !more
}

// mayBeAcrossUplink reports whether a partner is a poor witness, because it fails with sound rails
// just as e does.
func (s *Survey) mayBeAcrossUplink(e, partner int) bool {
	if !s.inside(partner) {
		return false
	}
	return similar(s.summary(e), s.summary(pairWith(e, partner).other(e)))
}

func (s *Survey) met(e, partner int) bool {
	return slices.ContainsFunc(s.ends[e].tests, func(i int) bool { return s.tests[i].other(e)/2 == partner && s.tests[i].Symptom != Unknown })
}

// addWitness tests e with a cleared partner, if it can with a new one and near start.
func (s *Survey) addWitness(p *plan, e, start int) {
	partner, found := s.bestFrom(e/2, start, func(partner int) (int, bool) {
		other := pairWith(e, partner).other(e)
		cost := p.uses[other] + p.uses[other^1]
		if s.met(e, partner) {
			cost += 1 << 2
		}
		if s.suspect(e) && s.mayBeAcrossUplink(e, partner) {
			cost += 1 << 3
		}
		if !s.keepsUp(partner, e/2) {
			cost += 1 << 10
		}
		if !s.ends[other].cleared {
			cost += 1 << 20
		}
		return cost, true
	})
	// Two suspects that have failed together have nothing more to show.
	if pair := pairWith(e, partner); found && (s.ends[pair.other(e)].cleared || !s.met(e, partner) || s.stage == 1) {
		p.add(pair)
	}
}

// inside reports whether a rail that is not at fault fails with several others that are not.
func (s *Survey) inside(rail int) bool {
	out, in := endOf(rail, Out), endOf(rail, In)
	if s.ends[out].bad+s.ends[in].bad < 2 {
		return false
	}
	tests := append(s.unexplained(out), s.unexplained(in)...)
	partner := func(i int) int { return s.tests[i].From + s.tests[i].To - rail }
	return slices.ContainsFunc(tests, func(i int) bool { return partner(i) != partner(tests[0]) })
}

func (s *Survey) summary(e int) Test {
	tests := s.badWithCleared(e)
	if tests == nil {
		tests = s.badWithCleared(e ^ 1)
	}
	return Summarize(s.pick(tests))
}

// addFellow tests e with the rail whose trouble is most like its own, once it has failed
// a retest, and reports whether it did.
func (s *Survey) addFellow(p *plan, e int) bool {
	if _, retests := s.count(e, s.badWithCleared(e)); retests == 0 {
		return false
	}
	fellow, found := s.nextFellow(e, p)
	if found {
		p.add(pairWith(e, fellow))
	}
	return found
}

func (s *Survey) nextFellow(e int, p *plan) (fellow int, found bool) {
	troubled := func(rail int) bool {
		return s.suspect(endOf(rail, Out)) || s.suspect(endOf(rail, In)) || s.inside(rail)
	}
	tried := 0
	for _, i := range s.ends[e].tests {
		if t := &s.tests[i]; t.retest && troubled(t.other(e)/2) {
			tried++
		}
	}
	if tried >= fellowTests {
		return 0, false
	}
	own := s.summary(e)
	return s.best(e/2, func(partner int) (int, bool) {
		other := pairWith(e, partner).other(e)
		if !troubled(partner) || s.met(e, partner) || p.uses[other] > 1 {
			return 0, false
		}
		theirs := s.summary(other)
		// Its cost is the percentage by which the rates differ, and one that may be good counts as close.
		cost := 100 * math.Abs(theirs.Rate-own.Rate) / max(theirs.Rate, own.Rate, 1)
		if s.inside(partner) {
			cost /= 4
		}
		return 1 + int(cost) + 10*p.uses[other], theirs.Symptom == own.Symptom
	})
}

// followUp deals with a cleared end that has failed with cleared partners. It tries others
// at random for as long as it goes on failing, and a single failure again as it was.
func (s *Survey) followUp(p *plan, e int, unexplained []int) {
	partners, _ := s.count(e, unexplained)
	tests := s.ends[e].tests
	last := &s.tests[tests[len(tests)-1]]
	goodRetests := 0
	for _, i := range tests {
		if t := &s.tests[i]; t.retest && t.Symptom == Good && !s.inside(t.other(e)/2) {
			goodRetests++
		}
	}
	switch {
	case partners <= witnesses && goodRetests < partners && (s.stage == 1 || last.Symptom != Good || partners > 1):
		s.addWitness(p, e, s.random.IntN(len(s.nets[s.netOf[e/2]])))
	case s.inside(e/2) && partners > 1:
		if !s.goodInside(e / 2) {
			s.addFellow(p, e)
		}
	case partners == 1 && len(unexplained) < witnesses:
		pair := s.tests[unexplained[0]].Pair
		if !s.inside(pair.other(e)/2) && !s.everGood(pair) {
			p.add(pair)
		}
	}
}

// goodInside reports whether a rail has been good with one that is inside.
func (s *Survey) goodInside(rail int) bool {
	for _, e := range [...]int{endOf(rail, Out), endOf(rail, In)} {
		if slices.ContainsFunc(s.ends[e].tests, func(i int) bool { return s.tests[i].Symptom == Good && s.inside(s.tests[i].other(e)/2) }) {
			return true
		}
	}
	return false
}

func (s *Survey) everGood(pair Pair) bool {
	from, _ := pair.ends()
	return slices.ContainsFunc(s.ends[from].tests, func(i int) bool { return s.tests[i].Pair == pair && s.tests[i].Symptom == Good })
}
