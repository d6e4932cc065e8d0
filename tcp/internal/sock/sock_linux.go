package sock

import (
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const keepaliveIdleOption = unix.TCP_KEEPIDLE

func newSocket(family int) (int, error) {
	return unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
}

// choosePortLate lets connect pick the port, which can then serve several
// destinations and is never the destination's own.
func choosePortLate(fd int) { setOption(fd, unix.IPPROTO_IP, unix.IP_BIND_ADDRESS_NO_PORT, 1) }

// SetLowWater keeps the poller from waking a reader before that many bytes wait.
// A read still returns whatever is there.
func (s *Socket) SetLowWater(bytes int) { setOption(s.fd, unix.SOL_SOCKET, unix.SO_RCVLOWAT, bytes) }

// AtLowWater reports whether the bytes of SetLowWater wait, or the connection has ended.
// Unlike a read it takes no lock of the socket, and so holds up no arrival.
func (s *Socket) AtLowWater() bool {
	watched, noWait := unix.PollFd{Fd: int32(s.fd), Events: unix.POLLIN}, unix.Timespec{}
	ready, _, _ := unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&watched)), 1, uintptr(unsafe.Pointer(&noWait)), 0, 0, 0)
	return ready != 0
}

// Detach takes the socket out of the runtime's poller, which would otherwise be
// woken along with a thread that blocks in a read. It reports whether it could.
// Nothing else may use the socket meanwhile, since its descriptor changes.
func (s *Socket) Detach(longestRead time.Duration) bool {
	timeout := unix.NsecToTimeval(longestRead.Nanoseconds())
	if unix.SetsockoptTimeval(s.fd, unix.SOL_SOCKET, unix.SO_RCVTIMEO, &timeout) != nil {
		return false
	}
	fd, err := unix.FcntlInt(uintptr(s.fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return false
	}
	_ = s.Close()
	s.stream, s.Raw, s.fd = nil, nil, fd
	_ = unix.SetNonblock(fd, false) // If this fails, reads find nothing and the caller attaches again.
	return true
}

// Delivery returns the zero value for a connection that has failed.
func (s *Socket) Delivery() Delivery {
	var info unix.TCPInfo
	size := uint32(unsafe.Sizeof(info))
	_, _, errno := unix.RawSyscall6(unix.SYS_GETSOCKOPT, uintptr(s.fd), unix.IPPROTO_TCP, unix.TCP_INFO,
		uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	if errno != 0 || info.State == unix.BPF_TCP_CLOSE {
		return Delivery{}
	}
	d := Delivery{
		Pending:    info.Unacked > 0 || info.Notsent_bytes > 0,
		Mark:       info.Bytes_acked,
		SinceSent:  time.Duration(info.Last_data_sent) * time.Millisecond,
		SinceHeard: time.Duration(min(info.Last_ack_recv, info.Last_data_recv)) * time.Millisecond,
		RoundTrip:  time.Duration(info.Rtt+4*info.Rttvar) * time.Microsecond,
	}
	windowKnown := uintptr(size) > unsafe.Offsetof(info.Snd_wnd) // from Linux 5.4
	switch {
	case info.Probes >= 2: // A peer limits its answers to probes, so one may go unanswered.
		d.Awaiting = d.Pending
	case windowKnown && info.Snd_wnd == 0:
		// A receiver out of memory drops data, but answers each retransmission.
		d.Awaiting = info.Unacked > 0 && d.SinceHeard > 2*time.Duration(info.Rto)*time.Microsecond
	default:
		// With the window open, data stays unsent only if this host cannot send it.
		d.Awaiting = info.Unacked > 0 || info.Notsent_bytes > 0 && info.Snd_wnd >= info.Notsent_bytes
	}
	return d
}

// bindEarly lets a listener take an IPv6 address that is still being checked
// for duplicates, as it is just after its link comes up.
func bindEarly(fd int) { setOption(fd, unix.IPPROTO_IP, unix.IP_FREEBIND, 1) }
