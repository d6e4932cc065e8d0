package selector

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"

	"github.com/lnetgo/lnetgo/wire"
)

const (
	maxHops         = 255
	maxRoutesPerNet = maxTies
)

// RouteSpec describes a way to a network on which this node has no interface.
type RouteSpec struct {
	Net     wire.Net
	Gateway wire.NID
	// Hops is the number of routers on the way. Zero is unset, and ranks as one.
	Hops int
	// Priority ranks the routes to one network: lowest first.
	Priority uint32
}

// Route is a RouteSpec in force.
type Route struct {
	spec    RouteSpec
	dead    atomic.Bool
	proven  atomic.Bool
	gateway atomic.Pointer[PeerNI]
	rules   atomic.Pointer[ruleSet] // the policies that prefer its gateway, or nil
}

// Spec returns what the route was added with.
func (r *Route) Spec() RouteSpec { return r.spec }

// Alive reports whether the route may be used. A new one may.
func (r *Route) Alive() bool { return !r.dead.Load() }

// SetAlive records the outcome of checking the gateway.
func (r *Route) SetAlive(alive bool) {
	r.dead.Store(!alive)
	if !alive {
		r.proven.Store(false)
	}
}

// Proven reports whether an answer has come through the route since it was added or
// was last dead. This node's own messages prefer such routes.
func (r *Route) Proven() bool { return r.proven.Load() }

// SetProven records such an answer, or asks for a new one.
func (r *Route) SetProven(proven bool) {
	if r.proven.Load() != proven {
		r.proven.Store(proven)
	}
}

// Routes returns the routes in the order in which they were added. The caller must not
// change the slice.
func (s *Selector) Routes() []*Route { return slices.Clip(s.view.Load().routes) }

// RoutesTo returns the routes to one network. The caller must not change the slice.
func (s *Selector) RoutesTo(net wire.Net) []*Route { return s.view.Load().routesTo(net) }

// RoutesThrough returns the routes that name one gateway NID. The caller must not
// change the slice.
func (s *Selector) RoutesThrough(gateway wire.NID) []*Route {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clip(s.routesThrough[gateway])
}

// SetAvoided lists the routes that have failed to lead to ni. Messages to ni rank
// them as suspect paths. The caller must not change the slice afterwards.
func (ni *PeerNI) SetAvoided(routes []*Route) { ni.avoided.Store(&routes) }

// Avoids reports whether SetAvoided has listed r.
func (ni *PeerNI) Avoids(r *Route) bool {
	routes := ni.avoided.Load()
	return routes != nil && slices.Contains(*routes, r)
}

// AddRoute adds a route, and its gateway as a peer. If the gateway is or becomes
// Multi-Rail, the route uses all its interfaces on local networks.
func (s *Selector) AddRoute(spec RouteSpec) (*Route, error) {
	added, err := s.AddRoutes([]RouteSpec{spec})
	if err != nil {
		return nil, err
	}
	return added[0], nil
}

// AddRoutes is AddRoute for many. After an error nothing has changed.
func (s *Selector) AddRoutes(specs []RouteSpec) ([]*Route, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	v := s.view.Load()
	added, changed := make([]*Route, len(specs)), make(map[wire.Net][]*Route)
	for i, spec := range specs {
		others, ok := changed[spec.Net]
		if !ok {
			others = slices.Clip(v.routesTo(spec.Net))
		}
		if err := s.checkRouteSpec(v, spec, others); err != nil {
			return nil, fmt.Errorf("route to %v through %v: %w", spec.Net, spec.Gateway, err)
		}
		added[i] = &Route{spec: spec}
		changed[spec.Net] = append(others, added[i])
	}
	gateways := make(map[wire.NID]bool)
	for _, r := range added {
		s.routesThrough[r.spec.Gateway] = append(s.routesThrough[r.spec.Gateway], r)
		if gateway := r.spec.Gateway; !gateways[gateway] {
			gateways[gateway] = true
			s.add(wire.ProcessID{NID: gateway})
		}
	}
	for gateway := range gateways {
		s.refreshRoutes(gateway)
	}
	s.publishRoutes(append(v.routes, added...), changed)
	return added, nil
}

// publishRoutes replaces the view with one that has these routes. The map has the new
// list of each network whose routes have changed.
func (s *Selector) publishRoutes(routes []*Route, changed map[wire.Net][]*Route) {
	v := *s.view.Load()
	v.routes = routes
	copied := false
	for net, list := range changed {
		if current := v.byNet[net]; current != nil && len(list) > 0 {
			current.Store(&list)
			continue
		}
		if !copied {
			old := v.byNet
			v.byNet, copied = make(map[wire.Net]*atomic.Pointer[[]*Route], len(old)+len(changed)), true
			maps.Copy(v.byNet, old)
		}
		if delete(v.byNet, net); len(list) > 0 {
			v.byNet[net] = new(atomic.Pointer[[]*Route])
			v.byNet[net].Store(&list)
		}
	}
	s.view.Store(&v)
}

func (s *Selector) checkRouteSpec(v *view, spec RouteSpec, others []*Route) error {
	if err := checkNID(spec.Gateway); err != nil {
		return fmt.Errorf("gateway: %w", err)
	}
	switch {
	case !spec.Net.IsValid() || spec.Net.Type() == wire.AnyNID().Net().Type():
		return errors.New("not a valid network")
	case spec.Net.Type() == wire.Lo || v.localsOn(spec.Net) != 0:
		return errors.New("the network is local")
	case s.Local(spec.Gateway) != nil:
		return fmt.Errorf("the gateway %w", ErrOwnNID)
	case v.localsOn(spec.Gateway.Net()) == 0:
		return fmt.Errorf("this node has no interface on the gateway's network, %v", spec.Gateway.Net())
	case spec.Hops < 0 || spec.Hops > maxHops:
		return fmt.Errorf("%d hops are not within 1 to %d", spec.Hops, maxHops)
	case slices.ContainsFunc(others, func(r *Route) bool { return r.spec.Gateway == spec.Gateway }):
		return ErrExists
	case len(others) == maxRoutesPerNet:
		return fmt.Errorf("a network has at most %d routes", maxRoutesPerNet)
	}
	return nil
}

// RemoveRoute removes a route. Its gateway stays a peer.
func (s *Selector) RemoveRoute(r *Route) {
	s.mu.Lock()
	defer s.mu.Unlock()
	v := s.view.Load()
	gateway, net := r.spec.Gateway, r.spec.Net
	if s.routesThrough[gateway] = without(s.routesThrough[gateway], r); len(s.routesThrough[gateway]) == 0 {
		delete(s.routesThrough, gateway)
	}
	s.publishRoutes(without(v.routes, r), map[wire.Net][]*Route{net: without(v.routesTo(net), r)})
}

// refreshRoutes brings the routes through a gateway NID, if it is one, in line with a
// change of its peer or of the policies.
func (s *Selector) refreshRoutes(nid wire.NID) {
	routes := s.routesThrough[nid]
	if len(routes) == 0 {
		return
	}
	gateway := s.add(wire.ProcessID{NID: nid})
	rules := s.resolveGateway(gateway.Peer())
	for _, r := range routes {
		r.gateway.Store(gateway)
		r.rules.Store(rules)
	}
}
