package doctor

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/kernel"
	"github.com/lnetgo/lnetgo/config"
	"github.com/lnetgo/lnetgo/wire"
)

// Only TCP lets two programs share a NID. On the other networks of a running kernel,
// doctor sends nothing itself, and has the kernel ping.

const needsOwnNID = "for which --nid must name a second address"

func (e *exam) onlyKernelSends(net wire.Net) bool {
	return e.kernelRuns() && net.Type() != wire.TCP && e.named(net)
}

// needsKernel reports whether every way to nid starts on such a network.
func (e *exam) needsKernel(nid wire.NID) bool {
	return !slices.ContainsFunc(e.hopsTo(nid), func(hop wire.NID) bool { return !e.onlyKernelSends(hop.Net()) }) && nid.IsValid()
}

func (e *exam) checkKernelInterface(ni config.NI) {
	link, found := e.linkOf(ni.NID)
	switch {
	case !found: // The addresses of kfi and gni are not IP's.
		e.step("interface", Noted, 0, "%s; kernel LNet owns it", ni.NID)
	case link.Up:
		e.step("interface", Noted, 0, "%s on %s, MTU %d; kernel LNet owns it", ni.NID, link.Name, link.MTU)
	default:
		f := linkDown(link.Name, ni.NID)
		severity := map[bool]Outcome{true: Failed, false: Warned}[e.needs(ni.Net) && !e.hasSpareFor(ni)]
		e.step("interface", severity, 0, "%s", f.Cause)
		e.find(severity, f)
		return
	}
	e.find(Noted, certain(NIDOwned, "", "kernel LNet owns %s, so it pings for doctor; ping and bench need a second address", ni.NID))
}

// walkByKernel pings the target and its gateways at once, so that they share one wait.
func (e *exam) walkByKernel() {
	if !e.hasTime("kernel ping") {
		return
	}
	type result struct {
		nid    wire.NID
		listed []wire.NID
		err    error
		took   time.Duration
	}
	target, nids := e.Target.NID, e.firstHops()
	if !slices.Contains(nids, target) {
		nids = append(nids, target)
	}
	ctx, cancel := e.share(lastShare)
	defer cancel()
	results := inParallel(nids, func(nid wire.NID) result {
		start := time.Now()
		listed, err := kernel.Ping(ctx, nid)
		return result{nid, listed, err, time.Since(start)}
	})
	gatewayAnswered := false
	for _, r := range results {
		if r.err == nil {
			e.step("kernel ping", Passed, r.took, "%s answered; it lists %s", r.nid, joinNIDs(r.listed))
			gatewayAnswered = true
			continue
		}
		e.step("kernel ping", Failed, r.took, "%s: %s", r.nid, describeFailure(r.err))
		switch {
		case errors.Is(r.err, kernel.ErrNoPing):
			e.find(Failed, noKernelPing(r.err))
		case r.nid != target:
			f := e.explainKernelPing(r.nid, r.err)
			e.find(Failed, certain(GatewayDown, f.Cure, "the gateway %s cannot be reached: %s", r.nid, f.Hedged()))
		case len(results) == 1:
			e.find(Failed, e.explainKernelPing(target, r.err))
		case gatewayAnswered:
			e.find(Failed, likely(NoWayBack, fmt.Sprintf("run `lnet doctor %s` on the gateway, and check `lnetctl route show` on %[1]s", target),
				"%s is down or has no route back, or the gateway does not forward", target))
		}
	}
	if e.isRouted(target) {
		e.untestedRouteBack(nids[0].Net())
	}
	e.untested("each rail, large messages and packet loss, " + needsOwnNID)
}

func noKernelPing(err error) Finding {
	return Finding{Code: NIDOwned, Local: true, Cause: err.Error(), Cure: "install lnetctl, or add a second address to the interface and give it with --nid"}
}

// explainKernelPing goes by this host's tables, since the kernel's error seldom names the cause.
func (e *exam) explainKernelPing(hop wire.NID, err error) Finding {
	var v evidence
	if i := slices.IndexFunc(e.NIs, func(ni config.NI) bool { return ni.Net == hop.Net() }); isRDMA(hop) {
		v.gather(e.host, e.NIs[i].NID, hop.Addr())
	}
	if v.detour != nil {
		f := *v.detour
		f.Likely = true
		return f
	} else if v.neighbour == neighbourSilent {
		return hostDown
	}
	return certain(Unreachable, "see `dmesg` here and there; with a second address on the interface, given with --nid, doctor finds the stage that fails",
		"kernel LNet cannot reach %s: %s", hop, describeFailure(err))
}
