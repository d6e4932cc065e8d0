package failover

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"syscall"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/cmdtest"
	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
)

const farNID = "10.0.1.20@tcp1"

// near .10 -- tcp -- .1, .2 routers .1, .2 -- tcp1 -- .20 far
type routedLab struct {
	near, far cmdtest.User
	nearHost  *nstest.Host
	routers   []*end
}

func newRoutedLab(t testing.TB, routers int) routedLab {
	t.Helper()
	lab := newLab(t)
	left, right, near, far := lab.Switch(t), lab.Switch(t), lab.Host(t, "near"), lab.Host(t, "far")
	near.Plug(t, left, "10.0.0.10/24")
	far.Plug(t, right, "10.0.1.20/24")
	l := routedLab{near: cmdtest.As(near.Launcher, "10.0.0.10@tcp"), far: cmdtest.As(far.Launcher, farNID), nearHost: near}
	for i := 1; i <= routers; i++ {
		a, b := fmt.Sprint("10.0.0.", i), fmt.Sprint("10.0.1.", i)
		r := &end{Host: lab.Host(t, fmt.Sprint("router", i)), nids: []string{a + "@tcp", b + "@tcp1"}}
		r.ports = [2]*nstest.Port{r.Plug(t, left, a+"/24"), r.Plug(t, right, b+"/24")}
		r.ports[1].Shape(t, testRate)
		l.near, l.far = l.near.With("--route", "tcp1="+r.nids[0]), l.far.With("--route", "tcp="+r.nids[1])
		l.routers = append(l.routers, r)
	}
	return l
}

func TestForwardBetweenTCPNets(t *testing.T) {
	t.Parallel()
	l := newRoutedLab(t, 1)
	router := l.routers[0]
	router.user().Listen(t, "serve", "--forward")
	cmdtest.Transfer(t, l.near, l.far, farNID, 5*mebibyte+1)
	l.far.Listen(t, "serve")
	if nids := l.near.Ping(t, farNID); !slices.Equal(nids, []string{farNID}) {
		t.Errorf("the answer lists %v", nids)
	}
	if s := cmdtest.Stats(t, router.Launcher); s["route_length"] <= 5*mebibyte {
		t.Errorf("the router counts %v", s)
	}
}

func TestTransferOutlivesARouter(t *testing.T) {
	t.Parallel()
	for name, strike := range map[string]func(*testing.T, *end, *testproc.Process){
		"Killed":          func(_ *testing.T, _ *end, p *testproc.Process) { p.Signal(syscall.SIGKILL) },
		"NearSideSilent":  func(t *testing.T, r *end, _ *testproc.Process) { r.ports[0].Detach(t) },
		"FarSideLinkDown": func(t *testing.T, r *end, _ *testproc.Process) { r.ports[1].Outer.Down(t) },
		"FarSideSilent":   func(t *testing.T, r *end, _ *testproc.Process) { r.ports[1].Detach(t) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := newRoutedLab(t, 2)
			victim := l.routers[0].user().Listen(t, "serve", "--forward")
			l.routers[1].user().Listen(t, "serve", "--forward")
			s := startStream(t, l.near, l.far, farNID)
			for _, r := range l.routers {
				s.await(t, inUse, traffic(t, r.ports[1]))
			}
			strike(t, l.routers[0], victim)
			s.advance(t, beyondWindow)
			s.finish(t)
		})
	}
}

// The senders offer 256 MiB at once, and the router may hold 16.
func TestFloodedRouterHoldsItsBound(t *testing.T) {
	t.Parallel()
	const senders, each, bound = 4, 64, (16 + 48) * mebibyte
	l := newRoutedLab(t, 1)
	router := l.routers[0]
	tellingPID := func(c testproc.Command) (*testproc.Process, error) {
		c.Args = append([]string{"/bin/sh", "-c", `echo pid $$; exec "$@"`, "sh"}, c.Args...)
		return router.Launcher(c)
	}
	serve := cmdtest.As(tellingPID, router.nids...).Listen(t, "serve", "--forward", "--limit", "large-buffers=16")
	l.far.Listen(t, "serve")
	var floods []*testproc.Process
	for range senders {
		floods = append(floods, l.near.Start(t, "bench", farNID, "--depth", fmt.Sprint(each), "--count", fmt.Sprint(each),
			"--warmup", "0", "--timeout", cmdtest.Timeout, "--json"))
	}
	for _, flood := range floods {
		if r := cmdtest.Results[benchResult](t, flood.Succeed(t))[0]; r.Messages != each || r.Errors != 0 {
			t.Errorf("of %d messages: %+v", each, r)
		}
	}
	if s := cmdtest.Stats(t, router.Launcher); s["drop_count"] != 0 || s["route_length"] < senders*each*mebibyte {
		t.Errorf("the router counts %v", s)
	}
	peak := peakMemory(t, serve.WaitFor(t, `^pid (\d+)`)[1])
	if t.Logf("the router took %d MiB", peak/mebibyte); peak > bound {
		t.Errorf("want at most %d MiB", bound/mebibyte)
	}
}

func peakMemory(t testing.TB, pid string) int {
	t.Helper()
	status, err := os.ReadFile("/proc/" + pid + "/status")
	match := regexp.MustCompile(`VmHWM:\s*(\d+) kB`).FindSubmatch(status)
	if match == nil {
		t.Fatalf("no VmHWM for process %s: %v", pid, err)
	}
	kibibytes, _ := strconv.Atoi(string(match[1]))
	return kibibytes << 10
}
