package doctor

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/lnetgo/lnetgo/config"
	"github.com/lnetgo/lnetgo/wire"
)

// portHolder is a socket whose local port is the acceptor's.
type portHolder struct {
	// remotePort is zero for a listener.
	remotePort int
	// program is its name and process id, or empty for the kernel's or another user's.
	program string
}

// checkPort looks for another program on the acceptor's port, beside which no LNet can start.
func (e *exam) checkPort(nis []config.NI) {
	isTCP := func(nid wire.NID) bool { return nid.Net().Type() == wire.TCP }
	if !slices.ContainsFunc(nis, func(ni config.NI) bool { return ni.Net.Type() == wire.TCP }) ||
		e.kernel.Port == e.tcp.Port && slices.ContainsFunc(e.kernel.NIDs, isTCP) {
		return
	}
	start, port := time.Now(), e.tcp.Port
	holder, held := findPortHolder(port)
	// A ping needs no listener, so this is a fault only where the question is a mount.
	severity := map[bool]Outcome{true: Failed, false: Warned}[!e.Target.NID.IsValid() || e.Kernel != nil || e.FileSystem != ""]
	var f Finding
	switch program := cmp.Or(holder.program, "the kernel or another user"); {
	case !held:
		return
	case holder.remotePort != 0:
		f = certain(PortTaken, fmt.Sprintf("close that connection, and start LNet before it; for NFS, keep sunrpc.min_resvport to max_resvport clear of %d", port),
			"port %d is held by a connection of %s to port %d, so LNet cannot start", port, program, holder.remotePort)
	case holder.program == "":
		if !e.kernel.Loaded {
			e.untested(fmt.Sprintf("whether it is an LNet that listens on port %d here", port))
		}
		return
	case strings.HasPrefix(holder.program, "lnet") && e.Kernel == nil && e.FileSystem == "":
		return // the check of each interface notes it
	default:
		f = certain(PortTaken, "stop that program, or give it another port", "%s listens on port %d, so kernel LNet cannot start", program, port)
	}
	f.Local, e.portTaken = true, true
	e.step("port", severity, time.Since(start), "%s", f.Cause)
	e.find(severity, f)
}
