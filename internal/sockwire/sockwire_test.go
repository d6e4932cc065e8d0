package sockwire

import (
	"bytes"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/lnetgo/lnetgo/wire"
)

var (
	nid      = wire.MustParseNID("192.0.2.1@tcp")
	largeNID = wire.MustParseNID("fd00::1@tcp")
	put      = Frame{FrameLNet, 7, [2]uint64{2, 3}, wire.Header{Type: wire.Put, Src: nid, Dst: nid, PayloadLength: 9}}
)

func encoded(t testing.TB, m interface{ AppendBinary([]byte) ([]byte, error) }) []byte {
	t.Helper()
	b, err := m.AppendBinary(nil)
	if err != nil {
		t.Fatal(err)
	}
	return b
}

func TestEveryVersionAndByteOrder(t *testing.T) {
	for _, format := range []Format{{V2, false}, {V2, true}, {V3, false}, {V3, true}, {V4, false}, {V4, true}} {
		request, src := NewRequest(nid), nid
		if format.Version == V4 {
			request, src = NewRequest(largeNID), largeNID
		}
		request.BigEndian = format.BigEndian
		hello := Hello{format.Version, src, nid, 1, 2, 3, 4, ConnBulkIn, format.BigEndian}
		var frameBytes [MaxHeaderSize]byte
		n, err := format.Encode(frameBytes[:], &put)
		if err != nil || (frameBytes[3] == 0xc1) != format.BigEndian {
			t.Fatalf("%v: encoded %x, %v", format, frameBytes, err)
		}
		r := bytes.NewBuffer(slices.Concat(encoded(t, &request), encoded(t, &hello), frameBytes[:n]))
		gotRequest, requestErr := ReadRequest(iotest.OneByteReader(r))
		gotHello, helloErr := ReadHello(r)
		var gotFrame Frame
		size, frameErr := gotHello.Format().Decode(r.Bytes(), &gotFrame)
		if err := errors.Join(requestErr, helloErr, frameErr); err != nil || gotRequest != request || gotHello != hello || gotFrame != put || size != r.Len() {
			t.Errorf("%v: got %+v, %+v, %+v, %v", format, gotRequest, gotHello, gotFrame, err)
		}
		for cut := range n {
			if _, err := format.Decode(frameBytes[:cut], &gotFrame); err != io.ErrUnexpectedEOF {
				t.Errorf("%v: a frame cut to %d bytes gives %v", format, cut, err)
			}
		}
	}
}

func TestBadHandshakes(t *testing.T) {
	hello := string(encoded(t, &Hello{Version: V3, Src: nid}))
	for in, want := range map[string]string{
		"":                                 "EOF",
		"\x00\x71\xce\xac":                 "unexpected EOF",
		"\x00\x71\xce\xac\x03\x00\x00\x00": "unsupported acceptor request version 3",
		hello:                              "unsupported acceptor request version 0",
		"\x1b[2J":                          `not an LNet acceptor request: it starts with "\x1b[2J"`,
	} {
		if _, err := ReadRequest(strings.NewReader(in)); fmt.Sprint(err) != want {
			t.Errorf("request %q: got %v, want %s", in, err, want)
		}
	}
	for in, want := range map[string]string{
		"SSH-":                              `not an LNet HELLO: it starts with "SSH-"`,
		"\xed\x0d\xbc\xee":                  "unsupported HELLO version 1",
		hello[:4] + "\x05\x00\x00\x00":      "unsupported HELLO version 5",
		hello[:52] + "\x11\x00\x00\x00":     "bad HELLO: 17 addresses follow, over the limit of 16",
		hello[:52] + "\x02\x00\x00\x00abcd": "unexpected EOF",
		hello[:52] + "\x01\x00\x00\x00abcd": "<nil>",
		hello[:14] + "\xff" + hello[15:]:    "bad HELLO: its source 0-<?> has a wildcard",
	} {
		if _, err := ReadHello(strings.NewReader(in)); fmt.Sprint(err) != want {
			t.Errorf("HELLO %q: got %v, want %s", in, err, want)
		}
	}
}

func TestRefusedBeforeSending(t *testing.T) {
	if _, err := (&Hello{Version: V3, Src: nid, SrcPID: wire.AnyPID}).AppendBinary(nil); !errors.Is(err, ErrBadHello) {
		t.Errorf("a wildcard PID: got %v", err)
	}
	_, helloErr := (&Hello{Version: V3, Src: nid, Dst: largeNID}).AppendBinary(nil)
	_, requestErr := (&Request{Version: 1, NID: largeNID}).AppendBinary(nil)
	_, frameErr := Format{Version: V3}.Encode(make([]byte, MaxHeaderSize), &Frame{Type: FrameLNet, Header: wire.Header{Dst: largeNID}})
	if helloErr != wire.ErrLargeNID || requestErr != wire.ErrLargeNID || frameErr != wire.ErrLargeNID {
		t.Errorf("a large NID: got %v, %v, %v", helloErr, requestErr, frameErr)
	}
}

func TestConnTypes(t *testing.T) {
	var got []ConnType
	for typ := range ConnType(5) {
		got = append(got, typ.Invert())
	}
	if fmt.Sprint(got) != "[ANY CONTROL BULK_OUT BULK_IN NONE]" {
		t.Errorf("inverted: %v", got)
	}
	if v3, v4 := (Format{Version: V3}), (Format{Version: V4}); v3.IsBulk(927) || !v3.IsBulk(928) || v4.IsBulk(903) || !v4.IsBulk(904) {
		t.Error("bulk starts at the wrong size")
	}
}

func TestCookies(t *testing.T) {
	for _, c := range []struct {
		typ           FrameType
		a, b, request uint64
		acks          Acks
		keepalive     bool
	}{
		{FrameLNet, 5, 0, 5, Acks{}, false},
		{FrameLNet, 5, 9, 5, Acks{9, 9, false}, false},
		{FrameNoop, 0, 0, 0, Acks{}, false},
		{FrameNoop, 0, 1, 0, Acks{}, true},
		{FrameNoop, 0, 9, 0, Acks{9, 9, false}, false},
		{FrameNoop, 9, 9, 0, Acks{9, 9, false}, false},
		{FrameNoop, 9, 5, 0, Acks{5, 9, false}, false},
		{FrameNoop, 5, 9, 0, Acks{5, 9, true}, false},
	} {
		f := Frame{Type: c.typ, Cookies: [2]uint64{c.a, c.b}}
		if f.ZCRequest() != c.request || f.ZCAcks() != c.acks || f.IsKeepalive() != c.keepalive {
			t.Errorf("%+v: got %d, %+v, %v", c, f.ZCRequest(), f.ZCAcks(), f.IsKeepalive())
		}
	}
}

func TestChecksum(t *testing.T) {
	for version, want := range map[uint32]uint32{V3: 0x340bc6d9, V2: ^crc32.ChecksumIEEE([]byte("type\x00\x00\x00\x00rest123456789"))} {
		sum := Format{Version: version}.StartChecksum([]byte("typecsumrest"))
		sum.Add([]byte("1234"))
		sum.Add([]byte("56789"))
		if sum.Sum() != want {
			t.Errorf("version %d: got %#x, want %#x", version, sum.Sum(), want)
		}
	}
}

func TestFramesDoNotAllocate(t *testing.T) {
	allocs := testing.AllocsPerRun(100, func() {
		var b [MaxHeaderSize]byte
		var got Frame
		format := Format{Version: V3}
		_, encodeErr := format.Encode(b[:], &put)
		_, shortErr := format.Decode(b[:30], &got)
		if _, err := format.Decode(b[:], &got); err != nil || encodeErr != nil || shortErr == nil {
			t.Fatal(err, encodeErr, shortErr)
		}
	})
	if allocs != 0 {
		t.Errorf("%v allocations", allocs)
	}
}

func FuzzDecode(f *testing.F) {
	f.Add(encoded(f, &Request{Version: 2, NID: largeNID}), false)
	f.Add(encoded(f, &Hello{Version: V3, Src: nid}), false)
	frame := make([]byte, MaxHeaderSize)
	_, _ = Format{V4, false}.Encode(frame, &put)
	f.Add(frame, true)
	f.Fuzz(func(t *testing.T, b []byte, large bool) {
		if request, err := ReadRequest(bytes.NewReader(b)); err == nil {
			if again, err := ReadRequest(bytes.NewReader(encoded(t, &request))); err != nil || again != request {
				t.Errorf("%+v reads back as %+v, %v", request, again, err)
			}
		}
		if hello, err := ReadHello(bytes.NewReader(b)); err == nil {
			if again, err := ReadHello(bytes.NewReader(encoded(t, &hello))); err != nil || again != hello {
				t.Errorf("%+v reads back as %+v, %v", hello, again, err)
			}
		}
		format := Format{V3, len(b) > 0 && b[0] == 0}
		if large {
			format.Version = V4
		}
		var frame, again Frame
		if _, err := format.Decode(b, &frame); err == nil {
			var out [MaxHeaderSize]byte
			_, encodeErr := format.Encode(out[:], &frame)
			if _, err := format.Decode(out[:], &again); err != nil || encodeErr != nil || again != frame {
				t.Errorf("%+v reads back as %+v, %v, %v", frame, again, encodeErr, err)
			}
		}
	})
}
