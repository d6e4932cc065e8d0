package transport_test

import (
	"errors"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

func onlyTarget(r *transport.Request) { r.OnlyTarget = true }

func firstRailHas(credits int) tweak {
	return func(c *transport.Config) { c.Interfaces[0].Credits = credits }
}

// senderToTwoPeers is a node with rails 1 and 2 that has already talked to its
// peers, 11 12 and 21 22.
func (c *cluster) senderToTwoPeers(firstRailCredits int) *member {
	c.node("11 12")
	c.node("21 22")
	a := c.node("1 2", firstRailHas(firstRailCredits))
	a.burst("11", 8)
	a.burst("21", 8)
	return a
}

// A silent path does not say which of its ends is dead. A message that waits for
// the credits it holds at either would inherit them, and go the same way.
func TestS51_MessagesBehindASilentPathLeaveToo(t *testing.T) {
	const atTheReport, atTheCut = 300 * time.Millisecond, 500 * time.Millisecond
	for name, test := range map[string]struct {
		dead, shunned, target string
		railCredits           int
		after, limit          time.Duration
	}{
		"at the peer NI":               {"11", "12", "11", 0, 0, atTheReport},
		"at the peer NI, late":         {"11", "12", "11", 0, atTheReport, atTheCut},
		"at the rail":                  {"1", "2", "11", 4, 0, atTheReport},
		"at the rail, late":            {"1", "2", "11", 4, atTheReport, atTheCut},
		"at the live peer NI":          {"1", "12", "11", 0, 0, atTheReport},
		"at the live rail":             {"11", "2", "11", 4, 0, atTheReport},
		"at the rail, to another peer": {"1", "2", "21", 4, atTheReport, atTheCut},
	} {
		t.Run(name, func(t *testing.T) {
			scenario(t, func(c *cluster) {
				a := c.senderToTwoPeers(test.railCredits)
				c.pass(0)
				c.Cut(at(test.dead))
				stuck := a.flood("11", 9, bulk, leavingFrom("1"), onlyTarget)
				c.pass(test.after)
				c.must(a.SetHealth(at(test.shunned), selector.MaxHealth-1))
				c.within(test.limit, func() { c.must(a.put(test.target)) })
				stuck()
			})
		})
	}
}

// H5 spares a rail that has just received something, so its health shows nothing.
func TestOtherPeersMessagesLeaveARailThatDiesUnderTraffic(t *testing.T) {
	scenario(t, func(c *cluster) {
		a := c.senderToTwoPeers(4)
		c.SetDelay(at("1"), 5*time.Millisecond)
		stuck := a.flood("11", 40, bulk, onlyTarget, leavingFrom("1"), givenUpAfter(3*time.Second))
		c.pass(22 * time.Millisecond)
		c.Cut(at("1"))
		c.within(time.Second, func() { c.must(errors.Join(a.flood("21", 100)()...)) })
		stuck()
	})
}

// An NI that died long ago may show it by no more than one timeout's worth of health.
func TestNoDetourLeadsToAnNIKnownToBeDead(t *testing.T) {
	for name, test := range map[string]struct {
		longDead, dying, target string
		railCredits             int
		wishes                  []wish
	}{
		"a peer NI": {"12", "1", "11", 0, []wish{leavingFrom("2")}},
		"a rail":    {"2", "11", "21", 4, nil},
	} {
		t.Run(name, func(t *testing.T) {
			scenario(t, func(c *cluster) {
				a := c.senderToTwoPeers(test.railCredits)
				c.pass(0)
				c.Cut(at(test.longDead))
				c.must(a.SetHealth(at(test.longDead), 900))
				c.pass(time.Minute)

				c.Cut(at(test.dying))
				stuck := a.flood("11", 9, bulk, onlyTarget, leavingFrom("1"))
				c.pass(0)
				c.must(errors.Join(a.flood(test.target, 6, test.wishes...)()...))
				stuck()
			})
		})
	}
}

// Clearing a rail's queue returns peer credits, which must not start a message
// that still waits on the silent path.
func TestSilentPathsOwnWaitersLeaveFirst(t *testing.T) {
	scenario(t, func(c *cluster) {
		c.node("11 12")
		c.node("21")
		a := c.node("2 1", firstRailHas(2))
		a.burst("11", 8)
		a.burst("11", 1, onlyTarget, leavingFrom("1"))
		a.burst("21", 2)
		c.pass(0)
		c.Pause(at("21"))
		railHolders := a.flood("21", 3, bulk, leavingFrom("2"))
		c.Cut(at("1"))
		lost := a.flood("11", 1, onlyTarget, leavingFrom("1"))
		c.pass(0)
		peerHolders := a.flood("11", 16, leavingFrom("2"))
		waiters := a.flood("11", 4, onlyTarget)
		c.pass(400 * time.Millisecond)
		c.Resume(at("21"))
		c.must(errors.Join(slices.Concat(waiters(), peerHolders(), railHolders())...))
		lost()
	})
}

func TestDeadPeerTakesNoOtherOffItsChosenRail(t *testing.T) {
	for name, test := range map[string]struct {
		target    string
		wishes    []wish
		holdsRail bool // the dead peer's messages have all its credits
	}{
		"by policy":         {"21", nil, false},
		"by route priority": {"41@tcp2", nil, true},
		"by Via":            {"41@tcp2", []wish{func(r *transport.Request) { r.Via = at("31") }}, true},
	} {
		t.Run(name, func(t *testing.T) {
			scenario(t, func(c *cluster) {
				c.node("11")
				c.node("21 22@tcp1")
				c.node("31 31@tcp2", asRouter)
				c.node("32@tcp1 32@tcp2", asRouter)
				c.node("41@tcp2", routed("tcp", "31@tcp2"), routed("tcp1", "32@tcp2"))
				a := c.node("1 2@tcp1", firstRailHas(4), routed("tcp2", "31 32@tcp1"), func(c *transport.Config) {
					c.Routes[1].Priority = 9
					c.Policies = []transport.Policy{{Src: wire.MustParsePattern("tcp")}}
				})
				a.burst("11", 2)
				a.burst(test.target, 8)
				c.pass(time.Second)
				c.Cut(at("11"))
				c.SetDelay(at("1"), 5*time.Millisecond)
				lost := a.flood("11", 1, givenUpAfter(2*time.Second))
				if test.holdsRail {
					defer a.flood("11", 8, bulk, givenUpAfter(2*time.Second))()
				}
				paths := c.attempts(func() { c.must(errors.Join(a.flood(test.target, 300, append(test.wishes, bulk)...)()...)) })
				expect(c, "the spare is used", slices.ContainsFunc(paths, func(p string) bool { return strings.HasPrefix(p, "2@") }), false)
				lost()
			})
		})
	}
}

// The client drops what comes through another gateway than its own.
func TestRepliesKeepToTheirGateway(t *testing.T) {
	for name, upset := range map[string]func(c *cluster, server, gateway *member){
		"another peer dies": func(c *cluster, server, _ *member) {
			c.Cut(at("11"))
			server.flood("11", 8, bulk, givenUpAfter(time.Second))()
		},
		"its route goes down": func(c *cluster, server, gateway *member) {
			c.must(server.SetHealth(at("31"), 900)) // only then does the full ranking run, and name a route
			c.pass(20 * time.Millisecond)
			c.must(gateway.SetForwarding(false))
		},
	} {
		t.Run(name, func(t *testing.T) {
			scenario(t, func(c *cluster) {
				c.node("11")
				gateway := c.node("31 31@tcp2", asRouter)
				c.node("32@tcp1 32@tcp2", asRouter)
				server := c.node("1 2@tcp1", firstRailHas(4), routed("tcp2", "31 32@tcp1"))
				client := c.node("41@tcp2", routed("tcp", "31@tcp2"), func(c *transport.Config) { c.DropAsymmetric = true })
				client.burst("1", 4)
				server.burst("11", 2)
				c.pass(time.Second)
				c.SetDelay(at("1"), 20*time.Millisecond)
				var gets sync.WaitGroup
				failures := make([]error, 40)
				for i := range failures {
					gets.Go(func() {
						_, failures[i] = client.Get(c.t.Context(), client.request("1", func(r *transport.Request) { r.Ack, r.Data = false, make([]byte, 300<<10) }))
					})
				}
				c.pass(0)
				upset(c, server, gateway)
				gets.Wait()
				c.must(errors.Join(failures...))
			})
		})
	}
}

func TestS51_WaitingMessagesLeaveARouteThatGoesDown(t *testing.T) {
	scenario(t, func(c *cluster) {
		c.node("11 11@tcp1", asRouter)
		c.node("12 12@tcp1", asRouter)
		c.node("21@tcp1", routed("tcp", "11@tcp1 12@tcp1"))
		a := c.node("1", routed("tcp1", "11 12"))
		a.burst("21@tcp1", 8)
		c.pass(time.Second)
		c.SetDelay(at("1"), 5*time.Millisecond)
		wait := a.flood("21@tcp1", 200, bulk, givenUpAfter(20*time.Second))
		c.pass(20 * time.Millisecond)
		c.SetLink(at("11@tcp1"), false)
		c.pass(20 * time.Millisecond)
		expect(c, "routes down", a.changed(transport.RouteDown), 1)

		paths := c.attempts(func() { wait() })
		late := len(slices.DeleteFunc(paths, func(path string) bool { return path != "1>11" }))
		if credits := a.peerNI("11").Credits; late > credits {
			t.Errorf("%d more went to the gateway, though only %d can have held its credits", late, credits)
		}
	})
}
