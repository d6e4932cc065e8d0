package doctor

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"time"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"

	"github.com/lnetgo/lnetgo/bench"
	"github.com/lnetgo/lnetgo/internal/hostnet"
	"github.com/lnetgo/lnetgo/internal/o2ibwire"
	"github.com/lnetgo/lnetgo/internal/units"
	"github.com/lnetgo/lnetgo/wire"
)

// largeSize fills packets of any MTU.
const largeSize = 64 << 10

// fillerSize is less over RDMA, where more would move only into a buffer that the
// peer has posted for it.
func fillerSize(hop wire.NID) int {
	if isRDMA(hop) {
		return o2ibwire.MaxImmediate
	}
	return largeSize
}

// checkLarge sends a large message with a ping behind it, whose answer proves that
// both arrived. A router would not keep their order, so it goes only one hop. It
// returns the paths that passed.
func (e *exam) checkLarge(paths []path) (passed []path) {
	if !e.hasTime("large") {
		return nil
	}
	ctx, cancel := e.share(contactShare)
	defer cancel()
	for i, c := range inParallel(paths, func(p path) *contact { return directPath(p.probe, p.hop).ping(ctx, fillerSize(p.hop.NID)) }) {
		hop := c.hop.NID
		way := fmt.Sprintf("%s from %s to %s", units.Size(int64(fillerSize(hop))), c.id.NID, hop)
		if c.err == nil {
			e.step("large", Passed, c.took(), "%s", way)
			passed = append(passed, paths[i])
			continue
		}
		_, what, _ := split(c.err)
		e.step("large", Failed, c.took(), "%s: %s", way, what)
		e.find(Failed, likely(MTUMismatch, e.mtuCure(c.path),
			"an MTU mismatch: small messages reach %s and large ones stall, so the path carries less than the %d bytes of %s", hop, e.mtuOf(c.device), c.device))
	}
	return passed
}

func (e *exam) mtuCure(p path) string {
	headers, addr := 28, p.hop.NID.Addr() // of IP and ICMP
	if addr.Is6() {
		headers = 48
	}
	return fmt.Sprintf("set one MTU on both hosts and every switch port between them; `ping -M do -s %d %s` must pass", e.mtuOf(p.device)-headers, addr)
}

// checkWayBack has each first hop echo a packet as large as TCP's, since no LNet
// request makes a kernel send one. It returns the paths that this does not settle.
func (e *exam) checkWayBack(paths []path) (open []path) {
	ctx, cancel := e.share(contactShare)
	defer cancel()
	type result struct {
		size    int // zero if the peer does not answer echoes
		arrived bool
		took    time.Duration
	}
	for i, r := range inParallel(paths, func(p path) result {
		start, source, peer := time.Now(), p.id.NID.Addr(), p.hop.NID.Addr()
		// An IP router would split an echo that it would drop as TCP.
		route, err := hostnet.RouteFrom(source, peer)
		segment := readConnections(peer).segment
		if err != nil || route.Gateway.IsValid() || isRDMA(p.hop.NID) || segment == 0 || !echoes(ctx, source, peer, 0) {
			return result{}
		}
		const headerGap = 12 // TCP's header is at least so much longer than ICMP's
		size := min(segment+headerGap, 60000)
		arrived := echoes(ctx, source, peer, size)
		if !arrived && ctx.Err() != nil {
			return result{}
		}
		return result{size, arrived, time.Since(start)}
	}) {
		switch p := paths[i]; {
		case r.size == 0:
			open = append(open, p)
		case !r.arrived:
			e.step("large back", Failed, r.took, "%s echoes small packets, and none of %d bytes", p.hop.NID.Addr(), r.size)
			e.find(Failed, likely(MTUMismatch, e.mtuCure(p), "an MTU fault on the way back: large packets from %s are lost, so reads stall", p.hop.NID))
		default:
			if e.step("large back", Passed, r.took, "%s echoes %d bytes", p.hop.NID.Addr(), r.size); p.routed() {
				open = append(open, p)
			}
		}
	}
	return open
}

// echoes reports whether peer answers any of a few ICMP echoes of that size.
func echoes(ctx context.Context, source, peer netip.Addr, size int) bool {
	const tries, patience = 5, 150 * time.Millisecond
	raw, unprivileged, request, reply := "ip4:icmp", "udp4", icmp.Type(ipv4.ICMPTypeEcho), byte(ipv4.ICMPTypeEchoReply)
	if peer.Is6() {
		raw, unprivileged, request, reply = "ip6:ipv6-icmp", "udp6", ipv6.ICMPTypeEchoRequest, byte(ipv6.ICMPTypeEchoReply)
	}
	var to net.Addr = &net.IPAddr{IP: peer.AsSlice()}
	conn, err := icmp.ListenPacket(raw, source.String())
	if err != nil {
		to = &net.UDPAddr{IP: peer.AsSlice()}
		if conn, err = icmp.ListenPacket(unprivileged, source.String()); err != nil {
			return false
		}
	}
	defer conn.Close()
	packet, _ := (&icmp.Message{Type: request, Body: &icmp.Echo{Data: make([]byte, size)}}).Marshal(nil)
	answer := make([]byte, len(packet)+128)
	for try := 0; try < tries && ctx.Err() == nil; try++ {
		_, _ = conn.WriteTo(packet, to) // a failure is as good as a loss
		_ = conn.SetReadDeadline(time.Now().Add(patience))
		for {
			n, from, err := conn.ReadFrom(answer)
			if err != nil {
				break
			} else if n == len(packet) && answer[0] == reply && from.String() == to.String() {
				return true
			}
		}
	}
	return false
}

// checkEndToEnd moves large messages both ways, through any routers, if the peer is an
// 'lnet serve'. A kernel takes and gives them only for its own services.
func (e *exam) checkEndToEnd(paths []path, isNative bool) {
	if len(paths) == 0 || !isNative {
		for _, p := range paths {
			e.untested(p.largeMessages())
		}
		return
	}
	ctx, cancel := e.share(lastShare)
	defer cancel()
	node, err := e.startNode(ctx, nil)
	if err == nil {
		defer node.Close()
	}
	share := time.Until(e.deadline) / time.Duration(3*len(paths))
	for _, p := range paths {
		start, what := time.Now(), p.largeMessages()
		move := func(op bench.Op, size int) bool {
			results, err := bench.Run(ctx, bench.Spec{Targets: []wire.NID{p.target.NID}, Source: p.id.NID, OneRail: true, Op: op, Size: size, Count: 2, Timeout: share}, node)
			return err == nil && results[0].Errors == 0 && !results[0].Partial
		}
		if err != nil || share < leastWait || !move(bench.Get, 8) {
			e.untested(what)
			continue
		}
		way := fmt.Sprintf("%s from %s", units.Size(largeSize), p.target.NID)
		passed := move(bench.Get, largeSize)
		if passed && p.routed() {
			way, passed = fmt.Sprintf("%s to and from %s", units.Size(largeSize), p.target.NID), move(bench.Put, largeSize)
		}
		switch {
		case passed:
			e.step("end to end", Passed, time.Since(start), "%s", way)
		case ctx.Err() != nil:
			e.untested(what)
		case p.routed():
			e.step("end to end", Failed, time.Since(start), "%s: no answer", way)
			e.find(Failed, likely(MTUMismatch, fmt.Sprintf("run `lnet doctor %s` on the gateway, and set one MTU on its far side", p.target.NID),
				"an MTU fault behind the gateway %s: small messages pass between here and %s, and large ones stall", p.hop.NID, p.target.NID))
		default:
			e.step("end to end", Failed, time.Since(start), "%s: no answer", way)
			e.find(Failed, likely(MTUMismatch, e.mtuCure(p), "an MTU fault on the way back: large messages from %s stall", p.target.NID))
		}
	}
}

// largeMessages names what only checkEndToEnd can test.
func (p path) largeMessages() string {
	if p.routed() {
		return "large messages beyond the gateway"
	}
	return "large messages from " + p.target.NID.String()
}
