package o2ibwire

import (
	"cmp"
	"fmt"
	"io"

	"github.com/lnetgo/lnetgo/internal/byteorder"
	"github.com/lnetgo/lnetgo/wire"
)

// Endpoint is one end of a connection: an interface and its incarnation.
type Endpoint struct {
	NID   wire.NID
	Stamp uint64
}

// Msg is any o2iblnd message. Encoding leaves out, and decoding zeroes, the
// fields that its Type does not have.
type Msg struct {
	Version   uint16 // encoding takes 0 for the current Version
	Type      Type
	Credits   uint8 // handed back to the receiver
	BigEndian bool
	Src, Dst  Endpoint // of this hop; Dst.Stamp may be 0 in a CONNREQ

	Params  ConnParams  // CONNREQ, CONNACK
	Header  wire.Header // IMMEDIATE, PUT_REQ, GET_REQ
	Payload []byte      // IMMEDIATE
	// Cookie is the sender's own in PUT_REQ and GET_REQ. In PUT_NAK, PUT_ACK
	// and GET_DONE it is the request's, and in PUT_DONE the PUT_ACK's DstCookie.
	Cookie    uint64
	DstCookie uint64     // PUT_ACK
	Status    int32      // PUT_NAK, PUT_DONE, GET_DONE: bytes moved, or a negated Linux errno
	Sink      Descriptor // PUT_ACK, GET_REQ
}

// Size returns the bytes that Encode writes.
func (m *Msg) Size() int {
	size := types[m.Type].size
	switch m.Type {
	case Immediate:
		size += int(m.Header.PayloadLength)
	case PutAck, GetReq:
		size += len(m.Sink.Frags) * fragmentSize
	}
	return size
}

// Encode writes m to b, with no checksum, and returns its size. It refuses what
// a receiver would, and returns io.ErrShortBuffer if b has no room.
//
// The payload of an IMMEDIATE is copied from m.Payload. If that is nil, the
// Header.PayloadLength bytes at b[PayloadOffset:] are left for the caller to fill.
func (m *Msg) Encode(b []byte) (int, error) {
	src, srcFits := m.Src.NID.Uint64()
	dst, dstFits := m.Dst.NID.Uint64()
	if !srcFits || !dstFits {
		return 0, wire.ErrLargeNID
	}
	if err := m.checkOutgoing(); err != nil {
		return 0, err
	}
	size := m.Size()
	if len(b) < size {
		return 0, io.ErrShortBuffer
	}
	o := byteorder.Order(m.BigEndian)
	_ = b[HeaderSize-1]
	o.Put32(b, Magic)
	o.Put16(b[4:], cmp.Or(m.Version, Version))
	b[6], b[7] = byte(m.Type), m.Credits
	o.Put32(b[8:], uint32(size))
	o.Put32(b[checksumOffset:], 0)
	o.Put64(b[16:], src)
	o.Put64(b[24:], m.Src.Stamp)
	o.Put64(b[32:], dst)
	o.Put64(b[40:], m.Dst.Stamp)
	if err := m.encodeBody(b[HeaderSize:size], o); err != nil {
		return 0, err
	}
	return size, nil
}

func (m *Msg) checkOutgoing() error {
	if err := m.checkCommon(); err != nil {
		return err
	}
	if m.Type.HasHeader() {
		if err := cmp.Or(m.Header.Validate(), m.checkCarried()); err != nil {
			return err
		}
	}
	switch m.Type {
	case Immediate:
		if m.Payload != nil && len(m.Payload) != int(m.Header.PayloadLength) {
			return malformed("a payload of %d bytes under a header that says %d", len(m.Payload), m.Header.PayloadLength)
		}
	case PutAck, GetReq:
		return checkFragmentCount(uint64(len(m.Sink.Frags)))
	}
	return nil
}

func (m *Msg) checkCommon() error {
	switch {
	case types[m.Type].size == 0:
		return malformed("unknown type %#x", uint8(m.Type))
	case m.Src.NID.IsAny():
		return malformed("its source NID is the wildcard")
	}
	return nil
}

// checkCarried checks that the LNet message can travel as m.Type.
func (m *Msg) checkCarried() error {
	h := &m.Header
	switch {
	case m.Type == Immediate && h.PayloadLength > MaxImmediate:
		return malformed("IMMEDIATE with a payload of %d bytes, over the limit of %d", h.PayloadLength, MaxImmediate)
	case m.Type == PutReq && h.Type != wire.Put && h.Type != wire.Reply, m.Type == GetReq && h.Type != wire.Get:
		return malformed("%s carries an LNet %s", m.Type, h.Type)
	}
	return nil
}

func (m *Msg) encodeBody(b []byte, o byteorder.Order) error {
	if m.Type.HasHeader() {
		if err := m.Header.Encode(b); err != nil {
			return err
		}
		b = b[wire.HeaderSize:]
	}
	switch m.Type {
	case ConnReq, ConnAck:
		m.Params.encode(b, o)
	case Immediate:
		copy(b, m.Payload)
	case PutReq:
		opaque.Put64(b, m.Cookie)
	case GetReq:
		opaque.Put64(b, m.Cookie)
		m.Sink.encode(b[8:], o)
	case PutAck:
		opaque.Put64(b, m.Cookie)
		opaque.Put64(b[8:], m.DstCookie)
		m.Sink.encode(b[16:], o)
	case PutNak, PutDone, GetDone:
		opaque.Put64(b, m.Cookie)
		o.Put32(b[8:], uint32(m.Status))
	}
	return nil
}

// Decode reads the message in b, which holds the bytes received and may be
// padded. It makes every check that needs no connection; see CheckOnConn.
//
// m.Payload points into b, and m.Sink.Frags reuses its own storage, so decoding
// into the same Msg does not allocate. After ErrVersion, m.Version is set.
func (m *Msg) Decode(b []byte) error { return m.decode(b, false) }

// DecodeCut is Decode for a message whose end may be missing from a capture:
// m.Payload may be shorter than Header.PayloadLength, and the checksum is ignored.
func (m *Msg) DecodeCut(b []byte) error { return m.decode(b, true) }

func (m *Msg) decode(b []byte, cut bool) error {
	frags := m.Sink.Frags[:0]
	*m = Msg{}
	m.Sink.Frags = frags
	if len(b) < 6 {
		return malformed("only %d bytes", len(b))
	}
	o, ok := byteorder.Of(b, Magic)
	if !ok {
		return fmt.Errorf("%w: magic number %#08x", ErrMagic, opaque.Get32(b))
	}
	m.BigEndian, m.Version = bool(o), o.Get16(b[4:])
	if m.Version != Version && m.Version != Version1 {
		return fmt.Errorf("%w %#x", ErrVersion, m.Version)
	}
	if len(b) < HeaderSize {
		return malformed("only %d bytes", len(b))
	}
	m.Type, m.Credits = Type(b[6]), b[7]
	m.Src = Endpoint{wire.NIDFromUint64(o.Get64(b[16:])), o.Get64(b[24:])}
	m.Dst = Endpoint{wire.NIDFromUint64(o.Get64(b[32:])), o.Get64(b[40:])}
	if err := m.checkCommon(); err != nil {
		return err
	}
	stated := uint64(o.Get32(b[8:]))
	size := int(min(stated, uint64(len(b))))
	if least := types[m.Type].size; size < least {
		return malformed("%s of %d bytes, under the least of %d", m.Type, size, least)
	}
	if !cut {
		if stated > uint64(len(b)) {
			return malformed("%s claims %d bytes, but %d came", m.Type, stated, len(b))
		}
		// Kernels sum an IMMEDIATE before its payload is attached.
		sum, hasPayload := o.Get32(b[checksumOffset:]), m.Type == Immediate && size > PayloadOffset
		if sum != 0 && !hasPayload && !checksumMatches(b[:size], sum) {
			return fmt.Errorf("%w %#08x on a %s", ErrChecksum, sum, m.Type)
		}
	}
	if err := m.decodeBody(b[HeaderSize:size], o); err != nil || m.Type != Immediate {
		return err
	}
	end := PayloadOffset + int(m.Header.PayloadLength)
	if end > len(b) && !cut {
		return malformed("IMMEDIATE claims a payload of %d bytes, but %d came", m.Header.PayloadLength, len(b)-PayloadOffset)
	}
	m.Payload = b[PayloadOffset:min(end, len(b))]
	return nil
}

func (m *Msg) decodeBody(b []byte, o byteorder.Order) error {
	if m.Type.HasHeader() {
		if err := m.Header.Decode(b); err != nil {
			return err
		}
		if err := m.checkCarried(); err != nil {
			return err
		}
		b = b[wire.HeaderSize:]
	}
	switch m.Type {
	case ConnReq, ConnAck:
		m.Params = decodeConnParams(b, o)
	case PutReq:
		m.Cookie = opaque.Get64(b)
	case GetReq:
		m.Cookie = opaque.Get64(b)
		return m.Sink.decode(b[8:], o)
	case PutAck:
		m.Cookie, m.DstCookie = opaque.Get64(b), opaque.Get64(b[8:])
		return m.Sink.decode(b[16:], o)
	case PutNak, PutDone, GetDone:
		m.Cookie, m.Status = opaque.Get64(b), int32(o.Get32(b[8:]))
	}
	return nil
}

// CheckOnConn checks a message that came on an established connection: it is
// no CONNREQ or CONNACK (ErrMalformed), and both NIDs and both stamps are the
// connection's (ErrStale). Credits and cookies remain for the caller to check.
func (m *Msg) CheckOnConn(local, peer Endpoint) error {
	switch {
	case m.Type == ConnReq || m.Type == ConnAck:
		return malformed("%s on an established connection", m.Type)
	case m.Src != peer:
		return fmt.Errorf("%w: from %s incarnation %d, not %s incarnation %d", ErrStale, m.Src.NID, m.Src.Stamp, peer.NID, peer.Stamp)
	case m.Dst != local:
		return fmt.Errorf("%w: for %s incarnation %d, not %s incarnation %d", ErrStale, m.Dst.NID, m.Dst.Stamp, local.NID, local.Stamp)
	}
	return nil
}
