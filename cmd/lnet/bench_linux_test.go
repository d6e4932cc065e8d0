package main

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
)

func TestBenchBetweenHosts(t *testing.T) {
	lnet := testenv.Build(t, "./cmd/lnet")
	a, b := nstest.Pair(t)
	second, other := nstest.Cable(t, a, b)
	second.AddAddress(t, "10.0.1.1/24")
	other.AddAddress(t, "10.0.1.2/24")
	server := b.Start(t, lnet, "serve", "--nid", "10.0.0.2@tcp,10.0.1.2@tcp1", "--cpus", "0")
	server.WaitFor(t, "listening")

	r := readResults(t, a.Run(t, lnet, "bench", "10.0.0.2@tcp", "--all-rails", "--size", "4K", "--count", "400", "--timeout", "1m", "--json"))[0]
	if len(r.Rails) != 2 || r.Rails[0].Messages == 0 || r.Rails[1].Messages == 0 {
		t.Errorf("rails: %+v", r.Rails)
	}
	if got := a.Try(t, lnet, "bench", "10.0.0.2@tcp", "--selftest", "--timeout", "1s"); got.Status != exitFailure {
		t.Errorf("selftest is off unless asked for, but: %s", got.Output())
	}

	client := a.Start(t, lnet, "bench", "10.0.0.2@tcp", "--size", "64", "--time", "10m", "--timeout", "1m", "--json")
	client.WaitFor(t, `p99`)
	server.Signal(syscall.SIGKILL)
	got := client.Wait(t)
	if r := readResults(t, got.Stdout)[0]; got.Status != exitFailure || !r.Partial || r.Messages == 0 || !strings.Contains(r.Error, "10.0.0.2@tcp") {
		t.Errorf("status %d: %+v", got.Status, r)
	}
}

func TestSelftestSessionEndsWithItsConsole(t *testing.T) {
	t.Parallel()
	lnet := testenv.Build(t, "./cmd/lnet")
	a, b := nstest.Pair(t)
	b.Start(t, lnet, "serve", "--selftest").WaitFor(t, "listening")
	bench := lnet + " bench 10.0.0.2@tcp --selftest --op ping --rate 100 --timeout 1m "
	for _, sig := range []syscall.Signal{syscall.SIGINT, syscall.SIGHUP} {
		console := a.Start(t, strings.Fields("env --default-signal "+bench+"--time 10m")...)
		console.WaitFor(t, `p99`) // a session left open would have refused it
		console.Signal(sig)
		if got := console.Wait(t); got.Status != exitFailure {
			t.Fatalf("%v: status %d: %s", sig, got.Status, got.Output())
		}
	}
	a.Sh(t, bench+"--time 1500ms 2>&1 | head -n 1")
	a.Sh(t, bench+"--count 1")
}

const slurmConfig = `ClusterName=test
SlurmctldHost=n1(10.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MessageTimeout=60
ReturnToService=2
SlurmdParameters=config_overrides
StateSaveLocation=/run/slurm-state
SlurmdSpoolDir=/run/slurm-spool
NodeName=n[1-3] NodeAddr=10.0.0.[1-3] CPUs=1
PartitionName=all Nodes=n[1-3] Default=YES
`

// Three hosts on one switch; n1 is also the controller, and n3 has a slow link.
func TestUnderSlurm(t *testing.T) {
	lnet := testenv.Build(t, "./cmd/lnet")
	controller, daemon, srun := testenv.NeedTool(t, "slurmctld"), testenv.NeedTool(t, "slurmd"), testenv.NeedTool(t, "srun")
	lab := nstest.New(t)
	sw := lab.Switch(t)
	const dir, nobody = "/run/slurm-test", 65534
	env := []string{"SLURM_CONF=" + filepath.Join(dir, "slurm.conf")}
	var hosts []*nstest.Host
	for i := 1; i <= 3; i++ {
		h := lab.Host(t, fmt.Sprint("n", i))
		if port := h.Plug(t, sw, fmt.Sprintf("10.0.0.%d/24", i)); i == 3 {
			port.Shape(t, "5mbit")
			port.Outer.Shape(t, "5mbit")
		}
		h.Sh(t, "mkdir -m 755 "+dir+"; install -m 755 "+lnet+" "+dir+"/lnet")
		h.WriteFile(t, dir+"/slurm.conf", []byte(slurmConfig))
		h.WriteFile(t, dir+"/cgroup.conf", []byte("CgroupPlugin=cgroup/v1\n"))
		// Only Slurm knows the addresses of the other hosts.
		h.WriteFile(t, dir+"/hosts", fmt.Appendf(nil, "127.0.0.1 localhost\n10.0.0.%[1]d n%[1]d\n", i))
		h.Run(t, "mount", "--bind", dir+"/hosts", "/etc/hosts")
		if i == 1 {
			h.Launch(t, testproc.Command{Args: []string{controller, "-D", "-c"}, Env: env}).WaitFor(t, "Running as primary")
		}
		h.Launch(t, testproc.Command{Args: []string{daemon, "-D"}, Env: env}).WaitFor(t, "slurmd started")
		hosts = append(hosts, h)
	}

	job := hosts[1].Launch(t, testproc.Command{Env: env, UID: nobody, Args: []string{
		srun, "-N", "3", dir + "/lnet", "bench", "--all-pairs", "--size", "16K", "--time", "700ms", "--warmup", "0", "--timeout", "1m", "--json",
	}})
	results := readResults(t, job.Succeed(t)) // one report, or it would not parse
	if r := results[0]; len(results) != 1 || len(r.Pairs) != 6 || r.SlowestNode.String() != "10.0.0.3@tcp" || r.Latency.P50 <= 0 || r.Partial {
		t.Errorf("got %+v", results)
	}

	got := hosts[1].Launch(t, testproc.Command{Env: env, UID: nobody, Args: []string{
		srun, "-N", "3", dir + "/lnet", "survey", "--time", "300ms", "--timeout", "30s", "--json",
	}}).Wait(t)
	if r := readSurvey(t, got); len(r.Rails) != 3 || r.Rails[2].Name != "n3" || !slices.Equal(findingsOf(r), []string{"slow 10.0.0.3@tcp both"}) {
		t.Errorf("survey: %s", got.Output())
	}
}
