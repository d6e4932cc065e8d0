package linkwatch

import (
	"errors"
	"io"
	"net/netip"
	"os"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// dumpAttempts bounds the repeats of a listing that a change interrupted.
const dumpAttempts = 10

func subscribe() (io.ReadCloser, error) {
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

// awaitEvent reports false once events is closed.
func awaitEvent(events io.Reader) bool {
	var start [unix.NLMSG_HDRLEN]byte // the rest of the datagram is dropped
	_, err := events.Read(start[:])
	return err == nil || errors.Is(err, unix.ENOBUFS)
}

func listHolders() (holders []holder, err error) {
	for range dumpAttempts {
		if holders, err = dumpHolders(); !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	return holders, err
}

func dumpHolders() ([]holder, error) {
	links, err := netlink.LinkList()
	if err != nil {
		return nil, err
	}
	addrs, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
	if err != nil {
		return nil, err
	}
	byIndex := make(map[int]*netlink.LinkAttrs, len(links))
	for _, l := range links {
		byIndex[l.Attrs().Index] = l.Attrs()
	}
	holders := make([]holder, 0, len(addrs))
	for _, a := range addrs {
		link := byIndex[a.LinkIndex]
		addr, ok := netip.AddrFromSlice(a.IP)
		if link == nil || !ok {
			continue
		}
		// Unlike IFF_RUNNING, IFF_LOWER_UP does not lag behind the carrier.
		const up = unix.IFF_UP | unix.IFF_LOWER_UP
		bits, _ := a.Mask.Size()
		holders = append(holders, holder{
			Interface: Interface{Name: link.Name, Index: link.Index, Up: link.RawFlags&up == up},
			prefix:    netip.PrefixFrom(addr.Unmap(), bits),
			loopback:  link.RawFlags&unix.IFF_LOOPBACK != 0,
		})
	}
	return holders, nil
}
