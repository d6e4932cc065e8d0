package rdma

import (
	"fmt"
	"net"
	"net/netip"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/rdma/internal/roce"
	"github.com/lnetgo/lnetgo/rdma/internal/roce/packet"
	"github.com/lnetgo/lnetgo/rdma/internal/roce/udp"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
	_ "github.com/lnetgo/lnetgo/rdma/xdp"
	"github.com/lnetgo/lnetgo/wire"
)

// onEthernet moves the test to a host with an interface for each of the suite's
// NIDs, or returns nil. Its routes send their packets through the switch:
//
//	eth0 10.0.0.1 --+
//	eth1 10.0.0.2 --+-- switch
//	eth2 10.0.0.3 --+
func onEthernet(t *testing.T, mtu int) (*nstest.Host, map[wire.NID]*nstest.Port) {
	host := nstest.Inside(t)
	if host == nil {
		return nil, nil
	}
	host.Sysctl(t, "net.ipv4.conf.all.accept_local", "1")
	host.Sysctl(t, "net.ipv4.conf.all.arp_ignore", "1")
	host.IP(t, "rule add pref 100 lookup local")
	host.IP(t, "rule del pref 0")
	sw, ports := host.Lab().Switch(t), map[wire.NID]*nstest.Port{}
	for i, nid := range suiteNIDs {
		ports[nid] = host.Plug(t, sw, nid.Addr().String()+"/24")
		ports[nid].SetMTU(t, mtu)
		ports[nid].Outer.SetMTU(t, mtu)
		host.IP(t, fmt.Sprintf("route add 10.0.0.0/24 dev eth%d table %d", i, 10+i))
		host.IP(t, fmt.Sprintf("rule add pref 10 from %s iif lo table %d", nid.Addr(), 10+i))
	}
	return host, ports
}

func TestSoftwareConformance(t *testing.T) {
	for name, test := range map[string]struct {
		verbs      Verbs
		mtu        int
		processors int // 0 for all
	}{
		"auto": {Auto, 1500, 0},
		"xdp":  {XDP, 9000, 0},
		// With one processor nothing polls, so a lost wake-up of any socket would show.
		"xdpOnOneProcessor": {XDP, 9000, 1},
	} {
		t.Run(name, func(t *testing.T) {
			host, ports := onEthernet(t, test.mtu)
			if host == nil {
				return
			}
			before := runtime.GOMAXPROCS(test.processors)
			t.Cleanup(func() { runtime.GOMAXPROCS(before) })
			lndtest.Run(t, lndtest.Backend{
				SurvivesGoexit: true, ReportsOpened: true, NIDs: suiteNIDs, NewDriver: func(*testing.T) lnd.Driver { return &Driver{Verbs: test.verbs} },
				SetLink: func(t *testing.T, nid wire.NID, up bool) {
					if up {
						ports[nid].Outer.Up(t)
					} else {
						ports[nid].Outer.Down(t)
					}
				},
				SetCut: func(t *testing.T, nid wire.NID, cut bool) {
					if cut {
						ports[nid].Detach(t)
					} else {
						ports[nid].Attach(t)
					}
				},
			})
		})
	}
}

// smallLink has the receive buffer of a host with the usual net.core.rmem_max.
type smallLink struct{ packet.Link }

func (smallLink) Capacity() int { return 156 << 10 }

// wrappingUDP returns a driver on UDP sockets whose links pass through wrap.
func wrappingUDP(wrap func(packet.Link) packet.Link) *Driver {
	open := func(c packet.Config) (packet.Link, error) {
		link, err := udp.Open(c)
		return wrap(link), err
	}
	return &Driver{openStack: func(netip.Addr) (verbs.Stack, error) {
		return roce.New(roce.Options{Driver: "udp", Open: open}), nil
	}}
}

// mtuLink reports the MTU with which each of its paths starts.
type mtuLink struct {
	packet.Link
	started *atomic.Int64
}

type mtuPath struct {
	packet.Path
	started *atomic.Int64
}

func (l mtuLink) NewPath(to netip.Addr, class uint8) (packet.Path, error) {
	path, err := l.Link.NewPath(to, class)
	return mtuPath{path, l.started}, err
}

func (p mtuPath) Start(mtu int) int {
	p.started.Store(int64(mtu))
	return p.Path.Start(mtu)
}

func TestSoftware(t *testing.T) {
	host, ports := onEthernet(t, 9000)
	if host == nil {
		return
	}
	run := func(name string, test func(*rig)) {
		t.Run(name, func(t *testing.T) { test(&rig{TB: t, openStack: new(Driver).newStack}) })
	}
	for name, test := range exposureTests {
		run("Exposure/"+name, test)
	}
	for _, kind := range []Verbs{UDP, XDP} {
		run("Loss/"+kind.String(), func(r *rig) {
			for _, port := range ports {
				port.Outer.Lose(r, 3)
				defer port.Outer.Lose(r, 0)
			}
			driver := &Driver{Verbs: kind}
			a, b := r.openWith(driver, nidA), r.openWith(driver, nidB)
			flood(r, 8, a, b)
			equal(r, "Info.Verbs", a.ni.Info().Verbs, kind.String())
			equal(r, "path_mtu", a.counter("path_mtu"), 4096)
			equal(r, "there were resends", a.counter("retransmits_total")+b.counter("retransmits_total") > 0, true)
			equal(r, "packets with a bad ICRC", a.counter("dropped_icrc_total"), 0)
			bypassed := min(a.counter("xdp_packets_sent_total"), a.counter("xdp_packets_received_total"))
			equal(r, "most packets passed the kernel by", bypassed > 1024, kind == XDP)
		})
	}
	run("TheLinkIsToldThePathMTU", func(r *rig) {
		var started atomic.Int64
		driver := wrappingUDP(func(l packet.Link) packet.Link { return mtuLink{l, &started} })
		flood(r, 1, r.openWith(driver, nidA), r.open(nidB))
		equal(r, "the MTU", started.Load(), 4096)
	})
	run("OneSinkAtATime", func(r *rig) {
		small := wrappingUDP(func(l packet.Link) packet.Link { return smallLink{l} })
		a, b, c := r.openWith(small, nidA), r.open(nidB), r.open(nidC)
		flood(r, 4, a, b, c)
		equal(r, "sinks have waited", a.counter("sink_waits_total") > 0, true)

		// A peer that leaves its sink empty does not keep the budget.
		b.put(nidA, pattern(wire.MTU))
		rx := a.arrived()
		ports[nidB].Detach(r)
		defer ports[nidB].Attach(r)
		rx.Accept(r.lastID.Add(1), lnd.Bytes(make([]byte, wire.MTU)))
		c.reaches(a, wire.MTU)
	})
	run("IdleConnectionsSleep", func(r *rig) {
		a, b := r.open(nidA), r.open(nidB)
		a.reaches(b, wire.MTU)
		testproc.Eventually(r, func() error {
			var before, after unix.Rusage
			r.must(unix.Getrusage(unix.RUSAGE_SELF, &before))
			time.Sleep(300 * time.Millisecond)
			r.must(unix.Getrusage(unix.RUSAGE_SELF, &after))
			if used, wakeUps := after.Utime.Nano()+after.Stime.Nano()-before.Utime.Nano()-before.Stime.Nano(), after.Nvcsw-before.Nvcsw; used > 3e6 || wakeUps > 20 {
				return fmt.Errorf("the idle process used %v and woke %d times", time.Duration(used), wakeUps)
			}
			return nil
		})
	})
	run("PeerFailures", func(r *rig) {
		a, err := r.tryOpen(new(Driver), lnd.Config{NID: nidA, Timeout: 20 * time.Second})
		r.must(err)
		fails := func(to string, status lnd.Status, causes ...any) {
			r.Helper()
			a.put(wire.MustParseNID(to), nil)
			r.fails(a.sent(), status, causes...)
		}
		host.Sysctl(r, "net.ipv4.neigh.eth0.retrans_time_ms", "100")
		fails("10.0.0.99@o2ib", lnd.AddressError, "address resolution failed")
		fails("10.9.0.1@o2ib", lnd.Unreachable, "network is unreachable")
		fails("10.0.0.3@o2ib", lnd.ConnectError, ErrNoRoCE, "4791")
		ports[nidB].SetMTU(r, 1500)
		defer ports[nidB].SetMTU(r, 9000)
		b := r.open(nidB)
		fails("10.0.0.2@o2ib", lnd.Rejected, ErrMTU, "eth0")
		b.put(nidA, nil)
		r.fails(b.sent(), lnd.ConnectError, ErrNoListener)
	})
	run("Refusals", func(r *rig) {
		_, err := r.tryOpen(new(Driver), lnd.Config{NID: wire.MustParseNID("10.0.0.99@o2ib")})
		r.explains(err, lnd.ErrNoInterface, "no interface")
		_, err = r.tryOpen(&Driver{Verbs: XDP}, lnd.Config{NID: wire.MustParseNID("127.0.0.1@o2ib")})
		r.explains(err, lnd.ErrNoInterface, "--verbs udp")
		a := r.open(nidA)
		_, err = r.tryOpen(new(Driver), lnd.Config{NID: nidA})
		r.explains(err, lnd.ErrInUse, "dev eth0")
		r.must(a.ni.Close())

		holder, err := net.ListenPacket("udp4", ":4791")
		r.must(err)
		defer holder.Close()
		_, err = r.tryOpen(new(Driver), lnd.Config{NID: nidA})
		r.explains(err, lnd.ErrInUse, "UDP port 4791", "rdma_rxe", "dev eth0")
	})
}

func TestOnlyAutoChecksAnEthernetInterface(t *testing.T) {
	host := nstest.Inside(t)
	if host == nil {
		return
	}
	host.Plug(t, host.Lab().Switch(t), "10.0.0.1/24")
	if _, err := Check(t.Context(), "eth0"); err == nil {
		t.Error("it has passed for an RDMA device")
	}
	results, err := Auto.Check(t.Context(), "eth0")
	if err != nil || len(results) != 1 || results[0].Err() != nil || results[0].Verbs != UDP {
		t.Errorf("got %+v, %v", results, err)
	}
}
