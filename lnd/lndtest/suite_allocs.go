package lndtest

import (
	"context"
	"runtime"
	"runtime/debug"
	"slices"
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

// A quietNode is a handler that allocates nothing. It signals every completion.
type quietNode struct {
	ni     lnd.NI
	ids    *atomic.Uint64
	memory []byte
	reply  lnd.Tx
	done   chan lnd.Result
}

func (q *quietNode) Arrived(rx lnd.Rx) {
	// The counter also orders this after the test's earlier steps, which the race
	// detector cannot see through a device.
	id, h := q.ids.Add(1), *rx.Header()
	if h.Type != wire.Get {
		rx.Accept(id, lnd.Bytes(q.memory[:h.PayloadLength]))
		return
	}
	q.reply = lnd.Tx{
		ID: id, Peer: rx.From(), Payload: lnd.Bytes(q.memory[:h.Length]),
		Header: wire.Header{Type: wire.Reply, Dst: h.Src, DstPID: h.SrcPID, Src: h.Dst, SrcPID: h.DstPID, PayloadLength: h.Length},
	}
	if rx.Direct() {
		rx.Reply(&q.reply)
		return
	}
	rx.Drop()
	q.ni.Send(&q.reply)
}

func (q *quietNode) Received(_ uint64, r lnd.Result)                       { q.done <- r }
func (q *quietNode) Sent(_ *lnd.Tx, r lnd.Result)                          { q.done <- r }
func (q *quietNode) PathChanged(wire.ProcessID, lnd.PathState, lnd.Result) {}
func (q *quietNode) LinkChanged(bool)                                      {}

func (l *lab) openQuiet(k int, done chan lnd.Result) *quietNode {
	q := &quietNode{ids: &l.lastID, memory: make([]byte, 32<<10), done: done}
	ni, err := l.driver.Open(context.Background(), lnd.Config{NID: l.NIDs[k], PID: wire.LustrePID, Listen: true}, q)
	l.require(err == nil, "Open brings up an NI at a NID that is free", "%v", err)
	q.ni = ni
	return q
}

func testAllocations(l *lab) {
	done := make(chan lnd.Result, 8)
	a := l.openQuiet(0, done)
	defer func() { _ = a.ni.Close() }()
	b := l.openQuiet(1, done)
	defer func() { _ = b.ni.Close() }()

	timeout := time.NewTimer(patience)
	defer timeout.Stop()
	tx := new(lnd.Tx)
	exchange := func(kind wire.MsgType, size int) {
		*tx = lnd.Tx{
			ID: l.lastID.Add(1), Peer: wire.ProcessID{NID: l.NIDs[1], PID: wire.LustrePID},
			Header: wire.Header{Type: kind, Src: l.NIDs[0], SrcPID: wire.LustrePID, Dst: l.NIDs[1], DstPID: wire.LustrePID},
		}
		completions := 2
		if kind == wire.Put {
			tx.Payload, tx.Header.PayloadLength = lnd.Bytes(a.memory[:size]), uint32(size)
		} else {
			tx.Sink, tx.Header.Length = lnd.Bytes(a.memory[:size]), uint32(size)
			completions++
		}
		a.ni.Send(tx)
		for timeout.Reset(patience); completions > 0; completions-- {
			select {
			case r := <-done:
				if r.Status != lnd.OK {
					l.require(false, "a send to a peer that reads succeeds", "%v: %v", r.Status, r.Err)
				}
				if r.Replied {
					completions--
				}
			case <-timeout.C:
				l.require(false, "every Send and Accept completes", "still waiting after %v", patience)
			}
		}
	}
	for _, kind := range []wire.MsgType{wire.Put, wire.Get} {
		for _, size := range []int{64, 32 << 10} {
			// Pools fill, and the runtime allocates a little of its own accord,
			// so one batch in several must be all but free.
			const batch, batches, allowed = 40, 10, 4
			var count uint64
			for range batches {
				count = allocations(batch, func() { exchange(kind, size) })
				if l.Allocates || raceDetector() {
					count = 0
				}
				if count <= allowed {
					break
				}
			}
			l.require(count <= allowed, "a steady flow of messages allocates nothing", "%d allocations for %d %vs of %d bytes", count, batch, kind, size)
		}
	}
}

// allocations counts the whole process's allocations during runs calls of f.
func allocations(runs int, f func()) uint64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	for range runs {
		f()
	}
	runtime.ReadMemStats(&after)
	return after.Mallocs - before.Mallocs
}

// raceDetector reports a build in which sync.Pool drops things on purpose.
func raceDetector() bool {
	info, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}
