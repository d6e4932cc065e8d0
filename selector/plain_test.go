package selector

import (
	"fmt"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/lnetgo/lnetgo/wire"
)

// plain is a slow selector, which lists every path and strikes out the worse
// ones rule by rule. It sees a Selector only through its exported getters, and
// matches policies afresh each time.
type plain struct {
	s      *Selector
	config Config
	r      Request
	failed []failedAttempt
}

type failedAttempt struct {
	Path
	why Failure
}

func (m plain) last() (failedAttempt, bool) {
	if len(m.failed) == 0 {
		return failedAttempt{Path{}, Unexpected}, false
	}
	return m.failed[len(m.failed)-1], true
}

// sources returns the local NIs that the rules allow.
func (m plain) sources() (allowed []*Local) {
	last, resend := m.last()
	multiRail := m.r.Dst.Peer().MultiRail()
	pinned := !multiRail && !m.r.IgnorePreferred
	pin := m.r.Dst.Preferred()
	only := func(l *Local, ok bool) []*Local {
		if !ok || l.Down() {
			return nil
		}
		return []*Local{l}
	}
	switch {
	case m.r.Source != nil:
		return only(m.r.Source, last.why != LocalFailure)
	case !multiRail && last.why <= PeerFailure:
		return only(last.Local, !pinned || pin != last.Local || m.s.Healthy(pin))
	case pinned && pin != nil && m.s.Healthy(pin):
		spare := slices.ContainsFunc(m.s.Locals(), func(l *Local) bool {
			return l != pin && l.NID().Net() == pin.NID().Net() && m.s.Healthy(l)
		})
		return only(pin, last.why != LocalFailure || last.Local != pin || spare)
	case pinned && pin != nil && (!m.config.Repin || !m.s.HasNet(m.r.Dst.NID().Net())):
		return nil
	}
	for _, l := range m.s.Locals() {
		if !l.Down() && (m.s.Healthy(l) || !resend && !pinned) && (last.why != LocalFailure || l != last.Local) {
			allowed = append(allowed, l)
		}
	}
	return allowed
}

func (m plain) pairs(nis []*PeerNI, dst *PeerNI, route *Route) (paths []Path) {
	for _, l := range m.sources() {
		var own []Path
		for _, ni := range nis {
			if l.NID().Net() == ni.NID().Net() && (len(m.failed) == 0 || m.s.Healthy(ni)) {
				p := Path{Local: l, Next: ni, Dst: dst, Route: route}
				if dst == nil {
					p.Dst = ni
				}
				own = append(own, p)
			}
		}
		paths = append(paths, m.best(own, true)...)
	}
	return paths
}

// choices returns every path that may be taken.
func (m plain) choices() []Path {
	nis := []*PeerNI{m.r.Dst}
	if peer := m.r.Dst.Peer(); peer.MultiRail() && !m.r.Exact {
		nis = append(nis, without(peer.NIs(), m.r.Dst)...)
	}
	paths := m.pairs(nis, nil, nil)
	shared := slices.ContainsFunc(m.s.Locals(), func(l *Local) bool {
		return !l.Down() && (m.r.Source == nil || m.r.Source == l) &&
			slices.ContainsFunc(nis, func(ni *PeerNI) bool { return ni.NID().Net() == l.NID().Net() })
	})
	// A routed message goes to an NI that is announced down only as a last resort.
	slices.SortStableFunc(nis, func(a, b *PeerNI) int { return int(bit(a.Down())) - int(bit(b.Down())) })
	for _, dst := range nis {
		if shared || len(paths) > 0 {
			break
		}
		for _, route := range m.s.Routes() {
			if route.Alive() && route.Spec().Net == dst.NID().Net() {
				gateway := m.s.Lookup(wire.ProcessID{NID: route.Spec().Gateway})
				paths = append(paths, m.pairs(gateway.Peer().NIs(), dst, route)...)
			}
		}
	}
	return m.best(paths, false)
}

func (m plain) best(paths []Path, pairing bool) []Path {
	if len(paths) == 0 {
		return nil
	}
	compare := func(a, b Path) int { return slices.Compare(m.penalties(a, pairing), m.penalties(b, pairing)) }
	best := slices.MinFunc(paths, compare)
	return slices.DeleteFunc(paths, func(p Path) bool { return compare(p, best) != 0 })
}

func (m plain) penalties(p Path, pairing bool) []int {
	is := func(b bool) int { return int(bit(b)) }
	tried := func(f func(failedAttempt) bool) int { return is(slices.ContainsFunc(m.failed, f)) }
	usedLocal := tried(func(a failedAttempt) bool { return a.Local == p.Local && a.why > PeerFailure })
	usedNext := tried(func(a failedAttempt) bool { return a.Next == p.Next && a.why != LocalFailure })
	usedPair := tried(func(a failedAttempt) bool { return a.Local == p.Local && a.Next == p.Next })
	last, _ := m.last()
	policies := m.s.Policies()
	priority := func(n wire.NID, local, netOnly bool) int {
		for _, policy := range policies {
			own, other := policy.Dst, policy.Src
			if local {
				own, other = other, own
			}
			if other.IsZero() && policy.Router.IsZero() && own.MatchNID(n) && own.NetOnly() == netOnly {
				return int(policy.Priority)
			}
		}
		return 1 << 40
	}
	var route RouteSpec
	preferred := false
	if p.Route != nil {
		route = p.Route.Spec()
		for _, ni := range p.Next.Peer().NIs() {
			preferred = preferred || slices.ContainsFunc(policies, func(x Policy) bool {
				return x.Dst.MatchNID(p.Dst.NID()) && x.Router.MatchNID(ni.NID())
			})
		}
	}
	l, n := p.Local.NID(), p.Next.NID()
	return []int{
		is(p.Next.Down()),
		is(!m.s.Healthy(p.Local) || !m.s.Healthy(p.Next)),
		is(m.s.Suspect(p.Local, p.Next)),
		is(last.why <= PeerFailure && (p.Local != last.Local || usedNext == 1) || last.why == LocalFailure && p.Next != last.Next),
		usedLocal + usedNext + usedPair,
		is(!preferred), int(route.Priority), max(route.Hops, 1),
		-p.Local.Health() - p.Next.Health(),
		priority(n, false, true), priority(l, true, true), priority(l, true, false), priority(n, false, false),
		is(m.r.NUMANode != 0 && m.r.NUMANode-1 != p.Local.Owner),
		is(pairing && !slices.ContainsFunc(policies, func(x Policy) bool { return x.Src.MatchNID(l) && x.Dst.MatchNID(n) })),
		-p.Local.Credits() - p.Next.Credits(),
	}
}

// A world is a random Selector. Nets 0 and 1 may be local, and 2 and 3 are not.
type world struct {
	*Selector
	t    *rapid.T
	nis  []*PeerNI
	calm bool // no flaws or policies, so that selectFast is judged too
}

func (w *world) int(n int) int           { return rapid.IntRange(0, n-1).Draw(w.t, "n") }
func (w *world) rarely() bool            { return !w.calm && w.int(6) == 5 }
func oneOf[T any](w *world, list ...T) T { return list[w.int(len(list))] }

func newWorld(t *rapid.T) *world {
	w := &world{t: t}
	w.calm = w.int(3) == 2
	w.Selector = New(Config{Sensitivity: 100, Threshold: 500, Repin: w.int(2) == 1})
	for i := range 1 + w.int(4) {
		node := w.int(2)
		_, _ = w.AddLocal(nid(fmt.Sprintf("%d@tcp%d", 1+i, w.int(2))), node, node)
	}
	for peer := 1; peer <= 4; peer++ {
		spec := PeerSpec{MultiRail: w.int(3) > 0}
		for range 1 + w.int(5)*int(bit(spec.MultiRail)) {
			spec.NIDs = append(spec.NIDs, nid(fmt.Sprintf("%d@tcp%d", 10*peer+len(spec.NIDs), oneOf(w, 0, 0, 1, 2, 3))))
		}
		p, _, _ := w.SetPeer(spec)
		w.nis = append(w.nis, p.NIs()...)
	}
	for range w.int(8) { // those that cannot work are refused
		net := wire.MakeNet(wire.TCP, uint16(2+w.int(2)))
		if r, err := w.AddRoute(RouteSpec{net, oneOf(w, w.nis...).NID(), w.int(3), uint32(w.int(2))}); err == nil {
			r.SetAlive(!w.rarely())
		}
	}
	for i := 0; !w.calm && i < w.int(5); i++ {
		some := func() wire.Pattern {
			return pattern(oneOf(w, "", "", "tcp", "tcp1", "10.0.0.[1-99/2]@tcp*", "10.0.0.[2-21]@tcp*"))
		}
		_ = w.AddPolicy(Policy{some(), some(), some(), uint32(w.int(2))}, w.int(3)-1)
	}
	return w
}

func (w *world) disturb() {
	disturb := func(c *NI) {
		c.SetCredits(oneOf(w, 8, 8, 8, 7, -2))
		if w.rarely() {
			c.SetHealth(oneOf(w, 1000, 900, 500, 499, 0))
		}
		c.SetDown(w.rarely() && w.int(4) == 3)
	}
	for _, l := range w.Locals() {
		disturb(&l.NI)
	}
	for _, ni := range w.nis {
		disturb(&ni.NI)
		w.SetSuspect(oneOf(w, w.Locals()...), ni, w.rarely())
	}
}

func TestPlainSelectorJudgesTheFastOne(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		w := newWorld(t)
		for range 8 {
			w.disturb()
			m := plain{s: w.Selector, config: w.config}
			m.r = Request{Dst: oneOf(w, w.nis...), Exact: w.rarely(), IgnorePreferred: w.rarely()}
			if w.rarely() {
				m.r.Source = oneOf(w, w.Locals()...)
			}
			if w.rarely() {
				m.r.NUMANode = 1 + w.int(2)
			}
			for range 4 {
				p, ok := judge(t, m)
				if !ok {
					break
				}
				why := oneOf(w, ConnectError, PeerFailure, LocalFailure, Timeout)
				if !w.calm {
					w.Fail(p, why, 0)
				}
				m.r.History.Failed(p, why)
				m.failed = append(m.failed, failedAttempt{p, why})
			}
		}
	})
}

func judge(t *rapid.T, m plain) (p Path, ok bool) {
	want := m.choices()
	explained, explainErr := m.s.Explain(&m.r)
	err := m.s.Select(&m.r, &p)
	if err != explainErr || err == nil && explained.Path != p {
		t.Fatalf("Select gives %+v, %v; Explain gives %v, %v", p, err, explained, explainErr)
	}
	same := func(q Path) bool {
		return q.Local == p.Local && q.Next == p.Next && q.Dst == p.Dst && q.Route == p.Route
	}
	if (err != nil) != (len(want) == 0) || err == nil && !slices.ContainsFunc(want, same) {
		var names []string
		for _, q := range want {
			names = append(names, name(q))
		}
		t.Fatalf("Select gives %v; want one of %v", explained, names)
	}
	return p, err == nil
}

// Explain always makes the full search.
func TestShortSearchAgreesWithTheFullOne(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		w := newWorld(t)
		for range 32 {
			w.disturb()
			r := Request{Dst: oneOf(w, w.nis...), Exact: w.rarely(), Forward: w.rarely(), Response: w.rarely()}
			if w.rarely() {
				r.Source = oneOf(w, w.Locals()...)
			}
			if w.rarely() {
				r.Via = oneOf(w, w.nis...)
			}
			for _, route := range w.Routes() {
				if route.SetProven(!w.rarely()); w.rarely() {
					r.Dst.SetAvoided([]*Route{route})
				}
			}
			var p Path
			explained, explainErr := w.Explain(&r)
			if err := w.Select(&r, &p); err != explainErr || err == nil && explained.Path != p {
				t.Fatalf("Select gives %+v, %v; Explain gives %v, %v", p, err, explained, explainErr)
			}
		}
	})
}

func TestSplitTurnDividesExactly(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		turn, n := rapid.Uint32().Draw(t, "turn"), rapid.Uint32Range(1, maxTies).Draw(t, "n")
		if choice, next := splitTurn(turn, int(n)); choice != int(turn%n) || next != turn/n+turn%n {
			t.Fatalf("got %d and %d", choice, next)
		}
	})
}
