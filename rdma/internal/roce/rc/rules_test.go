package rc

import (
	"slices"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/rocewire"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

const start = time.Second

func (e *end) wantAnswer(now time.Duration, syndrome uint8, n int) {
	e.t.Helper()
	if out := e.transmit(now); len(out) != 1 || out[0].Opcode != rocewire.Acknowledge || out[0].Syndrome != syndrome || out[0].PSN != psn(n) {
		e.t.Fatalf("sent %+v, want the syndrome %#x for %#x", out, syndrome, psn(n))
	}
}

func (e *end) wantPackets(now time.Duration, first, count int) {
	e.t.Helper()
	if out := e.transmit(now); len(out) != count || count > 0 && (out[0].PSN != psn(first) || !out[count-1].AckReq) {
		e.t.Fatalf("sent %d packets, want %d from %#x: %+v", len(out), count, psn(first), out[:min(len(out), 1)])
	}
}

func TestResponderRefuses(t *testing.T) {
	const invalid, access, size = rocewire.SyndromeInvalidRequest, rocewire.SyndromeAccess, 1 << 16
	for name, test := range map[string]struct {
		packet   sentPacket
		syndrome uint8
	}{
		"a middle with no first":   {requestPacket(rocewire.SendMiddle, 0, testMTU), invalid},
		"a last with no first":     {requestPacket(rocewire.WriteLast, 0, 4), invalid},
		"a short first":            {requestPacket(rocewire.SendFirst, 0, 4), invalid},
		"more than the MTU":        {writePacket(rocewire.WriteOnly, testMTU+4, testBase, testKey, testMTU+4), invalid},
		"more than the buffer":     {requestPacket(rocewire.SendOnly, 0, 9), invalid},
		"a READ":                   {requestPacket(0x0c, 0, 16), invalid},
		"more than the length":     {writePacket(rocewire.WriteOnly, 8, testBase, testKey, 4), invalid},
		"a first that is all":      {writePacket(rocewire.WriteFirst, testMTU, testBase, testKey, testMTU), invalid},
		"a wrong key":              {writePacket(rocewire.WriteOnly, 4, testBase, testKey+1, 4), access},
		"a range that ends beyond": {writePacket(rocewire.WriteFirst, testMTU, testBase, testKey, size+1), access},
	} {
		t.Run(name, func(t *testing.T) {
			e := newEnd(t, testTerms())
			e.PostRecv(&verbs.Recv{Data: make([]byte, 8)}, verbs.Success)
			for range 2 { // the NAK can be lost
				e.take(start, test.packet)
				e.wantAnswer(start, test.syndrome, 0)
			}
			if counted := e.counters.BadKeys.Load() + e.counters.BadRequests.Load(); e.stored != 0 || counted != 1 || len(e.done) != 1 || e.done[0].Status == verbs.Success {
				t.Errorf("stored %d bytes, counted %d, and completed %+v", e.stored, counted, e.done)
			}
		})
	}
}

func TestResponderSequence(t *testing.T) {
	e := newEnd(t, testTerms())
	probe := func(n int) sentPacket { return requestPacket(rocewire.WriteOnly, n, 0) } // it needs no key
	e.take(start, probe(0), probe(1))
	e.wantAnswer(start, ack, 1)
	e.take(start, probe(0))
	e.wantAnswer(start, ack, 1)

	e.take(start, probe(4))
	e.wantAnswer(start, rocewire.SyndromeSequence, 2)
	e.take(start, probe(5), probe(6))
	e.wantPackets(start, 0, 0)
	e.take(start, probe(3)) // the resend has lost its first packet too
	e.wantAnswer(start, rocewire.SyndromeSequence, 2)
	e.wantAnswer(e.Deadline(), rocewire.SyndromeSequence, 2)
	if e.Deadline() != 0 {
		t.Error("the NAK is repeated more than twice")
	}

	e.take(start, requestPacket(rocewire.SendOnly, 2, 4), probe(3))
	e.wantAnswer(start, rnr, 2)
}

func TestACKsStopJoiningIfTheyAreLost(t *testing.T) {
	terms := testTerms()
	terms.JoinACKs = true
	e := newEnd(t, terms)
	for n := range maxStrikes + 1 {
		request := requestPacket(rocewire.WriteOnly, n, 0)
		e.take(start, request)
		e.postWrite(1)
		if out := e.transmit(start); len(out) != 2 || out[1].joined != (n < maxStrikes) {
			t.Fatalf("after %d losses: %+v", n, out)
		}
		e.take(start, answer(ack, n), request)
		e.wantAnswer(start, ack, n)
	}
}

func TestRequesterFails(t *testing.T) {
	for syndrome, want := range map[uint8]verbs.Status{
		rocewire.SyndromeInvalidRequest: verbs.RemoteInvalidRequest, rocewire.SyndromeAccess: verbs.RemoteAccess,
		rocewire.SyndromeOperation: verbs.RemoteOperation, 0x64: verbs.BadResponse, rocewire.SyndromeRNR: verbs.ReceiverNotReady,
	} {
		terms := testTerms()
		terms.RNRRetries = 0
		e := newEnd(t, terms)
		for range 3 {
			e.postWrite(1)
		}
		e.wantPackets(start, 0, 3)
		e.take(start, answer(0, 3), answer(syndrome, 1)) // the first answers nothing that was sent
		if !slices.Equal(e.done, []verbs.Completion{{}, {Status: want}, {Status: verbs.Flushed}}) {
			t.Errorf("after the syndrome %#x: %+v", syndrome, e.done)
		}
	}
}

func TestWindow(t *testing.T) {
	cnp := sentPacket{Header: rocewire.Header{Opcode: rocewire.CNP}}
	e, n := newEnd(t, testTerms()), 0
	e.postWrite(2000 * testMTU)
	round := func(window int, signals ...sentPacket) {
		t.Helper()
		e.wantPackets(start, n, window)
		n += window
		e.take(start, append(signals, answer(0, n-1))...) // no credits is an ACK too
	}
	round(32)
	round(64)
	round(128)
	round(128, cnp, cnp)
	round(64)
	e.wantPackets(start, n, 65)
	e.take(start, answer(rocewire.SyndromeSequence, n))
	e.wantPackets(start, n, 32)

	// The round trip has been measured as nothing, so the least timeout applies.
	if wait := e.Deadline() - start; wait > minResendTime+time.Microsecond {
		t.Fatalf("the resend is due after %v", wait)
	}
	e.wantPackets(e.Deadline(), n, 1)
	e.take(start, answer(ack, n))
	e.wantPackets(start, n+1, 16)
}

func TestWideWindowEndsWithAWholeSend(t *testing.T) {
	terms := testTerms()
	terms.Segments = 15
	e := newEnd(t, terms)
	e.postWrite(300 * testMTU)
	e.postWrite(100 * testMTU)
	e.wantPackets(start, 0, 32) // This window is too narrow to spare any packet.
	for _, step := range []struct{ acked, first, count int }{
		{32, 32, 60}, {92, 92, 120}, {98, 0, 0}, {99, 212, 15},
		{173, 227, 74}, // The second write begins at 300.
		{188, 301, 1}, {189, 302, 15}, {272, 317, 83},
	} {
		e.take(start, answer(ack, step.acked-1))
		e.wantPackets(start, step.first, step.count)
	}
}

// Without such ACKs, a long stall in this host's queue would end in a timeout.
func TestACKsAreAskedForWhileSendsAreCutShort(t *testing.T) {
	e := newEnd(t, testTerms())
	e.room = 3
	e.postWrite(initialWindow * testMTU)
	var out []sentPacket
	for range 3 {
		out = append(out, e.transmit(start)...)
	}
	if first := slices.IndexFunc(out, func(p sentPacket) bool { return p.AckReq }); first != initialWindow/4-1 {
		t.Errorf("of %d packets, number %d is the first to ask for an ACK", len(out), first)
	}
}

func TestSlowPeerCostsOnePacket(t *testing.T) {
	e := newEnd(t, testTerms())
	e.postWrite(20 * testMTU)
	e.wantPackets(start, 0, 20)
	e.wantPackets(e.Deadline(), 0, 1)
	e.take(2*start, answer(ack, 7))
	e.wantPackets(2*start, 0, 0)
}

func TestOurOwnPauseSpendsOneTimeout(t *testing.T) {
	e := newEnd(t, testTerms())
	e.postWrite(1)
	e.wantPackets(start, 0, 1)
	e.wantPackets(time.Hour, 0, 1)
}

func TestRNRWait(t *testing.T) {
	for code, want := range map[uint8]time.Duration{0: 655360, 1: 10, 2: 20, 3: 30, 4: 40, 5: 60, 12: 640, 31: 491520} {
		e := newEnd(t, testTerms())
		e.postWrite(1)
		e.wantPackets(start, 0, 1)
		e.take(start, answer(rocewire.SyndromeRNR|code, 0))
		e.wantPackets(start+want*time.Microsecond-1, 0, 0)
		e.wantPackets(start+want*time.Microsecond, 0, 1)
	}
}

func TestCNPs(t *testing.T) {
	e := newEnd(t, testTerms())
	for n, step := range []struct {
		after         time.Duration
		adapter, want bool
	}{{0, false, false}, {0, true, true}, {cnpInterval - 1, true, false}, {cnpInterval, true, true}} {
		p := requestPacket(rocewire.WriteOnly, n, 0)
		p.Migrated = step.adapter
		e.Receive(start+step.after, &p.Header, nil, true)
		got := slices.ContainsFunc(e.transmit(start+step.after), func(p sentPacket) bool {
			return p.Opcode == rocewire.CNP && p.Congestion == rocewire.BECN && p.PSN == 0 && len(p.payload) == rocewire.CNPSize
		})
		if got != step.want {
			t.Errorf("step %d: a CNP was sent: %v", n, got)
		}
	}
}
