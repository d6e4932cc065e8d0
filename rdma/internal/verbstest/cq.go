package verbstest

import (
	"slices"

	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

type cq struct {
	stack   *stack
	entries []entry // oldest first; its capacity is the queue's
	users   int
	armed   bool
	wake    chan struct{}
	err     error
}

// An entry is a completion, and what polling it gives back to the program.
type entry struct {
	verbs.Completion
	qp   *qp
	recv *region
	send uint64 // every send request up to this number
}

func (s *stack) NewCQ(entries, vector int) (verbs.CQ, error) {
	defer s.fabric.lock()()
	if err := s.usable(); err != nil {
		return nil, err
	}
	s.count(1)
	s.host.stats.Vectors = append(s.host.stats.Vectors, vector%Vectors)
	return &cq{stack: s, entries: make([]entry, 0, entries), wake: make(chan struct{}, 1)}, nil
}

func (q *cq) push(e entry) {
	if len(q.entries) == cap(q.entries) {
		q.stack.fabric.mistake(Misuse, "a completion queue of %d entries is overrun", cap(q.entries))
		q.err = verbs.ErrOverrun
	} else {
		q.entries = append(q.entries, e)
	}
	if q.armed {
		q.armed = false
		q.Wake()
	}
}

func (q *cq) usable() error {
	if q.err != nil {
		return q.err
	}
	return q.stack.usable()
}

func (q *cq) Poll(batch []verbs.Completion) (int, error) {
	q.stack.fabric.mu.Lock()
	defer q.stack.fabric.mu.Unlock()
	q.stack.host.stats.Polls++
	if err := q.usable(); err != nil {
		return 0, err
	}
	n := min(len(batch), len(q.entries))
	for i, e := range q.entries[:n] {
		batch[i] = e.Completion
		if e.send != 0 {
			e.qp.retire(e.send)
		} else if e.qp != nil {
			e.qp.recvsHeld--
			e.recv.release()
		}
	}
	q.entries = slices.Delete(q.entries, 0, n)
	return n, nil
}

func (q *cq) Arm() error {
	q.stack.fabric.mu.Lock()
	defer q.stack.fabric.mu.Unlock()
	q.armed = true
	return q.usable()
}

func (q *cq) Wait() error {
	q.stack.fabric.mu.Lock()
	defer q.stack.fabric.mu.Unlock()
	if q.usable() == nil {
		q.stack.fabric.mu.Unlock()
		<-q.wake
		q.stack.fabric.mu.Lock()
	}
	return q.usable()
}

func (q *cq) Wake() {
	select {
	case q.wake <- struct{}{}:
	default:
	}
}

func (q *cq) Close() error {
	defer q.stack.fabric.lock()()
	if q.err == verbs.ErrClosed {
		return nil
	}
	if q.users != 0 {
		q.stack.fabric.mistake(Misuse, "a completion queue is closed before its connection")
	}
	q.err = verbs.ErrClosed
	q.stack.count(-1)
	q.Wake()
	return nil
}
