package rdma

import "math/rand/v2"

// A stamp is the incarnation of a NID. A kernel's are microseconds since 1970, and
// peers only compare them for equality. Ours have three parts:
//
//	16 bits  ownStamp
//	16 bits  the mark of RoCE in software, or 0 on an RDMA device
//	32 bits  random
const (
	ownStamp     = 0x676f << 48
	ownStampMask = 0xffff << 48
	markMask     = 0xffff << 32
)

// softwareMarks let a peer say in its results that this end had no adapter.
var softwareMarks = map[string]uint64{UDP.String(): 0x7564 << 32, XDP.String(): 0x7864 << 32}

func newStamp(verbs string) uint64 { return ownStamp | softwareMarks[verbs] | uint64(rand.Uint32()) }

func isOwnStamp(stamp uint64) bool { return stamp&ownStampMask == ownStamp }

// usesVerbs reports whether a stamp's owner has RoCE in software on v, which is UDP or XDP.
func usesVerbs(stamp uint64, v Verbs) bool {
	return isOwnStamp(stamp) && stamp&markMask == softwareMarks[v.String()]
}
