package selector

import (
	"testing"

	"github.com/lnetgo/lnetgo/wire"
)

func TestS1_S2_S3_S4_EachFailureIsChargedAndResent(t *testing.T) {
	for _, why := range []Failure{AddressError, Unreachable, ConnectError, Rejected} {
		t.Run(why.String(), func(t *testing.T) {
			f := newFixture(t, defaults, "1")
			r := &Request{Dst: f.ni("11")}
			p := f.pick(r)
			f.Fail(p, why, 0)
			r.History.Failed(p, why)
			equal(t, "health", r.Dst.Health(), 900)
			f.shares(r, "1>11")
		})
	}
}

func TestS5_ResendKeepsItsSource(t *testing.T) {
	f := newFixture(t, defaults, "1 2")
	f.local("1").SetCredits(100)
	f.shares(f.resend(f.multiRail("11 12"), "2", "11", ConnectError), "2>12")
	r := f.resend(f.ni("21"), "2", "21", Rejected)
	f.shares(r, "2>21")
	r.IgnorePreferred = true
	f.shares(r, "2>21")
}

func TestS6_UnexpectedFailureFailsTheMessage(t *testing.T) {
	f := newFixture(t, defaults, "1 2")
	dst := f.multiRail("11 12")
	f.Fail(f.path("1", "11"), Unexpected, 0)
	equal(t, "health", dst.Health()+f.local("1").Health(), 2*MaxHealth)
	f.fails(f.resend(dst, "1", "11", Unexpected), ErrNoPath)
}

func TestS7_NamedNIIsTheOnlyCandidate(t *testing.T) {
	f := newFixture(t, defaults, "1")
	_, _, err := f.SetPeer(PeerSpec{NIDs: nids("11 12")})
	f.must(err)
	f.ni("12").SetHealth(600)
	f.shares(&Request{Dst: f.ni("12")}, "1>12")
}

// The direct and routed rules for a peer that is not Multi-Rail mirror each other.
func directAndRouted(t *testing.T, c Config, test func(f fixture, dst *PeerNI, next, tail string)) {
	t.Run("direct", func(t *testing.T) {
		f := newFixture(t, c, "1 2")
		test(f, f.ni("11"), "11", ">11")
	})
	t.Run("routed", func(t *testing.T) {
		f := newFixture(t, c, "1 2")
		f.route("tcp9", "91", 0, 0)
		test(f, f.ni("11@tcp9"), "91", ">91>11@tcp9")
	})
}

func TestS8_S15_S16_HealthyNextHopIsUsedAndRetried(t *testing.T) {
	directAndRouted(t, defaults, func(f fixture, dst *PeerNI, next, tail string) {
		f.must(f.SetPreferred(dst, f.local("1")))
		f.ni(next).SetHealth(500)
		f.shares(&Request{Dst: dst}, "1"+tail)
		f.shares(f.resend(dst, "1", next, ConnectError), "1"+tail)
	})
}

func TestS9_S10_S17_S18_H8_UnhealthyNextHopGetsOnlyFirstAttempts(t *testing.T) {
	directAndRouted(t, defaults, func(f fixture, dst *PeerNI, next, tail string) {
		f.must(f.SetPreferred(dst, f.local("1")))
		for _, down := range []bool{false, true} {
			f.ni(next).SetHealth(499 + 501*int(bit(down)))
			f.ni(next).SetDown(down)
			f.shares(&Request{Dst: dst}, "1"+tail)
			f.fails(f.resend(dst, "1", next, ConnectError), ErrPeerUnhealthy)
		}
	})
}

func TestS11_S19_HealthyPinBeatsRank(t *testing.T) {
	directAndRouted(t, defaults, func(f fixture, dst *PeerNI, next, tail string) {
		f.must(f.SetPreferred(f.ni(next), f.local("1")))
		f.must(f.SetPreferred(dst, f.local("2")))
		f.local("2").SetHealth(500)
		f.SetSuspect(f.local("2"), f.ni(next), true)
		f.shares(&Request{Dst: dst}, "2"+tail)
		f.shares(&Request{Dst: dst, IgnorePreferred: true}, "1"+tail)
	})
}

func TestS12_S20_FirstUseSetsTheDestinationsPin(t *testing.T) {
	directAndRouted(t, defaults, func(f fixture, dst *PeerNI, next, tail string) {
		f.local("1").SetHealth(900)
		f.pick(&Request{Dst: dst, IgnorePreferred: true})
		equal(f.t, "pin after an unpinned message", dst.Preferred(), nil)
		f.pick(&Request{Dst: dst})
		equal(f.t, "pin", dst.Preferred(), f.local("2"))
		if f.ni(next) != dst {
			equal(f.t, "router's pin", f.ni(next).Preferred(), nil)
		}
	})
}

func TestS13_S14_S21_UnhealthyPinFailsUntilTheApplicationActs(t *testing.T) {
	directAndRouted(t, defaults, func(f fixture, dst *PeerNI, next, tail string) {
		f.must(f.SetPreferred(dst, f.local("1")))
		f.local("1").SetHealth(499)
		f.fails(&Request{Dst: dst}, ErrPreferredUnhealthy)
		equal(f.t, "pin", dst.Preferred(), f.local("1"))
		f.ClearPreferred(dst)
		f.shares(&Request{Dst: dst}, "2"+tail)
		f.local("2").SetDown(true)
		f.fails(&Request{Dst: dst}, ErrPreferredUnhealthy)
	})
}

func TestS22_S46_RepinMovesADirectPinOnceAndForGood(t *testing.T) {
	directAndRouted(t, Config{Sensitivity: 100, Threshold: 500, Repin: true}, func(f fixture, dst *PeerNI, next, tail string) {
		f.must(f.SetPreferred(dst, f.local("1")))
		f.local("1").SetDown(true)
		r := &Request{Dst: dst}
		if f.ni(next) != dst {
			f.fails(r, ErrPreferredUnhealthy)
			return
		}
		equal(f.t, "first PreferredMoved", f.pick(r).PreferredMoved, true)
		f.local("1").SetDown(false)
		equal(f.t, "second PreferredMoved", f.pick(r).PreferredMoved, false)
		f.shares(r, "2"+tail)
	})
}

func TestS23_PeerFailureCostsHealthAndMovesTheResend(t *testing.T) {
	f := newFixture(t, defaults, "1")
	dst := f.multiRail("11 12")
	f.ni("12").SetHealth(600)
	f.Fail(f.path("1", "11"), PeerFailure, 0)
	equal(t, "health", [2]int{f.local("1").Health(), dst.Health()}, [2]int{1000, 900})
	f.shares(f.resend(dst, "1", "11", PeerFailure), "1>12")
}

func TestS24_S27_S43_LocalFailureKeepsThePeerNI(t *testing.T) {
	f := newFixture(t, defaults, "1 2")
	dst := f.multiRail("11 12")
	f.Fail(f.path("1", "12"), LocalFailure, 0)
	equal(t, "health", [2]int{f.local("1").Health(), f.ni("12").Health()}, [2]int{900, 1000})
	f.local("2").SetHealth(500)
	f.ni("12").SetHealth(500)
	r := f.resend(dst, "1", "12", LocalFailure)
	f.shares(r, "2>12")
	f.ni("12").SetHealth(499)
	f.shares(r, "2>11")
}

func TestS25_LocalFailureWithNoOtherLocalFails(t *testing.T) {
	f := newFixture(t, defaults, "1 2@tcp1")
	f.fails(f.resend(f.multiRail("11 12"), "1", "11", LocalFailure), ErrNoHealthyLocal)
	f.pick(&Request{Dst: f.ni("21")})
	f.fails(f.resend(f.ni("21"), "1", "21", LocalFailure), ErrNoHealthyLocal)
	r := f.resend(f.multiRail("31 32@tcp1"), "1", "31", LocalFailure)
	f.shares(r, "2@tcp1>32@tcp1")
	r.Source = f.local("1")
	f.fails(r, ErrNoHealthyLocal)
}

func TestS26_DownLocalIsLeftOut(t *testing.T) {
	f := newFixture(t, defaults, "1 2")
	r := &Request{Dst: f.multiRail("11")}
	f.local("1").SetDown(true)
	f.local("2").SetHealth(0)
	f.shares(r, "2>11")
	f.local("2").SetDown(true)
	f.fails(r, ErrNoHealthyLocal)
}

func TestS28_TimeoutChargesBothEndsAndFreesTheSource(t *testing.T) {
	f := newFixture(t, defaults, "1 2")
	dst := f.multiRail("11 12")
	f.Fail(f.pick(&Request{Dst: dst, Source: f.local("1"), Exact: true}), Timeout, 0)
	equal(t, "health", [2]int{f.local("1").Health(), dst.Health()}, [2]int{900, 900})
	f.shares(f.resend(dst, "1", "11", Timeout), "2>12")
}

func TestS33_ResendFailsWhenNoHealthyPathIsLeft(t *testing.T) {
	f := newFixture(t, defaults, "1 2")
	r := f.resend(f.multiRail("11 12"), "1", "11", Timeout)
	f.local("1").SetHealth(0)
	f.local("2").SetHealth(0)
	f.fails(r, ErrNoHealthyLocal)
	f.local("2").SetHealth(500)
	f.ni("11").SetHealth(0)
	f.ni("12").SetDown(true)
	f.fails(r, ErrPeerUnhealthy)
}

func TestS36_HealthThenPolicyThenNUMAThenCreditsThenRoundRobin(t *testing.T) {
	f := newFixture(t, defaults, "1 2 3 4") // on NUMA nodes 0 to 3
	r := &Request{Dst: f.multiRail("11")}
	f.shares(r, "1>11 2>11 3>11 4>11")
	f.local("1").SetCredits(1)
	f.shares(r, "1>11")
	r.NUMANode = 2
	f.shares(r, "2>11")
	f.policy("10.0.0.3@tcp", "", "", 7)
	f.shares(r, "3>11")
	for _, l := range f.Locals()[:3] {
		l.SetHealth(999)
	}
	f.shares(r, "4>11")
}

func TestS36_NUMARangeLevelsNearNodes(t *testing.T) {
	f := newFixture(t, Config{NUMARange: 21, Distance: func(from, to int) int { return 10 + 11*(to-from) }}, "1 2 3")
	f.shares(&Request{Dst: f.multiRail("11"), NUMANode: 1}, "1>11 2>11")
}

func TestS37_GivenSourceMustBeUp(t *testing.T) {
	f := newFixture(t, defaults, "1 2")
	for _, dst := range []*PeerNI{f.ni("11"), f.multiRail("21 22")} {
		r := &Request{Dst: dst, Source: f.local("1")}
		r.Source.SetDown(true)
		f.fails(r, ErrSourceDown)
	}
	r := &Request{Dst: f.ni("11"), Source: f.local("2")}
	f.RemoveLocal(r.Source)
	f.fails(r, ErrSourceDown)
}

func TestS38_GivenSourceSendsToTheBestNIOnItsNet(t *testing.T) {
	f := newFixture(t, defaults, "1 2@tcp1")
	r := &Request{Dst: f.multiRail("11 12@tcp1 13@tcp1"), Source: f.local("2@tcp1")}
	r.Source.SetHealth(0)
	f.shares(r, "2@tcp1>12@tcp1 2@tcp1>13@tcp1")
	f.ni("13@tcp1").SetCredits(1)
	f.shares(r, "2@tcp1>13@tcp1")
}

func TestS39_S40_GivenSourceOverridesThePin(t *testing.T) {
	directAndRouted(t, defaults, func(f fixture, dst *PeerNI, next, tail string) {
		f.shares(&Request{Dst: dst, Source: f.local("2")}, "2"+tail)
		f.ni(next).SetHealth(0)
		f.shares(&Request{Dst: dst, Source: f.local("1")}, "1"+tail)
		equal(f.t, "pin", dst.Preferred(), f.local("2"))
		r := f.resend(dst, "1", next, Unreachable)
		r.Source = f.local("1")
		f.fails(r, ErrPeerUnhealthy)
	})
}

func TestS40_GivenSourceNeedsARouteFromItsNet(t *testing.T) {
	f := newFixture(t, defaults, "1 2@tcp1")
	f.route("tcp9", "91", 0, 0)
	f.multiRail("91 92")
	f.ni("91").SetHealth(900)
	dst := f.multiRail("11@tcp9")
	f.shares(&Request{Dst: dst, Source: f.local("1")}, "1>92>11@tcp9")
	f.fails(&Request{Dst: dst, Source: f.local("2@tcp1")}, ErrNoRoute)
}

func TestS41_F13_EqualRailsShareEqually(t *testing.T) {
	f := newFixture(t, defaults, "1 2")
	r := &Request{Dst: f.multiRail("11 12")}
	f.shares(&Request{Dst: r.Dst, Source: f.local("1")}, "1>11 1>12")
	f.shares(r, "1>11 1>12 2>11 2>12")
	f = newFixture(t, defaults, "1 2@tcp1")
	f.shares(&Request{Dst: f.multiRail("11 12@tcp1")}, "1>11 2@tcp1>12@tcp1")
	f = newFixture(t, defaults, "1 2@tcp1 3 4@tcp1")
	f.shares(&Request{Dst: f.multiRail("11 12 13@tcp1 14@tcp1")},
		"1>11 1>12 3>11 3>12 2@tcp1>13@tcp1 2@tcp1>14@tcp1 4@tcp1>13@tcp1 4@tcp1>14@tcp1")
}

func TestS41_F12_DeadNetIsLeft(t *testing.T) {
	f := newFixture(t, defaults, "1 2@tcp1")
	r := &Request{Dst: f.multiRail("11 12@tcp1")}
	f.local("1").SetCredits(1000)
	for _, cell := range []*NI{&r.Dst.NI, &f.local("1").NI} {
		cell.SetHealth(900)
		f.shares(r, "2@tcp1>12@tcp1")
		cell.SetHealth(MaxHealth)
		cell.SetDown(true)
		f.shares(r, "2@tcp1>12@tcp1")
		cell.SetDown(false)
		f.shares(r, "1>11")
	}
}

func TestS42_RoutedMultiRailKeepsTheNamedDestination(t *testing.T) {
	f := newFixture(t, defaults, "1 2")
	route := f.route("tcp9", "91", 0, 0)
	f.route("tcp8", "81", 0, 0)
	r := &Request{Dst: f.multiRail("11@tcp9 12@tcp9 13@tcp8")}
	r.Dst.SetHealth(0)
	f.shares(r, "1>91>11@tcp9 2>91>11@tcp9")
	route.SetAlive(false)
	f.shares(r, "1>81>13@tcp8 2>81>13@tcp8")
	f.multiRail("11@tcp9 14")
	f.ni("14").SetHealth(0)
	route.SetAlive(true)
	f.shares(r, "1>14 2>14") // a shared net beats every route
	f.fails(f.resend(r.Dst, "1", "14", ConnectError), ErrPeerUnhealthy)

	_, err := f.AddLocal(nid("3@tcp1"), 0, nil)
	f.must(err)
	f.multiRail("11@tcp9 14@tcp1")
	equal(t, "a route is an alternative", f.HasAlternative(r, f.path("3@tcp1", "14@tcp1")), false)
	f.local("3@tcp1").SetDown(true)
	f.shares(r, "1>91>11@tcp9 2>91>11@tcp9")
}

func TestS44_UsedInterfacesAreAvoidedThenReused(t *testing.T) {
	f := newFixture(t, defaults, "1")
	r := &Request{Dst: f.multiRail("11 12 13")}
	for i := range 20 {
		p := f.pick(r)
		if _, _, tried := r.History.used(p.Local, p.Next); i < 3 && tried || i == 3 && !tried {
			t.Fatalf("attempt %d takes %s: tried is %v", i, name(p), tried)
		}
		r.History.Failed(p, Timeout)
	}
}

func TestS45_NoHealthyLocalLeavesThePin(t *testing.T) {
	f := newFixture(t, Config{Threshold: 500, Repin: true}, "1 2")
	f.local("1").SetHealth(499)
	f.local("2").SetHealth(499)
	r := &Request{Dst: f.ni("11")}
	f.fails(r, ErrNoHealthyLocal)
	equal(t, "pin", r.Dst.Preferred(), nil)
	f.must(f.SetPreferred(r.Dst, f.local("1")))
	f.fails(r, ErrNoHealthyLocal)
	equal(t, "pin", r.Dst.Preferred(), f.local("1"))
}

func TestS47_ResendNeverLeavesAPin(t *testing.T) {
	f := newFixture(t, Config{Threshold: 500, Repin: true}, "1 2")
	dst := f.ni("11")
	f.must(f.SetPreferred(dst, f.local("1")))
	for _, why := range []Failure{ConnectError, LocalFailure, Timeout} {
		f.shares(f.resend(dst, "1", "11", why), "1>11")
	}
	f.local("1").SetHealth(0)
	f.fails(f.resend(dst, "1", "11", ConnectError), ErrPreferredUnhealthy)
	equal(t, "pin", dst.Preferred(), f.local("1"))
}

func TestS49_ResendChangesNetWhenItsSourceReachesNothingUntried(t *testing.T) {
	f := newFixture(t, defaults, "1 2@tcp1")
	r := f.resend(f.multiRail("11 12 13@tcp1"), "1", "11", Unreachable)
	r.History.Failed(f.shares(r, "1>12"), Unreachable)
	f.shares(r, "2@tcp1>13@tcp1")
	r.Source = f.local("1")
	f.shares(r, "1>11 1>12")
}

func TestDetourHasNoFlawAndNeitherEnd(t *testing.T) {
	f := newFixture(t, defaults, "1 2")
	first, doubtful := Request{Dst: f.multiRail("11 12")}, f.path("1", "11")
	equal(t, "a first attempt has one", f.HasDetour(&first, doubtful), true)
	exact, given, resend := first, first, first
	exact.Exact, given.Source = true, doubtful.Local
	resend.History.Failed(doubtful, Timeout)
	for name, r := range map[string]*Request{"exact": &exact, "source given": &given, "resend": &resend} {
		equal(t, name, f.HasDetour(r, doubtful), false)
	}
	f.SetSuspect(doubtful.Local, f.ni("12"), true)
	equal(t, "to an NI that is silent only from that source", f.HasDetour(&first, doubtful), true)
	f.ni("12").SetHealth(MaxHealth - 1)
	equal(t, "through an ailing NI", f.HasDetour(&first, doubtful), false)
}

func TestS51_MovedMessageIsNotAResend(t *testing.T) {
	f := newFixture(t, defaults, "1 2")
	r := &Request{Dst: f.multiRail("11 12")}
	r.History.Moved(f.path("1", "11"))
	f.shares(r, "2>12")
	f.ni("11").SetHealth(0)
	f.ni("12").SetHealth(0)
	f.shares(r, "2>12")
}

func TestSuspectPairIsTheLastHealthyChoice(t *testing.T) {
	f := newFixture(t, defaults, "1 2@tcp1")
	r := &Request{Dst: f.multiRail("11 12@tcp1")}
	other := f.ni("12@tcp1")
	other.SetHealth(500)
	f.SetSuspect(f.local("1"), r.Dst, true)
	f.Heard(f.local("1"), r.Dst)
	f.shares(r, "2@tcp1>12@tcp1")
	equal(t, "alternative to the suspect", f.HasAlternative(r, f.path("1", "11")), true)
	equal(t, "alternative to the other", f.HasAlternative(r, f.path("2@tcp1", "12@tcp1")), false)
	other.SetHealth(499)
	f.shares(r, "1>11")
	equal(t, "alternative to the suspect", f.HasAlternative(r, f.path("1", "11")), false)
	f.SetSuspect(f.local("1"), r.Dst, false)
	other.SetHealth(MaxHealth)
	f.shares(r, "1>11 2@tcp1>12@tcp1")
}

func TestResponseGoesBackTheWayItsRequestCame(t *testing.T) {
	f := newFixture(t, defaults, "1 2")
	r := &Request{Dst: f.multiRail("11 12"), Source: f.local("1"), Response: true}
	r.Dst.SetHealth(900)
	r.Source.SetHealth(900)
	f.shares(r, "1>11")
	f.SetSuspect(r.Source, r.Dst, true)
	f.shares(r, "2>12")
	f.SetSuspect(r.Source, r.Dst, false)
	r.Source.SetDown(true)
	f.shares(r, "2>12")
	r.Dst = f.ni("21")
	f.fails(r, ErrSourceDown)
	r.Source.SetDown(false)
	f.shares(r, "1>21")
	equal(t, "pin", r.Dst.Preferred(), nil)

	r.Dst, r.Via = f.ni("11@tcp9"), f.ni("91")
	f.shares(r, "1>91>11@tcp9") // with no route
	f.route("tcp9", "92", 0, 0)
	f.shares(r, "1>91>11@tcp9")
	r.Via.SetHealth(0)
	f.shares(r, "1>92>11@tcp9")
}

func TestF22_ForwardingKeepsTheNamedNIWhileItWorks(t *testing.T) {
	f := newFixture(t, defaults, "1 2")
	r := &Request{Dst: f.multiRail("11 12"), Forward: true}
	r.Dst.SetHealth(500)
	f.shares(r, "1>11 2>11")
	f.local("1").SetDown(true)
	f.shares(r, "2>11")
	r.Dst.SetDown(true)
	f.shares(r, "2>12")
}

func TestProbeAndExactKeepToTheNamedNI(t *testing.T) {
	f := newFixture(t, defaults, "1 2")
	dst := f.multiRail("11 12")
	dst.SetDown(true)
	f.shares(&Request{Dst: dst, Exact: true}, "1>11 2>11")
	r := &Request{Dst: dst, Source: f.local("1"), Probe: true}
	r.Source.SetHealth(0)
	f.shares(r, "1>11")
	r.Source.SetDown(true)
	f.fails(r, ErrSourceDown)
}

func TestUserPeerIsReachedOnlyWhereItWasHeard(t *testing.T) {
	f := newFixture(t, defaults, "1 2")
	p, _, err := f.SetPeer(PeerSpec{NIDs: nids("11 12"), PID: wire.UserFlag | 7, MultiRail: true})
	f.must(err)
	a, b := p.NIs()[0], p.NIs()[1]
	r := &Request{Dst: a}
	f.shares(r, "1>11 1>12 2>11 2>12")
	f.Heard(f.local("1"), a)
	f.Heard(f.local("2"), b)
	f.shares(r, "1>11 2>12")
	f.Forget(f.local("1"), a)
	f.shares(r, "2>12")

	lone := f.Add(wire.ProcessID{NID: nid("21"), PID: wire.UserFlag | 7})
	f.must(f.SetPreferred(lone, f.local("1")))
	f.Heard(f.local("2"), lone)
	f.shares(&Request{Dst: lone}, "2>21")
}

func TestF14_RemovedInterfacesCarryNothing(t *testing.T) {
	f := newFixture(t, defaults, "1 2")
	r, pinned := &Request{Dst: f.multiRail("11 12")}, &Request{Dst: f.ni("21")}
	f.must(f.SetPreferred(pinned.Dst, f.local("1")))
	f.SetSuspect(f.local("1"), f.ni("12"), true)
	f.RemoveLocal(f.local("1"))
	f.multiRail("12")
	f.shares(r, "2>12")
	f.shares(pinned, "2>21")
	_, err := f.AddLocal(nid("3"), 0, nil) // in the slot that was suspect
	f.must(err)
	f.shares(r, "2>12 3>12")
}
