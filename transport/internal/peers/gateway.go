package peers

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/internal/list"
	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/transport/internal/wheel"
	"github.com/lnetgo/lnetgo/wire"
)

const (
	// recheckAfter bounds the wait before a gateway with a dead route is tried again.
	recheckAfter = 5 * time.Second
	// MaxChecks bounds the gateway checks that are under way.
	MaxChecks = 256
)

// routing is the state of a node that has had a route.
type routing struct {
	gateways    map[wire.NID]*gateway
	gatewayNIDs map[wire.NID]int // how many gateways list each
	checks      wheel.Wheel[gateway]
	overdue     list.List[gateway] // they wait for another's check to end
	checking    int
	avoidances  wheel.Wheel[routeTrial]

	unreachable atomic.Int32  // gateways
	version     atomic.Uint32 // changes when a route is added or comes back
	// removed lists, by remote network, the gateways whose route to it was removed.
	removed atomic.Pointer[map[wire.Net][]wire.NID]
}

// A gateway is checked by discovery, which also tells a kernel router that this network
// is alive.
type gateway struct {
	nid       wire.NID
	checkAt   time.Duration
	checking  bool
	reachable bool
	excused   int                               // checks in a row that failed on a silent path, and were repeated from another NI
	nids      []wire.NID                        // those that it last listed; nil until it has answered
	trouble   map[*selector.Route]error         // why each dead route is so
	proveAt   map[*selector.Route]time.Duration // when a route that is not proven may next be probed

	timer wheel.Timer[gateway]
	link  list.Link[gateway]
}

// AddRoutes adds all the routes or none. Each counts as alive until its gateway's first
// check ends.
func (t *Table) AddRoutes(routes []selector.RouteSpec) error {
	if _, err := t.Selector.AddRoutes(routes); err != nil || len(routes) == 0 {
		return err
	}
	r := t.routing.Load()
	if r == nil {
		r = &routing{gateways: make(map[wire.NID]*gateway), gatewayNIDs: make(map[wire.NID]int)}
		t.routing.Store(r)
	}
	r.version.Add(1)
	for _, route := range routes {
		g := r.gateways[route.Gateway]
		if g == nil {
			g = &gateway{nid: route.Gateway, reachable: true, checkAt: wheel.Never}
			r.gateways[g.nid] = g
			p := t.at(g.nid)
			t.chargePeer(p.Cell.Peer())
			p.Address.enlarge()
		}
		r.setRemoved(route.Net, g.nid, false)
		t.checkBy(g, 0)
	}
	t.tendRoutes(t.host.Now())
	return nil
}

// RemoveRoute removes the route to net through a gateway, and reports whether there was one.
func (t *Table) RemoveRoute(net wire.Net, nid wire.NID) bool {
	through := t.Selector.RoutesThrough(nid)
	i := slices.IndexFunc(through, func(r *selector.Route) bool { return r.Spec().Net == net })
	if i < 0 {
		return false
	}
	r := t.routing.Load()
	g := r.gateways[nid]
	t.Selector.RemoveRoute(through[i])
	delete(g.trouble, through[i])
	delete(g.proveAt, through[i])
	if len(through) == 1 {
		delete(r.gateways, nid)
		r.checks.Stop(&g.timer)
		r.setReachable(g, true)
		t.setGatewayNIDs(g, nil)
	}
	r.setRemoved(net, nid, true)
	return true
}

func (r *routing) removedTo(net wire.Net) []wire.NID {
	if removed := r.removed.Load(); removed != nil {
		return (*removed)[net]
	}
	return nil
}

func (r *routing) setRemoved(net wire.Net, gateway wire.NID, removed bool) {
	gateways := r.removedTo(net)
	if slices.Contains(gateways, gateway) == removed {
		return
	}
	next := make(map[wire.Net][]wire.NID)
	if old := r.removed.Load(); old != nil {
		maps.Copy(next, *old)
	}
	if next[net] = slices.DeleteFunc(slices.Clone(gateways), func(nid wire.NID) bool { return nid == gateway }); removed {
		next[net] = append(next[net], gateway)
	}
	r.removed.Store(&next)
}

// ViaRemovedRoute reports whether a request prefers a gateway whose route has been removed,
// so that a remaining route should be tried first. A peer that cannot be dialled is the
// exception, since no other router may have a connection to it. It needs no lock.
func (t *Table) ViaRemovedRoute(request *selector.Request) bool {
	r := t.routing.Load()
	if request.Via == nil || r == nil || request.OnlyVia || request.Dst.ID().PID.IsUser() {
		return false
	}
	via, net := RemoteOf(request.Via), request.Dst.NID().Net()
	return slices.ContainsFunc(r.removedTo(net), via.Owns) && !t.IsGatewayTo(via, net)
}

// CanReach reports whether a local network or a route, alive or not, leads to net. It
// needs no lock.
func (t *Table) CanReach(net wire.Net) bool {
	return t.Selector.HasNet(net) || len(t.Selector.RoutesTo(net)) > 0
}

// IsGatewayTo reports whether a route to net goes through p's node. It needs no lock.
func (t *Table) IsGatewayTo(p *Remote, net wire.Net) bool {
	return slices.ContainsFunc(t.Selector.RoutesTo(net), func(r *selector.Route) bool { return p.Owns(r.Spec().Gateway) })
}

// HasHadRoute reports whether any message can have a route.
func (t *Table) HasHadRoute() bool { return t.routing.Load() != nil }

func (t *Table) hasUnreachableGateway() bool {
	r := t.routing.Load()
	return r != nil && r.unreachable.Load() > 0
}

func (t *Table) gatewayAt(nid wire.NID) *gateway {
	if r := t.routing.Load(); r != nil {
		return r.gateways[nid]
	}
	return nil
}

// gatewayOf returns the gateway that is p's node, or nil.
func (t *Table) gatewayOf(p *Remote) *gateway {
	if t.routing.Load() == nil || p.ID.PID.IsUser() {
		return nil
	}
	if g := t.gatewayAt(p.ID.NID); g != nil {
		return g
	}
	for _, ni := range p.Cell.Peer().NIs() {
		if g := t.gatewayAt(ni.NID()); g != nil {
			return g
		}
	}
	return nil
}

// MayLoop reports whether a routed path needs AvoidGatewayLoop. It needs no lock.
func MayLoop(path *selector.Path) bool {
	return RemoteOf(path.Dst).gatewayNID.Load() || RemoteOf(path.Next).unchecked.Load()
}

// AvoidGatewayLoop keeps a routed message from asking a gateway to forward it to one of its
// own NIDs: a router logs that as an error and closes the connection. The path is changed
// to end at the near NID. The result says that the gateway's NIDs are still being learned.
func (t *Table) AvoidGatewayLoop(path *selector.Path) (learning bool) {
	hop := RemoteOf(path.Next)
	g := t.gatewayOf(hop)
	if g != nil && slices.Contains(g.nids, path.Dst.NID()) {
		path.Dst, path.Route = path.Next, nil
	}
	return g != nil && g.nids == nil && hop.Discovery != nil
}

// checkBy brings a gateway's next check forward to when.
func (t *Table) checkBy(g *gateway, when time.Duration) {
	if when < g.checkAt && !g.checking {
		t.host.Now() // so that a tick follows
		g.checkAt = when
		t.routing.Load().checks.At(&g.timer, g, when)
	}
}

// tendRoutes starts the gateway checks that are due, and leaves the routes that have
// failed a trial.
func (t *Table) tendRoutes(now time.Duration) {
	r := t.routing.Load()
	if r == nil {
		return
	}
	r.checks.Expire(now, func(g *gateway) *wheel.Timer[gateway] { return &g.timer }, func(g *gateway) {
		if now < g.checkAt {
			r.checks.At(&g.timer, g, g.checkAt)
			return
		}
		g.checking = true
		r.overdue.PushBack(&g.link, g)
	})
	for r.checking < MaxChecks && r.overdue.Len() > 0 {
		if g := r.overdue.Pop(); r.gateways[g.nid] == g {
			t.check(r, g)
			t.host.Yield()
		}
	}
	t.avoidRoutes(r, now)
}

func (t *Table) check(r *routing, g *gateway) {
	p, linkLosses := t.at(g.nid), t.linkLosses // the selector keeps a gateway's record
	p.Rank()
	p.unchecked.Store(g.nids == nil)
	r.checking++
	t.Discover(p, nil, t.config.RouterPingTimeout, func(answer Answer, err error) {
		now := t.host.Now()
		p.unchecked.Store(false)
		r.checking--
		g.checking, g.checkAt = false, wheel.Never
		switch {
		case r.gateways[g.nid] != g: // it was removed during its check
			return
		case err != nil && (t.linkLosses != linkLosses || t.host.Classify(err).Local): // it says nothing of the gateway
			t.checkBy(g, now+probeTimeout)
			return
		case err != nil && t.mayBeSilentSource(p) && g.excused < len(t.Selector.Locals())-1:
			g.excused++
			t.checkBy(g, 0)
			return
		}
		g.excused = 0
		t.judgeRoutes(g, &answer.Info, err)
		if err == nil {
			t.greetOnEachNet(g)
		}
		if interval := t.config.RouterCheckInterval; interval != 0 {
			t.checkBy(g, now+interval)
		}
		if len(g.trouble) > 0 {
			t.checkBy(g, now+recheckAfter)
		}
	})
}

// mayBeSilentSource reports whether a client's check, which keeps to one local NI, may have
// failed for that NI's silence: its gateway is silent from some NIs but not from all.
func (t *Table) mayBeSilentSource(p *Remote) bool {
	silent, untried := false, false
	for _, local := range t.Selector.Locals() {
		if local.NID().Net() == p.ID.NID.Net() && !local.Down() {
			suspect := t.Selector.Suspect(local, p.Cell)
			silent, untried = silent || suspect, untried || !suspect
		}
	}
	return !t.config.Discoverable && silent && untried
}

// greetOnEachNet pings a Multi-Rail gateway on every network that it shares with this
// node, since a router declares a network down when nothing comes from it.
func (t *Table) greetOnEachNet(g *gateway) {
	p := t.at(g.nid)
	if known := p.known.Load(); known == nil || known.oneSource.Load() || !p.Cell.Peer().MultiRail() {
		return
	}
	best := make(map[wire.Net]*selector.PeerNI)
	for _, ni := range p.Cell.Peer().NIs() {
		if net := ni.NID().Net(); t.Selector.HasNet(net) && (best[net] == nil || ni.Health() > best[net].Health()) {
			best[net] = ni
		}
	}
	if len(best) < 2 { // the check itself has done it
		return
	}
	for _, ni := range best {
		t.host.Ping(Request{Target: ni.ID(), OnlyTarget: true, Timeout: t.config.RouterPingTimeout}, func(Answer, error) {})
	}
}

func (r *routing) setReachable(g *gateway, reachable bool) {
	if g.reachable == reachable {
		return
	}
	if g.reachable = reachable; reachable {
		r.unreachable.Add(-1)
	} else {
		r.unreachable.Add(1)
	}
}

func (t *Table) setGatewayNIDs(g *gateway, nids []wire.NID) {
	listed := t.routing.Load().gatewayNIDs
	for _, nid := range nids {
		listed[nid]++
	}
	for _, nid := range g.nids {
		if listed[nid]--; listed[nid] == 0 {
			delete(listed, nid)
		}
	}
	for _, nid := range slices.Concat(g.nids, nids) {
		if p := t.at(nid); p != nil {
			p.gatewayNID.Store(listed[nid] > 0)
		}
	}
	g.nids = nids
}

// judgeRoutes sets the state of a gateway's routes from its ping info, or from the failure
// to get that.
func (t *Table) judgeRoutes(g *gateway, info *wire.PingInfo, unreachable error) {
	if !t.host.Running() {
		return
	}
	r := t.routing.Load()
	if r.setReachable(g, unreachable == nil); g.reachable {
		nids := make([]wire.NID, len(info.NIs))
		for i, ni := range info.NIs {
			nids[i] = ni.NID
		}
		t.setGatewayNIDs(g, nids)
		for _, ni := range t.at(g.nid).Cell.Peer().NIs() {
			RemoteOf(ni).Address.enlarge()
		}
	}
	for _, route := range t.Selector.RoutesThrough(g.nid) {
		spec, trouble := route.Spec(), unreachable
		if trouble == nil {
			trouble = t.troubleWith(spec, info)
		}
		kind := RouteUp
		if delete(g.trouble, route); trouble != nil {
			if g.trouble == nil {
				g.trouble = make(map[*selector.Route]error)
			}
			kind, g.trouble[route] = RouteDown, trouble
		}
		if alive := trouble == nil; alive != route.Alive() {
			route.SetAlive(alive)
			r.version.Add(1)
			t.host.Notify(Change{Kind: kind, NID: g.nid, Net: spec.Net})
			if !alive {
				t.host.RouteDown(route)
			}
		}
	}
}

func (t *Table) troubleWith(route selector.RouteSpec, info *wire.PingInfo) error {
	state := func(net wire.Net) (listed, up bool) {
		for _, ni := range info.NIs {
			if ni.NID.Net() == net {
				listed, up = true, up || ni.Status != wire.StatusDown
			}
		}
		return listed, up
	}
	_, nearUp := state(route.Gateway.Net())
	farListed, farUp := state(route.Net)
	switch {
	case info.Features&wire.FeatureRoutingDisabled != 0:
		return errors.New("it is not forwarding")
	case !nearUp:
		return fmt.Errorf("it reports %s down", route.Gateway.Net())
	case t.config.IgnoreRouterFarSide || farUp:
		return nil
	case farListed:
		return fmt.Errorf("it reports %s down", route.Net)
	case route.Hops == 1:
		return fmt.Errorf("it has no interface on %s", route.Net)
	}
	return nil
}

// Trouble says why a route is down, or returns nil.
func (t *Table) Trouble(route *selector.Route) error {
	return t.gatewayAt(route.Spec().Gateway).trouble[route]
}

// ExplainNoPath adds to the selector's error what the user needs to mend it.
func (t *Table) ExplainNoPath(target wire.NID, err error) error {
	if !errors.Is(err, selector.ErrNoRoute) {
		return err
	}
	for _, route := range t.Selector.RoutesTo(target.Net()) {
		if !route.Alive() { // the gateway's failure is only quoted: this message never left
			return fmt.Errorf("%w: gateway %s is down: %s", err, route.Spec().Gateway, t.Trouble(route).Error())
		}
	}
	return fmt.Errorf("%w: add an interface on %s, or a route to it", err, target.Net())
}
