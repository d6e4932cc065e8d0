package peers

import (
	"errors"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/transport/internal/wheel"
)

// HeardAsUsual records a message that came from p by r, and returns true, unless the
// message is news. The caller must then call Heard. It needs no lock.
func (t *Table) HeardAsUsual(r *Rail, p *Remote, now time.Duration) bool {
	if p.heardAt.get() == now && r.HeardAt() == now && t.Selector.HeardAgain(r.Cell, p.Cell) && !r.netSilent.Load() && !p.watched.Load() {
		return true
	}
	if !p.Cell.EverHeard() || p.Cell.Health() < selector.MaxHealth || t.Selector.Suspect(r.Cell, p.Cell) ||
		r.netSilent.Load() || p.watched.Load() && t.hasUnreachableGateway() {
		return false
	}
	t.Selector.Heard(r.Cell, p.Cell)
	if r.HeardAt() != now || r.lastHeard.Load() == nil { // all shards share these
		r.heardAt.set(now)
		r.lastHeard.Store(p)
	}
	p.heardAt.set(now)
	p.usedAt.set(now)
	return true
}

// Heard records a message that came from p by r. It may call Host.Yield.
func (t *Table) Heard(r *Rail, p *Remote) {
	now, first := t.host.Now(), !p.Cell.EverHeard()
	t.Selector.Heard(r.Cell, p.Cell)
	if first {
		t.watchUnhealthy(p.Cell.Peer())
	}
	r.lastHeard.Store(p)
	for _, s := range [...]*stamp{&r.heardAt, &p.heardAt, &p.usedAt} {
		s.set(now)
	}
	if p.watched.Load() || p.Cell.Health() < selector.MaxHealth || t.Selector.Suspect(r.Cell, p.Cell) {
		t.pathAnswered(r, p)
	}
	if r.netSilent.Load() {
		t.ReviewRails()
	}
}

// trouble is the part of a Remote that a healthy peer does without.
type trouble struct {
	watches    []*watch
	relocateAt time.Duration

	rail     *Rail // of the latest failure
	incident uint64
	again    bool // an earlier failure belonged to the same incident

	timeoutAt time.Duration // the tick of the latest timeout
	timeouts  uint64        // the incident of that tick
}

func (p *Remote) troubled() *trouble {
	if p.trouble == nil {
		p.trouble = new(trouble)
	}
	return p.trouble
}

// MayRelocate reports true once per tick. Moving a path's waiters visits all of them, so it
// is not done for each of a run of failures.
func (p *Remote) MayRelocate(now time.Duration) bool {
	f := p.troubled()
	if now < f.relocateAt {
		return false
	}
	f.relocateAt = now + wheel.Tick
	return true
}

// Repeats reports whether p's latest failure had an earlier one in its epoch.
func (p *Remote) Repeats(r *Rail, epoch uint64) bool {
	f := p.trouble
	return f != nil && f.again && f.rail == r && f.incident == epoch
}

// KindOf says whose fault a failure with that status is.
func KindOf(status lnd.Status) selector.Failure {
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

// Failed records the failure of an attempt on a path. A probe costs no health.
func (t *Table) Failed(path selector.Path, result *lnd.Result, probe bool) {
	t.endSilence(RailOf(path.Local), RemoteOf(path.Next))
	if probe {
		return
	}
	kind := KindOf(result.Status)
	// A queue that stood still on a silent path is no evidence against the local NI, or
	// dead peers would disable the node (H5).
	if result.Status == lnd.LocalTimeout && t.Selector.Suspect(path.Local, path.Next) {
		kind = selector.Timeout
	}
	t.lowerHealth(path, kind, result.Epoch)
}

// TimedOut charges the next hop of a request that got no answer, unless it has been heard
// since the request started. One hop's timeouts in one tick are one incident.
func (t *Table) TimedOut(path selector.Path, startedAt time.Duration) {
	p, now := RemoteOf(path.Next), t.host.Now()
	if p.heardAt.get() >= startedAt-wheel.Tick {
		return
	}
	f := p.troubled()
	if f.timeoutAt != now {
		const firstTimeout = 1 << 63 // clear of the backends' epochs
		r := t.recovering()
		r.timeouts++
		f.timeoutAt, f.timeouts = now, firstTimeout|r.timeouts
	}
	t.lowerHealth(path, selector.PeerFailure, f.timeouts)
}

// lowerHealth charges whichever end of a path is to blame.
func (t *Table) lowerHealth(path selector.Path, kind selector.Failure, incident uint64) {
	r, p := RailOf(path.Local), RemoteOf(path.Next)
	f := p.troubled()
	f.again = incident != 0 && f.rail == r && f.incident == incident
	f.rail, f.incident = r, incident
	if kind == selector.Unexpected || r.LinkDown() { // the link's state already says it all
		return
	}
	before := r.Cell.Health()
	t.Selector.Fail(path, kind, incident)
	if f.again {
		return
	}
	if p.ID.PID.IsUser() && kind != selector.LocalFailure {
		t.Selector.Forget(r.Cell, p.Cell)
	}
	t.watch(r, p)
	if r.Cell.Health() < before {
		t.WatchRail(r)
	}
	if g := t.gatewayOf(p); g != nil && g.reachable {
		t.checkBy(g, 0)
	}
	t.host.PathFailed(r, p)
}

// Silent records that a backend has found a path silent, and reports whether that is news.
func (t *Table) Silent(r *Rail, p *Remote) (news bool) {
	w := t.watch(r, p)
	w.silent, w.cutAt = true, t.host.Now()+t.config.FailoverDelay
	w.probeAt = max(w.probeAt, w.cutAt+wheel.Tick)
	if news = !t.Selector.Suspect(r.Cell, p.Cell); news {
		t.Selector.SetSuspect(r.Cell, p.Cell, true)
		t.host.Notify(Change{Kind: PathSilent, NID: p.ID.NID, Local: r.NID})
	}
	return news
}

// Responsive withdraws an earlier Silent.
func (t *Table) Responsive(r *Rail, p *Remote) {
	t.endSilence(r, p)
	t.pathAnswered(r, p)
}

// Lost records that a path's connections have closed.
func (t *Table) Lost(r *Rail, p *Remote, result *lnd.Result) {
	p.known.Load().become(Stale)
	if t.Selector.Suspect(r.Cell, p.Cell) {
		t.lowerHealth(t.Selector.PathTo(r.Cell, p.Cell), KindOf(result.Status), result.Epoch)
	}
	t.endSilence(r, p)
	if p.ID.PID.IsUser() {
		t.Selector.Forget(r.Cell, p.Cell)
	}
}

func (t *Table) endSilence(r *Rail, p *Remote) {
	if w := p.watchFrom(r); w != nil && w.silent {
		w.silent = false
		t.reviewSoon(w)
	}
}

// pathAnswered lifts the suspicion from a path that has shown life.
func (t *Table) pathAnswered(r *Rail, p *Remote) {
	w := p.watchFrom(r)
	if w != nil || p.Cell.Health() < selector.MaxHealth && !p.ID.PID.IsUser() { // recovery may have given up on it
		w = t.watch(r, p)
	}
	if (w == nil || !w.silent) && t.Selector.Suspect(r.Cell, p.Cell) {
		t.Selector.SetSuspect(r.Cell, p.Cell, false)
		t.host.Notify(Change{Kind: PathRestored, NID: p.ID.NID, Local: r.NID})
	}
	if g := t.gatewayOf(p); g != nil && !g.reachable {
		t.checkBy(g, 0)
	}
}

// NoPath reacts to the failure of a selection, and returns its error for the user.
func (t *Table) NoPath(dst *selector.PeerNI, err error) error {
	if errors.Is(err, selector.ErrPreferredUnhealthy) || errors.Is(err, selector.ErrNoHealthyLocal) {
		t.probeToward(dst)
	}
	return t.ExplainNoPath(dst.NID(), err)
}

// probeToward gives the unhealthy local NIs that kept a message from dst a chance to
// recover. Without it, one whose witnesses are dead would never be tried again.
func (t *Table) probeToward(dst *selector.PeerNI) {
	for _, local := range t.Selector.Locals() {
		if local.Down() || t.Selector.Healthy(local) {
			continue
		}
		if way, err := t.Selector.Explain(&selector.Request{Dst: dst, Source: local}); err == nil {
			t.watch(RailOf(local), RemoteOf(way.Path.Next)).wanted = true
		}
	}
}

// InDoubt reports whether the path from r to p is suspect, or either end is down. It needs
// no lock.
func (p *Remote) InDoubt(r *Rail) bool {
	return p.watched.Load() && (p.Cell.Down() || r.Cell.Down() || p.table.Selector.Suspect(r.Cell, p.Cell))
}
