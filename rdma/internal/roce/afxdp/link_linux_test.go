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

func connect(t *testing.T, link *Link, mtu int) packet.Path {
	path, err := link.NewPath(netip.MustParseAddr("10.0.0.2"), 0)
	if err != nil {
		t.Fatal(err)
	}
	path.Start(mtu)
	link.Receive() // as the reader does after the handshake
	return path
}

// All that peers may send arrives while nobody reads.
func TestWhatIsInvitedCanWait(t *testing.T) {
	const capacity = 2 << 20
	for name, test := range map[string]struct{ linkMTU, pathMTU, connections, fullPackets, messages int }{
		"SmallLink":      {1500, 1024, 1, capacity / 1024, 0},
		"SmallPath":      {9000, 1024, 1, capacity / 1024, 0},
		"MiddlingPath":   {9000, 2048, 1, capacity / 2048, 256},
		"LargePath":      {9000, 4096, 1, capacity / 4096, 256},
		"SmallTransfers": {9000, 4096, 2, capacity / 4096, 512},
		"ManyPeers":      {9000, 4096, 16, 0, 2048},
	} {
		t.Run(name, func(t *testing.T) {
			host := nstest.Inside(t)
			if host == nil {
				return
			}
			link, conn := openOnVeth(t, host, test.linkMTU)
			if link.Capacity() != capacity {
				t.Fatalf("the capacity is %d", link.Capacity())
			}
			for range test.connections {
				path := connect(t, link, test.pathMTU)
				defer func() { _ = path.Close() }()
			}
			count := test.fullPackets + test.messages
			for i := range count {
				payload := test.pathMTU
				if i >= test.fullPackets {
					payload = 64
				}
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
				t.Errorf("%d of %d packets arrived, and %d were dropped", got, count, link.Dropped())
			}
		})
	}
}

func TestOneConnectionAtATimeUsesFewChunks(t *testing.T) {
	host := nstest.Inside(t)
	if host == nil {
		return
	}
	link, _ := openOnVeth(t, host, 9000)
	for range 3 {
		_ = connect(t, link, 4096).Close()
	}
	if used := link.sockets[0].inUse; used > rxChunks/3 {
		t.Errorf("%d of %d chunks are in use", used, rxChunks)
	}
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
