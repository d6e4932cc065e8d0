package roce

import "golang.org/x/sys/unix"

// yield lets the kernel run another thread, if one waits for this processor.
func yield() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }
