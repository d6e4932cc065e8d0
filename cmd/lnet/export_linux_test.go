package main

import (
	"strings"
	"testing"

	"github.com/spf13/pflag"
)

// This fails for a new flag of serve until an export holds it.
func TestExportHoldsEveryFlag(t *testing.T) {
	// Each flag has a value, and what the export then has.
	samples := map[string][2]string{
		"nid": {"$A@tcp", "nid: $A@tcp"}, "networks": {"'tcp1(lo)'", "net type: tcp1"}, "route": {"tcp7=$D@tcp", "gateway: $D@tcp"},
		"port": {"$PORT", "accept_port: $PORT"}, "bulk-port": {"$PORT", "accept_port_bulk: $PORT"}, "accept": {"all", "accept: all"},
		"allow": {"127.0.0.1@tcp --allow '$NET.[1-2]@tcp'", `allow: .*127.0.0.1@tcp $NET.\[1-2\]@tcp`}, "allow-nat": {"true", "allow-nat: True"},
		"conns-per-peer": {"3", "conns_per_peer: 3"}, "credits": {"77", " credits: 77"}, "peer-credits": {"33", "peer_credits: 33"},
		"verbs": {"udp", "verbs: udp"}, "repin": {"true", "repin: True"}, "busy-poll": {"false", "!busy-poll"}, "limit": {"peers=1000,handshakes=9", "peers: 1000$"},
		"timeout": {"3s", " timeout: 3s"}, "json": {"true", "json: True"}, "verbose": {"false", "verbose: False"}, "forward": {"true", "enable: 1"},
		"selftest": {"true", "selftest: True"}, "selftest-from": {"$B@tcp --selftest-from $C@tcp", "selftest-from: $B@tcp $C@tcp"},
		"control": {"./own.sock", "control: .*own.sock"}, "metrics": {"$B:$PORT", "metrics: $B:$PORT"}, "watch": {"$B@tcp", "watch: $B@tcp"},
		"watch-interval": {"1h", "watch-interval: 1h"}, "cpus": {"0", "cpus: 0"},
	}
	// The first two are not settings, and the last cannot go with --cpus.
	const without = " config cpu-profile numa "
	line, patterns := "lnet serve", []string{"handshakes: 9"}
	newServeCommand().Flags().VisitAll(func(flag *pflag.Flag) {
		if sample, ok := samples[flag.Name]; ok {
			line, patterns = line+" --"+flag.Name+"="+sample[0], append(patterns, sample[1])
		} else if !strings.Contains(without, " "+flag.Name+" ") {
			t.Errorf("--%s has no sample here; see that an export holds it", flag.Name)
		}
	})
	s := newSite(t)
	first := s.listen(line)
	s.want("lnet export --node ./own.sock saved.conf && lnet export --node ./own.sock --json saved.json && cat saved.conf", exitOK, patterns...)
	s.ends(stopped(first), exitOK)

	for _, file := range []string{"saved.conf", "saved.json"} {
		again := s.listen("lnet serve --config " + file)
		s.want("lnet export --node ./own.sock | cmp - saved.conf", exitOK)
		s.want(lnetPing+"-c 1 --nid $B@tcp $A@tcp", exitOK)
		s.want(lnetPing+"-c 1 --nid $C@tcp $A@tcp", exitFailure)
		s.ends(stopped(again), exitOK, "metrics at")
	}

	s.listen("lnet serve --config saved.conf --allow $C@tcp --allow-nat=false --limit peers=5 --watch-interval 2h --selftest=false")
	s.want("lnet export --node ./own.sock", exitOK, "allow: $C@tcp$", "!allow-nat", "peers: 5$", "interval: 2h", "!selftest-from", "repin: True")
	s.write("bad.conf", "lnet serve:\n  cpu-profile: x")
	s.want("lnet serve --nid $C@tcp --config bad.conf", exitUsage, `bad.conf:2: lnet serve has no setting "cpu-profile"`)
}
