package capture

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"
	"github.com/google/gopacket/pcapgo"

	"github.com/lnetgo/lnetgo/internal/escape"
	"github.com/lnetgo/lnetgo/internal/testbed/capturetest"
	"github.com/lnetgo/lnetgo/wire"
)

// record is a packet on its way into a crafted file.
type record struct {
	info gopacket.CaptureInfo
	data []byte
}

// recordsOf returns the packets of a capture, as Ethernet frames.
func recordsOf(t testing.TB, file []byte) (records []record) {
	t.Helper()
	source, err := openSource(bytes.NewReader(file))
	for err == nil {
		var p packet
		if err = source.next(&p); err != nil {
			break
		}
		data := slices.Clone(p.data)
		if ip, _ := p.link.ipPacket(data); p.link != linkEthernet {
			data = slices.Concat(make([]byte, 12), []byte{8, 0}, ip)
		}
		records = append(records, record{gopacket.CaptureInfo{Timestamp: p.time, CaptureLength: len(data), Length: len(data) + p.lost}, data})
	}
	if err != io.EOF {
		t.Fatal(err)
	}
	return records
}

func pcapOf(link linkType, records []record) []byte {
	var b bytes.Buffer
	w := pcapgo.NewWriterNanos(&b)
	_ = w.WriteFileHeader(1<<32-1, 0)
	binary.LittleEndian.PutUint16(b.Bytes()[20:], uint16(link))
	for _, r := range records {
		r.info.Length += len(r.data) - r.info.CaptureLength
		r.info.CaptureLength = len(r.data)
		_ = w.WritePacket(r.info, r.data)
	}
	return b.Bytes()
}

func pcapngOf(link linkType, records []record) []byte {
	var b bytes.Buffer
	w, _ := pcapgo.NewNgWriter(&b, 0)
	for _, r := range records {
		_ = w.WritePacket(r.info, r.data)
	}
	_ = w.Flush()
	binary.LittleEndian.PutUint16(b.Bytes()[binary.LittleEndian.Uint32(b.Bytes()[4:])+8:], uint16(link))
	return b.Bytes()
}

func gzipped(file []byte) []byte {
	var b bytes.Buffer
	w, _ := gzip.NewWriterLevel(&b, gzip.BestSpeed)
	_, _ = w.Write(file)
	_ = w.Close()
	return b.Bytes()
}

func edited(records []record, edit func(*record)) []record {
	records = slices.Clone(records)
	for i := range records {
		edit(&records[i])
	}
	return records
}

func snapped(records []record, length int) []record {
	return edited(records, func(r *record) {
		r.data = r.data[:min(len(r.data), length)]
		r.info.CaptureLength = len(r.data)
	})
}

// result is what a capture decodes to.
type result struct {
	*Summary
	events   []string // all that they say
	messages []string // the LNet headers alone, sorted
	types    map[string]int
}

func decodeAll(t testing.TB, file []byte) result {
	t.Helper()
	r := result{types: map[string]int{}}
	var err error
	r.Summary, err = Decode(bytes.NewReader(file), func(e *Event) error {
		r.types[e.Type]++
		r.events = append(r.events, fmt.Sprintln(e.Time.UnixNano(), e.Type, e.From, e.To, e.Header, e.Ping, e.Request != nil, e.Note))
		if e.Header != nil {
			r.messages = append(r.messages, fmt.Sprintln(e.Header, e.Ping))
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
	slices.Sort(r.messages)
	return r
}

func (r result) counts() string {
	return fmt.Sprintf("%d | %d | %d | %d", r.Messages.Put, r.Messages.Get, r.Messages.Ack, r.Messages.Reply)
}

func eachCapture(t *testing.T, pattern string, test func(t *testing.T, whole result, records []record)) {
	for _, name := range capturetest.Names(t, pattern) {
		t.Run(name, func(t *testing.T) {
			file := capturetest.Bytes(t, name)
			test(t, decodeAll(t, file), recordsOf(t, file))
		})
	}
}

func TestCountsEqualTheTable(t *testing.T) {
	rows := regexp.MustCompile("(?m)^\\| `(.*pcap)` \\|[^|]*\\| (.*) \\|$").FindAllStringSubmatch(string(capturetest.Bytes(t, "README.md")), -1)
	if len(rows) != len(capturetest.Names(t, "*.pcap")) {
		t.Fatalf("the table has %d rows", len(rows))
	}
	for _, row := range rows {
		r := decodeAll(t, capturetest.Bytes(t, row[1]))
		if r.counts() != row[2] || len(r.Warnings)+len(r.Unanswered)+r.types["MALFORMED"] > 0 {
			t.Errorf("%s: got %s, want %s; %v %v %v", row[1], r.counts(), row[2], r.Warnings, r.Unanswered, r.types)
		}
		answered := 0
		for _, p := range r.Peers {
			answered += p.Responses.Count
		}
		if want := r.Messages.Ack + r.Messages.Reply + r.types["GET_DONE"]; answered != want {
			t.Errorf("%s: %d of %d responses are paired", row[1], answered, want)
		}
	}
}

func TestFileFormatsAndLinkLayers(t *testing.T) {
	relinked := func(records []record, header func(etherType []byte) []byte) []record {
		return edited(records, func(r *record) {
			r.data = slices.Concat(header(r.data[12:14]), r.data[14:])
			r.info.CaptureLength, r.info.Length = len(r.data), len(r.data)
		})
	}
	eachCapture(t, "*i[pn][vg]*.pcap", func(t *testing.T, whole result, records []record) {
		cooked2 := relinked(records, func(t []byte) []byte { return slices.Concat(t, make([]byte, 18)) })
		for name, file := range map[string][]byte{
			"pcapng":         pcapngOf(linkEthernet, records),
			"gzipped pcapng": gzipped(pcapngOf(linkEthernet, records)),
			"two sections":   slices.Concat(pcapngOf(linkEthernet, records[:5]), pcapngOf(linkCooked2, cooked2[5:])),
			"cooked v2":      pcapOf(linkCooked2, cooked2),
			"cooked v1":      pcapOf(linkCooked, relinked(records, func(t []byte) []byte { return slices.Concat(make([]byte, 14), t) })),
			"raw":            pcapOf(linkRaw, relinked(records, func([]byte) []byte { return nil })),
			"BSD loopback":   pcapOf(linkNull, relinked(records, func([]byte) []byte { return []byte{2, 0, 0, 0} })),
			"two VLAN tags": pcapOf(linkEthernet, relinked(records, func(t []byte) []byte {
				return slices.Concat(make([]byte, 12), []byte{0x88, 0xa8, 0, 1, 0x81, 0, 0, 2}, t)
			})),
			"with checksums": pcapOf(linkEthernet, edited(records, func(r *record) { r.data = slices.Concat(r.data, []byte("FCS!")) })),
		} {
			if got := decodeAll(t, file); !slices.Equal(got.events, whole.events) || len(got.Warnings) > 0 {
				t.Errorf("%s: %d events, not %d; %v", name, len(got.events), len(whole.events), got.Warnings)
			}
		}
	})
}

// resegmented cuts the data of each TCP packet into pieces that may overlap.
func resegmented(records []record, random *rand.Rand) (pieces []record) {
	for _, r := range records {
		p := gopacket.NewPacket(r.data, layers.LayerTypeEthernet, gopacket.Default)
		tcp, ok := p.TransportLayer().(*layers.TCP)
		if !ok || len(tcp.Payload) == 0 {
			pieces = append(pieces, r)
			continue
		}
		for at, all := 0, tcp.Payload; at < len(all); {
			start, end := max(0, at-random.IntN(2)*random.IntN(30)), min(len(all), at+1+random.IntN(max(60, at)))
			piece, b := *tcp, gopacket.NewSerializeBuffer()
			piece.Seq += uint32(start)
			_ = gopacket.SerializeLayers(b, gopacket.SerializeOptions{FixLengths: true}, p.LinkLayer().(*layers.Ethernet),
				p.NetworkLayer().(gopacket.SerializableLayer), &piece, gopacket.Payload(all[start:end]))
			pieces, at = append(pieces, record{r.info, b.Bytes()}), end
		}
	}
	return pieces
}

func TestRetransmissionAndReordering(t *testing.T) {
	eachCapture(t, "[to]*.pcap", func(t *testing.T, whole result, records []record) { // those that start at a handshake
		for seed := range uint64(3) {
			random := rand.New(rand.NewPCG(seed, 0))
			mangled := resegmented(records, random)
			hasData := func(r record) bool {
				tcp, ok := gopacket.NewPacket(r.data, layers.LayerTypeEthernet, gopacket.Lazy).TransportLayer().(*layers.TCP)
				return ok && !tcp.SYN
			}
			for i := 1; i < len(mangled); i++ {
				if random.IntN(3) == 0 && hasData(mangled[i-1]) && hasData(mangled[i]) {
					mangled[i-1], mangled[i] = mangled[i], mangled[i-1]
				}
			}
			var repeated []record
			for i, r := range mangled {
				if repeated = append(repeated, r); random.IntN(4) == 0 {
					repeated = append(repeated, mangled[max(0, i-random.IntN(5))])
				}
			}
			got := decodeAll(t, pcapOf(linkEthernet, repeated))
			if !slices.Equal(got.messages, whole.messages) || len(got.Warnings)+len(got.Unanswered) > 0 {
				t.Errorf("seed %d: got %s, want %s; %v, %d unanswered", seed, got.counts(), whole.counts(), got.Warnings, len(got.Unanswered))
			}
		}
	})
}

func TestJoiningMidway(t *testing.T) {
	eachCapture(t, "tcp-[irs]*.pcap", func(t *testing.T, _ result, records []record) {
		records = resegmented(records, rand.New(rand.NewPCG(1, 0)))
		whole := decodeAll(t, pcapOf(linkEthernet, records))
		for start := 0; start < len(records); start += len(records)/20 + 1 {
			before, after := decodeAll(t, pcapOf(linkEthernet, records[:start])), decodeAll(t, pcapOf(linkEthernet, records[start:]))
			// Only a header that straddles the start can be in neither part.
			if lost := len(whole.messages) - len(before.messages) - len(after.messages); lost < -1 || lost > 1 || after.types["MALFORMED"] > 0 {
				t.Errorf("from packet %d: %d messages lost; %v", start, lost, after.types)
			}
			for _, m := range after.messages {
				if _, found := slices.BinarySearch(whole.messages, m); !found {
					t.Errorf("from packet %d: invented %s", start, m)
				}
			}
		}
	})
}

func TestShortSnapLength(t *testing.T) {
	eachCapture(t, "*-[psdi]*.pcap", func(t *testing.T, whole result, records []record) {
		for _, length := range []int{256, 166} {
			got := decodeAll(t, pcapOf(linkEthernet, snapped(records, length)))
			// A frame is lost only where it shared a packet with an earlier one.
			if lost := len(whole.messages) - len(got.messages); lost < 0 || lost > len(whole.messages)/10 || lost > 0 && len(got.Warnings) == 0 {
				t.Errorf("%d bytes: got %s, want %s; %v", length, got.counts(), whole.counts(), got.Warnings)
			}
		}
	})
	got := decodeAll(t, pcapOf(linkEthernet, snapped(recordsOf(t, capturetest.Bytes(t, "tcp-ping-2.17.pcap")), 128)))
	if got.counts() != "0 | 1 | 0 | 1" || !strings.Contains(fmt.Sprint(got.Warnings), "cut 2 headers short") {
		t.Errorf("128 bytes: got %s; %v", got.counts(), got.Warnings)
	}
}

func TestEmptyResultsAreExplained(t *testing.T) {
	records := recordsOf(t, capturetest.Bytes(t, "tcp-ping-2.17.pcap"))
	for words, records := range map[string][]record{
		"too little of 3 packets": snapped(records[:3], 60),
		"too little of 2 packets": snapped(records[:2], 30),
		"no LNet traffic":         records[:3],
	} {
		if got := decodeAll(t, pcapOf(linkEthernet, records)); len(got.Warnings) != 1 || !strings.Contains(got.Warnings[0], words) {
			t.Errorf("got %q, want %q", got.Warnings, words)
		}
	}
}

func TestCutOffFiles(t *testing.T) {
	file := capturetest.Bytes(t, "tcp-selftest-2.17.pcap")
	whole := decodeAll(t, file)
	damaged := slices.Concat(file, bytes.Repeat([]byte{0xff}, 16))
	ng, zipped := pcapngOf(linkEthernet, recordsOf(t, file)), gzipped(file)
	for name, c := range map[string]struct {
		file    []byte
		warning string
	}{
		"pcap":           {file[:len(file)-9], "cut off"},
		"in a header":    {damaged[:len(file)+7], "cut off"},
		"pcapng":         {ng[:len(ng)-2], "cut off"},
		"gzip":           {zipped[:len(zipped)-40], "cut off"},
		"zeros":          {slices.Concat(file, make([]byte, 4096)), "zeros"},
		"second header":  {slices.Concat(file, file[:20]), "cut off"},
		"huge packet":    {damaged, "damaged"},
		"huge ng packet": {slices.Concat(ng, []byte{6, 0, 0, 0, 0xf0, 0xff, 0xff, 0x0f, 0, 0, 0, 0}), "damaged"},
	} {
		if got := decodeAll(t, c.file); len(got.messages) < len(whole.messages)-2 || !strings.Contains(fmt.Sprint(got.Warnings), c.warning) {
			t.Errorf("%s: got %s; %v", name, got.counts(), got.Warnings)
		}
	}
	if got := decodeAll(t, pcapOf(257, recordsOf(t, file))); !strings.Contains(fmt.Sprint(got.Warnings), "link type 257") {
		t.Errorf("an unknown link type: %v", got.Warnings)
	}
}

// The second file has no packet, and the third is the oldest.
func TestFilesJoinedByCat(t *testing.T) {
	hung := pcapOf(linkEthernet, recordsOf(t, capturetest.Bytes(t, "rpc-hung-write-2.17.pcap")))
	ping := recordsOf(t, capturetest.Bytes(t, "tcp-ipv6-2.17.pcap"))
	alone := decodeAll(t, hung)
	for i := range ping {
		ping[i].info.Timestamp = alone.Start.Add(-time.Minute)
	}
	older := pcapOf(linkEthernet, ping)
	got := decodeAll(t, slices.Concat(hung, older[:pcapHeaderSize], older))
	if len(got.messages) != len(alone.messages)+len(decodeAll(t, older).messages) || len(got.Warnings) != 0 {
		t.Errorf("got %s; %v", got.counts(), got.Warnings)
	}
	if !got.End.Equal(alone.End) || !got.Start.Before(alone.Start) || got.Outstanding[0].Duration != alone.Outstanding[0].Duration {
		t.Errorf("it lasts from %v to %v, and the write has hung for %v", got.Start, got.End, got.Outstanding[0].Duration)
	}
}

func TestErrors(t *testing.T) {
	for input, words := range map[string]string{
		"": "empty", "\x1b[2J": `"\x1b[2J"`, "\x28\xb5\x2f\xfd": "zstd -dc", "PK\x03\x04": "zip", "\x1f\x8b": "gzip",
		string(gzipped(make([]byte, 99))[:11]): "cut off", "\xd4\xc3\xb2\xa1": "header",
		"\xff\xfe\n\x00\r\x00": "as text", "\r\n\r\r\r\n": "as text",
	} {
		if _, err := Decode(strings.NewReader(input), nil); !errors.Is(err, ErrNotCapture) || !strings.Contains(err.Error(), words) {
			t.Errorf("%q: got %v", input, err)
		}
	}
	file, stop := capturetest.Bytes(t, "tcp-ping-2.17.pcap"), errors.New("stop")
	if s, err := Decode(io.MultiReader(bytes.NewReader(file), iotest.ErrReader(stop)), nil); err != stop || s.Messages.Get != 1 {
		t.Errorf("a failed read: %+v, %v", s, err)
	}
	visits := 0
	if _, err := Decode(bytes.NewReader(file), func(*Event) error { visits++; return stop }); err != stop || visits != 1 {
		t.Errorf("after %d visits: %v", visits, err)
	}
}

func TestHistogram(t *testing.T) {
	var h histogram
	for i := range 1000 {
		h.add(time.Duration(i+1) * time.Millisecond)
	}
	near := func(got, want time.Duration) bool { return got <= want && got > want*99/100 }
	if l := h.latency(); l.Min != time.Millisecond || l.Max != time.Second || !near(l.P50, 500*time.Millisecond) || !near(l.P99, 990*time.Millisecond) {
		t.Errorf("got %+v", l)
	}
}

func TestMemoryIsBounded(t *testing.T) {
	d := newDecoder(nil, Filter{})
	d.streams.limit, d.pairs.waiting.limit = 50, 50
	data := make([]byte, 60_000)
	for i := range 3000 {
		// Every segment lies beyond a hole, on ever new connections.
		f := flow{from: testPort(uint16(i / 4)), to: testPort(988)}
		d.handleTCP(f, &layers.TCP{Seq: uint32(i) * 100_000, BaseLayer: layers.BaseLayer{Payload: data}}, 0)
		d.emit(&Event{Header: &wire.Header{Type: wire.Get, Handle: wire.Handle{Object: uint64(i)}}})
		if streams, waiting := len(d.streams.fresh)+len(d.streams.old), len(d.pairs.waiting.fresh)+len(d.pairs.waiting.old); streams > 100 || waiting > 100 || d.heldBytes > maxHeldInAll {
			t.Fatalf("%d streams, %d requests, %d bytes", streams, waiting, d.heldBytes)
		}
	}
	for i := range 500 {
		d.handleTCP(flow{to: testPort(988)}, &layers.TCP{Seq: uint32(i) * 100_000, BaseLayer: layers.BaseLayer{Payload: data}}, 0)
		if s, _ := d.streams.get(flow{to: testPort(988)}); s.heldBytes > maxHeldByStream {
			t.Fatalf("one stream holds %d bytes", s.heldBytes)
		}
	}
	if s := d.finish(); d.heldBytes != 0 || len(s.Unanswered) != maxListed || s.Peers[0].Unanswered != 3000 {
		t.Errorf("%d bytes held at the end, %d listed, %+v", d.heldBytes, len(s.Unanswered), s.Peers)
	}
}

func FuzzDecode(f *testing.F) {
	for _, name := range append(capturetest.Names(f, "*-[pri][iep][njv]*.pcap"), "rpc-hung-write-2.17.pcap") {
		file := capturetest.Bytes(f, name)
		f.Add(file)
		f.Add(pcapngOf(linkEthernet, snapped(recordsOf(f, file), 140)))
	}
	f.Fuzz(func(t *testing.T, file []byte) {
		messages := 0
		s, err := Decode(bytes.NewReader(file), func(e *Event) error {
			if e.Header != nil {
				messages++
			}
			if e.Call != nil && escape.Line(e.Call.JobID) != e.Call.JobID {
				t.Errorf("unescaped: %q", e.Call.JobID)
			}
			if strings.ContainsFunc(e.Note, func(c rune) bool { return c < ' ' || c > '~' }) {
				t.Errorf("unescaped: %q", e.Note)
			}
			return nil
		})
		if err == nil && messages != s.Messages.Put+s.Messages.Get+s.Messages.Ack+s.Messages.Reply {
			t.Errorf("%d messages, but %+v", messages, s.Messages)
		}
	})
}
