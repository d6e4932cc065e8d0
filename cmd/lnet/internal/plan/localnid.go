package plan

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/exit"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/rails"
	"github.com/lnetgo/lnetgo/internal/hostnet"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// chooseNIDs picks the local NIs of a user who named none. It fails only if no
// target can be reached.
func (p *Plan) chooseNIDs(targets []wire.NID) (nids []wire.NID, err error) {
	if len(targets) == 0 {
		nid, err := firstNID()
		return []wire.NID{nid}, err
	}
	var firstErr error
	reachable := false
	for _, target := range targets {
		source, err := p.SourceFor(target)
		if source.IsValid() && !slices.Contains(nids, source) {
			nids = append(nids, source)
		}
		firstErr, reachable = cmp.Or(firstErr, err), reachable || err == nil
	}
	if !reachable {
		return nil, firstErr
	}
	return nids, nil
}

// SourceFor returns the NID of the interface that routes to target, or to its
// gateway. For 0@lo it returns the zero NID.
func (p *Plan) SourceFor(target wire.NID) (wire.NID, error) {
	if target == wire.LoopbackNID() {
		return wire.NID{}, nil
	}
	next := target
	if i := slices.IndexFunc(p.Routes, func(r transport.Route) bool { return r.Net == target.Net() }); i >= 0 {
		next = p.Routes[i].Gateway
	}
	if err := checkNet(next.Net()); err != nil {
		return wire.NID{}, fmt.Errorf("%w; name a router with --route %s=GATEWAY", err, target.Net())
	}
	addr, err := rails.SourceAddr(next.Addr())
	return wire.NIDFromAddr(next.Net(), addr), err
}

// firstNID returns the tcp NID of the first interface that is up, other than the
// loopback. Like the kernel, it prefers IPv4.
func firstNID() (wire.NID, error) {
	links, err := hostnet.Interfaces()
	if err != nil {
		return wire.NID{}, exit.With(exit.Host, err)
	}
	var first netip.Addr
	for _, link := range links {
		for _, a := range link.Addrs {
			if addr := a.Addr(); link.Enabled && !link.Loopback && addr.IsGlobalUnicast() && (!first.IsValid() || addr.Is4() && !first.Is4()) {
				first = addr
			}
		}
	}
	if !first.IsValid() {
		return wire.NID{}, fmt.Errorf("%w: only the loopback is up and has an address; to use it, give --nid 127.0.0.1@tcp", lnd.ErrNoInterface)
	}
	return wire.NIDFromAddr(wire.MakeNet(wire.TCP, 0), first), nil
}
