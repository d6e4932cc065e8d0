package soak

import (
	"encoding/json"
	"fmt"
	"strings"
	"syscall"
	"testing"
	"text/tabwriter"
	"time"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// A sickSite has default settings everywhere, so that no short timeout hides a stall:
//
//	bystander, neighbour ==tcp, tcp1== router --tcp2-- healthy, other
//	      newcomer, sick --tcp-- router, standby --tcp2--
//
// The bystander loads the healthy server, the router and its neighbour throughout.
// A newcomer does the same for a moment during each fault, from a new address.
type sickSite struct {
	*site
	router, standby, healthy, other, bystander, neighbour, newcomer, sick *machine

	spareLink *nstest.Port // of the router, with no peer on it
	crowd     int
	newcomers int
}

func newSickSite(t *testing.T, crowd int) *sickSite {
	s := &sickSite{site: newSite(t, [3]string{"tcp", "tcp1", "tcp2"}, 20*time.Millisecond, 0), crowd: crowd}
	s.router, s.standby = s.host("router", rail0, rail1, farNet), s.host("standby", rail0, farNet)
	s.healthy, s.other = s.host("healthy", farNet), s.host("other", farNet)
	s.bystander, s.neighbour = s.host("bystander", rail0, rail1), s.host("neighbour", rail0, rail1)
	s.newcomer, s.sick = s.host("newcomer", rail0), s.host("sick", rail0)
	route([]*machine{s.bystander, s.newcomer}, s.healthy, s.router)
	s.other.Routes, s.standby.Forward, s.newcomer.Client, s.healthy.Bench = s.healthy.Routes, true, true, true
	s.router.Crowd = crowd
	s.bystander.loads(s.healthy, s.router, s.neighbour)
	s.newcomer.loads(s.healthy, s.router)

	s.spareLink = s.router.host.Plug(t, s.lab.Switch(t), "10.0.3.1/24")
	s.router.NIDs = append(s.router.NIDs, wire.MustParseNID("10.0.3.1@tcp3"))
	s.sick.host.IP(t, "route add local "+crowdNet+" dev lo")
	for _, net := range []string{crowdNet, deadNet} {
		s.router.host.IP(t, fmt.Sprint("route add ", net, " via ", s.sick.NIDs[0].Addr()))
	}
	return s
}

// A sickness is a fault that must not harm the bystander or the newcomer.
type sickness struct {
	name  string
	begin func(s *sickSite) (undo func())
	// cutsPath says that an operation under way may fail, with an unknown outcome.
	cutsPath bool
}

var sicknesses = []sickness{
	{name: "a server is stopped under load", begin: func(s *sickSite) func() { return both(stop(s.other), s.misbehave("flood")) }},
	{name: "a server is slow", begin: func(s *sickSite) func() {
		s.other.ports[0].Outer.Shape(s.t, "2mbit")
		return both(s.misbehave("flood"), func() { s.other.ports[0].Outer.Shape(s.t, "10gbit") })
	}},
	{name: "a client talks to a stopped server too", begin: func(s *sickSite) func() { return both(stop(s.other), s.misbehave("talk to both")) }},
	{name: "headers come without payload", begin: misbehaving("headers only")},
	{name: "payloads trickle", begin: misbehaving("trickle")},
	{name: "PUTs can never match a lazy portal", begin: misbehaving("never match")},
	{name: "a connection invents sources", begin: misbehaving("invent sources")},
	{name: "a client reads no replies", begin: misbehaving("read no replies")},
	{name: "a crowd falls silent", begin: func(s *sickSite) func() {
		kill := s.misbehave("crowd")
		s.sick.host.Firewall(s.t, "ip daddr "+crowdNet+" drop")
		s.spareLink.Outer.Down(s.t) // The router now pushes to each of them.
		return func() { s.sick.host.Firewall(s.t); kill(); s.spareLink.Outer.Up(s.t) }
	}},
	{name: "peers announce NIDs that are down", begin: misbehaving("announce dead NIDs")},
	{name: "a handler waits", begin: misbehaving("fill the work queue")},
	{name: "a router is unplugged at start", begin: func(s *sickSite) func() { return both(s.offerStandby(), s.cut(s.standby.ports[0])) }},
	{name: "a router is stopped at start", begin: func(s *sickSite) func() { return both(s.offerStandby(), stop(s.standby)) }},
	{name: "a router's far side is cut at start", begin: func(s *sickSite) func() { return both(s.offerStandby(), s.cut(s.standby.ports[1])) }},
	{name: "the bystander loses a link", cutsPath: true, begin: func(s *sickSite) func() {
		link := s.bystander.ports[s.newcomers%2].Outer
		link.Down(s.t)
		return func() { link.Up(s.t) }
	}},
	{name: "a peer removes its primary NI", cutsPath: true, begin: func(s *sickSite) func() {
		s.order(s.neighbour, orderToggle, "toggled")
		return func() { s.order(s.neighbour, orderToggle, "toggled") }
	}},
}

func both(first, second func()) func() { return func() { first(); second() } }

func stop(m *machine) (undo func()) {
	m.process.Signal(syscall.SIGSTOP)
	return func() { m.process.Signal(syscall.SIGCONT) }
}

func (s *sickSite) cut(port *nstest.Port) (undo func()) {
	port.Detach(s.t)
	return func() { port.Attach(s.t) }
}

// offerStandby gives the next newcomer a second router, ahead of the first.
func (s *sickSite) offerStandby() (undo func()) {
	routes := s.newcomer.Routes
	s.newcomer.Routes = append([]transport.Route{{Net: routes[0].Net, Gateway: s.standby.NIDs[0]}}, routes...)
	return func() { s.newcomer.Routes = routes }
}

func misbehaving(behaviour string) func(*sickSite) func() {
	return func(s *sickSite) func() { return s.misbehave(behaviour) }
}

func (s *sickSite) misbehave(behaviour string) (undo func()) {
	s.sick.Sick = &sickRole{behaviour, s.sick.NIDs[0], s.router.NIDs[0], s.healthy.NIDs[0], s.other.NIDs[0], s.crowd}
	s.launch(s.sick)
	s.expect(s.sick, "sick")
	return func() { s.kill(s.sick) }
}

// A stall that one sick peer causes lasts 15 s or more, and a good wait is under
// 1 s, so this leaves room for an overloaded machine.
const longestWait = 10 * time.Second

// maxProbeDescriptors is far below the 9,900 NIDs that are announced as down.
const maxProbeDescriptors = 2000

// TestSickPeers deals out each sickness, one at a time, and reports the waits of
// those who have nothing to do with it.
func TestSickPeers(t *testing.T) {
	if *on != "tcp" {
		t.Skip("it runs only on TCP")
	}
	length, random := prepare(t)
	crowd := 1000
	if length >= 5*time.Minute {
		crowd = 8000
	}
	s := newSickSite(t, crowd)
	members := []*machine{s.router, s.standby, s.healthy, s.other, s.neighbour, s.bystander}
	for _, m := range members {
		s.start(m)
	}
	s.order(s.bystander, orderProve, "proved")
	results := make([]sickResult, len(sicknesses))
	defer func() { t.Log(table(results)) }()
	for round, end := 0, time.Now().Add(length); round == 0 || time.Now().Before(end); round++ {
		for _, i := range random.Perm(len(sicknesses)) {
			if name := sicknesses[i].name; strings.Contains(name, *only) && (round == 0 || time.Now().Before(end)) {
				// The first round is short, so that it fits an ordinary run of the tests.
				s.endure(sicknesses[i], time.Second+time.Duration(random.Int64N(1+int64(min(round, 10))*int64(time.Second))), &results[i])
			}
		}
		if t.Failed() {
			return
		}
	}
	for _, m := range members {
		s.end(m)
	}
}

// A sickResult is the worst of each figure over all episodes of one sickness.
type sickResult struct {
	episodes            int
	bystander, newcomer report
	descriptors         int // the router's
}

func (s *sickSite) endure(sick sickness, length time.Duration, result *sickResult) {
	s.report(s.bystander) // What came before does not count.
	undo := sick.begin(s)
	time.Sleep(length)

	s.newcomers++
	address := fmt.Sprint("10.0.0.", 100+s.newcomers%150)
	s.newcomer.host.IP(s.t, "addr replace "+address+"/24 dev eth0")
	s.newcomer.NIDs[0] = wire.MustParseNID(address + "@tcp")
	s.start(s.newcomer)
	for m, worst := range map[*machine]*report{s.bystander: &result.bystander, s.newcomer: &result.newcomer} {
		s.order(m, orderProve, "proved")
		r := s.report(m)
		if r.Slowest > longestWait || r.Undelivered > 0 || r.Unknown > 0 && !sick.cutsPath {
			s.t.Errorf("while %s, the %s saw %+v", sick.name, m.name, r)
		}
		worst.Slowest, worst.Median = max(worst.Slowest, r.Slowest), max(worst.Median, r.Median)
		worst.Unknown, worst.Undelivered = worst.Unknown+r.Unknown, worst.Undelivered+r.Undelivered
	}
	s.kill(s.newcomer)
	descriptors := s.report(s.router).Descriptors
	if descriptors > s.crowd+maxProbeDescriptors {
		s.t.Errorf("while %s, the router had %d descriptors", sick.name, descriptors)
	}
	result.episodes, result.descriptors = result.episodes+1, max(result.descriptors, descriptors)
	undo()
	s.order(s.bystander, orderProve, "proved")
}

func (s *sickSite) report(m *machine) (r report) {
	if err := json.Unmarshal([]byte(s.order(m, orderReport, "report")), &r); err != nil {
		s.t.Fatal(err)
	}
	return r
}

func table(results []sickResult) string {
	var text strings.Builder
	w := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintln(w, "\nwhile\ttimes\tbystander: median\tslowest\tfailed\tnewcomer: slowest\tfailed\trouter's descriptors")
	for i, r := range results {
		b, n := r.bystander, r.newcomer
		fmt.Fprintf(w, "%s\t%d\t%v\t%v\t%d\t%v\t%d\t%d\n", sicknesses[i].name, r.episodes, b.Median.Round(10*time.Microsecond),
			b.Slowest.Round(time.Millisecond), b.Unknown+b.Undelivered, n.Slowest.Round(time.Millisecond), n.Unknown+n.Undelivered, r.descriptors)
	}
	_ = w.Flush() // A strings.Builder does not fail.
	return text.String()
}
