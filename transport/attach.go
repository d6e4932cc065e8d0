package transport

import (
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport/internal/list"
	"github.com/lnetgo/lnetgo/transport/internal/portal"
	"github.com/lnetgo/lnetgo/transport/internal/slots"
	"github.com/lnetgo/lnetgo/wire"
)

// Buffer is memory offered to peers: kernel LNet's match entry and memory
// descriptor in one. A message takes the first buffer that fits it; those with
// IgnoreBits are tried before those without.
type Buffer struct {
	// Portal is from 1 to 63.
	Portal uint32
	// A message fits if its bits equal MatchBits outside IgnoreBits.
	MatchBits, IgnoreBits uint64
	// From limits the senders. Any NID of a peer stands for all of them. A zero or
	// wildcard NID or PID allows any.
	From wire.ProcessID
	// Before puts the buffer ahead of the others.
	Before bool

	// Data is the memory, and Segments the same in pieces; set one of the two. It
	// is the node's until the event that has Unlinked set.
	Data     []byte
	Segments [][]byte
	// Options must include OpPut or OpGet.
	Options Options
	// Threshold is how many messages the buffer takes. Zero or -1 is unlimited.
	Threshold int
	// MaxSize, if not zero, bounds each message. The buffer is exhausted once less
	// than that is left.
	MaxSize int

	// Handler gets the events, and may be nil. See Callbacks in the overview.
	Handler func(*Event)
	// Tag is passed on in each event.
	Tag any
}

// Options are a Buffer's switches. All but Retain have the kernel's values.
type Options uint32

// The options.
const (
	OpPut        Options = 0x1     // accept PUTs
	OpGet        Options = 0x2     // accept GETs
	ManageRemote Options = 0x4     // use the initiator's offset, not a running one
	Truncate     Options = 0x10    // cut a message that is too long, in place of dropping it
	AckDisable   Options = 0x20    // never acknowledge
	Retain       Options = 1 << 16 // stay attached when exhausted

	knownOptions = OpPut | OpGet | ManageRemote | Truncate | AckDisable | Retain
)

// BufferID names an attached Buffer. It is never reused.
type BufferID struct {
	node *Node
	id   uint64
}

type passive struct {
	portals     [wire.MaxPortals]*portalState
	attachments slots.Table[attachment]
}

type portalState struct {
	entries portal.Portal[attachment]
	lazy    bool
	held    list.List[receipt]
}

// An attachment is a Buffer in use. It lives until its last event is delivered.
type attachment struct {
	id          uint64
	entry       portal.Entry[attachment]
	portal      *portalState
	data        lnd.Buffer
	contiguous  bool
	handler     func(*Event)
	tag         any
	ackDisabled bool
	retain      bool

	detached   bool // it matches no more
	transfers  int
	delivering bool
	events     list.List[receipt]
	returned   atomic.Bool // its last event has reached the handler, which may free the memory
}

// Attach offers a buffer to peers. Unless it has Retain, it unlinks itself once
// it is exhausted and its transfers have ended.
func (n *Node) Attach(b Buffer) (BufferID, error) {
	data := bufferOf(b.Data, b.Segments)
	if err := b.check(data.Len()); err != nil {
		return BufferID{}, err
	}
	n.mu.Lock()
	defer n.unlockAside()
	if n.phase != running {
		return BufferID{}, ErrClosed
	}
	if n.passive.attachments.Len() >= maxCount {
		return BufferID{}, fmt.Errorf("%d buffers are attached: %w", maxCount, lnd.ErrLimit)
	}
	a, id := n.passive.attachments.New(&n.serial)
	a.id, a.portal, a.data, a.contiguous = id, n.portal(b.Portal), data, len(b.Segments) == 0
	a.handler, a.tag = b.Handler, b.Tag
	a.ackDisabled, a.retain = b.Options&AckDisable != 0, b.Options&Retain != 0

	e := &a.entry
	e.Owner, e.MatchBits, e.IgnoreBits = a, b.MatchBits, b.IgnoreBits
	e.Put, e.Get = b.Options&OpPut != 0, b.Options&OpGet != 0
	e.ManageRemote, e.Truncate = b.Options&ManageRemote != 0, b.Options&Truncate != 0
	e.Length, e.MaxSize, e.Threshold = data.Len(), b.MaxSize, b.Threshold
	if b.Threshold == 0 {
		e.Threshold = -1
	}
	if !b.From.NID.IsAny() {
		e.From.NID = b.From.NID
	}
	if b.From.PID != wire.AnyPID {
		e.From.PID = b.From.PID
	}
	a.portal.entries.Add(e, b.Before)
	n.rematch(a)
	return BufferID{n, id}, nil
}

func (b *Buffer) check(length int) error {
	switch {
	case b.Options&^knownOptions != 0:
		return invalid("unknown options %#x", uint32(b.Options&^knownOptions))
	case b.Options&(OpPut|OpGet) == 0:
		return invalid("a buffer needs OpPut or OpGet")
	case len(b.Data) > 0 && len(b.Segments) > 0:
		return invalid("both Data and Segments are set")
	case b.Threshold < -1:
		return invalid("the threshold is %d", b.Threshold)
	case b.MaxSize < 0 || b.MaxSize > length:
		return invalid("MaxSize %d does not fit a buffer of %d bytes", b.MaxSize, length)
	}
	return checkPortal(b.Portal)
}

func checkPortal(index uint32) error {
	if index == wire.PingPortal || index >= wire.MaxPortals {
		return invalid("portal %d is not from 1 to %d", index, wire.MaxPortals-1)
	}
	return nil
}

func (n *Node) portal(index uint32) *portalState {
	if n.passive.portals[index] == nil {
		n.passive.portals[index] = new(portalState)
	}
	return n.passive.portals[index]
}

// Unlink withdraws a buffer, and cuts its transfers short. Its memory returns with
// the event that has Unlinked set: that of its last transfer, or an EventUnlink.
// For a buffer that is already unlinked, or on its way there, it returns ErrNotFound.
func (n *Node) Unlink(id BufferID) error {
	n.mu.Lock()
	defer n.unlockAside()
	a := n.passive.attachments.Find(id.id)
	if a == nil || id.node != n || a.detached && a.transfers == 0 {
		return ErrNotFound
	}
	n.unlink(a)
	if a.transfers > 0 {
		n.cutTransfers(a)
	}
	return nil
}

func (n *Node) unlink(a *attachment) {
	a.detach()
	if a.transfers == 0 {
		r, id := n.receipts.New(&n.serial)
		r.id, r.attachment, r.event.Kind = id, a, EventUnlink
		n.post(r)
	}
}

func (a *attachment) detach() {
	if !a.detached {
		a.detached = true
		a.portal.entries.Remove(&a.entry)
	}
}

func (n *Node) cutTransfers(a *attachment) {
	for r := range n.receipts.All() {
		if r.attachment == a && r.event.Kind == EventPut {
			n.abort(r.rail, r.event.Sender, r.id)
		}
	}
	for m := range n.messages.All() {
		if m.source != nil && m.source.attachment == a {
			n.interrupt(m, ErrCanceled)
		}
	}
}

// bind gives r the part of a buffer that its message matched.
func (n *Node) bind(r *receipt, match portal.Match[attachment]) {
	a := match.Entry.Owner
	r.attachment, r.dst = a, a.data.Slice(match.Offset, match.Length)
	r.event.Offset, r.event.Length = match.Offset, match.Length
	if a.contiguous {
		r.event.Data = slices.Clip(r.dst.First())
	}
	a.transfers++
	if a.entry.Exhausted() && !a.retain {
		a.detach()
	}
}
