package transport_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

func TestCallsOnAClosedNode(t *testing.T) {
	onDuo(t, "tcp", transport.Config{}, func(t *testing.T, d *duo) {
		ctx, node, peer := t.Context(), d.server, d.Node("tcp").ID().NID
		id := d.attach(transport.Buffer{})
		expectError(t, "Close", node.Close(), nil)
		<-node.Done()
		d.expectEvents("UNLINK unlinked")

		r := transport.Request{Target: wire.ProcessID{NID: peer}, Portal: testPortal}
		second := func(_ any, err error) error { return err }
		for name, err := range map[string]error{
			"Put": second(node.Put(ctx, r)), "Get": second(node.Get(ctx, r)), "StartPut": node.StartPut(&transport.Op{Request: r}),
			"Ping": second(node.Ping(ctx, peer)), "Discover": second(node.Discover(ctx, peer)),
			"Attach": second(node.Attach(transport.Buffer{Portal: 1, Options: transport.OpPut})), "SetLazy": node.SetLazy(1, true),
			"Alloc": second(node.Alloc(1)), "AddInterface": node.AddInterface(ctx, d.Interface("tcp")),
			"RemoveInterface": node.RemoveInterface(ctx, node.ID().NID),
			"ConfigurePeer":   node.ConfigurePeer(transport.StaticPeer{NIDs: []wire.NID{peer}}),
			"AddPeer":         node.AddPeer(transport.StaticPeer{NIDs: []wire.NID{peer}}),
			"AddRoute":        node.AddRoute(transport.Route{Net: wire.MustParseNet("o2ib"), Gateway: peer}),
			"RemoveRoute":     node.RemoveRoute(wire.MustParseNet("o2ib"), peer), "RemovePeer": node.RemovePeer(peer),
			"AddPolicy": node.AddPolicy(transport.Policy{}, -1), "RemovePolicy": node.RemovePolicy(0),
			"SetPreferred": node.SetPreferred(peer, node.ID().NID), "ClearPreferred": node.ClearPreferred(peer),
			"SetHealth": node.SetHealth(peer, 0), "SetForwarding": node.SetForwarding(true), "Explain": second(node.Explain(peer)),
		} {
			expectError(t, name, err, transport.ErrClosed)
		}
		expectError(t, "Unlink", node.Unlink(id), transport.ErrNotFound)
		expectError(t, "a second Close", node.Close(), nil)
		if s := node.Stats(); s.Buffers+s.Messages+s.Receiving != 0 || len(node.Interfaces()) != 1 {
			t.Errorf("a closed node reports %+v", s)
		}
	})
}

func TestCloseFromACallback(t *testing.T) {
	onDuos(t, func(t *testing.T, d *duo) {
		d.attach(transport.Buffer{Handler: func(e *transport.Event) {
			d.record(e)
			expectError(t, "Close", d.server.Close(), nil)
		}})
		put := d.put("")
		<-d.server.Done()
		d.expectEvents("PUT 0/0 at 0", "UNLINK unlinked")
		if d.server == d.client {
			put.expect(t, 0, transport.ErrClosed)
		} else {
			put.expect(t, 0, nil) // the ACK was owed
		}
	})
}

func TestCloseEndsWhatWaits(t *testing.T) {
	onDuo(t, "tcp", transport.Config{Limits: transport.Limits{Operations: 20}}, func(t *testing.T, d *duo) {
		d.Isolate(d.server)
		var callers sync.WaitGroup
		for range 30 {
			callers.Go(func() {
				_, err := d.client.Put(t.Context(), d.request(make([]byte, 100_000)))
				expectError(t, "Put", err, transport.ErrClosed)
			})
		}
		synctest.Wait()
		start := time.Now()
		expectError(t, "Close", d.client.Close(), nil)
		if callers.Wait(); time.Since(start) > 0 {
			t.Errorf("Close took %v", time.Since(start))
		}
	})
}

// loopbackTCP returns a driver on a free port, and a NID that every node may share.
func loopbackTCP(t testing.TB) (lnd.Driver, wire.NID) {
	for range 100 {
		port := 10000 + rand.N(20000) // below those that dialers are given
		if l, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", port)); err == nil {
			l.Close()
			return &tcp.Driver{Port: port}, wire.MustParseNID("127.0.0.1@tcp")
		}
	}
	t.Fatal("no free port")
	return nil, wire.NID{}
}

// onRealTime runs a test on each backend that needs no privilege. open returns a
// new server and client.
func onRealTime(t *testing.T, test func(t *testing.T, open func() (server, client *transport.Node))) {
	for _, backend := range []string{"memory tcp", "memory o2ib", "TCP"} {
		t.Run(backend, func(t *testing.T) {
			test(t, func() (server, client *transport.Node) {
				var i transport.Interface
				if backend == "TCP" {
					i.Driver, i.NID = loopbackTCP(t)
				} else {
					i.Driver, i.NID = lndtest.NewNetwork(), wire.MustParseNID("10.0.0.1@"+backend[len("memory "):])
				}
				return startNode(t, nil, transport.Config{Listen: true, Interfaces: []transport.Interface{i}}),
					startNode(t, nil, transport.Config{Interfaces: []transport.Interface{i}})
			})
		})
	}
}

// A ledger counts what a node has taken and not yet given back.
type ledger struct {
	t              *testing.T
	node           *transport.Node
	out, successes atomic.Int64
	closed         atomic.Bool
	target         wire.ProcessID
	underWay       chan struct{}
}

// giveBack also writes to the memory, for the race detector to see.
func (l *ledger) giveBack(memory []byte) {
	clear(memory)
	if l.out.Add(-1); l.closed.Load() {
		l.t.Error("a callback came after Close returned")
	}
}

func (l *ledger) repost(memory []byte) {
	l.out.Add(1)
	id, err := l.node.Attach(transport.Buffer{
		Portal: testPortal, Data: memory, Threshold: 1, Options: transport.OpPut | transport.OpGet,
		Handler: func(e *transport.Event) {
			if !e.Unlinked {
				l.t.Errorf("an event is not the last: %s", describeEvent(*e))
			}
			l.giveBack(memory)
			l.repost(memory)
		},
	})
	if err != nil {
		l.out.Add(-1)
		expectError(l.t, "Attach", err, transport.ErrClosed)
	} else if rand.N(50) == 0 {
		_ = l.node.Unlink(id)
	}
}

func (l *ledger) resend(op *transport.Op) {
	start := l.node.StartPut
	if op.Ack, op.Exact = rand.N(4) > 0, rand.N(2) == 0; rand.N(3) == 0 {
		start, op.Portal = l.node.StartGet, testPortal+1
	} else {
		op.Portal = testPortal
	}
	l.out.Add(1)
	if err := start(op); err != nil {
		l.out.Add(-1)
	} else if rand.N(50) == 0 {
		l.node.Cancel(op)
	}
}

func (l *ledger) load() {
	_, err := l.node.Attach(transport.Buffer{Portal: testPortal + 1, Data: make([]byte, 70_000), Options: transport.OpGet | transport.ManageRemote})
	expectError(l.t, "SetLazy and Attach", errors.Join(err, l.node.SetLazy(testPortal, true)), nil)
	for range 4 {
		l.repost(make([]byte, 70_000))
	}
}

func (l *ledger) send() {
	for i := range 18 {
		op := &transport.Op{Request: transport.Request{Target: l.target, Data: make([]byte, []int{8, 5000, 70_000}[i%3]), Timeout: time.Second}}
		op.Done = func(op *transport.Op) {
			l.giveBack(op.Data)
			if op.Err == nil && l.successes.Add(1) == 100 {
				close(l.underWay)
			}
			if op.Err != nil {
				time.AfterFunc(time.Millisecond, func() { l.resend(op) })
			} else {
				l.resend(op)
			}
		}
		l.resend(op)
	}
}

func TestCloseUnderTraffic(t *testing.T) {
	descriptors := func() int {
		open, err := os.ReadDir("/dev/fd")
		if err != nil {
			t.Fatal(err)
		}
		return len(open)
	}
	onRealTime(t, func(t *testing.T, open func() (server, client *transport.Node)) {
		loopbackTCP(t) // so that the runtime's poller has its descriptors
		before := descriptors()
		defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
		for round := range 6 {
			server, client := open()
			ledgers := []*ledger{
				{t: t, node: server, target: client.ID(), underWay: make(chan struct{})},
				{t: t, node: client, target: server.ID(), underWay: make(chan struct{})},
			}
			for _, step := range []func(*ledger){(*ledger).load, (*ledger).send} {
				step(ledgers[1])
				step(ledgers[0])
			}
			for i := 0; round > 1 && i < 2; i++ { // the first rounds close during the dial
				<-ledgers[i].underWay
			}
			for i := range 2 {
				l := ledgers[(i+round)%2]
				expectError(t, "Close", l.node.Close(), nil)
				l.closed.Store(true)
				// A start that Close refuses is in the count for a moment.
				for deadline := time.Now().Add(10 * time.Second); l.out.Load() != 0; time.Sleep(time.Millisecond) {
					if time.Now().After(deadline) {
						t.Fatalf("%d operations and buffers never came back", l.out.Load())
					}
				}
			}
		}
		if left := descriptors() - before; left > 0 {
			t.Errorf("%d descriptors are left open", left)
		}
	})
}
