package doctor_test

import (
	"io"
	"strings"
	"syscall"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
)

// The peer of most tests, on nstest.Pair.
const peer = "10.0.0.2@tcp"

func TestOnePeer(t *testing.T) {
	t.Parallel()
	together(t, map[string]func(*testing.T){
		"Healthy": healthy, "HostAlone": hostAlone, "NothingListening": nothingListening, "HostDown": hostDown,
		"FirewallDrops": firewallDrops, "FirewallRejects": firewallRejects, "OtherPort": otherPort,
		"NotLNet": notLNet, "MuteListener": muteListener, "WrongNet": wrongNet, "SourcePort": sourcePort,
		"NoDialBack": noDialBack, "BesideAnotherLNet": besideAnotherLNet, "Interrupted": interrupted, "NoWayOut": noWayOut,
	})
}

func healthy(t *testing.T) {
	a, b := nstest.Pair(t)
	server := root(b.Launcher).serve(t, "--nid 10.0.0.2@tcp,fd00::2@tcp1")
	for _, target := range []string{peer, "fd00::2@tcp1"} {
		r := root(a.Launcher).doctor(t, ample+target)
		r.want(t, 0, "", `^ok large: 64 KiB from fd00::1@tcp1`, `^ok rail: 10.0.0.1@tcp to 10.0.0.2@tcp`, `^note dial-back: nothing listens`)
		const want = "config, privilege, kernel LNet, interface, route, connect, acceptor, HELLO, ping, discovery, dial-back, " +
			"rail, rail, large, large, large back, large back, loss, loss"
		if r.stages() != want {
			t.Errorf("the stages are %s", r.stages())
		}
		for _, s := range r.Steps {
			if s.Time <= 0 && s.Stage != "config" {
				t.Errorf("%s took %v us", s.Stage, s.Time)
			}
		}
	}
	text := root(a.Launcher).start(t, "doctor "+ample+peer).Succeed(t)
	if !strings.HasSuffix(text, "\n\n10.0.0.2@tcp can be reached, and nothing is amiss.\n") || strings.Contains(text, "\x1b") {
		t.Errorf("it printed:\n%s", text)
	}
	if log := server.Stop(t).Output(); strings.Contains(log, "WARN") {
		t.Errorf("the peer logged:\n%s", log)
	}
}

func hostAlone(t *testing.T) {
	lab := nstest.New(t)
	a := lab.Host(t, "a")
	if r := root(a.Launcher).doctor(t, ample); r.status != 3 || !strings.Contains(r.text, "fail no-interface") {
		t.Error("a host with no interface passes") // the machine's RDMA devices may add findings
	}
	port := a.Plug(t, lab.Switch(t), "10.0.0.1/24")
	root(a.Launcher).doctor(t, ample+"--networks tcp(eth0)").want(t, 0, "", `^ok interface: 10.0.0.1@tcp on eth0, MTU 1500`)
	awaitState(t, a.Launcher, "ip link show eth0", "state UP")
	if r := root(a.Launcher).doctor(t, ample); !r.OK || !strings.Contains(r.text, "ok interface: 10.0.0.1@tcp") {
		t.Error("it did not find the interface by itself")
	}
	root(a.Launcher).doctor(t, ample+"--networks tcp(eth7) "+peer).want(t, 3, "fail no-interface", `tcp\(eth7\)`)
	port.Outer.Down(t)
	awaitState(t, a.Launcher, "ip link show eth0", "NO-CARRIER")
	root(a.Launcher).doctor(t, ample+"--nid 10.0.0.1@tcp "+peer).want(t, 3, "fail link-down")
}

func noWayOut(t *testing.T) {
	a, _ := nstest.Pair(t)
	u := root(a.Launcher)
	u.doctor(t, ample+"10.9.0.2@tcp").want(t, 1, "fail no-route", `^fail route: no IP route to 10.9.0.2`)
	u.doctor(t, ample+"--nid 10.0.0.1@tcp 10.9.0.2@tcp").want(t, 1, "fail no-route", `no IP route from 10.0.0.1`)
	u.doctor(t, ample+"--nid 10.0.0.1@tcp 10.0.0.2@tcp1").want(t, 1, "fail no-route", `no local NI is on tcp1`)
	u.doctor(t, ample+"5@gni").want(t, 3, "fail no-route", `--route gni=GATEWAY`)
	u.doctor(t, "--timeout 1ms "+peer).want(t, 1, "fail unfinished", `raise --timeout`)
}

func nothingListening(t *testing.T) {
	a, _ := nstest.Pair(t)
	u := root(a.Launcher)
	u.doctor(t, ample+peer).want(t, 1, "fail likely nothing-listening", `^fail connect: .*refused`, `no LNet on port 6988 either`)
	u.wantPing(t, ample+peer, 1, `connect: .*refused; likely LNet is not running there`)
	text := u.start(t, "doctor "+ample+peer).Wait(t).Stdout
	if !strings.Contains(text, "\nFAIL  connect ") || !strings.Contains(text, "\n\nCause:   likely LNet is not running there: nothing listens on TCP port 988\nCure:    check") {
		t.Errorf("it printed:\n%s", text)
	}
}

func hostDown(t *testing.T) {
	a, _ := nstest.Pair(t)
	root(a.Launcher).doctor(t, ample+"10.0.0.77@tcp").want(t, 1, "fail likely host-down")
	root(a.Launcher).wantPing(t, ample+"10.0.0.77@tcp", 1, `likely the host is down or not on this link`)
}

func firewallDrops(t *testing.T) {
	a, b := nstest.Pair(t)
	root(b.Launcher).serve(t, "")
	b.Firewall(t, "tcp dport 988 drop")
	root(a.Launcher).doctor(t, short+peer).want(t, 1, "fail likely firewall-drops", `drops TCP port 988: the host is there`)
	root(a.Launcher).wantPing(t, "--timeout 1s "+peer, 1, `connect: .*likely a firewall drops the acceptor port`)
}

func firewallRejects(t *testing.T) {
	a, b := nstest.Pair(t)
	root(b.Launcher).serve(t, "--nid 10.0.0.2@tcp,fd00::2@tcp")
	for _, with := range []string{"port-unreachable", "admin-prohibited"} {
		b.Firewall(t, "tcp dport 988 reject with icmpx type "+with)
		for _, target := range []string{peer, "fd00::2@tcp"} {
			root(a.Launcher).doctor(t, ample+target).want(t, 1, "fail likely firewall-rejects")
		}
	}
	root(a.Launcher).wantPing(t, ample+peer, 1, `likely a firewall rejects`)
}

func otherPort(t *testing.T) {
	a, b := nstest.Pair(t)
	root(b.Launcher).serve(t, "--port 6988")
	root(a.Launcher).doctor(t, ample+peer).want(t, 1, "fail other-port", `use --port 6988`)
	root(a.Launcher).doctor(t, ample+"--port 6988 "+peer).want(t, 0, "")
	b.Firewall(t, "tcp dport 988 drop") // as a managed service does
	root(a.Launcher).doctor(t, short+peer).want(t, 1, "fail other-port")
}

// listenAndSay stands for another service on the acceptor's port.
func listenAndSay(t *testing.T, h *nstest.Host, banner string) {
	l := h.Listen(t, "tcp", ":988")
	go func() {
		for {
			conn, err := l.Accept()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				_, _ = io.WriteString(conn, banner)
				_, _ = io.Copy(io.Discard, conn)
			}()
		}
	}()
}

func notLNet(t *testing.T) {
	a, b := nstest.Pair(t)
	listenAndSay(t, b, "\x1b[2JSSH-2.0-OpenSSH_9.2\r\n")
	root(a.Launcher).doctor(t, ample+peer).want(t, 1, "fail not-lnet", `^ok connect`, `^fail acceptor: .*"\\x1b\[2J"`)
	root(a.Launcher).wantPing(t, ample+peer, 1, `handshake: .*does not speak LNet`)
}

func muteListener(t *testing.T) {
	a, b := nstest.Pair(t)
	listenAndSay(t, b, "")
	root(a.Launcher).doctor(t, short+peer).want(t, 1, "fail likely not-lnet", `^fail acceptor: no answer`)
}

func wrongNet(t *testing.T) {
	a, b := nstest.Pair(t)
	u := root(a.Launcher)
	for _, c := range []struct {
		on, flags, finding, pattern string
		refusals                    string
	}{
		{"tcp1", "", "fail wrong-net", `use 10.0.0.2@tcp1,`, "1"},
		{"tcp7", "", "fail wrong-net", `the peer is on tcp7, not tcp`, "7"},
		{"tcp8", "", "fail likely wrong-net", `--nets tries more`, "9"}, // 0 to 7, and the test for NAT
		{"tcp8", "--nets 3,8-20 ", "fail wrong-net", `use 10.0.0.2@tcp8,`, "2"},
		{"tcp1", "--nets none ", "fail likely wrong-net", `^fail acceptor`, "1"},
	} {
		server := root(b.Launcher).serve(t, "--nid 10.0.0.2@"+c.on)
		u.doctor(t, ample+c.flags+peer).want(t, 1, c.finding, c.pattern)
		awaitState(t, b.Launcher, lnetPath(t)+" net show -v 4", `refused_unknown_nid_total: `+c.refusals+`\n`)
		u.wantPing(t, ample+peer, 1, `likely has no NID 10.0.0.2@tcp; check its network number.*lnet doctor`)
		server.Stop(t)
	}
}

func sourcePort(t *testing.T) {
	a, b := nstest.Pair(t)
	u := user{on: a.Launcher, uid: nobody}
	server := root(b.Launcher).serve(t, "")
	u.doctor(t, ample+peer).want(t, 3, "fail likely source-port", `^note privilege`, `accept=secure.*CAP_NET_BIND_SERVICE`)
	u.wantPing(t, ample+peer, 3, `source port is above 1023.*CAP_NET_BIND_SERVICE`)
	server.Stop(t)
	root(b.Launcher).serve(t, "--accept all")
	u.doctor(t, ample+peer).want(t, 0, "", `takes a source port above 1023`)
}

func noDialBack(t *testing.T) {
	a, b := nstest.Pair(t)
	root(b.Launcher).serve(t, "")
	a.Firewall(t, "ct state established accept", "tcp dport 22 accept", "meta l4proto tcp drop")
	root(a.Launcher).doctor(t, ample+peer).want(t, 0, "warn likely no-dial-back", `^warn dial-back: the nftables chain`)
}

func besideAnotherLNet(t *testing.T) {
	a, b := nstest.Pair(t)
	root(b.Launcher).serve(t, "")
	owner := root(a.Launcher).serve(t, "")
	root(a.Launcher).doctor(t, ample+peer).want(t, 0, "note nid-owned", `^ok dial-back: LNet listens`)
	awaitState(t, a.Launcher, lnetPath(t)+" net show -v 4", `accepts_total: 0\n`)
	owner.Stop(t)
}

func interrupted(t *testing.T) {
	a, b := nstest.Pair(t)
	b.Firewall(t, "tcp dport 988 drop")
	p := root(a.Launcher).start(t, "doctor --timeout 1h "+peer)
	p.WaitFor(t, "^ok +route")
	p.Signal(syscall.SIGINT)
	if got := p.Wait(t); got.Status != 1 || !strings.HasSuffix(got.Stdout, "Cause:   the run was interrupted\n") || strings.Contains(got.Stdout, "firewall") {
		t.Errorf("status %d:\n%s", got.Status, got.Output())
	}
}
