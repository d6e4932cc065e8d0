package ptlrpctest_test

import (
	"errors"
	"runtime"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lnetgo/lnetgo/ptlrpc"
	"github.com/lnetgo/lnetgo/ptlrpc/ptlrpctest"
	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/transport/transporttest"
	"github.com/lnetgo/lnetgo/wire"
)

func start(t *testing.T, node *transport.Node, c ptlrpctest.Config) *ptlrpctest.Server {
	t.Helper()
	server, err := ptlrpctest.Start(node, c)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(server.Close)
	return server
}

// storm has every node connect and read the target list at once.
func storm(t *testing.T, nodes []*transport.Node, server *transport.Node) error {
	errs := make([]error, len(nodes))
	var clients sync.WaitGroup
	dialer := ptlrpc.Dialer{PingInterval: -1, NoResend: true}
	for i, node := range nodes {
		clients.Go(func() {
			mgs, err := dialer.Connect(t.Context(), node, [][]wire.NID{{server.ID().NID}}, ptlrpc.MGS, "MGS")
			if err == nil {
				_, err = mgs.Targets(t.Context(), "mock")
			}
			errs[i] = err
		})
	}
	clients.Wait()
	return errors.Join(errs...)
}

// footprint returns the live heap and the goroutines' stacks.
func footprint() int {
	runtime.GC()
	runtime.GC() // which empties the pools
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return int(m.HeapAlloc + m.StackInuse)
}

const idleBudget = 256 << 10

// Two buffers of a few requests each are far too few, so most requests wait on
// the lazy portal.
func TestThousandClients(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const count = 1000
		network := transporttest.NewNetwork()
		defer network.Close()
		node := network.Node("tcp")
		server := start(t, node, ptlrpctest.Config{Limits: ptlrpc.ServerConfig{MaxBuffers: 2, MaxRequest: 7 << 10, BufferSize: 9 << 10}, Delay: time.Millisecond})
		before, goroutines := footprint(), runtime.NumGoroutine()
		var nodes []*transport.Node
		for range count {
			nodes = append(nodes, network.Client("tcp"))
		}
		var waited bool
		time.AfterFunc(time.Microsecond, func() { waited = node.Stats().Receiving > count/2 })
		if err := storm(t, nodes, node); err != nil {
			t.Fatal(err)
		}
		time.Sleep(time.Minute)
		synctest.Wait()
		stats := server.Stats()
		if !waited || stats.Clients != count || stats.Requests != 3*count || stats.Buffers > 6 || node.Stats().Dropped.Messages() != 0 {
			t.Errorf("waited %v, %+v, dropped %+v", waited, stats, node.Stats().Dropped)
		}
		each, extra := (footprint()-before)/count, runtime.NumGoroutine()-goroutines
		if t.Logf("%d bytes a node", each); each > idleBudget || extra > count/10 {
			t.Errorf("an idle node costs %d bytes, and all have %d goroutines", each, extra)
		}
	})
}

// The nodes of the tests above have dropped their RPC clients. This gives a client's own cost.
func TestMemoryOfAnIdleClient(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		network := transporttest.New(t)
		server, node := network.Node("tcp"), network.Client("tcp")
		start(t, server, ptlrpctest.Config{})
		clients := make([]*ptlrpc.Client, 1000)
		before := footprint()
		for i := range clients {
			var err error
			if clients[i], err = ptlrpc.Connect(t.Context(), node, server.ID().NID, ptlrpc.MGS, "MGS"); err != nil {
				t.Fatal(err)
			}
		}
		time.Sleep(time.Second)
		each := (footprint() - before) / len(clients)
		if t.Logf("%d bytes a client, with the mock's record of it", each); each > 4<<10 {
			t.Errorf("an idle client costs %d bytes", each)
		}
		for _, client := range clients {
			if err := client.Disconnect(t.Context()); err != nil {
				t.Error(err)
			}
		}
	})
}

func TestBadRequestsDoNotStopTheServer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		network := transporttest.NewNetwork()
		defer network.Close()
		node, client := network.Node("tcp"), network.Client("tcp")
		start(t, node, ptlrpctest.Config{Limits: ptlrpc.ServerConfig{MaxBuffers: 1, MaxRequest: 7 << 10, BufferSize: 8 << 10}})
		connect := rpcwire.Message{Body: rpcwire.Body{Type: rpcwire.TypeRequest, Opcode: rpcwire.MGSConnect}}
		for range 20 {
			for _, data := range [][]byte{nil, make([]byte, 10), make([]byte, 300), make([]byte, 8<<10), connect.Bytes()} {
				if _, err := client.Put(t.Context(), transport.Request{Target: node.ID(), Portal: ptlrpc.MGS.RequestPortal, Data: data}); err != nil {
					t.Fatal(err)
				}
			}
		}
		if err := storm(t, []*transport.Node{client}, node); err != nil {
			t.Error(err)
		}
	})
}

func TestCloseInEitherOrder(t *testing.T) {
	for _, nodeFirst := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			network := transporttest.NewNetwork()
			defer network.Close()
			node := network.Node("tcp")
			server := start(t, node, ptlrpctest.Config{Limits: ptlrpc.ServerConfig{MaxBuffers: 1, MaxRequest: 7 << 10, BufferSize: 8 << 10, Workers: 1}, Delay: time.Second})
			var nodes []*transport.Node
			for range 10 {
				nodes = append(nodes, network.Client("tcp"))
			}
			time.AfterFunc(1500*time.Millisecond, func() {
				if nodeFirst {
					node.Close()
				}
				server.Close()
			})
			if err := storm(t, nodes, node); err == nil {
				t.Error("a closed server went on serving")
			}
			if s := node.Stats(); s.Buffers != 0 || s.Receiving != 0 {
				t.Errorf("%d buffers and %d messages are left", s.Buffers, s.Receiving)
			}
		})
	}
}
