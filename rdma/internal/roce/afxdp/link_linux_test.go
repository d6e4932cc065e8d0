package afxdp

import (
	"bytes"
	"math/rand/v2"
	"net"
	"net/netip"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lnetgo/lnetgo/internal/hostnet"
	"github.com/lnetgo/lnetgo/internal/mem"
	"github.com/lnetgo/lnetgo/internal/rocewire"
	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/rdma/internal/roce/packet"
)

// openOnVeth returns a link on 10.0.0.1, and a socket that sends to it from 10.0.0.2.
func openOnVeth(t *testing.T, host *nstest.Host, mtu int) (*Link, net.Conn) {
	peer := host.Lab().Host(t, "peer")
	near, far := nstest.Cable(t, host, peer)
	near.AddAddress(t, "10.0.0.1/24")
	far.AddAddress(t, "10.0.0.2/24")
	near.SetMTU(t, mtu)
	far.SetMTU(t, mtu)
	// The peer must send nothing of its own accord, so it does not ask for our address.
	peer.IP(t, "neighbour add 10.0.0.1 dev eth0 lladdr "+hostnet.Attribute(hostnet.Sysfs, "class/net/eth0/address"))
	peer.Sysctl(t, "net.ipv6.conf.eth0.disable_ipv6", "1")

	list, err := hostnet.Interfaces()
	if err != nil {
		t.Fatal(err)
	}
	nic, _ := list.Named("eth0")
	link, err := Open(packet.Config{Addr: netip.MustParseAddr("10.0.0.1"), Interface: nic, Counters: new(packet.Counters)})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = link.Close() })
	conn, err := peer.Dial(t.Context(), "udp", "10.0.0.1:4791")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	return link.(*Link), conn
}

// sendThenReceive sends count packets while nobody reads, and then wants them all.
func sendThenReceive(t *testing.T, link *Link, conn net.Conn, count, payload int) {
	t.Helper()
	link.Receive() // as a reader does before it sleeps
	for i := range count {
		if _, err := conn.Write(make([]byte, rocewire.BTHSize+payload+rocewire.ICRCSize)); err != nil {
			t.Fatal(err)
		}
		// A busy host may put off the veth's work, and its queue is short.
		if i%64 == 0 {
			time.Sleep(time.Millisecond)
		}
	}
	got := 0
	for end := time.Now().Add(20 * time.Second); got < count && link.Dropped() == 0 && time.Now().Before(end); {
		batch, _ := link.Receive()
		got += len(batch)
	}
	if got != count {
		t.Fatalf("%d of %d packets of %d bytes arrived, and %d were dropped", got, count, payload, link.Dropped())
	}
}

func TestCapacityCanWaitAtEachPathMTU(t *testing.T) {
	for name, mtu := range map[string]struct{ link, path int }{
		"1024 on 1500": {1500, 1024}, "1024 on 9000": {9000, 1024}, "2048 on 9000": {9000, 2048}, "4096 on 9000": {9000, 4096},
	} {
		t.Run(name, func(t *testing.T) {
			host := nstest.Inside(t)
			if host == nil {
				return
			}
			link, conn := openOnVeth(t, host, mtu.link)
			path, err := link.NewPath(netip.MustParseAddr("10.0.0.2"), 0)
			if err != nil {
				t.Fatal(err)
			}
			defer func() { _ = path.Close() }()
			path.Start(mtu.path)
			sendThenReceive(t, link, conn, link.Capacity()/mtu.path, mtu.path)
		})
	}
}

func TestAllChunksAreUsedOnceFramesPileUp(t *testing.T) {
	host := nstest.Inside(t)
	if host == nil {
		return
	}
	link, conn := openOnVeth(t, host, 9000)
	s := link.sockets[0]
	first := s.inUse
	if sendThenReceive(t, link, conn, 128, 4096); s.inUse != first || first >= len(s.rx.entries) {
		t.Fatalf("%d chunks were in use at first, and %d after one window", first, s.inUse)
	}
	sendThenReceive(t, link, conn, first, 64)
	sendThenReceive(t, link, conn, len(s.rx.entries), 64)
}

// Frames of one to three parts lie in chunks of any order, and all of a batch are read together.
func TestFramesAreJoinedWhole(t *testing.T) {
	const chunks, headroom = 16, 256
	memory, err := mem.Alloc(chunks*chunkSize, -1)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = memory.Close() }()
	source := rand.NewChaCha8([32]byte{})
	random := rand.New(source)
	for round := range 500 {
		s := &socket{memory: memory, rx: ring[unix.XDPDesc]{entries: make([]unix.XDPDesc, chunks)}, fill: ring[uint64]{entries: make([]uint64, chunks)}}
		order := make([]int, chunks)
		for i := range order {
			order[i] = i
		}
		for range round % 8 {
			i, j := random.IntN(chunks), random.IntN(chunks)
			order[i], order[j] = order[j], order[i]
		}
		var want, got [][]byte
		var end uint32
		for end+3 <= chunks {
			var frame []byte
			for left := 1 + random.IntN(3); left > 0; left-- {
				d := unix.XDPDesc{Addr: uint64(order[end]*chunkSize + headroom), Len: 1 + random.Uint32N(chunkSize-headroom)}
				if left > 1 {
					d.Options = unix.XDP_PKT_CONTD
				}
				part := memory.Bytes()[d.Addr:][:d.Len]
				_, _ = source.Read(part)
				frame, s.rx.entries[end] = append(frame, part...), d
				end++
			}
			want = append(want, frame[:min(len(frame), maxFrame)])
		}
		for s.rx.next != end {
			got = append(got, s.takeFrame(end, make([]byte, maxFrame)))
		}
		for i := range want {
			if !bytes.HasPrefix(got[i], want[i]) || len(want[i]) < maxFrame && len(got[i]) != len(want[i]) {
				t.Fatalf("round %d: frame %d is wrong", round, i)
			}
		}
		for i, chunk := range order[:end] {
			if s.fill.entries[i] != uint64(chunk*chunkSize) {
				t.Fatalf("round %d: the chunks %v came back as %v", round, order[:end], s.fill.entries)
			}
		}
	}
}
