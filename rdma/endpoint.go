package rdma

import (
	"errors"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/lnetgo/lnetgo/internal/backend"
	"github.com/lnetgo/lnetgo/internal/o2ibwire"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// An endpoint is a Driver's hold on one local address: the verbs, the claimed
// ports and the listener. The interfaces of several networks share it, as in
// o2ib0(ib0),o2ib1(ib0), and a request goes to the one whose NID it names.
type endpoint struct {
	addr      netip.AddrPort // with the service port
	refs      int            // guarded by Driver.mu
	admission backend.Admission

	serving    atomic.Pointer[[]*ni] // the members that have finished opening
	unreserved atomic.Bool           // the service port could not be held

	mu        sync.Mutex // held across system calls
	members   []*ni
	stack     verbs.Stack // nil without members
	place     devicePort  // where the ports are held; zero if they are not
	listens   bool
	listener  verbs.Listener
	releases  []func() // of reserved ports
	accepting bool     // the listener has its goroutine
	acceptor  sync.WaitGroup
}

// A devicePort is one port of an RDMA device.
type devicePort struct {
	device verbs.Device
	port   int
}

// endpointAt returns the endpoint of an address. Each call is paired with dropEndpoint.
func (d *Driver) endpointAt(addr netip.AddrPort, limits backend.Limits) *endpoint {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.endpoints == nil {
		d.endpoints = make(map[netip.AddrPort]*endpoint)
	}
	e := d.endpoints[addr]
	if e == nil {
		e = &endpoint{addr: addr, admission: backend.Admission{Limits: limits}}
		e.serving.Store(new([]*ni))
		d.endpoints[addr] = e
	}
	e.refs++
	return e
}

func (d *Driver) dropEndpoint(e *endpoint) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if e.refs--; e.refs == 0 {
		delete(d.endpoints, e.addr)
	}
}

// join makes n a member, and claims the address if it is the first. The caller
// calls leave even if it fails.
func (e *endpoint) join(n *ni) (at devicePort, err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if slices.ContainsFunc(e.members, func(other *ni) bool { return other.local.NID == n.local.NID }) {
		return at, n.inUse("another node of this process")
	}
	if e.stack == nil {
		if e.stack, err = n.driver.newStack(e.addr.Addr()); err != nil {
			return at, err
		}
	}
	if at.device, at.port, err = e.stack.Device(e.addr.Addr()); err != nil {
		return at, err
	}
	n.stack = e.stack
	if n.info.Device == "" {
		n.info.Device = at.device.Info().Name
	}
	switch {
	case len(e.members) == 0:
		e.listens = n.listens
		err = e.claim(n, at)
	case n.listens && !e.listens:
		e.listens = true
		if err = e.holdPorts(n, at); err != nil {
			e.listens = false
			_ = e.holdPorts(n, at) // The other members go on as clients.
		}
	}
	if err == nil {
		e.members = append(e.members, n)
	}
	return at, err
}

// serve starts to hand requests to n, which is ready for them.
func (e *endpoint) serve(n *ni) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.serving.Store(new(append(slices.Clone(*e.serving.Load()), n)))
	e.startAccepting()
}

// leave undoes join and serve. The last member releases the address.
func (e *endpoint) leave(n *ni) {
	e.mu.Lock()
	defer e.mu.Unlock()
	isN := func(other *ni) bool { return other == n }
	e.members = slices.DeleteFunc(e.members, isN)
	e.serving.Store(new(slices.DeleteFunc(slices.Clone(*e.serving.Load()), isN)))
	if len(e.members) == 0 && e.stack != nil {
		e.releasePorts()
		_ = e.stack.Close()
		e.stack = nil
	}
}

// locate returns the device that has the address now. A listener hears only the
// device that it was bound on, so the ports are bound anew if that has changed.
func (e *endpoint) locate(n *ni) (at devicePort, err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if at.device, at.port, err = e.stack.Device(e.addr.Addr()); err == nil && at != e.place {
		err = e.holdPorts(n, at)
		e.startAccepting()
	}
	return at, err
}

// startAccepting is called with e.mu held.
func (e *endpoint) startAccepting() {
	if listener := e.listener; listener != nil && !e.accepting {
		e.accepting = true
		e.acceptor.Go(func() { e.acceptLoop(listener) })
	}
}

func (e *endpoint) acceptLoop(listener verbs.Listener) {
	for {
		id, data, err := listener.Next()
		nis := *e.serving.Load()
		if err != nil {
			if !errors.Is(err, verbs.ErrClosed) && len(nis) > 0 {
				nis[0].log.Error("the listener has stopped", "error", err)
			}
			return
		}
		if len(nis) == 0 {
			_ = id.Close()
			continue
		}
		var request o2ibwire.Msg
		err = request.Decode(data)
		// A request for none of the NIDs is refused, and counted, by the first.
		i := max(0, slices.IndexFunc(nis, func(n *ni) bool { return n.local.NID == request.Dst.NID }))
		nis[i].handleRequest(id, &request, err)
	}
}
