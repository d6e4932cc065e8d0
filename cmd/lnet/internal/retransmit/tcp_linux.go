package retransmit

import (
	"fmt"
	"net/netip"
	"os"
	"syscall"

	"github.com/vishvananda/netlink"
)

// readTCP asks the kernel for the TCP_INFO of this process's sockets.
func readTCP() map[Addrs]totals {
	var sockets []*netlink.InetDiagTCPInfoResp
	for _, family := range []uint8{syscall.AF_INET, syscall.AF_INET6} {
		some, _ := netlink.SocketDiagTCPInfo(family) // without them there are no counts
		sockets = append(sockets, some...)
	}
	own, all := ownFiles(), make(map[Addrs]totals)
	for _, socket := range sockets {
		id, inode, info := socket.InetDiagMsg.ID, socket.InetDiagMsg.INode, socket.TCPInfo
		if info == nil || !own[fmt.Sprintf("socket:[%d]", inode)] {
			continue
		}
		local, _ := netip.AddrFromSlice(id.Source)
		peer, _ := netip.AddrFromSlice(id.Destination)
		addrs := Addrs{local.Unmap(), peer.Unmap()}
		if all[addrs] == nil {
			all[addrs] = make(totals)
		}
		all[addrs][inode] = total{info.Data_segs_out, info.Total_retrans, info.Total_retrans - info.Dsack_dups}
	}
	return all
}

func ownFiles() map[string]bool {
	const dir = "/proc/self/fd/"
	files := make(map[string]bool)
	entries, _ := os.ReadDir(dir) // without them there are no counts
	for _, entry := range entries {
		target, _ := os.Readlink(dir + entry.Name())
		files[target] = true
	}
	return files
}
