// Package credit limits how many sends are under way, and queues the rest in order.
package credit

import "github.com/lnetgo/lnetgo/transport/internal/list"

// Gate is a count of credits with its wait queue. It is not safe for concurrent use.
type Gate[T any] struct {
	total, taken, lowest int
	waiting              list.List[T]
}

// Resize sets the number of credits. It is for a gate that nobody waits at.
func (g *Gate[T]) Resize(total int) {
	g.total = total
	g.lowest = g.Balance()
}

// Total returns the number of credits.
func (g *Gate[T]) Total() int { return g.total }

// Balance returns the free credits or, negated, the length of the queue.
func (g *Gate[T]) Balance() int { return g.total - g.taken - g.waiting.Len() }

// Load returns how many hold a credit or wait for one.
func (g *Gate[T]) Load() int { return g.taken + g.waiting.Len() }

// Lowest returns the lowest that the balance has been.
func (g *Gate[T]) Lowest() int { return g.lowest }

// Take gives owner a credit, or queues it by link and returns false.
func (g *Gate[T]) Take(link *list.Link[T], owner *T) bool {
	granted := g.taken < g.total
	if granted {
		g.taken++
	} else {
		g.waiting.PushBack(link, owner)
	}
	g.lowest = min(g.lowest, g.Balance())
	return granted
}

// Return gives a credit back. If someone waited, it is theirs and they are returned.
func (g *Gate[T]) Return() *T {
	next := g.waiting.Pop()
	if next == nil {
		if g.taken == 0 {
			panic("credit: returned twice")
		}
		g.taken--
	}
	return next
}

// Leave takes a waiter out of the queue.
func (g *Gate[T]) Leave(link *list.Link[T]) { g.waiting.Remove(link) }
