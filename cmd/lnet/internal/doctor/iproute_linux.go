package doctor

import (
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink"
)

// neighbour is for a peer that has just been sent to. An entry that is being
// checked again says nothing yet: the host may have gone since it was made.
func neighbour(link int, peer netip.Addr) neighbourState {
	entries, _ := netlink.NeighList(link, netlink.FAMILY_ALL)
	for _, entry := range entries {
		switch {
		case !entry.IP.Equal(peer.AsSlice()):
		case entry.State&netlink.NUD_REACHABLE != 0:
			return neighbourAnswers
		case entry.State&(netlink.NUD_INCOMPLETE|netlink.NUD_FAILED) != 0:
			return neighbourSilent
		}
	}
	return neighbourUnknown
}

// countUnreachables returns how many ICMP "destination unreachable" messages have
// come. A firewall's and a closed port's refusals give the same errno otherwise.
func countUnreachables() (count int) {
	add := func(file, prefix string, pick func(lines [][]string) string) {
		text, _ := os.ReadFile(file)
		var lines [][]string
		for line := range strings.Lines(string(text)) {
			if strings.HasPrefix(line, prefix) {
				lines = append(lines, strings.Fields(line))
			}
		}
		if lines != nil {
			n, _ := strconv.Atoi(pick(lines))
			count += n
		}
	}
	add("/proc/net/snmp", "Icmp:", func(lines [][]string) string { // a line of names, then one of values
		values := lines[len(lines)-1]
		if i := slices.Index(lines[0], "InDestUnreachs"); i >= 0 && i < len(values) {
			return values[i]
		}
		return ""
	})
	add("/proc/net/snmp6", "Icmp6InDestUnreachs", func(lines [][]string) string { return lines[0][len(lines[0])-1] })
	return count
}
