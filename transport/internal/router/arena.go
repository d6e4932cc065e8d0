package router

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"
)

// Memory provides memory outside the Go heap that every RDMA interface has registered.
type Memory interface {
	// Map returns size bytes on a NUMA node, or on any if that is negative, and the
	// function that releases them. Both may block.
	Map(size, numaNode int) (bytes []byte, release func() error, err error)
}

// chunkSize is how much an arena grows at a time. Registering takes a system call and
// a place in the adapter's tables, whatever the size.
const chunkSize = 4 << 20

// An arena is the buffers of one class on one NUMA node.
type arena struct {
	class, numaNode int

	mu     sync.Mutex
	spare  [][]byte
	total  int
	chunks []func() error
}

type buffer struct {
	bytes []byte
	arena *arena
}

func (a *arena) take() buffer {
	a.mu.Lock()
	defer a.mu.Unlock()
	last := len(a.spare) - 1
	if last < 0 {
		return buffer{}
	}
	b := buffer{a.spare[last], a}
	a.spare = a.spare[:last]
	return b
}

func (b buffer) free() {
	b.arena.mu.Lock()
	defer b.arena.mu.Unlock()
	b.arena.spare = append(b.arena.spare, b.bytes)
}

type arenas struct {
	memory  Memory
	counts  [Classes]int
	all     atomic.Pointer[[]*arena]
	growing sync.Mutex
}

func (s *arenas) list() []*arena {
	if all := s.all.Load(); all != nil {
		return *all
	}
	return nil
}

func (s *arenas) of(class, numaNode int) *arena {
	for {
		old := s.all.Load()
		var all []*arena
		if old != nil {
			all = *old
		}
		for _, a := range all {
			if a.class == class && a.numaNode == numaNode {
				return a
			}
		}
		s.all.CompareAndSwap(old, new(append(slices.Clip(all), &arena{class: class, numaNode: numaNode})))
	}
}

func (s *arenas) grow(class, numaNode int) error {
	s.growing.Lock()
	defer s.growing.Unlock()
	a, size := s.of(class, numaNode), Sizes[class]
	a.mu.Lock()
	spare, total := len(a.spare), a.total
	a.mu.Unlock()
	if spare > 0 {
		return nil
	}
	// A buffer can be on its way back from a shard, so one more than the count may be needed.
	count := max(1, min(chunkSize/size, s.counts[class]-total))
	bytes, release, err := s.memory.Map(count*size, numaNode)
	if err != nil {
		return err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.total, a.chunks = a.total+count, append(a.chunks, release)
	a.spare = slices.AppendSeq(a.spare, slices.Chunk(bytes, size))
	return nil
}

func (s *arenas) trim() (err error) {
	for _, a := range s.list() {
		var unused []func() error
		a.mu.Lock()
		if len(a.spare) == a.total {
			unused, a.chunks, a.spare, a.total = a.chunks, nil, nil, 0
		}
		a.mu.Unlock()
		for _, release := range unused {
			err = errors.Join(err, release())
		}
	}
	return err
}
