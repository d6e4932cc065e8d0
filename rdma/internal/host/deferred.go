//go:build linux && (amd64 || arm64)

package host

import (
	"sync"

	"github.com/lnetgo/lnetgo/rdma/internal/abi"
)

// One message of the connection manager that Soft-RoCE cannot send, because its
// network interface is down, stops that manager for good, and for every user of the
// device. So the end of a connection is announced only once the port is back.
type deferred struct {
	mu          sync.Mutex
	disconnects []func()
}

// cannotSend reports whether nothing may be sent to a peer's connection manager now.
func (d *device) cannotSend() bool {
	if d == nil || d.entry.DriverID != abi.DriverRXE {
		return false
	}
	active, err := d.PortActive(1)
	return err == nil && !active
}

// deferIfDown keeps disconnect for sendDeferred if the device cannot send, and
// reports whether it did.
func (d *device) deferIfDown(disconnect func()) bool {
	if d == nil {
		return false
	}
	d.deferred.mu.Lock()
	defer d.deferred.mu.Unlock()
	down := d.cannotSend()
	if down {
		d.deferred.disconnects = append(d.deferred.disconnects, disconnect)
	}
	return down
}

func (d *device) sendDeferred() {
	d.deferred.mu.Lock()
	defer d.deferred.mu.Unlock()
	if d.cannotSend() {
		return
	}
	for _, disconnect := range d.deferred.disconnects {
		disconnect()
	}
	d.deferred.disconnects = nil
}
