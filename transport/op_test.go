package transport_test

import (
	"bytes"
	"context"
	"errors"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

func TestSegmentsAtTheMTU(t *testing.T) {
	onDuos(t, func(t *testing.T, d *duo) {
		split := func(b []byte, at int) [][]byte { return [][]byte{b[:1], nil, b[1:at], b[at:]} }
		sent := bytes.Repeat([]byte("lustre!\n"), wire.MTU/8)
		d.attach(transport.Buffer{Segments: split(make([]byte, wire.MTU), 4097), Options: transport.OpPut | transport.OpGet | transport.ManageRemote})
		r := d.request(nil)
		r.Segments = split(sent, 77)
		launch(t, d.client.StartPut, r).expect(t, wire.MTU, nil)
		for _, r.Exact = range []bool{false, true} {
			got := make([]byte, wire.MTU)
			r.Segments = split(got, 500_000)
			if launch(t, d.client.StartGet, r).expect(t, wire.MTU, nil); !bytes.Equal(got, sent) {
				t.Errorf("a GET (exact %v) brought other bytes", r.Exact)
			}
		}
	})
}

func TestShortAnswers(t *testing.T) {
	onDuos(t, func(t *testing.T, d *duo) {
		d.attach(transport.Buffer{Data: []byte("abc"), Options: transport.OpPut | transport.OpGet | transport.ManageRemote | transport.Truncate})
		d.put("12345").expect(t, 3, nil)
		r := d.request([]byte("....."))
		if launch(t, d.client.StartGet, r).expect(t, 3, nil); string(r.Data) != "123.." {
			t.Errorf("the GET left %q", r.Data)
		}
		r.Exact = true
		launch(t, d.client.StartGet, r).expect(t, 0, transport.ErrBadReply)
	})
}

func TestNothingMatches(t *testing.T) {
	onDuo(t, "o2ib", transport.Config{}, func(t *testing.T, d *duo) {
		r := d.request(make([]byte, 5))
		r.Ack, r.Exact = false, true
		launch(t, d.client.StartPut, r).expect(t, 5, nil) // it has left, and that is all it says
		launch(t, d.client.StartGet, r).expect(t, 0, transport.ErrNoMatch)
		if dropped := d.server.Stats().Dropped; dropped.Put != 1 || dropped.Get != 1 {
			t.Errorf("the server dropped %+v", dropped)
		}
	})
}

func TestResponseTimeout(t *testing.T) {
	onDuos(t, func(t *testing.T, d *duo) {
		for timeout, want := range map[time.Duration]time.Duration{0: 180 * time.Second, 2 * time.Second: 2 * time.Second} {
			r, start := d.request(nil), time.Now()
			r.Timeout = timeout
			_, err := d.client.Put(t.Context(), r)
			var failure *transport.Error
			if !errors.As(err, &failure) || !errors.Is(err, transport.ErrTimeout) || !errors.Is(err, transport.ErrMayHaveArrived) ||
				failure.Stage != lnd.StageResponse || failure.Target != d.server.ID() {
				t.Errorf("got %#v", err)
			}
			if late := time.Since(start) - want; late < 0 || late > 100*time.Millisecond {
				t.Errorf("a timeout of %v was %v late", want, late)
			}
		}
	})
}

func TestContextEndsABlockingCall(t *testing.T) {
	onDuos(t, func(t *testing.T, d *duo) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := d.client.Get(ctx, d.request(nil))
		expectError(t, "a deadline", err, transport.ErrTimeout)
		expectError(t, "a deadline", err, context.DeadlineExceeded)

		d.attach(transport.Buffer{})
		ctx, cancel = context.WithCancel(t.Context())
		cancel()
		_, err = d.client.Put(ctx, d.request(nil))
		expectError(t, "a cancelled context", err, transport.ErrCanceled)
		expectError(t, "a cancelled context", err, context.Canceled)
		d.expectEvents()
	})
}

func TestCancelAtEveryStage(t *testing.T) {
	onDuo(t, "tcp", transport.Config{}, func(t *testing.T, d *duo) {
		d.Pause(d.server.ID().NID)
		// One has left, eight are in the backend, and the rest wait for credits.
		var puts []*flight
		for range 12 {
			puts = append(puts, launch(t, d.client.StartPut, d.request(make([]byte, wire.MTU))))
		}
		// Its discovery hangs.
		stranger := d.Node("tcp")
		d.Isolate(stranger)
		parked := launch(t, d.client.StartPut, transport.Request{Target: stranger.ID(), Portal: testPortal})
		synctest.Wait()
		for i, put := range append(puts, parked) {
			d.client.Cancel(&put.Op)
			put.expect(t, 0, transport.ErrCanceled)
			d.client.Cancel(&put.Op)
			if errors.Is(put.Err, transport.ErrMayHaveArrived) != (i == 0) {
				t.Errorf("number %d ended with %v", i, put.Err)
			}
		}
		rail := d.client.Interfaces()[0]
		peer, _ := d.client.Peer(d.server.ID())
		for _, ni := range []transport.NIStatus{rail.NIStatus, peer.NIs[0].NIStatus} {
			if ni.Health != 1000 || ni.FreeCredits != ni.Credits {
				t.Errorf("after the cancellations: %+v", ni)
			}
		}
	})
}

func TestLateReplyLeavesTheBufferAlone(t *testing.T) {
	for _, net := range []string{"tcp", "o2ib"} {
		onDuo(t, net, transport.Config{}, func(t *testing.T, d *duo) {
			d.attach(transport.Buffer{Data: []byte("lateprompt"), Options: transport.OpGet})
			d.SetDelay(d.server.ID().NID, time.Second)
			r := d.request([]byte("...."))
			r.Exact = true
			late := launch(t, d.client.StartGet, r)
			time.Sleep(1500 * time.Millisecond)
			d.client.Cancel(&late.Op)
			late.expect(t, 0, transport.ErrCanceled)

			// The next GET has the first one's place in the node, but not its handle.
			next := d.request([]byte("......"))
			if _, err := d.client.Get(t.Context(), next); err != nil || string(r.Data) != "...." || string(next.Data) != "prompt" {
				t.Errorf("the buffers hold %q and %q: %v", r.Data, next.Data, err)
			}
		})
	}
}

func TestOpInFlightAndAgainFromDone(t *testing.T) {
	onDuos(t, func(t *testing.T, d *duo) {
		waiting := d.put("")
		other := d.Client("tcp")
		expectError(t, "a second StartPut", d.client.StartPut(&waiting.Op), transport.ErrInFlight)
		expectError(t, "StartGet", d.client.StartGet(&waiting.Op), transport.ErrInFlight)
		expectError(t, "another node's StartPut", other.StartPut(&waiting.Op), transport.ErrInFlight)
		other.Cancel(&waiting.Op)
		d.client.Cancel(new(transport.Op))
		waiting.expectWaiting(t)

		d.attach(transport.Buffer{})
		rounds := 0
		op := &transport.Op{Request: d.request(nil), Done: func(op *transport.Op) {
			if rounds++; rounds < 100 && op.Err == nil {
				expectError(t, "StartPut from Done", d.client.StartPut(op), nil)
			}
		}}
		expectError(t, "StartPut", d.client.StartPut(op), nil)
		if synctest.Wait(); rounds != 100 {
			t.Errorf("%d rounds: %v", rounds, op.Err)
		}
	})
}

func TestBadRequestsAreRefused(t *testing.T) {
	onDuo(t, "tcp", transport.Config{}, func(t *testing.T, d *duo) {
		d.Observe(func(m lndtest.Message) { t.Errorf("a %v was sent", m.Header.Type) })
		for name, c := range map[string]struct {
			spoil func(*transport.Request)
			want  error
		}{
			"no NID":            {func(r *transport.Request) { r.Target.NID = wire.NID{} }, transport.ErrInvalid},
			"any NID":           {func(r *transport.Request) { r.Target.NID = wire.AnyNID() }, transport.ErrInvalid},
			"any PID":           {func(r *transport.Request) { r.Target.PID = wire.AnyPID }, transport.ErrInvalid},
			"portal 64":         {func(r *transport.Request) { r.Portal = 64 }, transport.ErrInvalid},
			"portal 0":          {func(r *transport.Request) { r.Portal, r.Offset = 0, 1 }, transport.ErrInvalid},
			"over the MTU":      {func(r *transport.Request) { r.Data = make([]byte, wire.MTU+1) }, transport.ErrInvalid},
			"segments over it":  {func(r *transport.Request) { r.Segments = [][]byte{make([]byte, wire.MTU), {1}} }, transport.ErrInvalid},
			"data and segments": {func(r *transport.Request) { r.Data, r.Segments = []byte{1}, [][]byte{{1}} }, transport.ErrInvalid},
			"negative timeout":  {func(r *transport.Request) { r.Timeout = -1 }, transport.ErrInvalid},
			"foreign source":    {func(r *transport.Request) { r.Source = r.Target.NID }, transport.ErrNotFound},
			"no route":          {func(r *transport.Request) { r.Target.NID = wire.MustParseNID("7@gni") }, transport.ErrNoRoute},
		} {
			op := &transport.Op{Request: d.request(nil), Done: func(*transport.Op) { t.Errorf("%s: Done was called", name) }}
			c.spoil(&op.Request)
			expectError(t, name, d.client.StartPut(op), c.want)
			expectError(t, name, d.client.StartGet(op), c.want)
		}
		if synctest.Wait(); d.client.Stats().Operations != 0 {
			t.Errorf("%d operations are left", d.client.Stats().Operations)
		}
	})
}

func TestBusyAndWaitingForRoom(t *testing.T) {
	for _, limits := range []transport.Limits{{Operations: 2}, {OperationBytes: 5}} {
		onDuo(t, "tcp", transport.Config{Limits: limits}, func(t *testing.T, d *duo) {
			first, _ := d.put("ab"), d.put("cd")
			synctest.Wait()
			d.attach(transport.Buffer{Data: make([]byte, 99)})
			r := d.request([]byte("ef"))
			expectError(t, "StartPut", d.client.StartPut(&transport.Op{Request: r}), transport.ErrBusy)
			_, err := d.client.Ping(t.Context(), d.server.ID().NID)
			expectError(t, "a ping, which has a reserve", err, nil)

			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			_, err = d.client.Put(ctx, r)
			expectError(t, "Put with no room", err, transport.ErrBusy)

			time.AfterFunc(time.Second, func() { d.client.Cancel(&first.Op) })
			_, err = d.client.Put(t.Context(), r)
			expectError(t, "Put once there is room", err, nil)
		})
	}
}

func TestBlockingCallsAreRefusedInCallbacks(t *testing.T) {
	onDuo(t, "tcp", transport.Config{}, func(t *testing.T, d *duo) {
		var tried sync.WaitGroup
		var try func(node, other *transport.Node, depth int)
		try = func(node, other *transport.Node, depth int) {
			if depth > 0 {
				try(node, other, depth-1)
				return
			}
			defer tried.Done()
			ctx, peer := t.Context(), other.ID().NID
			_, put := node.Put(ctx, d.request(nil))
			_, get := node.Get(ctx, d.request(nil))
			_, ping := node.Ping(ctx, peer)
			_, discover := node.Discover(ctx, peer)
			for _, err := range []error{put, get, ping, discover, node.AddInterface(ctx, d.Interface("tcp")), node.RemoveInterface(ctx, node.ID().NID)} {
				expectError(t, "a blocking call in a callback", err, transport.ErrInvalid)
			}
		}
		tried.Add(2)
		d.attach(transport.Buffer{Threshold: 1, Handler: func(*transport.Event) { try(d.server, d.client, 0) }})
		op := &transport.Op{Request: d.request(nil), Done: func(*transport.Op) { try(d.client, d.server, 1000) }}
		expectError(t, "StartPut", d.client.StartPut(op), nil)
		tried.Wait()
	})
}

// A caller may hold a lock that its callbacks take.
func TestCallbacksNeverRunInsideACall(t *testing.T) {
	node := startNode(t, nil, transport.Config{})
	var mu sync.Mutex
	var calls sync.WaitGroup
	locked := func() {
		mu.Lock()
		defer mu.Unlock()
		calls.Done()
	}
	calls.Add(3)
	mu.Lock()
	expectError(t, "SetLazy", node.SetLazy(testPortal, true), nil)
	op := &transport.Op{Request: transport.Request{Target: node.ID(), Portal: testPortal}, Done: func(*transport.Op) { locked() }}
	expectError(t, "StartPut", node.StartPut(op), nil)
	node.Cancel(op)
	for range 2 {
		id, err := node.Attach(transport.Buffer{Portal: testPortal, MatchBits: 1, Options: transport.OpPut, Handler: func(*transport.Event) { locked() }})
		expectError(t, "Attach and Unlink", errors.Join(err, node.Unlink(id)), nil)
	}
	mu.Unlock()
	calls.Wait()
}

func TestEveryNameOfOneself(t *testing.T) {
	onDuo(t, "tcp", transport.Config{}, func(t *testing.T, d *duo) {
		d.Observe(func(m lndtest.Message) { t.Errorf("a %v left the node", m.Header.Type) })
		d.attach(transport.Buffer{From: d.server.ID()})
		for _, nid := range []wire.NID{wire.LoopbackNID(), d.server.ID().NID} {
			launch(t, d.server.StartPut, transport.Request{Target: wire.ProcessID{NID: nid}, Portal: testPortal, Ack: true}).expect(t, 0, nil)
			if answer, err := d.server.Ping(t.Context(), nid); err != nil || answer.NIs[0].NID != d.server.ID().NID {
				t.Errorf("a ping of %v gave %v, %v", nid, answer, err)
			}
		}
		// A client's PID is not the default one, but 0@lo can only be itself.
		_, err := d.client.Ping(t.Context(), wire.LoopbackNID())
		expectError(t, "a client's ping of 0@lo", err, nil)
	})
}

func TestMemoryIsRegisteredUntilFreed(t *testing.T) {
	onDuo(t, "o2ib", transport.Config{}, func(t *testing.T, d *duo) {
		registered := func(want int) {
			t.Helper()
			if got := d.Registered(); got != want {
				t.Errorf("%d regions are registered, want %d", got, want)
			}
		}
		_, err := d.server.Alloc(0)
		expectError(t, "Alloc(0)", err, transport.ErrInvalid)
		memory, err := d.server.Alloc(5000)
		if err != nil || len(memory.Bytes()) != 5000 {
			t.Fatal(err)
		}
		registered(1)
		expectError(t, "AddInterface", d.server.AddInterface(t.Context(), d.Interface("o2ib1")), nil)
		registered(2)

		get := launch(t, d.server.StartGet, transport.Request{Target: d.server.ID(), Portal: 1, Segments: [][]byte{{0}, memory.Bytes()[4999:]}})
		expectError(t, "Free during a GET", memory.Free(), transport.ErrInFlight)
		d.server.Cancel(&get.Op)
		get.expect(t, 0, transport.ErrCanceled)

		d.attach(transport.Buffer{Data: memory.Bytes()[100:], Threshold: 1, Handler: func(e *transport.Event) {
			expectError(t, "Free at the last event", memory.Free(), nil)
		}})
		expectError(t, "Free while attached", memory.Free(), transport.ErrInFlight)
		d.put("abc").expect(t, 3, nil)
		registered(0)
		expectError(t, "a second Free", memory.Free(), nil)

		if memory, err = d.server.AllocPeerWritable(1); err != nil {
			t.Fatal(err)
		}
		expectError(t, "Close", d.server.Close(), nil)
		registered(0)
		memory.Bytes()[0]++
		expectError(t, "Free after Close", memory.Free(), nil)
	})
}

// Events that wait for the handler point into the memory.
func TestMemoryIsInUseUntilItsLastEvent(t *testing.T) {
	onDuos(t, func(t *testing.T, d *duo) {
		memory, err := d.server.Alloc(100)
		expectError(t, "Alloc", err, nil)
		proceed := make(chan struct{})
		id := d.attach(transport.Buffer{Data: memory.Bytes(), Handler: func(*transport.Event) { <-proceed }})
		put := d.put("abc")
		synctest.Wait()
		expectError(t, "Unlink", d.server.Unlink(id), nil)
		expectError(t, "Free under the handler", memory.Free(), transport.ErrInFlight)
		close(proceed)
		put.expect(t, 3, nil)
		expectError(t, "Free", memory.Free(), nil)
	})
}
