package rivals

import (
	"os/exec"
	"regexp"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/internal/units"
)

var nanoseconds = measure{show: func(ns float64) string { return units.Duration(time.Duration(ns)) }, isDelay: true}

// BenchmarkSelect compares path selection with its own plain case.
func BenchmarkSelect(b *testing.B) {
	for _, name := range []string{"Routed", "RoutedMultiRail", "Policies", "Degraded", "FailedPeerNI"} {
		c := contest{name: name, rival: "no route, policy or failure", measure: nanoseconds, goal: 3}
		c.ours, c.theirs = fromPackage("./selector", "SelectCases$/^"+name, "ns/op", "plain-ns/op")
		c.run(b)
	}
}

// BenchmarkReply compares an RPC's reply among 100,000 posted buffers with one among 100.
func BenchmarkReply(b *testing.B) {
	for _, name := range []string{"call", "oldest"} {
		c := contest{name: name, rival: "100 buffers", measure: nanoseconds, goal: 2}
		c.ours, c.theirs = fromPackage("./ptlrpc", "ReplyAmongBuffers$/^"+name, "ns/among-100000", "ns/among-100")
		c.run(b)
	}
}

// fromPackage takes both figures of a turn from one run of a package's own benchmark,
// which alternates between the two sides. A turn asks for the rival's figure first.
func fromPackage(pkg, benchmark, ourUnit, theirUnit string) (ours, theirs func(*testing.B) float64) {
	var out []byte
	in := func(b *testing.B, unit string) float64 {
		return figure(b, string(out), `([\d.]+) `+regexp.QuoteMeta(unit)+`(\s|$)`)
	}
	return func(b *testing.B) float64 { return in(b, ourUnit) }, func(b *testing.B) float64 {
		cmd := exec.Command(testenv.NeedTool(b, "go"), "test", pkg, "-vet=off", "-run=^$", "-bench=^Benchmark"+benchmark+"$")
		cmd.Dir = testenv.Root(b)
		var err error
		if out, err = cmd.CombinedOutput(); err != nil {
			b.Fatalf("%v: %v\n%s", cmd, err, out)
		}
		return in(b, theirUnit)
	}
}
