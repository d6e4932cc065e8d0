package o2ibwire

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"reflect"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/capturetest"
	"github.com/lnetgo/lnetgo/wire"
)

var (
	peer  = Endpoint{wire.MustParseNID("192.0.2.1@o2ib"), 11}
	local = Endpoint{wire.MustParseNID("192.0.2.2@o2ib"), 22}
)

func samples() map[Type]Msg {
	put, get := wire.Header{Type: wire.Put, PayloadLength: 3}, wire.Header{Type: wire.Get, Length: 5000}
	sink := Descriptor{9, []Fragment{{1 << 40, 4000}, {0, 1000}}}
	all := map[Type]Msg{
		ConnReq: {Params: ConnParams{8, 257, 4096}}, ConnAck: {Params: ConnParams{8, 257, 4096}}, Noop: {},
		Immediate: {Header: put, Payload: []byte("abc")},
		PutReq:    {Header: put, Cookie: 1}, PutAck: {Cookie: 1, DstCookie: 2, Sink: sink},
		PutNak: {Cookie: 1}, PutDone: {Cookie: 2, Status: 3},
		GetReq: {Header: get, Cookie: 3, Sink: sink}, GetDone: {Cookie: 3, Status: StatusNoMatch},
	}
	for typ, m := range all {
		m.Version, m.Type, m.Credits, m.Src, m.Dst = Version, typ, 2, peer, local
		all[typ] = m
	}
	return all
}

func encoded(t testing.TB, m Msg) []byte {
	t.Helper()
	b := bytes.Repeat([]byte{0xff}, m.Size())
	if n, err := m.Encode(b); err != nil || n != len(b) {
		t.Fatalf("%s: encoded %d of %d bytes, %v", m.Type, n, len(b), err)
	}
	return b
}

// TestKernelMessages decodes all that kernels sent and encodes it back.
func TestKernelMessages(t *testing.T) {
	const bthSize, icrcSize = 12, 4
	magic := binary.LittleEndian.AppendUint32(nil, Magic)
	seen := map[string]int{}
	for _, name := range capturetest.Names(t, "o2ib-*.pcap") {
		var send []byte
		for _, p := range capturetest.Packets(t, name) {
			if p.TransportLayer() == nil {
				continue
			}
			roce := p.TransportLayer().LayerPayload()
			opcode, b := roce[0], roce[bthSize:len(roce)-icrcSize]
			switch at := bytes.Index(b, magic); {
			case opcode == 0 || opcode == 1: // the first or a middle packet of a SEND
				send = append(send, b...)
				continue
			case opcode == 2 || opcode == 4:
				b, send = append(send, b...), nil
			case opcode == 0x64 && at >= 0: // private data in a CM message
				b = b[at:]
			default:
				continue
			}
			var m Msg
			var r Reject
			if err := m.Decode(b); err == nil && bytes.HasPrefix(b, encoded(t, m)) {
				seen[m.Type.String()]++
			} else if r.Decode(b) == nil && bytes.HasPrefix(b, r.Bytes()) {
				seen[r.Why.String()]++
			} else {
				t.Errorf("%s: %x does not encode back: %+v, %v", name, b, m, err)
			}
		}
	}
	for _, name := range []string{"CONNREQ", "CONNACK", "FATAL", "IMMEDIATE", "PUT_REQ", "PUT_ACK", "PUT_DONE", "GET_REQ", "GET_DONE"} {
		if seen[name] == 0 {
			t.Errorf("no %s among %v", name, seen)
		}
	}
	// The sum of the table in the captures' README.
	if got := seen["IMMEDIATE"] + seen["PUT_REQ"] + seen["GET_REQ"]; got != 50 {
		t.Errorf("%d LNet messages in %v", got, seen)
	}
}

func TestEveryTypeAndByteOrder(t *testing.T) {
	for typ, want := range samples() {
		for _, want.BigEndian = range []bool{false, true} {
			b := encoded(t, want)
			var got Msg
			if err := got.Decode(append(b, 0, 0)); err != nil || !reflect.DeepEqual(got, want) || (b[0] == 0x0b) != want.BigEndian {
				t.Errorf("got %+v, %v; want %+v", got, err, want)
			}
			for cut := range b {
				if err := got.Decode(b[:cut]); !errors.Is(err, ErrMalformed) {
					t.Errorf("%s cut to %d bytes: %v", typ, cut, err)
				}
			}
			if _, err := want.Encode(b[1:]); err != io.ErrShortBuffer {
				t.Errorf("%s into too little room: %v", typ, err)
			}
			if typ == PutNak && b[HeaderSize] != 1 {
				t.Error("a cookie was swapped")
			}
		}
	}
}

func TestBadMessages(t *testing.T) {
	for _, c := range []struct {
		typ    Type
		offset int
		value  byte
		want   error
	}{
		{Noop, 0, 0, ErrMagic}, {Noop, 4, 0x13, ErrVersion}, {Noop, 6, 0xd8, ErrMalformed},
		{Noop, 8, 47, ErrMalformed}, {Noop, 11, 0xff, ErrMalformed}, {Noop, 12, 1, ErrChecksum},
		{Noop, 22, 0xff, ErrMalformed},
		{PutAck, 68, 0, ErrMalformed}, {PutAck, 68, 3, ErrMalformed}, {PutAck, 71, 0xff, ErrMalformed},
		{Immediate, 72, 4, wire.ErrBadHeader}, {Immediate, 76, 4, ErrMalformed},
		{GetReq, 72, byte(wire.Put), ErrMalformed},
		{Immediate, 12, 1, nil}, // kernels get this sum wrong
		{ConnReq, 7, 0, ErrMalformed},
		{Noop, 16, 9, ErrStale}, {Noop, 24, 9, ErrStale}, {Noop, 32, 9, ErrStale}, {Noop, 40, 9, ErrStale},
	} {
		b := encoded(t, samples()[c.typ])
		b[c.offset] = c.value
		var m Msg
		err := m.Decode(b)
		if err == nil {
			err = m.CheckOnConn(local, peer)
		}
		if !errors.Is(err, c.want) {
			t.Errorf("%+v: got %v", c, err)
		}
	}
}

func TestRefusedBeforeSending(t *testing.T) {
	for _, m := range []Msg{
		{}, {Type: Noop, Src: Endpoint{NID: wire.AnyNID()}}, {Type: Noop, Dst: Endpoint{NID: wire.MustParseNID("::1@tcp")}},
		{Type: Immediate, Header: wire.Header{Type: wire.Put, PayloadLength: MaxImmediate + 1}},
		{Type: Immediate, Header: wire.Header{Type: wire.Put}, Payload: []byte{1}},
		{Type: PutReq, Header: wire.Header{Type: wire.Ack}},
		{Type: PutAck}, {Type: PutAck, Sink: Descriptor{Frags: make([]Fragment, MaxFragments+1)}},
	} {
		if _, err := m.Encode(make([]byte, 2*MaxMsgSize)); err == nil {
			t.Errorf("encoded %+v", m)
		}
	}
}

func TestEitherChecksumIsAccepted(t *testing.T) {
	if signed, unsigned := Checksums([]byte{0x91, 0x1b, 0xe9, 0x0b, 0x12, 0, 0xd0, 0}); signed != 0xffffcdbf || unsigned != 0x6f40 {
		t.Errorf("got %#x and %#x", signed, unsigned)
	}
	b := encoded(t, samples()[PutReq])
	signed, unsigned := Checksums(b)
	for _, sum := range []uint32{signed, unsigned} {
		binary.LittleEndian.PutUint32(b[checksumOffset:], sum)
		if err := new(Msg).Decode(b); err != nil {
			t.Error(err)
		}
	}
}

func TestReject(t *testing.T) {
	want := Reject{Version, RejectQueueDepth, 77, ConnParams{8, 257, 4096}, true}
	var got Reject
	if err := got.Decode(append([]byte("Eric"), want.Bytes()[4:]...)); err != nil || got != want {
		t.Errorf("got %+v, %v", got, err)
	}
	if err := got.Decode(make([]byte, 148)); !errors.Is(err, ErrMagic) {
		t.Errorf("empty private data: %v", err)
	}
}

func TestMessagesDoNotAllocate(t *testing.T) {
	b := make([]byte, MaxMsgSize)
	var got Msg
	for typ, m := range samples() {
		allocs := testing.AllocsPerRun(10, func() {
			if _, err := m.Encode(b); err != nil || got.Decode(b) != nil {
				t.Fatal("bad message")
			}
		})
		if allocs != 0 {
			t.Errorf("%s: %v allocations", typ, allocs)
		}
	}
}

func FuzzDecode(f *testing.F) {
	for _, m := range samples() {
		f.Add(encoded(f, m))
	}
	f.Add((&Reject{Why: RejectStale}).Bytes())
	f.Fuzz(func(t *testing.T, b []byte) {
		var m, again, cut Msg
		cutErr := cut.DecodeCut(b)
		if m.Decode(b) == nil {
			if err := errors.Join(cutErr, again.Decode(encoded(t, m))); err != nil || !reflect.DeepEqual(m, again) || !reflect.DeepEqual(m, cut) {
				t.Errorf("%+v reads back as %+v, %v", m, again, err)
			}
		}
		var r, rAgain Reject
		if r.Decode(b) == nil && r.Version != 0 && (rAgain.Decode(r.Bytes()) != nil || rAgain != r) {
			t.Errorf("%+v reads back as %+v", r, rAgain)
		}
	})
}
