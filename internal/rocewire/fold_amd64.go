package rocewire

import (
	"hash/crc32"

	"golang.org/x/sys/cpu"
)

// The CRC is the largest cost of a bulk transfer. Package crc32 multiplies in 128-bit
// registers, or with AVX-512 in a single one, so that each step waits for the last.
// Four wide registers are about twice as fast, and leave time to copy the data.
var (
	canFold    = cpu.X86.HasAVX2 && hasVPCLMULQDQ()
	canFold512 = canFold && cpu.X86.HasAVX512F
)

// foldFactors move 16 bytes on by foldSize bytes, and by twice that.
var foldFactors = [2][2]uint64{factorsFor(foldSize), factorsFor(2 * foldSize)}

// factorsFor returns a factor for each half of the 16 bytes.
func factorsFor(distance int) [2]uint64 {
	return [2]uint64{uint64(powerOfX(8*distance+32)) << 1, uint64(powerOfX(8*distance-32)) << 1}
}

func powerOfX(n int) uint32 {
	const one, x = 1 << 31, 1 << 30
	power := uint32(one)
	for range n {
		power = multiply(x, power)
	}
	return power
}

func hasVPCLMULQDQ() bool

// fold reduces data, which is two or more times foldSize bytes, to the foldSize
// bytes that take an empty CRC register to where data takes register. It also
// copies data to dst, unless that is nil.
//
//go:noescape
func fold(register uint32, dst *byte, data []byte, factors *[2][2]uint64, residue *[3 * foldSize]byte)

// fold512 is fold with AVX-512, for blocks of twice the size.
//
//go:noescape
func fold512(register uint32, dst *byte, data []byte, factors *[2][2]uint64, residue *[3 * foldSize]byte)

// update is crc32.Update. It also copies data to dst, unless that is nil.
func (c *ICRC) update(crc uint32, dst, data []byte) uint32 {
	if canFold && len(data) >= 4*foldSize {
		whole, to := len(data)&^(2*foldSize-1), (*byte)(nil)
		if dst != nil {
			to = &dst[:len(data):len(dst)][0]
			copy(dst[whole:], data[whole:])
		}
		if canFold512 {
			fold512(^crc, to, data[:whole], &foldFactors, &c.residue)
		} else {
			fold(^crc, to, data[:whole], &foldFactors, &c.residue)
		}
		return crc32.Update(emptyRegister, crc32.IEEETable, append(c.residue[:foldSize], data[whole:]...))
	}
	if dst != nil {
		data = dst[:CopyPayload(dst, data)]
	}
	if !canMultiply && len(data) >= 2*shiftSize {
		whole := len(data) - len(data)%shiftSize
		foldByShifts(^crc, data[:whole], &c.residue)
		crc, data = emptyRegister, append(c.residue[:shiftSize], data[whole:]...)
	}
	return crc32.Update(crc, crc32.IEEETable, data)
}
