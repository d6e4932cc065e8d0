package transport

import (
	"errors"
	"fmt"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport/internal/ops"
	"github.com/lnetgo/lnetgo/transport/internal/paths"
	"github.com/lnetgo/lnetgo/transport/internal/peers"
)

// settle ends or resends m if its news calls for that, once no backend is using its
// buffers. Only a message that has had no trouble can do without the control lock.
func (s *section) settle(m *message) {
	n, t := s.node, m.trouble
	switch {
	case m.State() == paths.Sending || m.queued || m.op != nil && m.op.State() == ops.Receiving:
	case m.succeeded():
		m.End(s.now())
		if m.exactGet && m.op.Length != m.op.Data.Len() {
			s.finish(m, errorOf(m, lnd.StageResponse,
				fmt.Errorf("%w: %d bytes came for an exact GET of %d", ErrBadReply, m.op.Length, m.op.Data.Len())))
			return
		}
		if s.isControl() && m.path.Route != nil && n.hasOtherRoutes(m) {
			n.peers.RouteWorked(&m.path, m.answerProvesRoute())
		}
		s.finish(m, nil)
	case t == nil:
	case t.abortCause != nil:
		stage := m.stage()
		if m.path.Route != nil && n.hasOtherRoutes(m) && errors.Is(t.abortCause, ErrTimeout) { // its time may be too short for a review
			n.peers.RequestOverdue(m.path, n.now()-m.op.StartedAt)
		}
		m.End(s.now())
		s.finish(m, errorOf(m, stage, t.abortCause))
	case t.failure.Status != lnd.OK:
		m.End(s.now())
		s.retry(m)
	default:
		t.moving = false
	}
}

// stage says how far an interrupted message had come.
func (m *message) stage() lnd.Stage {
	switch failure := &m.trouble.failure; {
	case m.State() == paths.Parked:
		return lnd.StageDiscovery
	case m.State() != paths.Unanswered:
		return lnd.StageTransfer
	case failure.Status != lnd.OK:
		return stageOf(failure.Err, lnd.StageTransfer)
	}
	return lnd.StageResponse
}

// The rest of this file needs the control lock.

// interrupt ends m as soon as its buffers are free. Nobody's health suffers.
func (s *section) interrupt(m *message, cause error) {
	if s.control(m); !m.aborted() {
		m.troubled().abortCause = cause
	}
	s.abortTransfers(m, cause)
	s.settle(m)
}

// abortTransfers asks the backends to let go of m's buffers. An abort can overtake the
// call that it is meant to end, so each tick repeats it.
func (s *section) abortTransfers(m *message, cause error) {
	if m.State() == paths.Sending {
		s.abortSend(m)
	}
	if m.op != nil && m.op.State() == ops.Receiving {
		s.abortReceive(m.home.receiving.Find(m.op.Reply), cause)
	}
}

func (s *section) abortSend(m *message) {
	ni, peer, id := m.rail.NI, m.Tx.Peer, m.Tx.ID
	s.later(action{callBackend, func() { ni.Abort(peer, id) }})
	m.Path.Aborting = true
	m.Path.Review()
}

// attemptFailed records the failure of m's attempt, and charges whoever is to blame.
func (s *section) attemptFailed(m *message, result *lnd.Result) {
	m.troubled().failure = *result
	m.retry.Arrived = m.retry.Arrived || result.MayHaveArrived
	if m.rail != s.node.loop && result.Status != lnd.Canceled {
		m.Path.CountFailure(result.Status)
		s.node.peers.Failed(m.path, result, m.purpose == purposeProbe)
	}
}

// retry follows a failed attempt with another path at no cost, a resend, or the end.
func (s *section) retry(m *message) {
	n, t := s.node, m.trouble
	previous, withdrawn := t.cause, t.moving
	t.cause, t.failure, t.moving = t.failure, lnd.Result{}, false
	step := ops.Fail
	if m.directRx == nil && m.rail != n.loop {
		step = m.retry.After(&t.cause, ops.Circumstances{
			Withdrawn:    withdrawn,
			PathFailed:   m.rail.LinkDown() || n.selector.Suspect(m.path.Local, m.path.Next) || m.hop.Repeats(m.rail, t.cause.Epoch),
			HasOtherPath: func() bool { return n.canMove(m) },
		})
	}
	switch step {
	case ops.Move:
		s.move(m)
	case ops.Restart:
		t.cause = previous
		s.place(m)
	case ops.Resend:
		m.request.History.Failed(m.path, peers.KindOf(t.cause.Status))
		s.resend(m)
	default:
		s.finish(m, errorOfLastAttempt(m))
	}
}

func errorOfLastAttempt(m *message) *Error {
	cause := &m.trouble.cause
	return errorOf(m, stageOf(cause.Err, lnd.StageTransfer), causeOf(cause))
}

// canMove reports whether m has a healthy path other than its present one.
func (n *Node) canMove(m *message) bool {
	return m.retry.CanMove() && m.rail != n.loop && m.directRx == nil && m.purpose != purposeProbe &&
		n.selector.HasAlternative(&m.request, m.path)
}

// move selects again for an unplaced message, and avoids its last path.
func (s *section) move(m *message) {
	m.retry.Moves++
	m.request.History.Moved(m.path)
	if m.retry.Arrived {
		s.resend(m)
	} else {
		s.place(m)
	}
}

func (s *section) resend(m *message) {
	if ref := refTo(m); s.place(m) && ref.alive() {
		m.retry.Resent = true
		s.node.counters.resends.Add(1)
	}
}
