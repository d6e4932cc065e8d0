package config

import (
	"bytes"
	"encoding/json"
	"flag"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"unicode/utf16"
)

var update = flag.Bool("update", false, "rewrite testdata/lnetctl/*.expect")

// sampleHost is the host of testdata/samples/README.md.
var sampleHost = Host{
	{"lo", []netip.Prefix{netip.MustParsePrefix("127.0.0.1/8")}},
	{"eth0", []netip.Prefix{netip.MustParsePrefix("fe80::1/64"), netip.MustParsePrefix("192.0.2.10/24")}},
	{"eth1", []netip.Prefix{netip.MustParsePrefix("198.51.100.10/24")}},
}

func readText(text string) (*Settings, error) { return Read("f", strings.NewReader(text), sampleHost) }

func mustRead(t testing.TB, text string) *Settings {
	t.Helper()
	s, err := readText(text)
	if err != nil {
		t.Fatalf("%v in\n%s", err, text)
	}
	return s
}

// samples returns the contents of every sample, by path.
func samples(t testing.TB) map[string]string {
	yamls, _ := filepath.Glob("testdata/*/*.yaml")
	confs, _ := filepath.Glob("testdata/*/*.conf")
	texts := map[string]string{}
	for _, path := range append(yamls, confs...) {
		text, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		texts[path] = string(text)
	}
	if len(texts) < 28 {
		t.Fatalf("only %d samples", len(texts))
	}
	return texts
}

// meaning writes s in the form of the .expect files.
func meaning(s *Settings) string {
	var lines []string
	add := func(format string, args ...any) { lines = append(lines, fmt.Sprintf(format+"\n", args...)) }
	for _, ni := range s.NIs {
		add("net %s %s", ni.Net, ni.Interface)
		for name, v := range ni.Tunables {
			add("tunable %s %s %d", ni.Net, name, v)
		}
	}
	for _, p := range s.Peers {
		add("peer %s %s", p.NIDs[0], strings.ReplaceAll(strings.Trim(fmt.Sprint(p.NIDs), "[]"), " ", ","))
	}
	for _, r := range s.Routes {
		if r.Hops == 0 {
			r.Hops = -1
		}
		add("route %s %s hop=%d priority=%d", r.Net, r.Gateway, r.Hops, r.Priority)
	}
	for i, r := range s.Policies {
		add("udsp %d src=%s dst=%s rte=%s priority=%d", i, r.Src, r.Dst, r.Router, r.Priority)
	}
	for name, v := range s.Global {
		add("set %s %d", name, v)
	}
	if port, ok := s.Options["lnet.accept_port"]; ok {
		add("set accept_port %s", port)
	}
	slices.Sort(lines)
	return strings.Join(slices.Compact(lines), "")
}

func TestSamples(t *testing.T) {
	for path := range samples(t) {
		s, err := Load(path, sampleHost)
		if err != nil {
			t.Error(err)
			continue
		}
		if *update && strings.Contains(path, "lnetctl") {
			if err := os.WriteFile(path+".expect", []byte(meaning(s)), 0o644); err != nil {
				t.Fatal(err)
			}
		}
		if want, err := os.ReadFile(path + ".expect"); err != nil || meaning(s) != string(want) {
			t.Errorf("%s means\n%swant\n%s%v", path, meaning(s), want, err)
		}
		for _, w := range s.Warnings {
			if strings.Contains(w.Text, "no such key") {
				t.Errorf("a real key is unknown: %s", w)
			}
		}
	}
}

func TestWhatIsWrittenReadsBack(t *testing.T) {
	texts := samples(t)
	texts["udsp"] = udspSample
	texts["udsp with priority 0"] = udspSample + "    - {idx: 1, dst: tcp, priority: 0}\n"
	for path, text := range texts {
		s := mustRead(t, text)
		asJSON, err := json.MarshalIndent(s, "", "\t")
		if err != nil {
			t.Fatal(err)
		}
		if again := mustRead(t, string(asJSON)); !bytes.Equal(again.YAML(), s.YAML()) {
			t.Errorf("%s reads back from JSON as\n%s\nnot\n%s", path, again.YAML(), s.YAML())
		}
		if again := mustRead(t, string(s.YAML())); !bytes.Equal(again.YAML(), s.YAML()) || meaning(again) != meaning(s) {
			t.Errorf("%s reads back as\n%s\nnot\n%s", path, again.YAML(), s.YAML())
		}
	}
}

func TestLayoutIsThatOfLnetctl(t *testing.T) {
	text := samples(t)["testdata/lnetctl/export-backup-2.15.yaml"]
	s, err := Read("f", strings.NewReader(text), nil)
	if err != nil {
		t.Fatal(err)
	}
	want := regexp.MustCompile(`(?m)^( +CPT|      health_sensitivity| +lnd_timeout):.*\n`).ReplaceAllString(text, "")
	want = regexp.MustCompile(`(?s)(route:.*)(peer:.*)global:`).ReplaceAllString(want, "${2}${1}global:")
	if got := string(s.YAML()); got != want {
		t.Errorf("got\n%s\nwant\n%s", got, want)
	}
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	replace := func(pattern, with string) func(string) string {
		return func(s string) string { return regexp.MustCompile(pattern).ReplaceAllString(s, with) }
	}
	upper := func(pattern string) func(string) string {
		return func(s string) string { return regexp.MustCompile(pattern).ReplaceAllStringFunc(s, strings.ToUpper) }
	}
	habits := map[string]func(string) string{
		"CRLF":                replace(`\n`, "\r\n"),
		"CR":                  replace(`\n`, "\r"),
		"byte order mark":     replace(`^`, "\ufeff"),
		"no final newline":    replace(`\n$`, ""),
		"trailing space":      replace(`\n`, " \t\n"),
		"tabs after colons":   replace(`: `, ":\t"),
		"no-break spaces":     replace(` `, "\u00a0"),
		"comments":            replace(`([^\\])\n`, "$1 # note\n\t# caf\xe9\n\n"),
		"upper-case booleans": upper(`(?i)true|false`),
		"mixed-case booleans": replace(`(?i)true`, "tRuE"),
		"upper-case nets":     upper(`(@|net type: |net: |=\"?)(tcp|o2ib)`),
		"spaces in NIDs":      replace(`(?m)(nid|gateway): (\S+)@(\S+)$`, `$1: " $2 @ $3 "`),
		"written twice":       func(s string) string { return s + "\ufeff" + s },
		"UTF-16": func(s string) string {
			b := []byte{0xff, 0xfe}
			for _, unit := range utf16.Encode([]rune(s)) {
				b = append(b, byte(unit), byte(unit>>8))
			}
			return string(b)
		},
	}
	for path, text := range samples(t) {
		want := mustRead(t, text).YAML()
		for habit, apply := range habits {
			if got, err := readText(apply(text)); err != nil || !bytes.Equal(got.YAML(), want) {
				t.Errorf("%s with %s differs: %v", path, habit, err)
			}
		}
	}
}

func FuzzRead(f *testing.F) {
	for _, text := range samples(f) {
		if len(text) < 2000 {
			f.Add(text)
		}
	}
	f.Add(udspSample)
	f.Fuzz(func(t *testing.T, text string) {
		s, err := readText(text)
		if err != nil {
			if _, ok := err.(*Error); !ok || strings.ContainsAny(err.Error(), "\n\x1b") {
				t.Errorf("a bad error: %q", err)
			}
			return
		}
		asJSON, err := json.Marshal(s)
		if err != nil {
			t.Fatal(err)
		}
		if slices.ContainsFunc(s.NIs, func(ni NI) bool { return ni.Interface == "" }) {
			return // YAML cannot say "whichever interface comes first"
		}
		if again := mustRead(t, string(asJSON)); meaning(again) != meaning(s) {
			t.Errorf("reads back as\n%s\nnot\n%s", meaning(again), meaning(s))
		}
	})
}
