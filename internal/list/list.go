// Package list is a doubly linked list whose links live inside the elements, so
// that queueing allocates nothing.
package list

import "iter"

// Link is an element's place in at most one list.
type Link[T any] struct {
	prev, next *Link[T]
	owner      *T
}

// Owner returns the element that holds l, or nil for a nil or unlisted link.
func (l *Link[T]) Owner() *T {
	if l == nil {
		return nil
	}
	return l.owner
}

// Next returns the link behind l, or nil.
func (l *Link[T]) Next() *Link[T] { return l.next }

// List is empty as a zero value, and may be moved by assignment.
type List[T any] struct {
	head, tail *Link[T]
	length     int
}

// Len returns the number of elements.
func (q *List[T]) Len() int { return q.length }

// Front returns the first link, or nil.
func (q *List[T]) Front() *Link[T] { return q.head }

// Back returns the last link, or nil.
func (q *List[T]) Back() *Link[T] { return q.tail }

// All visits the elements in order. The loop may remove the element that it is at.
func (q *List[T]) All() iter.Seq[*T] {
	return func(yield func(*T) bool) {
		for l := q.head; l != nil; {
			owner := l.owner
			if l = l.next; !yield(owner) {
				return
			}
		}
	}
}

// PushBack adds owner at the back, by its link l.
func (q *List[T]) PushBack(l *Link[T], owner *T) {
	if l.owner != nil {
		panic("list: the element is in a list already")
	}
	if l.owner, l.prev = owner, q.tail; l.prev == nil {
		q.head = l
	} else {
		l.prev.next = l
	}
	q.tail = l
	q.length++
}

// PushFront adds owner at the front, by its link l.
func (q *List[T]) PushFront(l *Link[T], owner *T) {
	if l.owner != nil {
		panic("list: the element is in a list already")
	}
	if l.owner, l.next = owner, q.head; l.next == nil {
		q.tail = l
	} else {
		l.next.prev = l
	}
	q.head = l
	q.length++
}

// Remove takes out l, which must be in q.
func (q *List[T]) Remove(l *Link[T]) {
	if l.owner == nil {
		panic("list: the element is in no list")
	}
	if l.prev == nil {
		q.head = l.next
	} else {
		l.prev.next = l.next
	}
	if l.next == nil {
		q.tail = l.prev
	} else {
		l.next.prev = l.prev
	}
	*l = Link[T]{}
	q.length--
}

// Pop removes and returns the first element, or nil.
func (q *List[T]) Pop() *T {
	owner := q.head.Owner()
	if owner != nil {
		q.Remove(q.head)
	}
	return owner
}
