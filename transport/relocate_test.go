package transport_test

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/transport"
)

func onlyTarget(r *transport.Request) { r.OnlyTarget = true }

func firstRailHas(credits int) tweak {
	return func(c *transport.Config) { c.Interfaces[0].Credits = credits }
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
				c.node("11 12")
				c.node("21 22")
				a := c.node("1 2", firstRailHas(test.railCredits))
				a.burst("11", 8)
				a.burst("21", 8)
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
		c.node("11 12")
		c.node("21 22")
		a := c.node("1 2", firstRailHas(4))
		a.burst("11", 8)
		a.burst("21", 8)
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
				c.node("11 12")
				c.node("21 22")
				a := c.node("1 2", firstRailHas(test.railCredits))
				a.burst("11", 8)
				a.burst("21", 8)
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
