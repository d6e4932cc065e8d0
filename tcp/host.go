package tcp

import (
	"math/bits"
	"net/netip"
	"slices"

	"github.com/lnetgo/lnetgo/internal/hostnet"
	"github.com/lnetgo/lnetgo/tcp/internal/sock"
	"github.com/lnetgo/lnetgo/wire"
)

// connsForSpeed returns the number of bulk connections for a link. Above 10 Gbit/s
// it is a kernel's number. Up to there, one stream fills the link.
func connsForSpeed(megabits int) int {
	if megabits <= 10_000 {
		return 1
	}
	return (bits.Len(uint(megabits/1000))-1)/2 + 1
}

// ownedElsewhere reports whether a kernel LNet or a listening node holds nid on
// the Driver's port.
func (d *Driver) ownedElsewhere(nid wire.NID) bool {
	if owned, known := d.listensFor(nid); known {
		return owned
	}
	listener := sock.FindListener(netip.AddrPortFrom(nid.Addr(), d.port()))
	if listener == sock.ExactListener {
		return true
	}
	if owned, known := kernelOwns(hostnet.ReadKernelLNet(hostnet.Sysfs), nid, d.port()); known {
		return owned
	}
	return listener == sock.WildcardListener
}

// kernelOwns goes by the kernel's list of NIDs, because a kernel may listen on every
// address and own few, or own some and not listen. Only root can read that list.
// Without it, a kernel that does not listen counts as owning every NID, because a
// wrong "no" could evict a mount.
func kernelOwns(k hostnet.KernelLNet, nid wire.NID, port uint16) (owned, known bool) {
	switch {
	case k.Port != int(port):
		return false, false
	case k.NIDsKnown:
		return slices.Contains(k.NIDs, nid), true
	}
	hidden := k.Accept == "none"
	return hidden, hidden
}
