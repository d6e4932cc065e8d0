// Package sockwire is the codec of socklnd, LNet's protocol over TCP.
//
// A connection runs: the dialer's acceptor [Request], the dialer's [Hello],
// the listener's Hello, then a stream of [Frame] values each way. A sender
// uses its own byte order, which its magic numbers reveal. Decoders return
// io.ErrUnexpectedEOF, unwrapped, when they need more bytes.
package sockwire

import (
	"fmt"
	"io"

	"github.com/lnetgo/lnetgo/internal/byteorder"
	"github.com/lnetgo/lnetgo/wire"
)

const (
	// DefaultPort is the acceptor's TCP port.
	DefaultPort = 988
	// PrefixSize is the magic number and version that open a Request or Hello.
	PrefixSize = 8

	// RequestMagic opens an acceptor request.
	RequestMagic = 0xacce7100
	// HelloMagic opens a HELLO of version 2 or later.
	HelloMagic = 0x45726963

	helloV1Magic = 0xeebc0ded
)

// MagicError means that the other end does not speak the expected protocol.
// The kernel answers it by closing in silence.
type MagicError struct {
	Want  string  // "acceptor request" or "HELLO"
	Bytes [4]byte // what came instead of the magic number
}

func (e *MagicError) Error() string {
	return fmt.Sprintf("not an LNet %s: it starts with %+q", e.Want, e.Bytes[:])
}

// VersionError means that the other end speaks LNet in a version we lack. The
// kernel answers it with a version of its own before closing.
type VersionError struct {
	Of      string // "acceptor request" or "HELLO"
	Version uint32 // 0 for a HELLO in place of an acceptor request
}

func (e *VersionError) Error() string {
	return fmt.Sprintf("unsupported %s version %d", e.Of, e.Version)
}

// cutNID reads a NID of either form and returns what follows it.
func cutNID(o byteorder.Order, b []byte, large bool) (wire.NID, []byte) {
	if large {
		return wire.NIDFromBytes([20]byte(b)), b[20:]
	}
	return wire.NIDFromUint64(o.Get64(b)), b[8:]
}

// appendNID needs a NID that fits the form.
func appendNID(o byteorder.Order, b []byte, nid wire.NID, large bool) []byte {
	if large {
		raw := nid.Bytes()
		return append(b, raw[:]...)
	}
	v, _ := nid.Uint64()
	return o.Append64(b, v)
}

// readWhole reads exactly one handshake message, and nothing beyond it. size
// says, from the bytes so far, how many there must be at least.
func readWhole(r io.Reader, size func([]byte) (int, error)) ([]byte, error) {
	b := make([]byte, 0, MaxHelloSize)
	for {
		need, err := size(b)
		if err != nil || need <= len(b) {
			return b, err
		}
		if _, err := io.ReadFull(r, b[len(b):need]); err != nil {
			if err == io.EOF && len(b) > 0 {
				err = io.ErrUnexpectedEOF
			}
			return nil, err
		}
		b = b[:need]
	}
}
