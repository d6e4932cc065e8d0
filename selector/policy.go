package selector

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/lnetgo/lnetgo/wire"
)

// Policy is a user-defined selection policy (UDSP). Its kind follows from the
// patterns that are set:
//
//	Src            ranks local networks or interfaces by Priority
//	Dst            ranks peer networks or interfaces by Priority
//	Src and Dst    those local interfaces prefer those peer interfaces
//	Dst and Router those destinations prefer those gateways
//
// Priority 0 is best, and no priority is worst. Where several policies rank one
// thing the first in the list wins, while preferences add up. Health outranks
// them all.
type Policy struct {
	Src, Dst, Router wire.Pattern
	Priority         uint32
}

func (p Policy) ranks() bool { return p.Router.IsZero() && p.Src.IsZero() != p.Dst.IsZero() }

// patterns identifies a policy: no two in a list have the same.
func (p Policy) patterns() [3]string {
	return [3]string{p.Src.String(), p.Dst.String(), p.Router.String()}
}

func (p Policy) check() error {
	switch {
	case !p.Router.IsZero() && !p.Src.IsZero():
		return errors.New("a router cannot be paired with a source")
	case !p.Router.IsZero() && p.Dst.IsZero():
		return errors.New("a router needs a destination")
	case p.Src.IsZero() && p.Dst.IsZero():
		return errors.New("it needs a source or a destination")
	case !p.ranks() && p.Priority != 0:
		return errors.New("a pair takes no priority")
	}
	return nil
}

// maxPolicies lets the place of a priority fit in a rank.
const maxPolicies = 1<<placeBits - 1

// AddPolicy inserts a policy at index, or appends it if index is -1 or past the
// end. One that repeats a policy's patterns with a new priority updates it.
func (s *Selector) AddPolicy(p Policy, index int) error { return s.insertPolicies([]Policy{p}, index) }

// AddPolicies appends policies as AddPolicy would, in one pass over the peers. After
// an error nothing has changed.
func (s *Selector) AddPolicies(policies []Policy) error { return s.insertPolicies(policies, -1) }

func (s *Selector) insertPolicies(policies []Policy, index int) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	all, count := slices.Clone(s.policies), len(s.policies)
	places := make(map[[3]string]int, count+len(policies))
	for i, p := range all {
		places[p.patterns()] = i
	}
	for _, p := range policies {
		err := p.check()
		switch same, repeats := places[p.patterns()]; {
		case err != nil:
		case index < -1:
			err = fmt.Errorf("index %d is negative", index)
		case repeats && all[same].Priority == p.Priority:
			err = ErrExists
		case repeats:
			all[same] = p
		case len(all) == maxPolicies:
			err = fmt.Errorf("a node has at most %d", maxPolicies)
		default:
			places[p.patterns()], all = len(all), append(all, p)
		}
		if err != nil {
			return fmt.Errorf("policy: %w", err)
		}
	}
	if index >= 0 && index < count {
		all = slices.Concat(all[:index], all[count:], all[index:count])
	}
	s.policies = all
	s.applyPolicies()
	return nil
}

// RemovePolicy removes the policy at index.
func (s *Selector) RemovePolicy(index int) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if index < 0 || index >= len(s.policies) {
		return fmt.Errorf("no policy has index %d: there are %d", index, len(s.policies))
	}
	s.policies = slices.Delete(s.policies, index, index+1)
	s.applyPolicies()
	return nil
}

// Policies returns the policies in order.
func (s *Selector) Policies() []Policy {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.policies)
}

// resolved is what the policies say of one interface, so that sending does no
// matching.
type resolved struct {
	nid, net priority
	// rules has the pairing policies that match this end. Two things are paired
	// if their sets meet.
	rules ruleSet
}

type priority struct {
	value uint32
	place uint16 // of value among all priorities in use, or noPlace
}

const noPlace = maxPolicies

func (p priority) get() (int, bool) { return int(p.value), p.place != noPlace }

var noPolicy = resolved{nid: priority{place: noPlace}, net: priority{place: noPlace}}

// A ruleSet has one bit for each index in the list of policies.
type ruleSet []uint64

func (r *ruleSet) add(index int) {
	for len(*r) <= index/64 {
		*r = append(*r, 0)
	}
	(*r)[index/64] |= 1 << (index % 64)
}

func (r ruleSet) meets(other ruleSet) bool {
	for i := range min(len(r), len(other)) {
		if r[i]&other[i] != 0 {
			return true
		}
	}
	return false
}

// policyIndex finds the policies that match an interface. Its sets are nil if there is no policy.
type policyIndex struct {
	local, peer endIndex
	gateway     *wire.PatternSet
	priorities  []uint32 // the distinct ones, best first
	// results lets interfaces that match alike share a result, which then stays in the cache.
	results map[resultKey]*resolved
}

type resultKey struct {
	nid, net priority
	rules    string
}

// mostResults bounds policyIndex.results, whatever peers come and go.
const mostResults = 1024

// endIndex has the patterns for one end of a path, by what their policies do. Each
// set has a pattern for every policy, which is zero for those of another kind.
type endIndex struct{ nidRanks, netRanks, pairs *wire.PatternSet }

func newPolicyIndex(policies []Policy) policyIndex {
	if len(policies) == 0 {
		return policyIndex{}
	}
	set := func(end func(*Policy) wire.Pattern, include func(*Policy) bool) *wire.PatternSet {
		var patterns []wire.Pattern
		for i := range policies {
			if p := &policies[i]; !end(p).IsZero() && include(p) {
				patterns = append(append(patterns, make([]wire.Pattern, i-len(patterns))...), end(p))
			}
		}
		return wire.NewPatternSet(patterns)
	}
	pairs := func(p *Policy) bool { return !p.ranks() }
	indexEnd := func(end func(*Policy) wire.Pattern) endIndex {
		return endIndex{
			nidRanks: set(end, func(p *Policy) bool { return p.ranks() && !end(p).NetOnly() }),
			netRanks: set(end, func(p *Policy) bool { return p.ranks() && end(p).NetOnly() }),
			pairs:    set(end, pairs),
		}
	}
	index := policyIndex{
		local:   indexEnd(func(p *Policy) wire.Pattern { return p.Src }),
		peer:    indexEnd(func(p *Policy) wire.Pattern { return p.Dst }),
		gateway: set(func(p *Policy) wire.Pattern { return p.Router }, pairs),
		results: map[resultKey]*resolved{},
	}
	for _, p := range policies {
		index.priorities = append(index.priorities, p.Priority)
	}
	slices.Sort(index.priorities)
	index.priorities = slices.Compact(index.priorities)
	return index
}

func (s *Selector) applyPolicies() {
	s.index = newPolicyIndex(s.policies)
	v := s.view.Load()
	for _, l := range v.locals {
		l.policy.Store(s.resolve(l.nid, &s.index.local))
	}
	for ni := range s.table.all {
		ni.policy.Store(s.resolve(ni.nid, &s.index.peer))
	}
	for gateway := range s.routesThrough {
		s.refreshRoutes(gateway)
	}
	s.publishLocals(v.locals)
}

// resolve returns what the policies say of an interface, or nil if none matches it.
func (s *Selector) resolve(nid wire.NID, end *endIndex) *resolved {
	if len(s.policies) == 0 {
		return nil
	}
	r := resolved{nid: s.firstPriority(nid, end.nidRanks), net: s.firstPriority(nid, end.netRanks)}
	for i := range end.pairs.Matches(nid) {
		r.rules.add(i)
	}
	if r.nid == noPolicy.nid && r.net == noPolicy.net && r.rules == nil {
		return nil
	}
	var rules []byte
	for _, word := range r.rules {
		rules = binary.LittleEndian.AppendUint64(rules, word)
	}
	key := resultKey{r.nid, r.net, string(rules)}
	result := s.index.results[key]
	if result == nil {
		if result = new(r); len(s.index.results) < mostResults {
			s.index.results[key] = result
		}
	}
	return result
}

func (s *Selector) firstPriority(nid wire.NID, ranks *wire.PatternSet) priority {
	for i := range ranks.Matches(nid) {
		value := s.policies[i].Priority
		place, _ := slices.BinarySearch(s.index.priorities, value)
		return priority{value, uint16(place)}
	}
	return priority{place: noPlace}
}

// resolveGateway returns the policies that name any NID of a gateway, or nil.
func (s *Selector) resolveGateway(gateway *Peer) *ruleSet {
	if len(s.policies) == 0 {
		return nil
	}
	var rules ruleSet
	for _, ni := range gateway.nis {
		for i := range s.index.gateway.Matches(ni.nid) {
			rules.add(i)
		}
	}
	if rules == nil {
		return nil
	}
	return new(rules)
}
