package main

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"syscall"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

var errNoIPRoute = errors.New("no IP route")

// chooseNIDs picks the local NIs of a user who named none. It fails only if no
// target can be reached.
func (p *nodePlan) chooseNIDs(targets []wire.NID) (nids []wire.NID, err error) {
	if len(targets) == 0 {
		nid, err := firstNID()
		return []wire.NID{nid}, err
	}
	var firstErr error
	reachable := false
	for _, target := range targets {
		source, err := p.sourceFor(target)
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

// sourceFor returns the NID of the interface that routes to target, or to its
// gateway. For 0@lo it returns the zero NID.
func (p *nodePlan) sourceFor(target wire.NID) (wire.NID, error) {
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
	addr, err := sourceAddr(next.Addr())
	return wire.NIDFromAddr(next.Net(), addr), err
}

// sourceAddr asks IP routing which address it would use. Connecting a UDP socket
// sends nothing.
func sourceAddr(to netip.Addr) (netip.Addr, error) {
	const anyPort = 9
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(to, anyPort)))
	if err != nil {
		if errno, ok := errors.AsType[syscall.Errno](err); ok {
			err = errno
		}
		return netip.Addr{}, &lnd.Error{
			Stage: lnd.StageRoute, Err: fmt.Errorf("%w to %s: %v", errNoIPRoute, to, err), Cure: "check the address and this host's IP routes",
		}
	}
	defer conn.Close()
	return conn.LocalAddr().(*net.UDPAddr).AddrPort().Addr(), nil
}

// firstNID returns the tcp NID of the first interface that is up, other than the
// loopback. Like the kernel, it prefers IPv4.
func firstNID() (wire.NID, error) {
	links, err := net.Interfaces()
	if err != nil {
		return wire.NID{}, withStatus(exitHost, err)
	}
	var first netip.Addr
	for _, link := range links {
		if link.Flags&(net.FlagUp|net.FlagLoopback) != net.FlagUp {
			continue
		}
		addrs, _ := link.Addrs() // an interface that has gone has none
		for _, a := range addrs {
			prefix, _ := netip.ParsePrefix(a.String())
			if addr := prefix.Addr(); addr.IsGlobalUnicast() && (!first.IsValid() || addr.Is4() && !first.Is4()) {
				first = addr
			}
		}
	}
	if !first.IsValid() {
		return wire.NID{}, fmt.Errorf("%w: only the loopback is up and has an address; to use it, give --nid 127.0.0.1@tcp", lnd.ErrNoInterface)
	}
	return wire.NIDFromAddr(wire.MakeNet(wire.TCP, 0), first), nil
}
