package failover

import (
	"io"
	"maps"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/testbed/cmdtest"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
)

type pingResult struct {
	Sent, Received int
	Paths          []struct {
		Gateway string
		OK      bool
	}
}

// One of two routers is out before each command starts. The timeouts are far below
// those after which a router check would notice.
func TestCommandsFindTheLiveRouter(t *testing.T) {
	t.Parallel()
	for name, strike := range map[string]func(*testing.T, *end, *testproc.Process){
		"Killed":        func(_ *testing.T, _ *end, p *testproc.Process) { p.Signal(syscall.SIGKILL) },
		"Stopped":       func(_ *testing.T, _ *end, p *testproc.Process) { p.Signal(syscall.SIGSTOP) },
		"Unplugged":     func(t *testing.T, r *end, _ *testproc.Process) { r.ports[0].Detach(t); r.ports[1].Detach(t) },
		"FarSideSilent": func(t *testing.T, r *end, _ *testproc.Process) { r.ports[1].Detach(t) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := newRoutedLab(t, 2)
			victim := l.routers[0].user().Listen(t, "serve", "--forward")
			l.routers[1].user().Listen(t, "serve", "--forward")
			strike(t, l.routers[0], victim)

			cmdtest.Transfer(t, l.near, l.far, farNID, mebibyte+1)
			l.far.Listen(t, "serve")
			run := func(words string) *testproc.Process {
				return l.near.Start(t, append(strings.Fields(words), "--json", farNID)...)
			}
			if r := cmdtest.Results[pingResult](t, run("ping -c 6 -i 0 --timeout 20s").Succeed(t))[0]; r.Received != 6 {
				t.Errorf("ping: %+v", r)
			}
			bench := run("bench --count 100 --size 4K --warmup 0 --timeout 20s")
			if r := cmdtest.Results[benchResult](t, bench.Succeed(t))[0]; r.Messages != 100 || r.Errors != 0 {
				t.Errorf("bench: %+v", r)
			}

			r := run("ping --all-paths -c 1 --timeout 4s").Wait(t)
			answered := map[string]bool{}
			for _, path := range cmdtest.Results[pingResult](t, r.Stdout)[0].Paths {
				answered[path.Gateway] = path.OK
			}
			if want := map[string]bool{"10.0.0.1@tcp": false, "10.0.0.2@tcp": true}; r.Status != 1 || !maps.Equal(answered, want) {
				t.Errorf("ping --all-paths: want status 1 and %v; got %+v", want, r)
			}
		})
	}
}

func TestWatchLosesNothingToADeadRouter(t *testing.T) {
	t.Parallel()
	l := newRoutedLab(t, 2)
	for _, r := range l.routers {
		r.user().Listen(t, "serve", "--forward")
	}
	l.far.Listen(t, "serve")
	l.near.Listen(t, "serve", "--metrics", "9989", "--watch", farNID, "--watch-interval", "50ms", "--timeout", "20s")
	client := http.Client{Transport: &http.Transport{DialContext: l.nearHost.Dial, DisableKeepAlives: true}}
	count := func(name string) int {
		answer, err := client.Get("http://127.0.0.1:9989/metrics")
		if err != nil {
			t.Fatal(err)
		}
		defer answer.Body.Close()
		page, _ := io.ReadAll(answer.Body)
		match := regexp.MustCompile(`(?m)^lnet_watch_` + name + `\{.*\} (\d+)$`).FindSubmatch(page)
		if match == nil {
			return 0
		}
		n, _ := strconv.Atoi(string(match[1]))
		return n
	}
	tenMorePings := func() {
		for enough := count("pings_total") + 10; count("pings_total") < enough; {
			time.Sleep(200 * time.Millisecond)
		}
	}
	tenMorePings()
	l.routers[0].ports[1].Detach(t)
	tenMorePings()
	if failures := count("failures_total"); failures != 0 {
		t.Errorf("%d pings failed", failures)
	}
}
