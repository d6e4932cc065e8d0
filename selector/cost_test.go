package selector

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"reflect"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/wire"
)

var tcp0, tcp9 = wire.MustParseNet("tcp"), wire.MustParseNet("tcp9")

func railOn(net wire.Net, peer, rail int) wire.NID {
	return wire.NIDFromAddr(net, netip.AddrFrom4([4]byte{byte(11 + rail), byte(peer >> 16), byte(peer >> 8), byte(peer)}))
}

func railNID(peer, rail int) wire.NID { return railOn(tcp0, peer, rail) }

// A cluster is a Selector with four local NIs, and its peers' primary NIDs in random order.
type cluster struct {
	fixture
	ids []wire.ProcessID
}

// newCluster learns of each peer as a node does: one NID first, and then the rest.
func newCluster(t testing.TB, net wire.Net, peers, rails int) cluster {
	c := cluster{fixture: newFixture(t, defaults, "1 2 3 4")}
	for peer := range peers {
		spec := PeerSpec{MultiRail: rails > 1}
		for rail := range rails {
			spec.NIDs = append(spec.NIDs, railOn(net, peer, rail))
		}
		c.ids = append(c.ids, c.Add(wire.ProcessID{NID: spec.NIDs[0]}).ID())
		_, _, err := c.SetPeer(spec)
		c.must(err)
	}
	rand.New(rand.NewPCG(1, 2)).Shuffle(peers, func(i, j int) { c.ids[i], c.ids[j] = c.ids[j], c.ids[i] })
	return c
}

// newRoutedCluster has its peers behind two gateways with two rails each.
func newRoutedCluster(t testing.TB, rails int) cluster {
	c := newCluster(t, tcp9, 1000, rails)
	for _, gateway := range []string{"91", "92"} {
		c.route("tcp9", gateway, 0, 0)
		c.multiRail(gateway + " 1" + gateway)
	}
	return c
}

var workloads = map[string]func(t testing.TB) cluster{
	"NonMultiRail":    func(t testing.TB) cluster { return newCluster(t, tcp0, 1000, 1) },
	"Routed":          func(t testing.TB) cluster { return newRoutedCluster(t, 1) },
	"RoutedMultiRail": func(t testing.TB) cluster { return newRoutedCluster(t, 4) },
	"Policies": func(t testing.TB) cluster {
		c := newCluster(t, tcp0, 1000, 4)
		c.policy("10.0.0.[1-2]@tcp", "", "", 0)
		c.policy("", "[11-13].*.*.*@tcp", "", 0)
		c.policy("10.0.0.1@tcp", "11.*.*.*@tcp", "", 0)
		return c
	},
	"Degraded": func(t testing.TB) cluster {
		c := newCluster(t, tcp0, 1000, 4)
		c.local("1").SetDown(true)
		return c
	},
	"FailedPeerNI": func(t testing.TB) cluster {
		c := newCluster(t, tcp0, 1000, 4)
		for _, id := range c.ids {
			c.Fail(c.PathTo(c.local("1"), c.Lookup(id)), ConnectError, 0)
		}
		return c
	},
	"4x4": func(t testing.TB) cluster { return newCluster(t, tcp0, 1000, 4) },
}

// run looks up and selects for n messages.
func (c cluster) run(n int) {
	var r Request
	var p Path
	for i := 0; n > 0; n-- {
		r.Dst = c.Lookup(c.ids[i])
		if err := c.Select(&r, &p); err != nil {
			c.t.Fatal(err)
		}
		if i++; i == len(c.ids) {
			i = 0
		}
	}
}

func (c cluster) runRival(rival map[wire.NID]*PeerNI, n int) {
	for i := 0; n > 0; n-- {
		if rival[c.ids[i].NID] == nil {
			c.t.Fatal("the map lacks", c.ids[i])
		}
		if i++; i == len(c.ids) {
			i = 0
		}
	}
}

// alternate times ours and a rival in alternating batches, so that both meet the same
// noise, and reports the rival's time and the ratio under the given name.
func alternate(b *testing.B, name string, ours, rival func(n int)) {
	const batch = 500000
	b.ReportAllocs()
	b.ResetTimer()
	var theirs time.Duration
	for left := b.N; left > 0; left -= batch {
		b.StartTimer()
		ours(min(left, batch))
		b.StopTimer()
		start := time.Now()
		rival(min(left, batch))
		theirs += time.Since(start)
	}
	b.ReportMetric(float64(theirs)/float64(b.N), name+"-ns/op")
	b.ReportMetric(float64(b.Elapsed())/float64(theirs), "x-"+name)
}

// BenchmarkSelectCases compares each workload with the plain one, which has no route,
// policy or failure.
func BenchmarkSelectCases(b *testing.B) {
	for _, name := range slices.Sorted(maps.Keys(workloads)) {
		if name != "4x4" {
			b.Run(name, func(b *testing.B) { alternate(b, "plain", workloads[name](b).run, workloads["4x4"](b).run) })
		}
	}
}

// BenchmarkSelect4x4 times Lookup and Select together, and then the rival: a Go
// map that holds the same peer NIs and is asked for the same NIDs. The ratio of
// the two is x-map.
func BenchmarkSelect4x4(b *testing.B) {
	for _, peers := range []int{1000, 100000} {
		var c cluster
		rival := map[wire.NID]*PeerNI{}
		b.Run(fmt.Sprintf("peers=%d", peers), func(b *testing.B) {
			if c.Selector == nil {
				c = newCluster(b, tcp0, peers, 4)
				for ni := range c.table.all {
					rival[ni.NID()] = ni
				}
				runtime.GC()
			}
			c.t = b
			alternate(b, "map", c.run, func(n int) { c.runRival(rival, n) })
		})
	}
}

func BenchmarkSelectParallel(b *testing.B) {
	c := workloads["4x4"](b)
	b.ReportAllocs()
	b.ResetTimer()
	b.RunParallel(func(pb *testing.PB) {
		var r Request
		var p Path
		for i := rand.Uint(); pb.Next(); i++ {
			r.Dst = c.Lookup(c.ids[i%1000])
			if err := c.Select(&r, &p); err != nil {
				b.Error(err)
			}
		}
	})
}

func TestReadersDoNotAllocateOrLock(t *testing.T) {
	for name, workload := range workloads {
		c := workload(t)
		c.mu.Lock() // a reader that wanted it would hang
		allocs := testing.AllocsPerRun(200, func() {
			c.run(4)
			r := Request{Dst: c.Lookup(c.ids[0])}
			var p Path
			_ = c.Select(&r, &p)
			c.Heard(p.Local, p.Next)
			p.Next.SetCredits(0)
			_ = c.Healthy(p.Next) && c.HasAlternative(&r, p)
			r.History.Failed(p, Timeout)
			_ = c.Select(&r, &p)
		})
		c.mu.Unlock()
		equal(t, name+": allocations", allocs, 0)
	}
}

func TestSizes(t *testing.T) {
	equal(t, "Peer", reflect.TypeFor[Peer]().Size(), 128)
	equal(t, "PeerNI", reflect.TypeFor[PeerNI]().Size(), 128)
	if size := reflect.TypeFor[History]().Size(); size >= 100 {
		t.Errorf("History has %d bytes", size)
	}
}

func TestMemoryOfAPeerNI(t *testing.T) {
	heap := func() int {
		var m runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&m)
		return int(m.HeapAlloc)
	}
	const nis = 1<<14 + 4 // the table has just grown, which is the worst moment
	for _, rails := range []int{1, 4} {
		before := heap()
		s := newCluster(t, tcp0, nis/rails, rails).Selector
		each := (heap() - before) / nis
		if t.Logf("%d rails: %d bytes", rails, each); each >= 450 {
			t.Errorf("a peer NI takes %d bytes, want under 450", each)
		}
		runtime.KeepAlive(s)
	}
}
