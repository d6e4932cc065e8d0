package blame

import (
	"cmp"

	"github.com/lnetgo/lnetgo/wire"
)

// Flow is the rate between two nodes in a benchmark.
type Flow struct {
	A, B wire.NID
	Rate float64
}

// Slowest returns the node that the flows show to be slow, or the zero NID if they do
// not decide. Of several, it returns the slowest.
func Slowest(flows []Flow) (slowest wire.NID) {
	var rails []Rail
	places := make(map[wire.NID]int)
	var rates []float64
	for _, f := range flows {
		for _, nid := range [...]wire.NID{f.A, f.B} {
			if _, listed := places[nid]; !listed {
				places[nid], rails = len(rails), append(rails, Rail{NID: nid, Node: len(rails)})
			}
		}
		rates = append(rates, f.Rate)
	}
	usual := UsualRate(rates)
	s := newSurvey(rails, Options{Expect: SlowBelow * usual})
	for _, f := range flows { // a benchmark loads a node both ways at once, so it cannot tell them apart
		outcome := Outcome{Rate: cmp.Or(f.Rate, usual/1e9)}
		s.add(Test{Pair: Pair{places[f.A], places[f.B]}, Outcome: outcome})
		s.add(Test{Pair: Pair{places[f.B], places[f.A]}, Outcome: outcome})
	}
	s.judge()
	for rail := range rails {
		if witnessed := s.witnessed(endOf(rail, Out)); len(witnessed) > 0 {
			if rate := Summarize(s.pick(witnessed)).Rate; rate < usual {
				slowest, usual = rails[rail].NID, rate
			}
		}
	}
	return slowest
}
