//go:build linux && (amd64 || arm64)

package rxe

import (
	"errors"
	"sync"

	"github.com/lnetgo/lnetgo/rdma/internal/abi"
	"github.com/lnetgo/lnetgo/rdma/internal/provider"
	"github.com/lnetgo/lnetgo/rdma/internal/uverbs"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

type device struct{ x *uverbs.Context }

// Open is a provider.Open. The rings are the kernel's memory, so it has no use for the node.
func Open(x *uverbs.Context, _ int) (provider.Device, error) {
	return device{x}, x.Init(uverbs.Driver{}, uverbs.Driver{})
}

func (d device) Limits() provider.Limits {
	a := &d.x.Attr
	return provider.Limits{
		MaxSends: int(a.MaxQPWR), MaxRecvs: int(a.MaxQPWR), MaxCQ: int(a.MaxCQE),
		MaxInline: min(int(a.MaxSGE)*abi.Size[abi.SGE](), 400), // older kernels stop at 400
	}
}

func (device) Close() error { return nil }

type cq struct {
	x      *uverbs.Context
	handle uint32

	// setup keeps a new queue pair from taking the number of one whose
	// completions are still to be removed.
	setup sync.Mutex

	mu   sync.Mutex
	ring ring
}

// The kernel allocates Soft-RoCE's queues, and does not count them as pinned.
func (device) CQBytes(int) int           { return 0 }
func (device) QPBytes(uverbs.QPSpec) int { return 0 }

func (d device) NewCQ(s uverbs.CQSpec) (provider.CQ, error) {
	var where abi.RXEMapping
	handle, err := d.x.CreateCQ(s, uverbs.Driver{Out: abi.Bytes(&where)})
	if err != nil {
		return nil, err
	}
	r, err := mapRing(d.x, where, abi.Size[abi.WC]())
	if err != nil {
		return nil, errors.Join(err, d.x.DestroyCQ(handle))
	}
	return &cq{x: d.x, handle: handle, ring: r}, nil
}

func (c *cq) Poll(batch []verbs.Completion) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	r := &c.ring
	if r.closed() {
		return 0, verbs.ErrClosed
	}
	first := r.consumer()
	n := min(len(batch), int((r.producer()-first)&r.mask))
	if n == 0 {
		return 0, nil
	}
	for i := range batch[:n] {
		wc := abi.At[abi.WC](r.slot(first + uint32(i)))
		batch[i] = verbs.Completion{ID: wc.ID, QP: wc.QPNum, Bytes: wc.ByteLen, Status: verbs.Status(wc.Status), Vendor: uint8(wc.VendorErr)}
	}
	r.setConsumer(first + uint32(n))
	return n, nil
}

func (c *cq) Arm() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ring.closed() {
		return verbs.ErrClosed
	}
	return c.x.ArmCQ(c.handle)
}

func (c *cq) Notified() {}

// forget removes the completions of a destroyed queue pair, by moving the
// others towards the producer's end.
func (c *cq) forget(number uint32) {
	c.mu.Lock()
	defer c.mu.Unlock()
	r := &c.ring
	first, kept := r.consumer(), r.producer()
	for i := kept; i&r.mask != first; {
		i--
		if abi.At[abi.WC](r.slot(i)).QPNum != number {
			kept--
			copy(r.slot(kept), r.slot(i))
		}
	}
	r.setConsumer(kept)
}

func (c *cq) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return errors.Join(c.ring.close(), c.x.DestroyCQ(c.handle))
}
