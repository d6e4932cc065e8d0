package transport

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/wire"
)

// Among this many, PIDs drawn at random would all but surely repeat.
func TestNodesOfAProcessNeverShareAPID(t *testing.T) {
	seen := map[wire.PID]bool{}
	for range 100_000 {
		var c Config
		if err := c.complete(); err != nil || seen[c.PID] || !c.PID.IsUser() {
			t.Fatalf("node %d got PID %v: %v", len(seen), c.PID, err)
		}
		seen[c.PID] = true
	}
}

func TestIdleNodeHasNoBusyTimer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		network := lndtest.NewNetwork()
		var nodes []*Node
		for _, nid := range []string{"10.0.0.1@tcp", "10.0.0.2@tcp"} {
			n, err := New(t.Context(), Config{Listen: nodes == nil, Interfaces: []Interface{{NID: wire.MustParseNID(nid), Driver: network}}})
			if err != nil {
				t.Fatal(err)
			}
			defer n.Close()
			nodes = append(nodes, n)
		}
		if _, err := nodes[0].Attach(Buffer{Portal: 1, Options: OpPut}); err != nil {
			t.Fatal(err)
		}
		if _, err := nodes[1].Put(t.Context(), Request{Target: nodes[0].ID(), Portal: 1, Ack: true}); err != nil {
			t.Fatal(err)
		}
		time.Sleep(24 * time.Hour)
		for _, n := range nodes {
			n.controlMu.Lock()
			if n.clock.ticks > 10 {
				t.Errorf("%v woke %d times in an idle day", n.config.PID, n.clock.ticks)
			}
			n.controlMu.Unlock()
		}
	})
}
