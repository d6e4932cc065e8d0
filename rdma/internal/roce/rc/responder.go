package rc

import (
	"time"

	"github.com/lnetgo/lnetgo/internal/rocewire"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

const (
	ack = rocewire.SyndromeACK | rocewire.NoCredits
	// rnr asks for a wait of 2.56 ms.
	rnr = rocewire.SyndromeRNR | 16

	// A lost NAK would cost a kernel its whole ACK timeout of up to 2 s, so it is
	// repeated. Each copy can cost an adapter one of its five retries.
	maxNAKRepeats = 2
	nakRepeatTime = 20 * time.Millisecond

	cnpInterval = 50 * time.Microsecond
)

// A buffer is an entry of the receive queue.
type buffer struct {
	id     uint64
	data   []byte
	status verbs.Status // how it ends when a message comes, if that is a failure
}

// What the responder is in the middle of.
type message uint8

const (
	noMessage message = iota
	inSend
	inWrite
)

// The responder is the half that executes the peer's requests.
type responder struct {
	queue      []buffer // a ring
	head, tail int

	expected uint32 // PSN
	finished uint32 // messages
	message  message
	stored   int          // of a SEND
	target   verbs.Remote // of the rest of a WRITE
	left     uint32       // of a WRITE

	owed    uint8 // the syndrome to send, or 0
	refusal uint8 // the NAK with which it has failed, or 0

	// After a NAK, later packets are dropped in silence until the expected one comes.
	dropping bool
	latest   uint32 // the PSN that was dropped last
	repeats  int    // of the NAK, that are left
	repeatAt time.Duration

	joinedACK bool // the last ACK ended a segmented send, and no packet has come since
	lostACKs  int  // such ACKs in a row that a duplicate has followed

	owesCNP bool
	nextCNP time.Duration
}

// RecvRoom returns how many more buffers the receive queue takes.
func (q *QP) RecvRoom() int { return len(q.resp.queue) - (q.resp.tail - q.resp.head) }

// PostRecv queues a buffer, for which there must be room. If status is a failure,
// the buffer ends so when a message comes for it.
func (q *QP) PostRecv(b *verbs.Recv, status verbs.Status) {
	r := &q.resp
	entry := &r.queue[r.tail%len(r.queue)]
	entry.id, entry.data, entry.status = b.ID, b.Data, status
	if r.tail++; q.state == failed {
		q.flushRecvs()
	}
}

func (q *QP) endRecv(status verbs.Status, size int) {
	r := &q.resp
	b := &r.queue[r.head%len(r.queue)]
	r.head, b.data = r.head+1, nil
	q.host.Complete(verbs.Completion{ID: b.id, Bytes: uint32(size), Status: status})
}

func (q *QP) flushRecvs() {
	for q.resp.head < q.resp.tail {
		q.endRecv(verbs.Flushed, 0)
	}
}

func (q *QP) receiveRequest(now time.Duration, h *rocewire.Header, payload []byte) {
	r := &q.resp
	ahead := rocewire.Distance(h.PSN, r.expected)
	if r.joinedACK {
		if r.joinedACK, r.lostACKs = false, r.lostACKs+1; ahead >= 0 {
			r.lostACKs = 0
		}
	}
	switch {
	case ahead < 0:
		q.counters.Duplicates.Add(1)
		if r.owed == 0 {
			r.owed = ack
		}
		return
	case ahead > 0:
		q.counters.OutOfSequence.Add(1)
		if !r.dropping {
			r.dropping, r.owed, r.repeats, r.repeatAt = true, rocewire.SyndromeSequence, maxNAKRepeats, now+nakRepeatTime
		} else if rocewire.Distance(h.PSN, r.latest) < 0 {
			r.repeatNAK(now) // the peer has gone back, and the packet was lost again
		}
		r.latest = h.PSN
		return
	}
	r.dropping, r.repeats, r.repeatAt = false, 0, 0
	switch syndrome := q.execute(h, payload); syndrome {
	case ack:
		if r.expected = (r.expected + 1) & rocewire.Mask24; r.message == noMessage {
			r.finished++
		}
		if h.AckReq || r.owed != 0 {
			r.owed = ack
		}
	case rnr:
		r.dropping, r.owed = true, rnr
	default:
		if syndrome == rocewire.SyndromeAccess {
			q.counters.BadKeys.Add(1)
		} else {
			q.counters.BadRequests.Add(1)
		}
		r.owed, r.refusal = syndrome, syndrome
		q.Fail()
	}
}

// execute carries out the expected packet, and returns the syndrome that it earns.
// It is as strict as an adapter: every packet but a message's last fills the MTU.
func (q *QP) execute(h *rocewire.Header, payload []byte) uint8 {
	r, full := &q.resp, len(payload) == q.terms.MTU
	var kind message
	var first, last bool
	switch op := h.Opcode; op {
	case rocewire.SendFirst, rocewire.SendMiddle, rocewire.SendLast, rocewire.SendOnly:
		kind, first, last = inSend, op == rocewire.SendFirst || op == rocewire.SendOnly, op >= rocewire.SendLast
	case rocewire.WriteFirst, rocewire.WriteMiddle, rocewire.WriteLast, rocewire.WriteOnly:
		kind, first, last = inWrite, op == rocewire.WriteFirst || op == rocewire.WriteOnly, op >= rocewire.WriteLast
	default:
		return rocewire.SyndromeInvalidRequest
	}
	inOrder := first && r.message == noMessage || !first && r.message == kind
	if !inOrder || !last && !full || len(payload) > q.terms.MTU || !first && len(payload) == 0 {
		return rocewire.SyndromeInvalidRequest
	}
	var syndrome uint8
	if kind == inSend {
		syndrome = q.executeSend(payload, first, last)
	} else {
		syndrome = q.executeWrite(h, payload, first, last)
	}
	if syndrome == ack {
		if r.message = kind; last {
			r.message = noMessage
		}
	}
	return syndrome
}

func (q *QP) executeSend(payload []byte, first, last bool) uint8 {
	r := &q.resp
	if r.head == r.tail {
		return rnr
	}
	if first {
		r.stored = 0
	}
	switch b := &r.queue[r.head%len(r.queue)]; {
	case b.status != verbs.Success:
		q.endRecv(b.status, 0)
		return rocewire.SyndromeOperation
	case len(payload) > len(b.data)-r.stored:
		q.endRecv(verbs.LocalLength, 0)
		return rocewire.SyndromeInvalidRequest
	default:
		r.stored += rocewire.CopyPayload(b.data[r.stored:], payload)
	}
	if last {
		q.endRecv(verbs.Success, r.stored)
	}
	return ack
}

// executeWrite has the key checked for each packet, since it may be revoked in between.
func (q *QP) executeWrite(h *rocewire.Header, payload []byte, first, last bool) uint8 {
	r, size := &q.resp, uint32(len(payload))
	if first {
		r.target, r.left = verbs.Remote{Addr: h.Addr, Key: h.Key}, h.Length
	}
	switch {
	case last && size != r.left, !last && size >= r.left:
		return rocewire.SyndromeInvalidRequest
	case size > 0 && !q.host.Write(r.target, r.left, payload): // an empty write needs no key
		return rocewire.SyndromeAccess
	}
	r.target.Addr += uint64(size)
	r.left -= size
	return ack
}

func (r *responder) repeatNAK(now time.Duration) {
	if r.repeats == 0 {
		return
	}
	r.owed, r.repeatAt = rocewire.SyndromeSequence, 0
	if r.repeats--; r.repeats > 0 {
		r.repeatAt = now + 8*nakRepeatTime
	}
}

func (q *QP) checkNAKTimer(now time.Duration) {
	if r := &q.resp; r.repeatAt != 0 && now >= r.repeatAt {
		r.repeatNAK(now)
	}
}

// noteCongestion owes the sender of a marked packet a CNP. Soft-RoCE, which alone
// leaves MigReq clear, gets none: some kernels read out of bounds for that opcode.
func (q *QP) noteCongestion(now time.Duration, h *rocewire.Header) {
	if r := &q.resp; h.Migrated && now >= r.nextCNP {
		r.owesCNP, r.nextCNP = true, now+cnpInterval
	}
}

var cnpPayload [rocewire.CNPSize]byte

// addAnswers gives out the ACK or NAK and the CNP that are owed, and counts them.
// One ACK stands for all that has come since the last.
func (q *QP) addAnswers(out Output) (count int) {
	r := &q.resp
	if r.owed != 0 {
		h := q.newHeader(rocewire.Acknowledge, r.expected)
		h.Syndrome, h.MSN = r.owed, r.finished
		switch r.owed {
		case ack:
			h.PSN = (r.expected - 1) & rocewire.Mask24
		case rnr:
			q.counters.RNRsSent.Add(1)
		case rocewire.SyndromeSequence:
			q.counters.NAKsSent.Add(1)
		}
		mayJoin := q.terms.JoinACKs && r.owed == ack && r.lostACKs < maxStrikes && !q.req.segmentation.off()
		r.joinedACK = out.Add(h, nil, !mayJoin)
		r.owed = 0
		count++
	}
	if r.owesCNP {
		h := q.newHeader(rocewire.CNP, 0)
		h.Migrated, h.Congestion = false, rocewire.BECN
		out.Add(h, cnpPayload[:], true)
		q.counters.CNPsSent.Add(1)
		r.owesCNP = false
		count++
	}
	return count
}
