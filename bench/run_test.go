package bench

import (
	"context"
	"errors"
	"math"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lnetgo/lnetgo/bench/selftest"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/transport/transporttest"
	"github.com/lnetgo/lnetgo/wire"
)

// oneWay is what a message takes on the fake clock.
const oneWay = 5 * time.Millisecond

type lab struct {
	*transporttest.Network
	t *testing.T
}

func newLab(t *testing.T) lab {
	l := lab{transporttest.NewNetwork(), t}
	t.Cleanup(l.Close)
	return l
}

func onFakeClock(t *testing.T, test func(*testing.T, lab)) {
	synctest.Test(t, func(t *testing.T) {
		l := newLab(t)
		l.Intercept(func(lndtest.Message) lndtest.Action { return lndtest.Action{Delay: oneWay} })
		test(t, l)
	})
}

// server starts a node that answers both protocols.
func (l lab) server(interfaces ...string) wire.NID {
	node := l.Node(interfaces...)
	responder, err := Serve(node)
	if err != nil {
		l.t.Fatal(err)
	}
	member, err := selftest.Serve(node, selftest.MemberConfig{})
	if err != nil {
		l.t.Fatal(err)
	}
	l.t.Cleanup(func() {
		if err := errors.Join(member.Close(), node.Close(), responder.Close()); err != nil {
			l.t.Error(err)
		}
	})
	return node.ID().NID
}

func (l lab) run(spec Spec, nodes ...*transport.Node) []Result {
	l.t.Helper()
	results, err := Run(l.t.Context(), spec, nodes...)
	if err != nil {
		l.t.Fatalf("%+v: %v", spec, err)
	}
	return results
}

func near(got, want float64) bool { return math.Abs(got-want) <= 0.02*want }

func TestFiguresAreThoseOfTheNetwork(t *testing.T) {
	for _, op := range []Op{Put, Get, Ping} {
		onFakeClock(t, func(t *testing.T, l lab) {
			var live []Sample
			spec := Spec{Targets: []wire.NID{l.server("tcp")}, Op: op, Size: 1000, Depth: 4, Time: 3 * time.Second, Warmup: time.Second}
			spec.Progress = func(s Sample) { live = append(live, s) }
			r := l.run(spec, l.Client("tcp"))[0]
			size := map[Op]float64{Put: 1000, Get: 1000}[op]
			if !near(r.MessagesPerSecond, 400) || r.BytesPerSecond != size*r.MessagesPerSecond || !near(float64(r.Messages), 1200) ||
				!near(r.Seconds, 3) || !near(r.Latency.P50, 10000) || !near(r.Latency.Max, 10000) || r.Partial || r.Errors != 0 {
				t.Errorf("%s: %+v, %+v", op, r, r.Latency)
			}
			if len(live) != 3 || len(r.Timeline) != 3 || !near(live[2].Seconds, 3) || !near(live[1].MessagesPerSecond, 400) {
				t.Errorf("%s: live %+v", op, live)
			}
		})
	}
}

func TestCountIsSharedExactly(t *testing.T) {
	for _, net := range []string{"tcp", "o2ib"} {
		for _, selftest := range []bool{false, true} {
			onFakeClock(t, func(t *testing.T, l lab) {
				spec := Spec{Targets: []wire.NID{l.server(net), l.server(net)}, Size: 8192, Depth: 16, Count: 101, Duplex: true, Verify: true, Selftest: selftest}
				results := l.run(spec, l.Client(net), l.Client(net))
				if len(results) != 2 || results[0].Op != Put || results[1].Op != Get {
					t.Fatalf("got %+v", results)
				}
				for _, r := range results {
					if r.Messages != 101 || len(r.Pairs) != 2 || r.Workers != 2 {
						t.Errorf("%s, selftest %v: %+v", net, selftest, r)
					}
				}
			})
		}
	}
}

func TestRailsAndSlowestNode(t *testing.T) {
	onFakeClock(t, func(t *testing.T, l lab) {
		fast, slow, client := l.server("tcp", "tcp1"), l.server("tcp"), l.Client("tcp", "tcp1")
		l.SetDelay(slow, 20*time.Millisecond)
		spec := Spec{Targets: []wire.NID{fast}, Size: 64, Depth: 4}
		if r := l.run(spec, client)[0]; len(r.Rails) != 2 || math.Abs(r.Rails[1].Share-0.5) > 0.2 || r.SlowestRail.IsValid() {
			t.Errorf("both rails: %+v", r.Rails)
		}
		spec.Targets, spec.OneRail = []wire.NID{fast, slow}, true
		if r := l.run(spec, client)[0]; len(r.Rails) != 1 || r.Rails[0].Share != 1 || r.SlowestNode != slow || r.SlowestRail.IsValid() {
			t.Errorf("one rail: %+v", r)
		}
	})
}

func TestDeadTargetGivesPartialResult(t *testing.T) {
	for _, selftest := range []bool{false, true} {
		onFakeClock(t, func(t *testing.T, l lab) {
			live, dying := l.server("tcp"), l.server("tcp")
			time.AfterFunc(time.Second, func() { l.Cut(dying) })
			spec := Spec{Targets: []wire.NID{live, dying}, Size: 64, Depth: 2, Time: 10 * time.Second, Timeout: 2 * time.Second, Selftest: selftest}
			results, err := Run(t.Context(), spec, l.Client("tcp"))
			if !errors.Is(err, transport.ErrTimeout) || len(results) != 1 {
				t.Fatalf("got %+v, %v", results, err)
			}
			if r := results[0]; !r.Partial || r.Errors != 2 || r.Pairs[0].Error != "" || r.Pairs[1].Error == "" || !near(r.Seconds, 10) || r.SlowestNode != dying {
				t.Errorf("got %+v", r)
			}
		})
	}
}

func TestInterruptEndsTheSession(t *testing.T) {
	onFakeClock(t, func(t *testing.T, l lab) {
		spec, client := Spec{Targets: []wire.NID{l.server("tcp")}, Size: 64, Time: time.Hour, Selftest: true}, l.Client("tcp")
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(time.Second, cancel)
		if results, err := Run(ctx, spec, client); !errors.Is(err, context.Canceled) || results[0].Error != "interrupted" || results[0].Messages == 0 || results[0].Errors != 0 {
			t.Fatalf("got %+v, %v", results, err)
		}
		spec.Time = time.Second
		l.run(spec, client) // the node is free again
	})
}

// corrupting is a backend that spoils one byte of the fourth payload of 4096 bytes
// that it stores.
type corrupting struct {
	lnd.Driver
	lnd.Handler
	seen    atomic.Int32
	spoiled lnd.Buffer
}

func (c *corrupting) Open(ctx context.Context, config lnd.Config, h lnd.Handler) (lnd.NI, error) {
	c.Handler = h
	return c.Driver.Open(ctx, config, c)
}

type watchedRx struct {
	lnd.Rx
	c *corrupting
}

func (c *corrupting) Arrived(rx lnd.Rx) { c.Handler.Arrived(watchedRx{rx, c}) }

func (w watchedRx) Accept(id uint64, dst lnd.Buffer) {
	if dst.Len() == 4096 && w.c.seen.Add(1) == 4 {
		w.c.spoiled = dst
	}
	w.Rx.Accept(id, dst)
}

func (c *corrupting) Received(id uint64, r lnd.Result) {
	if c.spoiled.Len() > 0 {
		c.spoiled.First()[1000]++
		c.spoiled = lnd.Buffer{}
	}
	c.Handler.Received(id, r)
}

func TestVerificationNamesPeerMessageAndOffset(t *testing.T) {
	for _, c := range []struct {
		op       Op
		selftest bool
		offset   int
	}{{Put, false, 1000}, {Get, false, 1000}, {Get, true, 1000}, {Put, true, -1}} {
		onFakeClock(t, func(t *testing.T, l lab) {
			start := func(listen bool) *transport.Node {
				ni := l.Interface("tcp")
				if listen == (c.op == Put) {
					ni.Driver = &corrupting{Driver: ni.Driver}
				}
				return l.Start(transport.Config{Listen: listen, Interfaces: []transport.Interface{ni}})
			}
			server := start(true)
			_, responderErr := Serve(server)
			member, err := selftest.Serve(server, selftest.MemberConfig{})
			if err := errors.Join(responderErr, err); err != nil {
				t.Fatal(err)
			}
			defer member.Close()
			spec := Spec{Targets: []wire.NID{server.ID().NID}, Op: c.op, Size: 4096, Count: 10, Verify: true, Selftest: c.selftest}
			results, err := Run(t.Context(), spec, start(false))
			if bad, _ := errors.AsType[*VerifyError](err); bad == nil || *bad != (VerifyError{spec.Targets[0], 3, c.offset}) || !results[0].Partial {
				t.Errorf("%+v: got %v", c, err)
			}
		})
	}
}

func TestTargetWithoutResponder(t *testing.T) {
	onFakeClock(t, func(t *testing.T, l lab) {
		if results, err := Run(t.Context(), Spec{Targets: l.Node("tcp").NIDs()}, l.Client("tcp")); !errors.Is(err, ErrNoResponder) || results != nil {
			t.Errorf("got %v, %v", results, err)
		}
	})
}

func TestImpossibleSpecsSendNothing(t *testing.T) {
	onFakeClock(t, func(t *testing.T, l lab) {
		targets, client := []wire.NID{l.server("tcp")}, l.Client("tcp")
		for _, spec := range []Spec{
			{Size: wire.MTU + 1}, {Size: -1}, {Depth: -1}, {Depth: MaxDepth + 1}, {Time: -1}, {Time: 1, Count: 1}, {Op: "write"},
			{Rate: math.NaN()}, {Rate: -1}, {Op: Ping, Verify: true}, {Selftest: true, Size: 1001}, {Selftest: true},
			{Op: Get, Verify: true, Size: wire.MTU, Depth: 8192},
		} {
			spec.Targets = targets
			if _, err := Run(t.Context(), spec, client); !errors.Is(err, ErrSpec) {
				t.Errorf("%+v: got %v", spec, err)
			}
		}
		if sent := client.Stats().Sent.Messages(); sent != 0 {
			t.Errorf("%d messages were sent", sent)
		}
	})
}

// The pacer uses the real clock, so this asserts only what a slow machine cannot change.
func TestOfferedRateCountsTheWaitOfUnsentMessages(t *testing.T) {
	l := newLab(t)
	target := l.server("tcp")
	l.SetDelay(target, 25*time.Millisecond)
	r := l.run(Spec{Targets: []wire.NID{target}, Rate: 1000, Time: 500 * time.Millisecond, Timeout: time.Minute}, l.Client("tcp"))[0]
	// A closed loop would see 50 ms every time.
	if r.Unsent < 400 || r.Latency.P50 < 200e3 || r.Latency.Max < 450e3 {
		t.Errorf("%d unsent; latency %+v", r.Unsent, r.Latency)
	}
	l.SetDelay(target, 0)
	if r := l.run(Spec{Targets: []wire.NID{target}, Rate: 500, Count: 101, Depth: 8, Timeout: time.Minute}, l.Client("tcp"))[0]; r.Messages != 101 || r.Seconds < 0.2 {
		t.Errorf("%d messages in %v s", r.Messages, r.Seconds)
	}
}

func TestMessagesAllocateNothing(t *testing.T) {
	l := newLab(t)
	spec, client := Spec{Targets: []wire.NID{l.server("tcp")}, Size: 64, Depth: 8, Timeout: time.Minute}, l.Client("tcp")
	for _, spec.Selftest = range []bool{false, true} {
		const count = 20000
		spec.Count = count
		// Setting up and summing up allocate; the messages between them must not.
		var allocations uint64
		spec.Ports = func() []Port {
			var m runtime.MemStats
			runtime.ReadMemStats(&m)
			allocations = m.Mallocs - allocations
			return nil
		}
		// Nor may a run count in which the nodes' tables of messages still grew.
		for range 10 {
			allocations = 0
			if l.run(spec, client); allocations <= count/20 || testenv.Race {
				break
			}
		}
		if allocations > count/20 && !testenv.Race {
			t.Errorf("selftest %v: %d allocations for %d messages", spec.Selftest, allocations, count)
		}
	}
}

func TestReadingCountersIsNotCharged(t *testing.T) {
	const cost = 100 * time.Millisecond
	l := newLab(t)
	spec := Spec{Targets: []wire.NID{l.server("tcp")}, Count: 1, Timeout: time.Minute, Ports: func() []Port {
		for start := cpuTime(); cpuTime()-start < cost; {
			runtime.Gosched()
		}
		return nil
	}}
	if r := l.run(spec, l.Client("tcp"))[0]; r.CPUSeconds >= cost.Seconds() {
		t.Errorf("one message was charged %v s of CPU", r.CPUSeconds)
	}
}

func TestTimelineStaysBounded(t *testing.T) {
	var p progress
	for second := 1; second <= 10*maxTimeline; second++ {
		p.keep(Sample{Seconds: float64(second), MessagesPerSecond: float64(second % 2)})
	}
	if last := p.timeline[len(p.timeline)-1]; len(p.timeline) > maxTimeline || last.Seconds != 10*maxTimeline || !near(last.MessagesPerSecond, 0.5) {
		t.Errorf("%d samples, ending with %+v", len(p.timeline), last)
	}
}

func TestGroup(t *testing.T) {
	onFakeClock(t, func(t *testing.T, l lab) {
		g := Group{Spec: Spec{Size: 4096, Depth: 2, Time: 4 * time.Second, Verify: true}}
		g.Clients, g.Targets = []wire.NID{l.server("tcp"), l.server("tcp")}, []wire.NID{l.server("tcp"), l.server("tcp")}
		console := l.Client("tcp")
		l.SetDelay(g.Targets[1], oneWay)
		results, err := RunGroup(t.Context(), g, console)
		if err != nil {
			t.Fatal(err)
		}
		// A write is four trips: the request, the GET, its REPLY and the answer.
		if r := results[0]; !near(r.Pairs[0].MessagesPerSecond, 100) || !near(r.Pairs[1].MessagesPerSecond, 50) ||
			!near(r.BytesPerSecond, 150*4096) || r.SlowestNode.IsValid() || r.Latency != nil || len(r.Timeline) != 4 {
			t.Errorf("got %+v", r)
		}

		time.AfterFunc(2500*time.Millisecond, func() { l.Cut(g.Targets[0]) })
		if results, err = RunGroup(t.Context(), g, console); err == nil || len(results) != 1 || !results[0].Partial {
			t.Errorf("with a dying server: %+v, %v", results, err)
		}
		results, err = RunGroup(t.Context(), g, console)
		if err == nil || len(results) != 1 || results[0].Pairs[0].Error == "" || !near(results[0].Pairs[1].MessagesPerSecond, 50) {
			t.Errorf("with a dead server: %+v, %v", results, err)
		}
	})
}

func TestSlowOfferedRateIsMeasuredOverTheWholeTime(t *testing.T) {
	l := newLab(t)
	spec := Spec{Targets: []wire.NID{l.server("tcp")}, Rate: 0.01, Time: 200 * time.Millisecond, Timeout: time.Minute}
	if r := l.run(spec, l.Client("tcp"))[0]; r.Seconds < 0.2 || r.MessagesPerSecond > 5 || len(r.Timeline) == 0 {
		t.Errorf("%v messages a second for %v s; timeline %v", r.MessagesPerSecond, r.Seconds, r.Timeline)
	}
}

func TestLiveLineShowsFailures(t *testing.T) {
	onFakeClock(t, func(t *testing.T, l lab) {
		var last Sample
		spec := Spec{Targets: []wire.NID{l.server("tcp"), l.server("tcp")}, Depth: 2, Time: 10 * time.Second}
		spec.Progress = func(s Sample) { last = s; l.Cut(spec.Targets[1]) }
		if _, err := Run(t.Context(), spec, l.Client("tcp")); err == nil || !strings.HasSuffix(last.String(), "2 failed so far") {
			t.Errorf("%v; the last line is %q", err, last)
		}
	})
}
