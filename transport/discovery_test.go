package transport_test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/lnd/fault"
	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// A puppet is a foreign node, such as a kernel, that says what a test tells it to.
// It answers pings with its info, and acknowledges every PUT.
type puppet struct {
	c    *cluster
	id   wire.ProcessID
	ni   lnd.NI
	mu   sync.Mutex
	info []byte
	sent uint64
}

func infoOf(nids ...wire.NID) []byte {
	return infoWith(wire.FeatureMultiRail|wire.FeatureDiscovery|wire.FeatureRoutingDisabled, nids...)
}

func (c *cluster) puppet(nid string, info []byte) *puppet {
	p := &puppet{c: c, id: wire.ProcessID{NID: at(nid), PID: wire.LustrePID}, info: info}
	var err error
	p.ni, err = c.Open(context.Background(), lnd.Config{NID: p.id.NID, PID: p.id.PID, Listen: true}, p)
	c.must(err)
	c.t.Cleanup(func() { c.must(p.ni.Close()) })
	return p
}

func (p *puppet) send(to wire.ProcessID, h wire.Header, payload []byte) {
	h.SrcPID, h.DstPID, h.PayloadLength = wire.LustrePID, to.PID, uint32(len(payload))
	p.sendAsIs(to, h, payload)
}

// push sends info to a node, in the name of src.
func (p *puppet) push(to *member, src string, info []byte) {
	h := wire.Header{Type: wire.Put, Src: at(src), Dst: to.ID().NID, MatchBits: wire.PingMatchBits, Handle: wire.NoHandle()}
	p.send(to.ID(), h, info)
	p.c.pass(0)
}

func (p *puppet) Arrived(rx lnd.Rx) {
	h, from := *rx.Header(), rx.From()
	rx.Drop()
	answer := wire.Header{Type: wire.Ack, Src: h.Dst, Dst: h.Src, Handle: h.Handle}
	switch h.Type {
	case wire.Put:
		p.send(from, answer, nil)
	case wire.Get:
		answer.Type = wire.Reply
		p.send(from, answer, p.info[:min(len(p.info), int(h.Length))])
	}
}

func (*puppet) Received(uint64, lnd.Result)                           {}
func (*puppet) Sent(*lnd.Tx, lnd.Result)                              {}
func (*puppet) PathChanged(wire.ProcessID, lnd.PathState, lnd.Result) {}
func (*puppet) LinkChanged(bool)                                      {}

func TestDiscoveryTeachesBothEnds(t *testing.T) {
	for _, tweaks := range [][]tweak{nil, {asClient}} {
		scenario(t, func(c *cluster) {
			a, b := c.node("1 2@tcp1", tweaks...), c.node("11 12@tcp1")
			c.SetDelay(at("12@tcp1"), time.Millisecond) // so that all have started before the answer
			c.must(errors.Join(a.flood("12@tcp1", 20)()...))
			expect(c, "a's peers", a.peerList(), "11 12@tcp1 *")
			expect(c, "b's peers", b.peerList(), "1 2@tcp1 *")
			expect(c, "pings", b.Stats().Received.Get, 1)
			expect(c, "primary", a.PrimaryNID(at("12@tcp1")), at("11"))
		})
	}
}

func TestF24_SeparatelyPingedNIDsMerge(t *testing.T) {
	scenario(t, func(c *cluster) {
		c.node("11 12")
		a := c.node("1")
		for _, nid := range allAt("11 12") {
			_, err := a.Ping(c.t.Context(), nid)
			c.must(err)
		}
		expect(c, "peers", a.peerList(), "11, 12")
		_, err := a.Discover(c.t.Context(), at("12"))
		c.must(err)
		expect(c, "peers", a.peerList(), "11 12 *")
		expect(c, "replies counted before the merge", a.peerNI("11").Received.Reply > 0, true)
	})
}

func TestNIDMovesToAnotherNode(t *testing.T) {
	scenario(t, func(c *cluster) {
		a, b := c.node("1"), c.node("11 12")
		a.burst("11", 4)
		c.must(b.Close())
		first, second := c.node("11"), c.node("21 12")
		a.burst("21", 1)
		a.burst("11", 4)
		expect(c, "peers", a.peerList(), "11 *, 21 12 *")
		expect(c, "deliveries", [2]int{len(first.deliveries()), len(second.deliveries())}, [2]int{4, 1})
	})
}

func TestNIDsOfTwoNodesAreSwapped(t *testing.T) {
	scenario(t, func(c *cluster) {
		a, b, d := c.node("1"), c.node("11 12"), c.node("21 22")
		a.burst("11", 1)
		a.burst("21", 1)
		c.must(b.RemoveInterface(c.t.Context(), at("12")))
		c.must(d.AddInterface(c.t.Context(), d.spec(at("12"))))
		c.pass(0)
		expect(c, "peers", a.peerList(), "11 *, 21 22 12 *")
		a.uses("11", "1>11")
	})
}

func TestRestartedPeerIsDiscoveredAgain(t *testing.T) {
	scenario(t, func(c *cluster) {
		a, b := c.node("1 2"), c.node("11 12")
		a.burst("11", 4)
		c.must(b.Close())
		c.pass(0)
		c.wantError(a.put("11"))
		c.pass(20 * time.Second)
		b = c.node("11 13")
		c.pass(6 * time.Second)
		a.burst("11", 1)
		c.pass(time.Second)
		expect(c, "a's peers", a.peerList(), "11 13 *")
		expect(c, "b's peers", b.peerList(), "1 2 *")
	})
}

func TestDiscoveryOff(t *testing.T) {
	for _, tweaks := range [][2][]tweak{{{noDiscovery}, nil}, {nil, {noDiscovery}}} {
		scenario(t, func(c *cluster) {
			a, b := c.node("1 2", tweaks[0]...), c.node("11 12", tweaks[1]...)
			a.uses("12", "1>12")
			expect(c, "a's peers", a.peerList(), "12")
			expect(c, "b is Multi-Rail towards a", b.Peers()[0].MultiRail, false)
		})
	}
}

func TestStaticPeerKeepsItsNIDs(t *testing.T) {
	for _, tweaks := range [][]tweak{{staticPeer("12 11")}, {staticPeer("12 11"), noDiscovery}} {
		scenario(t, func(c *cluster) {
			c.node("11 12 13")
			a := c.node("1", tweaks...)
			a.uses("11", "1>11 1>12")
			c.pass(time.Hour)
			expect(c, "peers", a.peerList(), "12 11 *")
			c.must(a.RemovePeer(at("11")))
			expect(c, "peers", a.peerList(), "")
		})
	}
}

func TestClientShowsAKernelOneNID(t *testing.T) {
	for _, tweaks := range [][]tweak{{asClient}, {asClient, staticPeer("11 12")}} {
		scenario(t, func(c *cluster) {
			for _, nid := range []string{"11", "12"} {
				c.puppet(nid, infoOf(allAt("11 12")...))
			}
			a := c.node("1 2", tweaks...)
			paths := c.attempts(func() { c.must(errors.Join(a.flood("11", 20)()...)) })
			expect(c, "paths", len(slices.Compact(paths)), 1)
			c.must(a.RemoveInterface(c.t.Context(), at(paths[0][:1])))
			a.burst("11", 2)
		})
	}
}

func TestPushThatNATWithholdsFailsNothing(t *testing.T) {
	scenario(t, func(c *cluster) {
		c.puppet("11", infoOf(at("11")))
		pushes := 0
		defer c.Intercept(func(m lndtest.Message) (a lndtest.Action) {
			if m.Header.Type == wire.Put && m.Header.Portal == wire.PingPortal {
				pushes++
				a.Fail = lnd.Result{Status: lnd.Unexpected, Err: lnd.ErrTranslated}
			}
			return a
		})()
		a := c.node("1", asClient)
		a.burst("11", 3)
		expect(c, "pushes tried", pushes, 1)
		expect(c, "the peer's health", a.peerNI("11").Health, 1000)
	})
}

func TestF14_InterfacesComeAndGoUnderLoad(t *testing.T) {
	railLayouts(t, func(c *cluster, a, b *member) {
		for _, end := range []*member{a, b} {
			nid := end.NIDs()[1]
			c.SetDelay(nid, 20*time.Millisecond)
			c.must(a.load("11", func() {
				c.must(end.RemoveInterface(c.t.Context(), nid))
				for _, path := range c.attempts(func() { c.pass(time.Second) }) {
					if slices.Contains(strings.Split(path, ">"), shortNID(nid)) {
						c.t.Errorf("%s is used after %v was removed", path, nid)
					}
				}
				c.must(end.AddInterface(c.t.Context(), end.spec(nid)))
				c.pass(time.Second)
			}))
			a.usesEveryRail(b)
		}
		b.gotNothingTwice()
		expect(c, "deliveries", len(b.deliveries()), int(c.serial.Load()))
	})
}

func TestF23_DiscoveryFailsWhileAPushIsUnderWay(t *testing.T) {
	scenario(t, func(c *cluster) {
		a, b := c.node("1"), c.node("11")
		a.burst("11", 1)
		c.must(b.faults.Add(fault.Rule{Kind: fault.Delay, Types: []wire.MsgType{wire.Put}, Rate: 1, Latency: time.Minute}))
		c.must(a.AddInterface(c.t.Context(), a.spec(at("2"))))
		c.must(a.faults.Add(fault.Rule{Types: []wire.MsgType{wire.Get}, Rate: 1, Statuses: []lnd.Status{lnd.LocalError}}))
		_, err := a.Discover(c.t.Context(), at("11"))
		c.wantError(err, fault.ErrInjected)
		c.pass(0)
		expect(c, "pushes under way", a.Stats().AwaitingAnswer, 1)
		c.within(2*time.Second, func() { c.must(a.Close()) })
	})
}

func TestF26_LinkFlapsWhilePushesAreDelayedAndFail(t *testing.T) {
	scenario(t, func(c *cluster) {
		a, b := c.node("1 2"), c.node("11 12")
		a.burst("11", 4)
		pushes := []uint32{wire.PingPortal}
		c.must(a.faults.Add(fault.Rule{Kind: fault.Delay, Portals: pushes, Rate: 1, Latency: 3 * time.Second}))
		c.must(a.faults.Add(fault.Rule{Portals: pushes, Rate: 2, Statuses: fault.HealthStatuses()}))
		for i := range 41 {
			c.SetLink(at("2"), i%2 == 1)
			c.pass(300 * time.Millisecond)
		}
		expect(c, "messages pile up", a.Stats().Messages > 8, false)
		c.within(2*time.Second, func() { c.must(errors.Join(a.Close(), b.Close())) })
	})
}

func TestFailedPushIsRepeated(t *testing.T) {
	scenario(t, func(c *cluster) {
		a, b := c.node("1 2"), c.node("11")
		a.burst("11", 4)
		c.must(a.faults.Add(fault.Rule{Types: []wire.MsgType{wire.Put}, Rate: 1, Statuses: []lnd.Status{lnd.RemoteDropped}}))
		c.must(a.AddInterface(c.t.Context(), a.spec(at("3"))))
		c.pass(time.Second)
		a.faults.Remove(nil)
		a.burst("11", 1)
		c.pass(0)
		expect(c, "b's peers", b.peerList(), "1 2 3 *")
	})
}

func malformedInfo() map[string][]byte {
	patched := func(offset int, value uint32) []byte {
		b := infoOf(allAt("66 67")...)
		binary.LittleEndian.PutUint32(b[offset:], value)
		return b
	}
	return map[string][]byte{
		"empty": {}, "cut off": infoOf(allAt("66 67")...)[:40], "bad magic": patched(0, 1),
		"no entries": patched(12, 0), "endless": patched(12, 1<<32-1), "oversized": offered[:64<<10],
	}
}

func TestMalformedPingInfoChangesNothing(t *testing.T) {
	for name, info := range malformedInfo() {
		t.Run(name, func(t *testing.T) {
			scenario(t, func(c *cluster) {
				a, stranger := c.node("1"), c.puppet("66", info)
				stranger.push(a, "66", info)
				c.wantError(a.put("66"), transport.ErrBadReply)
				expect(c, "peers", a.peerList(), "66")
				a.isAtRest()
			})
		})
	}
}

func TestStrangerCannotTakeOverAConfiguredPeer(t *testing.T) {
	for _, claim := range []string{"66 11", "11 66", "12", "66 9", "9 66", "66 9@tcp1", "66 1", "1"} {
		for _, src := range []string{"66", "11", "9"} {
			scenario(t, func(c *cluster) {
				c.node("11 12")
				c.node("9 9@tcp1", asRouter)
				c.node("21@tcp1", routed("tcp", "9@tcp1"))
				a := c.node("1", staticPeer("11 12"), routed("tcp1", "9"))
				info := infoOf(allAt(claim)...)
				binary.LittleEndian.PutUint32(info[len(info)-8:], uint32(wire.StatusDown))
				c.puppet("66", info).push(a, src, info)
				a.burst("66", 1)
				expect(c, claim+" from "+src+": peers", a.peerList(), "9 9@tcp1 *, 11 12 *, 66")
				a.uses("11", "1>11 1>12")
				a.uses("21@tcp1", "1>9 9@tcp1>21@tcp1")
			})
		}
	}
}

func TestListedNIDsAreBounded(t *testing.T) {
	scenario(t, func(c *cluster) {
		a := c.node("1", func(c *transport.Config) { c.Limits.Peers, c.Limits.PeerNIDs = 4, 20 })
		for i, count := range []int{21, 20, 20} {
			nid := fmt.Sprint(66 + i)
			nids := []wire.NID{at(nid)}
			for len(nids) < count {
				nids = append(nids, at(fmt.Sprintf("%d@tcp%d", len(nids), 1+i)))
			}
			c.puppet(nid, nil).push(a, nid, infoOf(nids...))
			peer, _ := a.Peer(wire.ProcessID{NID: at(nid)})
			expect(c, "NIDs of "+nid, len(peer.NIs), []int{1, 20, 1}[i])
		}
		expect(c, "refusals", a.Stats().Refused.PeerNIDs, 2)
	})
}

func TestIdlePeersAreForgotten(t *testing.T) {
	scenario(t, func(c *cluster) {
		a, b := c.node("1 2"), c.node("11 12")
		a.burst("11", 4)
		c.Cut(at("12"))
		a.burst("11", 4, repeatable)
		c.pass(16 * time.Minute)
		expect(c, "peers", a.peerList()+b.peerList(), "")
		a.burst("11", 4, repeatable)
	})
}

func FuzzPush(f *testing.F) {
	f.Add(infoOf(allAt("66 11 9 1")...))
	f.Add(infoOf(at("66"), wire.MustParseNID("fd00::1@tcp")))
	f.Fuzz(func(t *testing.T, info []byte) {
		scenario(t, func(c *cluster) {
			a := c.node("1", staticPeer("11 12"))
			c.puppet("66", info).push(a, "66", info)
			_ = a.put("66", givenUpAfter(time.Second))
			peer, _ := a.Peer(wire.ProcessID{NID: at("11")})
			expect(c, "the static peer is whole", len(peer.NIs) == 2 && peer.NIs[0].Up && peer.NIs[1].Up, true)
		})
	})
}

func TestMemoryOfAKnownPeerNI(t *testing.T) {
	heap := func() int {
		var m runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&m)
		return int(m.HeapAlloc)
	}
	const nis = 1<<13 + 4 // the table has just grown, which is the worst moment
	for _, rails := range []int{1, 4} {
		node := startNode(t, lndtest.NewNetwork(), transport.Config{}, "10.0.0.1@tcp")
		before := heap()
		for i := 0; i < nis; {
			var peer transport.StaticPeer
			for ; len(peer.NIDs) < rails; i++ {
				peer.NIDs = append(peer.NIDs, wire.NIDFromAddr(at("1").Net(), netip.AddrFrom4([4]byte{10, 1, byte(i >> 8), byte(i)})))
			}
			if err := node.ConfigurePeer(peer); err != nil {
				t.Fatal(err)
			}
		}
		each := (heap() - before) / nis
		if t.Logf("%d rails: %d bytes", rails, each); each >= 1024 {
			t.Errorf("a peer NI takes %d bytes, want under 1 KiB", each)
		}
	}
}

func TestTakingOverAPeersNIDForgetsThePeer(t *testing.T) {
	scenario(t, func(c *cluster) {
		a, b := c.node("1"), c.node("11 12")
		a.burst("11", 2)
		c.must(b.Close())
		c.node("11")
		c.must(a.AddInterface(c.t.Context(), a.spec(at("12"))))
		a.uses("11", "12>11 1>11")
	})
}
