package selector

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/wire"
)

func TestRoutesRankByPolicyPriorityHopsAndThenGateway(t *testing.T) {
	f := newFixture(t, defaults, "1")
	routes := []*Route{
		f.route("tcp9", "91", 0, 1), f.route("tcp9", "92", 1, 1), f.route("tcp9", "93", 2, 1), f.route("tcp9", "94", 1, 2),
	}
	r := &Request{Dst: f.ni("11@tcp9")}
	f.shares(r, "1>91>11@tcp9 1>92>11@tcp9")
	f.ni("91").SetHealth(900)
	f.shares(r, "1>92>11@tcp9")
	f.shares(f.resend(r.Dst, "1", "92", ConnectError), "1>91>11@tcp9")
	f.ni("91").SetHealth(0)
	f.SetSuspect(f.local("1"), f.ni("92"), true)
	f.shares(r, "1>93>11@tcp9")
	f.policy("", "10.0.0.11@tcp9", "10.0.0.94@tcp", 0)
	f.shares(r, "1>94>11@tcp9")
	f.shares(&Request{Dst: f.ni("12@tcp9")}, "1>93>12@tcp9")
	for _, route := range routes[1:] {
		route.SetAlive(false)
	}
	equal(t, "route", f.shares(r, "1>91>11@tcp9").Route, routes[0])
	f.RemoveRoute(routes[0])
	f.fails(r, ErrNoRoute)
}

func TestRouteFollowsItsGateway(t *testing.T) {
	f := newFixture(t, defaults, "1 2@tcp1")
	f.route("tcp9", "91", 0, 0)
	r := &Request{Dst: f.multiRail("11@tcp9")}
	f.multiRail("92@tcp1 91 93@tcp9")
	f.shares(r, "1>91>11@tcp9 2@tcp1>92@tcp1>11@tcp9")
	f.multiRail("92@tcp1")
	f.RemovePeer(f.ni("91").Peer())
	equal(t, "gateway", f.shares(r, "1>91>11@tcp9").Next, f.Lookup(wire.ProcessID{NID: nid("91")}))
}

func TestBadRouteIsRefusedWithTheReason(t *testing.T) {
	f := newFixture(t, defaults, "1")
	f.route("tcp9", "91", 0, 0)
	remote := wire.MustParseNet("tcp9")
	for want, spec := range map[string]RouteSpec{
		"network is local": {Net: nid("1").Net(), Gateway: nid("92")},
		"valid network":    {Gateway: nid("92")},
		"valid NID":        {Net: remote},
		"no interface on":  {Net: remote, Gateway: nid("92@tcp1")},
		"NID of this node": {Net: remote, Gateway: nid("1")},
		"already exists":   {Net: remote, Gateway: nid("91"), Priority: 3},
		"256 hops":         {Net: remote, Gateway: nid("92"), Hops: 256},
	} {
		if _, err := f.AddRoute(spec); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%v: %v, want %q", spec, err, want)
		}
		equal(t, "routes and peers", [2]int{len(f.Routes()), f.Len()}, [2]int{1, 1})
	}
}

func TestF25_PolicyRanksNetworks(t *testing.T) {
	for _, p := range [][2]string{{"tcp1", ""}, {"", "tcp1"}} {
		f := newFixture(t, defaults, "1 2@tcp1")
		f.policy("o2ib7", "", "", 0)
		r := &Request{Dst: f.multiRail("11 12@tcp1")}
		f.shares(r, "1>11 2@tcp1>12@tcp1")
		f.policy(p[0], p[1], "", 5)
		f.shares(r, "2@tcp1>12@tcp1")
		f.shares(&Request{Dst: f.multiRail("21 22@tcp1")}, "2@tcp1>22@tcp1")
		f.RemoveLocal(f.local("2@tcp1"))
		f.shares(r, "1>11")
	}
}

func TestPolicyRanksAndPairsInterfaces(t *testing.T) {
	f := newFixture(t, defaults, "1 2")
	r := &Request{Dst: f.multiRail("11 12")}
	f.policy("10.0.0.1@tcp", "10.0.0.12@tcp", "", 0)
	f.shares(r, "1>12 1>12 2>11 2>12")
	f.policy("10.0.0.2@tcp", "10.0.0.11@tcp", "", 0)
	f.shares(r, "1>12 2>11")
	f.policy("", "10.0.0.11@tcp", "", 1<<32-1)
	f.shares(r, "1>11 2>11")
	f.must(f.RemovePolicy(2))
	f.shares(r, "1>12 2>11")
}

func TestFirstPolicyWinsAndARepeatUpdates(t *testing.T) {
	f := newFixture(t, defaults, "1")
	priorities := func() string {
		return fmt.Sprint(f.local("1").Priority()) + " " + fmt.Sprint(f.local("1").NetPriority())
	}
	f.policy("*@tcp", "", "", 4)
	f.policy("10.0.0.1@tcp", "", "", 3)
	equal(t, "priorities", priorities(), "4 true 0 false")
	f.policy("*@tcp", "", "", 6)
	f.policy("tcp", "", "", 9)
	equal(t, "priorities", priorities(), "6 true 9 true")
	f.must(f.AddPolicy(Policy{Src: pattern("10.0.0.*@tcp"), Priority: 8}, 0))
	equal(t, "priorities", priorities(), "8 true 9 true")
	equal(t, "policies", len(f.Policies()), 4)
}

func TestBadPolicyIsRefused(t *testing.T) {
	f := newFixture(t, defaults, "1")
	all := pattern("*")
	f.must(f.AddPolicy(Policy{Src: all}, 99))
	if err := f.AddPolicy(Policy{Src: all}, -1); !errors.Is(err, ErrExists) {
		t.Errorf("a repeat: %v", err)
	}
	errs := []error{f.RemovePolicy(1), f.RemovePolicy(-1), f.AddPolicy(Policy{Dst: all}, -2)}
	for _, p := range []Policy{{}, {Router: all}, {Src: all, Router: all}, {Src: all, Dst: all, Router: all}, {Src: all, Dst: all, Priority: 1}} {
		errs = append(errs, f.AddPolicy(p, -1))
	}
	if slices.Contains(errs, nil) || len(f.Policies()) != 1 {
		t.Errorf("errors %v, policies %v", errs, f.Policies())
	}
}

func TestBulkSettingsAreAllOrNothing(t *testing.T) {
	f := newFixture(t, defaults, "1")
	good, other := RouteSpec{Net: tcp9, Gateway: nid("91")}, RouteSpec{Net: tcp9, Gateway: nid("92")}
	if _, err := f.AddRoutes([]RouteSpec{good, other, good}); !errors.Is(err, ErrExists) {
		t.Errorf("a repeated route: %v", err)
	}
	policy := Policy{Dst: pattern("tcp9"), Router: pattern("10.0.0.92@tcp")}
	if err := f.AddPolicies([]Policy{policy, {}}); err == nil {
		t.Error("an empty policy was taken")
	}
	equal(t, "routes, peers and policies", [3]int{len(f.Routes()), f.Len(), len(f.Policies())}, [3]int{})

	added, err := f.AddRoutes([]RouteSpec{good, other})
	f.must(errors.Join(err, f.AddPolicies([]Policy{policy})))
	f.shares(&Request{Dst: f.ni("11@tcp9")}, "1>92>11@tcp9")
	f.RemoveRoute(added[1])
	equal(t, "routes left", [3]int{len(f.RoutesTo(tcp9)), len(f.RoutesThrough(nid("91"))), len(f.RoutesThrough(nid("92")))}, [3]int{1, 1, 0})
}
