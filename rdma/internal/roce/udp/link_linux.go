package udp

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/lnetgo/lnetgo/internal/rocewire"
	"github.com/lnetgo/lnetgo/rdma/internal/roce/packet"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

const (
	// wantedBuffer is what we ask for. The kernel doubles it for its own overhead.
	wantedBuffer = 16 << 20
	// sendBuffer holds a full congestion window.
	sendBuffer = 1 << 20
)

// A Link is a packet.Link on UDP sockets.
type Link struct {
	*Poller
	config     packet.Config
	fd         int // holds port 4791, and only receives
	capacity   int
	privileged bool
	control    *control
	receiver   receiver
	sender     sender
}

// Open is a packet.Opener.
func Open(config packet.Config) (packet.Link, error) {
	l, err := NewLink(config)
	if err != nil {
		return nil, err
	}
	return l, nil
}

// NewLink is Open, for a link that builds on this one.
func NewLink(config packet.Config) (_ *Link, err error) {
	l := &Link{config: config, privileged: mayBindLowPort(config.Addr)}
	if l.fd, err = bound(config.Addr, rocewire.Port); errors.Is(err, unix.EADDRINUSE) {
		return nil, &verbs.HostError{
			Kind: verbs.ErrAddrInUse, Detail: fmt.Sprintf("something else holds UDP port %d of %s, which RoCE in software needs", rocewire.Port, config.Addr),
			Cure: fmt.Sprintf("if `ss -uanp 'sport = %d'` names a process, end it or use a second address (`ip address add ADDRESS/PREFIX dev %s`); "+
				"if it names none, rdma_rxe is loaded, so use Soft-RoCE (`rdma link add rxe0 type rxe netdev %[2]s`)", rocewire.Port, config.Interface.Name),
		}
	} else if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			_ = l.Close()
		}
	}()
	l.sender.counters = config.Counters
	l.receiver.init(l.fd, config.Addr)
	l.capacity = payloadIn(growBuffer(l.fd, unix.SO_RCVBUFFORCE, unix.SO_RCVBUF, wantedBuffer))
	_ = unix.SetsockoptInt(l.fd, unix.IPPROTO_UDP, unix.UDP_GRO, 1) // it only saves time
	if err = setOption(l.fd, unix.IPPROTO_IP, unix.IP_RECVTOS, 1); err != nil {
		return nil, err
	}
	if l.Poller, err = newPoller(); err != nil {
		return nil, err
	}
	if err = l.Watch(l.fd); err != nil {
		return nil, err
	}
	if l.control, err = l.openControl(); err != nil {
		return nil, err
	}
	return l, nil
}

// payloadIn returns how much payload a socket buffer holds. The kernel charges a
// packet for the whole of the memory that it arrived in.
func payloadIn(buffer int) int { return buffer / 8 * 3 }

func newSocket() (int, error) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	return fd, os.NewSyscallError("socket", err)
}

func bound(addr netip.Addr, port int) (int, error) {
	fd, err := newSocket()
	if err != nil {
		return -1, err
	}
	if err := unix.Bind(fd, &unix.SockaddrInet4{Addr: addr.As4(), Port: port}); err != nil {
		_ = unix.Close(fd)
		return -1, os.NewSyscallError("bind", err)
	}
	return fd, nil
}

func setOption(fd, level, name, value int) error {
	return os.NewSyscallError("setsockopt", unix.SetsockoptInt(fd, level, name, value))
}

// growBuffer passes the host's limit if the process may, and returns the size that it got.
func growBuffer(fd, forced, plain, size int) int {
	if unix.SetsockoptInt(fd, unix.SOL_SOCKET, forced, size) != nil {
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, plain, size)
	}
	size, _ = unix.GetsockoptInt(fd, unix.SOL_SOCKET, plain)
	return size
}

func mayBindLowPort(addr netip.Addr) bool {
	fd, err := bound(addr, 512)
	if err == nil {
		_ = unix.Close(fd)
	}
	return err == nil || errors.Is(err, unix.EADDRINUSE)
}

// Receive implements packet.Link.
func (l *Link) Receive() ([]packet.Datagram, bool) { return l.receiver.receive() }

// Socket returns the descriptor that holds the port, for an ioctl.
func (l *Link) Socket() int { return l.fd }

// Privileged implements packet.Link.
func (l *Link) Privileged() bool { return l.privileged }

// Capacity implements packet.Link.
func (l *Link) Capacity() int { return l.capacity }

// RouteMTU implements packet.Link.
func (l *Link) RouteMTU(to netip.Addr) (int, error) {
	fd, err := bound(l.config.Addr, 0)
	if err != nil {
		return 0, err
	}
	defer func() { _ = unix.Close(fd) }()
	if err := unix.Connect(fd, &unix.SockaddrInet4{Addr: to.As4(), Port: rocewire.Port}); err != nil {
		return 0, err
	}
	return unix.GetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_MTU)
}

// Dropped implements packet.Link.
func (l *Link) Dropped() uint64 {
	var info [unix.SK_MEMINFO_VARS]uint32
	size := uint32(unsafe.Sizeof(info))
	_, _, _ = unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(l.fd), unix.SOL_SOCKET, unix.SO_MEMINFO,
		uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	return uint64(info[unix.SK_MEMINFO_DROPS])
}

// Close implements packet.Link.
func (l *Link) Close() (err error) {
	if l.control != nil {
		err = l.control.close()
	}
	if l.Poller != nil {
		err = errors.Join(err, l.file.Close())
	}
	return errors.Join(err, unix.Close(l.fd))
}
