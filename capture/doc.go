// Package capture finds LNet traffic in packet captures, and makes such captures.
//
// [Decode] streams a pcap or pcapng file in bounded memory. It reassembles TCP
// and RoCE v2, reports each handshake and message as an [Event], pairs requests
// with their responses, follows Lustre's RPCs, and totals them in a [Summary].
// [Merge] does so for several files, with a [Filter]. [Writer] does the reverse for
// LNet messages.
//
// Beneath both lie gopacket layers that decode and serialize, with which a test
// can craft frames: [Acceptor], [Hello] and [Frame] for socklnd, and [RoCE],
// [CM], [O2IB] and [O2IBReject] for o2iblnd.
package capture

import (
	"io"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"

	"github.com/lnetgo/lnetgo/internal/sockwire"
)

// The layer types. LayerTypeSock is no layer of its own: it decodes the payload
// of a TCP segment that starts at a frame, into as many layers as that holds.
var (
	LayerTypeSock       = gopacket.LayerType(1870)
	LayerTypeAcceptor   = gopacket.LayerType(1871)
	LayerTypeHello      = gopacket.LayerType(1872)
	LayerTypeFrame      = gopacket.LayerType(1873)
	LayerTypeRoCE       = gopacket.LayerType(1874)
	LayerTypeCM         = gopacket.LayerType(1875)
	LayerTypeO2IB       = gopacket.LayerType(1876)
	LayerTypeO2IBReject = gopacket.LayerType(1877)
)

func init() {
	register := func(t gopacket.LayerType, name string, decode gopacket.DecodeFunc) {
		gopacket.RegisterLayerType(int(t), gopacket.LayerTypeMetadata{Name: name, Decoder: decode})
	}
	register(LayerTypeSock, "LNetSock", decodeSock)
	register(LayerTypeAcceptor, "LNetAcceptor", decodeLayer[Acceptor])
	register(LayerTypeHello, "LNetHello", decodeLayer[Hello])
	register(LayerTypeFrame, "LNetFrame", decodeLayer[Frame])
	register(LayerTypeRoCE, "RoCE", decodeLayer[RoCE])
	register(LayerTypeCM, "InfiniBandCM", decodeLayer[CM])
	register(LayerTypeO2IB, "LNetO2IB", decodeLayer[O2IB])
	register(LayerTypeO2IBReject, "LNetO2IBReject", decodeLayer[O2IBReject])
}

// RegisterPorts makes gopacket decode TCP port 988 as LayerTypeSock (given the
// option DecodeStreamsAsDatagrams) and UDP port 4791 as LayerTypeRoCE, in the
// whole process. Decode does not need it.
func RegisterPorts() {
	layers.RegisterTCPPortLayerType(sockwire.DefaultPort, LayerTypeSock)
	layers.RegisterUDPPortLayerType(rocePort, LayerTypeRoCE)
}

type decodingLayer interface {
	gopacket.Layer
	gopacket.DecodingLayer
}

func decodeLayer[T any, P interface {
	*T
	decodingLayer
}](data []byte, p gopacket.PacketBuilder) error {
	layer := P(new(T))
	if err := layer.DecodeFromBytes(data, p); err != nil {
		return err
	}
	p.AddLayer(layer)
	return p.NextDecoder(layer.NextLayerType())
}

// noteCut tells gopacket when err means that the data ended early.
func noteCut(err error, feedback gopacket.DecodeFeedback) error {
	if err == io.ErrUnexpectedEOF {
		feedback.SetTruncated()
	}
	return err
}

func prepend(b gopacket.SerializeBuffer, header []byte) error {
	room, err := b.PrependBytes(len(header))
	copy(room, header)
	return err
}
