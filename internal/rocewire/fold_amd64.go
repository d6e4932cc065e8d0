package rocewire

import (
	"hash/crc32"

	"golang.org/x/sys/cpu"
)

// The CRC is the largest cost of a bulk transfer. Package crc32 multiplies in 128-bit
// registers, or with AVX-512 in a single one, so that each step waits for the last.
// Four wide registers are about twice as fast, and leave time to copy the data.
var (
	canFold    = canMultiply && cpu.X86.HasAVX2 && hasVPCLMULQDQ()
	canFold512 = canFold && cpu.X86.HasAVX512F
)

// factors are what the vector code multiplies by.
type factors struct {
	// Each pair moves 16 bytes on by that many bytes.
	by256, by128, by64, by32, by16 [2]uint64
	// These reduce the last 12 bytes to a register, by Barrett's method. The quotient is
	// x^64 divided by the polynomial. The code loads 16 bytes at a time, so padding follows.
	by4, quotient, polynomial, _ uint64
}

var foldFactors = factors{
	by256: factorsFor(256), by128: factorsFor(128), by64: factorsFor(64), by32: factorsFor(32), by16: factorsFor(16),
	by4: uint64(powerOfX(64)) << 1, quotient: 0x1f7011641, polynomial: crc32.IEEE<<1 | 1,
}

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
func fold(register uint32, dst *byte, data []byte, by *factors, residue *[3 * foldSize]byte)

// fold512 returns where head and data take an empty CRC register. The data is whole
// blocks of twice foldSize. It also copies data to dst, unless that is nil.
//
//go:noescape
func fold512(head *[foldSize]byte, dst *byte, data []byte, by *factors) (register uint32)

// sumLong returns the CRC of a masked head, with at most foldSize bytes after its zeros,
// and then of data. It also copies data to dst, unless that is nil.
func (c *ICRC) sumLong(head, dst, data []byte) uint32 {
	if canFold && len(data) >= 4*foldSize {
		whole, to := len(data)&^(2*foldSize-1), (*byte)(nil)
		rest := data[whole:]
		if dst != nil {
			to = &dst[:len(data):len(dst)][0]
			rest = dst[whole:][:copy(dst[whole:], rest)]
		}
		noteRead(data)
		if !canFold512 {
			fold(^sumHead(head), to, data[:whole], &foldFactors, &c.residue)
			return crc32.Update(emptyRegister, crc32.IEEETable, append(c.residue[:foldSize], rest...))
		}
		crc := ^fold512((*[foldSize]byte)(head[len(head)-foldSize:]), to, data[:whole], &foldFactors)
		if len(rest) == 0 {
			return crc
		}
		return crc32.Update(crc, crc32.IEEETable, rest)
	}
	crc := sumHead(head)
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
