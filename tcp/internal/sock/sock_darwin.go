package sock

import (
	"net/netip"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const keepaliveIdleOption = unix.TCP_KEEPALIVE

func newSocket(family int) (int, error) {
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	fd, err := unix.Socket(family, unix.SOCK_STREAM, 0)
	if err != nil {
		return 0, err
	}
	unix.CloseOnExec(fd)
	if err := unix.SetNonblock(fd, true); err != nil {
		_ = unix.Close(fd)
		return 0, err
	}
	return fd, nil
}

func choosePortLate(int) {}

func bindEarly(int) {}

// SetLowWater does nothing: here a low-water mark would hold back reads too.
func (s *Socket) SetLowWater(int) {}

// AtLowWater is always true, as there is no mark.
func (s *Socket) AtLowWater() bool { return true }

// Detach is not offered.
func (s *Socket) Detach(time.Duration) bool { return false }

// Delivery tells only how much is unacknowledged, so no path is ever silent.
func (s *Socket) Delivery() Delivery {
	pending, _ := unix.GetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_NWRITE)
	return Delivery{Pending: pending > 0, Mark: uint64(pending)}
}

// FindListener has no evidence to go by.
func FindListener(netip.AddrPort) Listener { return NoListener }

// Vector lists the pieces of memory of one read or write. The zero value is empty.
type Vector struct {
	pieces [][]byte
	bytes  int
}

// Add appends b unless it is empty.
func (v *Vector) Add(b []byte) {
	if len(b) > 0 {
		v.pieces = append(v.pieces, b)
		v.bytes += len(b)
	}
}

// Send writes what fits of v. It returns unix.EAGAIN if nothing does.
func (s *Socket) Send(v *Vector) (int, error) { return s.transfer(unix.Writev, v) }

// Receive reads into v. It returns unix.EAGAIN if nothing waits and 0 at the
// end of the stream.
func (s *Socket) Receive(v *Vector, _ ReadMode) (int, error) { return s.transfer(unix.Readv, v) }

func (s *Socket) transfer(call func(int, [][]byte) (int, error), v *Vector) (int, error) {
	for {
		if n, err := call(s.fd, v.pieces); err != unix.EINTR {
			return max(n, 0), err
		}
	}
}
