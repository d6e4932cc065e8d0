package transport

import (
	"errors"
	"fmt"

	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/transport/internal/peers"
	"github.com/lnetgo/lnetgo/wire"
)

func lustreID(nid wire.NID) wire.ProcessID { return wire.ProcessID{NID: nid, PID: wire.LustrePID} }

// remember returns the record of a peer NI that a caller has named. It needs the control lock.
func (s *section) remember(id wire.ProcessID) (*peers.Remote, error) {
	p, err := s.node.peers.Remember(id, nil)
	if errors.Is(err, peers.ErrNotAPeer) {
		err = invalid("%w", err)
	}
	return p, err
}

// configurePeers runs f under the control lock, unless the node is closed.
func (n *Node) configurePeers(f func(*section) error) error {
	s := n.lockControl()
	defer s.unlockAside()
	if err := n.checkRunning(); err != nil {
		return err
	}
	return f(s)
}

// changePeer is configurePeers for a peer that must be known.
func (n *Node) changePeer(nid wire.NID, f func(*peers.Remote) error) error {
	return n.configurePeers(func(*section) error {
		p := n.peers.Find(lustreID(nid))
		if p == nil {
			return fmt.Errorf("peer %s: %w", nid, ErrNotFound)
		}
		return f(p)
	})
}

// asInvalid makes an error match ErrInvalid, unless it is nil.
func asInvalid(err error) error {
	if err != nil {
		return invalidError{err}
	}
	return nil
}

// AddPeer says that p's NIDs are one node, as the kernel's LNetAddPeer does with
// those of a mount string. The peer is never forgotten and keeps these NIDs, and
// discovery may add others. A peer that is known already keeps its primary NID.
func (n *Node) AddPeer(p StaticPeer) error {
	return n.configurePeers(func(*section) error { return asInvalid(n.peers.Add(p.NIDs, !p.NonMultiRail)) })
}

// ConfigurePeer makes a static peer, as "lnetctl peer add" does, or replaces the
// NIDs of the one that has p's first. Discovery does not change them.
func (n *Node) ConfigurePeer(p StaticPeer) error {
	return n.configurePeers(func(*section) error { return asInvalid(n.peers.Configure(p.NIDs, !p.NonMultiRail)) })
}

// RemovePeer forgets the peer that has nid, static or not. Messages under way go on.
func (n *Node) RemovePeer(nid wire.NID) error {
	return n.changePeer(nid, func(p *peers.Remote) error { return asInvalid(n.peers.Remove(p)) })
}

// PrimaryNID returns the primary NID of the node that has nid, as far as is known
// without asking it; see Discover.
func (n *Node) PrimaryNID(nid wire.NID) wire.NID {
	if n.selector.Local(nid) != nil {
		return n.peers.Self.Primary()
	}
	if p := n.peers.Find(lustreID(nid)); p != nil {
		return p.Primary()
	}
	return nid
}

// Preferred returns the local NID from which messages leave for a peer that is
// not Multi-Rail, if one is set.
func (n *Node) Preferred(peer wire.NID) (wire.NID, bool) {
	if p := n.peers.Find(lustreID(peer)); p != nil {
		if local := p.Cell.Preferred(); local != nil {
			return local.NID(), true
		}
	}
	return wire.NID{}, false
}

// SetPreferred sets that NID.
func (n *Node) SetPreferred(peer, local wire.NID) error {
	return n.configurePeers(func(s *section) error {
		r, err := n.findRail(local)
		if err != nil {
			return err
		}
		p, err := s.remember(lustreID(peer))
		if err != nil {
			return err
		}
		return asInvalid(n.peers.SetPreferred(p, r))
	})
}

// ClearPreferred lets the next message to peer choose a healthy local NI. The peer
// may take that NID for another node.
func (n *Node) ClearPreferred(peer wire.NID) error {
	return n.changePeer(peer, func(p *peers.Remote) error {
		n.peers.ClearPreferred(p)
		return nil
	})
}

// SetHealth forces the health, from 0 to 1000, of a local NI or a known peer NI.
func (n *Node) SetHealth(nid wire.NID, health int) error {
	if health < 0 || health > selector.MaxHealth {
		return invalid("health %d is not from 0 to %d", health, selector.MaxHealth)
	}
	if n.selector.Local(nid) == nil {
		return n.changePeer(nid, func(p *peers.Remote) error {
			p.Cell.SetHealth(health)
			n.peers.WatchPeer(p)
			return nil
		})
	}
	return n.configurePeers(func(*section) error {
		r, err := n.findRail(nid)
		if err == nil {
			r.Cell.SetHealth(health)
			n.peers.WatchRail(r)
			n.peers.ReviewRails()
		}
		return err
	})
}
