package transport_test

// These tests play the backend's part, to reach orders of events that a network seldom gives.

import (
	"context"
	"errors"
	"math"
	"runtime"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

func idlePut(peer wire.NID, timeout time.Duration) *transport.Op {
	return &transport.Op{Request: transport.Request{Target: wire.ProcessID{NID: peer}, Portal: idlePortal, Ack: true, Timeout: timeout}}
}

func TestTimeoutsInOneTickChargeEachPeerOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		node, backends := idleNode(t, transport.Config{}, "tcp")
		defer node.Close()
		time.Sleep(time.Second)
		for i := range 15 {
			expectError(t, "StartPut", node.StartPut(idlePut(groupPeer("tcp", 0, 1+i%5), time.Second)), nil)
		}
		backends[0].finish(0, nil)
		time.Sleep(1100 * time.Millisecond)
		if timeouts := node.Stats().ResponseTimeouts; timeouts != 15 || len(node.Peers()) != 5 {
			t.Errorf("%d timeouts at %d peers", timeouts, len(node.Peers()))
		}
		for _, peer := range node.Peers() {
			if health := peer.NIs[0].Health; health != 900 {
				t.Errorf("%v has a health of %d", peer.ID, health)
			}
		}
	})
}

func TestIDsWrap(t *testing.T) {
	onDuos(t, func(t *testing.T, d *duo) {
		d.attach(transport.Buffer{})
		d.client.SetGeneration(1<<32 - 7)
		d.server.SetGeneration(1<<32 - 7)
		for range 10 {
			d.put("").expect(t, 0, nil)
		}
	})
}

// A slowOpener reports its link before Open returns.
type slowOpener struct {
	idleBackend
	reports []bool
}

func (b *slowOpener) Open(ctx context.Context, c lnd.Config, h lnd.Handler) (lnd.NI, error) {
	for _, up := range b.reports {
		h.LinkChanged(up)
		time.Sleep(time.Second)
	}
	return b.idleBackend.Open(ctx, c, h)
}

func TestLinkThatChangesDuringOpen(t *testing.T) {
	for _, reports := range [][]bool{{true}, {false}, {false, true}, {true, false}} {
		synctest.Test(t, func(t *testing.T) {
			driver := &slowOpener{idleBackend{info: lnd.Info{Down: reports[0]}}, reports}
			node := startNode(t, nil, transport.Config{Interfaces: []transport.Interface{{NID: at("1"), Driver: driver}}})
			if s, up := node.Interfaces()[0], reports[len(reports)-1]; s.Up != up || s.LinkDown == up {
				t.Errorf("after the reports %v, the interface is %+v", reports, s)
			}
		})
	}
}

// A stalledRx is a message whose payload never comes, on a backend that takes its time
// to begin the receive, and meanwhile knows nothing of its id.
type stalledRx struct {
	*idleRx
	begin     chan struct{}
	receiving atomic.Uint64
}

func (r *stalledRx) Accept(id uint64, _ lnd.Buffer) {
	<-r.begin
	r.receiving.Store(id)
}

type abortingBackend struct {
	idleBackend
	rx *stalledRx
}

func (b *abortingBackend) Open(ctx context.Context, c lnd.Config, h lnd.Handler) (lnd.NI, error) {
	_, err := b.idleBackend.Open(ctx, c, h)
	return b, err
}

func (b *abortingBackend) Abort(_ wire.ProcessID, id uint64) {
	if b.rx.receiving.CompareAndSwap(id, 0) {
		go b.handler.Received(id, lnd.Result{Status: lnd.Canceled})
	}
}

func TestAbortThatOvertakesAcceptIsRepeated(t *testing.T) {
	for cause, end := range map[error]func(*transport.Node, transport.BufferID){
		transport.ErrCanceled: func(n *transport.Node, id transport.BufferID) { expectError(t, "Unlink", n.Unlink(id), nil) },
		transport.ErrClosed:   func(n *transport.Node, _ transport.BufferID) { go n.Close() },
	} {
		synctest.Test(t, func(t *testing.T) {
			b := new(abortingBackend)
			node := startNode(t, nil, transport.Config{Listen: true, Interfaces: []transport.Interface{{NID: at("1"), Driver: b}}})
			expectError(t, "SetLazy", node.SetLazy(idlePortal, true), nil)
			b.rx = &stalledRx{idleRx: b.newRx(wire.Put), begin: make(chan struct{})}
			b.rx.header.Src, b.rx.header.Handle, b.rx.header.PayloadLength = at("2"), wire.NoHandle(), wire.MTU
			b.handler.Arrived(b.rx)

			last := make(chan transport.Event, 1)
			id, err := node.Attach(transport.Buffer{
				Portal: idlePortal, Data: make([]byte, wire.MTU), Options: transport.OpPut, Handler: func(e *transport.Event) { last <- *e },
			})
			expectError(t, "Attach", err, nil)
			synctest.Wait()
			end(node, id)
			time.Sleep(2 * time.Second)
			close(b.rx.begin)
			start, e := time.Now(), <-last
			if !e.Unlinked || !errors.Is(e.Err, cause) || !errors.Is(e.Err, transport.ErrIncomplete) || time.Since(start) > 100*time.Millisecond {
				t.Errorf("after %v came %s with %v", time.Since(start), describeEvent(e), e.Err)
			}
		})
	}
}

// silentCrowd returns a node whose peers each owe it some ACKs, and the peers.
func silentCrowd(t testing.TB, peers, each int) (*transport.Node, *idleBackend, []wire.ProcessID) {
	node, backends := idleNode(t, transport.Config{Limits: transport.Limits{Operations: peers * each}}, "tcp")
	var ids []wire.ProcessID
	for i := range peers {
		ids = append(ids, wire.ProcessID{NID: groupPeer("tcp", 0, 1+i), PID: wire.LustrePID})
		for range each {
			if err := node.StartPut(idlePut(ids[i].NID, 0)); err != nil {
				t.Fatal(err)
			}
		}
		backends[0].finish(0, nil)
	}
	return node, backends[0], ids
}

// bestTimes runs each of two measurements in turn, and reports the best times and their ratio.
func bestTimes(b *testing.B, small, large func() time.Duration) {
	few, many := time.Hour, time.Hour
	for b.Loop() {
		few, many = min(few, small()), min(many, large())
	}
	b.ReportMetric(float64(many), "ns/op")
	b.ReportMetric(float64(many)/float64(few), "x-the-small-case")
}

// BenchmarkPeersGoSilent compares 10,000 peers with 1,000. Each owes eight ACKs. The time is
// that of the reports and of the tick after them.
func BenchmarkPeersGoSilent(b *testing.B) {
	silence := func(peers int) func() time.Duration {
		return func() time.Duration {
			node, backend, ids := silentCrowd(b, peers, 8)
			defer node.Close()
			node.Tick()
			runtime.GC() // Otherwise the garbage of the set-up is collected on the clock.
			start := time.Now()
			for _, id := range ids {
				backend.handler.PathChanged(id, lnd.Silent, lnd.Result{Epoch: 1})
			}
			node.Tick()
			return time.Since(start)
		}
	}
	bestTimes(b, silence(1000), silence(10_000))
}

// BenchmarkAmongMessages compares 64,000 messages that await an ACK with 1,000, sixteen or
// so to a peer.
func BenchmarkAmongMessages(b *testing.B) {
	for name, do := range map[string]func(*transport.Node, lnd.Handler, wire.ProcessID){
		"tick":  func(n *transport.Node, _ lnd.Handler, _ wire.ProcessID) { n.Tick() },
		"Stats": func(n *transport.Node, _ lnd.Handler, _ wire.ProcessID) { n.Stats() },
		"silent path": func(_ *transport.Node, h lnd.Handler, peer wire.ProcessID) {
			h.PathChanged(peer, lnd.Silent, lnd.Result{Epoch: 1})
			h.PathChanged(peer, lnd.Responsive, lnd.Result{Epoch: 1})
		},
	} {
		b.Run(name, func(b *testing.B) {
			const calls = 64
			among := func(peers int) func() time.Duration {
				node, backend, ids := silentCrowd(b, peers, 16)
				b.Cleanup(func() { node.Close() })
				node.Tick() // which starts each message's time
				return func() time.Duration {
					start := time.Now()
					for _, id := range ids[:calls] {
						do(node, backend.handler, id)
					}
					return time.Since(start) / calls
				}
			}
			bestTimes(b, among(64), among(4000))
		})
	}
}

func TestLongestTimeoutNeverExpires(t *testing.T) {
	onDuo(t, "tcp", transport.Config{}, func(t *testing.T, d *duo) {
		r := d.request(nil)
		r.Timeout = math.MaxInt64
		unanswered := launch(t, d.client.StartPut, r)
		time.Sleep(10 * time.Minute)
		unanswered.expectWaiting(t)
	})
}
