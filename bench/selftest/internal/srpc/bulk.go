package srpc

import (
	"encoding/binary"
	"fmt"

	"github.com/lnetgo/lnetgo/wire"
)

const pattern = 0xeeb0eeb1eeb2eeb3

// CheckLength refuses a bulk length that would reach an assertion in a kernel.
func CheckLength(length int) error {
	if length < 8 || length > wire.MTU || length%8 != 0 {
		return fmt.Errorf("selftest moves a multiple of 8 bytes, from 8 to %d, not %d", wire.MTU, length)
	}
	return nil
}

// Fill writes the pattern into every word of b, which satisfies every check
// whatever the receiver's page size.
func Fill(b []byte) {
	for ; len(b) >= 8; b = b[8:] {
		binary.LittleEndian.PutUint64(b, pattern)
	}
}

// Verify returns the offset of the first word of b that fails the check, or -1.
// It spoils the words that pass, so that b can be used again. CheckSimple looks at
// the first and last word alone, since the sender's page size is not known.
func Verify(b []byte, check uint32, bigEndian bool) int {
	var word [8]byte
	if bigEndian {
		binary.BigEndian.PutUint64(word[:], pattern)
	} else {
		binary.LittleEndian.PutUint64(word[:], pattern)
	}
	step := 8
	switch check {
	case CheckNone:
		return -1
	case CheckSimple:
		step = max(8, len(b)-8)
	}
	for at := 0; at+8 <= len(b); at += step {
		if [8]byte(b[at:]) != word {
			return at
		}
		b[at] = 0
	}
	return -1
}

// A destination list has records of 12 bytes, of which one page holds
// MaxDestinations; a longer list is garbage to a kernel.
const (
	DestinationSize = 12
	MaxDestinations = 341
)

// AppendDestination appends the record of a process whose NID is not large.
func AppendDestination(b []byte, id wire.ProcessID) []byte {
	nid, _ := id.NID.Uint64()
	return binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint64(b, nid), uint32(id.PID))
}

// ParseDestinations reads a destination list.
func ParseDestinations(b []byte, bigEndian bool) ([]wire.ProcessID, error) {
	var ids []wire.ProcessID
	for c := (cursor{rest: b, swap: bigEndian}); len(c.rest) >= DestinationSize; {
		var nid uint64
		var pid uint32
		c.u64(&nid)
		c.u32(&pid)
		id := wire.ProcessID{NID: wire.NIDFromUint64(nid), PID: wire.PID(pid)}
		if !id.NID.IsValid() || id.NID.IsAny() || id.PID == wire.AnyPID {
			return nil, fmt.Errorf("destination %s cannot be tested", id)
		}
		ids = append(ids, id)
	}
	return ids, nil
}
