package selector

import (
	"math/bits"
	"slices"

	"github.com/lnetgo/lnetgo/wire"
)

// selectFlawless is a short cut for the usual first attempt, in which nothing
// involved has a flaw and so only credits and round robin are left to decide. It
// reports false for anything else, and otherwise agrees with chooser.choose.
func (s *Selector) selectFlawless(r *Request, p *Path) bool {
	dst := r.Dst
	peer := dst.peer.Load()
	if r.Source != nil {
		return r.Response && s.takePair(r.Source, dst, p)
	}
	if r.Probe || r.Forward {
		return false
	}
	if !peer.multiRail {
		pin := dst.pin.Load() // nil unless dst is the holder
		return pin != nil && !r.Unpinned && !dst.pid.IsUser() && s.takePair(pin, dst, p)
	}
	v := s.view.Load()
	if !peer.simple || r.Exact || r.NUMANode != 0 || v.hasPolicy {
		return false
	}

	s0, s1, s2, s3 := peer.states[0], peer.states[1], peer.states[2], peer.states[3]
	flaws := s0.status.Load() | s1.status.Load() | s2.status.Load() | s3.status.Load()

	// The winners are the richest at each end of the networks with the most
	// credits. Credits are unpredictable, so they are compared without branches.
	var locals, nexts uint64
	most := int64(absent / 2)
	for i := range v.quads {
		q := &v.quads[i]
		c0, c1 := creditsIf(peer.nets[0] == q.net, s0), creditsIf(peer.nets[1] == q.net, s1)
		c2, c3 := creditsIf(peer.nets[2] == q.net, s2), creditsIf(peer.nets[3] == q.net, s3)
		nextCredits := max(c0, c1, c2, c3)
		if nextCredits == absent {
			continue
		}
		richNexts := bit(c0 == nextCredits) | bit(c1 == nextCredits)<<1 | bit(c2 == nextCredits)<<2 | bit(c3 == nextCredits)<<3
		l0, l1, l2, l3 := q.states[0], q.states[1], q.states[2], q.states[3]
		flaws |= l0.status.Load() | l1.status.Load() | l2.status.Load() | l3.status.Load()
		d0, d1, d2, d3 := l0.credits.Load(), l1.credits.Load(), l2.credits.Load(), l3.credits.Load()
		localCredits := max(d0, d1, d2, d3)
		richLocals := q.bits[0]&-bit(d0 == localCredits) | q.bits[1]&-bit(d1 == localCredits) |
			q.bits[2]&-bit(d2 == localCredits) | q.bits[3]&-bit(d3 == localCredits)
		sum := int64(localCredits) + nextCredits
		keep, add := -bit(sum <= most), -bit(sum >= most)
		locals, nexts, most = locals&keep|richLocals&add, nexts&keep|richNexts&add, max(most, sum)
	}
	if flaws != 0 || locals == 0 {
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
		peer.turn.Add(1) // last, so that nothing above waits for the bus lock
	}
	next := peer.inline[bits.TrailingZeros64(nexts)%inlineNIs]
	p.set(l, next, next, nil)
	return true
}

// A quad is up to four local NIs of one network, laid out to be compared without
// a loop. If there are fewer, they repeat.
type quad struct {
	net    wire.Net
	states [4]*state
	bits   [4]localSet
}

func quadsOf(net wire.Net, locals []*Local) (quads []quad) {
	members := slices.DeleteFunc(slices.Clone(locals), func(l *Local) bool { return l.nid.Net() != net })
	for four := range slices.Chunk(members, 4) {
		q := quad{net: net}
		for i := range q.states {
			l := four[i%len(four)]
			q.states[i], q.bits[i] = &l.own, l.bit()
		}
		quads = append(quads, q)
	}
	return quads
}

// absent is less than any sum of credits.
const absent = -1 << 40

func creditsIf(present bool, st *state) int64 {
	credits := int64(st.credits.Load())
	if !present {
		credits = absent
	}
	return credits
}

// takePair uses a pair that the rules dictate, if it is direct and flawless.
func (s *Selector) takePair(l *Local, ni *PeerNI, p *Path) bool {
	if l.own.status.Load()|ni.state.status.Load() != 0 || l.nid.Net() != ni.nid.Net() {
		return false
	}
	p.set(l, ni, ni, nil)
	return true
}
