package share

import "github.com/lnetgo/lnetgo/internal/list"

// Queue serves its holders in turn, and each holder's elements in order, so that a
// holder with many elements delays no other. K names a holder. The zero value is
// empty. It is not safe for concurrent use, and allocates only to grow.
type Queue[K comparable, T any] struct {
	lanes  map[K]*lane[K, T]
	turns  list.List[lane[K, T]]
	spare  list.List[lane[K, T]]
	length int
}

type lane[K comparable, T any] struct {
	link     list.Link[lane[K, T]]
	holder   K
	elements list.List[T]
}

// Len returns the number of elements.
func (q *Queue[K, T]) Len() int { return q.length }

// Holders returns the number of holders that have an element.
func (q *Queue[K, T]) Holders() int { return q.turns.Len() }

// LenOf returns the number of one holder's elements.
func (q *Queue[K, T]) LenOf(holder K) int {
	if l := q.lanes[holder]; l != nil {
		return l.elements.Len()
	}
	return 0
}

// Push adds an element, by its link, behind the holder's others.
func (q *Queue[K, T]) Push(holder K, link *list.Link[T], element *T) {
	l := q.lanes[holder]
	if l == nil {
		if l = q.spare.Pop(); l == nil {
			l = new(lane[K, T])
		}
		if q.lanes == nil {
			q.lanes = make(map[K]*lane[K, T])
		}
		l.holder, q.lanes[holder] = holder, l
		q.turns.PushBack(&l.link, l)
	}
	l.elements.PushBack(link, element)
	q.length++
}

// Turn returns the first element of the holder whose turn it is, or nil, and passes
// the turn on. The element stays in the queue.
func (q *Queue[K, T]) Turn() *T {
	l := q.turns.Pop()
	if l == nil {
		return nil
	}
	q.turns.PushBack(&l.link, l)
	return l.elements.Front().Owner()
}

// First returns a holder's first element, or nil.
func (q *Queue[K, T]) First(holder K) *T {
	if l := q.lanes[holder]; l != nil {
		return l.elements.Front().Owner()
	}
	return nil
}

// Remove takes out an element that was pushed for holder.
func (q *Queue[K, T]) Remove(holder K, link *list.Link[T]) {
	l := q.lanes[holder]
	l.elements.Remove(link)
	q.length--
	if l.elements.Len() == 0 {
		delete(q.lanes, holder)
		q.turns.Remove(&l.link)
		*l = lane[K, T]{}
		q.spare.PushBack(&l.link, l)
	}
}
