package bench

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/lnetgo/lnetgo/bench/selftest"
	"github.com/lnetgo/lnetgo/wire"
)

// The protocol between Run and Serve; docs/benchmarking.md describes it.
const (
	protocolVersion = 1
	greetingMagic   = "lnet-bench"

	dataPortal    = 62
	controlPortal = 63

	// Match bits on dataPortal. A verified PUT has its run's id in the bits above.
	sinkBits     = 1
	sourceBits   = 2
	verifiedBits = 3
	kindMask     = 0xff

	// Match bits on controlPortal.
	greetingBits = 1
	prepareBits  = 2 // a greeting that also asks for the buffers of verified PUTs
	faultsBits   = 3

	// Message n carries the pattern from byte shiftOf(n), so that no two in a row
	// are alike and yet the sender writes nothing.
	maxShift    = 4096
	patternSize = wire.MTU + maxShift

	faultSize = 24 // run, message and offset, as little-endian 64-bit words
	maxFaults = 64
)

func greeting() []byte {
	return binary.LittleEndian.AppendUint16([]byte(greetingMagic), protocolVersion)
}

func shiftOf(sequence uint64) int { return int(sequence * 64 % maxShift) }

// fillPattern writes the start of the pattern, whose generator is fixed by its
// specification.
func fillPattern(b []byte) {
	_, _ = rand.NewChaCha8([32]byte{protocolVersion}).Read(b) // it never fails
}

// firstDifference returns where got first differs from the start of want, or -1.
func firstDifference(got, want []byte) int {
	if bytes.Equal(got, want[:len(got)]) {
		return -1
	}
	at := 0
	for got[at] == want[at] {
		at++
	}
	return at
}

// VerifyError reports a message whose data was wrong.
type VerifyError struct {
	Peer wire.NID
	// Message counts from 0, among those of one worker to that peer.
	Message int64
	// Offset is that of the first wrong byte, or -1 for a selftest write, whose
	// server only logs it.
	Offset int
}

func (e *VerifyError) Error() string {
	where := fmt.Sprintf("at offset %d", e.Offset)
	if e.Offset < 0 {
		where = "at an offset that is in that node's log"
	}
	return fmt.Sprintf("%s: verification failed: message %d has wrong data %s", e.Peer, e.Message, where)
}

func describeFailure(peer wire.NID, sequence int64, err error) error {
	if bad := (*selftest.DataError)(nil); errors.As(err, &bad) {
		return &VerifyError{peer, sequence, bad.Offset}
	}
	if bad := (*VerifyError)(nil); errors.As(err, &bad) {
		return bad
	}
	return fmt.Errorf("%s: message %d: %w", peer, sequence, err)
}
