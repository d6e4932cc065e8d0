package main

import (
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
)

// lnetPing waits long enough for an overloaded machine.
const lnetPing = "lnet ping $P --timeout 2m -i 0 "

func TestPing(t *testing.T) {
	s := newSite(t)
	server := s.listen("lnet serve $P --nid $A@tcp --nid $B@tcp1")
	s.want(lnetPing+"$A@tcp", exitOK, `^$A@tcp: connected in .*s to $A@tcp,$B@tcp1 \(Multi-Rail, lnetgo\)$`,
		`ping 3 answered in [\d.]+ .?s$`, `3 sent, 3 received, 0% loss; min .* p50 .* p99 .* max `, "!\x1b")
	s.want(lnetPing+"-q -c 2 $A", exitOK, `\A$A@tcp: 2 sent, 2 received.*\n\z`)

	const keys = "results nid ok primary_nid nids multi_rail sent received rtt_us error"
	text := s.want(lnetPing+"--json $B@tcp1", exitOK, `"primary_nid": "$A@tcp"`, `"ok": true`, `"multi_rail": true`, `"received": 3`)
	s.wantKeys(text, keys+" min p50 p99 max packets retransmitted")
	s.wantKeys(s.want(lnetPing+"--json $C@tcp", exitFailure, `"ok": false`, `"nids": \[\]`, `"error": "connect: .*refused`), keys)

	s.want(lnetPing+"$C@tcp", exitFailure, `ping 1 failed \(connect\)`, "100% loss", `^lnet ping: $C@tcp: connect: .*refused`)
	s.want(lnetPing+"$A@tcp7", exitFailure, "1 sent", "handshake: ")
	s.want(lnetPing+"'$NET.[1-4]@tcp'", exitFailure, `^$A@tcp +3/3 `, `^$D@tcp +0/1 .*refused`, "3 of 4 NIDs did not answer")
	s.want(lnetPing+"-q '$NET.[1-4]@tcp'", exitFailure, "^$A@tcp", "!^$D@tcp")
	s.want(lnetPing+"--failures '$NET.[1-4]@tcp'", exitFailure, `!^$A@tcp .*\)$`, "^$D@tcp")
	s.want(lnetPing+"--size 1M $A@tcp", exitOK, "3 received")
	s.want(lnetPing+"-c 1 $A@tcp >/dev/full", exitFailure, "no space left")
	s.want(lnetPing+"--nid 192.0.2.77@tcp $A@tcp", exitHost, "none on this host has the address")
	s.want(lnetPing+"--networks 'tcp(absent0)' $A@tcp", exitHost, "absent0", "lnet devices")

	endless := s.start("lnet ping $P -c 0 --timeout 2m $A@tcp")
	endless.WaitFor(t, "ping 1 answered")
	endless.Signal(syscall.SIGINT)
	s.ends(endless, exitOK, `\d+ received, 0% loss`)

	server.Signal(syscall.SIGSTOP)
	s.want("lnet ping $P -c 1 --timeout 200ms $A@tcp", exitFailure, "^lnet ping: $A@tcp: (connect|handshake): ")
	server.Signal(syscall.SIGCONT)
	s.ends(stopped(server), exitOK)
}

func TestPingAllPaths(t *testing.T) {
	s := newSite(t)
	s.listen("lnet serve $P --nid $A@tcp,$B@tcp")
	const all = "lnet ping $P -i 0 -c 1 --all-paths --nid $C@tcp,$D@tcp $A@tcp "
	s.want(all+"--timeout 2m", exitOK, `^$C@tcp +$A@tcp +1/1 .* ok$`, `^$D@tcp +$A@tcp +1/1`, `^$C@tcp +$B@tcp +1/1`, `^$D@tcp +$B@tcp +1/1`)
	s.want(all+"--timeout 2m --json", exitOK, `"local_nid": "$D@tcp"`, `"received": 4`)
	s.want("lnet fault drop add -s $D@tcp -d $B@tcp --rate 1", exitOK)
	s.eventually(all+"--timeout 500ms; echo status $?", `^$D@tcp +$B@tcp +0/1 .*timed out`, "1 of 4 paths did not answer", "status 1")
}

func TestPingShowsWhatTCPHides(t *testing.T) {
	lnet := testenv.Build(t, "./cmd/lnet")
	a, b := nstest.Pair(t)
	second, other := nstest.Cable(t, a, b)
	second.AddAddress(t, "10.0.1.1/24")
	other.AddAddress(t, "10.0.1.2/24")
	b.Start(t, lnet, "serve", "--nid", "10.0.0.2@tcp,10.0.1.2@tcp1").WaitFor(t, "listening")
	want := func(words, pattern string) {
		t.Helper()
		if got := a.Try(t, append([]string{lnet, "ping", "-i", "0"}, strings.Fields(words)...)...).Output(); !regexp.MustCompile(pattern).MatchString(got) {
			t.Errorf("%s: no %q in:\n%s", words, pattern, got)
		}
	}
	b.Firewall(t, "meta length > 100 numgen inc mod 10 == 7 drop")
	want("-q -c 20 --timeout 1m 10.0.0.2@tcp", `20 received.* [1-9]\d* of \d+ packets retransmitted`)
	b.Firewall(t, "meta length > 1000 drop")
	want("-c 1 --size 8K --timeout 5s 10.0.0.2@tcp", "small pings pass, but 8 KiB to it did not")
	b.Firewall(t, "iifname eth1 drop")
	want("-c 1 --all-paths --failures --timeout 5s 10.0.0.[2-3]@tcp", `(?s)10.0.1.2@tcp1 .*lnet ping: 10.0.0.3@tcp: .*have 1 dead rail`)
}

func TestPingThroughARouter(t *testing.T) {
	s := newSite(t)
	router := s.listen("lnet serve $P --nid $A@tcp,$B@tcp1 --forward")
	s.listen("lnet serve $P --nid $C@tcp1")
	const routed = lnetPing + "--route tcp1=$A@tcp "
	s.want(routed+"$C@tcp1", exitOK, "3 received")
	s.want(routed+"$B@tcp1", exitOK, "router")
	s.want(routed+"--all-paths $A@tcp", exitOK)
	s.want("lnet stats show --node $A@tcp", exitOK, `route_count: [1-9]`, "drop_count: 0")

	s.write("lnet.conf", "route:\n  - net: tcp1\n    gateway: $A@tcp\n")
	s.write("lustre.conf", "options lnet accept_port=$PORT networks=tcp(lo) routes=\"tcp1 $A@tcp\"\n")
	s.want(lnetPing+"--config lnet.conf $C@tcp1", exitOK)
	s.want("lnet ping --timeout 2m -c 1 --config lustre.conf $C@tcp1", exitOK)
	s.want(lnetPing+"--route tcp2=$C@tcp1 $D@tcp2", exitFailure, "not forwarding")
	s.ends(stopped(router), exitOK, "!wrong interface")
}

func TestOneShotDoesWithoutTheFilesOtherNetworks(t *testing.T) {
	s := newSite(t)
	s.listen("lnet serve $P --nid $A@tcp")
	s.write("lustre.conf", `options lnet networks="o2ib(lo),tcp(lo)"`)
	s.want(lnetPing+"--verbs kernel --config lustre.conf $A@tcp", exitOK, "^warning: going on without 127.0.0.1@o2ib: ")
	s.want(lnetPing+"--verbs kernel --config lustre.conf $A@o2ib", exitHost)
	s.want("lnet serve $P --verbs kernel --config lustre.conf", exitHost)
}

func TestOneShotsDoNoHarm(t *testing.T) {
	s := newSite(t)
	s.listen("lnet serve $P --nid $B@tcp")
	s.listen("lnet serve $P --nid $A@tcp --watch $B@tcp --watch-interval 50ms --timeout 2m")
	const ofB = "lnet net show -v 2 --net tcp --node $B@tcp"
	s.eventually(ofB, "connections: 3")
	s.want("for i in $(seq 50); do "+lnetPing+"-q -c 1 --nid $A@tcp $B@tcp & done | grep -c '1 received'", exitOK, "^50$")
	s.eventually(ofB, "connections: 3")
	s.want(ofB, exitOK, "peer_restarts_total: 0")
	s.want("lnet net show -v 2 --net tcp --node $A@tcp", exitOK, "dials_total: 3$")
	s.want("lnet serve $P --nid $A@tcp", exitHost, "in use")
	s.want("lnet recv $P --nid $A@tcp", exitHost, "in use")
}

func TestSweepOfSilentHostsWithFewDescriptors(t *testing.T) {
	s := newSite(t)
	a, b := nstest.Pair(t)
	a.IP(t, "route add 10.9.0.0/16 via 10.0.0.2") // b does not forward
	s.on(b.Launcher, 0).listen("lnet serve")
	s.on(a.Launcher, 0).eventually("ulimit -n 200; lnet ping -c 1 --timeout 200ms --parallel 32 '10.9.0.[1-210]@tcp' 10.0.0.2@tcp",
		"^10.0.0.2@tcp +1/1", "!open files", "210 of 211")
}

func TestWithoutPrivilege(t *testing.T) {
	const nobody = 65534
	s := newSite(t)
	a, b := nstest.Pair(t)
	user, onB := s.on(a.Launcher, nobody), s.on(b.Launcher, 0)
	server := onB.listen("lnet serve")
	for _, line := range []string{"lnet serve", "lnet recv", "lnet ping --timeout 2m 10.0.0.2@tcp", "lnet send --timeout 2m 10.0.0.2@tcp"} {
		user.want(line, exitHost, "CAP_NET_BIND_SERVICE")
	}
	server.Stop(t)
	onB.listen("lnet serve --accept all")
	user.want("lnet ping -c 1 --timeout 2m 10.0.0.2@tcp", exitOK)
}
