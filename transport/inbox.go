package transport

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/lnetgo/lnetgo/wire"
)

// InboxConfig says which PUTs an Inbox takes.
type InboxConfig struct {
	// Portal is from 1 to 63.
	Portal uint32
	// The inbox takes the PUTs whose match bits equal MatchBits in the bits of Mask.
	// Without a Mask it takes them all.
	MatchBits, Mask uint64
	// MaxSize bounds a message [wire.MTU]. A longer one is dropped.
	MaxSize int
	// Backlog is about how many bytes may wait for Receive [16 MiB]. Beyond it, senders
	// wait as they do on any lazy portal: for Limits.LazyTimeout at most.
	Backlog int
}

// An Inbox hands over the PUTs of a portal as whole messages, each in memory of its own.
// Its methods are safe for concurrent use.
type Inbox struct {
	node   *Node
	config InboxConfig
	ready  chan struct{} // has a token while a receiver would not have to wait

	mu     sync.Mutex
	queue  []*Event
	bytes  int
	posted []BufferID
	spare  [][]byte
	closed bool
}

const (
	// inboxBuffers are attached at a time, so that a stalled transfer holds up nobody else.
	inboxBuffers = 2
	// inboxThreshold is how many messages a buffer takes. Empty ones would never fill it.
	inboxThreshold = 1024
	// eventCost is what a waiting message takes beyond its data.
	eventCost = 256
)

// OpenInbox starts to take a portal's PUTs. A portal has one inbox at most, and is lazy
// until that is closed. A PUT is acknowledged once it waits for Receive.
func (n *Node) OpenInbox(c InboxConfig) (*Inbox, error) {
	c.MaxSize, c.Backlog = cmp.Or(c.MaxSize, wire.MTU), cmp.Or(c.Backlog, 16<<20)
	switch err := checkPortal(c.Portal); {
	case err != nil:
		return nil, err
	case c.MaxSize < 0 || c.MaxSize > wire.MTU || c.Backlog < 0:
		return nil, invalid("MaxSize is not from 0 to %d, or Backlog is negative", wire.MTU)
	case c.MatchBits&^c.Mask != 0:
		return nil, invalid("the match bits %#x lie outside the mask %#x", c.MatchBits, c.Mask)
	}
	in := &Inbox{node: n, config: c, ready: make(chan struct{}, 1)}
	if _, taken := n.inboxes.LoadOrStore(c.Portal, in); taken {
		return nil, invalid("portal %d has an inbox already", c.Portal)
	}
	if err := n.SetLazyFor(c.Portal, c.MatchBits, ^c.Mask); err != nil {
		n.inboxes.Delete(c.Portal)
		return nil, err
	}
	in.mu.Lock()
	defer in.unlock()
	return in, nil
}

func (in *Inbox) unlock() {
	in.update()
	in.mu.Unlock()
}

// update attaches buffers if there is room, and wakes a receiver if there is news.
func (in *Inbox) update() {
	c := &in.config
	for !in.closed && len(in.posted) < inboxBuffers && in.bytes < c.Backlog {
		var memory []byte
		if last := len(in.spare) - 1; last >= 0 {
			memory, in.spare = in.spare[last], in.spare[:last]
		} else {
			memory = make([]byte, max(2*c.MaxSize, 64<<10))
		}
		id, err := in.node.Attach(Buffer{
			Portal: c.Portal, MatchBits: c.MatchBits, IgnoreBits: ^c.Mask, Options: OpPut,
			Data: memory, MaxSize: c.MaxSize, Threshold: inboxThreshold, Handler: in.take, Tag: memory,
		})
		if in.closed = err != nil; !in.closed { // it fails only if the node has closed
			in.posted = append(in.posted, id)
		}
	}
	if len(in.queue) > 0 || in.ended() {
		select {
		case in.ready <- struct{}{}:
		default:
		}
	}
}

func (in *Inbox) take(e *Event) {
	var m *Event
	if e.Kind == EventPut && e.Err == nil {
		m = new(*e)
		m.Data, m.Offset, m.Buffer, m.Tag, m.Unlinked = slices.Clone(e.Data), 0, BufferID{}, nil, false
	}
	in.mu.Lock()
	defer in.unlock()
	if m != nil {
		in.queue, in.bytes = append(in.queue, m), in.bytes+m.Length+eventCost
	}
	if e.Unlinked {
		in.posted = slices.DeleteFunc(in.posted, func(id BufferID) bool { return id == e.Buffer })
		in.spare = append(in.spare, e.Tag.([]byte))
	}
}

// Receive waits for the next message. The event and its Data are the caller's to keep,
// and its Back method gives the way to answer. When the inbox or the node has closed and
// the messages that had come have been received, it returns ErrClosed.
func (in *Inbox) Receive(ctx context.Context) (*Event, error) {
	if in.node.insideCallback() {
		return nil, errWouldBlock
	}
	for ctx.Err() == nil {
		if m, closed := in.next(); m != nil {
			return m, nil
		} else if closed {
			return nil, ErrClosed
		}
		select {
		case <-in.ready:
		case <-ctx.Done():
		}
	}
	in.mu.Lock()
	defer in.unlock() // this call may have taken the token that another needs
	return nil, fmt.Errorf("receiving on portal %d: %w", in.config.Portal, contextCause(ctx))
}

func (in *Inbox) next() (m *Event, closed bool) {
	in.mu.Lock()
	defer in.unlock()
	if len(in.queue) > 0 {
		m, in.queue[0], in.queue = in.queue[0], nil, in.queue[1:]
		in.bytes -= m.Length + eventCost
	}
	return m, in.ended()
}

func (in *Inbox) ended() bool { return in.closed && len(in.posted) == 0 }

// Close stops taking messages, and frees the portal.
func (in *Inbox) Close() {
	in.mu.Lock()
	defer in.unlock()
	if in.closed {
		return
	}
	in.closed = true
	// Either call fails only if its work is done already.
	_ = in.node.SetLazy(in.config.Portal, false)
	for _, id := range in.posted {
		_ = in.node.Unlink(id)
	}
	in.node.inboxes.Delete(in.config.Portal)
}
