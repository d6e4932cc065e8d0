package blame

import (
	"maps"
	"slices"
)

// A cut is a set of rails, and the direction in which tests that leave it are bad.
type cut struct {
	inner     map[int]bool
	direction Direction
}

func (c cut) crosses(p Pair) bool {
	from, to := c.inner[p.From], c.inner[p.To]
	return from && !to && c.direction&Out != 0 || to && !from && c.direction&In != 0
}

// between returns a rail's good and bad tests in which both ends are cleared.
func (s *Survey) between(rail int) (tests []int) {
	for _, e := range [...]int{endOf(rail, Out), endOf(rail, In)} {
		for _, i := range s.ends[e].tests {
			if t := &s.tests[i]; t.Symptom != Unknown && s.ends[e].cleared && s.ends[t.other(e)].cleared {
				tests = append(tests, i)
			}
		}
	}
	return tests
}

// score counts the bad tests that cross the cut, less the good ones that do.
func (s *Survey) score(c cut, tests []int) (score int) {
	for _, i := range tests {
		switch t := &s.tests[i]; {
		case !c.crosses(t.Pair):
		case t.Symptom.bad():
			score++
		default:
			score--
		}
	}
	return score
}

// bestCut starts from the rails that keep failing, and moves one rail after another to the
// other side while that explains more.
func (s *Survey) bestCut(net []int, d Direction, tests map[int][]int) (c cut, score int) {
	c = cut{make(map[int]bool), d}
	for _, rail := range net {
		c.inner[rail] = s.inside(rail)
	}
	for moved := true; moved; {
		moved = false
		for _, rail := range net {
			before := s.score(c, tests[rail])
			c.inner[rail] = !c.inner[rail]
			if after := s.score(c, tests[rail]); after > before {
				moved = true
			} else {
				c.inner[rail] = !c.inner[rail]
			}
		}
	}
	maps.DeleteFunc(c.inner, func(_ int, inner bool) bool { return !inner })
	for rail := range c.inner {
		score += s.score(c, tests[rail])
	}
	if len(c.inner) <= len(net)/2 {
		return c, score
	}
	smaller := cut{make(map[int]bool), [...]Direction{Out: In, In: Out, Both: Both}[d]}
	for _, rail := range net {
		if !c.inner[rail] && len(tests[rail]) > 0 {
			smaller.inner[rail] = true
		}
	}
	return smaller, score
}

// groups finds the sets of rails that are good among themselves and bad with the rest. It
// also returns the tests that they explain.
func (s *Survey) groups(net []int) (findings []Finding, explained map[int]bool) {
	explained = make(map[int]bool)
	if !slices.ContainsFunc(net, s.inside) {
		return nil, explained
	}
	tests := make(map[int][]int)
	for _, rail := range net {
		tests[rail] = s.between(rail)
	}
	var best cut
	highest := 0
	for _, d := range [...]Direction{Both, Out, In} {
		if c, score := s.bestCut(net, d, tests); score > highest {
			best, highest = c, score
		}
	}
	for _, rails := range s.split(net, best, tests) {
		group := cut{make(map[int]bool), best.direction}
		for _, rail := range rails {
			group.inner[rail] = true
		}
		var bad []int
		good, retests := 0, 0
		for _, rail := range rails {
			for _, i := range tests[rail] {
				switch t := &s.tests[i]; {
				case !group.crosses(t.Pair):
				case !t.Symptom.bad():
					good++
				case t.retest:
					retests++
					fallthrough
				default:
					bad = append(bad, i)
				}
			}
		}
		if retests < 2*witnesses && retests < 2*len(rails) || len(bad) < 2*good {
			continue
		}
		for _, i := range bad {
			explained[i] = true
		}
		evidence := Summarize(s.pick(bad))
		findings = append(findings, Finding{
			Place: BetweenGroups, Rails: rails, Direction: best.direction, Evidence: evidence, Failed: len(bad),
			Likely: len(bad) < 10*good || 3*s.withinNoise(s.findNoise(best), bad, evidence.Symptom) > len(bad),
		})
	}
	return findings, explained
}

// split divides the rails of a cut into groups. Rails that were good together are in one.
// Two such sets are in one too, unless they have failed together. A rail alone is in none.
func (s *Survey) split(net []int, c cut, tests map[int][]int) (groups [][]int) {
	placed := make(map[int]bool)
	for _, first := range net {
		if !c.inner[first] || placed[first] {
			continue
		}
		set, failed := []int{first}, make(map[int]bool)
		placed[first] = true
		for at := 0; at < len(set); at++ {
			for _, i := range tests[set[at]] {
				t := &s.tests[i]
				if partner := t.From + t.To - set[at]; t.Symptom.bad() {
					failed[partner] = true
				} else if c.inner[partner] && !placed[partner] {
					set, placed[partner] = append(set, partner), true
				}
			}
		}
		if len(set) < 2 {
			continue
		}
		at := slices.IndexFunc(groups, func(group []int) bool {
			return !slices.ContainsFunc(group, func(rail int) bool { return failed[rail] })
		})
		if at < 0 {
			at, groups = len(groups), append(groups, nil)
		}
		groups[at] = append(groups[at], set...)
		slices.SortFunc(groups[at], func(a, b int) int { return s.place[a] - s.place[b] })
	}
	return groups
}
