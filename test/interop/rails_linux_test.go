package interop

import (
	"fmt"
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/cmdtest"
	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest"
)

// We (.2) and the kernel (.1) are both on tcp, 10.0.0.0/24, and on tcp1, 10.0.1.0/24.
func TestMultiRail(t *testing.T) {
	vmtest.EachRelease(t, func(t *testing.T, r vmtest.Release) {
		lab := nstest.New(t)
		host, k := lab.Host(t, "host"), bootKernel(t, lab, "kernel", r, nil)
		for rail, net := range []string{"tcp", "tcp1"} {
			sw := lab.Switch(t)
			host.Plug(t, sw, fmt.Sprintf("10.0.%d.2/24", rail))
			k.Plug(t, sw, fmt.Sprintf("10.0.%d.1/24", rail))
			k.AddNet(t, net, fmt.Sprint("eth", rail))
		}
		ours := []string{"10.0.0.2@tcp", "10.0.1.2@tcp1"}
		we := cmdtest.As(host.Launcher, ours...)
		serve := we.Listen(t, "serve")

		// Either NID leads to the one peer.
		if p := ask(t, k, "discover "+ours[1]); p.Primary != ours[0] || !p.MultiRail {
			t.Errorf("lnetctl discover found %+v", p)
		}
		usesBothRails(t, k, ours)

		// The kernel now takes both NIDs for one node's, whatever PID they come with.
		oneShots := func(t *testing.T) {
			for i, nid := range []string{"10.0.0.1@tcp", "10.0.1.1@tcp1"} {
				u := cmdtest.As(host.Launcher, ours[i])
				u.Ping(t, nid)
				putNowhere(t, u, nid)
			}
			we.Ping(t, "10.0.0.1@tcp")
		}
		t.Run("OneShotBesideServe", func(t *testing.T) {
			before := sockets(t, host.Launcher)
			oneShots(t)
			pingAtOnce(t, cmdtest.User{On: host.Launcher}, 50, "10.0.0.1@tcp", "10.0.1.1@tcp1")
			usesBothRails(t, k, ours)
			allRemain(t, before, sockets(t, host.Launcher))
		})
		t.Run("OneShotAfterServe", func(t *testing.T) {
			serve.Stop(t)
			oneShots(t)
			k.CheckLog(t)
			we.Listen(t, "serve")
			if p := ask(t, k, "discover --force "+ours[0]); !p.MultiRail {
				t.Errorf("lnetctl discover found %+v", p)
			}
			usesBothRails(t, k, ours)
		})
	})
}

func usesBothRails(t *testing.T, k *vmtest.Kernel, ours []string) {
	t.Helper()
	show := "peer show -v --nid " + ours[0]
	before := ask(t, k, show)
	sameNIDs(t, "the kernel's peer", before.nids(), ours...)
	// A kernel sends on the network that it has used less, until they are level.
	const pings = 24
	k.Lnetctl(t, k.PingVerb(timeout)+strings.Repeat(" "+ours[0], pings))
	for i, ni := range ask(t, k, show).nis() {
		now, then := ni.Statistics, before.nis()[i].Statistics
		if sent, received := now.Sent-then.Sent, now.Received-then.Received; min(sent, received) < pings/6 {
			t.Errorf("of %d pings, %s carried %d and %d replies\n%s", pings, ni.NID, sent, received,
				k.Sh(t, "lnetctl peer show -v 4; lnetctl net show -v 3"))
		}
	}
	k.CheckLog(t)
}
