package rdma

import (
	"os"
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

// takes checks how much fake time has passed since began.
func (r *rig) takes(what string, began time.Time, least, most time.Duration) {
	r.Helper()
	if took := time.Since(began); took < least || took > most {
		r.Fatalf("%s took %v, want %v to %v", what, took, least, most)
	}
}

func TestSilence(t *testing.T) {
	for name, provoke := range map[string]func(a *node, l *line, cut func()){
		"Send":  func(a *node, _ *line, cut func()) { cut(); a.put(nidB, nil) },
		"Nudge": func(a *node, _ *line, cut func()) { cut(); a.ni.Nudge(process(nidB)) },
		"AwaitingAnAnswer": func(a *node, l *line, cut func()) {
			a.put(nidB, pattern(bulk))
			l.expect(o2ibwire.PutReq)
			cut()
		},
		"AwaitingData": func(a *node, l *line, cut func()) { l.offer(a, make([]byte, bulk)); cut() },
	} {
		subtest(t, name, func(r *rig) {
			a, l := r.pair()
			began := time.Now()
			provoke(a, l, func() { r.host(nidB).SetCut(true) })
			equal(r, "the report", a.path(), pathReport{nidB, lnd.Silent, lnd.Result{Epoch: 1}})
			r.takes("noticing silence", began, 250*time.Millisecond, 500*time.Millisecond)
			time.Sleep(2 * time.Second)
			r.host(nidB).SetCut(false)
			equal(r, "the path", a.path().state, lnd.Responsive)
			time.Sleep(10 * time.Second)
			none(r, "report", a.paths)
		})
	}
}

func TestSlowPathStopsBeingSilent(t *testing.T) {
	onModel(t, func(r *rig) {
		a, b := r.open(nidA), r.open(nidB)
		a.reaches(b, 1)
		b.answerWith(lnd.Rx.Drop)
		for round := range 20 {
			for round == 10 && len(a.paths) > 0 {
				a.path()
			}
			r.host(nidA).HoldCompletions(true)
			a.put(nidB, nil)
			time.Sleep(420 * time.Millisecond)
			r.host(nidA).HoldCompletions(false)
			r.succeeds(a.sent())
			synctest.Wait()
		}
		none(r, "report", a.paths)
	})
}

// The model fails a test in which a send finds no receive buffer.
func TestStoppedProcessIsNotSilent(t *testing.T) {
	onModel(t, func(r *rig) {
		a, b := r.open(nidA), r.open(nidB)
		a.reaches(b, 1)
		b.answerWith(func(rx lnd.Rx) {
			b.answerWith(lnd.Rx.Drop)
			time.Sleep(30 * time.Second)
			rx.Drop()
		})
		for i := range 40 {
			a.put(nidB, make([]byte, i%2*bulk))
			time.Sleep(100 * time.Millisecond)
			a.ni.Nudge(process(nidB))
		}
		for range 40 {
			r.succeeds(a.sent())
		}
		none(r, "report", a.paths)
	})
}

func TestTimeouts(t *testing.T) {
	for name, test := range map[string]struct {
		stall          func(*node, *line) lnd.Result
		status, lost   lnd.Status
		mayHaveArrived bool
		says           string
	}{
		"PutAck": {func(a *node, _ *line) lnd.Result {
			a.put(nidB, pattern(bulk))
			return a.sent()
		}, lnd.RemoteTimeout, lnd.RemoteTimeout, true, "the answer to a PUT_REQ"},
		"PutDone": {func(a *node, l *line) lnd.Result {
			l.offer(a, make([]byte, bulk))
			return a.received()
		}, lnd.RemoteTimeout, lnd.RemoteTimeout, false, "its data"},
		"GetDone": {func(a *node, _ *line) lnd.Result {
			a.get(nidB, make([]byte, bulk))
			return a.sent()
		}, lnd.RemoteTimeout, lnd.RemoteTimeout, true, "its data"},
		"Credit": {func(a *node, _ *line) lnd.Result {
			for range 8 {
				a.put(nidB, nil)
				a.succeeds(a.sent())
			}
			a.put(nidB, nil)
			return a.sent()
		}, lnd.LocalTimeout, lnd.RemoteTimeout, false, "a credit"},
		"Completion": {func(a *node, _ *line) lnd.Result {
			a.host(nidA).HoldCompletions(true)
			a.put(nidB, nil)
			return a.sent()
		}, lnd.NetworkTimeout, lnd.NetworkTimeout, true, "an acknowledgement"},
	} {
		subtest(t, name, func(r *rig) {
			a, l := r.pair()
			began := time.Now()
			result := test.stall(a, l)
			r.takes("the timeout", began, lnd.DefaultTimeout, lnd.DefaultTimeout+time.Second)
			r.fails(result, test.status, os.ErrDeadlineExceeded, test.says)
			equal(r, "MayHaveArrived", result.MayHaveArrived, test.mayHaveArrived)
			r.fails(a.lost(), test.lost)
			l.awaitDisconnect()
			equal(r, "timeouts_total", a.counter("timeouts_total"), 1)
		})
	}
}

func TestRetriesExceeded(t *testing.T) {
	onModel(t, func(r *rig) {
		a, _ := r.pair()
		r.host(nidB).SetCut(true)
		synctest.Wait()
		began := time.Now()
		for range 9 {
			a.put(nidB, nil)
		}
		// The last had no credit, so it never left and can be sent again.
		for _, want := range append(slices.Repeat([]lnd.Status{lnd.NetworkTimeout}, 8), lnd.LocalTimeout) {
			result := a.sent()
			r.fails(result, want, verbs.RetriesExceeded)
			equal(r, "MayHaveArrived", result.MayHaveArrived, want == lnd.NetworkTimeout)
		}
		r.takes("giving up", began, verbstest.RetryTime, verbstest.RetryTime)
		r.fails(a.lost(), lnd.NetworkTimeout)
	})
}

func TestDeviceVanishes(t *testing.T) {
	onModel(t, func(r *rig) {
		driver := new(Driver)
		a, other, c := r.openWith(driver, nidA), r.openWith(driver, wire.MustParseNID("10.0.0.4@o2ib")), r.open(nidC)
		memory := a.registered(bulk, false)
		idle := r.host(nidA).Stats()
		epoch := other.reaches(c, bulk)
		l := r.script(nidB).dial(a)
		l.offer(a, memory)
		a.put(nidB, pattern(bulk))
		l.expect(o2ibwire.PutReq)

		r.host(nidA).RemoveDevice()
		equal(r, "the link", next(r, "LinkChanged", a.links), false)
		a.put(nidC, nil)
		for _, result := range []lnd.Result{a.received(), a.sent(), a.sent(), a.lost()} {
			r.fails(result, lnd.LocalDropped, ErrDeviceGone)
		}
		equal(r, "locked bytes", r.host(nidA).Stats().Locked, idle.Locked)
		r.must(a.ni.Deregister(memory))
		equal(r, "the epoch of another device", other.reaches(c, bulk), epoch)
	})
}

func TestAbort(t *testing.T) {
	keeps := func(a *node) {
		a.Helper()
		time.Sleep(time.Second)
		none(a.rig, "report", a.paths)
		none(a.rig, "Sent", a.sends)
		none(a.rig, "Received", a.receives)
	}
	subtest(t, "BeforePutAck", func(r *rig) {
		a, l := r.pair()
		id := a.put(nidB, a.registered(bulk, false))
		request := l.expect(o2ibwire.PutReq)
		a.ni.Abort(process(nidB), id)
		r.fails(a.sent(), lnd.Canceled)
		l.send(o2ibwire.Msg{Type: o2ibwire.PutAck, Cookie: request.Cookie, Sink: l.sink(bulk)})
		equal(r, "the status", l.expect(o2ibwire.PutDone).Status, statusProtocol)
		equal(r, "the number of writes", r.host(nidA).Stats().Writes, 0)
		keeps(a)
	})
	subtest(t, "TransferThatSoonEnds", func(r *rig) {
		a, l := r.pair()
		ack, id := l.offer(a, a.registered(bulk, false))
		a.ni.Abort(process(nidB), id)
		none(r, "Received while the peer can write", a.receives)
		l.send(putDone(ack, bulk))
		r.fails(a.received(), lnd.Canceled)
		keeps(a)
	})
	subtest(t, "QueueSurvivesTheConnection", func(r *rig) {
		a, l := r.pair()
		_, id := l.offer(a, a.registered(bulk, false))
		for range 8 {
			a.put(nidB, nil)
			r.succeeds(a.sent())
		}
		a.put(nidB, pattern(3))
		a.ni.Abort(process(nidB), id)
		r.fails(a.received(), lnd.Canceled)
		l.awaitDisconnect()
		r.same("the message", l.next().accept(nil).expect(o2ibwire.Immediate).Payload, pattern(3))
		r.succeeds(a.sent())
	})
	subtest(t, "WriteThatIsStuck", func(r *rig) {
		a, l := r.pair()
		payload := a.registered(bulk, false)
		id := a.put(nidB, payload)
		request := l.expect(o2ibwire.PutReq)
		r.host(nidA).HoldCompletions(true)
		l.send(o2ibwire.Msg{Type: o2ibwire.PutAck, Cookie: request.Cookie, Sink: l.sink(bulk)})
		l.expect(o2ibwire.PutDone)
		began := time.Now()
		a.ni.Abort(process(nidB), id)
		result := a.sent()
		payload[0]++ // the model would notice if the adapter still had it
		r.fails(result, lnd.Canceled)
		equal(r, "MayHaveArrived", result.MayHaveArrived, true)
		r.takes("the abort", began, 0, 200*time.Millisecond)
		r.fails(a.lost(), lnd.Canceled)
	})
}

func TestBusyPoll(t *testing.T) {
	fabric := verbstest.NewFabric(t)
	r := &rig{TB: t, fabric: fabric, openStack: fabric.Open}
	driver := &Driver{BusyPoll: true}
	a, b := r.openWith(driver, nidA), r.openWith(driver, nidB)
	a.reaches(b, bulk)
	b.reaches(a, 1)
	polls := func() int { return r.host(nidA).Stats().Polls + r.host(nidB).Stats().Polls }
	for deadline := time.Now().Add(patience); polls() < 1000; a.reaches(b, 1) {
		if time.Sleep(10 * time.Millisecond); time.Now().After(deadline) {
			t.Fatal("nothing spins")
		}
	}
	if messages := r.host(nidA).Stats().Sends; polls() < 30*messages {
		t.Errorf("only %d polls for %d messages", polls(), messages)
	}
}
