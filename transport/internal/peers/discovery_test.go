package peers

import (
	"errors"
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

func TestWhatDiscoveryPushes(t *testing.T) {
	const nothing, oneNID, everyNID = "", "1 NIDs, discovery false", "2 NIDs, discovery true"
	for name, test := range map[string]struct {
		change   func(*Config)
		features wire.Features
		native   bool
		shared   bool
		want     string
	}{
		"full node to a kernel":               {features: kernelFeatures, want: everyNID},
		"full node to 2.10":                   {want: nothing},
		"full node to a peer that has it off": {features: wire.FeatureMultiRail, want: nothing},
		"client to a kernel":                  {change: asClient, features: kernelFeatures, want: oneNID},
		"client to 2.10":                      {change: asClient, want: nothing},
		"client beside another LNet":          {change: asClient, features: kernelFeatures, shared: true, want: nothing},
		"client to one of ours":               {change: asClient, features: kernelFeatures, native: true, want: everyNID},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHost(t, "0.1 0.2", test.change)
			p, from := h.peer("0.11"), h.Rails()[0]
			from.Info.Shared = test.shared
			h.Discover(p, from, 0, nil)
			answer := answerOf(test.features, "0.11")
			answer.Native = test.native
			h.takePing().end(answer, nil)
			got := nothing
			for _, push := range h.pushes {
				got += fmt.Sprintf("%d NIDs, discovery %v", len(push.info.NIs), push.info.Features&wire.FeatureDiscovery != 0)
			}
			equal(t, "push", got, test.want)
			h.acknowledgePushes()
			equal(t, "messages may go", h.Introduced(p, from, h.now), true)
		})
	}
}

func TestStatesOfAPeer(t *testing.T) {
	h := newHost(t, "0.1", nil)
	r, stranger := h.Rails()[0], h.peer("0.12")
	h.Discover(stranger, nil, 0, nil)
	h.takePing().end(Answer{}, errTimeout)
	equal(t, "after a failed discovery", stranger.State(), Undiscovered)

	p := h.discovered("0.11")
	for name, unsettle := range map[string]func(){
		"a lost connection": func() { h.Lost(r, p, &lnd.Result{Status: lnd.RemoteDropped}) },
		"an idle minute":    func() { h.pass(refreshAfter + time.Second) },
	} {
		equal(t, "before "+name, p.State(), Discovered)
		unsettle()
		wait, refresh := h.Introduce(p, r)
		equal(t, "wait and refresh after "+name, [2]bool{wait, refresh}, [2]bool{false, true})
		h.Refresh(p, r)
		h.Refresh(p, r)
		h.takePing().end(answerOf(kernelFeatures, "0.11"), nil)
		h.acknowledgePushes()
	}
}

func TestChangesArePushedOneAtATime(t *testing.T) {
	h := newHost(t, "0.1", nil)
	h.discovered("0.11")
	for _, short := range []string{"0.2", "0.3", "0.4"} {
		h.addRail(short)
	}
	equal(t, "pushes under way", len(h.pushes), 1)
	first := h.pushes[0].info
	h.acknowledgePushes()
	equal(t, "pushes under way", len(h.pushes), 1)
	equal(t, "NIDs of the second", len(h.pushes[0].info.NIs), 4)
	equal(t, "its sequence number is higher", h.pushes[0].info.Sequence > first.Sequence, true)
	h.acknowledgePushes()
	equal(t, "announcing", h.Announcing(), false)
}

func TestOneAddressCannotFillThePeerTable(t *testing.T) {
	h := newHost(t, "0.1", func(c *Config) { c.MaxPeers = 64 })
	caller := func(short string) (*Remote, error) {
		return h.RememberCaller(wire.ProcessID{NID: nid(short), PID: wire.LustrePID}, netip.Addr{})
	}
	liar, err := caller("0.66")
	for i := 0; err == nil; i++ {
		_, err = h.Remember(wire.ProcessID{NID: nid(fmt.Sprint("1.", i)), PID: wire.LustrePID}, liar.Address)
	}
	equal(t, "refused for a limit", errors.Is(err, lnd.ErrLimit), true)
	_, err = caller("0.11")
	h.must(err)

	h.pass(16 * time.Minute)
	equal(t, "peers, addresses and units left after expiry", [3]int{h.Selector.Len(), len(h.addresses), int(h.peerPool.Out())}, [3]int{})
}
