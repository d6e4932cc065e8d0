package peers

import (
	"fmt"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport/internal/wheel"
)

func (h *fakeHost) fail(p *Remote) {
	h.Failed(h.Selector.PathTo(h.Rails()[0].Cell, p.Cell), &lnd.Result{Status: lnd.ConnectError}, false)
}

func TestProbesBackOffAndEndWithFullHealth(t *testing.T) {
	h := newHost(t, "0.1", nil)
	p := h.discovered("0.11")
	h.fail(p)
	for gap := firstProbeAfter; gap < 4*longestProbeGap; gap *= 2 {
		most := min(gap, longestProbeGap)
		if took := h.untilPing(); took < most*3/4 || took > most+wheel.Tick {
			t.Fatalf("a probe came after %v, want about %v", took, most)
		}
		h.takePing().end(Answer{}, errTimeout)
	}
	equal(t, "health after failed probes", p.Cell.Health(), 900)

	h.untilPing()
	h.Heard(h.Rails()[0], p)
	h.takePing().end(answerOf(kernelFeatures, "0.11"), nil)
	h.pass(time.Minute)
	equal(t, "pings and watches at full health", len(h.pings)+len(p.watches()), 0)
}

func TestProbesAreBoundedInNumberAndRate(t *testing.T) {
	h := newHost(t, "0.1", nil)
	const peers = 4 * MaxProbes
	for i := range peers {
		h.fail(h.discovered(fmt.Sprintf("%d.%d", 1+i/256, i%256)))
	}
	h.untilPing()
	equal(t, "probes of the first tick", len(h.pings), probesPerTick)
	h.pass(time.Second)
	if under := len(h.pings); under > MaxProbes || under < MaxProbes/2 {
		t.Fatalf("%d probes are under way, want up to %d", under, MaxProbes)
	}

	probed := map[Request]bool{}
	for range 10 {
		for _, ping := range h.takePings() {
			probed[Request{Target: ping.Target}] = true
			ping.end(Answer{}, errTimeout)
		}
		h.pass(time.Second)
	}
	equal(t, "peers that have had a turn", len(probed), peers)
}
