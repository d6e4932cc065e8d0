package bench

import (
	"time"

	"golang.org/x/sys/unix"
)

func nap(d time.Duration) {
	length := unix.NsecToTimespec(int64(d))
	_ = unix.Nanosleep(&length, nil) // if a signal cuts it short, the caller naps again
}
