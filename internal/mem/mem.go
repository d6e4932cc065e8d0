// Package mem allocates memory outside the Go heap, which an adapter may pin.
//
// On Linux the memory prefers a given NUMA node, uses huge pages where they fit,
// and is not inherited by a child process. Elsewhere it is a plain mapping.
package mem

import (
	"fmt"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// AnyNode lets the kernel choose the NUMA node, as does any negative number.
const AnyNode = -1

// maxSize keeps the rounding of a size to whole pages from overflowing.
const maxSize = int(^uint(0) >> 2)

// Pages is an anonymous mapping.
type Pages struct {
	mapping []byte
	size    int
	closed  atomic.Bool
}

// Alloc maps size zeroed bytes, preferably on the given NUMA node. An ordinary
// page takes up no memory until it is used or pinned.
func Alloc(size, node int) (*Pages, error) {
	if size <= 0 || size > maxSize {
		return nil, fmt.Errorf("cannot allocate %d bytes", size)
	}
	mapping, err := mapPages(roundUp(size, os.Getpagesize()), node)
	if err != nil {
		return nil, fmt.Errorf("allocate %d bytes: %w", size, err)
	}
	return &Pages{mapping: mapping, size: size}, nil
}

// AllocResident is Alloc for memory that a device only reads. The kernel pins
// such memory without writing to it, so an untouched page could be pinned as the
// shared zero page, and later stores would go to a copy that the device never sees.
func AllocResident(size, node int) (*Pages, error) {
	p, err := Alloc(size, node)
	if err != nil {
		return nil, err
	}
	for i := 0; i < size; i += os.Getpagesize() {
		p.mapping[i] = 0
	}
	return p, nil
}

// Bytes returns the memory, with the length that was asked for.
func (p *Pages) Bytes() []byte { return p.mapping[:p.size:p.size] }

// WholePages returns Bytes and the rest of its last page, which is what an
// adapter registers.
func (p *Pages) WholePages() []byte {
	size := roundUp(p.size, os.Getpagesize())
	return p.mapping[:size:size]
}

// Contains reports whether b is not empty and starts inside the mapping.
func (p *Pages) Contains(b []byte) bool {
	return len(b) > 0 && address(b)-address(p.mapping) < uintptr(len(p.mapping))
}

// Close unmaps the memory. Closing twice does nothing.
func (p *Pages) Close() error {
	if p.closed.Swap(true) {
		return nil
	}
	return os.NewSyscallError("munmap", unix.Munmap(p.mapping))
}

func mmap(size, flags int) ([]byte, error) {
	b, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON|flags)
	return b, os.NewSyscallError("mmap", err)
}

func address(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }

func roundUp(size, unit int) int { return (size + unit - 1) / unit * unit }
