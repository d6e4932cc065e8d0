package rdma

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

func onNet(number uint16, nid wire.NID) wire.NID {
	return wire.NIDFromAddr(wire.MakeNet(wire.O2IB, number), nid.Addr())
}

// testTwoNetworks also runs on Soft-RoCE.
func testTwoNetworks(r *rig) {
	ours, theirs := new(Driver), new(Driver)
	a0, a1 := r.openWith(ours, nidA), r.openWith(ours, onNet(1, nidA))
	b0, b1 := r.openWith(theirs, nidB), r.openWith(theirs, onNet(1, nidB))
	b0.reaches(a0, bulk)
	b1.reaches(a1, bulk)
	equal(r, "accepts on each", [2]int{a0.counter("accepts_total"), a1.counter("accepts_total")}, [2]int{1, 1})

	_, err := r.tryOpen(ours, lnd.Config{NID: a1.nid})
	r.explains(err, lnd.ErrInUse)
	_, err = r.tryOpen(new(Driver), lnd.Config{NID: onNet(2, nidA)})
	r.explains(err, lnd.ErrInUse)

	// The address outlives the interface that claimed it, and goes with the last.
	_ = a0.ni.Close()
	b0.lost()
	b0.put(nidA, nil)
	r.fails(b0.sent(), lnd.Rejected, "FATAL")
	r.open(onNet(1, nidC)).reaches(a1, bulk)
	_ = a1.ni.Close()
	r.open(nidA)
}

func TestTwoNetworksOnOneAddress(t *testing.T) {
	subtest(t, "Listeners", testTwoNetworks)
	subtest(t, "ListenerJoinsAClient", func(r *rig) {
		d := new(Driver)
		client, err := r.tryOpen(d, lnd.Config{NID: nidA})
		r.must(err)
		server, b := r.openWith(d, onNet(1, nidA)), r.open(nidB)
		r.open(onNet(1, nidC)).reaches(server, 1)
		b.put(nidA, nil)
		r.fails(b.sent(), lnd.Rejected, "FATAL")
		client.reaches(b, 1)
	})
	subtest(t, "ListenerLacksPrivilege", func(r *rig) {
		r.host(nidA).DropPrivilege()
		d := new(Driver)
		client, err := r.tryOpen(d, lnd.Config{NID: nidA})
		r.must(err)
		_, err = r.tryOpen(d, lnd.Config{NID: onNet(1, nidA), Listen: true})
		r.explains(err, lnd.ErrPrivilege)
		_, err = r.tryOpen(new(Driver), lnd.Config{NID: nidA})
		r.explains(err, lnd.ErrInUse)
		client.reaches(r.open(nidB), 1)
	})
}

func (n *node) linkBounces() {
	n.Helper()
	equal(n.rig, "the link", next(n.rig, "LinkChanged", n.links), false)
	equal(n.rig, "the link", next(n.rig, "LinkChanged", n.links), true)
}

func TestBondFailsOver(t *testing.T) {
	for name, failOver := range map[string]func(*rig){
		"AtOnce":        func(r *rig) { r.host(nidA).FailOver(0) },
		"AfterItsEvent": func(r *rig) { r.host(nidA).FailOver(time.Second) },
		"LongAfterThePortWentDown": func(r *rig) {
			r.host(nidA).SetPort(false)
			r.host(nidA).FailOver(time.Minute)
		},
	} {
		subtest(t, name, func(r *rig) {
			// The limit holds the registrations on one adapter, and not on two.
			r.host(nidA).SetMemlock(8 << 20)
			d := new(Driver)
			a, other, b := r.openWith(d, nidA), r.openWith(d, onNet(1, nidA)), r.open(nidB)
			memory := a.registered(4<<20, false)
			a.put(nidB, memory[:bulk])
			unanswered := b.arrived()
			for i := range 2 {
				failOver(r)
				a.linkBounces()
				other.linkBounces()
				if i == 0 {
					r.fails(a.sent(), lnd.LocalDropped)
					unanswered.Drop()
				}
				synctest.Wait()
				payload := pattern(wire.MTU - i)
				b.put(nidA, payload)
				a.accept(memory)
				r.succeeds(a.received())
				r.succeeds(b.sent())
				r.same("the registered memory", memory[:len(payload)], payload)
			}
			equal(r, "bounced_bytes_total", a.counter("bounced_bytes_total"), 0)
			equal(r, "device_changes_total", a.counter("device_changes_total"), 2)
			r.open(onNet(1, nidC)).reaches(other, bulk)
			r.must(a.ni.Deregister(memory))
		})
	}
	subtest(t, "MemoryIsShortForAWhile", func(r *rig) {
		a := r.open(nidA)
		kept, freed := a.registered(1<<20, false), a.registered(1<<20, false)
		r.host(nidA).SetMemlock(2 << 20)
		r.host(nidA).FailOver(0)
		equal(r, "the link", next(r, "LinkChanged", a.links), false)
		time.Sleep(time.Minute)
		none(r, "LinkChanged", a.links)
		r.must(a.ni.Deregister(freed))
		added := a.registered(1<<20, false)
		r.host(nidA).SetMemlock(-1)
		equal(r, "the link", next(r, "LinkChanged", a.links), true)
		account := a.ni.adapter.Load().account
		equal(r, "what is registered", [3]bool{account.Find(kept) != nil, account.Find(freed) != nil, account.Find(added) != nil}, [3]bool{true, false, true})
	})
}
