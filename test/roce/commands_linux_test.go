package roce

import (
	"fmt"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/testbed/cmdtest"
	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest"
)

const nobody = 65534

func wantFailure(t *testing.T, p *testproc.Process, status int, says string) {
	t.Helper()
	if r := p.Wait(t); r.Status != status || !strings.Contains(r.Output(), says) {
		t.Errorf("want the status %d and %q, got %d: %s", status, says, r.Status, r.Output())
	}
}

func TestClientNeedsNoPrivilegeAndNoFlag(t *testing.T) {
	s := newSite(t, 1500)
	cmdtest.As(s.b.Launcher, nidB).Listen(t, "serve", "--selftest")
	user := cmdtest.User{On: s.a.Launcher, UID: nobody}
	wantVerbs(t, user.StartPing(t, nidB).Succeed(t), "udp")
	for _, op := range []string{"put", "get"} {
		load(t, user, "udp", nidB, "--op", op, "--size", "64,1M", "--count", "20", "--verify")
	}
	load(t, user, "udp", nidB, "--workers", "2", "--count", "20")
	wantFailure(t, user.With("--verbs", "xdp").StartPing(t, nidB), 3, "CAP_BPF")
	wantFailure(t, user.With("--verbs", "kernel").StartPing(t, nidB), 3, "no RDMA device")
	wantFailure(t, user.With("--verbs", "rxe").StartPing(t, nidB), 2, "auto, kernel, udp or xdp")
	wantFailure(t, cmdtest.As(s.b.Launcher, nidB).With("--port", "9987").StartPing(t, nidA), 3, "UDP port 4791")
}

// A figure is only as good as its slower end, so a result names the verbs of both.
func TestResultsNameTheVerbsOfBothEnds(t *testing.T) {
	s := newSite(t, 1500)
	s.portA.AddAddress(t, "10.0.0.3/24")
	a, _ := s.users("udp")
	_, b := s.users("xdp")
	s.a.WriteFile(t, "/run/data", []byte("data"))
	recv := b.Listen(t, "recv", "--json", "-o", "/run/copy", "--timeout", cmdtest.Timeout)
	if out := a.Start(t, "send", nidB, "/run/data", "--timeout", cmdtest.Timeout).Succeed(t); !strings.Contains(out, ", verbs: udp,xdp)") {
		t.Errorf("send printed %s", out)
	}
	if out := recv.Succeed(t); !strings.Contains(out, `"verbs": "udp,xdp"`) {
		t.Errorf("recv printed %s", out)
	}

	b.Listen(t, "serve", "--selftest")
	load(t, a, "udp,xdp", nidB, "--count", "20")
	a.Listen(t, "serve", "--selftest")
	load(t, cmdtest.As(s.a.Launcher, "10.0.0.3@o2ib"), "udp,xdp", "--from", nidA, "--to", nidB, "--op", "ping", "--warmup", "0", "--time", "100ms")
}

func TestDevices(t *testing.T) {
	s := newSite(t, 1500)
	user := cmdtest.User{On: s.a.Launcher, UID: nobody}
	for words, want := range map[string]string{
		"devices": `eth0 +up +1500 +10.0.0.1@tcp +10.0.0.1@o2ib`, "devices --check eth0": `(?s)by RoCE in software.*ok +disconnect`,
		"devices --check --verbs udp --json": `(?s)"device": "lo".*"device": "eth0".*"verbs": "udp"`,
	} {
		if out := user.Start(t, strings.Fields(words+" --timeout "+cmdtest.Timeout)...).Succeed(t); !regexp.MustCompile(want).MatchString(out) {
			t.Errorf("lnet %s printed:\n%s", words, out)
		}
	}
	wantFailure(t, user.Start(t, "devices", "--check", "--verbs", "udp", "eth9"), 3, `no interface named "eth9"`)
}

// net.core.rmem_max is one setting for all namespaces, so this needs a kernel of its own.
// The client runs in a namespace there, since rdma_rxe holds port 4791 in the first.
func TestSmallReceiveBuffer(t *testing.T) {
	s := newSite(t, 9000)
	cmdtest.As(s.b.Launcher, nidB).Listen(t, "serve")
	guest := vmtest.Boot(t, s.lab, "guest")
	guest.Plug(t, s.sw)
	guest.Sh(t, "ip netns add user; ip link set eth0 netns user; ip -n user address add 10.0.0.3/24 dev eth0; ip -n user link set eth0 up")
	lnet := func(limit int, words string) string {
		return guest.Sh(t, fmt.Sprintf("echo %d >/proc/sys/net/core/rmem_max; ip netns exec user setpriv --reuid %d %s %s %s --timeout %s 2>&1",
			limit, nobody, testenv.Build(t, "./cmd/lnet"), words, nidB, cmdtest.Timeout))
	}
	const usual, advised, cure = 212992, 16777216, "sysctl -w net.core.rmem_max=16777216"
	for _, words := range []string{"doctor", "bench --op get --size 1M --count 3 --warmup 0 --verify"} {
		if out := lnet(usual, words); strings.Count(out, cure) != 1 {
			t.Errorf("with the usual limit, lnet %s printed:\n%s", words, out)
		}
		if out := lnet(advised, words); strings.Contains(out, "rmem_max") {
			t.Errorf("after the cure, lnet %s printed:\n%s", words, out)
		}
	}
}

// waitForLoad returns once a good deal has passed through the port.
func waitForLoad(t *testing.T, port *nstest.Port) {
	t.Helper()
	_, before := port.Counters(t)
	testproc.Eventually(t, func() error {
		if _, received := port.Counters(t); received < before+4<<20 {
			return fmt.Errorf("only %d bytes have come", received-before)
		}
		return nil
	})
}

// A stopped process acknowledges nothing, unlike one that has an adapter.
func TestPauseFailsNoMessage(t *testing.T) {
	s := newSite(t, 1500)
	a, b := s.users("udp")
	s.portA.Shape(t, "200mbit")
	server := b.Listen(t, "serve")
	client := a.Start(t, "bench", nidB, "--size", "1M", "--count", "40", "--verify", "--timeout", cmdtest.Timeout)
	for _, p := range []*testproc.Process{server, client} {
		waitForLoad(t, s.portB)
		p.Signal(syscall.SIGSTOP)
		time.Sleep(2 * time.Second)
		p.Signal(syscall.SIGCONT)
	}
	client.Succeed(t)
}

func TestFailoverBetweenRoCEAndTCP(t *testing.T) {
	for _, cut := range []string{"o2ib", "tcp"} {
		t.Run(cut, func(t *testing.T) {
			s := newSite(t, 1500)
			other := s.lab.Switch(t)
			tcpA, tcpB := s.a.Plug(t, other, "10.0.1.1/24"), s.b.Plug(t, other, "10.0.1.2/24")
			s.portA.Shape(t, "100mbit")
			tcpA.Shape(t, "100mbit")
			a, b := s.users("udp")
			b.With("--nid", "10.0.1.2@tcp").Listen(t, "serve")
			client := a.With("--nid", "10.0.1.1@tcp").Start(t, "bench", nidB, "--size", "1M", "--count", "30", "--verify", "--timeout", cmdtest.Timeout)
			port := map[string]*nstest.Port{"o2ib": s.portB, "tcp": tcpB}[cut]
			waitForLoad(t, port)
			port.Detach(t)
			client.Succeed(t)
		})
	}
}

// near 10.0.1.1 -- tcp -- 10.0.1.2 a 10.0.0.1 -- o2ib -- 10.0.0.2 b
func TestForwarding(t *testing.T) {
	s := newSite(t, 9000)
	left, near := s.lab.Switch(t), s.lab.Host(t, "near")
	near.Plug(t, left, "10.0.1.1/24")
	s.a.Plug(t, left, "10.0.1.2/24")
	a, b := s.users("udp")
	a.With("--nid", "10.0.1.2@tcp").Listen(t, "serve", "--forward")
	b.Listen(t, "serve", "--route", "tcp="+nidA)
	client := cmdtest.As(near.Launcher, "10.0.1.1@tcp").With("--route", "o2ib=10.0.1.2@tcp")
	for _, op := range []string{"put", "get"} {
		load(t, client, "", nidB, "--op", op, "--size", "1M", "--count", "20", "--verify")
	}
}

func TestXDPLeavesTheHostAlone(t *testing.T) {
	s := newSite(t, 1500)
	s.portB.AddAddress(t, "10.0.0.3/24")
	a, b := s.users("xdp")
	server := b.With("--nid", "10.0.0.2@tcp").Listen(t, "serve")
	program := s.b.IP(t, "link show eth0")
	if !strings.Contains(program, "xdp") {
		t.Fatalf("no program is attached: %s", program)
	}
	wantVerbs(t, a.StartPing(t, nidB).Succeed(t), "xdp")

	// Other ports and addresses reach the kernel, and a second filter is refused.
	cmdtest.As(s.a.Launcher).Ping(t, "10.0.0.2@tcp")
	second := cmdtest.As(s.b.Launcher, "10.0.0.3@o2ib")
	wantFailure(t, second.With("--verbs", "xdp").StartPing(t, nidA), 3, "another XDP program")
	cmdtest.Transfer(t, a, second, "10.0.0.3@o2ib", 1<<20)
	if now := s.b.IP(t, "link show eth0"); now != program {
		t.Errorf("the interface was %s and is %s", program, now)
	}

	server.Signal(syscall.SIGKILL)
	server.Wait(t)
	testproc.Eventually(t, func() error {
		if left := s.b.IP(t, "link show eth0"); strings.Contains(left, "xdp") {
			return fmt.Errorf("the program is still there: %s", left)
		}
		return nil
	})
}
