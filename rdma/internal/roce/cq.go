package roce

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// A cq is a completion queue. The goroutine that polls or waits on it also reads
// the adapter's packets, if no other does (reader.go).
type cq struct {
	device *device
	wake   chan struct{}
	// parked says that its goroutine waits on wake, and onLink that it waits on the link.
	parked, onLink atomic.Bool
	emptyPolls     int // in a row; its goroutine has this to itself

	mu      sync.Mutex
	entries []verbs.Completion // its capacity is the queue's size
	taken   int                // entries that were polled
	armed   bool
	users   int // queue pairs
	err     error
}

func (d *device) NewCQ(entries, _ int) (verbs.CQ, error) {
	if err := checkRange("completions", entries, 1, d.Info().MaxCQ); err != nil {
		return nil, err
	}
	c := &cq{device: d, wake: make(chan struct{}, 1), entries: make([]verbs.Completion, 0, entries)}
	if err := d.stack.own(c); err != nil {
		return nil, err
	}
	return c, nil
}

func (c *cq) add(done verbs.Completion) {
	c.mu.Lock()
	if len(c.entries) == cap(c.entries) {
		c.entries, c.taken = slices.Delete(c.entries, 0, c.taken), 0
	}
	if len(c.entries) < cap(c.entries) {
		c.entries = append(c.entries, done)
	} else if c.err == nil {
		c.err = verbs.ErrOverrun
	}
	armed := c.armed
	c.armed = false
	c.mu.Unlock()
	if armed {
		c.Wake()
	}
}

func (c *cq) take(batch []verbs.Completion) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err != nil {
		return 0, c.err
	}
	n := copy(batch, c.entries[c.taken:])
	if c.taken += n; c.taken == len(c.entries) {
		c.entries, c.taken = c.entries[:0], 0
	}
	return n, nil
}

func (c *cq) Poll(batch []verbs.Completion) (int, error) {
	n, err := c.take(batch)
	if n > 0 || err != nil {
		c.emptyPolls = 0
		return n, err
	}
	// The two polls around Arm leave the system call to the Wait that follows them.
	if c.emptyPolls++; c.emptyPolls > 2 && c.device.adapter.reader.poll(c) {
		return c.take(batch)
	}
	return 0, nil
}

func (c *cq) Arm() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.armed = true
	return c.err
}

func (c *cq) failure() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.err
}

func (c *cq) Wait() error {
	if err := c.failure(); err != nil {
		return err
	}
	if !c.woken() && !c.device.adapter.reader.waitFor(c) {
		c.parked.Store(true)
		<-c.wake
		c.parked.Store(false)
	}
	return c.failure()
}

// woken takes the wake-up, if there is one.
func (c *cq) woken() bool {
	select {
	case <-c.wake:
		return true
	default:
		return false
	}
}

func (c *cq) Wake() {
	r := &c.device.adapter.reader
	if c.parked.Load() {
		r.wakeUps.Add(1)
	}
	select {
	case c.wake <- struct{}{}:
	default:
	}
	if c.onLink.Load() {
		r.link.Interrupt()
	}
}

func (c *cq) attach() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err == nil {
		c.users++
	}
	return c.err
}

// detach also drops the completions of the queue pair.
func (c *cq) detach(number uint32) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.users--
	c.entries, c.taken = slices.Delete(c.entries, 0, c.taken), 0
	c.entries = slices.DeleteFunc(c.entries, func(done verbs.Completion) bool { return done.QP == number })
}

func (c *cq) Close() error {
	c.mu.Lock()
	users := c.users
	if users == 0 {
		c.err = verbs.ErrClosed
	}
	c.mu.Unlock()
	if users > 0 {
		return fmt.Errorf("%w: %d queue pairs still use the completion queue", verbs.ErrBadRequest, users)
	}
	c.Wake()
	c.device.stack.disown(c)
	return nil
}
