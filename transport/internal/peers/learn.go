package peers

import (
	"errors"
	"slices"

	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/wire"
)

// Pushed takes in a push from origin that came by way of hop.
func (t *Table) Pushed(hop, origin *Remote, payload []byte, native bool) {
	info, err := wire.ParsePingInfo(payload)
	switch {
	case err != nil:
		t.host.Warn("ignored a bad push", "peer", origin.ID, "cause", err)
	case t.impersonates(hop, origin):
		t.host.Warn("ignored a push in the name of a configured peer", "peer", origin.ID, "from", hop.ID)
	case info.Features&wire.FeatureMultiRail != 0:
		known := t.learn(origin, &info, native, hop.Address)
		discovers := info.Features&wire.FeatureDiscovery != 0
		if known.oneSource.Load() || discovers && t.noDiscovery.Load() {
			return
		}
		// One of ours pushes only after it has pinged us. A kernel need not have.
		if known.knowsUs = discovers; known.get() == Undiscovered && (native || !discovers) {
			known.become(Discovered)
		}
	}
}

// impersonates reports a message in the name of a static peer or a gateway that came
// neither from that node nor through a route to it.
func (t *Table) impersonates(hop, origin *Remote) bool {
	configured := origin.Cell.Peer().Static() || t.gatewayOf(origin) != nil
	return configured && hop.Cell.Peer() != origin.Cell.Peer() && !t.IsGatewayTo(hop, origin.ID.NID.Net())
}

// learn takes in the ping info that came from p. The sponsor is charged for new NIDs.
func (t *Table) learn(p *Remote, info *wire.PingInfo, native bool, sponsor *Address) *peerState {
	known := p.known.Load()
	if known == nil {
		known = &peerState{primary: p.Cell}
		p.known.Store(known)
	}
	oneSource := !t.config.Discoverable && (!native || !t.config.PID.IsUser())
	known.oneSource.Store(oneSource)
	known.knowsUs = known.knowsUs && !oneSource
	if p.Cell.Removed() {
		return known
	}
	if peer := p.Cell.Peer(); !peer.Static() {
		spec := t.specOf(p, info, oneSource, sponsor)
		spec.NIDs = t.withNames(spec)
		if t.mayClaim(p, spec) && (spec.MultiRail != peer.MultiRail() || !slices.Equal(spec.NIDs, NIDsOf(peer))) {
			if err := t.setPeer(spec, known, sponsor); err == nil {
				t.host.Notify(Change{Kind: PeerChanged, NID: spec.NIDs[0]})
				t.watchUnhealthy(p.Cell.Peer())
			} else if !errors.Is(err, selector.ErrOwnNID) || t.config.Discoverable {
				t.host.Warn("ignored the NIDs that a peer listed", "peer", p.ID, "cause", err)
			}
		}
	}
	t.learnStatus(p, info)
	return known
}

// mayClaim refuses a stranger the NIDs of a gateway, which would hand it the route. If
// the claim is true, the gateway's own answer to a check will say so.
func (t *Table) mayClaim(p *Remote, spec selector.PeerSpec) bool {
	if t.routing.Load() == nil || p.ID.PID.IsUser() || t.gatewayOf(p) != nil {
		return true
	}
	for _, nid := range spec.NIDs {
		if other := t.at(nid); other != nil {
			if g := t.gatewayOf(other); g != nil {
				t.checkBy(g, t.host.Now()+recheckAfter)
				return false
			}
		}
	}
	return true
}

// specOf returns the peer that ping info from p describes, as far as it is believed.
func (t *Table) specOf(p *Remote, info *wire.PingInfo, oneSource bool, sponsor *Address) selector.PeerSpec {
	const multiRail = wire.FeatureMultiRail | wire.FeatureDiscovery
	peer := p.Cell.Peer()
	alone := selector.PeerSpec{NIDs: []wire.NID{p.ID.NID}, PID: p.ID.PID}
	if slices.ContainsFunc(peer.NIs(), func(ni *selector.PeerNI) bool { return RemoteOf(ni).added }) { // the caller's list stands
		alone.NIDs, alone.MultiRail = NIDsOf(peer), peer.MultiRail() && info.Features&wire.FeatureMultiRail != 0
	}
	if info.Features&multiRail != multiRail || t.noDiscovery.Load() {
		return alone
	}
	spec := selector.PeerSpec{PID: p.ID.PID, MultiRail: !oneSource}
	limit := t.config.MaxPeerNIDs
	for _, ni := range info.NIs {
		if len(spec.NIDs) <= limit && !slices.Contains(spec.NIDs, ni.NID) {
			spec.NIDs = append(spec.NIDs, ni.NID)
		}
	}
	if len(spec.NIDs) > limit {
		t.Counters.RefusedNIDs++
		t.host.Warn("ignored the NIDs that a peer listed: too many", "peer", p.ID, "count", len(info.NIs), "limit", limit)
		return alone
	}
	if more := len(spec.NIDs) - len(peer.NIs()); more > 0 && !t.hasRoom(&t.nidPool, sponsor, more) {
		t.Counters.RefusedNIDs++
		t.host.Warn("ignored the NIDs that a peer listed: the peer table is full, or the address has its share",
			"peer", p.ID, "address", sponsor, "count", len(spec.NIDs))
		return alone
	}
	// A peer may drop the NID that it spoke from, but must be known by another.
	if !slices.ContainsFunc(spec.NIDs, p.Owns) {
		return alone
	}
	return spec
}

// withNames returns spec's NIDs and those by which callers know the peer, listed or not:
// its primary NID, which stays the first, and those that they first gave. A list that
// starts with a NID new to us is that of another node.
func (t *Table) withNames(spec selector.PeerSpec) []wire.NID {
	first := t.Find(wire.ProcessID{NID: spec.NIDs[0], PID: spec.PID})
	if first == nil || len(spec.NIDs) == 1 && !spec.MultiRail {
		return spec.NIDs
	}
	peer := first.Cell.Peer()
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
		if RemoteOf(cell).namesPeer && len(nids) < t.config.MaxPeerNIDs && !slices.Contains(nids, cell.NID()) {
			nids = append(nids, cell.NID())
		}
	}
	return nids
}

// learnStatus takes in which of the peer's own NIs are up, and what that means for the
// routes through it. An NI that the peer does not list is down.
func (t *Table) learnStatus(p *Remote, info *wire.PingInfo) {
	entryOf := func(cell *selector.PeerNI) int {
		return slices.IndexFunc(info.NIs, func(ni wire.PingNI) bool { return ni.NID == cell.NID() })
	}
	cells := p.Cell.Peer().NIs()
	if slices.ContainsFunc(cells, func(cell *selector.PeerNI) bool { return entryOf(cell) >= 0 }) {
		for _, cell := range cells {
			i := entryOf(cell)
			RemoteOf(cell).unlisted = i < 0
			t.setDown(RemoteOf(cell), i < 0 || info.NIs[i].Status == wire.StatusDown)
		}
	}
	if g := t.gatewayOf(p); g != nil {
		t.judgeRoutes(g, info, nil)
	}
}

func (t *Table) setDown(p *Remote, down bool) {
	if p.Cell.Removed() || p.Cell.Down() == down {
		return
	}
	p.Cell.SetDown(down)
	if !down {
		t.host.Notify(Change{Kind: PeerNIUp, NID: p.ID.NID})
		t.watchUnhealthy(p.Cell.Peer())
		return
	}
	t.host.Notify(Change{Kind: PeerNIDown, NID: p.ID.NID})
	t.WatchPeer(p)
	t.host.PeerNIDown(p)
}
