package roce

import (
	"errors"
	"net/netip"
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/rdma/internal/roce/udp"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// Our request would make a server drop the connections of this host's kernel.
func TestNoDialOnceADeviceHasTakenTheAddress(t *testing.T) {
	host := nstest.Inside(t)
	if host == nil {
		return
	}
	host.Plug(t, host.Lab().Switch(t), "192.0.2.7/24")
	s := New(Options{Driver: "udp", Open: udp.Open})
	defer func() { _ = s.Close() }()
	route := verbs.Route{Local: netip.MustParseAddrPort("192.0.2.7:0"), Remote: netip.MustParseAddrPort("192.0.2.1:987")}
	if _, err := s.Resolve(t.Context(), route); err != nil {
		t.Fatal(err)
	}
	check := &s.devices[route.Local.Addr()].adapter.check
	check.sysfs, check.next = fakeSysfs(t), now()
	if _, err := s.Resolve(t.Context(), route); !errors.Is(err, verbs.ErrAddrInUse) || !strings.Contains(err.Error(), "rxe0") {
		t.Errorf("the dial gave %v", err)
	}
}
