package transport

import (
	"context"
	"errors"
	"slices"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/transport/internal/paths"
	"github.com/lnetgo/lnetgo/transport/internal/peers"
	"github.com/lnetgo/lnetgo/wire"
)

// Discover pings nid, takes in its node's NIDs and, if that node should know them,
// pushes ours. It happens by itself before the first PUT or GET to a peer.
func (n *Node) Discover(ctx context.Context, nid wire.NID) (PingResult, error) {
	target := lustreID(nid)
	if n.peers.IsSelf(target) {
		return n.Ping(ctx, nid)
	}
	if n.insideCallback() {
		return PingResult{}, errWouldBlock
	}
	var result PingResult
	done := make(chan error, 1)
	s := n.lockControl()
	p, err := s.remember(target)
	if err == nil {
		n.peers.Discover(p, nil, 0, func(answer peers.Answer, err error) {
			result = PingResult{PingInfo: answer.Info, Native: answer.Native}
			done <- err
		})
	}
	s.unlockAside()
	if err != nil {
		return PingResult{}, err
	}
	select {
	case err := <-done:
		return result, err
	case <-ctx.Done():
		return PingResult{}, &Error{Op: "ping", Target: target, Stage: lnd.StageDiscovery, Err: contextCause(ctx)}
	}
}

// The rest of this file needs the control lock.

// parkForDiscovery holds m back if its gateway or its peer is yet to be discovered.
func (s *section) parkForDiscovery(m *message) bool {
	for _, p := range [...]*peers.Remote{m.hop, peers.RemoteOf(m.path.Dst)} {
		wait, refresh := s.node.peers.Introduce(p, m.rail)
		switch m.refreshes = m.refreshes || refresh; {
		case wait && m.isAnswer && s.node.config.discoverable():
			// The peer knows this NID already, and the ping's reply may be stuck behind a
			// handler that waits for this very message.
			s.node.peers.Discover(p, m.rail, 0, nil)
		case wait:
			s.node.peers.Park(&m.Attempt, p, m.rail)
			return true
		}
	}
	return false
}

// parkForOtherNIDs holds m back if its source does not lead to the NID that it names, but
// may lead to one that discovery has yet to find.
func (s *section) parkForOtherNIDs(m *message, err error) bool {
	r, dst := &m.request, peers.RemoteOf(m.request.Dst)
	if !m.needsIntro || r.Source == nil || r.Exact || m.hop != nil || !errors.Is(err, ErrNoRoute) || !s.node.peers.MayHaveOtherNIDs(dst) {
		return false
	}
	s.node.peers.Park(&m.Attempt, dst, nil)
	return true
}

func (m *message) parkedForHop() bool {
	return m.hop != nil && m.hop.Discovery != nil && m.ParkedIn(&m.hop.Discovery.Parked)
}

// unpark sends or fails the messages that waited for a discovery of p.
func (s *section) unpark(p *peers.Remote, d *peers.Discovery, err error) {
	n := s.node
	for d.Parked.Len() > 0 {
		m := messageOf(d.Parked.Front().Owner())
		s.control(m)
		m.End(n.now())
		if err == nil {
			s.place(m)
			continue
		}
		// The message may have another way if p was one gateway of several, or if the ping
		// had one path of several.
		isGateway := p.Cell != m.request.Dst && !p.Owns(m.target.NID)
		if isGateway {
			n.freeSource(m)
		}
		if p == m.hop && (d.Abandoned && m.retry.CanMove() || (isGateway || d.OnePath) && n.canMove(m)) {
			s.move(m)
			continue
		}
		failure := errorOf(m, lnd.StageDiscovery, err)
		if cause, ok := errors.AsType[*Error](err); ok { // keep its cause, but not that it may have arrived
			failure.Stage, failure.Status = stageOf(cause.Err, lnd.StageDiscovery), cause.Status
			failure.Err, failure.notResent = cause.Err, cause.notResent
		}
		s.finish(m, failure)
	}
}

// abandonDiscovery ends a first contact that is confined to a silent path, if the messages
// that wait for it have another. No peer has seen their preferred NI yet.
func (s *section) abandonDiscovery(r *peers.Rail, p *peers.Remote) {
	n, d := s.node, p.Discovery
	if d == nil || !d.OnePath || d.Awaited() || d.Parked.Len() == 0 || !p.MayChangeSource() {
		return
	}
	first := messageOf(d.Parked.Front().Owner())
	free := first.request
	free.IgnorePreferred = true
	if !first.retry.CanMove() || !n.selector.HasAlternative(&free, n.selector.PathTo(r.Cell, p.Cell)) {
		return
	}
	for _, m := range attemptsOn([]*paths.Path{s.pathTo(r, p)}, paths.Sending, paths.Unanswered) {
		if m.purpose == purposeDiscovery && m.request.Dst == p.Cell {
			n.peers.ClearPreferred(p)
			d.Abandoned = true
			s.interrupt(m.message, errSilent)
			return
		}
	}
}

// freeFirstPings lets a client's pings leave a silent path that has never carried anything.
// No peer has seen their preferred NI yet.
func (s *section) freeFirstPings(silent *paths.Path) {
	n := s.node
	if silent.Hop.Cell.EverHeard() || n.config.discoverable() {
		return
	}
	for _, m := range attemptsOn([]*paths.Path{silent}, paths.Sending, paths.Unanswered) {
		if m.purpose != purposePing || m.retry.Arrived || m.retry.Once {
			continue
		}
		free, dst := m.request, peers.RemoteOf(m.request.Dst)
		free.IgnorePreferred = true
		if dst.MayChangeSource() && !dst.Known() && dst.Discovery == nil && n.selector.HasAlternative(&free, m.path) {
			n.peers.ClearPreferred(dst)
		}
	}
}

// mayChangeNetwork reports whether m is a client's routed request whose gateways are on several
// networks, and whose destination has had nothing but pings. No source is then binding.
func (n *Node) mayChangeNetwork(m *message) bool {
	dst := peers.RemoteOf(m.request.Dst)
	if m.role != roleRequest || n.config.discoverable() || dst.ID.PID.IsUser() || dst.State() != peers.Undiscovered || !dst.MayChangeSource() {
		return false
	}
	routes := n.selector.RoutesTo(dst.ID.NID.Net())
	return slices.ContainsFunc(routes, func(r *selector.Route) bool { return r.Spec().Gateway.Net() != routes[0].Spec().Gateway.Net() })
}

// freeSource lets such a request, whose route has failed, choose its source again. It reports
// whether it did. A source that the caller has given stands.
func (n *Node) freeSource(m *message) bool {
	firstPing := m.purpose == purposeDiscovery && m.Tx.Header.Type == wire.Get
	if m.request.OnlyVia || m.request.Source != nil && !firstPing || !n.mayChangeNetwork(m) {
		return false
	}
	m.request.Source = nil
	n.peers.ClearPreferred(peers.RemoteOf(m.request.Dst))
	return true
}
