package rdma

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lnetgo/lnetgo/internal/o2ibwire"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

func TestBadConnReq(t *testing.T) {
	const bad = "refused_bad_request_total"
	for name, test := range map[string]struct {
		change  func(*o2ibwire.Msg)
		corrupt int // the offset of a byte to change, if change is nil
		why     o2ibwire.Reason
		counter string
	}{
		"Magic":       {nil, 0, o2ibwire.RejectFatal, bad},
		"Version":     {nil, 5, o2ibwire.RejectFatal, bad},
		"Length":      {nil, 9, o2ibwire.RejectFatal, bad},
		"Checksum":    {nil, 12, o2ibwire.RejectFatal, bad},
		"OldVersion":  {func(m *o2ibwire.Msg) { m.Version = o2ibwire.Version1 }, 0, o2ibwire.RejectFatal, bad},
		"Type":        {func(m *o2ibwire.Msg) { m.Type = o2ibwire.ConnAck }, 0, o2ibwire.RejectFatal, bad},
		"Destination": {func(m *o2ibwire.Msg) { m.Dst.NID = nidC }, 0, o2ibwire.RejectFatal, bad},
		"OtherNet":    {func(m *o2ibwire.Msg) { m.Src.NID = wire.MustParseNID("10.0.0.2@tcp") }, 0, o2ibwire.RejectFatal, bad},
		"DepthOfOne":  {func(m *o2ibwire.Msg) { m.Params.QueueDepth = 1 }, 0, o2ibwire.RejectFatal, bad},
		"MessageSize": {func(m *o2ibwire.Msg) { m.Params.MaxMsgSize++ }, 0, o2ibwire.RejectFatal, bad},
		"Fragments":   {func(m *o2ibwire.Msg) { m.Params.MaxFrags++ }, 0, o2ibwire.RejectFragments, bad},
		"Impostor":    {func(m *o2ibwire.Msg) { m.Src.NID = nidC }, 0, o2ibwire.RejectFatal, "refused_address_mismatch_total"},
		"Stale":       {func(m *o2ibwire.Msg) { m.Dst.Stamp = 5 }, 0, o2ibwire.RejectStale, ""},
	} {
		subtest(t, name, func(r *rig) {
			a, b, c := r.open(nidA), r.script(nidB), r.open(nidC)
			epoch := a.reaches(c, 1)
			m := b.connReq(nidA)
			if test.change != nil {
				test.change(m)
			}
			request := b.encode(m)
			if test.change == nil {
				request[test.corrupt] ^= 1
			}
			_, _, reject := b.ask(nidA, request)
			if reject == nil {
				r.Fatal("it was accepted")
			}
			equal(r, "the reason", reject.Why, test.why)
			equal(r, "the version", reject.Version, o2ibwire.Version)
			if test.why == o2ibwire.RejectStale || test.why == o2ibwire.RejectFragments {
				equal(r, "the incarnation, which the retry echoes", reject.Incarnation, a.ni.local.Stamp)
				equal(r, "the fragments offered", reject.Params.MaxFrags, 257)
			}
			if test.counter != "" {
				equal(r, test.counter, a.counter(test.counter), 1)
			}
			equal(r, "a bystander's epoch", a.reaches(c, 1), epoch)
		})
	}
}

func TestConnAck(t *testing.T) {
	for _, test := range []struct{ setting, asked int }{{0, 8}, {0, 16}, {0, 80}, {0, 128}, {0, 255}, {64, 48}, {64, 64}, {0, 2}} {
		subtest(t, fmt.Sprint(test), func(r *rig) {
			a, b := r.openWith(&Driver{QueueDepth: test.setting}, nidA), r.script(nidB)
			m := b.connReq(nidA)
			m.Params.QueueDepth, m.Params.MaxFrags, m.Dst.Stamp, m.BigEndian = uint16(test.asked), 256, a.ni.local.Stamp, true
			_, ack, _ := b.ask(nidA, b.encode(m))
			equal(r, "the parameters", ack.Params, o2ibwire.ConnParams{QueueDepth: uint16(test.asked), MaxFrags: 256, MaxMsgSize: 4096})
			equal(r, "the destination", ack.Dst, b.local)
			equal(r, "the source", ack.Src, a.ni.local)
		})
	}
}

func TestForbiddenDepthIsRejectedWithOneThatIsGranted(t *testing.T) {
	for name, test := range map[string]struct {
		driver         *Driver
		memlock        int
		asked, offered int
		counter        string
	}{
		"Setting":            {&Driver{QueueDepth: 8}, 0, 128, 8, "refused_queue_depth_total"},
		"Protocol":           {&Driver{}, 0, 4000, 255, "refused_queue_depth_total"},
		"MaxRegisteredBytes": {&Driver{MaxRegisteredBytes: 2 << 20}, 0, 100, 25, "refused_memory_total"},
		"Memlock":            {&Driver{}, interfaceCost + connectionCost, 100, 8, "refused_memory_total"},
	} {
		subtest(t, name, func(r *rig) {
			if test.memlock > 0 {
				r.host(nidA).SetMemlock(test.memlock)
			}
			a, b := r.openWith(test.driver, nidA), r.script(nidB)
			m := b.connReq(nidA)
			m.Params.QueueDepth = uint16(test.asked)
			_, ack, reject := b.ask(nidA, b.encode(m))
			if reject == nil {
				r.Fatalf("a request for depth %d got a CONNACK with %d", test.asked, ack.Params.QueueDepth)
			}
			equal(r, "the reason", reject.Why, o2ibwire.RejectQueueDepth)
			equal(r, "the depth offered", int(reject.Params.QueueDepth), test.offered)
			equal(r, test.counter, a.counter(test.counter), 1)

			m.Params.QueueDepth, m.Dst.Stamp = reject.Params.QueueDepth, reject.Incarnation
			if _, ack, reject = b.ask(nidA, b.encode(m)); reject != nil {
				r.Fatalf("the depth offered was rejected: %+v", reject)
			}
			equal(r, "the depth granted", int(ack.Params.QueueDepth), test.offered)
		})
	}
}

func TestWhoMayConnect(t *testing.T) {
	onModel(t, func(r *rig) {
		a, err := r.tryOpen(&Driver{AllowNAT: true}, lnd.Config{NID: nidA, Listen: true, Allow: wire.MustParseNIDList("10.0.0.3@o2ib")})
		r.must(err)
		b := r.script(nidB)
		_, _, reject := b.ask(nidA, b.encode(b.connReq(nidA)))
		equal(r, "the reject", *reject, o2ibwire.Reject{Version: o2ibwire.Version, Why: o2ibwire.RejectFatal, Params: o2ibwire.ConnParams{MaxMsgSize: 4096}})
		equal(r, "refused_not_allowed_total", a.counter("refused_not_allowed_total"), 1)

		b.local.NID = nidC
		l := b.dial(a)
		l.send(l.immediate(nil))
		equal(r, "the sender", a.arrived().From().NID, nidC)
	})
}

func TestPeerRestarts(t *testing.T) {
	onModel(t, func(r *rig) {
		a, old := r.pair()
		twin := old.dial(a)
		a.put(nidB, pattern(5000))
		synctest.Wait()
		none(r, "report", a.paths)

		old.local.Stamp++
		fresh := old.dial(a)
		old.awaitDisconnect()
		twin.awaitDisconnect()
		failure := a.sent()
		r.fails(failure, lnd.RemoteDropped, "restarted")
		equal(r, "the lost epoch", a.lost().Epoch, failure.Epoch)
		a.put(nidB, nil)
		fresh.expect(o2ibwire.Immediate)
		equal(r, "a later epoch", r.succeeds(a.sent()).Epoch > failure.Epoch, true)
		none(r, "report", a.paths)
	})
}

func TestLimits(t *testing.T) {
	refused := func(s *script, to *node, counter string) {
		s.Helper()
		_, _, reject := s.ask(to.nid, s.encode(s.connReq(to.nid)))
		if reject == nil || reject.Why != o2ibwire.RejectNoResources {
			s.Fatalf("the answer is %+v, want NO_RESOURCES", reject)
		}
		equal(s.rig, counter, to.counter(counter), 1)
	}
	subtest(t, "MaxConns", func(r *rig) {
		a, b, c := r.openWith(&Driver{MaxConns: 1}, nidA), r.script(nidB), r.script(nidC)
		l := b.dial(a)
		refused(c, a, "refused_max_conns_total")
		a.put(nidC, nil)
		r.fails(a.sent(), lnd.LocalError, lnd.ErrLimit, "MaxConns")
		a.put(nidB, nil)
		r.succeeds(a.sent())
		_ = l.id.Close()
		a.lost()
		c.dial(a)
	})
	subtest(t, "MaxConnsPerAddress", func(r *rig) {
		a, b := r.openWith(&Driver{MaxConnsPerAddress: 2}, nidA), r.script(nidB)
		b.dial(a)
		b.dial(a)
		refused(b, a, "refused_max_conns_per_address_total")
		r.open(nidC).reaches(a, 1)
	})
	subtest(t, "MaxRegisteredBytes", func(r *rig) {
		a, b := r.openWith(&Driver{MaxRegisteredBytes: 1500 << 10}, nidA), r.open(nidB)
		b.reaches(a, wire.MTU)
		refused(r.script(nidC), a, "refused_memory_total")
		r.explains(a.ni.Register(make([]byte, 1<<20), false), lnd.ErrLimit, "MaxRegisteredBytes")
		equal(r, "the refusals", a.counter("refused_memory_total"), 2)
		a.reaches(b, wire.MTU)
	})
	subtest(t, "ThousandsOfStalledHandshakes", func(r *rig) {
		a, c := r.open(nidA), r.open(nidC)
		var most int
		for i := range 40 {
			s := r.script(wire.MustParseNID(fmt.Sprintf("10.0.1.%d@o2ib", i)))
			r.host(s.local.NID).StallHandshakes()
			for range 50 {
				s.stall(nidA)
			}
			time.Sleep(handshakeGrace / 10)
			most = max(most, a.counter("registered_bytes"))
		}
		equal(r, "the most that was registered", most, interfaceCost+128*connectionCost)
		time.Sleep(handshakeGrace)
		c.reaches(a, 1)
	})
	subtest(t, "MaxHandshakes", func(r *rig) {
		a, b, c := r.openWith(&Driver{MaxHandshakes: 2}, nidA), r.script(nidB), r.open(nidC)
		r.host(nidB).StallHandshakes()
		for range 2 {
			b.stall(nidA)
		}
		synctest.Wait()
		equal(r, "handshakes", a.counter("handshakes"), 2)
		refused(b, a, "refused_max_handshakes_total")

		time.Sleep(handshakeGrace)
		c.reaches(a, 1)
		time.Sleep(lnd.DefaultTimeout)
		equal(r, "handshakes", a.counter("handshakes"), 0)
		equal(r, "connections", a.counter("connections"), 1)
	})
}
