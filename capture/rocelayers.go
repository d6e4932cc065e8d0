package capture

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"slices"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"

	"github.com/lnetgo/lnetgo/internal/o2ibwire"
)

const (
	rocePort = 4791
	bthSize  = 12
	icrcSize = 4
	mask24   = 1<<24 - 1
)

// Opcode is the operation of a RoCE packet.
type Opcode uint8

// The opcodes that o2iblnd gives rise to.
const (
	OpSendFirst   Opcode = 0x00
	OpSendMiddle  Opcode = 0x01
	OpSendLast    Opcode = 0x02
	OpSendOnly    Opcode = 0x04
	OpWriteFirst  Opcode = 0x06
	OpWriteMiddle Opcode = 0x07
	OpWriteLast   Opcode = 0x08
	OpWriteOnly   Opcode = 0x0a
	OpAcknowledge Opcode = 0x11
	OpDatagram    Opcode = 0x64 // carries a CM message
)

var extensionSizes = [256]int{OpWriteFirst: 16, OpWriteOnly: 16, OpAcknowledge: 4, OpDatagram: 8}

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
	case r.Opcode == OpDatagram && r.DestQP == 1 && isCM(r.Payload):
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
	if len(data) < bthSize {
		return io.ErrUnexpectedEOF
	}
	be := binary.BigEndian
	start, end := bthSize+extensionSizes[data[0]], size-icrcSize-int(data[1]>>4&3)
	if len(data) < start || end < start {
		return io.ErrUnexpectedEOF
	}
	r.Contents, r.Extension, r.Payload = data[:start], data[bthSize:start], data[start:min(end, len(data))]
	r.Opcode, r.PartitionKey, r.Congestion = Opcode(data[0]), be.Uint16(data[2:]), data[4]
	r.Solicited, r.Migrated, r.AckAsked = data[1]&0x80 != 0, data[1]&0x40 != 0, data[8]&0x80 != 0
	r.DestQP, r.PSN, r.ICRC = be.Uint32(data[4:])&mask24, be.Uint32(data[8:])&mask24, 0
	if len(data) >= size {
		r.ICRC = binary.LittleEndian.Uint32(data[size-icrcSize:])
	}
	return nil
}

// SerializeTo implements gopacket.SerializableLayer. It pads the payload and
// the Extension with zeros.
func (r *RoCE) SerializeTo(b gopacket.SerializeBuffer, _ gopacket.SerializeOptions) error {
	pad := -len(b.Bytes()) & 3
	trailer, err := b.AppendBytes(pad + icrcSize)
	if err != nil {
		return err
	}
	clear(trailer)
	binary.LittleEndian.PutUint32(trailer[pad:], r.ICRC)
	header := make([]byte, bthSize+extensionSizes[r.Opcode])
	binary.BigEndian.PutUint16(header[2:], r.PartitionKey)
	binary.BigEndian.PutUint32(header[4:], r.DestQP)
	binary.BigEndian.PutUint32(header[8:], r.PSN)
	header[0], header[4], header[8] = byte(r.Opcode), r.Congestion, bitIf(r.AckAsked, 0x80)
	header[1] = bitIf(r.Solicited, 0x80) | bitIf(r.Migrated, 0x40) | byte(pad<<4)
	copy(header[bthSize:], r.Extension)
	return prepend(b, header)
}

func bitIf(set bool, bit byte) byte {
	if set {
		return bit
	}
	return 0
}

// SetICRC writes the invariant CRC at the end of a serialized RoCE v2 packet,
// given from its IP header on. A receiver drops a packet that lacks it.
func SetICRC(packet []byte) error {
	const udpSize = 8
	ipSize := 40
	if len(packet) > 0 && packet[0]>>4 == 4 {
		ipSize = max(20, 4*int(packet[0]&15))
	}
	headers := ipSize + udpSize + bthSize
	if len(packet) < headers+icrcSize {
		return errors.New("too short for a RoCE packet")
	}
	// Whatever a switch may change counts as all ones.
	masked := slices.Concat([]byte("\xff\xff\xff\xff\xff\xff\xff\xff"), packet[:headers])
	ip, mutable := masked[8:], []int{1, 8, 10, 11}
	if ip[0]>>4 != 4 {
		ip[0], mutable = ip[0]|15, []int{1, 2, 3, 7}
	}
	for _, at := range append(mutable, ipSize+6, ipSize+7, ipSize+udpSize+4) {
		ip[at] = 0xff
	}
	end := len(packet) - icrcSize
	binary.LittleEndian.PutUint32(packet[end:], crc32.Update(crc32.ChecksumIEEE(masked), crc32.IEEETable, packet[headers:end]))
	return nil
}

// CMKind is the kind of a connection manager's message.
type CMKind uint16

// The kinds of message.
const (
	CMRequest           CMKind = 0x10
	CMWait              CMKind = 0x11 // MRA
	CMReject            CMKind = 0x12
	CMReply             CMKind = 0x13
	CMReady             CMKind = 0x14 // RTU
	CMDisconnectRequest CMKind = 0x15
	CMDisconnectReply   CMKind = 0x16
)

const (
	madSize       = 256
	madHeaderSize = 24
	cmClass       = 7
)

// privateOffset is where the private data that o2iblnd sees starts. In a request
// that is after rdma_cm's own 36 bytes.
func (k CMKind) privateOffset() int {
	switch k {
	case CMRequest:
		return madHeaderSize + 140 + 36
	case CMReject:
		return madHeaderSize + 84
	case CMReply:
		return madHeaderSize + 36
	}
	return madSize
}

func isCM(data []byte) bool { return len(data) >= madHeaderSize && data[1] == cmClass }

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
	if len(data) < madHeaderSize+16 {
		return noteCut(io.ErrUnexpectedEOF, feedback)
	} else if !isCM(data) {
		return fmt.Errorf("management class %d is not the connection manager's", data[1])
	}
	be, body := binary.BigEndian, data[madHeaderSize:]
	*c = CM{Kind: CMKind(be.Uint16(data[16:])), Transaction: be.Uint64(data[8:]), LocalID: be.Uint32(body), RemoteID: be.Uint32(body[4:])}
	split := min(c.Kind.privateOffset(), len(data))
	c.Contents, c.Payload = data[:split], data[split:min(madSize, len(data))]
	switch c.Kind {
	case CMRequest:
		c.Port = be.Uint16(body[14:])
	case CMReject:
		c.Reason = be.Uint16(body[10:])
	}
	return nil
}

// SerializeTo implements gopacket.SerializableLayer. It pads the private data
// with zeros.
func (c *CM) SerializeTo(b gopacket.SerializeBuffer, _ gopacket.SerializeOptions) error {
	header := make([]byte, c.Kind.privateOffset())
	pad := madSize - len(header) - len(b.Bytes())
	if pad < 0 {
		return fmt.Errorf("%d bytes of private data are %d too many for this CM message", len(b.Bytes()), -pad)
	}
	padding, err := b.AppendBytes(pad)
	if err != nil {
		return err
	}
	clear(padding)
	be, body := binary.BigEndian, header[madHeaderSize:]
	copy(header, c.Contents)
	copy(header, []byte{1, cmClass, 2, 3})
	be.PutUint64(header[8:], c.Transaction)
	be.PutUint16(header[16:], uint16(c.Kind))
	be.PutUint32(body, c.LocalID)
	be.PutUint32(body[4:], c.RemoteID)
	switch c.Kind {
	case CMRequest:
		const tcpPortSpace = 0x0106
		be.PutUint64(body[8:], tcpPortSpace<<16|uint64(c.Port))
	case CMReject:
		be.PutUint16(body[10:], c.Reason)
	}
	return prepend(b, header)
}
