package main

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/capture"
	"github.com/lnetgo/lnetgo/internal/testbed/capturetest"
	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/wire"
)

func TestDecodeRPCs(t *testing.T) {
	t.Chdir(capturetest.Path(t, ""))
	const hung, slow, mount = " rpc-hung-write-2.17.pcap", " rpc-early-reply-2.17.pcap", " tcp-lustre-mount-2.17.pcap"
	for _, c := range []offlineCase{
		{args: "decode --summary" + hung, stdout: "no reply by the end of the capture (1 of 1)"},
		{args: "decode --summary --json" + hung, stdout: `"rpc_outstanding":[{"rpc_opcode":"OST_WRITE","packet":15,` +
			`"client_nid":"198.51.100.11@tcp1","server_nid":"198.51.100.12@tcp1","seconds":41.`},
		{args: "decode --summary --json" + slow, stdout: `"rpc_slowest":[{"rpc_opcode":"OST_WRITE","packet":19,` +
			`"client_nid":"192.0.2.11@tcp","server_nid":"192.0.2.12@tcp","seconds":75.09`},
		{args: "decode --json" + slow, stdout: `"request":19,"rpc_opcode":"OST_WRITE","rpc_kind":"early_reply","rpc_status":0,"rpc_timeout":88}`},
		{args: "decode" + slow, stdout: "rpc_kind=reply rpc_status=0 before_bulk_us=75089738 in_bulk_us=5095 after_bulk_us=2754\n"},
		{args: "decode" + mount, stdout: "rpc_opcode=LLOG_ORIGIN_HANDLE_CREATE rpc_kind=reply rpc_status=-2 rpc_error=ENOENT\n"},
		{args: "decode --summary" + slow + mount, stdout: "127 PUT, 4 GET, 6 ACK, 4 REPLY"}, // both use the same ports
		{args: "decode --summary -" + mount, stdin: string(capturetest.Bytes(t, hung[1:])[:999]), stderr: "warning: standard input: the capture is cut off"},
		{args: "decode" + mount + " README.md", status: exitUsage, stderr: "README.md: not a pcap"},
		{args: "decode - -", status: exitUsage, stderr: "only once"},
		{args: "decode --opcode OST_WRIT" + slow, status: exitUsage, stderr: `"OST_WRIT" is not an opcode`},
		{args: "decode --nid 192.0.2@tcp" + slow, status: exitUsage, stderr: "--nid"},
		{args: "decode" + strings.Repeat(hung, capture.MaxInputs+1), status: exitUsage, stderr: "mergecap"},
	} {
		c.check(t)
	}
	for filter, want := range map[string]string{
		"--opcode ost_write":    "19 125 151 181 189",
		"--opcode MDS_CLOSE,44": "193 195 203 205",
		"--min-latency 1":       "189",
		"--nid 198.51.100.[1-11]@tcp1 --opcode MDS_CLOSE,4": "203 205",
		"--nid 192.0.2.11@tcp7 --opcode OST_WRITE":          "",
	} {
		var packets []string
		for line := range strings.Lines(offlineCase{args: "decode " + filter + slow}.check(t)) {
			packets = append(packets, strings.Fields(line)[0])
		}
		if got := strings.Join(packets, " "); got != want {
			t.Errorf("%s shows the packets %q, want %q", filter, got, want)
		}
	}
	if out := (offlineCase{args: "decode --summary --min-latency 1s" + slow, stdout: "OST_WRITE"}).check(t); strings.Contains(out, "OBD_PING") {
		t.Errorf("the summary has quick RPCs:\n%s", out)
	}
}

// BenchmarkRPCSummary runs "lnet decode --summary" and tshark's count of the same
// RPCs, and reports how many times as fast we are, and the memory of each.
func BenchmarkRPCSummary(b *testing.B) {
	size, lnet, tshark := decodeRivals(b)
	for _, load := range []struct {
		name string
		bulk uint32
	}{{"pings", 0}, {"reads", wire.MTU}} {
		b.Run(load.name, func(b *testing.B) {
			path := filepath.Join(b.TempDir(), "rpcs.pcap")
			calls := writeRPCs(b, path, size, load.bulk)
			var spent [2]time.Duration
			for b.Loop() {
				for i, args := range [][]string{
					{lnet, "decode", "--summary", path},
					{tshark, "-n", "-q", "-r", path, "-z", "io,stat,0,lustre.ptlrpc_body.pb_type==4713"},
				} {
					cmd, start := exec.Command(args[0], args[1:]...), time.Now()
					out, err := cmd.Output()
					if spent[i] += time.Since(start); err != nil || !strings.Contains(string(out), fmt.Sprintf(" %d ", calls)) {
						b.Fatalf("%s did not count %d RPCs: %v\n%s", args[0], calls, err, out)
					}
					b.ReportMetric(float64(cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss), filepath.Base(args[0])+"-maxrss")
				}
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(float64(b.N*calls)/spent[0].Seconds(), "lnet-RPCs/s")
			b.ReportMetric(spent[1].Seconds()/spent[0].Seconds(), "x-tshark")
		})
	}
}

// writeRPCs writes pings, or reads with so much bulk, from 16 clients in 1500-byte packets.
func writeRPCs(b *testing.B, path string, size int64, bulk uint32) (calls int) {
	file, err := os.Create(path)
	if err != nil {
		b.Fatal(err)
	}
	defer file.Close()
	out := bufio.NewWriterSize(file, 1<<20)
	w, err := capture.NewWriter(out)
	if err != nil {
		b.Fatal(err)
	}
	w.SegmentSize = 1460
	now, server := time.Now(), wire.MustParseNID("192.0.2.100@tcp")
	for written := int64(0); written < size; calls++ {
		client, xid := wire.MustParseNID(fmt.Sprintf("192.0.2.%d@tcp", 1+calls%16)), uint64(calls+1)*128
		put := func(from, to wire.NID, portal, length uint32, payload []byte) {
			h := wire.Header{
				Type: wire.Put, Src: from, Dst: to, SrcPID: wire.LustrePID, DstPID: wire.LustrePID, Handle: wire.NoHandle(),
				Portal: portal, MatchBits: xid, PayloadLength: length + uint32(len(payload)),
			}
			now, written = now.Add(50*time.Microsecond), written+int64(h.PayloadLength)+150
			if err := w.WriteMessage(now, &h, payload); err != nil {
				b.Fatal(err)
			}
		}
		m := rpcwire.Message{Body: rpcwire.Body{Handle: 1, Type: rpcwire.TypeRequest, Opcode: rpcwire.OBDPing, MatchBits: xid}}
		if bulk > 0 {
			m.Body.Opcode, m.Buffers = rpcwire.OSTRead, [][]byte{make([]byte, 208), make([]byte, 24), make([]byte, 16)}
		}
		if put(client, server, rpcwire.PortalOSTIO, 0, m.Bytes()); bulk > 0 {
			put(server, client, rpcwire.PortalOSTBulk, bulk, nil)
			m.Buffers = m.Buffers[:1]
		}
		m.Body.Type = rpcwire.TypeReply
		put(server, client, rpcwire.PortalOSCReply, 0, m.Bytes())
	}
	if err := out.Flush(); err != nil {
		b.Fatal(err)
	}
	return calls
}
