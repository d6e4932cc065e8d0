package selftest

import "github.com/lnetgo/lnetgo/wire"

// shares divides a pool among last hops. None may hold more than it leaves free, so
// that one which stalls always leaves room for the others.
type shares struct {
	held  map[wire.NID]int
	total int
}

func (s *shares) take(hop wire.NID, amount, limit int) bool {
	if s.held[hop]+amount > limit-s.total {
		return false
	}
	if s.held == nil {
		s.held = make(map[wire.NID]int)
	}
	s.held[hop] += amount
	s.total += amount
	return true
}

func (s *shares) give(hop wire.NID, amount int) {
	s.total -= amount
	if left := s.held[hop] - amount; left > 0 {
		s.held[hop] = left
	} else {
		delete(s.held, hop)
	}
}
