package rdma

import (
	"encoding/binary"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lnetgo/lnetgo/internal/o2ibwire"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
	"github.com/lnetgo/lnetgo/rdma/internal/verbstest"
	"github.com/lnetgo/lnetgo/wire"
)

const bulk = 8192

func TestFormOfAMessage(t *testing.T) {
	for name, test := range map[string]struct {
		kind   wire.MsgType
		size   int
		change func(*lnd.Tx)
		want   o2ibwire.Type
	}{
		"LargestImmediate": {wire.Put, 3976, nil, o2ibwire.Immediate},
		"SmallestPutReq":   {wire.Put, 3977, nil, o2ibwire.PutReq},
		"Reply":            {wire.Reply, 3977, nil, o2ibwire.PutReq},
		"SmallGet":         {wire.Get, 3976, nil, o2ibwire.Immediate},
		"DirectGet":        {wire.Get, 3977, nil, o2ibwire.GetReq},
		"GetWithoutSink":   {wire.Get, bulk, func(tx *lnd.Tx) { tx.Sink = lnd.Buffer{} }, o2ibwire.Immediate},
		"GetForLess":       {wire.Get, bulk, func(tx *lnd.Tx) { tx.Header.Length-- }, o2ibwire.Immediate},
		"RoutedGet":        {wire.Get, bulk, func(tx *lnd.Tx) { tx.Header.Dst = nidC }, o2ibwire.Immediate},
	} {
		subtest(t, name, func(r *rig) {
			a, l := r.pair()
			tx := a.tx(test.kind, nidB, make([]byte, test.size))
			if test.change != nil {
				test.change(tx)
			}
			a.send(tx)
			equal(r, "the header", l.expect(test.want).Header, tx.Header)
		})
	}
}

func TestBadTxIsNotSent(t *testing.T) {
	onModel(t, func(r *rig) {
		a, l := r.pair()
		for _, change := range []func(*lnd.Tx){
			func(tx *lnd.Tx) { tx.Header.Src = wire.MustParseNID("fd00::1@tcp") },
			func(tx *lnd.Tx) { tx.Header.PayloadLength++ },
			func(tx *lnd.Tx) { tx.Header.Type = wire.Ack },
		} {
			tx := a.tx(wire.Put, nidB, pattern(10))
			change(tx)
			a.send(tx)
			r.fails(a.sent(), lnd.Unexpected) // Nobody's health is charged for it.
		}
		none(r, "message", l.inbox)
	})
}

func TestGetDone(t *testing.T) {
	for name, test := range map[string]struct {
		stamp  uint64
		status int
		want   lnd.Status
		cause  any
	}{
		"Full":            {kernelStamp, bulk, lnd.OK, nil},
		"Empty":           {kernelStamp, 0, lnd.OK, nil},
		"ShortFromKernel": {kernelStamp, 48, lnd.Unexpected, ErrShortReply},
		"ShortFromUs":     {ownStamp | 1, 48, lnd.OK, nil},
		"NoMatch":         {kernelStamp, -61, lnd.NoMatch, "matches"},
		"Error":           {kernelStamp, -5, lnd.RemoteError, "status -5"},
	} {
		subtest(t, name, func(r *rig) {
			a, b := r.open(nidA), r.script(nidB)
			b.local.Stamp = test.stamp
			l, sink, reply := b.dial(a), slices.Repeat([]byte{7}, bulk), pattern(max(test.status, 0))
			a.get(nidB, sink)
			request := l.expect(o2ibwire.GetReq)
			_ = l.write(request.Sink, 0, reply)
			l.send(o2ibwire.Msg{Type: o2ibwire.GetDone, Cookie: request.Cookie, Status: int32(test.status)})
			result := a.sent()
			if test.want == lnd.OK {
				equal(r, "the result", result, lnd.Result{Replied: true, Length: test.status, Epoch: 1})
				r.same("the sink", sink, append(reply, slices.Repeat([]byte{7}, bulk-len(reply))...))
			} else {
				r.fails(result, test.want, test.cause)
				equal(r, "Replied", result.Replied, false)
				equal(r, "MayHaveArrived", result.MayHaveArrived, true)
			}
			none(r, "report", a.paths)
			equal(r, "the number of open windows", r.host(nidA).Stats().OpenWindows, 0)
		})
	}
}

func TestPutToUs(t *testing.T) {
	subtest(t, "AckDescribesWhatMatched", func(r *rig) {
		a, l := r.pair()
		sink := make([]byte, 100)
		l.send(l.putReq(bulk))
		a.accept(sink)
		ack := l.expect(o2ibwire.PutAck)
		equal(r, "the cookie", ack.Cookie, scriptCookie)
		equal(r, "the size of the sink", ack.Sink.Size(), 100)
		equal(r, "the credits, as PUT_DONE needs the buffer", ack.Credits, 0)
		_ = l.write(ack.Sink, 0, pattern(100))
		l.send(putDone(ack, 100))
		r.succeeds(a.received())
		r.same("the sink", sink, pattern(100))
		a.put(nidB, nil)
		equal(r, "the credits", l.expect(o2ibwire.Immediate).Credits, 1)
	})
	subtest(t, "Unwanted", func(r *rig) {
		a, l := r.pair()
		l.send(l.putReq(bulk))
		a.arrived().Drop()
		nak := l.expect(o2ibwire.PutNak)
		equal(r, "cookie, status and credits", [3]int{int(nak.Cookie), int(nak.Status), int(nak.Credits)}, [3]int{scriptCookie, 0, 1})
	})
	subtest(t, "SenderFails", func(r *rig) {
		a, l := r.pair()
		ack, _ := l.offer(a, make([]byte, bulk))
		l.send(putDone(ack, -5))
		r.fails(a.received(), lnd.RemoteError)
		none(r, "report", a.paths)
	})
	subtest(t, "ChecksumOfAnImmediateIsWrong", func(r *rig) {
		a, l := r.pair()
		b := l.encode(l.addressed(l.immediate(pattern(9))))
		b[12] = 1
		_ = l.sendBytes(b)
		a.accept(make([]byte, 9))
		r.succeeds(a.received())
	})
	subtest(t, "ImmediateOutlivesItsConnection", func(r *rig) {
		a, l := r.pair()
		l.send(l.immediate(pattern(99)))
		_ = l.id.Close()
		a.lost()
		sink := make([]byte, 99)
		a.accept(sink)
		r.succeeds(a.received())
		r.same("the sink", sink, pattern(99))
	})
}

func TestPutFromUs(t *testing.T) {
	manyFragments := append(slices.Repeat([]int{31}, 255), 0, 287)
	for name, fragments := range map[string][]int{"Whole": {bulk}, "Truncated": {100}, "Fragments": manyFragments} {
		subtest(t, name, func(r *rig) {
			a, l := r.pair()
			payload, sink := pattern(bulk), l.sink(fragments...)
			a.put(nidB, payload)
			l.send(o2ibwire.Msg{Type: o2ibwire.PutAck, Cookie: l.expect(o2ibwire.PutReq).Cookie, DstCookie: 9, Sink: sink, BigEndian: true})
			done, size := l.expect(o2ibwire.PutDone), int(sink.Size())
			equal(r, "cookie and status", [2]int{int(done.Cookie), int(done.Status)}, [2]int{9, size})
			r.same("the peer's memory", l.memory[:size+1], append(payload[:size:size], 0))
			r.succeeds(a.sent())
		})
	}
	subtest(t, "Nak", func(r *rig) {
		a, l := r.pair()
		for status, want := range map[int32]lnd.Status{0: lnd.OK, -12: lnd.RemoteError} {
			a.put(nidB, pattern(bulk))
			l.send(o2ibwire.Msg{Type: o2ibwire.PutNak, Cookie: l.expect(o2ibwire.PutReq).Cookie, Status: status, Credits: 1})
			equal(r, "the status", a.sent().Status, want)
		}
		none(r, "report", a.paths)
	})
}

func TestGetFromUs(t *testing.T) {
	onModel(t, func(r *rig) {
		a, l := r.pair()
		for _, test := range []struct{ reply, status int }{{bulk, bulk}, {48, 48}, {0, 0}, {-1, -61}, {bulk + 1, o2ibwire.StatusNoMatch}} {
			clear(l.memory)
			l.send(l.getReq(bulk, l.sink(16, bulk-16)))
			if rx := a.arrived(); test.reply < 0 {
				rx.Drop()
			} else {
				rx.Reply(a.tx(wire.Reply, nidB, pattern(test.reply)))
				equal(r, "success", a.sent().Status == lnd.OK, test.status >= 0)
			}
			done, size := l.expect(o2ibwire.GetDone), max(test.status, 0)
			equal(r, "status and credits", [2]int{int(done.Status), int(done.Credits)}, [2]int{test.status, 1})
			r.same("the peer's memory", l.memory[:size+1], append(pattern(size), 0))
		}
	})
}

func TestAnswerOvertakesCompletion(t *testing.T) {
	onModel(t, func(r *rig) {
		a, l := r.pair()
		r.host(nidA).HoldCompletions(true)
		sink := a.registered(bulk, false)
		ack, _ := l.offer(a, sink)
		_ = l.write(ack.Sink, 0, pattern(bulk))
		l.send(putDone(ack, bulk))
		a.put(nidB, pattern(bulk))
		a.ni.Nudge(process(nidB))
		l.send(o2ibwire.Msg{Type: o2ibwire.PutAck, Cookie: l.expect(o2ibwire.PutReq).Cookie, Sink: l.sink(bulk)})
		l.expect(o2ibwire.PutDone)
		none(r, "Received before the key is known to be dead", a.receives)
		none(r, "Sent before the completion", a.sends)

		r.host(nidA).HoldCompletions(false)
		r.succeeds(a.received())
		r.succeeds(a.sent())
		r.same("the sink", sink, pattern(bulk))
	})
}

func TestCredits(t *testing.T) {
	subtest(t, "NoneSpentThatWeLack", func(r *rig) {
		a, l := r.pair()
		for range 12 {
			a.put(nidB, nil)
		}
		for range 8 {
			l.expect(o2ibwire.Immediate)
		}
		none(r, "message", l.inbox)

		// An answer needs no credit, and overtakes the messages that wait for one.
		l.offer(a, make([]byte, bulk))
		l.send(o2ibwire.Msg{Type: o2ibwire.Noop, Credits: 3})
		synctest.Wait()
		equal(r, "the number of further messages", len(l.inbox), 3)
	})
	subtest(t, "NoRequestWithoutRoomForItsAnswer", func(r *rig) {
		a, l := r.pair()
		for range 8 {
			a.get(nidB, a.registered(bulk, false))
			l.expect(o2ibwire.GetReq)
			l.send(o2ibwire.Msg{Type: o2ibwire.Noop, Credits: 1})
		}
		a.get(nidB, make([]byte, bulk))
		l.expect(o2ibwire.Immediate)
		a.put(nidB, pattern(bulk))
		none(r, "message", l.inbox)
	})
	subtest(t, "ReturnedAtHalfTheDepth", func(r *rig) {
		a, l := r.pair()
		for i := range 4 {
			none(r, "message", l.inbox)
			l.send(l.immediate(pattern(i)))
			a.arrived().Drop()
		}
		equal(r, "the credits", l.expect(o2ibwire.Noop).Credits, 4)
	})
	subtest(t, "ReturnedToAPeerThatHasNone", func(r *rig) {
		a, l := r.pair()
		for range 8 {
			l.send(l.immediate(nil))
		}
		none(r, "message", l.inbox)
		a.arrived().Drop()
		equal(r, "the credits", l.expect(o2ibwire.Noop).Credits, 1)
	})
	subtest(t, "SpareBuffersTakeNoops", func(r *rig) {
		a, l := r.pair()
		paused := make(chan struct{})
		defer close(paused)
		a.answerWith(func(lnd.Rx) { <-paused })
		for range 8 {
			l.send(l.immediate(nil))
		}
		for range 8 + 4 { // as many as there could be answers, and more than two
			l.send(o2ibwire.Msg{Type: o2ibwire.Noop})
		}
	})
}

func TestKeepalive(t *testing.T) {
	onModel(t, func(r *rig) {
		_, l := r.pair()
		for range 3 {
			time.Sleep(time.Second)
			polls := r.host(nidA).Stats().Polls
			time.Sleep(98 * time.Second)
			none(r, "message", l.inbox)
			equal(r, "the number of polls while idle", r.host(nidA).Stats().Polls, polls)
			l.expect(o2ibwire.Noop)
		}
	})
}

func TestOneDoorbellForABatch(t *testing.T) {
	onModel(t, func(r *rig) {
		a, l := r.pair()
		a.answerWith(func(rx lnd.Rx) {
			rx.Drop()
			for range 8 {
				a.put(nidB, nil)
			}
		})
		l.send(l.immediate(nil))
		for range 8 {
			r.succeeds(a.sent())
		}
		stats := r.host(nidA).Stats()
		equal(r, "sends, doorbells and signalled requests", [3]int{stats.Sends, stats.Doorbells, stats.Signalled}, [3]int{8, 1, 1})
	})
}

// TestBadInput checks that each fault ends its own connection and no other, and
// that everything which that connection held is released.
func TestBadInput(t *testing.T) {
	// When the fault comes, we await an answer to each of these.
	type pending struct{ put, get, ack *o2ibwire.Msg }
	patched := func(offset int, value uint32) func(*line, pending) {
		return func(l *line, _ pending) {
			b := l.encode(l.addressed(l.getReq(bulk, l.sink(bulk))))
			binary.LittleEndian.PutUint32(b[offset:], value)
			_ = l.sendBytes(b)
		}
	}
	injected := func(done verbs.Completion) func(*line, pending) {
		return func(l *line, _ pending) { l.host(nidA).Inject(nidB.Addr(), done) }
	}
	for name, test := range map[string]struct {
		fault  func(*line, pending)
		status lnd.Status
		says   string
	}{
		"Empty":          {func(l *line, _ pending) { _ = l.sendBytes(nil) }, lnd.RemoteError, "only 0 bytes"},
		"Oversized":      {func(l *line, _ pending) { _ = l.sendBytes(make([]byte, 4097)) }, lnd.RemoteError, "does not fit"},
		"Magic":          {patched(0, 1), lnd.RemoteError, "magic"},
		"OldVersion":     {patched(4, 0xd60011), lnd.RemoteError, "version 0x11"},
		"UnknownType":    {patched(4, 0xee0012), lnd.RemoteError, "unknown type"},
		"Length":         {patched(8, 4000), lnd.RemoteError, "claims 4000"},
		"Checksum":       {patched(12, 1), lnd.RemoteError, "checksum"},
		"SourceStamp":    {patched(24, 1), lnd.RemoteError, "another connection"},
		"ForwardedGet":   {patched(48, 1), lnd.RemoteError, "cannot be forwarded"},
		"LNetType":       {patched(72, 9), lnd.RemoteError, "unknown message type"},
		"FragmentCount":  {patched(132, 200), lnd.RemoteError, "runs past the end"},
		"SinkTooSmall":   {patched(136, bulk-1), lnd.RemoteError, "with a sink of 8191"},
		"ConnReq":        {func(l *line, _ pending) { l.send(*l.connReq(nidA)) }, lnd.RemoteError, "established"},
		"CreditsItLacks": {func(l *line, _ pending) { l.send(o2ibwire.Msg{Type: o2ibwire.Noop, Credits: 3}) }, lnd.RemoteError, "holds only 2"},
		"WithoutCredit": {func(l *line, _ pending) {
			for range 8 {
				l.send(l.immediate(nil))
			}
		}, lnd.RemoteError, "without a credit"},
		"UnknownCookie": {func(l *line, p pending) {
			l.send(o2ibwire.Msg{Type: o2ibwire.PutNak, Cookie: p.put.Cookie + 1<<cookieIndexBits})
		}, lnd.RemoteError, "cookie"},
		"CookieOfAGet": {func(l *line, p pending) {
			l.send(o2ibwire.Msg{Type: o2ibwire.PutDone, Cookie: p.get.Cookie, Status: bulk})
		}, lnd.RemoteError, "cookie"},
		"SinkTooLarge": {func(l *line, p pending) {
			l.send(o2ibwire.Msg{Type: o2ibwire.PutAck, Cookie: p.put.Cookie, Sink: l.sink(1<<31, 1<<31, 1)})
		}, lnd.RemoteError, "a sink of 4294967297 bytes"},
		"SinkThatIsNotThere": {func(l *line, p pending) {
			l.fabric.Expect(verbstest.BadRemoteAccess)
			sink := l.sink(bulk)
			sink.Key++
			l.send(o2ibwire.Msg{Type: o2ibwire.PutAck, Cookie: p.put.Cookie, Sink: sink})
		}, lnd.RemoteError, "does not allow that write"},
		"PutDoneTooShort": {func(l *line, p pending) { l.send(putDone(p.ack, bulk-1)) }, lnd.RemoteError, "PUT_DONE of 8191"},
		"GetDoneTooLong": {func(l *line, p pending) {
			l.send(o2ibwire.Msg{Type: o2ibwire.GetDone, Cookie: p.get.Cookie, Status: bulk + 1})
		}, lnd.RemoteError, "GET_DONE of 8193"},
		"Disconnect":      {func(l *line, _ pending) { _ = l.id.Disconnect() }, lnd.RemoteDropped, "closed the connection"},
		"UnknownQueue":    {injected(verbs.Completion{QP: 1 << 20, ID: recvID | 9}), lnd.Unexpected, "unknown queue"},
		"UnknownSend":     {injected(verbs.Completion{ID: 999}), lnd.Unexpected, "unknown queue"},
		"UnknownReceive":  {injected(verbs.Completion{ID: recvID | 999}), lnd.Unexpected, "unknown queue"},
		"ReceiveTooLong":  {injected(verbs.Completion{ID: recvID | 9, Bytes: 4097}), lnd.Unexpected, "unknown queue"},
		"ProviderPuzzled": {injected(verbs.Completion{Status: verbs.UnexpectedCompletion}), lnd.Unexpected, "unknown queue"},
		"AdapterFault":    {injected(verbs.Completion{Status: verbs.LocalOperation, Vendor: 0x68}), lnd.LocalError, "0x68"},
	} {
		subtest(t, name, func(r *rig) {
			a, c := r.open(nidA), r.open(nidC)
			epoch := a.reaches(c, bulk)
			before := r.host(nidA).Stats()
			l := r.script(nidB).dial(a)
			var p pending
			a.put(nidB, pattern(bulk))
			p.put = l.expect(o2ibwire.PutReq)
			a.get(nidB, make([]byte, bulk))
			p.get = l.expect(o2ibwire.GetReq)
			p.ack, _ = l.offer(a, make([]byte, bulk))

			test.fault(l, p)
			r.fails(a.lost(), test.status, "10.0.0.2@o2ib", test.says)
			equal(r, "the numbers of Sent and Received before Lost", [2]int{len(a.sends), len(a.receives)}, [2]int{2, 1})
			for _, result := range []lnd.Result{a.sent(), a.sent(), a.received()} {
				r.fails(result, test.status, test.says)
			}
			l.awaitDisconnect()
			for len(a.arrivals) > 0 {
				a.arrived().Drop()
			}
			after := r.host(nidA).Stats()
			equal(r, "objects, locked bytes and windows", [3]int{after.Objects, after.Locked, after.OpenWindows}, [3]int{before.Objects, before.Locked, 0})
			equal(r, "a bystander's epoch", a.reaches(c, wire.MTU), epoch)
			c.reaches(a, wire.MTU) // which takes the whole of the first bounce buffer
		})
	}
}
