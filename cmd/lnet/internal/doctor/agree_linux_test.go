package doctor_test

import (
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest"
)

// A fileSystem is a real one, named fs, and a gateway to its server.
//
//	10.0.0.0/24 (tcp, o2ib) -- .2 server .2 -- 10.1.0.0/24 (tcp1) -- .9 gateway .9 -- 10.0.0.0/24 (tcp2, tcp3)
type fileSystem struct {
	network
	server *vmtest.Kernel
}

const serverRelease = vmtest.Release("2.17.0")

func newFileSystem(t *testing.T) fileSystem {
	serverRelease.Need(t)
	n := newNetwork(t)
	gateway, _ := n.host(t, "gateway", "10.0.0.9", "10.1.0.9")
	root(gateway.Launcher).serve(t, "--forward --nid 10.0.0.9@tcp2,10.1.0.9@tcp1,10.0.0.9@tcp3")
	guest := vmtest.Boot(t, n.lab, "server")
	guest.Plug(t, n.near, "10.0.0.2/24")
	guest.Plug(t, n.far, "10.1.0.2/24")
	guest.SoftRoCE(t, "eth0")
	server := guest.LoadLNet(t, serverRelease, vmtest.ModuleOptions{"lnet": "avoid_asym_router_failure=0"}) // tcp2 is quiet at first
	server.AddNet(t, "tcp", "eth0")
	server.AddNet(t, "tcp1", "eth1")
	server.AddNet(t, "o2ib", "eth0")
	server.Lnetctl(t, "route add --net tcp2 --gateway 10.1.0.9@tcp1")
	server.ServeFileSystem(t, "fs", "10.0.0.2@tcp")
	return fileSystem{n, server}
}

// doctor also checks that the run leaves nothing on the MGS, and meets no MDT or OST.
func (f fileSystem) doctor(t *testing.T, u user, words string) result {
	t.Helper()
	const state = `lctl get_param -n mgs.MGS.num_exports mgs.MGS.filesystems; lctl --device MGS llog_catlist
lctl list_param 'mdt.*.exports.*' 'obdfilter.*.exports.*' | grep -v @lo || true`
	before := f.server.Sh(t, state)
	r := u.doctor(t, words)
	if after := f.server.Sh(t, state); after != before {
		t.Errorf("the server went from\n%s\nto\n%s", before, after)
	}
	return r
}

// TestRealFileSystem runs doctor on a host that has no kernel LNet.
func TestRealFileSystem(t *testing.T) {
	f := newFileSystem(t)
	host, _ := f.host(t, "client", "10.0.0.1")
	u := root(host.Launcher)
	const source, mgs = "10.0.0.2@tcp:/fs", `^ok MGS: .* runs Lustre 2\.17.* lists 2 targets of fs\nok servers: 1 of 1`
	f.server.Run(t, "dmesg", "--clear")
	f.doctor(t, u, short+source).want(t, 0, "", mgs)
	f.doctor(t, u, short+"--route tcp1=10.0.0.9@tcp2 10.1.0.2@tcp1:/fs").want(t, 0, "", mgs, "^ok ping: answered through")
	f.doctor(t, u, short+"10.0.0.2@tcp:/other").want(t, 1, "fail no-file-system")
	if log := f.server.KernelLog(t); strings.Contains(log, "Error") {
		t.Errorf("the server logged\n%s", log)
	}

	// The server answers a ping from tcp3, but has no route for an RPC's reply.
	const noRouteBack = short + "--nid 10.0.0.1@tcp3 --route tcp1=10.0.0.9@tcp3 10.1.0.2@tcp1"
	u.doctor(t, noRouteBack).want(t, 0, "", "^untested: whether 10.1.0.2@tcp1 has a route back to tcp3")
	u.doctor(t, noRouteBack+":/fs").want(t, 1, "fail likely no-way-back", "no route back to tcp3")

	// These records put the second OST in a later block of the client log.
	f.server.Sh(t, "for i in $(seq 100 120); do lctl conf_param fs-OST0000.osc.max_dirty_mb=$i; done")
	guest := vmtest.Boot(t, f.lab, "oss")
	guest.Plug(t, f.near, "10.0.0.4/24")
	oss := guest.LoadLNet(t, serverRelease, nil)
	oss.AddNet(t, "tcp", "eth0")
	oss.Load(t, "osd_wbcfs", "mgc", "osp", "ofd", "lustre")
	oss.Sh(t, `mkdir /run/OST
OSD_WBC_TGT_TYPE=OST OSD_WBC_INDEX=1 OSD_WBC_PRIMARY_MDT=1 OSD_WBC_FSNAME=fs OSD_WBC_MGS_NID=10.0.0.2@tcp mount.lustre lustre-wbcfs /run/OST`)
	u.doctor(t, short+source).want(t, 0, "", "lists 3 targets of fs\nok servers: 2 of 2")
	filter(t, host, "output", "ip daddr 10.0.0.4 drop")
	u.doctor(t, short+source).want(t, 1, "fail server-down", `do not answer: 10.0.0.4@tcp \(OST0001\)`)
	f.server.Sh(t, "lctl conf_param fs-OST0001.osc.active=0")
	u.doctor(t, short+source).want(t, 0, "", "^ok servers: 1 of 1")
}

// TestAgreesWithMount sets a client's kernel up in many ways, right and wrong, and
// tries both doctor and a mount.
func TestAgreesWithMount(t *testing.T) {
	f := newFileSystem(t)
	guest := vmtest.Boot(t, f.lab, "client")
	guest.Plug(t, f.near, "10.0.0.1/24")
	guest.Plug(t, f.lab.Switch(t), "10.7.0.1/24")
	guest.SoftRoCE(t, "eth0")
	client := guest.LoadLNet(t, serverRelease, vmtest.ModuleOptions{"lnet": "lnet_transaction_timeout=15"})
	client.Load(t, "ksocklnd", "ko2iblnd", "lustre", "mgc", "osc")
	client.Sh(t, "mkdir /run/fs; lctl set_param timeout=20 at_min=0") // A mount then fails sooner.
	u := root(client.Launcher)

	setUp := func(t *testing.T, commands string) {
		const forget = `for nid in $(lnetctl peer show | awk '/primary nid:/ && !/@lo|10.1.0.9/ {print $NF}'); do lnetctl peer del --prim_nid $nid --force || true; done`
		client.Sh(t, `lnetctl route show | awk '/net:/ {net = $NF} /gateway:/ {print net, $NF}' |
	while read net gateway; do lnetctl route del --net $net --gateway $gateway; done
for net in $(lctl list_nids | cut -d@ -f2); do lnetctl net del --net $net; done
`+forget)
		f.server.Sh(t, forget) // It would go on sending to the NIDs of the last set-up.
		for words := range strings.SplitSeq(commands, ";") {
			if words != "" {
				client.Lnetctl(t, strings.Replace(words, "net add", "net add --skip-mr-route-setup", 1))
			}
		}
		if strings.Contains(commands, "--gateway 10.0.0.9") {
			awaitState(t, client.Launcher, "lnetctl route show -v --net tcp1", "state: up")
		}
	}
	// The finding is empty if a mount should work.
	agree := func(t *testing.T, r result, mount testproc.Result, finding string) {
		t.Helper()
		t.Logf("doctor's status is %d, and mount's %d: %s", r.status, mount.Status, mount.Output())
		if (r.status == 0) != (mount.Status == 0) || r.OK != (finding == "") || !r.OK && !strings.Contains(r.text, " "+finding+": ") {
			t.Errorf("want the finding %q", finding)
		}
	}

	const onTCP = "net add --net tcp --if eth0"
	for _, c := range []struct{ name, setUp, source, finding string }{
		{"Direct", onTCP, "10.0.0.2@tcp:/fs", ""},
		{"SecondNID", onTCP, "10.1.0.2@tcp1,10.0.0.2@tcp:/fs", ""},
		{"SpareNetwork", "net add --net tcp7 --if eth1;" + onTCP, "10.0.0.2@tcp:/fs", ""},
		{"Routed", "net add --net tcp2 --if eth0;route add --net tcp1 --gateway 10.0.0.9@tcp2", "10.1.0.2@tcp1:/fs", ""},
		{"WrongName", onTCP, "10.0.0.2@tcp:/other", "no-file-system"},
		{"NoNetwork", "", "10.0.0.2@tcp:/fs", "no-route"},
		{"OtherNetwork", "net add --net tcp5 --if eth0", "10.0.0.2@tcp:/fs", "no-route"},
		{"NoRoute", "net add --net tcp2 --if eth0", "10.1.0.2@tcp1:/fs", "no-route"},
		{"SecondFailoverNode", onTCP, "10.0.0.77@tcp:10.0.0.2@tcp:/fs", ""},
		{"RDMA", "net add --net o2ib --if eth0", "10.0.0.2@o2ib:/fs", ""},
	} {
		t.Run(c.name, func(t *testing.T) {
			setUp(t, c.setUp)
			r := f.doctor(t, u, short+c.source)
			mount := client.Try(t, "mount.lustre", c.source, "/run/fs")
			agree(t, r, mount, c.finding)
			if mount.Status != 0 {
				return
			}
			defer client.Run(t, "umount", "/run/fs")
			if c.name == "Direct" || c.name == "Routed" || c.name == "RDMA" { // The mount must not notice a run beside it.
				const connections = "lctl get_param -n mgc.*.import mdc.*.import | grep -E 'state|connection_attempts'"
				before := client.Sh(t, connections)
				if r := u.doctor(t, short+c.source); !r.OK {
					t.Error("doctor fails beside the mount")
				}
				if after := client.Sh(t, "echo data >/run/fs/file; sync; "+connections); after != before {
					t.Errorf("the mount went from\n%s\nto\n%s", before, after)
				}
			}
		})
	}

	// A mount takes three minutes to give up on a silent MGS, so these wait together.
	t.Run("Silent", func(t *testing.T) {
		// With discovery, a set-up could use the networks of another.
		setUp(t, "set discovery 0;net add --net tcp --if eth1;net add --net tcp5 --if eth0;net add --net o2ib5 --if eth0;net add --net tcp3 --if eth0;"+
			"route add --net tcp4 --gateway 10.0.0.78@tcp5;route add --net tcp1 --gateway 10.0.0.9@tcp3")
		for finding, source := range map[string]string{
			"wrong-interface": "10.0.0.2@tcp:/fs",
			"wrong-net":       "10.0.0.2@tcp5:/fs",
			"host-down":       "10.0.0.77@tcp5:/fs",
			"gateway-down":    "10.1.0.2@tcp4:/fs",
			"no-way-back":     "10.1.0.2@tcp1:/fs",
			"unreachable":     "10.0.0.2@o2ib5:/fs",
		} {
			r := u.doctor(t, short+source)
			client.Run(t, "mkdir", "/run/"+finding)
			mount := client.Start(t, "mount.lustre", source, "/run/"+finding)
			defer func() { agree(t, r, mount.Wait(t), finding) }()
		}
	})
}

// TestReadsEachRelease judges a routed client's kernel, by debugfs and then by lnetctl.
// A ping must also find the port that ko2iblnd was given.
func TestReadsEachRelease(t *testing.T) {
	vmtest.EachRelease(t, func(t *testing.T, release vmtest.Release) {
		n := newNetwork(t)
		gateway, _ := n.host(t, "gateway", "10.0.0.9", "10.1.0.9")
		far, _ := n.host(t, "far", "10.1.0.2")
		root(gateway.Launcher).serve(t, "--port 6988 --forward --nid 10.0.0.9@tcp,10.1.0.9@tcp1")
		root(far.Launcher).serve(t, "--port 6988 --nid 10.1.0.2@tcp1 --route tcp=10.1.0.9@tcp1")
		guest := vmtest.Boot(t, n.lab, "client")
		guest.Plug(t, n.near, "10.0.0.1/24")
		k := guest.LoadLNet(t, release, vmtest.ModuleOptions{"lnet": "accept_port=6988 networks=tcp7(eth0)", "ko2iblnd": "service=6987"})
		u := root(k.Launcher)
		const target = ample + "10.1.0.2@tcp1"
		k.Lnetctl(t, "lnet unconfigure")
		u.doctor(t, ample).want(t, 0, "", "not configured, by the lnet module's parameters", "^ok interface: 10.0.0.1@tcp7")
		k.Lnetctl(t, "lnet configure")
		k.AddNet(t, "tcp", "eth0")
		u.doctor(t, target).want(t, 1, "fail no-route, note nid-owned", "it has not met")
		k.Lnetctl(t, "route add --net tcp1 --gateway 10.0.0.9@tcp")
		awaitState(t, k.Launcher, "lnetctl route show -v", "state: up")
		k.Lnetctl(t, "ping 10.1.0.2@tcp1")
		before := k.Lnetctl(t, "export --backup")
		for _, step := range []string{"true", "umount /sys/kernel/debug"} {
			k.Sh(t, step)
			u.doctor(t, target).want(t, 0, "note nid-owned", "as it runs", "^ok ping: answered through 10.0.0.9@tcp", "10.1.0.2@tcp1 has health 1000")
			u.start(t, "ping -c 1 "+target).Succeed(t)
		}
		if after := k.Lnetctl(t, "export --backup"); after != before {
			t.Errorf("the kernel's configuration went from\n%s\nto\n%s", before, after)
		}

		onRoCE, ports := n.host(t, "roce", "10.0.0.8")
		ports[0].SetMTU(t, 9000)
		root(onRoCE.Launcher).serve(t, "--port 6987 --nid 10.0.0.8@o2ib")
		k.SoftRoCE(t, "eth0")
		k.Load(t, "ko2iblnd")
		u.start(t, "ping -c 1 "+ample+"10.0.0.8@o2ib").Succeed(t)
	})
}
