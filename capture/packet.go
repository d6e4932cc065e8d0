package capture

import (
	"encoding/binary"
	"net/netip"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"
)

// linkType is the number of a link layer in a capture file.
type linkType uint16

const (
	linkNull     linkType = 0
	linkEthernet linkType = 1
	linkRaw      linkType = 101
	linkLoop     linkType = 108
	linkCooked   linkType = 113
	linkIPv4     linkType = 228
	linkIPv6     linkType = 229
	linkCooked2  linkType = 276
)

// ipPacket strips the link layer and any VLAN tags. It returns nil for what is
// not IP, and false for an unknown link type.
func (l linkType) ipPacket(data []byte) (ip []byte, known bool) {
	var typeAt, size int
	switch l {
	case linkRaw, linkIPv4, linkIPv6:
		return data, true
	case linkNull, linkLoop:
		return data[min(4, len(data)):], true
	case linkEthernet:
		typeAt, size = 12, 14
	case linkCooked:
		typeAt, size = 14, 16
	case linkCooked2:
		typeAt, size = 0, 20
	default:
		return nil, false
	}
	for len(data) >= size {
		switch layers.EthernetType(binary.BigEndian.Uint16(data[typeAt:])) {
		case layers.EthernetTypeIPv4, layers.EthernetTypeIPv6:
			return data[size:], true
		case layers.EthernetTypeDot1Q, layers.EthernetTypeQinQ, 0x9100:
			typeAt, size = size+2, size+4
		default:
			return nil, true
		}
	}
	return nil, true
}

// datagram is the payload of an IP packet.
type datagram struct {
	from, to netip.Addr
	protocol layers.IPProtocol
	data     []byte
	size     int // on the wire; the snap length may have left less in data
}

// parse reads an IP packet that lost its last bytes to the snap length. It
// takes a length of zero, as segmentation offload leaves it, for "all there is".
func (g *datagram) parse(ip []byte, lost int) bool {
	var start, end int
	be := binary.BigEndian
	switch {
	case len(ip) >= 20 && ip[0]>>4 == 4:
		if be.Uint16(ip[6:])&0x1fff != 0 { // a later fragment
			return false
		}
		g.from, g.to = netip.AddrFrom4([4]byte(ip[12:])), netip.AddrFrom4([4]byte(ip[16:]))
		g.protocol, start, end = layers.IPProtocol(ip[9]), 4*int(ip[0]&15), int(be.Uint16(ip[2:]))
	case len(ip) >= 40 && ip[0]>>4 == 6:
		g.from, g.to = netip.AddrFrom16([16]byte(ip[8:])), netip.AddrFrom16([16]byte(ip[24:]))
		g.protocol, start = layers.IPProtocol(ip[6]), 40
		if size := int(be.Uint16(ip[4:])); size != 0 {
			end = start + size
		}
		for isIPv6Option(g.protocol) && len(ip) >= start+2 {
			g.protocol, start = layers.IPProtocol(ip[start]), start+8+8*int(ip[start+1])
		}
	default:
		return false
	}
	if end == 0 {
		end = len(ip) + min(lost, maxPacketSize)
	}
	if start > min(end, len(ip)) {
		return false
	}
	g.data, g.size = ip[start:min(end, len(ip))], end-start
	return true
}

func isIPv6Option(p layers.IPProtocol) bool {
	return p == layers.IPProtocolIPv6HopByHop || p == layers.IPProtocolIPv6Routing || p == layers.IPProtocolIPv6Destination
}

// flow is one direction of a conversation.
type flow struct{ from, to netip.AddrPort }

func (f flow) reverse() flow { return flow{f.to, f.from} }

// leastUsefulSnap holds an Ethernet, an IP and a TCP header.
const leastUsefulSnap = 54

func (d *decoder) handlePacket(p *packet) {
	ip, known := p.link.ipPacket(p.data)
	if !known {
		d.unknownLink, d.unknownLinkPackets = p.link, d.unknownLinkPackets+1
	}
	var g datagram
	if !g.parse(ip, p.lost) {
		if p.lost > 0 && len(p.data) < leastUsefulSnap {
			d.headless++
		}
		return
	}
	between := func(from, to uint16) flow {
		return flow{netip.AddrPortFrom(g.from, from), netip.AddrPortFrom(g.to, to)}
	}
	switch g.protocol {
	case layers.IPProtocolTCP:
		if tcp := &d.tcp; tcp.DecodeFromBytes(g.data, gopacket.NilDecodeFeedback) == nil {
			d.handleTCP(between(uint16(tcp.SrcPort), uint16(tcp.DstPort)), tcp, g.size-len(g.data))
		} else if len(g.data) < g.size {
			d.headless++
		}
	case layers.IPProtocolUDP:
		const udpSize = 8
		if len(g.data) >= udpSize && binary.BigEndian.Uint16(g.data[2:]) == rocePort && d.roce.decode(g.data[udpSize:], g.size-udpSize) == nil {
			d.handleRoCE(between(binary.BigEndian.Uint16(g.data), rocePort), &d.roce, len(g.data) < g.size-icrcSize)
		}
	}
}
