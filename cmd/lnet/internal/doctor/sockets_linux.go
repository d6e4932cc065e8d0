package doctor

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/lnetgo/lnetgo/internal/hostnet"
)

// findPortHolder prefers a listener, since the connections that it accepts have its port too.
func findPortHolder(port int) (holder portHolder, held bool) {
	const established, synSent, closeWait, listening = "01", "02", "08", "0A"
	portOf := func(address string) int {
		n, _ := strconv.ParseUint(address[strings.IndexByte(address, ':')+1:], 16, 16)
		return int(n)
	}
	var inode string
	for line := range strings.Lines(hostnet.Attribute("/proc/net/tcp") + "\n" + hostnet.Attribute("/proc/net/tcp6")) {
		f := strings.Fields(line) // local address, remote address and state are 1 to 3; the inode is 9
		if len(f) < 10 || portOf(f[1]) != port {
			continue
		}
		if state := f[3]; state == listening || !held && (state == established || state == synSent || state == closeWait) {
			holder.remotePort, inode, held = portOf(f[2]), f[9], true
		}
	}
	if held {
		holder.program = ownerOf("socket:[" + inode + "]")
	}
	return holder, held
}

func ownerOf(socket string) string {
	descriptors, _ := filepath.Glob("/proc/[0-9]*/fd/*")
	for _, path := range descriptors {
		if target, _ := os.Readlink(path); target == socket {
			process := filepath.Dir(filepath.Dir(path))
			return fmt.Sprintf("%s (process %s)", hostnet.Attribute(process, "comm"), filepath.Base(process))
		}
	}
	return ""
}

// readConnections sums up this process's TCP connections to peer.
func readConnections(peer netip.Addr) (c connections) {
	entries, _ := os.ReadDir("/proc/self/fd")
	for _, entry := range entries {
		fd, _ := strconv.Atoi(entry.Name())
		var remote netip.Addr
		switch address, _ := unix.Getpeername(fd); address := address.(type) {
		case *unix.SockaddrInet4:
			remote = netip.AddrFrom4(address.Addr)
		case *unix.SockaddrInet6:
			remote = netip.AddrFrom16(address.Addr).Unmap()
		}
		if info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO); remote == peer && err == nil {
			c.retransmissions += int(info.Total_retrans)
			c.segment = max(c.segment, int(info.Snd_mss))
		}
	}
	return c
}
