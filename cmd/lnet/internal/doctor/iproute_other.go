//go:build !linux

package doctor

import (
	"errors"
	"net/netip"
)

func routeFrom(_, _ netip.Addr) (ipRoute, error) { return ipRoute{}, errors.ErrUnsupported }

func neighbour(int, netip.Addr) neighbourState { return neighbourUnknown }

func countUnreachables() int { return 0 }
