package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/lnetgo/lnetgo/internal/hostnet"
	"github.com/lnetgo/lnetgo/internal/rocewire"
	"github.com/lnetgo/lnetgo/internal/units"
	"github.com/lnetgo/lnetgo/rdma"
	"github.com/lnetgo/lnetgo/wire"
)

// needsNoDevice reports whether RoCE in software carries every o2ib NI of the run.
func (e *exam) needsNoDevice(devices []rdma.Device) bool {
	nis := slices.Clone(e.NIs)
	if len(nis) == 0 {
		nis = asNIs(e.sourcesByRouting())
	}
	count := 0
	for _, ni := range nis {
		if ni.Net.Type() == wire.O2IB && ni.NID.IsValid() {
			if count++; !e.rdma.Verbs.For(ni.NID.Addr()).InSoftware() {
				return false
			}
		}
	}
	// Without any NI, what is missing is an interface or a route.
	return count > 0 || e.rdma.Verbs.InSoftware() || e.rdma.Verbs == rdma.Auto && len(devices) == 0
}

func (p *probe) inSoftware() bool {
	verbs, _ := rdma.ParseVerbs(p.ni.Info().Verbs)
	return verbs.InSoftware()
}

// checkSoftware says what differs on an NI that has no RDMA device.
func (e *exam) checkSoftware(p *probe) {
	severity := Warned
	if e.rdma.Verbs != rdma.Auto {
		severity = Noted
	} else if e.Kernel != nil { // its configuration cannot work
		severity = Failed
	}
	e.step("RDMA", severity, 0, "%s has no RDMA device, so it uses RoCE in software (--verbs %s)", p.id.NID, p.ni.Info().Verbs)
	e.find(severity, certain(NoRDMADevice,
		fmt.Sprintf("to mount, load the adapter's driver (mlx5_ib) or make a Soft-RoCE device with `rdma link add rxe0 type rxe netdev %s`", p.device),
		"%s has no RDMA device: lnet needs none, but a kernel mount on this host would", p.device))

	room := int64(p.counter("sink_budget_bytes"))
	if room >= wire.MTU {
		e.step("buffer", Passed, 0, "%s of packets can wait to be read", units.Bytes(room))
		return
	}
	e.step("buffer", Warned, 0, "only %s of packets can wait to be read", units.Bytes(room))
	e.find(Warned, certain(SmallBuffer, "run `sysctl -w net.core.rmem_max=16777216`, or grant CAP_NET_ADMIN",
		"net.core.rmem_max lets the socket hold only %s, so an adapter's transfers of 1 MiB overflow it; pings do not", units.Bytes(room)))
}

// diagnoseSoftware is for the errors that only RoCE in software gives.
func diagnoseSoftware(err error) (Finding, bool) {
	_, what, cure := split(err)
	switch {
	case errors.Is(err, rdma.ErrNoRoCE):
		return likely(NoRoCE, "check there that `rdma link` shows a RoCE device with that address, or use a tcp NID; a firewall that rejects the port looks the same",
			"the host has no RoCE v2 on that address: it refuses UDP port %d", rocewire.Port), true
	case errors.Is(err, rdma.ErrMTU):
		return certain(MTUMismatch, cure, "%s", what), true
	}
	return Finding{}, false
}

// investigateSilence looks on this host for why a request of RoCE in software has
// had no answer. An adapter's packets meet neither its firewall nor its NAT.
func (e *exam) investigateSilence(c *contact, guess Finding) Finding {
	us, peer := c.id.NID.Addr(), c.hop.NID.Addr()
	ctx, cancel := e.share(0.25)
	defer cancel()
	answer := packet{from: peer, to: us, port: rocewire.Port, device: c.device, udp: true}
	if blocker := readFirewall(ctx).blocks(answer); blocker != "" && c.ni.Info().Verbs == rdma.UDP.String() {
		return likely(FirewallDrops, fmt.Sprintf("let UDP port %d in: answers go to that port, so they look like a new flow", rocewire.Port),
			"this host's firewall drops RoCE: %s stops UDP port %d from %s", blocker, rocewire.Port, peer)
	}
	route, _ := hostnet.RouteFrom(us, peer)
	// A veth's link is its other end, as in a container.
	link := func(name string) string { return hostnet.Attribute(hostnet.Sysfs, "class/net", c.device, name) }
	virtual := link("iflink") != link("ifindex") && hostnet.Number(hostnet.Sysfs, "class/net", c.device, "speed") == vethSpeed
	if route.Gateway.IsValid() && us.IsPrivate() && (virtual || !peer.IsPrivate()) {
		return likely(NAT, "use the host's network, macvlan or routed addresses; without NAT, "+cmp.Or(guess.Cure, "check the firewalls"),
			"NAT is on the path from %s by the gateway %s, and RoCE's checksum covers the addresses; or a firewall drops UDP port %d", us, route.Gateway, rocewire.Port)
	}
	return guess
}

// vethSpeed is the speed in Mbit/s that every veth claims.
const vethSpeed = 10000
