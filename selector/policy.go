package selector

import (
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

func (p Policy) samePatterns(q Policy) bool {
	return p.Src.String() == q.Src.String() && p.Dst.String() == q.Dst.String() && p.Router.String() == q.Router.String()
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
func (s *Selector) AddPolicy(p Policy, index int) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	err := p.check()
	switch same := slices.IndexFunc(s.policies, p.samePatterns); {
	case err != nil:
	case index < -1:
		err = fmt.Errorf("index %d is negative", index)
	case same >= 0 && s.policies[same].Priority == p.Priority:
		err = ErrExists
	case same >= 0:
		s.policies[same] = p
	case len(s.policies) == maxPolicies:
		err = fmt.Errorf("a node has at most %d", maxPolicies)
	case index == -1 || index > len(s.policies):
		s.policies = append(s.policies, p)
	default:
		s.policies = slices.Insert(s.policies, index, p)
	}
	if err != nil {
		return fmt.Errorf("policy: %w", err)
	}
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

func (s *Selector) applyPolicies() {
	s.order = s.order[:0]
	for _, p := range s.policies {
		s.order = append(s.order, p.Priority)
	}
	slices.Sort(s.order)
	s.order = slices.Compact(s.order)

	v := s.view.Load()
	for _, l := range v.locals {
		l.policy.Store(s.resolve(l.nid, true))
	}
	for ni := range s.table.all {
		ni.policy.Store(s.resolve(ni.nid, false))
	}
	s.refreshRoutes()
	s.publishView(v.locals, v.routes)
}

// resolve returns nil if no policy matches the interface.
func (s *Selector) resolve(nid wire.NID, local bool) *resolved {
	var r *resolved
	for i, p := range slices.Backward(s.policies) {
		pattern := p.Dst
		if local {
			pattern = p.Src
		}
		if !pattern.MatchNID(nid) {
			continue
		}
		if r == nil {
			r = new(noPolicy)
		}
		place, _ := slices.BinarySearch(s.order, p.Priority)
		switch {
		case !p.ranks():
			r.rules.add(i)
		case pattern.NetOnly():
			r.net = priority{p.Priority, uint16(place)}
		default:
			r.nid = priority{p.Priority, uint16(place)}
		}
	}
	return r
}

// resolveGateway returns the policies that name any NID of a gateway, or nil.
func (s *Selector) resolveGateway(gateway *Peer) *ruleSet {
	var rules *ruleSet
	for i, p := range s.policies {
		if slices.ContainsFunc(gateway.nis, func(ni *PeerNI) bool { return p.Router.MatchNID(ni.nid) }) {
			if rules == nil {
				rules = new(ruleSet)
			}
			rules.add(i)
		}
	}
	return rules
}
