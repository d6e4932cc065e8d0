package transport_test

import (
	"testing"

	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/wire"
)

// A kernel trusts what comes to its portal 0, so a router must not pass on what would harm it.
func TestRouterForwardsNothingThatHarmsAKernel(t *testing.T) {
	ping := wire.Header{Type: wire.Get, MatchBits: wire.PingMatchBits, Length: 128}
	push := wire.Header{Type: wire.Put, MatchBits: wire.PingMatchBits, Handle: wire.NoHandle()}
	changed := func(h wire.Header, change func(*wire.Header)) wire.Header { change(&h); return h }
	info := infoOf(at("66"))
	for name, test := range map[string]struct {
		header    wire.Header
		payload   []byte
		forwarded int64
	}{
		"a ping":                {ping, nil, 1},
		"a push":                {push, info, 1},
		"a ping with an offset": {changed(ping, func(h *wire.Header) { h.Offset = 1 << 20 }), nil, 0},
		"a push with an offset": {changed(push, func(h *wire.Header) { h.Offset = 1 << 20 }), info, 0},
		"a push of other bits":  {changed(push, func(h *wire.Header) { h.MatchBits = 7 }), info, 0},
		"an empty push":         {push, nil, 0},
		"a cut-off push":        {push, info[:len(info)-8], 0},
		"a far-side source":     {changed(push, func(h *wire.Header) { h.Src = at("12@tcp1") }), info, 0},
	} {
		t.Run(name, func(t *testing.T) {
			scenario(t, func(c *cluster) {
				router, stranger := c.node("9 9@tcp1", asRouter), c.puppet("66", nil)
				c.puppet("11@tcp1", infoOf(at("11@tcp1")))
				forwarded := c.count(func(m lndtest.Message) bool { return m.To.NID == at("11@tcp1") })
				h := test.header
				if h.Dst = at("11@tcp1"); !h.Src.IsValid() {
					h.Src = at("66")
				}
				stranger.send(router.ID(), h, test.payload)
				c.pass(0)
				expect(c, "forwarded", forwarded.Load(), test.forwarded)
				expect(c, "dropped", int64(router.Stats().Dropped.Messages()), 1-test.forwarded)
				router.isAtRest()
			})
		})
	}
}

// A kernel pushes nothing to a peer whose discovery is off.
func TestPeerWithoutDiscoveryGetsNoListOfOurNIDs(t *testing.T) {
	scenario(t, func(c *cluster) {
		c.puppet("11", infoWith(wire.FeatureMultiRail|wire.FeatureRoutingDisabled, allAt("11 12")...))
		pushes := c.count(isPush)
		a := c.node("1 2")
		a.burst("11", 2)
		c.must(a.AddInterface(c.t.Context(), a.spec(at("3"))))
		c.pass(0)
		expect(c, "pushes", pushes.Load(), 0)
	})
}
