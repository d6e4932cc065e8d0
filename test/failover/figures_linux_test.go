package failover

import (
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/testbed/cmdtest"
)

const (
	benchRate = "1gbit"
	// A rail counts as carrying data each time that so much more has passed, which
	// probes and retransmissions do not come near.
	step        = 256 << 10
	shortOutage = 2 * time.Second
)

// BenchmarkTwoRails compares 'lnet send' over two equal rails with one.
func BenchmarkTwoRails(b *testing.B) {
	for _, l := range layouts {
		b.Run(string(l), func(b *testing.B) {
			client, server := l.build(b, benchRate)
			var one, two float64
			for b.Loop() {
				one += rate(b, cmdtest.As(client.Launcher, client.nids[0]), cmdtest.As(server.Launcher, server.nids[0]), server.nids[0])
				two += rate(b, client.user(), server.user(), server.nids[0])
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(one/float64(b.N)/mebibyte, "one-MiB/s")
			b.ReportMetric(two/float64(b.N)/mebibyte, "two-MiB/s")
			b.ReportMetric(two/one, "ratio")
		})
	}
}

// rate times a whole transfer, in bytes a second.
func rate(b *testing.B, from, to cmdtest.User, nid string) float64 {
	s := startStream(b, from, to, nid)
	start, before := time.Now(), s.arrived.Load()
	time.Sleep(2 * time.Second)
	s.finish(b)
	return float64(s.arrived.Load()-before) / time.Since(start).Seconds()
}

// BenchmarkFault reports the worst of its runs: the longest that the other rail
// carried nothing, the longest that recv wrote nothing, and how long the mended
// rail lay unused.
func BenchmarkFault(b *testing.B) {
	for _, l := range layouts {
		for _, f := range l.faults() {
			b.Run(string(l)+"/"+f.name, func(b *testing.B) { benchmarkFault(b, l, f, shortOutage) })
		}
	}
}

// BenchmarkLongOutage is the same once recovery has backed off in full.
// The outages end at different points between two probes.
func BenchmarkLongOutage(b *testing.B) {
	for _, outage := range []time.Duration{8500 * time.Millisecond, 10 * time.Second, 11500 * time.Millisecond} {
		b.Run(outage.String(), func(b *testing.B) { benchmarkFault(b, twoNets, firstSilent, outage) })
	}
}

func benchmarkFault(b *testing.B, l layout, f fault, outage time.Duration) {
	var railStall, outputStall, unused time.Duration
	for b.Loop() {
		client, server := l.build(b, benchRate)
		s := startStream(b, client.user(), server.user(), server.nids[0])
		s.advance(b, 48*mebibyte)
		struck, spare := f.ports(client, server)
		other, output := meter{count: traffic(b, spare)}, meter{count: s.arrived.Load}
		other.look()
		output.look()
		f.begin(struck, b)
		for start := time.Now(); time.Since(start) < outage; time.Sleep(time.Millisecond) {
			railStall, outputStall = max(railStall, other.look()), max(outputStall, output.look())
		}
		f.end(struck, b)
		start, before := time.Now(), traffic(b, struck)()
		for traffic(b, struck)() < before+2*mebibyte && time.Since(start) < time.Minute {
			time.Sleep(5 * time.Millisecond)
		}
		unused = max(unused, time.Since(start))
		s.finish(b)
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(railStall.Milliseconds()), "rail-stall-ms")
	b.ReportMetric(float64(outputStall.Milliseconds()), "output-stall-ms")
	b.ReportMetric(float64(unused.Milliseconds()), "return-ms")
}

// A meter times the pauses of a count.
type meter struct {
	count func() int64
	last  int64
	at    time.Time
}

// look returns for how long the count had stood still.
func (m *meter) look() (pause time.Duration) {
	now := time.Now()
	if !m.at.IsZero() {
		pause = now.Sub(m.at)
	}
	if count := m.count(); m.at.IsZero() || count >= m.last+step {
		m.last, m.at = count, now
	}
	return pause
}

// BenchmarkUnequalRails reports the share of their sum that two rails give, one of
// which is a quarter as fast.
func BenchmarkUnequalRails(b *testing.B) {
	client, server := twoNets.build(b, benchRate)
	client.ports[1].Shape(b, "250mbit")
	var one, two float64
	for b.Loop() {
		one += rate(b, cmdtest.As(client.Launcher, client.nids[0]), server.user(), server.nids[0])
		two += rate(b, client.user(), server.user(), server.nids[0])
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(two/(one*1.25), "share")
}
