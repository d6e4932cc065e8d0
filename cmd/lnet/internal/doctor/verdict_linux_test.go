package doctor_test

import (
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
)

func TestVerdicts(t *testing.T) {
	t.Parallel()
	together(t, map[string]func(*testing.T){
		"LargeOneWay": largeOneWay, "MTUBehindRouter": mtuBehindRouter, "Loss": loss, "PortTaken": portTaken, "Untested": untested,
		"SourcePortFilter": sourcePortFilter, "DefaultInterface": defaultInterface, "InterfaceState": interfaceState, "TableAgrees": tableAgrees,
	})
}

func filter(t *testing.T, h *nstest.Host, hook, rule string) {
	h.Nft(t, "flush ruleset\ntable inet f { chain c { type filter hook "+hook+" priority 0; "+rule+"; }; }")
}

func jumboPair(t *testing.T) (a, b *nstest.Host) {
	n := newNetwork(t)
	a, ours := n.host(t, "a", "10.0.0.1")
	b, theirs := n.host(t, "b", "10.0.0.2")
	ours[0].SetMTU(t, 9000)
	theirs[0].SetMTU(t, 9000)
	sendWholePackets(t, b, "eth0")
	return a, b
}

func largeOneWay(t *testing.T) {
	a, b := jumboPair(t)
	root(b.Launcher).serve(t, "")
	filter(t, a, "input", "meta length > 1500 drop")
	root(a.Launcher).doctor(t, ample+peer).want(t, 1, "fail likely mtu-mismatch", `^ok large:`, `^fail large back`, "on the way back")
	b.Sysctl(t, "net.ipv4.icmp_echo_ignore_all", "1")
	root(a.Launcher).doctor(t, short+peer).want(t, 1, "fail likely mtu-mismatch", `^fail end to end`, "on the way back")

	// TCP keeps to the smaller of two MTUs, so that is no fault.
	b.Sysctl(t, "net.ipv4.icmp_echo_ignore_all", "0")
	b.IP(t, "link set eth0 mtu 1500")
	root(a.Launcher).doctor(t, ample+peer).want(t, 0, "", `^ok large back: .* 14\d\d bytes`)
}

func mtuBehindRouter(t *testing.T) {
	n := newNetwork(t)
	a, _ := n.host(t, "a", "10.0.0.1")
	gateway, _ := n.host(t, "gateway", "10.0.0.9", "10.1.0.9")
	b, _ := n.host(t, "b", "10.1.0.2")
	root(gateway.Launcher).serve(t, "--forward --nid 10.0.0.9@tcp,10.1.0.9@tcp1")
	root(b.Launcher).serve(t, "--nid 10.1.0.2@tcp1 --route tcp=10.1.0.9@tcp1")
	const routed = "--route tcp1=10.0.0.9@tcp 10.1.0.2@tcp1"
	root(a.Launcher).doctor(t, ample+routed).want(t, 0, "", `^ok end to end: 64 KiB to and from`, `^untested: packet loss beyond the gateway$`)
	filter(t, b, "input", "meta length > 1000 drop")
	root(a.Launcher).doctor(t, short+routed).want(t, 1, "fail likely mtu-mismatch", `^ok large:`, "behind the gateway 10.0.0.9@tcp")
}

func loss(t *testing.T) {
	a, b := nstest.Pair(t)
	root(b.Launcher).serve(t, "")
	for _, h := range []*nstest.Host{a, b} {
		filter(t, h, "input", "meta l4proto tcp numgen inc mod 20 == 19 drop")
		root(a.Launcher).doctor(t, ample+peer).want(t, 0, "warn lossy", `^warn loss`)
		h.Nft(t, "flush ruleset")
	}
}

// 'lnet recv' gives no large message, as a kernel gives none.
func untested(t *testing.T) {
	a, b := nstest.Pair(t)
	b.Sysctl(t, "net.ipv4.icmp_echo_ignore_all", "1")
	root(b.Launcher).start(t, "recv -o /dev/null").WaitFor(t, "listening")
	text := root(a.Launcher).start(t, "doctor "+short+peer).Succeed(t)
	if !strings.Contains(text, "can be reached.\nNot tested: ") || !strings.Contains(text, "large messages from "+peer) || strings.Contains(text, "Cure") {
		t.Errorf("it printed:\n%s", text)
	}
}

func portTaken(t *testing.T) {
	a, b := nstest.Pair(t)
	root(b.Launcher).serve(t, "")
	const alone = ample + "--networks tcp(eth0)"
	listener := a.Listen(t, "tcp", ":988")
	root(a.Launcher).doctor(t, alone).want(t, 3, "fail port-taken", `doctor.test \(process \d+\) listens on port 988`)
	root(a.Launcher).doctor(t, ample+peer).want(t, 0, "warn port-taken")
	listener.Close()
	root(a.Launcher).doctor(t, alone).want(t, 0, "")

	b.Listen(t, "tcp", ":2049")
	a.Sysctl(t, "net.ipv4.ip_unprivileged_port_start", "0")
	a.Sysctl(t, "net.ipv4.ip_local_port_range", "988 988")
	conn, err := a.Dial(t.Context(), "tcp", "10.0.0.2:2049")
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	a.Sysctl(t, "net.ipv4.ip_local_port_range", "32768 60999")
	root(a.Launcher).doctor(t, alone).want(t, 3, "fail port-taken", `a connection of .* to port 2049`, "resvport")
}

func sourcePortFilter(t *testing.T) {
	a, b := nstest.Pair(t)
	root(b.Launcher).serve(t, "")
	filter(t, a, "input", "tcp dport 512-1023 tcp dport != 988 drop")
	root(a.Launcher).doctor(t, short+peer).want(t, 1, "fail source-port-filter", "port 988 is open", "512-1023")
	a.Nft(t, "flush ruleset")
	filter(t, b, "input", "tcp sport < 1024 drop")
	root(a.Launcher).doctor(t, short+peer).want(t, 1, "fail source-port-filter")
}

func defaultInterface(t *testing.T) {
	n := newNetwork(t)
	a, _ := n.host(t, "a", "10.1.0.1", "10.0.0.1")
	b, _ := n.host(t, "b", "10.0.0.2")
	root(b.Launcher).serve(t, "")
	for _, text := range []string{"options ksocklnd credits=1024", "global: {retry_count: 3}"} {
		a.WriteFile(t, "/run/lustre.conf", []byte(text))
		root(a.Launcher).doctor(t, short+"--config /run/lustre.conf "+peer).want(t, 1, "fail likely wrong-interface",
			`^ok config: /run/lustre.conf; .* the first interface, eth0`, `^ok interface: 10.1.0.1@tcp on eth0`, `networks=tcp\(eth1\)`)
	}
}

func interfaceState(t *testing.T) {
	a, _ := nstest.Pair(t)
	check := func(patterns ...string) {
		root(a.Launcher).doctor(t, ample+"--networks tcp1(ib0)").want(t, 3, "fail no-interface", patterns...)
	}
	check("ib0 does not exist")
	a.IP(t, "link add ib0 type veth peer name far0")
	check("ib0 is down", "ip link set ib0 up")
	a.IP(t, "link set ib0 up")
	check("ib0 is up but has no address", "start LNet after")
}

func tableAgrees(t *testing.T) {
	n := newNetwork(t)
	a, _ := n.host(t, "a", "10.0.0.1", "10.1.0.1")
	b, _ := n.host(t, "b", "10.0.0.2")
	root(b.Launcher).serve(t, "")
	for _, words := range []string{"--all-paths --networks tcp(eth0,eth1) " + peer, "--networks tcp(eth1) 10.0.0.[2-3]@tcp"} {
		out := root(a.Launcher).start(t, "ping -c 1 --timeout 3s "+words).Wait(t).Stdout
		if !strings.Contains(out, "LNet uses eth1") || strings.Contains(out, "firewall") {
			t.Errorf("ping %s printed:\n%s", words, out)
		}
	}
}
