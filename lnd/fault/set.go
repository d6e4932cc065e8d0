package fault

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

// A Set is the rules of one node, shared by all its interfaces. The zero value
// is empty and ready, and all methods may be called from any goroutine.
//
// A message meets the drop rules and then the delay rules, the newest of each
// first, until one hits it.
type Set struct {
	inUse atomic.Bool // there are rules

	mu     sync.Mutex
	rules  []*active // oldest first
	random *rand.Rand
	open   map[*ni]bool
}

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
	s.inUse.Store(true)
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
	s.inUse.Store(len(s.rules) > 0)
	open := slices.Collect(maps.Keys(s.open))
	s.mu.Unlock()

	for _, i := range open {
		i.hasten(func(h *held) bool { return slices.Contains(removed, h.rule) }, lnd.Result{})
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

// judge returns the rule that hits a message, or nil, and the failure that it
// forces on a send.
func (s *Set) judge(local wire.NID, h *wire.Header, sending bool) (*active, lnd.Result) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, kind := range [...]Kind{Drop, Delay} {
		for _, a := range slices.Backward(s.rules) {
			if a.Kind != kind || !a.matches(local, h, sending) || !a.hits(h.Type, s.random) {
				continue
			}
			if kind == Drop && sending {
				return a, a.failure(s.random)
			}
			return a, lnd.Result{}
		}
	}
	return nil, lnd.Result{}
}

func (s *Set) setOpen(i *ni, open bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.open == nil {
		s.open = map[*ni]bool{}
	}
	if s.open[i] = true; !open {
		delete(s.open, i)
	}
}
