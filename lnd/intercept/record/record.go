// Package record writes the messages that an interceptor sees to a pcap file, for
// Wireshark or `lnet decode`.
package record

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"
	"github.com/google/gopacket/pcapgo"

	"github.com/lnetgo/lnetgo/internal/sockwire"
	"github.com/lnetgo/lnetgo/lnd/intercept"
	"github.com/lnetgo/lnetgo/wire"
)

// New writes the header of a pcap file to w.
func New(w io.Writer) *Recorder {
	r := &Recorder{file: pcapgo.NewWriterNanos(w), flows: map[hop]*flow{}, ports: map[netip.Addr]uint16{}}
	r.err = r.file.WriteFileHeader(1<<18, layers.LinkTypeEthernet)
	return r
}

// Intercept is an intercept.Func that writes a message and lets it pass. To see every
// message, it must be the first in its chain.
func (r *Recorder) Intercept(m intercept.Message) intercept.Action {
	r.record(m)
	return intercept.Action{}
}

// Stop ends the recording, and returns its first error.
func (r *Recorder) Stop() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.stopped = true
	return r.err
}

// A Recorder shows each hop, whatever its net, as socklnd on TCP port 988, between the
// addresses of its NIDs. It is safe for concurrent use, and does not buffer.
type Recorder struct {
	mu      sync.Mutex
	file    *pcapgo.Writer
	flows   map[hop]*flow
	ports   map[netip.Addr]uint16 // how many each dialling address has used
	stopped bool
	err     error
}

type hop struct {
	from, to wire.ProcessID
	version  uint32
}

// A flow is one direction of a made-up TCP connection.
type flow struct {
	source   netip.AddrPort
	sequence uint32
	back     *flow
}

// maxSegment keeps a packet within IP's 16-bit length.
const maxSegment = 60 << 10

func (r *Recorder) record(m intercept.Message) {
	h := hop{m.From, m.To, sockwire.V3}
	if slices.ContainsFunc([]wire.NID{m.From.NID, m.To.NID, m.Header.Src, m.Header.Dst}, wire.NID.IsLarge) {
		h.version = sockwire.V4
	}
	format := sockwire.Format{Version: h.version}
	frame := make([]byte, format.HeaderSize()+m.Payload.Len())
	_, err := format.Encode(frame, &sockwire.Frame{Type: sockwire.FrameLNet, Header: m.Header})
	m.Payload.CopyTo(frame[format.HeaderSize():])

	r.mu.Lock()
	defer r.mu.Unlock()
	if r.stopped || r.fail(err) {
		return
	}
	if r.flows[h] == nil {
		r.connect(h)
	}
	for segment := range slices.Chunk(frame, maxSegment) {
		r.write(r.flows[h], layers.TCP{ACK: true, PSH: true}, segment)
	}
}

// fail keeps the first error, and reports whether there is one.
func (r *Recorder) fail(err error) bool {
	if r.err == nil {
		r.err = err
	}
	return r.err != nil
}

// connect writes the handshakes of TCP and socklnd, from which a reader learns
// the format of the frames.
func (r *Recorder) connect(h hop) {
	from, to := addressOf(h.from.NID), addressOf(h.to.NID)
	if from.Is4() != to.Is4() {
		from, to = as6(from), as6(to)
	}
	// Privileged ports, as far as they go, and never the acceptor's.
	port := sockwire.DefaultPort - 1 - r.ports[from]
	r.ports[from]++
	out := &flow{source: netip.AddrPortFrom(from, port)}
	in := &flow{source: netip.AddrPortFrom(to, sockwire.DefaultPort), back: out}
	out.back = in
	r.flows[h], r.flows[hop{h.to, h.from, h.version}] = out, in

	request := sockwire.NewRequest(h.to.NID)
	first := sockwire.Hello{Version: h.version, Src: h.from.NID, SrcPID: h.from.PID, Dst: h.to.NID, SrcIncarnation: 1}
	second := sockwire.Hello{Version: h.version, Src: h.to.NID, SrcPID: h.to.PID, Dst: h.from.NID, SrcIncarnation: 1}
	requestBytes, err1 := request.AppendBinary(nil)
	firstBytes, err2 := first.AppendBinary(nil)
	secondBytes, err3 := second.AppendBinary(nil)
	r.fail(errors.Join(err1, err2, err3))
	r.write(out, layers.TCP{SYN: true}, nil)
	r.write(in, layers.TCP{SYN: true, ACK: true}, nil)
	r.write(out, layers.TCP{ACK: true}, nil)
	r.write(out, layers.TCP{ACK: true, PSH: true}, requestBytes)
	r.write(out, layers.TCP{ACK: true, PSH: true}, firstBytes)
	r.write(in, layers.TCP{ACK: true, PSH: true}, secondBytes)
}

// addressOf returns a NID's address, or makes one up for a net without any.
func addressOf(nid wire.NID) netip.Addr {
	if addr := nid.Addr(); addr.IsValid() {
		return addr
	}
	b := nid.Bytes()
	return netip.AddrFrom4([4]byte{10, b[5], b[6], b[7]})
}

// as6 embeds an IPv4 address in the well-known prefix of NAT64.
func as6(addr netip.Addr) netip.Addr {
	if !addr.Is4() {
		return addr
	}
	b := addr.As4()
	return netip.AddrFrom16([16]byte{0, 0x64, 0xff, 0x9b, 12: b[0], b[1], b[2], b[3]})
}

func macOf(ip net.IP) net.HardwareAddr { return append(net.HardwareAddr{2, 0}, ip[len(ip)-4:]...) }

func (r *Recorder) write(f *flow, segment layers.TCP, payload []byte) {
	segment.SrcPort, segment.DstPort = layers.TCPPort(f.source.Port()), layers.TCPPort(f.back.source.Port())
	segment.Seq, segment.Ack, segment.Window = f.sequence, f.back.sequence, 1<<16-1
	f.sequence += uint32(len(payload))
	if segment.SYN {
		f.sequence++
		segment.Options = []layers.TCPOption{{OptionType: layers.TCPOptionKindWindowScale, OptionData: []byte{14}}}
	}

	src, dst := net.IP(f.source.Addr().AsSlice()), net.IP(f.back.source.Addr().AsSlice())
	link := layers.Ethernet{SrcMAC: macOf(src), DstMAC: macOf(dst), EthernetType: layers.EthernetTypeIPv4}
	var ip interface {
		gopacket.NetworkLayer
		gopacket.SerializableLayer
	} = &layers.IPv4{Version: 4, TTL: 64, Protocol: layers.IPProtocolTCP, SrcIP: src, DstIP: dst}
	if !f.source.Addr().Is4() {
		link.EthernetType = layers.EthernetTypeIPv6
		ip = &layers.IPv6{Version: 6, HopLimit: 64, NextHeader: layers.IPProtocolTCP, SrcIP: src, DstIP: dst}
	}
	buffer, options := gopacket.NewSerializeBuffer(), gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}
	if r.fail(segment.SetNetworkLayerForChecksum(ip)) ||
		r.fail(gopacket.SerializeLayers(buffer, options, &link, ip, &segment, gopacket.Payload(payload))) {
		return
	}
	packet := buffer.Bytes()
	r.fail(r.file.WritePacket(gopacket.CaptureInfo{Timestamp: time.Now(), CaptureLength: len(packet), Length: len(packet)}, packet))
}
