package rails

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"

	"github.com/lnetgo/lnetgo/lnd"
)

// ErrNoIPRoute is wrapped by the error of SourceAddr.
var ErrNoIPRoute = errors.New("no IP route")

// SourceAddr asks IP routing which address it would use. Connecting a UDP socket
// sends nothing.
func SourceAddr(to netip.Addr) (netip.Addr, error) {
	const anyPort = 9
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(to, anyPort)))
	if errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE) {
		return netip.Addr{}, err
	} else if err != nil {
		if errno, ok := errors.AsType[syscall.Errno](err); ok {
			err = errno
		}
		return netip.Addr{}, &lnd.Error{
			Stage: lnd.StageRoute, Err: fmt.Errorf("%w to %s: %v", ErrNoIPRoute, to, err), Cure: "check the address and this host's IP routes",
		}
	}
	defer conn.Close()
	return conn.LocalAddr().(*net.UDPAddr).AddrPort().Addr(), nil
}
