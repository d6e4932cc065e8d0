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

	pushing, pushAgain bool
}

// A discovery is a ping, and then a push if the peer should have one.
type discovery struct {
	parked  list.List[message]
	waiters []func(PingResult, error)
}

// refreshAfter is the idle time after which a peer may have forgotten us.
const refreshAfter = time.Minute

// parkForDiscovery holds m back if its gateway or its peer is yet to be discovered.
func (n *Node) parkForDiscovery(m *message) bool {
	p := m.hop
	if n.introduced(p, m.rail) {
		if m.path.Dst == m.path.Next {
			return false
		}
		if p = n.remoteOf(m.path.Dst); n.introduced(p, m.rail) {
			p.usedAt = n.clock.now
			return false
		}
	}
	fresh := p.discovery == nil
	if fresh {
		p.discovery = new(discovery)
	}
	m.state, m.parkedOn = parked, p.discovery
	p.discovery.parked.PushBack(&m.link, m)
	if fresh {
		n.runDiscovery(p, m.rail, 0)
	}
	return true
}

func (n *Node) introduced(p *remote, from *rail) bool {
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
		return slices.Contains(p.shownFrom, from)
	}
	if known.stale {
		known.stale, p.usedAt = false, n.clock.now
		n.discover(p, from, 0, nil)
	}
	return true
}

// keepToOneSource overrides a configured Multi-Rail peer that cannot know us as one.
func keepToOneSource(m *message) {
	r := &m.request
	if p, ok := r.Dst.Owner.(*remote); ok && r.Source == nil && len(p.shownFrom) > 0 && r.Dst.Peer().MultiRail() {
		r.Source, r.Exact = p.shownFrom[0].cell, true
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
			if err := n.sel.Select(&selector.Request{Dst: p.cell, Exact: true}, &path); err != nil {
				n.endDiscovery(p, PingResult{}, refusal(&ping, wire.Get, purposeDiscovery, n.explainNoPath(p.id.NID, err)))
				return
			}
			from = railOf(path.Local)
		}
		ping.Source, ping.OnlyTarget = from.spec.NID, true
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
	known := n.learn(p, &result.PingInfo, result.Native)
	push := Request{Target: p.id, Timeout: timeout}
	switch {
	case known.oneSource && from == nil: // it was one of ours, and is now a kernel
		known.discovered = false
		n.endDiscovery(p, result, nil)
		return
	case known.oneSource && !from.info.Shared:
		// This spares us the kernel's ping to PID 12345, which nobody would answer.
		push.Source, push.OnlyTarget, push.Data = from.spec.NID, true, n.soleInfo(from)
	case !known.oneSource && result.Features&wire.FeatureMultiRail != 0 && !n.config.DisableDiscovery:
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

func (n *Node) endDiscovery(p *remote, result PingResult, err error) {
	d := p.discovery
	p.discovery = nil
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
		if p.cell != m.request.Dst && !p.Owns(m.target.NID) && n.canMove(m) { // a gateway, and there is another
			n.move(m)
		} else {
			n.finish(m, failure)
		}
	}
}

// learn takes in the ping info that came from p.
func (n *Node) learn(p *remote, info *wire.PingInfo, native bool) *acquaintance {
	if p.known == nil {
		p.known = &acquaintance{current: p.cell}
	}
	known := p.known
	known.oneSource = !n.discoverable() && (!native || !n.config.PID.IsUser())
	known.knowsUs = known.knowsUs && !known.oneSource
	if p.cell.Removed() {
		return known
	}
	spec, peer := n.specOf(p, info), p.cell.Peer()
	if !peer.Static() && (spec.MultiRail != peer.MultiRail() || !slices.Equal(spec.NIDs, nidsOf(peer))) {
		if _, err := n.setPeer(spec, known); err == nil {
			n.notify(Change{Kind: PeerChanged, NID: spec.NIDs[0]})
		} else if !errors.Is(err, selector.ErrOwnNID) || n.discoverable() {
			n.warn("ignored the NIDs that a peer listed", "peer", p.id, "cause", err)
		}
	}
	n.learnStatus(p, info)
	return known
}

// specOf returns the peer that ping info from p describes, as far as it is believed.
func (n *Node) specOf(p *remote, info *wire.PingInfo) selector.PeerSpec {
	const multiRail = wire.FeatureMultiRail | wire.FeatureDiscovery
	alone := selector.PeerSpec{NIDs: []wire.NID{p.id.NID}, PID: p.id.PID}
	if info.Features&multiRail != multiRail || n.config.DisableDiscovery {
		return alone
	}
	spec := selector.PeerSpec{PID: p.id.PID, MultiRail: !p.known.oneSource}
	for _, ni := range info.NIs {
		if !slices.Contains(spec.NIDs, ni.NID) {
			spec.NIDs = append(spec.NIDs, ni.NID)
		}
	}
	if limit := n.config.Limits.PeerNIDs; len(spec.NIDs) > limit {
		n.stats.Refused.PeerNIDs++
		n.warn("ignored the NIDs that a peer listed: too many", "peer", p.id, "count", len(spec.NIDs), "limit", limit)
		return alone
	}
	// A peer may drop the NID that it spoke from, but must be known by another.
	if !slices.ContainsFunc(spec.NIDs, p.Owns) {
		return alone
	}
	return spec
}

// learnStatus takes in which of the peer's own NIs are up, and what that means for
// the routes through it.
func (n *Node) learnStatus(p *remote, info *wire.PingInfo) {
	for _, listed := range info.NIs {
		cell := n.sel.Lookup(wire.ProcessID{NID: listed.NID, PID: p.id.PID})
		down := listed.Status == wire.StatusDown
		if cell == nil || !p.Owns(listed.NID) || cell.Down() == down {
			continue
		}
		cell.SetDown(down)
		if !down {
			n.notify(Change{Kind: PeerInterfaceUp, NID: listed.NID})
			continue
		}
		n.notify(Change{Kind: PeerInterfaceDown, NID: listed.NID})
		n.watchPeer(n.remoteOf(cell))
		n.evacuate(func(m *message) bool { return m.path.Next == cell })
	}
	if g := n.gatewayOf(p); g != nil {
		n.judgeRoutes(g, info, nil)
	}
}

func (n *Node) pushReceived(r *receipt, err error) {
	defer n.release(r)
	if err != nil {
		return
	}
	info, err := wire.ParsePingInfo(r.scratch)
	switch {
	case r.rail == n.loop || n.phase != running:
	case err != nil:
		n.warn("ignored a bad push", "peer", r.event.Source, "cause", err)
	case info.Features&wire.FeatureMultiRail != 0:
		native := isNative(r.handle)
		known := n.learn(r.origin, &info, native)
		if !known.oneSource && info.Features&wire.FeatureDiscovery != 0 && !n.config.DisableDiscovery {
			// One of ours pushes only after it has pinged us. A kernel need not have.
			known.knowsUs, known.discovered = true, known.discovered || native
		} else if info.Features&wire.FeatureDiscovery == 0 && !known.oneSource {
			known.knowsUs, known.discovered = false, true
		}
	}
	n.acknowledge(r)
}

// Discover pings nid, takes in its node's NIDs and, if that node should know them,
// pushes ours. It happens by itself before the first PUT or GET to a peer.
func (n *Node) Discover(ctx context.Context, nid wire.NID) (PingResult, error) {
	target := wire.ProcessID{NID: nid, PID: wire.LustrePID}
	if n.isSelf(target) {
		return n.Ping(ctx, nid)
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
