package ptlrpc_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/ptlrpc"
	"github.com/lnetgo/lnetgo/ptlrpc/ptlrpctest"
	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/transport/transporttest"
	"github.com/lnetgo/lnetgo/wire"
)

func ExampleServe() {
	network := transporttest.NewNetwork()
	defer network.Close()
	node := network.Node("10.0.0.1@tcp")

	server, err := ptlrpc.Serve(node, ptlrpc.ServerConfig{Service: ptlrpc.OST, Handler: ptlrpc.Mux{
		rpcwire.OSTConnect: func(c *ptlrpc.Call) error {
			c.Reply.Buffers = [][]byte{c.Reply.Pack(ptlrpc.OST.ConnectData())}
			return nil
		},
		rpcwire.OSTStatfs: func(c *ptlrpc.Call) error {
			c.Reply.Buffers = [][]byte{c.Reply.Pack([18]uint64{1: 1000, 2: 400})}
			return nil
		},
		rpcwire.OSTGetattr:    func(*ptlrpc.Call) error { return rpcwire.ENOENT },
		rpcwire.OSTDisconnect: func(*ptlrpc.Call) error { return nil },
	}})
	if err != nil {
		log.Fatal(err)
	}
	defer server.Close()

	ctx, client := context.Background(), network.Client("tcp")
	ost, err := ptlrpc.Connect(ctx, client, wire.MustParseNID("10.0.0.1@tcp"), ptlrpc.OST, "lab-OST0000_UUID")
	if err != nil {
		log.Fatal(err)
	}
	var space struct{ Type, Blocks, Free uint64 } // the start of obd_statfs
	reply, err := ost.Call(ctx, ptlrpc.Request{Opcode: rpcwire.OSTStatfs})
	if err == nil {
		err = reply.Unpack(0, &space)
	}
	if err := errors.Join(err, ost.Disconnect(ctx)); err != nil {
		log.Fatal(err)
	}
	fmt.Println(space.Free, "of", space.Blocks, "blocks are free")
	// Output: 400 of 1000 blocks are free
}

func TestEveryPartOfARequestCanBeSet(t *testing.T) {
	echo := on(9999, func(c *ptlrpc.Call, _ ptlrpc.Handler) error {
		b := c.Request.Body
		c.Reply.Buffers = [][]byte{fmt.Appendf(nil, "%d %d %s %d %s %v", c.XID, b.MatchBits, b.Job(), b.Tag, c.Request.Buffers[1], c.Request.BigEndian)}
		return rpcwire.EDQUOT
	})
	atSite(t, echo, func(t *testing.T, s *site) {
		s.dialer.JobID, s.dialer.BigEndian = "dd.500", true
		reply, err := s.connect(s.Client("tcp"), ptlrpc.OST).Call(t.Context(), ptlrpc.Request{
			Opcode: 9999, Portal: rpcwire.PortalMGSRequest, ReplyPortal: rpcwire.PortalMGCReply, XID: 77, MatchBits: 128,
			Buffers: [][]byte{nil, []byte("odd")}, Edit: func(m *rpcwire.Message) { m.Body.Tag = 3 },
		})
		if expect(t, "the call", err, rpcwire.EDQUOT); string(reply.Buffers[0]) != "77 128 dd.500 3 odd true" {
			t.Errorf("the server saw %q", reply.Buffers[0])
		}
	})
}

func TestCallbackToAClientThatDoesNotListen(t *testing.T) {
	for _, net := range []string{"tcp", "tcp1"} {
		for _, pinging := range []bool{false, true} {
			t.Run(fmt.Sprint(net, ", reset during a ping: ", pinging), func(t *testing.T) { testCallbackAfterReset(t, net, pinging) })
		}
	}
}

func testCallbackAfterReset(t *testing.T, net string, pinging bool) {
	holders := make(chan *ptlrpc.Client, 1)
	atSite(t, on(rpcwire.LDLMEnqueue, func(c *ptlrpc.Call, _ ptlrpc.Handler) error {
		holders <- c.Callback()
		return nil
	}), func(t *testing.T, s *site) {
		node := s.Client(net)
		callbacks, err := ptlrpc.Serve(node, ptlrpc.ServerConfig{Service: ptlrpc.Callbacks, Handler: ptlrpc.Mux{
			rpcwire.LDLMGLCallback: func(c *ptlrpc.Call) error {
				c.Reply.Buffers = c.Request.Buffers
				return nil
			},
		}})
		expect(t, "Serve", err, nil)
		defer callbacks.Close()
		s.connect(node, ptlrpc.MGS) // which discovers the server
		s.dialer.Callbacks = callbacks
		stop := s.Drop(func(m lndtest.Message) bool { return pinging && m.Header.Type == wire.Reply })
		_, err = s.connect(node, ptlrpc.OST).Call(t.Context(), ptlrpc.Request{Opcode: rpcwire.LDLMEnqueue})
		expect(t, "the enqueue", err, nil)
		holder := <-holders
		synctest.Wait()
		stop()
		// The client must restore its connection by itself, long before its next ping.
		s.Reset(node.ID().NID, wire.AnyNID())
		time.Sleep(2 * time.Second)
		reply, err := holder.Call(t.Context(), ptlrpc.Request{Opcode: rpcwire.LDLMGLCallback, Buffers: [][]byte{[]byte("size?")}})
		if err != nil || string(reply.Buffers[0]) != "size?" {
			t.Errorf("got %+v, %v", reply, err)
		}
		expect(t, "an operation with no handler", holder.Ping(t.Context()), rpcwire.ENOTSUPP)
	})
}

// One worker takes 200 s over the burst, so the queued requests need early replies too.
func TestBuffersGrowAndShrink(t *testing.T) {
	config := ptlrpctest.Config{Delay: time.Second, Limits: ptlrpc.ServerConfig{Workers: 1, MaxRequest: 1024, BufferSize: 2048}}
	atSite(t, config, func(t *testing.T, s *site) {
		mgs := s.connect(s.Client("tcp"), ptlrpc.MGS)
		idle := s.server.Stats().Buffers
		var calls sync.WaitGroup
		for range 200 {
			calls.Go(func() { expect(t, "a ping", mgs.Ping(t.Context()), nil) })
		}
		time.Sleep(time.Second / 2)
		synctest.Wait()
		loaded, held := s.server.Stats().Buffers, s.node.Stats().Receiving
		calls.Wait()
		if after := s.server.Stats().Buffers; loaded < idle+30 || held != 0 || after > idle+2 || mgs.Stats().Resends != 0 {
			t.Errorf("%d, %d and %d buffers; %d requests held up; %+v", idle, loaded, after, held, mgs.Stats())
		}
	})
}

func FuzzMock(f *testing.F) {
	puts := captured(f)
	for _, portal := range []uint32{rpcwire.PortalMGSRequest, rpcwire.PortalOSTRequest, rpcwire.PortalOSTIO} {
		for _, payload := range puts[portal][max(len(puts[portal])-4, 0):] {
			f.Add(payload)
		}
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		m, err := rpcwire.Parse(b)
		if err != nil {
			return
		}
		atSite(t, ptlrpctest.Config{}, func(t *testing.T, s *site) {
			s.dialer.Allow, s.dialer.NoResend, s.dialer.BigEndian = ptlrpc.Hazards(), true, m.BigEndian
			for _, service := range []ptlrpc.Service{ptlrpc.MGS, ptlrpc.OST} {
				client := s.connect(s.Client("tcp"), service)
				_, _ = client.Call(t.Context(), ptlrpc.Request{Opcode: m.Body.Opcode, Buffers: m.Buffers, Bulk: make([]byte, wire.MTU/16)})
				expect(t, "a ping afterwards", s.connect(s.Client("tcp"), service).Ping(t.Context()), nil)
			}
		})
	})
}
