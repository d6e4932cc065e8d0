package fault

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/lnd/intercept"
	"github.com/lnetgo/lnetgo/wire"
)

// A Set is the rules of one node, shared by all its interfaces. The zero value
// is empty and ready, and all methods may be called from any goroutine.
//
// A message meets the drop rules and then the delay rules, the newest of each
// first, until one hits it.
type Set struct {
	chain intercept.Chain

	mu     sync.Mutex
	rules  []*active // oldest first
	random *rand.Rand
	leave  func() // takes the rules out of the chain; nil while there are none
}

// Wrap returns a driver that is d with the rules applied. Its NIs are an
// lnd.Registrar or lnd.Counting where d's are.
func (s *Set) Wrap(d lnd.Driver) lnd.Driver { return s.chain.Wrap(d) }

// Seed makes the choices from now on repeatable, given the same rules and the
// same messages in the same order. Call it before Add.
func (s *Set) Seed(seed uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.random = rand.New(rand.NewPCG(seed, 0))
}

// Add puts a rule in force, or says why it cannot work.
func (s *Set) Add(r Rule) error {
	if err := r.validate(); err != nil {
		return fmt.Errorf("%v rule: %w", r.Kind, err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.random == nil {
		s.random = rand.New(rand.NewPCG(rand.Uint64(), 0))
	}
	a := &active{Entry: Entry{Rule: r.clone()}}
	a.restart(s.random)
	s.rules = append(s.rules, a)
	if s.leave == nil {
		s.leave = s.chain.AddHeaders(s.judge, s.needsPayload)
	}
	return nil
}

// Remove deletes the rules for which unwanted is true, or all if it is nil, and
// returns how many. Messages that they were holding go on at once. unwanted must
// not call the Set.
func (s *Set) Remove(unwanted func(Rule) bool) int {
	s.mu.Lock()
	var removed []*active
	s.rules = slices.DeleteFunc(s.rules, func(a *active) bool {
		if unwanted != nil && !unwanted(a.clone()) {
			return false
		}
		removed = append(removed, a)
		return true
	})
	if len(s.rules) == 0 && s.leave != nil {
		s.leave()
		s.leave = nil
	}
	s.mu.Unlock()

	for _, a := range removed {
		s.chain.Release(a)
	}
	return len(removed)
}

// Reset zeroes the counters of the rules of one kind, and starts their runs and
// intervals afresh.
func (s *Set) Reset(kind Kind) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, a := range s.rules {
		if a.Kind == kind {
			a.restart(s.random)
		}
	}
}

// List returns the rules with their counters, the oldest first.
func (s *Set) List() []Entry {
	s.mu.Lock()
	defer s.mu.Unlock()
	var entries []Entry
	for _, a := range s.rules {
		entries = append(entries, Entry{Rule: a.clone(), Stats: a.Stats})
	}
	return entries
}

func (s *Set) needsPayload(h *wire.Header) bool {
	if !mayHoldRPC(h) {
		return false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(s.rules, func(a *active) bool { return len(a.Opcodes) > 0 })
}

// judge applies the first rule that hits a message.
func (s *Set) judge(m intercept.Message) intercept.Action {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, kind := range [...]Kind{Drop, Delay} {
		for _, a := range slices.Backward(s.rules) {
			switch {
			case a.Kind != kind || !a.matches(&m) || !a.hits(m.Header.Type, s.random):
			case kind == Delay:
				return intercept.Action{Hold: a.Latency, Tag: a}
			case m.Incoming:
				return intercept.Action{Drop: true}
			default:
				return intercept.Action{Drop: true, Fail: a.failure(s.random)}
			}
		}
	}
	return intercept.Action{}
}
