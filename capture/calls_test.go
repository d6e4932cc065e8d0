package capture

import (
	"bytes"
	"fmt"
	"net/netip"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"

	"github.com/lnetgo/lnetgo/internal/testbed/capturetest"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/wire"
)

func describe(calls []Call) (text string) {
	for _, c := range calls {
		text += fmt.Sprintf("%d %v %v early=%d resends=%d;", c.Packet, c.Opcode, c.Duration.Round(100*time.Millisecond), c.EarlyReplies, c.Resends)
	}
	return text
}

// The results are the same when the snap length leaves only the start of each body.
func TestHungAndSlowWrites(t *testing.T) {
	for _, snap := range []int{1 << 16, 256} {
		decode := func(name string) result {
			return decodeAll(t, pcapOf(linkEthernet, snapped(recordsOf(t, capturetest.Bytes(t, name)), snap)))
		}
		if got := describe(decode("rpc-hung-write-2.17.pcap").Outstanding); got != "15 OST_WRITE 41.5s early=0 resends=0;" {
			t.Errorf("outstanding: %s", got)
		}
		slow := decode("rpc-early-reply-2.17.pcap")
		before, during, after := slow.Slowest[0].Phases()
		if got := describe(slow.Slowest[:1]); got != "19 OST_WRITE 1m15.1s early=1 resends=0;" || len(slow.Outstanding) > 0 ||
			fmt.Sprint(before, during, after) != "1m15.089738s 5.095ms 2.754ms" {
			t.Errorf("slowest: %s in phases of %v, %v and %v; outstanding: %s", got, before, during, after, describe(slow.Outstanding))
		}
	}
}

func TestTsharkAgreesOnOpcodesAndStatuses(t *testing.T) {
	tshark := func(args ...string) string {
		out, err := exec.Command(testenv.NeedTool(t, "tshark"), args...).Output()
		if err != nil {
			t.Fatal(err)
		}
		return string(out)
	}
	named := 0
	for line := range strings.Lines(tshark("-G", "values")) {
		var op rpcwire.Opcode
		var name string
		value, ok := strings.CutPrefix(line, "V\tlustre.ptlrpc_body.pb_opc\t")
		if !ok {
			continue
		}
		if n, _ := fmt.Sscan(value, &op, &name); n == 2 && !strings.HasSuffix(name, "LAST_OPC") {
			if parsed, _ := rpcwire.ParseOpcode(name); op.String() != name || parsed != op {
				t.Errorf("tshark calls %d %s, and we %v", op, name, op)
			}
			named++
		}
	}
	if named < 80 {
		t.Errorf("tshark names only %d opcodes", named)
	}
	for _, name := range append(capturetest.Names(t, "rpc-*.pcap"), "tcp-lustre-mount-2.17.pcap") {
		var ours, theirs []string
		_, err := Decode(bytes.NewReader(capturetest.Bytes(t, name)), func(e *Event) error {
			if e.RPC != nil {
				ours = append(ours, fmt.Sprintf("%d %d %d", e.Packet, e.Opcode(), e.RPC.Body.Status))
			}
			return nil
		})
		for line := range strings.Lines(tshark("-n", "-r", capturetest.Path(t, name), "-Y", "lustre.ptlrpc_body.pb_opc", "-T", "fields",
			"-e", "frame.number", "-e", "lustre.ptlrpc_body.pb_opc", "-e", "lustre.ptlrpc_body.pb_status")) {
			fields := strings.Fields(line)
			for i, op := range strings.Split(fields[1], ",") {
				theirs = append(theirs, fmt.Sprint(fields[0], " ", op, " ", strings.Split(fields[2], ",")[i]))
			}
		}
		if err != nil || len(ours) < 13 || !slices.Equal(ours, theirs) {
			t.Errorf("%s: we read\n%q\nand tshark\n%q\n%v", name, ours, theirs, err)
		}
	}
}

// A script writes RPC traffic, a message each second.
type script struct {
	t      *testing.T
	file   bytes.Buffer
	writer *Writer
	now    time.Time
}

func newScript(t *testing.T) *script {
	s := &script{t: t, now: time.Unix(1e9, 0)}
	s.writer, _ = NewWriter(&s.file)
	return s
}

func (s *script) put(from, to string, portal uint32, bits uint64, offset uint32, payload []byte) {
	s.now = s.now.Add(time.Second)
	if err := s.writer.WriteMessage(s.now, &wire.Header{
		Type: wire.Put, Src: wire.MustParseNID(from), Dst: wire.MustParseNID(to), Handle: wire.NoHandle(),
		Portal: portal, MatchBits: bits, Offset: offset, PayloadLength: uint32(len(payload)),
	}, payload); err != nil {
		s.t.Fatal(err)
	}
}

func (s *script) request(client string, xid uint64, m rpcwire.Message) {
	m.Body.Type = rpcwire.TypeRequest
	s.put(client, "10.0.0.9@tcp", rpcwire.PortalOSTIO, xid, 0, m.Bytes())
}

func (s *script) reply(client string, bits uint64, body rpcwire.Body) {
	body.Type = rpcwire.TypeReply
	s.put("10.0.0.9@tcp", client, rpcwire.PortalOSCReply, bits, rpcwire.EarlyReplySize, (&rpcwire.Message{Body: body}).Bytes())
}

func TestCallsArePutTogether(t *testing.T) {
	const a, alsoA, b = "10.0.0.1@tcp", "10.0.1.1@tcp", "10.0.0.2@tcp"
	s := newScript(t)
	read := rpcwire.Body{Handle: 1, Opcode: rpcwire.OSTRead, MatchBits: 1024 + 31, JobID: [32]byte{'a', 0x1b, 0xff, '\t'}}
	s.request(a, 1024, rpcwire.Message{Body: read, BigEndian: true})
	s.request(b, 1024, rpcwire.Message{Body: rpcwire.Body{Handle: 2, Opcode: rpcwire.OSTPunch}}) // the same xid, never answered
	// The read is resent from another NID, and answered to its new match bits.
	read.Flags, read.MatchBits = rpcwire.FlagResent, 2048+31
	s.request(alsoA, 1024, rpcwire.Message{Body: read})
	s.put("10.0.0.9@tcp", a, rpcwire.PortalOSTBulk, 1024, 0, nil) // late bulk of the first attempt
	s.put("10.0.0.9@tcp", alsoA, rpcwire.PortalOSTBulk, 2048, 0, nil)
	s.put("10.0.0.9@tcp", alsoA, rpcwire.PortalOSTBulk, 2048+31, 0, nil)
	s.reply(alsoA, 2048+31, rpcwire.Body{Opcode: rpcwire.OSTRead, Status: -5})
	// This reply was captured before its request, and this request is encrypted.
	s.reply(b, 4096, rpcwire.Body{Opcode: rpcwire.OSTSync})
	s.request(b, 4096, rpcwire.Message{Body: rpcwire.Body{Opcode: rpcwire.OSTSync}})
	s.request(b, 8192, rpcwire.Message{Flavor: 2})
	s.put(b, "10.0.0.9@tcp", rpcwire.PortalOSTIO, 1, 0, make([]byte, 500)) // no RPC at all

	got := decodeAll(t, s.file.Bytes())
	if len(got.Slowest) != 2 || len(got.Outstanding) != 2 {
		t.Fatalf("answered %s outstanding %s", describe(got.Slowest), describe(got.Outstanding))
	}
	c := got.Slowest[0]
	before, during, after := c.Phases()
	if text := fmt.Sprintln(c.Opcode, c.Status, c.Resends, c.JobID, before, during, after); text != `OST_READ -5 1 a\x1b\xff\x09 4s 1s 1s`+"\n" {
		t.Errorf("the read is %s", text)
	}
	if first := got.Outstanding[0]; first.Opcode != rpcwire.OSTPunch || first.Duration != 9*time.Second || got.Outstanding[1].Opcode != UnknownOpcode {
		t.Errorf("outstanding: %s", describe(got.Outstanding))
	}
}

// Each hop takes a second. The client is C, the server S, and the routers R and Q. A hop
// carries a request (>), a resend (+), an early reply (~) or the reply (<).
func TestRoutedCallEndsWhenItsReplyReachesTheClient(t *testing.T) {
	address := func(host byte) netip.AddrPort {
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, 0, 0, host}), 988)
	}
	nid := func(host byte) wire.NID { return wire.NIDFromAddr(wire.MustParseNet("tcp"), address(host).Addr()) }
	for hops, want := range map[string]string{
		"C>R R>S S<R R<C":             "1 OST_WRITE 3s early=0 resends=0;/",
		"C>R R>S S<Q Q<C":             "1 OST_WRITE 3s early=0 resends=0;/",
		"C>R S<Q Q<C":                 "1 OST_WRITE 2s early=0 resends=0;/",
		"C>R R>S S~Q Q~C S<R R<C":     "1 OST_WRITE 5s early=1 resends=0;/",
		"C>R R>S S<R":                 "/1 OST_WRITE 2s early=0 resends=0;",
		"C>R R>S S<R C+R R+S S<R R<C": "1 OST_WRITE 6s early=0 resends=1;/",
		"R>S S<Q":                     "1 OST_WRITE 1s early=0 resends=0;/", // at the server
		"C>R Q<C":                     "1 OST_WRITE 1s early=0 resends=0;/", // at the client
	} {
		d := newDecoder(nil, Filter{})
		for i, hop := range strings.Fields(hops) {
			d.advanceClock(time.Unix(int64(i), 0))
			h := &wire.Header{Type: wire.Put, Src: nid('S'), Dst: nid('C'), Handle: wire.NoHandle(), MatchBits: 128}
			rpc := &RPC{map[byte]RPCKind{'>': RPCRequest, '+': RPCRequest, '<': RPCReply, '~': RPCEarlyReply}[hop[1]], &rpcwire.Body{Opcode: rpcwire.OSTWrite}}
			if rpc.Kind == RPCRequest {
				h.Src, h.Dst = h.Dst, h.Src
			}
			if hop[1] == '+' {
				rpc.Body.Flags, rpc.Body.ConnectCount = rpcwire.FlagResent, 2
			}
			d.emit(&Event{Time: d.now.time, Packet: d.now.packet, From: address(hop[0]), To: address(hop[2]), Header: h, RPC: rpc})
		}
		open, s := len(d.calls.open.fresh), d.finish()
		if got := describe(s.Slowest) + "/" + describe(s.Outstanding); got != want || open != len(s.Outstanding) {
			t.Errorf("%s: answered/outstanding are %s, and %d calls are open", hops, got, open)
		}
	}
}

func TestCallsTakeBoundedMemory(t *testing.T) {
	const count, limit = 5000, 50
	d := newDecoder(nil, Filter{})
	d.calls.open.limit, d.calls.aliases.limit, d.calls.orphans.limit = limit, 2*limit, limit
	for i := range uint64(count) {
		d.advanceClock(time.Unix(int64(i), 0))
		for kind, bits := range map[RPCKind]uint64{RPCRequest: 128 * i, RPCReply: 128*i + 1} {
			body := &rpcwire.Body{Handle: 1, Opcode: rpcwire.Opcode(i)}
			d.emit(&Event{Time: d.now.time, Packet: int(i), Header: &wire.Header{Type: wire.Put, Handle: wire.NoHandle(), MatchBits: bits}, RPC: &RPC{kind, body}})
		}
	}
	c := &d.calls
	held := len(c.open.fresh) + len(c.open.old) + len(c.aliases.fresh) + len(c.aliases.old) + len(c.orphans.fresh) + len(c.orphans.old)
	s, outstanding := d.finish(), 0
	for _, o := range s.Opcodes {
		outstanding += o.Outstanding
	}
	if held > 8*limit || outstanding != count || len(s.Opcodes) > maxOpcodes+1 || len(s.Outstanding) != maxListed || s.Outstanding[0].Duration != (count-1)*time.Second {
		t.Errorf("%d held, %d outstanding, %d opcodes, %d listed", held, outstanding, len(s.Opcodes), len(s.Outstanding))
	}
}

func TestMergeByTime(t *testing.T) {
	file := capturetest.Bytes(t, "rpc-early-reply-2.17.pcap")
	whole := decodeAll(t, file)
	var parts [3][]record
	for i, r := range recordsOf(t, file) {
		parts[i%3] = append(parts[i%3], r)
	}
	for name, files := range map[string][][]byte{
		"in three parts": {pcapOf(linkEthernet, parts[2]), gzipped(pcapngOf(linkEthernet, parts[0])), pcapOf(linkEthernet, parts[1])},
		"twice":          {file, file},
	} {
		var inputs []Input
		for _, file := range files {
			inputs = append(inputs, Input{Reader: bytes.NewReader(file)})
		}
		got, err := Merge(inputs, Filter{}, nil)
		if err != nil || got.Messages != whole.Messages || !slices.Equal(got.Opcodes, whole.Opcodes) || len(got.Warnings) > 0 {
			t.Errorf("%s: %+v, %v", name, got, err)
		}
	}
}

// A probe has the sequence number before the next byte's, and no data or one byte.
func TestJoiningAtAKeepAlive(t *testing.T) {
	records := recordsOf(t, capturetest.Bytes(t, "rpc-hung-write-2.17.pcap"))
	whole := decodeAll(t, pcapOf(linkEthernet, records))
	for _, garbage := range []gopacket.Payload{nil, {0}} {
		var probes []record
		seen := map[[2]gopacket.Flow]bool{}
		for _, r := range records {
			p := gopacket.NewPacket(r.data, layers.LayerTypeEthernet, gopacket.Default)
			tcp := *p.TransportLayer().(*layers.TCP)
			if key := [2]gopacket.Flow{p.NetworkLayer().NetworkFlow(), tcp.TransportFlow()}; !seen[key] && len(tcp.Payload) > 0 {
				seen[key], tcp.Seq = true, tcp.Seq-1
				b := gopacket.NewSerializeBuffer()
				_ = gopacket.SerializeLayers(b, gopacket.SerializeOptions{FixLengths: true}, p.LinkLayer().(*layers.Ethernet),
					p.NetworkLayer().(gopacket.SerializableLayer), &tcp, garbage)
				probes = append(probes, record{records[0].info, b.Bytes()})
			}
		}
		got := decodeAll(t, pcapOf(linkEthernet, append(probes, records...)))
		if !slices.Equal(got.events, whole.events) || len(got.Warnings) > 0 {
			t.Errorf("with %d bytes: %v, %v", len(garbage), got.types, got.Warnings)
		}
	}
}
