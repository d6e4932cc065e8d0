package backend

import "sync"

// A Notifier makes callbacks one at a time, in the order in which they were
// posted. It has a goroutine only while it has callbacks, and so needs no Close.
// The zero value is ready.
type Notifier struct {
	mu      sync.Mutex
	queue   []func()
	running bool
}

// Post queues f and returns at once, so the caller may hold its locks.
func (q *Notifier) Post(f func()) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.queue = append(q.queue, f)
	if !q.running {
		q.running = true
		go q.run()
	}
}

func (q *Notifier) run() {
	for {
		q.mu.Lock()
		batch := q.queue
		q.queue, q.running = nil, len(batch) > 0
		q.mu.Unlock()
		if len(batch) == 0 {
			return
		}
		for _, f := range batch {
			f()
		}
	}
}

// Flush waits for the callbacks that have been posted so far.
func (q *Notifier) Flush() {
	done := make(chan struct{})
	q.Post(func() { close(done) })
	<-done
}
