package transport_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/transport/internal/portal"
)

func TestBlockedPutsGoOnInTheOrderOfTheirComing(t *testing.T) {
	onDuo(t, "tcp", transport.Config{Limits: transport.Limits{Operations: 1}}, func(t *testing.T, d *duo) {
		first := d.put("")
		first.expectWaiting(t)
		d.attach(transport.Buffer{})
		var callers sync.WaitGroup
		var want []uint64
		for i := range uint64(20) {
			want = append(want, i)
			callers.Go(func() {
				r := d.request(nil)
				r.HdrData = i
				_, err := d.client.Put(t.Context(), r)
				expectError(t, "Put", err, nil)
			})
			synctest.Wait()
		}
		d.client.Cancel(&first.Op)
		expectError(t, "a StartPut behind them", d.client.StartPut(&transport.Op{Request: d.request(nil)}), transport.ErrBusy)
		callers.Wait()
		var got []uint64
		for _, e := range d.takeEvents() {
			got = append(got, e.HdrData)
		}
		if !slices.Equal(got, want) {
			t.Errorf("the order is %v", got)
		}
	})
}

// The race is narrow, so this can only make a fault likely to show.
func TestCancelledGetToOneselfNeverDeniesThatItWasServed(t *testing.T) {
	node := startNode(t, nil, transport.Config{})
	served, done := make(chan bool, 1), make(chan struct{}, 1)
	for i := range 5000 {
		id, err := node.Attach(transport.Buffer{
			Portal: testPortal, MatchBits: uint64(i), Threshold: 1, Data: []byte("x"), Options: transport.OpGet,
			Handler: func(e *transport.Event) { served <- e.Kind == transport.EventGet },
		})
		expectError(t, "Attach", err, nil)
		op := &transport.Op{Done: func(*transport.Op) { done <- struct{}{} }}
		op.Request = transport.Request{Target: node.ID(), Portal: testPortal, MatchBits: uint64(i), Data: make([]byte, 1)}
		expectError(t, "StartGet", node.StartGet(op), nil)
		for range i % 23 {
			node.Stats()
		}
		node.Cancel(op)
		<-done
		_ = node.Unlink(id)
		if <-served && op.Err != nil && !errors.Is(op.Err, transport.ErrMayHaveArrived) {
			t.Fatalf("the buffer served a GET that failed with %q", op.Err)
		}
	}
}

func TestAnotherNodesCallbackMayBlock(t *testing.T) {
	onDuo(t, "tcp", transport.Config{}, func(t *testing.T, d *duo) {
		others := []*transport.Node{d.Node("tcp"), d.Node("tcp"), d.Node("tcp")} // tags of more than one digit
		for _, other := range others {
			var unlinked atomic.Bool
			_, err := other.Attach(transport.Buffer{Portal: testPortal, Options: transport.OpPut, Handler: func(*transport.Event) {
				time.Sleep(time.Second)
				unlinked.Store(true)
			}})
			expectError(t, "Attach", err, nil)
			d.attach(transport.Buffer{Threshold: 1, Handler: func(*transport.Event) {
				_, err := other.Ping(t.Context(), d.client.NIDs()[0])
				if errors.Is(err, transport.ErrInvalid) {
					t.Error("a call on another node was refused")
				}
				if expectError(t, "Close", other.Close(), nil); !unlinked.Load() {
					t.Error("Close returned before the other node's last callback")
				}
			}})
			_, err = d.client.Put(t.Context(), d.request(nil))
			expectError(t, "Put", err, nil)
		}
	})
}

func TestNodesThatCloseEachOtherFromCallbacks(t *testing.T) {
	onDuo(t, "tcp", transport.Config{}, func(t *testing.T, d *duo) {
		ring := []*transport.Node{d.Node("tcp"), d.Node("tcp"), d.Node("tcp")}
		var inside sync.WaitGroup
		inside.Add(len(ring))
		for i, node := range ring {
			_, err := node.Attach(transport.Buffer{Portal: testPortal, Threshold: 1, Options: transport.OpPut, Handler: func(*transport.Event) {
				inside.Done()
				inside.Wait()
				expectError(t, "Close", ring[(i+1)%len(ring)].Close(), nil)
			}})
			expectError(t, "Attach", err, nil)
			launch(t, d.client.StartPut, transport.Request{Target: node.ID(), Portal: testPortal})
		}
		for _, node := range ring {
			<-node.Done()
		}
	})
}

// t.Fatal is runtime.Goexit.
func TestCallbackThatEndsItsGoroutine(t *testing.T) {
	for _, net := range []string{"tcp", "o2ib", "lo"} {
		onDuo(t, net, transport.Config{OnChange: func(transport.Change) { runtime.Goexit() }}, func(t *testing.T, d *duo) {
			var events, ended atomic.Int32
			d.attach(transport.Buffer{Handler: func(*transport.Event) {
				events.Add(1)
				runtime.Goexit()
			}})
			for i := range 6 {
				op := &transport.Op{Request: d.request(nil), Done: func(*transport.Op) {
					ended.Add(1)
					runtime.Goexit()
				}}
				op.MatchBits = uint64(i % 2) // every other one waits for Close
				expectError(t, "StartPut", d.client.StartPut(op), nil)
			}
			synctest.Wait()
			expectError(t, "Close", errors.Join(d.client.Close(), d.server.Close()), nil)
			if events.Load() != 3+1 || ended.Load() != 6 {
				t.Errorf("on %s, %d events came and %d operations ended", net, events.Load(), ended.Load())
			}
		})
	}
}

func TestContextEndsACallToOneselfBehindABlockedHandler(t *testing.T) {
	onDuo(t, "lo", transport.Config{}, func(t *testing.T, d *duo) {
		proceed := make(chan struct{})
		defer close(proceed)
		d.attach(transport.Buffer{Handler: func(*transport.Event) { <-proceed }})
		d.put("").expectWaiting(t)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := d.client.Put(ctx, d.request(nil))
		if expectError(t, "Put", err, transport.ErrTimeout); errors.Is(err, transport.ErrMayHaveArrived) {
			t.Error("a PUT that never left its queue may have arrived")
		}
	})
}

// sharedBuffer gives a server one rail, and so one reader, for each client.
func sharedBuffer(d *duo, clients int, handler func(*transport.Event)) (requests []transport.Request, nodes []*transport.Node) {
	var nets []string
	for i := range clients {
		nets = append(nets, fmt.Sprint("tcp", i+1))
	}
	d.server = d.Node(nets...)
	d.attach(transport.Buffer{Handler: handler})
	for i, net := range nets {
		r := d.request(nil)
		r.Target.NID = d.server.NIDs()[i]
		requests, nodes = append(requests, r), append(nodes, d.Client(net))
	}
	return requests, nodes
}

func TestClientsOfOneSlowBufferGetEqualTurns(t *testing.T) {
	onDuo(t, "tcp", transport.Config{}, func(t *testing.T, d *duo) {
		requests, clients := sharedBuffer(d, 3, func(*transport.Event) { time.Sleep(200 * time.Microsecond) })
		var stop atomic.Bool
		var acks [3]atomic.Int64
		for i, client := range clients {
			for range []int{64, 64, 4000}[i] { // the last is greedy
				expectError(t, "StartPut", client.StartPut(&transport.Op{Request: requests[i], Done: func(op *transport.Op) {
					if op.Err == nil && !stop.Load() {
						acks[i].Add(1)
						_ = client.StartPut(op)
					}
				}}), nil)
			}
		}
		time.Sleep(200 * time.Millisecond)
		stop.Store(true)
		counts := []int64{acks[0].Load(), acks[1].Load(), acks[2].Load()}
		if slices.Min(counts) < 300 {
			t.Errorf("of about 1,000 ACKs, the clients got %v", counts)
		}
	})
}

func TestFullEventQueueHoldsBackItsSenderAndLosesNothing(t *testing.T) {
	onDuo(t, "tcp", transport.Config{}, func(t *testing.T, d *duo) {
		const flood = 5000
		proceed := make(chan struct{})
		var order []uint64
		requests, clients := sharedBuffer(d, 2, func(e *transport.Event) {
			<-proceed
			order = append(order, e.HdrData)
		})
		launch(t, clients[0].StartPut, requests[0]).expectWaiting(t)
		var last *flight
		for i := range uint64(flood) {
			requests[1].HdrData = 1 + i
			last = launch(t, clients[1].StartPut, requests[1])
		}
		last.expectWaiting(t)
		if held := d.server.Stats().Receiving; held != 1+portal.MaxQueuedEvents+1 {
			t.Errorf("the server holds %d messages", held)
		}
		close(proceed)
		if last.expect(t, 0, nil); len(order) != 1+flood || !slices.IsSorted(order) {
			t.Errorf("%d events came, in order: %v", len(order), slices.IsSorted(order))
		}
	})
}

// The server frees a request's buffer when its own PUT is acknowledged, and that ACK is behind
// the other requests on the connection.
func TestLazyPortalLetsTheAcksBehindItThrough(t *testing.T) {
	for _, size := range []int{8, 40_000} {
		onDuo(t, "tcp", transport.Config{}, func(t *testing.T, d *duo) {
			const requests = 50
			expectError(t, "SetLazy", d.server.SetLazy(testPortal, true), nil)
			_, err := d.client.Attach(transport.Buffer{Portal: testPortal, Options: transport.OpPut})
			expectError(t, "Attach", err, nil)
			var order []uint64
			var buffer transport.Buffer
			buffer = transport.Buffer{Portal: testPortal, Options: transport.OpPut, Data: make([]byte, size), Threshold: 1, Handler: func(e *transport.Event) {
				if e.Kind != transport.EventPut {
					return
				}
				order = append(order, e.HdrData)
				op := &transport.Op{Request: e.Back(), Done: func(*transport.Op) { _, _ = d.server.Attach(buffer) }}
				op.Portal, op.Ack = testPortal, true
				expectError(t, "StartPut", d.server.StartPut(op), nil)
			}}
			d.attach(buffer)
			for i := range uint64(requests) {
				r := d.request(make([]byte, size))
				r.HdrData = i
				launch(t, d.client.StartPut, r)
			}
			time.Sleep(5 * time.Second)
			if synctest.Wait(); len(order) != requests || !slices.IsSorted(order) {
				t.Errorf("requests of %d bytes came as %v", size, order)
			}
		})
	}
}

// The flood is more than the lazy limits, and takes longer than the lazy timeout.
func TestLazyPortalLosesNothingToASlowServer(t *testing.T) {
	onDuo(t, "tcp", transport.Config{Limits: transport.Limits{LazyMessages: 256}}, func(t *testing.T, d *duo) {
		const flood = 300
		expectError(t, "SetLazy", d.server.SetLazy(testPortal, true), nil)
		r := d.request(nil)
		for r.Ack = false; r.HdrData < flood; r.HdrData++ {
			launch(t, d.client.StartPut, r)
		}
		for range flood / 2 {
			time.Sleep(time.Second)
			d.attach(transport.Buffer{Threshold: 2})
		}
		events := d.takeEvents()
		if len(events) != flood || !slices.IsSortedFunc(events, func(a, b transport.Event) int { return int(a.HdrData) - int(b.HdrData) }) {
			t.Errorf("%d events came, or not in order; %+v", len(events), d.server.Stats().Refused)
		}
	})
}

func TestLazyPortalDropsWhatCanNeverMatch(t *testing.T) {
	onDuos(t, func(t *testing.T, d *duo) {
		expectError(t, "SetLazyFor", d.server.SetLazyFor(testPortal, 3, ^uint64(0xff)), nil)
		for _, bits := range []uint64{0x103, 9, 3} {
			r := d.request(nil)
			r.MatchBits = bits
			launch(t, d.client.StartPut, r).expectWaiting(t)
		}
		if s := d.server.Stats(); s.Receiving != 2 || s.Dropped.Put != 1 {
			t.Errorf("%d PUTs wait and %d were dropped", s.Receiving, s.Dropped.Put)
		}
	})
}

// The timeouts fall in one tick, whose goroutine has no connection of its own to hold up.
func TestSlowDoneDelaysNoOtherTimeout(t *testing.T) {
	onDuo(t, "tcp", transport.Config{}, func(t *testing.T, d *duo) {
		proceed := make(chan struct{})
		defer close(proceed)
		var ended atomic.Int32
		for _, target := range []*transport.Node{d.server, d.Node("tcp"), d.Node("tcp")} {
			op := &transport.Op{Done: func(*transport.Op) {
				ended.Add(1)
				<-proceed
			}}
			op.Request = transport.Request{Target: target.ID(), Portal: testPortal, Ack: true, Timeout: time.Second}
			expectError(t, "StartPut", d.client.StartPut(op), nil)
		}
		if time.Sleep(2 * time.Second); ended.Load() != 3 {
			t.Errorf("%d of 3 operations have timed out", ended.Load())
		}
	})
}
