package main

import (
	"fmt"
	"syscall"
	"testing"
)

func TestGlobalVerbs(t *testing.T) {
	s := newSite(t)
	s.listen("lnet serve $P --nid $A@tcp --allow '127.*.*.*@tcp' --limit peers=1000")
	s.listen("lnet serve $P --nid $B@tcp,$B@tcp1 --control none")
	s.want("lnet global show && lnet routing show", exitOK, "max_interfaces: 200", "retry_count: 2", "discovery: 1", "enable: 0")
	s.want("lnet discover $B@tcp --timeout 2m", exitOK, "primary nid: $B@tcp\n +Multi-Rail: True", "nid: $B@tcp1")
	s.want("lnet discover $C@tcp --timeout 2m", exitFailure, "refused")
	s.want(`set -e
		lnet set health_sensitivity 0; lnet set retry_count 5; lnet set transaction_timeout 30; lnet set discovery 0
		lnet set large_buffers 64; lnet set routing 1; lnet set response_tracking 2; lnet net set --all --conns-per-peer 2
		lnet global show; lnet routing show; lnet export | tee saved.conf`, exitOK,
		"retry_count: 5\n +transaction_timeout: 30\n +health_sensitivity: 0\n +lnd_t", "discovery: 0", "enable: 1", "large: 64", "conns_per_peer: 2", "!conns-per-peer",
		"only tune a kernel.*response_tracking", "allow: ", "peers: 1000")
	s.want(lnetPing+"-c 1 $A@tcp", exitOK, "router")

	s.write("more.yaml", "net:\n- net type: tcp1\n  local NI(s):\n  - nid: $A@tcp1\nroute:\n- {net: tcp5, gateway: $B@tcp1}\n"+
		"peer:\n- primary nid: $D@tcp\n  peer ni: [{nid: $D@tcp1}]\nudsp:\n- {src: tcp1, priority: 1}\n")
	s.write("credits.yaml", "net:\n- net type: tcp\n  local NI(s): [{nid: $A@tcp, tunables: {credits: 77}}]")
	s.write("clash.yaml", "global: {retry_count: 1}\npeer:\n- primary nid: $A@tcp\n- primary nid: $C@tcp\n  peer ni: [{nid: $D@tcp1}]")
	for line, cause := range map[string]string{
		"lnet set retry_count 31":                           "would exceed",
		"lnet import credits.yaml":                          "credits.yaml:3: only a restart can change the credits of $A@tcp",
		"lnet set discovery 2":                              "write 0 or 1",
		"lnet set retries 2":                                "use one of",
		"lnet set large_buffers 65":                         "cannot change once",
		"echo 'lnetgo: {allow: 0@lo}' | lnet import":        "standard input:1: only a restart can change allow$",
		"echo options lnet accept_port=7 | lnet import":     "standard input:1: only a restart can change accept_port",
		"echo 'buffers: {large: 65}' | lnet import":         "standard input:1: .*cannot change once",
		"echo 'global: {retry_count: 31}' | lnet import":    "standard input:1: retry_count would exceed",
		"echo 'lnet serve: {metrics: 9}' | lnet import":     "standard input:1: only a restart can change .*metrics",
		"lnet import more.yaml clash.yaml":                  "clash.yaml:5: .*already belongs",
		"echo 'tcp5: { gateway: $B@tcp7 }' | lnet import -": "standard input:1: .*it has no NI on tcp7",
	} {
		s.want(line, exitUsage, cause)
	}
	s.want("lnet import saved.conf && lnet export | cmp - saved.conf", exitOK)
	s.want("lnet import more.yaml && lnet export | tee more.conf", exitOK, "nid: $A@tcp1", "gateway: $B@tcp1", "nid: $D@tcp1", "src: tcp1", "retry_count: 5")
	s.want("lnet import clash.yaml", exitUsage, "clash.yaml:4: .*belongs to a configured peer") // after the retry count has been set
	s.want("lnet export | cmp - more.conf", exitOK)
	s.want("lnet import --del more.yaml && lnet export | cmp - saved.conf", exitOK)
}

func TestLNDTimeoutFollowsTheTransaction(t *testing.T) {
	s := newSite(t)
	s.listen("lnet serve $P --nid $A@tcp")
	for _, step := range [][2]string{
		{"lnet set transaction_timeout 31", "10"},
		{"lnet set retry_count 5", "5"},
		{"lnet set health_sensitivity 0", "30"},
		{"echo 'global: {health_sensitivity: 100, retry_count: 2, transaction_timeout: 180}' | lnet import", "50"},
		{"lnet export | sed 's/timeout: 180/timeout: 61/' | lnet import", "20"},
		{"echo options ksocklnd sock_timeout=7 | lnet import && lnet set retry_count 1", "7"}, // One that was chosen stays.
		{"echo options ksocklnd sock_timeout=8 | lnet import", "8"},
	} {
		s.want(step[0]+" && lnet global show", exitOK, "lnd_timeout: "+step[1]+"$")
	}
	s.write("more.yaml", "net:\n- net type: tcp\n  local NI(s): [{nid: $B@tcp}]\nlnetgo: {lnd-timeout: 9s}")
	s.want("lnet import more.yaml && lnet net show -v", exitOK, `(?s)nid: $A@tcp.* timeout: 50\n.*nid: $B@tcp.* timeout: 9\n`)
}

func TestSIGHUPKeepsRoutingThatAVerbTurnedOn(t *testing.T) {
	s := newSite(t)
	s.write("lnet.conf", "net:\n- net type: tcp\n  local NI(s): [{nid: $A@tcp}]\n")
	router := s.listen("lnet serve $P --config lnet.conf")
	s.want("lnet set large_buffers 64 && lnet set routing 1", exitOK)
	router.Signal(syscall.SIGHUP)
	router.WaitFor(t, "the configuration was reloaded")
	s.want("lnet routing show", exitOK, "enable: 1", "large: 64")
}

func TestSIGHUPReloadsARouterUnderLoad(t *testing.T) {
	s := newSite(t)
	const nets = "routing: {enable: 1}\nnet:\n- net type: tcp\n  local NI(s): [{nid: $A@tcp}]\n- net type: tcp1\n  local NI(s): [{nid: $B@tcp1}]\n"
	const third = "- net type: tcp2\n  local NI(s): [{nid: $B@tcp2}]\n"
	s.write("lnet.conf", nets+"route: [{net: tcp2, gateway: $C@tcp1}, {net: tcp8, gateway: $C@tcp1}]")
	router := s.listen("lnet serve $P --config lnet.conf")
	far := s.listen("lnet serve $P --nid $C@tcp1 --route tcp=$B@tcp1 --control none")
	s.want("lnet route add --net tcp9 --gateway $C@tcp1", exitOK)
	load := s.start("lnet ping $P --nid $D@tcp --route tcp1=$A@tcp -c 0 -i 2ms --timeout 2m $C@tcp1")
	load.WaitFor(t, "ping 1 answered")

	reloads := 0
	reload := func(text, outcome string, patterns ...string) {
		t.Helper()
		s.write("lnet.conf", text)
		router.Signal(syscall.SIGHUP)
		reloads++
		router.WaitFor(t, fmt.Sprintf(`(?s)(the configuration was .*){%d}the configuration was %s`, reloads-1, outcome))
		s.want("lnet export", exitOK, patterns...)
	}
	first := []string{"nid: $B@tcp2", "!net: tcp2", "net: tcp8\n.*\n.*\n +priority: 4", "net: tcp9", "retry_count: 4"}
	reload(nets+third+"route: [{net: tcp8, gateway: $C@tcp1, priority: 4}]\nglobal: {retry_count: 4}", "reloaded", first...)
	reload(nets+"global: {retry_count: many}", "not reloaded.*lnet.conf:7: ", first...)
	reload("", "not reloaded.*lnet.conf is empty", first...)
	reload("routing: {enable: 1}\nnet:\n", "not reloaded.*no longer name a network", first...)
	reload(nets+"lnetgo: {peers: 5}", "not reloaded.*lnet.conf:7: only a restart can change peers", first...)
	reload(nets+"- net type: tcp3\n  local NI(s): [{nid: $B@tcp3}, {nid: 192.0.2.77@tcp3}]", "not reloaded.*lnet.conf:8: .*192.0.2.77", append(first, "!tcp3")...)
	reload(nets+"route: [{net: tcp2, gateway: $C@tcp1}]", "reloaded", "!nid: $B@tcp2", "net: tcp2", "!tcp8", "net: tcp9", "retry_count: 2")
	s.ends(stopped(load), exitOK, " 0% loss", "!failed")

	far.Signal(syscall.SIGHUP)
	far.WaitFor(t, "nothing to reload")
	s.ends(stopped(far), exitOK)
}
