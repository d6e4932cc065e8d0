package ops

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport/internal/slots"
	"github.com/lnetgo/lnetgo/transport/internal/wheel"
)

// expiries ticks for ten seconds, and returns when each operation's owner expired.
func expiries(table *Table) map[any][]time.Duration {
	expired := map[any][]time.Duration{}
	for now := wheel.Tick; now < 10*time.Second; now += wheel.Tick {
		table.Tick(now,
			func(o *Op) { expired[o.Owner] = append(expired[o.Owner], now-wheel.Tick) },
			func(*Op) time.Duration { return wheel.Never })
	}
	return expired
}

func TestOperationExpiresOnceAtItsOwnDeadline(t *testing.T) {
	for _, trim := range []bool{false, true} {
		var table Table
		var serial slots.Serial
		ended := table.Start(&serial, "ended", time.Second)
		id := ended.ID
		if table.End(ended); trim {
			table.Trim()
		}
		table.Start(&serial, "next", 3*time.Second) // It may take the memory of the first.
		if table.Find(id) != nil {
			t.Error("the handle of an ended operation names one")
		}
		if got := expiries(&table); len(got) != 1 || len(got["next"]) != 1 || got["next"][0] != 3*time.Second {
			t.Errorf("trim %v: expiries are %v, want one after 3s", trim, got)
		}
	}
}

func TestWhatFollowsAFailure(t *testing.T) {
	refused, lost := lnd.Result{Status: lnd.ConnectError}, lnd.Result{Status: lnd.RemoteDropped, MayHaveArrived: true}
	for name, test := range map[string]struct {
		retry                        Retry
		failure                      lnd.Result
		withdrawn, pathFailed, other bool
		want                         Step
	}{
		"a failed dial":                {retry: Retry{Left: 1}, failure: refused, want: Resend},
		"no retry left":                {failure: refused, want: Fail},
		"one attempt only":             {retry: Retry{Left: 1, Once: true}, failure: refused, pathFailed: true, other: true, want: Fail},
		"it may have arrived":          {retry: Retry{Left: 1}, failure: lost, pathFailed: true, other: true, want: Fail},
		"that, but repeatable":         {retry: Retry{Left: 1, Repeatable: true}, failure: lost, want: Resend},
		"it waited on a bad path":      {failure: refused, pathFailed: true, other: true, want: Move},
		"that, with no move left":      {retry: Retry{Moves: maxMoves}, failure: refused, pathFailed: true, other: true, want: Fail},
		"withdrawn for a path now bad": {failure: lnd.Result{Status: lnd.Canceled}, withdrawn: true, want: Restart},
		"refused by the target":        {retry: Retry{Left: 1, Repeatable: true}, failure: lnd.Result{Status: lnd.NoMatch}, want: Fail},
	} {
		r := test.retry
		got := r.After(&test.failure, Circumstances{test.withdrawn, test.pathFailed, func() bool { return test.other }})
		if spent := test.retry.Left - r.Left; got != test.want || (spent == 1) != (got == Resend) {
			t.Errorf("%s: step %d at a cost of %d, want %d", name, got, spent, test.want)
		}
	}
}

func TestRoomGoesToWaitersInOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var room Room
		var stock Stock
		room.Init(1, 100)
		if !room.Take(&stock, 1000) {
			t.Fatal("an operation above the byte limit cannot run alone")
		}
		served, impatient := make(chan int, 3), make(chan struct{})
		for i, done := range []chan struct{}{nil, impatient, nil} {
			go func() {
				if room.Wait(done, 10) {
					served <- i
				}
			}()
			synctest.Wait()
		}
		close(impatient)
		synctest.Wait()
		length := 1000
		for _, want := range []int{0, 2} {
			if room.Give(&stock, length); room.Take(&stock, 1) {
				t.Fatal("a newcomer overtook a waiter")
			}
			if got := <-served; got != want {
				t.Fatalf("waiter %d was served, want %d", got, want)
			}
			length = 10
		}
	})
}
