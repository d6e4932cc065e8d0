// Package blame finds the faults of a fabric from tests between pairs of its rails.
// It decides what to test next and what the results prove, and does no I/O.
//
// A test sends data one way, so it exercises two ends: one rail going out and another
// coming in. A good test clears both. An end that is never good, although its partners
// are cleared, is at fault. Bad tests between cleared ends point at what lies between.
package blame

import (
	"math/rand/v2"
	"time"

	"github.com/lnetgo/lnetgo/wire"
)

// Kind says how a rail can be tested.
type Kind uint8

const (
	// Member is a rail of a node that can hold a test to any of its rails.
	Member Kind = iota
	// Kernel is the only rail of a node that cannot. Two such can test each other.
	Kernel
	// Passive is one of several rails of such a node. It needs a Member or a Console.
	Passive
	// Console is a rail that stands in where there is no other partner. It is never blamed.
	Console
)

// Rail is one network interface of a node.
type Rail struct {
	NID wire.NID
	// Node is equal for the rails of one node, which is in one test at a time.
	Node int
	Kind Kind
	// Speed is the link's, in bytes a second, or zero if it is unknown.
	Speed float64
}

// Pair is a test, by the indexes of its rails. The data goes from From to To.
type Pair struct{ From, To int }

// Symptom is what a test amounts to. The later ones are worse, and hide the earlier.
type Symptom uint8

// The symptoms.
const (
	Unknown Symptom = iota // it could not be run, or the hosts were too busy to tell
	Good
	Delayed
	Slow
	Lossy
	LargeLost // small messages pass, and large ones do not
	Down
)

func (s Symptom) String() string {
	return [...]string{"unknown", "good", "latency", "slow", "lossy", "mtu", "down"}[s]
}

func (s Symptom) bad() bool { return s > Good }

// Outcome is what a test measured. A figure that it did not measure is zero.
type Outcome struct {
	// Failure is Down or LargeLost, or zero. Skipped says that it never ran.
	Failure Symptom `json:"failure,omitempty"`
	Skipped bool    `json:"skipped,omitempty"`
	Error   string  `json:"error,omitempty"`
	// Latency is the shortest round trip, and Rate is in bytes a second.
	Latency time.Duration `json:"latency,omitempty"`
	Rate    float64       `json:"rate,omitempty"`
	// Lost counts the Packets that had to be sent again, under a load too light to congest.
	Packets int64 `json:"packets,omitempty"`
	Lost    int64 `json:"lost,omitempty"`
	Stalls
}

// Test is a pair with its outcome.
type Test struct {
	Pair
	Outcome
	Symptom Symptom
	// Usual is what tests like this one give.
	Usual Usual

	// Round counts from zero.
	Round int

	retest  bool
	control bool // it shows how fast a good pair was in that round, and proves nothing else
}

// Direction is the way that data goes, as a rail or a group sees it.
type Direction uint8

// The directions.
const (
	Out Direction = 1 << iota
	In
	Both = Out | In
)

func (d Direction) String() string { return [...]string{"", "out", "in", "both"}[d] }

// Options are a survey's choices.
type Options struct {
	// Expect, if not zero, is the least rate that passes. Otherwise rails are judged
	// against each other.
	Expect float64
	// AllPairs tests every rail against every other of its network.
	AllPairs bool
	Seed     uint64
}

// A Survey takes the outcomes of one round after another.
type Survey struct {
	rails   []Rail
	options Options
	random  *rand.Rand
	nets    [][]int // the rails of each network, in the order of their addresses
	netOf   []int
	place   []int // of each rail in its network's list

	dropped map[int]bool
	tests   []Test
	ends    []end // see endOf
	rounds  int
	pending [][]Test
	stage   int // 0 while screening, then the number of the set of retests

	noise    noise
	doubtful []int
}

// An end is one direction of a rail, with what the tests say of it.
type end struct {
	tests   []int
	cleared bool
	bad     int
}

func endOf(rail int, d Direction) int { return 2*rail + int(d-Out) }

func directionOf(e int) Direction { return Out + Direction(e%2) }

func (p Pair) ends() (from, to int) { return endOf(p.From, Out), endOf(p.To, In) }

// other returns the end of p that is not e.
func (p Pair) other(e int) int {
	from, to := p.ends()
	return from + to - e
}

// pairWith returns the test of end e with a rail.
func pairWith(e, partner int) Pair {
	if e%2 == 0 {
		return Pair{e / 2, partner}
	}
	return Pair{partner, e / 2}
}

// New plans a survey of the rails.
func New(rails []Rail, options Options) *Survey {
	s := newSurvey(rails, options)
	s.pending = s.pack(s.screening())
	return s
}

// Next returns the pairs of the next round, of which no two share a node, or nil when
// nothing more can be learned. Record must follow.
func (s *Survey) Next() []Pair {
	for len(s.pending) == 0 {
		if s.stage++; s.stage > maxStages {
			return nil
		}
		s.judge()
		s.pending = s.withControls(s.pack(s.retests()))
	}
	pairs := make([]Pair, len(s.pending[0]))
	for i, t := range s.pending[0] {
		pairs[i] = t.Pair
	}
	return pairs
}

// Record takes the outcomes of the round that Next returned, in its order.
func (s *Survey) Record(outcomes []Outcome) {
	for i, t := range s.pending[0] {
		t.Outcome, t.Round, t.retest = outcomes[i], s.rounds, s.stage > 0
		s.add(t)
	}
	s.pending, s.rounds = s.pending[1:], s.rounds+1
}

func (s *Survey) add(t Test) {
	if from, to := t.ends(); !t.control {
		s.ends[from].tests, s.ends[to].tests = append(s.ends[from].tests, len(s.tests)), append(s.ends[to].tests, len(s.tests))
	}
	s.tests = append(s.tests, t)
}

// Progress returns how many rounds are done, how many more are planned, and whether
// those are retests.
func (s *Survey) Progress() (done, planned int, retesting bool) {
	return s.rounds, len(s.pending), s.stage > 0
}

// Tests returns all the tests so far, as the last Findings judged them.
func (s *Survey) Tests() []Test { return s.tests }

// Drop plans no more tests with a node.
func (s *Survey) Drop(node int) { s.dropped[node] = true }

// Typical summarizes the tests that show what one direction of a rail can do, as the last
// Findings judged them, and returns their number. Those with a faulty partner are left out.
func (s *Survey) Typical(rail int, d Direction) (typical Test, tests int) {
	e := endOf(rail, d)
	var telling, doubtful []Test
	for _, t := range s.pick(s.ends[e].tests) {
		switch other := t.other(e); {
		case t.Symptom == Good && s.keepsUp(other/2, rail), t.Symptom.bad() && !s.ends[e].cleared && s.ends[other].cleared:
			telling = append(telling, t)
		case t.Symptom == Good, !s.ends[e].cleared && !s.suspect(other):
			doubtful = append(doubtful, t)
		}
	}
	if telling == nil {
		telling = doubtful
	}
	return Summarize(telling), len(telling)
}

func (s *Survey) pick(indexes []int) []Test {
	tests := make([]Test, len(indexes))
	for i, index := range indexes {
		tests[i] = s.tests[index]
	}
	return tests
}
