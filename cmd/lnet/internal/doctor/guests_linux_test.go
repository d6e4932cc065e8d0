package doctor_test

import (
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest"
)

// withQueueDepth returns flags that make a node on the guest ask for that depth.
func withQueueDepth(t *testing.T, g *vmtest.Guest, depth string) string {
	path := "/run/depth" + depth + ".conf"
	g.WriteFile(t, path, []byte("options ko2iblnd peer_credits="+depth+"\n"))
	return "--config " + path + " "
}

// TestRDMA has both ends in one guest, at two addresses of its Soft-RoCE device.
func TestRDMA(t *testing.T) {
	lab := nstest.New(t)
	g := vmtest.Boot(t, lab, "g")
	g.Plug(t, lab.Switch(t), "10.0.0.1/24", "10.0.0.2/24", "10.0.0.3/24")
	u := root(g.Launcher)
	const from, to = ample + "--nid 10.0.0.1@o2ib ", "10.0.0.2@o2ib"

	t.Run("NoDevice", func(t *testing.T) {
		u.doctor(t, ample+"--verbs kernel 10.0.0.9@o2ib").want(t, 3, "fail no-rdma-device", `rdma link add`)
	})
	g.SoftRoCE(t, "eth0")
	t.Run("NothingListening", func(t *testing.T) {
		u.doctor(t, from+to).want(t, 1, "fail nothing-listening", `^ok connect`, `nothing listens on rdma_cm port 987`)
	})
	u.serve(t, withQueueDepth(t, g, "8")+"--nid "+to)
	t.Run("Healthy", func(t *testing.T) {
		u.doctor(t, from+to).want(t, 0, "", `^ok RDMA: rxe0 port 1 is active`, `^ok handshake: .*queue depth 8`, `^ok large: 3976 B`)
	})
	t.Run("QueueDepth", func(t *testing.T) {
		u.doctor(t, withQueueDepth(t, g, "32")+from+to).want(t, 0, "warn queue-depth", `rejects a queue depth of 32.*accepts 8`)
	})
	t.Run("WrongNet", func(t *testing.T) {
		u.serve(t, "--nid 10.0.0.3@o2ib2")
		u.doctor(t, from+"10.0.0.3@o2ib").want(t, 1, "fail wrong-net", `use 10.0.0.3@o2ib2,`)
	})
	t.Run("NIDOwned", func(t *testing.T) {
		u.doctor(t, ample+"--nid "+to+" 10.0.0.9@o2ib").want(t, 3, "fail nid-owned", `ip address add`)
	})
	t.Run("Memlock", func(t *testing.T) {
		limited := func(bytes string) user {
			return user{on: g.Launcher, prefix: []string{"prlimit", "--memlock=" + bytes, "setpriv", "--bounding-set=-ipc_lock"}}
		}
		limited("65536").doctor(t, from+to).want(t, 3, "fail low-memlock", `ulimit -l`)
		limited("8388608").doctor(t, from+to).want(t, 0, "warn low-memlock", `^ok large`)
	})
	t.Run("PortDown", func(t *testing.T) {
		g.Sh(t, "ip link set eth0 down")
		u.doctor(t, from+to).want(t, 3, "fail port-down", `rxe0 port 1 is down`)
	})
}

// TestKernel has a kernel with tcp and o2ib networks, and a client guest that
// later loads a kernel LNet of its own.
//
//	host .3, client .1 -- 10.0.0.0/24 -- .2 server .2 -- 10.1.0.0/24 -- .3 far
func TestKernel(t *testing.T) {
	vmtest.EachRelease(t, func(t *testing.T, release vmtest.Release) {
		n := newNetwork(t)
		host, hostPorts := n.host(t, "host", "10.0.0.3")
		far, _ := n.host(t, "far", "10.1.0.3")
		client, server := vmtest.Boot(t, n.lab, "client"), vmtest.Boot(t, n.lab, "server")
		client.Plug(t, n.near, "10.0.0.1/24", "10.0.0.11/24")
		port := server.Plug(t, n.near, "10.0.0.2/24")
		server.Plug(t, n.far, "10.1.0.2/24")
		client.SoftRoCE(t, "eth0")
		server.SoftRoCE(t, "eth0")
		k := server.LoadLNet(t, release, nil)
		k.AddNet(t, "tcp1", "eth0")
		k.AddNet(t, "o2ib1", "eth0")
		k.AddNet(t, "tcp2", "eth1")
		onHost, inGuest := root(host.Launcher), root(client.Launcher)
		const overTCP, overRDMA = "10.0.0.2@tcp1", "10.0.0.2@o2ib1"
		check := func(name string, test func(*testing.T), logged ...string) {
			t.Run(name, func(t *testing.T) {
				test(t)
				k.CheckLog(t, logged...)
			})
		}

		check("Healthy", func(t *testing.T) {
			onHost.doctor(t, ample+overTCP).want(t, 0, "", `^ok large`)
			inGuest.doctor(t, ample+overRDMA).want(t, 0, "", `^ok large: 3976 B`, `^ok large: 64 KiB`)
		})
		check("AcceptSecure", func(t *testing.T) {
			user{on: host.Launcher, uid: nobody}.doctor(t, ample+overTCP).want(t, 3, "fail likely source-port")
		}, "insecure port")
		check("WrongNet", func(t *testing.T) {
			onHost.doctor(t, ample+peer).want(t, 1, "fail wrong-net", "use "+overTCP)
			inGuest.doctor(t, ample+"10.0.0.2@o2ib").want(t, 1, "fail wrong-net", "use "+overRDMA)
		}, "No matching NI", "bad dst nid")
		check("QueueDepth", func(t *testing.T) {
			inGuest.doctor(t, withQueueDepth(t, client, "32")+ample+"--nid 10.0.0.1@o2ib1 "+overRDMA).want(t, 0, "warn queue-depth", `rejects a queue depth of 32.*accepts 8`)
		}, "queue depth too large")
		check("Router", func(t *testing.T) {
			const routed = ample + "--route tcp2=" + overTCP + " 10.1.0.3@tcp2"
			onHost.doctor(t, routed).want(t, 1, "fail not-forwarding", `routing is off`)
			k.Forward(t)
			root(far.Launcher).serve(t, "--nid 10.1.0.3@tcp2 --route tcp1=10.1.0.2@tcp2")
			awaitState(t, far.Launcher, lnetPath(t)+" ping -c 1 "+ample+"10.1.0.2@tcp2", "router")
			onHost.doctor(t, routed).want(t, 0, "", `^ok ping: answered through `+overTCP)
			k.Lnetctl(t, "set routing 0")
		})
		check("Asymmetric", func(t *testing.T) {
			for _, number := range []string{"8", "9"} {
				gateway, _ := n.host(t, "g"+number, "10.0.0."+number, "10.1.0."+number)
				root(gateway.Launcher).serve(t, "--forward --nid 10.0.0."+number+"@tcp,10.1.0."+number+"@tcp2")
			}
			k.Lnetctl(t, "route add --net tcp --gateway 10.1.0.9@tcp2")
			defer k.Lnetctl(t, "route del --net tcp --gateway 10.1.0.9@tcp2")
			awaitState(t, k.Launcher, "lnetctl route show -v", "state: up")
			onHost.doctor(t, ample+"--route tcp2=10.0.0.8@tcp,tcp2=10.0.0.9@tcp 10.1.0.2@tcp2").want(t, 0, "warn asymmetric-route",
				`went through 10.0.0.8@tcp, and came back through 10.0.0.9@tcp`)
		})
		check("BesideKernel", func(t *testing.T) {
			own := client.LoadLNet(t, release, vmtest.ModuleOptions{"lnet": "accept=all"})
			own.AddNet(t, "tcp1", "eth0")
			own.AddNet(t, "o2ib1", "eth0")
			own.Lnetctl(t, "discover "+overTCP)
			own.Lnetctl(t, "ping "+overRDMA)
			// A kernel's first dial can fail, and doctor rightly warns of the health that this costs.
			awaitState(t, own.Launcher, "lnetctl peer show -v 2 --nid "+overTCP, `(?s)(health value: 1000.*){3}`)
			const state = "lnetctl peer show --nid 10.0.0.1@tcp1; rdma resource show cm_id; lctl --net tcp1 conn_list | grep 12345-10.0.0.1@"
			before := k.Sh(t, state)
			inGuest.doctor(t, ample+overTCP).want(t, 0, "note nid-owned, note nid-owned", `kernel LNet already owns 10.0.0.1@tcp1`, `^skip rail: `+overRDMA, `^ok dial-back`)
			inGuest.doctor(t, ample+overRDMA).want(t, 0, "note nid-owned, note nid-owned", `^ok kernel ping: `+overRDMA+` answered; it lists .*`+overTCP)
			inGuest.doctor(t, ample+"--no-kernel "+overRDMA).want(t, 3, "fail nid-owned", `ko2iblnd`)
			inGuest.doctor(t, ample).want(t, 0, "note nid-owned, note nid-owned")
			if after := k.Sh(t, state); after != before {
				t.Errorf("the server's view of the client went from\n%s\nto\n%s", before, after)
			}
			inGuest.doctor(t, ample+"--nid 10.0.0.11@o2ib1 "+overRDMA).want(t, 0, "", `^ok large`)
			own.Lnetctl(t, "ping "+overRDMA)

			// A kernel names an unprivileged dialer by the address that it sees.
			hostPorts[0].AddAddress(t, "10.0.0.33/24")
			host.Nft(t, "table ip nat { chain out { type nat hook postrouting priority 100; ip daddr 10.0.0.1 snat to 10.0.0.33; }; }")
			user{on: host.Launcher, uid: nobody}.doctor(t, ample+"10.0.0.1@tcp1").want(t, 0, "warn nat", `sees 10.0.0.3@tcp1 as 10.0.0.33@tcp1`)
			own.CheckLog(t)
			inGuest.doctor(t, short+"10.0.0.77@o2ib1").want(t, 1, "fail likely host-down, note nid-owned, note nid-owned")
		})
		t.Run("MTU", func(t *testing.T) {
			hostPorts[0].SetMTU(t, 9000)
			sendWholePackets(t, host, "eth0")
			port.Outer.SetMTU(t, 1500)
			onHost.doctor(t, short+"--nid 10.0.0.3@tcp1 "+overTCP).want(t, 1, "fail likely mtu-mismatch")
			inGuest.doctor(t, "--timeout=1m --nid 10.0.0.11@o2ib1 "+overRDMA).want(t, 1, "fail likely mtu-mismatch")
		})
	})
}
