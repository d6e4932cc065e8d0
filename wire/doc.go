// Package wire turns LNet's bytes and text into values and back: network and
// process identifiers, message headers, ping info and NID ranges.
//
// It does no I/O. The identifiers are small comparable values, fit for map
// keys, and the header codecs do not allocate.
package wire

const (
	// MTU is the largest payload of one message. LNet never fragments.
	MTU = 1 << 20
	// MaxPortals is the number of portals of a node.
	MaxPortals = 64
	// PingPortal belongs to LNet itself: pings and pushes go there.
	PingPortal = 0
	// PingMatchBits are the match bits of pings and pushes.
	PingMatchBits uint64 = 1 << 63
)
