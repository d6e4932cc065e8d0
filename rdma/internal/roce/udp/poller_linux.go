package udp

import (
	"os"
	"runtime"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A Poller waits for any of some sockets to be readable. The runtime's own poller
// would have a thread woken for every packet, even while a goroutine is reading
// them already. So it sees only an epoll set, which a socket leaves once it has ended
// a Wait, until the next. Even a disabled member costs the kernel a lock for each packet.
// With one processor there is no other thread to wake, and the sockets stay in the set.
type Poller struct {
	fd     int
	file   *os.File
	raw    syscall.RawConn
	check  func(uintptr) bool
	events [16]unix.EpollEvent
	fired  int // the sockets in events, which have left the set

	stay    bool // the sockets never leave the set
	checked bool // this Wait has found none of them readable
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
	p := &Poller{fd: fd, file: os.NewFile(uintptr(fd), "epoll"), stay: runtime.GOMAXPROCS(0) == 1}
	p.check = p.ready
	if p.raw, err = p.file.SyscallConn(); err != nil {
		_ = p.file.Close()
		return nil, err
	}
	return p, nil
}

// Watch adds a socket, until it is closed.
func (p *Poller) Watch(fd int) error {
	event := unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(fd)}
	if !p.stay {
		event.Events |= unix.EPOLLONESHOT
	}
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(p.fd, unix.EPOLL_CTL_ADD, fd, &event))
}

func (p *Poller) ready(uintptr) bool {
	if p.stay && p.checked {
		return true // The caller's read tells as much as another check would.
	}
	p.checked = true
	n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(p.fd), uintptr(unsafe.Pointer(&p.events)), uintptr(len(p.events)), 0, 0, 0)
	if errno == 0 && !p.stay {
		p.fired = int(n)
	}
	return n != 0
}

// Wait implements packet.Link.
func (p *Poller) Wait() {
	for ; p.fired > 0; p.fired-- {
		if p.Watch(int(p.events[p.fired-1].Fd)) != nil {
			time.Sleep(time.Millisecond) // The kernel is short of memory, so the caller must poll.
			return
		}
	}
	if p.checked = false; p.raw.Read(p.check) != nil {
		_ = p.file.SetReadDeadline(time.Time{})
	}
	for _, e := range p.events[:p.fired] {
		_ = unix.EpollCtl(p.fd, unix.EPOLL_CTL_DEL, int(e.Fd), nil) // removing a member cannot fail
	}
}

// Interrupt implements packet.Link.
func (p *Poller) Interrupt() { _ = p.file.SetReadDeadline(time.Unix(0, 1)) }
