package hostnet

import (
	"errors"
	"net"
	"net/netip"
	"syscall"
)

// Route is the way that a packet would leave.
type Route struct {
	Device  string
	Index   int        // of the device
	Gateway netip.Addr // zero on a local link
	Local   bool       // the packet stays in this host
}

// SourceFor returns the address from which IP routing would reach peer. If source
// is not the zero Addr, it looks only for a route from that address. The error is
// a bare syscall.Errno where the system gave one, such as ENETUNREACH.
func SourceFor(source, peer netip.Addr) (netip.Addr, error) {
	// Connecting a UDP socket looks the route up on any system, and sends nothing.
	const anyPort = 9
	var local *net.UDPAddr
	if source.IsValid() {
		local = net.UDPAddrFromAddrPort(netip.AddrPortFrom(source, 0))
	}
	socket, err := net.DialUDP("udp", local, net.UDPAddrFromAddrPort(netip.AddrPortFrom(peer, anyPort)))
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return netip.Addr{}, errno
	} else if err != nil {
		return netip.Addr{}, err
	}
	defer func() { _ = socket.Close() }()
	return socket.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap(), nil
}
