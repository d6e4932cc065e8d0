package selector

import (
	"math/bits"
	"slices"

	"github.com/lnetgo/lnetgo/wire"
)

// selectFast is the fast path for the usual first attempt, in which every interface
// is up, at full health and not suspect, so that only credits and round robin decide. It
// reports false for anything else, and otherwise agrees with selection.choose.
func (s *Selector) selectFast(r *Request, p *Path) bool {
	dst := r.Dst
	peer := dst.peer.Load()
	if r.Source != nil {
		return r.Response && s.takePair(r.Source, dst, p)
	}
	if r.Probe {
		return false
	}
	if r.Forward { // It keeps to dst, so a network with one local NI leaves no choice.
		v := s.view.Load()
		locals := v.localsOn(dst.nid.Net())
		return locals != 0 && locals&(locals-1) == 0 && !dst.pid.IsUser() && s.takePair(v.first(locals), dst, p)
	}
	if !peer.multiRail {
		preferred := dst.preferred.Load() // It is nil unless dst is its own preferredHolder.
		return preferred != nil && !r.IgnorePreferred && !dst.pid.IsUser() && s.takePair(preferred, dst, p)
	}
	v := s.view.Load()
	if !peer.fast || r.Exact || r.NUMANode != 0 || v.hasPolicy {
		return false
	}

	s0, s1, s2, s3 := peer.states[0], peer.states[1], peer.states[2], peer.states[3]
	var statuses uint32

	// On the networks with the most credits, the NIs with the most credits at each end
	// win. Credits are unpredictable, so they are compared without branches.
	var locals, nexts uint64
	most := int64(noCredits / 2)
	for i := range v.groups {
		q := &v.groups[i]
		if peer.nets[0] != q.net && peer.nets[1] != q.net && peer.nets[2] != q.net && peer.nets[3] != q.net {
			continue // The states of a routed peer stay out of the cache.
		}
		statuses |= s0.status.Load() | s1.status.Load() | s2.status.Load() | s3.status.Load()
		c0, c1 := creditsIf(peer.nets[0] == q.net, s0), creditsIf(peer.nets[1] == q.net, s1)
		c2, c3 := creditsIf(peer.nets[2] == q.net, s2), creditsIf(peer.nets[3] == q.net, s3)
		nextCredits := max(c0, c1, c2, c3)
		bestNexts := bit(c0 == nextCredits) | bit(c1 == nextCredits)<<1 | bit(c2 == nextCredits)<<2 | bit(c3 == nextCredits)<<3
		l0, l1, l2, l3 := q.states[0], q.states[1], q.states[2], q.states[3]
		statuses |= l0.status.Load() | l1.status.Load() | l2.status.Load() | l3.status.Load()
		d0, d1, d2, d3 := l0.credits.Load(), l1.credits.Load(), l2.credits.Load(), l3.credits.Load()
		localCredits := max(d0, d1, d2, d3)
		bestLocals := q.bits[0]&-bit(d0 == localCredits) | q.bits[1]&-bit(d1 == localCredits) |
			q.bits[2]&-bit(d2 == localCredits) | q.bits[3]&-bit(d3 == localCredits)
		sum := int64(localCredits) + nextCredits
		keep, add := -bit(sum <= most), -bit(sum >= most)
		locals, nexts, most = locals&keep|bestLocals&add, nexts&keep|bestNexts&add, max(most, sum)
	}
	if statuses != 0 || locals == 0 {
		return false
	}

	l := v.first(locals)
	if locals&(locals-1)|nexts&(nexts-1) != 0 {
		i, turn := splitTurn(peer.turn.Load(), bits.OnesCount64(locals))
		l = v.slots[nthBit(locals, i)%MaxLocals]
		if len(v.nets) > 1 {
			for i, net := range peer.nets {
				nexts &^= bit(net != l.nid.Net()) << i
			}
		}
		i, _ = splitTurn(turn, bits.OnesCount64(nexts))
		nexts = 1 << (nthBit(nexts, i) % inlineNIs)
		peer.turn.Add(1) // This comes last, so that no load above waits for the atomic write.
	}
	next := peer.inline[bits.TrailingZeros64(nexts)%inlineNIs]
	p.set(l, next, next, nil)
	return true
}

// A localGroup is up to four local NIs of one network, laid out to be compared without
// a loop. If there are fewer, they repeat.
type localGroup struct {
	net    wire.Net
	states [4]*state
	bits   [4]localSet
}

func groupsOf(net wire.Net, locals []*Local) (groups []localGroup) {
	members := slices.DeleteFunc(slices.Clone(locals), func(l *Local) bool { return l.nid.Net() != net })
	for four := range slices.Chunk(members, 4) {
		q := localGroup{net: net}
		for i := range q.states {
			l := four[i%len(four)]
			q.states[i], q.bits[i] = &l.own, l.bit()
		}
		groups = append(groups, q)
	}
	return groups
}

// noCredits is less than any sum of credits.
const noCredits = -1 << 40

func creditsIf(onNet bool, st *state) int64 {
	credits := int64(st.credits.Load())
	if !onNet {
		credits = noCredits
	}
	return credits
}

// takePair uses a pair that the rules dictate, if it is direct and both ends are at full health.
func (s *Selector) takePair(l *Local, ni *PeerNI, p *Path) bool {
	if l.own.status.Load()|ni.state.status.Load() != 0 || l.nid.Net() != ni.nid.Net() {
		return false
	}
	p.set(l, ni, ni, nil)
	return true
}
