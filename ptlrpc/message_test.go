package ptlrpc_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/rpctest"
	"github.com/lnetgo/lnetgo/ptlrpc"
	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/wire"
)

// captured returns the payloads of the PUTs of a kernel's mount, by portal.
func captured(t testing.TB) map[uint32][][]byte {
	return rpctest.Puts(t, "tcp-lustre-mount-2.17.pcap")
}

func TestKernelMessages(t *testing.T) {
	puts, count := captured(t), 0
	first := map[uint32]map[rpcwire.Opcode]*rpcwire.Message{rpcwire.TypeRequest: {}, rpcwire.TypeReply: {}, rpcwire.TypeError: {}}
	for portal, payloads := range puts {
		if portal == wire.PingPortal || portal == ptlrpc.MGS.BulkPortal || portal == ptlrpc.OST.BulkPortal {
			continue
		}
		for _, payload := range payloads {
			m, err := rpcwire.Parse(payload)
			if err != nil {
				t.Fatalf("on portal %d: %v", portal, err)
			}
			// Only the padding between buffers may differ.
			head := min(len(payload), rpcwire.EarlyReplySize)
			if count++; len(m.Bytes()) != len(payload) || !bytes.Equal(m.Bytes()[:head], payload[:head]) {
				t.Errorf("%v is\n%x\nand is encoded as\n%x", m.Body.Opcode, payload, m.Bytes())
			}
			if b := m.Body; b.Type == rpcwire.TypeRequest && b.Version != b.Opcode.Version() {
				t.Errorf("%v has version %#x, not %#x", b.Opcode, b.Version, b.Opcode.Version())
			}
			if first[m.Body.Type][m.Body.Opcode] == nil {
				first[m.Body.Type][m.Body.Opcode] = m
			}
		}
	}
	if count < 90 {
		t.Errorf("only %d messages", count)
	}

	requests, replies := first[rpcwire.TypeRequest], first[rpcwire.TypeReply]
	var (
		server   ptlrpc.ConnectData
		asked    ptlrpc.ConfigRequest
		progress ptlrpc.ConfigReply
		transfer ptlrpc.Transfer
		extent   ptlrpc.Extent
	)
	targets, err := ptlrpc.ParseTargets(puts[ptlrpc.MGS.BulkPortal][0], binary.LittleEndian)
	if err := errors.Join(err, replies[rpcwire.MGSConnect].Unpack(0, &server),
		requests[rpcwire.MGSConfigRead].Unpack(0, &asked), replies[rpcwire.MGSConfigRead].Unpack(0, &progress),
		requests[rpcwire.OSTRead].Unpack(1, &transfer), requests[rpcwire.OSTRead].Unpack(2, &extent)); err != nil {
		t.Fatal(err)
	}
	for _, c := range [][2]string{
		{server.Version.String(), "2.17.0.0"},
		{fmt.Sprintf("%x", replies[rpcwire.MGSConnect].Body.Handle), "e7bb555b00603285"},
		{fmt.Sprintf("%s %d %d", asked.Name[:9], asked.From, asked.UnitBits), "lab-cliir 1 12"},
		{fmt.Sprint(progress.LastSent == progress.Newest, progress.Newest == targets[len(targets)-1].Version), "true true"},
		{fmt.Sprint(len(targets), " ", targets[0].Name(), targets[0].NIDs, targets[1].Name()), "2 MDT0000[192.0.2.12@tcp]OST0000"},
		{fmt.Sprintf("%v %d %d", transfer.FID, transfer.MaxPieces>>16, extent.Length), "[0x240000400:0x2:0x0] 3 32768"},
	} {
		if c[0] != c[1] {
			t.Errorf("read %s, want %s", c[0], c[1])
		}
	}
}

// The lock manager has statuses of its own, such as a client's answer to a glimpse.
func TestStatusNames(t *testing.T) {
	for status, want := range map[rpcwire.Errno]string{2: "ENOENT", 303: "ELDLM_NO_LOCK_DATA", 524: "ENOTSUPP", 999: "999"} {
		if got := status.Name(); got != want {
			t.Errorf("%d is %s, want %s", int32(status), got, want)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, payload := range captured(f)[ptlrpc.MGS.ReplyPortal][:4] {
		f.Add(payload)
		f.Add(payload[:len(payload)-9])
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		m, err := rpcwire.Parse(b)
		if err != nil {
			return
		}
		if again, err := rpcwire.Parse(m.Bytes()); err != nil || !bytes.Equal(again.Bytes(), m.Bytes()) {
			t.Errorf("it does not survive being encoded: %v", err)
		}
		m.BigEndian = !m.BigEndian
		if other, err := rpcwire.Parse(m.Bytes()); err != nil || other.Body != m.Body || other.BigEndian != m.BigEndian {
			t.Errorf("it does not survive the other byte order: %v", err)
		}
	})
}

func FuzzParseTargets(f *testing.F) {
	list := captured(f)[ptlrpc.MGS.BulkPortal][0]
	f.Add(list)
	f.Add(list[:len(list)-1])
	f.Add(make([]byte, 24))
	f.Fuzz(func(t *testing.T, b []byte) {
		if targets, err := ptlrpc.ParseTargets(b, binary.LittleEndian); len(targets) > len(b)/24 || err != nil && !errors.Is(err, rpcwire.ErrMalformed) {
			t.Errorf("%d targets in %d bytes: %v", len(targets), len(b), err)
		}
	})
}

func TestLayoutSizes(t *testing.T) {
	for size, layout := range map[int]any{
		192: ptlrpc.ConnectData{}, 208: ptlrpc.Object{}, 24: ptlrpc.Transfer{}, 16: ptlrpc.Extent{}, 80: ptlrpc.ConfigRequest{},
	} {
		if got := binary.Size(layout); got != size {
			t.Errorf("%T has %d bytes, want %d", layout, got, size)
		}
	}
}
