package mem

import (
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// hugePage is the size of the pages that MAP_HUGE_2MB asks for.
const hugePage = 2 << 20

// mapPages takes reserved huge pages if there are enough and at most an eighth
// more would be mapped. Otherwise it asks for transparent ones.
func mapPages(size, node int) ([]byte, error) {
	if rounded := roundUp(size, hugePage); rounded-size <= size/8 {
		if b, err := mapOnNode(rounded, node, unix.MAP_HUGETLB|unix.MAP_HUGE_2MB); err == nil {
			if touchHugePages(b) {
				return b, nil
			}
			_ = unix.Munmap(b)
		}
	}
	b, err := mapOnNode(size, node, 0)
	if err == nil && size >= hugePage {
		_ = unix.Madvise(b, unix.MADV_HUGEPAGE) // A refusal only costs speed.
	}
	return b, err
}

func mapOnNode(size, node, flags int) ([]byte, error) {
	b, err := mmap(size, flags)
	if err != nil {
		return nil, err
	}
	// A fork would make pinned pages copy-on-write, and the device would keep the old ones.
	if err := unix.Madvise(b, unix.MADV_DONTFORK); err != nil {
		_ = unix.Munmap(b)
		return nil, os.NewSyscallError("madvise", err)
	}
	preferNode(b, node)
	return b, nil
}

const mpolPreferred = 1

// A nodeMask has one bit for each NUMA node.
type nodeMask [16]uint64

const maxNodes = 64 * len(nodeMask{})

// preferNode asks for b's pages to come from a NUMA node. A refusal only costs speed.
func preferNode(b []byte, node int) {
	if node < 0 || node >= maxNodes {
		return
	}
	var mask nodeMask
	mask[node/64] = 1 << (node % 64)
	_, _, _ = unix.Syscall6(unix.SYS_MBIND, uintptr(unsafe.Pointer(&b[0])), uintptr(len(b)),
		mpolPreferred, uintptr(unsafe.Pointer(&mask)), uintptr(maxNodes+1), 0)
}

// touchHugePages reports whether every huge page of a fresh mapping can be had. A
// cgroup, such as a Kubernetes pod's, refuses one as late as its first use. When a
// system call makes that first use, the refusal is an error instead of a SIGBUS.
func touchHugePages(b []byte) bool {
	zeros, err := unix.Open("/dev/zero", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(zeros)
	for i := 0; i < len(b) && err == nil; i += hugePage {
		_, err = unix.Read(zeros, b[i:i+1])
	}
	return err == nil
}
