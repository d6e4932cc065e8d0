package transport_test

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/lnd/fault"
	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

var simulations = flag.Int("simulations", 6, "how many seeds TestSimulation runs")

// A simulation is eleven nodes under random traffic and random faults:
//
//	1, 2, 3 (two or three rails) ==tcp, tcp1== routers 8, 9 ==o2ib== 6, 7 (two rails)
//	4 (discovery off), 5 (one rail) --tcp-'
//	10, 11 (clients, two rails) ==tcp, tcp1='
//
// The seed fixes what is done and when. The order of what happens at one instant
// is the scheduler's.
type simulation struct {
	*cluster
	random  *rand.Rand
	nodes   []*simNode
	retired []*member
	ops     []*simOp
	undo    map[int][]func() // by step
	flaky   atomic.Bool
}

type simNode struct {
	*member
	nids   string
	tweaks []tweak
	client bool
	busy   bool // an interface is out
}

type simOp struct {
	transport.Op
	put   bool
	ended atomic.Int32
	to    *simNode
}

func TestSimulation(t *testing.T) {
	for seed := range uint64(*simulations) {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			scenario(t, func(c *cluster) { newSimulation(c, seed).run() })
		})
	}
}

func newSimulation(c *cluster, seed uint64) *simulation {
	s := &simulation{cluster: c, random: rand.New(rand.NewPCG(seed, 0)), undo: map[int][]func(){}}
	c.shards = []int{64, 3, 1}[seed%3] // one for each address, some shared, and one for all
	near, far := routed("o2ib", "8 9"), routed("tcp", "8@o2ib 9@o2ib")
	add := func(nids string, client bool, tweaks ...tweak) {
		credits, repin := 1+s.random.IntN(8), s.random.IntN(2) == 0
		tweaks = append(tweaks, func(c *transport.Config) {
			c.Listen, c.Repin, c.LNDTimeout, c.TransactionTimeout = !client, repin, 3*time.Second, 10*time.Second
			c.RouterCheckInterval, c.RouterPingTimeout = 10*time.Second, 5*time.Second
			for i := range c.Interfaces {
				c.Interfaces[i].PeerCredits, c.Interfaces[i].Credits = credits, 2*credits
			}
		})
		s.nodes = append(s.nodes, &simNode{member: c.node(nids, tweaks...), nids: nids, tweaks: tweaks, client: client})
	}
	add("8 8@tcp1 8@o2ib", false, smallRouter)
	add("9 9@o2ib 109@o2ib", false, smallRouter)
	add("1 101 1@tcp1", false, near)
	add("2 2@tcp1", false, near, staticPeer("1 101 1@tcp1"))
	add("3 103", false, near)
	add("4 104", false, near, noDiscovery)
	add("5", false, near)
	add("6@o2ib 106@o2ib", false, far, routed("tcp1", "8@o2ib"))
	add("7@o2ib 107@o2ib", false, far, routed("tcp1", "8@o2ib"))
	add("10 110", true, near)
	add("11 11@tcp1", true, near)

	var mu sync.Mutex
	dice, statuses := rand.New(rand.NewPCG(seed, 1)), append(fault.HealthStatuses(), append(dialStatuses, lnd.Unexpected)...)
	c.Intercept(func(lndtest.Message) (action lndtest.Action) {
		mu.Lock()
		defer mu.Unlock()
		switch roll := dice.IntN(20); {
		case !s.flaky.Load():
		case roll == 0:
			action.Drop = true
		case roll == 1:
			action.Delay = time.Duration(dice.IntN(400)) * time.Millisecond
		case roll <= 4:
			action.Fail = lnd.Result{Status: statuses[dice.IntN(len(statuses))], MayHaveArrived: roll == 4}
		}
		return action
	})
	return s
}

func (s *simulation) run() {
	const steps = 300
	for step := 0; step < steps || len(s.undo) > 0; step++ {
		for _, undo := range s.undo[step] {
			undo()
		}
		delete(s.undo, step)
		if step < steps {
			for range s.random.IntN(8) {
				s.startOp()
			}
			if s.random.IntN(5) == 0 {
				end := step + 1 + s.random.IntN(60)
				s.undo[end] = append(s.undo[end], s.injectFault())
			}
		}
		if pause := s.random.IntN(150) - 50; pause > 0 {
			time.Sleep(time.Duration(pause) * time.Millisecond)
		}
	}
	s.pass(time.Minute)
	s.checkOps()
	s.checkRecovery()
}

func (s *simulation) anyNode() *simNode { return s.nodes[s.random.IntN(len(s.nodes))] }

func (s *simulation) anyNID(n *simNode) wire.NID {
	nids := allAt(n.nids)
	return nids[s.random.IntN(len(nids))]
}

func (s *simulation) startOp() {
	one := func(in int) bool { return s.random.IntN(in) == 0 }
	from, to := s.anyNode(), s.anyNode()
	op := &simOp{put: !one(3), to: to}
	op.Request = from.request(shortNID(s.anyNID(to)))
	op.Target.PID, op.Ack, op.Repeatable, op.Exact = to.ID().PID, !one(4), one(2), one(2)
	op.NoResend, op.OnlyTarget = one(20), one(20)
	if one(10) {
		op.Source = s.anyNID(from)
	}
	if one(10) {
		op.Timeout = 300 * time.Millisecond
	}
	op.Done = func(*transport.Op) { op.ended.Add(1) }
	size, start := []int{0, 100, 100, 5000, 5000, 140 << 10}[s.random.IntN(6)], from.StartPut
	if op.Data = offered[:size]; !op.put {
		op.Data, start = make([]byte, size), from.StartGet
	}
	cancel := one(30)
	if start(&op.Op) != nil {
		return
	}
	s.ops = append(s.ops, op)
	if cancel {
		from.Cancel(&op.Op)
	}
}

// injectFault breaks something, and returns what mends it.
func (s *simulation) injectFault() (undo func()) {
	n := s.anyNode()
	nid, other := s.anyNID(n), s.anyNID(s.anyNode())
	switch s.random.IntN(13) {
	case 0, 1:
		s.Cut(nid)
		return func() { s.Heal(nid) }
	case 2:
		s.CutPair(nid, other)
		return func() { s.HealPair(nid, other) }
	case 3:
		s.SetLink(nid, false)
		return func() { s.SetLink(nid, true) }
	case 4:
		s.Reset(nid, wire.AnyNID())
		s.FailDials(nid, dialStatuses[s.random.IntN(len(dialStatuses))])
		return func() { s.FailDials(nid, lnd.OK) }
	case 5:
		s.Pause(nid)
		return func() { s.Resume(nid) }
	case 6:
		s.SetDelay(nid, 70*time.Millisecond)
		return func() { s.SetDelay(nid, 0) }
	case 7:
		s.flaky.Store(true)
		return func() { s.flaky.Store(false) }
	case 8: // these fail if the node does not know the NID
		_ = n.SetHealth(other, 100*s.random.IntN(10))
		_ = n.SetHealth(nid, 100*s.random.IntN(10))
	case 9:
		_ = n.RemovePeer(other)
	case 10:
		if n.busy || !strings.Contains(n.nids, " ") {
			break
		}
		n.busy = true
		s.must(n.RemoveInterface(s.t.Context(), nid))
		return func() {
			n.busy = false
			s.must(n.AddInterface(s.t.Context(), n.spec(nid)))
		}
	case 11:
		if !n.busy {
			s.must(n.Close())
			s.retired = append(s.retired, n.member)
			n.member = s.node(n.nids, n.tweaks...)
		}
	case 12:
		router := s.nodes[s.random.IntN(2)]
		s.must(router.SetForwarding(false))
		return func() { s.must(router.SetForwarding(true)) }
	}
	return func() {}
}

func (s *simulation) checkOps() {
	deliveries := map[uint64]int{}
	for _, n := range s.nodes {
		s.retired = append(s.retired, n.member)
		n.isAtRest()
	}
	for _, m := range s.retired {
		for id, times := range m.deliveries() {
			deliveries[id] += times
		}
	}
	succeeded := 0
	for _, op := range s.ops {
		var wrong string
		switch ended, times := op.ended.Load(), deliveries[op.HdrData]; {
		case ended != 1:
			wrong = fmt.Sprintf("ended %d times", ended)
		case times > 1 && !op.Repeatable:
			wrong = fmt.Sprintf("arrived %d times", times)
		case op.Err == nil && op.put && op.Ack && times == 0:
			wrong = "was acknowledged, but never arrived"
		case op.Err == nil && !op.put && (op.Length != len(op.Data) || !bytes.Equal(op.Data, offered[:op.Length])):
			wrong = "fetched the wrong bytes"
		case op.Err != nil && times > 0 && !errors.Is(op.Err, transport.ErrMayHaveArrived):
			wrong = "arrived, but its error says that it cannot have"
		case op.Err == nil:
			succeeded++
		}
		if wrong != "" {
			s.t.Errorf("operation %d to %v (PUT %v, error %v) %s", op.HdrData, op.Target, op.put, op.Err, wrong)
		}
	}
	if s.t.Logf("%d of %d succeeded", succeeded, len(s.ops)); succeeded < len(s.ops)/4 {
		s.t.Error("too few succeeded for the run to mean much")
	}
}

// checkRecovery requires that, the faults being over, every node reaches every
// other and nothing is left in doubt.
func (s *simulation) checkRecovery() {
	for round := range 2 {
		for _, from := range s.nodes {
			for _, to := range s.nodes {
				if to.client {
					continue
				}
				// The first round lets connections that a cut hid the end of show it.
				if err := from.put(strings.Fields(to.nids)[0], repeatable); err != nil && round > 0 {
					s.t.Errorf("from %s: %v", from.nids, err)
				}
			}
		}
		s.pass(15 * time.Second)
	}
	for _, n := range s.nodes {
		n.isAtRest()
		for _, local := range n.Interfaces() {
			if !local.Up || local.Health != 1000 {
				s.t.Errorf("local %v: up %v, health %d", local.NID, local.Up, local.Health)
			}
		}
		for _, route := range n.Routes() {
			if route.Down != nil {
				s.t.Errorf("at %s, the route through %v is down: %v", n.nids, route.Gateway, route.Down)
			}
		}
		for _, peer := range n.Peers() {
			for _, ni := range peer.NIs {
				// Only a peer NI that can be dialled, of a peer that has spoken, is probed. A
				// node knows a NID of its own as a peer's if it sent there while that NI was out.
				probed := !peer.ID.PID.IsUser() && peer.Discovered && ni.Received.Messages() > 0 && !slices.Contains(n.NIDs(), ni.NID)
				if probed && (!ni.Up || ni.Health != 1000 || len(ni.SilentFrom) > 0) {
					s.t.Errorf("at %s, peer NI %v: up %v, health %d, silent from %v", n.nids, ni.NID, ni.Up, ni.Health, ni.SilentFrom)
				}
			}
		}
	}
}
