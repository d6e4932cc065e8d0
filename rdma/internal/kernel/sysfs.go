//go:build linux && (amd64 || arm64)

package kernel

import (
	"encoding/hex"
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"strings"

	"github.com/lnetgo/lnetgo/internal/hostnet"
	"github.com/lnetgo/lnetgo/rdma/internal/abi"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// ReadSysfs lists the devices in a sysfs tree, which gives no Index.
func ReadSysfs(root string) ([]Device, error) {
	class := filepath.Join(root, "class/infiniband")
	entries, err := os.ReadDir(class)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	nodes := map[string]string{}
	dirs, _ := filepath.Glob(filepath.Join(root, "class/infiniband_verbs/uverbs*"))
	for _, dir := range dirs {
		nodes[hostnet.Attribute(dir, "ibdev")] = filepath.Base(dir)
	}
	var devices []Device
	for _, entry := range entries {
		dir := filepath.Join(class, entry.Name())
		d := Device{Name: entry.Name(), Index: NoIndex, Uverbs: nodes[entry.Name()], Node: max(verbs.AnyNode, hostnet.Number(dir, "device/numa_node"))}
		guid, _ := hex.DecodeString(strings.ReplaceAll(hostnet.Attribute(dir, "node_guid"), ":", ""))
		copy(d.GUID[:], guid)
		gid, _ := netip.ParseAddr(hostnet.Attribute(dir, "ports/1/gids/0"))
		d.GID = gid.As16()
		d.DriverID, d.Driver = driver(dir)
		devices = append(devices, d)
	}
	return devices, nil
}

// driver tells a device's driver. The device's name proves nothing: udev renames it.
func driver(dir string) (id uint32, name string) {
	if hostnet.Attribute(dir, "parent") != "" { // It is a software device on top of a network interface.
		if strings.HasSuffix(hostnet.Attribute(dir, "node_type"), "RNIC") {
			return abi.DriverSIW, "siw"
		}
		return abi.DriverRXE, "rxe"
	}
	link, err := os.Readlink(filepath.Join(dir, "device/driver"))
	if err != nil {
		return abi.DriverUnknown, "unknown"
	}
	switch name = filepath.Base(link); name {
	case "mlx5_core", "mlx5_core.sf":
		return abi.DriverMLX5, "mlx5"
	case "mlx4_core":
		return abi.DriverMLX4, "mlx4"
	}
	return abi.DriverUnknown, name
}
