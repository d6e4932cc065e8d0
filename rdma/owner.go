package rdma

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// A peer knows one incarnation, or stamp, for each NID. A connection request with
// another one closes the connections of the NID's owner, so we must find out that
// there is an owner without asking any peer.

const (
	// ownStamp marks the incarnations of this package. A kernel's are microseconds
	// since 1970, and peers only compare them for equality.
	ownStamp     = 0x676f << 48
	ownStampMask = 0xffff << 48

	firstOpenPort = 1024
	// lockPorts is added to a privileged service port to give one that anybody
	// may hold, above those that rdma_cm hands out by itself.
	lockPorts = 61000
)

func newStamp() uint64 { return ownStamp | uint64(time.Now().UnixNano())&^ownStampMask }

func isOwnStamp(stamp uint64) bool { return stamp&ownStampMask == ownStamp }

// claim makes sure that the NID has no other owner, and holds the service port
// against later ones if it may.
func (n *ni) claim(listen bool) error {
	owner, listErr := n.findOwner(true)
	if owner != "" {
		return n.inUse(owner)
	}
	if n.port < firstOpenPort {
		// The list is a snapshot, and shows no unprivileged client that is idle.
		if err := n.reserve(lockPorts + n.port); err != nil {
			return err
		}
	}
	var err error
	if listen {
		n.listener, err = n.stack.Listen(n.address(n.port))
		err = n.explainBind(err)
	} else if err = n.reserve(n.port); errors.Is(err, verbs.ErrPrivilege) {
		n.unreserved, err = true, nil
		if listErr != nil {
			return &lnd.Error{
				Stage: lnd.StageOpen,
				Err:   tagged{fmt.Errorf("cannot tell whether another LNet uses %s: %w", n.local.NID, listErr), lnd.ErrPrivilege},
				Cure:  "grant CAP_NET_BIND_SERVICE, so that binding the port can show it",
			}
		}
	}
	return err
}

func (n *ni) address(port uint16) netip.AddrPort {
	return netip.AddrPortFrom(n.local.NID.Addr(), port)
}

func (n *ni) reserve(port uint16) error {
	release, err := n.stack.Reserve(n.address(port))
	if err == nil {
		n.onClose = append(n.onClose, release)
	}
	return n.explainBind(err)
}

func (n *ni) explainBind(err error) error {
	if errors.Is(err, verbs.ErrAddrInUse) {
		return n.inUse("another LNet on this host")
	}
	return err
}

// findOwner names whoever listens on our address and port or, if clients is
// set, is connected from our address to that port of a peer.
func (n *ni) findOwner(clients bool) (string, error) {
	endpoints, err := n.stack.Endpoints(n.local.NID.Addr())
	for _, e := range endpoints {
		listener, client := e.Listening && e.Local.Port() == n.port, e.Remote.Port() == n.port
		switch {
		case !listener && (!clients || !client):
		case e.Module != "":
			return fmt.Sprintf("the kernel's LNet (module %q)", e.Module), nil
		case e.PID != 0:
			return fmt.Sprintf("process %d", e.PID), nil
		default:
			return "another LNet on this host", nil
		}
	}
	return "", err
}

// checkStillOwner looks for an LNet that has come up since Open, which nothing
// prevents if we could not hold the port.
func (n *ni) checkStillOwner() error {
	if n.unreserved {
		if owner, _ := n.findOwner(false); owner != "" {
			return n.inUse(owner)
		}
	}
	return nil
}

func (n *ni) inUse(owner string) error {
	device := n.info.Device
	return &lnd.Error{
		Stage: lnd.StageOpen,
		Err:   fmt.Errorf("%w: %s has %s on port %d, and peers would drop its connections for ours", lnd.ErrInUse, owner, n.local.NID, n.port),
		Cure:  fmt.Sprintf("add a second address (`ip address add ADDRESS/PREFIX dev %s`) and use the NID ADDRESS@%s", device, n.local.NID.Net()),
	}
}
