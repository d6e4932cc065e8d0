//go:build !linux

package linkwatch

import (
	"io"
	"net"
	"net/netip"
)

func subscribe() (io.ReadCloser, error) { return nil, nil }

func awaitEvent(io.Reader) bool { return false }

func listHolders() ([]holder, error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	var holders []holder
	for _, i := range interfaces {
		addrs, err := i.Addrs()
		if err != nil {
			return nil, err
		}
		for _, a := range addrs {
			if prefix, err := netip.ParsePrefix(a.String()); err == nil {
				// A link called down now would never be reported up.
				holders = append(holders, holder{Interface: Interface{Name: i.Name, Index: i.Index, Up: true}, prefix: prefix})
			}
		}
	}
	return holders, nil
}
