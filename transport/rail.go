package transport

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport/internal/paths"
	"github.com/lnetgo/lnetgo/transport/internal/peers"
	"github.com/lnetgo/lnetgo/transport/internal/wheel"
	"github.com/lnetgo/lnetgo/wire"
)

// A backend is the lnd.Handler of one local NI.
type backend struct {
	node *Node
	rail *peers.Rail
	// opened is closed once the NI is in use, or has failed. A listener can call back sooner.
	opened chan struct{}
	// earlyLink is the last state of the link that was reported before that, or nil. The
	// control lock guards it.
	earlyLink *bool
	// connected has the epoch of each peer whose connection Config.OnChange has been told
	// of. The control lock guards it.
	connected map[wire.ProcessID]uint64
}

// awaitOpen reports whether the rail is in use, and waits a little for that.
func (b *backend) awaitOpen() bool {
	if b.rail.Ready() {
		return true
	}
	select {
	case <-b.opened:
	case <-time.After(wheel.Tick): // the callback may be holding up Open itself
	}
	return b.rail.Ready()
}

// AddInterface opens a local NI and tells Multi-Rail peers of it.
func (n *Node) AddInterface(ctx context.Context, spec Interface) error {
	if n.insideCallback() {
		return errWouldBlock
	}
	if err := n.openRail(ctx, spec); err != nil {
		return fmt.Errorf("%s: %w", spec.NID, err)
	}
	return nil
}

func (n *Node) openRail(ctx context.Context, spec Interface) error {
	switch {
	case !peers.IsInterfaceNID(spec.NID):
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
	if n.selector.Local(spec.NID) != nil {
		return invalid("the node has this NID already")
	}

	b := &backend{node: n, rail: &peers.Rail{Driver: spec.Driver}, opened: make(chan struct{})}
	b.rail.NID = spec.NID
	ni, err := spec.Driver.Open(ctx, lnd.Config{
		NID: spec.NID, PID: n.config.PID, Listen: n.config.Listen,
		Timeout: n.live.Load().LNDTimeout, Allow: n.config.Allow, Logger: n.log, ReportOpened: n.config.OnChange != nil,
	}, b)
	if err == nil {
		if err = n.regions.addAdapter(ni); err == nil {
			err = b.putToUse(ni, spec)
		}
	}
	close(b.opened)
	if err != nil && ni != nil {
		n.regions.removeAdapter(ni)
		_ = ni.Close()
	}
	return err
}

func (b *backend) putToUse(ni lnd.NI, spec Interface) error {
	const kernelCredits, kernelPeerCredits, mostCredits = 256, 8, 1 << 30
	n, r, info := b.node, b.rail, ni.Info()
	s := n.lockControl()
	defer s.unlockAside()
	r.NI, r.Info = ni, info
	perPeer := min(cmp.Or(spec.PeerCredits, info.PeerCredits, kernelPeerCredits), mostCredits)
	r.SetCredits(cmp.Or(spec.Credits, max(info.Credits, perPeer), kernelCredits), perPeer)
	if b.earlyLink != nil {
		info.Down = !*b.earlyLink
	}
	if err := n.peers.AddRail(r, info.Down); err != nil {
		return invalid("%w", err)
	}
	s.notify(Change{Kind: InterfaceAdded, NID: r.NID})
	return nil
}

// RemoveInterface takes a local NI out of use and tells Multi-Rail peers. It
// closes the NI once its traffic has ended, or ctx has, or after five seconds.
func (n *Node) RemoveInterface(ctx context.Context, nid wire.NID) error {
	if n.insideCallback() {
		return errWouldBlock
	}
	n.reconfiguring.Lock()
	defer n.reconfiguring.Unlock()
	r, err := n.retireRail(nid)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	for before, _ := n.activityOf(r); ctx.Err() == nil; {
		time.Sleep(2 * wheel.Tick)
		after, busy := n.activityOf(r)
		if !n.running() || after == before && !busy {
			break
		}
		before = after
	}
	err = n.closeRail(r)

	s := n.lockControl()
	defer s.unlockAside()
	s.eachOf(attemptsOn(s.busyPaths(r), paths.Unanswered, paths.Unanswered), func(m *message) {
		m.troubled().failure = lnd.Result{Status: lnd.Canceled, MayHaveArrived: true, Err: errors.New("the local interface was removed")}
		s.settle(m)
	})
	s.notify(Change{Kind: InterfaceRemoved, NID: nid})
	return err
}

func (n *Node) retireRail(nid wire.NID) (*peers.Rail, error) {
	s := n.lockControl()
	defer s.unlockAside()
	r, err := n.findRail(nid)
	if err == nil {
		n.peers.RetireRail(r)
		s.moveWaiting(s.busyPaths(r), anyMessage)
	}
	return r, err
}

// findRail needs the control lock.
func (n *Node) findRail(nid wire.NID) (*peers.Rail, error) {
	if err := n.checkRunning(); err != nil {
		return nil, err
	}
	local := n.selector.Local(nid)
	if local == nil {
		return nil, fmt.Errorf("local NID %s: %w", nid, ErrNotFound)
	}
	return peers.RailOf(local), nil
}

// activityOf returns what a rail has carried, and whether a message or a push still needs it.
func (n *Node) activityOf(r *peers.Rail) (traffic Traffic, busy bool) {
	s := n.lockControl()
	defer s.unlockAside()
	counters, _ := s.useOf(r)
	traffic, _ = readCounters(&counters)
	busy = n.peers.Announcing() || len(s.busyPaths(r)) > 0
	s.eachShard(func(sh *shard) {
		for m := range sh.receiving.All() {
			busy = busy || m.rail == r
		}
	})
	return traffic, busy
}

func (n *Node) closeRail(r *peers.Rail) error {
	n.regions.removeAdapter(r.NI)
	err := r.NI.Close()
	s := n.lockControl()
	defer s.unlockAside()
	n.peers.ForgetRail(r)
	if r.Cell.Removed() { // a closed node still reports the counters of its rails
		s.eachShard(func(sh *shard) { sh.ForgetRail(&r.Rail) })
	}
	return err
}

// LinkChanged implements lnd.Handler.
func (b *backend) LinkChanged(up bool) {
	n, r := b.node, b.rail
	s := n.lockControl()
	defer s.unlock()
	if !r.Ready() {
		b.earlyLink = &up
		return
	}
	if r.LinkDown() == !up || !n.running() {
		return
	}
	if up {
		s.notify(Change{Kind: InterfaceUp, NID: r.NID})
		n.peers.SetLink(r, true)
	} else {
		s.notify(Change{Kind: InterfaceDown, NID: r.NID})
		n.peers.SetLink(r, false)
		s.moveWaiting(s.busyPaths(r), anyMessage)
	}
	n.peers.Announce()
}

// PathChanged implements lnd.Handler.
func (b *backend) PathChanged(peer wire.ProcessID, state lnd.PathState, result lnd.Result) {
	n, r := b.node, b.rail
	if !b.awaitOpen() {
		return
	}
	s := n.lockControl()
	defer s.unlock()
	if !n.running() {
		return
	}
	if state == lnd.Opened || state == lnd.Lost {
		s.connectionChanged(b, peer, state, result.Epoch)
	}
	for _, hop := range n.peers.Named(peer) {
		switch state {
		case lnd.Silent:
			s.pathSilent(r, hop)
		case lnd.Responsive:
			n.peers.Responsive(r, hop)
		case lnd.Lost:
			s.pathLost(r, hop, peer.PID, result)
		}
	}
}

func (s *section) pathSilent(r *peers.Rail, hop *peers.Remote) {
	news, p := s.node.peers.Silent(r, hop), s.pathTo(r, hop)
	s.freeFirstPings(p)
	s.evacuate([]*paths.Path{p}, anyMessage)
	if news {
		s.clearQueues(r, hop)
	}
	s.abandonDiscovery(r, hop)
}

// pathLost fails, or resends, what was sent on connections that have closed.
func (s *section) pathLost(r *peers.Rail, hop *peers.Remote, pid wire.PID, result lnd.Result) {
	if result.Status == lnd.OK {
		result.Status = lnd.RemoteDropped
	}
	result.MayHaveArrived = true
	s.node.peers.Lost(r, hop, &result)
	p := s.pathTo(r, hop)
	s.eachOf(attemptsOn([]*paths.Path{p}, paths.Unanswered, paths.Unanswered), func(m *message) {
		if m.Path == p && m.State() == paths.Unanswered && m.Epoch <= result.Epoch && (pid == m.Tx.Peer.PID || pid == wire.AnyPID) {
			s.attemptFailed(m, &result)
			s.settle(m)
		}
	})
}
