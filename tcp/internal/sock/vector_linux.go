package sock

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// quickSends is how many writes in a row may bypass the scheduler, whose monitor
// thread must be awake to preempt a writer that never waits.
const quickSends = 64

// Vector lists the pieces of memory of one read or write. The zero value is empty.
type Vector struct {
	pieces []unix.Iovec
	bytes  int
}

// Add appends b unless it is empty.
func (v *Vector) Add(b []byte) {
	if len(b) > 0 {
		piece := unix.Iovec{Base: &b[0]}
		piece.SetLen(len(b))
		v.pieces = append(v.pieces, piece)
		v.bytes += len(b)
	}
}

// Send writes what fits of v, which is not empty. It returns unix.EAGAIN if nothing does.
func (s *Socket) Send(v *Vector) (int, error) {
	noteSend()
	s.sends++
	return s.transfer(unix.SYS_SENDTO, unix.SYS_SENDMSG, v, unix.MSG_NOSIGNAL|unix.MSG_DONTWAIT, s.sends%quickSends != 0)
}

// Receive reads into v, which is not empty. It returns unix.EAGAIN if nothing
// waits and 0 at the end of the stream.
func (s *Socket) Receive(v *Vector, mode ReadMode) (int, error) {
	var flags uintptr
	if mode != Blocking {
		flags = unix.MSG_DONTWAIT
	}
	n, err := s.transfer(unix.SYS_RECVFROM, unix.SYS_RECVMSG, v, flags, mode != Plain)
	noteReceive()
	return n, err
}

// transfer does not tell the scheduler of a quick call. That would wake its monitor
// thread, which then hands the processor to yet another thread during a long copy.
func (s *Socket) transfer(plain, vectored uintptr, v *Vector, flags uintptr, quick bool) (int, error) {
	var message unix.Msghdr
	call, data, second, third := plain, unsafe.Pointer(v.pieces[0].Base), uintptr(v.bytes), flags
	if len(v.pieces) > 1 {
		message.Iov = &v.pieces[0]
		message.SetIovlen(len(v.pieces))
		call, data, second, third = vectored, unsafe.Pointer(&message), flags, 0
	}
	var n uintptr
	var errno unix.Errno
	if quick {
		n, _, errno = unix.RawSyscall6(call, uintptr(s.fd), uintptr(data), second, third, 0, 0)
	} else {
		n, _, errno = unix.Syscall6(call, uintptr(s.fd), uintptr(data), second, third, 0, 0)
	}
	switch errno {
	case 0:
		return int(n), nil
	case unix.EINTR:
		// A call, unlike a loop, is where the runtime can stop this goroutine,
		// which is what its signal was for.
		return s.transfer(plain, vectored, v, flags, false)
	}
	return 0, errno
}
