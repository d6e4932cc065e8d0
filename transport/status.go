package transport

import (
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/transport/internal/credit"
	"github.com/lnetgo/lnetgo/wire"
)

// NIStatus is the state of a local NI or a peer NI.
type NIStatus struct {
	NID wire.NID
	// Up is false while the interface is announced as down.
	Up     bool
	Health int
	// Priority and NetPriority are what policies give, or -1.
	Priority, NetPriority int
	// Credits is the total, FreeCredits what is left (negative while messages
	// wait), and FewestCredits the least that was.
	Credits, FreeCredits, FewestCredits int
	// Probes counts the recovery pings since the last that helped. NextProbe is
	// zero unless another is planned.
	Probes    int
	NextProbe time.Time
	Traffic
	Failures Failures
}

// InterfaceStatus is the state of a local NI.
type InterfaceStatus struct {
	NIStatus
	// Device is the name of the network interface, and NUMANode its node or -1.
	Device   string
	NUMANode int
	LinkDown bool
	// Shared reports that another LNet on this host owns the NID.
	Shared      bool
	PeerCredits int
	// Counters are the backend's own; see lnd.Counting.
	Counters map[string]uint64
}

// PeerStatus is the state of a peer.
type PeerStatus struct {
	// ID has the primary NID. Its PID is 12345 unless the peer's is user-flagged.
	ID                            wire.ProcessID
	MultiRail, Static, Discovered bool
	NIs                           []PeerNIStatus
}

// PeerNIStatus is the state of a peer NI.
type PeerNIStatus struct {
	NIStatus
	// Preferred is the local NID kept for a peer that is not Multi-Rail, or zero.
	Preferred wire.NID
	// SilentFrom lists the local NIDs from which it has stopped answering.
	SilentFrom []wire.NID
}

// RouteStatus is the state of a route.
type RouteStatus struct {
	Route
	// Down says why the route is not used. It is nil while it is.
	Down error
}

// Interfaces returns the state of the local NIs, the primary first, without 0@lo.
func (n *Node) Interfaces() []InterfaceStatus {
	var all []InterfaceStatus
	var backends []lnd.NI
	n.mu.Lock()
	for _, local := range n.sel.Locals() {
		r := railOf(local)
		s := InterfaceStatus{
			NIStatus: cellStatus(&local.Cell, &r.gate, r.traffic, r.failures),
			Device:   r.info.Device, NUMANode: r.info.NUMANode, LinkDown: r.linkDown,
			Shared: r.info.Shared, PeerCredits: r.spec.PeerCredits,
		}
		s.Up = r.status() == wire.StatusUp
		for key, w := range n.watched {
			if key.rail == r && s.Health < selector.MaxHealth {
				n.addProbes(&s.NIStatus, w)
			}
		}
		all, backends = append(all, s), append(backends, r.ni)
	}
	n.mu.Unlock()
	for i, ni := range backends {
		if counting, ok := ni.(lnd.Counting); ok {
			all[i].Counters = counting.Counters()
		}
	}
	return all
}

// Peers returns the state of every known peer, in the order of their primary NIDs.
func (n *Node) Peers() []PeerStatus {
	var all []PeerStatus
	for peer := range n.sel.Peers() {
		all = append(all, n.peerStatus(peer))
	}
	return all
}

// Peer returns the state of the peer that has that NID. The PID matters only if
// it is user-flagged.
func (n *Node) Peer(id wire.ProcessID) (PeerStatus, bool) {
	cell := n.sel.Lookup(id)
	if cell == nil {
		return PeerStatus{}, false
	}
	return n.peerStatus(cell.Peer()), true
}

func (n *Node) peerStatus(peer *selector.Peer) PeerStatus {
	n.mu.Lock()
	defer n.mu.Unlock()
	s := PeerStatus{ID: peer.NIs()[0].ID(), MultiRail: peer.MultiRail(), Static: peer.Static()}
	for _, cell := range peer.NIs() {
		p := n.remoteOf(cell)
		s.Discovered = s.Discovered || p.known != nil && p.known.discovered
		ni := PeerNIStatus{NIStatus: cellStatus(&cell.Cell, &p.gate, p.traffic, p.failures)}
		if pin := cell.Pin(); pin != nil {
			ni.Preferred = pin.NID()
		}
		for _, r := range n.rails {
			if w := n.watched[pathKey{r, p}]; w != nil {
				n.addProbes(&ni.NIStatus, w)
			}
			if n.sel.Suspect(r.cell, cell) {
				ni.SilentFrom = append(ni.SilentFrom, r.spec.NID)
			}
		}
		s.NIs = append(s.NIs, ni)
	}
	return s
}

func cellStatus(cell *selector.Cell, gate *credit.Gate[message], traffic Traffic, failures failureCounts) NIStatus {
	orNone := func(priority int, set bool) int {
		if !set {
			return -1
		}
		return priority
	}
	return NIStatus{
		NID: cell.NID(), Up: !cell.Down(), Health: cell.Health(),
		Priority: orNone(cell.Priority()), NetPriority: orNone(cell.NetPriority()),
		Credits: gate.Total(), FreeCredits: gate.Balance(), FewestCredits: gate.Lowest(),
		Traffic: traffic, Failures: failures.read(),
	}
}

func (n *Node) addProbes(s *NIStatus, w *watch) {
	s.Probes += w.probes
	if at := n.clock.born.Add(max(w.probeAt, n.clock.now)); s.NextProbe.IsZero() || at.Before(s.NextProbe) {
		s.NextProbe = at
	}
}

// Routes returns the state of the routes, in the order of their adding.
func (n *Node) Routes() []RouteStatus {
	n.mu.Lock()
	defer n.mu.Unlock()
	var all []RouteStatus
	for _, route := range n.sel.Routes() {
		spec := route.Spec()
		all = append(all, RouteStatus{spec, n.gateways[spec.Gateway].trouble[route]})
	}
	return all
}
