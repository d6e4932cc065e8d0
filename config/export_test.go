package config

import (
	"encoding/json"
	"fmt"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// eachSetting visits every exported field beneath v that holds a value, but not the
// lists, code and identity of a node.
func eachSetting(v reflect.Value, visit func(string, reflect.Value)) {
	for field, value := range reflect.Indirect(v).Fields() {
		switch kind := value.Kind(); {
		case !field.IsExported(), kind == reflect.Func:
		case slices.Contains([]string{"Interfaces", "Peers", "Routes", "Policies"}, field.Name) && kind == reflect.Slice:
		case slices.Contains([]string{"Listen", "PID", "Logger"}, field.Name):
		case field.Name != "Allow" && (kind == reflect.Struct || kind == reflect.Pointer):
			eachSetting(value, func(name string, v reflect.Value) { visit(field.Name+"."+name, v) })
		default:
			visit(field.Name, value)
		}
	}
}

// start returns the export of a node, and what it runs with.
func (n nodeConfig) start(t *testing.T) (*Settings, map[string]string) {
	t.Helper()
	network := lndtest.NewNetwork()
	n.Listen, n.Interfaces = true, slices.Clone(n.Interfaces)
	for i := range n.Interfaces {
		n.Interfaces[i].Driver = network
	}
	node, err := transport.New(t.Context(), n.Config)
	if err != nil {
		t.Fatal(err)
	}
	defer node.Close()
	n.Config = node.Config()
	values := map[string]string{}
	eachSetting(reflect.ValueOf(&n), func(name string, v reflect.Value) { values[name] = fmt.Sprint(v) })
	for _, ni := range node.Interfaces() {
		values[ni.NID.String()] = fmt.Sprint(ni.Credits, ni.PeerCredits)
	}
	// Zero is another way to write these.
	for name, standard := range map[string]string{"Drivers.TCP.BulkPort": values["Drivers.TCP.Port"], "Drivers.RDMA.ConnsPerPeer": "1"} {
		if values[name] == "0" {
			values[name] = standard
		}
	}
	return Export(node, n.Drivers), values
}

func checkRestart(t *testing.T, n nodeConfig) {
	t.Helper()
	exported, want := n.start(t)
	asJSON, _ := json.Marshal(exported)
	for _, text := range [][]byte{exported.YAML(), asJSON} {
		s, err := Read("export", strings.NewReader(string(text)), nil)
		if err == nil {
			n.Config, n.Drivers, err = s.NodeConfig()
		}
		if err != nil {
			t.Fatalf("%v in\n%s", err, text)
		}
		_, got := n.start(t)
		for name := range want {
			if got[name] != want[name] {
				t.Errorf("%s was %s, and is %s after a restart; a new setting needs a row in ownKeys", name, want[name], got[name])
			}
		}
	}
}

// This fails for a new field of transport.Config or of a Driver until an export holds it.
func TestExportHoldsEverySetting(t *testing.T) {
	fresh := func() nodeConfig {
		nis := []transport.Interface{{NID: wire.MustParseNID("192.0.2.1@tcp")}, {NID: wire.MustParseNID("192.0.2.1@o2ib")}}
		return nodeConfig{transport.Config{Interfaces: nis}, new(Settings).drivers()}
	}
	unusual := func(name string, v reflect.Value) {
		switch number := map[string]int64{"Version": 3, "Accept": 2, "Verbs": 2}[name[strings.LastIndex(name, ".")+1:]]; {
		case name == "Config.Allow":
			v.Set(reflect.ValueOf(wire.MustParseNIDList("*@o2ib 192.0.2.[1-9]@tcp")))
		case v.Type() == reflect.TypeFor[time.Duration]():
			v.SetInt(int64(77500 * time.Millisecond))
		case v.Kind() == reflect.Bool:
			v.SetBool(true)
		case v.CanInt() && number == 0:
			v.SetInt(int64(9 + len(name)%7))
		case v.CanInt() || v.CanUint():
			v.Set(reflect.ValueOf(max(number, 1)).Convert(v.Type()))
		default:
			t.Errorf("this test cannot set %s", name)
		}
	}
	all := fresh()
	eachSetting(reflect.ValueOf(&all), func(name string, v reflect.Value) {
		unusual(name, v)
		one := fresh()
		eachSetting(reflect.ValueOf(&one), func(other string, v reflect.Value) {
			if other == name {
				unusual(name, v)
			}
		})
		checkRestart(t, one)
	})
	checkRestart(t, fresh())
	checkRestart(t, all)
	all.Interfaces = all.Interfaces[:1] // the other backend's settings wait for an NI
	checkRestart(t, all)

	off := fresh()
	off.RetryCount, off.HealthSensitivity, off.RouterCheckInterval, off.RDMA.Keepalive = transport.Off, transport.Off, transport.Off, -1
	off.Interfaces[0].Credits, off.Interfaces[1].PeerCredits = 77, 300
	checkRestart(t, off)
}

func TestAnEditedQueueDepthCounts(t *testing.T) {
	const file = "net:\n - net type: o2ib\n   local NI(s):\n    - nid: 192.0.2.10@o2ib\n      tunables: {peer_credits: %d}\n#lnetgo lnetgo: {o2ib-queue-depth: 0}"
	for written, want := range map[int]int{8: 0, 32: 32} {
		if c, d, err := mustRead(t, fmt.Sprintf(file, written)).NodeConfig(); err != nil || d.RDMA.QueueDepth != want || c.Interfaces[0].PeerCredits != want {
			t.Errorf("peer_credits %d gives the depth %d, %v", written, d.RDMA.QueueDepth, err)
		}
	}
}

func TestBadOwnSettingsAreRefused(t *testing.T) {
	for line, want := range map[string]string{
		"alow: 192.0.2.1@tcp": `:2: lnetgo has no setting "alow"`, "allow:": "the list is empty", "allow: 192.0.2.0/33@tcp": ":2: allow: ",
		"peers: 0": "from 1 to", "peer-expiry: soon": "not a duration", "{allow: 0@lo, allow: '*@tcp'}": "already has a value",
	} {
		if _, err := Read("f", strings.NewReader("#lnetgo lnetgo:\n#lnetgo   "+line), nil); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", line, err, want)
		}
	}
}

func TestAnEarlierExportOpensWhole(t *testing.T) {
	text, err := os.ReadFile("testdata/stored/export.txt")
	if err != nil {
		t.Fatal(err)
	}
	s, err := Read("export.txt", strings.NewReader(string(text)), nil)
	if err != nil {
		t.Fatal(err)
	}
	if got := string(s.YAML()); got != string(text) {
		t.Errorf("it reads as\n%s", got)
	}
	if c, d, err := s.NodeConfig(); err != nil || d.TCP.Port != 27988 || d.TCP.BulkPort != 0 || d.RDMA.Port != 27988 || len(c.Policies) != 2 || !c.Forward {
		t.Errorf("it gives %+v, %+v, %v", c, d.TCP, err)
	}
}

func TestRouterCheckIntervalsAndBulkPort(t *testing.T) {
	for options, want := range map[string]time.Duration{
		"live_router_check_interval=300 dead_router_check_interval=20": 300 * time.Second,
		"live_router_check_interval=10 dead_router_check_interval=20":  20 * time.Second,
		"dead_router_check_interval=10":                                time.Minute,
		"live_router_check_interval=0 dead_router_check_interval=-1":   transport.Off,
		"alive_router_check_interval=5 live_router_check_interval=90":  90 * time.Second,
		"alive_router_check_interval=0":                                transport.Off,
		"alive_router_check_interval=-1":                               transport.Off,
	} {
		if c, _, _ := mustRead(t, "options lnet "+options).NodeConfig(); c.RouterCheckInterval != want {
			t.Errorf("%s gives %v, want %v", options, c.RouterCheckInterval, want)
		}
	}
	for options, want := range map[string]int{"accept=all": 0, "accept_port=6988": 988, "accept_port_bulk=989": 989} {
		if _, d, _ := mustRead(t, "options lnet "+options).NodeConfig(); d.TCP.BulkPort != want {
			t.Errorf("%s gives the bulk port %d, want %d", options, d.TCP.BulkPort, want)
		}
	}
}

func TestTwoIP2NetsRulesForOneNetwork(t *testing.T) {
	s := mustRead(t, `options lnet ip2nets="tcp(eth0) 192.0.2.*; tcp(eth1) 198.51.100.*"`)
	if len(s.NIs) != 2 || !strings.Contains(fmt.Sprint(s.Warnings), "up to 2.12 only the first") {
		t.Errorf("got %v, %v", s.NIs, s.Warnings)
	}
}
