package config

import (
	"net/netip"
	"slices"

	"github.com/lnetgo/lnetgo/internal/hostnet"
	"github.com/lnetgo/lnetgo/wire"
)

// Host is the network interfaces of a machine, in the kernel's order. They
// give each NI its address, and decide which ip2nets rules apply.
type Host []Interface

// Interface is a network interface that is up, or an address label such as
// "eth0:1".
type Interface struct {
	Name  string
	Addrs []netip.Prefix // each address, with the length of its subnet
}

// LocalHost describes this machine. It needs no privilege.
func LocalHost() (Host, error) {
	links, err := hostnet.Interfaces()
	var host Host
	for _, link := range links {
		if !link.Enabled {
			continue
		}
		own := len(host)
		host = append(host, Interface{Name: link.Name})
		for _, a := range link.Addrs {
			if a.Label != "" {
				host = append(host, Interface{a.Label, []netip.Prefix{a.Prefix}})
			} else {
				host[own].Addrs = append(host[own].Addrs, a.Prefix)
			}
		}
	}
	return host, err
}

// named returns the interface of that name, which has no addresses if the host
// lacks it.
func (h Host) named(name string) Interface {
	if i := slices.IndexFunc(h, func(i Interface) bool { return i.Name == name }); i >= 0 {
		return h[i]
	}
	return Interface{Name: name}
}

// owner returns the name of the interface that has addr, or "".
func (h Host) owner(addr netip.Addr) string {
	for _, i := range h {
		if i.subnet(addr).IsValid() {
			return i.Name
		}
	}
	return ""
}

// external returns the interfaces that LNet considers when none is named.
func (h Host) external() Host {
	return slices.DeleteFunc(slices.Clone(h), func(i Interface) bool {
		addr := i.addrFor(wire.TCP)
		return !addr.IsValid() || addr.IsLoopback()
	})
}

// addrFor returns the address that LNet takes from i: its first IPv4 address
// or else, on TCP, its first routable IPv6 address.
func (i Interface) addrFor(t wire.NetType) (addr netip.Addr) {
	for _, p := range i.Addrs {
		if p.Addr().Is4() {
			return p.Addr()
		}
		if t == wire.TCP && !addr.IsValid() && !p.Addr().IsLinkLocalUnicast() {
			addr = p.Addr()
		}
	}
	return addr
}

// subnet returns the subnet in which i has addr, or the zero Prefix. The loopback
// has every address of its subnet.
func (i Interface) subnet(addr netip.Addr) netip.Prefix {
	for _, p := range i.Addrs {
		if p.Addr() == addr || p.Addr().IsLoopback() && p.Contains(addr) {
			return p.Masked()
		}
	}
	return netip.Prefix{}
}

// match returns the first address of i that lies in one of the ranges.
func (i Interface) match(ranges []wire.Pattern) (netip.Addr, bool) {
	for _, p := range i.Addrs {
		nid := wire.NIDFromAddr(wire.MakeNet(wire.TCP, 0), p.Addr())
		if !p.Addr().IsLinkLocalUnicast() && slices.ContainsFunc(ranges, func(r wire.Pattern) bool { return r.MatchNID(nid) }) {
			return p.Addr(), true
		}
	}
	return netip.Addr{}, false
}
