// Package o2ibwire is the codec of o2iblnd, LNet's protocol over RDMA: the
// messages that travel in SENDs and in connection private data ([Msg]), and the
// private data of a refusal ([Reject]).
//
// A sender uses its own byte order, which the magic number reveals. Cookies are
// opaque, and the LNet header inside a message is always little-endian.
package o2ibwire

import (
	"errors"
	"fmt"

	"github.com/lnetgo/lnetgo/internal/byteorder"
	"github.com/lnetgo/lnetgo/wire"
)

const (
	// DefaultPort is the rdma_cm service port.
	DefaultPort = 987
	// Magic opens every message and reject.
	Magic = 0x0be91b91
	// Version is the current protocol version, and Version1 the obsolete one.
	Version  = 0x12
	Version1 = 0x11

	// MaxMsgSize is the size of a receive buffer.
	MaxMsgSize = 4096
	// HeaderSize is the size of the part common to all messages, and of a NOOP.
	HeaderSize = 48
	// ConnMsgSize is the size of a CONNREQ or CONNACK.
	ConnMsgSize = HeaderSize + connParamsSize
	// PayloadOffset is where the payload of an IMMEDIATE starts.
	PayloadOffset = HeaderSize + wire.HeaderSize
	// MaxImmediate is the largest payload of an IMMEDIATE.
	MaxImmediate = MaxMsgSize - PayloadOffset
	// MaxFragments is the most fragments in a Descriptor.
	MaxFragments = 257

	// StatusNoMatch is the status of a GET_DONE whose GET matched nothing:
	// Linux's -ENODATA.
	StatusNoMatch = -61

	connParamsSize = 8
)

// Each error of a decoder wraps one of these, or wire.ErrBadHeader.
var (
	ErrMagic     = errors.New("not an o2iblnd message")
	ErrVersion   = errors.New("unsupported o2iblnd version")
	ErrChecksum  = errors.New("bad o2iblnd checksum")
	ErrMalformed = errors.New("malformed o2iblnd message")
	ErrStale     = errors.New("o2iblnd message of another connection")
)

func malformed(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrMalformed, fmt.Sprintf(format, args...))
}

// Type is the kind of a message.
type Type uint8

// The message types, with their wire values.
const (
	ConnReq   Type = 0xc0
	ConnAck   Type = 0xc1
	Noop      Type = 0xd0
	Immediate Type = 0xd1
	PutReq    Type = 0xd2
	PutNak    Type = 0xd3
	PutAck    Type = 0xd4
	PutDone   Type = 0xd5
	GetReq    Type = 0xd6
	GetDone   Type = 0xd7
)

// types gives each type's name, and its size without payload or fragments.
var types = [256]struct {
	name string
	size int
}{
	ConnReq: {"CONNREQ", ConnMsgSize}, ConnAck: {"CONNACK", ConnMsgSize},
	Noop: {"NOOP", HeaderSize}, Immediate: {"IMMEDIATE", PayloadOffset},
	PutReq: {"PUT_REQ", 128}, PutNak: {"PUT_NAK", 60}, PutAck: {"PUT_ACK", 72}, PutDone: {"PUT_DONE", 60},
	GetReq: {"GET_REQ", 136}, GetDone: {"GET_DONE", 60},
}

func (t Type) String() string {
	if name := types[t].name; name != "" {
		return name
	}
	return fmt.Sprintf("Type(%#x)", uint8(t))
}

// HasHeader reports whether messages of type t carry an LNet header.
func (t Type) HasHeader() bool { return t == Immediate || t == PutReq || t == GetReq }

// ConnParams are the limits that the two ends of a connection agree on.
type ConnParams struct {
	QueueDepth uint16
	MaxFrags   uint16
	MaxMsgSize uint32
}

func (p *ConnParams) encode(b []byte, o byteorder.Order) {
	o.Put16(b, p.QueueDepth)
	o.Put16(b[2:], p.MaxFrags)
	o.Put32(b[4:], p.MaxMsgSize)
}

func decodeConnParams(b []byte, o byteorder.Order) ConnParams {
	return ConnParams{o.Get16(b), o.Get16(b[2:]), o.Get32(b[4:])}
}

// opaque is the order in which cookies are copied, whoever sent them.
const opaque = byteorder.Order(false)
