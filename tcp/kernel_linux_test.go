package tcp_test

import (
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/tcp"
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

// TestKernel comes and goes under each identity, and leaves no error in the log.
func TestKernel(t *testing.T) {
	vmtest.EachRelease(t, func(t *testing.T, release vmtest.Release) {
		host := nstest.Inside(t)
		if host == nil {
			return
		}
		sw := host.Lab().Switch(t)
		host.Plug(t, sw, "10.0.0.1/24")
		guest := vmtest.Boot(t, host.Lab(), "kernel")
		guest.Plug(t, sw, "10.0.0.2/24")
		k := guest.LoadLNet(t, release, vmtest.ModuleOptions{"lnet": "accept=all", "ksocklnd": "enable_csum=1 keepalive=1 sock_timeout=4"})
		k.AddNet(t, "tcp", "eth0")
		us, kernel := wire.MustParseNID("10.0.0.1@tcp"), kernelAt("10.0.0.2@tcp")

		oneShots := func(t *testing.T) {
			for i := range 12 {
				n := open(t, &tcp.Driver{ConnsPerPeer: 1 + i%3, Checksum: i%2 == 0}, client(us))
				n.ping(kernel)
				n.Close()
			}
			// These leave at any point of the handshake, or with the answer on its way.
			for i := range 12 {
				n := open(t, &tcp.Driver{}, client(us))
				n.startPing(kernel)
				time.Sleep(time.Duration(i*i) * 50 * time.Microsecond)
				n.Close()
			}
			n := open(t, &tcp.Driver{}, client(us))
			n.ping(kernel)
			n.start(kernel, wire.MTU) // matches nothing, and is discarded
			n.wantSent()
			time.Sleep(3 * time.Second) // the kernel sends keepalives
			n.Nudge(kernel)
			n.ping(kernel)
			n.Close()
		}
		t.Run("OwnPID", oneShots)
		k.CheckLog(t)
		t.Run("HighPort", func(t *testing.T) {
			dropPrivilege(t)
			oneShots(t)
		})
		k.CheckLog(t)
		t.Run("WithoutListener", func(t *testing.T) {
			// The second finds the kernel holding the connections of the first.
			c := lnd.Config{NID: us, PID: wire.LustrePID}
			first, second := open(t, &tcp.Driver{}, c), open(t, &tcp.Driver{}, c)
			first.ping(kernel)
			first.awaitCounter("connections", 3)
			second.ping(kernel)
			first.wantPath(lnd.Lost)
		})
		k.CheckLog(t)
	})
}
