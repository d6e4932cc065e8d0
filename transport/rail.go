package transport

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/transport/internal/credit"
	"github.com/lnetgo/lnetgo/wire"
)

// A rail is an open local NI, and the lnd.Handler of its backend.
type rail struct {
	node *Node
	spec Interface
	info lnd.Info
	ni   lnd.NI
	cell *selector.Local // nil for 0@lo, and until the NI has opened
	// opened is closed once ni and cell are set. A listener can call back sooner.
	opened chan struct{}

	gate      credit.Gate[message]
	linkDown  bool
	exhausted bool // health fell to zero and is not yet full again
	deserted  bool // a router has heard nothing on this network for long
	lastHeard *remote
	heardAt   instant
	witnessAt instant // when an ailing rail looks for another peer to probe
	clearAt   instant // when other peers' messages may next be moved from its queue
	traffic   Traffic
	failures  failureCounts
}

func railOf(local *selector.Local) *rail { return local.Owner.(*rail) }

// lock takes the node's lock for a callback, once the rail is ready for one.
func (r *rail) lock() *Node {
	n := r.node
	n.mu.Lock()
	if r.ni == nil && r.opened != nil {
		opened := r.opened
		n.mu.Unlock()
		select {
		case <-opened:
		case <-time.After(tickInterval): // the callback may be holding up Open itself
		}
		n.mu.Lock()
	}
	return n
}

// AddInterface opens a local NI and tells Multi-Rail peers of it.
func (n *Node) AddInterface(ctx context.Context, spec Interface) error {
	if insideCallback() {
		return errWouldBlock
	}
	if err := n.openRail(ctx, spec); err != nil {
		return fmt.Errorf("%s: %w", spec.NID, err)
	}
	return nil
}

func (n *Node) openRail(ctx context.Context, spec Interface) error {
	switch {
	case !isInterfaceNID(spec.NID):
		return invalid("not a NID that an interface can have")
	case spec.Driver == nil:
		return invalid("the interface has no driver")
	case spec.Credits < 0 || spec.PeerCredits < 0:
		return invalid("credits cannot be negative")
	}
	n.reconfiguring.Lock()
	defer n.reconfiguring.Unlock()
	if err := n.checkRunning(); err != nil {
		return err
	}
	if n.sel.Local(spec.NID) != nil {
		return invalid("the node has this NID already")
	}

	r := &rail{node: n, spec: spec, opened: make(chan struct{})}
	ni, err := spec.Driver.Open(ctx, lnd.Config{
		NID: spec.NID, PID: n.config.PID, Listen: n.config.Listen,
		Timeout: n.config.LNDTimeout, Allow: n.config.Allow, Logger: n.log,
	}, r)
	if err == nil {
		if err = n.regions.addAdapter(ni); err == nil {
			err = n.enlist(r, ni)
		}
	}
	close(r.opened)
	if err != nil && ni != nil {
		n.regions.removeAdapter(ni)
		_ = ni.Close()
	}
	return err
}

func isInterfaceNID(nid wire.NID) bool {
	return nid.IsValid() && !nid.IsAny() && nid.Net().Type() != wire.Lo
}

func (n *Node) checkRunning() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.phase != running {
		return ErrClosed
	}
	return nil
}

func (n *Node) enlist(r *rail, ni lnd.NI) error {
	const kernelCredits, kernelPeerCredits = 256, 8
	info := ni.Info()
	n.mu.Lock()
	defer n.unlockAside()
	cell, err := n.sel.AddLocal(r.spec.NID, info.NUMANode, r)
	if err != nil {
		return invalid("%w", err)
	}
	r.ni, r.cell, r.info, r.heardAt = ni, cell, info, n.clock.read()
	r.spec.PeerCredits = cmp.Or(r.spec.PeerCredits, info.PeerCredits, kernelPeerCredits)
	r.spec.Credits = cmp.Or(r.spec.Credits, max(info.Credits, r.spec.PeerCredits), kernelCredits)
	r.gate.Resize(r.spec.Credits)
	r.linkDown = r.linkDown || info.Down
	cell.SetDown(r.linkDown)
	n.rails = append(n.rails, r)
	if former := n.sel.Lookup(wire.ProcessID{NID: r.spec.NID, PID: n.config.PID}); former != nil && !former.Peer().Static() {
		n.sel.RemovePeer(former.Peer()) // the NID has changed hands
	}
	for peer := range n.sel.Peers() { // their probes ended with the network's last NI
		n.watchAiling(peer)
	}
	n.announce()
	n.notify(Change{Kind: InterfaceAdded, NID: r.spec.NID})
	if n.router.on {
		n.wake() // to time the network's silence
	}
	return nil
}

// RemoveInterface takes a local NI out of use and tells Multi-Rail peers. It
// closes the NI once its traffic has ended, or ctx has, or after five seconds.
func (n *Node) RemoveInterface(ctx context.Context, nid wire.NID) error {
	if insideCallback() {
		return errWouldBlock
	}
	n.reconfiguring.Lock()
	defer n.reconfiguring.Unlock()
	r, err := n.retire(nid)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	for quiet := false; !quiet && ctx.Err() == nil; {
		n.mu.Lock()
		before := r.traffic
		n.mu.Unlock()
		time.Sleep(2 * tickInterval)
		n.mu.Lock()
		quiet = n.phase != running || r.traffic == before && n.announced.pushing == 0 && !n.carries(r)
		n.mu.Unlock()
	}
	err = n.closeRail(r)

	n.mu.Lock()
	defer n.unlockAside()
	gone := lnd.Result{Status: lnd.Canceled, MayHaveArrived: true, Err: errors.New("the local interface was removed")}
	for m := range n.messages.All() {
		if m.rail == r && m.state == awaitingAnswer {
			m.failure = gone
			n.settle(m)
		}
	}
	n.notify(Change{Kind: InterfaceRemoved, NID: nid})
	return err
}

func (n *Node) retire(nid wire.NID) (*rail, error) {
	n.mu.Lock()
	defer n.unlockAside()
	r, err := n.findRail(nid)
	if err != nil {
		return nil, err
	}
	n.sel.RemoveLocal(r.cell)
	n.linkLosses++
	n.announce()
	n.moveWaiting(func(m *message) bool { return m.rail == r })
	return r, nil
}

func (n *Node) findRail(nid wire.NID) (*rail, error) {
	if n.phase != running {
		return nil, ErrClosed
	}
	local := n.sel.Local(nid)
	if local == nil {
		return nil, fmt.Errorf("local NID %s: %w", nid, ErrNotFound)
	}
	return railOf(local), nil
}

func (n *Node) carries(r *rail) bool {
	for m := range n.messages.All() {
		if m.rail == r {
			return true
		}
	}
	for receipt := range n.receipts.All() {
		if receipt.rail == r {
			return true
		}
	}
	return false
}

func (n *Node) closeRail(r *rail) error {
	n.regions.removeAdapter(r.ni)
	err := r.ni.Close()
	n.mu.Lock()
	defer n.mu.Unlock()
	n.rails = slices.DeleteFunc(n.rails, func(other *rail) bool { return other == r })
	return err
}

// LinkChanged implements lnd.Handler.
func (r *rail) LinkChanged(up bool) {
	n := r.lock()
	defer n.unlock()
	if r.linkDown == !up {
		return
	}
	r.linkDown = !up
	if r.cell == nil || n.phase != running {
		return
	}
	n.wake()
	r.cell.SetDown(!up)
	if up {
		n.notify(Change{Kind: InterfaceUp, NID: r.spec.NID})
		n.probeRailNow(r)
	} else {
		n.linkLosses++
		n.notify(Change{Kind: InterfaceDown, NID: r.spec.NID})
		n.moveWaiting(func(m *message) bool { return m.rail == r })
	}
	n.announce()
}
