package xfer

import (
	"os"

	"golang.org/x/sys/unix"
)

// WidenPipe lets file, if it is a pipe, hold whole chunks. The usual 64 KiB would
// make a chunk of each, and wake both of its ends as often.
func WidenPipe(file *os.File) {
	if raw, err := file.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			if size, err := unix.FcntlInt(fd, unix.F_GETPIPE_SZ, 0); err == nil && size < 2*chunkSize {
				_, _ = unix.FcntlInt(fd, unix.F_SETPIPE_SZ, 2*chunkSize) // a narrow pipe is only slower
			}
		})
	}
}
