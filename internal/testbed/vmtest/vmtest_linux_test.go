package vmtest_test

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest"
)

var pair = vmtest.Shared(func(t testing.TB) [2]*vmtest.Guest {
	a, b := vmtest.Pair(t)
	return [2]*vmtest.Guest{a, b}
})

func TestRping(t *testing.T) {
	testenv.NeedTool(t, "rping")
	a, b := pair(t)[0], pair(t)[1]
	server := a.Start(t, "stdbuf", "-oL", "rping", "-s", "-d", "-a", "10.0.0.1", "-C", "3")
	server.WaitFor(t, "^rdma_listen")
	out := b.Run(t, "rping", "-c", "-a", "10.0.0.1", "-C", "3", "-v", "-V")
	if strings.Count(out, "ping data") != 3 {
		t.Errorf("the client printed:\n%s", out)
	}
}

func TestPrograms(t *testing.T) {
	a, b := pair(t)[0], pair(t)[1]
	if r := a.Try(t, "sh", "-c", "uname -n; echo err >&2; exit 3"); r != (testproc.Result{Stdout: "a\n", Stderr: "err\n", Status: 3}) {
		t.Errorf("got %+v", r)
	}
	if r := a.Start(t, "sleep", "600").Stop(t); r.Status != 128+int(syscall.SIGTERM) {
		t.Errorf("status %d after SIGTERM", r.Status)
	}
	if got := a.Launch(t, testproc.Command{Args: []string{"id", "-u"}, UID: 65534}).Succeed(t); got != "65534\n" {
		t.Errorf("ran as %q", got)
	}
	const uuid = "/proc/sys/kernel/random/uuid"
	if a.Run(t, "cat", uuid) == b.Run(t, "cat", uuid) {
		t.Error("both guests draw the same random numbers")
	}
	if log := a.KernelLog(t); !strings.Contains(log, "Switched to clocksource tsc") {
		t.Errorf("the guest has a slow clock:\n%s", log)
	}
}

func TestGuestsKeepTheirWrites(t *testing.T) {
	g, path := pair(t)[0], filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, []byte("host"), 0o600); err != nil {
		t.Fatal(err)
	}
	before := g.Run(t, "cat", path)
	g.WriteFile(t, path, []byte("guest"))
	after := g.Run(t, "cat", path)
	onHost, _ := os.ReadFile(path)
	if before != "host" || after != "guest" || string(onHost) != "host" {
		t.Errorf("the guest read %q and then %q; the host has %q", before, after, onHost)
	}
}

func TestInside(t *testing.T) {
	if !vmtest.Inside(t) {
		return
	}
	state, err := os.ReadFile("/sys/class/infiniband/rxe0/ports/1/state")
	if err != nil || !strings.Contains(string(state), "ACTIVE") {
		t.Errorf("rxe0 is %q, %v", state, err)
	}
}
