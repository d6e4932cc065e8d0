//go:build !linux

package hostnet

import (
	"errors"
	"net"
	"net/netip"
)

func listInterfaces() (list List, err error) {
	links, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	for _, link := range links {
		const up = net.FlagUp | net.FlagRunning
		i := Interface{
			Name: link.Name, Index: link.Index, MTU: link.MTU, Enabled: link.Flags&net.FlagUp != 0,
			Up: link.Flags&up == up, Loopback: link.Flags&net.FlagLoopback != 0,
		}
		addrs, _ := link.Addrs() // An interface that has gone has none.
		for _, a := range addrs {
			if prefix, err := netip.ParsePrefix(a.String()); err == nil {
				i.Addrs = append(i.Addrs, Addr{Prefix: prefix})
			}
		}
		list = append(list, i)
	}
	return list, nil
}

// RouteFrom works only on Linux.
func RouteFrom(_, _ netip.Addr) (Route, error) { return Route{}, errors.ErrUnsupported }
