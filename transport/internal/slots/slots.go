// Package slots keeps reusable objects under ids that are never reused, so that
// a late answer or a stale handle finds nothing instead of the wrong object.
package slots

import "iter"

// An id is a serial number above the index of a slot.
const (
	indexBits = 24
	indexMask = 1<<indexBits - 1

	// Capacity is the most objects that a Table holds.
	Capacity = 1 << indexBits

	keptWhenIdle = 64
)

// Serial hands out ids. Tables that share one never give the same id.
type Serial struct{ last uint64 }

// Alias returns a new id for the slot of id. Table.At resolves it.
func (s *Serial) Alias(id uint64) uint64 {
	s.last++
	return s.last<<indexBits | id&indexMask
}

// Table is empty as a zero value. It is not safe for concurrent use.
type Table[T any] struct {
	slots []slot[T]
	free  []uint32
}

type slot[T any] struct {
	id     uint64 // zero while free
	object *T
}

// Len returns the number of objects in use.
func (t *Table[T]) Len() int { return len(t.slots) - len(t.free) }

// New returns a zero object and its id, which is never zero.
func (t *Table[T]) New(serial *Serial) (*T, uint64) {
	index := len(t.slots)
	if last := len(t.free) - 1; last >= 0 {
		index, t.free = int(t.free[last]), t.free[:last]
	} else if index < Capacity {
		t.slots = append(t.slots, slot[T]{object: new(T)})
	} else {
		panic("slots: the table is full")
	}
	s := &t.slots[index]
	s.id = serial.Alias(uint64(index))
	return s.object, s.id
}

// Find returns the object with that id, or nil. The id may come from anywhere.
func (t *Table[T]) Find(id uint64) *T {
	if index := id & indexMask; id != 0 && index < uint64(len(t.slots)) && t.slots[index].id == id {
		return t.slots[index].object
	}
	return nil
}

// At returns the object in the slot of an id or alias known to be in use.
func (t *Table[T]) At(id uint64) *T { return t.slots[id&indexMask].object }

// Free zeroes the object with that id and keeps it for reuse.
func (t *Table[T]) Free(id uint64) {
	object := t.Find(id)
	if object == nil {
		panic("slots: freed twice")
	}
	var zero T
	*object = zero
	t.slots[id&indexMask].id = 0
	t.free = append(t.free, uint32(id&indexMask))
}

// All visits the objects in use. The loop may add and free objects.
func (t *Table[T]) All() iter.Seq[*T] {
	return func(yield func(*T) bool) {
		for i := 0; i < len(t.slots) && t.Len() > 0; i++ {
			if s := t.slots[i]; s.id != 0 && !yield(s.object) {
				return
			}
		}
	}
}

// Trim gives up the memory of a burst, if no object is in use.
func (t *Table[T]) Trim() {
	if t.Len() == 0 && len(t.slots) > keptWhenIdle {
		*t = Table[T]{}
	}
}
