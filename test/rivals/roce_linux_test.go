package rivals

import (
	"fmt"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest"
)

// BenchmarkRoCE runs RoCE in software between two namespaces on a veth pair, with
// an MTU of 9000. No side is pinned.
func BenchmarkRoCE(b *testing.B) {
	lnet := testenv.Build(b, "./cmd/lnet")
	for _, tool := range []string{"iperf3", "sockperf", "ethtool"} {
		testenv.NeedTool(b, tool)
	}
	lab := nstest.New(b)
	client, server := lab.Host(b, "client"), lab.Host(b, "server")
	near, far := nstest.Cable(b, client, server)
	near.AddAddress(b, "10.0.0.1/24")
	far.AddAddress(b, "10.0.0.2/24")
	near.SetMTU(b, 9000)
	far.SetMTU(b, 9000)
	setCongestion(b, client, server)

	const bulk = "--size 1M --depth 8"
	ours := func(m measure, verbs, work string) func(*testing.B) float64 {
		return func(b *testing.B) float64 {
			defer serve(b, server.Launcher, "listening", lnet+" serve --nid 10.0.0.2@o2ib --verbs "+verbs)()
			return lnetBench(b, client.Launcher, lnet, m, "10.0.0.2@o2ib --time 3s --verbs "+verbs+" "+work)
		}
	}
	iperf3 := func(flags string) func(*testing.B) float64 {
		return func(b *testing.B) float64 {
			defer serve(b, server.Launcher, "listening", "iperf3 -s")()
			return 1024 * figure(b, client.Sh(b, "iperf3 -c 10.0.0.2 -t 3 -f K "+flags), `([\d.]+) KBytes/sec .*receiver`)
		}
	}
	sockperf := func(b *testing.B) float64 {
		defer serve(b, server.Launcher, "block on socket", "sockperf server -i 10.0.0.2")()
		return figure(b, client.Sh(b, "sockperf pp --full-rtt -i 10.0.0.2 -m 64 -t 3"), `percentile 50.000 = +([\d.]+)`)
	}
	contest{"put-1M", "iperf3 over TCP", bandwidth, 0.6, ours(bandwidth, "udp", bulk), iperf3("-l 1M")}.run(b)
	contest{"round-trip", "sockperf over UDP", roundTrip, 1.2, ours(roundTrip, "udp", "--size 64 --depth 1"), sockperf}.run(b)

	// A veth otherwise passes a segmented send on whole, which no cable does.
	client.Sh(b, "ethtool -K eth0 tx-udp-segmentation off")
	for _, verbs := range []string{"udp", "xdp"} {
		contest{"packets-" + verbs, "iperf3 over UDP", bandwidth, 1.5, ours(bandwidth, verbs, bulk), iperf3("-u -b 0 -l 4096")}.run(b)
	}

	near.Shape(b, "1gbit")
	withLoss := func(percent float64) func(*testing.B) float64 {
		return func(b *testing.B) float64 {
			near.Lose(b, percent)
			far.Lose(b, percent)
			return ours(bandwidth, "udp", bulk)(b) // lnet bench fails if any message does
		}
	}
	contest{"loss", "no loss", bandwidth, 0.4, withLoss(1), withLoss(0)}.run(b)
}

// BenchmarkRoCESelftest has one console measure two kernels on Soft-RoCE, and two
// of our members on RoCE in software, in the same two emulated guests. Ours run in
// network namespaces there, since rdma_rxe holds port 4791 in the first.
func BenchmarkRoCESelftest(b *testing.B) {
	const release = vmtest.Release("2.17.0")
	release.Need(b)
	lnet := testenv.Build(b, "./cmd/lnet")
	lab := nstest.New(b)
	sw, console := lab.Switch(b), lab.Host(b, "console")
	console.Plug(b, sw, "10.0.0.3/24").SetMTU(b, 9000)
	var guests [2]*vmtest.Guest
	for i := range guests {
		g := vmtest.Boot(b, lab, fmt.Sprint("guest", i))
		g.Plug(b, sw, fmt.Sprintf("10.0.0.%d/24", 1+i))
		g.Plug(b, sw)
		g.Sh(b, fmt.Sprintf("ip netns add ours; ip link set eth1 netns ours; ip -n ours address add 10.0.0.%d/24 dev eth1; ip -n ours link set eth1 up", 11+i))
		g.SoftRoCE(b, "eth0")
		kernel := g.LoadLNet(b, release, nil)
		kernel.Load(b, "lnet_selftest")
		kernel.AddNet(b, "o2ib", "eth0")
		guests[i] = g
	}
	for _, work := range []struct {
		name, flags string
		measure     measure
	}{{"write-1M", "--op put --size 1M", bandwidth}, {"ping", "--op ping", rate}} {
		between := func(b *testing.B, first int) float64 {
			// The warm-up covers the emulator's translation of a new process's code.
			return lnetBench(b, console.Launcher, lnet, work.measure,
				fmt.Sprintf("--from 10.0.0.%d@o2ib --to 10.0.0.%d@o2ib --depth 8 --warmup 3s --time 4s %s", first, first+1, work.flags))
		}
		contest{
			name: work.name, rival: "kernel LNet " + string(release), measure: work.measure, goal: 1.5,
			ours: func(b *testing.B) float64 {
				for i, g := range guests {
					defer serve(b, g.Launcher, "listening", fmt.Sprintf("ip netns exec ours %s serve --selftest --verbs udp --nid 10.0.0.%d@o2ib", lnet, 11+i))()
				}
				return between(b, 11)
			},
			theirs: func(b *testing.B) float64 { return between(b, 1) },
		}.run(b)
	}
}
