package ptlrpc_test

import (
	"bytes"
	"crypto/rand"
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lnetgo/lnetgo/lnd/intercept"
	"github.com/lnetgo/lnetgo/ptlrpc"
	"github.com/lnetgo/lnetgo/ptlrpc/ptlrpctest"
	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/transport/transporttest"
	"github.com/lnetgo/lnetgo/wire"
)

// Replies overtake their bulk, and everything that the server PUTs comes twice.
func TestReadsOverAnUnrulyNetwork(t *testing.T) {
	atSite(t, ptlrpctest.Config{}, func(t *testing.T, s *site) {
		node := s.Client("tcp")
		ost, object := s.connect(node, ptlrpc.OST), ptlrpc.FID{Sequence: 1, ID: 1}
		data, back := make([]byte, 3*wire.MTU), make([]byte, 3*wire.MTU)
		rand.Read(data)
		s.Reorder(1)
		_, err := ost.WriteObject(t.Context(), object, 0, data)
		expect(t, "the write", err, nil)

		stop := s.Intercept(func(m intercept.Message) (a intercept.Action) {
			if m.To == node.ID() && m.Header.Type == wire.Put {
				a.Duplicates = 1
			}
			return a
		})
		if n, err := ost.ReadObject(t.Context(), object, 0, back); err != nil || !bytes.Equal(back[:n], data) {
			t.Errorf("read %d bytes, or other ones: %v", n, err)
		}
		stop()

		s.Intercept(func(m intercept.Message) (a intercept.Action) {
			if m.Header.Portal == rpcwire.PortalOSTBulk && m.Header.MatchBits%4 == 0 && m.Payload.Len() > 0 {
				a.Payload = m.Bytes()[:4096]
			}
			return a
		})
		if n, err := ost.ReadObject(t.Context(), object, 0, back); err == nil {
			t.Errorf("with a short first piece, %d bytes were read", n)
		}
	})
}

// So does t.Fatal.
func TestAHandlerMayEndItsGoroutine(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		network := transporttest.New(t)
		router, node, client := network.Router("tcp", "tcp1"), network.Node("tcp1"), network.Client("tcp")
		server, err := ptlrpc.Serve(node, ptlrpc.ServerConfig{Service: ptlrpc.MDT, Workers: 1, Handler: ptlrpc.HandlerFunc(func(c *ptlrpc.Call) error {
			if c.Request.Body.Opcode == rpcwire.MDSGetattr {
				runtime.Goexit()
			}
			c.Reply.Buffers = [][]byte{c.Reply.Pack(ptlrpc.MDT.ConnectData())}
			return nil
		})})
		expect(t, "Serve", err, nil)
		defer server.Close()
		mdt, err := ptlrpc.Connect(t.Context(), client, node.ID().NID, ptlrpc.MDT, "lab-MDT0000_UUID")
		expect(t, "the connect", err, nil)
		_, err = mdt.Call(t.Context(), ptlrpc.Request{Opcode: rpcwire.MDSGetattr, NoResend: true, Timeout: time.Second})
		expect(t, "the call that ends its worker", err, transport.ErrTimeout)
		want := transport.Way{Local: client.ID().NID, Remote: node.ID().NID, Router: router.ID().NID}
		if reply, err := mdt.Call(t.Context(), ptlrpc.Request{Opcode: rpcwire.OBDPing}); err != nil || reply.Way != want {
			t.Errorf("the next call gave %+v: %v", reply, err)
		}
		expect(t, "the disconnect", mdt.Disconnect(t.Context()), nil)
	})
}
