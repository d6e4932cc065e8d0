package nstest

import (
	"fmt"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
)

// A Port is the cable between a host and a switch.
type Port struct {
	// NIC is the host's end. It is nil for an adopted link.
	*NIC
	// Outer is the switch's end. Taking it down pulls the cable: the host
	// loses its carrier.
	Outer *NIC

	sw *Switch
}

// Detach makes the port go silent: the host keeps its carrier, and no packet
// passes either way.
func (p *Port) Detach(t testing.TB) {
	t.Helper()
	p.Outer.host.Configure(t, p.Outer.Name, netlink.LinkSetNoMaster)
}

// Attach undoes Detach.
func (p *Port) Attach(t testing.TB) {
	t.Helper()
	p.Outer.host.Configure(t, p.Outer.Name, func(link netlink.Link) error {
		return netlink.LinkSetMasterByIndex(link, p.sw.index)
	})
}

// Shape limits what the interface sends to a rate in tc's units, such as
// "200mbit".
func (n *NIC) Shape(t testing.TB, rate string) {
	t.Helper()
	n.host.Run(t, testenv.NeedTool(t, "tc"), "qdisc", "replace", "dev", n.Name, "root",
		"tbf", "rate", rate, "burst", "256kb", "latency", "50ms")
}

// Lose drops a random share of the packets that arrive at the interface; 0
// ends that. For both directions of a port, call it on Outer too.
func (n *NIC) Lose(t testing.TB, percent float64) {
	t.Helper()
	rule := ""
	if share := int(percent * 100); share > 0 {
		rule = fmt.Sprintf("numgen random mod 10000 <= %d drop", share-1)
	}
	n.host.Nft(t, fmt.Sprintf(`add table netdev loss_%[1]s
flush table netdev loss_%[1]s
table netdev loss_%[1]s { chain in { type filter hook ingress device %[1]s priority 0;
%[2]s
}
}`, n.Name, rule))
}

// Delay holds each packet of the port for d, in both directions, until the
// test ends. Call it once. The packets pass through this process, because not
// every kernel has netem:
//
//	host -- new switch -- tap ~~ delay ~~ tap -- the port's switch
func (p *Port) Delay(t testing.TB, d time.Duration) {
	t.Helper()
	near := p.sw.lab.Switch(t)
	a, b := near.openTap(t), p.sw.openTap(t)
	p.sw = near
	p.Attach(t)

	var lines sync.WaitGroup
	lines.Go(func() { delayLine(a, b, d) })
	lines.Go(func() { delayLine(b, a, d) })
	t.Cleanup(func() {
		_, _ = a.Close(), b.Close()
		lines.Wait()
	})
}

func (sw *Switch) openTap(t testing.TB) *os.File {
	t.Helper()
	const device = "/dev/net/tun"
	testenv.NeedFile(t, device, "the kernel's tun module")
	name := sw.lab.LinkName("delay")
	var tap *os.File
	err := sw.lab.Fabric.enter(func() error {
		request, err := unix.NewIfreq(name)
		if err != nil {
			return err
		}
		request.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI)
		fd, err := unix.Open(device, unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
		if err != nil {
			return err
		}
		if err := unix.IoctlIfreq(fd, unix.TUNSETIFF, request); err != nil {
			_ = unix.Close(fd)
			return err
		}
		tap = os.NewFile(uintptr(fd), name)
		return nil
	})
	if err != nil {
		t.Fatalf("open a tap: %v", err)
	}
	sw.Adopt(t, name)
	return tap
}

// delayLine copies frames, each d after it arrived, until from is closed.
func delayLine(from, to *os.File, d time.Duration) {
	type frame struct {
		due  time.Time
		data []byte
	}
	inFlight := make(chan frame, 1<<14)
	go func() {
		defer close(inFlight)
		buf := make([]byte, 2*maxMTU)
		for {
			n, err := from.Read(buf)
			if err != nil {
				return
			}
			inFlight <- frame{time.Now().Add(d), append([]byte(nil), buf[:n]...)}
		}
	}()
	for f := range inFlight {
		time.Sleep(time.Until(f.due))
		_, _ = to.Write(f.data) // a cable reports nothing either
	}
}
