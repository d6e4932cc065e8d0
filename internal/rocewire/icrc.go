package rocewire

import (
	"encoding/binary"
	"errors"
	"hash/crc32"
	"slices"
	"sync"
)

// The invariant CRC (ICRC) is CRC-32 over the IP packet. Whatever a switch may
// change counts as all ones, and so do eight bytes ahead of the packet.

const (
	// IPv4Size and UDPSize are the sizes of the headers around a packet.
	IPv4Size = 20
	UDPSize  = 8
	// DontFragment is the flags field of the IPv4 header that RoCE sends.
	DontFragment = 0x4000

	// afterOnes is the CRC of the eight leading bytes.
	afterOnes = 0x2144df1c
	// emptyRegister is the CRC that package crc32 turns into a register of zeros.
	emptyRegister = 0xffffffff
	// foldSize is the block of the vector code.
	foldSize = 128

	maskedSize = IPv4Size + UDPSize + BTHSize
	// Package crc32 multiplies in blocks of blockSize, from fewestBytes up.
	blockSize, fewestBytes = 16, 64
	// headersEnd leaves room for zeros ahead of the headers, which make a whole block of them.
	headersEnd = foldSize
	// maxCopied is the most that is copied behind the headers, to save a second call.
	maxCopied = 256
)

// An Envelope is what the ICRC covers of the IPv4 and UDP headers.
type Envelope struct {
	Src, Dst  [4]byte
	SrcPort   uint16
	ID, Flags uint16
}

// An ICRC computes the CRCs of packets over IPv4, for one goroutine at a time. It
// holds the masked headers, which on the stack would escape to the heap.
type ICRC struct {
	head    [headersEnd + maxCopied]byte
	residue [3 * foldSize]byte
}

// maskHead returns what the CRC covers up to the byte end of a packet, which is at most maxCopied
// past the base header. Zeros come first, since they leave an empty register as it is.
func (c *ICRC) maskHead(e *Envelope, packet []byte, end int) []byte {
	const ones = 4 // The CRC's initial value cancels the first four of the eight.
	be.PutUint32(c.head[headersEnd-maskedSize-ones:], 0xffffffff)
	h := (*[maskedSize]byte)(c.head[headersEnd-maskedSize:])
	be.PutUint32(h[0:], 0x45ff<<16|uint32(IPv4Size+UDPSize+len(packet)))
	be.PutUint32(h[4:], uint32(e.ID)<<16|uint32(e.Flags))
	be.PutUint32(h[8:], 0xff11ffff)
	*(*[4]byte)(h[12:]), *(*[4]byte)(h[16:]) = e.Src, e.Dst
	be.PutUint32(h[20:], uint32(e.SrcPort)<<16|Port)
	be.PutUint32(h[24:], uint32(UDPSize+len(packet))<<16|0xffff)
	*(*[BTHSize]byte)(h[28:]) = [BTHSize]byte(packet)
	h[32] = 0xff
	return c.head[:headersEnd+copy(c.head[headersEnd:], packet[BTHSize:end])]
}

// sumHead keeps as many of the zeros as make whole blocks, on which package crc32 is several times faster.
func sumHead(head []byte) uint32 {
	return crc32.Update(emptyRegister, crc32.IEEETable, head[headersEnd-fewestBytes+len(head)%blockSize:])
}

func (c *ICRC) sum(e *Envelope, packet []byte) uint32 {
	end := len(packet) - ICRCSize
	if end-BTHSize <= maxCopied {
		return sumHead(c.maskHead(e, packet, end))
	}
	blocks := BTHSize + (end-BTHSize)%blockSize
	return c.sumLong(c.maskHead(e, packet, blocks), nil, packet[blocks:end])
}

// Encode is [Header.Encode] and then Seal, but reads a long payload only once.
func (c *ICRC) Encode(e *Envelope, h *Header, b, payload []byte) []byte {
	if len(payload) <= maxCopied || len(payload)%blockSize != 0 {
		b = h.Encode(b, payload)
		c.Seal(e, b)
		return b
	}
	b = b[:h.Size(len(payload))]
	n := h.Put(b, len(payload))
	binary.LittleEndian.PutUint32(b[n+len(payload):], c.sumLong(c.maskHead(e, b, n), b[n:], payload))
	return b
}

// Seal writes the ICRC at the end of an encoded packet.
func (c *ICRC) Seal(e *Envelope, packet []byte) {
	binary.LittleEndian.PutUint32(packet[len(packet)-ICRCSize:], c.sum(e, packet))
}

func (c *ICRC) difference(e *Envelope, packet []byte) (diff uint32, ok bool) {
	if len(packet) < BTHSize+ICRCSize || len(packet) > MaxPacket {
		return 0, false
	}
	return c.sum(e, packet) ^ binary.LittleEndian.Uint32(packet[len(packet)-ICRCSize:]), true
}

// Verify reports whether a packet has the right ICRC.
func (c *ICRC) Verify(e *Envelope, packet []byte) bool {
	diff, ok := c.difference(e, packet)
	return ok && diff == 0
}

// RecoverID is Verify for a receiver that cannot see the IP id, and for which e.ID
// is only a guess. It returns the one id that makes the ICRC right, if there is any.
// That spends 16 of the CRC's 32 bits, so one corrupt packet in 65,536 passes.
func (c *ICRC) RecoverID(e *Envelope, packet []byte) (id uint16, ok bool) {
	diff, ok := c.difference(e, packet)
	if diff == 0 {
		return e.ID, ok
	}
	// A CRC is linear, so dividing by x once for each bit from the id on gives
	// the difference in the four bytes that hold the id and the flags.
	var word [4]byte
	binary.LittleEndian.PutUint32(word[:], multiply(diff, inversePowers()[IPv4Size+UDPSize+len(packet)-8]))
	return e.ID ^ be.Uint16(word[:]), be.Uint16(word[2:]) == 0
}

// inversePowers holds x to the power of -8n at n. As in the CRC's register, the
// highest bit of a polynomial is its constant term.
var inversePowers = sync.OnceValue(func() *[IPv4Size + UDPSize + MaxPacket]uint32 {
	var table [IPv4Size + UDPSize + MaxPacket]uint32
	power := uint32(1 << 31)
	for n := range table {
		table[n] = power
		for range 8 {
			constant := power >> 31
			power = (power^crc32.IEEE&-constant)<<1 | constant
		}
	}
	return &table
})

// multiply returns the product of two polynomials modulo that of the CRC.
func multiply(a, b uint32) (product uint32) {
	for ; a != 0; a <<= 1 {
		product ^= b & -(a >> 31)
		b = b>>1 ^ crc32.IEEE&-(b&1)
	}
	return product
}

// SealIP writes the ICRC at the end of a whole IPv4 or IPv6 packet. It allocates.
func SealIP(packet []byte) error {
	ipSize, mutable := 40, []int{1, 2, 3, 7}
	v4 := len(packet) > 0 && packet[0]>>4 == 4
	if v4 {
		ipSize, mutable = max(IPv4Size, 4*int(packet[0]&15)), []int{1, 8, 10, 11}
	}
	headers, end := ipSize+UDPSize+BTHSize, len(packet)-ICRCSize
	if end < headers {
		return errors.New("too short for a RoCE packet")
	}
	masked := slices.Clone(packet[:headers])
	if !v4 {
		masked[0] |= 15
	}
	for _, at := range append(mutable, ipSize+6, ipSize+7, ipSize+UDPSize+4) {
		masked[at] = 0xff
	}
	sum := crc32.Update(crc32.Update(afterOnes, crc32.IEEETable, masked), crc32.IEEETable, packet[headers:end])
	binary.LittleEndian.PutUint32(packet[end:], sum)
	return nil
}
