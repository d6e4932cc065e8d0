package transport_test

import (
	"context"
	"fmt"
	"net/netip"
	"runtime"
	"testing"

	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// A crowd is one server and its live peers, each a node with a connection.
type crowd struct {
	server *transport.Node
	peers  []*transport.Node
}

func newCrowd(t testing.TB, size int) *crowd {
	network := lndtest.NewNetwork()
	start := func(i int) *transport.Node {
		nid := wire.NIDFromAddr(wire.MustParseNet("tcp"), netip.AddrFrom4([4]byte{10, byte(i >> 16), byte(i >> 8), byte(i)}))
		n, err := transport.New(context.Background(), transport.Config{Listen: true, Interfaces: []transport.Interface{{NID: nid, Driver: network}}})
		if err != nil {
			t.Fatal(err)
		}
		return n
	}
	c := &crowd{server: start(1)}
	if _, err := c.server.Attach(transport.Buffer{Portal: testPortal, Options: transport.OpPut}); err != nil {
		t.Fatal(err)
	}
	for i := range size {
		c.peers = append(c.peers, start(2+i))
	}
	return c
}

func (c *crowd) put(t testing.TB, i int) {
	if _, err := c.peers[i%len(c.peers)].Put(context.Background(), transport.Request{Target: c.server.ID(), Portal: testPortal, Ack: true}); err != nil {
		t.Fatal(err)
	}
}

// round has each peer send once.
func (c *crowd) round(t testing.TB) {
	for i := range c.peers {
		c.put(t, i)
	}
}

func (c *crowd) disperse() {
	for _, n := range append(c.peers, c.server) {
		n.Close()
	}
}

func liveHeap() int {
	runtime.GC()
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return int(m.HeapAlloc)
}

func TestMemoryGrowsNoFasterThanThePeers(t *testing.T) {
	bytesAPeer := func(size int) int {
		c := newCrowd(t, size)
		defer c.disperse()
		before := liveHeap()
		c.round(t)
		c.round(t) // the first are still served after the last has come
		if s := c.server.Stats(); s.Peers != size || s.Dropped.Messages() != 0 {
			t.Errorf("with %d peers: %+v", size, s)
		}
		return (liveHeap() - before) / size
	}
	few, many := bytesAPeer(1000), bytesAPeer(10_000)
	t.Logf("a peer costs both ends %d bytes among 1,000, and %d among 10,000", few, many)
	if many > few*9/8 { // tables double as they grow, which moves the average a little
		t.Error("memory grows faster than the peers do")
	}
}

// BenchmarkPutAmongPeers takes the peers in turn, so that none stays in the cache.
func BenchmarkPutAmongPeers(b *testing.B) {
	for _, size := range []int{100, 1000, 10_000} {
		b.Run(fmt.Sprint(size), func(b *testing.B) {
			c := newCrowd(b, size)
			defer c.disperse()
			c.round(b)
			for i := 0; b.Loop(); i++ {
				c.put(b, i)
			}
		})
	}
}
