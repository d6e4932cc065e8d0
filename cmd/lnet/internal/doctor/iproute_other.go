//go:build !linux

package doctor

import "net/netip"

func neighbour(int, netip.Addr) neighbourState { return neighbourUnknown }

func countUnreachables() int { return 0 }
