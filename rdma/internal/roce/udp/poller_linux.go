package udp

import (
	"os"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A Poller waits for any of some sockets to be readable. The runtime's own poller
// would have a thread woken for every packet, even while a goroutine is reading
// them already. So it sees only an epoll set, whose members report once for each Wait.
type Poller struct {
	fd     int
	file   *os.File
	raw    syscall.RawConn
	check  func(uintptr) bool
	events [16]unix.EpollEvent
	fired  int // the members in events, which must be armed again
}

func newPoller() (*Poller, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	if err := unix.SetNonblock(fd, true); err != nil {
		_ = unix.Close(fd)
		return nil, os.NewSyscallError("fcntl", err)
	}
	p := &Poller{fd: fd, file: os.NewFile(uintptr(fd), "epoll")}
	p.check = p.ready
	if p.raw, err = p.file.SyscallConn(); err != nil {
		_ = p.file.Close()
		return nil, err
	}
	return p, nil
}

// Watch adds a socket, until it is closed.
func (p *Poller) Watch(fd int) error {
	return os.NewSyscallError("epoll_ctl", p.arm(unix.EPOLL_CTL_ADD, int32(fd)))
}

func (p *Poller) arm(op int, fd int32) error {
	return unix.EpollCtl(p.fd, op, int(fd), &unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLONESHOT, Fd: fd})
}

func (p *Poller) ready(uintptr) bool {
	n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(p.fd), uintptr(unsafe.Pointer(&p.events)), uintptr(len(p.events)), 0, 0, 0)
	if errno == 0 {
		p.fired = int(n)
	}
	return n != 0
}

// Wait implements packet.Link.
func (p *Poller) Wait() {
	for _, e := range p.events[:p.fired] {
		_ = p.arm(unix.EPOLL_CTL_MOD, e.Fd) // changing a member that exists cannot fail
	}
	p.fired = 0
	if p.raw.Read(p.check) != nil {
		_ = p.file.SetReadDeadline(time.Time{})
	}
}

// Interrupt implements packet.Link.
func (p *Poller) Interrupt() { _ = p.file.SetReadDeadline(time.Unix(0, 1)) }
