package config

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"strings"
	"testing"
)

const udspSample = `udsp:
    - idx: 0
      src: tcp1
      dst: NA
      rte: NA
      action:
          priority: 3
    - {dst: "*@o2ib", rte: "192.0.2.[1-2]@tcp"}
    - {idx: 0, src: 192.0.2.10@tcp, dst: 192.0.2.*@tcp}
`

func TestMeanings(t *testing.T) {
	for text, want := range map[string]string{
		"# nothing\n": "",
		"options lnet lnet_peer_discovery_disabled=True":                                  "set discovery 0",
		`options lnet networks=tcp1 routes="O2IB 2 10.0.0.1 @ TCP1 : 3 fd00::1@ tcp1 :3"`: "net tcp1 eth0|route o2ib 10.0.0.1@tcp1 hop=2 priority=3|route o2ib fd00::1@tcp1 hop=2 priority=3",
		`options lnet ip2nets="tcp1 (eth1) 192.0.2.*"`:                                    "net tcp1 eth1",
		"routing:\n    enable: 3\n":                                                       "set routing 1",
		"routing:\n    enable: 2\n":                                                       "set routing 0",
		udspSample:                                                                        "udsp 0 src=192.0.2.10@tcp dst=192.0.2.*@tcp rte= priority=0|udsp 1 src=tcp1 dst= rte= priority=3|udsp 2 src= dst=*@o2ib rte=192.0.2.[1-2]@tcp priority=0",
		"routing:\n    - cpt[0]:\n          tiny: {npages: 0}\n    - enable: 1\n":         "set routing 1",
		"net:\n- net type: tcp\n  tunables: {credits: 0x10}\n  local NI(s):\n  - nid: 198.51.100.10@tcp\n":         "net tcp eth1|tunable tcp credits 16",
		"route:\n- &r {net: tcp1, gateway: '192.0.2.[1-2]@tcp', hop: 2}\n- {<<: *r, net: tcp2, gateway: 10.0.0.1}": "route tcp1 192.0.2.1@tcp hop=2 priority=0|route tcp1 192.0.2.2@tcp hop=2 priority=0|route tcp2 10.0.0.1@tcp hop=2 priority=0",
		"peer:\n- primary nid: 0@lo\n- primary nid: 10.0.0.2\n  peer ni:\n  - nid: 10.0.0.[1-2]@tcp\n":             "peer 10.0.0.2@tcp 10.0.0.2@tcp,10.0.0.1@tcp",
		"ip2nets:\n- {net-spec: tcp, interfaces: {0: eth0, 1: eth1}, ip-range: {0: 198.51.100.*}}":                 "net tcp eth1",
		`options lnet 'ip2nets="tcp0(eth1) 192.0.2.*; o2ib0 10.*.*.*"'`:                                            "net tcp eth1",
		`options lnet networks=lo,tcp routes="[tcp1,o2ib] fd00::1@tcp:2"`:                                          "net tcp eth0|route o2ib fd00::1@tcp hop=-1 priority=2|route tcp1 fd00::1@tcp hop=-1 priority=2",
		"options lnet net\\\nworks=tcp(e\\\nth1)\ninstall x echo don't":                                            "net tcp eth1",
	} {
		if got := strings.ReplaceAll(strings.TrimSpace(meaning(mustRead(t, text))), "\n", "|"); got != want {
			t.Errorf("%s\nmeans %s\n want %s", text, got, want)
		}
	}
}

func aliasBomb() string {
	text := "ping:\n  a0: &a0 [x, x, x, x, x, x, x, x, x, x]\n"
	for i := 1; i < 30; i++ {
		text += fmt.Sprintf("  a%d: &a%[1]d [%s]\n", i, strings.Repeat(fmt.Sprintf("*a%d,", i-1), 10))
	}
	return text
}

func TestErrorsNameLineAndCause(t *testing.T) {
	const net = "net:\n  - net type: tcp\n    local NI(s):\n      - interfaces:\n          0: eth0\n"
	for _, c := range []struct {
		text  string
		line  int
		cause string
	}{
		{strings.Repeat("#", MaxFileSize+1), 0, "limit of 16 MiB"},
		{"\n\x7fELF\x00", 2, "not a text file"},
		{"networks=tcp(eth0)", 1, "neither lnetctl YAML"},
		{"```yaml\nnet:\n```", 1, "Markdown fence"},
		{"nets:\n", 1, `"nets" is not a section`},
		{"global:\n\tdiscovery: 0\n", 2, "indented with a tab"},
		{net + "        tunables:\n       credits: 1\nglobal:\n", 7, "not valid YAML"},
		{net + "          tunables: {credits: 1}\n", 6, "check its indentation"},
		{net + "    global:\n      discovery: 0\n", 6, "start of its line"},
		{net + "    net type: tcp1\n", 6, "with a dash"},
		{net + "        nid: 10.0.0.1@o2ib\n", 6, "make the two agree"},
		{net + "        tunables: {credits: lots}\n", 6, `credits is "lots"`},
		{net + "          1: eth 1\n", 6, "not the name of an interface"},
		{"net:\n- net type: tpc\n", 2, "unknown network type"},
		{"net:\n- net type: tcp\n", 2, `no "local NI(s)"`},
		{"global:\n  discovery: 2\n", 2, "0 or 1"},
		{"global:\n  retry_count:\n", 2, "no value"},
		{"global:\n  transaction_timeout: 050\n", 2, "octal"},
		{"global:\n  transaction_timeout: 2\n  retry_count: 3\n", 3, "exceeds transaction_timeout"},
		{"route:\n- net: tcp1\n", 2, `no "gateway"`},
		{"route:\n- net: tcp\n  gateway: 10.0.0.1@tcp\n", 2, "should lead to"},
		{"route:\n- net: tcp1\n  gateway: 10.*.*.*@tcp\n", 3, "limit of 16384"},
		{"route:\n" + strings.Repeat("- {net: tcp1, gateway: '10.0.[1-40].*@tcp'}\n", 2), 3, "limit of 16384"},
		{"peer:\n- primary nid: 10.0.0.1\n  Multi-Rail: maybe\n", 3, "false or true"},
		{"peer:\n- primary nid: 10.0.0.1\n- primary nid: 10.0.0.2\n  peer ni:\n  - nid: 10.0.0.1\n", 5, "already belongs"},
		{"peer:\n- primary nid: 10.0.0.1\n  peer ni:\n  - nid: 10.0.0.*\n", 4, "more than 199"},
		{"udsp:\n- src: tcp\n", 2, "a udsp rule needs"},
		{"ip2nets:\n- net-spec: tcp\n  ip-range:\n    0: *.*.*.*\n", 4, "quotes around"},
		{"\nnet: [" + strings.Repeat("a,", MaxYAMLItems) + "]", 2, "limit of 1048576 keys"},
		{strings.Repeat("---\n", MaxYAMLItems+1), MaxYAMLItems + 1, "limit of 1048576 keys"},
		{aliasBomb(), 6, "aliases expand past"},
		{"net: &a [*a]", 1, "aliases expand past"},
		{"options lnet networks=“tcp”", 1, "curly quotes"},
		{"options lnet networks=\"tcp(eth0),\n o2ib\"", 1, "quote is not closed"},
		{"options lnet networks=tcp\n routes=x", 2, "backslash"},
		{"options networks=tcp", 1, "name is missing"},
		{"options lnet networks = tcp", 1, "no spaces around ="},
		{"options lnet networks=tcp(eth0", 1, "not a list of networks"},
		{"options lnet networks=tcp\noptions lnet ip2nets=\"tcp *.*.*.*\"", 2, "both set"},
		{"options lnet \\\n accept_port=70000", 2, "1 to 65535"},
		{"options lnet forwarding=yes", 1, "enabled or disabled"},
		{"options lnet ip2nets=\"tcp 10.0.0.1; \\\n o2ib 10.0.0.[9-1]\"", 2, "backwards"},
		{"options lnet routes=\"tcp1 10.0.0.1@tcp; \\\n\\\n tcp2 2\"", 3, "no gateway"},
		{"options lnet routes=\"tcp1 0 10.0.0.1@tcp\"", 1, "1 to 255"},
		{"options lnet routes=\"tcp1 [1-255].[1-255].[1-255].[1-255]@tcp\"", 1, "limit of 16384"},
		{"options lnet routes=\"tcp[1-4000000000] 10.0.0.1@tcp\"", 1, "limit of 16384"},
		{"options lnet routes=\"tcp[1-200] 10.0.0.[1-200]@tcp\"", 1, "limit of 16384"},
	} {
		s, err := readText(c.text)
		e, ok := errors.AsType[*Error](err)
		if s != nil || !ok || e.File != "f" || e.Line != c.line || !strings.Contains(e.Error(), c.cause) {
			t.Errorf("%.200q: got %v, want line %d and %q", c.text, err, c.line, c.cause)
		}
	}
	if _, err := Load("testdata/absent", nil); !errors.Is(err, fs.ErrNotExist) || strings.Count(err.Error(), "absent") != 1 {
		t.Errorf("a missing file: %v", err)
	}
}

func TestWarnings(t *testing.T) {
	texts := samples(t)
	for _, c := range []struct {
		text  string
		line  int
		words string
	}{
		{texts["testdata/samples/routes.conf"], 5, "the last one's covers the whole rule"},
		{texts["testdata/samples/ip2nets.conf"], 6, "matches the address of eth1"},
		{texts["testdata/samples/ip2nets.conf"], 7, "not on tcp2"},
		{texts["testdata/samples/site-mixed.conf"], 6, "ko2iblnd-opa"},
		{texts["testdata/samples/site-mixed.conf"], 8, "replaces its value on line 3"},
		{texts["testdata/samples/site-mixed.conf"], 8, "no interface ib0"},
		{texts["testdata/samples/networks.conf"], 2, "every peer must use that port"},
		{texts["testdata/samples/networks.conf"], 3, "config_on_load, nscheds"},
		{texts["testdata/samples/backup-2.15.yaml"], 10, "map_on_demand"},
		{texts["testdata/samples/export-2.12.yaml"], 2, "2.17.0 refuses"},
		{texts["testdata/lnetctl/export-2.15.yaml"], 52, "where that interface gives 192.0.2.10@tcp"},
		{texts["testdata/lnetctl/ping-2.15.yaml"], 0, "sets nothing"},
		{"global:\n  retry_cont: 1\n", 2, `"retry_cont" is ignored`},
		{"options lnet networks=kfi(cxi0)", 1, "only tcp and o2ib"},
		{"options lnet networks=tcp forwarding=enabled", 1, "nothing to forward to"},
		{"options lnet networks=tcp # accept=all", 1, "a kernel would take"},
		{"options lnet ip2nets=\"tcp 10.*.*.*\"", 1, "no ip2nets rule matches"},
		{"options lnet networks=o2ib\noptions ko2iblnd peer_credits=4", 1, "becomes 8"},
	} {
		found, warnings := false, mustRead(t, c.text).Warnings
		for _, w := range warnings {
			found = found || w.Line == c.line && strings.Contains(w.Text, c.words)
		}
		if !found {
			t.Errorf("no warning %q on line %d among %v", c.words, c.line, warnings)
		}
	}
	if w := mustRead(t, texts["testdata/samples/minimal.yaml"]).Warnings; len(w) > 0 {
		t.Errorf("a clean file draws %v", w)
	}
}

func TestParseNetworks(t *testing.T) {
	host := append(Host{
		{"v6", []netip.Prefix{netip.MustParsePrefix("fe80::1/64"), netip.MustParsePrefix("fd00::1/64")}},
		{"eth2", []netip.Prefix{netip.MustParsePrefix("192.0.2.11/24")}},
	}, sampleHost...)
	s, err := ParseNetworks("TCP1(eth0, eth2), o2ib(eth1,v6), tcp(v6)", host)
	if err != nil {
		t.Fatal(err)
	}
	var got []string
	for _, ni := range s.NIs {
		got = append(got, ni.NID.String())
	}
	if want := "192.0.2.10@tcp1, 192.0.2.11@tcp1, 198.51.100.10@o2ib, invalid NID, fd00::1@tcp"; strings.Join(got, ", ") != want {
		t.Errorf("got %v, want %s", got, want)
	}
	if !strings.Contains(fmt.Sprint(s.Warnings), "eth0 and eth2 share the subnet 192.0.2.0/24") {
		t.Errorf("warnings: %v", s.Warnings)
	}
}

func TestLocalHostHasLoopback(t *testing.T) {
	if host, err := LocalHost(); err != nil || host.owner(netip.MustParseAddr("127.0.0.1")) == "" {
		t.Errorf("got %v, %v", host, err)
	}
}
