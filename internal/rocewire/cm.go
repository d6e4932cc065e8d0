package rocewire

import (
	"errors"
	"io"
	"math/bits"
	"net/netip"
	"time"
)

// A message of the connection manager (CM) is a management datagram (MAD), which
// goes from queue pair 1 to queue pair 1.
const (
	CMQP          = 1
	CMQKey        = 0x80010000
	MADSize       = 256
	MADHeaderSize = 24

	// TCPService plus a port is the service id of an rdma_cm listener.
	TCPService = 0x0106 << 16

	cmClass = 7
)

// CMKind is the kind of a CM message.
type CMKind uint16

// The kinds of message.
const (
	REQ  CMKind = 0x10 // request
	MRA  CMKind = 0x11 // message receipt acknowledgement: wait longer
	REJ  CMKind = 0x12 // reject
	REP  CMKind = 0x13 // reply
	RTU  CMKind = 0x14 // ready to use
	DREQ CMKind = 0x15 // disconnect request
	DREP CMKind = 0x16 // disconnect reply
)

// PrivateOffset returns where in a MAD the program's private data starts. In a
// request that is after the 36 bytes of rdma_cm.
func (k CMKind) PrivateOffset() int {
	switch k {
	case REQ:
		return MADHeaderSize + 140 + 36
	case REJ:
		return MADHeaderSize + 84
	case REP:
		return MADHeaderSize + 36
	}
	return MADSize
}

// The reasons of a REJ.
const (
	ReasonNoResources = 3
	ReasonTimeout     = 4
	ReasonNoListener  = 8
	ReasonTransport   = 9
	ReasonStale       = 10
	ReasonBadGID      = 12
	ReasonBadMTU      = 26
	ReasonConsumer    = 28
)

// What a REJ or MRA is about.
const (
	AboutREQ   = 0
	AboutREP   = 1
	AboutOther = 2
)

// A Timeout is a time as the CM writes it, in five bits.
type Timeout uint8

// Duration returns 4.096 µs times 2 to the power of t.
func (t Timeout) Duration() time.Duration { return 4096 << (t & 31) }

// CM is a message of the connection manager. A field is zero in the kinds that
// its comment does not name.
type CM struct {
	Kind              CMKind
	Transaction       uint64
	LocalID, RemoteID uint32 // the sender's and the receiver's; a REQ has no RemoteID

	GUID       uint64 // REQ, REP, and a REJ for ReasonTimeout
	QPN        uint32 // the sender's in REQ and REP, and the receiver's in DREQ
	PSN        uint32 // REQ, REP: the first that the receiver is to send
	RNRRetries uint8  // REQ, REP: for the receiver
	// Timeout is the ACK timeout in a REQ, the sender's ACK delay in a REP, and
	// how long to wait in an MRA.
	Timeout Timeout

	Request

	About  uint8  // REJ, MRA
	Reason uint16 // REJ

	Private []byte // REQ, REP, REJ; after Decode it is a part of the MAD
}

// Request is what only a REQ holds.
type Request struct {
	Service   uint64
	Transport uint8 // 0 for a reliable connection
	// ReceiverTime and SenderTime are how long each side's CM may take to answer.
	ReceiverTime, SenderTime Timeout
	CMRetries                uint8
	Retries                  uint8 // of the transport, for both sides
	MTU                      int   // 0 if its code is unknown
	SrcGID, DstGID           netip.Addr
	FlowLabel                uint32
	Class                    uint8
	// Src and Dst are the addresses of rdma_cm. They are zero unless IPv4.
	Src netip.AddrPort
	Dst netip.Addr
}

// ErrNotCM means that a MAD is of another management class.
var ErrNotCM = errors.New("the management class is not the connection manager's")

// IsCM reports whether data begins a MAD of the connection manager.
func IsCM(data []byte) bool { return len(data) >= MADHeaderSize && data[1] == cmClass }

// Decode reads a MAD. It takes one that was cut after the ids and the reason, as
// in a capture, and then reads the rest as zeros.
func (m *CM) Decode(data []byte) error {
	if len(data) < MADHeaderSize+16 {
		return io.ErrUnexpectedEOF
	} else if !IsCM(data) {
		return ErrNotCM
	}
	var mad [MADSize]byte
	n := copy(mad[:], data)
	b := mad[MADHeaderSize:]
	*m = CM{Kind: CMKind(be.Uint16(mad[16:])), Transaction: be.Uint64(mad[8:]), LocalID: be.Uint32(b), RemoteID: be.Uint32(b[4:])}
	m.Private = data[min(m.Kind.PrivateOffset(), n):n]
	switch m.Kind {
	case REQ:
		m.decodeRequest(b)
	case REP:
		m.QPN, m.PSN, m.GUID = be.Uint32(b[12:])>>8, be.Uint32(b[20:])>>8, be.Uint64(b[28:])
		m.Timeout, m.RNRRetries = Timeout(b[26]>>3), b[27]>>5
	case REJ:
		if m.About, m.Reason = b[8]>>6, be.Uint16(b[10:]); m.Reason == ReasonTimeout {
			m.GUID = be.Uint64(b[12:])
		}
	case MRA:
		m.About, m.Timeout = b[8]>>6, Timeout(b[9]>>3)
	case DREQ:
		m.QPN = be.Uint32(b[8:]) >> 8
	}
	return nil
}

func (m *CM) decodeRequest(b []byte) {
	m.RemoteID = 0 // that place holds a vendor id
	m.GUID, m.QPN, m.PSN = be.Uint64(b[16:]), be.Uint32(b[32:])>>8, be.Uint32(b[44:])>>8
	m.RNRRetries, m.Timeout = b[50]&7, Timeout(b[95]>>3)
	m.Request = Request{
		Service: be.Uint64(b[8:]), Transport: b[43] >> 1 & 3,
		ReceiverTime: Timeout(b[43] >> 3), SenderTime: Timeout(b[47] >> 3), CMRetries: b[51] >> 4, Retries: b[47] & 7,
		SrcGID: netip.AddrFrom16([16]byte(b[56:])).Unmap(), DstGID: netip.AddrFrom16([16]byte(b[72:])).Unmap(),
		FlowLabel: be.Uint32(b[88:]) >> 12, Class: b[92],
	}
	if code := b[50] >> 4; code >= 1 && code <= 5 {
		m.MTU = 128 << code
	}
	if b[140] == 0 && b[141]>>4 == 4 {
		m.Src = netip.AddrPortFrom(netip.AddrFrom4([4]byte(b[156:])), be.Uint16(b[142:]))
		m.Dst = netip.AddrFrom4([4]byte(b[172:]))
	}
}

// PutCommon writes the header of a MAD and the ids, which every kind has, and the
// service of a REQ or the reason of a REJ. It leaves the other bytes alone.
func (m *CM) PutCommon(mad []byte) {
	b := mad[MADHeaderSize:]
	be.PutUint32(mad, 0x01<<24|cmClass<<16|0x0203)
	be.PutUint64(mad[8:], m.Transaction)
	be.PutUint16(mad[16:], uint16(m.Kind))
	be.PutUint32(b, m.LocalID)
	be.PutUint32(b[4:], m.RemoteID)
	switch m.Kind {
	case REQ:
		be.PutUint64(b[8:], m.Service)
	case REJ:
		be.PutUint16(b[10:], m.Reason)
	}
}

// Encode writes the message. It offers no RDMA READ, and cuts private data that does not fit.
func (m *CM) Encode(mad *[MADSize]byte) {
	clear(mad[:])
	m.PutCommon(mad[:])
	copy(mad[m.Kind.PrivateOffset():], m.Private)
	switch b := mad[MADHeaderSize:]; m.Kind {
	case REQ:
		m.encodeRequest(b)
	case REP:
		be.PutUint32(b[12:], m.QPN<<8)
		be.PutUint32(b[20:], m.PSN<<8)
		be.PutUint64(b[28:], m.GUID)
		b[26], b[27] = byte(m.Timeout)<<3, m.RNRRetries<<5
	case REJ:
		if b[8] = m.About << 6; m.Reason == ReasonTimeout {
			b[9] = 8 << 1
			be.PutUint64(b[12:], m.GUID)
		}
	case MRA:
		b[8], b[9] = m.About<<6, byte(m.Timeout)<<3
	case DREQ:
		be.PutUint32(b[8:], m.QPN<<8)
	}
}

func (m *CM) encodeRequest(b []byte) {
	const hopLimit = 64
	be.PutUint64(b[16:], m.GUID)
	be.PutUint32(b[32:], m.QPN<<8)
	b[43] = byte(m.ReceiverTime)<<3 | m.Transport&3<<1
	be.PutUint32(b[44:], m.PSN<<8|uint32(byte(m.SenderTime)<<3|m.Retries&7))
	be.PutUint16(b[48:], DefaultPKey)
	b[50], b[51] = byte(bits.Len(uint(m.MTU>>8)))<<4|m.RNRRetries&7, m.CMRetries<<4
	be.PutUint32(b[52:], 0xffffffff) // RoCE has no LIDs
	*(*[16]byte)(b[56:]), *(*[16]byte)(b[72:]) = m.SrcGID.As16(), m.DstGID.As16()
	be.PutUint32(b[88:], m.FlowLabel<<12)
	b[92], b[93], b[95] = m.Class, hopLimit, byte(m.Timeout)<<3
	if m.Src.Addr().Is4() && m.Dst.Is4() {
		b[141] = 4 << 4
		be.PutUint16(b[142:], m.Src.Port())
		*(*[4]byte)(b[156:]), *(*[4]byte)(b[172:]) = m.Src.Addr().As4(), m.Dst.As4()
	}
}
