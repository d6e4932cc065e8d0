// Package offheap maps memory outside the Go heap, which an adapter may pin.
package offheap

import (
	"os"
	"reflect"

	"golang.org/x/sys/unix"
)

// Map returns at least size zeroed bytes, in whole pages.
func Map(size int) ([]byte, error) {
	if mem := mapHuge(size); mem != nil {
		return mem, nil
	}
	mem, err := unix.Mmap(-1, 0, roundUp(size, os.Getpagesize()), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		return nil, os.NewSyscallError("mmap", err)
	}
	advise(mem)
	return mem, nil
}

// Unmap releases what Map returned.
func Unmap(mem []byte) error { return os.NewSyscallError("munmap", unix.Munmap(mem)) }

// Holds reports whether piece starts inside mem.
func Holds(mem, piece []byte) bool {
	return len(piece) > 0 && reflect.ValueOf(piece).Pointer()-reflect.ValueOf(mem).Pointer() < uintptr(len(mem))
}

func roundUp(size, unit int) int { return (size + unit - 1) / unit * unit }
