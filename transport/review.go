package transport

// What a tick does for the operations, paths and incoming messages that are due. All of it
// runs under the control lock.

import (
	"errors"
	"time"

	"github.com/lnetgo/lnetgo/transport/internal/paths"
	"github.com/lnetgo/lnetgo/transport/internal/peers"
	"github.com/lnetgo/lnetgo/transport/internal/wheel"
)

const (
	// An overdue answer makes the backend test its path: soon if there is another path to
	// turn to, and otherwise only so that a dead one is found in the end.
	nudgeSoon   = 150 * time.Millisecond
	nudgeSeldom = 5 * time.Second

	// stallCheck is the time between looks at whatever holds a share of a pool.
	stallCheck = 250 * time.Millisecond
)

func (s *section) timeOut(m *message) {
	n := s.node
	s.control(m)
	if m.State() == paths.Unanswered && m.rail != n.loop && m.purpose != purposeProbe && !m.aborted() {
		n.counters.responseTimeouts.Add(1)
		n.peers.TimedOut(m.path, m.op.StartedAt)
	}
	s.interrupt(m, ErrTimeout)
}

// hasOtherRoutes reports whether m is a routed request that has a choice of routes.
func (n *Node) hasOtherRoutes(m *message) bool {
	return m.role == roleRequest && !m.request.OnlyVia && len(n.selector.RoutesTo(m.path.Dst.NID().Net())) > 1
}

// answerProvesRoute is false for a resent request, whose answer may be that of an earlier attempt.
func (m *message) answerProvesRoute() bool { return m.wantAnswer && !m.retry.Resent }

// reviewRoute has the route of an overdue request probed. It returns when to look again.
func (s *section) reviewRoute(m *message, now time.Duration) time.Duration {
	n := s.node
	if !n.peers.HasHadRoute() || m.path.Route == nil { // The first test spares a cache miss for each operation.
		return wheel.Never
	}
	s.holdMessage(m)
	age, overdue := now-m.op.StartedAt, peers.RoutedOverdue<<min(m.retry.Moves, 8)
	soonest := now + min(age/8, nudgeSeldom)
	switch {
	case age < overdue:
		return m.op.StartedAt + overdue
	case !n.hasOtherRoutes(m): // one may be added
		return max(soonest, now+overdue)
	case m.State() == paths.Parked && !m.parkedForHop(): // the discovery's own ping is reviewed
		return wheel.Never
	}
	return max(soonest, n.peers.RequestOverdue(m.path, overdue))
}

// reviewPath repeats aborts, takes shares from a path that has stalled, and tests one whose
// answers are overdue. It returns when to look again.
func (s *section) reviewPath(p *paths.Path, now time.Duration) time.Duration {
	n := s.node
	if p.Hop.Cell == nil {
		n.responses.EndLease(&p.Responses, &n.peers.Self.Address.Responses, now)
	} else {
		n.responses.EndLease(&p.Responses, &peers.RemoteOf(p.Hop.Cell).Address.Responses, now)
	}
	if p.Aborting {
		p.Aborting = false
		for a := range p.In(paths.Sending).All() {
			if m := messageOf(a); m.trouble != nil && (m.aborted() || m.trouble.moving) {
				s.abortSend(m)
			}
		}
	}
	if p.Rail == &n.loop.Rail {
		return now + nudgeSeldom
	}
	next := now + nudgeSeldom
	if p.Len() > p.In(paths.Unanswered).Len() {
		s.reviewShares(p, now)
		next = now + stallCheck
	}
	if p.In(paths.Unanswered).Len() > 0 {
		next = min(next, s.nudge(p, now))
	}
	return next
}

var errNotReading = errors.New("the peer takes no responses, and others need its share")

func (s *section) reviewShares(p *paths.Path, now time.Duration) {
	n, hop := s.node, peers.RemoteOf(p.Hop.Cell)
	if taken := p.ForfeitCredits(now); taken > 0 {
		n.counters.creditsForfeited.Add(uint64(taken))
		s.warn("took an interface's credits from a peer that makes no progress", "peer", hop.ID, "local", p.Rail.NID, "credits", taken)
	}
	stalled := n.responses.Forfeits(&hop.Address.Responses, now)
	var doomed []messageRef
	for state := paths.AwaitingPeerCredit; state <= paths.Sending; state++ {
		for a := range p.In(state).All() {
			if !stalled && now-a.Since < n.live.Load().TransactionTimeout {
				break
			}
			if m := messageOf(a); m.role == roleResponse && !m.aborted() {
				doomed = append(doomed, refTo(m))
			}
		}
	}
	cause := ErrTimeout
	if stalled && len(doomed) > 0 {
		cause = errNotReading
		n.counters.refusedResponses.Add(uint64(len(doomed)))
		s.warn("dropped the responses to a peer that takes none", "peer", hop.ID, "responses", len(doomed))
	}
	s.eachOf(doomed, func(m *message) { s.interrupt(m, cause) })
}

// nudge has the backend test a path whose oldest answer is overdue, and returns when to do
// so again. The oldest and the newest request stand for all of them.
func (s *section) nudge(p *paths.Path, now time.Duration) time.Duration {
	n, unanswered := s.node, p.In(paths.Unanswered)
	oldest, newest := messageOf(unanswered.Front().Owner()), messageOf(unanswered.Back().Owner())
	age := now - oldest.Since
	if age < nudgeSoon {
		return oldest.Since + nudgeSoon
	}
	if now-p.NudgedAt > nudgeSoon-wheel.Tick && (age >= nudgeSeldom || n.canMove(oldest) || n.canMove(newest)) {
		p.NudgedAt = now
		ni, peer := p.Rail.NI, oldest.Tx.Peer
		s.later(action{callBackend, func() { ni.Nudge(peer) }})
	}
	return now + min(max(nudgeSoon, (now-newest.Since)/8), nudgeSeldom)
}

func (s *section) reviewReceive(r *rxMessage, now time.Duration) {
	switch {
	case r.accepted && r.abortCause != nil: // an abort can overtake the Accept that it is meant to end
		s.abortReceive(r, r.abortCause)
	case r.use == forForwarding:
		s.reviewTransit(r, now)
	case r.waiting:
		s.reviewLazy(r, now)
	}
}
