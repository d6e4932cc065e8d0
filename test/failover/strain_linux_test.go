package failover

import (
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/testbed/cmdtest"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
)

// A strain makes the rails look bad, though neither is dead.
type strain struct {
	name, size, depth string
	lossy             bool
	delayed           bool
	paused            bool
}

var strains = []strain{
	{name: "Saturation", size: "128K", depth: "64"},
	{name: "Loss", size: "128K", depth: "8", lossy: true},
	{name: "LossOfLoneMessages", size: "64", depth: "1", lossy: true}, // each loss is a pause
	{name: "Delay", size: "128K", depth: "8", delayed: true},
	{name: "StoppedReceiver", size: "128K", depth: "32", paused: true},
	{name: "All", size: "128K", depth: "8", lossy: true, delayed: true, paused: true},
}

func (s strain) build(t testing.TB) (client, server *end) {
	client, server = twoNets.build(t, "200mbit")
	for _, p := range server.ports {
		if s.lossy {
			p.Lose(t, 1)
			p.Outer.Lose(t, 1)
		}
		if s.delayed {
			p.Delay(t, 50*time.Millisecond)
		}
	}
	return client, server
}

// pause stops the receiver for two seconds, once data flows.
func (s strain) pause(t testing.TB, server *end, receiver *testproc.Process) {
	if !s.paused {
		return
	}
	awaitGrowth(t, mebibyte/4, traffic(t, server.ports[0]), receiver)
	receiver.Signal(syscall.SIGSTOP)
	time.Sleep(2 * time.Second)
	receiver.Signal(syscall.SIGCONT)
}

type benchResult struct{ Messages, Errors, Resends, lost int }

func (r *benchResult) add(o benchResult) {
	*r = benchResult{r.Messages + o.Messages, r.Errors + o.Errors, r.Resends + o.Resends, r.lost + o.lost}
}

func startBench(t testing.TB, client, server *end, flags ...string) *testproc.Process {
	t.Helper()
	return client.user().With(flags...).Start(t, "bench", server.nids[0],
		"--duplex", "--verify", "--warmup", "0", "--timeout", cmdtest.Timeout, "--json", "--verbose")
}

// outcome also counts lost connections. The benchmark's messages are repeatable and
// outlive that, but another program's would fail.
func outcome(t testing.TB, bench *testproc.Process) benchResult {
	t.Helper()
	ended := bench.Wait(t)
	sum := benchResult{lost: strings.Count(ended.Stderr, "connections lost")}
	for _, r := range cmdtest.Results[benchResult](t, ended.Stdout) {
		sum.add(r)
	}
	return sum
}

func (s strain) load(t testing.TB, duration string) benchResult {
	client, server := s.build(t)
	serve := server.user().Listen(t, "serve")
	bench := startBench(t, client, server, "--size", s.size, "--depth", s.depth, "--time", duration)
	s.pause(t, server, serve)
	return outcome(t, bench)
}

func TestF27_StrainFailsNoMessage(t *testing.T) {
	t.Parallel()
	for _, s := range strains {
		t.Run(s.name, func(t *testing.T) {
			t.Parallel()
			if r := s.load(t, "2500ms"); r.Errors+r.lost != 0 || r.Messages == 0 {
				t.Errorf("%+v", r)
			}
		})
	}
}

// Here the far end has data to send too, and it cannot dial.
func TestPutsAndGetsOutliveASilentRail(t *testing.T) {
	t.Parallel()
	client, server := twoNets.build(t, testRate)
	server.user().Listen(t, "serve")
	bench := startBench(t, client, server, "--time", "1h")
	struck, other := firstSilent.ports(client, server)
	awaitGrowth(t, inUse, traffic(t, other), bench)
	struck.Detach(t)
	bench.WaitFor(t, "connections lost")
	awaitGrowth(t, beyondWindow, traffic(t, other), bench)
	struck.Attach(t)
	awaitGrowth(t, inUse, traffic(t, struck), bench)
	bench.Signal(syscall.SIGINT)
	if r := outcome(t, bench); r.Errors != 0 || r.Resends == 0 || r.lost == 0 {
		t.Errorf("want resends and no error; got %+v", r)
	}
}

func TestF27_TransferOutlivesAStoppedReceiver(t *testing.T) {
	t.Parallel()
	client, server := twoNets.build(t, testRate)
	s := startStream(t, client.user(), server.user(), server.nids[0])
	strain{paused: true}.pause(t, server, s.recv)
	s.advance(t, beyondWindow)
	s.finish(t)
}

// BenchmarkStrain counts the failed messages of longer runs.
func BenchmarkStrain(b *testing.B) {
	for _, s := range strains {
		b.Run(s.name, func(b *testing.B) {
			var sum benchResult
			for b.Loop() {
				sum.add(s.load(b, "5s"))
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(float64(sum.Messages), "messages")
			b.ReportMetric(float64(sum.Errors), "failed")
			b.ReportMetric(float64(sum.Resends), "resent")
			b.ReportMetric(float64(sum.lost), "lost-connections")
		})
	}
}
