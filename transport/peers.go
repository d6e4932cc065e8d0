package transport

import (
	"fmt"
	"slices"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/transport/internal/credit"
	"github.com/lnetgo/lnetgo/transport/internal/routerpool"
	"github.com/lnetgo/lnetgo/wire"
)

// A remote is the node's own state of one peer NI, beside the selector's cell.
type remote struct {
	node *Node
	cell *selector.PeerNI // nil for the node itself
	id   wire.ProcessID

	gate        credit.Gate[message]
	unanswered  int // requests that have left for it
	responses   int // owed to it
	routerShare routerpool.Share

	known     *acquaintance // nil until it is configured, discovered or has pushed
	discovery *discovery    // under way
	shownFrom []*rail       // see acquaintance.oneSource

	usedAt, heardAt instant
	watches         int
	nudgedOn        *rail
	nudgedAt        instant
	relocateAt      instant
	failedOn        *rail
	failedEpoch     uint64
	failedAgain     bool
	pinnedByCaller  bool
	namesPeer       bool // the peer was first known by this NID, and keeps it even if it removes the NI
	added           bool // by AddPeer, so that it never expires
	unlisted        bool // the peer's latest ping info lacks it

	routes *routeTrials // nil until a routed request to it is answered or overdue

	traffic  Traffic
	failures failureCounts
}

// Owns implements portal.Sender.
func (p *remote) Owns(nid wire.NID) bool {
	if p.cell == nil {
		return nid.Net().Type() == wire.Lo || p.node.sel.Local(nid) != nil
	}
	return slices.ContainsFunc(p.cell.Peer().NIs(), func(ni *selector.PeerNI) bool { return ni.NID() == nid })
}

func (p *remote) primary() wire.NID {
	if p.cell != nil {
		return p.cell.Peer().Primary()
	}
	if locals := p.node.sel.Locals(); len(locals) > 0 {
		return locals[0].NID()
	}
	return wire.LoopbackNID()
}

// repeats reports whether the latest failure had an earlier one in its epoch.
func (p *remote) repeats(r *rail, epoch uint64) bool {
	return p.failedAgain && p.failedOn == r && p.failedEpoch == epoch
}

func (n *Node) remoteOf(cell *selector.PeerNI) *remote {
	p, ok := cell.Owner.(*remote)
	if !ok {
		p = &remote{node: n, cell: cell, id: cell.ID(), usedAt: n.clock.now}
		cell.Owner = p
		for _, local := range n.sel.Locals() {
			if local.NID().Net() == p.id.NID.Net() {
				p.gate.Resize(railOf(local).spec.PeerCredits)
				break
			}
		}
	}
	return p
}

// remoteFor returns the record of a peer NI, and makes one if there is room.
func (n *Node) remoteFor(id wire.ProcessID) (*remote, error) {
	if cell := n.sel.Lookup(id); cell != nil {
		return n.remoteOf(cell), nil
	}
	if !isInterfaceNID(id.NID) || id.PID == wire.AnyPID {
		return nil, invalid("%s cannot be a peer", id)
	}
	if limit := n.config.Limits.Peers; n.sel.Len() >= limit {
		n.stats.Refused.Peers++
		n.warn("refused a new peer: the peer table is full", "peer", id, "limit", limit)
		return nil, fmt.Errorf("%d peers are known: %w", limit, lnd.ErrLimit)
	}
	n.wake()
	return n.remoteOf(n.sel.Add(id)), nil
}

func (n *Node) findPeer(nid wire.NID) (*remote, error) {
	if n.phase != running {
		return nil, ErrClosed
	}
	cell := n.sel.Lookup(wire.ProcessID{NID: nid, PID: wire.LustrePID})
	if cell == nil {
		return nil, fmt.Errorf("peer %s: %w", nid, ErrNotFound)
	}
	return n.remoteOf(cell), nil
}

func nidsOf(peer *selector.Peer) []wire.NID {
	nids := make([]wire.NID, len(peer.NIs()))
	for i, ni := range peer.NIs() {
		nids[i] = ni.NID()
	}
	return nids
}

// AddPeer says that p's NIDs are one node, as the kernel's LNetAddPeer does with
// those of a mount string. The peer is never forgotten and keeps these NIDs, and
// discovery may add others. A peer that is known already keeps its primary NID.
func (n *Node) AddPeer(p StaticPeer) error {
	n.mu.Lock()
	defer n.unlockAside()
	if n.phase != running {
		return ErrClosed
	}
	if len(p.NIDs) == 0 {
		return invalid("a peer needs a NID")
	}
	spec := selector.PeerSpec{NIDs: p.NIDs, MultiRail: !p.NonMultiRail}
	var known *acquaintance
	for _, nid := range p.NIDs {
		if other, err := n.findPeer(nid); err == nil && other.known != nil {
			spec.NIDs = append(nidsOf(other.cell.Peer()), slices.DeleteFunc(slices.Clone(p.NIDs), other.Owns)...)
			spec.MultiRail, known = other.cell.Peer().MultiRail(), other.known
			break
		}
	}
	if _, err := n.setPeer(spec, known); err != nil {
		return invalid("%w", err)
	}
	for _, nid := range p.NIDs {
		ni, _ := n.findPeer(nid)
		ni.added, ni.namesPeer = true, true
	}
	return nil
}

// ConfigurePeer makes a static peer, as "lnetctl peer add" does, or replaces the
// NIDs of the one that has p's first. Discovery does not change them.
func (n *Node) ConfigurePeer(p StaticPeer) error {
	n.mu.Lock()
	defer n.unlockAside()
	if n.phase != running {
		return ErrClosed
	}
	if len(p.NIDs) == 0 {
		return invalid("a peer needs a NID")
	}
	if _, err := n.setPeer(selector.PeerSpec{NIDs: p.NIDs, MultiRail: !p.NonMultiRail, Static: true}, nil); err != nil {
		return invalid("%w", err)
	}
	return nil
}

// setPeer changes a peer's NIDs, and gives all of them one acquaintance.
func (n *Node) setPeer(spec selector.PeerSpec, known *acquaintance) (*acquaintance, error) {
	var donors []*selector.Peer
	for _, nid := range spec.NIDs {
		if cell := n.sel.Lookup(wire.ProcessID{NID: nid, PID: spec.PID}); cell != nil && !slices.Contains(donors, cell.Peer()) {
			donors = append(donors, cell.Peer())
		}
	}
	peer, dropped, err := n.sel.SetPeer(spec)
	if err != nil {
		return nil, err
	}
	for _, donor := range donors { // what is left of one is a node to discover afresh
		for _, ni := range donor.NIs() {
			if ni.Peer() != peer {
				n.remoteOf(ni).known = nil
			}
		}
	}
	if known == nil {
		known = new(acquaintance)
	}
	known.current = peer.NIs()[0]
	for _, ni := range peer.NIs() {
		n.remoteOf(ni).known = known
	}
	for _, ni := range dropped {
		n.remoteOf(ni).known = known // so that its messages find the others
	}
	if len(dropped) > 0 {
		n.moveWaiting(func(m *message) bool { return m.hop.cell.Removed() })
	}
	return known, nil
}

// RemovePeer forgets the peer that has nid, static or not. Messages under way go on.
func (n *Node) RemovePeer(nid wire.NID) error {
	n.mu.Lock()
	defer n.unlockAside()
	p, err := n.findPeer(nid)
	if err != nil {
		return err
	}
	if n.gatewayOf(p) != nil {
		return invalid("%s is a gateway: remove its routes first", nid)
	}
	n.sel.RemovePeer(p.cell.Peer())
	return nil
}

// expirePeers forgets idle peers, and returns when to look again.
func (n *Node) expirePeers(now instant) instant {
	expiry := n.config.Limits.PeerExpiry
	if n.sel.Len() == 0 {
		return never
	}
	if now >= n.clock.sweepAt {
		n.clock.sweepAt = now + expiry/2
		n.sweepPeers(now, expiry)
	}
	return n.clock.sweepAt
}

func (n *Node) sweepPeers(now, expiry instant) {
	if now < expiry {
		return
	}
	for m := range n.messages.All() {
		if m.hop != nil && m.request.Dst != nil && m.purpose != purposeProbe {
			m.hop.usedAt, n.remoteOf(m.request.Dst).usedAt = now, now
		}
	}
	for a := range n.passive.attachments.All() { // a buffer needs to know all the NIDs of its sender
		if cell := n.sel.Lookup(a.entry.From); cell != nil {
			n.remoteOf(cell).usedAt = now
		}
	}
	inUse := func(ni *selector.PeerNI) bool {
		p := n.remoteOf(ni)
		return now-p.usedAt < expiry || p.pinnedByCaller || p.added || n.gateways[p.id.NID] != nil
	}
	for peer := range n.sel.Peers() {
		if !peer.Static() && !slices.ContainsFunc(peer.NIs(), inUse) {
			n.sel.RemovePeer(peer)
			n.stats.PeersExpired++
		}
	}
}

// PrimaryNID returns the primary NID of the node that has nid, as far as is known
// without asking it; see Discover.
func (n *Node) PrimaryNID(nid wire.NID) wire.NID {
	if n.sel.Local(nid) != nil {
		return n.self.primary()
	}
	if cell := n.sel.Lookup(wire.ProcessID{NID: nid, PID: wire.LustrePID}); cell != nil {
		return cell.Peer().Primary()
	}
	return nid
}

// Preferred returns the local NID from which messages leave for a peer that is
// not Multi-Rail, if one is set.
func (n *Node) Preferred(peer wire.NID) (wire.NID, bool) {
	if cell := n.sel.Lookup(wire.ProcessID{NID: peer, PID: wire.LustrePID}); cell != nil {
		if pin := cell.Pin(); pin != nil {
			return pin.NID(), true
		}
	}
	return wire.NID{}, false
}

// SetPreferred sets that NID.
func (n *Node) SetPreferred(peer, local wire.NID) error {
	n.mu.Lock()
	defer n.unlockAside()
	r, err := n.findRail(local)
	if err != nil {
		return err
	}
	p, err := n.remoteFor(wire.ProcessID{NID: peer, PID: wire.LustrePID})
	if err != nil {
		return err
	}
	if err := n.sel.SetPin(p.cell, r.cell); err != nil {
		return invalid("%w", err)
	}
	p.pinnedByCaller = true
	return nil
}

// ClearPreferred lets the next message to peer choose a healthy local NI. The peer
// may take that NID for another node.
func (n *Node) ClearPreferred(peer wire.NID) error {
	n.mu.Lock()
	defer n.unlockAside()
	p, err := n.findPeer(peer)
	if err != nil {
		return err
	}
	n.sel.ClearPin(p.cell)
	p.pinnedByCaller = false
	return nil
}
