package config

import (
	"errors"
	"fmt"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// startInMemory starts the node of s on a network that reaches nothing.
func startInMemory(t *testing.T, s *Settings) (*transport.Node, Drivers) {
	t.Helper()
	c, drivers, err := s.NodeConfig()
	if err != nil {
		t.Fatal(err)
	}
	network := lndtest.NewNetwork()
	for i := range c.Interfaces {
		c.Interfaces[i].Driver = network
	}
	c.Listen = true
	node, err := transport.New(t.Context(), c)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = node.Close() })
	return node, drivers
}

func TestNodeConfig(t *testing.T) {
	c, drivers, err := mustRead(t, `options lnet networks="tcp(eth0),o2ib(eth1),kfi(cxi0)" accept_port=7988 accept=all \
		lnet_transaction_timeout=61 lnet_health_sensitivity=0 lnet_peer_discovery_disabled=1 lnet_drop_asym_route=1 \
		lnet_numa_range=4294967295 lnet_recovery_limit=9 forwarding=enabled large_router_buffers=7 \
		avoid_asym_router_failure=0 alive_router_check_interval=5 router_ping_timeout=4 routes="tcp9 2 192.0.2.1@tcp:3"
options ksocklnd credits=100 peer_credits=10 conns_per_peer=3 tos=-1 peer_buffer_credits=20
options ko2iblnd peer_credits=300 service=7987 keepalive=0 tos=96`).NodeConfig()
	want := transport.Config{
		Interfaces: []transport.Interface{
			{NID: wire.MustParseNID("192.0.2.10@tcp"), Driver: drivers.TCP, Credits: 100, PeerCredits: 10},
			{NID: wire.MustParseNID("198.51.100.10@o2ib"), Driver: drivers.RDMA, PeerCredits: 300},
		},
		Routes:           []transport.Route{{Net: wire.MustParseNet("tcp9"), Gateway: wire.MustParseNID("192.0.2.1@tcp"), Hops: 2, Priority: 3}},
		DisableDiscovery: true, DropAsymmetric: true, Forward: true, IgnoreRouterFarSide: true,
		RetryCount: transport.Off, HealthSensitivity: transport.Off, NUMARange: mostCount, RecoveryLimit: 9 * time.Second,
		TransactionTimeout: 61 * time.Second, LNDTimeout: 60 * time.Second,
		RouterCheckInterval: 5 * time.Second, RouterPingTimeout: 4 * time.Second,
		RouterBuffers: transport.RouterBuffers{Large: 7, PerPeer: 20},
	}
	if err != nil || !reflect.DeepEqual(c, want) {
		t.Errorf("got  %+v, %v\nwant %+v", c, err, want)
	}
	if d := drivers.TCP; d.Port != 7988 || d.Accept != tcp.AcceptAll || d.ConnsPerPeer != 3 || d.TOS != 0 {
		t.Errorf("tcp: %+v", d)
	}
	if d := drivers.RDMA; d.Port != 7987 || d.QueueDepth != 255 || d.Keepalive >= 0 || d.TOS != 96 {
		t.Errorf("rdma: %+v", d)
	}
}

func TestModuleTunablesReachNIsAddedLater(t *testing.T) {
	s := mustRead(t, "options ksocklnd peer_credits=12\noptions lnet routes=\"o2ib 10.0.0.1@tcp; o2ib 10.0.0.1@tcp1\"")
	s.NIs = []NI{{Net: wire.MustParseNet("tcp"), NID: wire.MustParseNID("10.0.0.2@tcp")}}
	if c, _, err := s.NodeConfig(); err != nil || c.Interfaces[0].PeerCredits != 12 || len(c.Routes) != 1 {
		t.Errorf("got %+v, %v", c, err)
	}
}

func TestNodeConfigErrors(t *testing.T) {
	for networks, want := range map[string]error{"tcp(eth0),o2ib(ib0)": lnd.ErrNoInterface, "kfi(cxi0)": errors.ErrUnsupported} {
		if _, _, err := mustRead(t, "options lnet networks="+networks).NodeConfig(); !errors.Is(err, want) {
			t.Errorf("%s: got %v, want %v", networks, err, want)
		}
	}
}

// Whatever a sample sets, a node takes, and its export starts the same node.
func TestEverySampleStartsANode(t *testing.T) {
	texts := samples(t)
	texts["udsp"] = udspSample + udspSample
	for path, text := range texts {
		t.Run(path, func(t *testing.T) {
			s := mustRead(t, text)
			for i, ni := range s.NIs {
				if !ni.NID.IsValid() {
					s.NIs[i].NID = wire.MustParseNID(fmt.Sprintf("203.0.113.%d@%s", i+1, ni.Net))
				}
			}
			if len(s.NIs) == 0 {
				s.NIs = []NI{{Net: wire.MustParseNet("tcp"), NID: wire.MustParseNID("192.0.2.10@tcp")}}
			}
			exported := Export(startInMemory(t, s))
			for _, line := range strings.SplitAfter(meaning(s), "\n") {
				kind, _, _ := strings.Cut(line, " ")
				if (kind == "peer" || kind == "udsp" || strings.Contains(line, "retry_count")) && !strings.Contains(meaning(exported), line) {
					t.Errorf("the export lacks %s", line)
				}
			}
			again, err := Read("export", strings.NewReader(string(exported.YAML())), nil)
			if err != nil {
				t.Fatal(err)
			}
			if got := Export(startInMemory(t, again)); string(got.YAML()) != string(exported.YAML()) {
				t.Errorf("the export\n%sstarts a node whose export is\n%s", exported.YAML(), got.YAML())
			}
		})
	}
}
