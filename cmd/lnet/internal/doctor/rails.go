package doctor

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/rails"
	"github.com/lnetgo/lnetgo/config"
	"github.com/lnetgo/lnetgo/wire"
)

func describeNIs(nis []wire.PingNI) string {
	nids := make([]wire.NID, len(nis))
	for i, ni := range nis {
		nids[i] = ni.NID
	}
	return joinNIDs(nids)
}

// checkDiscovery reads the ping info as a kernel's discovery would. It leaves out
// the push, which would change the peer's record of this host.
func (e *exam) checkDiscovery(c *contact) {
	start, info := time.Now(), &c.info
	var traits []string
	for _, t := range []struct {
		feature wire.Features
		with    string
		without string
	}{
		{wire.FeatureMultiRail, "Multi-Rail", "not Multi-Rail"},
		{wire.FeatureDiscovery, "discovery on", "discovery off"},
		{wire.FeatureRoutingDisabled, "not a router", "a router"},
	} {
		if info.Features&t.feature != 0 {
			traits = append(traits, t.with)
		} else {
			traits = append(traits, t.without)
		}
	}
	outcome := Passed
	for _, ni := range info.NIs {
		if !e.mayContact(ni.NID) {
			outcome = Warned
			e.find(Warned, certain(BadNIDList, "remove that NI there, with `lnetctl net del`",
				"the peer lists %s, which does not lead to it from here; peers will send a share of their messages there", ni.NID))
		}
	}
	e.step("discovery", outcome, time.Since(start), "%s; it lists %s", strings.Join(traits, ", "), describeNIs(info.NIs))
}

// mayContact is false for a listed address that cannot be a remote peer's own,
// such as that of a container bridge which this host has too.
func (e *exam) mayContact(nid wire.NID) bool {
	ours := func(nid wire.NID) bool {
		return nid.Addr().IsLoopback() || attachments(e.host, func(a attachment) bool { return a.Addr() == nid.Addr() }) != nil
	}
	return !nid.Addr().IsValid() || ours(e.Target.NID) || nid.Addr().IsGlobalUnicast() && !ours(nid) || nid == e.Target.NID
}

// checkRails pings each NID that the peer lists from each local NI that leads to
// it, as Multi-Rail would. It returns the paths that work.
func (e *exam) checkRails(first *contact) []path {
	var paths []path
	seen := map[wire.NID]bool{}
	// A router also reports a network down that is only quiet, so a ping must decide.
	isRouter := first.info.Features&wire.FeatureRoutingDisabled == 0
	for _, ni := range first.info.NIs {
		if seen[ni.NID] || !e.mayContact(ni.NID) {
			continue
		}
		seen[ni.NID] = true
		ways, why := e.pathsTo(ni.NID, first)
		switch {
		case len(ways) == 0:
			if e.step("rail", Skipped, 0, "%s: %s", ni.NID, why); e.named(ni.NID.Net()) {
				e.untested("the rail to " + ni.NID.String())
			}
		case ni.Status == wire.StatusDown && ni.NID != e.Target.NID && !isRouter:
			e.step("rail", Failed, 0, "%s: the peer reports it down", ni.NID)
			e.find(Failed, certain(DeadRail, "check that link there; `lnetctl net show -v` names its interface", "the peer's rail %s is down", ni.NID))
		default:
			paths = append(paths, ways...)
		}
	}
	working := []path{first.path}
	if len(paths) == 0 || !e.hasTime("rail") {
		return working
	}
	ctx, cancel := e.share(railShare)
	defer cancel()
	for _, c := range inParallel(paths, func(p path) *contact { return p.ping(ctx, 0) }) {
		way := fmt.Sprintf("%s to %s", c.id.NID, c.target.NID)
		switch {
		case c.err != nil:
			stage, what, _ := split(c.err)
			e.step("rail", Failed, c.took(), "%s: %s: %s", way, stage, what)
			f := e.explain(c)
			e.find(Failed, certain(DeadRail, f.Cure+"; until then, take the NI out of LNet, or a share of all messages will stall",
				"the rail from %s is dead: %s", way, f.Hedged()))
		case !slices.ContainsFunc(c.info.NIs, func(ni wire.PingNI) bool { return ni.NID == first.info.NIs[0].NID }):
			e.step("rail", Failed, c.took(), "%s: another node answers, with %s", way, describeNIs(c.info.NIs))
			e.find(Failed, certain(BadNIDList, "give one of the two another address", "the peer lists %s, but another node answers there", c.target.NID))
		default:
			e.step("rail", Passed, c.took(), "%s", way)
			if c.path != first.path && !c.routed() {
				working = append(working, c.path)
			}
		}
	}
	return working
}

// pathsTo returns the ways to one of the peer's NIDs, or why there is none.
func (e *exam) pathsTo(nid wire.NID, first *contact) (paths []path, why string) {
	to := wire.ProcessID{NID: nid, PID: e.Target.PID}
	if first.routed() && nid.Net() == e.Target.NID.Net() {
		return []path{{first.probe, first.hop, to}}, ""
	}
	if !first.routed() && first.hop.NID.Net() != nid.Net() && nid.Net() == e.Target.NID.Net() {
		return nil, "it is on the far side of the gateway"
	}
	why = fmt.Sprintf("this host has no working NI on %s", nid.Net())
	probes := e.probesOn(nid.Net())
	if len(e.NIs) == 0 {
		probes, why = e.probeByRouting(nid)
	}
	for _, p := range probes {
		if p.id.NID.Addr().Is4() == nid.Addr().Is4() {
			paths = append(paths, directPath(p, to))
		}
	}
	return paths, why
}

// probeByRouting takes this host to be on the target's network, and on any other
// whose subnet it shares. A default route says nothing of LNet's networks.
func (e *exam) probeByRouting(nid wire.NID) (probes []*probe, why string) {
	onLink := attachments(e.host, func(a attachment) bool { return a.Contains(nid.Addr()) }) != nil
	if e.driverFor(nid.Net()) == nil || !onLink && nid.Net() != e.Target.NID.Net() {
		return nil, "this host is not on its subnet; --nid names an NI to try it from"
	}
	addr, err := rails.SourceAddr(nid.Addr())
	if err != nil { // on the target's network a kernel would send there all the same
		return e.probesOn(nid.Net()), "no IP route leads there"
	}
	source := wire.NIDFromAddr(nid.Net(), addr)
	if i := slices.IndexFunc(e.probes, func(p *probe) bool { return p.id.NID == source }); i >= 0 {
		return e.probes[i : i+1], ""
	}
	if !e.mayAssume(source) {
		return nil, "this host has no RDMA device there; --nid names an NI to try it from"
	}
	p, trouble := e.openInterface(config.NI{Net: nid.Net(), NID: source})
	if trouble != nil {
		return nil, trouble.Cause
	}
	return []*probe{p}, ""
}
