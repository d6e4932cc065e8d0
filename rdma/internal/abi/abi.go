// Package abi holds the layouts and numbers of the kernel's RDMA interface, for
// 64-bit little-endian hosts.
//
// A test checks all of them against the kernel's headers. It takes a struct's
// C name from the tag of its first field; a member's from its tag, or else from
// its name in snake case; and a constant's from the comment on its line.
package abi

import "unsafe"

// Bytes returns the memory of *p, which must hold no pointer.
func Bytes[T any](p *T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(p)), unsafe.Sizeof(*p))
}

// At views the start of b, suitably aligned, as a T. It panics if b is too short.
func At[T any](b []byte) *T {
	var zero T
	_ = b[unsafe.Sizeof(zero)-1]
	return (*T)(unsafe.Pointer(unsafe.SliceData(b)))
}

// Size returns the size of a T.
func Size[T any]() int {
	var zero T
	return int(unsafe.Sizeof(zero))
}

// Addr returns the address of b for the kernel or a device. The memory must not
// be on a goroutine's stack, which moves, and the caller keeps it alive.
func Addr(b []byte) uint64 {
	return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b))))
}
