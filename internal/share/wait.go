package share

import (
	"time"

	"github.com/lnetgo/lnetgo/internal/list"
)

// Waiter is a claim that waits. Its wait ends once: by Cancel, or by its turning up
// in a Woken.
type Waiter struct {
	Claim
	// Owner is for the caller.
	Owner any
	// Granted is set when the waiter is woken. It is false if the claim was refused
	// because Claim.To is suspended.
	Granted bool

	link  list.Link[Waiter]
	queue *queue
}

// Woken lists waiters whose wait has ended. The caller must tell their owners.
type Woken struct{ waiters list.List[Waiter] }

// Any reports whether a waiter is left in the list.
func (w *Woken) Any() bool { return w.waiters.Len() > 0 }

// Next takes the first waiter from the list, or returns nil.
func (w *Woken) Next() *Waiter { return w.waiters.Pop() }

// Wait queues a claim that Take has refused. The result can include w itself.
func (p *Pool) Wait(w *Waiter, now time.Duration) (woken Woken) {
	p.mu.Lock()
	defer p.mu.Unlock()
	q := &p.empty
	if w.From.hasQueue() {
		q = w.From.queue()
	} else if w.To.hasQueue() {
		q = w.To.queue()
	}
	p.waiting.Add(1)
	q.add(w)
	p.serve(q, now, &woken)
	return woken
}

// Cancel ends a wait. It returns false if w has been woken already.
func (p *Pool) Cancel(w *Waiter, now time.Duration) (canceled bool, woken Woken) {
	p.mu.Lock()
	defer p.mu.Unlock()
	q := w.queue
	if q == nil {
		return false, woken
	}
	q.remove(w)
	p.waiting.Add(-1)
	p.serve(q, now, &woken) // a smaller claim may have waited behind it
	return true, woken
}

func (p *Pool) hasQueue(c Claim) bool {
	return p.empty.length.Load() > 0 || c.From.hasQueue() || c.To.hasQueue()
}

func (p *Pool) serveAfter(given Claim, now time.Duration) (woken Woken) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.serve(&p.empty, now, &woken)
	for _, a := range [...]*Account{given.To, given.From} {
		if a.hasQueue() {
			p.serve(a.queue(), now, &woken)
		}
	}
	return woken
}

// serve grants the claims at the front of q. A claim that is held up by something else
// moves to that queue. Every claim is tried after it has joined a queue, since units
// that were given back just before that woke nobody.
func (p *Pool) serve(q *queue, now time.Duration, woken *Woken) {
	for q.waiters.Len() > 0 {
		w := q.waiters.Front().Owner()
		next := p.try(nil, w.Claim, now)
		refused := next != nil && w.To != nil && w.To.suspended.Load()
		if next == q && !refused {
			return
		}
		q.remove(w)
		if next != nil && !refused {
			next.add(w)
			p.serve(next, now, woken)
			continue
		}
		p.waiting.Add(-1)
		w.Granted = !refused
		woken.waiters.PushBack(&w.link, w)
	}
}

func (q *queue) add(w *Waiter) {
	w.queue = q
	q.waiters.PushBack(&w.link, w)
	q.length.Add(1)
}

func (q *queue) remove(w *Waiter) {
	w.queue = nil
	q.waiters.Remove(&w.link)
	q.length.Add(-1)
}
