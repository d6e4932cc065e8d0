package rocewire

import (
	"hash/crc32"

	"golang.org/x/sys/cpu"
)

// The CRC is the largest cost of a bulk transfer. Package crc32 multiplies in
// 128-bit registers unless the processor has AVX-512, and some that lack it, such
// as AMD's Zen 3, are twice as fast in 256-bit ones.
var canFold = cpu.X86.HasAVX2 && !cpu.X86.HasAVX512VPCLMULQDQ && hasVPCLMULQDQ()

// foldFactors move the two halves of 16 bytes on by foldSize bytes.
var foldFactors = [2]uint64{uint64(powerOfX(8*foldSize+32)) << 1, uint64(powerOfX(8*foldSize-32)) << 1}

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
// bytes that take an empty CRC register to where data takes register.
//
//go:noescape
func fold(register uint32, data []byte, factors *[2]uint64, residue *[2 * foldSize]byte)

// update is crc32.Update.
func (c *ICRC) update(crc uint32, data []byte) uint32 {
	switch {
	case canFold && len(data) >= 4*foldSize:
		whole := len(data) &^ (foldSize - 1)
		fold(^crc, data[:whole], &foldFactors, &c.residue)
		crc, data = ^uint32(0), append(c.residue[:foldSize], data[whole:]...)
	case !canMultiply && len(data) >= 2*shiftSize:
		whole := len(data) - len(data)%shiftSize
		foldByShifts(^crc, data[:whole], &c.residue)
		crc, data = ^uint32(0), append(c.residue[:shiftSize], data[whole:]...)
	}
	return crc32.Update(crc, crc32.IEEETable, data)
}
