package wire

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"strconv"
)

const (
	// HeaderSize is the size of a header with 64-bit NIDs.
	HeaderSize = 72
	// LargeHeaderSize is the size of a header with large NIDs.
	LargeHeaderSize = 96

	// bodySize is what follows the NIDs, alike in both forms.
	bodySize = 56
)

var (
	// ErrLargeNID means that a NID does not fit a 64-bit wire field.
	ErrLargeNID = errors.New("a large (IPv6) NID does not fit this protocol version")
	// ErrBadHeader is wrapped by the error for a header that the kernel too
	// calls a protocol error.
	ErrBadHeader = errors.New("bad LNet header")
)

// Handle names the buffer that an ACK or REPLY is for. Only the node that
// issued it gives it meaning.
type Handle struct {
	Interface, Object uint64
}

// NoHandle returns the handle of a PUT that wants no ACK. The zero Handle does
// ask for one.
func NoHandle() Handle { return Handle{math.MaxUint64, math.MaxUint64} }

// IsNone reports whether h is NoHandle.
func (h Handle) IsNone() bool { return h.Interface&h.Object == math.MaxUint64 }

// MsgType is the kind of an LNet message.
type MsgType uint32

// The message types, with their wire values.
const (
	Ack MsgType = iota
	Put
	Get
	Reply
)

// String returns "ACK", "PUT", "GET" or "REPLY".
func (t MsgType) String() string {
	if t > Reply {
		return "MsgType(" + strconv.FormatUint(uint64(t), 10) + ")"
	}
	return [...]string{"ACK", "PUT", "GET", "REPLY"}[t]
}

// Header is the header of an LNet message. Encoding leaves out, and decoding
// zeroes, the fields that its Type does not have.
type Header struct {
	Dst, Src       NID // the final destination and the origin, whatever routers lie between
	DstPID, SrcPID PID
	Type           MsgType
	PayloadLength  uint32 // bytes that follow a PUT or REPLY
	Handle         Handle // PUT, GET: where the response goes; ACK, REPLY: the request's
	MatchBits      uint64 // PUT, GET, ACK
	HdrData        uint64 // PUT
	Portal         uint32 // PUT, GET
	Offset         uint32 // PUT, GET
	Length         uint32 // GET: bytes wanted; ACK: bytes stored
}

// Encode writes the 64-bit form to b, which must hold HeaderSize bytes. It
// returns ErrLargeNID, and writes nothing, if a NID needs the large form.
func (h *Header) Encode(b []byte) error {
	if h.Dst.IsLarge() || h.Src.IsLarge() {
		return ErrLargeNID
	}
	_ = b[HeaderSize-1]
	binary.LittleEndian.PutUint64(b, h.Dst.head)
	binary.LittleEndian.PutUint64(b[8:], h.Src.head)
	h.encodeBody((*[bodySize]byte)(b[16:]))
	return nil
}

// EncodeLarge writes the large form to b, which must hold LargeHeaderSize bytes.
func (h *Header) EncodeLarge(b []byte) {
	_ = b[LargeHeaderSize-1]
	h.Dst.put(b)
	h.Src.put(b[largeNIDSize:])
	h.encodeBody((*[bodySize]byte)(b[2*largeNIDSize:]))
}

func (h *Header) encodeBody(b *[bodySize]byte) {
	le := binary.LittleEndian
	le.PutUint32(b[0:], uint32(h.DstPID))
	le.PutUint32(b[4:], uint32(h.SrcPID))
	le.PutUint32(b[8:], uint32(h.Type))
	le.PutUint32(b[12:], h.PayloadLength)
	le.PutUint64(b[16:], h.Handle.Interface)
	le.PutUint64(b[24:], h.Handle.Object)
	var first, second, third uint64
	place := uint64(h.Portal) | uint64(h.Offset)<<32
	switch h.Type {
	case Put:
		first, second, third = h.MatchBits, h.HdrData, place
	case Get:
		first, second, third = h.MatchBits, place, uint64(h.Length)
	case Ack:
		first, second = h.MatchBits, uint64(h.Length)
	}
	le.PutUint64(b[32:], first)
	le.PutUint64(b[40:], second)
	le.PutUint64(b[48:], third)
}

// Decode reads the 64-bit form from the start of b. It returns
// io.ErrUnexpectedEOF if b is too short, or else fills h and returns what
// Validate does.
func (h *Header) Decode(b []byte) error {
	if len(b) < HeaderSize {
		return io.ErrUnexpectedEOF
	}
	h.Dst = NIDFromUint64(binary.LittleEndian.Uint64(b))
	h.Src = NIDFromUint64(binary.LittleEndian.Uint64(b[8:]))
	return h.decodeBody((*[bodySize]byte)(b[16:]))
}

// DecodeLarge is Decode for the large form.
func (h *Header) DecodeLarge(b []byte) error {
	if len(b) < LargeHeaderSize {
		return io.ErrUnexpectedEOF
	}
	h.Dst = readNID(b)
	h.Src = readNID(b[largeNIDSize:])
	return h.decodeBody((*[bodySize]byte)(b[2*largeNIDSize:]))
}

func (h *Header) decodeBody(b *[bodySize]byte) error {
	le := binary.LittleEndian
	h.DstPID = PID(le.Uint32(b[0:]))
	h.SrcPID = PID(le.Uint32(b[4:]))
	h.Type = MsgType(le.Uint32(b[8:]))
	h.PayloadLength = le.Uint32(b[12:])
	h.Handle = Handle{le.Uint64(b[16:]), le.Uint64(b[24:])}
	h.MatchBits, h.HdrData, h.Portal, h.Offset, h.Length = 0, 0, 0, 0, 0
	switch h.Type {
	case Put:
		h.MatchBits, h.HdrData = le.Uint64(b[32:]), le.Uint64(b[40:])
		h.Portal, h.Offset = le.Uint32(b[48:]), le.Uint32(b[52:])
	case Get:
		h.MatchBits, h.Length = le.Uint64(b[32:]), le.Uint32(b[48:])
		h.Portal, h.Offset = le.Uint32(b[40:]), le.Uint32(b[44:])
	case Ack:
		h.MatchBits, h.Length = le.Uint64(b[32:]), le.Uint32(b[40:])
	}
	return h.Validate()
}

// Validate returns an error wrapping ErrBadHeader for an unknown type, a
// payload on an ACK or GET, or a payload above the MTU. A kernel that receives
// such a header closes every connection to its sender.
func (h *Header) Validate() error {
	if h.Type <= Reply && h.PayloadLength <= MTU*uint32(h.Type&1) { // Only the odd types have a payload.
		return nil
	}
	return h.fault()
}

func (h *Header) fault() error {
	switch {
	case h.Type > Reply:
		return fmt.Errorf("%w: unknown message type %d", ErrBadHeader, uint32(h.Type))
	case h.PayloadLength > MTU:
		return fmt.Errorf("%w: %s payload of %d bytes exceeds the MTU of %d", ErrBadHeader, h.Type, h.PayloadLength, MTU)
	}
	return fmt.Errorf("%w: %s with a payload of %d bytes", ErrBadHeader, h.Type, h.PayloadLength)
}
