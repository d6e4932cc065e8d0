package nstest_test

import (
	"context"
	"errors"
	"io"
	"net"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
)

func echo(t *testing.T, h *nstest.Host) {
	l := h.Listen(t, "tcp", ":988")
	go func() {
		for {
			c, err := l.Accept()
			if err != nil {
				return
			}
			go func() {
				_, _ = io.Copy(c, c)
				_ = c.Close()
			}()
		}
	}()
}

func dial(h *nstest.Host, address string, limit time.Duration) error {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	c, err := h.Dial(ctx, "tcp", address)
	if err != nil {
		return err
	}
	return c.Close()
}

func mustReach(t *testing.T, h *nstest.Host, address string) {
	t.Helper()
	if err := dial(h, address, time.Minute); err != nil {
		t.Fatal(err)
	}
}

func TestPair(t *testing.T) {
	a, b := nstest.Pair(t)
	echo(t, b)
	mustReach(t, a, "10.0.0.2:988")
	mustReach(t, a, "[fd00::2]:988")
	if got := strings.Fields(b.Sh(t, "uname -n; ls -d /sys/class/net/eth* /sys/class/net/lo")); len(got) != 3 || got[0] != "b" {
		t.Errorf("b's programs see %q", got)
	}
}

// a -- switch -- b, with each fault on b's port.
func TestFaults(t *testing.T) {
	lab := nstest.New(t)
	sw, a, b := lab.Switch(t), lab.Host(t, "a"), lab.Host(t, "b")
	a.Plug(t, sw, "10.0.0.1/24")
	port := b.Plug(t, sw, "10.0.0.2/24")
	echo(t, b)
	const address = "10.0.0.2:988"
	mustReach(t, a, address)

	for _, fault := range []struct {
		name      string
		cut, heal func(testing.TB)
	}{
		{"detach", port.Detach, port.Attach},
		{"down", port.Down, port.Up},
		{"carrier", port.Outer.Down, port.Outer.Up},
		{"loss", func(t testing.TB) { port.Lose(t, 100) }, func(t testing.TB) { port.Lose(t, 0) }},
		{"firewall", func(t testing.TB) { b.Firewall(t, "tcp dport 988 drop") }, func(t testing.TB) { b.Firewall(t) }},
	} {
		t.Run(fault.name, func(t *testing.T) {
			fault.cut(t)
			if dial(a, address, 100*time.Millisecond) == nil {
				t.Error("connected through the fault")
			}
			fault.heal(t)
			mustReach(t, a, address)
		})
	}

	t.Run("shape", func(t *testing.T) {
		port.Shape(t, "8mbit")
		c, err := a.Dial(t.Context(), "tcp", address)
		if err != nil {
			t.Fatal(err)
		}
		defer func() { _ = c.Close() }()
		const size = 500_000
		start := time.Now()
		go func() { _, _ = c.Write(make([]byte, size)) }()
		if _, err := io.CopyN(io.Discard, c, size); err != nil {
			t.Fatal(err)
		}
		if took := time.Since(start); took < 200*time.Millisecond {
			t.Errorf("%d bytes passed in %v", size, took)
		}
		if sent, _ := port.Counters(t); sent < size {
			t.Errorf("the port counted %d bytes", sent)
		}
	})

	t.Run("delay", func(t *testing.T) {
		port.Delay(t, 50*time.Millisecond)
		start := time.Now()
		mustReach(t, a, address)
		if took := time.Since(start); took < 100*time.Millisecond {
			t.Errorf("a round trip took %v", took)
		}
	})
}

func TestProcesses(t *testing.T) {
	h := nstest.New(t).Host(t, "h")
	if r := h.Try(t, "sh", "-c", "echo out; echo err >&2; exit 3"); r != (testproc.Result{Stdout: "out\n", Stderr: "err\n", Status: 3}) {
		t.Errorf("got %+v", r)
	}
	if got := h.Launch(t, testproc.Command{Args: []string{"id", "-u"}, UID: 65534}).Succeed(t); got != "65534\n" {
		t.Errorf("ran as %q", got)
	}
	var left *testproc.Process
	t.Run("background", func(t *testing.T) {
		p := h.Start(t, "sh", "-c", "echo port 7; exec sleep 600")
		if got := p.WaitFor(t, `^port (\d+)$`)[1]; got != "7" {
			t.Errorf("matched %q", got)
		}
		if r := p.Stop(t); r.Status != 128+int(syscall.SIGTERM) {
			t.Errorf("status %d", r.Status)
		}
		left = h.Start(t, "sleep", "600")
	})
	if left.Running() {
		t.Error("a process outlived its test")
	}
}

func TestInside(t *testing.T) {
	testenv.NeedTool(t, "ip")
	self := nstest.Inside(t)
	if self == nil {
		return
	}
	peer := self.Lab().Host(t, "peer")
	ours, theirs := nstest.Cable(t, self, peer)
	ours.AddAddress(t, "10.0.0.1/24")
	theirs.AddAddress(t, "10.0.0.2/24")
	if routes := self.IP(t, "route"); strings.Count(routes, "\n") != 1 {
		t.Fatalf("not a fresh namespace:\n%s", routes)
	}
	if _, err := net.Dial("tcp", "10.0.0.2:988"); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("an ordinary dial got %v, want the peer's refusal", err)
	}
}
