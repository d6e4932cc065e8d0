package transport

// Health covers one hop, and a router tells nobody of what it could not pass on. So
// when a routed request is overdue, its destination is pinged through that route and
// through others. A route that gives no answer while another does is avoided for
// that destination, until a later ping through it is answered. For the same reason a
// new route carries pings until it has brought an answer, if another route has.

import (
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/selector"
)

const (
	// routedOverdue is how long a route may go without an answer to a waiting request
	// before it is probed. It doubles with each move of the request.
	routedOverdue = 300 * time.Millisecond
	// probeMargin is how much later than another route's probe a route's own may be
	// answered, beyond twice that one's round trip.
	probeMargin = 150 * time.Millisecond
	// otherRoutesProbed bounds the pings of one round.
	otherRoutesProbed = 2
)

// routeTrials records how the routes to one destination have lately done.
type routeTrials struct {
	trials  []*routeTrial
	probeAt instant // no round of probes starts before it
	gap     time.Duration
	turn    int // where the search for other routes to probe starts
}

type routeTrial struct {
	route      *selector.Route
	answeredAt instant
	avoidAt    instant // when it is avoided unless it answers first, or zero
	avoided    bool
	probing    bool
}

func (n *Node) trialOf(dst *remote, route *selector.Route) *routeTrial {
	if dst.routes == nil {
		dst.routes = &routeTrials{gap: routedOverdue}
	}
	all := dst.routes
	for _, t := range all.trials {
		if t.route == route {
			return t
		}
	}
	current := n.sel.RoutesTo(dst.id.NID.Net())
	all.trials = slices.DeleteFunc(all.trials, func(t *routeTrial) bool { return !slices.Contains(current, t.route) })
	t := &routeTrial{route: route}
	all.trials = append(all.trials, t)
	return t
}

// hasOtherRoutes reports whether the routed request m has a choice of routes.
func (n *Node) hasOtherRoutes(m *message) bool {
	return m.role == roleRequest && !m.request.OnlyVia && len(n.sel.RoutesTo(m.path.Dst.NID().Net())) > 1
}

// routedRequestEnded credits the route of a request that has succeeded. Traffic also
// drives the probes of avoided routes, so that an idle destination gets none.
func (n *Node) routedRequestEnded(m *message) {
	if !n.hasOtherRoutes(m) {
		return
	}
	dst := n.remoteOf(m.path.Dst)
	own := n.trialOf(dst, m.path.Route)
	if m.wantAnswer && !m.resent { // the answer to a resent request may be that of an earlier attempt
		n.routeAnswered(dst, own)
	}
	n.proveRoutes(dst)
	all := dst.routes
	if n.clock.now < all.probeAt {
		return
	}
	if !slices.ContainsFunc(all.trials, func(t *routeTrial) bool { return t.avoided }) {
		all.gap = routedOverdue
		return
	}
	all.startRound(n.clock.now)
	for _, t := range all.trials {
		if t.avoided && t.route.Alive() {
			n.probeRoute(dst, t, nil)
		}
	}
}

// proveRoutes pings dst through the live routes that have yet to bring any answer.
func (n *Node) proveRoutes(dst *remote) {
	for _, route := range n.sel.RoutesTo(dst.id.NID.Net()) {
		if route.Proven() || !route.Alive() {
			continue
		}
		if g := n.gateways[route.Spec().Gateway]; n.clock.now >= g.proveAt[route] {
			g.proveAt[route] = n.clock.now + longestProbeGap
			n.probeRoute(dst, n.trialOf(dst, route), nil)
		}
	}
}

func (all *routeTrials) startRound(now instant) {
	all.probeAt, all.gap = now+all.gap, min(2*all.gap, longestProbeGap)
}

func (n *Node) routeAnswered(dst *remote, t *routeTrial) {
	t.answeredAt, t.avoidAt = n.clock.now, 0
	t.route.SetProven()
	if t.avoided {
		t.avoided = false
		dst.publishAvoided()
	}
}

func (p *remote) publishAvoided() {
	var routes []*selector.Route
	for _, t := range p.routes.trials {
		if t.avoided {
			routes = append(routes, t.route)
		}
	}
	p.cell.SetAvoided(routes)
}

// detourIfLost looks at a routed message on each tick. It reports whether the message
// may have moved or ended.
func (n *Node) detourIfLost(m *message, now instant) bool {
	overdue := routedOverdue << min(m.moves, 8)
	if now-m.seenAt < overdue || m.state == parked && m.parkedOn != m.hop.discovery || !n.hasOtherRoutes(m) {
		return false
	}
	dst := n.remoteOf(m.path.Dst)
	t := n.trialOf(dst, m.path.Route)
	switch {
	case now-t.answeredAt < overdue:
	case t.avoidAt != 0 && now >= t.avoidAt:
		n.avoidRoute(dst, t)
		return true
	case t.avoidAt == 0 && now >= dst.routes.probeAt:
		n.compareRoutes(dst, t)
		return true
	}
	return false
}

// compareRoutes probes a doubtful route and some others.
func (n *Node) compareRoutes(dst *remote, doubtful *routeTrial) {
	all, routes := dst.routes, n.sel.RoutesTo(dst.id.NID.Net())
	all.startRound(n.clock.now)
	var others []*routeTrial
	for tried := 0; tried < len(routes) && len(others) < otherRoutesProbed; tried++ {
		all.turn++
		if route := routes[all.turn%len(routes)]; route != doubtful.route && route.Alive() {
			others = append(others, n.trialOf(dst, route))
		}
	}
	if len(others) == 0 {
		return
	}
	n.probeRoute(dst, doubtful, nil)
	for _, t := range others {
		n.probeRoute(dst, t, doubtful)
	}
}

// probeRoute pings dst through t's gateway. An answer sets the time by which the
// doubtful route, if one is given, must have answered too.
func (n *Node) probeRoute(dst *remote, t, doubtful *routeTrial) {
	if t.probing {
		return
	}
	ping := pingRequest(dst.id)
	ping.Via, ping.onlyVia = t.route.Spec().Gateway, true
	ping.OnlyTarget, ping.NoResend, ping.Timeout = true, true, longestProbeGap
	started := n.clock.now
	t.probing = true
	n.sendPing(ping, purposeProbe, func(_ PingResult, err error) {
		if t.probing = false; err != nil {
			return
		}
		n.routeAnswered(dst, t)
		if now := n.clock.now; doubtful != nil && doubtful.answeredAt < started && doubtful.avoidAt == 0 {
			doubtful.avoidAt = now + probeMargin + min(2*(now-started), probeTimeout)
		}
	})
}

// avoidRoute takes dst's requests off a route, as far as that is safe.
func (n *Node) avoidRoute(dst *remote, t *routeTrial) {
	if !t.avoided {
		n.warn("a gateway does not lead to a peer that another gateway reaches", "gateway", t.route.Spec().Gateway, "peer", dst.id)
	}
	t.avoided, t.avoidAt = true, 0
	dst.publishAvoided()
	onRoute := func(m *message) bool { return m.path.Route == t.route && m.path.Dst == dst.cell && n.hasOtherRoutes(m) }
	for m := range n.messages.All() {
		switch {
		case !onRoute(m):
		case m.state == parked && m.parkedOn == m.hop.discovery && n.canMove(m):
			n.withdraw(m)
			n.move(m)
		case m.purpose == purposePing && m.oneAttempt: // the target is not to blame, so the ping gets its attempt back
			m.oneAttempt, m.retries = false, 0
		}
	}
	n.evacuate(onRoute)
}
