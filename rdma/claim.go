package rdma

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// A peer knows one incarnation, or stamp, for each NID. A connection request with
// another stamp closes the connections of the NID's owner, so we must find out
// whether there is an owner without asking any peer.

const (
	firstOpenPort = 1024
	// lockPortOffset is added to a privileged service port to give one that anybody
	// may hold, above those that rdma_cm hands out by itself.
	lockPortOffset = 61000
)

// claim makes sure that the address has no other owner, and holds its ports
// against later ones. Errors are worded for n. The caller holds e.mu.
func (e *endpoint) claim(n *ni, at devicePort) error {
	owner, listErr := n.findOwner(true)
	if owner != "" {
		return n.inUse(owner)
	}
	err := e.holdPorts(n, at)
	if err == nil && e.unreserved.Load() && listErr != nil {
		return &lnd.Error{
			Stage: lnd.StageOpen,
			Err:   withSentinel{fmt.Errorf("cannot tell whether another LNet uses %s: %w", n.local.NID, listErr), lnd.ErrPrivilege},
			Cure:  "grant CAP_NET_BIND_SERVICE, so that binding the port can show it",
		}
	}
	return err
}

// holdPorts binds the lock port and the service port, in place of any earlier
// binding. A client without privilege does without the service port.
func (e *endpoint) holdPorts(n *ni, at devicePort) (err error) {
	e.releasePorts()
	if port := e.addr.Port(); port < firstOpenPort {
		// The list of owners is a snapshot, and shows no unprivileged client that is idle.
		err = e.reserve(lockPortOffset + port)
	}
	if err == nil && e.listens {
		e.listener, err = e.stack.Listen(e.addr)
	} else if err == nil {
		err = e.reserve(e.addr.Port())
		if e.unreserved.Store(errors.Is(err, verbs.ErrPrivilege)); e.unreserved.Load() {
			err = nil
		}
	}
	if errors.Is(err, verbs.ErrAddrInUse) {
		return n.inUse("another LNet on this host")
	} else if err == nil {
		e.place = at
	}
	return err
}

func (e *endpoint) reserve(port uint16) error {
	release, err := e.stack.Reserve(netip.AddrPortFrom(e.addr.Addr(), port))
	if err == nil {
		e.releases = append(e.releases, release)
	}
	return err
}

func (e *endpoint) releasePorts() {
	if e.listener != nil {
		_ = e.listener.Close()
		e.acceptor.Wait()
	}
	for _, release := range e.releases {
		release()
	}
	e.listener, e.accepting, e.releases, e.place = nil, false, nil, devicePort{}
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
// prevents if we could not hold the service port.
func (n *ni) checkStillOwner() error {
	if n.endpoint.unreserved.Load() {
		if owner, _ := n.findOwner(false); owner != "" {
			return n.inUse(owner)
		}
	}
	return nil
}

func (n *ni) inUse(owner string) error {
	return &lnd.Error{
		Stage: lnd.StageOpen,
		Err:   fmt.Errorf("%w: %s has %s on port %d, and peers would drop its connections for ours", lnd.ErrInUse, owner, n.local.NID, n.port),
		Cure: fmt.Sprintf("add a second address (`ip address add ADDRESS/PREFIX dev %s`) and use the NID ADDRESS@%s",
			cmp.Or(n.info.Device, "INTERFACE"), n.local.NID.Net()),
	}
}
