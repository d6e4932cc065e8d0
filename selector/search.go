package selector

import "github.com/lnetgo/lnetgo/wire"

// search finds the best path from c.locals. A shared network beats every route.
func (c *selection) search(p *Path) error {
	r := c.request
	named := [1]*PeerNI{r.Dst}
	nis := c.peer.nis
	if c.exact {
		nis = named[:]
	}
	if c.shortSearch(nis, p) {
		return nil
	}
	direct := hop{}
	if r.Forward {
		direct.wanted = r.Dst // F22
	}
	var best ties
	err := c.rankLocals(nis, &direct, &best)
	if err == nil && c.pickPair(nis, &direct, &best, p) {
		p.Dst = p.Next
		return nil
	}
	if err == nil {
		return c.search(p) // The winner failed after it was ranked.
	}
	if c.sharesLiveNet(nis) { // Health does not matter here, since a router cannot report a dead peer.
		return err
	}

	// S42: the destination's NIs are not ranked. Others than the named one serve
	// only when that is down or cannot be reached.
	for _, down := range [...]bool{false, true} {
		if r.Dst.Down() == down && (!r.Dst.Removed() || c.exact) {
			if err = closerError(err, c.searchRoutes(r.Dst, p)); err == nil {
				return nil
			}
		}
		for _, dst := range nis {
			if dst.Down() == down && (dst != r.Dst || dst.Removed()) {
				if err = closerError(err, c.searchRoutes(dst, p)); err == nil {
					return nil
				}
			}
		}
	}
	return err
}

// sharesLiveNet reports whether an allowed source that is not down is on the
// network of one of nis.
func (c *selection) sharesLiveNet(nis []*PeerNI) bool {
	for _, ni := range nis {
		for set := c.view.localsOn(ni.nid.Net()) & c.locals; set != 0; set &= set - 1 {
			if !c.view.first(set).Down() {
				return true
			}
		}
	}
	return false
}

// closerError returns the outcome of two searches: success if the second had it, and
// otherwise the error of the one that came closer to a path.
func closerError(first, second error) error {
	if second == nil || first == ErrNoRoute || second == ErrPeerUnhealthy {
		return second
	}
	return first
}

// A hop has what is known of a next hop before its interfaces are compared.
type hop struct {
	route  *Route
	base   uint64  // the route's share of rank.path
	wanted *PeerNI // preferred to the hop's other NIs, or nil
}

func (c *selection) searchRoutes(dst *PeerNI, p *Path) error {
	routes := c.view.routesTo(dst.nid.Net())
	var named [1]*PeerNI
	var best, locals ties
	err := ErrNoRoute
	for i, route := range routes {
		if !route.Alive() || c.request.OnlyVia {
			continue
		}
		nis, h := c.gateway(route, dst, &named)
		if e := c.rankLocals(nis, &h, &locals); e != nil {
			err = closerError(err, e)
		} else {
			best.offer(i, locals.rank)
		}
	}

	// Via wins unless a route has a gateway in a better state.
	if via := c.request.Via; via != nil && (via.Peer() != c.peer || c.request.OnlyVia) {
		named[0] = via
		h := hop{route: routeThrough(routes, via)}
		if c.request.OnlyVia && h.route != nil && !h.route.Alive() {
			return ErrNoRoute
		}
		h.base = bit(!c.request.Response && dst.Avoids(h.route)) << shiftSuspect
		nis := named[:]
		if peer := via.Peer(); c.request.OnlyVia && peer.multiRail {
			nis = peer.nis
		}
		var own ties
		if e := c.rankLocals(nis, &h, &own); e != nil {
			err = closerError(err, e)
		} else if (best.count == 0 || own.rank.path>>shiftUsed <= best.rank.path>>shiftUsed) && c.pickPair(nis, &h, &own, p) {
			c.note("the gateway was asked for")
			p.Dst = dst
			return nil
		}
	}
	if best.count == 0 {
		return err
	}
	route := routes[best.nth(c.pick(best.count))]
	nis, h := c.gateway(route, dst, &named)
	if len(routes) > 1 && c.rankLocals(nis, &h, &locals) != nil || !c.pickPair(nis, &h, &locals, p) {
		return c.searchRoutes(dst, p) // The winner failed after it was ranked.
	}
	p.Dst = dst
	return nil
}

// routeThrough returns the last of the routes whose gateway has that NI, or nil.
func routeThrough(routes []*Route, via *PeerNI) (found *Route) {
	for _, route := range routes {
		if route.gateway.Load().Peer() == via.Peer() {
			found = route
		}
	}
	return found
}

func (c *selection) gateway(route *Route, dst *PeerNI, named *[1]*PeerNI) ([]*PeerNI, hop) {
	return gatewayNIs(route, named), hop{route: route, base: c.routeRank(route, dst)}
}

// routeRank returns the route's share of rank.path.
func (c *selection) routeRank(route *Route, dst *PeerNI) uint64 {
	base := uint64(route.spec.Priority)<<shiftRoutePriority | uint64(max(route.spec.Hops, 1))<<shiftHops
	if rules := route.rules.Load(); rules == nil || !rules.meets(dst.resolved().rules) {
		base |= 1 << shiftOtherGateway
	}
	return base | bit(dst.Avoids(route))<<shiftSuspect | bit(!route.Proven() && !c.request.Forward)<<shiftSecondChoice
}

// gatewayNIs returns the NIs that a route may use, in named if there is just one.
func gatewayNIs(route *Route, named *[1]*PeerNI) []*PeerNI {
	named[0] = route.gateway.Load()
	if peer := named[0].Peer(); peer.multiRail {
		return peer.nis
	}
	return named[:]
}

// rankLocals stores in best the sources whose best pair with one of nis ranks
// first (S41).
func (c *selection) rankLocals(nis []*PeerNI, h *hop, best *ties) error {
	best.count = 0
	// Most sources on a network rank its peer NIs alike. The special ones are ranked apart.
	var reaching, special localSet
	if c.request.History.count > 0 || c.notes != nil || nis[0].pid.IsUser() {
		special = c.view.all
	}
	for _, ni := range nis {
		reaching |= c.view.localsOn(ni.nid.Net())
		special |= ni.suspectBy.Load()
	}
	if reaching &= c.locals; reaching == 0 {
		return ErrNoRoute
	}
	if connected := c.connected(nis); connected != 0 {
		reaching &= connected
	}
	history := &c.request.History
	err := ErrNoHealthyLocal
	var next ties
	var rankedFor wire.Net // the network whose common ranking is in next
	for ; reaching != 0; reaching &= reaching - 1 {
		l := c.view.first(reaching)
		if l.Down() || l.Health() < c.leastHealth { // S26
			continue
		}
		if !c.fixed && history.afterLocalFailure() && l == history.local { // S24
			continue
		}
		err = ErrPeerUnhealthy
		if special&l.bit() != 0 || len(l.resolved().rules) > 0 || !c.s.healthy(l.own.status.Load()) {
			rankedFor = 0
			c.rankNext(l, nis, h, &next)
		} else if rankedFor != l.nid.Net() {
			rankedFor = l.nid.Net()
			c.rankNext(l, nis, h, &next)
		}
		if next.count > 0 {
			rank := c.withLocal(next.rank, l)
			rank.load &^= 1 << shiftUnpaired // A pairing ranks a source's peer NIs, not the source.
			best.offer(int(l.slot), rank)
		}
	}
	if best.count == 0 {
		return err
	}
	return nil
}

// connected returns the allowed sources that have heard from a peer that cannot
// be dialled. It is empty for any other peer.
func (c *selection) connected(nis []*PeerNI) (set localSet) {
	if nis[0].pid.IsUser() {
		for _, ni := range nis {
			set |= ni.heardBy.Load() & c.view.localsOn(ni.nid.Net())
		}
	}
	return set & c.locals
}

// rankNext stores in best the indexes of the NIs that rank first for l.
func (c *selection) rankNext(l *Local, nis []*PeerNI, h *hop, best *ties) {
	best.count = 0
	connectedOnly := c.connected(nis)&l.bit() != 0
	history := &c.request.History
	base := rank{path: h.base | bit(!c.s.healthy(l.own.status.Load()))<<shiftUnhealthy}
	for i, ni := range nis {
		if ni.nid.Net() != l.nid.Net() || l == c.excludedLocal && ni == c.excludedNext {
			continue
		}
		status := ni.state.status.Load()
		if history.resend && !c.s.healthy(status) { // S10, S18, S33
			continue
		}
		if connectedOnly && ni.heardBy.Load()&l.bit() == 0 {
			continue
		}
		rank := c.rankPair(base, l, ni, status, h)
		best.offer(i, rank)
		if c.notes != nil {
			c.notes.consider(l, ni, h.route, c.withLocal(rank, l))
		}
	}
}

// pickPair breaks the ties among sources and then among nis, and fills in p but
// for its Dst. It reports false if the source has lost its last peer NI since it
// was ranked.
func (c *selection) pickPair(nis []*PeerNI, h *hop, locals *ties, p *Path) bool {
	l := c.view.slots[locals.nth(c.pick(locals.count))]
	ni := nis[0]
	if len(nis) > 1 {
		var best ties
		if c.rankNext(l, nis, h, &best); best.count == 0 {
			return false
		}
		ni = nis[best.nth(c.pick(best.count))]
	}
	p.set(l, ni, nil, h.route)
	return true
}

// pick chooses one of n equals by round robin. One turn of the destination's
// counter serves all the choices of a selection.
func (c *selection) pick(n int) int {
	if n == 1 {
		return 0
	}
	if !c.hasTurn {
		c.hasTurn = true
		if c.dry {
			c.turn = c.peer.turn.Load()
		} else {
			c.turn = c.peer.turn.Add(1) - 1
		}
	}
	var i int
	i, c.turn = splitTurn(c.turn, n)
	return i
}
