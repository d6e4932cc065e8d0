package failover

import (
	"syscall"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/cmdtest"
	"github.com/lnetgo/lnetgo/internal/testproc"
)

// A strain makes the rails look bad, though neither is dead.
type strain struct {
	name    string
	depth   string
	lossy   bool
	delayed bool
	paused  bool
}

var strains = []strain{
	{name: "Saturation", depth: "64"},
	{name: "Loss", depth: "8", lossy: true},
	{name: "Delay", depth: "8", delayed: true},
	{name: "StoppedReceiver", depth: "32", paused: true},
	{name: "All", depth: "8", lossy: true, delayed: true, paused: true},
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

type benchResult struct{ Messages, Errors int }

func (r *benchResult) add(o benchResult) {
	r.Messages, r.Errors = r.Messages+o.Messages, r.Errors+o.Errors
}

// load runs PUTs and GETs that are not repeatable, so that a rail wrongly given up
// shows as failed messages.
func (s strain) load(t testing.TB, size, duration string) (sum benchResult) {
	client, server := s.build(t)
	serve := server.user().Listen(t, "serve")
	bench := client.user().Start(t, "bench", server.nids[0], "--duplex", "--verify", "--size", size, "--depth", s.depth,
		"--time", duration, "--warmup", "0", "--timeout", cmdtest.Timeout, "--json")
	s.pause(t, server, serve)
	for _, r := range cmdtest.Results[benchResult](t, bench.Wait(t).Stdout) {
		sum.add(r)
	}
	return sum
}

func TestF27_StrainFailsNoMessage(t *testing.T) {
	for _, s := range strains {
		t.Run(s.name, func(t *testing.T) {
			t.Parallel()
			if r := s.load(t, "128K", "2500ms"); r.Errors != 0 || r.Messages == 0 {
				t.Errorf("%d messages failed, and %d passed", r.Errors, r.Messages)
			}
		})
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
				sum.add(s.load(b, "256K", "5s"))
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(float64(sum.Messages), "messages")
			b.ReportMetric(float64(sum.Errors), "failed")
		})
	}
}
