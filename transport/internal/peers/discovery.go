package peers

import (
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/internal/list"
	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/transport/internal/paths"
	"github.com/lnetgo/lnetgo/wire"
)

// State is what the node knows of a peer.
//
//	Undiscovered <-> Discovered <-> Stale
type State uint32

// The states.
const (
	Undiscovered State = iota // messages to it wait for a discovery
	Discovered
	Stale // it may have restarted, and is discovered again beside its traffic
)

// peerState is what the NIs of one peer share.
type peerState struct {
	state atomic.Uint32
	// oneSource marks a peer that could not dial us, and so must take each of our NIDs
	// for a node. It is told so once for each pair: see Remote.shownFrom.
	oneSource atomic.Bool

	primary *selector.PeerNI
	// routedFrom is the source of a routed peer's discovery. A kernel ignores a routed
	// push from a NID that it has no record of.
	routedFrom         *Rail
	knowsUs            bool // it holds our NIDs, and is told when they change
	pushing, pushAgain bool
}

func (k *peerState) get() State {
	if k == nil {
		return Undiscovered
	}
	return State(k.state.Load())
}

// become is the one place where the state changes. Only what is known can go stale.
func (k *peerState) become(next State) {
	if k != nil && (next != Stale || k.get() != Undiscovered) {
		k.state.Store(uint32(next))
	}
}

// State returns what the node knows of p's peer. It needs no lock.
func (p *Remote) State() State { return p.known.Load().get() }

func (p *Remote) sources() []*Rail {
	if rails := p.shownFrom.Load(); rails != nil {
		return *rails
	}
	return nil
}

// Discovery is a ping, and then a push if the peer should have one.
type Discovery struct {
	// Parked has the messages that wait for it.
	Parked list.List[paths.Attempt]
	// OnePath says that its ping can try no other path.
	OnePath bool
	// Abandoned is for the host to set when it ends the ping in order to try another path.
	Abandoned bool

	waiters []func(Answer, error)
}

// Awaited reports whether anything but parked messages waits for the discovery.
func (d *Discovery) Awaited() bool { return len(d.waiters) > 0 }

// refreshAfter is the idle time after which a peer may have forgotten us.
const refreshAfter = time.Minute

// Introduced reports whether a request may go from r to p with no more ado. If not,
// Introduce decides. It needs no lock.
func (t *Table) Introduced(p *Remote, r *Rail, now time.Duration) bool {
	if t.needsNoDiscovery(p) {
		return true
	}
	known := p.known.Load()
	return known.get() == Discovered && now-p.usedAt.get() <= refreshAfter &&
		(!known.oneSource.Load() || slices.Contains(p.sources(), r))
}

func (t *Table) needsNoDiscovery(p *Remote) bool {
	return p.ID.PID.IsUser() || t.noDiscovery.Load() && t.config.Discoverable
}

// Introduce reports whether a request from r must wait for the discovery of p and, if it
// need not, whether Refresh should follow it.
func (t *Table) Introduce(p *Remote, r *Rail) (wait, refresh bool) {
	known := p.known.Load()
	switch {
	case t.needsNoDiscovery(p):
		return false, false
	case known.get() == Undiscovered:
		return true, false
	case t.host.Now()-p.usedAt.get() > refreshAfter:
		known.become(Stale)
	}
	if !known.oneSource.Load() {
		return false, known.get() == Stale
	}
	if known.get() == Stale { // its replies may depend on the push, so the request waits for that
		known.become(Discovered)
		p.shownFrom.Store(nil)
	}
	return !slices.Contains(p.sources(), r), false
}

// MayHaveOtherNIDs reports whether a discovery could find more NIDs of p.
func (t *Table) MayHaveOtherNIDs(p *Remote) bool {
	return !t.noDiscovery.Load() && !p.ID.PID.IsUser() && p.State() == Undiscovered && t.CanReach(p.ID.NID.Net())
}

// Refresh discovers a stale peer again. It follows a message that has left for the peer:
// any sooner, the ping would double what a dead peer's health pays for that message.
func (t *Table) Refresh(p *Remote, from *Rail) {
	if known := p.known.Load(); known.get() == Stale && !known.oneSource.Load() && !p.ID.PID.IsUser() {
		known.become(Discovered)
		p.Touch(t.host.Now())
		t.Discover(p, from, 0, nil)
	}
}

// KeepToOneSource confines a request to a configured Multi-Rail peer that cannot know
// this node as one. It needs no lock.
func KeepToOneSource(r *selector.Request) {
	p := RemoteOf(r.Dst)
	if known := p.known.Load(); known == nil || !known.oneSource.Load() || !r.Dst.Peer().MultiRail() {
		return
	}
	r.Exact = true
	for _, from := range p.sources() {
		if r.Source == nil && !from.Cell.Removed() {
			r.Source = from.Cell
		}
	}
}

// Park makes an attempt wait for the discovery of p, which starts from the rail if none
// is under way. The rail may be nil.
func (t *Table) Park(a *paths.Attempt, p *Remote, from *Rail) {
	t.join(p, from, 0, func(d *Discovery) { a.Park(&d.Parked) })
}

// Discover starts the discovery of p, or joins the one under way. The rail and the
// callback may be nil.
func (t *Table) Discover(p *Remote, from *Rail, timeout time.Duration, then func(Answer, error)) {
	t.join(p, from, timeout, func(d *Discovery) {
		if then != nil {
			d.waiters = append(d.waiters, then)
		}
	})
}

func (t *Table) join(p *Remote, from *Rail, timeout time.Duration, wait func(*Discovery)) {
	if p.Discovery != nil {
		wait(p.Discovery)
		return
	}
	p.Discovery = new(Discovery)
	wait(p.Discovery)
	ping := Request{Target: p.ID, Timeout: timeout}
	if known := p.known.Load(); !t.config.Discoverable && (known == nil || !known.knowsUs) {
		// Until the peer proves to be one of ours, it must see a single NID.
		if from == nil {
			var err error
			if from, err = t.sourceFor(p); err != nil {
				t.endDiscovery(p, Answer{}, t.host.NotSent(p.ID, t.NoPath(p.Cell, err)))
				return
			}
		}
		ping.Source, ping.OnlyTarget, p.Discovery.OnePath = from, true, true
	}
	t.host.Ping(ping, func(answer Answer, err error) {
		if err != nil {
			t.endDiscovery(p, answer, err)
			return
		}
		t.introduceSelf(p, from, timeout, answer)
	})
}

func (t *Table) sourceFor(p *Remote) (*Rail, error) {
	var path selector.Path
	err := t.Selector.Select(&selector.Request{Dst: p.Cell, Exact: true}, &path)
	doubtful := errors.Is(err, selector.ErrPreferredUnhealthy) || err == nil && t.Selector.Suspect(path.Local, path.Next)
	if doubtful && t.gatewayOf(p) != nil { // routed messages may leave from any NI
		err = t.Selector.Select(&selector.Request{Dst: p.Cell, Exact: true, IgnorePreferred: true}, &path)
	}
	if err != nil {
		return nil, err
	}
	return RailOf(path.Local), nil
}

// introduceSelf is the second half of a discovery.
func (t *Table) introduceSelf(p *Remote, from *Rail, timeout time.Duration, answer Answer) {
	if from != nil && answer.RoutedFrom != nil && !t.config.Discoverable { // the ping may have changed its source
		from = answer.RoutedFrom
	}
	p.namesPeer = p.namesPeer || !p.Known()
	known := t.learn(p, &answer.Info, answer.Native, p.payer())
	oneSource := known.oneSource.Load()
	known.routedFrom, known.knowsUs = answer.RoutedFrom, known.knowsUs && answer.Info.Features&wire.FeatureDiscovery != 0
	push := Request{Target: p.ID, Timeout: timeout, Source: known.routedFrom}
	var info []byte
	switch {
	case oneSource && from == nil: // it was one of ours, and is now a kernel
		known.become(Undiscovered)
		t.endDiscovery(p, answer, nil)
		return
	case answer.Info.Features&wire.FeatureMultiRail == 0: // Lustre 2.10 takes no push, and sends no ping of its own
	case oneSource && !from.Info.Shared:
		// This spares us the kernel's ping to PID 12345, which nobody would answer.
		push.Source, push.OnlyTarget, info = from, true, t.soleInfo(from)
	case !oneSource && !t.noDiscovery.Load() && answer.Info.Features&wire.FeatureDiscovery != 0:
		info, known.knowsUs = t.announced.Load().info, true
	}
	done := func(err error) {
		if err == nil {
			known.become(Discovered)
			p.Touch(t.host.Now())
			if sources := p.sources(); known.oneSource.Load() && from != nil && !slices.Contains(sources, from) {
				sources = slices.DeleteFunc(slices.Clone(sources), func(r *Rail) bool { return r.Cell.Removed() })
				p.shownFrom.Store(new(append(sources, from)))
			}
		}
		t.endDiscovery(p, answer, err)
	}
	if info == nil {
		done(nil)
	} else {
		t.host.Push(push, info, done)
	}
}

// payer returns the address that is charged for what p announces.
func (p *Remote) payer() *Address {
	if p.sponsor != nil {
		return p.sponsor
	}
	return p.Address
}

func (t *Table) endDiscovery(p *Remote, answer Answer, err error) {
	d := p.Discovery
	p.Discovery = nil
	if err != nil {
		p.known.Load().become(Stale) // what comes back at its NIDs may be new
	}
	for _, then := range d.waiters {
		then(answer, err)
	}
	t.host.DiscoveryEnded(p, d, err)
}
