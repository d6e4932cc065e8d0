// Package rails pings a peer along one path at a time.
package rails

import (
	"context"
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// Sources returns the local NIDs that lead to target, directly or through a gateway.
func Sources(node *transport.Node, target wire.NID) []wire.NID {
	nets := []wire.Net{target.Net()}
	for _, route := range node.Routes() {
		if route.Net == target.Net() {
			nets = append(nets, route.Gateway.Net())
		}
	}
	return slices.DeleteFunc(slices.Clone(node.NIDs()), func(local wire.NID) bool { return !slices.Contains(nets, local.Net()) })
}

// A Path leads from one local NI to one NI of a peer.
type Path struct {
	// Local is zero if the node chooses.
	Local  wire.NID
	Target wire.ProcessID
	// Gateway is zero if the path is direct, or if the node chooses among its routes.
	Gateway wire.NID

	connected bool
}

// PathsTo returns a path to one NI of a peer from each local NI that leads to it.
func PathsTo(node *transport.Node, target wire.ProcessID) (paths []Path) {
	for _, local := range Sources(node, target.NID) {
		paths = append(paths, Path{Local: local, Target: target})
	}
	return paths
}

// ThroughEachGateway returns a copy of p for each route that it could take, or p
// alone if it is direct.
func (p Path) ThroughEachGateway(node *transport.Node) (paths []Path) {
	for _, route := range node.Routes() {
		if route.Net == p.Target.NID.Net() && route.Gateway.Net() == p.Local.Net() {
			paths = append(paths, Path{Local: p.Local, Target: p.Target, Gateway: route.Gateway})
		}
	}
	if paths == nil {
		return []Path{p}
	}
	return paths
}

// Others returns the NIs other than target that its answer lists, each once. It
// leaves out any at which node itself would answer for the peer.
func Others(node *transport.Node, target wire.ProcessID, listed []wire.PingNI) (others []wire.ProcessID) {
	own := node.NIDs()
	if node.ID().PID != target.PID {
		own = nil
	}
	for _, ni := range listed {
		id := wire.ProcessID{NID: ni.NID, PID: target.PID}
		if id != target && !slices.Contains(own, ni.NID) && !slices.Contains(others, id) {
			others = append(others, id)
		}
	}
	return others
}

// Measure pings along p, and leaves any dial out of the round trip: unless the last
// ping was answered, one more goes first, whose answer dialled gets if it is not nil.
func (p *Path) Measure(ctx context.Context, node *transport.Node, timeout time.Duration, dialled func(transport.PingResult)) (transport.PingResult, error) {
	answer, err := p.ping(ctx, node, timeout)
	if err == nil && !p.connected {
		if dialled != nil {
			dialled(answer)
		}
		answer, err = p.ping(ctx, node, timeout)
	}
	p.connected = err == nil
	return answer, err
}

// ping dials at most once, since a server logs every dial that it refuses.
func (p *Path) ping(ctx context.Context, node *transport.Node, timeout time.Duration) (transport.PingResult, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return node.PingWith(ctx, transport.PingRequest{Target: p.Target, Source: p.Local, Via: p.Gateway, NoResend: true})
}
