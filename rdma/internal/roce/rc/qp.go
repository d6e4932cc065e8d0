// Package rc is the protocol of one reliable connected queue pair: SEND and RDMA
// WRITE, acknowledgements, resends and congestion control.
//
// It does no I/O, takes no lock and reads no clock. Its owner gives it work and
// packets, then calls [QP.Transmit], and calls that again at [QP.Deadline]. Times
// are durations since any fixed moment in the past.
package rc

import (
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/internal/rocewire"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// A Host is what a queue pair needs of its owner. It must not call the QP.
type Host interface {
	// Complete ends a request. Its QP field is not set.
	Complete(verbs.Completion)
	// Write stores data at the start of a range of length bytes, if the peer may
	// write all of that range, and reports whether it did.
	Write(to verbs.Remote, length uint32, data []byte) bool
}

// An Output takes packets for the peer.
type Output interface {
	// Add copies a packet. Unless alone is set it may join the packet before it in
	// one send that is segmented later, and then it reports so.
	Add(h *rocewire.Header, payload []byte, alone bool) (joined bool)
	// Flush sends what was added, and returns how many packets at the end found
	// no room in this host's queues.
	Flush() (unsent int)
}

// Counters count what queue pairs have met. Many can share one.
type Counters struct {
	Resent, Timeouts           atomic.Uint64 // packets, and expiries of the resend timer
	NAKsSent, NAKsReceived     atomic.Uint64 // for a gap in the sequence
	RNRsSent, RNRsReceived     atomic.Uint64
	CNPsSent, CNPsReceived     atomic.Uint64
	Duplicates, OutOfSequence  atomic.Uint64
	BadRequests, BadKeys       atomic.Uint64 // each has failed its queue pair
	Unexpected                 atomic.Uint64 // packets that answer nothing, or came at a wrong time
	SegmentationOff, SendStall atomic.Uint64
}

// Terms are what the connection managers have settled.
type Terms struct {
	PeerQP           uint32
	SendPSN, RecvPSN uint32 // the first in each direction
	MTU              int
	// The requester gives up after Retries+1 times AckTimeout without progress.
	Retries    uint8
	AckTimeout time.Duration
	RNRRetries uint8 // 7 is endless
	// JoinACKs lets an ACK end a segmented send, which saves a trip through the kernel.
	// It suits only a peer that takes UDP checksums, and soon resends if the ACK is lost.
	JoinACKs bool
	// Segments is how many packets of the full MTU one send of the Output holds.
	Segments int
}

// A state is how far a queue pair has come.
//
//	created -> ready -> failed
//	   +------------------^
type state uint8

const (
	created state = iota // it takes receive buffers
	ready
	failed // every request is flushed
)

// A QP is a queue pair. It is not safe for concurrent use.
type QP struct {
	host     Host
	counters *Counters
	terms    Terms
	state    state
	header   rocewire.Header // of the packet being sent; on the stack it would escape

	req  requester
	resp responder
}

// New returns a queue pair with the sizes of config.
func New(config verbs.QPConfig, host Host, counters *Counters) *QP {
	return &QP{
		host: host, counters: counters,
		req: requester{
			queue: make([]request, config.Sends), inline: make([]byte, config.Sends*config.Inline), inlineSize: config.Inline,
			window: newWindow(),
		},
		resp: responder{queue: make([]buffer, config.Recvs)},
	}
}

// Start lets packets flow, unless the queue pair has failed.
func (q *QP) Start(t Terms) {
	if q.state == created {
		q.terms, q.state, q.resp.expected = t, ready, t.RecvPSN
	}
}

// Started reports whether the queue pair takes requests to send.
func (q *QP) Started() bool { return q.state != created }

// Fail flushes every request, and all that are posted later. An acknowledgement
// that is owed still leaves with the next Transmit.
func (q *QP) Fail() {
	q.state = failed
	q.flushSends()
	q.flushRecvs()
}

// Receive takes a packet from the peer whose ICRC is right. congested says that a
// switch has marked it.
func (q *QP) Receive(now time.Duration, h *rocewire.Header, payload []byte, congested bool) {
	switch {
	case q.state == failed && q.resp.refusal != 0 && h.Opcode.IsRequest():
		q.resp.owed = q.resp.refusal // the peer has not heard why
	case q.state != ready:
		q.counters.Unexpected.Add(1)
	case h.Opcode.IsRequest():
		if congested {
			q.noteCongestion(now, h)
		}
		q.receiveRequest(now, h, payload)
	case h.Opcode == rocewire.Acknowledge && len(payload) == 0:
		q.receiveAcknowledge(now, h)
	case h.Opcode == rocewire.CNP:
		q.counters.CNPsReceived.Add(1)
		q.req.slowDown()
	default:
		q.counters.Unexpected.Add(1)
	}
}

// Transmit does what is due at now, and sends all that can be sent.
func (q *QP) Transmit(now time.Duration, out Output) {
	if q.state == ready {
		q.checkResendTimer(now)
		q.checkNAKTimer(now)
	}
	// Requests go first, since a program waits for them.
	sentBefore := q.req.sent
	q.req.stalledUntil = 0
	requests := q.addRequests(now, out)
	answer := q.resp.owed
	answers := q.addAnswers(out)
	if requests+answers == 0 {
		return
	}
	if unsent := out.Flush(); unsent > 0 {
		q.counters.SendStall.Add(1)
		q.resp.owed = answer
		q.req.takeBack(max(0, unsent-answers), sentBefore)
		q.req.stalledUntil = now + stallTime
	}
}

// OwesOnlyACK reports whether Transmit would send an ACK and no more. That can
// wait a moment, to leave with the program's answer.
func (q *QP) OwesOnlyACK() bool {
	return q.resp.owed == ack && !q.resp.owesCNP && q.req.next == q.req.end
}

// Deadline returns when Transmit must next be called, or 0 if there is no such time.
func (q *QP) Deadline() (deadline time.Duration) {
	if q.state != ready {
		return 0
	}
	for _, t := range [...]time.Duration{q.req.resendAt, q.req.pausedUntil, q.req.stalledUntil, q.resp.repeatAt} {
		if t != 0 && (deadline == 0 || t < deadline) {
			deadline = t
		}
	}
	return deadline
}

// newHeader starts the header of a packet. MigReq is set, as adapters set it.
func (q *QP) newHeader(op rocewire.Opcode, psn uint32) *rocewire.Header {
	h := &q.header
	*h = rocewire.Header{}
	h.Opcode, h.Migrated, h.PKey, h.DestQP, h.PSN = op, true, rocewire.DefaultPKey, q.terms.PeerQP, psn&rocewire.Mask24
	return h
}
