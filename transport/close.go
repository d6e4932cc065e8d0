package transport

import (
	"errors"
	"time"

	"github.com/lnetgo/lnetgo/transport/internal/paths"
)

// The phases of a node, in the order in which it passes through them.
const (
	running  = iota
	draining // no new work; responses that are owed may still leave
	stopping // nothing more is sent
	stopped
)

// closeGrace bounds the draining phase.
const closeGrace = time.Second

func (n *Node) running() bool { return n.phase.Load() == running }

func (n *Node) checkRunning() error {
	if !n.running() {
		return ErrClosed
	}
	return nil
}

// Done returns a channel that is closed once Close has finished.
func (n *Node) Done() <-chan struct{} { return n.closed }

// Close fails every unfinished operation with ErrClosed, unlinks every buffer,
// lets the ACKs and REPLYs that are owed leave, and closes the interfaces. It
// returns after the last callback. From inside one of this node's callbacks, or one
// that they are waiting for in another Close, it returns at once and the node closes
// behind it.
func (n *Node) Close() error {
	s := n.lockControl()
	first := n.phase.CompareAndSwap(running, draining)
	if first {
		s.abandonRequests()
	}
	s.unlockAside()
	stopWaiting, mayWait := tags.startWaiting(n.tag)
	if !mayWait {
		if first {
			go func() { _ = n.shutDown() }()
		}
		return nil
	}
	defer stopWaiting()
	if first {
		return n.shutDown()
	}
	<-n.closed
	return nil
}

func (n *Node) shutDown() (err error) {
	defer close(n.closed)
	grace := time.NewTimer(closeGrace)
	defer grace.Stop()
	n.awaitIdle(grace.C)

	n.reconfiguring.Lock()
	defer n.reconfiguring.Unlock()
	s := n.lockControl()
	n.phase.Store(stopping)
	s.abandonAll()
	rails := n.peers.Rails()
	s.unlockAside()
	for _, r := range rails {
		err = errors.Join(err, n.closeRail(r))
	}
	n.awaitIdle(nil)

	s = n.lockControl()
	n.phase.Store(stopped)
	n.clock.stop()
	s.eachShard(func(sh *shard) { s.flush(sh, n.clock.lastTick()) })
	s.unlockAside()
	n.background.Wait()
	err = errors.Join(err, n.loop.NI.Close())
	if r := n.router.Load(); r != nil {
		err = errors.Join(err, r.Trim())
	}
	tags.release(n.tag)
	return err
}

// awaitIdle returns once the node has no message, or at the deadline.
func (n *Node) awaitIdle(deadline <-chan time.Time) {
	for !n.idle() {
		select {
		case <-n.progress:
		case <-deadline:
			return
		}
	}
}

func (n *Node) idle() bool {
	s := n.lockControl()
	defer n.controlMu.Unlock()
	defer s.yield()
	for _, sh := range n.allShards() {
		if s.hold(sh); sh.messages > 0 || sh.receiving.Len() > 0 {
			return false
		}
	}
	return true
}

// abandonRequests ends the node's own requests, whatever waits for a buffer, and the buffers.
func (s *section) abandonRequests() {
	n := s.node
	var requests []messageRef
	for _, sh := range n.allShards() {
		s.hold(sh)
		for _, o := range sh.ops.All() {
			requests = append(requests, refTo(o.Owner.(*message)))
		}
		for r := range sh.receiving.All() {
			if r.use == forForwarding {
				s.stopWaitingForBuffer(r, closing)
			}
		}
	}
	s.eachOf(requests, func(m *message) { s.interrupt(m, ErrClosed) })
	attached, dropped := n.portals.Close()
	n.resumeAside(dropped)
	for _, id := range attached {
		s.unlink(n.allShards()[0], id)
	}
}

// abandonAll ends every message that is left.
func (s *section) abandonAll() {
	for _, sh := range s.node.allShards() {
		for r := range s.hold(sh).receiving.All() {
			s.abortReceive(r, ErrClosed)
		}
	}
	all := attemptsOn(s.busyPaths(nil), paths.AwaitingPeerCredit, paths.Unanswered)
	s.eachOf(all, func(m *message) { s.interrupt(m, ErrClosed) })
}
