package main

import (
	"encoding/json"
	"syscall"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
)

func TestVerbsChangeANodeAndExportRestoresIt(t *testing.T) {
	s := newSite(t)
	server := s.listen("lnet serve $P --nid $A@tcp")
	s.want(`set -e
		lnet net add --net tcp1 --if lo --peer-credits 16 --peer-timeout 180
		lnet peer add --prim_nid $B@tcp --nid '$NET.[10-12]@tcp1' --lock_prim
		lnet peer del --prim_nid $B@tcp --nid $NET.11@tcp1
		lnet peer add -k $C@tcp --non_mr
		lnet route add --net tcp2 --gateway $D@tcp --hop 2 --priority 3
		lnet udsp add --src tcp1 --priority 0
		lnet udsp add --src $A@tcp --dst '$NET.[20-29]@tcp'
		lnet export --backup saved.conf`, exitOK, `\Awarning: --peer-timeout has no effect here\n\z`)
	s.want(lnetPing+"$A@tcp", exitOK, "to $A@tcp,127.0.0.1@tcp1 ")
	s.ends(stopped(server), exitOK)

	s.listen("lnet serve --config saved.conf")
	s.want("lnet export | cmp - saved.conf", exitOK)
	s.want("lnet net show --net tcp1 -v", exitOK, "0: lo$", "peer_credits: 16$", "!health stats")
	s.want("lnet net show -v 2 && lnet net show -v3 && lnet net show --verbose=4", exitOK, `(?s)(health value: 1000.*){6}`)
	s.want("lnet peer show --nid $NET.12@tcp1", exitOK, "primary nid: $B@tcp", "!$NET.11@", "!$C@")
	s.want("lnet route show -v", exitOK, "hop: 2\n +priority: 3\n")
	s.want("lnet udsp show --idx 0", exitOK, "src: tcp1", "!idx: 1")
	s.want("lnet route explain $B@tcp", exitOK, "source: 127.0.0.1@tcp1", "a policy ranks the local network lower")
	for _, view := range []string{"net show -v 2", "peer show -v 2", "peer list", "route show -v", "route explain $B@tcp", "udsp show", "fault show", "stats show", "export"} {
		if text := s.want("lnet "+view+" --json", exitOK); !json.Valid([]byte(text)) {
			t.Errorf("%s: not JSON:\n%s", view, text)
		}
	}

	s.want("lnet peer add --prim_nid $NET.9@tcp --nid $NET.10@tcp1", exitUsage, "belongs to a configured peer, $B@tcp")
	s.want("lnet route add --net tcp1 --gateway $D@tcp", exitUsage, "the network is local")
	s.want("lnet net add --net tcp3 --if absent0", exitHost, "absent0")
	s.want("lnet peer show --nid $NET.99@tcp", exitFailure, "no peer has")
	s.want("lnet export | cmp - saved.conf", exitOK)
	s.want("lnet route del --net tcp2 && lnet udsp del --all && lnet peer del --prim_nid $B@tcp && lnet net del --net tcp1 && lnet export",
		exitOK, "!tcp[12]", "!udsp")
}

func TestFaultVerbs(t *testing.T) {
	s := newSite(t)
	s.listen("lnet serve $P --nid $A@tcp")
	s.want("lnet fault drop add -s '*' -d $A@tcp -r 1 -m GET -p 0", exitOK)
	s.eventually("lnet ping $P -c 1 --timeout 300ms $A@tcp; lnet fault drop show", "response: timed out", "ds_dropped: [1-9]", "fa_msg_mask: 4$")
	s.want("lnet fault drop reset && lnet fault drop show", exitOK, "ds_dropped: 0")
	s.want("lnet fault drop del -s '*' -d $A@tcp && lnet fault delay add -s '*' -d '*' -r 1 -l 100ms", exitOK)
	s.want(lnetPing+"-c 1 $A@tcp", exitOK, `min (\d{3} ms|[\d.]+ s)`)
	s.want("lnet fault delay del --all && lnet fault show", exitOK, `\Afault:\n\z`)
}

func TestPreferredNIAndFailureCounters(t *testing.T) {
	for flag, wantMoved := range map[string]bool{"--repin": true, "--repin=false": false} {
		t.Run(flag, func(t *testing.T) {
			s := newSite(t)
			s.listen("lnet serve $P --nid $A@tcp,$B@tcp " + flag)
			s.want("lnet peer add -k $C@tcp --non_mr && lnet peer set --nid $C@tcp --preferred $B@tcp && lnet peer show", exitOK, "preferred nid: $B@tcp")
			s.want("lnet route explain $C@tcp", exitOK, "source: $B@tcp", "preferred NI")
			s.want("lnet fault drop add -s $B@tcp -d '*' -x && lnet net set --nid $B@tcp --health 0", exitOK) // no probe may heal it
			if !wantMoved {
				s.want("lnet route explain $C@tcp", exitFailure, "preferred local interface .* is unhealthy")
				s.want("lnet peer set --nid $C@tcp --clear-preferred && lnet peer show", exitOK, "!preferred")
			}
			s.want("lnet route explain $C@tcp", exitOK, "source: $A@tcp")

			s.want("lnet route add --net tcp1 --gateway $D@tcp", exitOK) // nothing listens there
			s.eventually("lnet peer show -v 2 --nid $D@tcp", "address error: 0\n +unreachable: 0\n +connect error: (0\n +rejected: )?[1-9]")
			s.eventually("lnet route show -v", "state: down", "reason: .*refused")
		})
	}
}

func TestSeveralNodesOnAHost(t *testing.T) {
	s := newSite(t)
	s.want("lnet net show", exitHost, "runs no 'lnet serve'")
	first := s.listen("echo $$; exec lnet serve $P --nid $A@tcp")
	second := s.listen("lnet serve $P --nid $B@tcp")
	s.listen("lnet serve $P --nid $C@tcp --control ./own.sock")
	s.listen("lnet serve $P --nid $D@tcp --control none")
	s.want("lnet net show", exitUsage, "several nodes", `\[$A@tcp\]`, `\[$B@tcp\]`, "!$C@", "!$D@")
	s.want("lnet net show --node "+first.WaitFor(t, `^\d+$`)[0], exitOK, "nid: $A@tcp")
	s.want("LNET_NODE=$B@tcp lnet net show", exitOK, "nid: $B@tcp")
	s.want("lnet net show --node ./own.sock", exitOK, "nid: $C@tcp")
	s.want("lnet net show --node $D@tcp", exitHost, "none is $D@tcp")
	s.want("lnet serve $P --nid $NET.5@tcp --control ./own.sock", exitHost, "--control: .*in use")
	s.want("stat -c %a run run/* own.sock", exitOK, `\A700\n600\n600\n600\n\z`)

	first.Signal(syscall.SIGKILL) // its socket stays behind
	first.Wait(t)
	s.want("lnet net show", exitOK, "nid: $B@tcp")
	s.ends(stopped(second), exitOK)
	s.want("ls run | wc -l", exitOK, "^1$")
}

func TestOnlyTheOwnerControlsANode(t *testing.T) {
	const nobody = 65534
	testenv.NeedRoot(t)
	s := newSite(t)
	s.listen("chmod 755 . && umask 0 && exec lnet serve $P --nid $A@tcp --control ./own.sock")
	s.on(testproc.Local, nobody).want("lnet stats reset --node "+s.dir+"/own.sock", exitHost, "permission denied")
}
