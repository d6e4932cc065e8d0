package transport

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport/internal/peers"
	"github.com/lnetgo/lnetgo/wire"
)

// Disconnect breaks every connection to a peer, on all its NIDs, as if they had timed out.
// What is under way on them fails or is resent, and the next message dials again. A zero
// PID means 12345. A peer behind a router has no connection of its own.
func (n *Node) Disconnect(peer wire.ProcessID) error {
	s := n.lockControl()
	defer s.unlockAside()
	if err := n.checkRunning(); err != nil {
		return err
	}
	id := (&Request{Target: peer}).target()
	p := n.peers.Find(id)
	if p == nil {
		return fmt.Errorf("peer %s: %w", id, ErrNotFound)
	}
	for _, id.NID = range peers.NIDsOf(p.Cell.Peer()) {
		for _, r := range n.peers.Rails() {
			if r.NID.Net() == id.NID.Net() {
				s.disconnect(r, id)
			}
		}
	}
	return nil
}

// A keeper is a call of KeepConnected. The control lock guards it.
type keeper struct {
	hop  wire.NID           // zero until a ping has been answered: any loss may then be its own
	lost context.CancelFunc // ends the present ping, or the wait after it
}

// KeepConnected keeps a connection to nid, or to the router that leads there, so that the
// peer can call back a node that does not listen. It pings every 20 s, and soon after the
// connection is lost. It returns only when ctx ends or the node closes.
func (n *Node) KeepConnected(ctx context.Context, nid wire.NID) error {
	const leastPause, interval = 250 * time.Millisecond, 20 * time.Second
	k := &keeper{lost: func() {}}
	n.editKeepers(func() { n.keepers = append(n.keepers, k) })
	defer n.editKeepers(func() { n.keepers = slices.DeleteFunc(n.keepers, func(other *keeper) bool { return other == k }) })
	// wait reports whether its whole time has passed.
	wait := func(ctx context.Context, d time.Duration) bool {
		select {
		case <-time.After(d):
			return true
		case <-ctx.Done():
		case <-n.closed:
		}
		return false
	}
	r := pingRequest(wire.ProcessID{NID: nid})
	r.OnlyTarget, r.Timeout, r.Trace = true, interval, new(Trace)
	for pause := leastPause; ; {
		round, cancel := context.WithCancel(ctx)
		n.editKeepers(func() { k.lost = cancel })
		_, err := n.await(round, r, wire.Get, purposePing)
		if err == nil {
			n.editKeepers(func() { k.hop = cmp.Or(r.Trace.Back.Router, nid) })
		}
		lasted := err == nil && wait(round, interval)
		switch cancel(); {
		case ctx.Err() != nil:
			return contextCause(ctx)
		case errors.Is(err, ErrClosed) || errors.Is(err, ErrInvalid):
			return err
		case lasted:
			pause = leastPause
		default:
			// The pause grows, so that a peer which keeps failing is not flooded.
			wait(ctx, pause)
			pause = min(2*pause, interval)
		}
	}
}

func (n *Node) editKeepers(edit func()) {
	defer n.lockControl().unlockAside()
	edit()
}

// connectionChanged reports that an epoch has got its first connection, or lost its last.
// The end of one can be reported after the start of the next. It needs the control lock.
func (s *section) connectionChanged(b *backend, peer wire.ProcessID, state lnd.PathState, epoch uint64) {
	for _, k := range s.node.keepers {
		if state == lnd.Lost && (k.hop == peer.NID || !k.hop.IsValid()) {
			k.lost()
		}
	}
	c := Change{Kind: PeerDisconnected, NID: peer.NID, PID: peer.PID, Local: b.rail.NID}
	if latest, ok := b.connected[peer]; ok && (state == lnd.Opened || latest <= epoch) {
		delete(b.connected, peer)
		s.notify(c)
	}
	if state == lnd.Opened {
		if b.connected == nil {
			b.connected = map[wire.ProcessID]uint64{}
		}
		b.connected[peer], c.Kind = epoch, PeerConnected
		s.notify(c)
	}
}
