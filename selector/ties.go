package selector

import "math/bits"

// splitTurn takes a choice among n from a turn, and returns the turn for the next
// choice. That moves on with every turn, so that both ends of a path change from
// one message to the next, and slips by one each round, so that all pairs are used.
func splitTurn(turn uint32, n int) (choice int, next uint32) {
	// A multiplication stands in for the division, and is exact for 32 bits.
	round, _ := bits.Mul64(reciprocals[uint8(n-1)], 2*uint64(turn))
	i := turn - uint32(round)*uint32(n)
	return int(i), uint32(round) + i
}

// maxTies bounds the indexes in a ties.
const maxTies = 256

// ties collects the indexes of the candidates that share the best rank so far.
type ties struct {
	rank  rank
	count int
	set   [maxTies / 64]uint64
}

func (t *ties) offer(index int, r rank) {
	if t.count == 0 || r.beats(t.rank) {
		t.rank, t.count, t.set = r, 0, [len(t.set)]uint64{}
	} else if r != t.rank {
		return
	}
	t.set[uint8(index)/64] |= 1 << (uint(index) % 64)
	t.count++
}

func (t *ties) nth(n int) int {
	word := 0
	for ; n >= bits.OnesCount64(t.set[word]); word++ {
		n -= bits.OnesCount64(t.set[word])
	}
	return word*64 + nthBit(t.set[word], n)
}

// nthBit returns the place of a set's member number n, counting from zero.
func nthBit(set uint64, n int) int {
	if set < 256 {
		return int(nthInByte[set][n&7])
	}
	for ; n > 0; n-- {
		set &= set - 1
	}
	return bits.TrailingZeros64(set)
}

var (
	reciprocals [maxTies]uint64 // 2^63 / (i+1), rounded up
	nthInByte   [256][8]uint8
)

func init() {
	for i := range reciprocals {
		reciprocals[i] = (1<<63-1)/uint64(i+1) + 1
	}
	for b := range nthInByte {
		for n, set := 0, uint8(b); set != 0; n, set = n+1, set&(set-1) {
			nthInByte[b][n] = uint8(bits.TrailingZeros8(set))
		}
	}
}
