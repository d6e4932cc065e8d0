// Package rocewire reads and writes RoCE v2 packets: the InfiniBand transport
// headers, the messages of the connection manager, and the invariant CRC.
//
// A packet here is the payload of a UDP datagram. Nothing allocates or does I/O.
package rocewire

import (
	"encoding/binary"
	"io"
)

const (
	// Port is the UDP destination port of every packet, answers included.
	Port = 4791
	// BTHSize is the size of the base transport header, which begins every packet.
	BTHSize = 12
	// ICRCSize is the size of the CRC, which ends every packet.
	ICRCSize = 4
	// MaxMTU is the largest path MTU, which counts only a packet's payload.
	MaxMTU = 4096
	// MaxPacket is the size of the largest packet.
	MaxPacket = BTHSize + 16 + MaxMTU + ICRCSize
	// Mask24 holds the bits of a queue pair number or a packet sequence number (PSN).
	Mask24 = 1<<24 - 1
	// DefaultPKey is full membership of the default partition.
	DefaultPKey = 0xffff
	// BECN is the bit of Header.Congestion that a CNP sets.
	BECN = 0x40
	// CNPSize is the size of a CNP's payload, which is all zeros.
	CNPSize = 16

	// headerRoom is what Linux subtracts from a link's MTU for the headers.
	headerRoom = 96
)

var be = binary.BigEndian

// Opcode is the operation of a packet.
type Opcode uint8

// The opcodes that o2iblnd gives rise to.
const (
	SendFirst   Opcode = 0x00
	SendMiddle  Opcode = 0x01
	SendLast    Opcode = 0x02
	SendOnly    Opcode = 0x04
	WriteFirst  Opcode = 0x06
	WriteMiddle Opcode = 0x07
	WriteLast   Opcode = 0x08
	WriteOnly   Opcode = 0x0a
	Acknowledge Opcode = 0x11
	Datagram    Opcode = 0x64 // carries a CM message
	CNP         Opcode = 0x81 // congestion notification packet
)

// HeaderSize returns the size of the base header and of the extension that follows it.
func (op Opcode) HeaderSize() int {
	switch op {
	case WriteFirst, WriteOnly:
		return BTHSize + 16
	case Acknowledge:
		return BTHSize + 4
	case Datagram:
		return BTHSize + 8
	}
	return BTHSize
}

// IsRequest reports whether op is a request on a reliable connection, be it one
// that o2iblnd uses or not.
func (op Opcode) IsRequest() bool { return op < 0x0d || op > 0x12 && op < 0x20 }

// The syndromes of an Acknowledge. The low five bits of the first two hold a
// credit count and a timer code.
const (
	SyndromeACK            = 0x00
	SyndromeRNR            = 0x20 // receiver not ready
	SyndromeSequence       = 0x60
	SyndromeInvalidRequest = 0x61
	SyndromeAccess         = 0x62
	SyndromeOperation      = 0x63

	// NoCredits is the credit count of a responder that does not count them.
	NoCredits = 0x1f
)

// Header is the base transport header and its extension.
type Header struct {
	Opcode                      Opcode
	Solicited, Migrated, AckReq bool
	Version                     uint8
	Congestion                  uint8 // the FECN and BECN byte
	PKey                        uint16
	DestQP, PSN                 uint32

	// WriteFirst and WriteOnly say where the whole message goes.
	Addr        uint64
	Key, Length uint32

	// Acknowledge has a syndrome and the count of finished messages.
	Syndrome uint8
	MSN      uint32

	// Datagram has a queue key and its source.
	QKey, SrcQP uint32
}

// Decode reads a packet of size bytes, of which data may be only the start, and
// returns as much of its payload as data holds.
func (h *Header) Decode(data []byte, size int) (payload []byte, err error) {
	if len(data) < BTHSize {
		return nil, io.ErrUnexpectedEOF
	}
	op := Opcode(data[0])
	start, end := op.HeaderSize(), size-ICRCSize-int(data[1]>>4&3)
	if len(data) < start || end < start {
		return nil, io.ErrUnexpectedEOF
	}
	*h = Header{
		Opcode: op, Solicited: data[1]&0x80 != 0, Migrated: data[1]&0x40 != 0, Version: data[1] & 15,
		PKey: be.Uint16(data[2:]), Congestion: data[4], DestQP: be.Uint32(data[4:]) & Mask24,
		AckReq: data[8]&0x80 != 0, PSN: be.Uint32(data[8:]) & Mask24,
	}
	switch ext := data[BTHSize:]; op {
	case WriteFirst, WriteOnly:
		h.Addr, h.Key, h.Length = be.Uint64(ext), be.Uint32(ext[8:]), be.Uint32(ext[12:])
	case Acknowledge:
		h.Syndrome, h.MSN = ext[0], be.Uint32(ext)&Mask24
	case Datagram:
		h.QKey, h.SrcQP = be.Uint32(ext), be.Uint32(ext[4:])&Mask24
	}
	return data[start:min(end, len(data))], nil
}

// Pad returns the number of zeros that follow a payload of that size.
func Pad(payload int) int { return -payload & 3 }

// Size returns the size of a packet with this header and that much payload.
func (h *Header) Size(payload int) int {
	return h.Opcode.HeaderSize() + payload + Pad(payload) + ICRCSize
}

// Put writes the header, for a payload of that size, and returns its length.
func (h *Header) Put(b []byte, payload int) int {
	be.PutUint16(b[2:], h.PKey)
	be.PutUint32(b[4:], h.DestQP)
	be.PutUint32(b[8:], h.PSN)
	b[0], b[4], b[8] = byte(h.Opcode), h.Congestion, bitIf(h.AckReq, 0x80)
	b[1] = bitIf(h.Solicited, 0x80) | bitIf(h.Migrated, 0x40) | byte(Pad(payload)<<4) | h.Version&15
	switch ext := b[BTHSize:]; h.Opcode {
	case WriteFirst, WriteOnly:
		be.PutUint64(ext, h.Addr)
		be.PutUint32(ext[8:], h.Key)
		be.PutUint32(ext[12:], h.Length)
	case Acknowledge:
		be.PutUint32(ext, uint32(h.Syndrome)<<24|h.MSN&Mask24)
	case Datagram:
		be.PutUint32(ext, h.QKey)
		be.PutUint32(ext[4:], h.SrcQP&Mask24)
	}
	return h.Opcode.HeaderSize()
}

// Encode writes a whole packet, with zeros for its ICRC, at the start of b and returns it.
func (h *Header) Encode(b, payload []byte) []byte {
	b = b[:h.Size(len(payload))]
	n := h.Put(b, len(payload))
	n += CopyPayload(b[n:], payload)
	clear(b[n:])
	return b
}

// CopyPayload is copy. Without AVX, copy moves more than 2 KiB byte by
// byte unless both sides are aligned, which a payload behind its headers seldom is.
func CopyPayload(dst, payload []byte) int {
	n := copy(dst, payload[:min(len(payload), MaxMTU/2)])
	return n + copy(dst[n:], payload[n:])
}

func bitIf(set bool, bit byte) byte {
	if set {
		return bit
	}
	return 0
}

// Distance returns by how much the PSN a is ahead of b, or behind it if negative.
func Distance(a, b uint32) int { return int(int32((a-b)<<8) >> 8) }

// PathMTU returns the largest path MTU that a link's MTU carries, or 0 if none fits.
func PathMTU(linkMTU int) int {
	for mtu := MaxMTU; mtu >= 256; mtu /= 2 {
		if mtu+headerRoom <= linkMTU {
			return mtu
		}
	}
	return 0
}
