package ptlrpc_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/ptlrpc"
	"github.com/lnetgo/lnetgo/ptlrpc/ptlrpctest"
	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// on gives the mock a function for one opcode, which may call the mock's own.
func on(op rpcwire.Opcode, f func(c *ptlrpc.Call, next ptlrpc.Handler) error) ptlrpctest.Config {
	return ptlrpctest.Config{Wrap: func(next ptlrpc.Handler) ptlrpc.Handler {
		return ptlrpc.HandlerFunc(func(c *ptlrpc.Call) error {
			if c.Request.Body.Opcode == op {
				return f(c, next)
			}
			return next.ServeRPC(c)
		})
	}}
}

func TestResendKeepsTheXIDAndChangesTheMatchBits(t *testing.T) {
	var mu sync.Mutex
	var xids []uint64
	var bodies []rpcwire.Body
	atSite(t, on(rpcwire.OSTWrite, func(c *ptlrpc.Call, next ptlrpc.Handler) error {
		err := next.ServeRPC(c)
		mu.Lock()
		defer mu.Unlock()
		if xids, bodies = append(xids, c.XID), append(bodies, c.Request.Body); len(xids) == 1 {
			return ptlrpc.ErrNoReply
		}
		return err
	}), func(t *testing.T, s *site) {
		ost := s.connect(s.Client("tcp"), ptlrpc.OST)
		_, err := ost.WriteObject(t.Context(), ptlrpc.FID{}, 0, make([]byte, 3*wire.MTU))
		if err != nil || len(xids) != 2 || ost.Stats() != (ptlrpc.ClientStats{Resends: 1, Reconnects: 1}) {
			t.Fatalf("%d requests, %+v: %v", len(xids), ost.Stats(), err)
		}
		first, second := bodies[0], bodies[1]
		if xids[0] != xids[1] || first.MatchBits == second.MatchBits || first.Flags != 0 || second.Flags != rpcwire.FlagResent ||
			second.ConnectCount != first.ConnectCount+1 {
			t.Errorf("sent %x\n%+v\n%+v", xids, first, second)
		}
	})
}

func TestFailover(t *testing.T) {
	atSite(t, ptlrpctest.Config{}, func(t *testing.T, s *site) {
		ctx, node, partner, dead := t.Context(), s.Client("tcp"), s.Node("tcp"), s.Node("tcp")
		s.Isolate(dead)
		nodes := [][]wire.NID{dead.NIDs(), s.node.NIDs()[:1], partner.NIDs()}
		ost, err := s.dialer.Connect(ctx, node, nodes, ptlrpc.OST, "mock-OST0000_UUID")
		expect(t, "connecting past a dead node", err, nil)
		mgs, err := s.dialer.Connect(ctx, node, nodes, ptlrpc.MGS, "MGS")
		expect(t, "connecting past a dead node", err, nil)
		data := []byte(rand.Text())
		_, err = ost.WriteObject(ctx, ptlrpc.FID{}, 0, data)
		expect(t, "a write", err, nil)

		s.Isolate(s.node)
		time.AfterFunc(90*time.Second, func() { expect(t, "the failover", s.server.Failover(partner), nil) })
		var calls sync.WaitGroup
		for range 10 {
			calls.Go(func() {
				back := make([]byte, 100)
				if n, err := ost.ReadObject(ctx, ptlrpc.FID{}, 0, back); err != nil || !bytes.Equal(back[:n], data) {
					t.Errorf("read %q: %v", back[:n], err)
				}
			})
		}
		_, err = mgs.Targets(ctx, "mock")
		expect(t, "the MGS, which has forgotten us,", err, nil)
		calls.Wait()
		if stats := s.server.Stats(); ost.NID() != partner.ID().NID || ost.Stats().Reconnects != 1 || mgs.Stats().Evictions != 1 ||
			stats.Clients != 2 || stats.Recovering != 0 {
			t.Errorf("at %v: %+v, %+v, %+v", ost.NID(), ost.Stats(), mgs.Stats(), stats)
		}
	})
}

func TestEviction(t *testing.T) {
	uncommitted := on(rpcwire.OSTSetattr, func(c *ptlrpc.Call, _ ptlrpc.Handler) error {
		c.Reply.Body.Transno = 7
		return nil
	})
	atSite(t, uncommitted, func(t *testing.T, s *site) {
		ost := s.connect(s.Client("tcp"), ptlrpc.OST)
		s.server.Evict()
		expect(t, "the first call", ost.Ping(t.Context()), ptlrpc.ErrEvicted)
		expect(t, "the next", ost.Ping(t.Context()), ptlrpc.ErrEvicted)
		expect(t, "Disconnect", ost.Disconnect(t.Context()), nil)

		ost = s.connect(s.Client("tcp"), ptlrpc.OST)
		_, err := ost.Call(t.Context(), ptlrpc.Request{Opcode: rpcwire.OSTSetattr})
		expect(t, "a change", err, nil)
		expect(t, "a restart", s.server.Failover(s.node), nil)
		expect(t, "a call after the change was lost", ost.Ping(t.Context()), ptlrpc.ErrEvicted)

		s.dialer.PingInterval = 0
		idle := s.connect(s.Client("tcp"), ptlrpc.OST)
		time.Sleep(time.Minute)
		s.server.Evict()
		<-idle.Done()
		if expect(t, "an idle client", idle.Err(), ptlrpc.ErrEvicted); s.server.Stats().Clients != 0 {
			t.Errorf("clients are left: %+v", s.server.Stats())
		}
	})
}

func TestEvictionIsSeenThoughTheFirstReconnectIsUnanswered(t *testing.T) {
	atSite(t, on(rpcwire.OSTConnect, func(c *ptlrpc.Call, next ptlrpc.Handler) error {
		if err := next.ServeRPC(c); c.Request.Body.ConnectCount != 2 {
			return err
		}
		return ptlrpc.ErrNoReply
	}), func(t *testing.T, s *site) {
		ost := s.connect(s.Client("tcp"), ptlrpc.OST)
		s.server.Evict()
		expect(t, "a ping", ost.Ping(t.Context()), ptlrpc.ErrEvicted)
	})
}

func TestCallsWaitForRoomOnTheNode(t *testing.T) {
	atSite(t, ptlrpctest.Config{}, func(t *testing.T, s *site) {
		node := s.Start(transport.Config{Limits: transport.Limits{Operations: 1}}, "tcp")
		mgs := s.connect(node, ptlrpc.MGS)
		var calls sync.WaitGroup
		for range 50 {
			calls.Go(func() { expect(t, "a ping", mgs.Ping(t.Context()), nil) })
		}
		if calls.Wait(); mgs.Stats().Resends != 0 {
			t.Errorf("%+v", mgs.Stats())
		}
	})
}

func TestRecoveryGivesUpAndStartsAgain(t *testing.T) {
	atSite(t, ptlrpctest.Config{}, func(t *testing.T, s *site) {
		ost := s.connect(s.Client("tcp"), ptlrpc.OST)
		stop := s.Drop(func(m lndtest.Message) bool { return m.Header.Portal == ptlrpc.OST.ReplyPortal })
		start := time.Now()
		expect(t, "a ping", ost.Ping(t.Context()), transport.ErrTimeout)
		if took, sent := time.Since(start), s.server.Stats().Requests; took != 335*time.Second || sent > 12 {
			t.Errorf("it took %v and %d requests", took, sent)
		}
		stop()
		expect(t, "a ping after the fault", ost.Ping(t.Context()), nil)
	})
}

func TestDisconnectLeavesNothing(t *testing.T) {
	var drop atomic.Bool
	config := on(rpcwire.OBDPing, func(c *ptlrpc.Call, next ptlrpc.Handler) error {
		if drop.Load() {
			return ptlrpc.ErrNoReply
		}
		return next.ServeRPC(c)
	})
	config.Delay = time.Second
	atSite(t, config, func(t *testing.T, s *site) {
		drop.Store(true)
		// The second comes in the middle of the reconnect.
		for _, after := range []time.Duration{time.Second, 35500 * time.Millisecond} {
			ost := s.connect(s.Client("tcp"), ptlrpc.OST)
			ended, cancel := context.WithCancel(t.Context())
			cancel()
			time.AfterFunc(after, func() { expect(t, "Disconnect", ost.Disconnect(ended), nil) })
			expect(t, "the call under way", ost.Ping(t.Context()), ptlrpc.ErrDisconnected)
			time.Sleep(time.Minute)
			if synctest.Wait(); s.server.Stats().Clients != 0 {
				t.Errorf("after %v: %+v", after, s.server.Stats())
			}
		}
	})
}

// The context ends while the request is on its way, as when "fsread | head" gets SIGPIPE.
func TestDisconnectOutlastsAnInterrupt(t *testing.T) {
	atSite(t, ptlrpctest.Config{}, func(t *testing.T, s *site) {
		for delay, want := range map[time.Duration]error{time.Second: nil, time.Minute: context.Canceled} {
			ost := s.connect(s.Client("tcp"), ptlrpc.OST)
			ctx, interrupt := context.WithCancel(t.Context())
			stop := s.Intercept(func(m lndtest.Message) (a lndtest.Action) {
				if m.Header.Portal == rpcwire.PortalOSTRequest {
					interrupt()
					a.Hold = delay
				}
				return a
			})
			start, clients := time.Now(), s.server.Stats().Clients
			expect(t, "Disconnect", ost.Disconnect(ctx), want)
			if took := time.Since(start); took > 6*time.Second || want == nil && s.server.Stats().Clients != clients-1 {
				t.Errorf("with a delay of %v it took %v, and left %+v", delay, took, s.server.Stats())
			}
			stop()
			interrupt()
		}
	})
}

func TestQueryMGS(t *testing.T) {
	atSite(t, ptlrpctest.Config{Version: 0x020f0800}, func(t *testing.T, s *site) {
		standby, dead := s.Node("tcp"), s.Node("tcp")
		idle, err := ptlrpctest.Start(standby, ptlrpctest.Config{NoMGS: true})
		expect(t, "Start", err, nil)
		defer idle.Close()
		s.Isolate(dead)
		gone, live := dead.ID().NID.String(), s.node.NIDs()[0]
		for name, want := range map[string]error{"mock": nil, "typo": ptlrpc.ErrNoFileSystem} {
			source, err := ptlrpc.ParseMountSource(gone + ":" + standby.ID().NID.String() + ":" + gone + "," + live.String() + ":/" + name + "/a/b")
			if err != nil || source.Directory != "a/b" {
				t.Fatalf("%+v: %v", source, err)
			}
			ctx, cancel := context.WithTimeout(t.Context(), 4*time.Second)
			start, reports := time.Now(), ptlrpc.QueryMGS(ctx, s.Client("tcp"), source)
			cancel()
			expect(t, "the dead node", reports[0].Err, context.DeadlineExceeded)
			expect(t, "the standby", reports[1].Err, rpcwire.ENODEV)
			expect(t, "the MGS", reports[2].Err, want)
			if r := reports[2]; r.NID != live || r.Version.String() != "2.15.8.0" || (len(r.Targets) == 2) != (want == nil) || reports[1].NID.IsValid() {
				t.Errorf("got %+v", reports)
			}
			if took := time.Since(start); took > 4*time.Second || s.server.Stats().Clients != 0 {
				t.Errorf("it took %v, and left %+v", took, s.server.Stats())
			}
		}
	})
}
