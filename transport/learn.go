package transport

import (
	"errors"
	"slices"

	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/wire"
)

// learn takes in the ping info that came from p.
func (n *Node) learn(p *remote, info *wire.PingInfo, native bool) *acquaintance {
	if p.known == nil {
		p.known = &acquaintance{current: p.cell}
	}
	known := p.known
	known.oneSource = !n.discoverable() && (!native || !n.config.PID.IsUser())
	known.knowsUs = known.knowsUs && !known.oneSource
	if p.cell.Removed() {
		return known
	}
	spec, peer := n.specOf(p, info), p.cell.Peer()
	if !peer.Static() {
		spec.NIDs = n.withNames(spec)
	}
	if !peer.Static() && n.mayClaim(p, spec) && (spec.MultiRail != peer.MultiRail() || !slices.Equal(spec.NIDs, nidsOf(peer))) {
		if _, err := n.setPeer(spec, known); err == nil {
			n.notify(Change{Kind: PeerChanged, NID: spec.NIDs[0]})
			n.watchAiling(p.cell.Peer())
		} else if !errors.Is(err, selector.ErrOwnNID) || n.discoverable() {
			n.warn("ignored the NIDs that a peer listed", "peer", p.id, "cause", err)
		}
	}
	n.learnStatus(p, info)
	return known
}

// mayClaim refuses a stranger the NIDs of a gateway, which would hand it the route.
// If the claim is true, the gateway's own answer to a check will say so.
func (n *Node) mayClaim(p *remote, spec selector.PeerSpec) bool {
	if len(n.gateways) == 0 || p.id.PID.IsUser() || n.gatewayOf(p) != nil {
		return true
	}
	for _, nid := range spec.NIDs {
		if cell := n.sel.Lookup(wire.ProcessID{NID: nid}); cell != nil {
			if g := n.gatewayOf(n.remoteOf(cell)); g != nil {
				g.checkAt = min(g.checkAt, n.clock.now+recheckAfter)
				return false
			}
		}
	}
	return true
}

// specOf returns the peer that ping info from p describes, as far as it is believed.
func (n *Node) specOf(p *remote, info *wire.PingInfo) selector.PeerSpec {
	const multiRail = wire.FeatureMultiRail | wire.FeatureDiscovery
	alone := selector.PeerSpec{NIDs: []wire.NID{p.id.NID}, PID: p.id.PID}
	if peer := p.cell.Peer(); slices.ContainsFunc(peer.NIs(), n.wasAdded) { // the caller's list stands
		alone.NIDs, alone.MultiRail = nidsOf(peer), peer.MultiRail() && info.Features&wire.FeatureMultiRail != 0
	}
	if info.Features&multiRail != multiRail || n.config.DisableDiscovery {
		return alone
	}
	spec := selector.PeerSpec{PID: p.id.PID, MultiRail: !p.known.oneSource}
	limit := n.config.Limits.PeerNIDs
	for _, ni := range info.NIs {
		if len(spec.NIDs) <= limit && !slices.Contains(spec.NIDs, ni.NID) {
			spec.NIDs = append(spec.NIDs, ni.NID)
		}
	}
	if len(spec.NIDs) > limit {
		n.stats.Refused.PeerNIDs++
		n.warn("ignored the NIDs that a peer listed: too many", "peer", p.id, "count", len(info.NIs), "limit", limit)
		return alone
	}
	const averageNIDs = 8
	if more := len(spec.NIDs) - len(p.cell.Peer().NIs()); more > 0 && n.sel.NumPeerNIs()+more > averageNIDs*n.config.Limits.Peers {
		n.stats.Refused.PeerNIDs++
		n.warn("ignored the NIDs that a peer listed: the peer table is full", "peer", p.id, "count", len(spec.NIDs))
		return alone
	}
	// A peer may drop the NID that it spoke from, but must be known by another.
	if !slices.ContainsFunc(spec.NIDs, p.Owns) {
		return alone
	}
	return spec
}

func (n *Node) wasAdded(cell *selector.PeerNI) bool { return n.remoteOf(cell).added }

// withNames returns spec's NIDs and those by which callers know the peer, listed or
// not: its primary NID, which stays the first, and those that they first gave. A
// list that starts with a NID new to us is that of another node.
func (n *Node) withNames(spec selector.PeerSpec) []wire.NID {
	first := n.sel.Lookup(wire.ProcessID{NID: spec.NIDs[0], PID: spec.PID})
	if first == nil || len(spec.NIDs) == 1 && !spec.MultiRail {
		return spec.NIDs
	}
	peer := first.Peer()
	if peer.Static() || !peer.MultiRail() && len(peer.NIs()) == 1 {
		return spec.NIDs
	}
	nids := []wire.NID{peer.Primary()}
	for _, nid := range spec.NIDs {
		if nid != nids[0] {
			nids = append(nids, nid)
		}
	}
	for _, cell := range peer.NIs() {
		if n.remoteOf(cell).namesPeer && len(nids) < n.config.Limits.PeerNIDs && !slices.Contains(nids, cell.NID()) {
			nids = append(nids, cell.NID())
		}
	}
	return nids
}

// learnStatus takes in which of the peer's own NIs are up, and what that means for
// the routes through it. An NI that the peer does not list is down.
func (n *Node) learnStatus(p *remote, info *wire.PingInfo) {
	entryOf := func(cell *selector.PeerNI) int {
		return slices.IndexFunc(info.NIs, func(ni wire.PingNI) bool { return ni.NID == cell.NID() })
	}
	cells := p.cell.Peer().NIs()
	if slices.ContainsFunc(cells, func(cell *selector.PeerNI) bool { return entryOf(cell) >= 0 }) {
		for _, cell := range cells {
			i := entryOf(cell)
			n.remoteOf(cell).unlisted = i < 0
			n.setPeerNIDown(cell, i < 0 || info.NIs[i].Status == wire.StatusDown)
		}
	}
	if g := n.gatewayOf(p); g != nil {
		n.judgeRoutes(g, info, nil)
	}
}

func (n *Node) setPeerNIDown(cell *selector.PeerNI, down bool) {
	if cell.Removed() || cell.Down() == down {
		return
	}
	cell.SetDown(down)
	if !down {
		n.notify(Change{Kind: PeerInterfaceUp, NID: cell.NID()})
		n.watchAiling(cell.Peer())
		return
	}
	n.notify(Change{Kind: PeerInterfaceDown, NID: cell.NID()})
	n.watchPeer(n.remoteOf(cell))
	n.evacuate(func(m *message) bool { return m.path.Next == cell })
}

func (n *Node) pushReceived(r *receipt, err error) {
	defer n.release(r)
	if err != nil {
		return
	}
	info, err := wire.ParsePingInfo(r.scratch)
	switch {
	case r.rail == n.loop || n.phase != running:
	case err != nil:
		n.warn("ignored a bad push", "peer", r.event.Source, "cause", err)
	case n.impersonates(r.hop, r.origin):
		n.warn("ignored a push in the name of a configured peer", "peer", r.event.Source, "from", r.event.Sender)
	case info.Features&wire.FeatureMultiRail != 0:
		native := isNative(r.handle)
		known := n.learn(r.origin, &info, native)
		if !known.oneSource && info.Features&wire.FeatureDiscovery != 0 && !n.config.DisableDiscovery {
			// One of ours pushes only after it has pinged us. A kernel need not have.
			known.knowsUs, known.discovered = true, known.discovered || native
		} else if info.Features&wire.FeatureDiscovery == 0 && !known.oneSource {
			known.knowsUs, known.discovered = false, true
		}
	}
	n.acknowledge(r)
}

// impersonates reports a message in the name of a static peer or a gateway that
// came neither from that node nor through a route to it.
func (n *Node) impersonates(hop, origin *remote) bool {
	configured := origin.cell.Peer().Static() || n.gatewayOf(origin) != nil
	return configured && hop.cell.Peer() != origin.cell.Peer() && !n.isGatewayTo(hop, origin.id.NID.Net())
}
