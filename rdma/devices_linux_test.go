//go:build linux && (amd64 || arm64)

package rdma

import (
	"errors"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/internal/hostnet"
	"github.com/lnetgo/lnetgo/rdma/internal/kernel"
)

// connectXTree makes the sysfs of a host with an InfiniBand adapter of two ports,
// a RoCE adapter that udev has renamed, and a ConnectX-3.
func connectXTree(t *testing.T) string {
	const ipoib = "00:00:10:29:fe:80:00:00:00:00:00:00:0c:42:a1:03:00:00:00:0"
	root := t.TempDir()
	for name, text := range map[string]string{
		"infiniband/mlx5_0/device/driver":                "-> ../../bus/pci/drivers/mlx5_core",
		"infiniband/mlx5_0/device/numa_node":             "1",
		"infiniband/mlx5_0/fw_ver":                       "20.39.1002",
		"infiniband/mlx5_0/board_id":                     "MT_0000000223",
		"infiniband/mlx5_0/ports/1/state":                "1: DOWN",
		"infiniband/mlx5_0/ports/1/link_layer":           "InfiniBand",
		"infiniband/mlx5_0/ports/1/gids/0":               "fe80:0000:0000:0000:0c42:a103:0000:0001",
		"infiniband/mlx5_0/ports/2/state":                "4: ACTIVE",
		"infiniband/mlx5_0/ports/2/rate":                 "200 Gb/sec (4X HDR)",
		"infiniband/mlx5_0/ports/2/link_layer":           "InfiniBand",
		"infiniband/mlx5_0/ports/2/gids/0":               "fe80:0000:0000:0001:0c42:a103:0000:0002",
		"net/ib0/address":                                ipoib + "1",
		"net/ib1/address":                                ipoib + "2",
		"net/ib1.8001/address":                           ipoib + "2",
		"net/eth0/address":                               "0c:42:a1:00:00:02",
		"infiniband/rocep3s0/device/driver":              "-> ../../bus/pci/drivers/mlx5_core",
		"infiniband/rocep3s0/device/numa_node":           "-1",
		"infiniband/rocep3s0/ports/1/state":              "4: ACTIVE",
		"infiniband/rocep3s0/ports/1/rate":               "2.5 Gb/sec (1X SDR)",
		"infiniband/rocep3s0/ports/1/link_layer":         "Ethernet",
		"infiniband/rocep3s0/ports/1/gid_attrs/ndevs/0":  "eth0",
		"infiniband/rocep3s0/ports/1/gid_attrs/ndevs/1":  "eth0.7",
		"infiniband/rocep3s0/ports/1/gid_attrs/ndevs/2":  "eth0",
		"infiniband/rocep3s0/ports/1/gids/0":             "fe80:0000:0000:0000:0e42:a1ff:fe00:0002",
		"infiniband/rocep3s0/ports/1/gids/1":             "0000:0000:0000:0000:0000:ffff:c633:6407",
		"infiniband/rocep3s0/ports/1/gids/2":             "0000:0000:0000:0000:0000:ffff:c633:6401",
		"infiniband/rocep3s0/ports/1/gid_attrs/ndevs/3":  "",
		"infiniband/mlx5_named_to_mislead/device/driver": "-> ../../bus/pci/drivers/mlx4_core",
	} {
		path := filepath.Join(root, "class", name)
		err := os.MkdirAll(filepath.Dir(path), 0o700)
		if target, isLink := strings.CutPrefix(text, "-> "); isLink {
			err = errors.Join(err, os.Symlink(target, path))
		} else {
			err = errors.Join(err, os.WriteFile(path, []byte(text+"\n"), 0o600))
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	return root
}

func nicAt(name, addr string) hostnet.Interface {
	return hostnet.Interface{Name: name, Addrs: []hostnet.Addr{{Prefix: netip.MustParsePrefix(addr + "/24")}}}
}

func TestReadDevices(t *testing.T) {
	root := connectXTree(t)
	entries, err := kernel.ReadSysfs(root)
	if err != nil || len(entries) != 3 {
		t.Fatalf("got %+v, %v", entries, err)
	}
	nics := hostnet.List{{Name: "ib0"}, nicAt("ib1", "192.0.2.1"), {Name: "ib1.8001"}, nicAt("eth0", "198.51.100.1"), nicAt("eth0.7", "198.51.100.7")}
	addr := netip.MustParseAddr("192.0.2.1")
	got := []Device{readDevice(root, entries[0], []string{"2", "1"}, nics), readDevice(root, entries[2], []string{"1"}, nics)}
	want := []Device{
		{Name: "mlx5_0", Driver: "mlx5", Firmware: "20.39.1002", Board: "MT_0000000223", Node: 1, Ports: []Port{
			{Number: 1, State: "down", LinkLayer: "InfiniBand", Interfaces: []string{"ib0"}},
			{Number: 2, State: "active", LinkLayer: "InfiniBand", BitsPerSecond: 200e9, Interfaces: []string{"ib1", "ib1.8001"}, Addrs: []netip.Addr{addr}},
		}},
		{Name: "rocep3s0", Driver: "mlx5", Node: -1, Ports: []Port{
			{Number: 1, State: "active", LinkLayer: "Ethernet", BitsPerSecond: 2.5e9, Interfaces: []string{"eth0", "eth0.7"},
				Addrs: []netip.Addr{netip.MustParseAddr("198.51.100.1"), netip.MustParseAddr("198.51.100.7")}},
		}},
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}

	// A container has an eth0 of its own, which is not the one that sysfs names.
	got[1] = readDevice(root, entries[2], []string{"1"}, hostnet.List{nicAt("eth0", "203.0.113.5")})
	got[0].Ports[0].Addrs = []netip.Addr{addr.Next()}
	got = append(got, readDevice(root, entries[1], nil, nil))
	if ports, err := portsToCheck(got, ""); err != nil || len(ports) != 1 || ports[0].Port != 2 || ports[0].Addr != addr {
		t.Errorf("would check %+v, %v", ports, err)
	}
	for name, text := range map[string]string{"rocep3s0": "no active port with an IPv4 address", "mlx5_named_to_mislead": "driven by mlx4", "x": "has mlx5_0, rocep3s0"} {
		if _, err := portsToCheck(got, name); err == nil || !strings.Contains(err.Error(), text) {
			t.Errorf("checking %s gave %v, want %q", name, err, text)
		}
	}
}

func TestPortErrors(t *testing.T) {
	want := map[string]uint64{
		"symbol_error": 1, "port_xmit_discards": 2, "out_of_sequence": 3, "local_ack_timeout_err": 4,
		"req_transport_retries_exceeded": 5, "req_rnr_retries_exceeded": 6,
	}
	counters := map[string]uint64{"port_rcv_errors": 0, "port_xmit_data": 9, "resp_cqe_flush_error": 9, "ack_deferred": 9, "req_cqe_error": 9, "resp_cqe_error": 9}
	maps.Copy(counters, want)
	if got := (Port{Counters: counters}).Errors(); !maps.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
