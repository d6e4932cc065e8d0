package config

import (
	"bytes"
	"debug/elf"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

var siteHost = func() (host Host) {
	for _, i := range [][2]string{{"eth0", "192.0.2.10/24"}, {"eth1", "198.51.100.10/24"}, {"ib0", "203.0.113.10/24"}} {
		host = append(host, Interface{i[0], []netip.Prefix{netip.MustParsePrefix(i[1])}})
	}
	return host
}()

// summary has the NIDs, the routes, whether it routes, and then a line for each warning.
func summary(s *Settings, err error) string {
	if err != nil {
		return err.Error()
	}
	var words []string
	for _, ni := range s.NIs {
		words = append(words, ni.NID.String())
	}
	for _, r := range s.Routes {
		words = append(words, fmt.Sprintf("%s=%s/%d/%d", r.Net, r.Gateway, r.Hops, r.Priority))
	}
	if s.Global["routing"] == 1 {
		words = append(words, "router")
	}
	text := strings.Join(words, " ")
	for _, w := range s.Warnings {
		text += "\n" + w.String()
	}
	return text
}

// wantLines checks that got has the first line of want, and a line that contains each other.
func wantLines(t *testing.T, got string, want []string) {
	t.Helper()
	lines := strings.Split(got, "\n")
	if len(lines) != len(want) || lines[0] != want[0] || !slices.EqualFunc(lines, want, strings.Contains) {
		t.Errorf("got\n%s\nwant\n%s", got, strings.Join(want, "\n"))
	}
}

func TestFilesMeanWhatTheyMeanToLustre(t *testing.T) {
	const rule = "\n  - {net-spec: %s, interfaces: {0: %s}, ip-range: {0: '%s'}}"
	rules := func(args ...any) string { return "ip2nets:" + fmt.Sprintf(strings.Repeat(rule, len(args)/3), args...) }
	const gateway = `options lnet networks="tcp(eth0),tcp4(eth1)" routes="tcp4 192.0.2.10@tcp; tcp 198.51.100.10@tcp4"`
	for text, want := range map[string][]string{
		gateway:                          {"192.0.2.10@tcp 198.51.100.10@tcp4 router"},
		gateway + " forwarding=disabled": {"192.0.2.10@tcp 198.51.100.10@tcp4"},
		`options lnet ip2nets="tcp(eth0) 192.*.*.*; o2ib(ib0) 203.*.*.*" routes="tcp7 192.0.2.[9-10]@tcp"`: {"192.0.2.10@tcp 203.0.113.10@o2ib tcp7=192.0.2.9@tcp/0/0 router"},

		"options lnet networks=tcp1(eth1),o2ib3":                      {"198.51.100.10@tcp1 203.0.113.10@o2ib3", "2.17 refuses to start"},
		"options lnet networks=o2ib\noptions ko2iblnd ipif_name=eth0": {"192.0.2.10@o2ib"},

		rules("tcp", "eth1", "198.51.100.[1-20]", "tcp", "eth0", "*.*.*.*"):                   {"198.51.100.10@tcp", "f:3: this rule is skipped"},
		rules("tcp", "eth1", "10.*.*.*", "tcp", "eth0", "*.*.*.*", "tcp1", "eth1", "*.*.*.*"): {"192.0.2.10@tcp 198.51.100.10@tcp1"},

		"o2ib4: { gateway: 192.0.2.[20-21]@tcp, hop: 1 }":                                             {"o2ib4=192.0.2.20@tcp/1/0 o2ib4=192.0.2.21@tcp/1/0"},
		"# routes\n\ntcp1:{gateway:192.0.2.[1,3]@tcp0 priority: 3} # a\ntcp2: {gateway: fd00::1@tcp}": {"tcp1=192.0.2.1@tcp/0/3 tcp1=192.0.2.3@tcp/0/3 tcp2=fd00::1@tcp/0/0"},
		"tcp1: { gateway: 192.0.2.1@tcp }\ntcp2: { gateway: 192.0.2.1@tcp, hops: 2 }":                 {`f:2: a route has no "hops"; write one as in "o2ib1: { gateway: 192.0.2.1@tcp, hop: 1, priority: 0 }"`},

		"options lnet networks=tcp(eth0) lnet_peer_discovery_disable=1":                                   {"192.0.2.10@tcp", `no option "lnet_peer_discovery_disable", so a kernel ignores it too; lnet_peer_discovery_disabled is likely meant`},
		"options lnet networks=tcp peer_credits=8 retry_count=1 lnet_discovery=0":                         {"192.0.2.10@tcp", "belongs to ksocklnd or ko2iblnd", "lnet_retry_count is likely", `no option "lnet_discovery"`},
		"options lnet networks=tcp accept_timeout=9\noptions ksoclnd credits=9\noptions ksocklnd nagle=1": {"192.0.2.10@tcp", "only tune a kernel, and are ignored: accept_timeout, nagle", "ksocklnd is likely meant"},
		"global: {discovery: 1, retry_cuont: 3}":                                                          {"", "retry_count is likely meant"},

		"net:\n- net type: kfi2\n  local NI(s):\n  - interfaces: {0: cxi1}\n    lnd tunables: {auth_key: 7, prov_major_version: 0}": {"invalid NID", "network kfi2 is ignored"},
		"net:\n- net type: efa\n  local NI(s):\n  - interfaces: {0: rdmap0}\n    lnd tunables: {nqps: 8}":                           {"invalid NID", "network efa is ignored"},
	} {
		wantLines(t, summary(Parse(siteHost, File{"f", text})), want)
	}
}

func TestFilesAreReadTogether(t *testing.T) {
	dir := t.TempDir()
	for name, text := range map[string]string{
		"0-lnet.yaml":    "net:\n- net type: tcp3\n  local NI(s):\n  - interfaces: {0: eth1}\nglobal: {retry_count: 5}",
		"a.conf":         "options lnet networks=tcp1(eth0) accept_port=6988 lnet_retry_count=1",
		"b.conf":         "\noptions lnet networks=tcp2(eth0)\noptions ksocklnd credits=77",
		"b.conf.rpmsave": "options lnet networks=tcp9(eth0)",
		"other.conf":     "options snd “whatever”",
		"routes.conf":    "o2ib: { gateway: 198.51.100.1@tcp3 }",
	} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	s, err := Load(dir, siteHost)
	wantLines(t, summary(s, err), []string{
		"192.0.2.10@tcp2 198.51.100.10@tcp3 o2ib=198.51.100.1@tcp3/0/0", "a.conf:1: accept_port is 6988", `b.conf:2: "networks" replaces its value on line 1 of ` + dir + "/a.conf",
	})
	if c, d, _ := s.NodeConfig(); c.RetryCount != 5 || d.TCP.Port != 6988 || c.Interfaces[1].Credits != 77 {
		t.Errorf("got %+v", c)
	}
	wantLines(t, summary(Parse(siteHost, File{"a", "options lnet accept=all"}, File{"b", "\nglobal:\n  discovery: 7"})), []string{`b:3: discovery is "7"; write 0 or 1, or false or true`})
}

func TestAStockExportDrawsFewWarnings(t *testing.T) {
	for _, name := range []string{"export-2.15", "export-2.17", "export-o2ib-2.17"} {
		s, err := Load("testdata/lnetctl/"+name+".yaml", nil)
		if err != nil {
			t.Fatal(err)
		}
		warnings := slices.DeleteFunc(s.Warnings, func(w Warning) bool { return strings.Contains(w.Text, "this host has no interface") })
		if text := fmt.Sprint(warnings); len(warnings) > 3 || strings.Count(text, "ignored") != 1 {
			t.Errorf("%s draws %s", name, text)
		}
	}
}

func TestEveryOptionOfTheBuiltModulesIsKnown(t *testing.T) {
	found := 0
	for _, module := range modules {
		paths, _ := filepath.Glob(filepath.Join(os.Getenv("LNETGO_LUSTRE"), "*/modules", module+".ko"))
		for _, path := range paths {
			file, err := elf.Open(path)
			if err != nil {
				t.Fatal(err)
			}
			info, _ := file.Section(".modinfo").Data()
			file.Close()
			for entry := range bytes.SplitSeq(info, []byte{0}) {
				kind, rest, _ := strings.Cut(string(entry), "=")
				if name, _, _ := strings.Cut(rest, ":"); kind == "parm" || kind == "parmtype" {
					if found++; !slices.Contains(realOptions[module], name) {
						t.Errorf("%s has the option %s", path, name)
					}
				}
			}
		}
	}
	if found == 0 {
		t.Skip("needs Lustre in LNETGO_LUSTRE")
	}
}
