package transport

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport/internal/offheap"
)

// Memory is a region outside the Go heap that is registered on every RDMA
// interface of a node, so that any part of it moves without a copy. Other memory
// works too, through a bounce buffer. It counts against the memlock limit.
type Memory struct {
	node         *Node
	pages        []byte // nil once freed
	size         int
	peerWritable bool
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
	pages, err := offheap.Map(size)
	if err != nil {
		return nil, fmt.Errorf("allocating %d bytes: %w", size, err)
	}
	m := &Memory{node: n, pages: pages, size: size, peerWritable: peerWritable}
	if err := n.regions.add(m); err != nil {
		return nil, errors.Join(err, offheap.Unmap(pages))
	}
	return m, nil
}

// Bytes returns the region. It stays valid until Free, even after the node closes.
func (m *Memory) Bytes() []byte { return m.pages[:m.size:m.size] }

// Free releases the region. It returns ErrInFlight, and does nothing, while an
// operation or an attached buffer of its node uses it. It cannot see another node's
// use. Freeing twice does nothing.
func (m *Memory) Free() error {
	r := &m.node.regions
	r.mu.Lock()
	defer r.mu.Unlock()
	if m.pages == nil {
		return nil
	}
	if m.node.uses(m.pages) {
		return ErrInFlight
	}
	r.all = slices.DeleteFunc(r.all, func(other *Memory) bool { return other == m })
	pages := m.pages
	m.pages, m.size = nil, 0
	if err := deregister(r.adapters, pages); err != nil {
		return err // the pages stay mapped, as an adapter may still reach them
	}
	return offheap.Unmap(pages)
}

func (n *Node) uses(pages []byte) bool {
	within := func(b lnd.Buffer) bool {
		for ; b.Len() > 0; b = b.Skip(len(b.First())) {
			if offheap.Holds(pages, b.First()) {
				return true
			}
		}
		return false
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	for m := range n.messages.All() {
		if within(m.data) {
			return true
		}
	}
	for a := range n.passive.attachments.All() {
		if !a.returned.Load() && within(a.data) {
			return true
		}
	}
	return false
}

// regions keeps every Memory registered with every adapter.
type regions struct {
	mu       sync.Mutex
	all      []*Memory
	adapters []lnd.Registrar
}

func (r *regions) add(m *Memory) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	for i, adapter := range r.adapters {
		if err := adapter.Register(m.pages, m.peerWritable); err != nil {
			return errors.Join(err, deregister(r.adapters[:i], m.pages))
		}
	}
	r.all = append(r.all, m)
	return nil
}

func deregister(adapters []lnd.Registrar, pages []byte) (err error) {
	for _, adapter := range adapters {
		err = errors.Join(err, adapter.Deregister(pages))
	}
	return err
}

// addAdapter registers everything with ni. Closing ni undoes that.
func (r *regions) addAdapter(ni lnd.NI) error {
	adapter, ok := ni.(lnd.Registrar)
	if !ok {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.adapters = append(r.adapters, adapter)
	return each(r.all, func(m *Memory) error { return adapter.Register(m.pages, m.peerWritable) })
}

func (r *regions) removeAdapter(ni lnd.NI) {
	if adapter, ok := ni.(lnd.Registrar); ok {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.adapters = slices.DeleteFunc(r.adapters, func(other lnd.Registrar) bool { return other == adapter })
	}
}
