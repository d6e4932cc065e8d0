package rdma

import (
	"net/netip"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/rdma/internal/host"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
	"github.com/lnetgo/lnetgo/wire"
)

func onDevices(t testing.TB) *rig {
	return &rig{TB: t, openStack: func(netip.Addr) (verbs.Stack, error) { return host.Open() }}
}

func (r *rig) sh(script string) {
	r.Helper()
	if out, err := exec.Command("sh", "-ec", script).CombinedOutput(); err != nil {
		r.Fatalf("%s: %v: %s", script, err, out)
	}
}

// TestSoftRoCE runs in one guest, whose device has the addresses 10.0.0.1 to 4.
func TestSoftRoCE(t *testing.T) {
	if vmtest.Name() == "" {
		guest, user := vmtest.Single(t), testproc.TestCommand(t, testproc.OnlyThis(t))
		guest.Run(t, "install", user.Args[0], "/tmp/rdma.test") // where anybody may run it
		user.UID, user.Args = 65534, append([]string{"prlimit", "--memlock=8388608", "/tmp/rdma.test"}, user.Args[1:]...)
		guest.Run(t, "rmmod", "rdma_ucm") // A user must get it loaded.
		guest.RunTests(t, user)
		guest.Test(t, testproc.OnlyThis(t))
		return
	}
	run := func(name string, test func(*rig)) { t.Run(name, func(t *testing.T) { test(onDevices(t)) }) }
	if os.Getuid() != 0 {
		run("Unprivileged", testRealUnprivileged)
		return
	}
	retriesRunOut := startRealSilence(onDevices(t)) // they take longer than all the rest
	t.Run("Conformance", func(t *testing.T) {
		lndtest.Run(t, lndtest.Backend{NIDs: suiteNIDs, SurvivesGoexit: true, NewDriver: func(*testing.T) lnd.Driver { return new(Driver) }})
	})
	for name, test := range exposureTests {
		run("Exposure/"+name, test)
	}
	run("PeerFailures", testRealPeerFailures)
	run("TwoNetworks", testTwoNetworks)
	run("OneOwner", func(r *rig) {
		for _, listen := range []bool{true, false} {
			owner, err := r.tryOpen(new(Driver), lnd.Config{NID: nidA, Listen: listen})
			r.must(err)
			_, err = r.tryOpen(new(Driver), lnd.Config{NID: nidA})
			r.explains(err, lnd.ErrInUse, "dev eth0")
			_ = owner.ni.Close()
		}
	})
	retriesRunOut()
	run("LinkAndDeviceGo", testRealLinkAndDevice) // last, as it takes the device away
}

// testRealUnprivileged has two nodes share the default limit on locked memory.
func testRealUnprivileged(r *rig) {
	_, err := r.tryOpen(new(Driver), lnd.Config{NID: nidA, Listen: true})
	r.explains(err, lnd.ErrPrivilege, "CAP_NET_BIND_SERVICE")
	client, err := r.tryOpen(new(Driver), lnd.Config{NID: nidA})
	r.must(err)
	_, err = r.tryOpen(new(Driver), lnd.Config{NID: nidA})
	r.explains(err, lnd.ErrInUse)
	_ = client.ni.Close()

	driver := &Driver{Port: 9987}
	a, b := r.openWith(driver, nidA), r.openWith(driver, nidB)
	flood(r, 8, a, b)
	a.registered(3<<20, false)
	memory, err := a.ni.stack.Alloc(4<<20, verbs.AnyNode)
	r.must(err)
	defer memory.Close()
	r.explains(a.ni.Register(memory.Bytes(), false), lnd.ErrMemoryLock, "ulimit -l")
	a.reaches(b, wire.MTU)
}

func testRealPeerFailures(r *rig) {
	a, err := r.tryOpen(new(Driver), lnd.Config{NID: nidA, Timeout: 6 * time.Second})
	r.must(err)
	r.open(nidB)
	for to, want := range map[string]struct {
		status lnd.Status
		says   string
	}{
		"10.0.0.99@o2ib": {lnd.AddressError, "address resolution failed"},
		"10.9.0.1@o2ib":  {lnd.Unreachable, "network is unreachable"},
		"10.0.0.3@o2ib":  {lnd.ConnectError, "nothing listens"},
		"10.0.0.2@o2ib1": {lnd.Rejected, "refused the connection"},
	} {
		a.put(wire.MustParseNID(to), nil)
		r.fails(a.sent(), want.status, want.says)
	}
	_, err = r.tryOpen(new(Driver), lnd.Config{NID: wire.MustParseNID("10.0.0.99@o2ib")})
	r.explains(err, ErrNoDevice, lnd.ErrNoInterface)
}

// startRealSilence stops a peer's queue pair, which then drops every packet, and
// returns the rest of the test.
func startRealSilence(r *rig) (finish func()) {
	r.sh("ip address add 10.0.0.5/24 dev eth0; ip address add 10.0.0.6/24 dev eth0")
	var a *node
	testproc.Eventually(r, func() (err error) { // the adapter learns of them a little later
		a, err = r.tryOpen(new(Driver), lnd.Config{NID: wire.MustParseNID("10.0.0.6@o2ib"), Listen: true, Timeout: patience})
		return err
	})
	l := r.script(wire.MustParseNID("10.0.0.5@o2ib")).dial(a)
	r.must(l.qp.Fail())
	a.put(l.local.NID, nil)
	equal(r, "the path", a.path().state, lnd.Silent)
	return func() {
		result := a.sent()
		r.fails(result, lnd.NetworkTimeout, verbs.RetriesExceeded)
		equal(r, "MayHaveArrived", result.MayHaveArrived, true)
		r.fails(a.lost(), lnd.NetworkTimeout)
		_ = a.ni.Close()
		_ = l.stack.Close()
	}
}

func testRealLinkAndDevice(r *rig) {
	a, b := r.open(nidA), r.open(nidB)
	a.reaches(b, bulk)
	r.sh("ip link set eth0 down")
	equal(r, "the link", next(r, "LinkChanged", a.links), false)
	a.lost()
	a.put(nidB, nil)
	r.fails(a.sent(), lnd.LocalDropped, ErrPortDown)
	r.sh("ip link set eth0 up")
	equal(r, "the link", next(r, "LinkChanged", a.links), true)
	for !next(r, "LinkChanged", b.links) {
	}
	a.reaches(b, bulk)

	a.put(nidB, a.registered(bulk, false))
	rx := b.arrived()
	r.sh("rdma link delete rxe0")
	equal(r, "the link", next(r, "LinkChanged", a.links), false)
	if result := a.sent(); result.Status == lnd.OK {
		r.Error("a send on a device that is gone succeeded")
	}
	a.lost()
	rx.Drop()
	a.put(nidB, nil)
	r.fails(a.sent(), lnd.LocalDropped)
	_ = a.ni.Close()
	equal(r, "registered_bytes", a.counter("registered_bytes"), 0)
}
