package failover

import (
	"fmt"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/cmdtest"
	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
)

const mebibyte = 1 << 20

func newLab(t testing.TB) *nstest.Lab {
	t.Helper()
	if testenv.Race {
		t.Skip("the command is built without the race detector, so this would only repeat the plain run")
	}
	return nstest.New(t)
}

// An end is a host with a port on each of two rails.
type end struct {
	*nstest.Host
	ports [2]*nstest.Port
	nids  []string
}

func (e *end) user() cmdtest.User { return cmdtest.As(e.Launcher, e.nids...) }

// A layout is one of the two usual ways to cable two interfaces a host.
type layout string

const (
	// twoNets has tcp and tcp1, each on a switch of its own.
	twoNets layout = "TwoNets"
	// oneNet has all four ports on one switch and subnet, which makes four paths.
	oneNet layout = "OneNet"
)

var layouts = []layout{twoNets, oneNet}

// build returns a client and a server, whose ports each send at rate.
func (l layout) build(t testing.TB, rate string) (client, server *end) {
	t.Helper()
	lab := newLab(t)
	client, server = &end{Host: lab.Host(t, "client")}, &end{Host: lab.Host(t, "server")}
	sw := lab.Switch(t)
	for rail := range 2 {
		subnet, net := 0, "tcp"
		if l == twoNets && rail == 1 {
			sw, subnet, net = lab.Switch(t), 1, "tcp1"
		}
		for i, e := range []*end{client, server} {
			address := fmt.Sprintf("10.0.%d.%d%d", subnet, i+1, rail)
			e.ports[rail] = e.Plug(t, sw, address+"/24")
			e.ports[rail].Shape(t, rate)
			e.nids = append(e.nids, address+"@"+net)
			if l == oneNet {
				e.routeBySource(t, rail, address)
			}
		}
	}
	return client, server
}

// routeBySource keeps an address to its own interface, as kernel LNet's tools do on
// a host with two on one subnet.
func (e *end) routeBySource(t testing.TB, rail int, address string) {
	t.Helper()
	e.Sysctl(t, "net.ipv4.conf.all.arp_ignore", "1")
	e.Sysctl(t, "net.ipv4.conf.all.arp_announce", "2")
	e.IP(t, fmt.Sprintf("route add 10.0.0.0/24 dev eth%d table 10%[1]d", rail))
	e.IP(t, fmt.Sprintf("rule add from %s table 10%d", address, rail))
}

// A damage is a way for a port to fail, and to be mended.
type damage struct {
	begin, end func(*nstest.Port, testing.TB)
}

var (
	silent    = damage{(*nstest.Port).Detach, (*nstest.Port).Attach}
	unplugged = damage{func(p *nstest.Port, t testing.TB) { p.Outer.Down(t) }, func(p *nstest.Port, t testing.TB) { p.Outer.Up(t) }}
	turnedOff = damage{(*nstest.Port).Down, (*nstest.Port).Up}
)

// A fault is damage to one of the four ports.
type fault struct {
	name string
	damage
	atServer bool
	rail     int // the first has the NID that the client names
}

var firstSilent = fault{name: "FirstSilent", damage: silent, atServer: true}

func (l layout) faults() []fault {
	faults := []fault{
		firstSilent,
		{name: "SecondSilent", damage: silent, rail: 1},
		{name: "LocalLinkDown", damage: unplugged},
		{name: "RemoteLinkDown", damage: unplugged, atServer: true, rail: 1},
	}
	if l == twoNets { // elsewhere it would take the source route with it
		faults = append(faults, fault{name: "LocalInterfaceOff", damage: turnedOff})
	}
	return faults
}

// ports returns those of the host that the fault befalls.
func (f fault) ports(client, server *end) (struck, other *nstest.Port) {
	e := client
	if f.atServer {
		e = server
	}
	return e.ports[f.rail], e.ports[1-f.rail]
}

// traffic returns a function that counts the bytes through a port, either way.
func traffic(t testing.TB, p *nstest.Port) func() int64 {
	return func() int64 {
		sent, received := p.Outer.Counters(t)
		return int64(sent + received)
	}
}
