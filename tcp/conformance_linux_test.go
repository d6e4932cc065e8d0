package tcp_test

import (
	"fmt"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/wire"
)

func TestConformance(t *testing.T) {
	for name, configure := range map[string]func(*tcp.Driver){
		"Default":   func(*tcp.Driver) {},
		"BusyPoll":  func(d *tcp.Driver) { d.BusyPoll = true },
		"V2Checked": func(d *tcp.Driver) { d.Version, d.Checksum, d.ConnsPerPeer = 2, true, 2 },
	} {
		t.Run(name, func(t *testing.T) {
			lndtest.Run(t, lndtest.Backend{
				NIDs: []wire.NID{loopbackNID(), loopbackNID(), loopbackNID()}, SharesNIDs: true, SurvivesGoexit: true, ReportsOpened: true,
				NewDriver: func(t *testing.T) lnd.Driver {
					d := &tcp.Driver{Port: testenv.FreePort(t)}
					configure(d)
					return d
				},
			})
		})
	}
}

// In a namespace the suite gets port 988, IPv6, and links to cut. Each NID has an
// interface of its own, though the traffic between them stays on the loopback.
func TestConformanceOnPort988(t *testing.T) {
	for name, pattern := range map[string]string{"IPv4": "10.0.0.%d", "IPv6": "fd00::%d"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel() // in a process of its own
			host := nstest.Inside(t)
			if host == nil {
				return
			}
			sw := host.Lab().Switch(t)
			var nids []wire.NID
			ports := map[wire.NID]*nstest.Port{}
			for i := range 3 {
				nid := wire.MustParseNID(fmt.Sprintf(pattern+"@tcp", i+1))
				nids, ports[nid] = append(nids, nid), host.Plug(t, sw, fmt.Sprintf("%s/%d", nid.Addr(), nid.Addr().BitLen()))
			}
			lndtest.Run(t, lndtest.Backend{
				NIDs: nids, SharesNIDs: true,
				NewDriver: func(*testing.T) lnd.Driver { return &tcp.Driver{} },
				SetLink: func(t *testing.T, nid wire.NID, up bool) {
					if up {
						ports[nid].Outer.Up(t)
					} else {
						ports[nid].Outer.Down(t)
					}
				},
				SetCut: func(t *testing.T, nid wire.NID, cut bool) {
					family := map[bool]string{true: "ip", false: "ip6"}[nid.Addr().Is4()]
					if cut {
						host.Firewall(t, fmt.Sprint(family, " saddr ", nid.Addr(), " drop"), fmt.Sprint(family, " daddr ", nid.Addr(), " drop"))
					} else {
						host.Firewall(t)
					}
				},
			})
		})
	}
}
