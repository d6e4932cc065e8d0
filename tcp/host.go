package tcp

import (
	"math/bits"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/lnetgo/lnetgo/tcp/internal/sock"
	"github.com/lnetgo/lnetgo/wire"
)

// readNumber returns the number in a sysfs file, or -1.
func readNumber(path string) int {
	text, _ := os.ReadFile(path)
	n, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil {
		return -1
	}
	return n
}

func deviceNumber(device, file string) int {
	return readNumber("/sys/class/net/" + device + "/" + file)
}

// connsForSpeed follows the kernel above 10 Gbit/s. Up to there one stream
// fills the link.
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
	// A kernel may listen on every address and own few, or own some and not
	// listen. Its list is readable by root alone.
	if readNumber("/sys/module/lnet/parameters/accept_port") == int(d.port()) {
		if list, err := os.ReadFile("/sys/kernel/debug/lnet/nis"); err == nil {
			return slices.Contains(strings.Fields(string(list)), nid.String())
		}
	}
	return listener == sock.WildcardListener
}
