package ptlrpc_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/ptlrpc"
	"github.com/lnetgo/lnetgo/ptlrpc/ptlrpctest"
	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/transport/transporttest"
	"github.com/lnetgo/lnetgo/wire"
)

func Example() {
	network := transporttest.NewNetwork()
	defer network.Close()
	server, err := ptlrpctest.Start(network.Node("10.0.0.1@o2ib"), ptlrpctest.Config{FileSystem: "lab"})
	if err != nil {
		log.Fatal(err)
	}
	defer server.Close()

	ctx := context.Background()
	mgs, err := ptlrpc.Connect(ctx, network.Client("o2ib"), wire.MustParseNID("10.0.0.1@o2ib"), ptlrpc.MGS, "MGS")
	if err != nil {
		log.Fatal(err)
	}
	targets, err := mgs.Targets(ctx, "lab")
	fmt.Println(mgs.Server().Version, targets[1].Name(), targets[1].NIDs, err, mgs.Disconnect(ctx))
	// Output: 2.17.0.0 OST0000 [10.0.0.1@o2ib] <nil> <nil>
}

// A site is a mock server on tcp and o2ib, with a router from tcp1.
type site struct {
	*transporttest.Network
	t      *testing.T
	node   *transport.Node
	server *ptlrpctest.Server
	dialer ptlrpc.Dialer
}

func atSite(t *testing.T, c ptlrpctest.Config, test func(*testing.T, *site)) {
	synctest.Test(t, func(t *testing.T) {
		s := &site{Network: transporttest.NewNetwork(), t: t, dialer: ptlrpc.Dialer{PingInterval: -1}}
		defer s.Close()
		s.node = s.Node("tcp", "o2ib")
		s.Router("tcp", "tcp1")
		server, err := ptlrpctest.Start(s.node, c)
		if err != nil {
			t.Fatal(err)
		}
		defer server.Close()
		s.server = server
		test(t, s)
	})
}

func (s *site) connect(from *transport.Node, service ptlrpc.Service) *ptlrpc.Client {
	s.t.Helper()
	nid, target := s.node.NIDs()[0], "MGS"
	if from.ID().NID.Net().Type() == wire.O2IB {
		nid = s.node.NIDs()[1]
	}
	if service == ptlrpc.OST {
		target = "mock-OST0000_UUID"
	}
	client, err := s.dialer.Connect(s.t.Context(), from, [][]wire.NID{{nid}}, service, target)
	if err != nil {
		s.t.Fatal(err)
	}
	return client
}

func expect(t *testing.T, what string, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Errorf("%s gave %v, want %v", what, got, want)
	}
}

func TestBulkOfSeveralPieces(t *testing.T) {
	atSite(t, ptlrpctest.Config{}, func(t *testing.T, s *site) {
		for i, node := range []*transport.Node{s.Client("tcp"), s.Client("o2ib"), s.Client("tcp1"), s.Node("tcp", "o2ib")} {
			s.dialer.BigEndian = i%2 == 1
			ost, object := s.connect(node, ptlrpc.OST), ptlrpc.FID{ID: uint32(i)}
			data, back := make([]byte, (2+4*i)*wire.MTU+777), make([]byte, 16*wire.MTU)
			rand.Read(data)
			if n, err := ost.WriteObject(t.Context(), object, 4096, data); n != len(data) || err != nil {
				t.Fatalf("%v wrote %d: %v", node.ID(), n, err)
			}
			if n, err := ost.ReadObject(t.Context(), object, 4096, back); err != nil || !bytes.Equal(back[:n], data) {
				t.Fatalf("%v read %d, or other bytes: %v", node.ID(), n, err)
			}
			if got, err := ost.StatObject(t.Context(), object); err != nil || got.Size != uint64(4096+len(data)) {
				t.Errorf("the object is %+v: %v", got, err)
			}
			_, err := ost.ReadObject(t.Context(), ptlrpc.FID{ID: 99}, 0, back)
			expect(t, "a read of no object", err, rpcwire.ENOENT)
			if synctest.Wait(); node.Stats().Buffers != 0 {
				t.Errorf("%d buffers are left attached", node.Stats().Buffers)
			}
		}
	})
}

// isRPCTraffic leaves out responses, and discovery, which can run at any time.
func isRPCTraffic(m lndtest.Message) bool {
	return (m.Header.Type == wire.Put || m.Header.Type == wire.Get) && m.Header.Portal != wire.PingPortal
}

func TestBulkMatchBits(t *testing.T) {
	atSite(t, ptlrpctest.Config{}, func(t *testing.T, s *site) {
		ost := s.connect(s.Client("tcp"), ptlrpc.OST)
		var mu sync.Mutex
		var seen []string
		s.Observe(func(m lndtest.Message) {
			mu.Lock()
			defer mu.Unlock()
			if h := m.Header; isRPCTraffic(m) {
				seen = append(seen, fmt.Sprint(h.Type, " ", h.Portal, " ", h.MatchBits%128))
			}
		})
		_, err := ost.WriteObject(t.Context(), ptlrpc.FID{}, 0, make([]byte, 3*wire.MTU))
		if want := []string{"PUT 6 2", "GET 8 0", "GET 8 1", "GET 8 2", "PUT 4 2"}; err != nil || !slices.Equal(seen, want) {
			t.Errorf("the portals and match bits were %q, want %q: %v", seen, want, err)
		}
	})
}

// Half the match bits of a 2.15 client are no multiple of 128.
func TestBulkForAnOlderClient(t *testing.T) {
	atSite(t, on(rpcwire.OBDIdxRead, func(c *ptlrpc.Call, _ ptlrpc.Handler) error {
		return c.SendBulk([]byte("index"))
	}), func(t *testing.T, s *site) {
		bulk := make([]byte, 5)
		_, err := s.connect(s.Client("tcp"), ptlrpc.OST).Call(t.Context(), ptlrpc.Request{Opcode: rpcwire.OBDIdxRead, MatchBits: 3 * 64, Bulk: bulk})
		if err != nil || string(bulk) != "index" {
			t.Errorf("it read %q: %v", bulk, err)
		}
	})
}

func TestEarlyRepliesExtendTheDeadline(t *testing.T) {
	atSite(t, ptlrpctest.Config{Delay: 90 * time.Second}, func(t *testing.T, s *site) {
		mgs := s.connect(s.Client("tcp"), ptlrpc.MGS)
		reply, err := mgs.Call(t.Context(), ptlrpc.Request{Opcode: rpcwire.OBDPing})
		if err != nil || reply.EarlyReplies != 3 {
			t.Fatalf("got %+v, %v", reply, err)
		}
		s.Drop(func(m lndtest.Message) bool { return m.Header.Portal == ptlrpc.MGS.ReplyPortal && m.Header.Offset == 0 })
		start := time.Now()
		_, err = mgs.Call(t.Context(), ptlrpc.Request{Opcode: rpcwire.OBDPing, NoResend: true})
		expect(t, "a ping without early replies", err, transport.ErrTimeout)
		if took := time.Since(start); took != 35*time.Second {
			t.Errorf("it took %v", took)
		}
	})
}

func TestRefusals(t *testing.T) {
	atSite(t, ptlrpctest.Config{}, func(t *testing.T, s *site) {
		ctx, node := t.Context(), s.Client("tcp")
		_, err := ptlrpc.Connect(ctx, node, s.node.ID().NID, ptlrpc.MGS, "other")
		expect(t, "a wrong target", err, rpcwire.ENODEV)
		mgs := s.connect(node, ptlrpc.MGS)
		_, err = mgs.Targets(ctx, "typo")
		expect(t, "a wrong file system", err, ptlrpc.ErrNoFileSystem)

		stop := s.Observe(func(m lndtest.Message) {
			if isRPCTraffic(m) {
				t.Error("something was sent")
			}
		})
		for _, name := range []string{"", "ninechars", "a/b", "mock\n"} {
			_, err = mgs.Targets(ctx, name)
			expect(t, "the name "+name, err, transport.ErrInvalid)
		}
		stop()
		expect(t, "Disconnect", mgs.Disconnect(ctx), nil)
		expect(t, "a ping after it", mgs.Ping(ctx), ptlrpc.ErrDisconnected)
	})
}

func TestCallEndsWithItsContextOrNode(t *testing.T) {
	atSite(t, ptlrpctest.Config{Delay: 10 * time.Second}, func(t *testing.T, s *site) {
		node := s.Client("tcp")
		ost := s.connect(node, ptlrpc.OST)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := ost.WriteObject(ctx, ptlrpc.FID{}, 0, make([]byte, 2*wire.MTU))
		expect(t, "a write", err, context.DeadlineExceeded)
		if time.Sleep(time.Minute); node.Stats().Dropped.Get != 2 {
			t.Errorf("the server's late GETs were not dropped: %+v", node.Stats())
		}
		time.AfterFunc(time.Second, func() { node.Close() })
		expect(t, "a ping", ost.Ping(t.Context()), transport.ErrClosed)
	})
}

func TestTargetListOfSeveralReads(t *testing.T) {
	nids, err := wire.MustParseNIDList("10.9.0.[1-200]@o2ib").Expand(200)
	if err != nil {
		t.Fatal(err)
	}
	var targets []ptlrpc.Target
	for i := range uint32(50) {
		targets = append(targets, ptlrpc.Target{Type: ptlrpc.TypeOST, Index: i, NIDs: nids})
	}
	atSite(t, ptlrpctest.Config{Targets: targets}, func(t *testing.T, s *site) {
		got, err := s.connect(s.Client("tcp"), ptlrpc.MGS).Targets(t.Context(), "mock")
		if err != nil || !slices.EqualFunc(got, targets, func(a, b ptlrpc.Target) bool { return a.Index == b.Index && slices.Equal(a.NIDs, b.NIDs) }) {
			t.Errorf("got %d targets, or other ones: %v", len(got), err)
		}
	})
}
