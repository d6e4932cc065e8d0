// Package native holds the mark by which lnetgo's nodes know each other, and which
// means nothing to a kernel.
//
// Their pings and pushes carry Mark in the top of the wire handle's interface cookie,
// which only its issuer interprets, and which for a kernel is a time that would lie in
// the year 2217. Only such a ping gets Trailer after its answer.
package native

import "bytes"

const (
	// CookieBits is how much of the interface cookie lies below the mark.
	CookieBits = 48
	// Mark fills the rest of it.
	Mark = 0x6c67
	// Trailer ends with a version.
	Trailer = "lnetgo\x00\x01"
)

// Answered reports whether the answer to a marked ping has a Trailer of any version.
func Answered(answer []byte) bool {
	return len(answer) > 0 && bytes.HasSuffix(answer[:len(answer)-1], []byte(Trailer[:len(Trailer)-1]))
}
