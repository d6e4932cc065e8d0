package main

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/survey/report"
	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest"
)

func readSurvey(t *testing.T, got testproc.Result) *report.Report {
	t.Helper()
	r, err := report.Parse([]byte(got.Stdout))
	if r == nil || r.OK != (got.Status == exitOK) {
		t.Fatalf("status %d, %v: %s", got.Status, err, got.Output())
	}
	return r
}

func findingsOf(r *report.Report) (findings []string) {
	for _, f := range r.Findings {
		findings = append(findings, fmt.Sprint(f.Code, " ", f.NID, " ", f.Direction))
	}
	return findings
}

// Four members and a console on one switch. The third member loses a tenth of what comes in.
func TestSurveyFindsLoss(t *testing.T) {
	for net, verbs := range map[string]string{"tcp": "", "o2ib": "udp"} {
		t.Run(net, func(t *testing.T) {
			lnet, lab := testenv.Build(t, "./cmd/lnet"), nstest.New(t)
			sw, console := lab.Switch(t), lab.Host(t, "console")
			console.Plug(t, sw, "10.0.0.9/24")
			for i := 1; i <= 4; i++ {
				h := lab.Host(t, fmt.Sprint("n", i))
				if port := h.Plug(t, sw, fmt.Sprintf("10.0.0.%d/24", i)); i == 3 {
					port.Lose(t, 10)
				}
				h.Start(t, lnet, "serve", "--selftest", "--networks", net+"(eth0)").WaitFor(t, "listening")
			}
			got := console.Try(t, lnet, "survey", "10.0.0.[1-4]@"+net, "--no-load", "--timeout", "30s", "--json")
			r := readSurvey(t, got)
			if !slices.Equal(findingsOf(r), []string{"lossy 10.0.0.3@" + net + " in"}) || r.Findings[0].Name != "n3" || r.Rails[0].Verbs != verbs {
				t.Error(got.Output())
			}
		})
	}
}

// Two kernels, first on tcp alone and then on o2ib too, and a member of ours on both:
//
//	console (.9) --- k1 (.1) --- k2 (.2) --- ours (.3, with RoCE in software)
func TestSurveyOfKernels(t *testing.T) {
	vmtest.EachRelease(t, func(t *testing.T, release vmtest.Release) {
		lnet, lab := testenv.Build(t, "./cmd/lnet"), nstest.New(t)
		sw, console, ours := lab.Switch(t), lab.Host(t, "console"), lab.Host(t, "ours")
		console.Plug(t, sw, "10.0.0.9/24")
		ours.Plug(t, sw, "10.0.0.3/24")
		ours.Start(t, lnet, "serve", "--selftest", "--networks", "tcp(eth0),o2ib(eth0)").WaitFor(t, "listening")
		var kernels []*vmtest.Kernel
		for i := 1; i <= 2; i++ {
			guest := vmtest.Boot(t, lab, fmt.Sprint("k", i))
			guest.Plug(t, sw, fmt.Sprintf("10.0.0.%d/24", i))
			guest.SoftRoCE(t, "eth0")
			k := guest.LoadLNet(t, release, nil)
			k.AddNet(t, "tcp", "eth0")
			k.Load(t, "lnet_selftest")
			kernels = append(kernels, k)
		}
		// Emulated kernels are too unsteady for a verdict on their speed.
		survey := func(targets string, rails int) {
			got := console.Try(t, lnet, "survey", targets, "--time", "300ms", "--expect", "1K", "--timeout", "30s", "--json")
			r := readSurvey(t, got)
			unmeasured := func(rail report.Rail) bool { return rail.In.Rate == 0 || rail.Out.Rate == 0 || rail.Latency == 0 }
			wrong := func(f report.Finding) bool { return !strings.Contains(f.Cause, "round trip") && f.Code != "host-busy" }
			if len(r.Rails) != rails || slices.ContainsFunc(r.Rails, unmeasured) || slices.ContainsFunc(r.Findings, wrong) {
				t.Error(got.Output())
			}
			var text strings.Builder
			_ = r.WriteText(&text)
			t.Log("\n" + text.String())
			for _, k := range kernels {
				k.UnloadSelftest(t)
				k.Load(t, "lnet_selftest")
			}
		}
		survey("10.0.0.[1-2]@tcp", 2)
		for _, k := range kernels {
			k.AddNet(t, "o2ib", "eth0")
		}
		survey("10.0.0.[1-3]@tcp", 6)

		// A run ends on either rail, and its session on tcp.
		results := readResults(t, console.Run(t, lnet, "bench", "10.0.0.1@tcp", "--selftest", "--all-rails",
			"--op", "put,get", "--size", "512-4K", "--count", "64", "--warmup", "0", "--timeout", "30s", "--json"))
		if r := results[0]; len(r.Rails) != 2 || r.Rails[0].Messages == 0 || r.Rails[1].Messages == 0 {
			t.Errorf("bench on all rails: %+v", r.Rails)
		}
		for _, k := range kernels {
			k.UnloadSelftest(t)
			k.CheckUnharmed(t, `WARNING: .*brw_client_prep_rpc`) // Linux warns of a copy in Lustre's own client
		}
	})
}

func TestSurveyUsage(t *testing.T) {
	s := newSite(t)
	s.want("lnet survey", exitUsage, "name the nodes")
	s.want("lnet survey $A@tcp --expect fast", exitUsage, "90Gbit")
	s.want("lnet survey $A@tcp --no-load --expect 1G", exitUsage, "cannot go together")
	s.want("lnet survey $A@tcp --html /absent/page.html", exitUsage, "cannot write")
	s.want("lnet survey $P $A@tcp", exitFailure, `^$A@tcp: node-down`, "1 finding on 1 node")
	for text, want := range map[string]float64{"10G": 10 << 30, "800MiB/s": 800 << 20, "80Gbit": 1e10, "80 Gb/s": 1e10, "8Mbps": 1e6, "0": 0, "-8Gbit": 0, "Gbit": 0} {
		if got, _ := parseBandwidth(text); got != want {
			t.Errorf("%q is %v", text, got)
		}
	}
}
