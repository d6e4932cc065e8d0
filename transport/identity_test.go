package transport_test

import (
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/lnd/fault"
	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

const privatePortal = testPortal + 1

// acceptOnly posts a buffer for one sender's PUTs to privatePortal.
func (m *member) acceptOnly(sender string) {
	_, err := m.Attach(transport.Buffer{Portal: privatePortal, From: wire.ProcessID{NID: at(sender)}, Options: transport.OpPut})
	m.c.must(err)
}

func private(r *transport.Request) { r.Portal, r.Timeout = privatePortal, time.Second }

func TestRemovedNIDGoesOnNamingItsPeer(t *testing.T) {
	for name, test := range map[string]struct {
		net, removed string
		tweak        tweak
	}{
		"primary":     {"", "11", func(*transport.Config) {}},
		"first known": {"", "12", func(*transport.Config) {}},
		"static":      {"", "11", staticPeer("11 12")},
		"routed":      {"@tcp1", "11", routed("tcp1", "9")},
	} {
		t.Run(name, func(t *testing.T) {
			scenario(t, func(c *cluster) {
				c.node("9 9@tcp1", asRouter)
				primary, removed := "11"+test.net, test.removed+test.net
				b := c.node(primary + " 12" + test.net)
				if test.net != "" {
					c.must(b.AddRoute(routesTo("tcp", "9@tcp1")[0]))
				}
				a := c.node("1", test.tweak)
				a.burst(removed, 2)
				a.acceptOnly(removed)
				c.must(b.RemoveInterface(c.t.Context(), at(removed)))

				sent := c.count(func(m lndtest.Message) bool { return m.Header.Dst == at(removed) })
				c.pass(2 * time.Minute)
				a.burst(removed, 4)
				b.burst("1", 4, private)
				expect(c, "messages to the removed NID", sent.Load(), 0)
				expect(c, "it is up", a.peerNI(removed).Up, false)

				c.must(b.AddInterface(c.t.Context(), b.spec(at(removed))))
				c.pass(time.Second)
				expect(c, "it is up", a.peerNI(removed).Up, true)
				expect(c, "primary", a.PrimaryNID(at("12"+test.net)), at(primary))
			})
		})
	}
}

func TestPeerThatABufferNamesDoesNotExpire(t *testing.T) {
	scenario(t, func(c *cluster) {
		a, b := c.node("1 2@tcp1", staticPeer("11 12@tcp1")), c.node("11 12@tcp1")
		b.acceptOnly("1")
		a.burst("11", 2, private)
		c.pass(time.Hour)
		expect(c, "peers", b.peerList(), "1 2@tcp1 *")
		a.burst("11", 1, private, leavingFrom("2@tcp1"))
	})
}

func TestDiscoveryAddsToAnAddedPeer(t *testing.T) {
	scenario(t, func(c *cluster) {
		server, client := c.node("11 12@tcp1"), c.node("1 2@tcp1")
		c.must(client.AddPeer(transport.StaticPeer{NIDs: allAt("11")}))
		client.burst("11", 1)
		client.acceptOnly("11")
		server.burst("1", 10, private)
		c.must(client.AddPeer(transport.StaticPeer{NIDs: allAt("12@tcp1")})) // a second mount
		expect(c, "peers", client.peerList(), "11 12@tcp1 *")
	})
	scenario(t, func(c *cluster) {
		c.node("11 12 13", noDiscovery)
		client := c.node("1")
		c.must(client.AddPeer(transport.StaticPeer{NIDs: allAt("12 11")}))
		client.uses("11", "1>11 1>12")
		c.pass(time.Hour)
		expect(c, "peers", client.peerList(), "12 11 *")
	})
}

// The reply to a discovery's ping can be stuck behind the handler that waits for the answer to leave.
func TestAnswerDoesNotWaitForDiscovery(t *testing.T) {
	scenario(t, func(c *cluster) {
		server, client := c.node("11"), c.puppet("1", infoOf(allAt("1 2")...))
		c.must(server.faults.Add(fault.Rule{Kind: fault.Delay, Portals: []uint32{wire.PingPortal}, Rate: 1, Latency: 10 * time.Second}))
		requests := make(chan transport.Request, 1)
		_, err := server.Attach(transport.Buffer{Portal: privatePortal, Options: transport.OpPut, Threshold: 1,
			Handler: func(e *transport.Event) { requests <- e.Back() }})
		c.must(err)
		client.send(server.ID(), wire.Header{Type: wire.Put, Src: at("1"), Dst: at("11"), Portal: privatePortal, Handle: wire.NoHandle()}, nil)
		answer := <-requests
		answer.Portal, answer.Ack = testPortal, true
		c.within(time.Second, func() {
			_, err := server.Put(c.t.Context(), answer)
			c.must(err)
		})
		c.pass(time.Minute)
		expect(c, "peers", server.peerList(), "1 2 *")
	})
}
