package capture

import (
	"encoding/binary"
	"fmt"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"

	"github.com/lnetgo/lnetgo/internal/o2ibwire"
	"github.com/lnetgo/lnetgo/internal/rocewire"
)

const (
	rocePort = rocewire.Port
	icrcSize = rocewire.ICRCSize
	mask24   = rocewire.Mask24
)

// Opcode is the operation of a RoCE packet.
type Opcode uint8

// The opcodes that o2iblnd gives rise to.
const (
	OpSendFirst   = Opcode(rocewire.SendFirst)
	OpSendMiddle  = Opcode(rocewire.SendMiddle)
	OpSendLast    = Opcode(rocewire.SendLast)
	OpSendOnly    = Opcode(rocewire.SendOnly)
	OpWriteFirst  = Opcode(rocewire.WriteFirst)
	OpWriteMiddle = Opcode(rocewire.WriteMiddle)
	OpWriteLast   = Opcode(rocewire.WriteLast)
	OpWriteOnly   = Opcode(rocewire.WriteOnly)
	OpAcknowledge = Opcode(rocewire.Acknowledge)
	OpDatagram    = Opcode(rocewire.Datagram) // carries a CM message
)

// RoCE is the InfiniBand transport header of a RoCE v2 packet, and its trailer.
type RoCE struct {
	layers.BaseLayer
	Opcode                        Opcode
	Solicited, Migrated, AckAsked bool
	PartitionKey                  uint16
	Congestion                    uint8  // the FECN and BECN byte
	DestQP, PSN                   uint32 // 24 bits each
	Extension                     []byte // the RETH, AETH or DETH that the opcode calls for
	ICRC                          uint32 // see SetICRC
}

// LayerType returns LayerTypeRoCE.
func (*RoCE) LayerType() gopacket.LayerType { return LayerTypeRoCE }

// CanDecode returns LayerTypeRoCE.
func (*RoCE) CanDecode() gopacket.LayerClass { return LayerTypeRoCE }

// NextLayerType returns LayerTypeCM for a connection manager's message, and
// LayerTypeO2IB for a SEND that holds a whole o2iblnd message.
func (r *RoCE) NextLayerType() gopacket.LayerType {
	switch {
	case r.Opcode == OpDatagram && r.DestQP == rocewire.CMQP && rocewire.IsCM(r.Payload):
		return LayerTypeCM
	case r.Opcode == OpSendOnly && startsWith(r.Payload, o2ibwire.Magic):
		return LayerTypeO2IB
	}
	return gopacket.LayerTypePayload
}

// DecodeFromBytes implements gopacket.DecodingLayer.
func (r *RoCE) DecodeFromBytes(data []byte, feedback gopacket.DecodeFeedback) error {
	return noteCut(r.decode(data, len(data)), feedback)
}

// decode reads a packet of size bytes, of which data may be only the start.
func (r *RoCE) decode(data []byte, size int) error {
	var h rocewire.Header
	payload, err := h.Decode(data, size)
	if err != nil {
		return err
	}
	header := data[:h.Opcode.HeaderSize()]
	*r = RoCE{
		BaseLayer: layers.BaseLayer{Contents: header, Payload: payload}, Extension: header[rocewire.BTHSize:],
		Opcode: Opcode(h.Opcode), Solicited: h.Solicited, Migrated: h.Migrated, AckAsked: h.AckReq,
		PartitionKey: h.PKey, Congestion: h.Congestion, DestQP: h.DestQP, PSN: h.PSN,
	}
	if len(data) >= size {
		r.ICRC = binary.LittleEndian.Uint32(data[size-icrcSize:])
	}
	return nil
}

// SerializeTo implements gopacket.SerializableLayer. It pads the payload and
// the Extension with zeros.
func (r *RoCE) SerializeTo(b gopacket.SerializeBuffer, _ gopacket.SerializeOptions) error {
	size := len(b.Bytes())
	pad := rocewire.Pad(size)
	trailer, err := b.AppendBytes(pad + icrcSize)
	if err != nil {
		return err
	}
	clear(trailer)
	binary.LittleEndian.PutUint32(trailer[pad:], r.ICRC)
	h := rocewire.Header{
		Opcode: rocewire.Opcode(r.Opcode), Solicited: r.Solicited, Migrated: r.Migrated, AckReq: r.AckAsked,
		PKey: r.PartitionKey, Congestion: r.Congestion, DestQP: r.DestQP, PSN: r.PSN,
	}
	header := make([]byte, h.Opcode.HeaderSize())
	h.Put(header, size)
	copy(header[rocewire.BTHSize:], r.Extension)
	return prepend(b, header)
}

// SetICRC writes the invariant CRC at the end of a serialized RoCE v2 packet,
// given from its IP header on. A receiver drops a packet that lacks it.
func SetICRC(packet []byte) error { return rocewire.SealIP(packet) }

// CMKind is the kind of a connection manager's message.
type CMKind uint16

// The kinds of message.
const (
	CMRequest           = CMKind(rocewire.REQ)
	CMWait              = CMKind(rocewire.MRA)
	CMReject            = CMKind(rocewire.REJ)
	CMReply             = CMKind(rocewire.REP)
	CMReady             = CMKind(rocewire.RTU)
	CMDisconnectRequest = CMKind(rocewire.DREQ)
	CMDisconnectReply   = CMKind(rocewire.DREP)
)

// CM is a message of InfiniBand's connection manager. Its payload is the private
// data of a request, reply or reject. The fields that it does not name are
// serialized from Contents, or as zeros if that is empty.
type CM struct {
	layers.BaseLayer
	Kind              CMKind
	Transaction       uint64
	LocalID, RemoteID uint32 // a request has no RemoteID
	Port              uint16 // request: the rdma_cm service, 987 for LNet
	Reason            uint16 // reject: 8 no listener, 10 stale, 28 see the payload
}

// LayerType returns LayerTypeCM.
func (*CM) LayerType() gopacket.LayerType { return LayerTypeCM }

// CanDecode returns LayerTypeCM.
func (*CM) CanDecode() gopacket.LayerClass { return LayerTypeCM }

// NextLayerType returns LayerTypeO2IB or LayerTypeO2IBReject if the private
// data is o2iblnd's.
func (c *CM) NextLayerType() gopacket.LayerType {
	switch {
	case !startsWith(c.Payload, o2ibwire.Magic):
		return gopacket.LayerTypePayload
	case c.Kind == CMReject:
		return LayerTypeO2IBReject
	}
	return LayerTypeO2IB
}

// DecodeFromBytes implements gopacket.DecodingLayer.
func (c *CM) DecodeFromBytes(data []byte, feedback gopacket.DecodeFeedback) error {
	var m rocewire.CM
	if err := m.Decode(data); err != nil {
		return noteCut(err, feedback)
	}
	*c = CM{
		BaseLayer: layers.BaseLayer{Contents: data[:min(m.Kind.PrivateOffset(), len(data))], Payload: m.Private},
		Kind:      CMKind(m.Kind), Transaction: m.Transaction, LocalID: m.LocalID, RemoteID: m.RemoteID, Port: uint16(m.Service), Reason: m.Reason,
	}
	return nil
}

// SerializeTo implements gopacket.SerializableLayer. It pads the private data
// with zeros.
func (c *CM) SerializeTo(b gopacket.SerializeBuffer, _ gopacket.SerializeOptions) error {
	m := rocewire.CM{Kind: rocewire.CMKind(c.Kind), Transaction: c.Transaction, LocalID: c.LocalID, RemoteID: c.RemoteID, Reason: c.Reason}
	m.Service = rocewire.TCPService | uint64(c.Port)
	header := make([]byte, m.Kind.PrivateOffset())
	pad := rocewire.MADSize - len(header) - len(b.Bytes())
	if pad < 0 {
		return fmt.Errorf("%d bytes of private data are %d too many for this CM message", len(b.Bytes()), -pad)
	}
	padding, err := b.AppendBytes(pad)
	if err != nil {
		return err
	}
	clear(padding)
	copy(header, c.Contents)
	m.PutCommon(header)
	return prepend(b, header)
}
