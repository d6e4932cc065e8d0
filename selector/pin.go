package selector

import (
	"errors"
	"fmt"
	"slices"
)

// pinHolder returns the cell that keeps ni's pin: the first interface of its
// peer on its network.
func (ni *PeerNI) pinHolder() *PeerNI {
	for _, sibling := range ni.Peer().nis {
		if sibling.nid.Net() == ni.nid.Net() {
			return sibling
		}
	}
	return ni
}

// Pin returns the local interface that messages to ni leave from, or nil. Only
// a peer that is not Multi-Rail has pins, one for each of its networks.
func (ni *PeerNI) Pin() *Local {
	if ni.Peer().multiRail {
		return nil
	}
	return present(ni.pinHolder().pin.Load())
}

// SetPin makes l the source of messages to ni, healthy or not.
func (s *Selector) SetPin(ni *PeerNI, l *Local) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	var err error
	switch v, net := s.view.Load(), ni.nid.Net(); {
	case l == nil || v.slots[l.slot] != l:
		return fmt.Errorf("pin of %v: not an interface of this node", ni.nid)
	case ni.Peer().multiRail:
		err = errors.New("a Multi-Rail peer has no pin")
	case l.nid.Net() != net && v.localsOn(net) != 0:
		err = fmt.Errorf("the peer is reached directly on %v", net)
	default:
		ni.pinHolder().pin.Store(l)
		return nil
	}
	return fmt.Errorf("pin of %v to %v: %w", ni.nid, l.nid, err)
}

// ClearPin lets the next message to ni choose its pin afresh.
func (s *Selector) ClearPin(ni *PeerNI) {
	s.mu.Lock()
	defer s.mu.Unlock()
	ni.pinHolder().pin.Store(nil)
}

// inheritPins gives each network of a new record the first pin that one of its
// interfaces there had before.
func (p *Peer) inheritPins(before map[*PeerNI]*Local) {
	for _, ni := range p.nis {
		if p.multiRail || ni.pinHolder() != ni {
			ni.pin.Store(nil)
			continue
		}
		if i := slices.IndexFunc(p.nis, func(n *PeerNI) bool { return n.pinHolder() == ni && before[n] != nil }); i >= 0 {
			ni.pin.Store(before[p.nis[i]])
		}
	}
}
