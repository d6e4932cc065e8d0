package rc

import (
	"slices"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/rocewire"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

const (
	testKey  = 0x1234
	testBase = 0x10000
	recvID   = 1 << 63
	testMTU  = 256
	// testPSN is so near the wrap that every test crosses it.
	testPSN = rocewire.Mask24 - 2
)

type sentPacket struct {
	rocewire.Header
	payload []byte
	joined  bool
}

// An end is a queue pair with its Host and Output. It checks each packet that is
// sent against what an adapter demands, since Soft-RoCE would let much of it pass.
type end struct {
	*QP
	t      testing.TB
	memory []byte // the peer may write to it
	stored int    // bytes that the peer has written
	done   []verbs.Completion
	out    []sentPacket
	added  int  // since the last Flush
	room   int  // packets that each Flush sends, or 0 for any number
	inRun  bool // the last packet may be joined
}

func newEnd(t testing.TB, terms Terms) *end {
	e := &end{t: t, memory: make([]byte, 1<<16)}
	e.QP = New(verbs.QPConfig{Sends: 32, Recvs: 32, Inline: 64}, e, new(Counters))
	e.Start(terms)
	return e
}

func testTerms() Terms {
	return Terms{PeerQP: 7, SendPSN: testPSN, RecvPSN: testPSN, MTU: testMTU, Retries: 7, AckTimeout: 500 * time.Millisecond, RNRRetries: 7}
}

func (e *end) Complete(c verbs.Completion) { e.done = append(e.done, c) }

func (e *end) Write(to verbs.Remote, length uint32, data []byte) bool {
	at := to.Addr - testBase
	if len(data) > int(length) {
		e.t.Fatalf("%d bytes for a range of %d", len(data), length)
	}
	if to.Key != testKey || at > uint64(len(e.memory)) || uint64(length) > uint64(len(e.memory))-at {
		return false
	}
	e.stored += copy(e.memory[at:], data)
	return true
}

func (e *end) Add(h *rocewire.Header, payload []byte, alone bool) bool {
	op, mtu := h.Opcode, e.terms.MTU
	last := op == rocewire.SendLast || op == rocewire.SendOnly || op == rocewire.WriteLast || op == rocewire.WriteOnly
	switch {
	case h.Migrated == (op == rocewire.CNP):
		e.t.Fatalf("MigReq is wrong in %+v", h)
	case h.PKey != rocewire.DefaultPKey || h.DestQP != e.terms.PeerQP || h.PSN > rocewire.Mask24 || h.Version != 0:
		e.t.Fatalf("bad header %+v", h)
	case op.IsRequest() && (len(payload) > mtu || !last && len(payload) != mtu || last && !h.AckReq):
		e.t.Fatalf("%d bytes in %+v", len(payload), h)
	case op.IsRequest() && rocewire.Distance(h.PSN, e.terms.SendPSN+uint32(e.req.acked)) >= MaxWindow:
		e.t.Fatalf("%+v is outside the window", h)
	case op == rocewire.Acknowledge && h.Syndrome < rocewire.SyndromeRNR && h.Syndrome != rocewire.NoCredits:
		e.t.Fatalf("credits in %+v", h)
	case !op.IsRequest() && !alone && !e.terms.JoinACKs:
		e.t.Fatalf("%+v may be segmented", h)
	}
	joined := e.inRun && !alone
	e.out, e.inRun = append(e.out, sentPacket{*h, slices.Clone(payload), joined}), !alone
	e.added++
	return joined
}

func (e *end) Flush() (unsent int) {
	if e.room > 0 {
		unsent = max(0, e.added-e.room)
	}
	e.out, e.added, e.inRun = e.out[:len(e.out)-unsent], 0, false
	return unsent
}

// transmit returns the packets that leave at now.
func (e *end) transmit(now time.Duration) (out []sentPacket) {
	e.Transmit(now, e)
	if r := &e.req; r.acked > r.next || r.next > r.sent || r.sent > r.end {
		e.t.Fatalf("acked %d, next %d, sent %d, end %d", r.acked, r.next, r.sent, r.end)
	}
	if d := e.Deadline(); d != 0 && d <= now || d == 0 && e.state == ready && e.req.acked < e.req.end {
		e.t.Fatalf("at %v the deadline is %v, with packets %d to %d to go", now, d, e.req.acked, e.req.end)
	}
	out, e.out = e.out, nil
	return out
}

func (e *end) take(now time.Duration, packets ...sentPacket) {
	for _, p := range packets {
		e.Receive(now, &p.Header, p.payload, false)
	}
}

func (e *end) postWrite(size int) {
	e.PostSend(&verbs.Send{Op: verbs.OpWrite, Signal: true, Data: make([]byte, size), Remote: verbs.Remote{Addr: testBase, Key: testKey}}, verbs.Success)
}

func psn(n int) uint32 { return uint32(testPSN+n) & rocewire.Mask24 }

func answer(syndrome uint8, n int) sentPacket {
	return sentPacket{Header: rocewire.Header{Opcode: rocewire.Acknowledge, Syndrome: syndrome, PSN: psn(n)}}
}

func requestPacket(op rocewire.Opcode, n, size int) sentPacket {
	return sentPacket{Header: rocewire.Header{Opcode: op, PSN: psn(n), AckReq: true, Migrated: true}, payload: make([]byte, size)}
}

func writePacket(op rocewire.Opcode, size int, addr uint64, key, length uint32) sentPacket {
	p := requestPacket(op, 0, size)
	p.Addr, p.Key, p.Length = addr, key, length
	return p
}
