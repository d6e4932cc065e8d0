package selftest

import (
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/bench/selftest/internal/srpc"
	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/transport/transporttest"
	"github.com/lnetgo/lnetgo/wire"
)

// loadedPair has one member load another. Unless leased, the session is like lst's.
func loadedPair(t *testing.T, network *transporttest.Network, leased bool) (*Session, []wire.NID) {
	nodes := []wire.NID{member(t, network, "tcp", MemberConfig{}), member(t, network, "tcp", MemberConfig{})}
	s, err := Open(t.Context(), network.Client("tcp"), nil, patience)
	must(t, err)
	t.Cleanup(func() { _ = s.Close() })
	if !leased {
		s.id.Stamp, s.batch = 86_400_000, 7
	}
	must(t, each(t.Context(), nodes, s.claim))
	test := Test{Work: Work{Kind: Read, Size: 4096}, Clients: nodes[:1], Servers: nodes[1:], Concurrency: 1}
	must(t, errors.Join(s.Add(t.Context(), test), s.Run(t.Context())))
	return s, nodes
}

func loadGoesOn(network *transporttest.Network) bool {
	var seen atomic.Bool
	defer network.Observe(func(m lndtest.Message) {
		if m.Header.Portal == srpc.TestPortal {
			seen.Store(true)
		}
	})()
	time.Sleep(time.Second)
	return seen.Load()
}

func TestMembersOutliveTheirConsoleOnlyBriefly(t *testing.T) {
	for leased, lifetime := range map[bool]time.Duration{true: 10 * time.Second, false: sessionTimeout + 2*time.Second} {
		inLab(t, func(t *testing.T, network *transporttest.Network) {
			s, nodes := loadedPair(t, network, leased)
			time.Sleep(lifetime)
			_, err := s.Counters(t.Context(), nodes)
			must(t, err)
			s.stopKeepalive()
			other := network.Client("tcp")
			for lost := time.Now(); time.Since(lost) < lifetime-4*time.Second; {
				if _, err := Open(t.Context(), other, nodes, patience); !errors.Is(err, ErrBusy) || !loadGoesOn(network) {
					t.Fatalf("leased %v, after %v: %v", leased, time.Since(lost), err)
				}
			}
			time.Sleep(3 * time.Second)
			if loadGoesOn(network) {
				t.Errorf("leased %v: refused requests have prolonged the session", leased)
			}
		})
	}
}

func TestLoadFromTheConsoleKeepsItsSession(t *testing.T) {
	inLab(t, func(t *testing.T, network *transporttest.Network) {
		nodes := []wire.NID{member(t, network, "tcp", MemberConfig{})}
		s, err := Open(t.Context(), network.Client("tcp"), nodes, patience)
		must(t, err)
		defer s.Close()
		must(t, s.Serve(t.Context(), nodes, Work{}, 1))
		s.stopKeepalive()
		for range 30 {
			must(t, errorOf(s.on(nodes[0]).ask(t.Context(), srpc.Message{Service: srpc.Ping, Magic: srpc.PingMagic}, nil)))
			time.Sleep(time.Second)
		}
	})
}

func errorOf[T any](_ T, err error) error { return err }

func TestEndStaleSession(t *testing.T) {
	inLab(t, func(t *testing.T, network *transporttest.Network) {
		s, nodes := loadedPair(t, network, false)
		must(t, s.claim(t.Context(), nodes[0])) // a second reference
		s.stopKeepalive()
		other := network.Client("tcp")
		if ended, err := End(t.Context(), other, nodes[1:], patience); len(ended) != 0 || err == nil || !loadGoesOn(network) {
			t.Fatalf("a server under load: %v, %v", ended, err)
		}
		ended, err := End(t.Context(), other, nodes, patience)
		if want := (Ended{nodes[0], "lnet-bench", s.node.ID().NID}); err != nil || len(ended) != 2 || ended[0] != want || loadGoesOn(network) {
			t.Fatalf("got %v, %v", ended, err)
		}
		if ended, err := End(t.Context(), other, nodes, patience); len(ended) != 0 || err != nil {
			t.Errorf("with no session: %v, %v", ended, err)
		}
	})
}

func TestCloseStopsClientsBeforeItEndsAnySession(t *testing.T) {
	inLab(t, func(t *testing.T, network *transporttest.Network) {
		s, _ := loadedPair(t, network, true)
		var removing atomic.Bool
		defer network.Observe(func(m lndtest.Message) {
			if m.Header.Portal == srpc.FrameworkPortal && m.Header.MatchBits == uint64(srpc.RemoveSession) {
				removing.Store(true)
			} else if removing.Load() && (m.Header.Portal == srpc.TestPortal || m.Header.Length == 4096) {
				t.Errorf("load after REMOVE_SESSION: %+v", m.Header)
			}
		})()
		must(t, s.Close())
		time.Sleep(time.Second)
		if !removing.Load() {
			t.Error("no session was removed")
		}
	})
}

func TestKernelThatIsStillAtWorkKeepsItsSession(t *testing.T) {
	inLab(t, func(t *testing.T, network *transporttest.Network) {
		s, nodes := loadedPair(t, network, false)
		s.update(nodes[0], func(c *claim) { c.kernel = true })
		s.timeout = time.Second
		network.Cut(nodes[1])
		time.Sleep(time.Second)
		if err := s.Close(); !errors.Is(err, errLeftToExpire) {
			t.Errorf("got %v", err)
		}
		must(t, errorOf(s.on(nodes[0]).counters(t.Context())))
	})
}

// stall asks a member for writes, and offers no data for them.
func stall(t *testing.T, network *transporttest.Network, member wire.NID) {
	stalled := network.Client("tcp")
	var request [srpc.Size]byte
	(&srpc.Message{Service: srpc.BRW, Features: srpc.FeatureBulkLength, Operation: srpc.Write, Check: srpc.CheckNone, Length: 8}).Encode(&request)
	for range 4 {
		must(t, errorOf(stalled.Put(t.Context(), transport.Request{
			Target: wire.ProcessID{NID: member}, Portal: srpc.TestPortal, MatchBits: uint64(srpc.BRW), Data: request[:],
		})))
	}
}

func TestCloseLetsTheLastRepliesOfAKernelFinish(t *testing.T) {
	for unfinished, least := range map[bool]time.Duration{false: leastSettling, true: mostSettling} {
		inLab(t, func(t *testing.T, network *transporttest.Network) {
			nodes := []wire.NID{member(t, network, "tcp", MemberConfig{})}
			s, err := Open(t.Context(), network.Client("tcp"), nodes, patience)
			must(t, err)
			s.update(nodes[0], func(c *claim) { c.kernel = true })
			must(t, s.Serve(t.Context(), nodes, Work{}, 1))
			if unfinished {
				stall(t, network, nodes[0])
			}
			began := time.Now()
			must(t, s.Close())
			if took := time.Since(began); took < least || took > least+time.Second {
				t.Errorf("with unfinished messages %v, it took %v", unfinished, took)
			}
			if _, err := s.on(nodes[0]).counters(t.Context()); !errors.Is(err, srpc.NoSession) {
				t.Errorf("afterwards: %v", err)
			}
		})
	}
}

func TestEndWaitsForTheBulkOfAKernel(t *testing.T) {
	inLab(t, func(t *testing.T, network *transporttest.Network) {
		nodes := []wire.NID{member(t, network, "tcp", MemberConfig{})}
		s, err := Open(t.Context(), network.Client("tcp"), nodes, patience)
		must(t, err)
		defer s.Close()
		must(t, s.Serve(t.Context(), nodes, Work{}, 1))

		stall(t, network, nodes[0])
		r := s.on(nodes[0])
		if err := r.removeIfIdle(t.Context(), true); !errors.Is(err, errLeftToExpire) {
			t.Fatalf("with bulk under way: %v", err)
		}
		time.Sleep(2 * rpcTimeout)
		must(t, errorOf(r.counters(t.Context())))
		must(t, r.removeIfIdle(t.Context(), true))
		if _, err := r.counters(t.Context()); !errors.Is(err, srpc.NoSession) {
			t.Errorf("once it is idle: %v", err)
		}
	})
}
