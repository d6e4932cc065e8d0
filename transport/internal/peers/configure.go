package peers

import (
	"fmt"
	"slices"

	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/wire"
)

// NIDsOf returns a peer's NIDs, the primary first.
func NIDsOf(peer *selector.Peer) []wire.NID {
	nids := make([]wire.NID, len(peer.NIs()))
	for i, ni := range peer.NIs() {
		nids[i] = ni.NID()
	}
	return nids
}

func (t *Table) at(nid wire.NID) *Remote {
	return t.Find(wire.ProcessID{NID: nid, PID: wire.LustrePID})
}

// Add says that the NIDs are one node, which is never forgotten. Discovery may add others.
func (t *Table) Add(nids []wire.NID, multiRail bool) error {
	spec := selector.PeerSpec{NIDs: nids, MultiRail: multiRail}
	var known *peerState
	for _, nid := range nids {
		if other := t.at(nid); other != nil && other.Known() {
			spec.NIDs = append(NIDsOf(other.Cell.Peer()), slices.DeleteFunc(slices.Clone(nids), other.Owns)...)
			spec.MultiRail, known = other.Cell.Peer().MultiRail(), other.known.Load()
			break
		}
	}
	if err := t.setPeer(spec, known, nil); err != nil {
		return err
	}
	for _, nid := range nids {
		p := t.at(nid)
		p.added, p.namesPeer = true, true
	}
	return nil
}

// Configure makes a static peer, or replaces the NIDs of the one that has the first.
func (t *Table) Configure(nids []wire.NID, multiRail bool) error {
	return t.setPeer(selector.PeerSpec{NIDs: nids, MultiRail: multiRail, Static: true}, nil, nil)
}

// Remove forgets p's node, unless it is a gateway.
func (t *Table) Remove(p *Remote) error {
	if t.gatewayOf(p) != nil {
		return fmt.Errorf("%s is a gateway: remove its routes first", p.ID.NID)
	}
	t.remove(p.Cell.Peer())
	return nil
}

// setPeer changes a peer's NIDs, and gives all of them one state.
func (t *Table) setPeer(spec selector.PeerSpec, known *peerState, sponsor *Address) error {
	var donors []*selector.Peer
	for _, nid := range spec.NIDs {
		if p := t.Find(wire.ProcessID{NID: nid, PID: spec.PID}); p != nil && !slices.Contains(donors, p.Cell.Peer()) {
			donors = append(donors, p.Cell.Peer())
		}
	}
	t.sponsor = sponsor
	peer, dropped, err := t.Selector.SetPeer(spec)
	if t.sponsor = nil; err != nil {
		return err
	}
	if known == nil {
		known = new(peerState)
	}
	known.primary = peer.NIs()[0]
	for _, ni := range slices.Concat(peer.NIs(), dropped) { // the messages of a dropped NI then find the others
		if RemoteOf(ni).known.Store(known); len(peer.NIs()) > 1 {
			RemoteOf(ni).Rank()
		}
	}
	for _, ni := range dropped {
		t.forget(RemoteOf(ni))
	}
	t.chargePeer(peer)
	for _, donor := range donors { // what is left of one is a node to discover afresh
		var rest *selector.Peer
		for _, ni := range donor.NIs() {
			if ni.Peer() != peer {
				RemoteOf(ni).known.Store(nil)
				rest = ni.Peer()
			}
		}
		if rest != nil {
			t.chargePeer(rest)
		}
	}
	for _, ni := range dropped {
		t.host.PeerNIRemoved(RemoteOf(ni))
	}
	return nil
}

// chargePeer counts a peer's primary NI as a peer, and its others as further NIDs.
func (t *Table) chargePeer(peer *selector.Peer) {
	for _, ni := range peer.NIs()[1:] {
		t.charge(RemoteOf(ni), &t.nidPool)
	}
	t.charge(RemoteOf(peer.NIs()[0]), &t.peerPool)
}

// SetPreferred fixes the local NI from which messages leave for p.
func (t *Table) SetPreferred(p *Remote, r *Rail) error {
	if err := t.Selector.SetPreferred(p.Cell, r.Cell); err != nil {
		return err
	}
	p.preferredByCaller = true
	return nil
}

// ClearPreferred lets the next message to p choose its local NI.
func (t *Table) ClearPreferred(p *Remote) {
	t.Selector.ClearPreferred(p.Cell)
	p.preferredByCaller = false
}

// MayChangeSource reports whether p's preferred NI is one that no caller has chosen and
// that p cannot have seen.
func (p *Remote) MayChangeSource() bool { return !p.preferredByCaller && !p.Cell.EverHeard() }
