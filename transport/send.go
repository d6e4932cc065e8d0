package transport

// A message goes out through these stages, in this order:
//
//	dispatch -> choosePath -> (park) -> takeCredits -> transmit -> handOver -> Sent

import (
	"errors"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/wire"
)

var errLoop = errors.New("the next hop is the router that the message came from")

// place dispatches m, and ends it if that is not possible.
func (n *Node) place(m *message) {
	err := n.dispatch(m)
	switch {
	case err == nil:
	case m.cause.Status == lnd.OK:
		n.finish(m, errorOf(m, lnd.StageRoute, err))
	default:
		failure := errorOf(m, stageOf(m.cause.Err, lnd.StageTransfer), causeOf(&m.cause))
		failure.notResent = err
		n.finish(m, failure)
	}
}

// dispatch starts an attempt. After an error m is still unplaced; otherwise it
// may already have ended.
func (n *Node) dispatch(m *message) error {
	if n.phase >= stopping {
		return ErrClosed
	}
	h := &m.tx.Header
	if m.request.Dst == nil {
		m.rail, m.hop, m.credited = n.loop, n.self, false
		h.Src, h.Dst, m.tx.Peer = m.target.NID, m.target.NID, m.target
		n.transmit(m)
		return nil
	}
	if err := n.choosePath(m); err != nil {
		if n.parkForOtherNIDs(m, err) {
			return nil
		}
		return err
	}
	if m.path.Dst != m.path.Next && n.spareGateway(m) || m.needsIntro && n.parkForDiscovery(m) {
		return nil
	}
	n.address(m)
	n.takeCredits(m)
	return nil
}

func (n *Node) choosePath(m *message) error {
	if m.request.Dst.Removed() {
		dst, err := n.remoteFor(n.successor(m))
		if err != nil {
			return err
		}
		m.request.Dst = dst.cell
	}
	if m.needsIntro {
		keepToOneSource(m)
	}
	if n.viaRemovedRoute(&m.request) {
		free := m.request
		if free.Via = nil; n.sel.Select(&free, &m.path) == nil {
			m.request.Via = nil
		}
	}
	if err := n.sel.Select(&m.request, &m.path); err != nil {
		return n.noPath(m.request.Dst, err)
	}
	m.rail, m.hop = railOf(m.path.Local), n.remoteOf(m.path.Next)
	if m.role == roleForward && m.hop == m.source.hop {
		return errLoop
	}
	if m.path.Repinned {
		n.stats.Repins++
		n.notify(Change{Kind: PreferredMoved, NID: m.target.NID, Local: m.rail.spec.NID})
	}
	return nil
}

// noPath reacts to the failure of a selection, and returns its error for the user.
func (n *Node) noPath(dst *selector.PeerNI, err error) error {
	if errors.Is(err, ErrPreferredNI) || errors.Is(err, ErrNoHealthyInterface) {
		n.probeToward(dst)
	}
	return n.explainNoPath(dst.NID(), err)
}

// successor returns where a message goes whose peer NI has left the table.
func (n *Node) successor(m *message) wire.ProcessID {
	if known := n.remoteOf(m.request.Dst).known; known != nil && !m.request.Exact {
		if current := known.current; current != nil && !current.Removed() {
			return wire.ProcessID{NID: current.NID(), PID: m.target.PID}
		}
	}
	return m.target
}

// address writes the chosen path into the message.
func (n *Node) address(m *message) {
	h, direct := &m.tx.Header, m.path.Next == m.path.Dst
	h.Dst = m.path.Dst.NID()
	if m.role != roleForward {
		h.Src = m.rail.spec.NID
	}
	m.tx.Peer, m.tx.Sink = m.hop.id, lnd.Buffer{}
	if direct {
		m.tx.Peer.PID = m.target.PID
		if m.exactGet {
			m.tx.Sink = m.data
		}
	}
	m.hop.usedAt = n.clock.now
}

// takeCredits takes the peer NI's credit and then the rail's, waiting for each.
func (n *Node) takeCredits(m *message) {
	if !m.credited {
		n.transmit(m)
		return
	}
	hop := m.hop
	if hop.gate.Total() == 0 {
		hop.gate.Resize(m.rail.spec.PeerCredits)
	}
	granted := hop.gate.Take(&m.link, m)
	hop.publishLoad()
	if granted {
		n.takeRailCredit(m)
	} else {
		m.state = atPeerGate
	}
}

// publishLoad tells the selector of the credits in use, not those left: backends
// differ so much in their totals that TCP would otherwise always beat RDMA.
func (r *rail) publishLoad() { r.cell.SetCredits(-r.gate.Load()) }

// publishLoad counts a message until its answer. Its credit returns once a socket
// buffer has it, which says nothing of how fast the rail is.
func (p *remote) publishLoad() { p.cell.SetCredits(-p.gate.Load() - p.unanswered) }

func (n *Node) takeRailCredit(m *message) {
	r := m.rail
	granted := r.gate.Take(&m.link, m)
	r.publishLoad()
	if granted {
		n.transmit(m)
	} else {
		m.state = atRailGate
	}
}

func (n *Node) returnRailCredit(r *rail) {
	next := r.gate.Return()
	r.publishLoad()
	if next != nil {
		n.transmit(next)
	}
}

func (n *Node) returnPeerCredit(hop *remote) {
	next := hop.gate.Return()
	hop.publishLoad()
	if next != nil {
		n.takeRailCredit(next)
	}
}

// withdraw takes a message that no backend holds out of whatever queue it is in.
func (n *Node) withdraw(m *message) {
	was := m.state
	m.state = unplaced
	if m.burdensHop {
		m.burdensHop = false
		m.hop.unanswered--
		m.hop.publishLoad()
	}
	switch was {
	case parked:
		m.parkedOn.parked.Remove(&m.link)
		m.parkedOn = nil
	case atPeerGate:
		m.hop.gate.Leave(&m.link)
		m.hop.publishLoad()
	case atRailGate:
		m.rail.gate.Leave(&m.link)
		m.rail.publishLoad()
		n.returnPeerCredit(m.hop)
	}
}

func (n *Node) transmit(m *message) {
	m.state = sending
	m.tx.ID = n.serial.Alias(m.id)
	m.tx.Lone = m.role == roleRequest && n.messages.Len() == 1
	n.later(action{send: m})
}

// handOver runs without the lock. What it reads is fixed while m is sending.
func (m *message) handOver() {
	if m.directRx != nil {
		m.directRx.Reply(&m.tx)
	} else {
		m.rail.ni.Send(&m.tx)
	}
}

// Sent implements lnd.Handler.
func (r *rail) Sent(tx *lnd.Tx, result lnd.Result) {
	n := r.node
	n.mu.Lock()
	m := n.messages.At(tx.ID)
	m.state, m.epoch = awaitingAnswer, result.Epoch
	if result.Status != lnd.OK {
		n.attemptFailed(m, &result) // first, so that its credits send no waiter the same way
	}
	if m.credited {
		if m.burdensHop = m.wantAnswer && !m.answered; m.burdensHop {
			m.hop.unanswered++
		}
		n.returnRailCredit(r)
		n.returnPeerCredit(m.hop)
	}
	if result.Status == lnd.OK {
		n.countSent(m)
		m.arrived = true
		if m.refreshes {
			n.refresh(m)
		}
		switch {
		case result.Replied:
			n.heard(r, m.hop)
			n.countReceived(r, m.hop, wire.Reply, result.Length)
			m.answer(result.Length)
		case !m.wantAnswer:
			m.answer(tx.Payload.Len())
		}
	}
	n.settle(m)
	n.unlock()
}

func (m *message) answer(length int) {
	m.answered, m.arrived, m.length = true, true, length
}
