package bench

import (
	"cmp"
	"maps"
	"slices"

	"github.com/lnetgo/lnetgo/internal/blame"
	"github.com/lnetgo/lnetgo/wire"
)

func (r *Result) slowestNode() wire.NID {
	var flows []blame.Flow
	for _, p := range r.Pairs {
		if !p.Estimated {
			flows = append(flows, blame.Flow{A: p.From, B: p.To, Rate: p.MessagesPerSecond})
		}
	}
	return blame.Slowest(flows)
}

// A sender is a node with the messages of its rails, and its rate to each target.
type sender struct {
	rails    []wire.NID
	messages []float64
	targets  map[wire.NID]float64
}

func (r *Result) senders() map[wire.NID]*sender {
	senders := make(map[wire.NID]*sender)
	for _, rail := range r.Rails {
		s := cmp.Or(senders[rail.Node], &sender{targets: make(map[wire.NID]float64)})
		s.rails, s.messages, senders[rail.Node] = append(s.rails, rail.NID), append(s.messages, float64(rail.Messages)), s
	}
	for _, p := range r.Pairs {
		if s := senders[p.From]; s != nil {
			s.targets[p.To] += p.MessagesPerSecond
		}
	}
	return senders
}

// usual returns the messages of a sound rail, or zero if they are too few to judge by.
func (s *sender) usual() float64 {
	const enough = 10
	if usual := blame.UsualRate(s.messages); usual >= enough {
		return usual
	}
	return 0
}

// due returns the messages that each rail would carry if the busiest target did not use it at all.
func (s *sender) due() float64 {
	var messages, rate, busiest float64
	for _, count := range s.messages {
		messages += count
	}
	for _, to := range s.targets {
		rate, busiest = rate+to, max(busiest, to)
	}
	if rate == 0 {
		return 0
	}
	return min(messages/float64(len(s.rails))*(1-busiest/rate), s.usual())
}

// slowestRail returns a rail that carried little, unless a target's rail may be the cause. With
// several targets, no one of them must explain it. With one, as in a ring, the rail must have
// been slow as a target too.
func (r *Result) slowestRail() (slowest wire.NID) {
	senders, least := r.senders(), blame.SlowBelow
	var flows []blame.Flow
	for _, node := range slices.SortedFunc(maps.Keys(senders), wire.NID.Compare) {
		s := senders[node]
		due, usual := s.due(), s.usual()
		for i, rail := range s.rails {
			if s.messages[i] < least*due {
				slowest, least = rail, s.messages[i]/due
			}
			for target := range s.targets {
				if far := senders[target].onlyRailOn(rail.Net()); len(s.targets) == 1 && usual > 0 && far.IsValid() {
					flows = append(flows, blame.Flow{A: rail, B: far, Rate: s.messages[i] / usual})
				}
			}
		}
	}
	return cmp.Or(slowest, blame.Slowest(flows))
}

// onlyRailOn returns the zero NID unless s is known, and has just one rail on that network.
func (s *sender) onlyRailOn(net wire.Net) (only wire.NID) {
	if s == nil {
		return only
	}
	for _, rail := range s.rails {
		if rail.Net() == net && only.IsValid() {
			return wire.NID{}
		} else if rail.Net() == net {
			only = rail
		}
	}
	return only
}

// unevenRails reports whether some rail carried much less than the others of its node.
func (r *Result) unevenRails() bool {
	for _, s := range r.senders() {
		if slices.Min(s.messages) < blame.SlowBelow*s.usual() {
			return true
		}
	}
	return false
}
