package roce

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"sync"
	"time"

	"github.com/lnetgo/lnetgo/internal/hostnet"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// The kinds of link that matter here, as sysfs numbers them.
const (
	linkEthernet   = 1
	linkInfiniBand = 32
	linkLoopback   = 772
)

// Interface returns the interface that has an address, if RoCE in software may use
// it there. Otherwise the error is a *verbs.HostError that says why not.
func Interface(addr netip.Addr) (hostnet.Interface, error) {
	list, err := hostnet.Interfaces()
	if err != nil {
		return hostnet.Interface{}, err
	}
	nic, _, ok := list.Holding(addr)
	if !ok || !addr.Is4() {
		return nic, &verbs.HostError{Kind: verbs.ErrNoDevice, Detail: fmt.Sprintf("no interface of this host has the IPv4 address %s", addr)}
	}
	return nic, CheckInterface(nic.Name, addr)
}

// CheckInterface is Interface for a caller that knows the interface.
func CheckInterface(name string, addr netip.Addr) error {
	return checkInterface(hostnet.Sysfs, name, addr)
}

// recheckTime is how long a check of the address holds. It can read thousands of files.
const recheckTime = time.Second

// An addressCheck is repeated before dials, since an RDMA device can take the
// address later, as when its driver is loaded after we have started.
type addressCheck struct {
	sysfs, nic string
	addr       netip.Addr

	mu   sync.Mutex
	next time.Duration
	err  error
}

func (c *addressCheck) repeat(now time.Duration) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if now >= c.next {
		c.next, c.err = now+recheckTime, nil
		if device := rdmaDeviceOf(c.sysfs, c.nic, c.addr); device != "" {
			c.err = &verbs.HostError{Kind: verbs.ErrAddrInUse, Cure: "start this program again, so that it uses the device",
				Detail: fmt.Sprintf("the RDMA device %s has taken %s, so RoCE in software no longer dials from it", device, c.addr)}
		}
	}
	return c.err
}

// HostHasDevices reports whether the kernel has any RDMA device.
func HostHasDevices() bool { return len(rdmaDevices(hostnet.Sysfs)) > 0 }

func rdmaDevices(sysfs string) (dirs []string) {
	dirs, _ = filepath.Glob(filepath.Join(sysfs, "class/infiniband/*"))
	return dirs
}

// checkInterface refuses an address that the kernel's RDMA could be using. Its
// adapter would keep the answers from us, yet our requests would go out, and a
// server would drop the host's Lustre mount for them.
func checkInterface(sysfs, name string, addr netip.Addr) error {
	const useKernel = "use that device, with --verbs kernel"
	if device := rdmaDeviceOf(sysfs, name, addr); device != "" {
		return &verbs.HostError{Kind: verbs.ErrAddrInUse, Cure: useKernel,
			Detail: fmt.Sprintf("%s belongs to the RDMA device %s, so RoCE in software cannot have it", addr, device)}
	}
	switch hostnet.Number(sysfs, "class/net", name, "type") {
	case linkEthernet, linkLoopback:
		return nil
	case linkInfiniBand:
		return &verbs.HostError{Kind: verbs.ErrNoDevice, Cure: useKernel,
			Detail: fmt.Sprintf("%s is an InfiniBand interface, and RoCE in software needs Ethernet", name)}
	case -1:
		return &verbs.HostError{Kind: verbs.ErrNoDevice, Cure: "mount this network namespace's sysfs on /sys",
			Detail: fmt.Sprintf("%s is not in /sys/class/net, so it is unknown whether an RDMA device has %s", name, addr)}
	}
	return &verbs.HostError{Kind: verbs.ErrNoDevice, Cure: "use an address of an Ethernet interface, or a tcp NID",
		Detail: fmt.Sprintf("%s is not an Ethernet interface, which RoCE in software needs", name)}
}

// rdmaDeviceOf returns the RDMA device that has addr in a GID table, or would have
// it once its interface is up, or else "".
func rdmaDeviceOf(sysfs, name string, addr netip.Addr) string {
	for _, dir := range rdmaDevices(sysfs) {
		device := filepath.Base(dir)
		siblings, _ := filepath.Glob(filepath.Join(dir, "device/net", name))
		index := hostnet.Attribute(sysfs, "class/net", name, "ifindex")
		sameCard := len(siblings) > 0 && hostnet.Attribute(siblings[0], "ifindex") == index
		files, _ := filepath.Glob(filepath.Join(dir, "ports/*/gids/*"))
		for _, file := range files {
			// A card whose RoCE is turned off has no GID at all.
			gid, err := netip.ParseAddr(hostnet.Attribute(file))
			if err == nil && (gid.Unmap() == addr || sameCard && !gid.IsUnspecified()) {
				return device
			}
		}
	}
	return ""
}
