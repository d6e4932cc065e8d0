package wire

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/cespare/xxhash/v2"
)

// wantError checks that err is one line that holds each of the given words.
func wantError(t *testing.T, input string, err error, words string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), words) || strings.Contains(err.Error(), "\n") {
		t.Errorf("%q: got error %v, want one line with %q", input, err, words)
	}
}

func TestParseNID(t *testing.T) {
	for _, c := range []struct{ in, text, bytes string }{
		{"192.168.1.10@tcp", "192.168.1.10@tcp", "00020000c0a8010a"},
		{"192.168.1.10", "192.168.1.10@tcp", "00020000c0a8010a"},
		{" 192.168.1.10 @ TCP0\r\n", "192.168.1.10@tcp", "00020000c0a8010a"},
		{"::ffff:192.168.1.10@tcp", "192.168.1.10@tcp", "00020000c0a8010a"},
		{"10.0.0.1@O2IB65535", "10.0.0.1@o2ib65535", "0005ffff0a000001"},
		{"FD00::1@tcp1", "fd00::1@tcp1", "0c020001fd000000000000000000000000000001"},
		{"0x10@gni2", "16@gni2", "000d000200000010"},
		{"7@bxi3f1", "7@bxi3f1", "0013000100000007"},
		{"127.0.0.1@lo", "0@lo", "00090000"},
	} {
		n, err := ParseNID(c.in)
		if err != nil {
			t.Error(err)
			continue
		}
		want := c.bytes + strings.Repeat("0", 40-len(c.bytes))
		if got := fmt.Sprintf("%x", n.Bytes()); n.String() != c.text || got != want || !n.IsValid() {
			t.Errorf("%q: got %s %s, want %s %s", c.in, n, got, c.text, want)
		}
		if v, fits := n.Uint64(); fits == n.IsLarge() || fits && (fmt.Sprintf("%016x", v) != want[:16] || NIDFromUint64(v) != n) {
			t.Errorf("%s: Uint64 gives %#x, %v", n, v, fits)
		}
		if NIDFromBytes(n.Bytes()) != n || n.Addr().IsValid() && NIDFromAddr(n.Net(), n.Addr()) != n {
			t.Errorf("%s changes on its way through bytes or an address", n)
		}
	}
}

func TestParseNIDErrors(t *testing.T) {
	for in, words := range map[string]string{
		"":                       "address is missing",
		"@tcp":                   "address is missing",
		"10.0.0.1@":              "network name is missing",
		"10.0.0.1@tpc":           `unknown network type "tpc"`,
		"10.0.0.1@02ib":          "write tcp or o2ib",
		"10.0.0.1@tcp65536":      "0 to 65535",
		"10.0.0.1@tcp-1":         "0 to 65535",
		"10.0.0.1@tcp,1.1.1.1@x": "more than one @",
		"10.0.0@tcp":             "four numbers",
		"10.0.0.256@tcp":         "four numbers",
		"10.0.0.010@tcp":         "no leading zeros",
		"10.0.0.1:988@tcp":       "no port; write 10.0.0.1@tcp",
		"10.0.0.[1-2]@tcp":       "range or list",
		"*":                      "range or list",
		"oss1@tcp":               "not a host name",
		"[fd00::1]@tcp":          "no brackets",
		"fe80::1%eth0@tcp":       "no IPv6 zone",
		"fd00::1@gip":            "IPv4 addresses only",
		"0@lo1":                  "no number",
		"x@gni":                  "is a number",
		"010@gni":                "octal",
		"\x1b[2J\n@tcp":          `\x1b[2J\n`,
	} {
		_, err := ParseNID(in)
		wantError(t, in, err, words)
	}
}

func TestSpecialNIDs(t *testing.T) {
	junkTail := NIDFromBytes([20]byte{1: 2, 19: 1})
	for _, c := range []struct {
		nid               NID
		text              string
		valid, any, large bool
	}{
		{NID{}, "invalid NID", false, false, false},
		{NIDFromAddr(0, netip.IPv6Loopback()), "invalid NID", false, false, false},
		{NIDFromUint64(1<<64 - 1), "<?>", true, true, false},
		{NIDFromBytes([20]byte{1: 0xff}), "<?>", true, true, false},
		{NIDFromUint64(0x0009000000000000), "0@lo", true, false, false},
		{NIDFromUint64(0x00110003000000ab), "ab@<17:3>", true, false, false},
		{junkTail, "00000000000000000000000000000001@tcp", false, false, true},
	} {
		n := c.nid
		if n.String() != c.text || n.IsValid() != c.valid || n.IsAny() != c.any || n.IsLarge() != c.large || c.any != (n == AnyNID()) {
			t.Errorf("got %s valid=%v any=%v large=%v, want %+v", n, n.IsValid(), n.IsAny(), n.IsLarge(), c)
		}
	}
}

func TestCompareIsBytewise(t *testing.T) {
	var last NID
	for _, s := range strings.Fields("10.0.0.2@tcp 10.0.1.1@tcp 9.0.0.1@tcp1 1.0.0.1@o2ib fd00::1@tcp fd00::2@tcp fd00::1:0:0@tcp") {
		n := MustParseNID(s)
		if last.Compare(n) != -1 || n.Compare(last) != 1 || n.Compare(MustParseNID(s)) != 0 {
			t.Errorf("%s does not sort before %s", last, n)
		}
		last = n
	}
}

func TestHashIsXXHash(t *testing.T) {
	large := MustParseNID("fd00::1@tcp")
	raw := large.Bytes()
	if large.Hash() != xxhash.Sum64(raw[:]) || MustParseNID("192.168.1.10@tcp").Hash() != xxhash.Sum64String("\x0a\x01\xa8\xc0\x00\x00\x02\x00") {
		t.Error("Hash is not the xxhash of the wire form")
	}
}

func TestTextMarshalling(t *testing.T) {
	type doc struct {
		NIDs     []NID
		Nets     []Net
		List     NIDList
		Patterns []Pattern
	}
	const text = `{"NIDs":["","10.0.0.1@tcp","fd00::1@tcp2","\u003c?\u003e","ab@\u003c17:3\u003e"],"Nets":["","o2ib1","\u003c17:3\u003e"],"List":"10.0.0.[1-2]@tcp *@o2ib","Patterns":["","tcp*"]}`
	var d doc
	if err := json.Unmarshal([]byte(text), &d); err != nil {
		t.Fatal(err)
	}
	if got, err := json.Marshal(d); err != nil || string(got) != text {
		t.Errorf("got %s, %v", got, err)
	}
	kept := LoopbackNID()
	if err := kept.UnmarshalText([]byte("bad")); err == nil || kept != LoopbackNID() {
		t.Errorf("bad text gave %v and left %s", err, kept)
	}
}

func TestParseProcessID(t *testing.T) {
	for in, want := range map[string]string{
		"10.0.0.1@tcp":              "12345-10.0.0.1@tcp",
		"7-10.0.0.1@tcp":            "7-10.0.0.1@tcp",
		"u40000-fd00::1@tcp":        "U40000-fd00::1@tcp",
		"LNET_PID_ANY-10.0.0.1@tcp": "LNET_PID_ANY-10.0.0.1@tcp",
		"*-*":                       "LNET_PID_ANY-<?>",
	} {
		if id, err := ParseProcessID(in); err != nil || id.String() != want {
			t.Errorf("%q: got %v, %v; want %s", in, id, err, want)
		}
	}
	for in, words := range map[string]string{"x-10.0.0.1@tcp": "not a PID", "oss-1@tcp": "host name"} {
		_, err := ParseProcessID(in)
		wantError(t, in, err, words)
	}
}

func TestParseMountNIDs(t *testing.T) {
	for in, want := range map[string]string{
		"10.0.0.1@tcp,10.1.0.1@o2ib:10.0.0.2@tcp:/fs/sub": "[[10.0.0.1@tcp 10.1.0.1@o2ib] [10.0.0.2@tcp]]",
		"10.0.0.1:10.0.0.2@tcp1":                          "[[10.0.0.1@tcp] [10.0.0.2@tcp1]]",
		"fd00::1@tcp,10.0.0.1:fd00::2@tcp1:/fs":           "[[fd00::1@tcp 10.0.0.1@tcp] [fd00::2@tcp1]]",
	} {
		if got, err := ParseMountNIDs(in); err != nil || fmt.Sprint(got) != want {
			t.Errorf("%q: got %v, %v; want %s", in, got, err, want)
		}
	}
	_, err := ParseMountNIDs("10.0.0.1@tcp,")
	wantError(t, "trailing comma", err, "address is missing")
}

func FuzzParseNID(f *testing.F) {
	for _, s := range []string{"10.0.0.1@tcp1", "U7-fd00::1@tcp", "0x7@gni", "0@lo", "1.1.1.1@o2ib,::1@tcp:2.2.2.2:/fs"} {
		f.Add(s)
	}
	f.Fuzz(func(t *testing.T, s string) {
		if n, err := ParseNID(s); err == nil && (!n.IsValid() || MustParseNID(n.String()) != n) {
			t.Errorf("%q gives %s, which does not read back", s, n)
		}
		if id, err := ParseProcessID(s); err == nil && id.NID.IsValid() {
			if again, err := ParseProcessID(id.String()); err != nil || again != id {
				t.Errorf("%q gives %s, which reads back as %s, %v", s, id, again, err)
			}
		}
		if nodes, err := ParseMountNIDs(s); err == nil && len(nodes[len(nodes)-1]) == 0 {
			t.Errorf("%q gives a node without NIDs", s)
		}
	})
}

func BenchmarkHash(b *testing.B) {
	n := MustParseNID("10.0.0.1@tcp")
	for b.Loop() {
		n.Hash()
	}
}

func TestIPv6NIDParsesBackOnEveryIPNetwork(t *testing.T) {
	for _, net := range []NetType{TCP, O2IB, EFA, GIP} {
		nid := NIDFromAddr(MakeNet(net, 1), netip.MustParseAddr("fd00::1"))
		var back NID
		if err := back.UnmarshalText([]byte(nid.String())); err != nil || back != nid {
			t.Errorf("%v reads back as %v, %v", nid, back, err)
		}
	}
}
