package capture

import (
	"bytes"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"

	"github.com/lnetgo/lnetgo/internal/testbed/capturetest"
	"github.com/lnetgo/lnetgo/wire"
)

func testPort(port uint16) netip.AddrPort {
	return netip.AddrPortFrom(netip.MustParseAddr("192.0.2.1"), port)
}

func serialized(t testing.TB, options gopacket.SerializeOptions, parts ...gopacket.SerializableLayer) []byte {
	t.Helper()
	b := gopacket.NewSerializeBuffer()
	if err := gopacket.SerializeLayers(b, options, parts...); err != nil {
		t.Fatal(err)
	}
	return b.Bytes()
}

// reserialized decodes data into layers, which it counts, and serializes those.
func reserialized(t testing.TB, data []byte, first gopacket.LayerType, seen map[gopacket.LayerType]int) []byte {
	t.Helper()
	p := gopacket.NewPacket(data, first, gopacket.DecodeOptions{SkipDecodeRecovery: true})
	if p.ErrorLayer() != nil {
		return nil
	}
	var parts []gopacket.SerializableLayer
	for _, layer := range p.Layers() {
		seen[layer.LayerType()]++
		parts = append(parts, layer.(gopacket.SerializableLayer))
	}
	return serialized(t, gopacket.SerializeOptions{}, parts...)
}

func TestKernelTrafficSerializesBack(t *testing.T) {
	seen := map[gopacket.LayerType]int{}
	for _, name := range capturetest.Names(t, "tcp-*.pcap") {
		for i, s := range capturetest.Streams(t, name) {
			if !bytes.Equal(reserialized(t, s.Data, LayerTypeSock, seen), s.Data) {
				t.Errorf("%s: stream %d changes", name, i)
			}
		}
	}
	for _, name := range capturetest.Names(t, "o2ib-*.pcap") {
		for i, p := range capturetest.Packets(t, name) {
			udp, ok := p.TransportLayer().(*layers.UDP)
			if !ok {
				continue
			}
			if got := reserialized(t, udp.Payload, LayerTypeRoCE, seen); !bytes.Equal(got, udp.Payload) {
				t.Errorf("%s: packet %d changes from\n%x to\n%x", name, i+1, udp.Payload, got)
			}
			want := p.LinkLayer().LayerPayload()
			got := slices.Concat(want[:len(want)-icrcSize], make([]byte, icrcSize))
			if err := SetICRC(got); err != nil || !bytes.Equal(got, want) {
				t.Errorf("%s: packet %d gets another ICRC: %v", name, i+1, err)
			}
		}
	}
	for layer := LayerTypeAcceptor; layer <= LayerTypeO2IBReject; layer++ {
		if seen[layer] == 0 {
			t.Errorf("no %s was decoded", layer)
		}
	}
}

func craftedPacket(t *testing.T, from, to byte, protocol layers.IPProtocol, parts ...gopacket.SerializableLayer) record {
	ip := &layers.IPv4{Version: 4, Protocol: protocol, SrcIP: []byte{192, 0, 2, from}, DstIP: []byte{192, 0, 2, to}}
	data := serialized(t, gopacket.SerializeOptions{FixLengths: true}, append([]gopacket.SerializableLayer{ip}, parts...)...)
	return record{gopacket.CaptureInfo{Timestamp: time.Unix(1, 0)}, data}
}

func TestCraftedTrouble(t *testing.T) {
	a, b := wire.MustParseNID("192.0.2.1@o2ib"), wire.MustParseNID("192.0.2.2@o2ib")
	roce := func(from, to byte, parts ...gopacket.SerializableLayer) record {
		return craftedPacket(t, from, to, layers.IPProtocolUDP, append([]gopacket.SerializableLayer{&layers.UDP{DstPort: rocePort}}, parts...)...)
	}
	tcp := func(from, to byte, header layers.TCP, parts ...gopacket.SerializableLayer) record {
		header.SrcPort, header.DstPort = 987+layers.TCPPort(from), 987+layers.TCPPort(to)
		return craftedPacket(t, from, to, layers.IPProtocolTCP, append([]gopacket.SerializableLayer{&header}, parts...)...)
	}
	cm := &RoCE{Opcode: OpDatagram, DestQP: 1}
	request := roce(1, 2, cm, &CM{Kind: CMRequest, LocalID: 7, Port: 987}, &O2IB{Type: O2IBConnReq, Src: a, Dst: b})
	get := wire.Header{Type: wire.Get, Src: a, Dst: b}

	// A REPLY of two packets, whose second is lost and sent again with the first.
	info := wire.PingInfo{NIs: slices.Repeat([]wire.PingNI{{NID: b}}, 70)}
	payload, _ := info.AppendBinary(nil)
	reply := serialized(t, gopacket.SerializeOptions{FixLengths: true},
		&O2IB{Type: O2IBImmediate, Src: b, Dst: a, Header: wire.Header{Type: wire.Reply}}, gopacket.Payload(payload))
	first := roce(2, 1, &RoCE{Opcode: OpSendFirst, PSN: mask24}, gopacket.Payload(reply[:1024]))
	last := roce(2, 1, &RoCE{Opcode: OpSendLast}, gopacket.Payload(reply[1024:]))

	for name, c := range map[string]struct {
		records []record
		events  int
		last    string
	}{
		"no listener":  {[]record{request, roce(2, 1, cm, &CM{Kind: CMReject, RemoteID: 7, Reason: 8})}, 2, "nothing listens on that port"},
		"not our CM":   {[]record{request, roce(2, 1, cm, &CM{Kind: CMReject, RemoteID: 8, Reason: 8})}, 1, "CONNREQ"},
		"queue depth":  {[]record{roce(2, 1, cm, &CM{Kind: CMReject}, &O2IBReject{Why: 7, BigEndian: true})}, 1, "peer_credits"},
		"split SEND":   {[]record{first, first, last, last}, 1, "{192.0.2.2@o2ib 0x0}]"},
		"half a SEND":  {[]record{first}, 1, "REPLY"},
		"bad o2iblnd":  {[]record{roce(2, 1, &RoCE{Opcode: OpSendOnly}, gopacket.Payload(reply[:50]))}, 1, "MALFORMED"},
		"refused":      {[]record{tcp(2, 1, layers.TCP{SYN: true}), tcp(1, 2, layers.TCP{RST: true, ACK: true, Ack: 1})}, 1, "connection refused"},
		"not LNet":     {[]record{tcp(2, 1, layers.TCP{SYN: true}), tcp(2, 1, layers.TCP{Seq: 1}, gopacket.Payload("\x1b[2J"))}, 1, `"\x1b[2J"`},
		"other's port": {[]record{tcp(2, 3, layers.TCP{SYN: true}), tcp(2, 3, layers.TCP{Seq: 1}, gopacket.Payload("SSH-")), tcp(4, 3, layers.TCP{}, &Frame{Header: get})}, 1, "GET"},
		"big-endian":   {[]record{tcp(2, 1, layers.TCP{}, gopacket.Payload("junk\xc1"), &Frame{Header: get, BigEndian: true, Large: true})}, 1, "GET"},
		"keepalive":    {[]record{tcp(2, 1, layers.TCP{}, &Frame{Noop: true, Cookies: [2]uint64{0, 1}})}, 1, "NOOP"},
		"bad frame":    {[]record{tcp(2, 1, layers.TCP{}, &Frame{Header: get}), tcp(2, 1, layers.TCP{Seq: 96}, gopacket.Payload(reply[:30]), &Frame{Header: get})}, 3, "GET"},
		"lost header":  {[]record{tcp(2, 1, layers.TCP{}, &Frame{Header: get}), tcp(2, 1, layers.TCP{Seq: 192}, &Frame{Header: get})}, 3, "GET"},
		"port reused":  {[]record{tcp(2, 1, layers.TCP{Seq: 99}, &Frame{Header: get}), tcp(2, 1, layers.TCP{SYN: true}), tcp(2, 1, layers.TCP{Seq: 1}, &Acceptor{Version: 1})}, 2, "ACCEPTOR"},
	} {
		if got := decodeAll(t, pcapOf(linkRaw, c.records)).events; len(got) != c.events || !strings.Contains(got[len(got)-1], c.last) {
			t.Errorf("%s: got %.300q, want %d events ending in %q", name, got, c.events, c.last)
		}
	}
}

func FuzzLayers(f *testing.F) {
	f.Add(capturetest.Streams(f, "tcp-ipv6-2.17.pcap")[0].Data)
	for _, p := range capturetest.Packets(f, "o2ib-ping-2.17.pcap") {
		if p.TransportLayer() != nil {
			f.Add(p.TransportLayer().LayerPayload())
		}
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, first := range []gopacket.LayerType{LayerTypeSock, LayerTypeRoCE} {
			once := reserialized(t, data, first, map[gopacket.LayerType]int{})
			if twice := reserialized(t, once, first, map[gopacket.LayerType]int{}); twice != nil && len(twice) < len(once) {
				t.Errorf("%x serializes to %x, then to %x", data, once, twice)
			}
		}
		_ = SetICRC(slices.Clone(data))
	})
}
