package doctor_test

import (
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/vmtest"
)

// TestAgreesWithMount sets a client's kernel up in many ways, right and wrong, and
// tries both doctor and a mount.
//
//	client .1 -- 10.0.0.0/24 (tcp) -- .2 server .2 -- 10.1.0.0/24 (tcp1) -- .9 gateway .9 -- 10.0.0.0/24 (tcp2)
func TestAgreesWithMount(t *testing.T) {
	const release = vmtest.Release("2.17.0")
	release.Need(t)
	n := newNetwork(t)
	gateway, _ := n.host(t, "gateway", "10.0.0.9", "10.1.0.9")
	clientGuest, serverGuest := vmtest.Boot(t, n.lab, "client"), vmtest.Boot(t, n.lab, "server")
	clientGuest.Plug(t, n.near, "10.0.0.1/24")
	clientGuest.Plug(t, n.lab.Switch(t), "10.7.0.1/24")
	serverGuest.Plug(t, n.near, "10.0.0.2/24")
	serverGuest.Plug(t, n.far, "10.1.0.2/24")
	root(gateway.Launcher).serve(t, "--forward --nid 10.0.0.9@tcp2,10.1.0.9@tcp1,10.0.0.9@tcp3")
	server := serverGuest.LoadLNet(t, release, vmtest.ModuleOptions{"lnet": "avoid_asym_router_failure=0"}) // tcp2 is quiet at first
	server.AddNet(t, "tcp", "eth0")
	server.AddNet(t, "tcp1", "eth1")
	server.Lnetctl(t, "route add --net tcp2 --gateway 10.1.0.9@tcp1")
	server.ServeFileSystem(t, "fs", "10.0.0.2@tcp")
	client := clientGuest.LoadLNet(t, release, vmtest.ModuleOptions{"lnet": "lnet_transaction_timeout=15"}) // so that a mount fails sooner
	client.Load(t, "ksocklnd", "lustre", "mgc", "osc")
	client.Sh(t, "mkdir /run/fs; lctl set_param timeout=12 at_min=0") // The MGC's patience follows from these.

	const onTCP, routed = "net add --net tcp --if eth0", "net add --net tcp2 --if eth0;route add --net tcp1 --gateway "
	for _, c := range []struct {
		name, setUp, source string
		finding             string // empty if a mount works
	}{
		{"Direct", onTCP, "10.0.0.2@tcp:/fs", ""},
		{"SecondNID", onTCP, "10.1.0.2@tcp1,10.0.0.2@tcp:/fs", ""},
		{"SpareNetwork", "net add --net tcp7 --if eth1;" + onTCP, "10.0.0.2@tcp:/fs", ""},
		{"Routed", routed + "10.0.0.9@tcp2", "10.1.0.2@tcp1:/fs", ""},
		{"WrongName", onTCP, "10.0.0.2@tcp:/other", "no-file-system"},
		{"NoNetwork", "", "10.0.0.2@tcp:/fs", "no-route"},
		{"OtherNetwork", "net add --net tcp5 --if eth0", "10.0.0.2@tcp:/fs", "no-route"},
		{"NoRoute", "net add --net tcp2 --if eth0", "10.1.0.2@tcp1:/fs", "no-route"},
		{"SecondFailoverNode", onTCP, "10.0.0.77@tcp:10.0.0.2@tcp:/fs", ""},
		{"WrongInterface", "net add --net tcp --if eth1", "10.0.0.2@tcp:/fs", "wrong-interface"},
		{"WrongNumber", "net add --net tcp5 --if eth0", "10.0.0.2@tcp5:/fs", "wrong-net"},
		{"HostDown", onTCP, "10.0.0.77@tcp:/fs", "host-down"},
		{"GatewayDown", routed + "10.0.0.77@tcp2", "10.1.0.2@tcp1:/fs", "gateway-down"},
		{"NoRouteBack", "net add --net tcp3 --if eth0;route add --net tcp1 --gateway 10.0.0.9@tcp3", "10.1.0.2@tcp1:/fs", "no-way-back"},
	} {
		t.Run(c.name, func(t *testing.T) {
			client.Sh(t, `lnetctl route show | awk '/net:/ {net = $NF} /gateway:/ {print net, $NF}' |
	while read net gateway; do lnetctl route del --net $net --gateway $gateway; done
for net in $(lctl list_nids | cut -d@ -f2); do lnetctl net del --net $net; done
for nid in $(lnetctl peer show | awk '/primary nid:.*@tcp/ {print $NF}'); do lnetctl peer del --prim_nid $nid --force || true; done`)
			for words := range strings.SplitSeq(c.setUp, ";") {
				if words != "" {
					client.Lnetctl(t, strings.Replace(words, "net add", "net add --skip-mr-route-setup", 1))
				}
			}
			const clients = "lctl get_param -n mgs.MGS.num_exports mdt.*.num_exports obdfilter.*.num_exports"
			before := server.Sh(t, clients)
			r := root(client.Launcher).doctor(t, "--timeout=12s "+c.source)
			if after := server.Sh(t, clients); after != before {
				t.Errorf("the server's exports went from %q to %q", before, after)
			}
			mount := client.Try(t, "mount.lustre", c.source, "/run/fs")
			t.Logf("mount's status is %d: %s", mount.Status, mount.Output())
			if mount.Status == 0 {
				client.Sh(t, "echo data >/run/fs/file && sync && umount /run/fs")
			}
			if r.OK != (mount.Status == 0) || r.OK != (c.finding == "") || !r.OK && !strings.Contains(r.text, " "+c.finding+": ") {
				t.Errorf("doctor's status is %d, want the finding %q; mount gives %+v", r.status, c.finding, mount)
			}
		})
	}
}

// TestReadsEachRelease judges a routed client's kernel, by debugfs and then by lnetctl.
func TestReadsEachRelease(t *testing.T) {
	vmtest.EachRelease(t, func(t *testing.T, release vmtest.Release) {
		n := newNetwork(t)
		gateway, _ := n.host(t, "gateway", "10.0.0.9", "10.1.0.9")
		far, _ := n.host(t, "far", "10.1.0.2")
		root(gateway.Launcher).serve(t, "--port 6988 --forward --nid 10.0.0.9@tcp,10.1.0.9@tcp1")
		root(far.Launcher).serve(t, "--port 6988 --nid 10.1.0.2@tcp1 --route tcp=10.1.0.9@tcp1")
		guest := vmtest.Boot(t, n.lab, "client")
		guest.Plug(t, n.near, "10.0.0.1/24")
		k := guest.LoadLNet(t, release, vmtest.ModuleOptions{"lnet": "accept_port=6988 networks=tcp7(eth0)"})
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
	})
}
