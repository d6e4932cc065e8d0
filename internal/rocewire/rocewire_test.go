package rocewire

import (
	"bytes"
	"hash/crc32"
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"testing"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"
	"github.com/google/gopacket/pcapgo"

	"github.com/lnetgo/lnetgo/internal/testbed/capturetest"
)

// roceIn returns the IP packets of a capture that hold RoCE v2 and are whole.
func roceIn(t testing.TB, path string) (packets [][]byte) {
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	r, err := pcapgo.NewReader(bytes.NewReader(data))
	if err != nil {
		t.Fatal(err)
	}
	for p := range gopacket.NewPacketSource(r, r.LinkType()).Packets() {
		ip, _ := p.NetworkLayer().(*layers.IPv4)
		udp, _ := p.TransportLayer().(*layers.UDP)
		if ip != nil && udp != nil && udp.DstPort == Port && len(ip.Payload) == int(udp.Length) {
			packets = append(packets, slices.Concat(ip.Contents, ip.Payload))
		}
	}
	return packets
}

func open(ip []byte) (*Envelope, []byte) {
	return &Envelope{Src: [4]byte(ip[12:]), Dst: [4]byte(ip[16:]), SrcPort: be.Uint16(ip[20:]), ID: be.Uint16(ip[4:]), Flags: be.Uint16(ip[6:])}, ip[28:]
}

// checkCapture decodes each packet, encodes it again, and computes its ICRC in all three ways.
func checkCapture(t *testing.T, path string) (count int) {
	var icrc ICRC
	for i, ip := range roceIn(t, path) {
		e, packet := open(ip)
		var h Header
		payload, err := h.Decode(packet, len(packet))
		if err != nil || !icrc.Verify(e, packet) {
			t.Fatalf("%s, packet %d: wrong ICRC, or %v", path, i, err)
		}
		again := h.Encode(make([]byte, MaxPacket), payload)
		padAt := h.Opcode.HeaderSize() + len(payload)
		copy(again[padAt:len(again)-ICRCSize], packet[padAt:]) // a sender need not clear the pad
		icrc.Seal(e, again)
		whole := slices.Clone(ip)
		clear(whole[len(whole)-ICRCSize:])
		if err := SealIP(whole); err != nil || !bytes.Equal(whole, ip) || !bytes.Equal(again, packet) {
			t.Fatalf("%s, packet %d: encoded as\n%x, was\n%x", path, i, again, packet)
		}
		want := e.ID
		e.ID = 0
		if id, ok := icrc.RecoverID(e, packet); !ok || id != want {
			t.Fatalf("%s, packet %d: recovered id %d (%v), want %d", path, i, id, ok, want)
		}
		if h.Opcode == Datagram {
			var m CM
			if err := m.Decode(payload); err != nil || h.QKey != CMQKey || h.DestQP != CMQP {
				t.Fatalf("%s, packet %d: %+v: %v", path, i, h, err)
			}
			src, dst := netip.AddrFrom4(e.Src), netip.AddrFrom4(e.Dst)
			if m.Kind == REQ && (m.SrcGID != src || m.DstGID != dst || m.Src.Addr() != src || m.Dst != dst || m.MTU == 0 || m.Service&^0xffff != TCPService) {
				t.Fatalf("%s, packet %d: %+v", path, i, m)
			}
		}
		count++
	}
	return count
}

func kernelCaptures(t testing.TB) (paths []string) {
	for _, name := range capturetest.Names(t, "*o2ib*.pcap") {
		paths = append(paths, capturetest.Path(t, name))
	}
	return paths
}

// LNETGO_ROCE_CAPTURES names a directory of further captures, such as those of adapters.
func TestCaptures(t *testing.T) {
	paths := kernelCaptures(t)
	if dir := os.Getenv("LNETGO_ROCE_CAPTURES"); dir != "" {
		more, _ := filepath.Glob(filepath.Join(dir, "*.pcap"))
		if more == nil {
			t.Fatalf("LNETGO_ROCE_CAPTURES=%s has no .pcap file", dir)
		}
		paths = append(paths, more...)
	}
	for _, path := range paths {
		n := checkCapture(t, path)
		if t.Logf("%s: %d packets", filepath.Base(path), n); n == 0 {
			t.Errorf("%s holds no whole RoCE packet", path)
		}
	}
}

// What we encode differs from a kernel's message only in the flow control bit.
func TestCMEncodesAsAKernelDoes(t *testing.T) {
	seen := map[CMKind]bool{}
	for _, path := range kernelCaptures(t) {
		for _, ip := range roceIn(t, path) {
			var h Header
			var m CM
			mad, _ := h.Decode(ip[28:], len(ip)-28)
			if h.Opcode != Datagram || m.Decode(mad) != nil {
				continue
			}
			var again [MADSize]byte
			m.Encode(&again)
			if at, ok := map[CMKind]int{REQ: 43, REP: 26}[m.Kind]; ok {
				again[MADHeaderSize+at] |= mad[MADHeaderSize+at] & 1
			}
			if seen[m.Kind] = true; !bytes.Equal(again[:], mad) {
				t.Errorf("%s: encoded as\n%x, was\n%x", path, again, mad)
			}
		}
	}
	if !seen[REQ] || !seen[REP] || !seen[RTU] {
		t.Errorf("saw only %v", seen)
	}
}

func TestRecoverIDCatchesEverySingleBitError(t *testing.T) {
	var icrc ICRC
	random := rand.NewChaCha8([32]byte{})
	for _, size := range []int{0, 1024, MaxMTU} {
		payload := make([]byte, size)
		_, _ = random.Read(payload)
		packet := (&Header{Opcode: WriteOnly}).Encode(make([]byte, MaxPacket), payload)
		e := &Envelope{ID: 0x1234, Flags: DontFragment}
		icrc.Seal(e, packet)
		e.ID = 0
		for bit := range 8 * len(packet) {
			packet[bit/8] ^= 1 << (bit % 8)
			if _, ok := icrc.RecoverID(e, packet); ok != (bit/8 == 4) { // a switch may set FECN
				t.Fatalf("with bit %d of %d bytes flipped, the check gives %v", bit, len(packet), ok)
			}
			packet[bit/8] ^= 1 << (bit % 8)
		}
		if n := testing.AllocsPerRun(10, func() { icrc.RecoverID(e, packet) }); n > 0 {
			t.Errorf("%v allocations", n)
		}
	}
}

func TestSumAgreesWithPackageCRC32(t *testing.T) {
	var icrc ICRC
	random, data := rand.NewChaCha8([32]byte{}), make([]byte, MaxPacket+7)
	_, _ = random.Read(data)
	for size := range MaxPacket {
		head, part := make([]byte, headersEnd+size%61), data[size%8:][:size]
		_, _ = random.Read(head[headersEnd-maskedSize:])
		want := crc32.Update(emptyRegister, crc32.IEEETable, slices.Concat(head, part))
		if got := icrc.sumLong(head, nil, part); got != want {
			t.Fatalf("%d bytes give %#x, want %#x", size, got, want)
		}
		margin := make([]byte, 1+size%67)
		dst := make([]byte, size+2*len(margin))
		if got := icrc.sumLong(head, dst[len(margin):], part); got != want || !bytes.Equal(dst, slices.Concat(margin, part, margin)) {
			t.Fatalf("%d bytes are copied wrongly, or then give %#x for %#x", size, got, want)
		}
	}
}

func TestEncodeInOnePassAgreesWithTwo(t *testing.T) {
	var icrc ICRC
	e := &Envelope{Src: [4]byte{192, 0, 2, 1}, Dst: [4]byte{192, 0, 2, 2}, SrcPort: 0xc123, ID: 7, Flags: DontFragment}
	payload := make([]byte, MaxMTU)
	_, _ = rand.NewChaCha8([32]byte{}).Read(payload)
	for _, op := range []Opcode{WriteFirst, WriteMiddle, Acknowledge, Datagram} {
		h := &Header{Opcode: op, PSN: 5, Addr: 1 << 40, Key: 9, MSN: 3, QKey: CMQKey}
		for size := range MaxMTU + 1 {
			want := h.Encode(make([]byte, MaxPacket), payload[:size])
			icrc.Seal(e, want)
			if got := icrc.Encode(e, h, bytes.Repeat([]byte{0xaa}, MaxPacket), payload[:size]); !bytes.Equal(got, want) {
				t.Fatalf("opcode %#x with %d bytes is\n%x, want\n%x", op, size, got, want)
			}
		}
	}
}

// SealIP is the plain way to the same sum.
func TestSealAgreesWithSealIPAtEveryLength(t *testing.T) {
	var icrc ICRC
	e := &Envelope{Src: [4]byte{192, 0, 2, 1}, Dst: [4]byte{192, 0, 2, 2}, SrcPort: 0xc123, ID: 7, Flags: DontFragment}
	random := rand.NewChaCha8([32]byte{})
	for size := MaxPacket; size >= BTHSize+ICRCSize; size-- {
		ip := be.AppendUint16([]byte{0x45, 0}, uint16(IPv4Size+UDPSize+size))
		ip = append(ip, 0, 7, 0x40, 0, 64, 17, 0, 0, 192, 0, 2, 1, 192, 0, 2, 2, 0xc1, 0x23)
		ip = be.AppendUint16(be.AppendUint16(ip, Port), uint16(UDPSize+size))
		ip = append(ip, make([]byte, 2+size)...)
		packet := ip[IPv4Size+UDPSize:]
		_, _ = random.Read(packet)
		if err := SealIP(ip); err != nil || !icrc.Verify(e, packet) {
			t.Fatalf("the sums of %d bytes differ (%v)", size, err)
		}
	}
}

func BenchmarkICRC(b *testing.B) {
	var icrc ICRC
	packet := (&Header{Opcode: WriteMiddle}).Encode(make([]byte, MaxPacket), make([]byte, MaxMTU))
	b.Run("Seal", func(b *testing.B) {
		for b.Loop() {
			icrc.Seal(&Envelope{}, packet)
		}
	})
	b.Run("Encode", func(b *testing.B) {
		h, payload := &Header{Opcode: WriteMiddle}, make([]byte, MaxMTU)
		for b.Loop() {
			icrc.Encode(&Envelope{}, h, packet, payload)
		}
	})
	b.Run("crc32", func(b *testing.B) {
		for b.Loop() {
			crc32.ChecksumIEEE(packet[BTHSize:][:MaxMTU])
		}
	})
}

func TestArithmetic(t *testing.T) {
	for link, want := range map[int]int{351: 0, 352: 256, 1500: 1024, 4191: 2048, 4192: 4096, 65536: 4096} {
		if got := PathMTU(link); got != want {
			t.Errorf("PathMTU(%d) = %d, want %d", link, got, want)
		}
	}
	if Distance(1, Mask24) != 2 || Distance(Mask24, 1) != -2 {
		t.Error("Distance is wrong across the wrap")
	}
}

func addSeeds(f *testing.F) {
	for _, path := range kernelCaptures(f) {
		packets := roceIn(f, path)
		for _, ip := range packets[:min(len(packets), 8)] {
			f.Add(ip[IPv4Size+UDPSize:])
		}
	}
}

func FuzzPacket(f *testing.F) {
	addSeeds(f)
	f.Fuzz(func(t *testing.T, packet []byte) {
		var icrc ICRC
		var h, again Header
		icrc.RecoverID(&Envelope{}, packet)
		payload, err := h.Decode(packet, len(packet))
		if err != nil {
			return
		}
		encoded := h.Encode(make([]byte, len(packet)+3), payload)
		if got, err := again.Decode(encoded, len(encoded)); err != nil || again != h || !bytes.Equal(got, payload) {
			t.Fatalf("%+v came back as %+v: %v", h, again, err)
		}
	})
}

func FuzzCM(f *testing.F) {
	for _, kind := range []CMKind{REQ, MRA, REJ, REP, DREQ} {
		var mad [MADSize]byte
		(&CM{Kind: kind, QPN: 5, Reason: ReasonTimeout}).Encode(&mad)
		f.Add(mad[:])
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		var m, again CM
		if m.Decode(data) != nil || len(data) < MADSize {
			return
		}
		var mad [MADSize]byte
		m.Encode(&mad)
		if err := again.Decode(mad[:]); err != nil || !reflect.DeepEqual(m, again) {
			t.Fatalf("%+v came back as %+v: %v", m, again, err)
		}
	})
}
