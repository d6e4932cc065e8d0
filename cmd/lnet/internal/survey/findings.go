package survey

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/lnetgo/lnetgo/bench/selftest"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/survey/probe"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/survey/report"
	"github.com/lnetgo/lnetgo/internal/blame"
	"github.com/lnetgo/lnetgo/internal/units"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// leaveOut makes a finding of a node that cannot take part.
func (c *console) leaveOut(m *member, err error) {
	f := report.Finding{
		Code: "not-a-member", NID: m.NID, Name: m.Name, Direction: blame.Both.String(),
		Cause: strings.ReplaceAll(err.Error(), fmt.Sprintf("selftest on %s: ", m.NID), ""),
		Cure:  "load lnet_selftest there, or run 'lnet serve --selftest' and let this console use it",
	}
	_, unreachable := errors.AsType[*transport.Error](err)
	switch {
	case errors.Is(err, selftest.ErrBusy):
		f.Code, f.Cure = "busy", "let that session finish, or end it; the node was left alone"
	case errors.Is(err, selftest.ErrNotMember):
		f.Cause, _, _ = strings.Cut(f.Cause, ";")
	case m.rails == nil || unreachable || errors.Is(err, transport.ErrTimeout):
		f.Code, f.Cure = "node-down", "check its power, its cable and that LNet runs there; 'lnet doctor' tells which"
		if m.NID.IsValid() && m.rails == nil {
			f.Evidence = "it was tried by this NID alone, so any other rail of it may still work"
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.report.Findings = append(c.report.Findings, f)
}

// symptoms has the code of each symptom at a rail, and its cure.
var symptoms = map[blame.Symptom]struct{ code, cure string }{
	blame.Down:      {"rail-down", "check the cable, the switch port and its VLAN or partition, and any firewall"},
	blame.LargeLost: {"mtu", "give the interface and its switch port the MTU of the rest of the network"},
	blame.Lossy:     {"lossy", "read the error counters of the port and the switch; reseat or replace the cable or transceiver"},
	blame.Slow:      {"slow", "check the negotiated speed and width of the link and its PCIe slot, and any rate limit on the port"},
	blame.Delayed:   {"latency", "check for a detour in the fabric, interrupt coalescing, and power saving on the host"},
}

// describe says what a bad test was like.
func (c *console) describe(t blame.Test) string {
	switch t.Symptom {
	case blame.Down:
		return "pings fail: " + t.Error
	case blame.LargeLost:
		return fmt.Sprintf("pings pass, but messages of %s or more do not", units.Size(probe.LightSize))
	case blame.Lossy:
		return fmt.Sprintf("%.1f%% of packets are lost under light load (%d of %d)", 100*float64(t.Lost)/float64(max(t.Packets, 1)), t.Lost, t.Packets)
	case blame.Delayed:
		return fmt.Sprintf("a round trip takes %s, where %s is usual", units.Duration(t.Latency), units.Duration(t.Usual.Latency))
	}
	if c.Expect > 0 {
		return fmt.Sprintf("%s, %.0f%% of the %s expected", units.Rate(t.Rate), 100*t.Rate/c.Expect, units.Rate(c.Expect))
	}
	return fmt.Sprintf("%s, %.0f%% of the usual %s", units.Rate(t.Rate), 100*t.Rate/t.Usual.Rate, units.Rate(t.Usual.Rate))
}

func (c *console) detailsOf(rail blame.Rail) (name string, details probe.Rail) {
	m := c.memberAt(rail)
	if m == nil {
		return "this host", details
	}
	return m.Name, m.rails[slices.IndexFunc(m.rails, func(r probe.Rail) bool { return r.NID == rail.NID })]
}

func (c *console) finding(found blame.Finding) report.Finding {
	symptom, tests := symptoms[found.Evidence.Symptom], units.Plural(found.Failed, "test")
	f := report.Finding{Code: symptom.code, Direction: found.Direction.String(), Likely: found.Likely, Cause: c.describe(found.Evidence), Cure: symptom.cure}
	for _, rail := range found.Rails {
		f.NIDs = append(f.NIDs, c.rails[rail].NID)
	}
	switch found.Place {
	case blame.AtRail:
		name, details := c.detailsOf(c.rails[found.Rails[0]])
		f.NID, f.NIDs, f.Name, f.Device = details.NID, nil, name, details.Device
		if details.LinkDown {
			f.Cause = "its link is down"
		}
		f.Evidence = fmt.Sprintf("failed %s with %s that passed with others", tests, units.Plural(found.Partners, "partner"))
		if found.Intermittent {
			f.Evidence += "; it passed at other times"
		}
		if found.Evidence.Symptom <= blame.Slow && c.mayBeBusyKernel(c.rails[found.Rails[0]]) {
			f.Likely, f.Cure = true, "see first that the host is idle, which a kernel does not tell; then "+f.Cure
		}
	case blame.BusyHost:
		f.Code, f.NID, f.Cause = "host-busy", f.NIDs[0], "it fell short while the hosts were short of processor time, which may be the whole cause"
		f.Name, _ = c.detailsOf(c.rails[found.Rails[0]])
		f.Evidence = fmt.Sprintf("in %s, %.1f threads were waiting for a processor, and lnet stood still for %.0f%% of the time",
			tests, found.Evidence.Waiting, 100*min(found.Evidence.Paused, 1))
		if e := found.Evidence; e.Rate > 0 {
			f.Evidence += fmt.Sprintf("; it had %s, where %s would be right", units.Rate(e.Rate), units.Rate(cmp.Or(c.Expect, e.Usual.Rate)))
		}
		f.Cure = "stop what else runs there, or give lnet more processors, and survey it again"
	case blame.BetweenGroups:
		f.Code, f.Cause = "between-groups", "between these and the rest of their network, "+f.Cause
		f.Evidence = fmt.Sprintf("they are good among themselves, and failed %s with others", tests)
		f.Cure = "check the uplinks of the switch that they share; an oversubscribed one looks the same"
	case blame.OnPath:
		f.Code, f.Cause = "path", "between these two alone, "+f.Cause
		f.Evidence = fmt.Sprintf("failed %s together, and each is good with others", tests)
		f.Cure = "check the links between their switches, such as one member of a LAG, and filters for the pair"
	case blame.Undecided:
		f.Code = "undecided"
		f.Evidence = fmt.Sprintf("%s failed, and no partner is known to be good, so the ends cannot be told apart", tests)
		f.Cure = "survey them again with two nodes that are known to be good; meanwhile " + f.Cure
		if found.Evidence.Busy() {
			f.Evidence += "; the hosts were also short of processor time"
		}
	}
	return f
}

// mayBeBusyKernel reports that nothing shows the host of a rail to have had time for its tests:
// it does not tell, and no other rail of it has passed.
func (c *console) mayBeBusyKernel(rail blame.Rail) bool {
	for i, other := range c.rails {
		if other.Node == rail.Node && other.NID != rail.NID && c.analysis.Cleared(i) == blame.Both {
			return false
		}
	}
	return !c.memberAt(rail).hasAgent
}

func figuresOf(t blame.Test, tests int) report.Figures {
	f := report.Figures{Tests: tests, Rate: t.Rate, Packets: t.Packets, Lost: t.Lost}
	if t.Usual.Rate > 0 {
		f.Share = t.Rate / t.Usual.Rate
	}
	return f
}

func latencyOf(t blame.Test) float64 { return units.Microseconds(t.Latency) }

func (c *console) listTest(t blame.Test, gateway wire.NID) {
	c.report.Tests = append(c.report.Tests, report.Test{
		Round: t.Round + 1, From: c.rails[t.From].NID, To: c.rails[t.To].NID, Gateway: gateway, Result: t.Symptom.String(),
		Rate: t.Rate, Latency: latencyOf(t), Packets: t.Packets, Lost: t.Lost, Stalls: t.Stalls, Error: t.Error,
	})
}

// judgeRails enters the findings, each rail's figures, and what was not measured.
func (c *console) judgeRails() {
	named := make(map[int]bool)
	for _, found := range c.analysis.Findings() {
		c.report.Findings = append(c.report.Findings, c.finding(found))
		for _, rail := range found.Rails {
			named[rail] = true
		}
	}
	for _, t := range c.analysis.Tests() {
		c.listTest(t, wire.NID{})
	}
	places, consoleNets := make(map[wire.NID]int), make(map[wire.Net]bool)
	for i, rail := range c.rails {
		if rail.Kind == blame.Console {
			consoleNets[rail.NID.Net()] = true
		} else {
			places[rail.NID] = i
		}
	}
	for _, m := range c.members {
		for _, details := range m.rails {
			rail := report.Rail{NID: details.NID, Node: m.NID, Name: m.Name, Device: details.Device, Speed: details.Speed, Verbs: details.Verbs, Kernel: !m.native}
			if i, listed := places[rail.NID]; !listed {
				c.note(rail.NID.String(), "Not tested, because a kernel's selftest has room for IPv4 NIDs only")
			} else if in, out := c.measure(i, &rail); !named[i] && !m.lost {
				c.noteGaps(i, in, out, consoleNets[rail.NID.Net()])
			}
			c.report.Rails = append(c.report.Rails, rail)
		}
	}
	if c.analysis.Busy() {
		c.note("", "The hosts were short of processor time in most tests, so the fabric may be faster than these figures")
	}
	if c.Load == 0 {
		c.note("", "Bandwidth was not measured")
	} else if c.Expect == 0 {
		for _, i := range c.analysis.Uncompared() {
			c.note(c.rails[i].NID.String(), "No other pair is like these in link speed and kind of node, so a slow one cannot be told from a sound one; give --expect")
		}
	}
}

func (c *console) measure(i int, rail *report.Rail) (in, out blame.Test) {
	in, inTests := c.analysis.Typical(i, blame.In)
	out, outTests := c.analysis.Typical(i, blame.Out)
	rail.In, rail.Out, rail.Latency = figuresOf(in, inTests), figuresOf(out, outTests), cmp.Or(latencyOf(out), latencyOf(in))
	rail.Passed = c.analysis.Cleared(i) == blame.Both
	return in, out
}

func (c *console) noteGaps(i int, in, out blame.Test, withConsole bool) {
	rail := c.rails[i]
	note := func(text string) { c.note(rail.NID.String(), text) }
	switch cleared := c.analysis.Cleared(i); {
	case cleared != blame.Both && c.report.Partial:
		note("Not judged before the interruption")
	case cleared != blame.Both && (in.Busy() || out.Busy()):
		note("Not judged, because the hosts were too busy")
	case cleared != blame.Both && cmp.Or(in.Error, out.Error) != "":
		note("Not judged: " + cmp.Or(in.Error, out.Error))
	case cleared != blame.Both:
		note("Not judged in both directions, for want of a sound partner on their network")
	case c.analysis.Doubtful(i):
		note("These passed, but were slow in several tests while their hosts were busy")
	case out.Packets == 0 && in.Packets == 0:
		note("Loss was not measured, because no sender told its retransmissions")
	case out.Packets == 0 && rail.Kind == blame.Member && withConsole:
		note("Outbound loss was not measured, for want of another member to send to")
	case out.Packets == 0:
		note("Outbound loss was not measured, because these do not tell their retransmissions")
	case in.Packets == 0:
		note("Inbound loss was not measured, because their partners do not tell their retransmissions")
	}
	if withConsole && rail.Kind == blame.Passive && c.Load > 0 {
		note("Kernels cannot be held to one of several rails, so this host measured these, and its own link bounds their bandwidth")
	}
}
