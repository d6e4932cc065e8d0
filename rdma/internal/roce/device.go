package roce

import (
	"fmt"
	"math/rand/v2"
	"sync"
	"unsafe"

	"github.com/lnetgo/lnetgo/internal/rocewire"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// A key is random but for its low bits, which hold the index of a window in its
// queue pair, or regionIndex. The address that goes with it is random too, since
// any host can forge the source of a packet.
const (
	regionIndex = 1<<12 - 1
	maxRegions  = 1 << 19
)

func newRemote(index uint32) verbs.Remote {
	return verbs.Remote{Addr: rand.Uint64() >> 2, Key: rand.Uint32()&^regionIndex | index}
}

// A device is one Stack's protection domain on an adapter.
type device struct {
	stack   *Stack
	adapter *adapter

	mu      sync.RWMutex // held for reading while a peer writes to a region
	regions map[uint32]*region
}

var _ verbs.SoftwareDevice = (*device)(nil)

func (d *device) Info() verbs.DeviceInfo { return d.adapter.info }

func (d *device) Budget() verbs.Budget { return &d.adapter.budget }

// PortActive is always true: the state of the network interface is all there is.
func (d *device) PortActive(int) (bool, error) { return true, nil }

func (d *device) Watch(func(verbs.Event)) (stop func()) { return func() {} }

// A target is memory that a peer can name.
type target struct {
	bytes  []byte
	remote verbs.Remote // of the first byte
}

// write is rc.Host's Write.
func (t *target) write(to verbs.Remote, length uint32, data []byte) bool {
	offset, size := to.Addr-t.remote.Addr, uint64(len(t.bytes))
	if to.Key != t.remote.Key || offset > size || uint64(length) > size-offset {
		return false
	}
	rocewire.CopyPayload(t.bytes[offset:], data)
	return true
}

type region struct {
	target
	device *device
	access verbs.Access
}

// Register pins nothing, so it is not bound by the limit on locked memory.
func (d *device) Register(b []byte, access verbs.Access) (verbs.Region, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(b) == 0 || len(d.regions) >= maxRegions {
		return nil, fmt.Errorf("%w: a region of %d bytes, beside %d others", verbs.ErrBadRequest, len(b), len(d.regions))
	}
	r := &region{target{b, newRemote(regionIndex)}, d, access}
	for d.regions[r.Key()] != nil {
		r.remote = newRemote(regionIndex)
	}
	d.regions[r.Key()] = r
	return r, nil
}

func (r *region) Key() uint32 { return r.remote.Key }

func (r *region) offset(b []byte) uint64 {
	return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b))) - uintptr(unsafe.Pointer(unsafe.SliceData(r.bytes))))
}

func (r *region) Remote(b []byte) verbs.Remote {
	return verbs.Remote{Addr: r.remote.Addr + r.offset(b), Key: r.Key()}
}

func (r *region) Close() error {
	r.device.mu.Lock()
	defer r.device.mu.Unlock()
	if r.device.regions[r.Key()] == r {
		delete(r.device.regions, r.Key())
	}
	return nil
}

// check returns LocalProtection unless b is empty or in the region with that key.
func (d *device) check(b []byte, key uint32) verbs.Status {
	if len(b) == 0 {
		return verbs.Success
	}
	d.mu.RLock()
	r := d.regions[key]
	d.mu.RUnlock()
	if r == nil || len(b) > len(r.bytes) || r.offset(b) > uint64(len(r.bytes)-len(b)) {
		return verbs.LocalProtection
	}
	return verbs.Success
}

func (d *device) write(to verbs.Remote, length uint32, data []byte) bool {
	d.mu.RLock()
	defer d.mu.RUnlock()
	r := d.regions[to.Key]
	return r != nil && r.access == verbs.RemoteWrite && r.write(to, length, data)
}

func checkRange(what string, n, least, most int) error {
	if n < least || n > most {
		return fmt.Errorf("%w: %d %s, where the device allows %d to %d", verbs.ErrBadRequest, n, what, least, most)
	}
	return nil
}
