package selector

// Messages to different peers must write to no memory in common, or cores would wait
// for each other.

import (
	"reflect"
	"testing"

	"github.com/lnetgo/lnetgo/wire"
)

func TestEachPeerHasItsOwnCacheLine(t *testing.T) {
	equal(t, "size of a line", reflect.TypeFor[stateLine]().Size(), 64)
	c := newCluster(t, tcp0, 100, 4)
	owners := map[uintptr]*Peer{}
	for peer := range c.Peers() {
		for _, ni := range peer.NIs() {
			line := reflect.ValueOf(ni.state).Pointer() / 64
			if owner := owners[line]; owner != nil && owner != peer {
				t.Fatalf("%v and %v share a line", owner.Primary(), peer.Primary())
			}
			owners[line] = peer
		}
	}
	equal(t, "lines", len(owners), 100)
}

func TestH5_OneArrivalInATickIsNoted(t *testing.T) {
	f := newFixture(t, defaults, "1 2")
	l := f.local("1")
	f.Tick()
	for range 100 {
		f.Heard(l, f.ni("12"))
	}
	equal(t, "writes", l.received.Load(), 1)

	p := f.pick(&Request{Dst: f.ni("11"), Source: l})
	f.Tick()
	f.Heard(l, f.ni("12"))
	f.Fail(p, Timeout, 0)
	equal(t, "health of an NI that received meanwhile", l.Health(), MaxHealth)
}

func TestLocalCreditsAreWrittenOnlyWhenTheyMatter(t *testing.T) {
	sole := newFixture(t, defaults, "1").local("1")
	sole.SetCredits(-5)
	equal(t, "of the only NI", sole.Credits(), 0)

	l := newFixture(t, defaults, "1 2").local("1")
	for _, step := range [][2]int{{-1, -1}, {-80, -80}, {-90, -80}, {-70, -80}, {-69, -69}, {0, 0}} {
		l.SetCredits(step[0])
		equal(t, "published", l.Credits(), step[1])
	}

	f := newFixture(t, defaults, "1 2")
	f.local("1").SetCredits(-5)
	f.RemoveLocal(f.local("2"))
	f.local("1").SetCredits(0)
	_, err := f.AddLocal(nid("2"), 0, nil)
	f.must(err)
	f.shares(&Request{Dst: f.multiRail("11")}, "1>11 2>11")
}

func TestNewOwnerIsSetBeforeAnNICanBeSeen(t *testing.T) {
	var f fixture
	f = newFixture(t, Config{NewOwner: func(ni *PeerNI) any {
		equal(t, "it can be looked up", f.Lookup(ni.ID()), nil)
		return ni.NID()
	}}, "1")
	f.multiRail("11 12")
	f.route("tcp9", "9", 0, 0)
	for _, n := range nids("9 11 12") {
		equal(t, "owner", f.Lookup(wire.ProcessID{NID: n}).Owner, any(n))
	}
}
