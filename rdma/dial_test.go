package rdma

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lnetgo/lnetgo/internal/o2ibwire"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
	"github.com/lnetgo/lnetgo/rdma/internal/verbstest"
	"github.com/lnetgo/lnetgo/wire"
)

func TestConnReqIsAKernels(t *testing.T) {
	onModel(t, func(r *rig) {
		a, b := r.openWith(&Driver{TOS: 96}, nidA), r.script(nidB)
		a.put(nidB, nil)
		l := b.next()
		equal(r, "the parameters", l.request.Params, o2ibwire.ConnParams{QueueDepth: 8, MaxFrags: 257, MaxMsgSize: 4096})
		equal(r, "the destination", l.request.Dst, o2ibwire.Endpoint{NID: nidB})
		equal(r, "the source", l.id.RemoteAddr().String(), "10.0.0.1:1023")
		equal(r, "the type of service", r.host(nidA).Stats().LastRoute.TOS, 96)

		_ = a.ni.Close()
		time.Sleep(time.Microsecond)
		r.open(nidA).put(nidB, nil)
		if first, second := l.request.Src.Stamp, b.next().request.Src.Stamp; first == 0 || first == second {
			r.Errorf("two starts have the incarnations %d and %d", first, second)
		}
	})
}

func TestRejectsThatAreRetried(t *testing.T) {
	for name, test := range map[string]struct {
		reject o2ibwire.Reject
		want   o2ibwire.ConnParams
	}{
		"Stale":      {o2ibwire.Reject{Why: o2ibwire.RejectStale}, connParams(32)},
		"Race":       {o2ibwire.Reject{Why: o2ibwire.RejectConnRace}, connParams(32)},
		"QueueDepth": {o2ibwire.Reject{Why: o2ibwire.RejectQueueDepth, Params: connParams(8), BigEndian: true}, connParams(8)},
		"Fragments": {
			o2ibwire.Reject{Why: o2ibwire.RejectFragments, Params: o2ibwire.ConnParams{MaxFrags: 256}},
			o2ibwire.ConnParams{QueueDepth: 32, MaxFrags: 256, MaxMsgSize: 4096},
		},
	} {
		subtest(t, name, func(r *rig) {
			a, b := r.openWith(&Driver{QueueDepth: 32}, nidA), r.script(nidB)
			a.put(nidB, nil)
			test.reject.Incarnation = kernelStamp
			b.next().reject(test.reject)
			l := b.next()
			equal(r, "the second request", l.request.Params, test.want)
			equal(r, "its dststamp", l.request.Dst.Stamp, kernelStamp)
			l.accept(nil).expect(o2ibwire.Immediate)
			r.succeeds(a.sent())
			equal(r, "queue_depth", a.counter("queue_depth"), int(test.want.QueueDepth))
			equal(r, "queue_depth_lowered_total > 0", a.counter("queue_depth_lowered_total") > 0, name == "QueueDepth")
		})
	}
	subtest(t, "StaleQueuePair", func(r *rig) {
		a, b := r.open(nidA), r.script(nidB)
		a.put(nidB, nil)
		r.must(b.next().id.(interface{ RejectAs(int, []byte) error }).RejectAs(verbs.ReasonStale, nil))
		b.next().accept(nil)
		r.succeeds(a.sent())
	})
	subtest(t, "RaceThatThePeerWins", func(r *rig) {
		a, b := r.open(nidA), r.script(nidB)
		a.put(nidB, nil)
		ours := b.next()
		b.dial(a).expect(o2ibwire.Immediate)
		ours.reject(o2ibwire.Reject{Why: o2ibwire.RejectConnRace})
		time.Sleep(time.Minute)
		r.succeeds(a.sent())
		equal(r, "the number of requests", r.host(nidA).Stats().Requests, 1)
		none(r, "report", a.paths)
	})
	subtest(t, "ForEver", func(r *rig) {
		a, b := r.open(nidA), r.script(nidB)
		go func() {
			for id, _, err := b.listener.Next(); err == nil; id, _, err = b.listener.Next() {
				_ = id.Reject((&o2ibwire.Reject{Why: o2ibwire.RejectStale}).Bytes())
				_ = id.Close()
			}
		}()
		a.put(nidB, nil)
		r.fails(a.sent(), lnd.Rejected, "CONN_STALE")
		if requests := r.host(nidA).Stats().Requests; requests > 60 {
			r.Errorf("%d requests in 50 seconds", requests)
		}
	})
}

func TestRejectsThatAreFinal(t *testing.T) {
	for name, test := range map[string]struct {
		reject       o2ibwire.Reject
		reason, says string
	}{
		"Fatal":           {o2ibwire.Reject{Why: o2ibwire.RejectFatal}, "FATAL", "network number"},
		"NoResources":     {o2ibwire.Reject{Why: o2ibwire.RejectNoResources}, "NO_RESOURCES", "limit"},
		"Early":           {o2ibwire.Reject{Why: o2ibwire.RejectEarly}, "EARLY", "still starting"},
		"OldVersion":      {o2ibwire.Reject{Why: o2ibwire.RejectIncompatible, Version: 0x11}, "CONN_UNCOMPAT", "0x11"},
		"DepthOfOne":      {o2ibwire.Reject{Why: o2ibwire.RejectQueueDepth, Params: connParams(1)}, "MSG_QUEUE_SIZE", "peer_credits"},
		"DepthNoLower":    {o2ibwire.Reject{Why: o2ibwire.RejectQueueDepth, Params: connParams(8)}, "MSG_QUEUE_SIZE", "peer_credits"},
		"FragsNoLower":    {o2ibwire.Reject{Why: o2ibwire.RejectFragments, Params: connParams(8)}, "RDMA_FRAGS", "refused"},
		"ReasonOfItsOwn":  {o2ibwire.Reject{Why: 77}, "Reason(77)", "refused"},
		"ServiceIDUnused": {o2ibwire.Reject{Why: o2ibwire.RejectServiceID}, "INVALID_SRV_ID", "refused"},
	} {
		subtest(t, name, func(r *rig) {
			a, b := r.open(nidA), r.script(nidB)
			a.put(nidB, nil)
			b.next().reject(test.reject)
			result := a.sent()
			r.fails(result, lnd.Rejected, "handshake: 10.0.0.2@o2ib", test.says)
			e, _ := errors.AsType[*RejectError](result.Err)
			equal(r, "the error", *e, RejectError{Peer: nidB, Reason: test.reason, QueueDepth: int(test.reject.Params.QueueDepth)})
			equal(r, "the number of requests", r.host(nidA).Stats().Requests, 1)
		})
	}
	subtest(t, "NotLNet", func(r *rig) {
		a, b := r.open(nidA), r.script(nidB)
		a.put(nidB, nil)
		r.must(b.next().id.Reject([]byte("go away")))
		r.fails(a.sent(), lnd.Rejected, "not in o2iblnd's words", "port 987")
	})
	subtest(t, "ListenerAtAnotherAddress", func(r *rig) {
		a, b := r.open(nidA), r.script(nidB)
		a.put(nidB, nil)
		r.must(b.next().id.Reject(nil))
		r.fails(a.sent(), lnd.ConnectError, ErrNoListener)
	})
}

func TestBadConnAck(t *testing.T) {
	for name, change := range map[string]func(*o2ibwire.Msg){
		"Type":        func(m *o2ibwire.Msg) { m.Type = o2ibwire.Noop },
		"Version":     func(m *o2ibwire.Msg) { m.Version = o2ibwire.Version1 },
		"Source":      func(m *o2ibwire.Msg) { m.Src.NID = nidC },
		"Destination": func(m *o2ibwire.Msg) { m.Dst.NID = nidC },
		"Stamp":       func(m *o2ibwire.Msg) { m.Dst.Stamp++ },
		"Deeper":      func(m *o2ibwire.Msg) { m.Params.QueueDepth++ },
		"DepthOfOne":  func(m *o2ibwire.Msg) { m.Params.QueueDepth = 1 },
		"Fragments":   func(m *o2ibwire.Msg) { m.Params.MaxFrags++ },
		"MessageSize": func(m *o2ibwire.Msg) { m.Params.MaxMsgSize++ },
	} {
		subtest(t, name, func(r *rig) {
			a, b := r.open(nidA), r.script(nidB)
			a.put(nidB, nil)
			// A reject of an established connection would crash Lustre 2.15.
			b.next().accept(change).awaitDisconnect()
			r.fails(a.sent(), lnd.Rejected, ErrProtocol, "handshake: ")
			equal(r, "connections", a.counter("connections"), 0)
		})
	}
}

func TestDepthComesFromConnAck(t *testing.T) {
	onModel(t, func(r *rig) {
		a, b := r.open(nidA), r.script(nidB)
		for range 8 {
			a.put(nidB, nil)
		}
		l := b.next().accept(func(m *o2ibwire.Msg) { m.Params.QueueDepth = 3 })
		synctest.Wait()
		equal(r, "the number of messages sent", len(l.inbox), 3)
	})
}

func TestPeerFailures(t *testing.T) {
	for name, test := range map[string]struct {
		to      string
		timeout time.Duration
		status  lnd.Status
		cause   any
	}{
		"NoSuchHost":  {"10.0.0.99@o2ib", 0, lnd.AddressError, "route: 10.0.0.99@o2ib: address resolution failed"},
		"NotO2IB":     {"10.0.0.2@tcp", 0, lnd.AddressError, "not on an o2ib network"},
		"IPv6":        {"fd00::2@o2ib", 0, lnd.AddressError, "not an IPv4 NID"},
		"Wildcard":    {"0.0.0.0@o2ib", 0, lnd.AddressError, "one interface"},
		"NoRoute":     {"10.9.0.1@o2ib", 0, lnd.Unreachable, "has a route"},
		"CutOff":      {"10.0.0.4@o2ib", 2 * verbstest.UnreachableTime, lnd.Unreachable, "4791"},
		"TimedOut":    {"10.0.0.4@o2ib", 0, lnd.ConnectError, "connect: no answer from 10.0.0.4@o2ib in 50s"},
		"NoListener":  {"10.0.0.3@o2ib", 0, lnd.ConnectError, ErrNoListener},
		"WrongNumber": {"10.0.0.2@o2ib1", 0, lnd.Rejected, "network number"},
	} {
		subtest(t, name, func(r *rig) {
			a, err := r.tryOpen(new(Driver), lnd.Config{NID: nidA, Timeout: test.timeout})
			r.must(err)
			r.open(nidB)
			r.host(nidC)
			r.host(wire.MustParseNID("10.0.0.4@o2ib")).SetCut(true)
			tx := a.tx(wire.Put, nidB, nil)
			tx.Peer.NID = wire.MustParseNID(test.to)
			a.send(tx)
			result := a.sent()
			r.fails(result, test.status, test.cause)
			equal(r, "MayHaveArrived", result.MayHaveArrived, false)
		})
	}
}

func TestDialIsAbortedOrGivenUp(t *testing.T) {
	onModel(t, func(r *rig) {
		a, b := r.open(nidA), r.open(nidB)
		r.host(nidB).SetCut(true)
		first := a.put(nidB, nil)
		a.put(nidB, nil)
		equal(r, "the path", a.path().state, lnd.Silent)
		a.ni.Abort(process(nidB), first)
		r.fails(a.sent(), lnd.Canceled, "connect: ")
		a.ni.Disconnect(process(nidB))
		r.fails(a.sent(), lnd.ConnectError)
		none(r, "report", a.paths)

		r.host(nidB).SetCut(false)
		a.reaches(b, 1)
		equal(r, "the path", a.path().state, lnd.Responsive)
	})
}

func TestUnprivilegedDial(t *testing.T) {
	onModel(t, func(r *rig) {
		r.host(nidA).DropPrivilege()
		_, err := r.tryOpen(new(Driver), lnd.Config{NID: nidA, Listen: true})
		r.explains(err, lnd.ErrPrivilege, "CAP_NET_BIND_SERVICE")
		a, err := r.tryOpen(new(Driver), lnd.Config{NID: nidA})
		r.must(err)
		b, strict := r.open(nidB), r.openWith(&Driver{RequirePrivilegedPort: true}, nidC)
		a.reaches(b, 1)
		b.reaches(strict, 1)
		a.put(nidC, nil)
		r.fails(a.sent(), lnd.Rejected, lnd.ErrPrivilege, "CAP_NET_BIND_SERVICE")
		equal(r, "refused_unprivileged_total", strict.counter("refused_unprivileged_total"), 1)

		// This FATAL has two possible causes, so privilege is only a guess.
		a.put(wire.MustParseNID("10.0.0.2@o2ib1"), nil)
		result := a.sent()
		r.fails(result, lnd.Rejected, "network number", "CAP_NET_BIND_SERVICE")
		equal(r, "is ErrPrivilege", errors.Is(result.Err, lnd.ErrPrivilege), false)
	})
}

func TestConnsPerPeer(t *testing.T) {
	onModel(t, func(r *rig) {
		a, b := r.openWith(&Driver{ConnsPerPeer: 3}, nidA), r.script(nidB)
		a.put(nidB, nil)
		lines := []*line{b.next().accept(nil), b.next().accept(nil), b.next().accept(nil)}
		lines[0].expect(o2ibwire.Immediate)
		epoch := r.succeeds(a.sent()).Epoch
		synctest.Wait()
		for range 6 {
			a.put(nidB, nil)
			r.succeeds(a.sent())
		}
		synctest.Wait()
		for i, l := range lines {
			equal(r, "a connection's share", len(l.inbox), 2)
			equal(r, "its vector", r.host(nidA).Stats().Vectors[i], i)
		}

		// The loss of one ends the epoch, and the others carry on in the next.
		_ = lines[1].id.Close()
		equal(r, "the lost epoch", a.lost().Epoch, epoch)
		for range 4 {
			a.put(nidB, nil)
			equal(r, "a later epoch", r.succeeds(a.sent()).Epoch > epoch, true)
		}
		equal(r, "the number of requests", r.host(nidA).Stats().Requests, 3)
		none(r, "report", a.paths)
	})
}

func TestBackoff(t *testing.T) {
	onModel(t, func(r *rig) {
		a := r.open(nidA)
		r.host(nidB)
		for began := time.Now(); time.Since(began) < time.Minute; {
			a.put(nidB, nil)
			r.fails(a.sent(), lnd.ConnectError, ErrNoListener)
		}
		if requests := r.host(nidA).Stats().Requests; requests > 70 {
			r.Errorf("%d requests in a minute", requests)
		}

		b, began := r.open(nidB), time.Now()
		probe := a.tx(wire.Put, nidB, nil)
		probe.Probe = true
		a.send(probe)
		b.arrived().Drop()
		equal(r, "the probe's delay", time.Since(began), 0)
	})
}
