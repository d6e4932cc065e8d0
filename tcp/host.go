package tcp

import (
	"io/fs"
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
	if owned, known := kernelOwns(os.DirFS("/sys"), nid, d.port()); known {
		return owned
	}
	return listener == sock.WildcardListener
}

// kernelOwns asks sysfs, since a kernel may listen on every address and own few, or
// own some and not listen. Its list is readable by root alone. Without the list, one
// that does not listen is taken to own every NID, as a wrong no could evict a mount.
func kernelOwns(sys fs.FS, nid wire.NID, port uint16) (owned, known bool) {
	parameter := func(name string) string {
		text, _ := fs.ReadFile(sys, "module/lnet/parameters/"+name)
		return strings.TrimSpace(string(text))
	}
	if parameter("accept_port") != strconv.Itoa(int(port)) {
		return false, false
	}
	if list, err := fs.ReadFile(sys, "kernel/debug/lnet/nis"); err == nil {
		return slices.Contains(strings.Fields(string(list)), nid.String()), true
	}
	hidden := parameter("accept") == "none"
	return hidden, hidden
}
