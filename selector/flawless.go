package selector

import (
	"math"
	"math/bits"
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
	if peer.inlined == 0 || r.Exact || r.NUMANode != 0 || v.hasPolicy {
		return false
	}

	// The winners are the richest at each end of the networks with the most credits.
	var locals, nexts uint64
	most := int64(math.MinInt64)
	for _, net := range v.nets {
		var flaws uint32
		var richLocals, richNexts richest
		for i := range min(peer.inlined, inlineNIs) {
			if peer.nets[i] == net.net {
				st := peer.states[i]
				flaws |= st.status.Load()
				richNexts = richNexts.with(1<<i, st.credits.Load())
			}
		}
		if richNexts.set == 0 {
			continue
		}
		for set := net.locals; set != 0; set &= set - 1 {
			st := &v.first(set).own
			flaws |= st.status.Load()
			richLocals = richLocals.with(set&-set, st.credits.Load())
		}
		if flaws != 0 {
			return false
		}
		sum := int64(richLocals.credits) + int64(richNexts.credits)
		if sum > most {
			most, locals, nexts = sum, 0, 0
		}
		if sum == most {
			locals |= richLocals.set
			nexts |= richNexts.set
		}
	}
	if locals == 0 {
		return false
	}

	l := v.first(locals)
	if locals&(locals-1)|nexts&(nexts-1) != 0 {
		i, turn := splitTurn(peer.turn.Add(1)-1, bits.OnesCount64(locals))
		l = v.slots[nthBit(locals, i)%MaxLocals]
		if len(v.nets) > 1 {
			for i, net := range peer.nets {
				nexts &^= bit(net != l.nid.Net()) << i
			}
		}
		i, _ = splitTurn(turn, bits.OnesCount64(nexts))
		nexts = 1 << (nthBit(nexts, i) % inlineNIs)
	}
	next := peer.inline[bits.TrailingZeros64(nexts)%inlineNIs]
	p.set(l, next, next, nil)
	return true
}

// takePair uses a pair that the rules dictate, if it is direct and flawless.
func (s *Selector) takePair(l *Local, ni *PeerNI, p *Path) bool {
	if l.own.status.Load()|ni.state.status.Load() != 0 || l.nid.Net() != ni.nid.Net() {
		return false
	}
	p.set(l, ni, ni, nil)
	return true
}

// richest is the set of interfaces that share the most credits so far.
type richest struct {
	set     uint64
	credits int32
}

func (r richest) with(member uint64, credits int32) richest {
	if r.set == 0 || credits > r.credits {
		return richest{member, credits}
	}
	if credits == r.credits {
		r.set |= member
	}
	return r
}
