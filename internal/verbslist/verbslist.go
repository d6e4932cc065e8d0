// Package verbslist builds the "verbs" field of a result: a list such as "kernel,udp"
// of what carried its o2ib traffic. With it, a figure of RoCE in software is not
// taken for an adapter's.
package verbslist

import (
	"slices"
	"strings"
)

// PeerCounter names the counter in which an o2ib NI counts its connections to peers
// that use RoCE in software with those verbs.
func PeerCounter(verbs string) string { return verbs + "_peer_connections_total" }

// OfPeers lists the verbs in software that an NI's peers have used, from its counters.
func OfPeers(counters map[string]uint64) (list string) {
	for _, verbs := range []string{"udp", "xdp"} {
		if counters[PeerCounter(verbs)] > 0 {
			list = Join(list, verbs)
		}
	}
	return list
}

// Join returns the union of lists, sorted.
func Join(lists ...string) string {
	names := strings.FieldsFunc(strings.Join(lists, ","), func(r rune) bool { return r == ',' })
	slices.Sort(names)
	return strings.Join(slices.Compact(names), ",")
}
