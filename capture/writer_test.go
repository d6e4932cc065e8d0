package capture

import (
	"bytes"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/wire"
)

// written returns a capture in which each client PUTs to a server that
// acknowledges it 2 ms later, and then sends a GET that is never answered.
func written(t *testing.T, size uint32, clients ...string) (file []byte, messages []string) {
	var b bytes.Buffer
	w, err := NewWriter(&b)
	if err != nil {
		t.Fatal(err)
	}
	now, server := time.Unix(1e9, 0), wire.MustParseNID("192.0.2.1@tcp")
	for _, text := range clients {
		client := wire.MustParseNID(text)
		for _, h := range []wire.Header{
			{Type: wire.Put, Src: client, Dst: server, Portal: 40, PayloadLength: size},
			{Type: wire.Ack, Src: server, Dst: client, Length: size},
			{Type: wire.Get, Src: client, Dst: server, Portal: 40, Handle: wire.Handle{Object: 1}},
		} {
			if err := w.WriteMessage(now, &h, nil); err != nil {
				t.Fatal(err)
			}
			now, messages = now.Add(2*time.Millisecond), append(messages, fmt.Sprintln(&h, nil))
		}
	}
	slices.Sort(messages)
	return b.Bytes(), messages
}

func TestWrittenMessagesDecode(t *testing.T) {
	file, want := written(t, wire.MTU, "192.0.2.2@tcp", "192.0.2.2@o2ib", "fd00::2@tcp", "7@gni")
	got := decodeAll(t, file)
	if !slices.Equal(got.messages, want) || got.types["HELLO"] != 8 || len(got.Warnings) > 0 {
		t.Errorf("got %v, %v", got.events, got.Warnings)
	}
	const delay = 2 * time.Millisecond
	server := Peer{
		NID: wire.MustParseNID("192.0.2.1@tcp"), Sent: Counts{Ack: 4}, Received: Counts{Put: 4, Get: 4, Bytes: 4 * wire.MTU},
		Responses: Latency{4, delay, delay, delay, delay}, Unanswered: 4,
	}
	if got.Peers[0] != server || len(got.Unanswered) != 4 {
		t.Errorf("got %+v", got.Peers[0])
	}

	// Packets lost within payloads cost no message.
	var lossy []record
	for i, r := range recordsOf(t, file) {
		if len(r.data) < 8000 || r.data[len(r.data)-8960] == 0xc1 || i%7 != 0 {
			lossy = append(lossy, r)
		}
	}
	if got := decodeAll(t, pcapOf(linkEthernet, lossy)); !slices.Equal(got.messages, want) || got.Peers[0].Responses.Count != 4 || len(got.Warnings) > 0 {
		t.Errorf("with losses: got %s, %+v, %v", got.counts(), got.Peers[0], got.Warnings)
	}
}

func TestWiresharkReadsWhatIsWritten(t *testing.T) {
	file, _ := written(t, 100_000, "192.0.2.2@tcp")
	tshark := exec.Command(testenv.NeedTool(t, "tshark"), "-r", "-", "-o", "tcp.check_checksum:TRUE",
		"-Y", "lnet.msg_type || tcp.analysis.flags || tcp.checksum.status == 0", "-T", "fields", "-e", "lnet.msg_type", "-e", "lnet.payload_length")
	tshark.Stdin = bytes.NewReader(file)
	out, err := tshark.Output()
	if got := strings.Join(strings.Fields(string(out)), " "); err != nil || got != "1 100000 0 0 2 0" || bytes.Count(out, []byte("\n")) != 3 {
		t.Errorf("tshark saw %q, %v", out, err)
	}
}
