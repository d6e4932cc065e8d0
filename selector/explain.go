package selector

import (
	"fmt"
	"slices"
	"strings"
)

// Explanation says which path a message would take, and why.
type Explanation struct {
	Path Path
	// Reasons has the rules that narrowed the choice, and then why each other
	// path was not chosen.
	Reasons []string
}

// String returns the path, and under it one reason per line.
func (e Explanation) String() string {
	head := "no path"
	if e.Path.Local != nil {
		head = pairName(e.Path.Local, e.Path.Next)
		if e.Path.Dst != e.Path.Next {
			head += " -> " + e.Path.Dst.nid.String()
		}
	}
	return strings.Join(append([]string{head}, e.Reasons...), "\n  ")
}

func pairName(l *Local, ni *PeerNI) string { return l.nid.String() + " -> " + ni.nid.String() }

// Explain returns what Select would, but does not advance the round robin or
// set a preferred NI. After an error the Explanation still has its Reasons.
func (s *Selector) Explain(r *Request) (Explanation, error) {
	var n notes
	var e Explanation
	c := selection{s: s, request: r, dry: true, notes: &n}
	err := s.run(&c, &e.Path)
	e.Reasons = n.rules
	for _, l := range c.view.locals {
		if !s.Healthy(l) {
			e.Reasons = append(e.Reasons, fmt.Sprintf("local %v is %s", l.nid, describeHealth(&l.NI)))
		}
	}
	for _, route := range c.view.routesTo(r.Dst.nid.Net()) {
		if !route.Alive() {
			e.Reasons = append(e.Reasons, fmt.Sprintf("the route through %v is down", route.spec.Gateway))
		}
	}
	if err != nil {
		return Explanation{Reasons: append(e.Reasons, err.Error())}, err
	}
	if next := e.Path.Next; !s.Healthy(next) {
		e.Reasons = append(e.Reasons, fmt.Sprintf("%v is %s, but gets a first attempt", next.nid, describeHealth(&next.NI)))
	}
	e.Reasons = append(e.Reasons, n.compare(e.Path)...)
	return e, nil
}

func describeHealth(c *NI) string {
	if c.Down() {
		return "down"
	}
	return fmt.Sprintf("unhealthy (health %d)", c.Health())
}

// notes records the course of a selection.
type notes struct {
	rules      []string
	candidates []candidate
}

type candidate struct {
	local *Local
	next  *PeerNI
	route *Route
	rank  rank
}

func (c *selection) note(rule string) {
	if c.notes != nil {
		c.notes.rules = append(c.notes.rules, rule)
	}
}

func (n *notes) find(l *Local, ni *PeerNI, route *Route) int {
	return slices.IndexFunc(n.candidates, func(c candidate) bool { return c.local == l && c.next == ni && c.route == route })
}

func (n *notes) consider(l *Local, ni *PeerNI, route *Route, r rank) {
	if i := n.find(l, ni, route); i >= 0 {
		n.candidates[i].rank = r
	} else {
		n.candidates = append(n.candidates, candidate{l, ni, route, r})
	}
}

// compare says how the winner beat each other candidate.
func (n *notes) compare(p Path) (reasons []string) {
	i := n.find(p.Local, p.Next, p.Route)
	if i < 0 || len(n.candidates) == 1 {
		return []string{"it is the only candidate"}
	}
	winner, equals := n.candidates[i], 1
	for _, loser := range n.candidates {
		if loser.local == winner.local && loser.next == winner.next {
			continue
		}
		if why := n.lostBy(loser, winner); why == "" {
			equals++
		} else {
			reasons = append(reasons, fmt.Sprintf("not %s: %s", pairName(loser.local, loser.next), why))
		}
	}
	if equals > 1 {
		reasons = append(reasons, fmt.Sprintf("round robin among %d equal paths", equals))
	}
	return reasons
}

// lostBy names the most significant difference between two ranks, if there is one.
func (n *notes) lostBy(loser, winner candidate) string {
	a, b := loser.rank, winner.rank
	if loser.local != winner.local || loser.route != winner.route {
		// A pairing counts only against the same source's other peer NIs.
		passedOver := slices.ContainsFunc(n.candidates, func(c candidate) bool {
			return c.local == loser.local && c.route == loser.route && c.rank.load>>shiftUnpaired < a.load>>shiftUnpaired
		})
		a.load = a.load&^(1<<shiftUnpaired) | bit(passedOver)<<shiftUnpaired
		b.load &^= 1 << shiftUnpaired
	}
	for _, criterion := range []struct {
		difference uint64
		why        string
	}{
		{(a.path ^ b.path) >> shiftRemoved, "the peer NI has been removed"},
		{(a.path ^ b.path) >> shiftDown, "the peer NI is down"},
		{(a.path ^ b.path) >> shiftUnhealthy, "it is unhealthy"},
		{(a.path ^ b.path) >> shiftSuspect, "it has gone silent, or its gateway has failed to reach the peer"},
		{(a.path ^ b.path) >> shiftOtherEnd, "a resend changes only the end that failed"},
		{(a.path ^ b.path) >> shiftUsed, "this message has tried it"},
		{(a.path ^ b.path) >> shiftSecondChoice, "the message names another peer NI, or no answer has come through the route yet"},
		{(a.path ^ b.path) >> shiftOtherGateway, "another gateway is preferred"},
		{(a.path ^ b.path) >> shiftRoutePriority, "worse route priority"},
		{(a.path ^ b.path) >> shiftHops, "more hops"},
		{(a.path ^ b.path) >> shiftHealth, fmt.Sprintf("less health (local %d and peer %d, against %d and %d)",
			loser.local.Health(), loser.next.Health(), winner.local.Health(), winner.next.Health())},
		{(a.policy ^ b.policy) >> shiftPeerNet, "a policy ranks the peer's network lower"},
		{(a.policy ^ b.policy) >> shiftLocalNet, "a policy ranks the local network lower"},
		{(a.policy ^ b.policy) >> shiftLocalNI, "a policy ranks the local NI lower"},
		{(a.policy ^ b.policy) >> shiftPeerNI, "a policy ranks the peer NI lower"},
		{(a.policy ^ b.policy) >> shiftDistance, "greater NUMA distance"},
		{(a.load ^ b.load) >> shiftUnpaired, "a policy pairs the source with another peer NI"},
		{(a.load ^ b.load) >> shiftCredits, fmt.Sprintf("fewer credits, by %d",
			winner.local.Credits()+winner.next.Credits()-loser.local.Credits()-loser.next.Credits())},
	} {
		if criterion.difference != 0 {
			return criterion.why
		}
	}
	return ""
}
