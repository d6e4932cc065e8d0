package rivals

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"text/tabwriter"
	"time"

	"github.com/lnetgo/lnetgo/bench"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
	"github.com/lnetgo/lnetgo/internal/units"
)

// A contest is one row of the comparison.
type contest struct {
	name, rival  string
	measure      measure
	goal         float64
	ours, theirs func(*testing.B) float64
}

// A measure is what a contest's figures are.
type measure struct {
	show    func(float64) string
	of      func(bench.Result) float64
	isDelay bool // less is better
}

var (
	bandwidth = measure{show: units.Rate, of: func(r bench.Result) float64 { return r.BytesPerSecond }}
	rate      = measure{
		show: func(v float64) string { return units.Count(v, "msg/s") },
		of:   func(r bench.Result) float64 { return r.MessagesPerSecond },
	}
	roundTrip = measure{
		show: func(us float64) string { return units.Duration(time.Duration(us * 1e3)) },
		of:   func(r bench.Result) float64 { return r.Latency.P50 }, isDelay: true,
	}
)

var rows []string

func TestMain(m *testing.M) {
	status := m.Run()
	if len(rows) > 0 {
		table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
		fmt.Fprintln(table, "\nWORK\tLNET\tRIVAL\tITS FIGURE\tRATIO\tRANGE OF TURNS\tGOAL")
		fmt.Fprintln(table, strings.Join(rows, "\n"))
		table.Flush()
	}
	os.Exit(status)
}

func (c contest) run(b *testing.B) {
	b.Run(c.name, func(b *testing.B) {
		var ours, theirs, ratios []float64
		for b.Loop() {
			rival, lnet := c.theirs(b), c.ours(b)
			ours, theirs, ratios = append(ours, lnet), append(theirs, rival), append(ratios, lnet/rival)
		}
		ratio := median(ours) / median(theirs)
		b.ReportMetric(0, "ns/op")
		b.ReportMetric(ratio, "x-rival")
		goal, met := fmt.Sprintf("at least %g", c.goal), ratio >= c.goal
		if c.measure.isDelay {
			goal, met = fmt.Sprintf("at most %g", c.goal), ratio <= c.goal
		}
		if !met {
			goal += ": MISSED"
		}
		rows = append(rows, fmt.Sprintf("%s\t%s\t%s\t%s\t%.2f\t%.2f-%.2f\t%s", strings.TrimPrefix(b.Name(), "Benchmark"),
			c.measure.show(median(ours)), c.rival, c.measure.show(median(theirs)), ratio, slices.Min(ratios), slices.Max(ratios), goal))
	})
}

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// lnetBench runs lnet bench with those words, and returns its one figure.
func lnetBench(b *testing.B, on testproc.Launcher, lnet string, m measure, words string) float64 {
	out := on.Run(b, append([]string{lnet, "bench", "--json", "--timeout", "1m"}, strings.Fields(words)...)...)
	report, err := bench.ReadReport(strings.NewReader(out))
	if err != nil {
		b.Fatal(err)
	}
	return m.of(report.Results[0])
}

// serve runs a server for one turn, so that none idles or spins during another's.
func serve(b *testing.B, on testproc.Launcher, ready, command string) (stop func()) {
	server := on.Start(b, append([]string{"stdbuf", "-oL"}, strings.Fields(command)...)...)
	server.WaitFor(b, ready)
	return func() { server.Stop(b) }
}

// figure returns the number that the pattern's group finds in a tool's output.
func figure(b *testing.B, out, pattern string) float64 {
	match := regexp.MustCompile("(?m)" + pattern).FindStringSubmatch(out)
	if match == nil {
		b.Fatalf("no %s in:\n%s", pattern, out)
	}
	v, err := strconv.ParseFloat(match[1], 64)
	if err != nil {
		b.Fatal(err)
	}
	return v
}

// awaitSuccess repeats a script until it succeeds.
func awaitSuccess(b *testing.B, on testproc.Launcher, script string) {
	testproc.Eventually(b, func() error {
		if r := on.Try(b, "sh", "-c", script); r.Status != 0 {
			return fmt.Errorf("%s: status %d: %s", script, r.Status, strings.TrimSpace(r.Output()))
		}
		return nil
	})
}
