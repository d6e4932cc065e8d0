package transport_test

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/lnd/fault"
	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// eachEnd runs f for each of the four NIDs of two nodes.
func eachEnd(a, b *member, f func(nid wire.NID)) {
	for _, nid := range slices.Concat(a.NIDs(), b.NIDs()) {
		a.c.t.Log("the fault is at", nid)
		f(nid)
	}
}

func TestF28_F12_SilentRailCostsUnderASecondAndReturnsWithinSix(t *testing.T) {
	railLayouts(t, func(c *cluster, a, b *member) {
		eachEnd(a, b, func(nid wire.NID) {
			for _, outage := range []time.Duration{0, 3 * time.Second, 4 * time.Minute} {
				c.Cut(nid)
				c.within(time.Second, func() { c.must(errors.Join(a.flood("11", 24, repeatable, bulk)()...)) })
				c.pass(outage)
				c.within(time.Second, func() { a.burst("11", 50, repeatable) })
				c.within(time.Millisecond, func() { a.burst("11", 50) })
				c.Heal(nid)
				c.pass(6 * time.Second)
				a.usesEveryRail(b)
			}
		})
	})
}

func TestF28_S30_SilentRailFailsUnmarkedMessagesPromptlyAndRepeatsNone(t *testing.T) {
	railLayouts(t, func(c *cluster, a, b *member) {
		eachEnd(a, b, func(nid wire.NID) {
			c.Cut(nid)
			c.within(time.Second, func() {
				failures := a.flood("11", 24, bulk)()
				expect(c, "some fail", len(failures) > 0 && len(failures) <= 2, true) // one a connection was written
				for _, err := range failures {
					c.wantError(err, transport.ErrMayHaveArrived)
				}
			})
			c.Heal(nid)
			c.pass(6 * time.Second)
			a.usesEveryRail(b)
		})
		b.gotNothingTwice()
	})
}

func TestLostAnswersAloneShowASilentRail(t *testing.T) {
	railLayouts(t, func(c *cluster, a, b *member) {
		var once sync.Once
		c.Observe(func(m lndtest.Message) {
			if isData(m) {
				once.Do(func() { c.Cut(m.To.NID) })
			}
		})
		c.within(time.Second, func() { c.must(a.put("11", repeatable)) })
	})
}

func TestF9_H8_LinkGoesDownAndComesBack(t *testing.T) {
	railLayouts(t, func(c *cluster, a, b *member) {
		peerSees := func() (up int) {
			peer, _ := b.Peer(a.ID())
			for _, ni := range peer.NIs {
				if ni.Up {
					up++
				}
			}
			return up
		}
		c.SetDelay(at("11"), time.Millisecond)
		for i, nid := range a.NIDs() {
			wait := a.flood("11", 40, repeatable, bulk)
			c.SetLink(nid, false)
			c.within(100*time.Millisecond, func() { c.must(errors.Join(wait()...)) })
			c.pass(time.Second)
			expect(c, "this and the other are up", [2]bool{a.Interfaces()[i].Up, a.Interfaces()[1-i].Up}, [2]bool{false, true})
			expect(c, "NIs that the peer sees up", peerSees(), 1)
			c.SetLink(nid, true)
			c.pass(time.Second)
			expect(c, "NIs that the peer sees up", peerSees(), 2)
			a.usesEveryRail(b)
		}
		expect(c, "events", [2]int{a.changed(transport.InterfaceDown), a.changed(transport.InterfaceUp)}, [2]int{2, 2})
	})
}

func TestPeersLinkGoesDownAndComesBack(t *testing.T) {
	railLayouts(t, func(c *cluster, a, b *member) {
		for _, nid := range b.NIDs() {
			c.SetLink(nid, false)
			c.within(100*time.Millisecond, func() { c.must(errors.Join(a.flood("11", 40, repeatable)()...)) })
			c.pass(time.Minute)
			c.SetLink(nid, true)
			c.pass(6 * time.Second)
			a.usesEveryRail(b)
		}
	})
}

func TestF13_S36_S38_S41_FixedSourceThenAllRails(t *testing.T) {
	scenario(t, func(c *cluster) {
		a, b := c.node("1 2 3@tcp1 4@tcp1"), c.node("11 12 13@tcp1 14@tcp1")
		a.uses("11", "3@tcp1>13@tcp1 3@tcp1>14@tcp1", leavingFrom("3@tcp1"))
		a.usesEveryRail(b)
	})
}

// TCP has far more credits than RDMA, and must not win by that alone.
func TestS36_CreditTotalsDoNotRank(t *testing.T) {
	scenario(t, func(c *cluster) {
		a := c.node("1 2@tcp1", func(c *transport.Config) { c.Interfaces[0].Credits, c.Interfaces[0].PeerCredits = 8192, 256 })
		b := c.node("11 12@tcp1")
		a.burst("11", 1)
		a.usesEveryRail(b)
	})
}

func TestS36_ARailThatOwesAnswersGetsLess(t *testing.T) {
	scenario(t, func(c *cluster) {
		a, _ := c.node("1 2@tcp1"), c.node("11 12@tcp1")
		a.burst("11", 1)
		c.SetDelay(at("11"), 20*time.Millisecond)
		wait := a.flood("11", 1, leavingFrom("1"))
		c.pass(time.Millisecond)
		expect(c, "paths", fmt.Sprint(slices.Compact(a.pathsOf("11", 4))), "[2@tcp1>12@tcp1]")
		c.must(errors.Join(wait()...))
	})
}

func TestF25_PolicyPrefersANetUntilItIsDeleted(t *testing.T) {
	scenario(t, func(c *cluster) {
		a, b := c.node("1 2@tcp1"), c.node("11 12@tcp1")
		c.must(a.AddPolicy(transport.Policy{Src: wire.MustParsePattern("o2ib7")}, -1))
		a.burst("11", 1)
		a.usesEveryRail(b)
		c.wantError(a.AddPolicy(transport.Policy{}, -1), transport.ErrInvalid)
		c.must(a.AddPolicy(transport.Policy{Src: wire.MustParsePattern("tcp1"), Priority: 1}, -1))
		a.uses("11", "2@tcp1>12@tcp1")
		e, err := a.Explain(at("11"))
		c.must(err)
		expect(c, "reasons", fmt.Sprint(e.Reasons), "[not 10.0.0.1@tcp -> 10.0.0.11@tcp: a policy ranks the local network lower]")
		c.must(a.RemoveInterface(c.t.Context(), at("2@tcp1")))
		a.uses("11", "1>11")
	})
}

func TestF27_SlowIsNotDead(t *testing.T) {
	railLayouts(t, func(c *cluster, a, b *member) {
		c.SetDelay(at("11"), 50*time.Millisecond)
		wait := a.flood("11", 200, bulk)
		c.pass(200 * time.Millisecond)
		for _, nid := range b.NIDs() {
			c.Pause(nid)
		}
		c.pass(2 * time.Second)
		for _, nid := range b.NIDs() {
			c.Resume(nid)
		}
		c.must(errors.Join(wait()...))
		s := a.Stats()
		expect(c, "failures", s.Failures, transport.Failures{})
		expect(c, "resends, timeouts and silences", int(s.Resends+s.ResponseTimeouts)+a.changed(transport.PathSilent), 0)
	})
}

func TestOnlyPathIsWaitedFor(t *testing.T) {
	scenario(t, func(c *cluster) {
		a, b := c.node("1"), c.node("11")
		a.burst("11", 1)
		c.Cut(at("11"))
		wait := a.flood("11", 30, bulk)
		c.pass(30 * time.Second)
		c.Heal(at("11"))
		c.must(errors.Join(wait()...))
		b.gotNothingTwice()
		c.pass(time.Second)
		expect(c, "silent paths", len(a.peerNI("11").SilentFrom), 0)
	})
}

func TestRailDeadFromTheStart(t *testing.T) {
	for _, tweaks := range [][]tweak{{}, {asClient}, {staticPeer("11 12")}, {asClient, staticPeer("11 12")}} {
		for _, dead := range allAt("1 2 12") {
			scenario(t, func(c *cluster) {
				t.Log(len(tweaks), "tweaks; the dead NID is", dead)
				c.Cut(dead)
				b, a := c.node("11 12"), c.node("1 2", tweaks...)
				c.within(2*time.Second, func() { a.burst("11", 20) }) // discovery and the first PUT may each meet it
				c.pass(2 * time.Minute)
				c.Heal(dead)
				c.pass(6 * time.Second)
				a.burst("11", 1)
				c.pass(0)
				a.usesEveryRail(b)
			})
		}
	}
}

func TestPeerThatWasDownAtFirstGetsAllItsRailsBack(t *testing.T) {
	scenario(t, func(c *cluster) {
		a := c.node("1", staticPeer("11 12"))
		c.wantError(a.put("11"))
		c.pass(time.Minute)
		b := c.node("11 12")
		a.burst("11", 1)
		c.pass(time.Second)
		a.usesEveryRail(b)
	})
}

// probeTimes returns when pings leave while d passes.
func (c *cluster) probeTimes(d time.Duration, fail bool) (times []time.Duration) {
	var mu sync.Mutex
	start := time.Now()
	defer c.Intercept(func(m lndtest.Message) (action lndtest.Action) {
		if m.Header.Type == wire.Get && m.Header.Portal == wire.PingPortal {
			mu.Lock()
			defer mu.Unlock()
			times = append(times, time.Since(start))
			if fail {
				action.Fail.Status = lnd.RemoteDropped
			}
		}
		return action
	})()
	c.pass(d)
	mu.Lock()
	defer mu.Unlock()
	return slices.Clone(times)
}

func TestF7_H7_ProbesBackOffAndCostNoHealth(t *testing.T) {
	for _, nid := range allAt("1 11") {
		scenario(t, func(c *cluster) {
			c.node("11")
			a := c.node("1")
			a.burst("11", 1)
			c.must(a.SetHealth(nid, 300))
			times := c.probeTimes(time.Minute, true)
			limit, last := 100*time.Millisecond, time.Duration(0)
			for _, when := range times {
				if gap := when - last; gap < limit*3/4 || gap > limit+50*time.Millisecond {
					t.Fatalf("probes at %v: a gap of %v, want about %v", times, gap, limit)
				}
				limit, last = min(2*limit, 5*time.Second), when
			}
			expect(c, "still probing", last > 54*time.Second, true)
			expect(c, "lost health", a.lostHealth()[0]+a.lostHealth()[1], 700)
			expect(c, "probes to full health", len(c.probeTimes(time.Minute, false)), 6)
			expect(c, "lost health", a.lostHealth(), [2]int{})
		})
	}
}

func TestH7_StrangerIsNotProbed(t *testing.T) {
	scenario(t, func(c *cluster) {
		c.wantError(c.node("1").put("11"))
		expect(c, "probes", len(c.probeTimes(time.Minute, false)), 0)
	})
}

func TestF8_RecoveryLimitEndsProbesUntilThePeerSpeaks(t *testing.T) {
	scenario(t, func(c *cluster) {
		a, b := c.node("1", func(c *transport.Config) { c.RecoveryLimit = 10 * time.Second }), c.node("11")
		a.burst("11", 1)
		c.must(a.SetHealth(at("11"), 0))
		times := c.probeTimes(time.Minute, true)
		expect(c, "probes end in time", len(times) > 3 && times[len(times)-1] <= 10*time.Second, true)
		expect(c, "probe count", a.peerNI("11").Probes, 0)
		b.burst("1", 1)
		c.pass(time.Second)
		expect(c, "health", a.peerNI("11").Health, 1000)
	})
}

func TestF10_ExhaustedInterfaceIsAnnouncedDown(t *testing.T) {
	scenario(t, func(c *cluster) {
		router := c.node("9 9@tcp1", asRouter)
		a := c.node("1 2", routed("tcp1", "9"))
		c.must(a.SetHealth(at("2"), 0))
		c.pass(0)
		up := func() [4]bool {
			return [4]bool{a.local("1").Up, a.local("2").Up, router.peerNI("1").Up, router.peerNI("2").Up}
		}
		expect(c, "up", up(), [4]bool{true, false, true, false})
		c.pass(time.Second)
		expect(c, "up", up(), [4]bool{true, true, true, true})
		expect(c, "health", a.local("2").Health, 1000)
	})
}

func TestH3_BrokenConnectionIsOneIncident(t *testing.T) {
	scenario(t, func(c *cluster) {
		c.node("11")
		a := c.node("1")
		a.burst("11", 1)
		c.SetDelay(at("11"), time.Second)
		wait := a.flood("11", 8)
		c.pass(0)
		c.Reset(at("1"), at("11"))
		expect(c, "failures", len(wait()), 8)
		expect(c, "count", a.peerNI("11").Failures[lnd.RemoteDropped], 8)
		expect(c, "lost health", a.lostHealth(), [2]int{0, 100})
	})
}

func TestH5_DeadPeersDoNotDisableTheNode(t *testing.T) {
	scenario(t, func(c *cluster) {
		a := c.node("1")
		c.node("30", noDiscovery)
		a.burst("30", 1)
		var waits []func() []error
		for i := 11; i < 21; i++ {
			c.node(fmt.Sprint(i))
			a.burst(fmt.Sprint(i), 1)
		}
		for i := 11; i < 21; i++ {
			c.Cut(at(fmt.Sprint(i)))
			waits = append(waits, a.flood(fmt.Sprint(i), 2, bulk))
		}
		for _, wait := range waits {
			expect(c, "failures", len(wait()), 2)
		}
		a.burst("30", 1)
	})
}

func TestS45_UnhealthyInterfaceRecoversWithNoLiveWitness(t *testing.T) {
	scenario(t, func(c *cluster) {
		c.node("11", noDiscovery)
		a := c.node("1", asClient)
		c.must(a.SetHealth(at("1"), 100))
		c.wantError(a.put("11"), transport.ErrNoHealthyInterface)
		c.pass(200 * time.Millisecond)
		a.burst("11", 1)
	})
}

func TestAilingRailFindsAnotherWitness(t *testing.T) {
	scenario(t, func(c *cluster) {
		a, gone, b := c.node("1 2@tcp1"), c.node("21@tcp1"), c.node("11 12@tcp1")
		a.burst("21@tcp1", 1)
		c.must(gone.Close())
		c.must(a.SetHealth(at("2@tcp1"), 900))
		c.must(a.load("11", func() { c.pass(6 * time.Second) }))
		a.usesEveryRail(b)
	})
}

func TestH9_HealthOff(t *testing.T) {
	scenario(t, func(c *cluster) {
		b := c.node("11 12@tcp1")
		a := c.node("1 2@tcp1", func(c *transport.Config) { c.HealthSensitivity = transport.Off })
		a.burst("11", 2)
		undo := a.failSends(lnd.RemoteDropped, 1)
		c.wantError(a.put("11"), fault.ErrInjected)
		undo()
		expect(c, "lost health", a.lostHealth(), [2]int{})
		c.Cut(at("11"))
		c.within(time.Second, func() { a.burst("11", 8, repeatable) })
		c.Heal(at("11"))
		c.pass(6 * time.Second)
		a.usesEveryRail(b)
	})
}

func TestProbesResumeWhenANetIsAddedBack(t *testing.T) {
	scenario(t, func(c *cluster) {
		a, b := c.node("1 2@tcp1"), c.node("11 12@tcp1")
		a.burst("11", 2)
		c.must(a.RemoveInterface(c.t.Context(), at("2@tcp1")))
		c.must(a.SetHealth(at("12@tcp1"), 0))
		c.must(a.AddInterface(c.t.Context(), a.spec(at("2@tcp1"))))
		c.pass(time.Second)
		a.usesEveryRail(b)
	})
}
