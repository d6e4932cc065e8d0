package soak

import (
	"cmp"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest"
)

const lengthVariable = "LNETGO_SOAK"

var (
	on   = flag.String("on", "tcp", "the site to soak: tcp, roce or kernel")
	seed = flag.Uint64("seed", 0, "the seed of the faults; 0 picks one")
	only = flag.String("only", "", "deal out only the sicknesses whose name contains this")
)

// prepare returns how long a test is to run, and the source of its faults.
func prepare(t *testing.T) (time.Duration, *rand.Rand) {
	if testenv.Race && os.Getenv(lengthVariable) == "" {
		t.Skipf("under the race detector it runs only if %s is set", lengthVariable)
	}
	length, err := time.ParseDuration(cmp.Or(os.Getenv(lengthVariable), "5s"))
	if err != nil {
		t.Fatalf("%s: %v", lengthVariable, err)
	}
	t.Parallel()
	seed := cmp.Or(*seed, rand.Uint64())
	t.Logf("-seed %d", seed)
	return length, rand.New(rand.NewPCG(seed, 0))
}

func TestSoak(t *testing.T) {
	length, random := prepare(t)
	switch *on {
	case "tcp":
		tcpSite(t).soak(length, random)
	case "roce":
		roceSite(t).soak(length, random)
	case "kernel":
		vmtest.EachRelease(t, func(t *testing.T, r vmtest.Release) { kernelSite(t, r).soak(length, random) })
	default:
		t.Fatalf("-on %s: use tcp, roce or kernel", *on)
	}
}

func (s *site) soak(length time.Duration, random *rand.Rand) {
	t := s.t
	defer func() {
		if t.Failed() {
			t.Logf("the latest faults:\n%s", strings.Join(s.story, "\n"))
		}
	}()
	for _, m := range s.members() { // the hub first, so that it measures itself alone
		s.start(m)
	}
	s.prove()
	tally, slowest := map[string]int{}, time.Duration(0)
	for end := time.Now().Add(length); time.Now().Before(end); {
		s.story = nil
		s.storm(random, time.Now().Add(min(5*s.timeout, time.Until(end))), tally)
		slowest = max(slowest, s.prove())
	}
	s.finish()
	t.Logf("faults: %v; the slowest recovery took %v", tally, slowest.Round(time.Millisecond))
	t.Log(s.totals())
}

// prove has every member get through to each of its targets.
func (s *site) prove() time.Duration {
	began := time.Now()
	for _, m := range s.members() {
		m.give(orderProve)
	}
	for _, m := range s.members() {
		s.answer(m, "proved")
	}
	return time.Since(began)
}

var kernelCrash = regexp.MustCompile(`.*(LBUG|ASSERTION|BUG:|Oops|WARNING:|general protection).*`)

// finish leaves the hub alone, and has it account for what it holds.
func (s *site) finish() {
	hub := s.machines[0]
	s.order(hub, orderRest, "rested")
	for _, m := range s.members()[1:] {
		s.end(m)
	}
	if s.kernel != nil {
		s.kernel.Sh(s.t, "rmmod lnet_selftest; lnetctl lnet unconfigure") // these hang if it is left holding anything
		if crash := kernelCrash.FindString(s.kernel.KernelLog(s.t)); crash != "" {
			s.t.Errorf("the kernel logged: %s", crash)
		}
	}
	s.t.Log("the hub" + s.order(hub, orderSettle, "settled"))
	s.end(hub)
}

func (s *site) totals() string {
	var succeeded, failed, bytes int64
	for _, life := range s.lives {
		for line := range strings.Lines(life.Output()) {
			var a, b, c int64
			if _, err := fmt.Sscanf(line, "done %d %d %d", &a, &b, &c); err == nil {
				succeeded, failed, bytes = succeeded+a, failed+b, bytes+c
			}
		}
	}
	return fmt.Sprintf("%d processes: %d operations succeeded, with %d MiB verified, and %d failed", len(s.lives), succeeded, bytes>>20, failed)
}
