package rivals

import (
	"fmt"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest"
)

// BenchmarkSoftRoCE runs between two emulated guests.
func BenchmarkSoftRoCE(b *testing.B) {
	lnet := testenv.Build(b, "./cmd/lnet")
	testenv.NeedTool(b, "ib_write_bw")
	client, server := vmtest.Pair(b)
	contest{
		name: "put-1M", rival: "ib_write_bw", measure: bandwidth, goal: 0.95,
		ours: func(b *testing.B) float64 {
			defer serve(b, server.Launcher, "listening", lnet+" serve --nid 10.0.0.2@o2ib")()
			return lnetBench(b, client.Launcher, lnet, bandwidth, "10.0.0.2@o2ib --size 1M --depth 8 --count 200")
		},
		theirs: func(b *testing.B) float64 {
			const tool = "ib_write_bw -R -F -d rxe0 -s 1048576 -n 200"
			defer serve(b, server.Launcher, "Waiting for client", tool)()
			awaitSuccess(b, server.Launcher, "rdma resource show cm_id | grep -q LISTEN") // It says that it waits before it listens.
			return (1 << 20) * figure(b, client.Sh(b, tool+" 10.0.0.2"), `^ *1048576 +\d+ +[\d.]+ +([\d.]+)`)
		},
	}.run(b)
}

// selftestWork lists the loads of the selftest rows.
var selftestWork = []struct {
	name, flags string
	measure     measure
}{{"write-1M", "--op put --size 1M", bandwidth}, {"ping", "--op ping", rate}}

// BenchmarkSelftest has one console measure two kernels, and then two of our
// members in the same two emulated guests.
func BenchmarkSelftest(b *testing.B) {
	const release = vmtest.Release("2.17.0")
	release.Need(b)
	lnet := testenv.Build(b, "./cmd/lnet")
	client, server := vmtest.Pair(b)
	client.Sh(b, "ip address add 10.0.0.3/24 dev eth0") // the console's
	for _, guest := range []*vmtest.Guest{client, server} {
		kernel := guest.LoadLNet(b, release, vmtest.ModuleOptions{"lnet": "lnet_peer_discovery_disabled=1"}) // or its two nets become rails
		kernel.Load(b, "lnet_selftest")
		kernel.AddNet(b, "tcp", "eth0")
		kernel.AddNet(b, "o2ib", "eth0")
	}
	for _, net := range []string{"tcp", "o2ib"} {
		for _, work := range selftestWork {
			words := fmt.Sprintf("--nid 10.0.0.3@%s --from 10.0.0.1@%[1]s --to 10.0.0.2@%[1]s --depth 8 --warmup 1s --time 4s %s", net, work.flags)
			contest{
				name: net + "-" + work.name, rival: "kernel LNet " + string(release), measure: work.measure, goal: 1.2,
				ours: func(b *testing.B) float64 {
					const member = " serve --selftest --port 9988 --nid "
					defer serve(b, client.Launcher, "listening", lnet+member+"10.0.0.1@"+net)()
					defer serve(b, server.Launcher, "listening", lnet+member+"10.0.0.2@"+net)()
					return lnetBench(b, client.Launcher, lnet, work.measure, words+" --port 9988")
				},
				theirs: func(b *testing.B) float64 { return lnetBench(b, client.Launcher, lnet, work.measure, words) },
			}.run(b)
		}
	}
}
