package selector

import (
	"errors"
	"fmt"
	"slices"
)

// preferredHolder returns the NI that stores ni's preferred local NI: the first interface
// of its peer on its network.
func (ni *PeerNI) preferredHolder() *PeerNI {
	for _, sibling := range ni.Peer().nis {
		if sibling.nid.Net() == ni.nid.Net() {
			return sibling
		}
	}
	return ni
}

// Preferred returns the local interface that messages to ni leave from, or nil. Only
// a peer that is not Multi-Rail has a preferred NI, one for each of its networks.
func (ni *PeerNI) Preferred() *Local {
	if ni.Peer().multiRail {
		return nil
	}
	return unlessRemoved(ni.preferredHolder().preferred.Load())
}

// SetPreferred makes l the source of messages to ni, healthy or not.
func (s *Selector) SetPreferred(ni *PeerNI, l *Local) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	var err error
	switch v, net := s.view.Load(), ni.nid.Net(); {
	case l == nil || v.slots[l.slot] != l:
		return fmt.Errorf("preferred NI of %v: not an interface of this node", ni.nid)
	case ni.Peer().multiRail:
		err = errors.New("a Multi-Rail peer has no preferred NI")
	case l.nid.Net() != net && v.localsOn(net) != 0:
		err = fmt.Errorf("the peer is reached directly on %v", net)
	default:
		ni.preferredHolder().preferred.Store(l)
		return nil
	}
	return fmt.Errorf("%v cannot be the preferred NI of %v: %w", l.nid, ni.nid, err)
}

// ClearPreferred lets the next message to ni choose a new preferred NI.
func (s *Selector) ClearPreferred(ni *PeerNI) {
	s.mu.Lock()
	defer s.mu.Unlock()
	ni.preferredHolder().preferred.Store(nil)
}

// inheritPreferred gives each network of a new record the first preferred NI that one
// of its interfaces there had before.
func (p *Peer) inheritPreferred(before map[*PeerNI]*Local) {
	for _, ni := range p.nis {
		if p.multiRail || ni.preferredHolder() != ni {
			ni.preferred.Store(nil)
			continue
		}
		if i := slices.IndexFunc(p.nis, func(n *PeerNI) bool { return n.preferredHolder() == ni && before[n] != nil }); i >= 0 {
			ni.preferred.Store(before[p.nis[i]])
		}
	}
}
