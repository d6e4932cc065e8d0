//go:build !linux

package retransmit

func readTCP() map[Addrs]totals { return nil }
