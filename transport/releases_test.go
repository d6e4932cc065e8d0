package transport_test

// Peers that behave as other Lustre releases do, and settings that sites use.

import (
	"context"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

func infoWith(features wire.Features, nids ...wire.NID) []byte {
	info := wire.PingInfo{Features: features, PID: wire.LustrePID}
	for _, nid := range nids {
		info.NIs = append(info.NIs, wire.PingNI{NID: nid, Status: wire.StatusUp})
	}
	b, err := info.AppendBinary(nil)
	if err != nil {
		panic(err)
	}
	return b
}

// count counts the messages that match, until the scenario ends.
func (c *cluster) count(matches func(lndtest.Message) bool) *atomic.Int64 {
	var count atomic.Int64
	c.t.Cleanup(c.Intercept(func(m lndtest.Message) lndtest.Action {
		if matches(m) {
			count.Add(1)
		}
		return lndtest.Action{}
	}))
	return &count
}

func isPush(m lndtest.Message) bool {
	return m.Header.Type == wire.Put && m.Header.Portal == wire.PingPortal
}

func isPing(m lndtest.Message) bool {
	return m.Header.Type == wire.Get && m.Header.Portal == wire.PingPortal
}

// Lustre 2.10 announces neither Multi-Rail nor discovery, and drops a push unanswered.
func TestRelease210GetsNoPush(t *testing.T) {
	for _, kind := range []tweak{asClient, func(*transport.Config) {}} {
		scenario(t, func(c *cluster) {
			c.puppet("11", infoWith(wire.FeatureRoutingDisabled, at("11")))
			c.puppet("9", infoWith(0, allAt("9 9@tcp1")...))
			pushes := c.count(isPush)
			a := c.node("1 2", kind, routed("tcp1", "9"))
			a.uses("11", shortNID(a.preferredFor("11"))+">11")
			c.must(a.AddInterface(c.t.Context(), a.spec(at("3"))))
			c.pass(3 * time.Minute)
			a.burst("11", 1)
			expect(c, "live routes", a.liveRoutes(), "9")
			expect(c, "pushes", pushes.Load(), 0)
		})
	}
}

// preferredFor sends one PUT, and returns the local NID that the peer then gets all from.
func (m *member) preferredFor(peer string) wire.NID {
	m.c.t.Helper()
	m.burst(peer, 1)
	return m.peerNI(peer).Preferred
}

func TestPeerWithThousandsOfInterfacesIsUsedByOneNID(t *testing.T) {
	for _, first := range []string{"10.1.0.0", "fd00::"} {
		for _, count := range []int{301, wire.MaxPingEntries - 1} {
			scenario(t, func(c *cluster) {
				nids := []wire.NID{at("11")}
				for addr := netip.MustParseAddr(first); len(nids) < count; addr = addr.Next() {
					nids = append(nids, wire.NIDFromAddr(at("11").Net(), addr))
				}
				big, a := c.puppet("11", infoOf(nids...)), c.node("1")
				pings := c.count(isPing)
				result, err := a.Ping(c.t.Context(), at("11"))
				c.must(err)
				expect(c, "NIs and pings", [2]int{len(result.NIs), int(pings.Load())}, [2]int{count, 2})
				a.uses("11", "1>11")
				big.push(a, "11", big.info)
				expect(c, "peers", a.peerList(), "11")
			})
		}
	}
}

func TestRouterKeepsTheNIDForAnOriginThatIsNotMultiRail(t *testing.T) {
	scenario(t, func(c *cluster) {
		c.node("9 9@tcp1", asRouter)
		b := c.node("11@tcp1 12@tcp1", routed("tcp", "9@tcp1"))
		a := c.node("1", routed("tcp1", "9"), noDiscovery)
		a.uses("11@tcp1", "1>9 9@tcp1>11@tcp1")
		c.SetLink(at("11@tcp1"), false)
		c.pass(0)
		c.wantError(a.put("11@tcp1", givenUpAfter(time.Second)), transport.ErrTimeout)
		expect(c, "deliveries", len(b.deliveries()), 16)
	})
}

func TestDropAsymmetricSparesMessagesInTransit(t *testing.T) {
	scenario(t, func(c *cluster) {
		c.node("7 7@tcp1", asRouter, routed("tcp2", "9@tcp1"))
		c.node("8 8@tcp1", asRouter, routed("tcp2", "9@tcp1"))
		c.node("9@tcp1 9@tcp2", asRouter, routed("tcp", "8@tcp1"), func(c *transport.Config) { c.DropAsymmetric = true })
		c.node("11@tcp2", routed("tcp", "9@tcp2"))
		c.pass(20 * time.Second)
		c.node("1", routed("tcp2", "7")).burst("11@tcp2", 1)
	})
}

func TestGatewayWithAnIPv6NID(t *testing.T) {
	scenario(t, func(c *cluster) {
		add := func(m *member, nid string) *member {
			c.must(m.AddInterface(c.t.Context(), m.spec(wire.MustParseNID(nid))))
			return m
		}
		add(c.node("9@tcp1", asRouter), "fd00::9@tcp")
		c.node("11@tcp1")
		a := add(c.node(""), "fd00::1@tcp")
		c.must(a.AddRoute(transport.Route{Net: wire.MustParseNet("tcp1"), Gateway: wire.MustParseNID("fd00::9@tcp")}))
		a.burst("11@tcp1", 2)
	})
}

func TestRouterChecksCanBeOff(t *testing.T) {
	scenario(t, func(c *cluster) {
		off := func(c *transport.Config) { c.RouterCheckInterval = transport.Off }
		a, r8, _, _ := c.twoRouters(off)
		c.pass(time.Second)
		pings := c.count(isPing)
		c.pass(time.Hour)
		expect(c, "pings in an hour", pings.Load(), 0)
		expect(c, "the quiet network is up", r8.local("8@o2ib").Up, true)
		a.uses("11@o2ib", "1>8 1>9 8@o2ib>11@o2ib 9@o2ib>11@o2ib")
	})
}

func TestMostInterfaces(t *testing.T) {
	scenario(t, func(c *cluster) {
		a := c.node("")
		for i := range transport.MaxInterfaces + 1 {
			nid := wire.NIDFromAddr(at("1").Net(), netip.AddrFrom4([4]byte{10, 2, 0, byte(i)}))
			err := a.AddInterface(context.Background(), a.spec(nid))
			expect(c, "refused", err != nil, i == transport.MaxInterfaces)
		}
	})
}
