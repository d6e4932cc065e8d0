package interop

import (
	"fmt"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/cmdtest"
	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest"
)

// What we say of ourselves meets records that the kernel holds from an earlier owner
// of our NIDs, or from its administrator. Each case has addresses of its own.
//
//	near .10 to .69 -- tcp -- .1 kernel router .1 -- tcp1 -- .2 far
func TestKernelRecordsOfUs(t *testing.T) {
	vmtest.EachRelease(t, func(t *testing.T, r vmtest.Release) {
		const kernel = "10.0.0.1@tcp"
		lab := nstest.New(t)
		left, right := lab.Switch(t), lab.Switch(t)
		k, near, far := bootKernel(t, lab, "kernel", r, nil), lab.Host(t, "near"), lab.Host(t, "far")
		k.Plug(t, left, "10.0.0.1/24")
		k.Plug(t, right, "10.0.1.1/24")
		k.AddNet(t, "tcp", "eth0")
		k.AddNet(t, "tcp1", "eth1")
		k.Forward(t)
		addresses := []string{"fd00::2/64"}
		for last := 10; last < 70; last++ {
			addresses = append(addresses, fmt.Sprintf("10.0.0.%d/24", last))
		}
		near.Plug(t, left, addresses...)
		far.Plug(t, right, "10.0.1.2/24")
		nid := func(last int) string { return fmt.Sprintf("10.0.0.%d@tcp", last) }
		from := func(nids ...string) cmdtest.User { return cmdtest.As(near.Launcher, nids...) }
		// serveAndDie leaves the kernel with a record of a node that it has discovered.
		serveAndDie := func(t *testing.T, nids ...string) {
			serve := from(nids...).Listen(t, "serve")
			testproc.Eventually(t, discovers(t, k, nids[0], len(nids)))
			serve.Signal(syscall.SIGKILL)
			serve.Wait(t)
		}
		run := func(name string, test func(*testing.T)) {
			t.Run(name, func(t *testing.T) {
				test(t)
				k.CheckUnharmed(t)
			})
		}

		run("ManyCommandsMeetAStaleRecord", func(t *testing.T) {
			serveAndDie(t, nid(10), nid(11))
			var commands []*testproc.Process
			for i := range 8 {
				commands = append(commands, startPutNowhere(t, from(nid(11-i%2)), kernel))
			}
			for _, c := range commands {
				c.Succeed(t)
			}
		})
		run("ConfiguredPeer", func(t *testing.T) {
			k.Lnetctl(t, "peer add --prim_nid "+nid(12)+" --nid "+nid(13))
			putNowhere(t, from(nid(13)), kernel)
			putNowhere(t, from(nid(12)), kernel)
			sameNIDs(t, "the configured peer", ask(t, k, "peer show --nid "+nid(12)).nids(), nid(12), nid(13))
		})
		// The kernel drops even this record, as it does when a kernel turns its discovery off.
		run("ConfiguredAndDiscoveredPeer", func(t *testing.T) {
			k.Lnetctl(t, "peer add --prim_nid "+nid(14)+" --nid "+nid(15))
			serveAndDie(t, nid(14), nid(15))
			putNowhere(t, from(nid(15)), kernel)
			serve := from(nid(14), nid(15)).Listen(t, "serve")
			testproc.Eventually(t, discovers(t, k, nid(14), 2))
			serve.Stop(t)
		})
		run("StoppedGateway", func(t *testing.T) {
			router := from(nid(16), "10.0.0.17@tcp7").Listen(t, "serve", "--forward")
			k.Lnetctl(t, "route add --net tcp7 --gateway "+nid(16))
			testproc.Eventually(t, discovers(t, k, nid(16), 2))
			router.Stop(t)
			putNowhere(t, from(nid(16)), kernel)
			if routes := k.Lnetctl(t, "route show"); !strings.Contains(routes, nid(16)) {
				t.Errorf("the route has gone:\n%s", routes)
			}
			k.Lnetctl(t, "route del --net tcp7 --gateway "+nid(16))
		})
		// The kernel's first buffer for a push has room for 16 entries, and 2.15 knows no IPv6.
		run("LongListWithIPv6", func(t *testing.T) {
			var nids []string
			for last := 40; last < 60; last++ {
				nids = append(nids, nid(last))
			}
			serve := from(append(nids, "fd00::2@tcp6")...).Listen(t, "serve", "--route", "tcp1="+kernel)
			knows := func(count int) {
				testproc.Eventually(t, func() error {
					if out := k.Try(t, "lnetctl", "peer", "show", "--nid", nid(59)).Output(); len(listedNID.FindAllString(out, -1)) != count {
						return fmt.Errorf("want %d NIDs:\n%s", count, out)
					}
					return nil
				})
			}
			knows(20) // from the push that follows the check of a gateway
			cmdtest.User{On: near.Launcher}.Start(t, "net", "del", "--nid", nid(41)).Succeed(t)
			knows(19)
			serve.Stop(t)
		})
		// The router holds replies for a PID that it cannot dial.
		run("ClientDiesBehindTheRouter", func(t *testing.T) {
			beyond := cmdtest.As(far.Launcher, "10.0.1.2@tcp1")
			beyond.Ping(t, "10.0.1.1@tcp1") // The router calls a network down until it is pinged from there.
			serve := beyond.Listen(t, "serve", "--route", "tcp=10.0.1.1@tcp1")
			client := from(nid(20)).With("--route", "tcp1="+kernel)
			bench := client.Start(t, "bench", "10.0.1.2@tcp1", "--op", "get", "--depth", "16", "--time", "10m", "--timeout", cmdtest.Timeout)
			testproc.Eventually(t, func() error {
				if sent := cmdtest.Stats(t, far.Launcher)["send_length"]; sent < 20<<20 && bench.Running() {
					return fmt.Errorf("%d bytes have been sent", sent)
				}
				return nil
			})
			if !bench.Running() {
				t.Fatal(bench.Output())
			}
			bench.Signal(syscall.SIGKILL)
			client.Ping(t, "10.0.1.2@tcp1")
			serve.Stop(t)
		})
		k.Unload(t)
	})
}

func startPutNowhere(t *testing.T, u cmdtest.User, nid string) *testproc.Process {
	t.Helper()
	return u.Start(t, "send", nid, "/dev/null", "--portal", "40", "--match", "1", "--no-ack", "--timeout", cmdtest.Timeout)
}

// listedNID matches an IPv4 entry in lnetctl's list of a peer's NIs, however a release indents it.
var listedNID = regexp.MustCompile(`- +nid: 10\.`)

// discovers returns a check that the kernel can discover a peer with so many NIDs.
func discovers(t *testing.T, k *vmtest.Kernel, nid string, nids int) func() error {
	return func() error {
		if r := k.Try(t, "lnetctl", "discover", "--force", nid); r.Status != 0 || len(listedNID.FindAllString(r.Output(), -1)) != nids {
			return fmt.Errorf("want %d NIDs:\n%s", nids, r.Output())
		}
		return nil
	}
}
