package wire

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"testing"
)

const (
	mixedPing = `676e6970 7e000000 39300000 02000000
		0000000000000900 05000000 48000000
		0100000a00000200 cefaadde 00000000
		dec0aa15 0c020000fd000000000000000000000000000001`
	mixedPingBigEndian = `70696e67 0000007e 00003039 00000002
		0009000000000000 00000005 00000048
		000200000a000001 deadface 00000000
		15aac0de 0c020000fd000000000000000000000000000001`
)

func mixedPingInfo() PingInfo {
	return PingInfo{0x7e, LustrePID, 5, []PingNI{{MustParseNID("fd00::1@tcp"), StatusUp}, {MustParseNID("10.0.0.1@tcp"), StatusDown}}}
}

func TestPingInfoLayout(t *testing.T) {
	for _, text := range []string{mixedPing, mixedPingBigEndian, mixedPing + "ffffffff"} {
		if got, err := ParsePingInfo(unhex(text)); err != nil || !reflect.DeepEqual(got, mixedPingInfo()) {
			t.Errorf("got %+v, %v", got, err)
		}
	}
	p := mixedPingInfo()
	p.Features = 0x1c | FeatureMetadata
	if got, err := p.AppendBinary([]byte{1}); err != nil || !slices.Equal(got, unhex("01"+mixedPing)) {
		t.Errorf("got %x, %v", got, err)
	}
}

func TestCutPingInfoSaysWhatItNeeds(t *testing.T) {
	whole := unhex(mixedPing)
	for size := range whole {
		_, err := ParsePingInfo(whole[:size])
		short, ok := errors.AsType[*ShortPingError](err)
		if !ok || short.Need <= size || size >= 32 && short.Need != len(whole) {
			t.Errorf("cut to %d bytes: %v", size, err)
		}
	}
}

func TestBadPingInfo(t *testing.T) {
	for _, c := range []struct {
		offset int
		value  byte
		words  string
	}{
		{0, 0, "magic"}, {4, 0x7c, "status"}, {12, 0, "0 interfaces"}, {13, 16, "interfaces, not 1 to 4097"},
		{22, 2, "not 0@lo"}, {28, 47, "size of 47"}, {31, 1, "size of"}, {28, 70, "runs past"}, {52, 16, "runs past"},
	} {
		b := unhex(mixedPing)
		b[c.offset] = c.value
		_, err := ParsePingInfo(b)
		wantError(t, fmt.Sprint(c), err, c.words)
	}
}

func TestPingInfoLimits(t *testing.T) {
	var p PingInfo
	for _, nid := range must(MustParseNIDList("fd00::/115@tcp").Expand(1 << 13))[:MaxPingEntries] {
		p.NIs = append(p.NIs, PingNI{nid, StatusUp})
	}
	_, err := p.AppendBinary(nil)
	wantError(t, "too many", err, "at most 4096")
	p.NIs = p.NIs[1:]
	b := must(p.AppendBinary(nil))
	if got, err := ParsePingInfo(b); err != nil || len(b) != MaxPingInfoSize || !slices.Equal(got.NIs, p.NIs) {
		t.Errorf("the largest ping info has %d bytes and gives %v", len(b), err)
	}
	for _, nid := range []NID{{}, AnyNID(), LoopbackNID()} {
		_, err := (&PingInfo{NIs: []PingNI{{NID: nid}}}).AppendBinary(nil)
		wantError(t, nid.String(), err, "cannot list")
	}
}

func FuzzPingInfo(f *testing.F) {
	f.Add(unhex(mixedPing))
	f.Add(unhex(mixedPingBigEndian))
	f.Fuzz(func(t *testing.T, b []byte) {
		p, err := ParsePingInfo(b)
		if short, ok := errors.AsType[*ShortPingError](err); ok && (short.Need <= len(b) || short.Need > MaxPingInfoSize) {
			t.Errorf("%d bytes need %d", len(b), short.Need)
		}
		if err != nil {
			return
		}
		byNID := func(a, b PingNI) int { return a.NID.Compare(b.NID) }
		again := must(ParsePingInfo(must(p.AppendBinary(nil))))
		if len(p.NIs) > 0 && again.NIs[0] != p.NIs[0] ||
			!slices.Equal(slices.SortedStableFunc(slices.Values(p.NIs), byNID), slices.SortedStableFunc(slices.Values(again.NIs), byNID)) {
			t.Errorf("%+v reads back as %+v", p, again)
		}
	})
}
