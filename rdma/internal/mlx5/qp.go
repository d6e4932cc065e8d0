//go:build linux && (amd64 || arm64)

package mlx5

import (
	"errors"
	"fmt"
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

// The words of a queue pair's record.
const (
	recordRecvs = 0
	recordSends = 1
)

// noIndex is the only user index allowed with completions of version 0.
const noIndex = 0xffffff

// A qp's memory is its receive ring, its send ring and its record. The adapter
// does not notice a ring being overrun: only our counts prevent that.
type qp struct {
	cq             *cq
	handle, number uint32
	pages          *mem.Pages
	record         *record
	register       *register
	maxInline      int

	sendRing  []byte
	blockMask uint32
	maxSends  uint32
	sent      []sent // by first block
	recvRing  []byte
	maxRecvs  uint32
	recvIDs   []uint64 // by entry

	sendMu      sync.Mutex
	closed      bool   // written under recvMu too
	blocks      uint32 // ever filled
	fence       uint32 // the flag that the next entry needs
	sendsPosted atomic.Uint32

	recvMu      sync.Mutex
	recvsPosted atomic.Uint32

	_                    [64]byte // what follows is written by the goroutine that polls
	sendsDone, recvsDone atomic.Uint32
}

// sent is what a completion, which names only an entry's first block, stands for.
type sent struct {
	id    uint64
	count uint32 // of the requests posted, up to and including this one
	block uint16 // the count of blocks before it
}

// ringLengths returns the number of blocks in the send ring, and of entries in the receive ring.
func ringLengths(s uverbs.QPSpec) (blocks, recvs uint32) {
	entryBlocks := max(grantBlocks, (inlineOverhead+s.Inline+blockSize-1)/blockSize)
	return powerOfTwo(s.Sends * entryBlocks), max(powerOfTwo(s.Recvs), segmentsPerBlock)
}

func (d *device) QPBytes(s uverbs.QPSpec) int {
	blocks, recvs := ringLengths(s)
	return pinnedByRing(int(recvs)*segmentSize + int(blocks)*blockSize)
}

func (c *cq) NewQP(s uverbs.QPSpec) (provider.QP, error) {
	d := c.dev
	blocks, recvs := ringLengths(s)
	recvSize, size := int(recvs)*segmentSize, int(recvs)*segmentSize+int(blocks)*blockSize
	pages, rec, err := d.allocRing(size)
	if err != nil {
		return nil, err
	}
	memory := pages.Bytes()
	q := &qp{
		cq: c, pages: pages, record: rec, maxInline: int(s.Inline),
		sendRing: memory[recvSize:size], blockMask: blocks - 1, maxSends: s.Sends, sent: make([]sent, blocks),
		recvRing: memory[:recvSize], maxRecvs: s.Recvs, recvIDs: make([]uint64, recvs),
	}
	request := abi.MLX5CreateQP{
		BufAddr: abi.Addr(memory), DBAddr: abi.Addr(abi.Bytes(rec)), Uidx: noIndex,
		SQWQECount: blocks, RQWQECount: recvs, RQWQEShift: uint32(bits.TrailingZeros(segmentSize)),
	}
	if d.dynamic {
		request.Flags, request.BfregIndex = abi.MLX5QPUARPage, d.pageID
	}
	response, err := c.create(q, s, request)
	if err != nil {
		return nil, errors.Join(err, pages.Close())
	}
	switch {
	case d.dynamic:
		q.register = &d.send[0]
	case int(response.BfregIndex) < len(d.send):
		q.register = &d.send[response.BfregIndex]
	default:
		return nil, errors.Join(fmt.Errorf("the kernel chose doorbell register %d of %d", response.BfregIndex, len(d.send)), q.Close())
	}
	return q, nil
}

// create makes the kernel's queue pair, and has its completions go to q.
func (c *cq) create(q *qp, s uverbs.QPSpec, request abi.MLX5CreateQP) (response abi.MLX5CreateQPResp, err error) {
	c.setup.Lock()
	defer c.setup.Unlock()
	index := slices.Index(c.byIndex, nil)
	if index < 0 {
		index = len(c.byIndex)
	}
	if c.dev.caps.CQEVersion > 0 {
		request.Uidx = uint32(index)
	}
	q.handle, q.number, err = c.dev.x.CreateQP(c.handle, s, uverbs.Driver{In: abi.Bytes(&request), Out: abi.Bytes(&response)})
	if err != nil {
		return response, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if index == len(c.byIndex) {
		c.byIndex = append(c.byIndex, nil)
	}
	c.byIndex[index], c.byNumber[q.number] = q, q
	return response, nil
}

func (q *qp) Number() uint32 { return q.number }
func (q *qp) Handle() uint32 { return q.handle }

func (q *qp) block(at uint32) *block {
	return (*block)(q.sendRing[int(at&q.blockMask)*blockSize:])
}

func (q *qp) PostSend(batch []verbs.Send) error {
	for i := range batch {
		if s := &batch[i]; !provider.ValidTransfer(s, q.maxInline) && !q.validWindow(s) {
			return provider.BadSend(s)
		}
	}
	q.sendMu.Lock()
	err := q.postSend(batch)
	q.sendMu.Unlock()
	return err
}

func (q *qp) validWindow(s *verbs.Send) bool {
	w, ok := s.Window.(*provider.Window)
	return (s.Op == verbs.OpGrant || s.Op == verbs.OpRevoke) && ok && w.QP == provider.QP(q) && w.Length > 0
}

func (q *qp) postSend(batch []verbs.Send) error {
	count := q.sendsPosted.Load()
	switch {
	case q.closed:
		return verbs.ErrClosed
	case len(batch) > int(q.maxSends-(count-q.sendsDone.Load())):
		return verbs.ErrQueueFull
	case len(batch) == 0:
		return nil
	}
	var last uint32
	next := q.blocks
	for i := range batch {
		s := &batch[i]
		flags := q.fence
		if s.Signal {
			flags |= flagCompletion
		}
		last, q.fence = next, flagSmallFence
		switch s.Op {
		case verbs.OpGrant:
			next += q.putGrant(last, s.Window.(*provider.Window), flags)
		case verbs.OpRevoke:
			next += q.putRevoke(last, s.Window.(*provider.Window), flags)
		default:
			next += q.putTransfer(last, s, flags)
			q.fence = 0
		}
		count++
		q.sent[last&q.blockMask] = sent{id: s.ID, count: count, block: uint16(last)}
	}
	q.blocks = next
	q.sendsPosted.Store(count)
	// The doorbell is the start of the last entry's control segment.
	q.register.ring(&q.record[recordSends], next&0xffff, *abi.At[uint64](q.block(last)[:]))
	return nil
}

// finishSend frees the entry that starts at a block count, and all before it.
// It reports false if no such entry is outstanding.
func (q *qp) finishSend(block uint16) (id uint64, ok bool) {
	posted, done := q.sendsPosted.Load(), q.sendsDone.Load()
	s := q.sent[uint32(block)&q.blockMask]
	if s.block != block || s.count-done-1 >= posted-done {
		return 0, false
	}
	q.sendsDone.Store(s.count)
	return s.id, true
}

func (q *qp) PostRecv(batch []verbs.Recv) error {
	q.recvMu.Lock()
	err := q.postRecv(batch)
	q.recvMu.Unlock()
	return err
}

func (q *qp) postRecv(batch []verbs.Recv) error {
	count := q.recvsPosted.Load()
	switch {
	case q.closed:
		return verbs.ErrClosed
	case len(batch) > int(q.maxRecvs-(count-q.recvsDone.Load())):
		return verbs.ErrQueueFull
	}
	for i := range batch {
		r := &batch[i]
		if !provider.ValidBuffer(r.Data) {
			return provider.BadBuffer(r.Data)
		}
		at := int(count) & (len(q.recvIDs) - 1)
		putData((*[segmentSize]byte)(q.recvRing[at*segmentSize:]), abi.Addr(r.Data), uint32(len(r.Data)), r.Key)
		q.recvIDs[at] = r.ID
		count++
	}
	q.recvsPosted.Store(count)
	storeRecord(&q.record[recordRecvs], bigEndian(count&0xffff))
	return nil
}

// finishRecv frees the oldest receive entry. It reports false if there is none.
func (q *qp) finishRecv() (id uint64, ok bool) {
	done := q.recvsDone.Load()
	if done == q.recvsPosted.Load() {
		return 0, false
	}
	id = q.recvIDs[int(done)&(len(q.recvIDs)-1)]
	q.recvsDone.Store(done + 1)
	return id, true
}

func (q *qp) Close() error {
	q.sendMu.Lock()
	q.recvMu.Lock()
	q.closed = true
	q.recvMu.Unlock()
	q.sendMu.Unlock()

	c := q.cq
	c.setup.Lock()
	defer c.setup.Unlock()
	err := c.dev.x.DestroyQP(q.handle)
	c.forget(q)
	if err != nil {
		// The kernel knows a record's page by its address, so that must not be
		// given to another ring while the queue pair lives.
		return err
	}
	return q.pages.Close()
}
