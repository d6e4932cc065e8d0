package o2ibwire

import "math/bits"

const checksumOffset = 12

// Checksums returns the two checksums of a message, taking its checksum field
// as zero. Kernels differ on whether they add bytes as signed or unsigned, which
// is why we accept either and send none.
func Checksums(msg []byte) (signed, unsigned uint32) {
	for i, c := range msg {
		if checksumOffset <= i && i < checksumOffset+4 {
			c = 0
		}
		signed = bits.RotateLeft32(signed, 1) + uint32(int8(c))
		unsigned = bits.RotateLeft32(unsigned, 1) + uint32(c)
	}
	// Zero on the wire means "no checksum".
	return max(signed, 1), max(unsigned, 1)
}

func checksumMatches(msg []byte, sum uint32) bool {
	signed, unsigned := Checksums(msg)
	return sum == signed || sum == unsigned
}
