package transport

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/wire"
)

// A gateway is checked by discovery, which also tells a kernel router that this
// network is alive.
type gateway struct {
	nid       wire.NID
	checkAt   instant
	checking  bool
	reachable bool
	nids      []wire.NID                  // those that it last listed; nil until it has answered
	trouble   map[*selector.Route]error   // why each dead route is so
	proveAt   map[*selector.Route]instant // when a route that is not proven may next be probed
}

// recheckAfter bounds the wait before a gateway with a dead route is tried again.
const recheckAfter = 5 * time.Second

// AddRoute adds a route, which counts as alive until its gateway's first check ends.
func (n *Node) AddRoute(r Route) error { return n.addRoutes([]Route{r}) }

func (n *Node) addRoutes(routes []Route) error {
	n.mu.Lock()
	defer n.unlockAside()
	if n.phase != running {
		return ErrClosed
	}
	for _, r := range routes {
		if _, err := n.sel.AddRoute(r); err != nil {
			return invalid("%w", err)
		}
		if n.gateways == nil {
			n.gateways = make(map[wire.NID]*gateway)
		}
		if n.gateways[r.Gateway] == nil {
			n.gateways[r.Gateway] = &gateway{
				nid: r.Gateway, reachable: true,
				trouble: make(map[*selector.Route]error), proveAt: make(map[*selector.Route]instant),
			}
		}
		if removed := n.removedRoutes[r.Net]; len(removed) > 0 {
			n.removedRoutes[r.Net] = slices.DeleteFunc(removed, func(nid wire.NID) bool { return nid == r.Gateway })
		}
		n.gateways[r.Gateway].checkAt = 0
		n.wake()
	}
	n.checkGateways(n.clock.now)
	return nil
}

// RemoveRoute removes the route to net through gateway.
func (n *Node) RemoveRoute(net wire.Net, gateway wire.NID) error {
	n.mu.Lock()
	defer n.unlockAside()
	if n.phase != running {
		return ErrClosed
	}
	through := n.routesThrough(gateway)
	i := slices.IndexFunc(through, func(r *selector.Route) bool { return r.Spec().Net == net })
	if i < 0 {
		return fmt.Errorf("route to %s through %s: %w", net, gateway, ErrNotFound)
	}
	n.sel.RemoveRoute(through[i])
	delete(n.gateways[gateway].trouble, through[i])
	delete(n.gateways[gateway].proveAt, through[i])
	if len(through) == 1 {
		delete(n.gateways, gateway)
	}
	if n.removedRoutes == nil {
		n.removedRoutes = make(map[wire.Net][]wire.NID)
	}
	n.removedRoutes[net] = append(n.removedRoutes[net], gateway)
	return nil
}

// viaRemovedRoute reports whether r prefers a gateway whose route has been removed,
// so that a remaining route should be tried first. A peer that cannot be dialled is
// the exception, since no other router may have a connection to it.
func (n *Node) viaRemovedRoute(r *selector.Request) bool {
	if r.Via == nil || len(n.removedRoutes) == 0 || r.OnlyVia || r.Dst.ID().PID.IsUser() {
		return false
	}
	via, net := n.remoteOf(r.Via), r.Dst.NID().Net()
	return slices.ContainsFunc(n.removedRoutes[net], via.Owns) && !n.isGatewayTo(via, net)
}

func (n *Node) routesThrough(gateway wire.NID) []*selector.Route {
	return slices.DeleteFunc(slices.Clone(n.sel.Routes()), func(r *selector.Route) bool { return r.Spec().Gateway != gateway })
}

// gatewayOf returns the gateway that is p's node, or nil.
func (n *Node) gatewayOf(p *remote) *gateway {
	if len(n.gateways) == 0 || p.id.PID.IsUser() {
		return nil
	}
	if g := n.gateways[p.id.NID]; g != nil {
		return g
	}
	for _, ni := range p.cell.Peer().NIs() {
		if g := n.gateways[ni.NID()]; g != nil {
			return g
		}
	}
	return nil
}

// spareGateway keeps a routed message from asking a gateway to forward it to one of
// its own NIDs: a router logs that as an error and closes the connection. Such a
// message goes to the near NID. It reports whether m must wait to learn the NIDs.
func (n *Node) spareGateway(m *message) (parked bool) {
	g := n.gatewayOf(m.hop)
	switch {
	case g == nil:
	case slices.Contains(g.nids, m.path.Dst.NID()):
		m.path.Dst, m.path.Route = m.path.Next, nil
	case g.nids == nil && m.role == roleRequest && m.hop.discovery != nil:
		n.park(m, m.hop)
		return true
	}
	return false
}

func (n *Node) isGatewayTo(hop *remote, net wire.Net) bool {
	for _, r := range n.sel.Routes() {
		if spec := r.Spec(); spec.Net == net && hop.Owns(spec.Gateway) {
			return true
		}
	}
	return false
}

// checkGateways starts the checks that are due, and returns when the next is.
func (n *Node) checkGateways(now instant) instant {
	next := never
	for _, g := range n.gateways {
		if !g.checking && now >= g.checkAt {
			n.checkGateway(g)
		}
		if !g.checking {
			next = min(next, g.checkAt)
		}
	}
	return next
}

func (n *Node) checkGateway(g *gateway) {
	linkLosses := n.linkLosses
	done := func(result PingResult, err error) {
		g.checking = false
		if err != nil && (n.linkLosses != linkLosses || isLocalFailure(err)) { // it says nothing of the gateway
			g.checkAt = n.clock.now + probeTimeout
			return
		}
		n.judgeRoutes(g, &result.PingInfo, err)
		if err == nil {
			n.greetOnEachNet(g)
		}
		g.checkAt = never
		if n.config.RouterCheckInterval != Off {
			g.checkAt = n.clock.now + n.config.RouterCheckInterval
		}
		if len(g.trouble) > 0 {
			g.checkAt = min(g.checkAt, n.clock.now+recheckAfter)
		}
	}
	g.checking = true
	p, err := n.remoteFor(wire.ProcessID{NID: g.nid, PID: wire.LustrePID})
	if err != nil {
		done(PingResult{}, err)
		return
	}
	n.discover(p, nil, n.config.RouterPingTimeout, done)
}

// isLocalFailure reports whether a request failed for a reason that lies with this
// node. A timeout in the backend's queue may have either cause.
func isLocalFailure(err error) bool {
	if failure, ok := errors.AsType[*Error](err); ok && failure.Status != lnd.OK {
		return failure.Status != lnd.LocalTimeout && failureKind(failure.Status) == selector.LocalFailure
	}
	return errors.Is(err, ErrSourceDown) || errors.Is(err, ErrPreferredNI) || errors.Is(err, ErrNoHealthyInterface)
}

// greetOnEachNet pings a Multi-Rail gateway on every network that it shares with
// this node, since a router declares a network down when nothing comes from it.
func (n *Node) greetOnEachNet(g *gateway) {
	cell := n.sel.Lookup(wire.ProcessID{NID: g.nid})
	if cell == nil || !cell.Peer().MultiRail() {
		return
	}
	if known := n.remoteOf(cell).known; known == nil || known.oneSource {
		return
	}
	best := make(map[wire.Net]*selector.PeerNI)
	for _, ni := range cell.Peer().NIs() {
		if net := ni.NID().Net(); n.sel.HasNet(net) && (best[net] == nil || ni.Health() > best[net].Health()) {
			best[net] = ni
		}
	}
	if len(best) < 2 { // the check itself has done it
		return
	}
	for _, ni := range best {
		ping := pingRequest(ni.ID())
		ping.OnlyTarget, ping.Timeout = true, n.config.RouterPingTimeout
		n.sendPing(ping, purposeDiscovery, func(PingResult, error) {})
	}
}

// judgeRoutes sets the state of a gateway's routes from its ping info, or from the
// failure to get that.
func (n *Node) judgeRoutes(g *gateway, info *wire.PingInfo, unreachable error) {
	if n.phase != running || n.gateways[g.nid] != g { // it may have been removed during its check
		return
	}
	if g.reachable = unreachable == nil; g.reachable {
		g.nids = make([]wire.NID, len(info.NIs))
		for i, ni := range info.NIs {
			g.nids[i] = ni.NID
		}
	}
	for _, route := range n.routesThrough(g.nid) {
		spec, trouble := route.Spec(), unreachable
		if trouble == nil {
			trouble = n.troubleWith(spec, info)
		}
		kind := RouteUp
		if delete(g.trouble, route); trouble != nil {
			kind, g.trouble[route] = RouteDown, trouble
		}
		if alive := trouble == nil; alive != route.Alive() {
			route.SetAlive(alive)
			n.notify(Change{Kind: kind, NID: g.nid, Net: spec.Net})
			if !alive {
				n.leaveRoute(route)
			}
		}
	}
}

func (n *Node) troubleWith(route Route, info *wire.PingInfo) error {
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
	case n.config.IgnoreRouterFarSide || farUp:
		return nil
	case farListed:
		return fmt.Errorf("it reports %s down", route.Net)
	case route.Hops == 1:
		return fmt.Errorf("it has no interface on %s", route.Net)
	}
	return nil
}

// explainNoPath adds to the selector's error what the user needs to mend it.
func (n *Node) explainNoPath(target wire.NID, err error) error {
	if !errors.Is(err, ErrNoRoute) {
		return err
	}
	for _, route := range n.sel.Routes() {
		if spec := route.Spec(); spec.Net == target.Net() && !route.Alive() {
			// The gateway's failure is only quoted: this message never left.
			return fmt.Errorf("%w: gateway %s is down: %s", err, spec.Gateway, n.gateways[spec.Gateway].trouble[route].Error())
		}
	}
	return fmt.Errorf("%w: add an interface on %s, or a route to it", err, target.Net())
}
