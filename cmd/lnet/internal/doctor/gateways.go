package doctor

import (
	"fmt"
	"slices"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

// reachByGateways pings the target through each gateway that forwards, and returns
// a contact that succeeded.
func (e *exam) reachByGateways(gateways []wire.NID) *contact {
	paths := e.checkGateways(gateways)
	if len(paths) == 0 || !e.hasTime("ping") {
		return nil
	}
	ctx, cancel := e.share(contactShare)
	defer cancel()
	contacts := inParallel(paths, func(p path) *contact { return p.ping(ctx, 0) })
	answered := slices.IndexFunc(contacts, func(c *contact) bool { return c.err == nil })
	for _, c := range contacts {
		e.judgeRoutedPing(c, answered >= 0)
	}
	if answered < 0 {
		return nil
	}
	return contacts[answered]
}

// checkGateways returns the paths through those that forward. All are connected
// first, since an answer can come back by any of them, and none can dial us.
func (e *exam) checkGateways(gateways []wire.NID) (paths []path) {
	var direct, itself []path
	for _, gateway := range gateways {
		if p := e.checkRoute(gateway); p != nil {
			direct = append(direct, directPath(p, lustreAt(gateway)))
		}
	}
	if len(direct) == 0 || !e.hasTime("gateway") {
		return nil
	}
	ctx, cancel := e.share(contactShare)
	defer cancel()
	for _, c := range inParallel(direct, func(p path) *contact { return p.ping(ctx, 0) }) {
		gateway := c.hop.NID
		if c.err != nil {
			stage, what, _ := split(c.err)
			e.step("gateway", Failed, c.took(), "%s: %s: %s", gateway, stage, what)
			explain := e.explain
			if len(direct) == 1 { // else the time is better spent on the others
				explain = e.investigate
			}
			f := explain(c)
			if f.Cause = fmt.Sprintf("the gateway %s cannot be reached: %s", gateway, f.Hedged()); !f.Local {
				f.Code = GatewayDown
			}
			f.Likely = false
			e.find(Failed, f)
			continue
		}
		e.judgeHandshake(c)
		if f, faulty := judgeGateway(gateway, &c.info, e.Target.NID.Net()); faulty {
			e.step("gateway", Failed, c.took(), "%s answers, but does not forward to %s", gateway, e.Target.NID.Net())
			e.find(Failed, f)
			continue
		}
		e.step("gateway", Passed, c.took(), "%s is a router, with %s", gateway, describeNIs(c.info.NIs))
		paths = append(paths, path{c.probe, c.hop, e.Target})
		if slices.ContainsFunc(c.info.NIs, func(ni wire.PingNI) bool { return ni.NID == e.Target.NID }) {
			itself = []path{c.path}
		}
	}
	// Asked to forward to itself, a router logs an error and closes the connection.
	if itself != nil {
		e.step("gateway", Noted, 0, "%s is the gateway's own NID, so the rest goes to %s", e.Target.NID, itself[0].hop.NID)
		return itself
	}
	return paths
}

// judgeGateway applies the rules by which a kernel takes a route for dead. One
// that does not list the far network may reach it through another router.
func judgeGateway(gateway wire.NID, info *wire.PingInfo, far wire.Net) (f Finding, faulty bool) {
	if info.Features&wire.FeatureRoutingDisabled != 0 {
		return certain(NotForwarding, "run `lnetctl set routing 1` there (Lustre 2.17 then takes 110 s to start), or give its `lnet serve` --forward",
			"the gateway %s is up, but routing is off", gateway), true
	}
	var listed, up bool
	for _, ni := range info.NIs {
		if ni.NID.Net() == far {
			listed, up = true, up || ni.Status != wire.StatusDown
		}
	}
	if listed && !up {
		return certain(NotForwarding, fmt.Sprintf("check its link on %s, and that nodes there have a route through it: a router takes a silent network for down", far),
			"the gateway %s reports its side on %s down", gateway, far), true
	}
	return f, false
}

func (e *exam) judgeRoutedPing(c *contact, someAnswered bool) {
	gateway, target, near := c.hop.NID, c.target.NID, c.id.NID.Net()
	routeBack := fmt.Sprintf("check that `lnetctl route show` on %s has %s through this gateway", target, near)
	switch {
	case c.err != nil:
		stage, what, _ := split(c.err)
		e.step("ping", Failed, c.took(), "through %s: %s", gateway, what)
		switch {
		case stage != lnd.StageResponse || !isSilence(c.err):
			e.find(Failed, e.explain(c))
		case someAnswered:
			e.find(Failed, likely(NotForwarding, fmt.Sprintf("run `lnet doctor %s` on that gateway", target),
				"the gateway %s cannot reach %s, which answers through another", gateway, target))
		default:
			e.find(Failed, likely(NoWayBack, fmt.Sprintf("%s, and run `lnet doctor %s` on the gateway", routeBack, target),
				"%s is down, has no route back to %s, or replies through a gateway that we do not use", target, near))
		}
	case c.via != gateway:
		e.step("ping", Warned, c.took(), "went through %s, and came back through %s", gateway, c.via)
		e.find(Warned, certain(AsymmetricRoute, routeBack+": with drop_asym_route=1 it would drop these messages",
			"%s replies through %s to what it gets through %s", target, c.via, gateway))
	default:
		e.step("ping", Passed, c.took(), "answered through %s", gateway)
	}
}
