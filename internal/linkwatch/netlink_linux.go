package linkwatch

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// maxDrained bounds the events that share one listing, so that a flood of them
// cannot put it off for ever.
const maxDrained = 4096

func subscribe() (*os.File, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	const groups = unix.RTMGRP_LINK | unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: groups}); err != nil {
		return nil, errors.Join(os.NewSyscallError("bind", err), unix.Close(fd))
	}
	return os.NewFile(uintptr(fd), "netlink"), nil
}

// awaitEvents waits for an event and takes all others that are waiting too. It
// reports false once the socket is closed.
func awaitEvents(events *os.File) bool {
	raw, err := events.SyscallConn()
	return err == nil && raw.Read(func(fd uintptr) bool {
		var start [unix.NLMSG_HDRLEN]byte // The rest of each datagram is dropped.
		for taken := range maxDrained {
			if _, err := unix.Read(int(fd), start[:]); err != nil && err != unix.ENOBUFS {
				return taken > 0
			}
		}
		return true
	}) == nil
}
