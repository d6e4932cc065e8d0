// Package pinned manages the memory that one interface has registered with its
// adapter: an [Account] that bounds the total and finds the caller's own
// registrations, and each [Pool] of bounce buffers.
package pinned

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// An Account registers memory on one device, up to a limit.
type Account struct {
	stack    verbs.Stack
	device   verbs.Device
	pageSize int
	limit    int64
	used     atomic.Int64

	mu      sync.Mutex               // one writer of regions at a time
	regions atomic.Pointer[[]Region] // by address; replaced whole, so that Find takes no lock
	closed  bool
}

// NewAccount returns an account that may hold limit bytes.
func NewAccount(stack verbs.Stack, device verbs.Device, limit int64) *Account {
	a := &Account{stack: stack, device: device, pageSize: max(1, device.Info().PageSize), limit: limit}
	a.regions.Store(new([]Region))
	return a
}

// Used returns the number of bytes that are registered now.
func (a *Account) Used() int64 { return a.used.Load() }

// Limit returns the most that the account may hold, by its own limit or the process's.
func (a *Account) Limit() int64 { return min(a.limit, cmp.Or(a.device.Info().MaxLocked, a.limit)) }

// IsShortage reports whether releasing other memory might cure err.
func IsShortage(err error) bool {
	return errors.Is(err, verbs.ErrMemlock) || errors.Is(err, lnd.ErrLimit)
}

// Charge counts memory that is pinned, or fails if that would pass the limit.
func (a *Account) Charge(size int) error {
	if used := a.used.Add(int64(size)); used > a.limit {
		a.Refund(size)
		return fmt.Errorf("%w: %d bytes are registered, and %d more would pass the limit of %d", lnd.ErrLimit, used-int64(size), size, a.limit)
	}
	return nil
}

// Refund undoes Charge.
func (a *Account) Refund(size int) { a.used.Add(-int64(size)) }

// wholePages rounds a size up as the device does when it pins memory.
func (a *Account) wholePages(size int) int { return (size + a.pageSize - 1) / a.pageSize * a.pageSize }

func (a *Account) pin(b []byte, access verbs.Access) (verbs.Region, error) {
	size := a.wholePages(len(b))
	if err := a.Charge(size); err != nil {
		return nil, err
	}
	region, err := a.device.Register(b, access)
	if err != nil {
		a.Refund(size)
	}
	return region, err
}

func (a *Account) unpin(region verbs.Region, size int) error {
	defer a.Refund(a.wholePages(size))
	return region.Close()
}

// A Block is registered memory on the adapter's NUMA node. A peer writes to it
// only through a window.
type Block struct {
	Bytes []byte
	Key   uint32

	account *Account
	memory  verbs.Memory
	region  verbs.Region
	holds   atomic.Int32
}

// Allocate returns a zeroed block. It is a slow system call.
func (a *Account) Allocate(size int) (*Block, error) {
	memory, err := a.stack.Alloc(size, a.device.Info().Node)
	if err != nil {
		return nil, err
	}
	region, err := a.pin(memory.Bytes(), verbs.Local)
	if err != nil {
		_ = memory.Close()
		return nil, err
	}
	return &Block{Bytes: memory.Bytes(), Key: region.Key(), account: a, memory: memory, region: region}, nil
}

// Free releases the block. Unmapping is safe even if a failed device would not
// let go of it, since the kernel then keeps the pages.
func (b *Block) Free() {
	_ = b.account.unpin(b.region, len(b.Bytes))
	b.Release()
}

// Hold keeps Bytes readable after Free, until Release.
func (b *Block) Hold() { b.holds.Add(1) }

// Release undoes Hold.
func (b *Block) Release() {
	if b.holds.Add(-1) < 0 {
		_ = b.memory.Close()
	}
}

// A Region is memory of the caller's that moves without a copy.
type Region struct {
	verbs.Region
	PeerWritable bool

	start, end uintptr
}

func bounds(b []byte) (start, end uintptr) {
	start = uintptr(unsafe.Pointer(unsafe.SliceData(b)))
	return start, start + uintptr(len(b))
}

// search returns the index of the first region that ends after addr.
func search(regions []Region, addr uintptr) int {
	i, _ := slices.BinarySearchFunc(regions, addr+1, func(r Region, end uintptr) int { return cmp.Compare(r.end, end) })
	return i
}

// Register adds mem, which must lie outside the Go heap, to what Find searches.
func (a *Account) Register(mem []byte, peerWritable bool) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	start, end := bounds(mem)
	regions := *a.regions.Load()
	i := search(regions, start)
	switch {
	case a.closed:
		return verbs.ErrClosed
	case len(mem) == 0:
		return errors.New("there is no memory to register")
	case i < len(regions) && regions[i].start < end:
		return errors.New("some of that memory is registered already")
	}
	access := verbs.Local
	if peerWritable {
		access = verbs.RemoteWrite
	}
	region, err := a.pin(mem, access)
	if err != nil {
		return err
	}
	regions = slices.Insert(slices.Clone(regions), i, Region{region, peerWritable, start, end})
	a.regions.Store(&regions)
	return nil
}

// Deregister undoes Register. After Close there is nothing left to undo.
func (a *Account) Deregister(mem []byte) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.closed {
		return nil
	}
	start, end := bounds(mem)
	regions := *a.regions.Load()
	i := search(regions, start)
	if i == len(regions) || regions[i].start != start || regions[i].end != end {
		return errors.New("that memory is not registered")
	}
	rest := slices.Delete(slices.Clone(regions), i, i+1)
	a.regions.Store(&rest)
	return a.unpin(regions[i].Region, len(mem))
}

// Find returns the region that holds all of b, or nil.
func (a *Account) Find(b []byte) *Region {
	start, end := bounds(b)
	regions := *a.regions.Load()
	if i := search(regions, start); i < len(regions) && regions[i].start <= start && end <= regions[i].end {
		return &regions[i]
	}
	return nil
}

// Close deregisters the caller's regions. Blocks are freed by their owners.
func (a *Account) Close() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.closed = true
	for _, r := range *a.regions.Swap(new([]Region)) {
		_ = a.unpin(r.Region, int(r.end-r.start))
	}
}
