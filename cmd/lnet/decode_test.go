package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/capture"
	"github.com/lnetgo/lnetgo/internal/testbed/capturetest"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/internal/units"
	"github.com/lnetgo/lnetgo/wire"
)

// offlineCase is a run of a command that starts no node.
type offlineCase struct {
	args, stdin    string
	status         int
	stdout, stderr string // each must appear
}

func (c offlineCase) check(t *testing.T) (stdout string) {
	t.Helper()
	var out, errOut strings.Builder
	root := newRoot()
	root.SetArgs(strings.Fields(c.args))
	root.SetIn(strings.NewReader(c.stdin))
	root.SetOut(&out)
	root.SetErr(&errOut)
	status := execute(t.Context(), root)
	if status != c.status || !strings.Contains(out.String(), c.stdout) || !strings.Contains(errOut.String(), c.stderr) || c.stderr == "" && errOut.Len() > 0 {
		t.Errorf("lnet %s: status %d, want %d, %q and %q; got\n%.2000s%s", c.args, status, c.status, c.stdout, c.stderr, &out, &errOut)
	}
	return out.String()
}

func TestDecodeCommand(t *testing.T) {
	file := func(name string) string { return string(capturetest.Bytes(t, name+"-2.17.pcap")) }
	ping := file("tcp-ping")
	for _, c := range []offlineCase{
		{"decode -", ping, 0, "GET 192.0.2.11@tcp > 192.0.2.12@tcp portal=0(LNET_RESERVED) match_bits=0x8000000000000000 length=3960\n", ""},
		{"decode -", ping, 0, "request=12 latency_us=33206 features=ni-status|routing-disabled|multi-rail|discovery sequence=2 nids=[192.0.2.12@tcp]\n", ""},
		{"decode -", ping, 0, "HELLO 192.0.2.12@tcp > 192.0.2.11@tcp version=3 conn_type=BULK_OUT", ""},
		{"decode -", file("tcp-lustre-mount"), 0, "portal=25(MGC_REPLY) match_bits=0x6b2e03d300080 length=416 request=33", ""},
		{"decode -", file("tcp-selftest"), 0, "zc_request=2", ""},
		{"decode -", file("tcp-routed-2.15-via"), 0, "192.0.2.11@tcp > 198.51.100.13@tcp1 from=198.51.100.12:", ""},
		{"decode -", file("o2ib-rejected-wrong-net"), 0, `reason=FATAL queue_depth=0 max_frags=0 max_msg_size=4096 note="likely`, ""},
		{"decode -", file("o2ib-selftest"), 0, "length=16384 frame=PUT_REQ", ""},
		{"decode --summary -", ping, 0, "0 PUT, 1 GET, 0 ACK, 1 REPLY", ""},
		{"decode --summary -", ping[:1500], 0, "Unanswered requests (1 of 1):\n12 ", "warning: standard input: the capture is cut off"},
		{"decode --summary --json -", ping[:1500], 0, `"packet":12,"type":"GET"`, "cut off"},
		{"decode -", "net:\n", exitUsage, "", "not a pcap or pcapng capture"},
		{"decode absent.pcap", "", exitUsage, "", "no such file"},
		{"decode .", "", exitUsage, "", "is a directory"},
	} {
		c.check(t)
	}
}

func TestDecodeJSONAgreesWithItsSummary(t *testing.T) {
	for _, name := range capturetest.Names(t, "*.pcap") {
		file := string(capturetest.Bytes(t, name))
		counts := map[string]int{}
		for line := range strings.Lines(offlineCase{args: "decode --json -", stdin: file}.check(t)) {
			var e struct {
				Time      time.Time
				Type      string
				SrcNID    wire.NID `json:"src_nid"`
				DstNID    wire.NID `json:"dst_nid"`
				MatchBits *uint64  `json:"match_bits"`
				Portal    *uint32
				Length    *uint32
			}
			err := json.Unmarshal([]byte(line), &e)
			if isMessage := e.Length != nil; err != nil || isMessage && (e.Portal == nil || e.MatchBits == nil || !e.SrcNID.IsValid() || !e.DstNID.IsValid()) {
				t.Fatalf("%s: %v in %s", name, err, line)
			}
			counts[e.Type]++
		}
		want := fmt.Sprintf(`"messages":{"put":%d,"get":%d,"ack":%d,"reply":%d,`, counts["PUT"], counts["GET"], counts["ACK"], counts["REPLY"])
		offlineCase{args: "decode --json --summary -", stdin: file, stdout: want}.check(t)
	}
}

// A pipe that stays open must show what it has brought, and Ctrl-C must end it.
func TestDecodeLivePipe(t *testing.T) {
	input, feed := io.Pipe()
	defer feed.Close()
	shown, output := io.Pipe()
	root := newRoot()
	root.SetArgs([]string{"decode", "-"})
	root.SetIn(input)
	root.SetOut(output)
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	status := make(chan int)
	go func() { status <- execute(ctx, root) }()
	if _, err := feed.Write(capturetest.Bytes(t, "o2ib-rejected-wrong-net-2.17.pcap")); err != nil {
		t.Fatal(err)
	}
	for lines := bufio.NewScanner(shown); lines.Scan() && !strings.Contains(lines.Text(), "REJECT"); {
	}
	interrupt()
	if got := <-status; got != exitOK {
		t.Errorf("status %d", got)
	}
}

var decodeSize = flag.String("decode-size", "1G", "the size of the captures of the benchmarks")

func decodeRivals(b *testing.B) (size int64, lnet, tshark string) {
	size, err := units.ParseSize(*decodeSize)
	if err != nil {
		b.Fatal(err)
	}
	return size, testenv.Build(b, "./cmd/lnet"), testenv.NeedTool(b, "tshark")
}

// BenchmarkDecode runs "lnet decode" and "tshark -Y lnet" on the same capture,
// each printing a line a message, and reports how many times as fast we are.
func BenchmarkDecode(b *testing.B) {
	size, lnet, tshark := decodeRivals(b)
	for _, load := range []struct {
		name    string
		payload uint32
	}{{"bulk", wire.MTU}, {"small", 512}} {
		b.Run(load.name, func(b *testing.B) {
			path := filepath.Join(b.TempDir(), "load.pcap")
			messages := writeLoad(b, path, size, load.payload)
			var ours, theirs time.Duration
			for b.Loop() {
				ours += timeDecoder(b, messages, lnet, "decode", path)
				theirs += timeDecoder(b, messages, tshark, "-n", "-r", path, "-Y", "lnet")
			}
			mebibytes := float64(b.N) * float64(size) / (1 << 20)
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(mebibytes/ours.Seconds(), "lnet-MiB/s")
			b.ReportMetric(mebibytes/theirs.Seconds(), "tshark-MiB/s")
			b.ReportMetric(theirs.Seconds()/ours.Seconds(), "x-tshark")
		})
	}
}

// writeLoad writes acknowledged PUTs from 16 clients, in 1500-byte packets. Their
// portal is none of Lustre's, so that tshark has no payloads to dissect either.
func writeLoad(b *testing.B, path string, size int64, payload uint32) (messages int) {
	file, err := os.Create(path)
	if err != nil {
		b.Fatal(err)
	}
	defer file.Close()
	var pending bytes.Buffer
	w, err := capture.NewWriter(&pending)
	if err != nil {
		b.Fatal(err)
	}
	w.SegmentSize = 1460
	now, server := time.Now(), wire.MustParseNID("192.0.2.100@tcp")
	for written := int64(0); written < size; {
		client, handle := wire.MustParseNID(fmt.Sprintf("192.0.2.%d@tcp", 1+messages/2%16)), wire.Handle{Object: uint64(messages)}
		for _, h := range []wire.Header{
			{Type: wire.Put, Src: client, Dst: server, Handle: handle, Portal: 40, PayloadLength: payload},
			{Type: wire.Ack, Src: server, Dst: client, Handle: handle, Length: payload},
		} {
			h.SrcPID, h.DstPID = wire.LustrePID, wire.LustrePID
			now, messages = now.Add(50*time.Microsecond), messages+1
			if err := w.WriteMessage(now, &h, nil); err != nil {
				b.Fatal(err)
			}
		}
		if pending.Len() >= 1<<20 {
			n, err := pending.WriteTo(file)
			if written += n; err != nil {
				b.Fatal(err)
			}
		}
	}
	return messages
}

type lineCounter int

func (c *lineCounter) Write(b []byte) (int, error) {
	*c += lineCounter(bytes.Count(b, []byte{'\n'}))
	return len(b), nil
}

func timeDecoder(b *testing.B, messages int, args ...string) time.Duration {
	var lines lineCounter
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Stdout = &lines
	start := time.Now()
	if err := cmd.Run(); err != nil || int(lines) < messages {
		b.Fatalf("%s printed %d lines for %d messages: %v", args[0], lines, messages, err)
	}
	return time.Since(start)
}
