package transport_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/lnd/fault"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// twoRouters builds
//
//	a (1) --tcp-- routers 8 and 9 --o2ib-- b (11@o2ib)
func (c *cluster) twoRouters(tweaks ...tweak) (a, r8, r9, b *member) {
	r8, r9 = c.node("8 8@o2ib", append(tweaks, asRouter)...), c.node("9 9@o2ib", append(tweaks, asRouter)...)
	b = c.node("11@o2ib", append(tweaks, routed("tcp", "8@o2ib 9@o2ib"))...)
	a = c.node("1", append(tweaks, routed("o2ib", "8 9"))...)
	a.burst("11@o2ib", 2)
	return a, r8, r9, b
}

func (m *member) liveRoutes() string {
	var gateways []string
	for _, route := range m.Routes() {
		if route.Down == nil {
			gateways = append(gateways, shortNID(route.Gateway))
		}
	}
	return strings.Join(gateways, " ")
}

func TestS15_S42_RoutesShareByPriorityAndPolicy(t *testing.T) {
	scenario(t, func(c *cluster) {
		a, _, _, _ := c.twoRouters()
		a.uses("11@o2ib", "1>8 1>9 8@o2ib>11@o2ib 9@o2ib>11@o2ib")
		route := routesTo("o2ib", "8")[0]
		c.must(a.RemoveRoute(route.Net, route.Gateway))
		route.Priority = 1
		c.must(a.AddRoute(route))
		a.uses("11@o2ib", "1>9 9@o2ib>11@o2ib")
		c.must(a.AddPolicy(transport.Policy{Dst: wire.MustParsePattern("o2ib"), Router: wire.MustParsePattern("10.0.0.8@tcp")}, -1))
		a.uses("11@o2ib", "1>8 8@o2ib>11@o2ib")
	})
}

func TestAGatewayIsNotAskedToForwardToItself(t *testing.T) {
	noDiscovery := func(c *transport.Config) { c.DisableDiscovery = true }
	for _, kind := range []tweak{asClient, noDiscovery, func(*transport.Config) {}} {
		scenario(t, func(c *cluster) {
			router := c.node("8 8@o2ib", asRouter)
			a := c.node("1", kind, routed("o2ib", "8"))
			for range 2 { // before and after the gateway's first check
				_, err := a.Ping(c.t.Context(), at("8@o2ib"))
				c.must(err)
			}
			a.burst("8@o2ib", 2)
			expect(c, "dropped", router.Stats().Dropped.Messages(), 0)
		})
	}
}

func TestTwoHopsAndAClient(t *testing.T) {
	scenario(t, func(c *cluster) {
		c.node("9@tcp1 9@tcp2", asRouter)
		c.node("8 8@tcp1", asRouter, routed("tcp2", "9@tcp1"))
		c.node("11@tcp2")
		a := c.node("1", asClient, routed("tcp2", "8"))
		c.wantError(a.put("11@tcp2", givenUpAfter(time.Second)), transport.ErrTimeout) // the way back is missing
	})
	scenario(t, func(c *cluster) {
		r9 := c.node("9@tcp1 9@tcp2", asRouter)
		c.node("8 8@tcp1", asRouter, routed("tcp2", "9@tcp1"))
		c.must(r9.AddRoute(routesTo("tcp", "8@tcp1")[0]))
		c.node("11@tcp2") // it answers the way a request came, and needs no route
		c.node("1", asClient, routed("tcp2", "8")).uses("11@tcp2", "1>8 8@tcp1>9@tcp1 9@tcp2>11@tcp2")
	})
}

func TestSilentOrStoppedGatewayIsLeftAndTakenUpAgain(t *testing.T) {
	scenario(t, func(c *cluster) {
		a, r8, _, b := c.twoRouters()
		c.Cut(at("8"))
		c.within(time.Second, func() { a.burst("11@o2ib", 8, repeatable) })
		c.pass(3 * time.Minute)
		expect(c, "live routes", a.liveRoutes(), "9")
		c.Heal(at("8"))
		c.pass(6 * time.Second)
		a.uses("11@o2ib", "1>8 1>9 8@o2ib>11@o2ib 9@o2ib>11@o2ib")

		c.must(r8.Close())
		c.pass(0)
		c.within(time.Millisecond, func() { a.burst("11@o2ib", 8) })
		b.burst("1", 8)
		c.pass(time.Second)
		expect(c, "live routes", a.liveRoutes(), "9")
		c.node("8 8@o2ib", asRouter)
		c.pass(6 * time.Second)
		a.uses("11@o2ib", "1>8 1>9 8@o2ib>11@o2ib 9@o2ib>11@o2ib")
	})
}

func TestF18_RoutersFarSideFallsSilent(t *testing.T) {
	for _, ignore := range []bool{false, true} {
		for _, off := range []bool{false, true} {
			scenario(t, func(c *cluster) {
				a, _, _, _ := c.twoRouters(func(c *transport.Config) { c.IgnoreRouterFarSide, c.DisableDiscovery = ignore, off })
				c.Cut(at("8@o2ib"))
				c.pass(3 * time.Minute)
				expect(c, "live routes", a.liveRoutes(), map[bool]string{false: "9", true: "8 9"}[ignore])
				c.Heal(at("8@o2ib"))
				c.pass(15 * time.Second)
				expect(c, "live routes", a.liveRoutes(), "8 9")
			})
		}
	}
}

func TestRoutersFarLinkGoesDown(t *testing.T) {
	scenario(t, func(c *cluster) {
		a, _, _, _ := c.twoRouters()
		c.SetLink(at("8@o2ib"), false)
		c.pass(0)
		a.uses("11@o2ib", "1>9 9@o2ib>11@o2ib")
		c.SetLink(at("9@o2ib"), false)
		c.pass(0)
		err := a.put("11@o2ib")
		c.wantError(err, transport.ErrNoRoute)
		expect(c, "the error gives the reason", strings.HasSuffix(err.Error(), "it reports o2ib down"), true)
	})
}

func TestF19_S35_RouterCountsDropsAndTellsNobody(t *testing.T) {
	scenario(t, func(c *cluster) {
		a, r8, r9, b := c.twoRouters(noDiscovery, func(c *transport.Config) { c.HealthSensitivity = transport.Off })
		c.must(b.Close())
		for range 4 {
			c.wantError(a.put("11@o2ib", givenUpAfter(time.Second)), transport.ErrTimeout)
		}
		expect(c, "drops", r8.peerNI("11@o2ib").Dropped.Put+r9.peerNI("11@o2ib").Dropped.Put, 4)
	})
}

func TestF20_RoutesSurviveLowHealthAndADeadDestination(t *testing.T) {
	scenario(t, func(c *cluster) {
		a, _, _, _ := c.twoRouters()
		mute := c.node("12@o2ib", routed("tcp", "8@o2ib"))
		a.burst("12@o2ib", 1)
		c.must(mute.faults.Add(fault.Rule{Portals: []uint32{testPortal}, Rate: 1}))
		c.must(a.load("11@o2ib", func() {
			c.must(errors.Join(a.SetHealth(at("8"), 500), a.SetHealth(at("9"), 500)))
			expect(c, "failures", len(a.flood("12@o2ib", 50, givenUpAfter(time.Second))()), 50)
		}))
		expect(c, "routes that went down", a.changed(transport.RouteDown), 0)
	})
}

func TestF21_RouterDrainsWhenTurnedOff(t *testing.T) {
	for _, off := range []bool{false, true} {
		scenario(t, func(c *cluster) {
			a, r8, _, _ := c.twoRouters(func(c *transport.Config) {
				c.DisableDiscovery, c.RouterCheckInterval, c.RouterPingTimeout = off, time.Second, time.Second
			})
			c.SetDelay(at("8"), 5*time.Millisecond)
			c.must(a.load("11@o2ib", func() {
				c.must(r8.SetForwarding(false))
				c.pass(3 * time.Second)
				expect(c, "live routes", a.liveRoutes(), "9")
				expect(c, "Config.Forward", r8.Config().Forward, false)
				c.must(r8.SetForwarding(true))
				c.pass(2 * time.Second)
				expect(c, "live routes", a.liveRoutes(), "8 9")
			}))
			expect(c, "dropped", r8.Stats().Dropped.Messages(), 0)
		})
	}
}

func TestForwardingCanBeTurnedOnLater(t *testing.T) {
	scenario(t, func(c *cluster) {
		router := c.node("9 9@tcp1")
		c.node("11@tcp1")
		c.pass(time.Hour)
		a := c.node("1", asClient, routed("tcp1", "9"))
		c.wantError(a.put("11@tcp1"), transport.ErrNoRoute)
		c.wantError(a.SetForwarding(true), transport.ErrInvalid)
		c.must(router.SetForwarding(true))
		c.pass(0)
		a.burst("11@tcp1", 1)
	})
}

func TestF22_LastRouterUsesWhatStillWorks(t *testing.T) {
	scenario(t, func(c *cluster) {
		router := c.node("9 8@tcp1 9@tcp1", asRouter)
		c.node("11@tcp1 12@tcp1", routed("tcp", "9@tcp1"))
		a := c.node("1", routed("tcp1", "9"))
		a.uses("11@tcp1", "1>9 8@tcp1>11@tcp1 9@tcp1>11@tcp1")
		c.SetLink(at("8@tcp1"), false)
		c.pass(0)
		a.uses("11@tcp1", "1>9 9@tcp1>11@tcp1")
		c.SetLink(at("11@tcp1"), false)
		c.pass(0)
		a.uses("11@tcp1", "1>9 9@tcp1>12@tcp1")
		expect(c, "dropped", router.Stats().Dropped.Put, 0)
	})
}

func TestAsymmetricRoute(t *testing.T) {
	for _, drop := range []bool{false, true} {
		scenario(t, func(c *cluster) {
			c.node("8 8@tcp1", asRouter)
			c.node("9 9@tcp1", asRouter)
			c.node("11@tcp1", routed("tcp", "9@tcp1"), func(c *transport.Config) { c.DropAsymmetric = drop })
			err := c.node("1", routed("tcp1", "8")).put("11@tcp1")
			expect(c, fmt.Sprintf("%v is a timeout", err), errors.Is(err, transport.ErrTimeout), drop)
			expect(c, "success", err == nil, !drop)
		})
	}
}

func smallRouter(c *transport.Config) {
	c.Forward, c.RouterBuffers = true, transport.RouterBuffers{Tiny: 8, Small: 8, Large: 8, PerPeer: 3}
}

func TestRouterUnderFloodHoldsItsBoundAndPushesBack(t *testing.T) {
	scenario(t, func(c *cluster) {
		router, b := c.node("9 9@tcp1", smallRouter), c.node("11@tcp1")
		var senders []*member
		for i := range 4 {
			senders = append(senders, c.node(fmt.Sprint(1+i), routed("tcp1", "9")))
			senders[i].burst("11@tcp1", 1)
		}
		c.Pause(at("11@tcp1"))
		var waits []func() []error
		for _, a := range senders {
			waits = append(waits, a.flood("11@tcp1", 50, bulk))
		}
		c.pass(4 * time.Second)
		const nextHopsShare = 8 / 2
		expect(c, "large buffers in use", router.Stats().RouterPools[2].InUse, nextHopsShare)
		expect(c, "messages in the router", router.Stats().Receiving, nextHopsShare+len(senders))
		for _, a := range senders {
			expect(c, "the sender waits", a.peerNI("9").FreeCredits < 0, true)
		}
		c.Resume(at("11@tcp1"))
		for _, wait := range waits {
			c.must(errors.Join(wait()...))
		}
		c.pass(0)
		expect(c, "most large buffers in use", router.Stats().RouterPools[2].MostInUse, nextHopsShare)
		expect(c, "dropped", router.Stats().Dropped.Messages(), 0)
		router.isAtRest()
		b.gotNothingTwice()
	})
}

func TestF17_StalledRouterForwardsLate(t *testing.T) {
	scenario(t, func(c *cluster) {
		router := c.node("9 9@tcp1", asRouter, func(c *transport.Config) { c.TransactionTimeout = time.Second })
		c.node("11@tcp1")
		a := c.node("1", routed("tcp1", "9"))
		a.burst("11@tcp1", 1)
		c.must(router.faults.Add(fault.Rule{Kind: fault.Delay, Local: wire.MustParsePattern("tcp1"), Portals: []uint32{testPortal}, Rate: 1, Latency: 20 * time.Second}))
		c.must(errors.Join(a.flood("11@tcp1", 9)()...))
		expect(c, "dropped", router.Stats().Dropped.Messages(), 0)
	})
}

func TestDeadDestinationDoesNotBlockARouter(t *testing.T) {
	scenario(t, func(c *cluster) {
		router := c.node("9 9@tcp1", smallRouter)
		c.node("11@tcp1")
		c.node("12@tcp1")
		a := c.node("1", routed("tcp1", "9"))
		a.burst("11@tcp1", 1)
		a.burst("12@tcp1", 1)
		c.Cut(at("12@tcp1"))
		lost := a.flood("12@tcp1", 30, bulk)
		c.within(7*time.Second, func() { a.burst("11@tcp1", 10, bulk) })
		expect(c, "failures", len(lost()), 30)
		expect(c, "the router was charged", a.peerNI("9").Failures, transport.Failures{})
		expect(c, "messages dropped", router.Stats().Dropped.Put >= 25, true)
	})
}

func TestRouterLogsWhatItCannotSendOn(t *testing.T) {
	scenario(t, func(c *cluster) {
		var log sharedLog
		c.node("9 9@tcp1", asRouter, log.attach)
		a := c.node("1", routed("tcp1", "9"))
		c.wantError(a.put("11@tcp1", givenUpAfter(time.Second)), transport.ErrTimeout)
		expect(c, "the log names both ends", log.count(`it could not be sent on" from=12345-10.0.0.1@tcp type=GET source=10.0.0.1@tcp to=10.0.0.11@tcp1`) > 0, true)
	})
}

func TestUnroutableMessagesCostARouterNothing(t *testing.T) {
	scenario(t, func(c *cluster) {
		router, stranger := c.node("9 9@tcp1", asRouter), c.puppet("66", nil)
		for i := range 100 {
			stranger.send(router.ID(), wire.Header{Type: wire.Put, Src: at("66"), Dst: at(fmt.Sprintf("%d@tcp7", i))}, nil)
		}
		c.pass(0)
		s := router.Stats()
		expect(c, "peers, drops and buffers", [3]int{s.Peers, int(s.Dropped.Put), s.RouterPools[0].MostInUse}, [3]int{1, 100, 0})
	})
}

func TestBadRouteChangesNothing(t *testing.T) {
	scenario(t, func(c *cluster) {
		a := c.node("1")
		for _, route := range []transport.Route{routesTo("tcp", "9")[0], routesTo("tcp1", "9@tcp2")[0], routesTo("tcp1", "1")[0], {}} {
			c.wantError(a.AddRoute(route), transport.ErrInvalid)
		}
		expect(c, "routes and peers", len(a.Routes())+len(a.Peers()), 0)
	})
}

func TestRouteIsReplacedDuringItsCheck(t *testing.T) {
	scenario(t, func(c *cluster) {
		c.Cut(at("9"))
		a := c.node("1", routed("tcp1", "9"))
		route := routesTo("tcp1", "9")[0]
		c.must(errors.Join(a.RemoveRoute(route.Net, route.Gateway), a.AddRoute(route)))
		c.FailDials(at("9"), lnd.Unreachable)
		c.pass(time.Second)
		c.wantError(a.put("11@tcp1"), transport.ErrNoRoute)
	})
}

func TestGatewayIsCheckedOnEverySharedNet(t *testing.T) {
	scenario(t, func(c *cluster) {
		c.node("9 9@tcp1 9@o2ib", asRouter)
		c.node("11@o2ib", routed("tcp", "9@o2ib"))
		a := c.node("1 1@tcp1", routed("o2ib", "9"))
		c.must(a.AddPolicy(transport.Policy{Src: wire.MustParsePattern("tcp")}, -1))
		c.pass(10 * time.Minute)
		expect(c, "times that the router declared a net down", a.changed(transport.PeerInterfaceDown), 0)
	})
}
