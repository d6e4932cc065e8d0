package udp

import (
	"encoding/binary"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/rocewire"
	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
	"github.com/lnetgo/lnetgo/rdma/internal/roce/packet"
)

// A packet without a checksum overtakes those that the receiver's card is merging.
func TestWhichDatagramsHaveAChecksum(t *testing.T) {
	if nstest.Inside(t) == nil {
		return
	}
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	addr := netip.MustParseAddr("127.0.0.1")
	raw, err := net.ListenPacket("ip4:udp", addr.String())
	must(err)
	defer raw.Close()
	must(raw.SetDeadline(time.Now().Add(testproc.Patience)))
	link, err := Open(packet.Config{Addr: addr, Counters: new(packet.Counters)})
	must(err)
	defer link.Close()
	path, err := link.NewPath(addr, 0)
	must(err)
	defer path.Close()

	for i, step := range []struct {
		packets         int
		alone, checksum bool
	}{{1, false, false}, {2, false, true}, {1, false, true}, {1, true, false}, {1, false, false}} {
		for range step.packets {
			path.Add(&rocewire.Header{Opcode: rocewire.SendOnly}, nil, step.alone)
		}
		path.Flush()
		datagram := make([]byte, 256) // The loopback leaves a segmented send whole.
		_, _, err := raw.ReadFrom(datagram)
		must(err)
		if got := binary.BigEndian.Uint16(datagram[6:]) != 0; got != step.checksum {
			t.Errorf("send %d, %+v: it has a checksum: %v", i, step, got)
		}
	}
}

func TestStartSaysHowManyPacketsJoin(t *testing.T) {
	if nstest.Inside(t) == nil {
		return
	}
	addr := netip.MustParseAddr("127.0.0.1")
	link, err := Open(packet.Config{Addr: addr, Counters: new(packet.Counters)})
	if err != nil {
		t.Fatal(err)
	}
	defer link.Close()
	path, err := link.NewPath(addr, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer path.Close()
	for mtu := 256; mtu <= rocewire.MaxMTU; mtu *= 2 {
		add := func() bool { return path.Add(&rocewire.Header{Opcode: rocewire.WriteMiddle}, make([]byte, mtu), false) }
		want, joined := path.Start(mtu), 1
		for add(); add(); {
			joined++
		}
		if path.Flush(); joined != want {
			t.Errorf("%d packets of %d bytes joined, and Start said %d", joined, mtu, want)
		}
	}
}
