package transport

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/transport/internal/list"
	"github.com/lnetgo/lnetgo/wire"
)

// acquaintance is what the NIs of one peer share.
type acquaintance struct {
	current *selector.PeerNI // its primary NI

	discovered bool // messages to it need not wait
	stale      bool // it may have restarted: discover it again, beside the traffic
	knowsUs    bool // it holds our NIDs, and is told when they change
	// oneSource marks a peer that could not dial us, and so must take each of our
	// NIDs for a node. It is told so once for each pair: see remote.shownFrom.
	oneSource bool

	// routedFrom is the source of a routed peer's discovery. A kernel ignores a routed
	// push from a NID that it has no record of.
	routedFrom *rail

	pushing, pushAgain bool
}

// A discovery is a ping, and then a push if the peer should have one.
type discovery struct {
	parked    list.List[message]
	waiters   []func(PingResult, error)
	onePath   bool // its ping can try no other
	abandoned bool
}

// refreshAfter is the idle time after which a peer may have forgotten us.
const refreshAfter = time.Minute

// parkForDiscovery holds m back if its gateway or its peer is yet to be discovered.
func (n *Node) parkForDiscovery(m *message) bool {
	p := m.hop
	if n.introduced(p, m) {
		if m.path.Dst == m.path.Next {
			return false
		}
		if p = n.remoteOf(m.path.Dst); n.introduced(p, m) {
			p.usedAt = n.clock.now
			return false
		}
	}
	n.park(m, p)
	return true
}

// parkForOtherNIDs holds m back if its source does not lead to the NID it names,
// but may lead to one that discovery has yet to find.
func (n *Node) parkForOtherNIDs(m *message, err error) bool {
	r := &m.request
	if !m.needsIntro || r.Source == nil || r.Exact || m.hop != nil || !errors.Is(err, ErrNoRoute) {
		return false
	}
	p := n.remoteOf(r.Dst)
	if n.config.DisableDiscovery || p.id.PID.IsUser() || p.known != nil && p.known.discovered || !n.canReach(p.id.NID.Net()) {
		return false
	}
	n.park(m, p)
	return true
}

func (n *Node) park(m *message, p *remote) {
	fresh := p.discovery == nil
	if fresh {
		p.discovery = new(discovery)
	}
	m.state, m.parkedOn = parked, p.discovery
	p.discovery.parked.PushBack(&m.link, m)
	if fresh {
		n.runDiscovery(p, m.rail, 0)
	}
}

func (n *Node) introduced(p *remote, m *message) bool {
	known := p.known
	switch {
	case p.id.PID.IsUser(), n.config.DisableDiscovery && n.discoverable():
		return true
	case known == nil || !known.discovered:
		return false
	case n.clock.now-p.usedAt > refreshAfter:
		known.stale = true
	}
	if known.oneSource {
		if known.stale { // its replies may depend on the push, so wait for it
			known.stale, p.shownFrom = false, nil
		}
		return slices.Contains(p.shownFrom, m.rail)
	}
	m.refreshes = m.refreshes || known.stale
	return true
}

// refresh discovers the stale peers on the path of a message that has just left.
// Any sooner, the ping would double what a dead peer's health pays for the message.
func (n *Node) refresh(m *message) {
	m.refreshes = false
	for _, p := range [...]*remote{m.hop, n.remoteOf(m.path.Dst)} {
		if known := p.known; known != nil && known.stale && !known.oneSource && !p.id.PID.IsUser() {
			known.stale, p.usedAt = false, n.clock.now
			n.discover(p, m.rail, 0, nil)
		}
	}
}

// keepToOneSource overrides a configured Multi-Rail peer that cannot know us as one.
func keepToOneSource(m *message) {
	r := &m.request
	p, ok := r.Dst.Owner.(*remote)
	if !ok || p.known == nil || !p.known.oneSource || !r.Dst.Peer().MultiRail() {
		return
	}
	r.Exact = true
	p.shownFrom = slices.DeleteFunc(p.shownFrom, func(from *rail) bool { return from.cell.Removed() })
	if r.Source == nil && len(p.shownFrom) > 0 {
		r.Source = p.shownFrom[0].cell
	}
}

// discover starts the discovery of p, or joins the one under way. The rail and
// the callback may be nil.
func (n *Node) discover(p *remote, from *rail, timeout time.Duration, then func(PingResult, error)) {
	fresh := p.discovery == nil
	if fresh {
		p.discovery = new(discovery)
	}
	if then != nil {
		p.discovery.waiters = append(p.discovery.waiters, then)
	}
	if fresh {
		n.runDiscovery(p, from, timeout)
	}
}

func (n *Node) runDiscovery(p *remote, from *rail, timeout time.Duration) {
	ping := pingRequest(p.id)
	ping.Timeout = timeout
	if !n.discoverable() && (p.known == nil || !p.known.knowsUs) {
		// Until the peer proves to be one of ours, it must see a single NID.
		if from == nil {
			var path selector.Path
			err := n.sel.Select(&selector.Request{Dst: p.cell, Exact: true}, &path)
			if errors.Is(err, ErrPreferredNI) && n.gatewayOf(p) != nil { // routed messages may leave from any NI
				err = n.sel.Select(&selector.Request{Dst: p.cell, Exact: true, Unpinned: true}, &path)
			}
			if err != nil {
				n.endDiscovery(p, PingResult{}, refusal(&ping, wire.Get, purposeDiscovery, n.noPath(p.cell, err)))
				return
			}
			from = railOf(path.Local)
		}
		ping.Source, ping.OnlyTarget, p.discovery.onePath = from.spec.NID, true, true
	}
	n.sendPing(ping, purposeDiscovery, func(result PingResult, err error) {
		if err != nil {
			n.endDiscovery(p, result, err)
			return
		}
		n.introduceSelf(p, from, timeout, result)
	})
}

// introduceSelf is the second half of a discovery.
func (n *Node) introduceSelf(p *remote, from *rail, timeout time.Duration, result PingResult) {
	p.namesPeer = p.namesPeer || p.known == nil
	known := n.learn(p, &result.PingInfo, result.Native)
	push := Request{Target: p.id, Timeout: timeout}
	if known.routedFrom = result.routedFrom; known.routedFrom != nil {
		push.Source = known.routedFrom.spec.NID
	}
	switch {
	case known.oneSource && from == nil: // it was one of ours, and is now a kernel
		known.discovered = false
		n.endDiscovery(p, result, nil)
		return
	case result.Features&wire.FeatureMultiRail == 0: // Lustre 2.10 takes no push, and sends no ping of its own
	case known.oneSource && !from.info.Shared:
		// This spares us the kernel's ping to PID 12345, which nobody would answer.
		push.Source, push.OnlyTarget, push.Data = from.spec.NID, true, n.soleInfo(from)
	case !known.oneSource && !n.config.DisableDiscovery:
		push.Data, known.knowsUs = n.announced.info, true
	}
	done := func(err error) {
		if err == nil {
			known.discovered, known.stale, p.usedAt = true, false, n.clock.now
			if known.oneSource && !slices.Contains(p.shownFrom, from) {
				p.shownFrom = append(p.shownFrom, from)
			}
		}
		n.endDiscovery(p, result, err)
	}
	if push.Data == nil {
		done(nil)
	} else {
		n.sendPush(push, done)
	}
}

// abandonDiscovery ends a first contact that is confined to a silent path, if the
// messages that wait for it have another. No peer has seen their pin yet.
func (n *Node) abandonDiscovery(r *rail, p *remote) {
	d := p.discovery
	if d == nil || !d.onePath || len(d.waiters) > 0 || d.parked.Len() == 0 || p.cell.EverHeard() || p.pinnedByCaller {
		return
	}
	first := d.parked.Front().Owner()
	free := first.request
	free.Unpinned = true
	if first.moves >= maxMoves || !n.sel.HasAlternative(&free, n.sel.PathTo(r.cell, p.cell)) {
		return
	}
	for m := range n.messages.All() {
		if m.purpose == purposeDiscovery && m.request.Dst == p.cell && m.rail == r {
			n.sel.ClearPin(p.cell)
			d.abandoned = true
			n.interrupt(m, errSilent)
			return
		}
	}
}

func (n *Node) endDiscovery(p *remote, result PingResult, err error) {
	d := p.discovery
	p.discovery = nil
	if err != nil && p.known != nil {
		p.known.stale = true // what comes back at its NIDs may be new
	}
	for _, then := range d.waiters {
		then(result, err)
	}
	for d.parked.Len() > 0 {
		m := d.parked.Front().Owner()
		n.withdraw(m)
		if err == nil {
			n.place(m)
			continue
		}
		failure := errorOf(m, lnd.StageDiscovery, err)
		if cause := (*Error)(nil); errors.As(err, &cause) { // keep its cause, but not that it may have arrived
			failure.Stage, failure.Status = stageOf(cause.Err, lnd.StageDiscovery), cause.Status
			failure.Err, failure.notResent = cause.Err, cause.notResent
		}
		// Where p was one gateway of several, or the ping had one path of several:
		isGateway := p.cell != m.request.Dst && !p.Owns(m.target.NID)
		if p == m.hop && (d.abandoned && m.moves < maxMoves || (isGateway || d.onePath) && n.canMove(m)) {
			n.move(m)
		} else {
			n.finish(m, failure)
		}
	}
}

// Discover pings nid, takes in its node's NIDs and, if that node should know them,
// pushes ours. It happens by itself before the first PUT or GET to a peer.
func (n *Node) Discover(ctx context.Context, nid wire.NID) (PingResult, error) {
	target := wire.ProcessID{NID: nid, PID: wire.LustrePID}
	if n.isSelf(target) {
		return n.Ping(ctx, nid)
	}
	if insideCallback() {
		return PingResult{}, errWouldBlock
	}
	var result PingResult
	done := make(chan error, 1)
	n.mu.Lock()
	p, err := n.remoteFor(target)
	if err == nil {
		n.discover(p, nil, 0, func(r PingResult, err error) {
			result = r
			done <- err
		})
	}
	n.unlockAside()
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
