package rdma

import (
	"bytes"
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

// blockReader makes a's handler wait in Arrived, for a message from b, until release.
func blockReader(a, b *node) (release func()) {
	gate := make(chan struct{})
	a.answerWith(func(rx lnd.Rx) {
		<-gate
		a.arrivals <- rx
	})
	b.put(a.nid, nil)
	a.succeeds(b.sent())
	time.Sleep(time.Second) // The watchdog comes to rest.
	return func() { close(gate) }
}

func TestBlockedHandler(t *testing.T) {
	subtest(t, "HoldsUpOnlyArrivals", func(r *rig) {
		a, b := r.open(nidA), r.open(nidB)
		release := blockReader(a, b)
		for size := 1; size <= 5; size++ {
			b.put(nidA, pattern(size))
			r.succeeds(b.sent())
		}
		began := time.Now()
		for range 3 * kernelDepth {
			a.reaches(b, 1)
			a.reaches(b, wire.MTU)
		}
		r.takes("sending", began, 0, 2*tickTime)
		equal(r, "blocked_handlers_total", a.counter("blocked_handlers_total"), 1)
		none(r, "arrival", a.arrivals)

		release()
		for size := range 6 {
			rx := a.arrived()
			equal(r, "the next arrival's size", int(rx.Header().PayloadLength), size)
			rx.Drop()
		}
		b.reaches(a, bulk)
	})
	subtest(t, "Abort", func(r *rig) {
		a, b := r.open(nidA), r.open(nidB)
		defer blockReader(a, b)()
		a.ni.Abort(process(nidB), a.put(nidB, pattern(bulk)))
		r.fails(a.sent(), lnd.Canceled)
	})
	subtest(t, "PeerGoes", func(r *rig) {
		a, b := r.open(nidA), r.open(nidB)
		defer blockReader(a, b)()
		_ = b.ni.Close()
		r.fails(a.lost(), lnd.RemoteDropped)
		equal(r, "connections", a.counter("connections"), 0)
	})
	subtest(t, "PayloadOutlivesItsConnection", func(r *rig) {
		a, b := r.open(nidA), r.open(nidB)
		gate, asked, read := make(chan struct{}), make(chan struct{}, 2), make(chan []byte, 2)
		a.answerWith(func(rx lnd.Rx) {
			payload, _ := rx.(lnd.BufferedRx).Payload()
			asked <- struct{}{}
			<-gate
			read <- bytes.Clone(payload)
			rx.Drop()
		})
		for range 2 {
			b.put(nidA, pattern(100))
			r.succeeds(b.sent())
		}
		<-asked // A send completes before its arrival is handled.
		_ = b.ni.Close()
		a.lost()
		close(gate)
		r.same("the payload", <-read, pattern(100))
		r.same("a payload asked for after the end", <-read, nil)
	})
	subtest(t, "BondFailsOver", func(r *rig) {
		a, b := r.open(nidA), r.open(nidB)
		defer blockReader(a, b)()
		r.host(nidA).FailOver(0)
		a.linkBounces()
		a.reaches(b, bulk)
	})
	subtest(t, "EndsItsGoroutine", func(r *rig) {
		a, b := r.open(nidA), r.open(nidB)
		a.answerWith(func(rx lnd.Rx) {
			a.arrivals <- rx
			runtime.Goexit()
		})
		for size := range 3 * kernelDepth {
			b.put(nidA, pattern(size))
		}
		for size := range 3 * kernelDepth {
			rx := a.arrived()
			equal(r, "the next arrival's size", int(rx.Header().PayloadLength), size)
			rx.Drop()
		}
		a.reaches(b, bulk)
	})
	subtest(t, "InARefusal", func(r *rig) {
		a, gate := r.open(nidA), make(chan struct{})
		defer close(gate)
		a.onSent.Store(new(func(tx *lnd.Tx) {
			if tx.Peer.NID == nidB {
				<-gate
			}
		}))
		for _, to := range []wire.NID{nidB, nidC} {
			r.host(to)
			a.put(to, nil)
			synctest.Wait()
		}
		r.fails(a.sent(), lnd.ConnectError)
	})
	subtest(t, "InSent", func(r *rig) {
		a, b := r.open(nidA), r.open(nidB)
		gate := make(chan struct{})
		first := a.put(nidB, pattern(bulk))
		a.onSent.Store(new(func(tx *lnd.Tx) {
			if tx.ID == first {
				<-gate
			}
		}))
		a.put(nidB, pattern(bulk))
		synctest.Wait()
		_ = b.ni.Close()
		r.fails(a.sent(), lnd.RemoteDropped)
		time.Sleep(time.Second)
		none(r, "report before the last Sent", a.paths)
		close(gate)
		a.lost()
	})
}
