package transport_test

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/ratelog"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/lnd/fault"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

func limited(limits transport.Limits) tweak {
	return func(c *transport.Config) { c.Limits = limits }
}

type sharedLog struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (l *sharedLog) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *sharedLog) attach(c *transport.Config) { c.Logger = slog.New(slog.NewTextHandler(l, nil)) }

func (l *sharedLog) count(text string) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return strings.Count(l.text.String(), text)
}

func TestFullPeerTableRefusesStrangersAndServesItsPeers(t *testing.T) {
	scenario(t, func(c *cluster) {
		var log sharedLog
		server := c.node("1", limited(transport.Limits{Peers: 2}), log.attach)
		known := []*member{c.node("2"), c.node("3")}
		for _, m := range known {
			m.burst("1", 1)
		}
		const strangers = 3 * ratelog.Burst
		for i := range strangers {
			c.within(time.Second, func() { c.wantError(c.node(fmt.Sprint(10 + i)).put("1")) })
		}
		c.within(time.Second, func() { c.wantError(server.put("10"), lnd.ErrLimit) })
		for _, m := range known {
			m.burst("1", 1)
		}
		s := server.Stats()
		expect(c, "peers", s.Peers, 2)
		expect(c, "every refusal is counted", s.Refused.Peers > strangers, true)
		expect(c, "lines logged", log.count("the peer table is full"), ratelog.Burst)
	})
}

func TestOnlyIdleLearnedPeersExpire(t *testing.T) {
	scenario(t, func(c *cluster) {
		c.node("9 9@tcp1", asRouter)
		server := c.node("1", limited(transport.Limits{Peers: 4, PeerExpiry: time.Minute}), staticPeer("4"), routed("tcp1", "9"))
		busy, idle, newcomer := c.node("2"), c.node("3"), c.node("5")
		idle.burst("1", 1)
		for range 10 {
			busy.burst("1", 1)
			c.pass(10 * time.Second)
		}
		expect(c, "peers", server.peerList(), "2 *, 4 *, 9 9@tcp1 *")
		expect(c, "expired", server.Stats().PeersExpired, 1)
		newcomer.burst("1", 1)
	})
}

// A GET is answered whatever its handle, so the handle for "no ACK" spares it nothing.
func TestGetsWithNoHandleCountAsResponses(t *testing.T) {
	scenario(t, func(c *cluster) {
		server, greedy := c.node("1", limited(transport.Limits{Responses: 32})), c.puppet("2", nil)
		c.must(server.faults.Add(fault.Rule{Kind: fault.Delay, Types: []wire.MsgType{wire.Reply}, Rate: 1, Latency: time.Second}))
		ping := wire.Header{Type: wire.Get, Src: at("2"), Dst: at("1"), MatchBits: wire.PingMatchBits, Handle: wire.NoHandle(), Length: 100}
		for range 32/4 + 3 {
			greedy.send(server.ID(), ping, nil)
		}
		c.pass(100 * time.Millisecond)
		expect(c, "refusals", server.Stats().Refused.Responses, 3)
	})
}

func TestResponseThatCannotBeSentIsLogged(t *testing.T) {
	scenario(t, func(c *cluster) {
		var log sharedLog
		server, client := c.node("1", log.attach), c.node("2")
		client.burst("1", 1)
		c.must(server.faults.Add(fault.Rule{Types: []wire.MsgType{wire.Ack}, Rate: 1, Statuses: []lnd.Status{lnd.RemoteError}}))
		c.wantError(client.put("1", givenUpAfter(time.Second)), transport.ErrTimeout)
		expect(c, "the log names the peer", log.count(`dropped a response that could not be sent" type=ACK to=12345-10.0.0.2@tcp`) > 0, true)
	})
}

func TestOnePeerCannotUseUpTheResponses(t *testing.T) {
	scenario(t, func(c *cluster) {
		server := c.node("1", limited(transport.Limits{Responses: 32}))
		greedy, other := c.node("2"), c.node("3")
		greedy.burst("1", 1)
		c.pass(0)
		c.must(server.faults.Add(fault.Rule{Kind: fault.Delay, Dest: wire.MustParsePattern("10.0.0.2@tcp"), Types: []wire.MsgType{wire.Ack}, Rate: 1, Latency: time.Second}))
		wait := greedy.flood("1", 32/4+3, givenUpAfter(10*time.Second))
		c.pass(0)
		other.burst("1", 4) // its discovery may still hold two of its own share
		expect(c, "failures", len(wait()), 3)
		expect(c, "refusals", server.Stats().Refused.Responses, 3)
		expect(c, "PUTs taken", len(server.deliveries()), 1+32/4+4)
	})
}

func TestRouterGivesUpOnWhatFindsNoBuffer(t *testing.T) {
	scenario(t, func(c *cluster) {
		router := c.node("9 9@tcp1", smallRouter, func(c *transport.Config) { c.TransactionTimeout = time.Second })
		c.node("11@tcp1")
		a := c.node("1", routed("tcp1", "9"))
		a.burst("11@tcp1", 1)
		c.Pause(at("11@tcp1"))
		wait := a.flood("11@tcp1", 8, bulk, givenUpAfter(10*time.Second))
		c.pass(2 * time.Second)
		c.Resume(at("11@tcp1"))
		failures := wait()
		expect(c, "refusals", int(router.Stats().Refused.RouterBuffers), len(failures))
		c.wantError(errors.Join(failures...), transport.ErrTimeout)
	})
}
