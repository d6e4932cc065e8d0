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

// Ping pings target from source or, if that is zero, from the NI that the node
// chooses. It dials at most once, since a server logs every dial that it refuses.
func Ping(ctx context.Context, node *transport.Node, source wire.NID, target wire.ProcessID, timeout time.Duration) (transport.PingResult, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return node.PingWith(ctx, transport.PingRequest{Target: target, Source: source, NoResend: true})
}
