package transport

import (
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"github.com/lnetgo/lnetgo/transport/internal/portal"
	"github.com/lnetgo/lnetgo/wire"
)

// Event reports what happened to an attached Buffer. It is valid only until its
// handler returns.
type Event struct {
	Kind EventKind
	// Buffer and Tag say which buffer it is.
	Buffer BufferID
	Tag    any

	// Initiator is the sending node, by its primary NID, and Source the NID that
	// it used. Sender is the last hop, and Target the NID that was addressed.
	Initiator, Source, Sender, Target wire.ProcessID
	// SenderAddr is the address at the other end of the last hop's connection, or zero if
	// there is none. It need not be that of Sender, which is only what that host claims.
	SenderAddr netip.Addr

	Portal uint32
	// RemoteOffset is the offset that the initiator gave, even if the buffer does not use it.
	RemoteOffset uint32
	MatchBits    uint64
	HdrData      uint64
	// Requested is the length that the initiator gave, and Length the bytes moved,
	// at Offset in the buffer.
	Requested, Length, Offset int
	// Data is those bytes, unless the buffer has Segments.
	Data []byte

	// Err is set if the transfer broke off; Data then holds anything. It matches
	// ErrIncomplete and, where they are the cause, ErrCanceled, ErrClosed or ErrTimeout.
	Err error
	// Unlinked marks the buffer's last event. Its memory is the caller's again.
	Unlinked bool
}

// Back returns a Request that goes to the message's sender by the way that the
// message came: the same two NIDs and, if it can, the same router. That is the only
// way to a client that does not listen. A node with PID 12345 sends it without waiting
// for the sender's discovery. The caller fills in the rest.
func (e *Event) Back() Request {
	return Request{Target: e.Source, Source: e.Target.NID, OnlyTarget: true, Via: e.Sender.NID, isAnswer: true}
}

// EventKind has the kernel's values. Its SEND, ACK and REPLY events are Op.Done.
type EventKind uint8

// The kinds of event.
const (
	EventGet    EventKind = 1 // the REPLY has left
	EventPut    EventKind = 2 // the payload is stored; the ACK leaves after the handler returns
	EventUnlink EventKind = 6 // Unlink or Close found the buffer idle
)

func (k EventKind) String() string {
	switch k {
	case EventGet:
		return "GET"
	case EventPut:
		return "PUT"
	case EventUnlink:
		return "UNLINK"
	}
	return fmt.Sprintf("event %d", uint8(k))
}

// conclude ends the transfer of a message that is bound to a buffer: its payload is
// stored, or its REPLY has left, or err says why not.
func (s *section) conclude(r *rxMessage, err error) {
	r.err, r.message = err, nil
	switch s.node.portals.Finish(&r.match) {
	case portal.Delivering:
		s.later(action{deliverEvent, r})
	case portal.Outside:
		s.retire(r)
	}
}

// retire acknowledges a PUT whose handler has returned, and frees its record.
func (s *section) retire(r *rxMessage) {
	if r.use == forBuffer && r.header.Type == wire.Put && r.err == nil && !r.match.NoAck {
		s.acknowledge(r, r.match.Length)
	}
	s.release(r)
}

// deliver runs the handler for r. A goroutine that has a connection to read leaves the
// events that have queued up meanwhile to a new one, which calls deliver with more set.
func (n *Node) deliver(r *rxMessage, more **rxMessage) {
	returned := false
	defer func() { // t.Fatal in a handler ends the goroutine
		s := r.shard.lock()
		next, resumed := n.portals.Delivered(&r.match)
		r.event.Tag, r.event.Data = nil, nil
		s.retire(r)
		for i := 0; i < len(resumed) && resumed[i] != nil; i++ {
			s.later(action{resumeMessage, resumed[i].Owner})
		}
		switch {
		case next == nil:
		case more != nil && returned:
			*more = next.Owner.(*rxMessage)
		default:
			n.deliverElsewhere(next.Owner.(*rxMessage))
		}
		s.unlock()
	}()
	b := r.match.Buffer
	if r.match.Last {
		b.Returned.Store(true)
	}
	b.Handler.(func(*Event))(r.describe(n))
	returned = true
}

func (r *rxMessage) describe(n *Node) *Event {
	if r.event == nil {
		r.shard.mu.Lock()
		r.event = r.shard.supplies.events.New()
		r.shard.mu.Unlock()
	}
	e, h, b := &r.event.Event, &r.header, r.match.Buffer
	if r.use == forUnlink {
		*e = Event{Kind: EventUnlink}
	} else {
		// Each large field has a statement of its own, or it would be copied by way of the stack.
		e.Source.NID = h.Src
		e.Target.NID = h.Dst
		e.Sender = r.from
		if r.origin.Known() {
			e.Initiator.NID = r.origin.Primary()
		} else {
			e.Initiator.NID = h.Src
		}
		e.Initiator.PID, e.Source.PID, e.Target.PID = h.SrcPID, h.SrcPID, h.DstPID
		e.Kind, e.Portal, e.MatchBits, e.HdrData, e.Requested = EventPut, h.Portal, h.MatchBits, h.HdrData, int(h.PayloadLength)
		if h.Type == wire.Get {
			e.Kind, e.Requested = EventGet, int(h.Length)
		}
		e.SenderAddr, e.Offset, e.Length, e.Err = r.senderAddr, r.match.Offset, r.match.Length, r.err
		if e.RemoteOffset = h.Offset; b.Contiguous {
			e.Data = slices.Clip(b.First[e.Offset:][:e.Length])
		}
	}
	e.Buffer, e.Tag, e.Unlinked = BufferID{n, b.ID}, b.Tag, r.match.Last
	return e
}

// handover passes events to new goroutines. A go statement with an argument would allocate.
type handover struct {
	mu     sync.Mutex
	events []*rxMessage
	run    func()
}

func (n *Node) deliverElsewhere(r *rxMessage) {
	h := &n.handover
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.events = append(h.events, r); h.run == nil {
		h.run = n.deliverQueued
	}
	n.background.Add(1)
	go h.run()
}

func (n *Node) deliverQueued() {
	defer n.background.Done()
	h := &n.handover
	h.mu.Lock()
	r := h.events[len(h.events)-1]
	h.events = h.events[:len(h.events)-1]
	h.mu.Unlock()
	n.callBack(action{deliverEvents, r})
}
