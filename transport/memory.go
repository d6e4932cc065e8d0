package transport

import (
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"

	"github.com/lnetgo/lnetgo/internal/mem"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport/internal/portal"
)

// Memory is a region outside the Go heap that is registered on every RDMA
// interface of a node, so that any part of it moves without a copy. Other memory
// works too, through a bounce buffer. It counts against the memlock limit.
type Memory struct {
	node   *Node
	region *region
	bytes  []byte // nil once freed
}

// Alloc returns size zeroed bytes of Memory. A peer can write to it only where and
// while it is the destination of that peer's transfer. It may block.
func (n *Node) Alloc(size int) (*Memory, error) { return n.alloc(size, false) }

// AllocPeerWritable is Alloc, except that an RDMA peer that has sent one transfer
// to the region can write anywhere in it, at any time, until it is freed. That
// saves a registration a transfer. Use it only for data that nobody trusts.
func (n *Node) AllocPeerWritable(size int) (*Memory, error) { return n.alloc(size, true) }

func (n *Node) alloc(size int, peerWritable bool) (*Memory, error) {
	if size <= 0 {
		return nil, invalid("cannot allocate %d bytes", size)
	}
	if err := n.checkRunning(); err != nil {
		return nil, err
	}
	r := &region{peerWritable: peerWritable}
	if err := n.regions.add(r, size, mem.AnyNode); err != nil {
		return nil, err
	}
	return &Memory{node: n, region: r, bytes: slices.Clip(r.pages.Bytes())}, nil
}

// Bytes returns the region. It stays valid until Free, even after the node closes.
func (m *Memory) Bytes() []byte { return m.bytes }

// Free releases the region. It returns ErrInFlight, and does nothing, while an
// operation or an attached buffer of its node uses it. It cannot see another node's
// use. Freeing twice does nothing.
func (m *Memory) Free() error {
	all := &m.node.regions
	all.mu.Lock()
	defer all.mu.Unlock()
	if m.bytes == nil {
		return nil
	}
	if m.node.uses(m.region.pages) {
		return ErrInFlight
	}
	m.bytes = nil
	return all.remove(m.region)
}

func (n *Node) uses(pages *mem.Pages) (used bool) {
	check := func(b lnd.Buffer) {
		for ; b.Len() > 0 && !used; b = b.Skip(len(b.First())) {
			used = pages.Contains(b.First())
		}
	}
	for _, sh := range n.allShards() {
		sh.mu.Lock()
		for _, o := range sh.ops.All() {
			check(o.Data)
		}
		sh.mu.Unlock()
	}
	n.portals.Visit(func(b *portal.Buffer) {
		if !b.Returned.Load() {
			check(b.Data)
		}
	})
	return used
}

// A region is memory outside the heap, and the adapters that know it.
type region struct {
	pages        *mem.Pages
	peerWritable bool
	forRouter    bool // it serves unregistered too, if an adapter refuses it
	adapters     []lnd.Registrar
}

// regions keeps every region registered with every adapter.
type regions struct {
	log *slog.Logger

	mu       sync.Mutex
	all      []*region
	adapters []lnd.Registrar
}

// Map implements router.Memory.
func (s *regions) Map(size, numaNode int) (bytes []byte, release func() error, err error) {
	r := &region{forRouter: true}
	if err := s.add(r, size, numaNode); err != nil {
		return nil, nil, err
	}
	return r.pages.Bytes(), func() error {
		s.mu.Lock()
		defer s.mu.Unlock()
		return s.remove(r)
	}, nil
}

func (s *regions) add(r *region, size, numaNode int) (err error) {
	if r.pages, err = mem.Alloc(size, numaNode); err != nil {
		return fmt.Errorf("allocating %d bytes: %w", size, err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.all = append(s.all, r)
	if err := each(s.adapters, func(adapter lnd.Registrar) error { return s.register(r, adapter) }); err != nil {
		return errors.Join(err, s.remove(r))
	}
	return nil
}

func (s *regions) register(r *region, adapter lnd.Registrar) error {
	err := adapter.Register(r.pages.WholePages(), r.peerWritable)
	if err == nil {
		r.adapters = append(r.adapters, adapter)
	} else if r.forRouter {
		s.log.Warn("some router buffers are not registered, so their messages are copied", "cause", err)
		return nil
	}
	return err
}

// remove needs the lock.
func (s *regions) remove(r *region) (err error) {
	s.all = slices.DeleteFunc(s.all, func(other *region) bool { return other == r })
	for _, adapter := range r.adapters {
		err = errors.Join(err, adapter.Deregister(r.pages.WholePages()))
	}
	if err != nil {
		return err // the pages stay mapped, as an adapter may still reach them
	}
	return r.pages.Close()
}

// addAdapter registers everything with ni. Closing ni undoes that.
func (s *regions) addAdapter(ni lnd.NI) error {
	adapter, ok := ni.(lnd.Registrar)
	if !ok {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.adapters = append(s.adapters, adapter)
	return each(s.all, func(r *region) error { return s.register(r, adapter) })
}

func (s *regions) removeAdapter(ni lnd.NI) {
	adapter, ok := ni.(lnd.Registrar)
	if !ok {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	same := func(other lnd.Registrar) bool { return other == adapter }
	s.adapters = slices.DeleteFunc(s.adapters, same)
	for _, r := range s.all {
		r.adapters = slices.DeleteFunc(r.adapters, same)
	}
}
