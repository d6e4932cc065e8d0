package main

import (
	"encoding/json"
	"regexp"
	"testing"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/devices"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest"
)

func TestDevicesOnSoftRoCE(t *testing.T) {
	g := vmtest.Single(t)
	g.Run(t, "install", "-m", "755", testenv.Build(t, "./cmd/lnet"), "/run/lnet")
	asNobody := func(script string, status int, pattern string) string {
		t.Helper()
		r := g.Launch(t, testproc.Command{Args: []string{"sh", "-c", script}, Env: []string{"PATH=/run:/usr/bin"}, UID: 65534}).Wait(t)
		if r.Status != status || !regexp.MustCompile(pattern).MatchString(r.Output()) {
			t.Errorf("%s: want status %d and %q, got %d:\n%s", script, status, pattern, r.Status, r.Output())
		}
		t.Logf("%s\n%s", script, r.Output())
		return r.Stdout
	}
	asNobody("ulimit -l 8192; lnet devices", 0,
		`(?s)eth0 +up +9000 +10.0.0.1@tcp,10.0.0.1@o2ib,.*rxe0 +1 +rxe .* active +Ethernet .* 4096 +- +eth0 +10.0.0.1@o2ib,.*limit: 8 MiB`)
	asNobody("ulimit -l 8192; lnet devices --check --timeout 8m", 0, `(?s)^rxe0 port 1 at 10.0.0.1\n(  ok [^\n]*\n){8}  driver rxe.*kernel \d`)
	asNobody("ulimit -l 64; lnet devices --check rxe0 --json", 3, `(?s)"ok": false.*open the device.*64 KiB.*ulimit -l[^;]*\n$`)
	asNobody("lnet devices --check mlx5_0", 3, `"mlx5_0".*has rxe0`)

	var report devices.Report
	if err := json.Unmarshal([]byte(asNobody("lnet devices rxe0 --json", 0, "")), &report); err != nil {
		t.Fatal(err)
	}
	if len(report.Devices) != 1 || report.Devices[0].Ports[0].Counters["sent_pkts"] == 0 {
		t.Errorf("the check's packets are not counted in %+v", report)
	}

	g.Run(t, "rdma", "link", "delete", "rxe0")
	asNobody("lnet devices", 0, `(?s)10.0.0.1@tcp,10.0.0.2@tcp.*no RDMA devices`)
	asNobody("lnet devices --check", 3, `no RDMA device.*rdma link add`)
}
