package rivals

import (
	"flag"
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
)

var congestion = flag.String("congestion", "", "TCP's congestion control between namespaces, for lnet and its rivals alike, if not the host's")

// setCongestion names the algorithm in the hosts' routes, since a namespace may make
// only some algorithms its default.
func setCongestion(b *testing.B, hosts ...*nstest.Host) {
	if *congestion == "" {
		return
	}
	for _, host := range hosts {
		for route := range strings.Lines(host.Sh(b, "ip -4 route show | cut -d ' ' -f 1-3")) {
			host.IP(b, "route replace "+strings.TrimSpace(route)+" congctl "+*congestion)
		}
	}
}
