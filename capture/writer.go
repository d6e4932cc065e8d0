package capture

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"
	"github.com/google/gopacket/pcapgo"

	"github.com/lnetgo/lnetgo/internal/sockwire"
	"github.com/lnetgo/lnetgo/wire"
)

const (
	defaultSegmentSize = 8960
	maxSegmentSize     = 32 << 10
)

// Writer turns LNet messages into a pcap file that Decode and Wireshark read.
// Whatever network the messages were on, it shows each pair of NIDs on a socklnd
// connection of its own, complete with handshakes. Wireshark 4.0 does not know
// large NIDs. A Writer is not safe for concurrent use.
type Writer struct {
	// SegmentSize is the most data in one TCP segment, up to 32 KiB. Zero means
	// 8960, as with jumbo frames.
	SegmentSize int

	file   *pcapgo.Writer
	halves map[[2]wire.NID]*writerHalf
	frame  gopacket.SerializeBuffer
	packet gopacket.SerializeBuffer
	now    time.Time
	err    error // from the file
}

// writerHalf is one direction of a connection.
type writerHalf struct {
	from     netip.AddrPort
	seq      uint32
	unacked  int
	opposite *writerHalf
}

// NewWriter writes the header of a pcap file to w. It does not buffer.
func NewWriter(w io.Writer) (*Writer, error) {
	file := pcapgo.NewWriterNanos(w)
	if err := file.WriteFileHeader(2*maxSegmentSize, layers.LinkTypeEthernet); err != nil {
		return nil, err
	}
	return &Writer{
		file: file, halves: map[[2]wire.NID]*writerHalf{},
		frame: gopacket.NewSerializeBuffer(), packet: gopacket.NewSerializeBuffer(),
	}, nil
}

// WriteMessage records that a message went from h.Src to h.Dst at time t. A
// payload shorter than h.PayloadLength is filled up with zeros.
func (w *Writer) WriteMessage(t time.Time, h *wire.Header, payload []byte) error {
	if err := h.Validate(); err != nil {
		return err
	} else if len(payload) > int(h.PayloadLength) {
		return fmt.Errorf("a payload of %d bytes under a header that says %d", len(payload), h.PayloadLength)
	}
	w.now = t
	half, err := w.connect(h)
	if err != nil {
		return err
	}
	zeros := make([]byte, int(h.PayloadLength)-len(payload))
	return w.send(half, &Frame{Header: *h, Large: h.Src.IsLarge() || h.Dst.IsLarge()}, gopacket.Payload(payload), gopacket.Payload(zeros))
}

// connect returns the half that carries h, opening its connection if need be.
func (w *Writer) connect(h *wire.Header) (*writerHalf, error) {
	if half := w.halves[[2]wire.NID{h.Src, h.Dst}]; half != nil {
		return half, nil
	}
	hello := Hello{Version: sockwire.V3, Type: ConnControl, SrcIncarnation: 1, Src: wire.ProcessID{NID: h.Src, PID: h.SrcPID}}
	answer := Hello{Version: sockwire.V3, Type: ConnControl, SrcIncarnation: 1, Src: wire.ProcessID{NID: h.Dst, PID: h.DstPID}}
	hello.Dst.NID, answer.Dst.NID = h.Dst, h.Src
	if h.Src.IsLarge() || h.Dst.IsLarge() {
		hello.Version, answer.Version = sockwire.V4, sockwire.V4
	}
	if err := gopacket.SerializeLayers(w.frame, gopacket.SerializeOptions{}, &hello, &answer); err != nil {
		return nil, err // before anything is written
	}
	from, to := hostOf(h.Src), hostOf(h.Dst)
	if from.Is4() != to.Is4() {
		from, to = netip.AddrFrom16(from.As16()), netip.AddrFrom16(to.As16())
	}
	// Each connection has a port of its own, as NIDs may share an address.
	// Wireshark picks its decoder by the lower port.
	port := uint16(sockwire.DefaultPort + 1 + len(w.halves)%60000)
	dialer := &writerHalf{from: netip.AddrPortFrom(from, port)}
	listener := &writerHalf{from: netip.AddrPortFrom(to, sockwire.DefaultPort), opposite: dialer}
	dialer.opposite = listener
	w.halves[[2]wire.NID{h.Dst, h.Src}], w.halves[[2]wire.NID{h.Src, h.Dst}] = listener, dialer

	w.segment(dialer, layers.TCP{SYN: true}, nil)
	w.segment(listener, layers.TCP{SYN: true, ACK: true}, nil)
	w.segment(dialer, layers.TCP{ACK: true}, nil)
	request := sockwire.NewRequest(h.Dst)
	return dialer, cmp.Or(w.send(dialer, &Acceptor{Version: request.Version, NID: h.Dst}), w.send(dialer, &hello), w.send(listener, &answer))
}

// hostOf returns the address in a NID, or makes one up from its number.
func hostOf(nid wire.NID) netip.Addr {
	if addr := nid.Addr(); addr.IsValid() {
		return addr
	}
	b := nid.Bytes()
	return netip.AddrFrom4([4]byte{127, b[5], b[6], b[7] + 1})
}

func (w *Writer) send(half *writerHalf, parts ...gopacket.SerializableLayer) error {
	if err := gopacket.SerializeLayers(w.frame, gopacket.SerializeOptions{}, parts...); err != nil {
		return err
	}
	size := min(cmp.Or(max(w.SegmentSize, 0), defaultSegmentSize), maxSegmentSize)
	for data := range slices.Chunk(w.frame.Bytes(), size) {
		w.segment(half, layers.TCP{ACK: true, PSH: len(data) < size}, data)
		if half.unacked >= maxSegmentSize { // before the window fills
			w.segment(half.opposite, layers.TCP{ACK: true}, nil)
		}
	}
	return w.err
}

// segment writes one packet with the flags of tcp.
func (w *Writer) segment(half *writerHalf, tcp layers.TCP, data []byte) {
	if w.err != nil {
		return
	}
	from, to := half.from, half.opposite.from
	tcp.SrcPort, tcp.DstPort = layers.TCPPort(from.Port()), layers.TCPPort(to.Port())
	tcp.Seq, tcp.Ack, tcp.Window = half.seq, half.opposite.seq, 1<<16-1
	if half.seq += uint32(len(data)); tcp.SYN {
		half.seq++
	}
	half.unacked, half.opposite.unacked = half.unacked+len(data), 0

	ethernet := layers.Ethernet{SrcMAC: macOf(from.Addr()), DstMAC: macOf(to.Addr()), EthernetType: layers.EthernetTypeIPv4}
	var ip interface {
		gopacket.NetworkLayer
		gopacket.SerializableLayer
	} = &layers.IPv4{Version: 4, TTL: 64, Flags: layers.IPv4DontFragment, Protocol: layers.IPProtocolTCP, SrcIP: from.Addr().AsSlice(), DstIP: to.Addr().AsSlice()}
	if !from.Addr().Is4() {
		ethernet.EthernetType = layers.EthernetTypeIPv6
		ip = &layers.IPv6{Version: 6, HopLimit: 64, NextHeader: layers.IPProtocolTCP, SrcIP: from.Addr().AsSlice(), DstIP: to.Addr().AsSlice()}
	}
	options := gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}
	w.err = cmp.Or(tcp.SetNetworkLayerForChecksum(ip), gopacket.SerializeLayers(w.packet, options, &ethernet, ip, &tcp, gopacket.Payload(data)))
	if b := w.packet.Bytes(); w.err == nil {
		w.err = w.file.WritePacket(gopacket.CaptureInfo{Timestamp: w.now, CaptureLength: len(b), Length: len(b)}, b)
	}
}

// macOf makes up a locally administered address.
func macOf(addr netip.Addr) net.HardwareAddr {
	b := addr.As16()
	return binary.BigEndian.AppendUint32([]byte{2, 0}, binary.BigEndian.Uint32(b[12:]))
}
