package slots

import "reflect"

// PageSize is the size of the blocks beyond which a processor does not prefetch. The
// allocator aligns an object that nearly fills one.
const PageSize = 4096

// allocatorHeader is what the allocator puts before a large object that has pointers.
const allocatorHeader = 8

// Supply makes the objects of one shard, on pages that no other shard writes. Cache lines
// of their own are not enough: a core that works through an object prefetches the next,
// and so takes it from the core that is writing it.
//
// A page lasts while any of its objects does, so one that is out of use must not lead back to
// the supply's other pages. The first object is in the Supply itself. A nil Supply makes each
// object on its own, which takes the least memory. It is not safe for concurrent use.
type Supply[T any] struct {
	first T
	left  []T // nil until first is taken
}

// New returns a zero object, which must be well below PageSize.
func (s *Supply[T]) New() *T {
	switch {
	case s == nil:
		return new(T)
	case s.left == nil:
		s.left = []T{}
		return &s.first
	case len(s.left) == 0:
		s.left = make([]T, (PageSize-allocatorHeader)/reflect.TypeFor[T]().Size())
	}
	object := &s.left[0]
	s.left = s.left[1:]
	return object
}

// Batch is a Supply for objects that must each be collected alone, because pages that point
// to each other would never be. It allocates a few in a row, and the unused ones lie between
// its shard's and the next shard's. The zero value is empty, and a nil Batch makes one at a time.
type Batch[T any] struct {
	objects [4]*T
	left    int
}

// New returns a zero object.
func (b *Batch[T]) New() *T {
	if b == nil {
		return new(T)
	}
	if b.left == 0 {
		for i := range b.objects {
			b.objects[i] = new(T)
		}
		b.left = len(b.objects)
	}
	b.left--
	object := b.objects[b.left]
	b.objects[b.left] = nil
	return object
}
