package wire

import (
	"fmt"
	"strings"
	"testing"
)

func TestNIDListExpand(t *testing.T) {
	for in, want := range map[string]string{
		"":                               "[]",
		"10.0.0.1":                       "[10.0.0.1@tcp]",
		"10.0.[1,3].[8-12/4]@O2IB1":      "[10.0.1.8@o2ib1 10.0.1.12@o2ib1 10.0.3.8@o2ib1 10.0.3.12@o2ib1]",
		"10.0.0.[2, 1 - 2] @ tcp, 0@lo":  "[10.0.0.2@tcp 10.0.0.1@tcp 0@lo]",
		"10.0.0.3/31@tcp fd00::/127@tcp": "[10.0.0.2@tcp 10.0.0.3@tcp fd00::@tcp fd00::1@tcp]",
		"255.255.255.254/31":             "[255.255.255.254@tcp 255.255.255.255@tcp]",
		"[0xfffffffe-0xffffffff]@gni":    "[4294967294@gni 4294967295@gni]",
	} {
		list, err := ParseNIDList(in)
		if err != nil {
			t.Error(err)
			continue
		}
		if got, err := list.Expand(4); err != nil || fmt.Sprint(got) != want || list.IsEmpty() != (in == "") {
			t.Errorf("%q: got %v, %v; want %s", in, got, err, want)
		}
	}
	for in, words := range map[string]string{"10.0.0.[1-5]@tcp": "has 5 NIDs", "*@tcp": "4294967296", "::/1@tcp": "limit of 4"} {
		_, err := MustParseNIDList(in).Expand(4)
		wantError(t, in, err, words)
	}
}

func TestRangeErrors(t *testing.T) {
	for in, words := range map[string]string{
		"10.0.0.1-5@tcp":     "needs brackets",
		"10.0.0.[5-1]@tcp":   "backwards",
		"10.0.0.[1-5/0]@tcp": "step of 0",
		"10.0.0.[1-256]@tcp": "0 to 255",
		"10.0.0.[1 2]@tcp":   "not a number",
		"10.0.0.[]@tcp":      "not a number",
		"10.0.0.[1-5@tcp":    "closing ]",
		"10.0.0.010@tcp":     "octal",
		"10.0.*@tcp":         "four parts",
		"oss1@tcp":           "host name",
		"10.0.0.0/33@tcp":    "1 to 32",
		"fd00::[1-2]@tcp":    "no brackets",
		"fd00::/64@gip":      "IPv4 addresses only",
		"*@tpc":              "unknown network type",
	} {
		_, err := ParseNIDList(in)
		wantError(t, in, err, words)
		_, err = ParsePattern(in)
		wantError(t, in, err, words)
	}
	for in, words := range map[string]string{"": "give one", "tcp o2ib": "give one", "10.0.0.*": "network is missing", "tcp[1-70000]": "0 to 65535"} {
		_, err := ParsePattern(in)
		wantError(t, in, err, words)
	}
}

func TestMatching(t *testing.T) {
	nids := strings.Fields("10.0.0.1@tcp 10.0.1.2@tcp 10.0.0.1@tcp2 10.0.0.1@o2ib2 a00:1::@tcp")
	for _, c := range []struct{ pattern, nidMatches, netMatches string }{
		{"*", "11111", "11111"},
		{"tcp", "11001", "11001"},
		{"TCP*", "11101", "11101"},
		{"o2ib[1-3]", "00010", "00010"},
		{"*@tcp", "11001", "11001"},
		{"*.*.*.*@tcp", "11000", "11001"},
		{"10.0.0.[1-9/2]@tcp[0,2]", "10100", "11101"},
		{"10.0.1.0/24@tcp", "01000", "11001"},
		{"a00::/16@tcp", "00001", "11001"},
	} {
		p := MustParsePattern(c.pattern)
		list, listErr := ParseNIDList(c.pattern)
		for i, s := range nids {
			n, want := MustParseNID(s), c.nidMatches[i] == '1'
			if p.MatchNID(n) != want || p.matchNet(n.Net()) != (c.netMatches[i] == '1') || listErr == nil && list.Contains(n) != want {
				t.Errorf("%s judges %s wrongly", p, n)
			}
			if (Pattern{}).MatchNID(n) || (NIDList{}).Contains(n) {
				t.Errorf("a zero value matches %s", n)
			}
		}
		if want := c.pattern != "*" && !strings.Contains(c.pattern, "@"); p.NetOnly() != want {
			t.Errorf("%s: NetOnly is %v", p, !want)
		}
	}
}

func FuzzRanges(f *testing.F) {
	for _, s := range []string{"10.0.[1-3,7].*@tcp 0@lo", "fd00::/120@tcp", "[2-64/2]@gni", "o2ib[1-3]", "*@tcp*"} {
		f.Add(s)
	}
	f.Fuzz(func(t *testing.T, s string) {
		if p, err := ParsePattern(s); err == nil && MustParsePattern(p.String()).String() != p.String() {
			t.Errorf("pattern %q does not read back", s)
		}
		list, err := ParseNIDList(s)
		if err != nil {
			return
		}
		again := MustParseNIDList(list.String())
		nids, _ := list.Expand(1000)
		for _, n := range nids {
			if !again.Contains(n) {
				t.Fatalf("%q expands to %s, which it does not contain", s, n)
			}
		}
	})
}
