package selftest

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lnetgo/lnetgo/bench/selftest/internal/srpc"
	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/transport/transporttest"
	"github.com/lnetgo/lnetgo/wire"
)

const patience = 5 * time.Second

// inLab runs a test on a fake clock, with a network on which a message takes time.
func inLab(t *testing.T, test func(*testing.T, *transporttest.Network)) {
	synctest.Test(t, func(t *testing.T) {
		network := transporttest.NewNetwork()
		t.Cleanup(network.Close)
		network.Intercept(func(lndtest.Message) lndtest.Action { return lndtest.Action{Delay: 10 * time.Millisecond} })
		test(t, network)
	})
}

func member(t *testing.T, network *transporttest.Network, net string, c MemberConfig) wire.NID {
	node := network.Node(net)
	m, err := Serve(node, c)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := m.Close(); err != nil {
			t.Error(err)
		}
	})
	return node.ID().NID
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestMembersRunEveryKindOfTest(t *testing.T) {
	for _, net := range []string{"tcp", "o2ib"} {
		for _, work := range []Work{{}, {Read, 8192, CheckFull}, {Write, 8192, CheckSimple}, {Write, 8, CheckNone}, {Read, 4104, CheckNone}} {
			inLab(t, func(t *testing.T, network *transporttest.Network) {
				nodes := []wire.NID{member(t, network, net, MemberConfig{}), member(t, network, net, MemberConfig{}), member(t, network, net, MemberConfig{})}
				s, err := Open(t.Context(), network.Client(net), nodes, patience)
				must(t, err)
				must(t, s.Add(t.Context(), Test{Work: work, Clients: nodes[:1], Servers: nodes[1:], Span: 2, Concurrency: 2}))
				for range 2 { // a finished batch can run again
					before, err := s.Counters(t.Context(), nodes)
					must(t, errors.Join(err, s.Run(t.Context())))
					time.Sleep(time.Second)
					must(t, s.Stop(t.Context()))
					after, err := s.Counters(t.Context(), nodes)
					if c := after[nodes[0]]; err != nil || c.RPCsSent < before[nodes[0]].RPCsSent+40 || c.Errors != 0 {
						t.Errorf("%s %+v: %+v, %v", net, work, c, err)
					}
				}
				must(t, s.Close())
			})
		}
	}
}

func TestAnotherSessionIsLeftAlone(t *testing.T) {
	inLab(t, func(t *testing.T, network *transporttest.Network) {
		taken, free := member(t, network, "tcp", MemberConfig{}), member(t, network, "tcp", MemberConfig{})
		console := network.Client("tcp")
		first, err := Open(t.Context(), console, []wire.NID{taken}, patience)
		must(t, err)
		if _, err := Open(t.Context(), console, []wire.NID{taken, free}, patience); !errors.Is(err, ErrBusy) || !strings.Contains(err.Error(), `"lnet-bench"`) {
			t.Fatalf("got %v", err)
		}
		time.Sleep(3 * sessionTimeout) // keepalives hold it
		_, err = first.Counters(t.Context(), []wire.NID{taken})
		must(t, errors.Join(err, first.Close()))
		both, err := Open(t.Context(), console, []wire.NID{taken, free}, patience)
		must(t, err)
		must(t, both.Close())
	})
}

func TestInterruptedOpenLeavesNoSession(t *testing.T) {
	for wait := time.Duration(0); wait < 100*time.Millisecond; wait += 5 * time.Millisecond {
		inLab(t, func(t *testing.T, network *transporttest.Network) {
			nodes, console := []wire.NID{member(t, network, "tcp", MemberConfig{})}, network.Client("tcp")
			ctx, cancel := context.WithTimeout(t.Context(), wait)
			defer cancel()
			if s, err := Open(ctx, console, nodes, patience); err == nil {
				must(t, s.Close())
			}
			s, err := Open(t.Context(), console, nodes, patience)
			must(t, err)
			must(t, s.Close())
		})
	}
}

func TestRemovalCannotOvertakeAnInterruptedClaim(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		network := transporttest.NewNetwork()
		t.Cleanup(network.Close)
		node, console := network.Node("tcp", "tcp1"), network.Node("tcp", "tcp1")
		m, err := Serve(node, MemberConfig{})
		must(t, err)
		defer m.Close()
		ctx, interrupt := context.WithCancel(t.Context())
		defer interrupt()
		const delay = 100 * time.Millisecond
		network.Intercept(func(m lndtest.Message) (a lndtest.Action) {
			if m.Header.Portal == srpc.FrameworkPortal && m.Header.MatchBits == uint64(srpc.MakeSession) {
				time.AfterFunc(delay/2, interrupt)
				a.Delay = delay
			}
			return a
		})
		if _, err := Open(ctx, console, node.NIDs()[:1], patience); !errors.Is(err, context.Canceled) {
			t.Fatalf("got %v", err)
		}
		time.Sleep(2 * delay)
		s, err := Open(t.Context(), console, node.NIDs()[:1], patience)
		must(t, err)
		must(t, s.Close())
	})
}

func TestOnlyListedConsolesAreObeyed(t *testing.T) {
	inLab(t, func(t *testing.T, network *transporttest.Network) {
		nodes := []wire.NID{member(t, network, "10.0.0.1@tcp", MemberConfig{Consoles: wire.MustParseNIDList("10.0.0.2@tcp")})}
		if _, err := Open(t.Context(), network.Client("10.0.0.3@tcp"), nodes, patience); !errors.Is(err, srpc.NotPermitted) {
			t.Errorf("an unlisted console got %v", err)
		}
		s, err := Open(t.Context(), network.Client("10.0.0.2@tcp"), nodes, patience)
		must(t, err)
		must(t, s.Close())
	})
}

func TestMemberRefusesBadRequests(t *testing.T) {
	inLab(t, func(t *testing.T, network *transporttest.Network) {
		nid := member(t, network, "tcp", MemberConfig{})
		s, err := Open(t.Context(), network.Client("tcp"), []wire.NID{nid}, patience)
		must(t, err)
		defer s.Close()
		must(t, s.Serve(t.Context(), []wire.NID{nid}, Work{}, 1))
		client := func(length, destinations uint32) srpc.Message {
			m := s.testMessage(Work{Kind: Write, Size: int(length)}, 1)
			m.IsClient, m.Destinations, m.Session = true, destinations, s.id
			return m
		}
		other := srpc.SessionID{NID: s.id.NID, Stamp: s.id.Stamp + 1}
		for _, c := range []struct {
			request srpc.Message
			want    srpc.Status
		}{
			{client(4097, 1), srpc.Invalid}, // it would halt a kernel server
			{client(0, 1), srpc.Invalid},
			{client(4096, 342), srpc.Invalid},
			{srpc.Message{Service: srpc.BRW, Operation: srpc.Read, Check: srpc.CheckNone, Length: wire.MTU + 8}, srpc.Invalid},
			{srpc.Message{Service: srpc.MakeSession, Session: srpc.NoSessionID()}, srpc.Invalid},
			{srpc.Message{Service: srpc.RemoveSession, Session: other}, srpc.Busy},
			{srpc.Message{Service: srpc.QueryStat, Session: other}, srpc.NoSession},
			{srpc.Message{Service: srpc.Test, Session: other}, srpc.NoEntry},
			{srpc.Message{Service: srpc.Batch, Session: s.id, BatchID: 99, Operation: srpc.BatchRun}, srpc.NoEntry},
		} {
			c.request.Features = srpc.FeatureBulkLength
			if _, err := ask(t.Context(), s.node, nid, c.request, nil); !errors.Is(err, c.want) {
				t.Errorf("%+v: got %v, want %v", c.request, err, c.want)
			}
		}
		bad := srpc.Message{Features: srpc.FeatureBulkLength, Service: srpc.BRW, Operation: srpc.Write, Check: srpc.CheckFull, Length: 64}
		if _, err := ask(t.Context(), s.node, nid, bad, make([]byte, 64)); !errors.Is(err, srpc.BadData) {
			t.Errorf("a write of zeros got %v", err)
		}
	})
}

func TestTestsThatWouldHurtAKernelAreRefused(t *testing.T) {
	one := []wire.NID{wire.MustParseNID("10.0.0.1@tcp")}
	for _, test := range []Test{
		{Work: Work{Kind: Write, Size: 100}, Clients: one, Servers: one, Concurrency: 1},
		{Work: Work{Kind: Read}, Clients: one, Servers: one, Concurrency: 1},
		{Clients: one, Servers: one, Concurrency: 1025},
		{Clients: one, Servers: slices.Repeat(one, 400), Span: 342, Concurrency: 1},
		{Work: Work{Kind: Read, Size: wire.MTU}, Clients: one, Servers: slices.Repeat(one, 5), Span: 5, Concurrency: 1024},
		{Clients: one, Servers: []wire.NID{wire.MustParseNID("fd00::1@tcp")}, Concurrency: 1},
	} {
		if test.Validate() == nil {
			t.Errorf("accepted %+v", test)
		}
	}
}

func TestDistribution(t *testing.T) {
	servers, _ := wire.MustParseNIDList("10.0.0.[0-2]@tcp").Expand(3)
	test := Test{Servers: servers, Distribute: 2, Span: 2}
	for client, want := range [][2]int{{0, 1}, {0, 1}, {2, 0}, {2, 0}, {1, 2}} {
		if got := test.ServersOf(client); !slices.Equal(got, []wire.NID{servers[want[0]], servers[want[1]]}) {
			t.Errorf("client %d has %v", client, got)
		}
	}
}

// FuzzMember sends a member any run of requests. It must stay able to serve, and
// close with nothing left running.
func FuzzMember(f *testing.F) {
	var seed []byte
	test := (&Session{batch: 1}).testMessage(Work{Kind: Write, Size: 64}, 2)
	for _, m := range []srpc.Message{
		{Service: srpc.MakeSession}, test, {Service: srpc.Batch, BatchID: 1, Operation: srpc.BatchRun}, {Service: srpc.QueryStat},
		{Service: srpc.Ping, Magic: srpc.PingMagic}, {Service: srpc.BRW, Operation: srpc.Write, Check: srpc.CheckFull, Length: 8},
	} {
		var b [srpc.Size]byte
		m.Encode(&b)
		seed = append(seed, b[:]...)
	}
	f.Add(seed)
	f.Fuzz(func(t *testing.T, requests []byte) {
		inLab(t, func(t *testing.T, network *transporttest.Network) {
			nid, console := member(t, network, "tcp", MemberConfig{}), network.Client("tcp")
			for raw := range slices.Chunk(requests[:min(len(requests), 32*srpc.Size)], srpc.Size) {
				var m srpc.Message
				_ = m.Decode(raw) // what does not decode is sent all the same
				_, err := console.Put(t.Context(), transport.Request{
					Target: wire.ProcessID{NID: nid}, Portal: m.Service.Portal(), MatchBits: uint64(m.Service), Data: raw, Ack: true,
				})
				must(t, err)
			}
			_, err := ask(t.Context(), console, nid, srpc.Message{Service: srpc.MakeSession, Force: 1, Session: srpc.SessionID{Stamp: 1 << 62}}, nil)
			if err != nil && !errors.Is(err, srpc.Protocol) {
				t.Fatal(err)
			}
		})
	})
}
