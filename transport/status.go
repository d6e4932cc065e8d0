package transport

import (
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/transport/internal/paths"
	"github.com/lnetgo/lnetgo/transport/internal/peers"
	"github.com/lnetgo/lnetgo/transport/internal/wheel"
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
	// Verbs says what carries an o2ib NI; see lnd.Info.
	Verbs string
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
	s := n.lockControl()
	for _, local := range n.selector.Locals() {
		r := peers.RailOf(local)
		counters, load := s.useOf(r)
		ni := InterfaceStatus{
			NIStatus: n.statusOf(&local.NI, &counters, r.Probes()),
			Device:   r.Info.Device, NUMANode: r.Info.NUMANode, LinkDown: r.LinkDown(),
			Verbs: r.Info.Verbs, Shared: r.Info.Shared, PeerCredits: r.PeerCredits,
		}
		ni.Up = r.Status() == wire.StatusUp
		ni.Credits, ni.FreeCredits, ni.FewestCredits = r.Credits(), r.Credits()-load, r.FewestCredits()
		all, backends = append(all, ni), append(backends, r.NI)
	}
	s.unlockAside()
	for i, ni := range backends {
		if counting, ok := ni.(lnd.Counting); ok {
			all[i].Counters = counting.Counters()
		}
	}
	return all
}

// useOf adds up the shards' counters for a rail, and their attempts that hold or wait
// for its credits.
func (s *section) useOf(r *peers.Rail) (total paths.Counters, load int) {
	s.eachShard(func(sh *shard) { load += sh.AddUse(&r.Rail, &total) })
	return total, load
}

// Peers returns the state of every known peer, in the order of their primary NIDs.
func (n *Node) Peers() []PeerStatus {
	var all []PeerStatus
	for peer := range n.selector.Peers() {
		all = append(all, n.peerStatus(peer))
	}
	return all
}

// Peer returns the state of the peer that has that NID. The PID matters only if
// it is user-flagged.
func (n *Node) Peer(id wire.ProcessID) (PeerStatus, bool) {
	cell := n.selector.Lookup(id)
	if cell == nil {
		return PeerStatus{}, false
	}
	return n.peerStatus(cell.Peer()), true
}

func (n *Node) peerStatus(peer *selector.Peer) PeerStatus {
	s := n.lockControl()
	defer s.unlockAside()
	status := PeerStatus{ID: peer.NIs()[0].ID(), MultiRail: peer.MultiRail(), Static: peer.Static()}
	for _, cell := range peer.NIs() {
		p := peers.RemoteOf(cell)
		s.hold(shardOf(p))
		status.Discovered = status.Discovered || p.State() != peers.Undiscovered
		ni := PeerNIStatus{NIStatus: n.statusOf(&cell.NI, &p.Counters, p.Probes())}
		ni.Credits, ni.FreeCredits, ni.FewestCredits = p.Credits()
		if preferred := cell.Preferred(); preferred != nil {
			ni.Preferred = preferred.NID()
		}
		for _, r := range n.peers.Rails() {
			if n.selector.Suspect(r.Cell, cell) {
				ni.SilentFrom = append(ni.SilentFrom, r.NID)
			}
		}
		status.NIs = append(status.NIs, ni)
	}
	return status
}

func (n *Node) statusOf(cell *selector.NI, counters *paths.Counters, probes peers.Probes) NIStatus {
	orNone := func(priority int, set bool) int {
		if !set {
			return -1
		}
		return priority
	}
	status := NIStatus{
		NID: cell.NID(), Up: !cell.Down(), Health: cell.Health(), Probes: probes.Count,
		Priority: orNone(cell.Priority()), NetPriority: orNone(cell.NetPriority()),
	}
	status.Traffic, status.Failures = readCounters(counters)
	if probes.Next != wheel.Never {
		status.NextProbe = n.clock.born.Add(max(probes.Next, n.clock.lastTick()))
	}
	return status
}

// Routes returns the state of the routes, in the order of their adding.
func (n *Node) Routes() []RouteStatus {
	defer n.lockControl().unlockAside()
	return convert(n.selector.Routes(), func(r *selector.Route) RouteStatus { return RouteStatus{Route(r.Spec()), n.peers.Trouble(r)} })
}
