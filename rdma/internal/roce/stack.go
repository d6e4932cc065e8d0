// Package roce is a verbs.Stack that speaks RoCE v2 by itself, on any Ethernet
// interface, with no RDMA device.
//
// Packages cm and rc hold the protocols, and a packet.Link carries the packets.
// This package joins them, and adds the locks, the clock and the memory keys:
//
//	Stack -> device -> adapter -> packet.Link
//	           |          |-> cm.Manager -> conn
//	           +-> cq     +-> reader -----> qp -> rc.QP
//
// An adapter holds UDP port 4791 of one address, and the Stacks of a process share
// it. A device is one Stack's view of it, with keys of its own. Locks are taken in
// this order: reader.mu, adapter.mu, qp.mu, then that of a cq, device or Stack.
package roce

import (
	"errors"
	"io"
	"maps"
	"net/netip"
	"slices"
	"sync"

	"github.com/lnetgo/lnetgo/internal/mem"
	"github.com/lnetgo/lnetgo/rdma/internal/roce/packet"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// Options say how a Stack sends.
type Options struct {
	// Driver names the kind of Link that Open gives, for verbs.DeviceInfo.
	Driver string
	Open   packet.Opener
	// Class is the traffic class of accepted connections. A peer's wish is not
	// followed, since a plain card in a lossless class can stall other traffic.
	Class uint8
}

// A Stack is a verbs.Stack. Its devices are verbs.SoftwareDevices.
type Stack struct {
	options Options

	opening sync.Mutex // guards devices
	devices map[netip.Addr]*device

	mu    sync.Mutex
	owned map[io.Closer]struct{} // conns, listeners and cqs; nil once it is closed
}

var _ verbs.Stack = (*Stack)(nil)

// New returns a Stack, which takes the port of an address when it is first used with it.
func New(options Options) *Stack {
	return &Stack{options: options, devices: map[netip.Addr]*device{}, owned: map[io.Closer]struct{}{}}
}

func (s *Stack) own(object io.Closer) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.owned == nil {
		return verbs.ErrClosed
	}
	s.owned[object] = struct{}{}
	return nil
}

func (s *Stack) disown(object io.Closer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.owned, object)
}

func (s *Stack) device(local netip.Addr) (*device, error) {
	s.opening.Lock()
	defer s.opening.Unlock()
	if s.devices == nil {
		return nil, verbs.ErrClosed
	}
	if s.devices[local] == nil {
		a, err := acquireAdapter(local, s.options)
		if err != nil {
			return nil, err
		}
		s.devices[local] = &device{stack: s, adapter: a, regions: map[uint32]*region{}}
	}
	return s.devices[local], nil
}

// Device implements verbs.Stack. It can also fail with verbs.ErrAddrInUse.
func (s *Stack) Device(local netip.Addr) (verbs.Device, int, error) {
	d, err := s.device(local)
	if err != nil {
		return nil, 0, err
	}
	return d, 1, nil
}

// Endpoints implements verbs.Stack. Whoever holds the UDP port owns the address,
// so all of them are in this process.
func (s *Stack) Endpoints(local netip.Addr) ([]verbs.Endpoint, error) {
	d, err := s.device(local)
	if err != nil {
		return nil, err
	}
	return d.adapter.endpoints(), nil
}

// Alloc implements verbs.Stack.
func (s *Stack) Alloc(size, node int) (verbs.Memory, error) {
	pages, err := mem.Alloc(size, node)
	if err != nil {
		return nil, err
	}
	return pages, nil
}

// Close implements verbs.Stack.
func (s *Stack) Close() (err error) {
	s.opening.Lock()
	defer s.opening.Unlock()
	s.mu.Lock()
	owned := slices.Collect(maps.Keys(s.owned))
	s.owned = nil
	s.mu.Unlock()
	for _, queues := range []bool{false, true} { // a cq outlives its conns
		for _, object := range owned {
			if _, ok := object.(*cq); ok == queues {
				err = errors.Join(err, object.Close())
			}
		}
	}
	for _, d := range s.devices {
		err = errors.Join(err, d.adapter.release())
	}
	s.devices = nil
	return err
}
