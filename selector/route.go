package selector

import (
	"errors"
	"fmt"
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

// SetProven records such an answer.
func (r *Route) SetProven() {
	if !r.proven.Load() {
		r.proven.Store(true)
	}
}

// Routes returns the routes in the order of their adding. The caller must not
// change the slice.
func (s *Selector) Routes() []*Route { return s.view.Load().routes }

// RoutesTo returns the routes to one network. The caller must not change the slice.
func (s *Selector) RoutesTo(net wire.Net) []*Route { return s.view.Load().routesTo[net] }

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
	s.mu.Lock()
	defer s.mu.Unlock()
	v := s.view.Load()
	if err := s.checkRouteSpec(v, spec); err != nil {
		return nil, fmt.Errorf("route to %v through %v: %w", spec.Net, spec.Gateway, err)
	}
	r := &Route{spec: spec}
	s.refreshRoute(r)
	s.publishView(v.locals, append(v.routes, r))
	return r, nil
}

func (s *Selector) checkRouteSpec(v *view, spec RouteSpec) error {
	if err := checkNID(spec.Gateway); err != nil {
		return fmt.Errorf("gateway: %w", err)
	}
	rivals := v.routesTo[spec.Net]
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
	case slices.ContainsFunc(rivals, func(r *Route) bool { return r.spec.Gateway == spec.Gateway }):
		return ErrExists
	case len(rivals) == maxRoutesPerNet:
		return fmt.Errorf("a network has at most %d routes", maxRoutesPerNet)
	}
	return nil
}

// RemoveRoute removes a route. Its gateway stays a peer.
func (s *Selector) RemoveRoute(r *Route) {
	s.mu.Lock()
	defer s.mu.Unlock()
	v := s.view.Load()
	s.publishView(v.locals, without(v.routes, r))
}

// refreshRoutes follows a change of peers or policies.
func (s *Selector) refreshRoutes() {
	for _, r := range s.Routes() {
		s.refreshRoute(r)
	}
}

func (s *Selector) refreshRoute(r *Route) {
	gateway := r.gateway.Load()
	if gateway == nil || gateway.Removed() {
		gateway = s.add(wire.ProcessID{NID: r.spec.Gateway})
		r.gateway.Store(gateway)
	}
	r.rules.Store(s.resolveGateway(gateway.Peer()))
}
