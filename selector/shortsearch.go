package selector

import (
	"math"
	"math/bits"

	"github.com/lnetgo/lnetgo/wire"
)

// On a first attempt, a pair whose ends are both up and at full health beats every other
// pair of the same route. The short search looks only at such pairs, so it has only
// policies and credits to compare. Where it finds a path, the full search finds the same.

// shortSearch reports false if the full search must decide.
func (c *selection) shortSearch(nis []*PeerNI, p *Path) bool {
	r := c.request
	if r.History.count > 0 || r.NUMANode != 0 || r.OnlyVia || c.notes != nil {
		return false
	}
	if c.sources.net = 0; !c.sharesNet(nis) {
		return !r.Dst.Down() && c.shortSearchRoutes(p)
	} else if r.Forward { // F22
		nis = []*PeerNI{r.Dst}
	}
	var pairs pairSet
	if !c.rankPairs(nis, &pairs) || !c.pickFrom(&pairs, nis, nil, p) {
		return false
	}
	p.Dst = p.Next
	return true
}

// sharesNet reports whether an allowed source is on the network of one of nis.
func (c *selection) sharesNet(nis []*PeerNI) bool {
	var set localSet
	if len(nis) == len(c.peer.nis) && len(nis) <= inlineNIs && !c.exact { // This spares the NIs' cache lines.
		for _, net := range c.peer.nets[:len(nis)] {
			set |= c.view.localsOn(net)
		}
	} else {
		for _, ni := range nis {
			set |= c.view.localsOn(ni.nid.Net())
		}
	}
	return set&c.locals != 0
}

func (c *selection) shortSearchRoutes(p *Path) bool {
	r := c.request
	routes := c.view.routesTo(r.Dst.nid.Net())
	var named [1]*PeerNI
	var ranked [4]pairSet // of the first routes; the last is that of any later one
	if via := r.Via; via != nil && via.Peer() != c.peer {
		route := routeThrough(routes, via)
		named[0] = via
		ok := (r.Response || !r.Dst.Avoids(route)) && c.rankPairs(named[:], &ranked[0]) && c.pickFrom(&ranked[0], named[:], route, p)
		p.Dst = r.Dst
		return ok
	}

	// A route's own rank comes before the health of its gateway, so only the first in rank compete.
	const last = len(ranked) - 1
	var best ties
	leastBase := uint64(math.MaxUint64)
	for i, route := range routes {
		base := c.routeRank(route, r.Dst)
		if !route.Alive() || base > leastBase {
			continue
		} else if base < leastBase {
			best.count, leastBase = 0, base
		}
		if pairs := &ranked[min(i, last)]; !c.rankPairs(gatewayNIs(route, &named), pairs) {
			return false
		} else if pairs.locals != 0 {
			best.offer(i, rank{policy: pairs.policy, load: pairs.load})
		}
	}
	if best.count == 0 {
		return false
	}
	i := best.nth(c.pick(best.count))
	nis, pairs := gatewayNIs(routes[i], &named), &ranked[min(i, last)]
	ok := (i < last || c.rankPairs(nis, pairs)) && c.pickFrom(pairs, nis, routes[i], p)
	p.Dst = r.Dst
	return ok
}

// A pairSet has the pairs with one next hop that share the best rank. It is empty if locals is.
type pairSet struct {
	policy, load uint64 // as in a rank
	locals       localSet
	// nexts has the indexes of the next hop's NIs. It is zero if the sources prefer different ones.
	nexts uint64
}

func (s *pairSet) offer(policy, load uint64, locals localSet, nexts uint64) {
	switch {
	case s.locals == 0 || policy < s.policy || policy == s.policy && load < s.load:
		s.policy, s.load, s.locals, s.nexts = policy, load, locals, nexts
	case policy == s.policy && load == s.load:
		if s.locals |= locals; s.nexts != nexts {
			s.nexts = 0
		}
	}
}

// rankPairs reports false if the full search must decide.
func (c *selection) rankPairs(nis []*PeerNI, best *pairSet) bool {
	if best.locals = 0; len(nis) > 64 || nis[0].pid.IsUser() {
		return false
	}
	for i := range c.view.nets {
		net := &c.view.nets[i]
		key, nexts, ok := rankNIs(nis, net.net, nil)
		if !ok {
			return false
		} else if nexts == 0 {
			continue
		}
		sources := &c.sources
		if sources.net != net.net && c.view.hasPolicy {
			c.rankSources(net)
		} else if sources.net != net.net {
			c.rankSourcesByCredits(net)
		}
		policy := key>>keyPeerNet<<shiftPeerNet | key>>keyPeerNI&noPlace<<shiftPeerNI | sources.policy
		if sources.unpaired != 0 {
			best.offer(policy, key&keyLackMask+sources.lack, sources.unpaired, nexts)
		}
		for set := sources.paired; set != 0; set &= set - 1 {
			l := c.view.first(set)
			if key, nexts, ok = rankNIs(nis, net.net, l.resolved().rules); !ok {
				return false
			}
			best.offer(policy, key&keyLackMask+lack(&l.own), l.bit(), nexts)
		}
	}
	return true
}

// A sourceSet has the allowed sources on one network that policies rank first.
type sourceSet struct {
	net    wire.Net
	policy uint64 // their share of rank.policy
	// paired are those that a pairing policy matches. Of the others, unpaired has those
	// that lack the fewest credits.
	paired, unpaired localSet
	lack             uint64
}

// rankSources sets c.sources, which then serves all gateways on that network.
func (c *selection) rankSources(net *localNet) {
	bestPolicy, least := uint64(math.MaxUint64), uint64(math.MaxUint64)
	var paired, unpaired localSet
	for set := net.locals & c.locals; set != 0; set &= set - 1 {
		l := c.view.first(set)
		ranks := l.resolved()
		policy := uint64(ranks.net.place)<<shiftLocalNet | uint64(ranks.nid.place)<<shiftLocalNI
		if l.own.status.Load() != 0 || policy > bestPolicy {
			continue
		} else if policy < bestPolicy {
			bestPolicy, least, paired, unpaired = policy, math.MaxUint64, 0, 0
		}
		if own := lack(&l.own); len(ranks.rules) > 0 {
			paired |= set & -set
		} else { // Credits are unpredictable, so they are compared without branches.
			unpaired, least = unpaired&-bit(own >= least)|set&-set&-bit(own <= least), min(least, own)
		}
	}
	s := &c.sources
	s.net, s.policy, s.paired, s.unpaired, s.lack = net.net, bestPolicy, paired, unpaired, least
}

// rankSourcesByCredits is rankSources for a node with no policy.
func (c *selection) rankSourcesByCredits(net *localNet) {
	least, best := uint64(math.MaxUint64), localSet(0)
	for set := net.locals & c.locals; set != 0; set &= set - 1 {
		if state := &c.view.first(set).own; state.status.Load() == 0 {
			own := lack(state)
			best, least = best&-bit(own >= least)|set&-set&-bit(own <= least), min(least, own)
		}
	}
	s := &c.sources
	s.net, s.policy, s.paired, s.unpaired, s.lack = net.net, 0, 0, best, least
}

// The fields of the key that orders a next hop's NIs. The lowest is the lack of credits.
const (
	keyUnpaired = 39
	keyPeerNI   = keyUnpaired + 1
	keyPeerNet  = keyPeerNI + placeBits
	keyLackMask = 1<<keyUnpaired - 1
)

func lack(st *state) uint64 { return uint64(math.MaxInt32 - int64(st.credits.Load())) }

// rankNIs returns the indexes of the NIs on net that rank first for a source with those
// rules. It fails on one whose only flaw is suspicion, since that differs by source.
func rankNIs(nis []*PeerNI, net wire.Net, rules ruleSet) (bestKey, set uint64, ok bool) {
	bestKey = math.MaxUint64
	for i, ni := range nis {
		status := ni.state.status.Load()
		if status == flagSuspect {
			return 0, 0, false
		} else if status != 0 || ni.nid.Net() != net {
			continue
		}
		ranks := ni.resolved()
		key := uint64(ranks.net.place)<<keyPeerNet | uint64(ranks.nid.place)<<keyPeerNI | bit(!rules.meets(ranks.rules))<<keyUnpaired | lack(ni.state)
		set, bestKey = set&-bit(key >= bestKey)|bit(key <= bestKey)<<(i%64), min(bestKey, key)
	}
	return bestKey, set, true
}

// pickFrom breaks the ties as pickPair does, and fills in p but for its Dst. It reports
// false if there is no pair, or if the next hop has changed since it was ranked.
func (c *selection) pickFrom(pairs *pairSet, nis []*PeerNI, route *Route, p *Path) bool {
	if pairs.locals == 0 {
		return false
	}
	l, nexts := c.view.slots[nthBit(pairs.locals, c.pick(bits.OnesCount64(pairs.locals)))%MaxLocals], pairs.nexts
	if nexts == 0 {
		_, nexts, _ = rankNIs(nis, l.nid.Net(), l.resolved().rules)
	}
	if nexts == 0 {
		return false
	}
	i := nthBit(nexts, c.pick(bits.OnesCount64(nexts)))
	if i >= len(nis) || nis[i].nid.Net() != l.nid.Net() {
		return false
	}
	p.set(l, nis[i], nil, route)
	return true
}
