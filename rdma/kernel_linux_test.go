package rdma

import (
	"context"
	"fmt"
	"os/exec"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/o2ibwire"
	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// TestKernelPeer checks what a node never shows a kernel by default, or hides.
// The node's own tests against kernels are in test/interop.
func TestKernelPeer(t *testing.T) {
	if vmtest.Name() != "" {
		talkToKernel(onDevices(t))
		return
	}
	inGuest := testproc.OnlyThis(t) // A guest knows no releases, and so has no such subtests.
	vmtest.EachRelease(t, func(t *testing.T, release vmtest.Release) {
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
		boot("us", "10.0.0.1/24").Test(t, inGuest)
		kernel.CheckLog(t, "queue depth too large")
	})
}

// arrivedOfType skips the pings and pushes of the kernel's own discovery.
func (n *node) arrivedOfType(kind wire.MsgType) lnd.Rx {
	n.Helper()
	for {
		rx := n.arrived()
		if rx.Header().Type == kind {
			return rx
		}
		rx.Drop()
	}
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
		a.arrivedOfType(wire.Reply).Accept(a.lastID.Add(1), lnd.Bytes(sink))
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
	ack := a.arrivedOfType(wire.Ack)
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

// TestKernelIsUnharmed sends a kernel what no other kernel would, and then unloads
// it. Both ends are in one guest, so that the test can give the kernel commands.
func TestKernelIsUnharmed(t *testing.T) {
	if vmtest.Name() != "" {
		for i, test := range unusualTraffic {
			// Each has an address of its own, as the kernel goes on probing failed NIDs.
			t.Run(test.name, func(t *testing.T) { test.run(onDevices(t), wire.MustParseNID(unusualAddress(i)+"@o2ib")) })
		}
		return
	}
	inGuest := testproc.OnlyThis(t)
	vmtest.EachRelease(t, func(t *testing.T, release vmtest.Release) {
		lab := nstest.New(t)
		g, addresses := vmtest.BootDebug(t, lab, "kernel"), []string{"10.0.0.2/24"}
		for i := range unusualTraffic {
			addresses = append(addresses, unusualAddress(i)+"/24")
		}
		g.Plug(t, lab.Switch(t), addresses...)
		g.SoftRoCE(t, "eth0")
		kernel := g.LoadLNet(t, release, vmtest.ModuleOptions{"lnet": "lnet_peer_discovery_disabled=1 lnet_health_sensitivity=0 lnet_retry_count=0"})
		kernel.AddNet(t, "o2ib", "eth0")
		kernel.Load(t, "lnet_selftest")
		g.Test(t, inGuest, "-test.timeout=5m")
		kernel.Unload(t)
	})
}

func unusualAddress(i int) string { return fmt.Sprint("10.0.0.", 10+i) }

// tuneKernel gives the kernel its o2ib network anew, with those options of lnetctl.
func (r *rig) tuneKernel(options string) {
	r.Helper()
	r.sh("lnetctl net del --net o2ib; lnetctl net add --skip-mr-route-setup --net o2ib --if eth0 " + options)
}

func kernelPings(nid wire.NID) *exec.Cmd {
	return exec.Command("lctl", "ping", nid.String(), "15")
}

// pingedByKernel lets the kernel ping a node, and returns the node's counters.
func (r *rig) pingedByKernel(nid wire.NID, d *Driver, allow wire.NIDList, succeeds bool) map[string]uint64 {
	r.Helper()
	node, err := transport.New(r.Context(), transport.Config{Interfaces: []transport.Interface{{NID: nid, Driver: d}}, Listen: true, Allow: allow})
	r.must(err)
	defer node.Close()
	// The lnetctl of 2.16.1 refuses a timeout, and waits long without one.
	ping := exec.Command("sh", "-c", "lnetctl ping --timeout 15 $0 || lnetctl ping $0", nid.String())
	if out, err := ping.CombinedOutput(); (err == nil) != succeeds {
		r.Fatalf("the kernel's ping gave:\n%s", out)
	}
	return node.Interfaces()[0].Counters
}

func pingHeader(kind wire.MsgType, from wire.NID, size int) wire.Header {
	h := header(kind, from, nidB, size)
	h.Portal, h.MatchBits = wire.PingPortal, wire.PingMatchBits
	return h
}

// pingsInABurst sends more pings than there are credits, and awaits their replies.
func pingsInABurst(a *node) {
	const count = 60
	for range count {
		a.send(&lnd.Tx{ID: a.lastID.Add(1), Peer: process(nidB), Header: pingHeader(wire.Get, a.nid, 256)})
	}
	for range count {
		a.succeeds(a.sent())
	}
	for range count {
		a.arrivedOfType(wire.Reply).Drop()
	}
	equal(a.rig, "the number of dials", a.counter("dials_total"), 1)
}

// dialKernel opens a script's connection to the kernel.
func (s *script) dialKernel() *line {
	s.Helper()
	l, _, reject := s.ask(nidB, s.encode(s.connReq(nidB)))
	if reject != nil {
		s.Fatalf("rejected: %+v", reject)
	}
	return l
}

// pingsDirectly checks that the kernel answers on this very connection.
func (l *line) pingsDirectly() {
	l.Helper()
	l.send(o2ibwire.Msg{Type: o2ibwire.GetReq, Header: pingHeader(wire.Get, l.local.NID, 16), Cookie: scriptCookie, Sink: l.sink(16)})
	m := next(l.rig, "a GET_DONE", l.inbox)
	for m.Type != o2ibwire.GetDone {
		m = next(l.rig, "a GET_DONE", l.inbox)
	}
	equal(l.rig, "the length of the reply", m.Status, 16)
}

var unusualTraffic = []struct {
	name string
	run  func(*rig, wire.NID)
}{
	{"DepthsBelowEight", func(r *rig, nid wire.NID) {
		for _, depth := range []int{minDepth, 3, 7} {
			a := r.open(nid)
			a.ni.askDepth = depth
			pingsInABurst(a)
			equal(r, "queue_depth", a.counter("queue_depth"), depth)
			_ = a.ni.Close()
		}
	}},
	{"CreditRequests", func(r *rig, nid wire.NID) {
		a := r.openWith(&Driver{QueueDepth: kernelDepth}, nid)
		a.ni.knownLimits[nidB] = peerLimits{depth: 32, frags: 256}
		pingsInABurst(a)
		equal(r, "there were credit requests", a.counter("credit_requests_total") > 0, true)
	}},
	{"NoConnRace", func(r *rig, nid wire.NID) {
		s, ping := r.script(nid), kernelPings(nid)
		r.must(ping.Start())
		go func() { _ = ping.Wait() }() // It gets no reply, and times out.
		theirs := s.next()
		ours := s.dialKernel()
		theirs.accept(nil)
		ours.pingsDirectly()
		theirs.pingsDirectly()
		_ = ours.id.Close()
		theirs.pingsDirectly()
	}},
	{"PutGivenUpHalfway", func(r *rig, nid wire.NID) {
		l := r.script(nid).dialKernel()
		// Selftest's request buffers are the sink. A push always fits one message and so
		// never breaks off; one that does makes 2.17.0 leak 336 bytes.
		const selftestPortal, selftestRequestSize = 51, 160
		put := header(wire.Put, nid, nidB, selftestRequestSize)
		put.Portal, put.MatchBits = selftestPortal, 0
		offer := func() *o2ibwire.Msg {
			l.send(o2ibwire.Msg{Type: o2ibwire.PutReq, Header: put, Cookie: scriptCookie})
			ack := l.expect(o2ibwire.PutAck)
			equal(r, "the status of the write", l.write(ack.Sink, 0, pattern(16)), verbs.Success)
			return ack
		}
		l.send(putDone(offer(), statusProtocol))
		l.pingsDirectly()
		offer() // The connection closes with this one open.
	}},
	{"NoReceiveBuffer", func(r *rig, nid wire.NID) {
		s := r.script(nid)
		s.recvs = 0
		l := s.dialKernel()
		l.send(o2ibwire.Msg{Type: o2ibwire.Immediate, Header: pingHeader(wire.Get, nid, 256)})
		l.awaitDisconnect()
	}},
	{"CloseBeforeConfirmation", func(r *rig, nid wire.NID) {
		s, ping := r.script(nid), kernelPings(nid)
		r.must(ping.Start())
		go func() { _ = ping.Wait() }()
		l := s.next()
		l.start()
		ended, cancel := context.WithCancel(r.Context())
		cancel()
		_ = l.id.Accept(ended, verbs.Params{Data: l.encode(&o2ibwire.Msg{Type: o2ibwire.ConnAck, Src: l.local, Dst: l.remote, Params: l.request.Params})})
		r.must(l.id.Close())
	}},
	{"NotAllowed", func(r *rig, nid wire.NID) {
		equal(r, "it was refused", r.pingedByKernel(nid, new(Driver), wire.MustParseNIDList("10.0.0.3@o2ib"), false)["refused_not_allowed_total"] > 0, true)
	}},
	{"FatalWithOurIncarnation", func(r *rig, nid wire.NID) {
		const option = "/sys/module/*ko2iblnd/parameters/use_privileged_port"
		r.sh("echo 0 | tee " + option)
		defer r.sh("echo 1 | tee " + option)
		equal(r, "it was refused", r.pingedByKernel(nid, &Driver{RequirePrivilegedPort: true}, wire.NIDList{}, false)["refused_unprivileged_total"] > 0, true)
	}},
	{"NoResources", func(r *rig, nid wire.NID) {
		equal(r, "it was refused", r.pingedByKernel(nid, &Driver{MaxRegisteredBytes: interfaceCost}, wire.NIDList{}, false)["refused_memory_total"] > 0, true)
	}},
	{"PeerCredits80", func(r *rig, nid wire.NID) {
		r.tuneKernel("--peer-credits 80 --credits 1024")
		for depth, d := range map[uint64]*Driver{80: {}, 8: {QueueDepth: 8}, 40: {MaxRegisteredBytes: 2 << 20}} {
			counters := r.pingedByKernel(nid, d, wire.NIDList{}, true)
			equal(r, "queue_depth", counters["queue_depth"], depth)
			equal(r, "it was rejected first", counters["refused_queue_depth_total"]+counters["refused_memory_total"] > 0, depth < 80)
			r.sh(`for i in $(seq 100); do rdma resource show qp | grep -q ko2ibl || exit 0; sleep 0.1; done
rdma resource show qp; exit 1`) // It frees the connection.
		}
	}},
}
