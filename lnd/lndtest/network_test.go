package lndtest_test

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/lnd/internal/lndrig"
	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/wire"
)

// onPair runs a test in a bubble, on two NIs with a timeout of 10 s.
func onPair(t *testing.T, test func(t *testing.T, n *lndtest.Network, a, b *lndrig.End)) {
	synctest.Test(t, func(t *testing.T) {
		n := lndtest.NewNetwork()
		test(t, n, lndrig.Open(t, n, "10.0.0.1@o2ib"), lndrig.Open(t, n, "10.0.0.2@o2ib"))
	})
}

func connect(a, b *lndrig.End) {
	a.Put(b, 0)
	a.Expect("0 ok")
	b.Expect("got 0")
}

func TestCutThenHeal(t *testing.T) {
	onPair(t, func(t *testing.T, n *lndtest.Network, a, b *lndrig.End) {
		connect(a, b)
		c := lndrig.Open(t, n, "10.0.0.3@o2ib")
		n.CutPair(b.ID.NID, a.ID.NID)
		connect(c, b)
		time.Sleep(time.Hour)
		a.Expect() // an idle connection does not notice
		a.Put(b, 1)
		a.Put(b, 2)
		time.Sleep(249 * time.Millisecond)
		a.Expect("1 ok", "2 ok")
		time.Sleep(time.Millisecond)
		a.Expect("silent")
		b.Expect()
		n.HealPair(a.ID.NID, b.ID.NID)
		b.Expect("got 1", "got 2")
		time.Sleep(time.Hour)
		a.Expect("responsive")
	})
}

func TestCutUntilTimeout(t *testing.T) {
	onPair(t, func(_ *testing.T, n *lndtest.Network, a, b *lndrig.End) {
		connect(a, b)
		n.Cut(b.ID.NID)
		a.Send(a.Tx(b.ID, wire.Get, 1, 8))
		a.Send(a.Tx(b.ID, wire.Put, 2, wire.MTU))
		a.Put(b, 3)
		time.Sleep(10*time.Second - 1)
		a.Expect("2 ok", "silent")
		time.Sleep(time.Nanosecond)
		a.Expect("1 network_timeout?", "3 local_timeout", "lost network_timeout")
		b.Expect()
		n.Heal(b.ID.NID)
		b.Expect("lost remote_dropped")
		a.Put(b, 4)
		a.Expect("4 ok", "responsive")
		b.Expect("got 4")
	})
}

func TestNudgeRevealsACut(t *testing.T) {
	onPair(t, func(_ *testing.T, n *lndtest.Network, a, b *lndrig.End) {
		connect(a, b)
		n.Cut(a.ID.NID)
		a.Nudge(b.ID)
		time.Sleep(time.Second)
		a.Expect("silent")
	})
}

func TestDialIntoACut(t *testing.T) {
	onPair(t, func(_ *testing.T, n *lndtest.Network, a, b *lndrig.End) {
		n.Cut(b.ID.NID)
		a.Put(b, 1)
		time.Sleep(10 * time.Second)
		a.Expect("silent", "1 connect_error")
		a.Put(b, 2)
		a.Disconnect(b.ID)
		a.Expect("2 connect_error")

		// Two dials that hang become one connection.
		a.Put(b, 3)
		b.Put(a, 4)
		n.Heal(b.ID.NID)
		if got := slices.Sorted(slices.Values(b.Take())); !slices.Equal(got, []string{"4 ok", "got 3"}) {
			t.Errorf("b saw %q", got)
		}
	})
}

func TestLinkDown(t *testing.T) {
	onPair(t, func(t *testing.T, n *lndtest.Network, a, b *lndrig.End) {
		connect(a, b)
		n.SetLink(a.ID.NID, false)
		n.SetLink(a.ID.NID, false)
		a.Put(b, 1)
		a.Expect("link false", "lost local_dropped", "1 local_dropped")
		b.Put(a, 2)
		time.Sleep(time.Second)
		b.Expect("2 ok", "silent")
		n.SetLink(a.ID.NID, true)
		a.Expect("link true")
		b.Expect("lost remote_dropped")

		n.SetLink(wire.MustParseNID("7@gni"), false)
		if !lndrig.Open(t, n, "7@gni").Info().Down {
			t.Error("an NI opened on a link that is down does not say so")
		}
	})
}

func TestReset(t *testing.T) {
	onPair(t, func(t *testing.T, n *lndtest.Network, a, b *lndrig.End) {
		c := lndrig.Open(t, n, "10.0.0.3@o2ib")
		connect(a, b)
		connect(c, a)
		n.Pause(b.ID.NID)
		a.Put(b, 1)
		n.Reset(a.ID.NID, b.ID.NID)
		n.Resume(b.ID.NID)
		a.Expect("1 ok", "lost remote_dropped")
		b.Expect("lost remote_dropped")
		c.Expect()
		n.Reset(a.ID.NID, wire.AnyNID())
		c.Expect("lost remote_dropped")
	})
}

func TestFailDials(t *testing.T) {
	onPair(t, func(t *testing.T, n *lndtest.Network, a, b *lndrig.End) {
		for _, status := range []lnd.Status{lnd.AddressError, lnd.Unreachable, lnd.ConnectError, lnd.Rejected, lnd.OK} {
			n.FailDials(b.ID.NID, status)
			a.Put(b, 1)
			a.Expect("1 " + status.String())
		}
		b.Expect("got 1")
		a.Put(lndrig.Open(t, n, "10.0.0.2@o2ib1"), 2)
		a.Expect("2 unreachable")
	})
}

func TestPause(t *testing.T) {
	onPair(t, func(_ *testing.T, n *lndtest.Network, a, b *lndrig.End) {
		fill := func() {
			n.Pause(b.ID.NID)
			for id := range uint64(3) {
				a.Send(a.Tx(b.ID, wire.Put, id, wire.MTU))
			}
			time.Sleep(9 * time.Second)
			a.Expect("0 ok")
			b.Expect()
		}
		fill()
		n.Resume(b.ID.NID)
		a.Expect("1 ok", "2 ok")
		b.Expect("got 0", "got 1", "got 2")
		fill()
		time.Sleep(time.Second)
		a.Expect("1 remote_timeout", "2 local_timeout", "lost remote_timeout")
	})
}

func TestDelayKeepsOrderAndOutlastsClose(t *testing.T) {
	onPair(t, func(t *testing.T, n *lndtest.Network, a, b *lndrig.End) {
		n.SetDelay(b.ID.NID, time.Second)
		a.Put(b, 1)
		n.SetDelay(b.ID.NID, 0)
		a.Put(b, 2)
		if err := a.Close(); err != nil {
			t.Fatal(err)
		}
		time.Sleep(time.Second - 1)
		b.Expect()
		time.Sleep(time.Nanosecond)
		b.Expect("got 1", "got 2", "lost remote_dropped")
	})
}

func TestInterceptAndObserve(t *testing.T) {
	onPair(t, func(t *testing.T, n *lndtest.Network, a, b *lndrig.End) {
		remove := n.Intercept(func(m lndtest.Message) lndtest.Action {
			return map[uint64]lndtest.Action{
				1: {Drop: true},
				2: {Fail: lnd.Result{Status: lnd.LocalInterrupt}},
				3: {Fail: lnd.Result{Status: lnd.RemoteError, MayHaveArrived: true}},
				4: {Delay: time.Second},
			}[m.Header.MatchBits]
		})
		var seen []string
		n.Observe(func(m lndtest.Message) {
			seen = append(seen, fmt.Sprint(m.Header.Type, m.Payload.Len(), m.From.NID, m.To.NID))
		})
		for id := range uint64(5) {
			a.Put(b, id)
		}
		if got := slices.Sorted(slices.Values(a.Take())); !slices.Equal(got, []string{"0 ok", "1 ok", "2 local_interrupt", "3 remote_error?", "4 ok"}) {
			t.Errorf("the sender saw %q", got)
		}
		b.Expect("got 0", "got 3")
		time.Sleep(time.Second)
		b.Expect("got 4")

		remove()
		seen = nil
		a.Send(a.Tx(b.ID, wire.Get, 1, 5))
		a.Expect("1 ok")
		if want := []string{"GET 0 10.0.0.1@o2ib 10.0.0.2@o2ib", "REPLY 5 10.0.0.2@o2ib 10.0.0.1@o2ib"}; !slices.Equal(seen, want) {
			t.Errorf("observed %q", seen)
		}
	})
}

func TestReorder(t *testing.T) {
	order := func(seed uint64) (got []string) {
		onPair(t, func(t *testing.T, n *lndtest.Network, a, b *lndrig.End) {
			n.Reorder(seed)
			for id := range uint64(8) {
				a.Send(a.Tx(b.ID, wire.Put, id, 4096))
			}
			a.Put(b, 8)
			b.Expect("got 8")
			time.Sleep(time.Second)
			got = b.Take()
		})
		return got
	}
	if first := order(1); len(first) != 8 || !slices.Equal(first, order(1)) || slices.Equal(first, order(2)) {
		t.Errorf("seed 1 gave %q, then %q, and seed 2 %q", first, order(1), order(2))
	}
}

func TestOwnNID(t *testing.T) {
	onPair(t, func(t *testing.T, n *lndtest.Network, a, _ *lndrig.End) {
		a.Put(a, 1)
		if got := slices.Sorted(slices.Values(a.Take())); !slices.Equal(got, []string{"1 ok", "got 1"}) {
			t.Errorf("a saw %q", got)
		}
		for _, c := range []lnd.Config{{NID: a.ID.NID, PID: a.ID.PID}, {NID: a.ID.NID, PID: 7, Listen: true}} {
			if _, err := n.Open(t.Context(), c, a); !errors.Is(err, lnd.ErrInUse) {
				t.Errorf("Open(%+v) gave %v", c, err)
			}
		}
	})
}

func TestTenThousandIdleNIs(t *testing.T) {
	onPair(t, func(t *testing.T, n *lndtest.Network, server, _ *lndrig.End) {
		before := runtime.NumGoroutine()
		for k := range 10_000 {
			lndrig.Open(t, n, fmt.Sprintf("10.1.%d.%d@o2ib", k/256, k%256)).Put(server, 1)
		}
		if got := len(server.Take()); got != 10_000 {
			t.Errorf("%d messages arrived", got)
		}
		if extra := runtime.NumGoroutine() - before; extra > 100 {
			t.Errorf("%d goroutines remain", extra)
		}
	})
}
