package rdma

import (
	"net/netip"
	"strings"
)

// A Device is an RDMA adapter of this host.
type Device struct {
	Name     string // such as "mlx5_0"
	Driver   string // such as "mlx5" or "rxe"
	Firmware string // empty if it has none
	Board    string // the model's id, if it has one
	Node     int    // NUMA node, or -1
	// Unsupported says why this package cannot use the device. It is nil if it can.
	Unsupported error
	Ports       []Port
}

// A Port is one port of a Device.
type Port struct {
	Number    int    // from 1
	State     string // "active", "down", "init" or "armed"
	LinkLayer string // "InfiniBand" or "Ethernet"
	// BitsPerSecond is the line rate, or 0 if unknown. Soft-RoCE's means nothing.
	BitsPerSecond uint64
	// MTU is the largest RDMA packet's payload, or 0 if the device cannot be opened.
	MTU int
	// Interfaces names the port's network interfaces, and Addrs holds their IPv4
	// addresses, each of which gives an o2ib NID.
	Interfaces []string
	Addrs      []netip.Addr
	// Counters holds the port's and the driver's counters, by their names in
	// sysfs. port_xmit_data and port_rcv_data count units of four bytes.
	Counters map[string]uint64
}

// Active reports whether the port can carry traffic.
func (p Port) Active() bool { return p.State == "active" }

// Errors returns those Counters that count faults, and are not zero.
func (p Port) Errors() map[string]uint64 {
	faults := map[string]uint64{}
	for name, n := range p.Counters {
		if n > 0 && countsFaults(name) {
			faults[name] = n
		}
	}
	return faults
}

func countsFaults(counter string) bool {
	// Every disconnection flushes requests, which mlx5 counts as failed completions too.
	if strings.HasSuffix(counter, "_flush_error") || strings.HasSuffix(counter, "_cqe_error") {
		return false
	}
	for _, word := range []string{"err", "discard", "dropped", "downed", "out_of_", "duplicate_request", "retrans", "retries_exceeded", "icrc"} {
		if strings.Contains(counter, word) && !strings.Contains(counter, "deferred") {
			return true
		}
	}
	return false
}

// Devices lists this host's RDMA devices, by name. It needs no privilege and
// sends nothing. Where there is no RDMA support it fails with [errors.ErrUnsupported].
func Devices() ([]Device, error) { return listDevices() }

// MemlockLimit returns how many bytes this process may register, if there is a limit.
func MemlockLimit() (bytes uint64, limited bool) { return memlockLimit() }
