// Package hugepage checks that mapped huge pages can really be had.
package hugepage

import "golang.org/x/sys/unix"

// Size is that of the pages that MAP_HUGE_2MB asks for.
const Size = 2 << 20

// Touch reports whether every huge page of mem, a fresh mapping, can be had. A
// cgroup, as of a Kubernetes pod, refuses one as late as its first use. Letting a
// system call make that use turns the SIGBUS into an error.
func Touch(mem []byte) bool {
	zeros, err := unix.Open("/dev/zero", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(zeros)
	for i := 0; i < len(mem) && err == nil; i += Size {
		_, err = unix.Read(zeros, mem[i:i+1])
	}
	return err == nil
}
