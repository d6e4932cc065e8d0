package interop

import (
	"fmt"
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/cmdtest"
	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest"
)

// A near host (10.0.0.11 to .15) is on tcp. Beyond the router, on 10.0.1.0/24, are a
// kernel (.2) and a host (.11) on tcp1, and a guest (.21) on o2ib.
func TestThroughKernelRouter(t *testing.T) {
	vmtest.EachRelease(t, func(t *testing.T, r vmtest.Release) {
		lab := nstest.New(t)
		left, right := lab.Switch(t), lab.Switch(t)
		router := bootKernel(t, lab, "router", r, nil)
		router.Plug(t, left, "10.0.0.1/24")
		router.Plug(t, right, "10.0.1.1/24")
		router.SoftRoCE(t, "eth1")
		router.AddNet(t, "tcp", "eth0")
		router.AddNet(t, "tcp1", "eth1")
		router.AddNet(t, "o2ib", "eth1")
		router.Forward(t)

		k := bootKernel(t, lab, "kernel", r, nil)
		k.Plug(t, right, "10.0.1.2/24")
		k.AddNet(t, "tcp1", "eth0")

		near, farHost, farGuest := lab.Host(t, "near"), lab.Host(t, "far"), vmtest.Boot(t, lab, "guest")
		near.Plug(t, left, "10.0.0.11/24", "10.0.0.12/24", "10.0.0.13/24", "10.0.0.14/24", "10.0.0.15/24")
		farHost.Plug(t, right, "10.0.1.11/24")
		farGuest.Plug(t, right, "10.0.1.21/24")
		farGuest.SoftRoCE(t, "eth0")
		fromNear := func(last int) cmdtest.User {
			return cmdtest.As(near.Launcher, fmt.Sprintf("10.0.0.%d@tcp", last)).
				With("--route", "tcp1=10.0.0.1@tcp", "--route", "o2ib=10.0.0.1@tcp")
		}
		// The router calls a net down unless it is pinged from there.
		fromNear(11).Listen(t, "serve")
		fromNear(15).Ping(t, "10.0.0.1@tcp")
		k.Lnetctl(t, "route add --net tcp --gateway 10.0.1.1@tcp1")
		awaitRoute(t, k, "10.0.0.11@tcp")
		checkLogs := func(t *testing.T) {
			router.CheckLog(t)
			k.CheckLog(t)
		}
		checkLogs(t)

		t.Run("WePing", func(t *testing.T) {
			sameNIDs(t, "ping", fromNear(12).Ping(t, "10.0.1.2@tcp1"), "10.0.1.2@tcp1")
			checkLogs(t)
		})
		t.Run("KernelDiscovers", func(t *testing.T) {
			sameNIDs(t, "lnetctl discover", ask(t, k, "discover 10.0.0.11@tcp").nids(), "10.0.0.11@tcp")
			checkLogs(t)
		})
		// The router asks for a zero-copy ACK with each large message, and has
		// credits for only eight that lack theirs.
		const size = 12<<20 + 1
		t.Run("TransferToTCP", func(t *testing.T) {
			const nid = "10.0.1.11@tcp1"
			cmdtest.Transfer(t, fromNear(13), cmdtest.As(farHost.Launcher, nid).With("--route", "tcp=10.0.1.1@tcp1"), nid, size)
			checkLogs(t)
		})
		t.Run("TransferToRDMA", func(t *testing.T) {
			const nid = "10.0.1.21@o2ib"
			cmdtest.As(farGuest.Launcher, nid).Ping(t, "10.0.1.1@o2ib") // recv's own ping may come too late
			cmdtest.Transfer(t, fromNear(14), cmdtest.As(farGuest.Launcher, nid).With("--route", "tcp=10.0.1.1@o2ib"), nid, size)
			checkLogs(t)
		})
	})
}

// awaitRoute waits until the kernel's route is up and nid answers through it.
func awaitRoute(t *testing.T, k *vmtest.Kernel, nid string) {
	t.Helper()
	testproc.Eventually(t, func() error {
		if routes := k.Lnetctl(t, "route show -v"); !strings.Contains(routes, "state: up") {
			return fmt.Errorf("the route is not up:\n%s", routes)
		}
		if r := k.Try(t, strings.Fields("lnetctl "+k.PingVerb(10)+nid)...); r.Status != 0 {
			return fmt.Errorf("no answer from %s: %s", nid, r.Output())
		}
		return nil
	})
}

// client .2 -- tcp -- .1 lnet serve --forward .1 -- tcp1 or o2ib -- .2 server
func TestMountThroughOurRouter(t *testing.T) {
	modern.Need(t)
	for _, net := range []string{"tcp1", "o2ib"} {
		t.Run(net, func(t *testing.T) {
			lab := nstest.New(t)
			left, right := lab.Switch(t), lab.Switch(t)
			client, server := bootKernel(t, lab, "client", modern, nil), bootKernel(t, lab, "server", modern, nil)
			client.Plug(t, left, "10.0.0.2/24")
			server.Plug(t, right, "10.0.1.2/24")

			var router testproc.Launcher
			if net == "o2ib" {
				guest := vmtest.Boot(t, lab, "router")
				guest.Plug(t, left, "10.0.0.1/24")
				guest.Plug(t, right, "10.0.1.1/24")
				guest.SoftRoCE(t, "eth1")
				server.SoftRoCE(t, "eth0")
				router = guest.Launcher
			} else {
				host := lab.Host(t, "router")
				host.Plug(t, left, "10.0.0.1/24")
				host.Plug(t, right, "10.0.1.1/24")
				router = host.Launcher
			}
			cmdtest.As(router, "10.0.0.1@tcp", "10.0.1.1@"+net).Listen(t, "serve", "--forward")

			client.AddNet(t, "tcp", "eth0")
			server.AddNet(t, net, "eth0")
			client.Lnetctl(t, "route add --net "+net+" --gateway 10.0.0.1@tcp")
			server.Lnetctl(t, "route add --net tcp --gateway 10.0.1.1@"+net)
			mgs := "10.0.1.2@" + net
			server.ServeFileSystem(t, "test", mgs)
			awaitRoute(t, client, mgs)

			// Dropping the locks drops the cached pages, so cmp reads from the server.
			client.Sh(t, fmt.Sprintf(`head -c 12345678 /dev/urandom >/run/data
dd if=/run/data of=%[1]s/data bs=1M conv=fsync
lctl set_param ldlm.namespaces.*.lru_size=clear
cmp /run/data %[1]s/data
lctl get_param -n osc.*.stats | grep ost_read
umount %[1]s`, client.Mount(t, "test", mgs)))
			client.CheckLog(t)
			server.CheckLog(t)
		})
	}
}
