package main

import (
	"errors"
	"net/netip"
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/devices"
	"github.com/lnetgo/lnetgo/rdma"
)

func TestDevicesTable(t *testing.T) {
	report := devices.Describe(nil, []rdma.Device{
		{Name: "mlx5_0", Driver: "mlx5", Firmware: "20.39.1002", Node: 1, Ports: []rdma.Port{{
			Number: 1, State: "active", LinkLayer: "InfiniBand", BitsPerSecond: 200e9, MTU: 4096,
			Interfaces: []string{"ib0"}, Addrs: []netip.Addr{netip.MustParseAddr("192.0.2.1")},
			Counters: map[string]uint64{"symbol_error": 3, "link_downed": 1, "port_rcv_errors": 0, "port_rcv_data": 99},
		}}},
		{Name: "mlx4_0", Driver: "mlx4", Node: -1, Unsupported: errors.New("mlx4_0 is driven by mlx4"), Ports: []rdma.Port{{
			Number: 1, State: "down", LinkLayer: "Ethernet", Addrs: []netip.Addr{netip.MustParseAddr("192.0.2.2")},
		}}},
	})
	report.Memlock = new(uint64(8 << 20))
	var out strings.Builder
	if err := printDevices(&out, report); err != nil {
		t.Fatal(err)
	}
	const want = `DEVICE  PORT  DRIVER  FIRMWARE    STATE   LINK        RATE        MTU   NUMA  INTERFACE  NIDS
mlx5_0  1     mlx5    20.39.1002  active  InfiniBand  200 Gbit/s  4096  1     ib0        192.0.2.1@o2ib
mlx4_0  1     mlx4    -           down    Ethernet    -           -     -     -          -

mlx5_0 port 1 errors: link_downed 1, symbol_error 3
mlx4_0 is driven by mlx4
mlx4_0 port 1 errors: none
locked memory limit: 8 MiB
`
	if out.String() != want {
		t.Errorf("got\n%s\nwant\n%s", &out, want)
	}
}
