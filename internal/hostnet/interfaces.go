// Package hostnet reads this host's network: its interfaces and their addresses,
// its IP routes, and what sysfs says of devices and of kernel LNet. Nothing in it
// needs privilege or sends a packet.
package hostnet

import (
	"fmt"
	"net/netip"
	"slices"
)

// Interface is a network interface at one moment.
type Interface struct {
	Name       string
	Index, MTU int
	Enabled    bool // an administrator has set it up
	Up         bool // it is enabled and has a carrier
	Loopback   bool
	Addrs      []Addr
}

// Addr is one address of an interface, with the length of its subnet.
type Addr struct {
	netip.Prefix
	// Label is an alias such as "eth0:1", or empty.
	Label string
}

// List is the interfaces of a host, in the kernel's order.
type List []Interface

// Interfaces lists this host's interfaces, whether they are up or not.
func Interfaces() (List, error) {
	list, err := listInterfaces()
	if err != nil {
		return nil, fmt.Errorf("listing network interfaces: %w", err)
	}
	return list, nil
}

// Named returns the interface of that name.
func (l List) Named(name string) (Interface, bool) {
	return l.first(func(i Interface) bool { return i.Name == name })
}

func (l List) first(match func(Interface) bool) (Interface, bool) {
	if at := slices.IndexFunc(l, match); at >= 0 {
		return l[at], true
	}
	return Interface{}, false
}

// Holding returns the interface that has addr, and the subnet of addr there. If
// several have it, one that is up comes first. A loopback interface has every
// address of its IPv4 subnets, such as 127.0.0.2.
func (l List) Holding(addr netip.Addr) (holder Interface, subnet netip.Prefix, ok bool) {
	for _, i := range l {
		for _, a := range i.Addrs {
			exact := a.Addr() == addr
			if exact && i.Up {
				return i, a.Masked(), true
			}
			if exact || !ok && i.Loopback && addr.Is4() && a.Contains(addr) {
				holder, subnet, ok = i, a.Masked(), true
			}
		}
	}
	return holder, subnet, ok
}
