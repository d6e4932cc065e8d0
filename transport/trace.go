package transport

import (
	"time"

	"github.com/lnetgo/lnetgo/wire"
)

// A Trace tells how an operation went. The node fills it in, and it may be read once the
// operation has ended.
type Trace struct {
	// Out is the way of the last attempt, and Back that of the ACK or REPLY. Each is zero
	// if there was none.
	Out, Back Way
	// Sent is when the message last left, as the kernel's SEND event tells, and Answered
	// when its ACK or REPLY came. Each is zero if that did not happen. A direct GET over
	// RDMA learns both at once.
	Sent, Answered time.Time
}

// A Way is the path of one message.
type Way struct {
	// Local is the rail at this node, and Remote that at the peer.
	Local, Remote wire.NID
	// Router is the gateway next to this node, and is zero if the peer was reached directly.
	Router wire.NID
}

func wayOf(local, hop, remote wire.NID) Way {
	if hop == remote {
		hop = wire.NID{}
	}
	return Way{Local: local, Remote: remote, Router: hop}
}

// Way returns the path by which the message came.
func (e *Event) Way() Way { return wayOf(e.Target.NID, e.Sender.NID, e.Source.NID) }

func (m *message) traced() bool { return m.caller != nil && m.caller.Trace != nil }

// traceAnswer notes an answer that may have come by another way than the request went.
func (m *message) traceAnswer(a *arrival, h *wire.Header) {
	if m.traced() {
		m.caller.Trace.Back, m.caller.Trace.Answered = wayOf(a.rail.NID, a.from.NID, h.Src), time.Now()
	}
}

func (m *message) traceEnd() {
	t := m.caller.Trace
	if m.Tx.ID != 0 {
		t.Out = wayOf(m.Tx.Header.Src, m.Tx.Peer.NID, m.Tx.Header.Dst)
	}
	if m.wantAnswer && m.succeeded() && t.Answered.IsZero() {
		t.Back, t.Answered = t.Out, time.Now()
	}
	// An answer can overtake the news that its request has left.
	if !t.Answered.IsZero() && (t.Sent.IsZero() || t.Sent.After(t.Answered)) {
		t.Sent = t.Answered
	}
}
