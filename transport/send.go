package transport

// A message goes out through these stages, in this order:
//
//	dispatch -> choosePath -> (park) -> launch -> credits -> handOver -> Sent
//
// A healthy message has chosen its path with no lock, and begins at launch.

import (
	"errors"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/transport/internal/ops"
	"github.com/lnetgo/lnetgo/transport/internal/peers"
	"github.com/lnetgo/lnetgo/wire"
)

var errLoop = errors.New("the next hop is the router that the message came from")

// inDoubt reports whether a path that was chosen with no lock must be chosen again. Whoever
// finds a path bad marks it before taking its shard to move its messages, so a message that
// asks under the shard's lock either sees the mark or is moved.
func (n *Node) inDoubt(p *selector.Path) bool {
	return p.Local.Down() || p.Next.Down() || n.selector.Suspect(p.Local, p.Next) ||
		p.Route != nil && (!p.Route.Alive() || p.Dst.Avoids(p.Route))
}

// placeLater has the control section choose the path of an unplaced message.
func (s *section) placeLater(m *message) {
	if m.controlled = true; s.isControl() {
		s.place(m)
		return
	}
	m.queued = true
	s.later(action{placeMessage, m})
}

func (n *Node) placeUnderControl(m *message) {
	s := n.lockControl()
	defer s.unlock()
	s.control(m)
	if m.queued = false; m.aborted() {
		s.settle(m)
	} else {
		s.place(m)
	}
}

// place dispatches a controlled message, and ends it if that is not possible.
func (s *section) place(m *message) (placed bool) {
	err := s.dispatch(m, false)
	switch {
	case err == nil:
		return true
	case m.trouble == nil || m.trouble.cause.Status == lnd.OK:
		s.finish(m, errorOf(m, lnd.StageRoute, err))
	default:
		failure := errorOfLastAttempt(m)
		failure.notResent = err
		s.finish(m, failure)
	}
	return false
}

// dispatch starts an attempt for a controlled message. After an error m is still unplaced;
// otherwise it may already have ended.
func (s *section) dispatch(m *message, selected bool) error {
	n := s.node
	if n.phase.Load() >= stopping {
		return ErrClosed
	}
	if m.request.Dst == nil {
		s.launch(m)
		return nil
	}
	if !selected {
		if err := s.choosePath(m); err != nil {
			if s.parkForOtherNIDs(m, err) {
				return nil
			}
			return err
		}
	}
	if m.role == roleForward && m.hop == m.source.hop {
		return errLoop
	}
	if m.path.PreferredMoved {
		n.counters.repins.Add(1)
		s.notify(Change{Kind: PreferredMoved, NID: m.target.NID, Local: m.rail.NID})
	}
	if m.path.Route != nil && m.op != nil {
		m.home.ops.Review(m.op)
	}
	if m.routed() && n.peers.AvoidGatewayLoop(&m.path) && m.role == roleRequest {
		n.peers.Park(&m.Attempt, m.hop, m.rail)
	} else if !m.needsIntro || !s.parkForDiscovery(m) {
		s.launch(m)
	}
	return nil
}

func (s *section) choosePath(m *message) error {
	n := s.node
	if m.request.Dst.Removed() {
		id := m.target
		if next := peers.RemoteOf(m.request.Dst).Successor(); next != nil && !m.request.Exact {
			id.NID = next.ID.NID
		}
		dst, err := n.peers.Remember(id, m.sponsor())
		if err != nil {
			return err
		}
		m.request.Dst = dst.Cell
	}
	if m.needsIntro {
		peers.KeepToOneSource(&m.request)
	}
	if m.purpose == purposeProbe && m.request.OnlyVia && n.mayChangeNetwork(m) {
		m.request.IgnorePreferred = true
	}
	var path selector.Path
	if n.peers.ViaRemovedRoute(&m.request) {
		free := m.request
		if free.Via = nil; n.selector.Select(&free, &path) == nil {
			m.request.Via = nil
		}
	}
	err := n.selector.Select(&m.request, &path)
	if errors.Is(err, ErrNoRoute) && n.freeSource(m) {
		err = n.selector.Select(&m.request, &path)
	}
	if err != nil {
		return n.peers.NoPath(m.request.Dst, err)
	}
	m.setPath(&path)
	return nil
}

// sponsor returns the address that has caused m, or nil for one of the node's requests.
func (m *message) sponsor() *peers.Address {
	if m.role == roleForward {
		return m.source.hop.Address
	}
	return m.debtor
}

func (m *message) setPath(path *selector.Path) {
	m.path, m.rail, m.hop = *path, peers.RailOf(path.Local), peers.RemoteOf(path.Next)
}

// launch writes the chosen path into the message, and starts the attempt.
func (s *section) launch(m *message) {
	n, h := s.node, &m.Tx.Header
	now := s.now()
	if m.request.Dst == nil {
		m.rail, m.hop, m.Credited = n.loop, n.peers.Self, false
		h.Src, h.Dst, m.Tx.Peer = m.target.NID, m.target.NID, m.target
	} else {
		if h.Dst = m.path.Dst.NID(); m.role != roleForward {
			h.Src = m.rail.NID
		}
		if m.Tx.Peer = m.hop.ID; !m.routed() {
			m.Tx.Peer.PID = m.target.PID
		}
		if m.exactGet {
			if m.Tx.Sink = m.op.Data; m.routed() {
				m.Tx.Sink = lnd.Buffer{}
			}
		}
		if m.purpose != purposeProbe { // a probe does not keep a dead peer from expiring
			m.hop.Touch(now)
		}
		if m.routed() && m.needsIntro {
			peers.RemoteOf(m.path.Dst).Touch(now)
		}
	}
	if s.isControl() {
		s.hold(shardOf(m.hop)).use()
	}
	m.hop.From(&m.rail.Rail).Start(&m.Attempt, now)
}

// handOver runs with no lock. What it reads is fixed while m is being sent.
func (m *message) handOver() {
	if m.directRx != nil {
		m.directRx.Reply(&m.Tx)
	} else {
		m.rail.NI.Send(&m.Tx)
	}
}

// Sent implements lnd.Handler.
func (b *backend) Sent(tx *lnd.Tx, result lnd.Result) {
	n, m, ok := b.node, tx.Owner.(*message), result.Status == lnd.OK
	if result.Replied {
		n.heard(m.rail, m.hop)
	}
	s := shardOfPath(m.Path).lock()
	if !ok || m.controlled || m.path.Route != nil && (!m.wantAnswer || m.succeeded()) && n.needsControl(m) {
		s = s.escalate()
		s.control(m)
	}
	now := s.now()
	if !m.controlled && m.op == nil {
		s.attemptSucceeded(m, &result)
		m.Complete(now)
		s.finish(m, nil)
		s.unlock()
		return
	}
	m.Sent(result.Epoch, now)
	if !ok {
		s.attemptFailed(m, &result) // first, so that its credits send no waiter the same way
	}
	m.ReturnCredits(now, ok, m.wantAnswer && !m.succeeded())
	if ok {
		s.attemptSucceeded(m, &result)
	}
	if m.controlled || m.succeeded() {
		s.settle(m)
	}
	s.unlock()
}

func (s *section) attemptSucceeded(m *message, result *lnd.Result) {
	kind, length := m.Tx.Header.Type, int(m.Tx.Header.PayloadLength)
	m.Path.CountSent(kind, length)
	if m.retry.Arrived = true; m.traced() {
		m.caller.Trace.Sent = time.Now()
	}
	switch {
	case m.op == nil:
		if m.left = true; m.role == roleForward {
			m.home.forwarding.routed.Count(kind, length)
		}
	case m.op.State() != ops.Open:
	case result.Replied:
		m.Path.CountReceived(wire.Reply, result.Length)
		m.op.Answer(result.Length)
	case !m.wantAnswer:
		m.op.Answer(length)
	}
	if m.refreshes {
		m.refreshes = false
		s.node.peers.Refresh(m.hop, m.rail)
		s.node.peers.Refresh(peers.RemoteOf(m.path.Dst), m.rail)
	}
}
