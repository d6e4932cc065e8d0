//go:build linux && (amd64 || arm64)

package rxe

import (
	"errors"
	"sync/atomic"

	"github.com/lnetgo/lnetgo/rdma/internal/abi"
	"github.com/lnetgo/lnetgo/rdma/internal/uverbs"
)

// A ring is a queue shared with the kernel. Its indices stay masked, and one
// slot stays empty. The zero ring is a closed one.
type ring struct {
	head  *abi.RXERing
	slots []byte
	shift uint32
	mask  uint32
	unmap func() error
}

// mapRing maps a ring whose slots must hold at least slotSize bytes.
func mapRing(x *uverbs.Context, where abi.RXEMapping, slotSize int) (ring, error) {
	m, err := x.Map(int64(where.Offset), int(where.Size), false)
	if err != nil {
		return ring{}, err
	}
	head := abi.At[abi.RXERing](m.Bytes)
	r := ring{head, m.Bytes[abi.Size[abi.RXERing]():], head.Log2ElemSize, head.IndexMask, m.Unmap}
	if 1<<r.shift < slotSize || (int(r.mask)+1)<<r.shift > len(r.slots) {
		return ring{}, errors.Join(errors.New("this kernel's Soft-RoCE rings have an unknown layout"), m.Unmap())
	}
	return r, nil
}

func (r *ring) closed() bool { return r.head == nil }

func (r *ring) slot(i uint32) []byte { return r.slots[int(i&r.mask)<<r.shift:][:1<<r.shift] }

func (r *ring) producer() uint32 { return atomic.LoadUint32(&r.head.ProducerIndex) & r.mask }
func (r *ring) consumer() uint32 { return atomic.LoadUint32(&r.head.ConsumerIndex) & r.mask }

func (r *ring) setProducer(i uint32) { atomic.StoreUint32(&r.head.ProducerIndex, i&r.mask) }
func (r *ring) setConsumer(i uint32) { atomic.StoreUint32(&r.head.ConsumerIndex, i&r.mask) }

// room returns how many more slots can be filled.
func (r *ring) room() int { return int((r.consumer() - r.producer() - 1) & r.mask) }

func (r *ring) close() error {
	if r.closed() {
		return nil
	}
	unmap := r.unmap
	*r = ring{}
	return unmap()
}
