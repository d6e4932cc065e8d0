package verbstest

import (
	"fmt"
	"net/netip"
	"slices"
	"unsafe"

	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// A stack is one process's view of a host.
type stack struct {
	host      *Host
	fabric    *Fabric
	pid       int
	regions   map[uint32]*region
	watchers  []chan verbs.Event
	maxLocked int64
	objects   int
	closed    bool
}

// Open returns a stack, as a new process on the host would have.
func (h *Host) Open() verbs.Stack {
	defer h.fabric.lock()()
	s := &stack{host: h, fabric: h.fabric, pid: 1000 + int(h.fabric.nextSerial()), regions: map[uint32]*region{}, maxLocked: int64(h.memlock)}
	h.stacks = append(h.stacks, s)
	h.stats.Objects++
	return s
}

func (s *stack) count(objects int) {
	s.objects += objects
	s.host.stats.Objects += objects
}

func (s *stack) usable() error {
	switch {
	case s.closed:
		return verbs.ErrClosed
	case s.host.gone:
		return verbs.ErrDeviceGone
	}
	return nil
}

func (s *stack) holds(local netip.Addr) error {
	if !s.closed && (local != s.host.addr || s.host.gone) {
		return &verbs.HostError{Kind: verbs.ErrNoDevice, Detail: "none has the address " + local.String()}
	}
	return s.usable()
}

func (s *stack) Close() error {
	defer s.fabric.lock()()
	if s.closed {
		return nil
	}
	if s.objects != 0 {
		s.fabric.mistake(Misuse, "a stack of %s is closed with %d objects open", s.host.addr, s.objects)
	}
	s.closed = true
	s.host.stats.Objects--
	s.host.stacks = remove(s.host.stacks, s)
	return nil
}

func remove[T comparable](list []T, item T) []T {
	return slices.DeleteFunc(list, func(other T) bool { return other == item })
}

func (s *stack) Device(local netip.Addr) (verbs.Device, int, error) {
	defer s.fabric.lock()()
	if err := s.holds(local); err != nil {
		return nil, 0, err
	}
	return device{s, s.host.adapter}, 1, nil
}

// A device is one of the adapters that a host's address has been on.
type device struct {
	*stack
	adapter int
}

func (d device) Info() verbs.DeviceInfo {
	return verbs.DeviceInfo{
		Name: fmt.Sprint("model", d.adapter), Driver: "model", Node: Node, Vectors: Vectors,
		MaxSends: 4096, MaxRecvs: 4096, MaxInline: 256, MaxCQ: 32767, MaxLocked: max(0, d.maxLocked), PageSize: d.host.pageSize,
	}
}

func (s *stack) PortActive(int) (bool, error) {
	defer s.fabric.lock()()
	return !s.host.down, s.usable()
}

func (s *stack) Watch(f func(verbs.Event)) (stop func()) {
	defer s.fabric.lock()()
	events, done := make(chan verbs.Event, 256), make(chan struct{})
	s.watchers = append(s.watchers, events)
	s.count(1)
	go func() {
		defer close(done)
		for e := range events {
			f(e)
		}
	}()
	return func() {
		s.fabric.mu.Lock()
		s.watchers = remove(s.watchers, events)
		s.count(-1)
		s.fabric.mu.Unlock()
		close(events)
		<-done
	}
}

// memory is on the Go heap, where the race detector can see it.
type memory struct {
	host   *Host
	bytes  []byte
	closed bool
}

func (s *stack) Alloc(size, node int) (verbs.Memory, error) {
	m := &memory{host: s.host, bytes: make([]byte, size)}
	defer s.fabric.lock()()
	s.host.stats.Objects++
	s.host.stats.Nodes = append(s.host.stats.Nodes, node)
	return m, nil
}

func (m *memory) Bytes() []byte { return m.bytes }

func (m *memory) Close() error {
	defer m.host.fabric.lock()()
	if m.closed {
		return nil
	}
	m.closed = true
	m.host.stats.Objects--
	for _, s := range m.host.stacks {
		for _, r := range s.regions {
			if within(m.bytes, r.bytes) {
				m.host.fabric.mistake(Misuse, "memory is unmapped while it is registered")
			}
		}
	}
	clear(m.bytes) // a later reader gets the wrong data, and a race
	return nil
}

func address(b []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }

// part returns the size bytes of whole that are at addr, or nil.
func part(whole []byte, addr uint64, size int) []byte {
	if offset := addr - address(whole); offset <= uint64(len(whole)) && size <= len(whole)-int(offset) {
		return whole[offset:][:size]
	}
	return nil
}

func within(whole, b []byte) bool { return part(whole, address(b), len(b)) != nil }

type region struct {
	stack   *stack
	bytes   []byte
	key     uint32
	access  verbs.Access
	adapter int
	users   int // requests and windows
}

func (d device) Register(b []byte, access verbs.Access) (verbs.Region, error) {
	s := d.stack
	defer s.fabric.lock()()
	if err := s.usable(); err != nil {
		return nil, err
	}
	if err := s.host.pin(len(b)); err != nil {
		return nil, err
	}
	r := &region{stack: s, bytes: b, key: s.fabric.nextSerial(), access: access, adapter: d.adapter}
	s.regions[r.key] = r
	s.count(1)
	return r, nil
}

func (h *Host) pin(size int) error {
	if h.memlock >= 0 && h.stats.Locked+size > h.memlock {
		return &verbs.HostError{Kind: verbs.ErrMemlock, Detail: fmt.Sprintf("%d more bytes do not fit in %d", size, h.memlock)}
	}
	h.stats.Locked += size
	return nil
}

// use returns the region that lets the adapter have b, or nil.
func (q *qp) use(b []byte, key uint32) *region {
	s := q.stack
	r := s.regions[key]
	if r == nil || r.adapter != q.conn.adapter || !within(r.bytes, b) {
		s.fabric.mistake(BadLocalAccess, "%s: key %d does not cover a buffer of %d bytes", s.host.addr, key, len(b))
		return nil
	}
	r.users++
	return r
}

func (r *region) release() {
	if r != nil {
		r.users--
	}
}

func (r *region) Key() uint32 { return r.key }

func (r *region) Remote(b []byte) verbs.Remote { return verbs.Remote{Addr: address(b), Key: r.key} }

func (r *region) Close() error {
	s := r.stack
	defer s.fabric.lock()()
	if s.regions[r.key] == nil {
		return nil
	}
	if r.users != 0 {
		s.fabric.mistake(Misuse, "%s: a region is closed under %d requests or windows", s.host.addr, r.users)
	}
	delete(s.regions, r.key)
	s.count(-1)
	s.host.stats.Locked -= len(r.bytes)
	return nil
}
