//go:build linux && (amd64 || arm64)

package mem

import (
	"fmt"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/lnetgo/lnetgo/internal/hugepage"
)

// Pages is an anonymous mapping.
type Pages struct {
	mapping []byte
	size    int
	closed  atomic.Bool
}

// Alloc maps size zeroed bytes, preferably on a NUMA node (none if negative).
// From 2 MiB it takes reserved huge pages if there are enough, and otherwise
// asks for transparent ones.
func Alloc(size, node int) (*Pages, error) {
	if size <= 0 {
		return nil, fmt.Errorf("cannot allocate %d bytes", size)
	}
	if size >= hugepage.Size {
		if b := mapHuge(size, node); b != nil {
			return &Pages{mapping: b, size: size}, nil
		}
	}
	b, err := mapPages(size, node, 0)
	if err != nil {
		return nil, fmt.Errorf("allocate %d bytes: %w", size, err)
	}
	if size >= hugepage.Size {
		_ = unix.Madvise(b, unix.MADV_HUGEPAGE) // only a wish
	}
	return &Pages{mapping: b, size: size}, nil
}

// AllocResident is Alloc for memory that a device only reads. The kernel pins
// that without writing to it, so an untouched page could be pinned as the shared
// zero page, and our later stores would go to a copy that the device never sees.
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

func mapPages(size, node, flags int) ([]byte, error) {
	b, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|flags)
	if err != nil {
		return nil, err
	}
	// A fork would make pinned pages copy-on-write, and the device keep the old ones.
	if err := unix.Madvise(b, unix.MADV_DONTFORK); err != nil {
		_ = unix.Munmap(b)
		return nil, err
	}
	prefer(b, node)
	return b, nil
}

// mapHuge returns nil unless the whole size is there in reserved huge pages.
func mapHuge(size, node int) []byte {
	b, err := mapPages((size+hugepage.Size-1)&^(hugepage.Size-1), node, unix.MAP_HUGETLB|unix.MAP_HUGE_2MB)
	if err != nil {
		return nil
	}
	if !hugepage.Touch(b) {
		_ = unix.Munmap(b)
		return nil
	}
	return b
}

// prefer asks for b's pages to come from a node. A refusal only costs speed.
func prefer(b []byte, node int) {
	const mpolPreferred = 1
	var mask [16]uint64
	if node < 0 || node >= 64*len(mask) {
		return
	}
	mask[node/64] = 1 << (node % 64)
	_, _, _ = unix.Syscall6(unix.SYS_MBIND, uintptr(unsafe.Pointer(&b[0])), uintptr(len(b)),
		mpolPreferred, uintptr(unsafe.Pointer(&mask)), uintptr(64*len(mask)+1), 0)
}

// Bytes returns the memory, with the length that was asked for.
func (p *Pages) Bytes() []byte { return p.mapping[:p.size:p.size] }

// Close unmaps the memory.
func (p *Pages) Close() error {
	if p.closed.Swap(true) {
		return nil
	}
	return unix.Munmap(p.mapping)
}
