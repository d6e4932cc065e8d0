// Package byteorder reads and writes integers in the byte order of a message's sender.
package byteorder

import (
	"encoding/binary"
	"math/bits"
)

// Order is true for big-endian. Unlike those of a binary.ByteOrder, its methods are
// inlined and let no buffer escape.
type Order bool

// Of reports whether b starts with magic, and in which order.
func Of(b []byte, magic uint32) (o Order, ok bool) {
	got := binary.LittleEndian.Uint32(b)
	return got != magic, got == magic || got == bits.ReverseBytes32(magic)
}

func (o Order) swap16(v uint16) uint16 {
	if o {
		return bits.ReverseBytes16(v)
	}
	return v
}

func (o Order) swap32(v uint32) uint32 {
	if o {
		return bits.ReverseBytes32(v)
	}
	return v
}

func (o Order) swap64(v uint64) uint64 {
	if o {
		return bits.ReverseBytes64(v)
	}
	return v
}

// Get16 reads the first two bytes of b.
func (o Order) Get16(b []byte) uint16 { return o.swap16(binary.LittleEndian.Uint16(b)) }

// Get32 reads the first four bytes of b.
func (o Order) Get32(b []byte) uint32 { return o.swap32(binary.LittleEndian.Uint32(b)) }

// Get64 reads the first eight bytes of b.
func (o Order) Get64(b []byte) uint64 { return o.swap64(binary.LittleEndian.Uint64(b)) }

// Put16 writes v at the start of b.
func (o Order) Put16(b []byte, v uint16) { binary.LittleEndian.PutUint16(b, o.swap16(v)) }

// Put32 writes v at the start of b.
func (o Order) Put32(b []byte, v uint32) { binary.LittleEndian.PutUint32(b, o.swap32(v)) }

// Put64 writes v at the start of b.
func (o Order) Put64(b []byte, v uint64) { binary.LittleEndian.PutUint64(b, o.swap64(v)) }

// Append32 appends v to b.
func (o Order) Append32(b []byte, v uint32) []byte {
	return binary.LittleEndian.AppendUint32(b, o.swap32(v))
}

// Append64 appends v to b.
func (o Order) Append64(b []byte, v uint64) []byte {
	return binary.LittleEndian.AppendUint64(b, o.swap64(v))
}
