package hostnet

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/lnetgo/lnetgo/wire"
)

// Sysfs is where sysfs is mounted. Tests give a directory of their own.
const Sysfs = "/sys"

// Attribute returns the text of the sysfs file at the joined path, or "" if it
// cannot be read.
func Attribute(path ...string) string {
	text, _ := os.ReadFile(filepath.Join(path...))
	return strings.TrimSpace(string(text))
}

// Number returns the decimal number in the sysfs file at the joined path, or -1.
func Number(path ...string) int {
	n, err := strconv.Atoi(Attribute(path...))
	if err != nil {
		return -1
	}
	return n
}

// Speed returns the named interface's speed in Mbit/s, or -1.
func Speed(device string) int { return Number(Sysfs, "class/net", device, "speed") }

// NUMANode returns the NUMA node of the named interface's adapter, or -1.
func NUMANode(device string) int { return Number(Sysfs, "class/net", device, "device/numa_node") }

// KernelLNet is what sysfs tells of this host's kernel LNet.
type KernelLNet struct {
	Loaded   bool
	Accept   string // secure, all or none
	Port     int
	BulkPort int // the same as Port before Lustre 2.17
	// NIDs leaves out 0@lo. Only root can read them, which NIDsKnown reports.
	NIDs      []wire.NID
	NIDsKnown bool
}

// ReadKernelLNet reads the sysfs that is mounted at that directory.
func ReadKernelLNet(sysfs string) KernelLNet {
	parameters := filepath.Join(sysfs, "module/lnet/parameters")
	k := KernelLNet{Accept: Attribute(parameters, "accept"), Port: Number(parameters, "accept_port")}
	if k.Loaded = k.Port > 0; !k.Loaded {
		return KernelLNet{}
	}
	if k.BulkPort = Number(parameters, "accept_port_bulk"); k.BulkPort <= 0 {
		k.BulkPort = k.Port
	}
	list, err := os.ReadFile(filepath.Join(sysfs, "kernel/debug/lnet/nis"))
	k.NIDsKnown = err == nil
	for line := range strings.Lines(string(list)) {
		first, _, _ := strings.Cut(line, " ")
		if nid, err := wire.ParseNID(first); err == nil && nid != wire.LoopbackNID() {
			k.NIDs = append(k.NIDs, nid)
		}
	}
	k.NIDs = slices.Compact(k.NIDs) // Each has a line for each CPU partition.
	return k
}
