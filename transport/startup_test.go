package transport_test

import (
	"fmt"
	"net/netip"
	"runtime"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// siteConfig has that many static peers and routes, and a policy for every sixteen
// peers. Each remote network has sixteen routes, and each gateway sixteen networks.
func siteConfig(size int) transport.Config {
	nid := func(kind, i int) wire.NID {
		return wire.NIDFromAddr(wire.MakeNet(wire.TCP, 0), netip.AddrFrom4([4]byte{10, byte(kind), byte(i / 250), byte(i%250 + 1)}))
	}
	var c transport.Config
	for i := range size {
		c.Peers = append(c.Peers, transport.StaticPeer{NIDs: []wire.NID{nid(1, i)}})
		c.Routes = append(c.Routes, transport.Route{Net: wire.MakeNet(wire.TCP, uint16(1+i/16)), Gateway: nid(2, i%(size/16))})
	}
	for i := range size / 16 {
		p := transport.Policy{Dst: wire.MustParsePattern(fmt.Sprintf("10.1.%d.[%d-250]@tcp", i/16, 1+15*(i%16))), Priority: uint32(i)}
		if i%4 == 0 {
			p.Dst, p.Priority = wire.MustParsePattern(fmt.Sprint("tcp", 1+i)), 0
			p.Router = wire.MustParsePattern(nid(2, i).String())
		}
		c.Policies = append(c.Policies, p)
	}
	return c
}

// BenchmarkStartUp times New with 16,000 peers, 16,000 routes and 1,000 policies, and
// with a tenth of each, in alternating runs. The ratio of the two is x-tenth.
func BenchmarkStartUp(b *testing.B) {
	configs := [2]transport.Config{siteConfig(16000), siteConfig(1600)}
	var took [2]time.Duration
	for b.Loop() {
		for i, c := range configs {
			c.Interfaces = []transport.Interface{{NID: at("1"), Driver: lndtest.NewNetwork()}}
			runtime.GC()
			start := time.Now()
			node, err := transport.New(b.Context(), c)
			if took[i] += time.Since(start); err != nil {
				b.Fatal(err)
			}
			_ = node.Close()
		}
	}
	b.ReportMetric(float64(took[0])/float64(b.N), "ns/op")
	b.ReportMetric(float64(took[0])/float64(took[1]), "x-tenth")
}

func TestSiteConfigComesBackWhole(t *testing.T) {
	scenario(t, func(c *cluster) {
		site := siteConfig(320)
		a := c.node("1", func(c *transport.Config) { c.Peers, c.Routes, c.Policies = site.Peers, site.Routes, site.Policies })
		got := a.Config()
		expect(c, "settings", fmt.Sprint(got.Peers, got.Routes, got.Policies), fmt.Sprint(site.Peers, site.Routes, site.Policies))
		peer, _ := a.Peer(wire.ProcessID{NID: wire.MustParseNID("10.1.0.20@tcp")})
		expect(c, "priority from the first policy that matches", peer.NIs[0].Priority, 1)
	})
}
