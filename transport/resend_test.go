package transport_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/lnd/fault"
	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

var (
	dialStatuses   = []lnd.Status{lnd.AddressError, lnd.Unreachable, lnd.ConnectError, lnd.Rejected}
	localStatuses  = []lnd.Status{lnd.LocalInterrupt, lnd.LocalDropped, lnd.LocalAborted, lnd.LocalNoRoute, lnd.LocalTimeout, lnd.LocalError}
	remoteStatuses = []lnd.Status{lnd.RemoteDropped, lnd.RemoteError, lnd.RemoteTimeout}
)

// eachStatus plays a scenario in which a has reached b, whose primary NID is 11.
func eachStatus(t *testing.T, statuses []lnd.Status, aNIDs, bNIDs string, play func(c *cluster, a *member, status lnd.Status)) {
	for _, status := range statuses {
		t.Run(status.String(), func(t *testing.T) {
			scenario(t, func(c *cluster) {
				c.node(bNIDs)
				a := c.node(aNIDs)
				a.burst("11", 4)
				play(c, a, status)
			})
		})
	}
}

// lostHealth returns what the local NIs lack together, and what the peer NIs do.
func (m *member) lostHealth() (lost [2]int) {
	for _, local := range m.Interfaces() {
		lost[0] += 1000 - local.Health
	}
	for _, peer := range m.Peers() {
		for _, ni := range peer.NIs {
			lost[1] += 1000 - ni.Health
		}
	}
	return lost
}

func TestS1_S2_S3_S4_S5_S48_F2_FailedDialIsCountedAndResentFromItsSource(t *testing.T) {
	for _, status := range dialStatuses {
		scenario(t, func(c *cluster) {
			c.node("11", noDiscovery)
			a := c.node("1 2")
			a.burst("11", 1)
			c.Reset(at("11"), wire.AnyNID())
			c.FailDials(at("11"), status)
			c.pass(0)
			var err error
			paths := c.attempts(func() { err = a.put("11") })
			c.pass(0)
			var failure *transport.Error
			if !errors.As(err, &failure) || failure.Status != status || failure.MayHaveArrived {
				t.Fatalf("got %#v, want %v", err, status)
			}
			pin, _ := a.Preferred(at("11"))
			expect(c, "attempts", strings.Join(paths, " "), strings.TrimSpace(strings.Repeat(shortNID(pin)+">11 ", 3)))
			var want transport.Failures
			want[status] = 3
			expect(c, "counters", a.peerNI("11").Failures, want)
			expect(c, "lost health", a.lostHealth(), [2]int{0, 300})
		})
	}
}

func TestS6_UnexpectedFailureIsNotResent(t *testing.T) {
	eachStatus(t, []lnd.Status{lnd.Unexpected}, "1 2", "11 12", func(c *cluster, a *member, status lnd.Status) {
		a.failSends(status, 1)
		c.wantError(a.put("11", repeatable), fault.ErrInjected)
		expect(c, "resends", a.Stats().Resends, 0)
		expect(c, "lost health", a.lostHealth(), [2]int{})
	})
}

func TestF1_S25_LocalFailureOfTheOnlyNI(t *testing.T) {
	eachStatus(t, localStatuses, "1", "11", func(c *cluster, a *member, status lnd.Status) {
		a.failSends(status, 1)
		c.wantError(a.put("11"), fault.ErrInjected)
		expect(c, "resends", a.Stats().Resends, 0)
		expect(c, "lost health", a.lostHealth(), [2]int{100, 0})
		expect(c, "count", a.local("1").Failures[status], 1)
	})
}

func TestF2_F4_S23_S29_RemoteFailureChargesThePeerAlone(t *testing.T) {
	for _, nids := range [][2]string{{"1", "11"}, {"1 2", "11 12"}} {
		eachStatus(t, remoteStatuses, nids[0], nids[1], func(c *cluster, a *member, status lnd.Status) {
			a.failSends(status, 1)
			c.wantError(a.put("11"), fault.ErrInjected)
			resends := map[lnd.Status]int{lnd.RemoteDropped: 2}[status]
			expect(c, "resends", a.Stats().Resends, uint64(resends))
			expect(c, "lost health", a.lostHealth(), [2]int{0, 100 + 100*resends})
		})
	}
}

func TestF3_S24_S27_S33_LocalFailureIsResentRetryCountTimes(t *testing.T) {
	eachStatus(t, localStatuses, "1 2", "11 12", func(c *cluster, a *member, status lnd.Status) {
		a.failSends(status, 1)
		c.wantError(a.put("11"), fault.ErrInjected)
		want := [2]uint64{2, 1}
		if status == lnd.LocalError {
			want = [2]uint64{}
		}
		expect(c, "resends and failed resends", [2]uint64{a.Stats().Resends, a.Stats().FailedResends}, want)
		expect(c, "lost health", a.lostHealth(), [2]int{100 + 100*int(want[0]), 0})
	})
}

func TestF5_S28_NetworkTimeoutChargesBothEnds(t *testing.T) {
	eachStatus(t, []lnd.Status{lnd.NetworkTimeout}, "1 2", "11 12", func(c *cluster, a *member, status lnd.Status) {
		a.failSends(status, 1)
		c.wantError(a.put("11"), fault.ErrInjected)
		expect(c, "resends", a.Stats().Resends, 0)
		expect(c, "lost health", a.lostHealth(), [2]int{100, 100})
	})
}

func TestF6_S34_S35_EveryKindOfMessageIsResent(t *testing.T) {
	for _, kind := range []wire.MsgType{wire.Put, wire.Get, wire.Ack, wire.Reply} {
		eachStatus(t, []lnd.Status{lnd.LocalDropped, lnd.RemoteDropped, lnd.ConnectError}, "1 2", "11 12", func(c *cluster, a *member, status lnd.Status) {
			var count atomic.Int32
			c.Intercept(func(m lndtest.Message) (action lndtest.Action) {
				if m.Header.Type == kind && count.Add(1) == 1 {
					action.Fail.Status = status
				}
				return action
			})
			a.burst("11", 1)
			r := a.request("11")
			r.Data = make([]byte, 9000)
			_, err := a.Get(c.t.Context(), r)
			c.must(err)
			expect(c, "data is right", slices.Equal(r.Data, offered[:9000]), true)
			if kind == wire.Put || kind == wire.Get {
				expect(c, "successful resends", a.Stats().SuccessfulResends, 1)
			}
		})
	}
}

func TestS30_S50_OnlyARepeatableMessageIsSentTwice(t *testing.T) {
	railLayouts(t, func(c *cluster, a, b *member) {
		var doubt atomic.Bool
		c.Intercept(func(m lndtest.Message) (action lndtest.Action) {
			if isData(m) && doubt.CompareAndSwap(true, false) {
				action.Fail, action.Delay = lnd.Result{Status: lnd.RemoteDropped, MayHaveArrived: true}, time.Millisecond
			}
			return action
		})
		doubt.Store(true)
		c.within(time.Millisecond, func() { c.wantError(a.put("11"), transport.ErrMayHaveArrived) })
		c.pass(time.Second)
		expect(c, "deliveries", b.deliveries()[c.serial.Load()], 1)
		doubt.Store(true)
		c.must(a.put("11", repeatable))
		c.pass(time.Second)
		expect(c, "deliveries", b.deliveries()[c.serial.Load()], 2)
	})
}

func TestS31_S32_TimeoutsAndTheirOrder(t *testing.T) {
	scenario(t, func(c *cluster) {
		a, b := c.node("1"), c.node("11")
		config := a.Config()
		expect(c, "defaults", fmt.Sprint(config.FailoverDelay, config.LNDTimeout, config.TransactionTimeout), "500ms 50s 3m0s")
		a.burst("11", 1)
		c.must(b.faults.Add(fault.Rule{Portals: []uint32{testPortal}, Rate: 1}))
		for set, want := range map[time.Duration]time.Duration{0: 3 * time.Minute, 7 * time.Second: 7 * time.Second} {
			start := time.Now()
			c.wantError(a.put("11", givenUpAfter(set)), transport.ErrTimeout, transport.ErrMayHaveArrived)
			expect(c, "time taken", time.Since(start).Truncate(200*time.Millisecond), want)
		}
		expect(c, "response timeouts", a.Stats().ResponseTimeouts, 2)
	})
}

func TestS33_ResendsCanBeTurnedOff(t *testing.T) {
	scenario(t, func(c *cluster) {
		c.node("11 12")
		a := c.node("1 2", func(c *transport.Config) { c.RetryCount = transport.Off })
		a.failSends(lnd.ConnectError, 1)
		c.wantError(a.put("11"), fault.ErrInjected)
		expect(c, "attempts", a.Stats().Failures[lnd.ConnectError], 1)
	})
	railLayouts(t, func(c *cluster, a, _ *member) {
		c.Cut(at("11"))
		paths := c.attempts(func() {
			failures := a.flood("11", 4, repeatable, func(r *transport.Request) { r.NoResend = true })()
			expect(c, "some fail", len(failures) > 0, true)
		})
		expect(c, "attempts", len(paths), 4)
	})
}

func TestS37_GivenSourceMustBeLocalAndUp(t *testing.T) {
	scenario(t, func(c *cluster) {
		c.node("11 12")
		a := c.node("1 2")
		c.wantError(a.put("11", leavingFrom("3")), transport.ErrNotFound)
		c.SetLink(at("2"), false)
		c.pass(0)
		c.wantError(a.put("11", leavingFrom("2")), transport.ErrSourceDown)
	})
}

func TestF11_S13_S14_S21_S22_S46_PinnedInterfaceFails(t *testing.T) {
	for _, repin := range []bool{false, true} {
		for target, next := range map[string]string{"11": "11", "21@tcp1": "9"} {
			scenario(t, func(c *cluster) {
				c.node("9 9@tcp1", asRouter)
				c.node("11", noDiscovery)
				c.node("21@tcp1", noDiscovery, routed("tcp", "9@tcp1"))
				a := c.node("1 2", routed("tcp1", "9"), func(c *transport.Config) { c.Repin = repin })
				c.must(a.SetPreferred(at(target), at("1")))
				a.burst(target, 4)
				c.SetLink(at("1"), false)
				c.pass(0)
				moves := 1
				if !repin || target != next {
					moves = 0
					c.wantError(a.put(target), transport.ErrPreferredNI)
					pin, _ := a.Preferred(at(target))
					expect(c, "pin", pin, at("1"))
					c.must(a.ClearPreferred(at(target)))
				}
				a.burst(target, 1)
				c.SetLink(at("1"), true)
				c.pass(10 * time.Second)
				for _, path := range a.pathsOf(target, 8) {
					expect(c, "leaves from the old pin", strings.HasPrefix(path, "1>"), false)
				}
				expect(c, "events and count", [2]int{a.changed(transport.PreferredMoved), int(a.Stats().Repins)}, [2]int{moves, moves})
			})
		}
	}
}

func TestF15_PingOfAStoppedNodeFailsAtOnce(t *testing.T) {
	scenario(t, func(c *cluster) {
		a, b := c.node("1"), c.node("11")
		a.burst("11", 1)
		c.must(b.Close())
		c.within(time.Second, func() {
			_, err := a.Ping(c.t.Context(), at("11"))
			c.wantError(err)
		})
	})
}

func TestF16_MessageWaitingPastItsDeadlineIsDropped(t *testing.T) {
	scenario(t, func(c *cluster) {
		a, b := c.node("1"), c.node("11")
		a.burst("11", 1)
		c.must(a.faults.Add(fault.Rule{Kind: fault.Delay, Portals: []uint32{testPortal}, Rate: 1, Latency: 20 * time.Second}))
		holders := a.flood("11", a.peerNI("11").Credits)
		err := a.put("11", givenUpAfter(10*time.Second))
		c.wantError(err, transport.ErrTimeout)
		expect(c, "may have arrived", errors.Is(err, transport.ErrMayHaveArrived), false)
		c.must(errors.Join(holders()...))
		expect(c, "dropped", a.peerNI("11").Dropped.Put, 1)
		expect(c, "deliveries", b.deliveries()[c.serial.Load()], 0)
		expect(c, "lost health", a.lostHealth(), [2]int{})
	})
}

func TestS51_WaitingMessagesLeaveAFailedPathAtNoCost(t *testing.T) {
	scenario(t, func(c *cluster) {
		b := c.node("11 12@tcp1")
		a := c.node("1 2@tcp1", func(c *transport.Config) { c.RetryCount = transport.Off })
		a.burst("11", 4)
		c.Reset(at("11"), wire.AnyNID())
		c.Cut(at("11"))
		c.pass(0)
		c.within(time.Second, func() { c.must(errors.Join(a.flood("11", 200)()...)) })
		b.gotNothingTwice()
	})
}

func TestLateReplyMeetsAMessageThatIsWaitingAgain(t *testing.T) {
	scenario(t, func(c *cluster) {
		c.node("11")
		a := c.node("1", func(c *transport.Config) { c.Interfaces[0].PeerCredits = 1 })
		a.burst("11", 1)
		var first atomic.Bool
		c.Intercept(func(m lndtest.Message) (action lndtest.Action) {
			if m.Header.Type == wire.Get && first.CompareAndSwap(false, true) {
				action.Fail, action.Delay = lnd.Result{Status: lnd.RemoteDropped, MayHaveArrived: true}, time.Second
			}
			return action
		})
		c.must(a.faults.Add(fault.Rule{Kind: fault.Delay, Dest: wire.MustParsePattern("10.0.0.11@tcp"), Portals: []uint32{testPortal}, Rate: 1, Latency: time.Minute}))
		done := make(chan error, 1)
		get := &transport.Op{Request: a.request("11", repeatable), Done: func(op *transport.Op) { done <- op.Err }}
		get.Data = make([]byte, 9000)
		c.must(a.StartGet(get))
		holder := a.flood("11", 1) // takes the credit that the resend then waits for
		c.within(62*time.Second, func() { c.must(<-done) })
		expect(c, "data is right", slices.Equal(get.Data, offered[:9000]), true)
		c.must(errors.Join(holder()...))
		a.isAtRest()
	})
}
