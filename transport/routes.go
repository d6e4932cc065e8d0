package transport

import (
	"fmt"

	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/wire"
)

// Route says which gateway leads to a network on which this node has no interface.
type Route struct {
	Net     wire.Net
	Gateway wire.NID
	// Hops is the number of routers on the way. Zero is unset, and ranks as one.
	Hops int
	// Priority ranks the routes to one network: lowest first.
	Priority uint32
}

// AddRoute adds a route, which counts as alive until its gateway's first check ends.
func (n *Node) AddRoute(r Route) error { return n.addRoutes([]Route{r}) }

func (n *Node) addRoutes(routes []Route) error {
	specs := convert(routes, func(r Route) selector.RouteSpec { return selector.RouteSpec(r) })
	return n.configurePeers(func(*section) error { return asInvalid(n.peers.AddRoutes(specs)) })
}

// RemoveRoute removes the route to net through gateway.
func (n *Node) RemoveRoute(net wire.Net, gateway wire.NID) error {
	return n.configurePeers(func(*section) error {
		if !n.peers.RemoveRoute(net, gateway) {
			return fmt.Errorf("route to %s through %s: %w", net, gateway, ErrNotFound)
		}
		return nil
	})
}
