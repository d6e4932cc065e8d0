package rivals

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
)

// crowd lets a thousand clients connect from one address.
const crowd = "--port 9988 --limit connections-per-address=8192"

// BenchmarkTCP runs between two namespaces on a veth pair. Only serverRate pins anything.
func BenchmarkTCP(b *testing.B) {
	lnet := testenv.Build(b, "./cmd/lnet")
	for _, tool := range []string{"iperf3", "ucx_perftest", "sockperf"} {
		testenv.NeedTool(b, tool)
	}
	client, server := nstest.Pair(b)
	setCongestion(b, client, server)

	ours := func(m measure, both, work string) func(*testing.B) float64 {
		return func(b *testing.B) float64 {
			defer serve(b, server.Launcher, "listening", lnet+" serve --nid 10.0.0.2@tcp "+both)()
			return lnetBench(b, client.Launcher, lnet, m, "10.0.0.2@tcp --time 3s "+both+" "+work)
		}
	}
	iperf3 := func(b *testing.B) float64 { return iperf3Stream(b, client, server, "10.0.0.2") }
	// The columns of its final line, after the count, are three latencies in
	// microseconds (the first is the median), two bandwidths and two message rates.
	ucx := func(test string, size, count, column int, scale float64) func(*testing.B) float64 {
		return func(b *testing.B) float64 {
			const tool = "env UCX_TLS=tcp UCX_NET_DEVICES=eth0 ucx_perftest"
			defer serve(b, server.Launcher, "Waiting for connection", tool)()
			out := client.Sh(b, fmt.Sprintf("%s 10.0.0.2 -t %s -s %d -n %d -w %d -f", tool, test, size, count, count/10))
			return scale * figure(b, out, fmt.Sprintf(`^(?:Final:)? +%d%s +([\d.]+)`, count, strings.Repeat(` +[\d.]+`, column-1)))
		}
	}
	const medianLatency, overallRate = 1, 7
	sockperf := func(b *testing.B) float64 {
		defer serve(b, server.Launcher, "block on socket", "sockperf server --tcp -i 10.0.0.2")()
		return figure(b, client.Sh(b, "sockperf pp --tcp --full-rtt -i 10.0.0.2 -m 64 -t 3"), `percentile 50.000 = +([\d.]+)`)
	}

	for _, c := range []contest{
		{"put-1M", "iperf3", bandwidth, 1.25, ours(bandwidth, "", "--size 1M --depth 8"), iperf3},
		{"get-1M", "iperf3", bandwidth, 1.25, ours(bandwidth, "", "--op get --size 1M --depth 8"), iperf3},
		{"put-1M-ucx", "UCX tag_bw", bandwidth, 1.25, ours(bandwidth, "", "--size 1M --depth 8"), ucx("tag_bw", 1<<20, 8000, overallRate, 1<<20)},
		{"put-1M-busy-poll", "UCX tag_bw", bandwidth, 1.25, ours(bandwidth, "--busy-poll", "--size 1M --depth 8"), ucx("tag_bw", 1<<20, 8000, overallRate, 1<<20)},
		{"put-4K", "UCX tag_bw", rate, 4.8, ours(rate, "", "--size 4K --depth 256"), ucx("tag_bw", 4096, 400000, overallRate, 1)},
		{"put-64B", "UCX tag_bw", rate, 14, ours(rate, "", "--size 64 --depth 256"), ucx("tag_bw", 64, 500000, overallRate, 1)},
		{"round-trip", "sockperf", roundTrip, 1.15, ours(roundTrip, "", "--size 64 --depth 1"), sockperf},
		{"round-trip-busy-poll", "2 x UCX tag_lat", roundTrip, 0.9, ours(roundTrip, "--busy-poll", "--size 64 --depth 1"), ucx("tag_lat", 64, 200000, medianLatency, 2)},
		{"1000-clients", "100 clients", rate, 0.85, ours(rate, crowd, "--size 64 --depth 8 --workers 1000"), ours(rate, crowd, "--size 64 --depth 8 --workers 100")},
		{"1000-clients-server", "100 clients", rate, 0.85, serverRate(lnet, client, server, 1000), serverRate(lnet, client, server, 100)},
	} {
		c.run(b)
	}
}

// iperf3Stream returns the bytes per second of one TCP stream that client opens to address.
func iperf3Stream(b *testing.B, client, server *nstest.Host, address string) float64 {
	defer serve(b, server.Launcher, "listening", "iperf3 -s")()
	return 1024 * figure(b, client.Sh(b, "iperf3 -l 1M -t 3 -f K -c "+address), `([\d.]+) KBytes/sec +receiver`)
}

// serverRate measures the server apart from its clients. Each side has a core of its own,
// and the figure is the PUTs served per second of the server's processor time, once all
// clients have connected.
func serverRate(lnet string, client, server *nstest.Host, clients int) func(*testing.B) float64 {
	return func(b *testing.B) float64 {
		node := server.Start(b, "sh", "-c", "echo pid $$; exec "+lnet+" serve --cpus 0 --nid 10.0.0.2@tcp "+crowd)
		defer node.Stop(b)
		pid := node.WaitFor(b, `^pid (\d+)$`)[1]
		node.WaitFor(b, "listening")
		sample := func() (messages, seconds float64) {
			const ticksPerSecond = 100
			out := server.Sh(b, fmt.Sprintf(`%s stats show; awk '{print "ticks:", $14 + $15}' /proc/%s/stat`, lnet, pid))
			return figure(b, out, `recv_count: (\d+)`), figure(b, out, `ticks: (\d+)`) / ticksPerSecond
		}

		load := client.Start(b, strings.Fields(fmt.Sprintf("%s bench --cpus 1 10.0.0.2@tcp --time 10m --timeout 1m --size 64 --depth 8 --workers %d %s", lnet, clients, crowd))...)
		defer load.Stop(b)
		var messages, seconds float64
		testproc.Eventually(b, func() error {
			// The load starts only when every client has connected, which takes far fewer messages.
			if messages, seconds = sample(); messages < 100_000 && load.Running() {
				return fmt.Errorf("the server has had only %v messages", messages)
			}
			return nil
		})
		time.Sleep(3 * time.Second)
		moreMessages, moreSeconds := sample()
		if !load.Running() {
			b.Fatalf("the clients ended early: %s", load.Output())
		}
		return (moreMessages - messages) / (moreSeconds - seconds)
	}
}
