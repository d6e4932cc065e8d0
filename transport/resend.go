package transport

import (
	"fmt"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/wire"
)

// maxMoves bounds the changes of path that cost a message no retry.
const maxMoves = 16

// settle ends or resends m if its news calls for that, once no backend is using
// its buffers.
func (n *Node) settle(m *message) {
	if m.state == sending || m.reply != nil {
		return
	}
	switch {
	case m.answered && m.exactGet && m.length != m.data.Len():
		n.withdraw(m)
		n.finish(m, errorOf(m, lnd.StageResponse,
			fmt.Errorf("%w: %d bytes came for an exact GET of %d", ErrBadReply, m.length, m.data.Len())))
	case m.answered:
		n.withdraw(m)
		if m.path.Route != nil && m.role == roleRequest {
			n.routedRequestEnded(m)
		}
		n.finish(m, nil)
	case m.verdict != nil:
		stage := m.stage()
		n.withdraw(m)
		n.finish(m, errorOf(m, stage, m.verdict))
	case m.failure.Status != lnd.OK:
		n.withdraw(m)
		n.retry(m)
	default:
		m.moving = false
	}
}

// stage says how far an interrupted message had come.
func (m *message) stage() lnd.Stage {
	switch {
	case m.state == parked:
		return lnd.StageDiscovery
	case m.state != awaitingAnswer:
		return lnd.StageTransfer
	case m.failure.Status != lnd.OK:
		return stageOf(m.failure.Err, lnd.StageTransfer)
	}
	return lnd.StageResponse
}

// interrupt ends m as soon as its buffers are free. Nobody's health suffers.
func (n *Node) interrupt(m *message, cause error) {
	if m.verdict == nil {
		m.verdict = cause
	}
	n.abortTransfers(m)
	n.settle(m)
}

func (n *Node) abortTransfers(m *message) {
	if m.state == sending {
		n.abort(m.rail, m.tx.Peer, m.tx.ID)
	}
	if r := m.reply; r != nil {
		n.abort(r.rail, r.event.Sender, r.id)
	}
}

func (n *Node) abort(r *rail, peer wire.ProcessID, id uint64) {
	n.later(action{backend: func() { r.ni.Abort(peer, id) }})
}

// attemptFailed records and charges the failure of m's current attempt.
func (n *Node) attemptFailed(m *message, result *lnd.Result) {
	m.failure = *result
	m.arrived = m.arrived || result.MayHaveArrived
	if m.rail == n.loop || result.Status == lnd.Canceled {
		return
	}
	n.countStatus(m.rail, m.hop, result.Status)
	n.endSilence(m.rail, m.hop)
	if m.purpose != purposeProbe {
		n.charge(m.path, n.blame(m, result.Status), result.Epoch)
	}
}

// blame says whose fault the failure of m's attempt was. A queue that stood still
// on a silent path is no evidence against the local NI, or dead peers would
// disable the node (H5).
func (n *Node) blame(m *message, status lnd.Status) selector.Failure {
	if status == lnd.LocalTimeout && n.sel.Suspect(m.path.Local, m.path.Next) {
		return selector.Timeout
	}
	return failureKind(status)
}

func failureKind(status lnd.Status) selector.Failure {
	switch status {
	case lnd.AddressError:
		return selector.AddressError
	case lnd.Unreachable:
		return selector.Unreachable
	case lnd.ConnectError:
		return selector.ConnectError
	case lnd.Rejected:
		return selector.Rejected
	case lnd.LocalInterrupt, lnd.LocalDropped, lnd.LocalAborted, lnd.LocalNoRoute, lnd.LocalTimeout, lnd.LocalError:
		return selector.LocalFailure
	case lnd.RemoteDropped, lnd.RemoteError, lnd.RemoteTimeout:
		return selector.PeerFailure
	case lnd.NetworkTimeout:
		return selector.Timeout
	}
	return selector.Unexpected
}

// retry decides what follows a failed attempt: another path at no cost, a resend,
// or the end.
func (n *Node) retry(m *message) {
	failure, moving := m.failure, m.moving
	m.failure, m.moving = lnd.Result{}, false
	previous := m.cause
	m.cause = failure
	kind := failureKind(failure.Status)
	safe := (m.repeatable || !failure.MayHaveArrived) && m.directRx == nil && m.rail != n.loop && !m.oneAttempt
	switch {
	case !safe:
	case n.movesFree(m, &failure, moving):
		n.move(m)
		return
	case moving && failure.Status == lnd.Canceled: // its alternative has gone meanwhile
		m.cause = previous
		n.place(m)
		return
	case m.retries > 0 && kind != selector.Unexpected && (m.repeatable || failure.Status <= lnd.RemoteDropped):
		m.retries--
		m.request.History.Failed(m.path, kind)
		n.resend(m)
		return
	}
	n.finish(m, errorOf(m, stageOf(failure.Err, lnd.StageTransfer), causeOf(&failure)))
}

// movesFree reports whether m merely waited on a path that failed, or that the
// node itself gave up, and has another.
func (n *Node) movesFree(m *message, failure *lnd.Result, moving bool) bool {
	bystander := moving || failure.Status == lnd.Canceled || m.rail.linkDown ||
		n.sel.Suspect(m.path.Local, m.path.Next) || m.hop.repeats(m.rail, failure.Epoch)
	return bystander && failure.Status != lnd.Unexpected && failure.Status != lnd.NoMatch && n.canMove(m)
}

func (n *Node) canMove(m *message) bool {
	return m.moves < maxMoves && m.rail != n.loop && m.directRx == nil && m.purpose != purposeProbe &&
		n.sel.HasAlternative(&m.request, m.path)
}

// move selects again for a message that no backend or queue holds.
func (n *Node) move(m *message) {
	m.moves++
	m.request.History.Moved(m.path)
	if m.arrived {
		n.resend(m)
	} else {
		n.place(m)
	}
}

func (n *Node) resend(m *message) {
	id := m.id
	m.nudgeAt = 0
	if err := n.dispatch(m); err != nil {
		failure := errorOf(m, stageOf(m.cause.Err, lnd.StageTransfer), causeOf(&m.cause))
		failure.notResent = err
		n.finish(m, failure)
	} else if n.messages.Find(id) != nil {
		m.resent = true
		n.stats.Resends++
	}
}

// An overdue answer makes the backend test its path: soon if there is another
// path to turn to, and otherwise only so that a dead one is found in the end.
const (
	nudgeSoon   = 150 * time.Millisecond
	nudgeSeldom = 5 * time.Second
)

// expireMessages starts, and ends, the time of every message.
func (n *Node) expireMessages(now instant) {
	for m := range n.messages.All() {
		if m.seenAt == 0 {
			m.seenAt = now
		}
		switch {
		case m.verdict != nil: // an abort can overtake the call that it is meant to end
			n.abortTransfers(m)
		case now-m.seenAt >= m.timeout && m.role != roleForward:
			n.timeOut(m)
		case m.path.Route != nil && n.detourIfLost(m, now):
		case m.state != awaitingAnswer || m.rail == n.loop:
		case m.nudgeAt == 0:
			m.nudgeAt = now + nudgeSoon - tickInterval
		case now >= m.nudgeAt:
			n.nudge(m, now)
		}
	}
}

func (n *Node) timeOut(m *message) {
	if m.state == awaitingAnswer && m.rail != n.loop && m.purpose != purposeProbe {
		n.stats.ResponseTimeouts++
		if m.hop.heardAt < m.seenAt-tickInterval {
			const timeoutIncidents = 1 << 63 // clear of the backends' epochs
			n.charge(m.path, selector.PeerFailure, timeoutIncidents|n.clock.ticks)
		}
	}
	n.interrupt(m, ErrTimeout)
}

func (n *Node) nudge(m *message, now instant) {
	age := now - m.seenAt
	m.nudgeAt = now + min(max(nudgeSoon, age/8), nudgeSeldom)
	if age < nudgeSeldom && !n.canMove(m) {
		return
	}
	if hop, r := m.hop, m.rail; hop.nudgedOn != r || now-hop.nudgedAt >= nudgeSoon {
		hop.nudgedOn, hop.nudgedAt = r, now
		peer := m.tx.Peer
		n.later(action{backend: func() { r.ni.Nudge(peer) }})
	}
}
