package linkwatch_test

import (
	"errors"
	"net/netip"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/lnetgo/lnetgo/internal/linkwatch"
	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/lnd"
)

func TestFindsLoopbackAndNamesAMissingAddress(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	var w linkwatch.Watcher
	if _, err := w.Watch(netip.MustParseAddr("203.0.113.77"), nil); !errors.Is(err, lnd.ErrNoInterface) {
		t.Errorf("an address of no interface gave %v", err)
	}
	for _, addr := range []string{"127.0.0.1", "127.3.2.1"} {
		l, err := w.Watch(netip.MustParseAddr(addr), func(bool) {})
		if err != nil {
			t.Fatal(err)
		}
		defer l.Close()
		if l.Name != "lo" || !l.Up {
			t.Errorf("%s is on %+v", addr, l.Interface)
		}
	}
}

func TestReportsChanges(t *testing.T) {
	host := nstest.Inside(t)
	if host == nil {
		return
	}
	port := host.Plug(t, host.Lab().Switch(t), "10.0.0.1/24")
	var w linkwatch.Watcher
	states := make(chan bool, 16)
	l, err := w.Watch(netip.MustParseAddr("10.0.0.1"), func(up bool) { states <- up })
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	other, err := w.Watch(netip.MustParseAddr("127.0.0.1"), func(bool) { t.Error("the loopback changed") })
	if err != nil {
		t.Fatal(err)
	}
	defer other.Close()
	if l.Name != "eth0" || !l.Up {
		t.Fatalf("found %+v", l.Interface)
	}
	for _, step := range []struct {
		name string
		do   func(testing.TB)
		up   bool
	}{
		{"cable pulled", port.Outer.Down, false},
		{"cable back", port.Outer.Up, true},
		{"disabled", port.Down, false},
		{"enabled", port.Up, true},
		{"address removed", func(t testing.TB) { host.IP(t, "addr del 10.0.0.1/24 dev eth0") }, false},
		{"address back", func(t testing.TB) { port.AddAddress(t, "10.0.0.1/24") }, true},
	} {
		step.do(t)
		select {
		case up := <-states:
			if up != step.up {
				t.Fatalf("%s: up is %v", step.name, up)
			}
		case <-time.After(30 * time.Second):
			t.Fatalf("%s: no report", step.name)
		}
	}
}
