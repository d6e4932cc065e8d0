package peers

import (
	"math/rand/v2"
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/internal/list"
	"github.com/lnetgo/lnetgo/internal/share"
	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/transport/internal/wheel"
)

const (
	firstProbeAfter = 100 * time.Millisecond
	longestProbeGap = 5 * time.Second
	probeTimeout    = time.Second

	// MaxProbes bounds the recovery pings that are under way, each of which can hold a
	// dial and its descriptor. They are shared out by the address that named their target.
	MaxProbes = 128
	// ProbesPerSecond bounds the rate at which they start.
	ProbesPerSecond = 500

	probesPerTick = int(ProbesPerSecond * wheel.Tick / time.Second)
)

// recovery is the state of all the paths that are in doubt.
type recovery struct {
	timers   wheel.Wheel[watch]
	due      share.Queue[*Address, watch]
	probes   share.Pool
	budget   int // probes that may yet start before budgetAt
	budgetAt time.Duration
	timeouts uint64 // numbers the incidents that are timeouts
}

func (t *Table) recovering() *recovery {
	if t.recovery == nil {
		t.recovery = new(recovery)
		t.recovery.probes.Init(share.Rules{Limit: MaxProbes})
	}
	return t.recovery
}

// watchState is where a watch is in its cycle.
//
//	resting -> due -> probing -> resting
type watchState uint8

const (
	resting watchState = iota // it waits for probeAt
	due                       // it waits for its turn to probe
	probing
)

// A watch is a path in doubt. It is probed until both its ends are at full health.
type watch struct {
	rail *Rail
	hop  *Remote

	state   watchState
	silent  bool          // the backend says so, and will say when that ends
	wanted  bool          // a send was refused for the local NI's health, so even a stranger is probed
	delayed bool          // it is due, and has been passed over
	cutAt   time.Duration // when a silent path loses its connections, if there is another

	probeAt  time.Duration
	gap      time.Duration
	patience time.Duration
	probes   int

	timer      wheel.Timer[watch]
	inRail, in list.Link[watch] // in the rail's list, and among those that are due
}

// become is the one place where a watch's state changes.
func (r *recovery) become(w *watch, next watchState) {
	if w.state == due {
		r.due.Remove(w.hop.payer(), &w.in)
	}
	if w.state, w.delayed = next, false; next == due {
		r.due.Push(w.hop.payer(), &w.in, w)
	}
}

func (p *Remote) watches() []*watch {
	if p.trouble == nil {
		return nil
	}
	return p.trouble.watches
}

func (p *Remote) watchFrom(r *Rail) *watch {
	for _, w := range p.watches() {
		if w.rail == r {
			return w
		}
	}
	return nil
}

// watch has the next tick review a path, and goes on tending it while it is in doubt.
func (t *Table) watch(r *Rail, p *Remote) *watch {
	w := p.watchFrom(r)
	if w == nil {
		w = &watch{rail: r, hop: p, probeAt: t.host.Now() + firstProbeAfter, gap: firstProbeAfter, patience: probeTimeout}
		r.watches.PushBack(&w.inRail, w)
		p.troubled().watches = append(p.watches(), w)
		p.watched.Store(true)
	}
	t.reviewSoon(w)
	return w
}

func (t *Table) reviewSoon(w *watch) {
	t.host.Now() // so that a tick follows
	t.recovering().timers.Soon(&w.timer, w)
}

func (t *Table) unwatch(w *watch) {
	t.recovery.become(w, resting)
	t.recovery.timers.Stop(&w.timer)
	w.rail.watches.Remove(&w.inRail)
	w.hop.trouble.watches = slices.DeleteFunc(w.hop.watches(), func(other *watch) bool { return other == w })
	w.hop.watched.Store(len(w.hop.watches()) > 0)
}

// WatchPeer tends the paths to a peer NI.
func (t *Table) WatchPeer(p *Remote) {
	for _, r := range t.rails {
		if r.NID.Net() == p.ID.NID.Net() {
			t.watch(r, p)
		}
	}
}

// watchUnhealthy tends those of a peer's NIs that failed before the peer was known to
// exist, and so were not probed.
func (t *Table) watchUnhealthy(peer *selector.Peer) {
	for _, cell := range peer.NIs() {
		for _, r := range t.rails {
			if r.NID.Net() == cell.NID().Net() && (cell.Health() < selector.MaxHealth || t.Selector.Suspect(r.Cell, cell)) {
				t.watch(r, RemoteOf(cell))
			}
		}
	}
}

// WatchRail tends a local NI by way of a witness: of the peers last heard on any rail,
// the NI on its network that is likeliest to answer.
func (t *Table) WatchRail(r *Rail) {
	r.witnessAt = t.host.Now() + longestProbeGap
	var witness *selector.PeerNI
	var heardAt time.Duration
	for _, other := range t.rails {
		p := other.lastHeard.Load()
		if p == nil || p.ID.PID.IsUser() {
			continue
		}
		at := p.heardAt.get()
		for _, cell := range p.Cell.Peer().NIs() {
			if cell.NID().Net() == r.NID.Net() && !cell.Removed() && !RemoteOf(cell).unlisted &&
				(witness == nil || at > heardAt || at == heardAt && cell.Health() > witness.Health()) {
				witness, heardAt = cell, at
			}
		}
	}
	if witness != nil {
		t.watch(r, RemoteOf(witness))
	}
}

func (t *Table) probeRailNow(r *Rail) {
	t.WatchRail(r)
	for w := range r.watches.All() {
		w.probeAt, w.gap = 0, firstProbeAfter
		t.reviewSoon(w)
	}
	t.tendPaths(t.host.Now())
}

// tendPaths reviews the paths whose time has come, and starts the probes that may start.
func (t *Table) tendPaths(now time.Duration) {
	r := t.recovery
	if r == nil {
		return
	}
	r.timers.Expire(now, func(w *watch) *wheel.Timer[watch] { return &w.timer }, func(w *watch) {
		t.review(w, now)
		t.host.Yield()
	})
	if now >= r.budgetAt {
		r.budget, r.budgetAt = probesPerTick, now+wheel.Tick
	}
	for passed := 0; r.due.Len() > 0 && passed < min(r.due.Holders(), 2*MaxProbes); {
		w := r.due.Turn()
		if t.review(w, now); w.state != due { // its peer NI may have gone while it waited
			continue
		}
		claim := share.Claim{From: &w.hop.payer().accounts().probes, Units: 1}
		if r.budget > 0 && r.probes.Take(nil, claim, now) {
			r.budget--
			t.probe(w, claim)
			t.host.Yield()
			continue
		}
		if passed++; !w.delayed {
			w.delayed = true
			t.Counters.ProbesDelayed++
			t.host.Warn("delayed a recovery ping: too many are due", "peer", w.hop.ID, "named_by", w.hop.payer(), "due", r.due.Len())
		}
		if r.budget == 0 || r.probes.Out() == MaxProbes {
			break
		}
	}
}

// review ends a watch, queues its probe or cuts its silent path, as is due.
func (t *Table) review(w *watch, now time.Duration) {
	r, next := t.recovery, wheel.Never
	switch {
	case w.state == probing:
	case w.rail.Cell.Removed() || w.hop.Cell.Removed() || !w.silent && !t.needsProbes(w, now):
		t.unwatch(w)
		return
	case w.rail.LinkDown() || w.hop.ID.PID.IsUser():
		r.become(w, resting)
		next = now + longestProbeGap
	case now < w.probeAt:
		r.become(w, resting)
		next = w.probeAt
	case w.silent && t.host.Busy(w.rail, w.hop): // giving up on a probe could cost the connection
		r.become(w, resting)
		w.probeAt = now + probeTimeout
		next = w.probeAt
	default:
		if next = now + longestProbeGap; w.state != due {
			r.become(w, due)
		}
	}
	if w.silent && now >= w.cutAt {
		t.cutIfSpare(w, now)
	}
	if w.silent {
		next = min(next, w.cutAt)
	}
	if next != wheel.Never && !w.timer.Running() {
		r.timers.At(&w.timer, w, next)
	}
}

// cutIfSpare closes the connections of a silent path if the peer can be reached another way.
func (t *Table) cutIfSpare(w *watch, now time.Duration) {
	w.cutAt = now + t.config.FailoverDelay
	path := t.Selector.PathTo(w.rail.Cell, w.hop.Cell)
	if t.Selector.HasAlternative(&selector.Request{Dst: w.hop.Cell}, path) || t.host.CanLeave(w.rail, w.hop) {
		t.disconnect(w)
	}
}

// disconnect ends the silence too: the backend says nothing of a dial that had no
// message waiting.
func (t *Table) disconnect(w *watch) {
	w.silent = false
	t.reviewSoon(w)
	t.host.Disconnect(w.rail, w.hop)
}

func (t *Table) needsProbes(w *watch, now time.Duration) bool {
	p, local, cell := w.hop, w.rail.Cell, w.hop.Cell
	switch known := p.known.Load(); {
	case p.ID.PID.IsUser(): // it cannot be dialled, so it must show itself
		return false
	case t.IsSelf(p.ID): // the NID has since become ours, and a probe would take the loopback
		return false
	case p.unlisted && known != nil && known.knowsUs: // the peer will push if the NID returns
		return false
	case local.Health() == selector.MaxHealth && cell.Health() == selector.MaxHealth && !cell.Down() && !t.Selector.Suspect(local, cell):
		return false
	}
	heard, last := cell.EverHeard(), p.heardAt.get()
	if !heard {
		for _, ni := range cell.Peer().NIs() {
			heard, last = heard || ni.EverHeard(), max(last, RemoteOf(ni).heardAt.get())
		}
	}
	limit := t.config.RecoveryLimit
	return w.wanted || heard && (limit == 0 || now-last < limit)
}

func (t *Table) probe(w *watch, claim share.Claim) {
	r, p := w.rail, w.hop
	started, healthBefore := t.host.Now(), r.Cell.Health()+p.Cell.Health()
	t.recovery.become(w, probing)
	w.wanted = false
	w.probes++
	t.host.Ping(Request{Target: p.ID, Source: r, OnlyTarget: true, Probe: true, Timeout: w.patience}, func(answer Answer, err error) {
		t.recovery.probes.Give(nil, claim, t.host.Now(), err == nil)
		t.recovery.become(w, resting)
		t.reviewSoon(w)
		if err == nil {
			w.silent = false
			t.pathAnswered(r, p)
			t.learnStatus(p, &answer.Info)
			if r.Cell.Health()+p.Cell.Health() > healthBefore {
				w.probeAt, w.gap, w.probes = 0, firstProbeAfter, 0
				return
			}
		} else {
			t.probeFailed(w, t.host.Classify(err))
		}
		w.gap = min(2*w.gap, longestProbeGap)
		w.probeAt = started + w.gap - rand.N(w.gap/4)
	})
}

func (t *Table) probeFailed(w *watch, cause Cause) {
	if !cause.TimedOut {
		return
	}
	if !w.silent {
		w.patience = min(2*w.patience, longestProbeGap)
	}
	if cause.Dialling && !t.host.Busy(w.rail, w.hop) {
		t.disconnect(w) // the next probe should not wait out this dial's retransmissions
	}
}

// Probes is the progress of recovery.
type Probes struct {
	// Count is the number of pings since the last that helped.
	Count int
	// Next is when the next is planned, or wheel.Never.
	Next time.Duration
}

func (s *Probes) add(w *watch) { s.Count, s.Next = s.Count+w.probes, min(s.Next, w.probeAt) }

// Probes returns the progress of a rail's recovery.
func (r *Rail) Probes() Probes {
	s := Probes{Next: wheel.Never}
	if r.Cell.Health() < selector.MaxHealth {
		for w := range r.watches.All() {
			s.add(w)
		}
	}
	return s
}

// Probes returns the progress of a peer NI's recovery.
func (p *Remote) Probes() Probes {
	s := Probes{Next: wheel.Never}
	for _, w := range p.watches() {
		s.add(w)
	}
	return s
}
