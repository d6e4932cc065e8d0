//go:build linux && (amd64 || arm64)

package host

import (
	"sync"

	"github.com/lnetgo/lnetgo/rdma/internal/abi"
)

// One message of the connection manager that Soft-RoCE cannot send, because its
// network interface is down, stops that manager for good, and for every user of the
// device. So the end of a connection is announced only once the port is back.
type parked struct {
	mu        sync.Mutex
	farewells []func()
}

// isMute reports whether nothing may be sent to a peer's connection manager now.
func (d *device) isMute() bool {
	if d == nil || d.entry.DriverID != abi.DriverRXE {
		return false
	}
	active, err := d.PortActive(1)
	return err == nil && !active
}

// park keeps farewell for unpark, unless the device can send.
func (d *device) park(farewell func()) bool {
	if d == nil {
		return false
	}
	d.parked.mu.Lock()
	defer d.parked.mu.Unlock()
	mute := d.isMute()
	if mute {
		d.parked.farewells = append(d.parked.farewells, farewell)
	}
	return mute
}

func (d *device) unpark() {
	d.parked.mu.Lock()
	defer d.parked.mu.Unlock()
	if d.isMute() {
		return
	}
	for _, farewell := range d.parked.farewells {
		farewell()
	}
	d.parked.farewells = nil
}
