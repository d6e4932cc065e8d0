package tcp_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/sockwire"
	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

func (n *node) startPing(peer wire.ProcessID) {
	h := put(n.id, peer, 0)
	h.Type, h.Portal, h.MatchBits, h.Length, h.Handle = wire.Get, wire.PingPortal, wire.PingMatchBits, 1000, wire.Handle{Interface: 1, Object: 2}
	n.Send(&lnd.Tx{ID: n.lastID.Add(1), Peer: peer, Header: h})
}

func (n *node) ping(peer wire.ProcessID) {
	n.t.Helper()
	n.startPing(peer)
	n.wantSent()
	m := next(n.t, n.messages, "the answer to a ping")
	if _, err := wire.ParsePingInfo(m.data); m.Type != wire.Reply || err != nil {
		n.t.Fatalf("the answer is %+v: %v", m.Header, err)
	}
}

// kernelPort is the kernel's accept_port. From 2.17 its bulk port stays 988.
const kernelPort = 989

// A kernelRig is a kernel at 10.0.0.2 that also has 10.0.0.3, and dials from that.
type kernelRig struct {
	*vmtest.Kernel
	us   wire.NID
	peer wire.ProcessID
}

func (*kernelRig) driver(d *tcp.Driver) *tcp.Driver {
	d.Port, d.BulkPort = kernelPort, tcp.DefaultPort
	return d
}

// TestKernel sends a kernel all that we would and no kernel would, and sees that
// it logs nothing unexpected, and frees everything when it is unloaded.
func TestKernel(t *testing.T) {
	vmtest.EachRelease(t, func(t *testing.T, release vmtest.Release) {
		host := nstest.Inside(t)
		if host == nil {
			return
		}
		sw := host.Lab().Switch(t)
		host.Plug(t, sw, "10.0.0.1/24", "10.0.0.11/24", "10.0.0.12/24", "10.0.0.13/24")
		guest := vmtest.BootDebug(t, host.Lab(), "kernel")
		guest.Plug(t, sw, "10.0.0.2/24", "10.0.0.3/24")
		k := &kernelRig{us: wire.MustParseNID("10.0.0.1@tcp"), peer: kernelAt("10.0.0.2@tcp")}
		k.Kernel = guest.LoadLNet(t, release, vmtest.ModuleOptions{
			"lnet":     fmt.Sprint("accept=all accept_port=", kernelPort),
			"ksocklnd": "enable_csum=1 keepalive=1 sock_timeout=4 conns_per_peer=2",
		})
		k.AddNet(t, "tcp", "eth0")

		for _, c := range []struct {
			name   string
			run    func(*testing.T)
			errors []string // what the kernel may log
		}{
			{"OwnPID", k.oneShots, nil},
			{"HighPort", func(t *testing.T) { dropPrivilege(t); k.oneShots(t) }, nil},
			{"WithoutListener", k.newIncarnation, nil},
			{"WrongPID", k.wrongPID, nil},
			{"UnusualFrames", k.unusualFrames, nil},
			{"KernelDialsPastALimit", k.dialsPastALimit, nil},
			{"Version4OverIPv4", k.version4, []string{"Unknown protocol version"}},
			{"Reset", k.reset, []string{"Error -104 on read", "partial receive", "Incomplete receive"}},
			{"LateGreeting", k.lateGreeting, []string{"No matching NI"}},
			{"GuardedRequest", k.guardedRequest, nil},
			{"NoBulkPort", k.noBulkPort, []string{"No usable routes", "Deleting noop"}},
			{"KernelIsRefused", k.isRefused, []string{"reading HELLO", "was reset", "recovery", "No usable routes"}},
		} {
			t.Run(c.name, func(t *testing.T) {
				c.run(t)
				k.CheckLog(t, c.errors...)
			})
		}
		k.Unload(t)
	})
}

// oneShots comes and goes, with more connections than the kernel takes.
func (k *kernelRig) oneShots(t *testing.T) {
	for i := range 12 {
		n := open(t, k.driver(&tcp.Driver{ConnsPerPeer: 1 + i%3, Checksum: true, Version: []int{0, 2}[i%2]}), client(k.us))
		n.ping(k.peer)
		n.Close()
	}
	// These leave at any point of the handshake, or with the answer on its way.
	for i := range 12 {
		n := open(t, k.driver(&tcp.Driver{}), client(k.us))
		n.startPing(k.peer)
		time.Sleep(time.Duration(i*i) * 50 * time.Microsecond)
		n.Close()
	}
	n := open(t, k.driver(&tcp.Driver{}), client(k.us))
	n.ping(k.peer)
	n.start(k.peer, wire.MTU) // It matches nothing, and is discarded.
	n.wantSent()
	time.Sleep(3 * time.Second) // The kernel sends keepalives.
	n.Nudge(k.peer)
	n.ping(k.peer)
	n.Close()
}

// newIncarnation finds the kernel still holding the connections of the last one.
func (k *kernelRig) newIncarnation(t *testing.T) {
	c := lnd.Config{NID: k.us, PID: wire.LustrePID}
	first, second := open(t, k.driver(&tcp.Driver{ConnsPerPeer: 2}), c), open(t, k.driver(&tcp.Driver{}), c)
	first.ping(k.peer)
	first.awaitCounter("connections", 5)
	second.ping(k.peer)
	first.wantPath(lnd.Lost)
}

func (k *kernelRig) wrongPID(t *testing.T) {
	n := open(t, k.driver(&tcp.Driver{}), client(k.us))
	n.ping(k.peer)
	n.start(wire.ProcessID{NID: k.peer.NID, PID: 777}, 0)
	_ = n.wantFailure(lnd.Rejected, lnd.StageHandshake, tcp.ErrWrongPeer)
	n.ping(k.peer)
	n.wantNoLoss()
}

func (n *node) wantNoLoss() {
	n.t.Helper()
	for len(n.paths) > 0 {
		if p := <-n.paths; p.state == lnd.Lost {
			n.t.Errorf("the connections were lost: %v", p.Err)
		}
	}
}

// unusualFrames are a large one on the control connection, the rest of one that
// was cancelled, and NOOPs without a cookie.
func (k *kernelRig) unusualFrames(t *testing.T) {
	for _, version := range []int{2, 3} {
		n := open(t, k.driver(&tcp.Driver{ConnsPerPeer: 1, Version: version, Checksum: true}), client(k.us))
		n.ping(k.peer)
		n.awaitCounter("connections", 3)
		n.Send(&lnd.Tx{ID: n.lastID.Add(1), Peer: k.peer, Header: put(n.id, k.peer, 5000), Payload: lnd.Bytes(pattern(5000)), Probe: true})
		n.wantSent()
		n.Nudge(k.peer)
		sends := []*lnd.Tx{n.start(k.peer, wire.MTU), n.start(k.peer, wire.MTU), n.start(k.peer, wire.MTU)}
		time.Sleep(5 * time.Millisecond)
		for _, tx := range sends {
			n.Abort(k.peer, tx.ID)
		}
		for range sends {
			n.result()
		}
		n.start(k.peer, 5000)
		n.wantSent()
		n.ping(k.peer)
		n.wantNoLoss()
		n.Close()
	}
}

func (k *kernelRig) version4(t *testing.T) {
	n := open(t, k.driver(&tcp.Driver{Version: 4}), client(k.us))
	n.ping(k.peer)
	n.Close()
}

// reset drops the connections in the middle of a frame.
func (k *kernelRig) reset(t *testing.T) {
	n := open(t, k.driver(&tcp.Driver{ConnsPerPeer: 1}), client(k.us))
	n.ping(k.peer)
	n.awaitCounter("connections", 3)
	n.start(k.peer, wire.MTU)
	n.start(k.peer, wire.MTU)
	time.Sleep(5 * time.Millisecond)
	n.Disconnect(k.peer)
	n.result()
	n.result()
	n.ping(k.peer)
}

// lateGreeting keeps the acceptor waiting, to learn why it hung up.
func (k *kernelRig) lateGreeting(t *testing.T) {
	dropPrivilege(t)
	n := open(t, k.driver(&tcp.Driver{}), client(wire.MustParseNID("10.0.0.1@tcp5")))
	n.start(kernelAt("10.0.0.2@tcp5"), 0)
	if err := n.wantFailure(lnd.Rejected, lnd.StageHandshake, tcp.ErrHungUp); errors.Is(err, lnd.ErrPrivilege) {
		t.Errorf("a missing NID is blamed on the port: %v", err)
	}
	n = open(t, k.driver(&tcp.Driver{}), client(k.us))
	n.ping(k.peer)
}

// guardedRequest sends the version that stands before a HELLO over IPv6 from a
// high port. The acceptor judges it before it looks at an address.
func (k *kernelRig) guardedRequest(t *testing.T) {
	c, err := net.Dial("tcp", fmt.Sprint(k.peer.NID.Addr(), ":", kernelPort))
	s := adopt(t, c, err)
	request := encoded(t, &sockwire.Request{Version: 2, NID: k.peer.NID})
	binary.LittleEndian.PutUint32(request[4:], 0x80000002)
	s.write(request[:8])
	if answer, err := sockwire.ReadRequest(s); err != nil || answer.Version != 1 {
		t.Errorf("the answer is %+v, %v", answer, err)
	}
	s.wantClosed()
}

// serve starts a whole node, which answers pings, and returns its counters.
func serve(t *testing.T, d *tcp.Driver, nid string) func(name string) uint64 {
	n, err := transport.New(t.Context(), transport.Config{Listen: true, Interfaces: []transport.Interface{{NID: wire.MustParseNID(nid), Driver: d}}})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { n.Close() })
	return func(name string) (sum uint64) {
		for _, ni := range n.Interfaces() {
			sum += ni.Counters[name]
		}
		return sum
	}
}

// dialsPastALimit gets its three types, and NONE for the spare connections.
func (k *kernelRig) dialsPastALimit(t *testing.T) {
	counter := serve(t, k.driver(&tcp.Driver{MaxConns: 1}), "10.0.0.11@tcp")
	k.Lnetctl(t, k.PingVerb(30)+"10.0.0.11@tcp")
	testproc.Eventually(t, func() error {
		if have, refused := counter("connections"), counter("refused_max_conns_total"); have != 3 || refused < 3 {
			return fmt.Errorf("%d connections stand and %d were refused", have, refused)
		}
		return nil
	})
	k.Lnetctl(t, k.PingVerb(30)+"10.0.0.11@tcp")
	if !strings.Contains(k.Sh(t, "ss -Htn dst 10.0.0.11"), "10.0.0.3:") {
		t.Error("the kernel did not dial from its second address")
	}
}

func (k *kernelRig) noBulkPort(t *testing.T) {
	serve(t, &tcp.Driver{Port: kernelPort}, "10.0.0.12@tcp")
	for range 2 {
		k.Lnetctl(t, k.PingVerb(30)+"10.0.0.12@tcp")
	}
}

// isRefused checks that a kernel which finds us full blames us, and not itself.
func (k *kernelRig) isRefused(t *testing.T) {
	counter := serve(t, k.driver(&tcp.Driver{MaxConns: 1}), "10.0.0.13@tcp")
	open(t, k.driver(&tcp.Driver{}), client(k.us)).ping(kernelAt("10.0.0.13@tcp"))
	if r := k.Try(t, strings.Fields("lnetctl "+k.PingVerb(5)+"10.0.0.13@tcp")...); !strings.Contains(r.Output(), "failed to ping") {
		t.Errorf("the ping gave %s", r.Output())
	}
	if counter("refused_max_conns_total") == 0 {
		t.Error("nothing was refused")
	}
	if nets := k.Lnetctl(t, "net show --net tcp -v 3"); !strings.Contains(nets, "health value: 1000") {
		t.Errorf("the kernel charged its own interface:\n%s", nets)
	}
}
