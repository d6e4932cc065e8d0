package selector

import (
	"cmp"
	"errors"
	"fmt"
	"iter"
	"slices"
	"sync/atomic"

	"github.com/lnetgo/lnetgo/wire"
)

// inlineNIs is the most interfaces that fit in a Peer itself.
const inlineNIs = 4

// Peer is an immutable record of one node's interfaces. A change makes a new
// record, which PeerNI.Peer then returns.
type Peer struct {
	// The first cache line has all that selectFast compares.
	turn              atomic.Uint32 // for round robin
	multiRail, static bool
	fast              bool // selectFast can serve this peer
	// Past the last NI, nets is zero and states repeats the first.
	nets   [inlineNIs]wire.Net
	states [inlineNIs]*state
	_      [8]byte

	inline [inlineNIs]*PeerNI
	nis    []*PeerNI
	second atomic.Uint32 // read only by prefetch
}

// prefetch starts the loading of both cache lines. Go has no instruction for
// that, but the compiler keeps an atomic load whose result is unused.
func (p *Peer) prefetch() {
	p.turn.Load()
	p.second.Load()
}

// Primary returns the NID by which the peer is known.
func (p *Peer) Primary() wire.NID { return p.nis[0].nid }

// NIs returns the peer's interfaces, the primary first. The caller must not
// change the slice.
func (p *Peer) NIs() []*PeerNI { return p.nis }

// MultiRail reports whether the peer knows all our NIDs as one node, so that a
// message may take any pair of interfaces.
func (p *Peer) MultiRail() bool { return p.multiRail }

// Static reports whether the peer was configured, so that discovery cannot
// change it.
func (p *Peer) Static() bool { return p.static }

// Len returns the number of peers.
func (s *Selector) Len() int { return int(s.peers.Load()) }

// NumPeerNIs returns the number of interfaces that all peers have together.
func (s *Selector) NumPeerNIs() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.table.live
}

// Peers yields a snapshot of the peers, in the order of their primary NIDs.
// The loop's body may call any method.
func (s *Selector) Peers() iter.Seq[*Peer] {
	return func(yield func(*Peer) bool) {
		s.mu.Lock()
		peers := make([]*Peer, 0, s.Len())
		for ni := range s.table.all {
			if p := ni.Peer(); p.nis[0] == ni {
				peers = append(peers, p)
			}
		}
		s.mu.Unlock()
		slices.SortFunc(peers, func(a, b *Peer) int {
			return cmp.Or(a.Primary().Compare(b.Primary()), cmp.Compare(a.nis[0].pid, b.nis[0].pid))
		})
		slices.Values(peers)(yield)
	}
}

// Add returns the peer NI with that address. If there is none, it adds one as a
// peer of its own that is not Multi-Rail.
func (s *Selector) Add(id wire.ProcessID) *PeerNI {
	if ni := s.Lookup(id); ni != nil {
		return ni
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.add(id)
}

func (s *Selector) add(id wire.ProcessID) *PeerNI {
	ni := s.Lookup(id)
	if ni == nil {
		ni = s.newPeerNI(id, nil)
		s.publishPeer([]*PeerNI{ni}, false, false, nil)
	}
	return ni
}

// newPeerNI makes an interface for the peer that has the siblings, of which any may be nil.
func (s *Selector) newPeerNI(id wire.ProcessID, siblings []*PeerNI) *PeerNI {
	s.serial++
	ni := &PeerNI{pid: keyPID(id.PID), serial: s.serial}
	ni.nid = id.NID
	ni.takeState(siblings)
	ni.policy.Store(s.resolve(id.NID, &s.index.peer))
	if s.config.NewOwner != nil {
		ni.Owner = s.config.NewOwner(ni)
	}
	return ni
}

// publishPeer makes a record of nis, in place of old if that is not nil, and
// points them at it.
func (s *Selector) publishPeer(nis []*PeerNI, multiRail, static bool, old *Peer) *Peer {
	p := &Peer{multiRail: multiRail, static: static, nis: slices.Clip(nis)}
	if n := len(nis); n <= inlineNIs {
		p.nis = p.inline[:n:n]
		for i := range p.states {
			p.states[i] = nis[0].state
		}
		for i, ni := range nis {
			p.inline[i], p.nets[i], p.states[i] = ni, ni.nid.Net(), ni.state
		}
		p.fast = multiRail && !nis[0].pid.IsUser()
	}
	if old != nil {
		p.turn.Store(old.turn.Load())
	} else {
		// Peers start at different turns, or the first messages to all of them would take one rail.
		p.turn.Store(s.nextTurn)
		s.nextTurn++
		s.peers.Add(1)
	}
	// A reader can reach a new NI through a sibling, so the new NIs get the record first.
	var fresh []*PeerNI
	for _, ni := range nis {
		if ni.peer.CompareAndSwap(nil, p) {
			fresh = append(fresh, ni)
		}
	}
	for _, ni := range nis {
		if ni.peer.Swap(p) != p {
			s.table.slotOf(ni).peer.Store(p)
		}
	}
	for _, ni := range fresh {
		s.table.insert(ni)
	}
	return p
}

// RemovePeer removes the node of p's primary NI as it now stands, static or
// not. A route's gateway comes back at once as a new peer.
func (s *Selector) RemovePeer(p *Peer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if p.nis[0].Removed() {
		return
	}
	for _, ni := range p.nis[0].Peer().nis {
		s.removePeerNI(ni)
		s.refreshRoutes(ni.nid)
	}
	s.peers.Add(-1)
}

func (s *Selector) removePeerNI(ni *PeerNI) {
	s.table.remove(ni)
	ni.state.setFlag(flagRemoved, true)
}

// PeerSpec describes a peer to SetPeer.
type PeerSpec struct {
	NIDs              []wire.NID // the primary first
	PID               wire.PID   // matters only if it has the user flag
	MultiRail, Static bool
}

// SetPeer makes one peer of the listed NIDs, merging and splitting what was
// known. Peer NIs that exist are kept, and taken from any dynamic peer that has
// them. The peer of the first NID that is already known is the one replaced:
// those of its interfaces that are not listed are removed, and returned.
//
// Only a static spec that starts with one of its NIDs can replace a static peer,
// and none can take from another.
// After an error nothing has changed.
func (s *Selector) SetPeer(spec PeerSpec) (p *Peer, dropped []*PeerNI, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.checkPeerSpec(spec); err != nil {
		return nil, nil, err
	}
	nis := make([]*PeerNI, len(spec.NIDs))
	var owners []*Peer // The first is replaced, and the others lose the listed NIs.
	for i, nid := range spec.NIDs {
		nis[i] = s.Lookup(wire.ProcessID{NID: nid, PID: spec.PID})
		if nis[i] != nil && !slices.Contains(owners, nis[i].Peer()) {
			owners = append(owners, nis[i].Peer())
		}
	}
	var old *Peer
	if len(owners) > 0 {
		old = owners[0]
		if slices.Equal(old.nis, nis) && old.multiRail == spec.MultiRail && (old.static || !spec.Static) {
			return old, nil, nil
		}
	}
	preferences := make(map[*PeerNI]*Local)
	for _, h := range owners {
		if h.static && (h != old || !spec.Static || nis[0] == nil) {
			taken := nis[slices.IndexFunc(nis, func(ni *PeerNI) bool { return ni != nil && ni.Peer() == h })]
			return nil, nil, fmt.Errorf("peer %v: %v %w, %v", spec.NIDs[0], taken.nid, ErrStaticPeer, h.Primary())
		}
		for _, ni := range h.nis {
			preferences[ni] = ni.Preferred()
		}
	}

	for i, nid := range spec.NIDs {
		if nis[i] == nil {
			nis[i] = s.newPeerNI(wire.ProcessID{NID: nid, PID: spec.PID}, nis)
		}
	}
	p = s.publishPeer(nis, spec.MultiRail, spec.Static, old)
	p.inheritPreferred(preferences)
	for _, h := range owners {
		rest := slices.DeleteFunc(slices.Clone(h.nis), func(ni *PeerNI) bool { return ni.Peer() == p })
		switch {
		case h == old:
			dropped = rest
		case len(rest) == 0:
			s.peers.Add(-1)
		default:
			s.publishPeer(rest, h.multiRail, false, h).inheritPreferred(preferences)
		}
	}
	for _, ni := range dropped {
		ni.peer.Store(p) // messages already addressed to it take the peer's other NIs
		s.removePeerNI(ni)
	}
	for _, h := range owners {
		for _, ni := range h.nis {
			s.refreshRoutes(ni.nid)
		}
	}
	return p, dropped, nil
}

func (s *Selector) checkPeerSpec(spec PeerSpec) error {
	if len(spec.NIDs) == 0 {
		return errors.New("a peer needs at least one NID")
	}
	primary := spec.NIDs[0]
	if len(spec.NIDs) > wire.MaxInterfaces {
		return fmt.Errorf("peer %v: %d NIDs are more than the limit of %d", primary, len(spec.NIDs), wire.MaxInterfaces)
	}
	for i, nid := range spec.NIDs {
		if err := checkNID(nid); err != nil {
			return fmt.Errorf("peer %v: %v: %w", primary, nid, err)
		}
		if slices.Contains(spec.NIDs[:i], nid) {
			return fmt.Errorf("peer %v: %v is listed twice", primary, nid)
		}
		if !spec.PID.IsUser() && s.Local(nid) != nil {
			return fmt.Errorf("peer %v: %v %w", primary, nid, ErrOwnNID)
		}
	}
	return nil
}
