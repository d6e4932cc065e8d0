package rdma

import (
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// TestKernelPeer checks what a node never shows a kernel by default, or hides.
// The node's own tests against kernels are in test/interop.
func TestKernelPeer(t *testing.T) {
	vmtest.EachRelease(t, func(t *testing.T, release vmtest.Release) {
		if vmtest.Name() != "" {
			talkToKernel(onDevices(t))
			return
		}
		lab := nstest.New(t)
		fabric := lab.Switch(t)
		boot := func(name, address string) *vmtest.Guest {
			g := vmtest.Boot(t, lab, name)
			g.Plug(t, fabric, address)
			g.SoftRoCE(t, "eth0")
			return g
		}
		kernel := boot("kernel", "10.0.0.2/24").LoadLNet(t, release, nil)
		kernel.AddNet(t, "o2ib", "eth0")
		boot("us", "10.0.0.1/24").StartThisTest(t).Succeed(t)
		kernel.CheckLog(t, "queue depth too large")
	})
}

func talkToKernel(r *rig) {
	a := r.openWith(&Driver{QueueDepth: 32, ConnsPerPeer: 2, Keepalive: 100 * time.Millisecond}, nidA)
	onPingPortal := func(kind wire.MsgType, data []byte) *lnd.Tx {
		tx := a.tx(kind, nidB, data)
		tx.Header.Portal, tx.Header.MatchBits = wire.PingPortal, wire.PingMatchBits
		return tx
	}
	ping := func() uint64 {
		sink := make([]byte, bulk)
		tx := onPingPortal(wire.Get, sink)
		tx.Sink = lnd.Buffer{}
		a.send(tx)
		epoch := r.succeeds(a.sent()).Epoch
		a.accept(sink)
		r.succeeds(a.received())
		info, err := wire.ParsePingInfo(sink)
		r.must(err)
		equal(r, "the kernel's PID", info.PID, wire.LustrePID)
		return epoch
	}
	epoch := ping()
	equal(r, "queue_depth", a.counter("queue_depth"), kernelDepth)

	// The kernel reports the length of a short direct reply, and drops its bytes.
	a.send(onPingPortal(wire.Get, make([]byte, bulk)))
	r.fails(a.sent(), lnd.Unexpected, ErrShortReply)
	unmatched := onPingPortal(wire.Get, make([]byte, bulk))
	unmatched.Header.Portal = 9
	a.send(unmatched)
	r.fails(a.sent(), lnd.NoMatch)
	unwanted := a.tx(wire.Put, nidB, make([]byte, bulk))
	unwanted.Header.Portal = 9
	a.send(unwanted)
	r.succeeds(a.sent())

	// A push goes by RDMA write if it is padded, and the kernel takes its start.
	push, err := (&wire.PingInfo{PID: wire.LustrePID, Features: 0x0e, NIs: []wire.PingNI{{NID: nidA, Status: wire.StatusUp}}}).AppendBinary(nil)
	r.must(err)
	a.send(onPingPortal(wire.Put, append(push, make([]byte, bulk)...)))
	r.succeeds(a.sent())
	ack := a.arrived()
	equal(r, "the answer to the push", ack.Header().Type, wire.Ack)
	equal(r, "the bytes that were stored", ack.Header().Length, 272)
	ack.Drop()

	for range 5 {
		a.ni.Nudge(process(nidB))
		time.Sleep(200 * time.Millisecond)
	}
	for range 40 { // more than the credits
		equal(r, "the epoch after nudges and keepalives", ping(), epoch)
	}

	other, err := r.tryOpen(new(Driver), lnd.Config{NID: nidA})
	r.explains(err, lnd.ErrInUse)
	equal(r, "the second node", other, nil)
	_ = a.ni.Close()
	getShortReply(r)
}

// getShortReply checks that a whole node gets all of a reply that leaves most of
// its sink empty.
func getShortReply(r *rig) {
	node, err := transport.New(r.Context(), transport.Config{Interfaces: []transport.Interface{{NID: nidA, Driver: new(Driver)}}})
	r.must(err)
	defer node.Close()
	memory, err := node.Alloc(wire.MTU)
	r.must(err)
	for _, sink := range [][]byte{make([]byte, bulk), memory.Bytes()} {
		length, err := node.Get(r.Context(), transport.Request{
			Target: process(nidB), Portal: wire.PingPortal, MatchBits: wire.PingMatchBits, Data: sink, Timeout: patience,
		})
		r.must(err)
		info, err := wire.ParsePingInfo(sink[:length])
		r.must(err)
		equal(r, "the kernel's last NID", info.NIs[len(info.NIs)-1].NID, nidB)
	}
	r.must(memory.Free())
}
