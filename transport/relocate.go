package transport

// Taking messages off a path before it fails them.

import (
	"errors"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/selector"
)

// moveWaiting selects again for the messages that wait for credits on a path
// that can no longer carry them.
func (n *Node) moveWaiting(stranded func(*message) bool) {
	n.relocate(stranded, func(m *message) {
		m.moves++
		m.request.History.Moved(m.path)
		n.place(m)
	})
}

// leavePath moves those of a doubtful path's waiters that have another.
func (n *Node) leavePath(onPath func(*message) bool) {
	n.moveWaiting(func(m *message) bool { return onPath(m) && n.canMove(m) })
}

// leaveRoute selects again for the requests that wait to take a route that is down.
// Responses, and requests that name their gateway, do not depend on the route.
func (n *Node) leaveRoute(route *selector.Route) {
	n.relocate(func(m *message) bool {
		return m.path.Route == route && m.role == roleRequest && m.request.Via == nil && n.canMove(m)
	}, func(m *message) {
		m.moves++
		n.place(m)
	})
}

// clearQueues moves what waits for the credits of a suspect path's ends. It would
// get them as that path's messages fail, and follow those to an end that may be dead.
// That is a guess, so it is made only for direct requests, whose whole detour can be
// seen to be flawless, and they keep no record of it. The path's own waiters must
// have left already, or a credit returned here would send one of them.
func (n *Node) clearQueues(r *rail, hop *remote) {
	const railSilence = 3 * tickInterval
	// Many peers can fall silent together, and each would shuffle the others' messages.
	otherPeersToo := r.gate.Balance() < 0 && n.clock.now-r.heardAt > railSilence && n.clock.now >= r.clearAt
	if otherPeersToo {
		r.clearAt = n.clock.now + tickInterval
	}
	suspect := n.sel.PathTo(r.cell, hop.cell)
	n.relocate(func(m *message) bool {
		behind := m.hop == hop || m.rail == r && (otherPeersToo || m.hop.cell.Peer() == hop.cell.Peer())
		return behind && m.role == roleRequest && m.path.Next == m.path.Dst && n.sel.HasDetour(&m.request, suspect) && n.canMove(m)
	}, func(m *message) {
		id, history := m.id, m.request.History
		m.request.History.Moved(suspect)
		n.place(m)
		if n.messages.Find(id) != nil {
			m.request.History = history
		}
	})
}

// relocate withdraws all the chosen waiters before it places any, and those
// without a credit first, lest a returned credit send one of them down the old path.
func (n *Node) relocate(chosen func(*message) bool, place func(*message)) {
	var ids []uint64
	for _, state := range [...]state{atPeerGate, atRailGate} {
		for m := range n.messages.All() {
			if m.state == state && chosen(m) {
				n.withdraw(m)
				ids = append(ids, m.id)
			}
		}
	}
	for _, id := range ids {
		if m := n.messages.Find(id); m != nil {
			place(m)
		}
	}
}

var errSilent = &lnd.Error{Stage: lnd.StageResponse, Err: errors.New("the path fell silent")}

// evacuate takes off a doubtful path whatever can safely go another way.
func (n *Node) evacuate(onPath func(*message) bool) {
	n.leavePath(onPath)
	for m := range n.messages.All() {
		if m.state < sending || !m.repeatable || m.oneAttempt || m.answered || m.verdict != nil || !onPath(m) || !n.canMove(m) {
			continue
		}
		if r := m.reply; r != nil && (r.rail != m.rail || r.hop != m.hop) { // it is coming another way
			continue
		}
		m.moving = true
		n.abortTransfers(m)
		// If the attempt completes in spite of the abort, this still stands.
		m.failure = lnd.Result{Status: lnd.Canceled, MayHaveArrived: true, Err: errSilent}
		n.settle(m)
	}
}
