package transport

// Taking messages off a path before it fails them. All of it runs under the control lock,
// and visits only the paths that are concerned.

import (
	"errors"
	"slices"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/transport/internal/ops"
	"github.com/lnetgo/lnetgo/transport/internal/paths"
	"github.com/lnetgo/lnetgo/transport/internal/peers"
	"github.com/lnetgo/lnetgo/transport/internal/wheel"
)

// pathsTo returns the paths to a next hop, with their shard held.
func (s *section) pathsTo(hop *peers.Remote) []*paths.Path {
	s.hold(shardOf(hop))
	return slices.Clip(hop.Paths())
}

// busyPaths returns the paths that have attempts from a rail, or from any if it is nil.
// It holds every shard.
func (s *section) busyPaths(r *peers.Rail) (all []*paths.Path) {
	for _, sh := range s.node.allShards() {
		for _, p := range s.hold(sh).Busy() {
			if p.Len() > 0 && (r == nil || p.Rail == &r.Rail) {
				all = append(all, p)
			}
		}
	}
	return all
}

// gatewayNIs returns the next hops of a route.
func (n *Node) gatewayNIs(route *selector.Route) []*peers.Remote {
	gateway := n.peers.Find(lustreID(route.Spec().Gateway))
	if gateway == nil {
		return nil
	}
	return convert(gateway.Cell.Peer().NIs(), peers.RemoteOf)
}

func (s *section) pathsThrough(route *selector.Route) (all []*paths.Path) {
	for _, hop := range s.node.gatewayNIs(route) {
		all = append(all, s.pathsTo(hop)...)
	}
	return all
}

// attemptsOn returns the messages of some paths whose state is from first to last.
func attemptsOn(all []*paths.Path, first, last paths.State) (found []messageRef) {
	for state := first; state <= last; state++ {
		for _, p := range all {
			for a := range p.In(state).All() {
				found = append(found, refTo(messageOf(a)))
			}
		}
	}
	return found
}

// relocate withdraws all the chosen waiters of some paths before it places any, and those
// without a credit first, lest a returned credit send one of them down the old path.
func (s *section) relocate(from []*paths.Path, chosen func(*message) bool, place func(*message)) {
	var withdrawn []messageRef
	for state := paths.AwaitingPeerCredit; state <= paths.AwaitingRailCredit; state++ {
		for _, p := range from {
			for a := range p.In(state).All() {
				if m := messageOf(a); chosen(m) {
					s.control(m)
					m.End(s.node.now())
					withdrawn = append(withdrawn, refTo(m))
				}
			}
		}
	}
	s.eachOf(withdrawn, place)
}

func anyMessage(*message) bool { return true }

// moveWaiting selects again for the chosen messages that wait for credits on some paths.
func (s *section) moveWaiting(from []*paths.Path, chosen func(*message) bool) {
	s.relocate(from, chosen, func(m *message) {
		m.retry.Moves++
		m.request.History.Moved(m.path)
		s.place(m)
	})
}

// leaveRoute selects again for the requests that wait to take a route that is down.
// Responses, and requests that name their gateway, do not depend on the route.
func (s *section) leaveRoute(route *selector.Route) {
	s.relocate(s.pathsThrough(route), func(m *message) bool {
		return m.path.Route == route && m.role == roleRequest && m.request.Via == nil && s.node.canMove(m)
	}, func(m *message) {
		m.retry.Moves++
		s.place(m)
	})
}

// avoidRoute takes requests off a route that their destination avoids, as far as that is safe.
func (s *section) avoidRoute(route *selector.Route) {
	n := s.node
	onRoute := func(m *message) bool { return m.path.Route == route && m.path.Dst.Avoids(route) && n.hasOtherRoutes(m) }
	var parked []messageRef
	for _, hop := range n.gatewayNIs(route) {
		if hop.Discovery != nil {
			for a := range hop.Discovery.Parked.All() {
				s.holdMessage(messageOf(a))
				parked = append(parked, refTo(messageOf(a)))
			}
		}
	}
	s.eachOf(parked, func(m *message) {
		if m.State() != paths.Parked || !onRoute(m) {
			return
		}
		if n.freeSource(m); n.canMove(m) {
			m.End(n.now())
			s.move(m)
		}
	})
	through := s.pathsThrough(route)
	for _, m := range attemptsOn(through, paths.Sending, paths.Unanswered) {
		if !onRoute(m.message) {
			continue
		}
		if n.freeSource(m.message); m.purpose == purposePing && m.retry.Once { // the target is not to blame, so the ping gets its attempt back
			m.retry.Once, m.retry.Left = false, 0
		}
	}
	s.evacuate(through, onRoute)
}

// leaveFailedPath moves the waiters of a path on which a message has failed.
func (s *section) leaveFailedPath(r *peers.Rail, hop *peers.Remote) {
	n, p := s.node, s.pathTo(r, hop)
	if _, free, _ := hop.Credits(); free >= 0 && !r.HasWaiters() || !hop.MayRelocate(n.now()) {
		return
	}
	s.moveWaiting([]*paths.Path{p}, n.canMove)
	if n.selector.Suspect(r.Cell, hop.Cell) {
		s.clearQueues(r, hop)
	}
}

// clearQueues moves what waits for the credits of a suspect path's ends. It would get them
// as that path's messages fail, and follow those to an end that may be dead. That is a
// guess, so it is made only for direct requests, whose whole detour can be seen to be
// flawless, and they keep no record of it. The path's own waiters must have left already,
// or a credit returned here would send one of them.
func (s *section) clearQueues(r *peers.Rail, hop *peers.Remote) {
	const railSilence = 3 * wheel.Tick
	n, now := s.node, s.node.now()
	behind := s.pathsTo(hop)
	// Many peers can fall silent together, and each would shuffle the others' messages.
	if r.HasWaiters() && now-r.HeardAt() > railSilence && now >= r.ClearAt {
		r.ClearAt = now + wheel.Tick
		behind = append(behind, s.busyPaths(r)...)
	} else {
		for _, sibling := range hop.Cell.Peer().NIs() {
			for _, p := range s.pathsTo(peers.RemoteOf(sibling)) {
				if p.Rail == &r.Rail && sibling != hop.Cell {
					behind = append(behind, p)
				}
			}
		}
	}
	suspect := n.selector.PathTo(r.Cell, hop.Cell)
	s.relocate(behind, func(m *message) bool {
		return m.role == roleRequest && !m.routed() && n.selector.HasDetour(&m.request, suspect) && n.canMove(m)
	}, func(m *message) {
		ref, history := refTo(m), m.request.History
		m.request.History.Moved(suspect)
		if s.place(m); ref.alive() {
			m.request.History = history
		}
	})
}

var errSilent = &lnd.Error{Stage: lnd.StageResponse, Err: errors.New("the path fell silent")}

// evacuate takes off some doubtful paths whichever chosen messages can safely go another way.
func (s *section) evacuate(from []*paths.Path, chosen func(*message) bool) {
	n := s.node
	s.moveWaiting(from, func(m *message) bool { return chosen(m) && n.canMove(m) })
	for _, ref := range attemptsOn(from, paths.Sending, paths.Unanswered) {
		m := ref.message
		if !ref.alive() || !m.retry.Repeatable || m.retry.Once {
			continue
		}
		s.holdMessage(m)
		if m.State() < paths.Sending || !slices.Contains(from, m.Path) || m.succeeded() || m.aborted() || !chosen(m) || !n.canMove(m) {
			continue
		}
		if m.op.State() == ops.Receiving {
			if r := m.home.receiving.Find(m.op.Reply); r.rail != m.rail || r.hop != m.hop { // it is coming another way
				continue
			}
		}
		s.control(m)
		t := m.troubled()
		t.moving = true
		s.abortTransfers(m, errSilent)
		// If the attempt completes in spite of the abort, this still stands.
		t.failure = lnd.Result{Status: lnd.Canceled, MayHaveArrived: true, Err: errSilent}
		s.settle(m)
	}
}
