//go:build linux && (amd64 || arm64)

package mlx5test

import (
	"math/bits"
	"os"
	"sync/atomic"

	"github.com/lnetgo/lnetgo/rdma/internal/abi"
)

// Kinds of completion.
const (
	cqeSend      = 0
	cqeRecv      = 2
	cqeSendError = 13
	cqeRecvError = 14
)

// Syndromes.
const (
	localLength      = 0x01
	localOperation   = 0x02
	localProtection  = 0x04
	flushed          = 0x05
	bindError        = 0x06
	remoteInvalid    = 0x12
	remoteAccess     = 0x13
	remoteOperation  = 0x14
	retriesExceeded  = 0x15
	receiverNotReady = 0x16
)

type completion struct {
	kind, syndrome, opcode uint8
	qp, index, bytes       uint32
	counter                uint16
}

type cq struct {
	vector  uint32
	context *Context
	ring
	number   uint32
	size     uint32
	tag      uint64
	uar      *uar
	channel  *os.File
	produced uint32
	events   uint32
	armed    bool
	overrun  bool
}

func (q *cq) add(c completion) {
	if !q.overrun && (q.produced-q.word(0))&0xffffff >= q.size {
		q.overrun = true
		q.context.raise(abi.EventCQError, q.tag)
	}
	if q.overrun {
		return
	}
	if q.word(0) > 0xffffff {
		q.context.host.fault("the consumer index %#x has more than 24 bits", q.word(0))
	}
	e := (*[64]byte)(q.memory[q.produced%q.size*64:])
	clear(e[:60])
	if q.context.cqeVersion > 0 { // before, the word named a shared receive queue
		be.PutUint32(e[32:], 0xa5<<24|c.index) // the high bytes of these words hold other things
	}
	be.PutUint32(e[56:], uint32(c.opcode)<<24|c.qp)
	if c.syndrome == 0 {
		be.PutUint32(e[44:], c.bytes)
	} else {
		e[54], e[55] = 0x80|c.syndrome, c.syndrome
	}
	owner := q.produced / q.size & 1
	atomic.StoreUint32(abi.At[uint32](e[60:]), bits.ReverseBytes32(uint32(c.counter)<<16|uint32(c.kind)<<4|owner))
	q.produced++
	if q.armed {
		q.notify()
	}
}

// arm takes a request for an event. One that repeats the number of a request
// that has been answered is ignored, which is how a wrong number loses wake-ups.
func (q *cq) arm(word uint32) {
	sequence, consumer := word>>28, word&0xffffff
	switch {
	case word != q.word(1) || word&0xcf000000 != 0 || consumer != q.word(0):
		q.context.host.fault("the arm doorbell %08x does not fit the record %08x %08x", word, q.word(0), q.word(1))
	case sequence == (q.events-1)&3 && q.events > 0:
	case sequence != q.events&3:
		q.context.host.fault("arm request %d after %d events", sequence, q.events)
	case consumer != q.produced&0xffffff:
		q.notify()
	default:
		q.armed = true
	}
}

func (q *cq) notify() {
	q.armed = false
	q.events++
	_, _ = q.channel.Write(abi.Bytes(&q.tag))
}
