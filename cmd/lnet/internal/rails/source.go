package rails

import (
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/lnetgo/lnetgo/internal/hostnet"
	"github.com/lnetgo/lnetgo/lnd"
)

// ErrNoIPRoute is wrapped by the error of SourceAddr.
var ErrNoIPRoute = errors.New("no IP route")

// SourceAddr asks IP routing which address it would use. It sends nothing.
func SourceAddr(to netip.Addr) (netip.Addr, error) {
	source, err := hostnet.SourceFor(netip.Addr{}, to)
	if err == nil || errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE) {
		return source, err
	}
	return netip.Addr{}, &lnd.Error{
		Stage: lnd.StageRoute, Err: fmt.Errorf("%w to %s: %v", ErrNoIPRoute, to, err), Cure: "check the address and this host's IP routes",
	}
}
