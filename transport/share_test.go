package transport_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/transport/internal/peers"
	"github.com/lnetgo/lnetgo/wire"
)

// routedSite builds
//
//	sender (1), bystander (2) --tcp-- router (9) --tcp1-- sick (11), healthy (12)
func (c *cluster) routedSite(tweaks ...tweak) (sender, bystander, router *member) {
	router = c.node("9 9@tcp1", append(tweaks, asRouter)...)
	c.node("11@tcp1")
	c.node("12@tcp1")
	sender, bystander = c.node("1", routed("tcp1", "9")), c.node("2", routed("tcp1", "9"))
	for _, m := range []*member{sender, bystander} {
		m.burst("11@tcp1", 1)
		m.burst("12@tcp1", 1)
	}
	return sender, bystander, router
}

func fewBuffers(c *transport.Config) {
	c.RouterBuffers = transport.RouterBuffers{Tiny: 32, Small: 32, Large: 32}
}

func TestStoppedOrSlowServerHoldsUpNoOtherHost(t *testing.T) {
	for name, sicken := range map[string]func(*cluster){
		"stopped": func(c *cluster) { c.Pause(at("11@tcp1")) },
		"slow":    func(c *cluster) { c.SetDelay(at("11@tcp1"), 3*time.Second) },
	} {
		t.Run(name, func(t *testing.T) {
			scenario(t, func(c *cluster) {
				_, bystander, _ := c.routedSite(fewBuffers)
				var senders []*member
				for i := range 8 {
					senders = append(senders, c.node(fmt.Sprint(20+i), routed("tcp1", "9")))
					senders[i].burst("11@tcp1", 1)
				}
				sicken(c)
				for _, sender := range senders {
					sender.flood("11@tcp1", 20, bulk)
				}
				for range 10 {
					c.pass(time.Second)
					c.within(time.Millisecond, func() { bystander.burst("12@tcp1", 2, bulk) })
				}
				c.Resume(at("11@tcp1"))
			})
		})
	}
}

func TestClientOfAStoppedServerStallsOnceAndLosesNothingElse(t *testing.T) {
	scenario(t, func(c *cluster) {
		var log sharedLog
		sender, _, router := c.routedSite(fewBuffers, log.attach)
		c.Pause(at("11@tcp1"))
		var stalls []time.Duration
		for range 100 {
			sender.flood("11@tcp1", 3, bulk, givenUpAfter(10*time.Second))
			start := time.Now()
			if sender.burst("12@tcp1", 1, bulk); time.Since(start) > 0 {
				stalls = append(stalls, time.Since(start))
			}
			c.pass(250 * time.Millisecond)
		}
		if len(stalls) != 1 || stalls[0] > 6*time.Second {
			t.Errorf("the stalls are %v", stalls)
		}
		expect(c, "the drops are counted", router.Stats().Refused.RouterBuffers > 250, true)
		expect(c, "the log names the server", log.count(`its next hop has stalled, and others need the buffers" from=12345-10.0.0.1@tcp type=PUT source=10.0.0.1@tcp to=10.0.0.11@tcp1`) > 0, true)

		c.Resume(at("11@tcp1"))
		c.pass(0)
		c.must(errors.Join(sender.flood("11@tcp1", 40, bulk)()...))
	})
}

func TestServerThatStopsForTwoSecondsLosesNothing(t *testing.T) {
	scenario(t, func(c *cluster) {
		sender, bystander, router := c.routedSite(fewBuffers)
		for range 5 {
			c.Pause(at("11@tcp1"))
			first, second := sender.flood("11@tcp1", 60, bulk), bystander.flood("11@tcp1", 60, bulk)
			c.pass(2 * time.Second)
			c.Resume(at("11@tcp1"))
			c.must(errors.Join(append(first(), second()...)...))
		}
		expect(c, "dropped", router.Stats().Dropped.Messages(), 0)
	})
}

// A rogue is one address that hands a node any header, from any PID. It stands for a
// backend whose connections from that address are as many and as slow as it likes.
type rogue struct {
	lnd.NI
	network *lndtest.Network
	handler lnd.Handler
	nid     wire.NID // the victim's

	mu       sync.Mutex
	closed   bool
	sending  map[uint64]*lnd.Tx // to the rogue, which reads nothing
	awaiting map[uint64]bool    // payloads that it never sends
}

var rogueNID = at("66")

// attach puts the rogue on the first interface of a node.
func (r *rogue) attach(c *transport.Config) { c.Interfaces[0].Driver = r }

func (c *cluster) rogue() *rogue {
	return &rogue{network: c.Network, sending: map[uint64]*lnd.Tx{}, awaiting: map[uint64]bool{}}
}

func (r *rogue) Open(ctx context.Context, c lnd.Config, h lnd.Handler) (_ lnd.NI, err error) {
	r.handler, r.nid = h, c.NID
	r.NI, err = r.network.Open(ctx, c, h)
	return r, err
}

func (r *rogue) Send(tx *lnd.Tx) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if tx.Peer.NID != rogueNID || r.closed {
		r.NI.Send(tx)
	} else {
		r.sending[tx.ID] = tx
	}
}

func (r *rogue) Abort(peer wire.ProcessID, id uint64) {
	r.NI.Abort(peer, id)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.cancel(id)
}

func (r *rogue) cancel(id uint64) {
	if tx := r.sending[id]; tx != nil {
		go r.handler.Sent(tx, lnd.Result{Status: lnd.Canceled})
	} else if r.awaiting[id] {
		go r.handler.Received(id, lnd.Result{Status: lnd.Canceled})
	}
	delete(r.sending, id)
	delete(r.awaiting, id)
}

type rogueRx struct {
	*rogue
	header  wire.Header
	pid     wire.PID
	payload []byte // it never comes if it is shorter than the header says
}

func (x *rogueRx) Header() *wire.Header   { return &x.header }
func (x *rogueRx) From() wire.ProcessID   { return wire.ProcessID{NID: rogueNID, PID: x.pid} }
func (x *rogueRx) RemoteAddr() netip.Addr { return rogueNID.Addr() }
func (x *rogueRx) Direct() bool           { return false }
func (x *rogueRx) Reply(*lnd.Tx)          {}
func (x *rogueRx) Drop()                  {}

func (x *rogueRx) Accept(id uint64, dst lnd.Buffer) {
	if len(x.payload) == int(x.header.PayloadLength) {
		dst.CopyFrom(x.payload)
		x.handler.Received(id, lnd.Result{})
		return
	}
	x.mu.Lock()
	defer x.mu.Unlock()
	x.awaiting[id] = true
}

// send hands up a header from one of the rogue's processes. An empty source or destination
// is the rogue's or the victim's.
func (r *rogue) send(process int, h wire.Header, payload []byte) {
	x := &rogueRx{rogue: r, header: h, pid: wire.LustrePID, payload: payload}
	if process > 0 {
		x.pid = wire.UserFlag | wire.PID(process)
	}
	if x.header.SrcPID, x.header.DstPID = x.pid, wire.LustrePID; !h.Src.IsValid() {
		x.header.Src = rogueNID
	}
	if !h.Dst.IsValid() {
		x.header.Dst = r.nid
	}
	x.header.PayloadLength = max(h.PayloadLength, uint32(len(payload)))
	r.handler.Arrived(x)
}

func invented(net string, i int) wire.NID { return groupPeer(net, 77, i) }

// announceDead pushes, from a NID of its own invention, a list of further ones that are down.
func (r *rogue) announceDead(first, count int) {
	info := wire.PingInfo{Features: wire.FeatureNIStatus | wire.FeatureMultiRail | wire.FeatureDiscovery | wire.FeatureRoutingDisabled, PID: wire.LustrePID}
	info.NIs = []wire.PingNI{{NID: rogueNID, Status: wire.StatusUp}}
	for i := range count {
		info.NIs = append(info.NIs, wire.PingNI{NID: invented("tcp", first+i), Status: wire.StatusDown})
	}
	payload, _ := info.AppendBinary(nil)
	r.send(0, wire.Header{Type: wire.Put, MatchBits: wire.PingMatchBits, Handle: wire.NoHandle()}, payload)
}

func TestPayloadsThatNeverComeHoldUpNoOtherHost(t *testing.T) {
	scenario(t, func(c *cluster) {
		var log sharedLog
		r := c.rogue()
		_, bystander, router := c.routedSite(r.attach, log.attach)
		for i := range 4 * 32 {
			r.send(1+i%4, wire.Header{Type: wire.Put, Dst: at("12@tcp1"), Portal: testPortal, PayloadLength: 8192}, nil)
		}
		expect(c, "buffers in use", router.Stats().RouterPools[2].InUse, 128/4)
		c.within(time.Millisecond, func() { c.must(errors.Join(bystander.flood("12@tcp1", 40, bulk)()...)) })
		c.pass(time.Minute)
		expect(c, "evictions", router.Stats().Refused.RouterBuffers >= 3*32, true)
		expect(c, "the log names the sender", log.count(`its payload does not come, and others need the buffers" from=U`) > 0, true)
	})
}

func TestInventedSourcesKeepNoNewcomerOut(t *testing.T) {
	scenario(t, func(c *cluster) {
		var log sharedLog
		r := c.rogue()
		server := c.node("1", r.attach, log.attach, limited(transport.Limits{Peers: 400}))
		for i := range 500 {
			r.send(0, wire.Header{Type: wire.Put, Src: invented("tcp3", i), Portal: 40, Handle: wire.NoHandle()}, nil)
			r.send(1+i, wire.Header{Type: wire.Put, Portal: 40, Handle: wire.NoHandle()}, nil)
		}
		s := server.Stats()
		expect(c, "peers and refusals", [2]int{s.Peers, int(s.Refused.Peers)}, [2]int{100, 901})
		expect(c, "the log names the address", log.count("address=10.0.0.66") > 0, true)
		c.node("2").burst("1", 1)
	})
}

func TestClientThatReadsNoRepliesHoldsUpNobody(t *testing.T) {
	scenario(t, func(c *cluster) {
		r := c.rogue()
		server, bystander := c.node("1", r.attach, limited(transport.Limits{Responses: 4000})), c.node("2")
		for i := range 5000 { // from enough processes to want every credit of the interface
			r.send(1+i%40, wire.Header{Type: wire.Get, Portal: testPortal, Length: 1000}, nil)
		}
		expect(c, "refusals", server.Stats().Refused.Responses, 5000-4000/4)
		get := bystander.request("1", func(r *transport.Request) { r.Data = make([]byte, 1000) })
		c.within(time.Millisecond, func() {
			_, err := bystander.Get(c.t.Context(), get)
			c.must(err)
		})
	})
}

// Each stopped peer keeps to its share, but together they have every credit.
func TestStoppedPeersForfeitAnInterfacesCredits(t *testing.T) {
	scenario(t, func(c *cluster) {
		a := c.node("1", firstRailHas(16))
		for _, nid := range []string{"11", "12", "13"} {
			c.node(nid)
			a.burst(nid, 1)
		}
		c.Pause(at("11"))
		c.Pause(at("12"))
		first, second := a.flood("11", 20, bulk), a.flood("12", 20, bulk)
		c.pass(0)
		c.within(1500*time.Millisecond, func() { a.burst("13", 1) })
		expect(c, "the forfeit is counted", a.Stats().CreditsForfeited >= 8, true)
		c.Resume(at("11"))
		c.Resume(at("12"))
		c.must(errors.Join(append(first(), second()...)...))
		c.pass(0)
		a.isAtRest()
	})
}

func TestProbesHaveABoundAndARateAndRoomForOthers(t *testing.T) {
	scenario(t, func(c *cluster) {
		const liars, nids, seconds = 20, 150, 6
		server, honest := c.node("1"), c.node("2")
		honest.burst("1", 1)
		for i := range liars {
			nid := fmt.Sprint(100 + i)
			info := wire.PingInfo{Features: wire.FeatureNIStatus | wire.FeatureMultiRail | wire.FeatureDiscovery, PID: wire.LustrePID}
			info.NIs = []wire.PingNI{{NID: at(nid), Status: wire.StatusUp}}
			for k := range nids {
				dead := invented("tcp", i*nids+k)
				if info.NIs = append(info.NIs, wire.PingNI{NID: dead, Status: wire.StatusDown}); i%2 == 0 {
					c.Cut(dead) // the others refuse at once
				}
			}
			payload, _ := info.AppendBinary(nil)
			c.puppet(nid, nil).push(server, nid, payload)
		}
		probes := c.count(isPing)
		c.must(server.SetHealth(at("2"), 500))
		for range seconds * 4 {
			c.pass(250 * time.Millisecond)
			expect(c, "the probes are within their bound", server.Stats().Messages <= peers.MaxProbes, true)
		}
		if sent := int(probes.Load()); sent > seconds*peers.ProbesPerSecond || sent < peers.MaxProbes || server.Stats().ProbesDelayed == 0 {
			t.Errorf("%d probes left, and %d were delayed", sent, server.Stats().ProbesDelayed)
		}
		expect(c, "the honest peer's health", server.peerNI("2").Health, 1000)
	})
}

var rogues = flag.Int("rogues", 6, "how many seeds TestWhateverOneAddressDoesTheOthersComplete runs")

// The victim is a server and a router with small limits. The rogue keeps to no protocol,
// and aims at the victim, at its peers, and at peers that do not exist.
func TestWhateverOneAddressDoesTheOthersComplete(t *testing.T) {
	const lazyPortal = testPortal + 1
	for seed := range uint64(*rogues) {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			scenario(t, func(c *cluster) {
				c.shards = []int{64, 3, 1}[seed%3]
				random, r := rand.New(rand.NewPCG(seed, 2)), c.rogue()
				_, bystander, victim := c.routedSite(r.attach, fewBuffers, firstRailHas(32),
					limited(transport.Limits{Peers: 200, Responses: 64, LazyMessages: 64, LazyBytes: 4 << 20}))
				c.must(victim.SetLazy(lazyPortal, true))
				c.Pause(at("11@tcp1"))
				defer c.Resume(at("11@tcp1"))

				pick := func(nids ...wire.NID) wire.NID { return nids[random.IntN(len(nids))] }
				misbehave := func() {
					h := wire.Header{
						Type:   []wire.MsgType{wire.Put, wire.Put, wire.Get, wire.Ack, wire.Reply}[random.IntN(5)],
						Src:    pick(rogueNID, rogueNID, invented("tcp3", random.IntN(500))),
						Dst:    pick(at("9"), at("9"), at("11@tcp1"), at("12@tcp1"), invented("tcp1", random.IntN(500))),
						Portal: []uint32{0, testPortal, lazyPortal, 40}[random.IntN(4)], Length: uint32(random.IntN(wire.MTU)),
						Handle: wire.Handle{Interface: random.Uint64(), Object: random.Uint64() >> random.IntN(64)},
					}
					if h.Portal == wire.PingPortal {
						h.MatchBits = wire.PingMatchBits
					}
					var payload []byte
					if h.Type == wire.Put || h.Type == wire.Reply {
						if h.PayloadLength = []uint32{0, 100, 8192, wire.MTU}[random.IntN(4)]; random.IntN(2) == 0 {
							payload = offered[:h.PayloadLength]
						}
					}
					processes, inventing := 1+random.IntN(40), random.IntN(3) == 0
					for range 1 + random.IntN(60) {
						if r.send(random.IntN(processes), h, payload); inventing {
							h.Src = invented("tcp3", random.IntN(5000))
						}
					}
				}
				for step := range 25 {
					for range random.IntN(6) {
						misbehave()
					}
					if random.IntN(5) == 0 {
						r.announceDead(random.IntN(5000), 1+random.IntN(150))
					}
					c.pass(time.Duration(random.IntN(1500)) * time.Millisecond)
					use := func(target string) {
						bystander.burst(target, 1)
						c.must(errors.Join(bystander.flood(target, 4, bulk)()...))
						_, err := bystander.Get(c.t.Context(), bystander.request(target, func(r *transport.Request) { r.Data = make([]byte, 4000) }))
						c.must(err)
					}
					c.within(time.Second, func() {
						use("9")
						c.node(fmt.Sprint(200+step)).burst("9", 1)
					})
					// The server can have answers for the rogue ahead of these, until the router gives up
					// on it, which it does for each size of buffer.
					c.within(3*6*time.Second, func() { use("12@tcp1") })
				}
			})
		})
	}
}

// Each destination has a share of its own of the far rail's credits, and its dial hangs.
func TestInventedDestinationsTakeNoRailsCredits(t *testing.T) {
	scenario(t, func(c *cluster) {
		r := c.rogue()
		_, bystander, _ := c.routedSite(r.attach, func(c *transport.Config) { c.Interfaces[1].Credits = 64 })
		for i := range 600 {
			c.Cut(invented("tcp1", i))
			r.send(1, wire.Header{Type: wire.Put, Portal: testPortal, Dst: invented("tcp1", i)}, nil)
		}
		c.within(time.Second, func() { bystander.burst("12@tcp1", 1) })
	})
}
