// Package transporttest gives a test any number of LNet nodes on an in-memory
// network, as net/http/httptest gives it a server. It needs no port or privilege,
// and works under testing/synctest, where timeouts of minutes take no time.
//
//	network := transporttest.New(t)
//	server := network.Node("tcp", "tcp1") // two rails
//	network.Router("tcp", "o2ib")
//	client := network.Client("o2ib")
//
// An interface is named by a NID, or by a net alone, which takes the next free
// address there. Like httptest, the constructors panic when they are misused.
package transporttest

import (
	"context"
	"io"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/lnetgo/lnetgo/lnd/intercept/record"
	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// A Network is a set of nodes and the fabric between them. Its methods, and those
// of the embedded fabric (Cut, Heal, SetDelay, SetLink, Intercept and more), may
// be called from any goroutine. For synctest, make it inside the bubble.
type Network struct {
	*lndtest.Network

	mu      sync.Mutex
	nodes   []*transport.Node
	routed  []*transport.Node // those that get routes from the network
	routers []*transport.Node
	taken   map[wire.NID]bool
	last    map[wire.Net]uint32
}

// New returns an empty network, which is closed when the test ends.
func New(t testing.TB) *Network {
	n := NewNetwork()
	t.Cleanup(n.Close)
	return n
}

// NewNetwork returns an empty network. The caller should Close it.
func NewNetwork() *Network {
	return &Network{Network: lndtest.NewNetwork(), taken: map[wire.NID]bool{}, last: map[wire.Net]uint32{}}
}

// Node starts a full node, like a kernel: it listens, with PID 12345.
func (n *Network) Node(interfaces ...string) *transport.Node {
	return n.Start(transport.Config{Listen: true}, interfaces...)
}

// Client starts a node that does not listen, and has a user-flagged PID. Several
// may share a NID, with each other and with a Node.
func (n *Network) Client(interfaces ...string) *transport.Node {
	return n.Start(transport.Config{}, interfaces...)
}

// Router starts a node that forwards between its nets. Every node on one of them,
// earlier or later, gets routes through it to those that it is not on. Longer
// routes are added with Node.AddRoute.
func (n *Network) Router(interfaces ...string) *transport.Node {
	return n.Start(transport.Config{Listen: true, Forward: true}, interfaces...)
}

// Start starts a node with any configuration. The named interfaces follow
// c.Interfaces, whose Driver may be left nil. A node that is given Routes gets no
// others.
func (n *Network) Start(c transport.Config, interfaces ...string) *transport.Node {
	c.Interfaces = slices.Clone(c.Interfaces)
	for k := range c.Interfaces {
		if c.Interfaces[k].Driver == nil {
			c.Interfaces[k].Driver = n.Network
		}
		n.take(c.Interfaces[k].NID)
	}
	for _, name := range interfaces {
		c.Interfaces = append(c.Interfaces, n.Interface(name))
	}
	node, err := transport.New(context.Background(), c)
	if err != nil {
		panic("transporttest: " + err.Error())
	}

	n.mu.Lock()
	defer n.mu.Unlock()
	if len(c.Routes) == 0 {
		for _, router := range n.routers {
			addRoutes(node, router)
		}
		n.routed = append(n.routed, node)
	}
	if c.Forward {
		for _, other := range n.routed {
			addRoutes(other, node)
		}
		n.routers = append(n.routers, node)
	}
	n.nodes = append(n.nodes, node)
	return node
}

func addRoutes(node, router *transport.Node) {
	own, gateways := node.NIDs(), router.NIDs()
	isLocal := func(nid wire.NID) bool {
		return slices.ContainsFunc(own, func(local wire.NID) bool { return local.Net() == nid.Net() })
	}
	near := slices.IndexFunc(gateways, isLocal)
	if near < 0 {
		return
	}
	for _, far := range gateways {
		if !isLocal(far) {
			// It fails only if the node has closed, or has the route already.
			_ = node.AddRoute(transport.Route{Net: far.Net(), Gateway: gateways[near], Hops: 1})
		}
	}
}

// Interface returns an interface on this network, for Node.AddInterface.
func (n *Network) Interface(name string) transport.Interface {
	if strings.Contains(name, "@") {
		nid := wire.MustParseNID(name)
		n.take(nid)
		return transport.Interface{NID: nid, Driver: n.Network}
	}
	for net := wire.MustParseNet(name); ; {
		if nid := n.next(net); n.take(nid) {
			return transport.Interface{NID: nid, Driver: n.Network}
		}
	}
}

// take marks a NID as used, and reports whether it was free.
func (n *Network) take(nid wire.NID) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	free := !n.taken[nid]
	n.taken[nid] = true
	return free
}

// next numbers the nets as they appear, so that the first has 10.0.0.1,
// 10.0.0.2 and so on, and the second 10.1.0.1.
func (n *Network) next(net wire.Net) wire.NID {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.last[net] == 0 {
		n.last[net] = 10<<24 | uint32(len(n.last))<<16
	}
	n.last[net]++
	return wire.NIDFromUint64(uint64(net)<<32 | uint64(n.last[net]))
}

// Isolate silently cuts every interface of a node, as a crash does.
func (n *Network) Isolate(node *transport.Node) {
	for _, nid := range node.NIDs() {
		n.Cut(nid)
	}
}

// Rejoin undoes Isolate.
func (n *Network) Rejoin(node *transport.Node) {
	for _, nid := range node.NIDs() {
		n.Heal(nid)
	}
}

// Drop silently loses the messages for which lost is true, until stop is called.
// lost may run on several goroutines at once, and must not call a node.
func (n *Network) Drop(lost func(lndtest.Message) bool) (stop func()) {
	return n.Intercept(func(m lndtest.Message) lndtest.Action { return lndtest.Action{Drop: lost(m)} })
}

// Record writes every message that is delivered to w, as a pcap file for
// Wireshark or `lnet decode`, until stop is called. stop returns the first error.
func (n *Network) Record(w io.Writer) (stop func() error) {
	r := record.New(w)
	remove := n.Observe(func(m lndtest.Message) { r.Intercept(m) })
	return func() error {
		remove()
		return r.Stop()
	}
}

// Close closes every node that the network started.
func (n *Network) Close() {
	n.mu.Lock()
	nodes := n.nodes
	n.nodes, n.routed, n.routers = nil, nil, nil
	n.mu.Unlock()
	for _, node := range slices.Backward(nodes) {
		_ = node.Close() // the memory backend does not fail
	}
}
