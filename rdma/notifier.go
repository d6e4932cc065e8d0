package rdma

import "sync"

// A notifier makes the callbacks that belong to no connection, one at a time and
// in order. It has a goroutine only while there are some, so it outlives Close.
type notifier struct {
	mu      sync.Mutex
	queue   []func()
	running bool
}

func (q *notifier) post(f func()) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.queue = append(q.queue, f)
	if !q.running {
		q.running = true
		go q.run()
	}
}

func (q *notifier) run() {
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

// flush waits for what has been posted so far.
func (q *notifier) flush() {
	done := make(chan struct{})
	q.post(func() { close(done) })
	<-done
}
