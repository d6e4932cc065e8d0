package sockwire

import (
	"errors"
	"fmt"
	"io"

	"github.com/lnetgo/lnetgo/internal/byteorder"
	"github.com/lnetgo/lnetgo/wire"
)

const (
	// NoopSize is the size of a NOOP, and of the start of every other frame.
	NoopSize = 24
	// MaxHeaderSize is the most bytes that precede a payload.
	MaxHeaderSize = NoopSize + wire.LargeHeaderSize
	// MinBulk is the size, headers included, from which a message belongs on
	// a bulk connection.
	MinBulk = 1024

	keepaliveCookie = 1
)

// ErrBadFrame is wrapped by the error for a frame of an unknown type.
var ErrBadFrame = errors.New("bad socklnd frame")

// FrameType says whether a frame holds an LNet message.
type FrameType uint32

// The frame types, with their wire values.
const (
	FrameNoop FrameType = 0xc0
	FrameLNet FrameType = 0xc1
)

// Frame is all that precedes a payload.
type Frame struct {
	Type     FrameType
	Checksum uint32    // 0 for none
	Cookies  [2]uint64 // read through ZCRequest, ZCAcks and IsKeepalive
	Header   wire.Header
}

// Keepalive returns the frame that shows life on a V3 or V4 connection. On V2
// it would be an unknown cookie.
func Keepalive() Frame { return ZCAck(keepaliveCookie) }

// ZCAck returns the NOOP that acknowledges one zero-copy request. An LNET frame
// does the same by carrying the cookie in Cookies[1].
func ZCAck(cookie uint64) Frame { return Frame{Type: FrameNoop, Cookies: [2]uint64{0, cookie}} }

// ZCRequest returns the cookie that the sender wants back once the payload has
// been read, even if the message is dropped; 0 if it wants none.
func (f *Frame) ZCRequest() uint64 {
	if f.Type != FrameLNet {
		return 0
	}
	return f.Cookies[0]
}

// IsKeepalive reports whether f bears the keepalive cookie of V3 and V4.
func (f *Frame) IsKeepalive() bool {
	return f.Cookies[1] == keepaliveCookie && (f.Type != FrameNoop || f.Cookies[0] <= keepaliveCookie)
}

// Acks is the set of cookies that a frame acknowledges: Low and High, and with
// Between all that lie between them. The zero Acks is empty.
type Acks struct {
	Low, High uint64
	Between   bool
}

// IsEmpty reports whether a holds no cookie.
func (a Acks) IsEmpty() bool { return a.High == 0 }

// ZCAcks returns the cookies that f acknowledges. A keepalive has none.
func (f *Frame) ZCAcks() Acks {
	a, b := f.Cookies[0], f.Cookies[1]
	switch {
	case b == 0 || f.IsKeepalive():
		return Acks{}
	case f.Type != FrameNoop || a == 0:
		return Acks{Low: b, High: b}
	}
	return Acks{Low: min(a, b), High: max(a, b), Between: a < b}
}

// Format is how one direction of a connection lays out its frames.
type Format struct {
	Version   uint32
	BigEndian bool
}

// HeaderSize returns the bytes that precede the payload of an LNET frame.
func (f Format) HeaderSize() int {
	if f.Version == V4 {
		return MaxHeaderSize
	}
	return NoopSize + wire.HeaderSize
}

// IsBulk reports whether a message with that much payload belongs on a bulk
// connection.
func (f Format) IsBulk(payload int) bool { return f.HeaderSize()+payload >= MinBulk }

// Encode writes frame to b, which must have room, and returns the bytes written:
// NoopSize or HeaderSize. It fails only with wire.ErrLargeNID.
func (f Format) Encode(b []byte, frame *Frame) (int, error) {
	o := byteorder.Order(f.BigEndian)
	_ = b[NoopSize-1]
	o.Put32(b, uint32(frame.Type))
	o.Put32(b[4:], frame.Checksum)
	o.Put64(b[8:], frame.Cookies[0])
	o.Put64(b[16:], frame.Cookies[1])
	if frame.Type != FrameLNet {
		return NoopSize, nil
	}
	if f.Version == V4 {
		frame.Header.EncodeLarge(b[NoopSize:])
	} else if err := frame.Header.Encode(b[NoopSize:]); err != nil {
		return 0, err
	}
	return f.HeaderSize(), nil
}

// EncodeMessage is Encode for an LNET frame with no checksum or cookie. It spares
// the caller a copy of the header.
func (f Format) EncodeMessage(b []byte, h *wire.Header) (int, error) {
	*(*[NoopSize]byte)(b) = [NoopSize]byte{}
	byteorder.Order(f.BigEndian).Put32(b, uint32(FrameLNet))
	if f.Version == V4 {
		h.EncodeLarge(b[NoopSize:])
	} else if err := h.Encode(b[NoopSize:]); err != nil {
		return 0, err
	}
	return f.HeaderSize(), nil
}

// Decode reads a frame from the start of b and returns the bytes read: NoopSize
// or HeaderSize. Header.PayloadLength bytes follow; a NOOP has a zero Header.
// It fails with ErrBadFrame, wire.ErrBadHeader or io.ErrUnexpectedEOF.
func (f Format) Decode(b []byte, frame *Frame) (n int, err error) {
	if len(b) < NoopSize {
		return 0, io.ErrUnexpectedEOF
	}
	o := byteorder.Order(f.BigEndian)
	frame.Type, frame.Checksum = FrameType(o.Get32(b)), o.Get32(b[4:])
	frame.Cookies = [2]uint64{o.Get64(b[8:]), o.Get64(b[16:])}
	switch {
	case frame.Type == FrameNoop:
		frame.Header = wire.Header{}
		return NoopSize, nil
	case frame.Type != FrameLNet:
		return 0, fmt.Errorf("%w: unknown type %#x", ErrBadFrame, uint32(frame.Type))
	case f.Version == V4:
		err = frame.Header.DecodeLarge(b[NoopSize:])
	default:
		err = frame.Header.Decode(b[NoopSize:])
	}
	if err != nil {
		return 0, err
	}
	return f.HeaderSize(), nil
}
