package survey

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/survey/probe"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/survey/report"
	"github.com/lnetgo/lnetgo/internal/blame"
	"github.com/lnetgo/lnetgo/internal/parallel"
	"github.com/lnetgo/lnetgo/internal/units"
	"github.com/lnetgo/lnetgo/wire"
)

// gatewayTests is how many pairs must fail through a gateway before it is blamed.
const gatewayTests = 3

// A gateway is one NID of a router, with one network that members reach through it.
type gateway struct {
	probe.Route
	// The senders have the route, and the receivers are on its far side. Both index rails.
	senders, receivers []int
	tests              []blame.Test
	// routerAtFault says that a finding already names a rail that its tests would pass through.
	routerAtFault bool
	// nearUplink says that one of its two networks has a fault between groups.
	nearUplink bool
}

// listGateways finds the routes that lead from one member to another. A receiver must have a
// way back, or its failures would be laid to the gateway.
func (c *console) listGateways() {
	byNet := make(map[wire.Net][]int)
	for i, rail := range c.rails {
		if rail.Kind != blame.Console {
			byNet[rail.NID.Net()] = append(byNet[rail.NID.Net()], i)
		}
	}
	known := make(map[probe.Route]*gateway)
	for i, rail := range c.rails {
		if rail.Kind != blame.Member {
			if rail.Kind != blame.Console && len(byNet) > 1 {
				c.note("", "A kernel does not tell its routes, so gateways that only kernels use were not tested")
			}
			continue
		}
		for _, route := range c.members[rail.Node].routes {
			if route.Gateway.Net() != rail.NID.Net() || byNet[route.Net] == nil {
				continue
			}
			key := probe.Route{Net: route.Net, Gateway: route.Gateway}
			if known[key] == nil {
				known[key] = &gateway{Route: route, receivers: slices.DeleteFunc(slices.Clone(byNet[route.Net]), func(far int) bool {
					m := c.members[c.rails[far].Node]
					return m.hasAgent && !slices.ContainsFunc(m.routes, func(back probe.Route) bool { return back.Net == rail.NID.Net() })
				})}
				c.gateways = append(c.gateways, known[key])
			}
			known[key].senders = append(known[key].senders, i)
		}
	}
}

// avoidFaults keeps the faults that were found among the rails from being laid to a gateway.
func (c *console) avoidFaults() {
	faulty, grouped, splitNets := make(map[wire.NID]bool), make(map[wire.NID]bool), make(map[wire.Net]bool)
	for _, f := range c.report.Findings {
		faulty[f.NID] = true
		for _, nid := range f.NIDs {
			if f.Code == "between-groups" {
				grouped[nid], splitNets[nid.Net()] = true, true
			}
		}
	}
	// Any good test clears a gateway, so it is tried from both sides of a weak uplink in turn.
	choose := func(rails []int) (chosen []int) {
		var inside, outside []int
		for _, rail := range rails {
			switch r := c.rails[rail]; {
			case faulty[r.NID] || c.members[r.Node].lost:
			case grouped[r.NID]:
				inside = append(inside, rail)
			default:
				outside = append(outside, rail)
			}
		}
		if inside == nil || outside == nil {
			return append(inside, outside...)
		}
		for i := range max(len(inside), len(outside)) {
			chosen = append(chosen, outside[i%len(outside)], inside[i%len(inside)])
		}
		return chosen
	}
	for _, g := range c.gateways {
		g.senders, g.receivers = choose(g.senders), choose(g.receivers)
		g.nearUplink = splitNets[g.Gateway.Net()] || splitNets[g.Net]
		if own := slices.IndexFunc(c.rails, func(r blame.Rail) bool { return r.NID == g.Gateway }); own >= 0 {
			g.routerAtFault = slices.ContainsFunc(c.rails, func(r blame.Rail) bool {
				return r.Node == c.rails[own].Node && faulty[r.NID] && (r.NID == g.Gateway || r.NID.Net() == g.Net)
			})
		}
	}
}

// testGateways sends data through each gateway between rails that are not at fault, until one
// pair is good or several have failed. It tests a router by one NID at a time.
func (c *console) testGateways(ctx context.Context) {
	c.avoidFaults()
	for ctx.Err() == nil {
		round, pairs, waiting := c.gatewayRound()
		if round == nil {
			break
		}
		left := (waiting + len(round) - 1) / len(round)
		c.Progress(Progress{"testing gateways", c.report.Rounds, c.report.Rounds + left, time.Duration(left) * c.roundTime()})
		parallel.Each(round, len(round), func(i int, g *gateway) {
			p := pairs[i]
			g.tests = append(g.tests, blame.Test{Pair: p, Round: c.report.Rounds, Outcome: c.test(ctx, c.rails[p.From], c.rails[p.To], g.Gateway)})
		})
		c.report.Rounds++
		c.judgeGateways()
	}
	c.report.Partial = ctx.Err() != nil
	c.reportGateways()
}

func (g *gateway) good() bool {
	return slices.ContainsFunc(g.tests, func(t blame.Test) bool { return t.Symptom == blame.Good })
}

func (c *console) gatewayRound() (round []*gateway, pairs []blame.Pair, waiting int) {
	busyNodes, busyRouters := make(map[int]bool), make(map[wire.NID]bool)
	// take returns a free rail. The start differs with each test of a gateway.
	take := func(rails []int, start, notNode int) int {
		for i := range rails {
			if rail := rails[(start+i)%len(rails)]; !busyNodes[c.rails[rail].Node] && c.rails[rail].Node != notNode {
				return rail
			}
		}
		return -1
	}
	for i, g := range c.gateways {
		if g.routerAtFault || g.good() || len(g.tests) == gatewayTests {
			continue
		}
		waiting++
		from := take(g.senders, gatewayTests*i+len(g.tests), -1)
		if from < 0 || busyRouters[g.Router] {
			continue
		}
		if to := take(g.receivers, gatewayTests*i+len(g.tests), c.rails[from].Node); to >= 0 {
			busyNodes[c.rails[from].Node], busyNodes[c.rails[to].Node], busyRouters[g.Router] = true, true, true
			round, pairs = append(round, g), append(pairs, blame.Pair{From: from, To: to})
		}
	}
	return round, pairs, waiting
}

// judgeGateways compares each with the others between the same two networks.
func (c *console) judgeGateways() {
	alike := make(map[[2]wire.Net][]*blame.Test)
	for _, g := range c.gateways {
		for i := range g.tests {
			nets := [2]wire.Net{g.Gateway.Net(), g.Net}
			alike[nets] = append(alike[nets], &g.tests[i])
		}
	}
	for _, tests := range alike {
		usual := blame.UsualOf(tests)
		for _, t := range tests {
			t.Usual, t.Symptom = usual, t.Judge(usual, cmp.Or(c.Expect, blame.SlowBelow*usual.Rate), 1)
		}
	}
}

// hasRival reports whether the bandwidth of another router was measured between the same networks.
func (c *console) hasRival(g *gateway) bool {
	return slices.ContainsFunc(c.gateways, func(other *gateway) bool {
		return other.Router != g.Router && other.Net == g.Net && other.Gateway.Net() == g.Gateway.Net() && blame.Summarize(other.tests).Rate > 0
	})
}

// reportGateways makes one finding of a router that fails by several NIDs or to several networks.
func (c *console) reportGateways() {
	blamed := make(map[wire.NID]int)
	for _, g := range c.gateways {
		for _, t := range g.tests {
			c.listTest(t, g.Gateway)
		}
		telling := slices.DeleteFunc(slices.Clone(g.tests), func(t blame.Test) bool {
			return t.Symptom == blame.Unknown || g.good() && t.Symptom != blame.Good
		})
		typical := blame.Summarize(telling)
		c.report.Gateways = append(c.report.Gateways, report.Gateway{
			NID: g.Gateway, Net: g.Net, Figures: figuresOf(typical, len(telling)), Latency: latencyOf(typical),
		})
		switch name := fmt.Sprintf("%s to %s", g.Gateway, g.Net); {
		case g.good() && typical.Rate > 0 && c.Expect == 0 && !c.hasRival(g):
			c.note(name, "No other router joins the same networks, so a slow gateway cannot be told from a sound one; give --expect")
		case len(telling) > 0 || c.report.Partial:
		case g.routerAtFault:
			c.note(name, "These gateways were not tested, because their router has a finding")
		case len(g.tests) > 0:
			c.note(name, "These gateways were not judged: "+cmp.Or(blame.Summarize(g.tests).Error, "the hosts were too busy"))
		default:
			c.note(name, "These gateways were not tested, for want of a sound pair of members with routes both ways")
		}
		if len(telling) == 0 || g.good() {
			continue
		}
		if at, known := blamed[g.Router]; known {
			if f := &c.report.Findings[at]; f.NID != g.Gateway {
				f.Direction, f.NIDs = blame.Both.String(), append(f.NIDs, g.Gateway)
			}
			continue
		}
		last := telling[len(telling)-1]
		f := report.Finding{
			Code: "gateway-" + typical.Symptom.String(), NID: g.Gateway, NIDs: []wire.NID{g.Gateway}, Direction: blame.In.String(),
			Likely:   len(telling) < gatewayTests || !slices.ContainsFunc(telling, func(t blame.Test) bool { return t.From != last.From && t.To != last.To }),
			Cause:    fmt.Sprintf("on the way to %s, %s", g.Net, c.describe(typical)),
			Evidence: fmt.Sprintf("failed %s through it, between rails that are not at fault", units.Plural(len(telling), "test")),
			Cure:     "check that the router is up and forwards, and survey its own rails on both networks",
		}
		if typical.Symptom <= blame.Slow && typical.Busy() {
			f.Likely, f.Evidence = true, f.Evidence+"; their hosts were short of processor time"
		}
		if g.nearUplink {
			f.Likely, f.Evidence = true, f.Evidence+"; they may have crossed a faulty uplink"
		}
		blamed[g.Router], c.report.Findings = len(c.report.Findings), append(c.report.Findings, f)
	}
}
