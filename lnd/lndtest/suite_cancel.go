package lndtest

import (
	"errors"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

// canceled checks the result of a transfer that was aborted while all was well.
func (l *lab) canceled(r lnd.Result) {
	l.t.Helper()
	l.require(r.Status == lnd.OK || r.Status == lnd.Canceled, "after Abort the status is Canceled, unless it had finished", "%v: %v", r.Status, r.Err)
	var cause *lnd.Error
	l.require(r.Status == lnd.OK || errors.As(r.Err, &cause) && cause.Stage != "", "after Abort the cause names the stage", "%v", r.Err)
}

func testAbortSend(l *lab) {
	a, b := l.open(0), l.open(1)
	// Perhaps still dialling.
	s := a.put(b, 8)
	a.abort(b.id, s.original.ID)
	l.canceled(l.result(s))

	epoch := a.reaches(b)
	a.abort(b.id, s.original.ID)
	a.abort(b.id, l.lastID.Add(1))
	l.require(a.reaches(b) == epoch, "Abort ignores an id that the backend does not hold", "the epoch changed")

	// Queued, and then under way, which may cost the connection.
	sends := a.backlog(b)
	last := sends[len(sends)-1]
	a.abort(b.id, last.original.ID)
	l.await("Sent follows Abort promptly", func() bool { return last.done })
	l.canceled(last.result)
	for _, s := range sends {
		a.abort(b.id, s.original.ID)
	}
	l.await("Sent follows Abort promptly", a.idle)
	// Whatever still arrives whole has the right bytes, though a's are wiped.
	b.release(b.acceptAll)
	a.reaches(b)
}

func testAbortDirectGet(l *lab) {
	a, b := l.open(0), l.open(1)
	get, _ := a.get(b, lnd.Bytes(make([]byte, 70_001)))
	a.abort(b.id, get.original.ID)
	l.await("Sent follows Abort promptly", func() bool { return get.done })
	l.canceled(get.result)
	// The audit finds out if this reply reaches the sink.
	var reply *send
	b.release(func(r *receive) { reply = b.reply(r, lnd.Bytes(make([]byte, 70_001))) })
	b.setAnswer(b.acceptAll)
	l.result(reply)
	a.reaches(b)
}

func testAbortReceive(l *lab) {
	a, b := l.open(0), l.open(1)
	for _, size := range []int{100, 70_001, wire.MTU} {
		a.reaches(b)
		b.setAnswer(nil)
		s := a.put(b, size)
		r := b.arrival(s)
		b.release(b.acceptAll)
		b.abort(r.from, r.id)
		l.await("Received follows Abort promptly", func() bool { return r.done })
		l.canceled(r.result)
		l.result(s)
	}
	a.reaches(b)
}

func testCloseDelivers(l *lab) {
	a, b := l.open(0), l.open(1)
	var sends []*send
	for k := range 30 {
		sends = append(sends, a.put(b, fewSizes[k%3]))
	}
	for _, s := range sends {
		l.succeeds(s)
	}
	a.close()
	for _, s := range sends {
		l.await("Close lets what it has reported as sent reach the peer", func() bool { return b.receives[s.key] != nil })
	}
	b.gets(sends...)
}

func testCloseCancels(l *lab) {
	a, b := l.open(0), l.open(1)
	sends := a.backlog(b)
	// A backend may linger for a peer that does not read, so b soon does.
	resumed := make(chan struct{})
	time.AfterFunc(300*time.Millisecond, func() {
		defer close(resumed)
		b.release(b.acceptAll)
	})
	defer func() { <-resumed }()
	a.close()
	var finished bool
	l.locked(func() { finished = a.idle() })
	l.require(finished, "Close returns after the last callback", "a Sent is missing")
	for _, s := range sends {
		status := s.result.Status
		l.require(status == lnd.OK || status == lnd.Canceled, "Close fails every message that it holds with Canceled", "%v: %v", status, s.result.Err)
	}
	a.never(b.id, lnd.Lost, "Close does not report Lost")
}

func testCloseUnderTraffic(l *lab) {
	for round := range 3 {
		a, b := l.open(0), l.open(1)
		var senders sync.WaitGroup
		for _, pair := range [][2]*node{{a, b}, {a, b}, {b, a}} {
			senders.Go(func() {
				for k := range 60 {
					pair[0].put(pair[1], []int{8, 2000, 20_000}[k%3])
					if k%10 == 9 {
						time.Sleep(time.Millisecond)
					}
				}
			})
		}
		func() {
			defer senders.Wait()
			// The first round closes during the dial.
			l.await("a message that is sent arrives", func() bool { return len(b.receives) >= 20*round })
			a.close()
		}()
		b.close()
	}
}

func testAfterClose(l *lab) {
	a, b, c := l.open(0), l.open(1), l.open(2)
	b.setAnswer(nil)
	first, second := a.put(b, 70_001), c.put(b, 70_001)
	accepted, dropped := b.arrival(first), b.arrival(second)
	b.close()

	l.require(*accepted.rx.Header() == accepted.header, "an Rx stays valid even if the NI closes", "its header changed")
	l.locked(func() { b.held = nil })
	b.acceptAll(accepted)
	b.drop(dropped)
	l.await("exactly one Received follows Accept, even after Close", func() bool { return accepted.done })
	l.result(first)
	l.result(second)

	l.neverLeaves(b.put(a, 8), "a Send after Close is Canceled", lnd.Canceled)
	b.abort(a.id, l.lastID.Add(1))
	b.nudge(a.id)
	b.disconnect(a.id)
}

// testGoexit ends the goroutine in each of a node's first callbacks in turn, as
// t.Fatal in a handler does.
func testGoexit(l *lab) {
	for fatal := range int32(6) {
		a, b := l.open(0), l.open(1)
		var count atomic.Int32
		exit := func() {
			if count.Add(1) == fatal+1 {
				runtime.Goexit()
			}
		}
		b.setAnswer(func(r *receive) {
			b.acceptAll(r)
			exit()
		})
		l.locked(func() {
			b.onCallback = func(name string) {
				if name == "Sent" || name == "Received" {
					exit()
				}
			}
		})
		var sends []*send
		for _, size := range []int{1, 100_000, 1} {
			sends = append(sends, a.put(b, size), b.put(a, size))
		}
		l.await("a handler may end its goroutine", func() bool {
			return count.Load() > fatal && !slices.ContainsFunc(sends, func(s *send) bool { return !s.done })
		})
		b.close()
		a.close()
	}
}
