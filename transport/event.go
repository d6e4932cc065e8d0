package transport

import (
	"fmt"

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

	Portal    uint32
	MatchBits uint64
	HdrData   uint64
	// Requested is the length that the initiator gave, and Length the bytes moved,
	// at Offset in the buffer.
	Requested, Length, Offset int
	// Data is those bytes, unless the buffer has Segments.
	Data []byte

	// Err is set if the transfer broke off; Data then holds anything.
	Err error
	// Unlinked marks the buffer's last event. Its memory is the caller's again.
	Unlinked bool
}

// Back returns a Request that goes to the message's sender by the way that the
// message came: the same two NIDs and, if it can, the same router. That is the only
// way to a client that does not listen. The caller fills in the rest.
func (e *Event) Back() Request {
	return Request{Target: e.Source, Source: e.Target.NID, OnlyTarget: true, Via: e.Sender.NID}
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

// post queues the event of r behind its attachment's others.
func (n *Node) post(r *receipt) {
	a := r.attachment
	r.event.Buffer, r.event.Tag = BufferID{n, a.id}, a.tag
	r.event.Unlinked = a.detached && a.transfers == 0
	switch {
	case a.handler == nil:
		n.delivered(r)
	case a.delivering:
		a.events.PushBack(&r.link, r)
	default:
		a.delivering = true
		n.later(action{event: r})
	}
}

// deliver runs the handler for r, and for the events that queue up meanwhile.
func (n *Node) deliver(r *receipt) {
	for a := r.attachment; r != nil; {
		if r.event.Unlinked {
			a.returned.Store(true)
		}
		a.handler(&r.event)
		n.mu.Lock()
		next := a.events.Pop()
		a.delivering = next != nil
		n.delivered(r)
		n.unlock()
		r = next
	}
}

func (n *Node) delivered(r *receipt) {
	a := r.attachment
	if r.event.Kind == EventPut && r.event.Err == nil && !a.ackDisabled {
		n.acknowledge(r)
	}
	if a.detached && a.transfers == 0 && !a.delivering {
		n.passive.attachments.Free(a.id)
	}
	n.release(r)
}

// Change reports news of an interface, a peer or a route to Config.OnChange.
type Change struct {
	Kind ChangeKind
	// NID is the local NID, the peer's NID or the route's gateway.
	NID wire.NID
	// Local is the new preferred NI, or the local end of a silent path.
	Local wire.NID
	// Net is a route's remote network.
	Net wire.Net
}

// ChangeKind says what changed.
type ChangeKind string

// The kinds of change.
const (
	InterfaceAdded    ChangeKind = "interface added"
	InterfaceRemoved  ChangeKind = "interface removed"
	InterfaceUp       ChangeKind = "interface up"
	InterfaceDown     ChangeKind = "interface down"
	PeerChanged       ChangeKind = "peer changed" // discovery altered its NIDs; NID is the primary
	PeerInterfaceUp   ChangeKind = "peer interface up"
	PeerInterfaceDown ChangeKind = "peer interface down"
	PathSilent        ChangeKind = "path silent"
	PathRestored      ChangeKind = "path restored"
	PreferredMoved    ChangeKind = "preferred NI moved"
	RouteUp           ChangeKind = "route up"
	RouteDown         ChangeKind = "route down"
)

// notify reports changes one at a time, in order.
func (n *Node) notify(c Change) {
	if n.config.OnChange == nil && n.config.Logger == nil {
		return
	}
	n.changes = append(n.changes, c)
	if len(n.changes) == 1 {
		n.later(action{other: n.reportChanges})
	}
}

func (n *Node) reportChanges() {
	n.mu.Lock()
	defer n.mu.Unlock()
	for ; len(n.changes) > 0; n.changes = n.changes[1:] {
		c := n.changes[0]
		n.mu.Unlock()
		n.logChange(c)
		if n.config.OnChange != nil {
			n.config.OnChange(c)
		}
		n.mu.Lock()
	}
}

func (n *Node) logChange(c Change) {
	details := []any{"nid", c.NID}
	if c.Local.IsValid() {
		details = append(details, "local", c.Local)
	}
	if c.Net != 0 {
		details = append(details, "net", c.Net)
	}
	switch c.Kind {
	case InterfaceDown, PeerInterfaceDown, PathSilent, PreferredMoved, RouteDown:
		n.log.Warn(string(c.Kind), details...)
	default:
		n.log.Info(string(c.Kind), details...)
	}
}

// warn logs once the lock is released, since a log can be slow.
func (n *Node) warn(text string, details ...any) {
	if n.config.Logger != nil {
		n.later(action{backend: func() { n.log.Warn(text, details...) }})
	}
}
