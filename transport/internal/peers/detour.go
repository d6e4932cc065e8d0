package peers

// Health covers one hop, and a router tells nobody of what it could not pass on. So when
// a routed request is overdue, its destination is pinged through that route and through
// others. A route that gives no answer while another does is avoided for that destination,
// until a later ping through it is answered. For the same reason a new route carries pings
// until it has brought an answer, if another route has.

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/transport/internal/wheel"
)

const (
	// RoutedOverdue is how long a route may go without an answer to a waiting request
	// before it is probed.
	RoutedOverdue = 300 * time.Millisecond
	// probeMargin is how much later than another route's probe a route's own may be
	// answered, beyond twice that one's round trip.
	probeMargin = 150 * time.Millisecond
	// otherRoutesProbed bounds the pings of one round.
	otherRoutesProbed = 2
)

// routeTrials records how the routes to one destination have lately done.
type routeTrials struct {
	trials  atomic.Pointer[[]*routeTrial]
	probeAt time.Duration // no round of probes starts before it
	gap     time.Duration
	turn    int // where the search for other routes to probe starts
}

type routeTrial struct {
	dst        *Remote
	route      *selector.Route
	answeredAt stamp
	workedAt   stamp         // the latest RouteWorked
	version    atomic.Uint32 // of the routes, at that time

	avoidAt time.Duration // when it is avoided unless it answers first, or zero
	avoided bool
	probing bool
	timer   wheel.Timer[routeTrial]
}

func (p *Remote) trials() []*routeTrial {
	if all := p.routes.Load(); all != nil {
		return *all.trials.Load()
	}
	return nil
}

func (p *Remote) findTrial(route *selector.Route) *routeTrial {
	for _, trial := range p.trials() {
		if trial.route == route {
			return trial
		}
	}
	return nil
}

func (t *Table) trialOf(dst *Remote, route *selector.Route) *routeTrial {
	if trial := dst.findTrial(route); trial != nil {
		return trial
	}
	current := t.Selector.RoutesTo(dst.ID.NID.Net())
	trials := slices.DeleteFunc(slices.Clone(dst.trials()), func(old *routeTrial) bool { return !slices.Contains(current, old.route) })
	trial, all := &routeTrial{dst: dst, route: route}, dst.routes.Load()
	if all == nil {
		all = &routeTrials{gap: RoutedOverdue}
	}
	all.trials.Store(new(append(trials, trial)))
	dst.routes.Store(all)
	return trial
}

// WorkedAsUsual reports whether RouteWorked would change nothing, as is the case for all
// but the first success of a tick. It needs no lock.
func (t *Table) WorkedAsUsual(path *selector.Path, answered bool, now time.Duration) bool {
	trial := RemoteOf(path.Dst).findTrial(path.Route)
	return trial != nil && trial.workedAt.get() == now && (!answered || trial.answeredAt.get() == now) &&
		trial.version.Load() == t.routing.Load().version.Load()
}

// RouteWorked credits the route of a request that has succeeded, to a destination that has
// other routes. Traffic also drives the probes of avoided routes, so that an idle
// destination gets none.
func (t *Table) RouteWorked(path *selector.Path, answered bool) {
	dst, now := RemoteOf(path.Dst), t.host.Now()
	own := t.trialOf(dst, path.Route)
	own.workedAt.set(now)
	own.version.Store(t.routing.Load().version.Load())
	if answered {
		t.routeAnswered(own)
	}
	t.proveRoutes(dst)
	all := dst.routes.Load()
	if now < all.probeAt {
		return
	}
	if !slices.ContainsFunc(dst.trials(), func(trial *routeTrial) bool { return trial.avoided }) {
		all.gap = RoutedOverdue
		return
	}
	all.startRound(now)
	for _, trial := range dst.trials() {
		if trial.avoided && trial.route.Alive() {
			t.probeRoute(trial, nil)
		}
	}
}

// proveRoutes pings dst through the live routes that have yet to bring any answer.
func (t *Table) proveRoutes(dst *Remote) {
	for _, route := range t.Selector.RoutesTo(dst.ID.NID.Net()) {
		if route.Proven() || !route.Alive() || dst.Cell.Avoids(route) {
			continue
		}
		if g, now := t.gatewayAt(route.Spec().Gateway), t.host.Now(); now >= g.proveAt[route] {
			if g.proveAt == nil {
				g.proveAt = make(map[*selector.Route]time.Duration)
			}
			g.proveAt[route] = now + longestProbeGap
			t.probeRoute(t.trialOf(dst, route), nil)
		}
	}
}

func (all *routeTrials) startRound(now time.Duration) {
	all.probeAt, all.gap = now+all.gap, min(2*all.gap, longestProbeGap)
}

func (t *Table) routeAnswered(trial *routeTrial) {
	trial.answeredAt.set(t.host.Now())
	trial.avoidAt = 0
	t.routing.Load().avoidances.Stop(&trial.timer)
	trial.route.SetProven(true)
	if trial.avoided {
		trial.avoided = false
		trial.dst.publishAvoided()
	}
}

func (p *Remote) publishAvoided() {
	var routes []*selector.Route
	for _, trial := range p.trials() {
		if trial.avoided {
			routes = append(routes, trial.route)
		}
	}
	p.Cell.SetAvoided(routes)
}

// RequestOverdue probes the route of a request that has waited so long, and others, unless
// the route has lately answered. It returns when to look at the request again.
func (t *Table) RequestOverdue(path selector.Path, overdue time.Duration) time.Duration {
	dst, now := RemoteOf(path.Dst), t.host.Now()
	trial := t.trialOf(dst, path.Route)
	all := dst.routes.Load()
	if quietUntil := trial.answeredAt.get() + overdue; now < quietUntil {
		return quietUntil
	}
	if trial.avoidAt == 0 && now >= all.probeAt {
		t.compareRoutes(trial)
	}
	return max(all.probeAt, trial.avoidAt)
}

// compareRoutes probes a doubtful route and some others.
func (t *Table) compareRoutes(doubtful *routeTrial) {
	dst := doubtful.dst
	all, routes := dst.routes.Load(), t.Selector.RoutesTo(dst.ID.NID.Net())
	all.startRound(t.host.Now())
	var others []*routeTrial
	for tried := 0; tried < len(routes) && len(others) < otherRoutesProbed; tried++ {
		all.turn++
		if route := routes[all.turn%len(routes)]; route != doubtful.route && route.Alive() {
			others = append(others, t.trialOf(dst, route))
		}
	}
	if len(others) == 0 {
		return
	}
	t.probeRoute(doubtful, nil)
	for _, trial := range others {
		t.probeRoute(trial, doubtful)
	}
}

// probeRoute pings a destination through one gateway. An answer sets the time by which
// the doubtful route, if one is given, must have answered too.
func (t *Table) probeRoute(trial, doubtful *routeTrial) {
	if trial.probing {
		return
	}
	ping := Request{Target: trial.dst.ID, Via: trial.route.Spec().Gateway, OnlyTarget: true, Probe: true, Timeout: longestProbeGap}
	started := t.host.Now()
	trial.probing = true
	t.host.Ping(ping, func(_ Answer, err error) {
		if trial.probing = false; err != nil {
			return
		}
		t.routeAnswered(trial)
		if now := t.host.Now(); doubtful != nil && doubtful.answeredAt.get() < started && doubtful.avoidAt == 0 {
			doubtful.avoidAt = now + probeMargin + min(2*(now-started), probeTimeout)
			t.routing.Load().avoidances.At(&doubtful.timer, doubtful, doubtful.avoidAt)
		}
	})
}

// avoidRoutes takes requests off the routes that have not answered in time. Many
// destinations can lose a route together, and its messages are then visited only once.
func (t *Table) avoidRoutes(r *routing, now time.Duration) {
	var routes []*selector.Route
	r.avoidances.Expire(now, func(trial *routeTrial) *wheel.Timer[routeTrial] { return &trial.timer }, func(trial *routeTrial) {
		if now < trial.avoidAt {
			r.avoidances.At(&trial.timer, trial, trial.avoidAt)
			return
		}
		if !trial.avoided {
			t.host.Warn("a gateway does not lead to a peer that another gateway reaches", "gateway", trial.route.Spec().Gateway, "peer", trial.dst.ID)
			trial.route.SetProven(false) // other destinations need not each lose messages to find that out
			r.version.Add(1)
		}
		trial.avoided, trial.avoidAt = true, 0
		trial.dst.publishAvoided()
		if !slices.Contains(routes, trial.route) {
			routes = append(routes, trial.route)
		}
	})
	for _, route := range routes {
		t.host.RouteAvoided(route)
	}
}
