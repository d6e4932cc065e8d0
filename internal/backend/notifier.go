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
	var batch []func()
	var returned bool
	defer func() {
		if !returned { // A callback has ended the goroutine, as t.Fatal does.
			q.mu.Lock()
			defer q.mu.Unlock()
			q.queue = append(batch, q.queue...)
			go q.run()
		}
	}()
	for batch = q.take(); len(batch) > 0; {
		f := batch[0]
		batch = batch[1:]
		if f(); len(batch) == 0 {
			batch = q.take()
		}
	}
	returned = true
}

func (q *Notifier) take() (batch []func()) {
	q.mu.Lock()
	defer q.mu.Unlock()
	batch, q.queue, q.running = q.queue, nil, len(q.queue) > 0
	return batch
}

// Flush waits for the callbacks that have been posted so far.
func (q *Notifier) Flush() {
	done := make(chan struct{})
	q.Post(func() { close(done) })
	<-done
}
