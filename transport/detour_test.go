package transport_test

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

var routerFaults = map[string]func(c *cluster, router string){
	"unplugged":    func(c *cluster, router string) { c.Cut(at(router)); c.Cut(at(router + "@o2ib")) },
	"stopped":      func(c *cluster, router string) { c.Pause(at(router)); c.Pause(at(router + "@o2ib")) },
	"far side cut": func(c *cluster, router string) { c.Cut(at(router + "@o2ib")) },
}

// trickle sends pairs of PUTs, three seconds apart, which must all succeed at once.
func (m *member) trickle(target string, pairs int) {
	for range pairs {
		m.c.pass(3 * time.Second)
		m.burst(target, 2, givenUpAfter(time.Second))
	}
}

func TestNewNodeFindsTheLiveRouter(t *testing.T) {
	firstActs := map[string]func(a *member) error{
		"put":   func(a *member) error { return a.put("11@o2ib") },
		"flood": func(a *member) error { return errors.Join(a.flood("11@o2ib", 40)()...) },
		"ping": func(a *member) error {
			_, err := a.PingWith(a.c.t.Context(), transport.PingRequest{Target: wire.ProcessID{NID: at("11@o2ib")}, NoResend: true})
			return err
		},
	}
	for fault, breakRouter := range routerFaults {
		for act, first := range firstActs {
			for _, router := range []string{"8", "9"} {
				for _, listen := range []bool{false, true} {
					t.Run(fmt.Sprintf("%s %s/%s/listen=%v", router, fault, act, listen), func(t *testing.T) {
						scenario(t, func(c *cluster) {
							c.node("8 8@o2ib", asRouter)
							c.node("9 9@o2ib", asRouter)
							b := c.node("11@o2ib", routed("tcp", "8@o2ib 9@o2ib"))
							breakRouter(c, router)
							a := c.node("1", routed("o2ib", "8 9"), func(c *transport.Config) { c.Listen = listen })
							c.within(2*time.Second, func() {
								c.must(first(a))
								c.must(first(a))
								a.burst("11@o2ib", 8)
							})
							// The broken router is not tried again with anything that could be lost.
							a.trickle("11@o2ib", 6)
							b.gotNothingTwice()
						})
					})
				}
			}
		}
	}
}

func TestNewClientFindsTheLiveRouterOnAnotherNetwork(t *testing.T) {
	firstActs := map[string]func(a *member) error{
		"flood": func(a *member) error { return errors.Join(a.flood("11@o2ib", 40)()...) },
		"discover": func(a *member) error {
			_, err := a.Discover(a.c.t.Context(), at("11@o2ib"))
			return err
		},
		"ping": func(a *member) error {
			_, err := a.PingWith(a.c.t.Context(), transport.PingRequest{Target: wire.ProcessID{NID: at("11@o2ib")}, NoResend: true})
			return err
		},
	}
	for i, fault := range slices.Repeat([]string{"unplugged", "stopped", "far side cut", "closed"}, 2) {
		pid := []wire.PID{0, wire.LustrePID}[i/4] // with the second, it treats every peer as a kernel
		for act, first := range firstActs {
			for near, far := range map[string]string{"8": "8@o2ib", "9@tcp1": "9@o2ib"} {
				t.Run(fmt.Sprintf("%s %s/%s/pid=%d", near, fault, act, pid), func(t *testing.T) {
					scenario(t, func(c *cluster) {
						routers := map[string]*member{"8": c.node("8 8@o2ib", asRouter), "9@tcp1": c.node("9@tcp1 9@o2ib", asRouter)}
						b := c.node("11@o2ib", routed("tcp", "8@o2ib"), routed("tcp1", "9@o2ib"))
						switch fault {
						case "unplugged":
							c.Cut(at(near))
							c.Cut(at(far))
						case "stopped":
							c.Pause(at(near))
							c.Pause(at(far))
						case "far side cut":
							c.Cut(at(far))
						default:
							c.must(routers[near].Close())
						}
						a := c.node("1 2@tcp1", routed("o2ib", "8 9@tcp1"), asClient, func(c *transport.Config) { c.PID = pid })
						c.within(2*time.Second, func() {
							c.must(first(a))
							c.must(first(a))
							a.burst("11@o2ib", 8)
						})
						a.trickle("11@o2ib", 6)
						b.gotNothingTwice()
					})
				})
			}
		}
	}
}

func TestRouterThatLosesMessagesIsLeftAndTakenUpAgain(t *testing.T) {
	scenario(t, func(c *cluster) {
		a, _, _, _ := c.twoRouters()
		c.pass(0) // both routes are then proven
		c.Cut(at("8@o2ib"))
		c.within(time.Second, func() { a.burst("11@o2ib", 8, repeatable) })
		a.uses("11@o2ib", "1>9 9@o2ib>11@o2ib")
		c.Heal(at("8@o2ib"))
		a.trickle("11@o2ib", 6)
		a.uses("11@o2ib", "1>8 1>9 8@o2ib>11@o2ib 9@o2ib>11@o2ib")
	})
}

func TestSlowOrDeadDestinationCausesNoDetour(t *testing.T) {
	scenario(t, func(c *cluster) {
		a, _, _, b := c.twoRouters()
		c.Pause(at("11@o2ib"))
		wait := a.flood("11@o2ib", 8, repeatable)
		probes := c.count(func(m lndtest.Message) bool { return isPing(m) && m.From.NID == at("1") })
		c.pass(30 * time.Second)
		c.Resume(at("11@o2ib"))
		c.must(errors.Join(wait()...))
		expect(c, "resends", a.Stats().Resends, 0)
		expect(c, "probes are few", probes.Load() <= 14, true)
		b.gotNothingTwice()
	})
}

func TestPingThroughOneGateway(t *testing.T) {
	scenario(t, func(c *cluster) {
		a, _, _, _ := c.twoRouters()
		c.Cut(at("8@o2ib"))
		for gateway, answers := range map[string]bool{"8": false, "9": true} {
			_, err := a.PingWith(c.t.Context(), transport.PingRequest{Target: wire.ProcessID{NID: at("11@o2ib")}, Via: at(gateway)})
			expect(c, "answer through "+gateway, err == nil, answers)
		}
	})
}

func TestLostLocalLinkIsNotTheGatewaysFault(t *testing.T) {
	for _, lost := range []string{"1", "2"} {
		for _, during := range []bool{false, true} {
			scenario(t, func(c *cluster) {
				c.puppet("9", infoWith(wire.FeatureMultiRail|wire.FeatureDiscovery, allAt("9 9@tcp1")...))
				c.SetDelay(at("9"), 100*time.Millisecond)
				a := c.node("1 2", asClient, routed("tcp1", "9"))
				if !during {
					c.pass(time.Second)
				}
				c.SetLink(at(lost), false)
				c.pass(5 * time.Minute)
				expect(c, "times that the route went down", a.changed(transport.RouteDown), 0)
				c.Cut(at("9"))
				c.pass(3 * time.Minute)
				expect(c, "live routes once the gateway is dead", a.liveRoutes(), "")
			})
		}
	}
}

func TestRoutedPingAndPushesShareASource(t *testing.T) {
	scenario(t, func(c *cluster) {
		c.node("9 9@tcp1", asRouter)
		c.node("11@tcp1", routed("tcp", "9@tcp1"))
		a := c.node("1 2", routed("tcp1", "9"))
		from := func(nid string) func(lndtest.Message) bool {
			return func(m lndtest.Message) bool {
				return (isPing(m) || isPush(m)) && m.To.NID == at("11@tcp1") && m.Header.Src == at(nid)
			}
		}
		first, second := c.count(from("1")), c.count(from("2"))
		a.burst("11@tcp1", 1)
		c.must(a.AddInterface(c.t.Context(), a.spec(at("3"))))
		c.pass(0)
		expect(c, "a ping and two pushes from one NID", max(first.Load(), second.Load()), 3)
	})
}

func TestAnswersLeaveARemovedRoute(t *testing.T) {
	scenario(t, func(c *cluster) {
		a, _, _, b := c.twoRouters()
		acks := c.count(func(m lndtest.Message) bool { return m.Header.Type == wire.Ack && m.To.NID == at("8@o2ib") })
		via8 := func(r *transport.Request) { r.Via = at("8") }
		tcp := wire.MustParseNet("tcp")
		c.must(b.RemoveRoute(tcp, at("8@o2ib")))
		a.burst("11@o2ib", 4, via8)
		expect(c, "ACKs through the removed route", acks.Load(), 0)
		c.must(b.RemoveRoute(tcp, at("9@o2ib")))
		a.burst("11@o2ib", 4, via8)
		expect(c, "ACKs that go back the way they came, for want of a route", acks.Load(), 4)
	})
}

func TestRouteThatOneDestinationLostIsSuspectForAll(t *testing.T) {
	scenario(t, func(c *cluster) {
		a, _, _, _ := c.twoRouters()
		c.node("12@o2ib", routed("tcp", "8@o2ib 9@o2ib"))
		a.burst("12@o2ib", 2)
		c.Cut(at("8@o2ib"))
		a.burst("11@o2ib", 2, repeatable)
		a.uses("12@o2ib", "1>9 9@o2ib>12@o2ib")
	})
}

func TestRequestsThatTimeOutSoonStillFindTheLiveRouter(t *testing.T) {
	scenario(t, func(c *cluster) {
		a, _, _, _ := c.twoRouters()
		c.pass(0) // The pings that prove the routes must not straddle the cut.
		c.Cut(at("8@o2ib"))
		hurried := givenUpAfter(100 * time.Millisecond)
		for range 20 {
			_ = a.put("11@o2ib", hurried)
		}
		a.burst("11@o2ib", 20, hurried)
	})
}

func TestSilentLocalNIIsNotTheGatewaysFault(t *testing.T) {
	for _, silent := range []string{"1", "2"} {
		scenario(t, func(c *cluster) {
			c.puppet("9", infoWith(wire.FeatureMultiRail|wire.FeatureDiscovery, allAt("9 9@tcp1")...))
			a := c.node("1 2", asClient, routed("tcp1", "9"))
			c.pass(time.Second)
			c.Cut(at(silent))
			c.pass(5 * time.Minute)
			expect(c, "times that the route went down", a.changed(transport.RouteDown), 0)
			c.Cut(at("9"))
			c.pass(3 * time.Minute)
			expect(c, "live routes once the gateway is dead", a.liveRoutes(), "")
		})
	}
}
