package nstest

import (
	"fmt"
	"net"
	"net/netip"
	"sync/atomic"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
)

// maxMTU is the MTU of switch ports, so that the hosts' own MTUs decide.
const maxMTU = 9000

// A Lab is a set of hosts and the switches between them.
type Lab struct {
	// Fabric is the namespace that holds the switches. It has no address.
	Fabric *Host

	names atomic.Int32
}

// New returns an empty lab.
func New(t testing.TB) *Lab {
	t.Helper()
	lab := new(Lab)
	lab.Fabric = newHost(t, lab, "fabric")
	lab.Fabric.Sysctl(t, "net.ipv6.conf.default.disable_ipv6", "1")
	return lab
}

// Pair returns two hosts joined by a veth pair: eth0 has 10.0.0.1/24 and
// fd00::1/64 on a, and 10.0.0.2/24 and fd00::2/64 on b.
func Pair(t testing.TB) (a, b *Host) {
	t.Helper()
	lab := New(t)
	a, b = lab.Host(t, "a"), lab.Host(t, "b")
	nicA, nicB := Cable(t, a, b)
	nicA.AddAddress(t, "10.0.0.1/24", "fd00::1/64")
	nicB.AddAddress(t, "10.0.0.2/24", "fd00::2/64")
	return a, b
}

// Host adds a host with no interface but its loopback.
func (lab *Lab) Host(t testing.TB, name string) *Host {
	t.Helper()
	return newHost(t, lab, name)
}

// LinkName returns a name that no link of the fabric has.
func (lab *Lab) LinkName(prefix string) string {
	return fmt.Sprint(prefix, lab.names.Add(1))
}

// A Switch is an Ethernet bridge: one rail.
type Switch struct {
	// Name is the bridge's name in the lab's Fabric, where it can be captured.
	Name string

	lab   *Lab
	index int
}

// Switch adds a switch.
func (lab *Lab) Switch(t testing.TB) *Switch {
	t.Helper()
	// Snooping would hold back IPv6 neighbour discovery at first.
	bridge := &netlink.Bridge{LinkAttrs: attrs(lab.LinkName("sw")), MulticastSnooping: new(false)}
	lab.Fabric.addLink(t, bridge)
	return &Switch{Name: bridge.Name, lab: lab, index: bridge.Index}
}

// Adopt makes a port of a link that is already in the fabric, such as a tap.
func (sw *Switch) Adopt(t testing.TB, link string) *Port {
	t.Helper()
	p := &Port{sw: sw, Outer: &NIC{Name: link, host: sw.lab.Fabric}}
	p.Outer.SetMTU(t, maxMTU)
	p.Attach(t)
	p.Outer.Up(t)
	return p
}

// Plug gives the host its next interface (eth0, eth1, ...) on a switch, with
// addresses such as "10.0.0.1/24" and "fd00::1/64".
func (h *Host) Plug(t testing.TB, sw *Switch, addresses ...string) *Port {
	t.Helper()
	nic, outer := h.nextNIC(), &NIC{Name: h.lab.LinkName("port"), host: h.lab.Fabric}
	join(t, nic, outer)
	p := sw.Adopt(t, outer.Name)
	p.NIC = nic
	nic.AddAddress(t, addresses...)
	return p
}

// Cable joins the next interfaces of two hosts with a veth pair.
func Cable(t testing.TB, a, b *Host) (onA, onB *NIC) {
	t.Helper()
	onA, onB = a.nextNIC(), b.nextNIC()
	join(t, onA, onB)
	return onA, onB
}

func (h *Host) nextNIC() *NIC {
	h.nics++
	return &NIC{Name: fmt.Sprint("eth", h.nics-1), host: h}
}

func join(t testing.TB, a, b *NIC) {
	t.Helper()
	// The kernel reports a veth's carrier up to a second late when both ends
	// have the same index, so indexes are unique in the lab.
	own := attrs(a.Name)
	own.Index = 1000 + int(a.host.lab.names.Add(1))
	a.host.addLink(t, &netlink.Veth{
		LinkAttrs: own, PeerName: b.Name, PeerNamespace: netlink.NsFd(b.host.ns), PeerTxQLen: -1,
	})
	b.Up(t)
	a.awaitRunning(t)
	b.awaitRunning(t)
}

func attrs(name string) netlink.LinkAttrs {
	a := netlink.NewLinkAttrs()
	a.Name, a.Flags = name, net.FlagUp
	return a
}

func (h *Host) addLink(t testing.TB, link netlink.Link) {
	t.Helper()
	if err := h.enter(func() error { return netlink.LinkAdd(link) }); err != nil {
		t.Fatalf("%s: add %s %s: %v", h.Name, link.Type(), link.Attrs().Name, err)
	}
}

// A NIC is a network interface of a host.
type NIC struct {
	Name string
	host *Host
}

// AddAddress adds addresses such as "10.0.0.1/24".
func (n *NIC) AddAddress(t testing.TB, addresses ...string) {
	t.Helper()
	for _, text := range addresses {
		n.host.Configure(t, n.Name, func(link netlink.Link) error {
			addr, err := netlink.ParseAddr(text)
			if err != nil {
				return err
			}
			if netip.MustParsePrefix(text).Addr().Is6() {
				addr.Flags = unix.IFA_F_NODAD
			}
			return netlink.AddrAdd(link, addr)
		})
	}
}

// Down takes the interface down, which also removes its routes and IPv6
// addresses. The other end of the cable loses its carrier.
func (n *NIC) Down(t testing.TB) {
	t.Helper()
	n.host.Configure(t, n.Name, netlink.LinkSetDown)
}

// Up undoes Down.
func (n *NIC) Up(t testing.TB) {
	t.Helper()
	n.host.Configure(t, n.Name, netlink.LinkSetUp)
}

// SetMTU sets the MTU, which starts at 1500 on a host.
func (n *NIC) SetMTU(t testing.TB, mtu int) {
	t.Helper()
	n.host.Configure(t, n.Name, func(link netlink.Link) error { return netlink.LinkSetMTU(link, mtu) })
}

// Counters returns the bytes that the interface has sent and received.
func (n *NIC) Counters(t testing.TB) (sent, received uint64) {
	t.Helper()
	n.host.Configure(t, n.Name, func(link netlink.Link) error {
		stats := link.Attrs().Statistics
		sent, received = stats.TxBytes, stats.RxBytes
		return nil
	})
	return sent, received
}

// awaitRunning waits for the kernel to notice the carrier, which it does in
// the background; packets sent before then are dropped.
func (n *NIC) awaitRunning(t testing.TB) {
	t.Helper()
	testproc.Eventually(t, func() error {
		var state netlink.LinkOperState
		n.host.Configure(t, n.Name, func(link netlink.Link) error {
			state = link.Attrs().OperState
			return nil
		})
		if state != netlink.OperUp {
			return fmt.Errorf("%s: %s is %v", n.host.Name, n.Name, state)
		}
		return nil
	})
}
