package doctor

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/lnetgo/lnetgo/internal/hostnet"
	"github.com/lnetgo/lnetgo/wire"
)

type neighbourState uint8

const (
	neighbourUnknown neighbourState = iota
	neighbourAnswers                // ARP or neighbour discovery
	neighbourSilent
)

// readHost lists the interfaces. A failure leaves less evidence, and no more.
func readHost() hostnet.List {
	host, _ := hostnet.Interfaces()
	return host
}

// attachment is one address of an interface.
type attachment struct {
	device string
	netip.Prefix
}

func attachments(host hostnet.List, keep func(attachment) bool) (all []attachment) {
	for _, i := range host {
		for _, addr := range i.Addrs {
			if a := (attachment{i.Name, addr.Prefix}); i.Enabled && keep(a) {
				all = append(all, a)
			}
		}
	}
	return all
}

// subnetMates returns the attachment of addr, and those of other devices in its subnet.
func subnetMates(host hostnet.List, addr netip.Addr) (own attachment, mates []attachment) {
	found := attachments(host, func(a attachment) bool { return a.Addr() == addr })
	if len(found) == 0 {
		return own, nil
	}
	own = found[0]
	return own, attachments(host, func(a attachment) bool {
		return a.device != own.device && a.Masked() == own.Masked() && a.Addr() != addr && addr.IsGlobalUnicast()
	})
}

// strangerIn returns an address of a's subnet that is not this host's.
func strangerIn(host hostnet.List, a attachment) (netip.Addr, bool) {
	addr := a.Masked().Addr().Next()
	for attachments(host, func(own attachment) bool { return own.Addr() == addr }) != nil {
		addr = addr.Next()
	}
	return addr, a.Contains(addr)
}

// findDetour returns a finding if packets from local to peer would leave by
// another interface than the one that has local. LNet binds only to an address,
// and leaves the choice of interface to IP routing.
func findDetour(host hostnet.List, local wire.NID, peer netip.Addr) *Finding {
	source := local.Addr()
	own, mates := subnetMates(host, source)
	route, err := hostnet.RouteFrom(source, peer)
	if err != nil || route.Local || route.Device == own.device || own.device == "" || own.device == "lo" {
		return nil
	}
	f := certain(WrongInterface,
		fmt.Sprintf("put the network on %s, with networks=%[4]s(%[1]s), or route by %[2]s: `ip route add %[3]s dev %[2]s`", route.Device, own.device, peer, local.Net()),
		"the wrong interface: LNet uses %s (%s), but IP routing reaches %s by %s", own.device, source, peer, route.Device)
	if slices.ContainsFunc(mates, func(a attachment) bool { return a.device == route.Device }) {
		f = certain(SharedSubnet,
			fmt.Sprintf("give each its own table, as in `ip rule add from %s table 101; ip route add %s dev %s table 101`, "+
				"and set arp_ignore=1 and arp_announce=2 on both", source, own.Masked(), own.device),
			"no source routing: %s and %s are both in %s, so what %s sends leaves by %[2]s", own.device, route.Device, own.Masked(), source)
	}
	return &f
}

// gather adds what this host's tables say of the way from source to peer.
func (v *evidence) gather(host hostnet.List, source wire.NID, peer netip.Addr) {
	v.detour = findDetour(host, source, peer)
	if route, err := hostnet.RouteFrom(source.Addr(), peer); err == nil && !route.Local && !route.Gateway.IsValid() {
		v.neighbour = neighbour(route.Index, peer)
	}
}
