package sock

import (
	"bufio"
	"encoding/binary"
	"encoding/hex"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// FindListener asks the kernel what listens at a, in any process. It binds and
// connects to nothing, and needs no privilege.
func FindListener(a netip.AddrPort) Listener {
	found := NoListener
	visit := func(l netip.AddrPort) {
		switch addr := l.Addr().Unmap(); {
		case l.Port() != a.Port():
		case addr == a.Addr():
			found = ExactListener
		case addr.IsUnspecified() && (addr.Is6() || a.Addr().Is4()):
			found = max(found, WildcardListener)
		}
	}
	if visitDiagListeners(unix.AF_INET, visit) != nil {
		visitProcListeners("/proc/thread-self/net/tcp", visit)
	}
	if visitDiagListeners(unix.AF_INET6, visit) != nil {
		visitProcListeners("/proc/thread-self/net/tcp6", visit)
	}
	return found
}

// Sizes and offsets in struct inet_diag_req_v2 and struct inet_diag_msg.
const (
	diagRequestSize = 56
	diagStatesAt    = 4
	diagPortAt      = 4
	diagAddrAt      = 8
)

// visitDiagListeners uses sock_diag, which looks at the listeners alone.
func visitDiagListeners(family uint8, visit func(netip.AddrPort)) error {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(fd) }()

	var request [unix.NLMSG_HDRLEN + diagRequestSize]byte
	binary.NativeEndian.PutUint32(request[0:], uint32(len(request)))
	binary.NativeEndian.PutUint16(request[4:], unix.SOCK_DIAG_BY_FAMILY)
	binary.NativeEndian.PutUint16(request[6:], unix.NLM_F_REQUEST|unix.NLM_F_DUMP)
	body := request[unix.NLMSG_HDRLEN:]
	body[0], body[1] = family, unix.IPPROTO_TCP
	binary.NativeEndian.PutUint32(body[diagStatesAt:], 1<<unix.BPF_TCP_LISTEN)
	if _, err := unix.Write(fd, request[:]); err != nil {
		return err
	}
	addrSize := 4
	if family == unix.AF_INET6 {
		addrSize = 16
	}
	for answer := make([]byte, 8<<10); ; {
		n, err := unix.Read(fd, answer)
		if err != nil {
			return err
		}
		messages, err := syscall.ParseNetlinkMessage(answer[:n])
		if err != nil {
			return err
		}
		for _, m := range messages {
			switch {
			case m.Header.Type == unix.NLMSG_DONE && len(m.Data) >= 4 && binary.NativeEndian.Uint32(m.Data) == 0:
				return nil
			case m.Header.Type != unix.SOCK_DIAG_BY_FAMILY || len(m.Data) < diagAddrAt+addrSize:
				return unix.EOPNOTSUPP
			}
			addr, _ := netip.AddrFromSlice(m.Data[diagAddrAt:][:addrSize])
			visit(netip.AddrPortFrom(addr, binary.BigEndian.Uint16(m.Data[diagPortAt:])))
		}
	}
}

// visitProcListeners is for a kernel without sock_diag. Listeners come first in
// the file, in lines such as "0: 0100007F:03DC 00000000:0000 0A ...".
func visitProcListeners(path string, visit func(netip.AddrPort)) {
	file, err := os.Open(path)
	if err != nil {
		return
	}
	defer func() { _ = file.Close() }()
	lines := bufio.NewScanner(file)
	for lines.Scan(); lines.Scan(); {
		fields := strings.Fields(lines.Text())
		if len(fields) < 4 || fields[3] != "0A" {
			return
		}
		addrText, portText, _ := strings.Cut(fields[1], ":")
		words, _ := hex.DecodeString(addrText)
		for w := words; len(w) >= 4; w = w[4:] {
			binary.NativeEndian.PutUint32(w, binary.BigEndian.Uint32(w))
		}
		addr, ok := netip.AddrFromSlice(words)
		if port, err := strconv.ParseUint(portText, 16, 16); ok && err == nil {
			visit(netip.AddrPortFrom(addr, uint16(port)))
		}
	}
}
