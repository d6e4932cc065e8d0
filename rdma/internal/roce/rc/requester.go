package rc

import (
	"time"

	"github.com/lnetgo/lnetgo/internal/rocewire"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// A request is an entry of the send queue. One that stays in this host has no packets.
type request struct {
	id         uint64
	data       []byte
	remote     verbs.Remote
	first, end int64 // its packets
	write      bool
	signal     bool
	status     verbs.Status // how it ends, unless the peer says otherwise
}

// The requester is the half that sends requests. It numbers its packets from 0,
// and only the wire has them as 24-bit PSNs. At all times
//
//	acked <= next <= sent <= end
type requester struct {
	queue      []request // a ring
	head, tail int       // the oldest request that has not completed, and the next to be posted
	current    int       // no request before this one holds the packet next
	inline     []byte
	inlineSize int
	doomed     bool // a request will fail, so none after it may leave

	acked int64 // all packets before it are acknowledged
	next  int64 // the packet to send now; a resend moves it back
	sent  int64 // the first that has never left
	end   int64 // the first that no request has
	asked int64 // the packet after the last that asked for an ACK

	window       window
	timer        resendTimer
	segmentation segmentation

	resendAt     time.Duration // 0 while nothing awaits an ACK
	pausedUntil  time.Duration // after an RNR NAK
	stalledUntil time.Duration // after this host's queue was full
	waited       time.Duration // the sum of the timeouts since the last progress
	probing      bool          // after a timeout, one packet is sent until the peer answers
	resumeAt     int64         // next, as it was at that timeout
	rnrs, naks   int           // since the last progress
}

const (
	endlessRNR = 7
	stallTime  = time.Millisecond
	// maxNAKs bounds the resends that NAKs start without progress. After those only the timer does.
	maxNAKs = 3
)

func (r *requester) at(i int) *request { return &r.queue[i%len(r.queue)] }

// SendRoom returns how many more requests the send queue takes.
func (q *QP) SendRoom() int { return len(q.req.queue) - (q.req.tail - q.req.head) }

// PostSend queues a request, for which there must be room, on a queue pair that
// has started. If status is a failure, the request ends so when its turn comes.
// OpGrant and OpRevoke only complete in their turn: windows are the owner's.
func (q *QP) PostSend(s *verbs.Send, status verbs.Status) {
	r := &q.req
	w := r.at(r.tail)
	w.id, w.data, w.remote, w.first = s.ID, s.Data, s.Remote, r.end
	w.write, w.signal, w.status = s.Op == verbs.OpWrite, s.Signal, status
	if s.Inline {
		w.data = append(r.inline[r.tail%len(r.queue)*r.inlineSize:][:0], s.Data...)
	}
	r.tail++
	if q.state == failed {
		q.flushSends()
		return
	}
	if r.doomed = r.doomed || status != verbs.Success; !r.doomed && (s.Op == verbs.OpSend || s.Op == verbs.OpWrite) {
		r.end += int64(max(1, (len(w.data)+q.terms.MTU-1)/q.terms.MTU))
	}
	w.end = r.end
	q.completeSends()
}

// completeSends ends the requests whose packets are all acknowledged.
func (q *QP) completeSends() {
	for r := &q.req; r.head < r.tail && r.at(r.head).end <= r.acked; {
		if status := r.at(r.head).status; status != verbs.Success {
			q.failSend(status)
			return
		}
		q.endSend(verbs.Success)
	}
}

func (q *QP) endSend(status verbs.Status) {
	w := q.req.at(q.req.head)
	q.req.head++
	if w.data = nil; w.signal || status != verbs.Success {
		q.host.Complete(verbs.Completion{ID: w.id, Status: status})
	}
}

// failSend ends the oldest request with status, and with it the queue pair.
func (q *QP) failSend(status verbs.Status) {
	q.endSend(status)
	q.Fail()
}

func (q *QP) flushSends() {
	for q.req.head < q.req.tail {
		q.endSend(verbs.Flushed)
	}
}

// addRequests gives out as many packets as the window allows, and counts them.
func (q *QP) addRequests(now time.Duration, out Output) (count int) {
	r := &q.req
	if q.state != ready || now < r.pausedUntil {
		return 0
	}
	r.pausedUntil = 0
	r.current = max(r.current, r.head)
	limit, ackEvery := q.sendLimit(), int64(r.window.size/4)
	for ; r.next < limit; r.next++ {
		for r.at(r.current).end <= r.next {
			r.current++
		}
		w := r.at(r.current)
		h, payload := q.packetOf(w, r.next)
		if after := r.next + 1; after == w.end || after == limit || after-r.asked >= ackEvery {
			h.AckReq, r.asked = true, after
		}
		again := r.next < r.sent
		if again {
			q.counters.Resent.Add(1)
		} else if r.sent++; h.AckReq {
			r.timer.startSample(now, r.next)
		}
		if out.Add(h, payload, again || r.segmentation.off()) {
			r.segmentation.joined(r.next)
		}
		count++
	}
	if count > 0 && r.resendAt == 0 {
		r.resendAt = now + q.resendTime()
	}
	return count
}

// sendLimit returns the first packet that may not leave yet. A segmented send costs the
// kernel much the same however short it is. So where a wide window ends within one, that
// send waits for the next ACK, which the rest of the window will bring.
func (q *QP) sendLimit() int64 {
	r, segments := &q.req, int64(q.terms.Segments)
	limit := r.acked + int64(r.window.size)
	switch {
	case r.probing:
		return min(r.end, r.acked+1)
	case limit >= r.end:
		return r.end
	case segments <= 1 || 4*segments > int64(r.window.size) || r.segmentation.off():
		return limit
	}
	i := r.current
	for r.at(i).end <= limit {
		i++
	}
	start := r.at(i).first
	if r.at(i).write {
		start += 2 // The first packet is longer, so only one other can share its send.
	}
	return limit - max(0, limit-start)%segments
}

var opcodes = [2][2][2]rocewire.Opcode{ // by write, first and last
	{{rocewire.SendMiddle, rocewire.SendLast}, {rocewire.SendFirst, rocewire.SendOnly}},
	{{rocewire.WriteMiddle, rocewire.WriteLast}, {rocewire.WriteFirst, rocewire.WriteOnly}},
}

func index(b bool) int {
	if b {
		return 1
	}
	return 0
}

func (q *QP) packetOf(w *request, packet int64) (*rocewire.Header, []byte) {
	h := q.newHeader(opcodes[index(w.write)][index(packet == w.first)][index(packet+1 == w.end)], q.terms.SendPSN+uint32(packet))
	h.Addr, h.Key, h.Length = w.remote.Addr, w.remote.Key, uint32(len(w.data))
	rest := w.data[int(packet-w.first)*q.terms.MTU:]
	return h, rest[:min(len(rest), q.terms.MTU)]
}

// takeBack undoes the sending of the last count packets, which never left.
func (r *requester) takeBack(count int, sentBefore int64) {
	r.next, r.current, r.asked = r.next-int64(count), r.head, r.acked
	r.sent = max(sentBefore, r.next)
	r.timer.dropSample()
}

// goBack makes the oldest unacknowledged packet the next to be sent.
func (r *requester) goBack() {
	r.next, r.current, r.asked, r.resendAt = r.acked, r.head, r.acked, 0
	r.timer.dropSample() // an ACK could be of either copy
}

func (r *requester) slowDown() {
	// One round trip's signs of congestion count once.
	if r.acked >= r.window.halvedAt {
		r.window.halve(r.sent)
	}
}

func (q *QP) receiveAcknowledge(now time.Duration, h *rocewire.Header) {
	r := &q.req
	packet := r.acked + int64(rocewire.Distance(h.PSN, q.terms.SendPSN+uint32(r.acked)))
	if packet < r.acked {
		return // it was overtaken, or answers a duplicate
	}
	kind := h.Syndrome &^ 0x1f
	if packet >= r.sent || kind != rocewire.SyndromeACK && kind != rocewire.SyndromeRNR && kind != rocewire.SyndromeSequence {
		q.counters.Unexpected.Add(1)
		return
	}
	if kind == rocewire.SyndromeACK { // whatever its credits say, since o2iblnd has its own
		q.acknowledge(now, packet+1)
		return
	}
	if q.acknowledge(now, packet); q.state != ready {
		return
	}
	switch {
	case kind == rocewire.SyndromeRNR:
		q.receiveRNR(now, h.Syndrome&0x1f)
	case h.Syndrome == rocewire.SyndromeSequence:
		q.counters.NAKsReceived.Add(1)
		if r.naks++; r.naks <= maxNAKs && r.pausedUntil == 0 {
			r.slowDown()
			q.noteLoss()
		}
	case h.Syndrome == rocewire.SyndromeInvalidRequest:
		q.failSend(verbs.RemoteInvalidRequest)
	case h.Syndrome == rocewire.SyndromeAccess:
		q.failSend(verbs.RemoteAccess)
	case h.Syndrome == rocewire.SyndromeOperation:
		q.failSend(verbs.RemoteOperation)
	default:
		q.failSend(verbs.BadResponse)
	}
}

// acknowledge takes all packets before upTo as received.
func (q *QP) acknowledge(now time.Duration, upTo int64) {
	r := &q.req
	if upTo == r.acked {
		return
	}
	r.window.grow(int(upTo-r.acked), upTo)
	r.timer.acknowledged(now, upTo)
	r.segmentation.acknowledged(upTo)
	if r.probing && upTo > r.acked+1 {
		r.next = max(r.next, r.resumeAt) // more than the probe has arrived, so the peer was only slow
	}
	r.acked, r.next = upTo, max(r.next, upTo)
	r.waited, r.probing, r.rnrs, r.naks, r.resendAt = 0, false, 0, 0, 0
	if r.acked < r.next {
		r.resendAt = now + q.resendTime()
	}
	q.completeSends()
}

func (q *QP) receiveRNR(now time.Duration, code uint8) {
	r := &q.req
	q.counters.RNRsReceived.Add(1)
	if r.pausedUntil != 0 {
		return
	}
	if r.rnrs++; q.terms.RNRRetries != endlessRNR && r.rnrs > int(q.terms.RNRRetries) {
		q.failSend(verbs.ReceiverNotReady)
		return
	}
	r.goBack()
	r.waited, r.probing, r.resumeAt, r.pausedUntil = 0, true, 0, now+rnrTime(code)
}

func (q *QP) noteLoss() {
	if q.req.segmentation.lost() {
		q.counters.SegmentationOff.Add(1)
	}
	q.req.goBack()
}

func (q *QP) resendTime() time.Duration { return q.req.timer.timeout(q.terms.AckTimeout) }

// checkResendTimer counts the time that was meant to pass and not the time that
// did, so that a pause of this process fails nothing.
func (q *QP) checkResendTimer(now time.Duration) {
	r := &q.req
	if r.resendAt == 0 || now < r.resendAt {
		return
	}
	q.counters.Timeouts.Add(1)
	if r.waited += q.resendTime(); r.waited >= time.Duration(q.terms.Retries+1)*q.terms.AckTimeout {
		q.failSend(verbs.RetriesExceeded)
		return
	}
	if !r.probing {
		r.window.halve(r.sent)
		r.resumeAt = r.next
	}
	r.timer.backOff()
	r.probing = true
	q.noteLoss()
}

// rnrTime returns the wait that the timer code of an RNR NAK asks for.
func rnrTime(code uint8) time.Duration {
	const unit = 10 * time.Microsecond
	switch {
	case code == 0:
		return 65536 * unit
	case code == 1:
		return unit
	case code%2 == 0:
		return unit << (code / 2)
	}
	return 3 * unit << (code/2 - 1)
}
