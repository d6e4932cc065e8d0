//go:build linux && (amd64 || arm64)

package host

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"github.com/lnetgo/lnetgo/rdma/internal/provider"
	"github.com/lnetgo/lnetgo/rdma/internal/uverbs"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// A cq adds waiting and failure to a provider's ring.
type cq struct {
	device  *device
	tag     uint64
	ring    provider.CQ
	channel uverbs.Channel
	raw     syscall.RawConn
	failure atomic.Pointer[error]

	// These belong to the goroutine that polls.
	armed bool               // a wake-up was asked for and has not been read
	read  func(uintptr) bool // readEvent, bound once so that Wait allocates nothing
	event [8]byte

	mu     sync.Mutex
	users  int // queue pairs
	closed bool
}

func (d *device) NewCQ(entries, vector int) (verbs.CQ, error) {
	if err := checkRange("completion queue entries", entries, 1, d.limits.MaxCQ); err != nil {
		return nil, err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	switch {
	case d.cqs == nil:
		return nil, verbs.ErrClosed
	case d.gone.Load():
		return nil, verbs.ErrDeviceGone
	}
	channel, err := d.x.NewChannel()
	if err != nil {
		return nil, err
	}
	c := &cq{device: d, tag: d.stack.tags.Add(1), channel: channel}
	c.read = c.readEvent
	if c.raw, err = channel.SyscallConn(); err == nil {
		spec := uverbs.CQSpec{Entries: uint32(entries), Vector: uint32(uint(vector) % uint(d.x.Vectors)), Channel: channel, Tag: c.tag}
		err = d.pin(d.provider.CQBytes(entries), func() (err error) {
			c.ring, err = d.provider.NewCQ(spec)
			return err
		})
	}
	if err != nil {
		_ = channel.Close()
		return nil, err
	}
	d.cqs[c.tag] = c
	return c, nil
}

func (c *cq) err() error {
	if p := c.failure.Load(); p != nil {
		return *p
	}
	return nil
}

func (c *cq) fail(err error) {
	c.failure.CompareAndSwap(nil, &err)
	c.Wake()
}

func (c *cq) Poll(batch []verbs.Completion) (int, error) {
	if err := c.err(); err != nil {
		return 0, err
	}
	return c.ring.Poll(batch)
}

// Arm need not ask twice: until the wake-up is read, either the request stands
// or the wake-up is waiting in the channel.
func (c *cq) Arm() error {
	if err := c.err(); err != nil || c.armed {
		return err
	}
	err := c.ring.Arm()
	c.armed = err == nil
	return err
}

func (c *cq) Wait() error {
	if err := c.err(); err != nil {
		return err
	}
	switch err := c.raw.Read(c.read); {
	case err == nil:
	case errors.Is(err, os.ErrDeadlineExceeded):
		_ = c.channel.SetReadDeadline(time.Time{})
	default: // After Close this changes nothing.
		c.fail(verbs.ErrDeviceGone)
	}
	return c.err()
}

func (c *cq) readEvent(fd uintptr) (done bool) {
	// It cannot block, and telling the scheduler of it would wake the monitor thread.
	switch n, _, err := syscall.RawSyscall(syscall.SYS_READ, fd, uintptr(unsafe.Pointer(&c.event)), uintptr(len(c.event))); {
	case err == syscall.EAGAIN:
		return false
	case err == 0 && n > 0:
		c.armed = false
		c.ring.Notified()
	case err != syscall.EINTR:
		c.fail(verbs.ErrDeviceGone)
	}
	return true
}

// Wake leaves a deadline in the past, which lasts until Wait has seen it.
func (c *cq) Wake() { _ = c.channel.SetReadDeadline(time.Unix(1, 0)) }

// use counts a queue pair in or out.
func (c *cq) use(change int) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return verbs.ErrClosed
	}
	c.users += change
	return nil
}

func (c *cq) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return nil
	}
	if c.users > 0 {
		return fmt.Errorf("%w: %d connections still use the completion queue", verbs.ErrBadRequest, c.users)
	}
	c.closed = true
	c.fail(verbs.ErrClosed)
	err := errors.Join(c.ring.Close(), c.channel.Close())
	c.device.mu.Lock()
	delete(c.device.cqs, c.tag)
	c.device.mu.Unlock()
	return errors.Join(err, c.device.releaseIfUnused())
}
