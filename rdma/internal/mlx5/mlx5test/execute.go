//go:build linux && (amd64 || arm64)

package mlx5test

import (
	"net/netip"
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/rdma/internal/abi"
)

// retryDelay stands for both the ACK timeout and the receiver-not-ready timer.
const retryDelay = 100 * time.Millisecond

// Opcodes of send entries.
const (
	opWrite = 0x08
	opSend  = 0x0a
	opUMR   = 0x25
)

type qp struct {
	context *Context
	ring
	number, index  uint32
	tag            uint64
	sendCQ, recvCQ *cq
	blocks, recvs  uint32
	uar            *uar
	uarOffset      int

	state               uint8
	access              uint32
	peer                uint32
	path                abi.QPDest
	sendPSN, recvPSN    uint32
	retries, rnrRetries uint8

	rung      uint16 // the block count at the last doorbell
	executed  uint32 // blocks
	received  uint32
	needFence bool
	stalled   bool // a timer will try the next entry again
	tries     uint8
	failNext  uint8
	entry     [maxEntrySize]byte
}

func (q *qp) fault(format string, args ...any) {
	q.context.host.fault("queue pair %#x: "+format, append([]any{q.number}, args...)...)
}

func (q *qp) block(at uint32) []byte { return q.memory[q.recvs*16+at%q.blocks*64:][:64] }

func blocksOf(control []byte) uint32 { return (uint32(control[7]&0x3f) + 3) / 4 }

func (q *qp) doorbell(value uint64) {
	last, record := uint32(value>>40)&0xffff, q.word(1)
	switch {
	case q.state != abi.StateRTS && q.state != abi.StateError:
		q.fault("a doorbell in state %d", q.state)
	case be.Uint64(q.block(last)) != value || (last+blocksOf(q.block(last)))&0xffff != record:
		q.fault("the doorbell %016x is not the last entry before the record %#x", value, record)
	case uint32(uint16(record)-uint16(q.executed)) > q.blocks:
		q.fault("the send ring is overrun")
	default:
		q.rung = uint16(record)
		if !q.stalled || q.state == abi.StateError {
			q.run()
		}
	}
}

// run executes entries until none is left or one must wait.
func (q *qp) run() {
	for uint16(q.executed) != q.rung {
		blocks := blocksOf(q.block(q.executed))
		for i := range blocks {
			copy(q.entry[i*64:], q.block(q.executed+i))
		}
		e := q.entry[:int(q.entry[7]&0x3f)*16]
		if len(e) == 0 || be.Uint32(e)>>8 != q.executed&0xffff || be.Uint32(e[4:])>>8 != q.number {
			q.fault("block %#x starts with %x", q.executed, q.block(q.executed)[:16])
			q.rung = uint16(q.executed)
			return
		}
		syndrome := uint8(flushed)
		if q.state == abi.StateRTS {
			if syndrome = q.execute(e); q.retry(syndrome) {
				return
			}
		}
		done := completion{kind: cqeSend, opcode: e[3], qp: q.number, index: q.index, counter: uint16(q.executed)}
		q.executed, q.needFence = q.executed+blocks, e[3] == opUMR
		if syndrome != 0 {
			done.kind, done.syndrome = cqeSendError, syndrome
		}
		if syndrome != 0 || e[11]&0x08 != 0 {
			q.sendCQ.add(done)
		}
		if syndrome != 0 && q.state != abi.StateError {
			q.fail()
		}
	}
	if q.state == abi.StateError {
		for q.recvPosted() {
			q.finishRecv(0, flushed)
		}
	}
}

// retry reports whether the entry that ended so will be tried again.
func (q *qp) retry(syndrome uint8) bool {
	again := syndrome == retriesExceeded && q.tries < q.retries ||
		syndrome == receiverNotReady && (q.tries < q.rnrRetries || q.rnrRetries == 7)
	if !again || q.failNext != 0 {
		q.tries, q.failNext = 0, 0
		return false
	}
	q.tries, q.stalled = q.tries+1, true
	time.AfterFunc(retryDelay, func() {
		h := q.context.host
		h.mu.Lock()
		defer h.mu.Unlock()
		if q.stalled = false; h.qps[q.number] == q {
			q.run()
		}
	})
	return true
}

// fail enters the error state, which flushes both queues.
func (q *qp) fail() {
	q.state = abi.StateError
	q.run()
}

func (q *qp) execute(e []byte) (syndrome uint8) {
	if q.needFence && e[11]&0xe0 == 0 {
		q.fault("the entry after a UMR entry is not fenced")
	}
	if q.failNext != 0 {
		return q.failNext
	}
	switch {
	case e[3] == opUMR:
		return q.changeWindow(e)
	case e[3] != opSend && e[3] != opWrite, e[3] == opWrite && len(e) < 32:
		return localOperation
	}
	segments := e[16:]
	if e[3] == opWrite {
		segments = e[32:]
	}
	data, syndrome := q.gather(segments)
	if syndrome != 0 {
		return syndrome
	}
	peer := q.context.host.qps[q.peer]
	if !q.reaches(peer) {
		return retriesExceeded
	}
	if e[3] == opSend {
		return peer.receive(data)
	}
	return peer.store(data, be.Uint64(e[16:]), be.Uint32(e[24:]))
}

// reaches reports whether packets get to the peer and are taken as in sequence.
func (q *qp) reaches(peer *qp) bool {
	if peer == nil || peer.peer != q.number || peer.recvPSN != q.sendPSN || peer.state != abi.StateRTR && peer.state != abi.StateRTS {
		return false
	}
	from, to := q.context.host, peer.context.host
	if from.InfiniBand {
		return from.reaches(to) && q.path.Dlid == to.lid
	}
	return from.reaches(to) && slices.Contains(to.addrs, netip.AddrFrom16(q.path.Dgid).Unmap())
}

// gather returns the payload of at most one data or inline segment.
func (q *qp) gather(segments []byte) ([]byte, uint8) {
	if len(segments) == 0 {
		return nil, 0
	}
	length := be.Uint32(segments)
	if inline := int(length &^ (1 << 31)); length>>31 != 0 {
		if (4+inline+15)&^15 != len(segments) {
			return nil, localOperation
		}
		return segments[4 : 4+inline], 0
	}
	if len(segments) != 16 || length == 0 {
		return nil, localOperation
	}
	data := q.resolve(be.Uint32(segments[4:]), be.Uint64(segments[8:]), length, 0)
	if data == nil {
		return nil, localProtection
	}
	return data, 0
}

// resolve returns the memory behind a key, or nil if that access is not allowed.
func (q *qp) resolve(value uint32, addr uint64, length, access uint32) []byte {
	k := q.context.host.keys[value>>8]
	if k == nil || k.value != value || k.context != q.context || k.access&access != access ||
		addr < k.start || addr-k.start > k.length || uint64(length) > k.length-(addr-k.start) {
		return nil
	}
	if !k.window {
		return k.memory[addr-k.start:][:length]
	}
	if !k.bound || k.qp != q.number {
		return nil
	}
	return q.resolve(k.regionKey, k.regionAddr+addr-k.start, length, abi.AccessLocalWrite|abi.AccessWindowBind)
}

func (q *qp) store(data []byte, addr uint64, key uint32) (syndrome uint8) {
	var sink []byte
	if len(data) > 0 { // an empty write needs no key
		sink = q.resolve(key, addr, uint32(len(data)), abi.AccessRemoteWrite)
	}
	if len(sink) != len(data) || q.access&abi.AccessRemoteWrite == 0 {
		q.context.raise(abi.EventQPAccess, q.tag)
		q.fail()
		return remoteAccess
	}
	copy(sink, data)
	return 0
}

func (q *qp) recvPosted() bool {
	record := q.word(0)
	posted := uint32(uint16(record) - uint16(q.received))
	if record > 0xffff || posted > q.recvs {
		q.fault("the receive record is %#x after %#x receives", record, q.received)
		return false
	}
	return posted > 0
}

func (q *qp) receive(data []byte) (syndrome uint8) {
	if !q.recvPosted() {
		return receiverNotReady
	}
	e := q.memory[q.received%q.recvs*16:]
	buffer := q.resolve(be.Uint32(e[4:]), be.Uint64(e[8:]), be.Uint32(e), abi.AccessLocalWrite)
	switch {
	case buffer == nil:
		q.finishRecv(0, localProtection)
		q.fail()
		return remoteOperation
	case len(buffer) < len(data):
		q.finishRecv(0, localLength)
		q.fail()
		return remoteInvalid
	}
	q.finishRecv(copy(buffer, data), 0)
	return 0
}

func (q *qp) finishRecv(bytes int, syndrome uint8) {
	done := completion{kind: cqeRecv, syndrome: syndrome, qp: q.number, index: q.index, bytes: uint32(bytes), counter: uint16(q.received)}
	if syndrome != 0 {
		done.kind = cqeRecvError
	}
	q.received++
	q.recvCQ.add(done)
}

// changeWindow runs a UMR entry: it sets the fields of a window that the mask names.
func (q *qp) changeWindow(e []byte) (syndrome uint8) {
	if len(e) < 128 {
		return localOperation
	}
	flags, mask, fields := e[16], be.Uint64(e[24:]), e[64:128]
	k := q.context.host.keys[be.Uint32(e[12:])>>8]
	if k == nil || !k.window || k.context != q.context || flags&0x20 != 0 && k.bound || flags&0x08 != 0 && k.qp != q.number {
		return bindError
	}
	if h := q.context.host; h.RefusesBinds || h.RefusesAtomicMask && mask&(1<<21) != 0 {
		return bindError
	}
	if list := int(be.Uint16(e[20:])) * 16; list > 0 {
		if flags&0x80 == 0 || list%64 != 0 || len(e) != 128+list || uint64(be.Uint32(e[128:])) != be.Uint64(fields[24:]) {
			return localOperation
		}
		k.regionKey, k.regionAddr = be.Uint32(e[132:]), be.Uint64(e[136:])
	}
	if mask&(1<<0) != 0 {
		k.length = be.Uint64(fields[24:])
	}
	if mask&(1<<6) != 0 {
		k.start = be.Uint64(fields[16:])
	}
	if mask&(1<<13) != 0 {
		k.value = k.value&^0xff | uint32(fields[7])
	}
	if mask&(1<<14) != 0 {
		k.qp = be.Uint32(fields[4:]) >> 8
	}
	if mask&(1<<20) != 0 {
		if k.access = 0; fields[2]&0x20 != 0 {
			k.access = abi.AccessRemoteWrite
		}
		if fields[2]&0x50 != 0 {
			q.fault("a window allows reads or atomics")
		}
	}
	if mask&(1<<29) != 0 {
		k.bound = fields[0]&0x40 == 0
	}
	return 0
}
