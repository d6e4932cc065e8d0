package rdma

import (
	"github.com/lnetgo/lnetgo/internal/o2ibwire"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma/internal/pinned"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// recvID marks the id of a receive, whose other bits are its buffer's index. The
// id of a send request is its number on the queue, from 1.
const recvID = 1 << 63

// extend appends a zero entry, for the caller to fill in. A struct that is built on the
// stack and then copied stalls the processor, which shows in the cost of a small message.
func extend[T any](list *[]T) *T {
	var zero T
	*list = append(*list, zero)
	return &(*list)[len(*list)-1]
}

// recvQueue mirrors the adapter's receive queue.
type recvQueue struct {
	posted []bool
	batch  []verbs.Recv
	// ignoreRest stops the reading of messages that follow a bad one.
	ignoreRest bool
}

func (c *conn) recvBuffer(i int) []byte { return c.buffers.Bytes[i*bufferSize:][:bufferSize] }

// repost hands buffer i back to the adapter, ahead of any credit that it stands for.
func (c *conn) repost(i int) {
	if !c.hasFailed() {
		c.recvs.posted[i] = true
		r := extend(&c.recvs.batch)
		r.ID, r.Key, r.Data = recvID|uint64(i), c.buffers.Key, c.recvBuffer(i)
	}
}

func (c *conn) postRecvs() error {
	batch := c.recvs.batch
	if len(batch) == 0 {
		return nil
	}
	c.recvs.batch = batch[:0]
	return c.qp.PostRecv(batch)
}

// sendQueue mirrors the adapter's send queue, which completes in order. So one
// completion retires every request before it, and few need to be signalled.
type sendQueue struct {
	work            []work // a ring
	posted, retired uint64
	batch           []verbs.Send // counted in posted, and waiting for the doorbell
	signalled       int          // completions to come

	slots     []byte // a ring of message buffers
	nextSlot  int    // in bytes
	freeSlots int

	noops      int
	writeBytes int
}

// work is what a request holds until it completes.
type work struct {
	tx       *lnd.Tx   // an IMMEDIATE, to be reported as sent
	transfer *transfer // to be finished
	loan     pinned.Loan
	bytes    int // of a write
	slot     bool
	noop     bool
	signal   bool
}

func (s *sendQueue) at(id uint64) *work { return &s.work[id%uint64(len(s.work))] }

func (s *sendQueue) outstanding() int { return int(s.posted - s.retired) }

// hasRoom reports whether that many requests fit, one of them a message.
func (s *sendQueue) hasRoom(requests int) bool {
	return s.freeSlots > 0 && s.outstanding()+requests <= len(s.work)
}

// add puts a request in the batch, for the caller to fill in.
func (c *conn) add(op verbs.Op) (*verbs.Send, *work) {
	s := &c.sends
	if s.outstanding() == 0 {
		c.watchdog.lastCompletion, c.watchdog.lastAck = c.watchdog.ticks, c.watchdog.ticks
	}
	s.posted++
	request := extend(&s.batch)
	request.ID, request.Op = s.posted, op
	return request, s.at(s.posted)
}

// addWindowOp puts an OpGrant or OpRevoke in the batch.
func (c *conn) addWindowOp(op verbs.Op, window verbs.Window) *work {
	request, w := c.add(op)
	request.Window = window
	return w
}

// signalLast asks for a completion of the latest request of the batch.
func (s *sendQueue) signalLast() {
	if last := &s.batch[len(s.batch)-1]; !last.Signal {
		last.Signal, s.at(s.posted).signal = true, true
		s.signalled++
	}
}

// addMessage puts c.out in the batch, with every credit that we owe.
func (c *conn) addMessage(kind o2ibwire.Type, payload lnd.Buffer) *work {
	s := &c.sends
	slot := s.slots[s.nextSlot:][:bufferSize]
	s.freeSlots--
	if s.nextSlot += bufferSize; s.nextSlot == len(s.slots) {
		s.nextSlot = 0
	}
	c.out.Type, c.out.Credits = kind, uint8(c.credits.owed)
	c.credits.theirs += c.credits.owed
	c.credits.owed, c.watchdog.keepalive = 0, false
	size, err := c.out.Encode(slot)
	if err != nil {
		c.fail(transferFailure(lnd.Unexpected, "cannot encode a %s: %w", kind, err))
	}
	payload.CopyTo(slot[o2ibwire.PayloadOffset:])
	request, w := c.add(verbs.OpSend)
	request.Data, request.Key, request.Inline = slot[:size], c.buffers.Key, size <= c.inline
	w.slot = true
	return w
}

// ringDoorbell posts the batch.
func (c *conn) ringDoorbell() {
	s := &c.sends
	if len(s.batch) == 0 {
		return
	}
	s.signalLast()
	if !c.hasFailed() {
		if err := c.qp.PostSend(s.batch); err != nil {
			c.failPost(err)
		}
	}
	clear(s.batch)
	s.batch = s.batch[:0]
}

// failPost ends the connection after a failed post, with the connection manager's
// reason if it has given one.
func (c *conn) failPost(err error) {
	if !c.checkEnded() {
		c.fail(deviceFailure(c.remote.NID, err))
	}
}

// retire ends the send requests up to id, and reports whether there is such a one.
func (c *conn) retire(id uint64) bool {
	s := &c.sends
	if id <= s.retired || id > s.posted {
		return false
	}
	c.watchdog.lastAck = c.watchdog.ticks
	for s.retired < id {
		s.retired++
		w := s.at(s.retired)
		s.writeBytes -= w.bytes
		c.sources.giveBack(&w.loan)
		if w.slot {
			s.freeSlots++
		}
		if w.noop {
			s.noops--
		}
		if w.signal {
			s.signalled--
		}
		if w.tx != nil {
			extend(&c.events).tx = w.tx
		} else if w.transfer != nil {
			c.finish(w.transfer, w.transfer.result)
		}
		*w = work{}
	}
	return true
}
