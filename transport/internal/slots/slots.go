// Package slots keeps reusable objects under ids, so that a late answer or a stale
// handle finds nothing instead of the wrong object.
package slots

import (
	"iter"
	"slices"
)

// An id is a generation, the number of a shard and the index of a slot. The
// generation counts a shard's ids and wraps, so an id can recur only after its shard
// has issued 2^32 others, and only if the same slot is free at that moment.
const (
	indexBits = 24
	indexMask = 1<<indexBits - 1
	shardBits = 8

	// MaxShards is the number of shards that ids tell apart.
	MaxShards = 1 << shardBits

	keptWhenIdle = 4
)

// Serial issues the ids of one shard. Tables that share it never give the same id.
type Serial struct {
	Shard      uint8
	Generation uint32
}

// ShardOf returns the number of the shard that issued id.
func ShardOf(id uint64) int { return int(id >> indexBits % MaxShards) }

// Next returns an id that names no slot.
func (s *Serial) Next() uint64 { return s.id(indexMask) }

func (s *Serial) id(index uint32) uint64 {
	s.Generation = max(s.Generation+1, 1) // zero marks a free slot
	return (uint64(s.Generation)<<shardBits|uint64(s.Shard))<<indexBits | uint64(index)
}

// Table is empty as a zero value. It is not safe for concurrent use.
type Table[T any] struct {
	// Supply makes the objects. It may be nil.
	Supply *Supply[T]

	slots []slot[T]
	free  uint32 // one more than the index of the first free slot
	used  int
}

type slot[T any] struct {
	id     uint64 // while the slot is free, the next value of Table.free
	object *T
}

func inUse(id uint64) bool { return id>>(shardBits+indexBits) != 0 }

// Len returns the number of objects in use.
func (t *Table[T]) Len() int { return t.used }

// Full reports whether every id is in use, so that New would panic.
func (t *Table[T]) Full() bool { return t.used == indexMask }

// New returns an object, as its last user left it, and its id.
func (t *Table[T]) New(serial *Serial) (*T, uint64) {
	if t.free == 0 {
		t.grow()
	}
	index := t.free - 1
	s := &t.slots[index]
	s.id, t.free = serial.id(index), uint32(s.id)
	t.used++
	return s.object, s.id
}

func (t *Table[T]) grow() {
	if len(t.slots) == indexMask {
		panic("slots: the table is full")
	}
	t.slots = append(slices.Grow(t.slots, 4), slot[T]{object: t.Supply.New()}) // four fill a cache line
	t.free = uint32(len(t.slots))
}

// Find returns the object with that id, or nil. The id may come from anywhere.
func (t *Table[T]) Find(id uint64) *T {
	if index := id & indexMask; inUse(id) && index < uint64(len(t.slots)) && t.slots[index].id == id {
		return t.slots[index].object
	}
	return nil
}

// Free keeps the object with that id for reuse.
func (t *Table[T]) Free(id uint64) {
	index := uint32(id & indexMask)
	s := &t.slots[index]
	if !inUse(id) || s.id != id {
		panic("slots: freed twice")
	}
	s.id, t.free = uint64(t.free), index+1
	t.used--
}

// All visits the objects in use. The loop may add and free objects.
func (t *Table[T]) All() iter.Seq[*T] {
	return func(yield func(*T) bool) {
		for i := 0; i < len(t.slots) && t.used > 0; i++ {
			if s := t.slots[i]; inUse(s.id) && !yield(s.object) {
				return
			}
		}
	}
}

// Trim gives up the memory of a burst, if no object is in use. A table with a Supply keeps a
// few objects, since their pages would stay anyway.
func (t *Table[T]) Trim() {
	if t.used == 0 && (t.Supply == nil || len(t.slots) > keptWhenIdle) {
		*t = Table[T]{Supply: t.Supply}
	}
}
