package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/rails"
	"github.com/lnetgo/lnetgo/internal/hostnet"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma"
	"github.com/lnetgo/lnetgo/wire"
)

// The parts of the time left that a stage may wait for.
const (
	contactShare = 0.6
	railShare    = 0.6
	lastShare    = 0.9
)

// walk takes the stages in order, as far as they pass.
func (e *exam) walk() {
	e.checkKernelView()
	if e.needsKernel(e.Target.NID) {
		e.walkByKernel()
		return
	}
	var c *contact
	if hops := e.firstHops(); hops[0] == e.Target.NID {
		c = e.reachDirectly()
	} else {
		c = e.reachByGateways(hops)
	}
	if c == nil {
		return
	}
	if c.routed() && !c.native && !e.mgsAnswered {
		e.untestedRouteBack(c.id.NID.Net())
	}
	e.checkDiscovery(c)
	e.checkDialBack(c)
	paths := e.checkLarge(e.checkRails(c))
	open := e.checkWayBack(paths)
	e.checkLoss(paths)
	e.checkEndToEnd(open, c.native)
}

// untestedRouteBack is for a kernel behind a gateway. It answers a ping through the gateway
// that the ping came by, but needs a route for anything else, such as the reply to an RPC.
func (e *exam) untestedRouteBack(net wire.Net) {
	e.untested(fmt.Sprintf("whether %s has a route back to %s", e.Target.NID, net))
}

// probesOn returns the local NIs on a network.
func (e *exam) probesOn(net wire.Net) []*probe {
	return slices.DeleteFunc(slices.Clone(e.probes), func(p *probe) bool { return p.id.NID.Net() != net })
}

// checkRoute chooses the local NI for a hop, or returns nil.
func (e *exam) checkRoute(hop wire.NID) *probe {
	start := time.Now()
	fail := func(f Finding) *probe {
		e.step("route", Failed, time.Since(start), "%s", f.Cause)
		e.find(Failed, f)
		return nil
	}
	candidates := e.probesOn(hop.Net())
	switch {
	case len(candidates) > 0:
	case e.driverFor(hop.Net()) == nil && (e.Kernel == nil || e.named(hop.Net())):
		f := certain(NoRoute, fmt.Sprintf("name a router with --route %s=GATEWAY", hop.Net()), "%s is neither a tcp nor an o2ib network", hop.Net())
		f.Local = true
		return fail(f)
	case len(e.NIs) > 0 && !e.named(hop.Net()):
		return fail(certain(NoRoute, e.routeCure(hop.Net()),
			"no local NI is on %s, and no LNet route leads there", hop.Net()))
	case e.hostAtFault: // the check of the interface has said why
		return nil
	default:
		_, err := rails.SourceAddr(hop.Addr())
		return fail(diagnose(cmp.Or(err, rails.ErrNoIPRoute), evidence{}))
	}
	straight := slices.IndexFunc(candidates, func(p *probe) bool { return findDetour(e.host, p.id.NID, hop.Addr()) == nil })
	p := candidates[max(straight, 0)]
	route, err := hostnet.RouteFrom(p.id.NID.Addr(), hop.Addr())
	way := fmt.Sprintf("%s to %s", p.id.NID, hop)
	switch {
	case errors.Is(err, errors.ErrUnsupported):
	case err != nil:
		return fail(certain(NoRoute, "check the address and this host's IP routes", "no IP route from %s to %s: %v", p.id.NID.Addr(), hop.Addr(), err))
	case route.Local:
		way += ", within this host"
	case route.Gateway.IsValid():
		way += fmt.Sprintf(", by %s and the IP gateway %s", route.Device, route.Gateway)
	default:
		way += ", on the link of " + route.Device
	}
	if f := findDetour(e.host, p.id.NID, hop.Addr()); f != nil {
		e.step("route", Warned, time.Since(start), "%s and not of %s", way, p.device)
		e.find(Warned, *f)
	} else {
		e.step("route", Passed, time.Since(start), "%s", way)
	}
	return p
}

func (e *exam) reachDirectly() *contact {
	p := e.checkRoute(e.Target.NID)
	if p == nil || !e.hasTime("connect") {
		return nil
	}
	ctx, cancel := e.share(contactShare)
	defer cancel()
	c := directPath(p, e.Target).ping(ctx, 0)
	e.reportStages(c)
	if c.err != nil {
		e.find(Failed, e.investigate(c))
		return nil
	}
	return c
}

// A stage is the stretch of a dial that ends at a milestone.
type stage struct {
	name   string
	end    lnd.Milestone
	detail string
}

func (e *exam) stagesOf(c *contact) []stage {
	port := "a source port below 1024"
	if c.highPort {
		port = "a source port above 1023"
	}
	hop := c.hop.NID
	if isRDMA(hop) {
		resolved := "the address and route"
		if c.inSoftware() {
			resolved = "the route" // ARP comes with the request
		}
		return []stage{
			{"connect", lnd.Resolved, fmt.Sprintf("resolved %s of %s", resolved, hop.Addr())},
			{"handshake", lnd.Established, fmt.Sprintf("rdma_cm port %d accepted %s, queue depth %d", e.rdma.Port, port, c.counter("queue_depth"))},
		}
	}
	return []stage{
		{"connect", lnd.Connected, fmt.Sprintf("TCP port %d is open", e.tcp.Port)},
		{"acceptor", lnd.Answered, fmt.Sprintf("it has the NID %s, and takes %s", hop, port)},
		{"HELLO", lnd.Established, fmt.Sprintf("it is %s, and knows us as %s", c.hop, c.knownAs)},
	}
}

func (p *probe) counter(name string) uint64 { return p.ni.(lnd.Counting).Counters()[name] }

// reportStages records the stages of a contact that dialled, up to one that failed.
func (e *exam) reportStages(c *contact) {
	from := c.began
	failed := func(name string) {
		_, what, _ := split(c.err)
		e.step(name, Failed, c.ended.Sub(from), "%s", what)
	}
	for _, s := range e.stagesOf(c) {
		if !c.reached(s.end) {
			failed(s.name)
			return
		}
		outcome := Passed
		if s.end == lnd.Established && e.judgeHandshake(c) {
			outcome = Warned
		}
		e.step(s.name, outcome, c.passed[s.end].Sub(from), "%s", s.detail)
		from = c.passed[s.end]
	}
	if c.err != nil {
		failed("ping")
		return
	}
	e.step("ping", Passed, c.ended.Sub(from), "answered")
}

// judgeHandshake reports whether it found something amiss in one that succeeded.
func (e *exam) judgeHandshake(c *contact) bool {
	if c.translated() {
		e.find(Warned, certain(NAT, natCure, "NAT is on the path: %s sees %s as %s, and cannot dial back", c.hop.NID, c.id.NID, c.knownAs))
		return true
	}
	if !isRDMA(c.hop.NID) {
		return false
	}
	asked, got := cmp.Or(e.rdma.QueueDepth, rdma.DefaultQueueDepth), int(c.counter("queue_depth"))
	if got >= asked {
		return false
	}
	cure := fmt.Sprintf("set ko2iblnd's peer_credits alike on both ends: %d here, or %d there", got, asked)
	if c.counter("queue_depth_lowered_total") > 0 {
		e.find(Warned, certain(QueueDepth, cure, "%s rejects a queue depth of %d, and logs that, before it accepts %d", c.hop.NID, asked, got))
	} else {
		e.find(Warned, certain(QueueDepth, cure, "%s grants a queue depth of only %d for our %d", c.hop.NID, got, asked))
	}
	return true
}

// translated reports that the first hop sees another address than ours.
func (c *contact) translated() bool { return c.knownAs.Addr() != c.id.NID.Addr() }

// explain diagnoses a failed contact from what is at hand.
func (e *exam) explain(c *contact) Finding {
	v := evidence{rdma: isRDMA(c.hop.NID), port: e.tcp.Port, icmp: c.icmp}
	if v.rdma {
		v.port = e.rdma.Port
	}
	v.gather(e.host, c.id.NID, c.hop.NID.Addr())
	return diagnose(c.err, v)
}
