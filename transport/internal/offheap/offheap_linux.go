package offheap

import (
	"golang.org/x/sys/unix"

	"github.com/lnetgo/lnetgo/internal/hugepage"
)

// mapHuge uses reserved huge pages, if the host has some and none would be wasted.
func mapHuge(size int) []byte {
	if size%hugepage.Size != 0 {
		return nil
	}
	const flags = unix.MAP_PRIVATE | unix.MAP_ANON | unix.MAP_HUGETLB | unix.MAP_HUGE_2MB
	mem, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, flags)
	if err != nil {
		return nil
	}
	if !hugepage.Touch(mem) {
		_ = unix.Munmap(mem)
		return nil
	}
	_ = unix.Madvise(mem, unix.MADV_DONTFORK)
	return mem
}

// advise keeps a fork from moving pages from under an adapter, and asks for
// transparent huge pages. A kernel without either still works.
func advise(mem []byte) {
	_ = unix.Madvise(mem, unix.MADV_DONTFORK)
	_ = unix.Madvise(mem, unix.MADV_HUGEPAGE)
}
