package sockwire

import "hash/crc32"

// Checksum is the running checksum of one frame: CRC-32 without its final
// inversion.
type Checksum struct{ crc uint32 }

var zeroChecksum [4]byte

// StartChecksum begins the checksum of a frame, given the bytes that Encode
// wrote or Decode read. V2 covers them, less the checksum field; later versions
// cover the payload alone.
func (f Format) StartChecksum(header []byte) (c Checksum) {
	if f.Version == V2 {
		c.Add(header[:4])
		c.Add(zeroChecksum[:])
		c.Add(header[8:])
	}
	return c
}

// Add covers the next piece of the payload.
func (c *Checksum) Add(b []byte) { c.crc = crc32.Update(c.crc, crc32.IEEETable, b) }

// Sum returns the value for Frame.Checksum.
func (c Checksum) Sum() uint32 { return ^c.crc }
