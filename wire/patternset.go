package wire

import (
	"iter"
	"math/bits"
	"slices"
)

// PatternSet matches a NID against many patterns, far faster than trying each. It
// indexes the patterns as it is used, so it is not safe for concurrent use.
type PatternSet struct {
	patterns []Pattern
	byByte   map[addrByte]bitSet
	byNet    map[Net]bitSet
}

// An addrByte is the value of one byte of an IP address of some size.
type addrByte struct{ size, index, value uint8 }

// A bitSet has one bit for each pattern.
type bitSet []uint64

// maxIndexedNets keeps peers that list invented networks from growing the index.
const maxIndexedNets = 4096

// NewPatternSet returns a set of the patterns, which the caller must not change.
func NewPatternSet(patterns []Pattern) *PatternSet {
	return &PatternSet{patterns, make(map[addrByte]bitSet), make(map[Net]bitSet)}
}

// Matches yields the indexes of the patterns that match n, in rising order.
func (s *PatternSet) Matches(n NID) iter.Seq[int] {
	return func(yield func(int) bool) {
		if len(s.patterns) == 0 {
			return
		}
		for word, set := range s.candidates(n) {
			for ; set != 0; set &= set - 1 {
				if i := 64*word + bits.TrailingZeros64(set); s.patterns[i].MatchNID(n) && !yield(i) {
					return
				}
			}
		}
	}
}

// candidates returns the patterns that allow n's network and each byte of its address.
func (s *PatternSet) candidates(n NID) bitSet {
	onNet, ok := s.byNet[n.Net()]
	if !ok {
		if len(s.byNet) == maxIndexedNets {
			clear(s.byNet)
		}
		onNet = s.where(func(p *Pattern) bool { return p.matchNet(n.Net()) })
		s.byNet[n.Net()] = onNet
	}
	found, addr := slices.Clone(onNet), n.Addr().AsSlice()
	for i, value := range addr {
		b := addrByte{uint8(len(addr)), uint8(i), value}
		allowed, ok := s.byByte[b]
		if !ok {
			allowed = s.where(func(p *Pattern) bool { return p.addrs == nil || p.addrs.allows(b) })
			s.byByte[b] = allowed
		}
		for word := range found {
			found[word] &= allowed[word]
		}
	}
	return found
}

func (s *PatternSet) where(test func(*Pattern) bool) bitSet {
	set := make(bitSet, (len(s.patterns)+63)/64)
	for i := range s.patterns {
		if test(&s.patterns[i]) {
			set[i/64] |= 1 << (i % 64)
		}
	}
	return set
}

// allows reports whether the range holds an IP address with that byte.
func (r *addrRange) allows(b addrByte) bool {
	switch {
	case r.all:
		return true
	case r.terms != nil:
		return len(r.terms) == int(b.size) && r.terms[b.index].contains(uint32(b.value))
	case r.prefix.Addr().BitLen() != 8*int(b.size):
		return false
	}
	freeBits := min(max(8*(int(b.index)+1)-r.prefix.Bits(), 0), 8)
	return (r.prefix.Addr().As16()[16-b.size+b.index]^b.value)>>freeBits == 0
}
