//go:build linux && (amd64 || arm64)

package rdma

import (
	"cmp"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/Mellanox/rdmamap"
	"golang.org/x/sys/unix"

	"github.com/lnetgo/lnetgo/internal/hostnet"
	"github.com/lnetgo/lnetgo/rdma/internal/host"
	"github.com/lnetgo/lnetgo/rdma/internal/kernel"
)

func listDevices() ([]Device, error) {
	entries, err := kernel.Linux{}.Devices()
	if err != nil || len(entries) == 0 {
		return nil, err
	}
	nics, err := hostnet.Interfaces()
	var devices []Device
	for _, entry := range entries {
		d := readDevice(hostnet.Sysfs, entry, rdmamap.GetPorts(entry.Name), nics)
		mtus := host.MTUs(kernel.Linux{}, entry)
		for i := range d.Ports {
			p := &d.Ports[i]
			p.MTU, p.Counters = mtus[p.Number], portCounters(d.Name, p.Number)
		}
		devices = append(devices, d)
	}
	return devices, err
}

// readDevice describes a device with what a sysfs tree says, and rdmamap does not.
func readDevice(sysfs string, entry kernel.Device, ports []string, nics hostnet.List) Device {
	dir := filepath.Join(sysfs, "class/infiniband", entry.Name)
	d := Device{
		Name: entry.Name, Driver: entry.Driver, Node: entry.Node, Unsupported: host.Unsupported(entry),
		Firmware: hostnet.Attribute(dir, "fw_ver"), Board: hostnet.Attribute(dir, "board_id"),
	}
	for _, name := range ports {
		dir := filepath.Join(dir, "ports", name)
		p := Port{LinkLayer: hostnet.Attribute(dir, "link_layer")}
		if p.LinkLayer == "InfiniBand" {
			p.Interfaces, p.Addrs = ipoibInterfaces(sysfs, dir, nics)
		} else {
			p.Interfaces, p.Addrs = roceInterfaces(dir, nics)
		}
		p.Number, _ = strconv.Atoi(name)
		_, state, _ := strings.Cut(hostnet.Attribute(dir, "state"), ": ") // "4: ACTIVE"
		p.State = strings.ToLower(strings.TrimSuffix(state, "_DEFER"))
		rate, _, _ := strings.Cut(hostnet.Attribute(dir, "rate"), " ") // "100 Gb/sec (4X EDR)"
		if gigabits, err := strconv.ParseFloat(rate, 64); err == nil {
			p.BitsPerSecond = uint64(gigabits * 1e9)
		}
		d.Ports = append(d.Ports, p)
	}
	slices.SortFunc(d.Ports, func(a, b Port) int { return cmp.Compare(a.Number, b.Number) })
	return d
}

// ipoibInterfaces finds the interfaces whose hardware address ends in the port's
// GUID, which on a second port is not the node's GUID that rdmamap goes by.
func ipoibInterfaces(sysfs, port string, nics hostnet.List) (names []string, addrs []netip.Addr) {
	digits := func(path ...string) string { return strings.ReplaceAll(hostnet.Attribute(path...), ":", "") }
	gid := digits(port, "gids/0")
	for _, nic := range nics {
		if address := digits(sysfs, "class/net", nic.Name, "address"); len(gid) != 32 || len(address) != 40 || address[24:] != gid[16:] {
			continue
		}
		names = append(names, nic.Name)
		for _, a := range nic.Addrs {
			if a.Addr().Is4() {
				addrs = append(addrs, a.Addr())
			}
		}
	}
	return names, addrs
}

// roceInterfaces takes a port's addresses from its GID table. The table covers every
// network namespace, so an entry counts only if an interface of ours has both its
// name and its address. A port without such an entry gets the table's own names.
func roceInterfaces(port string, nics hostnet.List) (names []string, addrs []netip.Addr) {
	var listed []string
	entries, _ := os.ReadDir(filepath.Join(port, "gid_attrs/ndevs"))
	for _, entry := range entries {
		name := hostnet.Attribute(port, "gid_attrs/ndevs", entry.Name())
		if name == "" {
			continue
		}
		listed = append(listed, name)
		gid, _ := netip.ParseAddr(hostnet.Attribute(port, "gids", entry.Name()))
		nic, _ := nics.Named(name)
		if gid.Is4In6() && slices.ContainsFunc(nic.Addrs, func(a hostnet.Addr) bool { return a.Addr() == gid.Unmap() }) {
			names, addrs = append(names, name), append(addrs, gid.Unmap())
		}
	}
	if len(names) == 0 {
		names = listed
	}
	slices.Sort(names)
	slices.SortFunc(addrs, netip.Addr.Compare)
	return slices.Compact(names), slices.Compact(addrs)
}

// portCounters reads the two sets apart, as a device may have only one.
func portCounters(device string, port int) map[string]uint64 {
	standard, _ := rdmamap.GetRdmaSysfsStats(device, port)
	drivers, _ := rdmamap.GetRdmaSysfsHwStats(device, port)
	counters := map[string]uint64{}
	for _, c := range append(standard, drivers...) {
		counters[c.Name] = c.Value
	}
	delete(counters, "lifespan") // It is a setting, and counts nothing.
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
