package hostnet

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
)

func TestListingAsksNothingOfVirtualFunctions(t *testing.T) {
	if size := len(linkRequest().Serialize()); size != unix.NLMSG_HDRLEN+unix.SizeofIfInfomsg {
		t.Errorf("the request has %d bytes, so it carries an attribute such as IFLA_EXT_MASK", size)
	}
}

func TestInterfacesAndRoutes(t *testing.T) {
	host := nstest.Inside(t)
	if host == nil {
		return
	}
	sw := host.Lab().Switch(t)
	host.Plug(t, sw, "10.0.0.1/24")
	host.Plug(t, sw, "10.1.0.1/16").Outer.Down(t)
	host.IP(t, "addr add 10.0.0.7/24 dev eth0 label eth0:1")
	host.IP(t, "link set eth0 mtu 1400")
	host.IP(t, "route add 192.0.2.0/24 via 10.0.0.9")
	addr := netip.MustParseAddr

	list, err := Interfaces()
	if err != nil {
		t.Fatal(err)
	}
	eth0, _ := list.Named("eth0")
	want := []Addr{{Prefix: netip.MustParsePrefix("10.0.0.1/24")}, {netip.MustParsePrefix("10.0.0.7/24"), "eth0:1"}}
	if !eth0.Up || eth0.Loopback || eth0.MTU != 1400 || len(eth0.Addrs) < 2 || !slices.Equal(eth0.Addrs[:2], want) {
		t.Errorf("eth0 is %+v", eth0)
	}
	if eth1, _ := list.Named("eth1"); !eth1.Enabled || eth1.Up {
		t.Errorf("without a cable, eth1 is %+v", eth1)
	}
	for text, want := range map[string]string{
		"10.0.0.7": "eth0 10.0.0.0/24 true", "10.1.0.1": "eth1 10.1.0.0/16 true",
		"127.9.9.9": "lo 127.0.0.0/8 true", "10.0.0.8": " invalid Prefix false",
	} {
		holder, subnet, ok := list.Holding(addr(text))
		if got := fmt.Sprint(holder.Name, " ", subnet, ok); got != want {
			t.Errorf("%s is held by %q, want %q", text, got, want)
		}
	}

	if r, err := RouteFrom(addr("10.0.0.1"), addr("192.0.2.1")); err != nil || r != (Route{"eth0", eth0.Index, addr("10.0.0.9"), false}) {
		t.Errorf("the route is %+v, %v", r, err)
	}
	if r, err := RouteFrom(addr("10.0.0.1"), addr("10.0.0.7")); err != nil || !r.Local {
		t.Errorf("the route to this host is %+v, %v", r, err)
	}
	if source, err := SourceFor(netip.Addr{}, addr("192.0.2.1")); err != nil || source != addr("10.0.0.1") {
		t.Errorf("the source is %s, %v", source, err)
	}
	if _, err := SourceFor(addr("10.0.0.7"), addr("198.51.100.1")); !errors.Is(err, unix.ENETUNREACH) {
		t.Errorf("without a route the error is %v", err)
	}
}

func TestReadKernelLNet(t *testing.T) {
	sysfs := t.TempDir()
	for _, step := range []struct{ file, text, want string }{
		{"module/other", "", "{false  0 0 [] false}"},
		{"module/lnet/parameters/accept_port", "1988\n", "{true  1988 1988 [] false}"},
		{"module/lnet/parameters/accept", "none\n", "{true none 1988 1988 [] false}"},
		{"module/lnet/parameters/accept_port_bulk", "988\n", "{true none 1988 988 [] false}"},
		{"kernel/debug/lnet/nis", "nid status\n0@lo up\n192.0.2.1@tcp up\n192.0.2.1@tcp up\n", "{true none 1988 988 [192.0.2.1@tcp] true}"},
	} {
		path := filepath.Join(sysfs, step.file)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(step.text), 0o600)); err != nil {
			t.Fatal(err)
		}
		if got := fmt.Sprint(ReadKernelLNet(sysfs)); got != step.want {
			t.Errorf("with %s it is %s, want %s", step.file, got, step.want)
		}
	}
}
