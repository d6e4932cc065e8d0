//go:build linux && (amd64 || arm64)

package host

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/lnetgo/lnetgo/internal/mem"
	"github.com/lnetgo/lnetgo/rdma/internal/abi"
	"github.com/lnetgo/lnetgo/rdma/internal/kernel"
	"github.com/lnetgo/lnetgo/rdma/internal/rdmacm"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// An endpoint is the owner of an rdma_cm id: a *conn or a *listener.
type endpoint interface {
	// handle takes an event of the id, and must not wait for anything slow.
	handle(rdmacm.Event)
	// deviceLost tells it that a device is gone, which may not be its own.
	deviceLost(*device)
	Close() error
}

type stack struct {
	kernel  kernel.Kernel
	cm      rdmacm.Channel
	tags    atomic.Uint64 // the last one given to an id or a queue
	dials   atomic.Uint32 // counts from a random start, and picks source ports
	stopped chan struct{} // dispatch has returned

	mu        sync.Mutex
	endpoints map[uint64]endpoint // nil once closed

	devicesMu sync.Mutex
	devices   []*device
	closed    bool
}

// Open returns a Stack on the running kernel. It fails with verbs.ErrNoDevice
// or verbs.ErrPrivilege.
func Open() (verbs.Stack, error) { return OpenOn(kernel.Linux{}) }

// OpenOn returns a Stack on any kernel.
func OpenOn(k kernel.Kernel) (verbs.Stack, error) {
	cm, err := k.OpenCM()
	if err != nil {
		return nil, err
	}
	s := &stack{kernel: k, cm: rdmacm.Channel{CM: cm}, stopped: make(chan struct{}), endpoints: map[uint64]endpoint{}}
	s.dials.Store(rand.Uint32())
	go s.dispatch()
	return s, nil
}

// dispatch hands each event of the connection manager to its endpoint.
func (s *stack) dispatch() {
	defer close(s.stopped)
	for {
		e, err := s.cm.Next()
		if err != nil {
			for _, owner := range s.all() { // No more events will come, so nothing may wait for one.
				_ = owner.Close()
			}
			return
		}
		if owner := s.endpoint(e.Tag); owner != nil {
			owner.handle(e)
		} else if e.Kind == abi.CMEventConnectRequest {
			_ = e.ID.Destroy() // Its listener has just closed.
		}
	}
}

func (s *stack) add(tag uint64, e endpoint) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.endpoints == nil {
		return verbs.ErrClosed
	}
	s.endpoints[tag] = e
	return nil
}

func (s *stack) remove(tag uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.endpoints, tag)
}

func (s *stack) endpoint(tag uint64) endpoint {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.endpoints[tag]
}

func (s *stack) all() []endpoint {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.endpoints))
}

func (s *stack) newID(tag uint64) (rdmacm.ID, error) {
	id, err := s.cm.NewID(tag)
	if err == syscall.EACCES {
		return id, &verbs.HostError{Kind: verbs.ErrPrivilege,
			Detail: "the process changed its user or capabilities, so the kernel refuses its rdma_cm commands",
			Cure:   "start it with the credentials that it keeps"}
	}
	return id, wrap("create an rdma_cm id", err)
}

// bind returns a new id on a local address, and the route that says where that is.
func (s *stack) bind(tag uint64, local netip.AddrPort) (id rdmacm.ID, route abi.CMRouteResp, err error) {
	if a := local.Addr(); !a.Is4() || a.IsUnspecified() || a.IsLoopback() {
		return id, route, noDeviceAt(a)
	}
	if id, err = s.newID(tag); err != nil {
		return id, route, err
	}
	if err = id.Bind(local); err != nil {
		err = s.bindError(local, err)
	} else if route, err = id.Route(); err == nil && route.PortNum == 0 {
		err = noDeviceAt(local.Addr())
	}
	if err != nil {
		_ = id.Destroy()
	}
	return id, route, err
}

// locate returns the route of a local address, without keeping a port.
func (s *stack) locate(local netip.Addr) (abi.CMRouteResp, error) {
	id, route, err := s.bind(0, netip.AddrPortFrom(local, 0))
	if err != nil {
		return route, err
	}
	return route, wrap("destroy an rdma_cm id", id.Destroy())
}

// describe finds the device of a route. Virtual functions can share a GUID, so
// the index decides wherever the kernel tells it.
func (s *stack) describe(route abi.CMRouteResp) (kernel.Device, error) {
	all, err := s.kernel.Devices()
	if err != nil {
		return kernel.Device{}, wrap("list RDMA devices", err)
	}
	if i := slices.IndexFunc(all, func(d kernel.Device) bool { return leadsTo(route, d) }); i >= 0 {
		return all[i], nil
	}
	return kernel.Device{}, &verbs.HostError{Kind: verbs.ErrNoDevice,
		Detail: fmt.Sprintf("the device of %v is not in /sys/class/infiniband", route.SrcAddr.AddrPort().Addr()),
		Cure:   "mount sysfs, and give a container the device"}
}

func leadsTo(route abi.CMRouteResp, d kernel.Device) bool {
	if route.IbdevIndex != kernel.NoIndex && d.Index != kernel.NoIndex {
		return route.IbdevIndex == d.Index
	}
	return route.NodeGUID == d.GUID
}

// deviceOf returns the device of a route, opening it the first time.
func (s *stack) deviceOf(route abi.CMRouteResp) (*device, error) {
	s.devicesMu.Lock()
	defer s.devicesMu.Unlock()
	if s.closed {
		return nil, verbs.ErrClosed
	}
	for _, d := range s.devices {
		if leadsTo(route, d.entry) && !d.gone.Load() {
			return d, nil
		}
	}
	entry, err := s.describe(route)
	if err != nil {
		return nil, err
	}
	d, err := s.openDevice(entry)
	if err != nil {
		return nil, err
	}
	if d.limits.Windows && d.refusesWindows() {
		d.limits.Windows = false
	}
	s.devices = append(s.devices, d)
	return d, nil
}

func (s *stack) Device(local netip.Addr) (verbs.Device, int, error) {
	route, err := s.locate(local)
	if err != nil {
		return nil, 0, err
	}
	d, err := s.deviceOf(route)
	if err != nil {
		return nil, 0, err
	}
	return d, int(route.PortNum), nil
}

func (s *stack) Endpoints(local netip.Addr) ([]verbs.Endpoint, error) {
	route, err := s.locate(local)
	if err != nil {
		return nil, err
	}
	d, err := s.describe(route)
	if err != nil {
		return nil, err
	}
	all, err := s.kernel.Endpoints(d)
	return slices.DeleteFunc(all, func(e verbs.Endpoint) bool {
		return e.Local.Addr() != local && !e.Local.Addr().IsUnspecified()
	}), err
}

func (s *stack) Alloc(size, node int) (verbs.Memory, error) {
	pages, err := mem.Alloc(size, node)
	if err != nil {
		return nil, err
	}
	return pages, nil
}

func (s *stack) Close() (err error) {
	s.mu.Lock()
	endpoints := s.endpoints
	s.endpoints = nil
	s.mu.Unlock()
	if endpoints == nil {
		return nil
	}
	for _, e := range endpoints {
		err = errors.Join(err, e.Close())
	}
	err = errors.Join(err, s.cm.Close())
	<-s.stopped

	s.devicesMu.Lock()
	devices := s.devices
	s.closed = true
	s.devicesMu.Unlock()
	for _, d := range devices {
		err = errors.Join(err, d.close())
	}
	return err
}
