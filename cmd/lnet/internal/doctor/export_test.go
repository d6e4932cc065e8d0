package doctor

import "net/netip"

// FirewallBlocks judges a dial from 10.0.0.2 to port 988 of 10.0.0.1 on eth0.
func FirewallBlocks(ruleset []byte) bool {
	return parseFirewall(ruleset).blocks(packet{from: netip.MustParseAddr("10.0.0.2"), to: netip.MustParseAddr("10.0.0.1"), port: 988, device: "eth0"}) != ""
}
