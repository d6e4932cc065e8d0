package selftest_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/lnetgo/lnetgo/bench"
	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest"
)

// kernelLab is two guests on one switch, on tcp and o2ib:
//
//	us (10.0.0.1 and .4 for members, 10.0.0.3 for one-shot commands) --- kernel (10.0.0.2)
type kernelLab struct {
	lnet   string
	us     *vmtest.Guest
	kernel *vmtest.Kernel
	net    string
}

func (l kernelLab) nid(host int) string { return fmt.Sprintf("10.0.0.%d@%s", host, l.net) }

func (l kernelLab) benchArgs(words string) []string {
	return append([]string{l.lnet, "bench", "--nid", l.nid(3), "--timeout", "1m", "--warmup", "0", "--json"}, strings.Fields(words)...)
}

func (l kernelLab) bench(t *testing.T, words string) {
	t.Helper()
	report, err := bench.ReadReport(strings.NewReader(l.us.Run(t, l.benchArgs(words)...)))
	if err != nil || len(report.Results) == 0 {
		t.Fatalf("%s: %v", words, err)
	}
	for _, r := range report.Results {
		if r.Messages == 0 || r.Errors != 0 || r.Partial {
			t.Errorf("%s: %+v", words, r)
		}
	}
}

// Linux warns of a copy in Lustre's own bulk client, whoever the server is.
const ownCopyWarning = `WARNING: .*brw_client_prep_rpc`

func TestAgainstKernels(t *testing.T) {
	vmtest.EachRelease(t, func(t *testing.T, release vmtest.Release) {
		l := kernelLab{lnet: testenv.Build(t, "./cmd/lnet")}
		lab := nstest.New(t)
		sw := lab.Switch(t)
		l.us = vmtest.Boot(t, lab, "us")
		l.us.Plug(t, sw, "10.0.0.1/24", "10.0.0.3/24", "10.0.0.4/24")
		l.us.SoftRoCE(t, "eth0")
		guest := vmtest.BootDebug(t, lab, "kernel")
		guest.Plug(t, sw, "10.0.0.2/24")
		guest.SoftRoCE(t, "eth0")
		l.kernel = guest.LoadLNet(t, release, nil)
		for _, l.net = range []string{"tcp", "o2ib"} {
			t.Run(l.net, func(t *testing.T) {
				l.kernel.AddNet(t, l.net, "eth0")
				l.loadSelftest(t)
				t.Run("load", l.testLoad)
				member := l.us.Start(t, l.lnet, "serve", "--nid", l.nid(1), "--selftest")
				member.WaitFor(t, "listening")
				t.Run("console", l.testConsole)
				t.Run("member", l.testMember)
				if l.net == "tcp" { // these do not depend on the network
					t.Run("pages", l.testSessionInPages)
					t.Run("refusal", l.testRefusal)
					t.Run("stale", l.testStaleSession)
				}
				l.kernel.UnloadSelftest(t)
				l.kernel.CheckLog(t, ownCopyWarning)
				if l.net == "tcp" { // 2.15.8 can panic when an o2ib network with connections is deleted
					l.kernel.Lnetctl(t, "net del --net tcp")
				}
				member.Stop(t)
			})
		}
		l.kernel.Unload(t, ownCopyWarning)
	})
}

// A kernel's sessions expire after 30 s here, so that a console must heed what it is told.
func (l kernelLab) loadSelftest(t *testing.T) {
	module := filepath.Join(os.Getenv("LNETGO_LUSTRE"), string(l.kernel.Release), "modules", "lnet_selftest.ko")
	l.kernel.Run(t, "insmod", module, "session_timeout=30")
}

// testLoad calls the kernel's services from user space.
func (l kernelLab) testLoad(t *testing.T) {
	target := l.nid(2) + " --selftest "
	l.bench(t, target+"--op put,get --size 8,4104,1M --depth 2 --count 4 --verify")

	running := l.us.Start(t, l.benchArgs(target+"--op get --size 256K --depth 64 --time 10m")...)
	running.WaitFor(t, "p99")
	running.Signal(syscall.SIGINT)
	if got := running.Wait(t); !strings.Contains(got.Stdout, `"interrupted"`) {
		t.Errorf("after Ctrl-C: %s", got.Output())
	}
	l.bench(t, target+"--op ping --count 20") // the session has ended, or this is refused

	l.kernel.Sh(t, "export LST_SESSION=7; lst new_session theirs; lst add_group self "+l.nid(2))
	if got := l.us.Try(t, l.benchArgs(target)...); got.Status != 1 || !strings.Contains(got.Stderr, `busy with another selftest session, "theirs"`) {
		t.Errorf("beside another session: status %d, %s", got.Status, got.Output())
	}
	if state := l.kernel.Sh(t, "export LST_SESSION=7; lst ping --nodes "+l.nid(2)+"; lst end_session"); !strings.Contains(state, "Active") {
		t.Errorf("the other session was disturbed: %s", state)
	}
}

// testConsole has the kernel and our member load each other.
func (l kernelLab) testConsole(t *testing.T) {
	for _, roles := range [][2]int{{2, 1}, {1, 2}} {
		l.bench(t, fmt.Sprintf("--from %s --to %s --op put,get,ping --size 32K --depth 2 --time 1s --verify", l.nid(roles[0]), l.nid(roles[1])))
	}
}

// testMember has lst use our member as client and as server.
func (l kernelLab) testMember(t *testing.T) {
	tests := []string{"ping", "brw read check=full size=64k", "brw write check=simple size=16k"}
	if l.kernel.Release == "master" {
		tests = append(tests, "brw write check=discard size=16k")
	}
	l.runLST(t, "LST_FEATURES=1", tests...)
}

// testSessionInPages is a session without the one feature, which our client uses anyway.
func (l kernelLab) testSessionInPages(t *testing.T) {
	l.runLST(t, "LST_FEATURES=0", "brw write check=full size=8k")
}

func (l kernelLab) runLST(t *testing.T, setting string, tests ...string) {
	out := l.kernel.Sh(t, `export LST_SESSION=8 `+setting+`
		lst new_session mixed
		lst add_group ours `+l.nid(1)+`
		lst add_group theirs `+l.nid(2)+`
		lst add_batch b
		for way in "--from ours --to theirs" "--from theirs --to ours"; do
			for test in "`+strings.Join(tests, `" "`)+`"; do lst add_test --batch b $way $test; done
		done
		lst run b
		lst stat --delay 2 --count 2 ours
		lst stop b
		lst show_error ours theirs
		lst end_session`)
	rate := regexp.MustCompile(`\[W\] Avg: (\d+) +RPC/s`).FindStringSubmatch(out)
	if rate == nil || strings.Count(out, "Total 0 error nodes") != 2 {
		t.Fatalf("lst printed:\n%s", out)
	}
	if rpcs, _ := strconv.Atoi(rate[1]); rpcs == 0 {
		t.Errorf("lst saw no traffic:\n%s", out)
	}
}

// testRefusal gives lst a status that no kernel sends, and a session id that none makes.
func (l kernelLab) testRefusal(t *testing.T) {
	member := l.us.Start(t, l.lnet, "serve", "--nid", l.nid(4), "--selftest-from", l.nid(3))
	defer member.Stop(t)
	member.WaitFor(t, "listening")
	running := l.us.Start(t, l.benchArgs(l.nid(1)+" --selftest --op ping --rate 5 --time 10m")...)
	defer running.Stop(t)
	running.WaitFor(t, "p99")
	out := l.kernel.Sh(t, `export LST_SESSION=9
		lst new_session refused
		for nid in `+l.nid(1)+" "+l.nid(4)+`; do lst add_group g $nid 2>&1 || true; lst ping --nodes $nid 2>&1 || true; done
		lst end_session`)
	if !strings.Contains(out, "not permitted") || !strings.Contains(out, "resource busy") {
		t.Errorf("lst printed:\n%s", out)
	}
}

// testStaleSession kills the console of a kernel that is loading itself, and so goes on.
func (l kernelLab) testStaleSession(t *testing.T) {
	console := l.us.Start(t, l.benchArgs(fmt.Sprintf("--from %s --to %[1]s --size 32K --depth 2 --time 10m", l.nid(2)))...)
	console.WaitFor(t, `1\.\d s|[2-9]\.\d s`)
	console.Signal(syscall.SIGKILL)
	console.Wait(t)
	if got := l.us.Try(t, l.benchArgs(l.nid(2)+" --selftest")...); !strings.Contains(got.Stderr, "lnet bench end-session") {
		t.Errorf("the session should have outlived its console: %s", got.Output())
	}
	if out := l.us.Run(t, l.lnet, "bench", "end-session", "--nid", l.nid(3), "--timeout", "1m", l.nid(2)); !strings.Contains(out, `ended the session "lnet-bench"`) {
		t.Errorf("end-session printed %q", out)
	}
	l.bench(t, l.nid(2)+" --selftest --op ping --count 20")
}
