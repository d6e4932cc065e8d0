package rocewire

import (
	"encoding/binary"

	"golang.org/x/sys/cpu"
)

// Virtual machines with a generic processor model have no carry-less multiplication.
// Package crc32 then looks each byte up in a table, which is slower than shifting words.
var canMultiply = cpu.X86.HasPCLMULQDQ && cpu.X86.HasSSE41

// shiftSize is the block of foldByShifts: five words, which hold 300 bits.
const shiftSize = 40

// foldByShifts is fold for whole blocks of shiftSize bytes. The CRC's polynomial divides
// x^300 + x^155 + x^117 + x^89 + 1, so a bit of the data may be replaced by the same bit
// 145, 183, 211 and 300 places later. This is the method of Sam Russell's "Chorba".
func foldByShifts(register uint32, data []byte, residue *[3 * foldSize]byte) {
	le := binary.LittleEndian
	a, b, c, d, e := uint64(register), uint64(0), uint64(0), uint64(0), uint64(0)
	for ; len(data) > shiftSize; data = data[shiftSize:] {
		a, c, d, e = spread(a^le.Uint64(data), c, d, e)
		b, d, e, a = spread(b^le.Uint64(data[8:]), d, e, a)
		c, e, a, b = spread(c^le.Uint64(data[16:]), e, a, b)
		d, a, b, c = spread(d^le.Uint64(data[24:]), a, b, c)
		e, b, c, d = spread(e^le.Uint64(data[32:]), b, c, d)
	}
	for i, word := range [...]uint64{a, b, c, d, e} {
		le.PutUint64(residue[8*i:], word^le.Uint64(data[8*i:]))
	}
}

// spread moves a word on. It takes what is owed to the second, third and fourth word
// after it, and returns that for the fifth and for those three.
func spread(w, second, third, fourth uint64) (_, _, _, _ uint64) {
	return w >> 20, second ^ w<<17 ^ w<<55, third ^ w>>47 ^ w>>9 ^ w<<19, fourth ^ w>>45 ^ w<<44
}
