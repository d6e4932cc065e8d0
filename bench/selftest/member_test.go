package selftest

import (
	"errors"
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lnetgo/lnetgo/bench/selftest/internal/srpc"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/transport/transporttest"
	"github.com/lnetgo/lnetgo/wire"
)

func TestConsoleCountsOnlyDirectlyOrThroughOurGateway(t *testing.T) {
	inLab(t, func(t *testing.T, network *transporttest.Network) {
		node := network.Node("10.0.0.1@tcp")
		network.Router("10.0.0.9@tcp", "10.1.0.9@tcp1")
		m, err := Serve(node, MemberConfig{Consoles: wire.MustParseNIDList("10.0.0.2@tcp 10.1.0.2@tcp1")})
		must(t, err)
		defer m.Close()
		s, err := Open(t.Context(), network.Client("10.1.0.2@tcp1"), node.NIDs(), patience)
		must(t, err)
		defer s.Close()
		for way, want := range map[[2]string]bool{
			{"10.0.0.2@tcp", "10.0.0.2@tcp"}:  true,
			{"10.1.0.2@tcp1", "10.0.0.9@tcp"}: true,
			{"10.0.0.2@tcp", "10.0.0.3@tcp"}:  false,
			{"10.1.0.2@tcp1", "10.0.0.3@tcp"}: false,
			{"10.0.0.2@tcp", "10.0.0.9@tcp"}:  false, // a gateway, but not to that network
			{"10.1.0.3@tcp1", "10.0.0.9@tcp"}: false,
		} {
			e := &transport.Event{
				Source: wire.ProcessID{NID: wire.MustParseNID(way[0]), PID: wire.LustrePID}, HdrData: s.Token(),
				Sender: wire.ProcessID{NID: wire.MustParseNID(way[1]), PID: wire.LustrePID},
				Target: node.ID(), Portal: srpc.FrameworkPortal, MatchBits: uint64(srpc.MakeSession), Data: make([]byte, srpc.Size),
			}
			if _, got := m.SessionOf(e); got != want {
				t.Errorf("from %s by %s: obeyed is %v", way[0], way[1], got)
			}
			if !want {
				(&srpc.Message{Service: srpc.MakeSession, Force: 1}).Encode((*[srpc.Size]byte)(e.Data))
				m.dispatch(e)
			}
		}
		time.Sleep(time.Second)
		must(t, errorOf(s.Counters(t.Context(), node.NIDs()))) // nobody has replaced the session
	})
}

// The TCP backend lets a host claim another NID of its subnet.
func TestConsoleCountsOnlyFromAListedAddress(t *testing.T) {
	inLab(t, func(t *testing.T, network *transporttest.Network) {
		node, console := network.Node("10.0.0.1@tcp"), network.Client("10.0.0.2@tcp")
		m, err := Serve(node, MemberConfig{Consoles: wire.MustParseNIDList("10.0.0.[2,22]@tcp")})
		must(t, err)
		defer m.Close()
		s, err := Open(t.Context(), console, node.NIDs(), patience)
		must(t, err)
		defer s.Close()
		must(t, s.Serve(t.Context(), node.NIDs(), Work{}, 1))

		var e transport.Event
		must(t, errorOf(node.Attach(transport.Buffer{Portal: 40, Options: transport.OpPut, Handler: func(got *transport.Event) {
			if got.Kind == transport.EventPut {
				e = *got
			}
		}})))
		must(t, errorOf(console.Put(t.Context(), transport.Request{Target: node.ID(), Portal: 40, HdrData: s.Token(), Ack: true})))
		if want := console.ID().NID.Addr(); e.SenderAddr != want {
			t.Fatalf("the event names %v, not %v", e.SenderAddr, want)
		}
		for address, want := range map[string]bool{"10.0.0.2": true, "10.0.0.22": true, "10.0.0.3": false} {
			e.SenderAddr = netip.MustParseAddr(address)
			if _, got := m.SessionOf(&e); got != want {
				t.Errorf("from %s: obeyed is %v", address, got)
			}
		}

		// Nor do test RPCs in the console's name keep its session.
		s.stopKeepalive()
		e.SenderAddr = netip.MustParseAddr("10.0.0.3")
		e.Portal, e.MatchBits, e.Data = srpc.TestPortal, uint64(srpc.Ping), make([]byte, srpc.Size)
		(&srpc.Message{Service: srpc.Ping, Magic: srpc.PingMagic}).Encode((*[srpc.Size]byte)(e.Data))
		for range 10 {
			m.dispatch(&e)
			time.Sleep(time.Second)
		}
		if _, err := s.Counters(t.Context(), node.NIDs()); !errors.Is(err, srpc.NoSession) {
			t.Errorf("10 s after the console's last word: %v", err)
		}
	})
}

// 2.16 and 2.17 halt on a BRW request with check=discard, or with a length that is
// not whole pages unless it has the feature bit.
func TestMemberSendsOnlyBulkRequestsThatEveryKernelTakes(t *testing.T) {
	inLab(t, func(t *testing.T, network *transporttest.Network) {
		client, server := member(t, network, "tcp", MemberConfig{}), network.Node("tcp")
		requests := make(chan srpc.Message, 1)
		must(t, errorOf(server.Attach(transport.Buffer{
			Portal: srpc.TestPortal, MatchBits: uint64(srpc.BRW), Options: transport.OpPut, Data: make([]byte, srpc.Size),
			Handler: func(e *transport.Event) {
				var m srpc.Message
				_ = m.Decode(e.Data)
				requests <- m
			},
		})))
		r := remote{node: network.Client("tcp"), nid: client, id: srpc.SessionID{NID: 1, Stamp: 1}, timeout: patience}
		for _, m := range []srpc.Message{
			{Service: srpc.MakeSession},
			{
				Service: srpc.Test, Tested: srpc.BRW, IsClient: true, Loop: 1, Concurrency: 1, Destinations: 1,
				Operation: srpc.Write, Length: 1, Check: srpc.CheckDiscard,
			},
			{Service: srpc.Batch, Operation: srpc.BatchRun},
		} {
			var list []byte
			if m.IsClient {
				list = srpc.AppendDestination(nil, server.ID())
			}
			must(t, errorOf(r.ask(t.Context(), m, list)))
		}
		if got := <-requests; got.Check != srpc.CheckNone || got.Features != srpc.FeatureBulkLength || got.Length%4096 != 0 {
			t.Errorf("it sent %+v", got)
		}
	})
}

func TestStalledClientLeavesRoomForOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		network := transporttest.NewNetwork() // no time passes, so nothing times out
		t.Cleanup(network.Close)
		nodes := []wire.NID{member(t, network, "tcp", MemberConfig{})}
		s, err := Open(t.Context(), network.Client("tcp"), nodes, patience)
		must(t, err)
		defer s.Close()
		must(t, s.Serve(t.Context(), nodes, Work{}, 1))

		// It asks for writes, and offers no data for them.
		stalled := network.Client("tcp")
		write := srpc.Message{Service: srpc.BRW, Features: srpc.FeatureBulkLength, Operation: srpc.Write, Check: srpc.CheckFull, Length: 8}
		var request [srpc.Size]byte
		write.Encode(&request)
		for range maxServed + 1 {
			must(t, errorOf(stalled.Put(t.Context(), transport.Request{
				Target: wire.ProcessID{NID: nodes[0]}, Portal: srpc.TestPortal, MatchBits: uint64(srpc.BRW), Data: request[:],
			})))
		}
		data := make([]byte, 8)
		srpc.Fill(data)
		must(t, errorOf(s.on(nodes[0]).ask(t.Context(), write, data)))
	})
}
