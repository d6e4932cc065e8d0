//go:build linux && (amd64 || arm64)

package rdma

import (
	"cmp"
	"net"
	"net/netip"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/Mellanox/rdmamap"
	"golang.org/x/sys/unix"

	"github.com/lnetgo/lnetgo/rdma/internal/host"
	"github.com/lnetgo/lnetgo/rdma/internal/kernel"
)

func listDevices() ([]Device, error) {
	entries, err := kernel.Linux{}.Devices()
	var devices []Device
	for _, entry := range entries {
		d := readDevice("/sys", entry, rdmamap.GetPorts(entry.Name))
		mtus := host.MTUs(kernel.Linux{}, entry)
		for i := range d.Ports {
			p := &d.Ports[i]
			p.MTU, p.Addrs, p.Counters = mtus[p.Number], interfaceAddrs(p.Interfaces), portCounters(d.Name, p.Number)
		}
		devices = append(devices, d)
	}
	return devices, err
}

// readDevice describes a device with what a sysfs tree says, and rdmamap does not.
func readDevice(sysfs string, entry kernel.Device, ports []string) Device {
	dir := filepath.Join(sysfs, "class/infiniband", entry.Name)
	d := Device{
		Name: entry.Name, Driver: entry.Driver, Node: entry.Node, Unsupported: host.Unsupported(entry),
		Firmware: kernel.Attribute(dir, "fw_ver"), Board: kernel.Attribute(dir, "board_id"),
	}
	for _, name := range ports {
		dir := filepath.Join(dir, "ports", name)
		p := Port{LinkLayer: kernel.Attribute(dir, "link_layer"), Interfaces: portInterfaces(sysfs, dir)}
		p.Number, _ = strconv.Atoi(name)
		_, state, _ := strings.Cut(kernel.Attribute(dir, "state"), ": ") // "4: ACTIVE"
		p.State = strings.ToLower(strings.TrimSuffix(state, "_DEFER"))
		rate, _, _ := strings.Cut(kernel.Attribute(dir, "rate"), " ") // "100 Gb/sec (4X EDR)"
		if gigabits, err := strconv.ParseFloat(rate, 64); err == nil {
			p.BitsPerSecond = uint64(gigabits * 1e9)
		}
		d.Ports = append(d.Ports, p)
	}
	slices.SortFunc(d.Ports, func(a, b Port) int { return cmp.Compare(a.Number, b.Number) })
	return d
}

// portInterfaces finds a port's network interfaces. With RoCE its GID table names
// them. An IPoIB interface's hardware address ends in the port's GUID, which on
// a second port is not the node's GUID that rdmamap goes by.
func portInterfaces(sysfs, port string) (names []string) {
	if kernel.Attribute(port, "link_layer") == "InfiniBand" {
		digits := func(dir, name string) string { return strings.ReplaceAll(kernel.Attribute(dir, name), ":", "") }
		gid := digits(port, "gids/0")
		dirs, _ := filepath.Glob(filepath.Join(sysfs, "class/net/*"))
		for _, dir := range dirs {
			if address := digits(dir, "address"); len(gid) == 32 && len(address) == 40 && address[24:] == gid[16:] {
				names = append(names, filepath.Base(dir))
			}
		}
		return names
	}
	files, _ := filepath.Glob(filepath.Join(port, "gid_attrs/ndevs/*"))
	for _, file := range files {
		if name := kernel.Attribute(file, ""); name != "" {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func interfaceAddrs(names []string) (found []netip.Addr) {
	for _, name := range names {
		nic, err := net.InterfaceByName(name)
		if err != nil { // it is in another network namespace
			continue
		}
		addrs, _ := nic.Addrs()
		for _, a := range addrs {
			if prefix, err := netip.ParsePrefix(a.String()); err == nil && prefix.Addr().Is4() {
				found = append(found, prefix.Addr())
			}
		}
	}
	return found
}

// portCounters reads the two sets apart, as a device may have only one.
func portCounters(device string, port int) map[string]uint64 {
	standard, _ := rdmamap.GetRdmaSysfsStats(device, port)
	drivers, _ := rdmamap.GetRdmaSysfsHwStats(device, port)
	counters := map[string]uint64{}
	for _, c := range append(standard, drivers...) {
		counters[c.Name] = c.Value
	}
	delete(counters, "lifespan") // a setting
	return counters
}

func memlockLimit() (uint64, bool) {
	if limit := (kernel.Linux{}).MemlockLimit(); limit != kernel.Unlimited {
		return limit, true
	}
	return 0, false
}

func kernelRelease() string {
	var u unix.Utsname
	_ = unix.Uname(&u)
	return unix.ByteSliceToString(u.Release[:]) + " " + unix.ByteSliceToString(u.Machine[:])
}
