package offheap

import "golang.org/x/sys/unix"

const hugePage = 2 << 20

// mapHuge uses reserved huge pages, if the host has some and none would be wasted.
func mapHuge(size int) []byte {
	if size%hugePage != 0 {
		return nil
	}
	const flags = unix.MAP_PRIVATE | unix.MAP_ANON | unix.MAP_HUGETLB | unix.MAP_HUGE_2MB
	mem, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, flags)
	if err != nil {
		return nil
	}
	if !touch(mem) {
		_ = unix.Munmap(mem)
		return nil
	}
	_ = unix.Madvise(mem, unix.MADV_DONTFORK)
	return mem
}

// touch reports whether every huge page of mem can be had. A cgroup, as of a
// Kubernetes pod, refuses one as late as its first use. Letting a system call make
// that use turns the SIGBUS into an error.
func touch(mem []byte) bool {
	zeros, err := unix.Open("/dev/zero", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(zeros)
	for i := 0; i < len(mem) && err == nil; i += hugePage {
		_, err = unix.Read(zeros, mem[i:i+1])
	}
	return err == nil
}

// advise keeps a fork from moving pages from under an adapter, and asks for
// transparent huge pages. A kernel without either still works.
func advise(mem []byte) {
	_ = unix.Madvise(mem, unix.MADV_DONTFORK)
	_ = unix.Madvise(mem, unix.MADV_HUGEPAGE)
}
