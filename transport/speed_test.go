package transport_test

// These benchmarks use only the public API and no other file of tests, so that this file
// can be copied into an earlier revision for comparison.

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// apart keeps what one goroutine's caller or backend writes from the next one's, further
// than a processor prefetches. It separates nothing that a node allocates.
type apart [4096]byte

// An idleBackend moves nothing. It files each message under its peer's group, and whoever
// drives that group plays the backend's part.
type idleBackend struct {
	handler lnd.Handler
	info    lnd.Info
	nid     wire.NID
	groups  [256]struct {
		sent []*lnd.Tx
		_    apart
	}
}

func (b *idleBackend) Open(_ context.Context, c lnd.Config, h lnd.Handler) (lnd.NI, error) {
	b.handler, b.nid = h, c.NID
	return b, nil
}

func (b *idleBackend) Info() lnd.Info               { return b.info }
func (b *idleBackend) Abort(wire.ProcessID, uint64) {}
func (b *idleBackend) Nudge(wire.ProcessID)         {}
func (b *idleBackend) Disconnect(wire.ProcessID)    {}
func (b *idleBackend) Close() error                 { return nil }

func (b *idleBackend) Send(tx *lnd.Tx) {
	nid, _ := tx.Peer.NID.Uint64()
	g := &b.groups[byte(nid>>16)]
	if g.sent == nil {
		g.sent = make([]*lnd.Tx, 0, len(apart{})/8)
	}
	g.sent = append(g.sent, tx)
}

// finish reports a group's messages as sent, and passes the header of each to then.
func (b *idleBackend) finish(group int, then func(*wire.Header)) {
	g := &b.groups[group]
	for i := 0; i < len(g.sent); i++ {
		if then != nil {
			then(&g.sent[i].Header)
		}
		b.handler.Sent(g.sent[i], lnd.Result{Epoch: 1})
	}
	g.sent = g.sent[:0]
}

// An idleRx is a message whose payload is there at once.
type idleRx struct {
	backend *idleBackend
	header  wire.Header
	payload [64]byte
	_       apart
}

func (r *idleRx) Header() *wire.Header           { return &r.header }
func (r *idleRx) RemoteAddr() netip.Addr         { return r.header.Src.Addr() }
func (r *idleRx) Direct() bool                   { return false }
func (r *idleRx) Reply(*lnd.Tx)                  {}
func (r *idleRx) Drop()                          {}
func (r *idleRx) Accept(id uint64, _ lnd.Buffer) { r.backend.handler.Received(id, lnd.Result{}) }

func (r *idleRx) Payload() ([]byte, bool) { return r.payload[:r.header.PayloadLength], true }

func (r *idleRx) From() wire.ProcessID {
	return wire.ProcessID{NID: r.header.Src, PID: wire.LustrePID}
}

func (b *idleBackend) newRx(kind wire.MsgType) *idleRx {
	return &idleRx{backend: b, header: wire.Header{Type: kind, Dst: b.nid, SrcPID: wire.LustrePID, DstPID: wire.LustrePID, Portal: idlePortal}}
}

const idlePortal = 5

// groupPeer returns peer i of a group.
func groupPeer(net string, group, i int) wire.NID {
	return wire.NIDFromAddr(wire.MustParseNet(net), netip.AddrFrom4([4]byte{10, byte(group), byte(i >> 8), byte(i)}))
}

// idleNode returns a node with one idleBackend for each network, which has the TCP
// backend's credits.
func idleNode(t testing.TB, c transport.Config, nets ...string) (*transport.Node, []*idleBackend) {
	var backends []*idleBackend
	for _, net := range nets {
		b := &idleBackend{info: lnd.Info{Credits: 8192, PeerCredits: 256, NUMANode: -1}}
		backends = append(backends, b)
		c.Interfaces = append(c.Interfaces, transport.Interface{NID: wire.MustParseNID("192.0.2.1@" + net), Driver: b})
	}
	c.Listen, c.DisableDiscovery = true, true
	node, err := transport.New(context.Background(), c)
	if err != nil {
		t.Fatal(err)
	}
	return node, backends
}

// A workload prepares a node. Its result makes the driver of one group of peers, which
// moves one message for each call.
type workload func(b *testing.B) (node *transport.Node, driver func(group int) (step func(i int)))

const peersPerGroup = 4

func groupPeers(net string, group int) (nids [peersPerGroup]wire.NID) {
	for i := range nids {
		nids[i] = groupPeer(net, group, 1+i)
	}
	return nids
}

var workloads = []struct {
	name string
	workload
}{{"put", putting}, {"receive", receiving}, {"forward", forwarding}}

func putting(b *testing.B) (*transport.Node, func(int) func(int)) {
	node, backends := idleNode(b, transport.Config{}, "tcp")
	return node, func(group int) func(int) {
		state := &struct {
			op transport.Op
			_  apart
		}{}
		op, peers, ack := &state.op, groupPeers("tcp", group), backends[0].newRx(wire.Ack)
		op.Request = transport.Request{Portal: idlePortal, Ack: true, Data: make([]byte, 64)}
		op.Done = func(op *transport.Op) {
			if op.Err != nil {
				b.Error(op.Err)
			}
		}
		answer := func(put *wire.Header) { ack.header.Src, ack.header.Handle, ack.header.Length = put.Dst, put.Handle, 64 }
		return func(i int) {
			op.Target.NID = peers[i%peersPerGroup]
			if err := node.StartPut(op); err != nil {
				b.Error(err)
			}
			backends[0].finish(group, answer)
			backends[0].handler.Arrived(ack)
		}
	}
}

// receiving gives each group a buffer of its own on one portal, with a handler.
func receiving(b *testing.B) (*transport.Node, func(int) func(int)) {
	node, backends := idleNode(b, transport.Config{}, "tcp")
	return node, func(group int) func(int) {
		_, err := node.Attach(transport.Buffer{
			Portal: idlePortal, MatchBits: uint64(group), Data: make([]byte, 64),
			Options: transport.OpPut | transport.ManageRemote, Handler: func(*transport.Event) {},
		})
		if err != nil {
			b.Fatal(err)
		}
		peers, put := groupPeers("tcp", group), backends[0].newRx(wire.Put)
		put.header.MatchBits, put.header.PayloadLength, put.header.Handle = uint64(group), 64, wire.Handle{Interface: 1, Object: 1}
		return func(i int) {
			put.header.Src = peers[i%peersPerGroup]
			backends[0].handler.Arrived(put)
			backends[0].finish(group, nil)
		}
	}
}

func forwarding(b *testing.B) (*transport.Node, func(int) func(int)) {
	node, backends := idleNode(b, transport.Config{Forward: true}, "tcp", "tcp1")
	return node, func(group int) func(int) {
		near, far, put := groupPeers("tcp", group), groupPeers("tcp1", 128+group), backends[0].newRx(wire.Put)
		put.header.PayloadLength, put.header.Handle = 64, wire.NoHandle()
		return func(i int) {
			put.header.Src, put.header.Dst = near[i%peersPerGroup], far[i%peersPerGroup]
			backends[0].handler.Arrived(put)
			backends[1].finish(128+group, nil)
		}
	}
}

// drive runs each step on a goroutine of its own, and returns the time for one message.
func drive(steps []func(int), messages int) float64 {
	var all sync.WaitGroup
	start := time.Now()
	for _, step := range steps {
		all.Go(func() {
			for i := range messages {
				step(i)
			}
		})
	}
	all.Wait()
	return float64(time.Since(start)) / float64(messages*len(steps))
}

// compareGoroutines alternates between one goroutine, several on one node, and as many with
// a node each, which is the most that the machine allows. It takes the best round of each,
// since a round can only be slowed by the machine's other work.
func compareGoroutines(b *testing.B, w workload, goroutines int) {
	messages := max(20_000, 1000*goroutines)
	node, driver := w(b)
	defer node.Close()
	var shared, separate []func(int)
	for group := range goroutines {
		shared = append(shared, driver(group))
	}
	for i := range 100 { // the groups' peers turn up in turn, so their records lie next to each other
		for _, step := range shared {
			step(i)
		}
	}
	for group := range goroutines {
		own, ownDriver := w(b)
		defer own.Close()
		separate = append(separate, ownDriver(group))
		drive(separate[group:], 100)
	}
	alone, together, apart := math.Inf(1), math.Inf(1), math.Inf(1)
	for b.Loop() {
		alone = min(alone, drive(shared[:1], messages))
		together = min(together, drive(shared, 2*messages/goroutines))
		apart = min(apart, drive(separate, 2*messages/goroutines))
	}
	if s := node.Stats(); s.Dropped.Messages()+s.Errors > 0 || s.Messages+s.Receiving > 0 || s.Sent.Messages() < uint64(2*messages) {
		b.Fatalf("not every message went through: %+v", s)
	}
	b.ReportMetric(alone, "ns/op")
	b.ReportMetric(alone/together, "x-on-one-node")
	b.ReportMetric(alone/apart, "x-on-separate-nodes")
}

// BenchmarkTwoGoroutines reports the time for a message on one goroutine, and how many more
// messages two move through the same node.
func BenchmarkTwoGoroutines(b *testing.B) {
	for _, w := range workloads {
		b.Run(w.name, func(b *testing.B) { compareGoroutines(b, w.workload, 2) })
	}
}

// Benchmark64Goroutines is for -mutexprofile, with -cpu 64.
func Benchmark64Goroutines(b *testing.B) {
	for _, w := range workloads {
		b.Run(w.name, func(b *testing.B) { compareGoroutines(b, w.workload, 64) })
	}
}

// BenchmarkSmallPutsOverTCP keeps 256 acknowledged PUTs of 64 bytes under way on the loopback.
func BenchmarkSmallPutsOverTCP(b *testing.B) {
	const depth = 256
	i := transport.Interface{NID: wire.MustParseNID("127.0.0.1@tcp"), Driver: &tcp.Driver{Port: 10000 + rand.N(20000)}}
	var nodes [2]*transport.Node
	for k := range nodes {
		node, err := transport.New(b.Context(), transport.Config{Listen: k == 0, Interfaces: []transport.Interface{i}})
		if err != nil {
			b.Fatal(err)
		}
		defer node.Close()
		nodes[k] = node
	}
	server, client := nodes[0], nodes[1]
	if _, err := server.Attach(transport.Buffer{Portal: idlePortal, Data: make([]byte, 64), Options: transport.OpPut | transport.ManageRemote}); err != nil {
		b.Fatal(err)
	}
	ended := make(chan error, depth)
	b.ResetTimer()
	for range depth {
		left := 1 + b.N/depth
		op := &transport.Op{Request: transport.Request{Target: server.ID(), Portal: idlePortal, Data: make([]byte, 64), Ack: true}}
		op.Done = func(op *transport.Op) {
			if left--; op.Err != nil || left < 0 {
				ended <- op.Err
			} else if err := client.StartPut(op); err != nil {
				ended <- fmt.Errorf("starting again: %w", err)
			}
		}
		op.Done(op)
	}
	for range depth {
		if err := <-ended; err != nil {
			b.Fatal(err)
		}
	}
	b.StopTimer()
}
