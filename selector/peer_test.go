package selector

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	"pgregory.net/rapid"

	"github.com/lnetgo/lnetgo/wire"
)

func (f fixture) peerList() string {
	var peers []string
	for p := range f.Peers() {
		var names []string
		for _, ni := range p.NIs() {
			names = append(names, short(ni.NID()))
			equal(f.t, "record", ni.Peer(), p)
			equal(f.t, "Lookup", f.Lookup(ni.ID()), ni)
		}
		peers = append(peers, strings.Join(names, " "))
	}
	equal(f.t, "Len", f.Len(), len(peers))
	return strings.Join(peers, ", ")
}

func TestF24_MergeKeepsCellsAndClearsPins(t *testing.T) {
	f := newFixture(t, defaults, "1")
	a, b := f.ni("11"), f.ni("12")
	b.Owner = "mine"
	f.Fail(f.pick(&Request{Dst: b}), Rejected, 0)
	f.multiRail("12 11 13")
	equal(t, "peers", f.peerList(), "12 11 13")
	equal(t, "cells", [2]*PeerNI{f.ni("11"), f.ni("12")}, [2]*PeerNI{a, b})
	equal(t, "state", fmt.Sprint(b.Owner, " ", b.Health()), "mine 900")
	equal(t, "pin", b.Preferred(), nil)
	if f.SetPreferred(b, f.local("1")) == nil {
		t.Error("a Multi-Rail peer took a pin")
	}
}

func TestSplitTakesFromOthersAndDropsItsOwn(t *testing.T) {
	f := newFixture(t, defaults, "1")
	f.multiRail("11 12")
	f.multiRail("21 22 23")
	gone := f.ni("12")
	_, dropped, err := f.SetPeer(PeerSpec{NIDs: nids("10 11 21"), MultiRail: true})
	f.must(err)
	equal(t, "peers", f.peerList(), "10 11 21, 22 23")
	if !slices.Equal(dropped, []*PeerNI{gone}) || !gone.Removed() || f.Lookup(gone.ID()) != nil {
		t.Errorf("dropped %v; removed %v", dropped, gone.Removed())
	}
}

func TestPinIsSharedOnANetAndSurvivesChanges(t *testing.T) {
	f := newFixture(t, defaults, "1 2 3@tcp1")
	f.must(f.SetPreferred(f.ni("12"), f.local("2")))
	for _, list := range []string{"11 12 13@tcp1", "11 13@tcp1", "14 13@tcp1 11"} {
		_, _, err := f.SetPeer(PeerSpec{NIDs: nids(list)})
		f.must(err)
		f.shares(&Request{Dst: f.ni("11")}, "2>11")
		equal(t, "pin on the other net", f.ni("13@tcp1").Preferred(), nil)
	}
	if f.SetPreferred(f.ni("11"), f.local("3@tcp1")) == nil || f.SetPreferred(f.ni("11"), nil) == nil {
		t.Error("a pin that cannot work was set")
	}
}

func TestBadPeerSpecChangesNothing(t *testing.T) {
	f := newFixture(t, defaults, "1")
	static, _, err := f.SetPeer(PeerSpec{NIDs: nids("11 12"), MultiRail: true, Static: true})
	f.must(err)
	f.multiRail("21 22")
	for _, c := range []struct {
		spec PeerSpec
		want string
	}{
		{PeerSpec{}, "at least one"},
		{PeerSpec{NIDs: nids("21 12")}, ErrStaticPeer.Error()},
		{PeerSpec{NIDs: nids("21 12"), Static: true}, ErrStaticPeer.Error()},
		{PeerSpec{NIDs: nids("31 12"), Static: true}, ErrStaticPeer.Error()},
		{PeerSpec{NIDs: nids("11 12 13"), MultiRail: true}, ErrStaticPeer.Error()},
		{PeerSpec{NIDs: nids("11 12")}, ErrStaticPeer.Error()},
		{PeerSpec{NIDs: nids("21 1")}, ErrOwnNID.Error()},
		{PeerSpec{NIDs: nids("21 23 21")}, "twice"},
		{PeerSpec{NIDs: []wire.NID{nid("21"), wire.AnyNID()}}, "wildcard"},
		{PeerSpec{NIDs: []wire.NID{nid("21"), wire.LoopbackNID()}}, "loopback"},
		{PeerSpec{NIDs: []wire.NID{nid("21"), {}}}, "not a valid"},
		{PeerSpec{NIDs: make([]wire.NID, wire.MaxInterfaces+1)}, "limit"},
	} {
		if _, _, err := f.SetPeer(c.spec); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%v: %v, want %q", c.spec, err, c.want)
		}
		equal(t, "peers", f.peerList(), "11 12, 21 22")
	}
	equal(t, "static peer, discovered as it is", f.multiRail("11 12").Peer(), static)
	_, _, err = f.SetPeer(PeerSpec{NIDs: nids("11 21"), Static: true})
	f.must(err)
	equal(t, "peers", f.peerList(), "11 21, 22")
}

func TestOnlyUserPIDsTellPeersApart(t *testing.T) {
	f := newFixture(t, defaults, "1")
	at := func(pid wire.PID) *PeerNI { return f.Add(wire.ProcessID{NID: nid("1"), PID: pid}) }
	equal(t, "ID", at(77).ID().PID, wire.LustrePID)
	equal(t, "any PID", at(wire.AnyPID), at(77))
	equal(t, "user ID", at(wire.UserFlag|1).ID().PID, wire.UserFlag|1)
	at(wire.UserFlag | 2)
	_, _, err := f.SetPeer(PeerSpec{NIDs: nids("1 2"), PID: wire.UserFlag | 2})
	f.must(err)
	equal(t, "peers", f.peerList(), "1, 1, 1 2")
}

func TestAddLocalRefusals(t *testing.T) {
	f := newFixture(t, defaults, "1")
	f.route("tcp9", "91", 0, 0)
	for _, n := range []wire.NID{{}, wire.AnyNID(), wire.LoopbackNID(), nid("1"), nid("1@tcp9")} {
		if _, err := f.AddLocal(n, 0, nil); err == nil {
			t.Errorf("%v was added", n)
		}
	}
	for i := 2; i <= MaxLocals+1; i++ {
		_, err := f.AddLocal(nid(fmt.Sprint(i)), 0, nil)
		equal(t, "added", err == nil, i <= MaxLocals)
	}
	equal(t, "HasNet", [2]bool{f.HasNet(nid("1").Net()), f.HasNet(nid("1@tcp9").Net())}, [2]bool{true, false})
	f.Locals()[MaxLocals-1].SetCredits(1)
	f.shares(&Request{Dst: f.multiRail("200")}, "64>200")
}

// A list of lists judges the table and its merges.
func TestPeersAgainstAPlainModel(t *testing.T) {
	rapid.Check(t, func(rt *rapid.T) {
		f := fixture{New(defaults), t}
		var model [][]string
		holder := func(n string) int {
			return slices.IndexFunc(model, func(p []string) bool { return slices.Contains(p, n) })
		}
		names := rapid.Map(rapid.IntRange(10, 60), func(i int) string { return fmt.Sprint(i) })
		rt.Repeat(map[string]func(*rapid.T){
			"set": func(rt *rapid.T) {
				list := rapid.SliceOfNDistinct(names, 1, 6, rapid.ID).Draw(rt, "list")
				f.multiRail(strings.Join(list, " "))
				if i := slices.IndexFunc(list, func(n string) bool { return holder(n) >= 0 }); i >= 0 {
					model[holder(list[i])] = nil
				}
				for i := range model {
					model[i] = slices.DeleteFunc(model[i], func(n string) bool { return slices.Contains(list, n) })
				}
				model = append(model, slices.Clone(list))
			},
			"remove": func(rt *rapid.T) {
				n := names.Draw(rt, "name")
				f.RemovePeer(f.ni(n).Peer())
				if i := holder(n); i >= 0 {
					model[i] = nil
				}
			},
			"": func(rt *rapid.T) {
				var want []string
				count := 0
				for _, p := range model {
					if count += len(p); len(p) > 0 {
						want = append(want, strings.Join(p, " "))
					}
				}
				slices.Sort(want)
				if got := f.peerList(); got != strings.Join(want, ", ") || f.table.live != count {
					rt.Fatalf("peers %q with %d NIs, want %q with %d", got, f.table.live, want, count)
				}
			},
		})
	})
}

func TestTableShrinksAndSurvivesChurn(t *testing.T) {
	s := New(defaults)
	for i := range 5000 {
		s.Add(wire.ProcessID{NID: railNID(i, 0)})
	}
	for i := range 50000 {
		s.RemovePeer(s.Add(wire.ProcessID{NID: railNID(i, 0)}).Peer())
	}
	equal(t, "slots", len(s.table.array.Load().slots), minSlots)
}

func TestReadersRaceWithWriters(t *testing.T) {
	f := newFixture(t, defaults, "1")
	f.route("tcp9", "11", 0, 0)
	ids := []wire.ProcessID{f.multiRail("11").ID(), f.ni("21").ID(), f.ni("31@tcp9").ID()}
	var readers sync.WaitGroup
	for _, id := range ids {
		readers.Go(func() {
			for range 20000 {
				var p Path
				r := Request{Dst: f.Lookup(id)}
				if r.Dst == nil {
					t.Errorf("%v vanished", id)
					return
				}
				if err := f.Select(&r, &p); err == nil {
					f.Heard(p.Local, p.Next)
				} else if !errors.Is(err, ErrSourceDown) && !errors.Is(err, ErrPreferredUnhealthy) {
					t.Errorf("%v: %v", id, err) // those two are a pin in mid-removal
					return
				}
			}
		})
	}
	for i := range 500 {
		l, err := f.AddLocal(nid("2"), 0, nil)
		f.must(err)
		f.multiRail("11 12 13")
		f.Add(wire.ProcessID{NID: railNID(i, 0)})
		f.SetSuspect(l, f.ni("12"), true)
		f.ClearPreferred(f.ni("21"))
		f.policy("tcp", "", "", 1)
		f.multiRail("11")
		f.must(f.RemovePolicy(0))
		f.RemoveLocal(l)
	}
	readers.Wait()
}

func TestLookupFindsEveryFormOfNID(t *testing.T) {
	s := New(defaults)
	check := func(n wire.NID) bool {
		id := wire.ProcessID{NID: n}
		return s.Add(id) == s.Lookup(id)
	}
	equal(t, "found", check(wire.AnyNID()) && check(wire.NID{}) && check(wire.MustParseNID("fd00::1@tcp")), true)
	rapid.Check(t, func(t *rapid.T) {
		n := wire.NIDFromUint64(rapid.Uint64().Draw(t, "nid"))
		if !check(n) {
			t.Fatalf("%v is lost", n)
		}
	})
}
