//go:build linux && (amd64 || arm64)

package mlx5test

import (
	"encoding/binary"
	"fmt"
	"maps"
	"math/bits"
	"slices"
	"sync/atomic"
	"syscall"

	"github.com/lnetgo/lnetgo/rdma/internal/abi"
	"github.com/lnetgo/lnetgo/rdma/internal/kernel"
)

var be = binary.BigEndian

const (
	uarSize      = 4096
	armRegister  = 0x20
	sendRegister = 0x800
)

// A uar is a page of registers.
type uar struct {
	id     uint32
	offset int64 // for mmap
	page   []byte
}

func (c *Context) newUAR(offset int64) *uar {
	c.host.lastUAR++
	u := &uar{id: c.host.lastUAR, offset: offset}
	c.uars = append(c.uars, u)
	return u
}

func (c *Context) uarByID(id uint32) *uar {
	for _, u := range c.uars {
		if u.id == id {
			return u
		}
	}
	return nil
}

// MapAt makes a page of the program the registers that an mmap offset names.
func (c *Context) MapAt(offset int64, page []byte) error {
	_, err := c.mapAt(offset, page)
	return err
}

func (c *Context) mapAt(offset int64, page []byte) (*uar, error) {
	c.host.mu.Lock()
	defer c.host.mu.Unlock()
	// The oldest kernel is given no uncached mapping, to exercise the fallback.
	if uncached := int64(abi.MLX5MapUncached << 8 * pageSize); c.host.Generation == WrappedOnly && offset >= uncached {
		offset -= uncached
	}
	for _, u := range c.uars {
		if u.offset == offset && len(page) == pageSize {
			u.page = page
			return u, nil
		}
	}
	return nil, syscall.EINVAL
}

// Map implements kernel.File.
func (c *Context) Map(offset int64, size int, _ bool) (kernel.Mapping, error) {
	page, err := syscall.Mmap(-1, 0, size, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_PRIVATE|syscall.MAP_ANON)
	if err != nil {
		return kernel.Mapping{}, err
	}
	m := kernel.Mapping{Bytes: page, Unmap: func() error { return syscall.Munmap(page) }}
	u, err := c.mapAt(offset, page)
	if err != nil {
		_ = m.Unmap()
		return kernel.Mapping{}, err
	}
	if !c.Manual {
		m.Trap = func(offset int, value uint64) {
			c.host.mu.Lock()
			defer c.host.mu.Unlock()
			c.doorbell(u, offset, bits.ReverseBytes64(value))
		}
	}
	return m, nil
}

// Step makes a Manual adapter act on what was stored in its registers. Call it
// after each post and arm, before a second doorbell can overwrite the first.
func (c *Context) Step() {
	c.host.mu.Lock()
	defer c.host.mu.Unlock()
	for i, u := range c.uars {
		for at := 0; at < len(u.page); at += 8 {
			value := be.Uint64(u.page[at:])
			if value == 0 {
				continue
			}
			// A library may follow the first eight bytes with the rest of the entry.
			stored := u.page[at : at+8]
			if at%uarSize >= sendRegister {
				stored = u.page[at : at+registerSize/2]
			}
			c.note("UAR %d at %#x: %x", i, at, stored)
			clear(stored)
			c.doorbell(u, at, value)
		}
	}
}

func (c *Context) doorbell(u *uar, offset int, value uint64) {
	if c.host.removed {
		return
	}
	if offset == armRegister {
		for _, q := range c.cqs {
			if q.number == uint32(value) && q.uar == u {
				q.arm(uint32(value >> 32))
				return
			}
		}
	} else if q := c.host.qps[uint32(value)>>8]; q != nil && q.uar == u {
		if at := offset - q.uarOffset - sendRegister; at >= 0 && at < 2*registerSize && at%(registerSize/2) == 0 {
			q.doorbell(value)
			return
		}
	}
	c.host.fault("the doorbell %016x at %#x of UAR %#x is for no queue there", value, offset, u.id)
}

// A ring is the pinned memory of a queue.
type ring struct {
	memory []byte
	record *[2]uint32
	pinned uint64
}

func (r *ring) word(i int) uint32 { return bits.ReverseBytes32(atomic.LoadUint32(&r.record[i])) }

func (c *Context) note(format string, args ...any) {
	if c.Manual {
		c.trace = append(c.trace, fmt.Sprintf(format, args...))
	}
}

// Trace returns the driver data, less addresses, and the register writes that a
// Manual context has seen since the last call.
func (c *Context) Trace() []string {
	c.host.mu.Lock()
	defer c.host.mu.Unlock()
	trace := c.trace
	c.trace = nil
	return trace
}

// A View is some of the program's memory that the adapter uses.
type View struct {
	Name   string
	Memory []byte
}

// Views returns the rings and records of the completion queues, then those of the
// queue pairs, each in the order of creation.
func (c *Context) Views() (views []View) {
	c.host.mu.Lock()
	defer c.host.mu.Unlock()
	add := func(kind string, number uint32, r *ring) {
		name := fmt.Sprintf("%s %#x", kind, number)
		views = append(views, View{name + " ring", r.memory}, View{name + " record", abi.Bytes(r.record)})
	}
	for _, handle := range slices.Sorted(maps.Keys(c.cqs)) {
		add("CQ", c.cqs[handle].number, &c.cqs[handle].ring)
	}
	for _, handle := range slices.Sorted(maps.Keys(c.qps)) {
		add("QP", c.qps[handle].number, &c.qps[handle].ring)
	}
	return views
}

// Events returns how many wake-ups the context's completion queues have sent.
func (c *Context) Events() (n int) {
	c.host.mu.Lock()
	defer c.host.mu.Unlock()
	for _, q := range c.cqs {
		n += int(q.events)
	}
	return n
}
