package srpc

import (
	"bytes"
	"encoding/binary"
	"slices"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/capturetest"
	"github.com/lnetgo/lnetgo/wire"
)

// kernelMessages returns the selftest messages that two kernels exchanged.
func kernelMessages(t testing.TB) (messages [][]byte) {
	start := binary.LittleEndian.AppendUint32(nil, magic)
	for _, stream := range capturetest.Streams(t, "tcp-selftest-2.17.pcap") {
		for rest := stream.Data; bytes.Contains(rest, start); rest = rest[Size:] {
			rest = rest[bytes.Index(rest, start):]
			messages = append(messages, rest[:Size])
		}
	}
	return messages
}

func TestKernelMessagesEncodeBackToTheSameBytes(t *testing.T) {
	seen := map[Service]int{}
	for _, raw := range kernelMessages(t) {
		var m Message
		if err := m.Decode(raw); err != nil {
			t.Fatal(err)
		}
		seen[m.Service]++
		var again [Size]byte
		m.Encode(&again)
		// A kernel leaves whatever it held before in the padding.
		if used := len(bytes.TrimRight(again[:], "\x00")); !bytes.Equal(again[:used], raw[:used]) {
			t.Errorf("%+v encodes as\n%x, but the kernel sent\n%x", m, again, raw)
		}
		switch {
		case m.Service == Ping && m.Magic != PingMagic,
			m.Service == BRW && !m.Reply && m.Length != map[uint32]uint32{Write: 65536, Read: 4096}[m.Operation],
			m.Service == Test && !m.Reply && (m.Tested != BRW && m.Tested != Ping || m.IsClient),
			m.Service == MakeSession && m.Reply && m.Timeout != 100:
			t.Errorf("misread: %+v", m)
		}
	}
	for _, s := range []Service{MakeSession, RemoveSession, Test, QueryStat, BRW, Ping} {
		if seen[s] < 2 {
			t.Errorf("service %d was seen %d times", s, seen[s])
		}
	}
}

func TestUnalignedFieldsAndByteOrder(t *testing.T) {
	want := Message{
		Service: Test, Version: Version, Features: FeatureBulkLength, Tested: BRW, Loop: 7, Concurrency: 8,
		IsClient: true, Destinations: 3, Operation: Write, Check: CheckFull, Length: 1 << 20,
	}
	var b [Size]byte
	want.Encode(&b)
	body, le := b[bodyOffset:], binary.LittleEndian
	if le.Uint32(body[54:]) != 3 || le.Uint16(body[58:]) != Write || le.Uint16(body[60:]) != CheckFull || le.Uint32(body[62:]) != 1<<20 {
		t.Fatalf("wrong layout: %x", body)
	}
	for _, field := range [][2]int{{0, 4}, {4, 4}, {8, 4}, {20, 4}, {64, 4}, {68, 4}, {72, 4}, {78, 4}, {82, 2}, {84, 2}, {86, 4}} {
		slices.Reverse(b[field[0]:][:field[1]])
	}
	var got Message
	want.BigEndian = true
	if err := got.Decode(b[:]); err != nil || got != want {
		t.Errorf("got %+v, %v\nwant %+v", got, err, want)
	}
}

func TestVerify(t *testing.T) {
	for _, c := range []struct {
		check        uint32
		spoil, found int
	}{{CheckFull, 4100, 4096}, {CheckSimple, 4100, -1}, {CheckSimple, 8191, 8184}, {CheckSimple, 0, 0}, {CheckNone, 0, -1}} {
		b := make([]byte, 8192)
		Fill(b)
		b[c.spoil]++
		if got := Verify(b, c.check, false); got != c.found {
			t.Errorf("%+v: found %d", c, got)
		}
	}
	b := make([]byte, 64)
	Fill(b)
	if !bytes.HasPrefix(b, []byte{0xb3, 0xee, 0xb2, 0xee, 0xb1, 0xee, 0xb0, 0xee}) || Verify(b, CheckFull, false) != -1 {
		t.Errorf("wrong pattern: %x", b)
	}
	if Verify(b, CheckFull, false) != 0 {
		t.Error("stale data passed a second time")
	}
}

func FuzzMessage(f *testing.F) {
	for _, raw := range kernelMessages(f) {
		f.Add(raw)
	}
	f.Fuzz(func(t *testing.T, raw []byte) {
		var first, second Message
		if first.Decode(raw) != nil {
			return
		}
		var again [Size]byte
		first.Encode(&again)
		first.Version, first.BigEndian = Version, false
		if err := second.Decode(again[:]); err != nil || first != second {
			t.Errorf("%+v became %+v, %v", first, second, err)
		}
	})
}

func FuzzDestinations(f *testing.F) {
	f.Add(AppendDestination(nil, wire.ProcessID{NID: wire.MustParseNID("192.0.2.1@tcp"), PID: wire.LustrePID}))
	f.Fuzz(func(t *testing.T, raw []byte) {
		ids, err := ParseDestinations(raw, false)
		var again []byte
		for _, id := range ids {
			again = AppendDestination(again, id)
		}
		if second, _ := ParseDestinations(again, false); err == nil && (len(ids) != len(raw)/DestinationSize || !slices.Equal(ids, second)) {
			t.Errorf("%v became %v", ids, second)
		}
	})
}
