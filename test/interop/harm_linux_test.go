package interop

import (
	"slices"
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/cmdtest"
	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest"
)

const nobody = 65534

// We run on a node whose kernel LNet is connected to the server, and must leave
// those connections as they are.
//
//	client .2 (kernel LNet and we), .3 (only we) ------ .1 server
func TestBesideKernelLNet(t *testing.T) {
	vmtest.EachRelease(t, func(t *testing.T, r vmtest.Release) {
		lab := nstest.New(t)
		sw := lab.Switch(t)
		server := bootKernel(t, lab, "server", r, vmtest.ModuleOptions{"lnet": "accept=all"})
		client := bootKernel(t, lab, "client", r, nil)
		server.Plug(t, sw, "10.0.0.1/24")
		client.Plug(t, sw, "10.0.0.2/24")
		for _, k := range []*vmtest.Kernel{server, client} {
			k.SoftRoCE(t, "eth0")
			k.AddNet(t, "tcp", "eth0")
			k.AddNet(t, "o2ib", "eth0")
		}
		client.Run(t, "ip", "address", "add", "10.0.0.3/24", "dev", "eth0")
		clientPings := func(t *testing.T) {
			for _, net := range []string{"@tcp", "@o2ib"} {
				ask(t, client, client.PingVerb(timeout)+"--source 10.0.0.2"+net+" 10.0.0.1"+net)
			}
		}
		ask(t, client, "discover 10.0.0.1@tcp")
		clientPings(t)
		before := connections(t, client)

		run := func(name string, test func(*testing.T)) {
			t.Run(name, func(t *testing.T) {
				test(t)
				clientPings(t)
				after := connections(t, client)
				allRemain(t, before, after)
				before = after
				server.CheckLog(t)
				client.CheckLog(t)
			})
		}
		root, unprivileged := cmdtest.User{On: client.Launcher}, cmdtest.User{On: client.Launcher, UID: nobody}

		run("TCP", func(t *testing.T) {
			pingAtOnce(t, root, 50, "10.0.0.1@tcp")
			root.Ping(t, "10.0.0.2@tcp")
			unprivileged.Ping(t, "10.0.0.1@tcp")
			putNowhere(t, root, "10.0.0.1@tcp")
		})
		run("NIDInUse", func(t *testing.T) {
			for _, p := range []*testproc.Process{
				root.StartPing(t, "10.0.0.1@o2ib"),
				unprivileged.StartPing(t, "10.0.0.1@o2ib"),
				root.Start(t, "serve", "--nid", "10.0.0.2@o2ib"),
				root.Start(t, "serve", "--nid", "10.0.0.2@tcp"),
			} {
				if r := p.Wait(t); r.Status != 3 || !strings.Contains(r.Output(), "10.0.0.2") {
					t.Errorf("want status 3 and the address that is in use; got %+v", r)
				}
			}
		})
		run("SecondAddress", func(t *testing.T) {
			root.With("--nid", "10.0.0.3@o2ib").Ping(t, "10.0.0.1@o2ib")
			unprivileged.With("--nid", "10.0.0.3@o2ib").Ping(t, "10.0.0.1@o2ib")
		})

		// This one comes last, as the kernel logs its refusal.
		t.Run("UnprivilegedRefused", func(t *testing.T) {
			host := lab.Host(t, "host")
			host.Plug(t, sw, "10.0.0.4/24")
			r := cmdtest.User{On: host.Launcher, UID: nobody}.StartPing(t, "10.0.0.2@tcp").Wait(t)
			if r.Status != 3 || !strings.Contains(r.Output(), "CAP_NET_BIND_SERVICE") {
				t.Errorf("want status 3 and the missing capability; got %+v", r)
			}
		})
	})
}

// pingAtOnce runs that many commands, which take the NIDs in turn.
func pingAtOnce(t *testing.T, u cmdtest.User, count int, nids ...string) {
	t.Helper()
	var pings []*testproc.Process
	for i := range count {
		pings = append(pings, u.StartPing(t, nids[i%len(nids)]))
	}
	for _, ping := range pings {
		cmdtest.PingAnswer(t, ping)
	}
}

// putNowhere sends a PUT that matches nothing. Unlike a ping, it begins with discovery.
func putNowhere(t *testing.T, u cmdtest.User, nid string) {
	t.Helper()
	u.Start(t, "send", nid, "/dev/null", "--portal", "40", "--match", "1", "--no-ack", "--timeout", cmdtest.Timeout).Succeed(t)
}

func allRemain(t *testing.T, before, after []string) {
	t.Helper()
	for _, c := range before {
		if !slices.Contains(after, c) {
			t.Errorf("the connection %s was lost", c)
		}
	}
}

// sockets names a machine's TCP connections by their ends.
func sockets(t *testing.T, on testproc.Launcher) []string {
	t.Helper()
	out := on.Sh(t, `ss -Htn state established | awk '{ print $3 "-" $4 }' | grep .`)
	return strings.Fields(out)
}

// connections names the kernel's TCP connections to the server and its queue
// pairs. One that was closed and made again gets another name.
func connections(t *testing.T, k *vmtest.Kernel) []string {
	t.Helper()
	// 2.16.1 calls its module in_kernel_ko2iblnd, which the kernel cuts short.
	out := k.Sh(t, `ss -Htn state established dst 10.0.0.1 | awk '{ print "tcp", $3, $4 }'
rdma resource show cm_id | awk '/state CONNECT .*ko2ibl/ { print "qp", $6 }'`)
	if !strings.Contains(out, "tcp ") || !strings.Contains(out, "qp ") {
		t.Fatalf("%s lacks a connection of each kind:\n%s", k.Name, out)
	}
	return strings.Split(strings.TrimSpace(out), "\n")
}
