package transport

import (
	"errors"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/transport/internal/paths"
	"github.com/lnetgo/lnetgo/transport/internal/peers"
	"github.com/lnetgo/lnetgo/transport/internal/portal"
	"github.com/lnetgo/lnetgo/wire"
)

// host implements peers.Host on the control section.
type host struct{ *section }

func (h host) Now() time.Duration      { return h.node.now() }
func (h host) Running() bool           { return h.node.running() }
func (h host) Yield()                  { h.yield() }
func (h host) NextShard() *paths.Shard { return &h.node.nextShard().Shard }

func (h host) Warn(text string, details ...any) { h.warn(text, details...) }

func (h host) Notify(c peers.Change) {
	h.notify(Change{Kind: changeKinds[c.Kind], NID: c.NID, Local: c.Local, Net: c.Net})
}

// apply adds the control plane's wishes to a request.
func (r *Request) apply(own peers.Request) {
	r.Timeout, r.OnlyTarget, r.NoResend = own.Timeout, own.OnlyTarget, own.Probe
	if r.Via, r.onlyVia = own.Via, own.Via.IsValid(); own.Source != nil {
		r.Source = own.Source.NID
	}
}

func (h host) Ping(own peers.Request, then func(peers.Answer, error)) {
	r, why := pingRequest(own.Target), purposeDiscovery
	if r.apply(own); own.Probe {
		why = purposeProbe
	}
	h.sendPing(&r, why, then)
}

func (h host) sendPing(r *Request, why purpose, then func(peers.Answer, error)) {
	h.sendOwn(r, wire.Get, why, func(o outcome, err error) {
		result, err := readPing(r, o.length, err)
		if enlargePing(r, o.length, err) {
			h.sendPing(r, why, then)
			return
		}
		then(peers.Answer{Info: result.PingInfo, Native: result.Native, RoutedFrom: o.routedFrom}, err)
	})
}

func (h host) Push(own peers.Request, info []byte, then func(error)) {
	r := Request{Target: own.Target, Portal: wire.PingPortal, MatchBits: wire.PingMatchBits, Data: info, Ack: true, Repeatable: true}
	r.apply(own)
	h.sendOwn(&r, wire.Put, purposeDiscovery, func(_ outcome, err error) {
		if errors.Is(err, lnd.ErrTranslated) { // as on a shared NID, the node goes unannounced
			err = nil
		}
		then(err)
	})
}

func (h host) NotSent(target wire.ProcessID, cause error) error {
	return refusal(&Request{Target: target}, wire.Get, purposeDiscovery, cause)
}

func (h host) Classify(err error) (c peers.Cause) {
	c.Local = errors.Is(err, ErrSourceDown) || errors.Is(err, ErrPreferredNI) || errors.Is(err, ErrNoHealthyInterface)
	if failure, ok := errors.AsType[*Error](err); ok {
		if failure.Status != lnd.OK { // a timeout in the backend's queue may be the fault of either end
			c.Local = failure.Status != lnd.LocalTimeout && peers.KindOf(failure.Status) == selector.LocalFailure
		}
		c.TimedOut = errors.Is(err, ErrTimeout)
		c.Dialling = failure.Stage == lnd.StageConnect || failure.Stage == lnd.StageRoute
	}
	return c
}

func (h host) DiscoveryEnded(p *peers.Remote, d *peers.Discovery, err error) { h.unpark(p, d, err) }

func (h host) Busy(r *peers.Rail, p *peers.Remote) bool {
	if r != nil {
		return h.pathTo(r, p).Len() > 0
	}
	h.hold(shardOf(p))
	return p.Busy()
}

// CanLeave takes the first messages in each state for a sample of a long queue.
func (h host) CanLeave(r *peers.Rail, p *peers.Remote) bool {
	const sample = 256
	path := h.pathTo(r, p)
	for state := paths.AwaitingPeerCredit; state <= paths.Unanswered; state++ {
		link := path.In(state).Front()
		for i := 0; link != nil && i < sample; i, link = i+1, link.Next() {
			if h.node.canMove(messageOf(link.Owner())) {
				return true
			}
		}
	}
	return false
}

func (h host) PathFailed(r *peers.Rail, p *peers.Remote) { h.leaveFailedPath(r, p) }
func (h host) PeerNIDown(p *peers.Remote)                { h.evacuate(h.pathsTo(p), anyMessage) }
func (h host) PeerNIRemoved(p *peers.Remote)             { h.moveWaiting(h.pathsTo(p), anyMessage) }
func (h host) RouteDown(route *selector.Route)           { h.leaveRoute(route) }
func (h host) RouteAvoided(route *selector.Route)        { h.avoidRoute(route) }

func (h host) Disconnect(r *peers.Rail, p *peers.Remote) { h.disconnect(r, p.ID) }

func (s *section) disconnect(r *peers.Rail, peer wire.ProcessID) {
	s.later(action{callBackend, func() { r.NI.Disconnect(peer) }})
}

func (h host) VisitUsed(f func(*peers.Remote)) {
	n := h.node
	h.eachShard(func(sh *shard) {
		for _, m := range attemptsOn(sh.Busy(), paths.AwaitingPeerCredit, paths.Unanswered) {
			if m.request.Dst != nil && m.purpose != purposeProbe {
				f(m.hop)
				f(peers.RemoteOf(m.request.Dst))
			}
		}
	})
	n.portals.Visit(func(b *portal.Buffer) { // a buffer needs to know all the NIDs of its sender
		if p := n.peers.Find(b.From); p != nil {
			f(p)
		}
	})
}
