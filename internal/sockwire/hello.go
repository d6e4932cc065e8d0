package sockwire

import (
	"errors"
	"fmt"
	"io"
	"strconv"

	"github.com/lnetgo/lnetgo/internal/byteorder"
	"github.com/lnetgo/lnetgo/wire"
)

// The protocol versions.
const (
	V2 = 2 // any message on any connection; checksums cover headers
	V3 = 3 // typed connections and keepalives
	V4 = 4 // V3 with large NIDs
)

const (
	// MaxHelloSize is the size of the largest HELLO.
	MaxHelloSize = helloSize + 4*maxHelloAddrs

	helloSize      = 56
	largeHelloSize = 80
	maxHelloAddrs  = 16
	helloName      = "HELLO"
)

// ErrBadHello is wrapped by the error for a HELLO with an impossible field.
var ErrBadHello = errors.New("bad HELLO")

// ConnType is what a connection carries, as the sender of a HELLO sees it.
type ConnType uint32

// The connection types, with their wire values.
const (
	ConnAny ConnType = iota
	ConnControl
	ConnBulkIn
	ConnBulkOut
	// ConnNone is a listener's refusal: the dialer should try again.
	ConnNone ConnType = 0xffffffff
)

// IsValid reports whether a dialer may ask for t.
func (t ConnType) IsValid() bool { return t <= ConnBulkOut }

// Invert returns the type as the other end sees it, or ConnNone if t is not valid.
func (t ConnType) Invert() ConnType {
	if !t.IsValid() {
		return ConnNone
	}
	return [...]ConnType{ConnAny, ConnControl, ConnBulkOut, ConnBulkIn}[t]
}

func (t ConnType) String() string {
	switch {
	case t == ConnNone:
		return "NONE"
	case !t.IsValid():
		return "ConnType(" + strconv.FormatUint(uint64(t), 10) + ")"
	}
	return [...]string{"ANY", "CONTROL", "BULK_IN", "BULK_OUT"}[t]
}

// Hello is the greeting that each end sends once. Kernels leave DstPID and
// DstIncarnation zero and check no Dst field.
type Hello struct {
	Version                        uint32
	Src, Dst                       wire.NID
	SrcPID, DstPID                 wire.PID
	SrcIncarnation, DstIncarnation uint64
	Type                           ConnType
	BigEndian                      bool
}

// Format returns the format of the frames that the sender of h goes on to send.
func (h *Hello) Format() Format { return Format{h.Version, h.BigEndian} }

// AppendBinary appends the wire form to b. It refuses a wildcard source: a
// source PID of AnyPID reaches an assertion in the kernel.
func (h *Hello) AppendBinary(b []byte) ([]byte, error) {
	large := h.Version == V4
	switch {
	case h.Version < V2 || h.Version > V4:
		return b, &VersionError{helloName, h.Version}
	case !large && (h.Src.IsLarge() || h.Dst.IsLarge()):
		return b, wire.ErrLargeNID
	}
	if err := h.checkSource(); err != nil {
		return b, err
	}
	o := byteorder.Order(h.BigEndian)
	b = o.Append32(o.Append32(b, HelloMagic), h.Version)
	b = appendNID(o, appendNID(o, b, h.Src, large), h.Dst, large)
	b = o.Append32(o.Append32(b, uint32(h.SrcPID)), uint32(h.DstPID))
	b = o.Append64(o.Append64(b, h.SrcIncarnation), h.DstIncarnation)
	return o.Append32(o.Append32(b, uint32(h.Type)), 0), nil
}

func (h *Hello) checkSource() error {
	if h.Src.IsAny() || h.SrcPID == wire.AnyPID {
		return fmt.Errorf("%w: its source %s has a wildcard", ErrBadHello, wire.ProcessID{NID: h.Src, PID: h.SrcPID})
	}
	return nil
}

// leastHelloSize returns the least size of a HELLO that starts with b.
func leastHelloSize(b []byte) (int, error) {
	if len(b) < 4 {
		return 4, nil
	}
	o, ok := byteorder.Of(b, HelloMagic)
	if !ok {
		if _, isV1 := byteorder.Of(b, helloV1Magic); isV1 {
			return 0, &VersionError{helloName, 1}
		}
		return 0, &MagicError{helloName, [4]byte(b)}
	}
	if len(b) < PrefixSize {
		return PrefixSize, nil
	}
	switch version := o.Get32(b[4:]); {
	case version == V4:
		return largeHelloSize, nil
	case version != V2 && version != V3:
		return 0, &VersionError{helloName, version}
	case len(b) < helloSize:
		return helloSize, nil
	}
	addrs := o.Get32(b[helloSize-4:])
	if addrs > maxHelloAddrs {
		return 0, fmt.Errorf("%w: %d addresses follow, over the limit of %d", ErrBadHello, addrs, maxHelloAddrs)
	}
	return helloSize + 4*int(addrs), nil
}

// Decode reads a HELLO from the start of b and returns its size, which includes
// the obsolete address list that it skips. It fails with *MagicError,
// *VersionError, ErrBadHello or io.ErrUnexpectedEOF. Type is for the caller to
// judge, as what is right depends on who dialled.
func (h *Hello) Decode(b []byte) (int, error) {
	size, err := leastHelloSize(b)
	if err != nil {
		return 0, err
	}
	if len(b) < size {
		return 0, io.ErrUnexpectedEOF
	}
	o, _ := byteorder.Of(b, HelloMagic)
	*h = Hello{Version: o.Get32(b[4:]), BigEndian: bool(o)}
	h.Src, b = cutNID(o, b[PrefixSize:], h.Version == V4)
	h.Dst, b = cutNID(o, b, h.Version == V4)
	h.SrcPID, h.DstPID = wire.PID(o.Get32(b)), wire.PID(o.Get32(b[4:]))
	h.SrcIncarnation, h.DstIncarnation = o.Get64(b[8:]), o.Get64(b[16:])
	h.Type = ConnType(o.Get32(b[24:]))
	if err := h.checkSource(); err != nil {
		return 0, err
	}
	return size, nil
}

// ReadHello reads one HELLO from r, and not a byte more. It returns io.EOF only
// if r ended before the first byte.
func ReadHello(r io.Reader) (h Hello, err error) {
	b, err := readWhole(r, leastHelloSize)
	if err == nil {
		_, err = h.Decode(b)
	}
	return h, err
}
