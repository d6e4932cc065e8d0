package rdma

import (
	"fmt"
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

// The costs that docs/rdma.md states.
const (
	interfaceCost  = 1280 << 10
	connectionCost = 152 << 10
)

// exposureTests show where a peer can write. They also run on Soft-RoCE.
var exposureTests = map[string]func(*rig){
	"BeforeTheSink": exposed(func(e exposure) { e.refused(e.write(e.ack.Sink, -1, junk[:1])) }),
	"AfterTheSink":  exposed(func(e exposure) { e.refused(e.write(e.ack.Sink, bulk, junk[:1])) }),
	"WithTheRegionsKey": exposed(func(e exposure) {
		region := e.node.ni.adapter.Load().account.Find(e.arena)
		remote := region.Remote(e.arena)
		remote.Key = region.Key()
		e.refused(e.post(verbs.OpWrite, junk, remote))
	}),
	"AfterTheTransfer": exposed(func(e exposure) {
		equal(e.rig, "the status of a proper write", e.write(e.ack.Sink, 0, junk), verbs.Success)
		e.send(putDone(e.ack, bulk))
		e.succeeds(e.node.received())
		e.same("the sink", e.arena[bulk:2*bulk], junk)
		clear(e.arena)
		e.refused(e.write(e.ack.Sink, 0, junk))
	}),
	"AfterACancel": exposed(func(e exposure) {
		e.node.ni.Abort(process(nidB), e.receive)
		e.fails(e.node.received(), lnd.Canceled)
		e.refused(e.write(e.ack.Sink, 0, junk))
	}),
	"AfterACancelledGet": func(r *rig) {
		a, l := r.pair()
		sink := a.registered(bulk, true)
		id := a.get(nidB, sink)
		request := l.expect(o2ibwire.GetReq)
		a.ni.Abort(process(nidB), id)
		r.fails(a.sent(), lnd.Canceled)
		exposure{line: l, arena: sink}.refused(l.write(request.Sink, 0, junk))
	},
	"AfterACancelThroughABounceBuffer": func(r *rig) {
		a, l := r.pair()
		sink := make([]byte, bulk)
		ack, id := l.offer(a, sink)
		a.ni.Abort(process(nidB), id)
		r.fails(a.received(), lnd.Canceled)
		equal(r, "the status of the write", l.write(ack.Sink, 0, junk), verbs.Success)
		l.send(putDone(ack, bulk))
		ack, _ = l.offer(a, make([]byte, bulk)) // the connection lives
		exposure{line: l, arena: sink}.refused(l.write(ack.Sink, bulk, junk))
	},
	"PeerWritable": func(r *rig) {
		a, l := r.pair()
		arena := a.registered(2*bulk, true)
		ack, _ := l.offer(a, arena[:bulk])
		equal(r, "the status of a write inside the region", l.write(ack.Sink, bulk, junk), verbs.Success)
		l.send(putDone(ack, bulk))
		r.succeeds(a.received())
		r.same("the region", arena[bulk:], junk)
		clear(arena)
		exposure{line: l, arena: arena}.refused(l.write(ack.Sink, 2*bulk, junk))
	},
}

var junk = slices.Repeat([]byte{0xee}, bulk)

// An exposure is a PUT under way into the middle third of a registered arena.
type exposure struct {
	*line
	node    *node
	arena   []byte
	ack     *o2ibwire.Msg
	receive uint64
}

func exposed(test func(exposure)) func(*rig) {
	return func(r *rig) {
		var e exposure
		e.node, e.line = r.pair()
		e.arena = e.node.registered(3*bulk, false)
		e.ack, e.receive = e.offer(e.node, e.arena[bulk:2*bulk])
		test(e)
	}
}

func (e exposure) refused(status verbs.Status) {
	e.Helper()
	if status == verbs.Success {
		e.Error("the write succeeded")
	}
	e.same("the memory", e.arena, make([]byte, len(e.arena)))
}

func TestExposure(t *testing.T) {
	for name, test := range exposureTests {
		subtest(t, name, func(r *rig) {
			r.fabric.Expect(verbstest.BadRemoteAccess)
			test(r)
		})
	}
}

// Soft-RoCE has no windows, and honours a live key on any queue pair.
func TestWindowIsForOnePeer(t *testing.T) {
	onModel(t, exposed(func(e exposure) {
		e.fabric.Expect(verbstest.BadRemoteAccess)
		e.refused(e.rig.script(nidC).dial(e.node).write(e.ack.Sink, 0, junk))
	}))
}

func TestBounceBufferKeepsNoOtherPeersData(t *testing.T) {
	onModel(t, func(r *rig) {
		a, l := r.pair()
		r.open(nidC).reaches(a, bulk)
		sink := make([]byte, bulk)
		ack, _ := l.offer(a, sink)
		l.send(putDone(ack, bulk)) // without having written
		r.succeeds(a.received())
		r.same("the sink", sink, make([]byte, bulk))
	})
}

func TestRegisteredMemoryIsNotCopied(t *testing.T) {
	onModel(t, func(r *rig) {
		a, b := r.open(nidA), r.open(nidB)
		source, sink := a.registered(wire.MTU, false), b.registered(2*wire.MTU, false)[5:][:wire.MTU]
		copy(source, pattern(wire.MTU))
		tx := a.tx(wire.Put, nidB, source)
		tx.Payload = lnd.Gather([][]byte{source[9:], source[:9]})
		a.send(tx)
		b.accept(sink)
		r.succeeds(b.received())
		r.succeeds(a.sent())
		r.same("the sink", sink, slices.Concat(source[9:], source[:9]))
		equal(r, "bounced_bytes_total", a.counter("bounced_bytes_total")+b.counter("bounced_bytes_total"), 0)

		r.explains(a.ni.Register(source[4096:], false), "registered already")
		r.explains(a.ni.Deregister(source[4096:]), "not registered")
		r.must(a.ni.Deregister(source))
		a.put(nidB, source)
		b.accept(sink)
		r.succeeds(a.sent())
		equal(r, "bounced_bytes_total", a.counter("bounced_bytes_total"), wire.MTU)
	})
}

// flood has each node PUT to every other at once, from and to plain memory.
func flood(r *rig, count int, nodes ...*node) {
	r.Helper()
	payload := pattern(wire.MTU)
	sinks := make([][]byte, 0, count*len(nodes)*len(nodes))
	for _, from := range nodes {
		for _, to := range nodes {
			for i := 0; i < count && to != from; i++ {
				from.put(to.nid, payload)
			}
		}
	}
	each := count * (len(nodes) - 1)
	for range each {
		for _, n := range nodes {
			sinks = append(sinks, make([]byte, wire.MTU))
			n.accept(sinks[len(sinks)-1])
		}
	}
	for _, n := range nodes {
		for range each {
			r.succeeds(n.sent())
			r.succeeds(n.received())
		}
	}
	for _, sink := range sinks {
		r.same("a sink", sink, payload)
	}
}

func TestLockedMemory(t *testing.T) {
	const least = interfaceCost + 4*connectionCost
	for _, test := range []struct {
		limit   int
		pinning bool
	}{{least, false}, {8 << 20, false}, {least + wire.MTU, true}, {8 << 20, true}} {
		subtest(t, fmt.Sprint("Flood", test), func(r *rig) {
			limit := test.limit
			var nodes []*node
			for _, nid := range suiteNIDs {
				r.host(nid).SetMemlock(limit)
				if test.pinning {
					r.host(nid).PinWindows()
				}
				nodes = append(nodes, r.open(nid))
			}
			flood(r, 10, nodes...)
			if limit == least && nodes[0].counter("bounce_waits_total") == 0 {
				r.Error("nothing had to wait")
			}
		})
	}
	subtest(t, "TooLow", func(r *rig) {
		r.host(nidA).SetMemlock(64 << 10)
		_, err := r.tryOpen(new(Driver), lnd.Config{NID: nidA})
		r.explains(err, lnd.ErrMemoryLock, "ulimit -l")

		r.host(nidA).SetMemlock(interfaceCost)
		a := r.open(nidA)
		a.put(r.open(nidB).nid, nil)
		r.fails(a.sent(), lnd.LocalError, lnd.ErrMemoryLock, "ulimit -l")
		r.explains(a.ni.Register(make([]byte, 4096), false), lnd.ErrMemoryLock, "ulimit -l")
	})
	subtest(t, "TooLowToPinASink", func(r *rig) {
		r.host(nidA).SetMemlock(interfaceCost + connectionCost + bulk)
		r.host(nidA).PinWindows()
		a, l := r.pair()
		began := time.Now()
		l.send(l.putReq(wire.MTU))
		a.accept(make([]byte, wire.MTU))
		r.fails(a.received(), lnd.LocalError, lnd.ErrMemoryLock, "ulimit -l")
		r.takes("giving up", began, 0, 2*time.Second)
		equal(r, "the status", l.expect(o2ibwire.PutNak).Status, statusNoMemory)
		l.offer(a, make([]byte, bulk))
	})
	subtest(t, "ConnectionWaitsForAPinnedSink", func(r *rig) {
		r.host(nidA).SetMemlock(interfaceCost + connectionCost + wire.MTU)
		r.host(nidA).PinWindows()
		a, l := r.pair()
		ack, _ := l.offer(a, make([]byte, wire.MTU))
		r.open(nidC).put(nidA, nil)
		time.Sleep(memlockWait / 2)
		l.send(putDone(ack, wire.MTU))
		a.arrived().Drop()
	})
	subtest(t, "BounceBuffersYield", func(r *rig) {
		a, l := r.pair()
		var acks []*o2ibwire.Msg
		for range 5 {
			ack, _ := l.offer(a, make([]byte, wire.MTU))
			acks = append(acks, ack)
		}
		for _, ack := range acks {
			l.send(putDone(ack, wire.MTU))
			r.succeeds(a.received())
		}
		r.host(nidA).SetMemlock(r.host(nidA).Stats().Locked)
		r.open(nidC).reaches(a, wire.MTU)
		a.registered(3<<20, false)
	})
	subtest(t, "StalledPeerLeavesSome", func(r *rig) {
		r.host(nidA).SetMemlock(8 << 20)
		a, l := r.pair()
		c := r.open(nidC)
		c.reaches(a, 1)
		for range 8 {
			l.send(l.putReq(wire.MTU))
			a.accept(make([]byte, wire.MTU))
		}
		synctest.Wait()
		began := time.Now()
		c.reaches(a, wire.MTU)
		r.takes("another peer's transfer", began, 0, time.Second)
	})
	subtest(t, "AbortWhileWaiting", func(r *rig) {
		r.host(nidA).SetMemlock(interfaceCost + connectionCost)
		a, l := r.pair()
		l.offer(a, make([]byte, wire.MTU))
		l.send(l.putReq(bulk))
		id := a.accept(make([]byte, bulk))
		none(r, "message", l.inbox)
		a.get(nidB, make([]byte, bulk))
		l.expect(o2ibwire.Immediate) // in place of a GET_REQ, which would wait too
		a.ni.Abort(process(nidB), id)
		r.fails(a.received(), lnd.Canceled)
		equal(r, "the status", l.expect(o2ibwire.PutNak).Status, 0)
	})
}

func TestRegisteredBytes(t *testing.T) {
	onModel(t, func(r *rig) {
		a := r.open(nidA)
		equal(r, "the cost of an interface", a.counter("registered_bytes"), interfaceCost)
		const peers = 20
		var lines []*line
		for i := range peers {
			lines = append(lines, r.script(wire.MustParseNID(fmt.Sprintf("10.0.1.%d@o2ib", i))).dial(a))
		}
		const connected = interfaceCost + peers*connectionCost
		equal(r, "the cost with connections", a.counter("registered_bytes"), connected)

		sink := make([]byte, wire.MTU)
		for _, l := range lines {
			for range kernelDepth {
				l.send(l.putReq(wire.MTU))
				a.accept(sink)
			}
		}
		synctest.Wait()
		equal(r, "the cost under load", a.counter("registered_bytes"), connected+63<<20)
		equal(r, "what the adapter has", r.host(nidA).Stats().Locked, a.counter("registered_bytes"))

		for _, l := range lines {
			_ = l.id.Close()
		}
		time.Sleep(time.Minute)
		equal(r, "the cost afterwards", a.counter("registered_bytes"), interfaceCost)
	})
}
