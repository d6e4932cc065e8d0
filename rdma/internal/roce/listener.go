package roce

import (
	"fmt"
	"math/rand/v2"
	"net/netip"

	"github.com/lnetgo/lnetgo/internal/rocewire"
	"github.com/lnetgo/lnetgo/rdma/internal/roce/cm"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// firstOpenPort is the lowest rdma_cm port that needs no privilege. The number is
// only a field of a request, but kernels trust it, so we keep the host's rule.
const firstOpenPort = 1024

// A listener holds an rdma_cm port.
type listener struct {
	device   *device
	addr     netip.AddrPort
	requests chan *conn // nil if the port is only reserved; closed by Close
}

// Listen implements verbs.Stack.
func (s *Stack) Listen(local netip.AddrPort) (verbs.Listener, error) {
	l, err := s.hold(local, make(chan *conn, cm.MaxHalfOpen))
	if err != nil {
		return nil, err
	}
	return l, nil
}

// Reserve implements verbs.Stack.
func (s *Stack) Reserve(local netip.AddrPort) (release func(), err error) {
	l, err := s.hold(local, nil)
	if err != nil {
		return nil, err
	}
	return func() { _ = l.Close() }, nil
}

func (s *Stack) hold(local netip.AddrPort, requests chan *conn) (*listener, error) {
	d, err := s.device(local.Addr())
	if err != nil {
		return nil, err
	}
	a := d.adapter
	a.mu.Lock()
	defer a.mu.Unlock()
	l := &listener{device: d, requests: requests}
	if l.addr, err = a.freePort(local.Port()); err != nil {
		return nil, err
	}
	if err := s.own(l); err != nil {
		return nil, err
	}
	a.ports[l.addr.Port()] = l
	return l, nil
}

// freePort checks that a port can be had, or picks one for 0. mu is held.
func (a *adapter) freePort(port uint16) (netip.AddrPort, error) {
	const firstPicked, picks = 32768, 28000
	for try, pick := 0, port == 0; pick && try < picks && (port == 0 || a.ports[port] != nil); try++ {
		port = uint16(firstPicked + rand.IntN(picks))
	}
	addr := netip.AddrPortFrom(a.addr, port)
	switch {
	case port < firstOpenPort && !a.link.Privileged():
		return addr, &verbs.HostError{Kind: verbs.ErrPrivilege, Detail: fmt.Sprintf("RDMA port %d is below 1024", port),
			Cure: "run as root, or give the program CAP_NET_BIND_SERVICE"}
	case a.ports[port] != nil:
		return addr, &verbs.HostError{Kind: verbs.ErrAddrInUse, Detail: fmt.Sprintf("RDMA address %v is taken in this process", addr)}
	}
	return addr, nil
}

// Requested implements cm.Host.
func (a *adapter) Requested(link *cm.Conn) (reason uint16) {
	req := &link.Request
	l := a.ports[uint16(req.Service)]
	if l == nil || l.requests == nil {
		return rocewire.ReasonNoListener
	}
	// A kernel takes any MTU, and then loses every full packet.
	const headers = rocewire.IPv4Size + rocewire.UDPSize + rocewire.MaxPacket - rocewire.MaxMTU
	if mtu, err := a.link.RouteMTU(link.Remote); err == nil && req.MTU+headers > mtu {
		return rocewire.ReasonBadMTU
	}
	if len(l.requests) == cap(l.requests) {
		return rocewire.ReasonNoResources
	}
	c, err := l.device.newConn(l.addr, req.Src, l.device.stack.options.Class)
	if err != nil {
		return rocewire.ReasonNoListener
	}
	c.cm, c.requested, link.Owner = link, true, c
	l.requests <- c
	return 0
}

func (l *listener) Addr() netip.AddrPort { return l.addr }

func (l *listener) Next() (verbs.Conn, []byte, error) {
	for c := range l.requests {
		if c.Err() == nil {
			return c, c.cm.Request.Private, nil
		}
		_ = c.Close() // the peer has given up already
	}
	return nil, nil, verbs.ErrClosed
}

func (l *listener) Close() error {
	a := l.device.adapter
	a.mu.Lock()
	defer a.unlock()
	if a.ports[l.addr.Port()] != l {
		return nil
	}
	delete(a.ports, l.addr.Port())
	l.device.stack.disown(l)
	if l.requests != nil {
		close(l.requests)
		for c := range l.requests {
			_ = c.close()
		}
	}
	return nil
}
