package fault_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/lnd/fault"
	"github.com/lnetgo/lnetgo/lnd/internal/lndrig"
	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/wire"
)

func TestConformance(t *testing.T) {
	nids, err := wire.MustParseNIDList("10.0.0.[1-3]@o2ib").Expand(3)
	if err != nil {
		t.Fatal(err)
	}
	for name, rules := range map[string][]fault.Rule{
		"no rules": nil,
		"delays":   {{Kind: fault.Delay, Rate: 3, Latency: 100 * time.Microsecond}},
	} {
		t.Run(name, func(t *testing.T) {
			lndtest.Run(t, lndtest.Backend{
				SurvivesGoexit: true,
				NIDs:           nids, SharesNIDs: true, Allocates: rules != nil,
				NewDriver: func(t *testing.T) lnd.Driver { return setOf(t, rules...).Wrap(lndtest.NewNetwork()) },
			})
		})
	}
}

func setOf(t *testing.T, rules ...fault.Rule) *fault.Set {
	set := new(fault.Set)
	set.Seed(1)
	for _, r := range rules {
		if err := set.Add(r); err != nil {
			t.Fatal(err)
		}
	}
	return set
}

// pair opens 10.0.0.1 under the rules, and 10.0.0.2 free of them.
func pair(t *testing.T, rules ...fault.Rule) (set *fault.Set, ruled, free *lndrig.End) {
	set, network := setOf(t, rules...), lndtest.NewNetwork()
	return set, lndrig.Open(t, set.Wrap(network), "10.0.0.1@o2ib"), lndrig.Open(t, network, "10.0.0.2@o2ib")
}

func TestPlainDropActsOnReceive(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		set, ruled, free := pair(t, fault.Rule{Rate: 1})
		ruled.Put(free, 1)
		ruled.Expect("1 ok")
		free.Expect("got 1")
		free.Put(ruled, 2)
		free.Expect("2 ok")
		ruled.Expect()
		if got, want := set.List()[0].Stats, (fault.Stats{Matched: 1, Hit: 1, Put: 1}); got != want {
			t.Errorf("stats are %+v, want %+v", got, want)
		}
		set.Reset(fault.Delay)
		if set.List()[0].Stats.Hit != 1 {
			t.Error("resetting the delay rules reset a drop rule")
		}
		set.Reset(fault.Drop)
		if got := set.List()[0].Stats; got != (fault.Stats{}) {
			t.Errorf("stats after Reset are %+v", got)
		}
		if n := set.Remove(nil); n != 1 {
			t.Errorf("removed %d rules", n)
		}
		free.Put(ruled, 3)
		ruled.Expect("got 3")
	})
}

func TestForcedStatusActsOnSend(t *testing.T) {
	for status, want := range map[lnd.Status]string{
		lnd.LocalTimeout: "1 local_timeout", lnd.Rejected: "1 connection_rejected", lnd.RemoteDropped: "1 remote_dropped",
		lnd.RemoteTimeout: "1 remote_timeout?", lnd.NetworkTimeout: "1 network_timeout?",
	} {
		synctest.Test(t, func(t *testing.T) {
			_, ruled, free := pair(t, fault.Rule{Rate: 1, Statuses: []lnd.Status{status}})
			ruled.Put(free, 1)
			ruled.Expect(want)
			if err := ruled.Last().Err; !errors.Is(err, fault.ErrInjected) {
				t.Errorf("the cause is %v", err)
			}
			free.Expect()
			free.Put(ruled, 2)
			ruled.Expect("got 2")
		})
	}
}

func TestDropAllActsBothWays(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, ruled, free := pair(t, fault.Rule{All: true})
		for range 200 {
			ruled.Put(free, 1)
		}
		if seen := slices.Compact(slices.Sorted(slices.Values(ruled.Take()))); len(seen) != len(fault.HealthStatuses()) {
			t.Errorf("the sends ended in %q", seen)
		}
		free.Put(ruled, 2)
		free.Expect("2 ok")
		ruled.Expect()
	})
}

func TestMatching(t *testing.T) {
	pattern := wire.MustParsePattern
	for _, c := range []struct {
		rule fault.Rule
		want string // which are dropped of a PUT to portal 0, a PUT to 7, a GET to 7 and an ACK
	}{
		{fault.Rule{}, "xxxx"},
		{fault.Rule{Source: pattern("10.0.0.2@o2ib"), Dest: pattern("o2ib"), Local: pattern("10.0.0.[1,5]@o2ib*")}, "xxxx"},
		{fault.Rule{Source: pattern("10.0.0.1@o2ib")}, "...."},
		{fault.Rule{Dest: pattern("*@tcp")}, "...."},
		{fault.Rule{Local: pattern("10.0.0.2@o2ib")}, "...."},
		{fault.Rule{Portals: []uint32{0}}, "x..."},
		{fault.Rule{Portals: []uint32{7}, Types: []wire.MsgType{wire.Get, wire.Ack}}, "..x."},
		{fault.Rule{Types: []wire.MsgType{wire.Ack, wire.Put}}, "xx.x"},
	} {
		synctest.Test(t, func(t *testing.T) {
			c.rule.Rate = 1
			_, ruled, free := pair(t, c.rule)
			got := ""
			for k, kind := range []wire.MsgType{wire.Put, wire.Put, wire.Get, wire.Ack} {
				tx := free.Tx(ruled.ID, kind, 1, 0)
				tx.Header.Portal = []uint32{0, 7, 7, 0}[k]
				free.Send(tx)
				got += []string{"x", "."}[len(ruled.Take())]
			}
			if got != c.want {
				t.Errorf("%+v: got %s, want %s", c.rule, got, c.want)
			}
		})
	}
}

// hits sends count messages, gap apart, and marks those that the rule drops.
func hits(t *testing.T, rule fault.Rule, count int, gap time.Duration) (marks string) {
	synctest.Test(t, func(t *testing.T) {
		_, ruled, free := pair(t, rule)
		for range count {
			free.Put(ruled, 1)
			marks += []string{"x", "."}[len(ruled.Take())]
			time.Sleep(gap)
		}
	})
	return marks
}

func TestSchedules(t *testing.T) {
	marks := hits(t, fault.Rule{Rate: 5}, 200, 0)
	runs := map[string]bool{}
	for run := range slices.Chunk([]byte(marks), 5) {
		if runs[string(run)] = true; strings.Count(string(run), "x") != 1 {
			t.Fatalf("a rate of 5 hit %s", marks)
		}
	}
	if len(runs) != 5 {
		t.Errorf("a rate of 5 does not hit every place in a run: %s", marks)
	}
	if again := hits(t, fault.Rule{Rate: 5}, 200, 0); again != marks {
		t.Errorf("one seed gave\n%s and\n%s", marks, again)
	}
	if marks := hits(t, fault.Rule{Rate: 2}, 2, 0); marks != "x." {
		t.Errorf("a rate of 2 began with %s", marks)
	}
	if n := strings.Count(hits(t, fault.Rule{Interval: 10 * time.Second}, 1000, 100*time.Millisecond), "x"); n < 9 || n > 10 {
		t.Errorf("an interval of 10 s hit %d messages in 100 s", n)
	}
	if n := strings.Count(hits(t, fault.Rule{Random: true}, 400, 0), "x"); n < 160 || n > 240 {
		t.Errorf("even odds hit %d messages of 400", n)
	}
}

func TestDelay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		set, ruled, free := pair(t, fault.Rule{Kind: fault.Delay, Rate: 1, Latency: 3 * time.Second})
		for id := range uint64(3) {
			ruled.Put(free, id)
		}
		time.Sleep(3*time.Second - 1)
		ruled.Expect()
		time.Sleep(time.Nanosecond)
		ruled.Expect("0 ok", "1 ok", "2 ok")
		free.Expect("got 0", "got 1", "got 2")

		free.Put(ruled, 4)
		time.Sleep(3*time.Second - 1)
		ruled.Expect()
		time.Sleep(time.Nanosecond)
		ruled.Expect("got 4")

		ruled.Put(free, 5)
		ruled.Put(free, 6)
		ruled.Abort(free.ID, 6)
		ruled.Expect("6 canceled")
		if n := set.Remove(func(r fault.Rule) bool { return r.Kind == fault.Drop }); n != 0 {
			t.Errorf("removed %d drop rules", n)
		}
		ruled.Expect()
		set.Remove(func(r fault.Rule) bool { return r.Kind == fault.Delay })
		ruled.Expect("5 ok")
	})
}

func TestDelayedMessagesEndWithTheirPathOrNI(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, ruled, free := pair(t, fault.Rule{Kind: fault.Delay, Rate: 1, Latency: time.Hour})
		ruled.Put(free, 1)
		ruled.Disconnect(free.ID)
		ruled.Expect("1 local_timeout")
		ruled.Put(free, 2)
		free.Put(ruled, 3)
		free.Expect("3 ok")
		if err := ruled.Close(); err != nil {
			t.Fatal(err)
		}
		ruled.Expect("2 canceled")
	})
}

func TestDirectReply(t *testing.T) {
	replies := []wire.MsgType{wire.Reply}
	synctest.Test(t, func(t *testing.T) {
		_, ruled, free := pair(t, fault.Rule{Rate: 1, Types: replies, Statuses: []lnd.Status{lnd.LocalError}})
		free.Send(free.Tx(ruled.ID, wire.Get, 1, 8))
		ruled.Expect("got 1", "101 local_error")
		free.Expect("1 no_match?")
	})
	synctest.Test(t, func(t *testing.T) {
		_, ruled, free := pair(t, fault.Rule{Kind: fault.Delay, Rate: 1, Types: replies, Latency: time.Second})
		free.Send(free.Tx(ruled.ID, wire.Get, 1, 8))
		free.Expect()
		time.Sleep(time.Second)
		free.Expect("1 ok")
	})
}

func TestMatchBitsOpcodesAndCount(t *testing.T) {
	const replyPortal, bulkPortal = 4, 8
	synctest.Test(t, func(t *testing.T) {
		set, ruled, free := pair(t,
			fault.Rule{Opcodes: []rpcwire.Opcode{rpcwire.OSTWrite}, Rate: 1, Count: 2}, fault.Rule{MatchBits: []uint64{9}, Rate: 1})
		send := func(id uint64, portal uint32, m rpcwire.Message, opcode rpcwire.Opcode) {
			m.Body.Type, m.Body.Opcode = rpcwire.TypeReply, opcode
			tx := free.Tx(ruled.ID, wire.Put, id, len(m.Bytes()))
			tx.Header.Portal, tx.Payload = portal, lnd.Bytes(m.Bytes())
			free.Send(tx)
		}
		send(1, replyPortal, rpcwire.Message{}, rpcwire.OSTRead)
		send(2, bulkPortal, rpcwire.Message{}, rpcwire.OSTWrite)
		send(3, replyPortal, rpcwire.Message{Checksum: 1}, rpcwire.OSTWrite) // an early reply
		send(4, replyPortal, rpcwire.Message{}, rpcwire.OSTWrite)
		send(5, replyPortal, rpcwire.Message{BigEndian: true}, rpcwire.OSTWrite)
		send(6, replyPortal, rpcwire.Message{}, rpcwire.OSTWrite)
		free.Put(ruled, 9)
		ruled.Expect("got 1", "got 2", "got 3", "got 6")
		if got, want := set.List()[0].Stats, (fault.Stats{Matched: 3, Hit: 2, Put: 2}); got != want {
			t.Errorf("stats are %+v, want %+v", got, want)
		}
	})
}

func TestOptionalInterfacesPassThrough(t *testing.T) {
	for nid, want := range map[string]bool{"10.0.0.1@tcp": false, "10.0.0.1@o2ib": true} {
		ni := lndrig.Open(t, new(fault.Set).Wrap(lndtest.NewNetwork()), nid).NI
		_, registers := ni.(lnd.Registrar)
		if _, counts := ni.(lnd.Counting); registers != want || !counts {
			t.Errorf("%s: Registrar %v, Counting %v", nid, registers, counts)
		}
	}
}

func TestBadRules(t *testing.T) {
	for want, rule := range map[string]fault.Rule{
		"give a rate or an interval": {},
		"not both":                   {Rate: 1, Interval: 1},
		"negative":                   {Rate: -1},
		"no portal 64":               {Rate: 1, Portals: []uint32{64}},
		"no message type 9":          {Rate: 1, Types: []wire.MsgType{9}},
		"only PUT and GET":           {Rate: 1, Portals: []uint32{1}, Types: []wire.MsgType{wire.Ack}},
		"status ok":                  {Rate: 1, Statuses: []lnd.Status{lnd.OK}},
		"latency above zero":         {Kind: fault.Delay, Rate: 1},
		"only a drop rule":           {Kind: fault.Delay, All: true, Latency: 1},
		"only a delay rule":          {Rate: 1, Latency: 1},
		"no kind of rule":            {Kind: 2, Rate: 1},
	} {
		var set fault.Set
		if err := set.Add(rule); !strings.Contains(fmt.Sprint(err), want) || len(set.List()) != 0 {
			t.Errorf("%+v: got %v, want %q", rule, err, want)
		}
	}
}
