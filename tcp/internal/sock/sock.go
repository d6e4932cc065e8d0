// Package sock holds the system calls of package tcp, and all that differs
// between operating systems. Its descriptors are non-blocking TCP sockets.
package sock

import (
	"context"
	"errors"
	"io"
	"math"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// MaxPrivilegedPort is the highest port that a kernel LNet trusts.
const MaxPrivilegedPort = 1023

// These are kernel LNet's TCP keepalive settings.
const (
	keepaliveIdleSeconds     = 30
	keepaliveIntervalSeconds = 5
	keepaliveProbes          = 5
)

// maxUnsent bounds the bytes that wait in a socket for their first transmission. More
// would only leave the processor's cache, and be beyond recall if the path fails.
const maxUnsent = 256 << 10

// stream is a *net.TCPConn or an *os.File.
type stream interface {
	io.ReadWriteCloser
	syscall.Conn
	SetDeadline(time.Time) error
	SetReadDeadline(time.Time) error
	SetWriteDeadline(time.Time) error
}

// Socket is a connection in the runtime's poller together with its descriptor.
// The owner must see to it that only Interrupt methods follow Release.
type Socket struct {
	stream    // nil between Detach and Attach
	Raw       syscall.RawConn
	fd        int
	sends     uint32 // It belongs to the writer.
	onRelease []func()
}

// Adopt takes over s, and closes it on failure.
func Adopt(s stream) (*Socket, error) {
	socket := &Socket{stream: s}
	var err error
	if socket.Raw, err = s.SyscallConn(); err == nil {
		err = socket.Raw.Control(func(fd uintptr) { socket.fd = int(fd) })
	}
	if err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return socket, nil
}

// Connect starts to connect. The zone is the index of the local interface, and
// tos may be zero. Errors are *os.SyscallError.
func Connect(local, remote netip.AddrPort, zone, tos int) (*Socket, error) {
	family := unix.AF_INET
	if local.Addr().Is6() {
		family = unix.AF_INET6
	}
	fd, err := newSocket(family)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	if err := startConnect(fd, local, remote, zone, tos); err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	return Adopt(os.NewFile(uintptr(fd), "socket"))
}

func startConnect(fd int, local, remote netip.AddrPort, zone, tos int) error {
	if local.Port() == 0 {
		choosePortLate(fd)
	} else {
		// Privileged ports are few: share each among destinations, and with TIME_WAIT.
		setOption(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
	}
	(&Socket{fd: fd}).SetTOS(local.Addr(), tos)
	if err := unix.Bind(fd, sockaddr(local, zone)); err != nil {
		return os.NewSyscallError("bind", err)
	}
	if err := unix.Connect(fd, sockaddr(remote, zone)); err != unix.EINPROGRESS && err != unix.EINTR {
		return os.NewSyscallError("connect", err)
	}
	return nil
}

func sockaddr(a netip.AddrPort, zone int) unix.Sockaddr {
	if a.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: a.Addr().As4(), Port: int(a.Port())}
	}
	sa := &unix.SockaddrInet6{Addr: a.Addr().As16(), Port: int(a.Port())}
	if a.Addr().IsLinkLocalUnicast() {
		sa.ZoneId = uint32(zone)
	}
	return sa
}

// Connected reports whether Connect has succeeded, or how it has failed.
func (s *Socket) Connected() (bool, error) {
	errno, err := unix.GetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_ERROR)
	if err == nil && errno != 0 {
		err = unix.Errno(errno)
	}
	if err != nil {
		return false, os.NewSyscallError("connect", err)
	}
	_, err = unix.Getpeername(s.fd)
	return err == nil, nil
}

// Listen listens at an address of the named interface.
func Listen(at netip.AddrPort, device string) (*net.TCPListener, error) {
	if at.Addr().IsLinkLocalUnicast() {
		at = netip.AddrPortFrom(at.Addr().WithZone(device), at.Port())
	}
	config := net.ListenConfig{KeepAlive: -1} // Tune sets keepalive.
	config.SetMultipathTCP(false)             // MPTCP lacks socket options that we use.
	config.Control = func(_, _ string, raw syscall.RawConn) error {
		return raw.Control(func(fd uintptr) { bindEarly(int(fd)) })
	}
	l, err := config.Listen(context.Background(), "tcp", at.String())
	if err != nil {
		return nil, err
	}
	return l.(*net.TCPListener), nil
}

// DescriptorLimit returns how many descriptors the process may have open.
func DescriptorLimit() int {
	limit := unix.Rlimit{Cur: math.MaxInt32}
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) // A failure leaves it unlimited.
	return int(min(limit.Cur, math.MaxInt32))
}

// setOption sets an option that only tunes. A socket works without it, and a
// socket that has failed says so at its next read or write.
func setOption(fd, level, option, value int) { _ = unix.SetsockoptInt(fd, level, option, value) }

// Tune turns Nagle's algorithm off and TCP keepalive on, and keeps the send queue short.
func (s *Socket) Tune() {
	setOption(s.fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1)
	setOption(s.fd, unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, maxUnsent)
	setOption(s.fd, unix.IPPROTO_TCP, keepaliveIdleOption, keepaliveIdleSeconds)
	setOption(s.fd, unix.IPPROTO_TCP, unix.TCP_KEEPINTVL, keepaliveIntervalSeconds)
	setOption(s.fd, unix.IPPROTO_TCP, unix.TCP_KEEPCNT, keepaliveProbes)
	setOption(s.fd, unix.SOL_SOCKET, unix.SO_KEEPALIVE, 1)
}

// AllowUnsent lets writes fill the whole send buffer again.
func (s *Socket) AllowUnsent() {
	setOption(s.fd, unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, math.MaxInt32)
}

// SetTOS sets the type of service, or the traffic class, unless tos is zero.
func (s *Socket) SetTOS(local netip.Addr, tos int) {
	switch {
	case tos == 0:
	case local.Is4():
		setOption(s.fd, unix.IPPROTO_IP, unix.IP_TOS, tos)
	default:
		setOption(s.fd, unix.IPPROTO_IPV6, unix.IPV6_TCLASS, tos)
	}
}

// DiscardOnClose makes Close reset the connection and drop what is unsent.
func (s *Socket) DiscardOnClose() {
	_ = unix.SetsockoptLinger(s.fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
}

// CloseWrite ends our side of the stream, unless the connection has failed.
func (s *Socket) CloseWrite() { _ = unix.Shutdown(s.fd, unix.SHUT_WR) }

// Release closes the socket, whose failures were all seen by reads and writes.
func (s *Socket) Release() {
	if s.stream != nil {
		_ = s.Close()
	} else {
		_ = unix.Close(s.fd)
	}
	for _, f := range s.onRelease {
		f()
	}
}

// OnRelease adds a function for Release to call once the socket has closed.
func (s *Socket) OnRelease(f func()) { s.onRelease = append(s.onRelease, f) }

// InterruptRead wakes a reader that is parked in the poller, by a past deadline.
func (s *Socket) InterruptRead() {
	if s.stream != nil {
		_ = s.SetReadDeadline(time.Unix(1, 0))
	}
}

// InterruptWrite is InterruptRead for a writer.
func (s *Socket) InterruptWrite() {
	if s.stream != nil {
		_ = s.SetWriteDeadline(time.Unix(1, 0))
	}
}

// ResumeWrites undoes InterruptWrite.
func (s *Socket) ResumeWrites() {
	if s.stream != nil {
		_ = s.SetWriteDeadline(time.Time{})
	}
}

// Attach undoes Detach, and may be called while a read blocks.
func (s *Socket) Attach() {
	if s.stream == nil {
		_ = unix.SetNonblock(s.fd, true)
		s.stream = os.NewFile(uintptr(s.fd), "socket")
		s.Raw, _ = s.SyscallConn() // It fails only for a nil file.
	}
}

// A ReadMode says how a read may behave.
type ReadMode uint8

const (
	// Quick does not wait, and may bypass the scheduler. A caller that loops
	// without parking must now and then use another, so that it can be preempted.
	Quick ReadMode = iota
	// Plain does not wait.
	Plain
	// Blocking waits for as long as Detach was told. It keeps its processor, as
	// the scheduler's efforts to take that away would cost more than the poller.
	Blocking
)

// Delivery is what TCP knows about the bytes written so far. A system that
// tells less leaves all but the first two fields zero.
type Delivery struct {
	// Pending reports bytes that the peer has not acknowledged, sent or not.
	Pending bool
	// Mark changes when the peer acknowledges more.
	Mark uint64
	// Awaiting reports that the peer owes an acknowledgement. One whose window
	// is closed, and that answers probes, owes none.
	Awaiting bool
	// SinceSent and SinceHeard are the ages of the last data sent and of the
	// last segment received.
	SinceSent, SinceHeard time.Duration
	// RoundTrip is a generous estimate: the mean and four deviations.
	RoundTrip time.Duration
}

// Listener says what listens on an address and port.
type Listener uint8

// These are the kinds, from the least specific.
const (
	NoListener Listener = iota
	WildcardListener
	ExactListener
)
