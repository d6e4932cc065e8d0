package config

import (
	"fmt"
	"slices"
	"strings"

	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// checkWhole makes the checks that need the whole file.
func (b *builder) checkWhole() {
	if len(b.NIs)+len(b.Routes)+len(b.Peers)+len(b.Policies)+len(b.Global)+len(b.Buffers)+len(b.Options)+len(b.Own)+len(b.Serve) == 0 {
		b.warnf(0, "it sets nothing for LNet on this host")
	}
	if len(b.kernelTuning) > 0 {
		b.warnf(b.kernelTuningLine, "these only tune a kernel, and are ignored: %s", strings.Join(b.kernelTuning, ", "))
	}
	b.checkGlobals()
	for i, ni := range b.NIs {
		b.checkTunables(b.niLines[i], ni)
		for _, earlier := range b.NIs[:i] {
			b.checkPair(b.niLines[i], earlier, ni)
		}
	}
	for i, r := range b.Routes {
		if why := b.whyUnusable(r); why != "" {
			b.warnf(b.routeLines[i], "the route to %s through %s is skipped: %s", r.Net, r.Gateway, why)
		}
	}
}

func (b *builder) checkGlobals() {
	retries, line := b.Global["retry_count"], b.globalLines["retry_count"]
	if timeout, ok := b.Global["transaction_timeout"]; ok && retries > timeout {
		b.failf(line, "retry_count %d exceeds transaction_timeout %d, which leaves an attempt under a second; lower it", retries, timeout)
	}
	if sensitivity, ok := b.Global["health_sensitivity"]; ok && sensitivity == 0 && retries > 0 {
		b.warnf(line, "a kernel refuses retry_count %d while health_sensitivity is 0", retries)
	}
	if b.Global["routing"] == 1 && len(b.NIs) > 0 && !slices.ContainsFunc(b.NIs, func(ni NI) bool { return ni.Net != b.NIs[0].Net }) {
		b.warnf(b.globalLines["routing"], "routing is on, but %s is the only network, so there is nothing to forward to", b.NIs[0].Net)
	}
}

func (b *builder) checkTunables(line int, ni NI) {
	perPeer, total := ni.Tunables["peer_credits"], ni.Tunables["credits"]
	if total > 0 && perPeer > total {
		b.warnf(line, "%s has peer_credits %d but only %d credits in all, which is the real limit", ni.Net, perPeer, total)
	}
	if ni.Net.Type() != wire.O2IB || perPeer <= 0 {
		return
	}
	if depth := queueDepth(perPeer); depth != perPeer {
		b.warnf(line, "%s has peer_credits %d, but an o2ib queue depth is 8 to 255, so it becomes %d", ni.Net, perPeer, depth)
	} else if mark := ni.Tunables["peercredits_hiw"]; mark != 0 && (mark < perPeer/2 || mark >= perPeer) {
		b.warnf(line, "%s has peercredits_hiw %d, which a kernel moves to between %d and %d for peer_credits %d", ni.Net, mark, perPeer/2, perPeer-1, perPeer)
	}
}

func queueDepth(peerCredits int) int { return min(max(peerCredits, 8), 255) }

func (b *builder) checkPair(line int, first, second NI) {
	for _, name := range []string{"conns_per_peer", "tos"} {
		x, y := first.Tunables[name], second.Tunables[name]
		if first.Net.Type() == second.Net.Type() && max(x, 0) != max(y, 0) {
			b.warnf(line, "the %s interfaces differ in %s; here the highest applies to them all", first.Net.Type(), name)
		}
	}
	for _, k := range netKeys {
		x, xSet := first.Tunables[k.name]
		if y, ySet := second.Tunables[k.name]; first.Net == second.Net && xSet && ySet && x != y {
			b.warnf(line, "the interfaces of %s differ in %s; a kernel gives them all the first one's, %d", first.Net, k.name, x)
		}
	}
	subnet := b.host.named(first.Interface).subnet(first.NID.Addr())
	if subnet.IsValid() && first.Interface != second.Interface && subnet == b.host.named(second.Interface).subnet(second.NID.Addr()) {
		b.warnf(line, "%s and %s share the subnet %s; without a source routing rule for each, all their traffic leaves by one", first.Interface, second.Interface, subnet)
	}
}

// whyUnusable says why r cannot serve a node with the NIs of s, or returns "".
// With no NIs there is no telling yet.
func (s *Settings) whyUnusable(r transport.Route) string {
	reachable := len(s.NIs) == 0
	for _, ni := range s.NIs {
		switch {
		case ni.Net == r.Net:
			return fmt.Sprintf("this host is on %s itself", r.Net)
		case ni.NID == r.Gateway:
			return "this host is that gateway"
		case ni.Net == r.Gateway.Net():
			reachable = true
		}
	}
	if !reachable {
		return fmt.Sprintf("this host is not on %s", r.Gateway.Net())
	}
	return ""
}
