package rivals

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest"
)

const haproxyConfig = `global
	maxconn 100
listen iperf3
	mode tcp
	bind 10.0.0.9:5201
	option splice-request
	option splice-response
	timeout connect 1m
	timeout client 1m
	timeout server 1m
	server far 10.1.0.2:5201
`

// BenchmarkForward has three namespaces on two veth pairs. No side is pinned.
//
//	client .1 -- 10.0.0.0/24 -- .9 router .9 -- 10.1.0.0/24 -- .2 server
func BenchmarkForward(b *testing.B) {
	lnet := testenv.Build(b, "./cmd/lnet")
	testenv.NeedTool(b, "iperf3")
	testenv.NeedTool(b, "haproxy")
	lab := nstest.New(b)
	client, router, server := lab.Host(b, "client"), lab.Host(b, "router"), lab.Host(b, "server")
	for i, end := range []*nstest.Host{client, server} {
		own, routers := nstest.Cable(b, end, router)
		own.AddAddress(b, fmt.Sprintf("10.%d.0.%d/24", i, 1+i))
		routers.AddAddress(b, fmt.Sprintf("10.%d.0.9/24", i))
	}
	setCongestion(b, client, router, server)
	config := filepath.Join(b.TempDir(), "haproxy.cfg")
	if err := os.WriteFile(config, []byte(haproxyConfig), 0o644); err != nil {
		b.Fatal(err)
	}
	contest{
		name: "put-1M", rival: "iperf3 through HAProxy", measure: bandwidth, goal: 1.5,
		ours: func(b *testing.B) float64 {
			defer serve(b, router.Launcher, "listening", lnet+" serve --forward --nid 10.0.0.9@tcp,10.1.0.9@tcp1")()
			defer serve(b, server.Launcher, "listening", lnet+" serve --nid 10.1.0.2@tcp1 --route tcp=10.1.0.9@tcp1")()
			return lnetBench(b, client.Launcher, lnet, bandwidth, "10.1.0.2@tcp1 --route tcp1=10.0.0.9@tcp --time 3s --size 1M --depth 8")
		},
		theirs: func(b *testing.B) float64 {
			defer router.Start(b, "haproxy", "-db", "-f", config).Stop(b)
			awaitSuccess(b, router.Launcher, "ss -Hltn sport 5201 | grep -q .")
			return iperf3Stream(b, client, server, "10.0.0.9")
		},
	}.run(b)
}

// BenchmarkSelftestRouted sets our router beside a kernel's, each in an emulated guest.
// The members are kernels in two more guests, which use most of the processor time, and then
// our nodes in namespaces, which leave the router as the limit.
//
//	members .1, .11 -- 10.0.0.0/24 -+- tcp2 - .8 kernel router .8 - tcp3 -+- 10.1.0.0/24 -- .1, .11 members
//	                                +- tcp4 - .9  our router   .9 - tcp5 -+
func BenchmarkSelftestRouted(b *testing.B) {
	const release = vmtest.Release("2.17.0")
	const kernelRouter, ourRouter = 8, 9
	release.Need(b)
	lnet := testenv.Build(b, "./cmd/lnet")
	lab := nstest.New(b)
	sides := []*nstest.Switch{lab.Switch(b), lab.Switch(b)}
	address := func(side, host int) string { return fmt.Sprintf("10.%d.0.%d", side, host) }
	net := func(side, router int) string { return fmt.Sprint("tcp", 2+2*(router-kernelRouter)+side) }
	nid := func(side, host, router int) string { return address(side, host) + "@" + net(side, router) }
	// With discovery, a member's two networks would become rails.
	options := vmtest.ModuleOptions{"lnet": "lnet_peer_discovery_disabled=1 avoid_asym_router_failure=0"}

	console, theirs, ours := lab.Host(b, "console"), vmtest.Boot(b, lab, "theirs").LoadLNet(b, release, options), vmtest.Boot(b, lab, "ours")
	for side, sw := range sides {
		console.Plug(b, sw, address(side, 3)+"/24").SetMTU(b, 9000)
		ours.Plug(b, sw, address(side, ourRouter)+"/24")
		theirs.Plug(b, sw, address(side, kernelRouter)+"/24")
		theirs.AddNet(b, net(side, kernelRouter), fmt.Sprint("eth", side))
	}
	theirs.Forward(b)
	defer serve(b, ours.Launcher, "listening", lnet+" serve --forward --nid "+nid(0, ourRouter, ourRouter)+","+nid(1, ourRouter, ourRouter))()

	const kernelMember, ourMember = 1, 11
	var kernels [2]*vmtest.Kernel
	var hosts [2]*nstest.Host
	for side, sw := range sides {
		hosts[side] = lab.Host(b, fmt.Sprint("host", side))
		hosts[side].Plug(b, sw, address(side, ourMember)+"/24").SetMTU(b, 9000)
		k := vmtest.Boot(b, lab, fmt.Sprint("kernel", side)).LoadLNet(b, release, options)
		k.Plug(b, sw, address(side, kernelMember)+"/24")
		k.Load(b, "lnet_selftest")
		for _, router := range []int{kernelRouter, ourRouter} {
			k.AddNet(b, net(side, router), "eth0")
			k.Lnetctl(b, "route add --net "+net(1-side, router)+" --gateway "+nid(side, router, router))
		}
		kernels[side] = k
	}
	for _, router := range []int{kernelRouter, ourRouter} {
		awaitSuccess(b, kernels[0].Launcher, "lnetctl ping "+nid(1, kernelMember, router))
	}

	for _, member := range []int{kernelMember, ourMember} {
		for _, work := range selftestWork {
			through := func(router int) func(*testing.B) float64 {
				return func(b *testing.B) float64 {
					for side, host := range hosts {
						if member == ourMember {
							defer serve(b, host.Launcher, "listening", fmt.Sprintf("%s serve --selftest --nid %s --route %s=%s",
								lnet, nid(side, member, router), net(1-side, router), nid(side, router, router)))()
						}
					}
					return lnetBench(b, console.Launcher, lnet, work.measure, fmt.Sprintf("--nid %s,%s --from %s --to %s --depth 8 --warmup 1s --time 4s %s",
						nid(0, 3, router), nid(1, 3, router), nid(0, member, router), nid(1, member, router), work.flags))
				}
			}
			name := map[int]string{kernelMember: "kernels-", ourMember: "lnet-"}[member] + work.name
			contest{name, "kernel router " + string(release), work.measure, 1.5, through(ourRouter), through(kernelRouter)}.run(b)
		}
	}
}
