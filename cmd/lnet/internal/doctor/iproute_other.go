//go:build !linux

package doctor

import "net/netip"

func neighbour(int, netip.Addr) neighbourState { return neighbourUnknown }

func countUnreachables() int { return 0 }

func findPortHolder(int) (portHolder, bool) { return portHolder{}, false }

func readConnections(netip.Addr) connections { return connections{} }
