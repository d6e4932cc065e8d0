package doctor

import (
	"fmt"
	"time"

	"github.com/lnetgo/lnetgo/internal/hostnet"
)

// checkDialBack judges, from this host alone, whether the first hop could open a
// connection to our NID, as a server must once a client's have closed. Making it
// try is not safe: if it failed, it would close those of a mount too.
func (e *exam) checkDialBack(c *contact) {
	start := time.Now()
	us, hop, port := c.id.NID, c.hop.NID, e.tcp.Port
	report := func(outcome Outcome, format string, args ...any) {
		e.step("dial-back", outcome, time.Since(start), format, args...)
	}
	const effect = "so the peer cannot dial back, and a mount here is evicted when a connection drops"
	if isRDMA(us) {
		report(Skipped, "no LNet listens at %s; lnet's own commands need none", us)
		return
	}
	route, _ := hostnet.RouteFrom(us.Addr(), hop.Addr())
	ctx, cancel := e.share(0.25)
	defer cancel()
	blocker := ""
	if !route.Local {
		blocker = readFirewall(ctx).blocks(packet{from: hop.Addr(), to: us.Addr(), port: port, device: c.device})
	}
	listens := c.ni.Info().Shared
	switch k := &e.kernel; {
	case c.translated():
		report(Warned, "the peer would dial %s, which is the NAT", c.knownAs.Addr())
	case blocker != "":
		report(Warned, "%s stops TCP port %d from %s", blocker, port, hop.Addr())
		e.find(Warned, likely(NoDialBack, fmt.Sprintf("let TCP port %d in from the servers and routers", port),
			"this host's firewall blocks port %d, %s", port, effect))
	case k.Loaded && k.Accept == "none":
		report(Warned, "kernel LNet has no acceptor")
		e.find(Warned, certain(NoDialBack, "set `options lnet accept=secure`", "kernel LNet has accept=none, %s", effect))
	case k.Loaded && k.Port != port && !listens:
		report(Warned, "kernel LNet uses port %d", k.Port)
		e.find(Warned, certain(NoDialBack, fmt.Sprintf("to mount from this peer, set `options lnet accept_port=%d`", port),
			"kernel LNet uses port %d and the peer %d, so neither can dial the other", k.Port, port))
	case us.Addr().IsPrivate() && !hop.Addr().IsPrivate() && route.Gateway.IsValid():
		report(Warned, "%s is a private address, and %s is not", us.Addr(), hop.Addr())
		e.find(Warned, likely(NAT, natCure, "NAT is on the path, %s", effect))
	case listens:
		report(Passed, "LNet listens at %s port %d, and nothing seen here is in the way", us.Addr(), port)
	default:
		report(Noted, "nothing listens at %s port %d; only a mount or `lnet serve` needs that", us.Addr(), port)
	}
}
