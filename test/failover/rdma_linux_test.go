package failover

import (
	"fmt"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/cmdtest"
	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest"
)

// Guests a (.1) and b (.2) are on tcp, 10.0.0.0/24, and on o2ib, 10.0.1.0/24. A host
// (.3) is on tcp alone.
func TestTCPAndRDMA(t *testing.T) {
	t.Parallel()
	lab := newLab(t)
	ethernet, fabric := lab.Switch(t), lab.Switch(t)
	a, b := vmtest.Boot(t, lab, "a"), vmtest.Boot(t, lab, "b")
	var ports []*nstest.Port
	for i, g := range []*vmtest.Guest{a, b} {
		ports = []*nstest.Port{g.Plug(t, ethernet, fmt.Sprintf("10.0.0.%d/24", i+1)), g.Plug(t, fabric, fmt.Sprintf("10.0.1.%d/24", i+1))}
		g.SoftRoCE(t, "eth1")
	}
	onA, onB := cmdtest.As(a.Launcher, "10.0.0.1@tcp", "10.0.1.1@o2ib"), cmdtest.As(b.Launcher, "10.0.0.2@tcp", "10.0.1.2@o2ib")

	t.Run("Forward", func(t *testing.T) {
		host := lab.Host(t, "host")
		host.Plug(t, ethernet, "10.0.0.3/24")
		router := onA.Listen(t, "serve", "--forward")
		near := cmdtest.As(host.Launcher, "10.0.0.3@tcp").With("--route", "o2ib=10.0.0.1@tcp")
		far := cmdtest.As(b.Launcher, "10.0.1.2@o2ib").With("--route", "tcp=10.0.1.1@o2ib")
		cmdtest.Transfer(t, near, far, "10.0.1.2@o2ib", 3*mebibyte+1)
		cmdtest.Transfer(t, far, near, "10.0.0.3@tcp", 3*mebibyte+1)
		router.Stop(t)
	})

	t.Run("Failover", func(t *testing.T) {
		a.Sh(t, fmt.Sprintf("head -c %d /dev/urandom >/run/block; mkfifo /run/in", period))
		b.Sh(t, "mkfifo /run/out")
		source := a.Start(t, "/bin/sh", "-c", "until [ -e /run/stop ]; do cat /run/block; done | tee /run/in | cksum")
		sink := b.Start(t, "/bin/sh", "-c", "cksum </run/out")
		recv := onB.Listen(t, "recv", "-o", "/run/out", "--timeout", cmdtest.Timeout)
		send := onA.Start(t, "send", "10.0.0.2@tcp", "/run/in", "--timeout", cmdtest.Timeout)
		use := func(p *nstest.Port) { awaitGrowth(t, 2*mebibyte, traffic(t, p), send) }
		tcp, rdma := ports[0], ports[1]

		use(rdma)
		use(tcp)
		t.Log("RDMA falls silent")
		rdma.Detach(t)
		use(tcp)
		use(tcp)
		t.Log("RDMA returns")
		rdma.Attach(t)
		use(rdma)
		t.Log("TCP falls silent")
		tcp.Detach(t)
		use(rdma)
		a.Run(t, "touch", "/run/stop")
		for _, p := range []*testproc.Process{send, recv} {
			p.Succeed(t)
		}
		if sent, got := source.Succeed(t), sink.Succeed(t); got != sent {
			t.Errorf("sent data with sum and size %s, and got %s", sent, got)
		}
	})
}
