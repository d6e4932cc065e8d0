//go:build linux && (amd64 || arm64)

package mlx5

import (
	"errors"
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/lnetgo/lnetgo/internal/mem"
	"github.com/lnetgo/lnetgo/rdma/internal/abi"
	"github.com/lnetgo/lnetgo/rdma/internal/provider"
	"github.com/lnetgo/lnetgo/rdma/internal/uverbs"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// A completion is one block. These are its fields.
const (
	atUserIndex = 32 // the low 24 of 32 bits
	atByteCount = 44
	atVendor    = 54
	atSyndrome  = 55
	atQP        = 56 // the low 24 of 32 bits
	atCounter   = 60 // 16 bits: the block count at which a send entry starts
	atKind      = 63 // the kind in the high four bits, the owner in the lowest
)

// Kinds of completion.
const (
	kindSend           = 0
	kindRecv           = 2
	kindRecvImmediate  = 3
	kindRecvInvalidate = 4
	kindSendError      = 13
	kindRecvError      = 14
	kindNone           = 15
)

// The words of a completion queue's record.
const (
	recordConsumer = 0
	recordArm      = 1
)

const low24 = 1<<24 - 1

type cq struct {
	dev            *device
	handle, number uint32
	pages          *mem.Pages
	record         *record
	size           uint32 // entries, a power of two

	// setup is held while a queue pair is created or destroyed, so that a number
	// is not reused before the old owner's completions are gone.
	setup sync.Mutex

	mu       sync.Mutex
	ring     []byte // nil once closed
	consumer uint32 // entries ever taken
	events   uint32 // wake-ups ever read
	byIndex  []*qp  // by user index; changed under setup too
	byNumber map[uint32]*qp
}

func (d *device) CQBytes(entries int) int {
	return pinnedByRing(int(powerOfTwo(uint32(entries)+1)) * blockSize)
}

func (d *device) NewCQ(s uverbs.CQSpec) (provider.CQ, error) {
	size := powerOfTwo(s.Entries + 1)
	pages, rec, err := d.allocRing(int(size) * blockSize)
	if err != nil {
		return nil, err
	}
	c := &cq{dev: d, pages: pages, record: rec, size: size, ring: pages.Bytes(), byNumber: map[uint32]*qp{}}
	for i := range size {
		c.entry(i)[atKind] = kindNone << 4
	}
	request := abi.MLX5CreateCQ{BufAddr: abi.Addr(c.ring), DBAddr: abi.Addr(abi.Bytes(rec)), CQESize: blockSize}
	if d.dynamic {
		request.Flags, request.UARPageIndex = abi.MLX5CQUARPage, uint16(d.pageID)
	}
	var response abi.MLX5CreateCQResp
	s.Entries = size - 1 // The kernel adds one and rounds up.
	c.handle, err = d.x.CreateCQ(s, uverbs.Driver{In: abi.Bytes(&request), Out: abi.Bytes(&response)})
	if err != nil {
		return nil, errors.Join(err, pages.Close())
	}
	c.number = response.CQN
	return c, nil
}

func (c *cq) entry(i uint32) *block { return (*block)(c.ring[int(i&(c.size-1))*blockSize:]) }

// ready reports whether e holds the i-th completion, and not that of the lap
// before: the owner bit flips with each lap.
func (c *cq) ready(e *block, i uint32) bool {
	kind := atomic.LoadUint32(abi.At[uint32](e[atCounter:])) >> 24
	return kind>>4 != kindNone && (kind&1 != 0) == (i&c.size != 0)
}

// pending counts the entries that are ours, up to limit, and makes them safe to read.
func (c *cq) pending(limit int) (n int) {
	for i := c.consumer; n < limit && c.ready(c.entry(i), i); i++ {
		n++
	}
	if n > 0 {
		loadBarrier()
	}
	return n
}

// consume gives n entries back to the adapter.
func (c *cq) consume(n int) {
	if n > 0 {
		c.consumer += uint32(n)
		storeRecord(&c.record[recordConsumer], bigEndian(c.consumer&low24))
	}
}

func (c *cq) Poll(batch []verbs.Completion) (int, error) {
	c.mu.Lock()
	if c.ring == nil {
		c.mu.Unlock()
		return 0, verbs.ErrClosed
	}
	n := c.pending(len(batch))
	for i := range batch[:n] {
		c.decode(c.entry(c.consumer+uint32(i)), &batch[i])
	}
	c.consume(n)
	c.mu.Unlock()
	return n, nil
}

func (c *cq) decode(e *block, out *verbs.Completion) {
	*out = verbs.Completion{QP: be.Uint32(e[atQP:]) & low24}
	ok := false
	if q := c.find(be.Uint32(e[atUserIndex:])&low24, out.QP); q != nil {
		switch e[atKind] >> 4 {
		case kindSendError:
			out.Status, out.Vendor = status(e[atSyndrome]), e[atVendor]
			fallthrough
		case kindSend:
			out.ID, ok = q.finishSend(be.Uint16(e[atCounter:]))
		case kindRecvError:
			out.Status, out.Vendor = status(e[atSyndrome]), e[atVendor]
			out.ID, ok = q.finishRecv()
		case kindRecv, kindRecvImmediate, kindRecvInvalidate:
			out.Bytes = be.Uint32(e[atByteCount:])
			out.ID, ok = q.finishRecv()
		}
	}
	if !ok {
		*out = verbs.Completion{QP: out.QP, Status: verbs.UnexpectedCompletion, Vendor: e[atKind]}
	}
}

// find returns a completion's queue pair, or nil. The user index is the quick
// way, but completions of version 0 have none.
func (c *cq) find(index, number uint32) *qp {
	if int(index) < len(c.byIndex) {
		if q := c.byIndex[index]; q != nil && q.number == number {
			return q
		}
	}
	return c.byNumber[number]
}

var statuses = map[uint8]verbs.Status{
	0x01: verbs.LocalLength,
	0x02: verbs.LocalOperation,
	0x04: verbs.LocalProtection,
	0x05: verbs.Flushed,
	0x06: verbs.WindowBind,
	0x10: verbs.BadResponse,
	0x11: verbs.LocalAccess,
	0x12: verbs.RemoteInvalidRequest,
	0x13: verbs.RemoteAccess,
	0x14: verbs.RemoteOperation,
	0x15: verbs.RetriesExceeded,
	0x16: verbs.ReceiverNotReady,
	0x22: verbs.RemoteAborted,
}

func status(syndrome uint8) verbs.Status {
	if s, ok := statuses[syndrome]; ok {
		return s
	}
	return verbs.GeneralError
}

// Arm tells the adapter how far we have read, and how many wake-ups we have
// seen, by which it tells a new request from a repeated one.
func (c *cq) Arm() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ring == nil {
		return verbs.ErrClosed
	}
	word := c.events&3<<28 | c.consumer&low24
	c.dev.arm.ring(&c.record[recordArm], word, bits.ReverseBytes64(uint64(word)<<32|uint64(c.number)))
	return nil
}

func (c *cq) Notified() {
	c.mu.Lock()
	c.events++
	c.mu.Unlock()
}

// forget drops a destroyed queue pair, and removes its completions by moving
// the others towards the adapter's end. An owner bit belongs to its place.
func (c *cq) forget(q *qp) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.byIndex[slices.Index(c.byIndex, q)] = nil
	delete(c.byNumber, q.number)
	removed := uint32(0)
	for n := c.pending(int(c.size)); n > 0; n-- {
		i := c.consumer + uint32(n-1)
		e := c.entry(i)
		if be.Uint32(e[atQP:])&low24 == q.number {
			removed++
			continue
		}
		to := c.entry(i + removed)
		owner := to[atKind] & 1
		*to = *e
		to[atKind] = e[atKind]&^1 | owner
	}
	c.consume(int(removed))
}

func (c *cq) Close() error {
	c.mu.Lock()
	c.ring = nil
	c.mu.Unlock()
	if err := c.dev.x.DestroyCQ(c.handle); err != nil {
		return err // The memory stays mapped, as the adapter may still write to it.
	}
	return c.pages.Close()
}
