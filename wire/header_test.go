package wire

import (
	"encoding/hex"
	"errors"
	"io"
	"strings"
	"testing"
)

func unhex(s string) []byte { return must(hex.DecodeString(strings.Join(strings.Fields(s), ""))) }

func sampleHeader(t MsgType) Header {
	h := Header{
		Dst: MustParseNID("192.168.1.10@tcp"), Src: MustParseNID("10.0.0.1@o2ib3"),
		DstPID: LustrePID, SrcPID: UserFlag | 1, Type: t, Handle: Handle{0xa1, 0xa2},
	}
	switch t {
	case Put:
		h.PayloadLength, h.MatchBits, h.HdrData, h.Portal, h.Offset = MTU, 0xb1, 0xb2, 0xb3, 0xb4
	case Get:
		h.MatchBits, h.Portal, h.Offset, h.Length = 0xb1, 0xb3, 0xb4, 0xb5
	case Ack:
		h.MatchBits, h.Length = 0xb1, 0xb5
	case Reply:
		h.PayloadLength = 1
	}
	return h
}

func TestHeaderLayout(t *testing.T) {
	const (
		nids      = "0a01a8c000000200 0100000a03000500"
		largeNIDs = "00020000c0a8010a000000000000000000000000 000500030a000001000000000000000000000000"
		pids      = "39300000 01000080"
		handle    = "a100000000000000 a200000000000000"
	)
	for typ, body := range map[MsgType]string{
		Ack:   "00000000 00000000" + handle + "b100000000000000 b5000000 00000000 0000000000000000",
		Put:   "01000000 00001000" + handle + "b100000000000000 b200000000000000 b3000000 b4000000",
		Get:   "02000000 00000000" + handle + "b100000000000000 b3000000 b4000000 b5000000 00000000",
		Reply: "03000000 01000000" + handle + "0000000000000000 0000000000000000 0000000000000000",
	} {
		want := sampleHeader(typ)
		small, large := unhex(strings.Repeat("ff", HeaderSize)), unhex(strings.Repeat("ff", LargeHeaderSize))
		want.EncodeLarge(large)
		if err := want.Encode(small); err != nil || string(small) != string(unhex(nids+pids+body)) || string(large) != string(unhex(largeNIDs+pids+body)) {
			t.Errorf("%s encodes as\n%x and\n%x, %v", typ, small, large, err)
		}
		fromSmall, fromLarge := sampleHeader(Put), sampleHeader(Get)
		if err := errors.Join(fromSmall.Decode(small), fromLarge.DecodeLarge(large)); err != nil || fromSmall != want || fromLarge != want {
			t.Errorf("%s decodes as\n%+v and\n%+v, %v", typ, fromSmall, fromLarge, err)
		}
	}
}

func TestHeaderErrors(t *testing.T) {
	var b [LargeHeaderSize]byte
	var got Header
	for _, h := range []Header{{Type: 4}, {Type: Ack, PayloadLength: 1}, {Type: Get, PayloadLength: 1}, {Type: Reply, PayloadLength: MTU + 1}} {
		h.EncodeLarge(b[:])
		if err := got.DecodeLarge(b[:]); !errors.Is(err, ErrBadHeader) {
			t.Errorf("%+v: got %v", h, err)
		}
	}
	if got.Decode(b[:HeaderSize-1]) != io.ErrUnexpectedEOF || got.DecodeLarge(b[:LargeHeaderSize-1]) != io.ErrUnexpectedEOF {
		t.Error("a short header is not io.ErrUnexpectedEOF")
	}
	if err := (&Header{Src: MustParseNID("fd00::1@tcp")}).Encode(b[:]); err != ErrLargeNID {
		t.Errorf("a large NID in the 64-bit form: got %v", err)
	}
	if !NoHandle().IsNone() || (Handle{}).IsNone() || (Handle{Interface: 1<<64 - 1}).IsNone() {
		t.Error("only a handle of all ones is none")
	}
}

func TestHotPathsDoNotAllocate(t *testing.T) {
	h, large := sampleHeader(Put), MustParseNID("fd00::1@tcp")
	list, pattern := MustParseNIDList("10.0.*.*@tcp fd00::/64@tcp"), MustParsePattern("192.168.[1-3].*@tcp*")
	allocs := testing.AllocsPerRun(100, func() {
		var b [LargeHeaderSize]byte
		ok := h.Encode(b[:]) == nil && h.Decode(b[:]) == nil
		h.EncodeLarge(b[:])
		ok = ok && h.DecodeLarge(b[:]) == nil && h.Dst.Hash() != large.Hash() && list.Contains(large) && pattern.MatchNID(h.Dst)
		if !ok {
			t.Fatal("wrong result")
		}
	})
	if allocs != 0 {
		t.Errorf("%v allocations", allocs)
	}
}

func FuzzHeader(f *testing.F) {
	for typ := range Reply + 1 {
		b, h := make([]byte, LargeHeaderSize), sampleHeader(typ)
		h.EncodeLarge(b)
		f.Add(b)
		small := make([]byte, HeaderSize)
		_ = h.Encode(small)
		f.Add(small)
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		var h, again Header
		var out [LargeHeaderSize]byte
		if h.Decode(b) == nil && (h.Encode(out[:]) != nil || again.Decode(out[:]) != nil || again != h) {
			t.Errorf("%+v reads back as %+v", h, again)
		}
		if h.DecodeLarge(b) == nil {
			if h.EncodeLarge(out[:]); again.DecodeLarge(out[:]) != nil || again != h {
				t.Errorf("%+v reads back as %+v", h, again)
			}
		}
	})
}

func BenchmarkHeader(b *testing.B) {
	h := sampleHeader(Put)
	var buf [HeaderSize]byte
	for b.Loop() {
		if h.Encode(buf[:]) != nil || h.Decode(buf[:]) != nil {
			b.Fatal("bad header")
		}
	}
}
