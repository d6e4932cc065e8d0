package wire

import (
	"cmp"
	"encoding/binary"
	"math"
	"net/netip"

	"github.com/cespare/xxhash/v2"
)

// NID names one network interface of a node: an address on a network, such as
// 192.0.2.1@tcp. It holds both the 64-bit and the large (IPv6) form. NIDs are
// comparable with ==, and the zero NID is invalid.
type NID struct {
	// The 20 bytes of the large wire form, read as big-endian words. Where
	// the address has 32 bits, head equals the 64-bit NID and the rest is 0.
	head, middle, tail uint64
}

const (
	largeNIDSize = 20
	ipv6SizeByte = 12 // a large NID's first byte: address bytes minus 4
)

// AnyNID returns the wildcard that matches every NID.
func AnyNID() NID { return NID{math.MaxUint64, math.MaxUint64, math.MaxUint32} }

// LoopbackNID returns 0@lo, by which every node knows itself.
func LoopbackNID() NID { return NID{head: uint64(Lo) << 48} }

// NIDFromAddr returns the NID of an IP address on a network. An IPv4-mapped
// address counts as IPv4. If either argument is invalid, so is the result.
func NIDFromAddr(net Net, addr netip.Addr) NID {
	if !net.IsValid() || !addr.IsValid() {
		return NID{}
	}
	var b [largeNIDSize]byte
	b[1] = byte(net.Type())
	binary.BigEndian.PutUint16(b[2:], net.Num())
	if addr = addr.Unmap(); addr.Is4() {
		*(*[4]byte)(b[4:]) = addr.As4()
	} else {
		b[0] = ipv6SizeByte
		*(*[16]byte)(b[4:]) = addr.As16()
	}
	return readNID(b[:])
}

// NIDFromUint64 returns the NID of a 64-bit wire value. As in the kernel, the
// top 8 bits are ignored.
func NIDFromUint64(v uint64) NID {
	if NetType(v>>48) == anyNetType {
		return AnyNID()
	}
	return NID{head: v & (1<<56 - 1)}
}

// NIDFromBytes returns the NID of a large wire form.
func NIDFromBytes(b [20]byte) NID { return readNID(b[:]) }

func readNID(b []byte) NID {
	_ = b[largeNIDSize-1]
	if NetType(b[1]) == anyNetType {
		return AnyNID()
	}
	be := binary.BigEndian
	return NID{be.Uint64(b), be.Uint64(b[8:]), uint64(be.Uint32(b[16:]))}
}

func (n NID) put(b []byte) {
	_ = b[largeNIDSize-1]
	binary.BigEndian.PutUint64(b, n.head)
	binary.BigEndian.PutUint64(b[8:], n.middle)
	binary.BigEndian.PutUint32(b[16:], uint32(n.tail))
}

// Bytes returns the large wire form, which every NID has.
func (n NID) Bytes() (b [20]byte) {
	n.put(b[:])
	return b
}

// Uint64 returns the 64-bit wire form, or false for a large NID.
func (n NID) Uint64() (uint64, bool) {
	if n.IsLarge() {
		return 0, false
	}
	return n.head, true
}

// Net returns the network that n is on.
func (n NID) Net() Net { return Net(n.head>>32) & 0xffffff }

// Addr returns the IP address in n, or the zero Addr if its network does not
// use IP addresses.
func (n NID) Addr() netip.Addr {
	if !n.Net().Type().hasIP() {
		return netip.Addr{}
	}
	if !n.IsLarge() {
		var ip [4]byte
		binary.BigEndian.PutUint32(ip[:], uint32(n.head))
		return netip.AddrFrom4(ip)
	}
	if b := n.Bytes(); b[0] == ipv6SizeByte {
		return netip.AddrFrom16([16]byte(b[4:]))
	}
	return netip.Addr{}
}

// IsValid reports whether n is the wildcard, or has a network type and an
// address of its stated size. A NID read from the wire may have neither.
func (n NID) IsValid() bool {
	if n.head>>56|n.middle|n.tail == 0 {
		return n.head>>48 != 0
	}
	return n.isValidLarge()
}

func (n NID) isValidLarge() bool {
	if n.IsAny() {
		return true
	}
	b := n.Bytes()
	if b[0] > ipv6SizeByte || b[1] == 0 {
		return false
	}
	for _, unused := range b[8+b[0]:] {
		if unused != 0 {
			return false
		}
	}
	return true
}

// IsAny reports whether n is the wildcard.
func (n NID) IsAny() bool { return n.head == math.MaxUint64 }

// IsLarge reports whether n does not fit the 64-bit wire form.
func (n NID) IsLarge() bool { return n.head>>56|n.middle|n.tail != 0 && !n.IsAny() }

// Compare orders NIDs by address size, then network, then address. It returns
// -1, 0 or +1.
func (n NID) Compare(m NID) int {
	return cmp.Or(cmp.Compare(n.head, m.head), cmp.Compare(n.middle, m.middle), cmp.Compare(n.tail, m.tail))
}

// Hash returns the xxhash of the NID's shortest wire form.
func (n NID) Hash() uint64 {
	if n.middle|n.tail == 0 {
		var b [8]byte
		binary.LittleEndian.PutUint64(b[:], n.head)
		return xxhash.Sum64(b[:])
	}
	var b [largeNIDSize]byte
	n.put(b[:])
	return xxhash.Sum64(b[:])
}
