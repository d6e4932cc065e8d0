package doctor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/lnetgo/lnetgo/internal/sockwire"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/wire"
)

// investigate diagnoses a failed contact that ends the walk, and asks the same
// address again where that can turn a guess into knowledge.
func (e *exam) investigate(c *contact) Finding {
	f := e.explain(c)
	switch {
	case e.interrupted():
	case turnedDown(c.err):
		return e.searchNets(c, f)
	case f.Code == FirewallDrops && c.inSoftware():
		return e.investigateSilence(c, f)
	case !isRDMA(c.hop.NID) && f.Code == FirewallDrops && e.answersHighPort(c):
		return certain(SourcePortFilter, fmt.Sprintf("let TCP pass between ports 512-1023 here and port %d there, in both directions", e.tcp.Port),
			"TCP port %d is open, but a filter drops packets to or from our source port: LNet dials from 1023 downwards", e.tcp.Port)
	case !isRDMA(c.hop.NID) && slices.Contains([]Code{NothingListening, FirewallDrops, FirewallRejects, NotLNet}, f.Code):
		return e.searchPorts(c, f)
	}
	return f
}

// answersHighPort connects from a source port above 1023, as LNet does not.
func (e *exam) answersHighPort(c *contact) bool {
	if !e.privileged {
		return false
	}
	ctx, cancel := e.share(0.3)
	defer cancel()
	start := time.Now()
	conn, err := new(net.Dialer).DialTCP(ctx, "tcp", netip.AddrPortFrom(c.id.NID.Addr(), 0), netip.AddrPortFrom(c.hop.NID.Addr(), uint16(e.tcp.Port)))
	if err != nil {
		return false
	}
	defer conn.Close()
	e.step("source port", Noted, time.Since(start), "port %d answers a source port above 1023", e.tcp.Port)
	return true
}

// tryFrom pings hop from an NI that lasts only for that.
func (e *exam) tryFrom(ctx context.Context, driver lnd.Driver, source wire.NID, hop wire.ProcessID) *contact {
	p, err := e.openProbe(driver, source)
	if err != nil {
		return &contact{err: err}
	}
	defer e.retire(p)
	return directPath(p, hop).ping(ctx, 0)
}

// searchPorts tries the other acceptor ports that are in common use.
func (e *exam) searchPorts(c *contact, guess Finding) Finding {
	var ports []int
	for _, port := range []int{tcp.DefaultPort, tcp.ManagedPort, e.kernel.Port} {
		if port != 0 && port != e.tcp.Port && !slices.Contains(ports, port) {
			ports = append(ports, port)
		}
	}
	ctx, cancel := e.share(lastShare)
	defer cancel()
	tries := inParallel(ports, func(port int) *contact { return e.tryFrom(ctx, e.tcpDriver(port), c.id.NID, c.hop) })
	for i, try := range tries {
		port := ports[i]
		if !try.reached(lnd.Answered) && !errors.Is(try.err, tcp.ErrHungUp) {
			e.step("other port", Skipped, try.took(), "no LNet on port %d either", port)
			continue
		}
		f := certain(OtherPort, fmt.Sprintf("use --port %d; for a mount, set `options lnet accept_port=%[1]d`", port),
			"the peer's acceptor is on port %d, not %d", port, e.tcp.Port)
		if f.Likely = !try.reached(lnd.Answered); f.Likely {
			e.step("other port", Noted, try.took(), "port %d is open, and turns us down as LNet would", port)
		} else {
			e.step("other port", Noted, try.took(), "LNet answers on port %d", port)
		}
		return f
	}
	return guess
}

// searchNets asks for the same address on other network numbers. They go one at a
// time, and stop at the right one, as each wrong one is an error in the peer's log.
func (e *exam) searchNets(c *contact, guess Finding) Finding {
	ctx, cancel := e.share(lastShare)
	defer cancel()
	start, asked := time.Now(), c.hop.NID
	tried := 0
	for _, number := range e.NetNumbers {
		net := wire.MakeNet(asked.Net().Type(), number)
		if net == asked.Net() {
			continue
		}
		if isRDMA(asked) {
			e.closeProbes() // an address can have only one o2ib NI
		}
		if ctx.Err() != nil {
			break
		}
		hop := wire.ProcessID{NID: wire.NIDFromAddr(net, asked.Addr()), PID: c.hop.PID}
		try := e.tryFrom(ctx, e.driverFor(net), wire.NIDFromAddr(net, c.id.NID.Addr()), hop)
		if try.reached(lnd.Answered) || try.reached(lnd.Established) {
			e.step("other nets", Noted, time.Since(start), "it answers as %s", hop.NID)
			return certain(WrongNet, fmt.Sprintf("use %s, with a local NI on %s", hop.NID, net), "the peer is on %s, not %s", net, asked.Net())
		}
		if !turnedDown(try.err) {
			break
		}
		tried++
	}
	if tried == 0 {
		return guess
	}
	e.step("other nets", Skipped, time.Since(start), "it turns down %d other network numbers too", tried)
	if !isRDMA(asked) && e.privileged && e.refusesUnasked(ctx, c) {
		return likely(NAT, natCure+", or make it keep source ports below 1024",
			"NAT on the path moves our source port above 1023, and the peer is accept=secure")
	}
	guess.Cause = "the peer is on a network number that was not tried, or its NID has another of its addresses"
	if isRDMA(asked) && !e.privileged {
		guess.Code, guess.Local = SourcePort, true
		guess.Cause = "the peer requires a source port below 1024, or is on a network number that was not tried"
	}
	guess.Cure += "; --nets tries more numbers"
	return guess
}

// refusesUnasked connects from a privileged port and at first says nothing. An
// acceptor refuses a source port before it reads, and a NID after.
func (e *exam) refusesUnasked(ctx context.Context, c *contact) bool {
	const lowestPort, leastPatience, mostPatience = 512, 200 * time.Millisecond, time.Second
	start := time.Now()
	remote := netip.AddrPortFrom(c.hop.NID.Addr(), uint16(e.tcp.Port))
	for port := uint16(highestPrivilegedPort); port >= lowestPort; port-- {
		if port == tcp.DefaultPort || port == remote.Port() {
			continue
		}
		conn, err := new(net.Dialer).DialTCP(ctx, "tcp", netip.AddrPortFrom(c.id.NID.Addr(), port), remote)
		if errors.Is(err, syscall.EADDRINUSE) || errors.Is(err, syscall.EADDRNOTAVAIL) {
			continue
		} else if err != nil {
			break
		}
		defer conn.Close()
		_ = conn.SetReadDeadline(time.Now().Add(min(leastPatience+3*c.took(), mostPatience, time.Until(e.deadline))))
		if _, err = conn.Read(make([]byte, 1)); err == io.EOF || errors.Is(err, syscall.ECONNRESET) {
			e.step("source port", Noted, time.Since(start), "it hangs up on our port %d before we have said anything", port)
			return true
		}
		// A kernel's only acceptor thread is waiting for this.
		request := sockwire.NewRequest(c.hop.NID)
		b, _ := request.AppendBinary(nil)
		_, _ = conn.Write(b)
		break
	}
	return false
}
