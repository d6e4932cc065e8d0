package interop

import (
	"fmt"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/cmdtest"
	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest"
	"github.com/lnetgo/lnetgo/wire"
)

// Each test takes an address of its own, so that the kernel meets a new peer.
//
//	host (tcp) .11-.13 ---+--- .1 kernel (tcp, o2ib)
//	guest (o2ib) .21-.23 -+
func TestDirect(t *testing.T) {
	vmtest.EachRelease(t, func(t *testing.T, r vmtest.Release) {
		lab := nstest.New(t)
		sw, host, guest := lab.Switch(t), lab.Host(t, "host"), vmtest.Boot(t, lab, "guest")
		host.Plug(t, sw, "10.0.0.11/24", "10.0.0.12/24", "10.0.0.13/24")
		guest.Plug(t, sw, "10.0.0.21/24", "10.0.0.22/24", "10.0.0.23/24")
		guest.SoftRoCE(t, "eth0")
		k := bootKernel(t, lab, "kernel", r, nil)
		k.Plug(t, sw, "10.0.0.1/24")
		k.SoftRoCE(t, "eth0")
		k.AddNet(t, "tcp", "eth0")
		k.AddNet(t, "o2ib", "eth0")
		nids := []string{"10.0.0.1@tcp", "10.0.0.1@o2ib"}

		t.Run("tcp", func(t *testing.T) { testDirect(t, k, nids, nids[0], host.Launcher, "10.0.0.1%d@tcp") })
		t.Run("o2ib", func(t *testing.T) { testDirect(t, k, nids, nids[1], guest.Launcher, "10.0.0.2%d@o2ib") })
	})
}

func TestIPv6(t *testing.T) {
	modern.Need(t)
	lab := nstest.New(t)
	sw, host := lab.Switch(t), lab.Host(t, "host")
	host.Plug(t, sw, "fd00::11/64", "fd00::12/64", "fd00::13/64")
	k := bootKernel(t, lab, "kernel", modern, nil)
	k.Plug(t, sw, "fd00::1/64")
	k.Load(t, "ksocklnd")
	const nid = "fd00::1@tcp"
	k.Lnetctl(t, "net add --skip-mr-route-setup --nid "+nid)
	testDirect(t, k, []string{nid}, nid, host.Launcher, "fd00::1%d@tcp")
}

// testDirect reaches a kernel that has nids at target, from the three NIDs that
// a format gives for 1, 2 and 3.
func testDirect(t *testing.T, k *vmtest.Kernel, nids []string, target string, on testproc.Launcher, format string) {
	t.Run("WePing", func(t *testing.T) {
		// The second is a new incarnation of the first.
		for range 2 {
			sameNIDs(t, "ping", cmdtest.As(on, fmt.Sprintf(format, 1)).Ping(t, target), nids...)
		}
		k.CheckLog(t)
	})

	// Asked by GET_REQ, o2iblnd reports success for a reply that it never wrote.
	t.Run("SinkLargerThanReply", func(t *testing.T) {
		for _, length := range []string{"8K", "1M"} {
			reply := cmdtest.As(on, fmt.Sprintf(format, 2)).Start(t, "get", target,
				"--portal", "0", "--match", "0x8000000000000000", "--length", length, "--timeout", cmdtest.Timeout).Succeed(t)
			sameNIDs(t, "the reply to a GET of "+length, listedIn(t, []byte(reply)), nids...)
		}
		k.CheckLog(t)
	})

	t.Run("KernelPingsAndDiscovers", func(t *testing.T) {
		nid := fmt.Sprintf(format, 3)
		for range 2 {
			serve := cmdtest.As(on, nid).Listen(t, "serve")
			sameNIDs(t, "lnetctl ping", ask(t, k, k.PingVerb(timeout)+nid).nids(), nid)
			p := ask(t, k, "discover --force "+nid)
			if p.Primary != nid || !p.MultiRail {
				t.Errorf("lnetctl discover found %+v", p)
			}
			serve.Stop(t)
		}
		k.CheckLog(t)
	})
}

func listedIn(t *testing.T, reply []byte) (nids []string) {
	t.Helper()
	info, err := wire.ParsePingInfo(reply)
	if err != nil {
		t.Fatalf("the reply % x: %v", reply[:min(len(reply), 96)], err)
	}
	for _, ni := range info.NIs {
		nids = append(nids, ni.NID.String())
	}
	return nids
}
