package sockwire

import (
	"io"

	"github.com/lnetgo/lnetgo/internal/byteorder"
	"github.com/lnetgo/lnetgo/wire"
)

const (
	// MaxRequestSize is the size of a version 2 acceptor request.
	MaxRequestSize = 28

	requestV1Size = 16
	requestName   = "acceptor request"
)

// Request is the acceptor request, the first thing that a dialer sends.
// Success has no answer. To a VersionError a listener answers with
// Request{Version: 1}.
type Request struct {
	Version   uint32   // 1, or 2 for a large NID
	NID       wire.NID // the listener's
	BigEndian bool
}

// NewRequest returns the request that reaches a listener.
func NewRequest(listener wire.NID) Request {
	if listener.IsLarge() {
		return Request{Version: 2, NID: listener}
	}
	return Request{Version: 1, NID: listener}
}

// AppendBinary appends the wire form to b.
func (r *Request) AppendBinary(b []byte) ([]byte, error) {
	if r.Version != 1 && r.Version != 2 {
		return b, &VersionError{requestName, r.Version}
	}
	if r.Version == 1 && r.NID.IsLarge() {
		return b, wire.ErrLargeNID
	}
	o := byteorder.Order(r.BigEndian)
	b = o.Append32(o.Append32(b, RequestMagic), r.Version)
	return appendNID(o, b, r.NID, r.Version == 2), nil
}

// requestSize returns the least size of a request that starts with b.
func requestSize(b []byte) (int, error) {
	if len(b) < 4 {
		return 4, nil
	}
	o, ok := byteorder.Of(b, RequestMagic)
	if !ok {
		if _, isHello := byteorder.Of(b, HelloMagic); isHello {
			return 0, &VersionError{requestName, 0}
		}
		return 0, &MagicError{requestName, [4]byte(b)}
	}
	if len(b) < PrefixSize {
		return PrefixSize, nil
	}
	switch version := o.Get32(b[4:]); version {
	case 1:
		return requestV1Size, nil
	case 2:
		return MaxRequestSize, nil
	default:
		return 0, &VersionError{requestName, version}
	}
}

// Decode reads a request from the start of b and returns its size. It fails
// with *MagicError, *VersionError or io.ErrUnexpectedEOF.
func (r *Request) Decode(b []byte) (int, error) {
	size, err := requestSize(b)
	if err != nil {
		return 0, err
	}
	if len(b) < size {
		return 0, io.ErrUnexpectedEOF
	}
	o, _ := byteorder.Of(b, RequestMagic)
	*r = Request{Version: o.Get32(b[4:]), BigEndian: bool(o)}
	r.NID, _ = cutNID(o, b[PrefixSize:], r.Version == 2)
	return size, nil
}

// ReadRequest reads one request from r, and not a byte more. It returns io.EOF
// only if r ended before the first byte.
func ReadRequest(r io.Reader) (req Request, err error) {
	b, err := readWhole(r, requestSize)
	if err == nil {
		_, err = req.Decode(b)
	}
	return req, err
}
