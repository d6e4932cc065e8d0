package soak

import (
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"syscall"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// A site is machines on three switches: two rails, and a far network behind routers.
type site struct {
	t        *testing.T
	lab      *nstest.Lab
	switches [3]*nstest.Switch
	nets     [3]string
	machines []*machine // the first, the hub, is never killed
	kernel   *vmtest.Kernel

	pause, timeout time.Duration
	lives          []*testproc.Process
	story          []string
}

const rail0, rail1, farNet = 0, 1, 2

// A machine runs one member, or kernel LNet.
type machine struct {
	testproc.Launcher
	role
	name    string
	ports   []*nstest.Port
	host    *nstest.Host // nil for a guest
	guest   *vmtest.Guest
	process *testproc.Process // nil for a kernel, and between lives
	orders  int               // given to that process
}

func newSite(t *testing.T, nets [3]string, pause, timeout time.Duration) *site {
	s := &site{t: t, lab: nstest.New(t), nets: nets, pause: pause, timeout: timeout}
	for i := range s.switches {
		s.switches[i] = s.lab.Switch(t)
	}
	return s
}

func (s *site) host(name string, on ...int) *machine {
	h := s.lab.Host(s.t, name)
	return s.add(&machine{name: name, Launcher: h.Launcher, host: h}, h.Plug, on)
}

func (s *site) guest(name string, on ...int) *machine {
	g := vmtest.Boot(s.t, s.lab, name)
	m := s.add(&machine{name: name, Launcher: g.Launcher, guest: g}, g.Plug, on)
	for i, nid := range m.NIDs {
		if nid.Net().Type() == wire.O2IB {
			g.SoftRoCE(s.t, fmt.Sprint("eth", i))
		}
	}
	return m
}

func (s *site) add(m *machine, plug func(testing.TB, *nstest.Switch, ...string) *nstest.Port, on []int) *machine {
	s.machines = append(s.machines, m)
	for _, i := range on {
		address := fmt.Sprintf("10.0.%d.%d", i, len(s.machines))
		m.ports = append(m.ports, plug(s.t, s.switches[i], address+"/24"))
		m.NIDs = append(m.NIDs, wire.MustParseNID(address+"@"+s.nets[i]))
	}
	return m
}

// route leads between the near machines and the far one, through routers that are
// on all three switches.
func route(near []*machine, far *machine, routers ...*machine) {
	for _, r := range routers {
		r.Forward = true
		for _, m := range near {
			m.Routes = append(m.Routes, transport.Route{Net: r.NIDs[farNet].Net(), Gateway: r.NIDs[rail0]})
		}
		for _, rail := range r.NIDs[:farNet] {
			far.Routes = append(far.Routes, transport.Route{Net: rail.Net(), Gateway: r.NIDs[farNet]})
		}
	}
}

func (m *machine) loads(targets ...*machine) {
	for _, target := range targets {
		m.Targets = append(m.Targets, target.NIDs[0])
	}
}

// tcpSite has two routers:
//
//	a, b, client ==tcp, tcp1== hub, spare --tcp2-- far
func tcpSite(t *testing.T) *site {
	s := newSite(t, [3]string{"tcp", "tcp1", "tcp2"}, 50*time.Millisecond, 3*time.Second)
	hub, spare := s.host("hub", rail0, rail1, farNet), s.host("spare", rail0, rail1, farNet)
	a, b, client, far := s.host("a", rail0, rail1), s.host("b", rail0, rail1), s.host("client", rail0, rail1), s.host("far", farNet)
	client.Client = true
	route([]*machine{a, b, client}, far, hub, spare)
	hub.loads(a, far)
	a.loads(hub, b, far)
	b.loads(a, far)
	client.loads(hub, b)
	far.loads(a, b)
	return s
}

// roceSite routes between the backends:
//
//	a ==o2ib, o2ib1== hub --tcp-- far
func roceSite(t *testing.T) *site {
	s := newSite(t, [3]string{"o2ib", "o2ib1", "tcp"}, 200*time.Millisecond, 10*time.Second)
	hub, a, far := s.guest("hub", rail0, rail1, farNet), s.guest("a", rail0, rail1), s.host("far", farNet)
	route([]*machine{a}, far, hub)
	hub.loads(a)
	a.loads(hub, far)
	far.loads(a)
	return s
}

// kernelSite has a kernel as the only router, and as the hub's selftest server:
//
//	hub, a, client ==tcp, tcp1== kernel --tcp2-- far
func kernelSite(t *testing.T, release vmtest.Release) *site {
	s := newSite(t, [3]string{"tcp", "tcp1", "tcp2"}, 200*time.Millisecond, 10*time.Second)
	hub, a, client, far := s.host("hub", rail0, rail1, farNet), s.host("a", rail0, rail1), s.host("client", rail0, rail1), s.host("far", farNet)
	kernel := s.guest("kernel", rail0, rail1, farNet)
	s.kernel = kernel.guest.LoadLNet(t, release, nil)
	for i, net := range s.nets {
		s.kernel.AddNet(t, net, fmt.Sprint("eth", i))
	}
	s.kernel.Load(t, "lnet_selftest")
	s.kernel.Forward(t)
	route([]*machine{a}, far, kernel)
	client.Client, hub.Selftest = true, true
	hub.Kernels, a.Kernels, client.Kernels = kernel.NIDs[:1], kernel.NIDs[:1], kernel.NIDs[:1]
	hub.loads(a)
	client.loads(hub)
	a.loads(hub, far)
	far.loads(a)
	return s
}

// members returns the machines that run our node.
func (s *site) members() []*machine {
	if s.kernel != nil {
		return s.machines[:len(s.machines)-1]
	}
	return s.machines
}

func (s *site) start(m *machine) {
	s.launch(m)
	s.expect(m, "ready")
}

func (s *site) launch(m *machine) {
	m.Pause, m.Timeout = s.pause, s.timeout
	text, err := json.Marshal(m.role)
	self, err2 := os.Executable()
	if err != nil || err2 != nil {
		s.t.Fatal(err, err2)
	}
	m.process, m.orders = m.Launch(s.t, testproc.Command{Args: []string{self, m.name}, Env: []string{roleVariable + "=" + string(text)}}), 0
	s.lives = append(s.lives, m.process)
}

func (s *site) kill(m *machine) {
	m.process.Signal(syscall.SIGKILL)
	m.process.Wait(s.t)
	s.checkOutput(m)
}

// order gives an order, waits for the answer that starts with word, and returns the rest of it.
func (s *site) order(m *machine, order syscall.Signal, word string) string {
	s.t.Helper()
	m.give(order)
	return s.answer(m, word)
}

func (m *machine) give(order syscall.Signal) {
	m.process.Signal(order)
	m.orders++
}

func (s *site) answer(m *machine, word string) string {
	s.t.Helper()
	return s.expect(m, fmt.Sprint(word, " ", m.orders))
}

var faultReport = regexp.MustCompile(`(?ms)^(FAULT|panic|fatal error|WARNING: DATA RACE).{0,1000}.{0,1000}.{0,1000}.{0,1000}`)

// expect waits for a line of the member's, and returns the rest of it.
func (s *site) expect(m *machine, line string) string {
	s.t.Helper()
	match := m.process.WaitFor(s.t, `^(?:FAULT|`+line+`\b(.*)\n)`)
	if match[0] == "FAULT" {
		m.process.Wait(s.t)
	}
	s.checkOutput(m)
	return match[1]
}

func (s *site) checkOutput(m *machine) {
	s.t.Helper()
	if report := faultReport.FindString(m.process.Output()); report != "" {
		s.t.Fatalf("%s: %s", m.name, report)
	}
}
