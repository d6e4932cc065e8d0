package ptlrpc_test

import (
	"bytes"
	"errors"
	"fmt"
	"testing"

	"github.com/lnetgo/lnetgo/examples/ptlrpc"
	"github.com/lnetgo/lnetgo/internal/sockwire"
	"github.com/lnetgo/lnetgo/internal/testbed/capturetest"
	"github.com/lnetgo/lnetgo/wire"
)

// captured returns the payloads of the PUTs of a kernel's mount, by portal.
func captured(t testing.TB) map[uint32][][]byte {
	puts := map[uint32][][]byte{}
	for _, stream := range capturetest.Streams(t, "tcp-lustre-mount-2.17.pcap") {
		r := bytes.NewBuffer(stream.Data)
		var err error
		if stream.Dialer {
			_, err = sockwire.ReadRequest(r)
		}
		hello, helloErr := sockwire.ReadHello(r)
		if err := errors.Join(err, helloErr); err != nil {
			t.Fatal(err)
		}
		for r.Len() > 0 {
			var frame sockwire.Frame
			n, err := hello.Format().Decode(r.Bytes(), &frame)
			if err != nil {
				t.Fatal(err)
			}
			h := frame.Header
			if payload := r.Next(n + int(h.PayloadLength))[n:]; frame.Type == sockwire.FrameLNet && h.Type == wire.Put {
				puts[h.Portal] = append(puts[h.Portal], payload)
			}
		}
	}
	return puts
}

func TestKernelMessages(t *testing.T) {
	puts, count := captured(t), 0
	first := map[uint32]map[ptlrpc.Opcode]*ptlrpc.Message{ptlrpc.TypeRequest: {}, ptlrpc.TypeReply: {}, ptlrpc.TypeError: {}}
	for portal, payloads := range puts {
		if portal == wire.PingPortal || portal == ptlrpc.MGS.BulkPortal || portal == ptlrpc.OST.BulkPortal {
			continue
		}
		for _, payload := range payloads {
			m, err := ptlrpc.Parse(payload)
			if err != nil {
				t.Fatalf("on portal %d: %v", portal, err)
			}
			if count++; len(m.Bytes()) != len(payload) {
				t.Errorf("operation %d has %d bytes, and is encoded in %d", m.Body.Opcode, len(payload), len(m.Bytes()))
			}
			if first[m.Body.Type][m.Body.Opcode] == nil {
				first[m.Body.Type][m.Body.Opcode] = m
			}
		}
	}
	if count < 90 {
		t.Errorf("only %d messages", count)
	}

	requests, replies := first[ptlrpc.TypeRequest], first[ptlrpc.TypeReply]
	var (
		server   ptlrpc.ConnectData
		asked    ptlrpc.ConfigRequest
		progress ptlrpc.ConfigReply
		transfer ptlrpc.Transfer
		extent   ptlrpc.Extent
	)
	targets, err := ptlrpc.ParseTargets(puts[ptlrpc.MGS.BulkPortal][0])
	if err := errors.Join(err, replies[ptlrpc.MGSConnect].Unpack(0, &server),
		requests[ptlrpc.MGSConfigRead].Unpack(0, &asked), replies[ptlrpc.MGSConfigRead].Unpack(0, &progress),
		requests[ptlrpc.OSTRead].Unpack(1, &transfer), requests[ptlrpc.OSTRead].Unpack(2, &extent)); err != nil {
		t.Fatal(err)
	}
	for _, c := range [][2]string{
		{server.Version.String(), "2.17.0.0"},
		{fmt.Sprintf("%x", replies[ptlrpc.MGSConnect].Body.Handle), "e7bb555b00603285"},
		{fmt.Sprintf("%s %d %d", asked.Name[:9], asked.From, asked.UnitBits), "lab-cliir 1 12"},
		{fmt.Sprint(progress.LastSent == progress.Newest, progress.Newest == targets[len(targets)-1].Version), "true true"},
		{fmt.Sprint(len(targets), " ", targets[0].Name(), targets[0].NIDs, targets[1].Name()), "2 MDT0000[192.0.2.12@tcp]OST0000"},
		{fmt.Sprintf("%x %d %d", transfer.FID, transfer.PieceMask, extent.Length), "{240000400 2 0} 3 32768"},
	} {
		if c[0] != c[1] {
			t.Errorf("read %s, want %s", c[0], c[1])
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, payload := range captured(f)[ptlrpc.MGS.ReplyPortal][:4] {
		f.Add(payload)
		f.Add(payload[:len(payload)-9])
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		m, err := ptlrpc.Parse(b)
		if err != nil {
			return
		}
		if again, err := ptlrpc.Parse(m.Bytes()); err != nil || !bytes.Equal(again.Bytes(), m.Bytes()) {
			t.Errorf("it does not survive being encoded: %v", err)
		}
	})
}

func FuzzParseTargets(f *testing.F) {
	list := captured(f)[ptlrpc.MGS.BulkPortal][0]
	f.Add(list)
	f.Add(list[:len(list)-1])
	f.Add(make([]byte, 24))
	f.Fuzz(func(t *testing.T, b []byte) {
		if targets, err := ptlrpc.ParseTargets(b); len(targets) > len(b)/24 || err != nil && !errors.Is(err, ptlrpc.ErrMalformed) {
			t.Errorf("%d targets in %d bytes: %v", len(targets), len(b), err)
		}
	})
}
