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

type qp struct {
	cq             *cq
	handle, number uint32
	maxInline      int

	sendMu sync.Mutex
	sends  ring

	recvMu sync.Mutex
	recvs  ring
}

func (c *cq) NewQP(s uverbs.QPSpec) (provider.QP, error) {
	var where struct{ recvs, sends abi.RXEMapping }
	q := &qp{cq: c, maxInline: int(s.Inline)}
	var err error
	c.setup.Lock()
	q.handle, q.number, err = c.x.CreateQP(c.handle, s, uverbs.Driver{Out: abi.Bytes(&where)})
	c.setup.Unlock()
	if err != nil {
		return nil, err
	}
	sge := abi.Size[abi.SGE]()
	if q.recvs, err = mapRing(c.x, where.recvs, abi.Size[abi.RXERecv]()+sge); err == nil {
		q.sends, err = mapRing(c.x, where.sends, abi.Size[abi.RXESend]()+max(sge, q.maxInline))
	}
	if err != nil {
		return nil, errors.Join(err, q.Close())
	}
	return q, nil
}

func (q *qp) Number() uint32 { return q.number }
func (q *qp) Handle() uint32 { return q.handle }

func (q *qp) PostSend(batch []verbs.Send) error {
	q.sendMu.Lock()
	defer q.sendMu.Unlock()
	r := &q.sends
	switch {
	case r.closed():
		return verbs.ErrClosed
	case len(batch) > r.room():
		return verbs.ErrQueueFull
	case len(batch) == 0:
		return nil
	}
	next := r.producer()
	for i := range batch {
		s := &batch[i]
		if !provider.ValidTransfer(s, q.maxInline) {
			return provider.BadSend(s)
		}
		fillSend(r.slot(next), s)
		next++
	}
	r.setProducer(next)
	return q.cq.x.RingDoorbell(q.handle)
}

func fillSend(slot []byte, s *verbs.Send) {
	size := uint32(len(s.Data))
	e := abi.At[abi.RXESend](slot)
	*e = abi.RXESend{ID: s.ID, Opcode: abi.OpcodeSend, DMA: abi.RXEDMA{Length: size, Resid: size}}
	if s.Op == verbs.OpWrite {
		e.Opcode, e.RemoteAddr, e.IOVA, e.Rkey = abi.OpcodeWrite, s.Remote.Addr, s.Remote.Addr, s.Remote.Key
	}
	if s.Signal {
		e.Flags = abi.SendSignaled
	}
	switch tail := slot[abi.Size[abi.RXESend]():]; {
	case s.Inline:
		e.Flags |= abi.SendInline
		copy(tail, s.Data)
	case size > 0:
		e.DMA.NumSGE = 1
		*abi.At[abi.SGE](tail) = abi.SGE{Addr: abi.Addr(s.Data), Length: size, Lkey: s.Key}
	}
}

func (q *qp) PostRecv(batch []verbs.Recv) error {
	q.recvMu.Lock()
	defer q.recvMu.Unlock()
	r := &q.recvs
	switch {
	case r.closed():
		return verbs.ErrClosed
	case len(batch) > r.room():
		return verbs.ErrQueueFull
	}
	next := r.producer()
	for i := range batch {
		b := &batch[i]
		if !provider.ValidBuffer(b.Data) {
			return provider.BadBuffer(b.Data)
		}
		size, slot := uint32(len(b.Data)), r.slot(next)
		*abi.At[abi.RXERecv](slot) = abi.RXERecv{ID: b.ID, DMA: abi.RXEDMA{Length: size, Resid: size, NumSGE: 1}}
		*abi.At[abi.SGE](slot[abi.Size[abi.RXERecv]():]) = abi.SGE{Addr: abi.Addr(b.Data), Length: size, Lkey: b.Key}
		next++
	}
	r.setProducer(next)
	return nil
}

func (q *qp) Close() error {
	q.sendMu.Lock()
	q.recvMu.Lock()
	err := errors.Join(q.sends.close(), q.recvs.close())
	q.recvMu.Unlock()
	q.sendMu.Unlock()

	q.cq.setup.Lock()
	defer q.cq.setup.Unlock()
	err = errors.Join(err, q.cq.x.DestroyQP(q.handle))
	q.cq.forget(q.number)
	return err
}
