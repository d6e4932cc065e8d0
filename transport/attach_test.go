package transport_test

import (
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

func TestBadBuffersAreRefused(t *testing.T) {
	onDuo(t, "lo", transport.Config{}, func(t *testing.T, d *duo) {
		one := make([]byte, 1)
		for name, b := range map[string]transport.Buffer{
			"portal 0":          {Options: transport.OpPut},
			"portal 64":         {Portal: 64, Options: transport.OpPut},
			"no operation":      {Portal: 1, Options: transport.Truncate},
			"unknown option":    {Portal: 1, Options: transport.OpPut | 0x80},
			"data and segments": {Portal: 1, Options: transport.OpPut, Data: one, Segments: [][]byte{one}},
			"threshold":         {Portal: 1, Options: transport.OpPut, Threshold: -2},
			"large MaxSize":     {Portal: 1, Options: transport.OpPut, Data: one, MaxSize: 2},
			"negative MaxSize":  {Portal: 1, Options: transport.OpPut, Data: one, MaxSize: -1},
		} {
			_, err := d.server.Attach(b)
			expectError(t, name, err, transport.ErrInvalid)
		}
		expectError(t, "a lazy portal 0", d.server.SetLazy(0, true), transport.ErrInvalid)
		if n := d.server.Stats().Buffers; n != 0 {
			t.Errorf("%d buffers are attached", n)
		}
	})
}

func TestStaleAndForeignIDs(t *testing.T) {
	onDuo(t, "tcp", transport.Config{}, func(t *testing.T, d *duo) {
		stale := d.attach(transport.Buffer{})
		expectError(t, "Unlink", d.server.Unlink(stale), nil)
		d.expectEvents("UNLINK unlinked")
		live := d.attach(transport.Buffer{}) // in the same slot
		expectError(t, "a stale id", d.server.Unlink(stale), transport.ErrNotFound)
		expectError(t, "the zero id", d.server.Unlink(transport.BufferID{}), transport.ErrNotFound)
		expectError(t, "another node's id", d.client.Unlink(live), transport.ErrNotFound)
		d.put("").expect(t, 0, nil)
	})
}

func TestUnlinkFromInsideTheHandler(t *testing.T) {
	onDuos(t, func(t *testing.T, d *duo) {
		d.attach(transport.Buffer{Data: make([]byte, 9), Handler: func(e *transport.Event) {
			d.record(e)
			if err := d.server.Unlink(e.Buffer); (err == nil) == e.Unlinked {
				t.Errorf("Unlink at %s gave %v", describeEvent(*e), err)
			}
		}})
		d.put("abc").expect(t, 3, nil)
		d.put("def").expectWaiting(t)
		d.expectEvents("PUT 3/3 at 0", "UNLINK unlinked")
	})
}

func TestUnlinkCutsAReplyThatCannotLeave(t *testing.T) {
	onDuo(t, "tcp", transport.Config{}, func(t *testing.T, d *duo) {
		id := d.attach(transport.Buffer{Data: make([]byte, wire.MTU), Options: transport.OpGet | transport.ManageRemote})
		d.Pause(d.client.ID().NID)
		for range 3 {
			launch(t, d.client.StartGet, d.request(make([]byte, wire.MTU)))
		}
		d.expectEvents("GET 1048576/1048576 at 0") // into the socket's buffer
		expectError(t, "Unlink", d.server.Unlink(id), nil)
		d.expectEvents("GET 1048576/1048576 at 0 failed", "GET 1048576/1048576 at 0 failed unlinked")
	})
}

func TestAckFollowsTheHandler(t *testing.T) {
	onDuos(t, func(t *testing.T, d *duo) {
		proceed := make(chan struct{})
		d.attach(transport.Buffer{Handler: func(*transport.Event) { <-proceed }})
		put := d.put("")
		put.expectWaiting(t)
		close(proceed)
		put.expect(t, 0, nil)
	})
}

func TestOneBuffersEventsComeOneAtATime(t *testing.T) {
	onDuo(t, "tcp", transport.Config{}, func(t *testing.T, d *duo) {
		const senders, each = 4, 50
		d.server = d.Node("tcp", "tcp", "tcp")
		var inside atomic.Bool
		events, last := 0, 0
		d.attach(transport.Buffer{Data: make([]byte, senders*each*5000), Threshold: senders * each, Handler: func(e *transport.Event) {
			if inside.Swap(true) {
				t.Error("two handlers run at once")
			}
			time.Sleep(time.Microsecond)
			if events++; e.Unlinked {
				last = events
			}
			inside.Store(false)
		}})
		var sending sync.WaitGroup
		for range senders {
			sender := d.Node("tcp")
			for range each {
				sending.Go(func() {
					_, err := sender.Put(t.Context(), d.request(make([]byte, 5000)))
					expectError(t, "Put", err, nil)
				})
			}
		}
		sending.Wait()
		if events != senders*each || last != events {
			t.Errorf("%d events, of which number %d was the last", events, last)
		}
	})
}

func TestLazyPortalHoldsPutsAndNotGets(t *testing.T) {
	onDuos(t, func(t *testing.T, d *duo) {
		expectError(t, "SetLazy", d.server.SetLazy(testPortal, true), nil)
		get := launch(t, d.client.StartGet, d.request(make([]byte, 1)))
		first, second := d.put("a"), d.put("bc")
		time.Sleep(5 * time.Second)
		d.attach(transport.Buffer{MatchBits: 1})
		first.expectWaiting(t)

		d.attach(transport.Buffer{Data: make([]byte, 9), Threshold: 1, Options: transport.OpPut | transport.OpGet})
		first.expect(t, 1, nil)
		second.expectWaiting(t)
		d.attach(transport.Buffer{Data: make([]byte, 9), Options: transport.OpPut | transport.OpGet})
		second.expect(t, 2, nil)
		get.expectWaiting(t)
		d.expectEvents("PUT 1/1 at 0 unlinked", "PUT 2/2 at 0")
	})
}

func TestLazyPortalServesTheOldestFirst(t *testing.T) {
	onDuo(t, "tcp", transport.Config{}, func(t *testing.T, d *duo) {
		expectError(t, "SetLazy", d.server.SetLazy(testPortal, true), nil)
		for _, text := range []string{"a", "too long", "b", "c"} {
			launch(t, d.Client("tcp").StartPut, d.request([]byte(text))).expectWaiting(t)
		}
		memory := make([]byte, 4)
		d.attach(transport.Buffer{Data: memory, MaxSize: 3})
		d.expectEvents("PUT 1/1 at 0", "PUT 1/1 at 1 unlinked")
		if held := d.server.Stats().Receiving; string(memory[:2]) != "ab" || held != 1 {
			t.Errorf("the buffer holds %q, and %d messages wait", memory, held)
		}
	})
}

func TestLazyPortalLetsGo(t *testing.T) {
	for name, letGo := range map[string]func(*duo){
		"timeout":    func(*duo) { time.Sleep(11 * time.Second) },
		"turned off": func(d *duo) { expectError(d.t, "SetLazy", d.server.SetLazy(testPortal, false), nil) },
	} {
		t.Run(name, func(t *testing.T) {
			onDuos(t, func(t *testing.T, d *duo) {
				expectError(t, "SetLazy", d.server.SetLazy(testPortal, true), nil)
				put := d.put("a")
				put.expectWaiting(t)
				letGo(d)
				d.attach(transport.Buffer{Data: make([]byte, 9)})
				d.put("bc").expect(t, 2, nil) // the connection flows again
				put.expectWaiting(t)
				d.expectEvents("PUT 2/2 at 0")
			})
		})
	}
}

func TestLazyLimits(t *testing.T) {
	for _, limits := range []transport.Limits{{LazyMessages: 2}, {LazyBytes: 11}} {
		onDuo(t, "tcp", transport.Config{Limits: limits}, func(t *testing.T, d *duo) {
			expectError(t, "SetLazy", d.server.SetLazy(testPortal, true), nil)
			for range 5 {
				launch(t, d.Client("tcp").StartPut, d.request(make([]byte, 4)))
			}
			synctest.Wait()
			if s := d.server.Stats(); s.Receiving != 2 || s.Refused.Lazy != 3 {
				t.Errorf("with %+v, %d wait and %d were refused", limits, s.Receiving, s.Refused.Lazy)
			}
		})
	}
}

func TestWaitingPutWhoseSenderHasGone(t *testing.T) {
	onDuo(t, "tcp", transport.Config{}, func(t *testing.T, d *duo) {
		expectError(t, "SetLazy", d.server.SetLazy(testPortal, true), nil)
		read, unread := d.put("abc"), launch(t, d.client.StartPut, d.request(make([]byte, 50_000)))
		unread.expectWaiting(t)
		d.Reset(d.server.ID().NID, wire.AnyNID())
		read.expect(t, 0, transport.ErrMayHaveArrived)
		unread.expect(t, 0, transport.ErrMayHaveArrived)
		d.attach(transport.Buffer{Data: make([]byte, 60_000), Threshold: 2})
		d.expectEvents("PUT 3/3 at 0", "PUT 50000/50000 at 3 failed unlinked")
	})
}
