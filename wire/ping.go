package wire

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math/bits"
	"slices"
	"strings"
)

const (
	// MaxInterfaces is the most interfaces, 0@lo included, that every Lustre release
	// accepts of a peer.
	MaxInterfaces = 200
	// MaxPingEntries is the most interfaces that ping info lists: 0@lo, and the 4096
	// that releases after 2.17 allow.
	MaxPingEntries = 1 + 4096
	// MaxPingInfoSize is the size of the largest ping info.
	MaxPingInfoSize = pingHeaderSize + pingEntrySize + (MaxPingEntries-1)*(4+largeNIDSize)

	pingMagic      = 0x70696e67
	pingHeaderSize = 16
	pingEntrySize  = 16
)

// Features are the abilities that a node announces in its ping info.
type Features uint32

// The feature bits.
const (
	FeatureNIStatus        Features = 0x02 // entries carry a status; mandatory
	FeatureRoutingDisabled Features = 0x04 // the node is not a router
	FeatureMultiRail       Features = 0x08
	FeatureDiscovery       Features = 0x10
	FeatureLargeAddr       Features = 0x20 // large NIDs are listed
	FeaturePrimaryLarge    Features = 0x40 // the primary NID is a large one
	FeatureMetadata        Features = 0x80 // a block private to the LND follows
)

// String names the bits that are set, joined by "|".
func (f Features) String() string {
	var names []string
	for i, name := range []string{"base", "ni-status", "routing-disabled", "multi-rail", "discovery", "large-addr", "primary-large", "metadata"} {
		if f&(1<<i) != 0 {
			names = append(names, name)
		}
	}
	if unknown := f &^ 0xff; unknown != 0 || f == 0 {
		names = append(names, fmt.Sprintf("%#x", uint32(unknown)))
	}
	return strings.Join(names, "|")
}

// NIStatus is the state of an interface in ping info.
type NIStatus uint32

// The states, with their wire values.
const (
	StatusUp   NIStatus = 0x15aac0de
	StatusDown NIStatus = 0xdeadface
)

// String returns "up", "down", or the number of any other value.
func (s NIStatus) String() string {
	switch s {
	case StatusUp:
		return "up"
	case StatusDown:
		return "down"
	}
	return fmt.Sprintf("%#x", uint32(s))
}

// PingNI is one interface in ping info.
type PingNI struct {
	NID    NID
	Status NIStatus
}

// PingInfo is how a node describes itself, in the answer to a ping and in a
// discovery push.
type PingInfo struct {
	Features Features
	PID      PID
	// Sequence should grow with each change, but some kernels send a
	// constant: never discard ping info because of it.
	Sequence uint32
	// NIs lists the interfaces, the primary first, without 0@lo. The wire
	// keeps the order among 64-bit NIDs and among large ones, not across them.
	NIs []PingNI
}

// ShortPingError means that ping info was cut off, as it is when the asker's
// buffer was too small. Ask again with a buffer of Need bytes, which never
// exceeds MaxPingInfoSize. If the cut hid the full size, Need is a lower bound.
type ShortPingError struct {
	Need int
}

func (e *ShortPingError) Error() string {
	return fmt.Sprintf("ping info is cut off: it needs %d bytes", e.Need)
}

// AppendBinary appends the little-endian wire form to b. It sets the feature
// bits that describe the layout itself: FeatureNIStatus always,
// FeatureLargeAddr and FeaturePrimaryLarge as the NIDs require, and never
// FeatureMetadata.
func (p *PingInfo) AppendBinary(b []byte) ([]byte, error) {
	if len(p.NIs) >= MaxPingEntries {
		return b, fmt.Errorf("ping info holds at most %d interfaces besides 0@lo, not %d", MaxPingEntries-1, len(p.NIs))
	}
	features := p.Features&^(FeatureLargeAddr|FeaturePrimaryLarge|FeatureMetadata) | FeatureNIStatus
	entries := 1
	for i, ni := range p.NIs {
		switch {
		case !listable(ni.NID):
			return b, fmt.Errorf("ping info cannot list %s", ni.NID)
		case !ni.NID.IsLarge():
			entries++
		case i == 0:
			features |= FeatureLargeAddr | FeaturePrimaryLarge
		default:
			features |= FeatureLargeAddr
		}
	}
	le, start := binary.LittleEndian, len(b)
	for _, word := range [...]uint32{pingMagic, uint32(features), uint32(p.PID), uint32(entries)} {
		b = le.AppendUint32(b, word)
	}
	b = appendPingEntry(b, LoopbackNID(), p.Sequence)
	for _, ni := range p.NIs {
		if !ni.NID.IsLarge() {
			b = appendPingEntry(b, ni.NID, uint32(ni.Status))
		}
	}
	for _, ni := range p.NIs {
		if ni.NID.IsLarge() {
			raw := ni.NID.Bytes()
			b = append(le.AppendUint32(b, uint32(ni.Status)), raw[:trimmedNIDSize(raw[0])]...)
		}
	}
	if features&FeatureLargeAddr != 0 {
		le.PutUint32(b[start+pingHeaderSize+12:], uint32(len(b)-start))
	}
	return b, nil
}

func appendPingEntry(b []byte, nid NID, status uint32) []byte {
	b = binary.LittleEndian.AppendUint64(b, nid.head)
	return binary.LittleEndian.AppendUint64(b, uint64(status))
}

// listable reports whether n can be an interface of a node.
func listable(n NID) bool { return n.IsValid() && !n.IsAny() && n.Net().Type() != Lo }

// trimmedNIDSize is the room that a large NID takes in ping info, given its
// first byte.
func trimmedNIDSize(sizeByte byte) int { return (int(sizeByte) + 8 + 3) &^ 3 }

// ParsePingInfo reads ping info in either byte order, ignoring trailing bytes
// and entries that cannot be an interface (the wildcard, loopback and
// malformed NIDs). A cut-off buffer gives a *ShortPingError.
func ParsePingInfo(b []byte) (PingInfo, error) {
	const leastSize = pingHeaderSize + pingEntrySize
	if len(b) < pingHeaderSize {
		return PingInfo{}, &ShortPingError{leastSize}
	}
	var order binary.ByteOrder = binary.LittleEndian
	if magic := order.Uint32(b); magic == bits.ReverseBytes32(pingMagic) {
		order = binary.BigEndian
	} else if magic != pingMagic {
		return PingInfo{}, fmt.Errorf("bad ping info: magic number %#08x", magic)
	}
	p := PingInfo{Features: Features(order.Uint32(b[4:])), PID: PID(order.Uint32(b[8:]))}
	entries := order.Uint32(b[12:])
	if p.Features&FeatureNIStatus == 0 {
		return PingInfo{}, fmt.Errorf("bad ping info: features %#x lack interface status", uint32(p.Features))
	}
	if entries < 1 || entries > MaxPingEntries {
		return PingInfo{}, fmt.Errorf("bad ping info: %d interfaces, not 1 to %d", entries, MaxPingEntries)
	}
	largeStart := pingHeaderSize + int(entries)*pingEntrySize
	size := largeStart
	if p.Features&FeatureLargeAddr != 0 && len(b) >= leastSize {
		stated := order.Uint32(b[pingHeaderSize+12:])
		if stated < uint32(largeStart) || stated > MaxPingInfoSize {
			return PingInfo{}, fmt.Errorf("bad ping info: a size of %d bytes, not %d to %d", stated, largeStart, MaxPingInfoSize)
		}
		size = int(stated)
	}
	if len(b) < size {
		return PingInfo{}, &ShortPingError{size}
	}
	if first := NIDFromUint64(order.Uint64(b[pingHeaderSize:])); first != LoopbackNID() {
		return PingInfo{}, fmt.Errorf("bad ping info: the first entry is %s, not 0@lo", first)
	}
	p.Sequence = order.Uint32(b[pingHeaderSize+8:])
	for entry := range slices.Chunk(b[leastSize:largeStart], pingEntrySize) {
		if nid := NIDFromUint64(order.Uint64(entry)); listable(nid) {
			p.NIs = append(p.NIs, PingNI{nid, NIStatus(order.Uint32(entry[8:]))})
		}
	}
	if err := p.parseLargeEntries(b[largeStart:size], order); err != nil {
		return PingInfo{}, err
	}
	return p, nil
}

func (p *PingInfo) parseLargeEntries(b []byte, order binary.ByteOrder) error {
	primary := p.Features&FeaturePrimaryLarge != 0
	for len(b) > 0 {
		if len(b) < 5 || len(b) < 4+trimmedNIDSize(b[4]) {
			return errors.New("bad ping info: a large entry runs past the stated size")
		}
		status, sizeByte := NIStatus(order.Uint32(b)), b[4]
		var raw [largeNIDSize]byte
		copy(raw[:], b[4:4+8+int(sizeByte)])
		b = b[4+trimmedNIDSize(sizeByte):]
		switch ni := (PingNI{NIDFromBytes(raw), status}); {
		case !listable(ni.NID):
		case primary:
			p.NIs, primary = slices.Insert(p.NIs, 0, ni), false
		default:
			p.NIs = append(p.NIs, ni)
		}
	}
	if len(p.NIs) >= MaxPingEntries {
		return fmt.Errorf("bad ping info: %d interfaces, not 1 to %d", len(p.NIs)+1, MaxPingEntries)
	}
	return nil
}
