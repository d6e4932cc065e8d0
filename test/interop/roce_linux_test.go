package interop

import (
	"fmt"
	"maps"
	"syscall"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/cmdtest"
	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest"
)

// This is TestMatrix with our side on a host that has no RDMA device, for a kernel
// with default options and for one with deep queues and four connections. Each kernel
// meets one exit under load, after which Soft-RoCE is not fit for more; see RenewO2IB.
func TestRoCEInSoftware(t *testing.T) {
	vmtest.EachRelease(t, func(t *testing.T, r vmtest.Release) {
		for _, test := range []struct {
			tuning
			exit   string
			signal syscall.Signal
			op     string
		}{
			{tuning{name: "Default", options: vmtest.ModuleOptions{}}, "Killed", syscall.SIGKILL, "get"},
			{tunings[1], "CleanExit", syscall.SIGTERM, "put"},
		} {
			t.Run(test.name, func(t *testing.T) {
				t.Parallel()
				site := newSoftwareSite(t, r, test.options)
				t.Run("OneShot", site.testOneShot)
				t.Run("Unprivileged", func(t *testing.T) { cmdtest.User{On: site.plain.On, UID: nobody}.Ping(t, site.nid(2)) })
				t.Run("XDP", func(t *testing.T) {
					verifiedLoad(t, site.plain.With("--verbs", "xdp"), site.nid(2)+" --selftest --op put,get --size 1M --depth 2 --count 2")
					site.kernel.CheckLog(t, ownCopyWarning)
				})
				t.Run(test.exit, func(t *testing.T) { site.testExit(t, test.signal, test.op) })
				t.Run("Restart", site.testRestart)
				if r == "2.15.8" && test.signal == syscall.SIGKILL {
					// It never frees a connection that has closed with a send under way, so it cannot unload.
					site.kernel.CheckSlabs(t, ownCopyWarning)
				} else if !t.Failed() {
					t.Run("Unload", site.testUnload)
				}
			})
		}
	})
}

func newSoftwareSite(t *testing.T, r vmtest.Release, tuned vmtest.ModuleOptions) *tunedSite {
	options := maps.Clone(tuned)
	options["lnet_selftest"] = shortRPCTimeout
	lab := nstest.New(t)
	sw, us, k := lab.Switch(t), lab.Host(t, "us"), bootKernel(t, lab, "kernel", r, options)
	us.Plug(t, sw, "10.0.0.1/24", "10.0.0.3/24", "10.0.0.4/24").SetMTU(t, 9000)
	k.Plug(t, sw, "10.0.0.2/24")
	k.SoftRoCE(t, "eth0")
	k.Load(t, "lnet_selftest")
	k.AddNet(t, "o2ib", "eth0")
	us.WriteFile(t, "/run/tuned.conf", fmt.Appendf(nil, "options lnet accept=secure\noptions ko2iblnd %s\n", options["ko2iblnd"]))
	plain := cmdtest.User{On: us.Launcher}
	return &tunedSite{kernel: k, net: "o2ib", plain: plain, tuned: plain.With("--config", "/run/tuned.conf")}
}

// testRestart brings our members back. Without them nothing on their host has answered
// the kernel's dials, not even with a reject, so those are still under way.
func (s *tunedSite) testRestart(t *testing.T) {
	hosts := []int{1, 3}
	for _, host := range hosts {
		defer s.plain.Listen(t, "serve", "--nid", s.nid(host)).Stop(t)
	}
	for _, host := range hosts {
		sameNIDs(t, "lnetctl ping", ask(t, s.kernel, s.kernel.PingVerb(timeout)+s.nid(host)).nids(), s.nid(host))
	}
}

// testUnload has a node on another port answer the kernel's dials and disconnects,
// as an adapter would. Each that gets no answer holds the unloading up.
func (s *tunedSite) testUnload(t *testing.T) {
	defer s.plain.Listen(t, "serve", "--port", "9987", "--nid", s.nid(1), "--nid", s.nid(3), "--nid", s.nid(4)).Stop(t)
	s.kernel.Unload(t, ownCopyWarning)
}

// client .2 -- tcp -- .1 lnet serve --forward, with no RDMA device .1 -- o2ib -- .2 server
func TestMountThroughRoCEInSoftware(t *testing.T) {
	modern.Need(t)
	const mgs, nearSide, farSide = "10.0.1.2@o2ib", "10.0.0.1@tcp", "10.0.1.1@o2ib"
	lab := nstest.New(t)
	router, client, server := lab.Host(t, "router"), bootKernel(t, lab, "client", modern, nil), bootKernel(t, lab, "server", modern, nil)
	for subnet, k := range []*vmtest.Kernel{client, server} {
		sw := lab.Switch(t)
		router.Plug(t, sw, fmt.Sprintf("10.0.%d.1/24", subnet)).SetMTU(t, 9000)
		k.Plug(t, sw, fmt.Sprintf("10.0.%d.2/24", subnet))
	}
	cmdtest.As(router.Launcher, nearSide, farSide).Listen(t, "serve", "--forward", "--verbs", "udp")
	server.SoftRoCE(t, "eth0")
	server.AddNet(t, "o2ib", "eth0")
	server.Lnetctl(t, "route add --net tcp --gateway "+farSide)
	server.ServeFileSystem(t, "test", mgs)
	client.AddNet(t, "tcp", "eth0")
	client.Lnetctl(t, "route add --net o2ib --gateway "+nearSide)
	awaitRoute(t, client, mgs)

	// Direct I/O makes every byte cross the router, in both directions.
	client.Sh(t, fmt.Sprintf(`head -c 8M /dev/urandom >/run/data
dd if=/run/data of=%[1]s/data bs=1M oflag=direct
dd if=%[1]s/data bs=1M iflag=direct | cmp - /run/data
umount %[1]s`, client.Mount(t, "test", mgs)))
	if forwarded := cmdtest.Stats(t, router.Launcher)["route_length"]; forwarded < 16<<20 {
		t.Errorf("the router has forwarded only %d bytes", forwarded)
	}
	client.CheckLog(t)
	server.CheckLog(t)
}
