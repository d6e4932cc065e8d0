package capture

import (
	"cmp"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"

	"github.com/lnetgo/lnetgo/internal/o2ibwire"
	"github.com/lnetgo/lnetgo/wire"
)

// O2IBType is the kind of an o2iblnd message.
type O2IBType uint8

// The kinds of o2iblnd message.
const (
	O2IBConnReq   = O2IBType(o2ibwire.ConnReq)
	O2IBConnAck   = O2IBType(o2ibwire.ConnAck)
	O2IBNoop      = O2IBType(o2ibwire.Noop)
	O2IBImmediate = O2IBType(o2ibwire.Immediate)
	O2IBPutReq    = O2IBType(o2ibwire.PutReq)
	O2IBPutNak    = O2IBType(o2ibwire.PutNak)
	O2IBPutAck    = O2IBType(o2ibwire.PutAck)
	O2IBPutDone   = O2IBType(o2ibwire.PutDone)
	O2IBGetReq    = O2IBType(o2ibwire.GetReq)
	O2IBGetDone   = O2IBType(o2ibwire.GetDone)
)

// String returns the name that Lustre gives the kind, such as "PUT_REQ".
func (t O2IBType) String() string { return o2ibwire.Type(t).String() }

// ConnParams are the limits of an o2iblnd connection.
type ConnParams struct {
	QueueDepth uint16
	MaxFrags   uint16
	MaxMsgSize uint32
}

// Fragment is one stretch of the memory that an RDMA write fills.
type Fragment struct {
	Addr   uint64
	Length uint32
}

// O2IB is an o2iblnd message. Only an IMMEDIATE has a payload.
type O2IB struct {
	layers.BaseLayer
	Version            uint16 // 0 is serialized as the current one
	Type               O2IBType
	Credits            uint8
	Src, Dst           wire.NID // of this hop
	SrcStamp, DstStamp uint64   // their incarnations
	BigEndian          bool

	Params    ConnParams  // CONNREQ, CONNACK
	Header    wire.Header // IMMEDIATE, PUT_REQ, GET_REQ
	Cookie    uint64      // the PUT_ and GET_ kinds
	DstCookie uint64      // PUT_ACK
	Status    int32       // PUT_NAK, PUT_DONE, GET_DONE: bytes moved, or a negated Linux errno
	SinkKey   uint32      // PUT_ACK, GET_REQ
	Sink      []Fragment  // PUT_ACK, GET_REQ
}

// LayerType returns LayerTypeO2IB.
func (*O2IB) LayerType() gopacket.LayerType { return LayerTypeO2IB }

// CanDecode returns LayerTypeO2IB.
func (*O2IB) CanDecode() gopacket.LayerClass { return LayerTypeO2IB }

// NextLayerType returns gopacket.LayerTypePayload.
func (*O2IB) NextLayerType() gopacket.LayerType { return gopacket.LayerTypePayload }

// DecodeFromBytes implements gopacket.DecodingLayer.
func (o *O2IB) DecodeFromBytes(data []byte, feedback gopacket.DecodeFeedback) error {
	var m o2ibwire.Msg
	if err := m.DecodeCut(data); err != nil {
		return err
	}
	*o = O2IB{
		BaseLayer: layers.BaseLayer{Contents: data[:o2ibHeaderSize(&m)], Payload: m.Payload},
		Version:   m.Version, Type: O2IBType(m.Type), Credits: m.Credits, BigEndian: m.BigEndian,
		Src: m.Src.NID, SrcStamp: m.Src.Stamp, Dst: m.Dst.NID, DstStamp: m.Dst.Stamp,
		Params: ConnParams(m.Params), Header: m.Header, Cookie: m.Cookie, DstCookie: m.DstCookie,
		Status: m.Status, SinkKey: m.Sink.Key, Sink: o.Sink[:0],
	}
	for _, f := range m.Sink.Frags {
		o.Sink = append(o.Sink, Fragment(f))
	}
	if len(data) < m.Size() {
		feedback.SetTruncated()
	}
	return nil
}

func o2ibHeaderSize(m *o2ibwire.Msg) int {
	if m.Type == o2ibwire.Immediate {
		return o2ibwire.PayloadOffset
	}
	return m.Size()
}

// SerializeTo implements gopacket.SerializableLayer. It writes no checksum, and
// refuses a message that a receiver would.
func (o *O2IB) SerializeTo(b gopacket.SerializeBuffer, opts gopacket.SerializeOptions) error {
	if opts.FixLengths && o.Type == O2IBImmediate {
		o.Header.PayloadLength = uint32(len(b.Bytes()))
	}
	m := o2ibwire.Msg{
		Version: o.Version, Type: o2ibwire.Type(o.Type), Credits: o.Credits, BigEndian: o.BigEndian,
		Src: o2ibwire.Endpoint{NID: o.Src, Stamp: o.SrcStamp}, Dst: o2ibwire.Endpoint{NID: o.Dst, Stamp: o.DstStamp},
		Params: o2ibwire.ConnParams(o.Params), Header: o.Header, Cookie: o.Cookie, DstCookie: o.DstCookie,
		Status: o.Status, Sink: o2ibwire.Descriptor{Key: o.SinkKey},
	}
	for _, f := range o.Sink {
		m.Sink.Frags = append(m.Sink.Frags, o2ibwire.Fragment(f))
	}
	var encoded [o2ibwire.MaxMsgSize]byte
	if _, err := m.Encode(encoded[:]); err != nil {
		return err
	}
	return prepend(b, encoded[:o2ibHeaderSize(&m)])
}

// RejectReason is why an o2iblnd listener refused a connection.
type RejectReason uint8

// String returns the name that Lustre gives the reason, such as "CONN_STALE".
func (r RejectReason) String() string { return o2ibwire.Reason(r).String() }

// O2IBReject is the private data with which an o2iblnd listener refuses a
// connection.
type O2IBReject struct {
	layers.BaseLayer
	Version     uint16 // 0 is serialized as the current one
	Why         RejectReason
	Incarnation uint64     // the listener's; 0 if it has no such NID
	Params      ConnParams // the listener's limits
	BigEndian   bool
}

// LayerType returns LayerTypeO2IBReject.
func (*O2IBReject) LayerType() gopacket.LayerType { return LayerTypeO2IBReject }

// CanDecode returns LayerTypeO2IBReject.
func (*O2IBReject) CanDecode() gopacket.LayerClass { return LayerTypeO2IBReject }

// NextLayerType returns gopacket.LayerTypeZero: nothing follows.
func (*O2IBReject) NextLayerType() gopacket.LayerType { return gopacket.LayerTypeZero }

// DecodeFromBytes implements gopacket.DecodingLayer.
func (r *O2IBReject) DecodeFromBytes(data []byte, _ gopacket.DecodeFeedback) error {
	var w o2ibwire.Reject
	err := w.Decode(data)
	*r = O2IBReject{
		layers.BaseLayer{Contents: data[:min(len(data), o2ibwire.RejectSize)]},
		w.Version, RejectReason(w.Why), w.Incarnation, ConnParams(w.Params), w.BigEndian,
	}
	return err
}

// SerializeTo implements gopacket.SerializableLayer.
func (r *O2IBReject) SerializeTo(b gopacket.SerializeBuffer, _ gopacket.SerializeOptions) error {
	w := o2ibwire.Reject{
		Version: r.Version, Why: o2ibwire.Reason(r.Why), Incarnation: r.Incarnation,
		Params: o2ibwire.ConnParams(r.Params), BigEndian: r.BigEndian,
	}
	return prepend(b, w.Bytes())
}

var rejectExplanations = map[o2ibwire.Reason]string{
	o2ibwire.RejectConnRace:     "both ends were connecting at once, and the listener goes first",
	o2ibwire.RejectNoResources:  "the listener is short of memory or device resources",
	o2ibwire.RejectFatal:        "the listener cannot take this request at all",
	o2ibwire.RejectIncompatible: "the listener wants another protocol version",
	o2ibwire.RejectStale:        "one end has restarted, or two stacks share a NID",
	o2ibwire.RejectFragments:    "the listener allows fewer fragments",
	o2ibwire.RejectQueueDepth:   "the queue depth asked for exceeds the listener's peer_credits",
	o2ibwire.RejectEarly:        "the listener's interfaces are still starting",
}

// Explain says in words why the listener refused.
func (r *O2IBReject) Explain() string {
	why := o2ibwire.Reason(r.Why)
	if why == o2ibwire.RejectFatal && r.Incarnation == 0 {
		return "likely the listener has no such NID (check the network number), or demands a privileged source port"
	}
	return cmp.Or(rejectExplanations[why], "the listener gave a reason that Lustre does not send")
}
