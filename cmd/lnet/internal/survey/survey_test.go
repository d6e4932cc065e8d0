package survey_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lnetgo/lnetgo/bench/selftest"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/benchnode"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/survey"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/survey/report"
	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/transport/transporttest"
	"github.com/lnetgo/lnetgo/wire"
)

// A lab is a network on a fake clock. Host n has 10.0.0.n@tcp, and may have 10.1.0.n@tcp1.
type lab struct {
	*transporttest.Network
	t       *testing.T
	targets []survey.Target
	// slowInto and smallOnly are rails with a fault.
	slowInto, smallOnly wire.NID
	// behindUplink are the rails of a switch whose uplink is slow.
	behindUplink []wire.NID
}

func nid(net, host int) wire.NID {
	return wire.MustParseNID(fmt.Sprintf("10.%d.0.%d@tcp%[1]d", net, host))
}

func inLab(t *testing.T, test func(*lab)) {
	synctest.Test(t, func(t *testing.T) {
		l := &lab{Network: transporttest.NewNetwork(), t: t}
		t.Cleanup(l.Close)
		var mu sync.Mutex
		freeAt := make(map[wire.NID]time.Time) // large messages queue on their way into a rail
		l.Intercept(func(m lndtest.Message) (a lndtest.Action) {
			const bytesPerSecond, packet = 1 << 20, 1400
			if a.Delay = 200 * time.Microsecond; m.Payload.Len() <= packet {
				return a
			}
			mu.Lock()
			defer mu.Unlock()
			takes := time.Duration(m.Payload.Len()) * time.Second / bytesPerSecond
			if m.To.NID == l.slowInto || slices.Contains(l.behindUplink, m.From.NID) != slices.Contains(l.behindUplink, m.To.NID) {
				takes *= 3
			}
			a.Delay, a.Drop = max(time.Until(freeAt[m.To.NID]), 0)+takes, m.From.NID == l.smallOnly || m.To.NID == l.smallOnly
			freeAt[m.To.NID] = time.Now().Add(a.Delay)
			return a
		})
		test(l)
	})
}

func (l *lab) host(host int, nets ...int) *transport.Node {
	var nids []string
	for _, net := range nets {
		nids = append(nids, nid(net, host).String())
	}
	l.targets = append(l.targets, survey.Target{NID: nid(nets[0], host)})
	return l.Node(nids...)
}

func (l *lab) member(host int, nets ...int) *transport.Node { return l.serve(l.host(host, nets...)) }

func (l *lab) serve(node *transport.Node) *transport.Node {
	stop, err := benchnode.ServeMember(node, selftest.MemberConfig{})
	if err != nil {
		l.t.Fatal(err)
	}
	l.t.Cleanup(stop)
	return node
}

// kernel starts a member that, like a kernel, has selftest and nothing more.
func (l *lab) kernel(host int, nets ...int) {
	member, err := selftest.Serve(l.host(host, nets...), selftest.MemberConfig{})
	if err != nil {
		l.t.Fatal(err)
	}
	l.t.Cleanup(func() { member.Close() })
}

// survey checks that the findings are exactly those wanted, each as "code NID direction".
func (l *lab) survey(ctx context.Context, want ...string) *report.Report {
	l.t.Helper()
	console := l.Client(nid(0, 250).String())
	r := survey.Run(ctx, console, l.targets, survey.Options{
		Load: 500 * time.Millisecond, Timeout: 2 * time.Second, Planned: func(survey.Plan) {}, Progress: func(survey.Progress) {},
		AddRail: func(ctx context.Context, _ wire.NID) error {
			return console.AddInterface(ctx, l.Interface(nid(1, 250).String()))
		},
	})
	var got []string
	for _, f := range r.Findings {
		got = append(got, fmt.Sprint(f.Code, " ", f.NID, " ", f.Direction, map[bool]string{true: " likely"}[f.Likely]))
	}
	if slices.Sort(got); !slices.Equal(got, slices.Sorted(slices.Values(want))) {
		l.t.Errorf("got %q, want %q:\n%s", got, want, text(r))
	}
	return r
}

func text(r *report.Report) string {
	var b strings.Builder
	_ = r.WriteText(&b)
	return b.String()
}

func (l *lab) says(r *report.Report, phrases ...string) {
	l.t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(text(r), phrase) {
			l.t.Errorf("no %q in:\n%s", phrase, text(r))
		}
	}
}

func TestEachFaultIsOneFinding(t *testing.T) {
	inLab(t, func(l *lab) {
		for host := 1; host <= 8; host++ {
			l.member(host, 0, 1)
		}
		l.host(9, 0)
		l.targets = append(l.targets, survey.Target{NID: nid(0, 10)}, survey.Target{NID: nid(0, 1)}, survey.Target{NID: nid(1, 6)})
		theirs, err := selftest.Open(l.t.Context(), l.Client(nid(0, 200).String()), []wire.NID{nid(0, 8)}, time.Second)
		if err != nil {
			l.t.Fatal(err)
		}
		defer theirs.Close()
		l.slowInto, l.smallOnly = nid(1, 2), nid(0, 4)
		l.Cut(nid(1, 6))
		r := l.survey(l.t.Context(), "slow 10.1.0.2@tcp1 in", "mtu 10.0.0.4@tcp both", "rail-down 10.1.0.6@tcp1 both",
			"busy 10.0.0.8@tcp both", "not-a-member 10.0.0.9@tcp both", "node-down 10.0.0.10@tcp both")
		l.says(r, "6 findings on 10 nodes; 11 of 17 rails passed")
		if _, err := theirs.Counters(l.t.Context(), []wire.NID{nid(0, 8)}); err != nil {
			l.t.Errorf("the other session was disturbed: %v", err)
		}
	})
}

func TestKernelsTestEachOther(t *testing.T) {
	inLab(t, func(l *lab) {
		for host := 1; host <= 6; host++ {
			l.kernel(host, 0)
		}
		l.slowInto, l.smallOnly = nid(0, 2), nid(0, 5)
		l.says(l.survey(l.t.Context(), "slow 10.0.0.2@tcp in likely", "mtu 10.0.0.5@tcp both"), "Loss was not measured")
	})
}

func TestConsoleMeasuresTheRailsOfKernels(t *testing.T) {
	inLab(t, func(l *lab) {
		for host := 1; host <= 4; host++ {
			l.kernel(host, 0, 1)
		}
		l.member(5, 0, 1)
		l.slowInto = nid(1, 3)
		l.says(l.survey(l.t.Context(), "slow 10.1.0.3@tcp1 in"), "9 of 10 rails passed")
		l.targets = l.targets[:4]
		l.says(l.survey(l.t.Context(), "slow 10.1.0.3@tcp1 in likely"), "this host measured these")
	})
}

func TestOneNodeOrTwo(t *testing.T) {
	inLab(t, func(l *lab) {
		l.member(1, 0)
		l.says(l.survey(l.t.Context()), "cannot be told from a sound one")
		l.smallOnly = nid(0, 1)
		l.says(l.survey(l.t.Context(), "undecided invalid NID both likely"), "cannot be told apart")
		l.member(2, 0)
		l.survey(l.t.Context(), "mtu 10.0.0.1@tcp both")
	})
}

func TestGateways(t *testing.T) {
	inLab(t, func(l *lab) {
		l.routed(3, 3)
		l.slowInto = nid(1, 102)
		r := l.survey(l.t.Context(), "gateway-slow 10.1.0.102@tcp1 in")
		if len(r.Gateways) != 6 || r.Gateways[0].Status != report.StatusOK || r.Gateways[0].Rate == 0 {
			l.t.Errorf("got %+v", r.Gateways)
		}
	})
}

// routed starts members on each of two networks, and returns the routers between them.
func (l *lab) routed(members, routers int) (started []*transport.Node) {
	for host := 101; host <= 100+routers; host++ {
		started = append(started, l.Router(nid(0, host).String(), nid(1, host).String()))
	}
	for host := 1; host <= members; host++ {
		l.member(host, 0)
		l.member(20+host, 1)
	}
	return started
}

// One router is behind the weak uplink, and the other is not.
func TestGatewayIsNotBlamedForAnUplink(t *testing.T) {
	inLab(t, func(l *lab) {
		l.routed(3, 2)
		for host := 4; host <= 10; host++ {
			l.member(host, 0)
		}
		l.behindUplink = []wire.NID{nid(0, 1), nid(0, 2), nid(0, 3), nid(0, 4), nid(0, 102)}
		r := l.survey(l.t.Context(), "between-groups invalid NID both")
		if slices.ContainsFunc(r.Gateways, func(g report.Gateway) bool { return g.Status != report.StatusOK }) {
			l.t.Error(text(r))
		}
	})
}

func TestFaultyRailOfARouterIsOneFinding(t *testing.T) {
	inLab(t, func(l *lab) {
		l.serve(l.routed(3, 2)[0])
		l.targets, l.slowInto = append(l.targets, survey.Target{NID: nid(0, 101)}), nid(1, 101)
		l.says(l.survey(l.t.Context(), "slow 10.1.0.101@tcp1 in"), "their router has a finding")
	})
}

func TestOnlyGatewayHasNothingToBeComparedWith(t *testing.T) {
	inLab(t, func(l *lab) {
		l.routed(3, 1)
		l.slowInto = nid(1, 101)
		l.says(l.survey(l.t.Context()), "No other router joins the same networks")
	})
}

func TestNodeThatDiesIsNoBadRail(t *testing.T) {
	inLab(t, func(l *lab) {
		for host := 1; host <= 4; host++ {
			l.member(host, 0, 1)
		}
		dying := l.member(5, 0, 1)
		time.AfterFunc(3*time.Second, func() { l.Isolate(dying) })
		l.says(l.survey(l.t.Context(), "node-down 10.0.0.5@tcp both"), "lost during the survey", "8 of 10 rails passed")
	})
}

func TestInterruptStopsTheLoadAndFreesTheMembers(t *testing.T) {
	for _, after := range []time.Duration{0, time.Millisecond, 6300 * time.Millisecond, 8 * time.Second} {
		inLab(t, func(l *lab) {
			l.member(1, 0)
			l.member(2, 0)
			l.kernel(3, 0)
			l.kernel(4, 0)
			l.kernel(5, 0)
			ctx, cancel := context.WithCancel(l.t.Context())
			time.AfterFunc(after, cancel)
			began := time.Now()
			if r := l.survey(ctx); !r.Partial || r.OK || time.Since(began) > after+2*time.Second {
				l.t.Errorf("interrupted after %v, it took %v:\n%s", after, time.Since(began), text(r))
			}
			stop := l.Observe(func(m lndtest.Message) {
				if m.Header.Portal != wire.PingPortal {
					l.t.Errorf("still sending: %+v", m.Header)
				}
			})
			time.Sleep(time.Second)
			stop()
			if r := l.survey(l.t.Context()); !r.OK {
				l.t.Error(text(r))
			}
		})
	}
}
