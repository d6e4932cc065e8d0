package xfer

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/transport"
)

const (
	mailSlots = 64
	// maxUnsent bounds the control messages that wait on connections that are stuck.
	maxUnsent = 256
	// mailTimeout is long because giving up on a message can cost its connection.
	mailTimeout = time.Minute
)

// A mailbox is a node's control portal. It may drop any message.
type mailbox struct {
	node *transport.Node
	// deliver and failed run as the node's callbacks. back leads to m's sender.
	deliver func(m message, back transport.Request)
	failed  func(error)
	unsent  atomic.Int32

	mu     sync.Mutex
	closed bool
	left   *uint64 // the session of the sender that left last
	ids    [mailSlots]transport.BufferID
	slots  [mailSlots][maxMessageSize]byte
}

func (b *mailbox) open() error {
	for slot := range mailSlots {
		if err := b.attach(slot); err != nil {
			b.close()
			return err
		}
	}
	return nil
}

func (b *mailbox) attach(slot int) (err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.closed {
		b.ids[slot], err = b.node.Attach(transport.Buffer{
			Portal: controlPortal, MatchBits: controlBits, Data: b.slots[slot][:],
			Options: transport.OpPut | transport.Truncate, Threshold: 1, Handler: b.arrived, Tag: slot,
		})
	}
	return err
}

func (b *mailbox) arrived(e *transport.Event) {
	m, err := decode(e.Data)
	_ = b.attach(e.Tag.(int)) // it fails only once the node is closed
	if err != nil || e.Err != nil {
		return
	}
	if m.version == version && m.kind == kindLeave {
		b.mu.Lock()
		b.left = new(m.session)
		b.mu.Unlock()
	}
	b.deliver(m, e.Back())
}

func (b *mailbox) close() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.closed = true
	for _, id := range b.ids {
		_ = b.node.Unlink(id) // it may just have taken a message
	}
}

// post sends m, and waits for nothing. It sends nothing after the ACK of a leave, since
// the sender then exits, and a kernel router logs an error for what it cannot deliver.
func (b *mailbox) post(to transport.Request, m message) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.left != nil && *b.left == m.session {
		return
	}
	done := func(err error) {
		if b.unsent.Add(-1); err != nil && b.failed != nil {
			b.failed(err)
		}
	}
	if b.unsent.Add(1) > maxUnsent {
		done(nil)
		return
	}
	op := &transport.Op{Request: envelope(to, m), Done: func(op *transport.Op) { done(op.Err) }}
	if err := b.node.StartPut(op); err != nil {
		done(err)
	}
}

func envelope(to transport.Request, m message) transport.Request {
	to.Portal, to.MatchBits, to.Data = controlPortal, controlBits, m.encode()
	to.Repeatable, to.Timeout = true, mailTimeout
	return to
}

// refuse answers a sender's message. It ignores any other, so that two nodes
// cannot refuse each other for ever.
func (b *mailbox) refuse(m message, back transport.Request, why string) {
	if m.kind == kindOffer || m.version == version && (m.kind == kindPoll || m.kind == kindEnd) {
		b.post(back, message{kind: kindRefuse, session: m.session, text: why})
	}
}

// offer passes v on unless the channel is full.
func offer[T any](c chan<- T, v T) {
	select {
	case c <- v:
	default:
	}
}

// Decline makes node refuse every transfer with that reason, until it closes.
// Otherwise a sender learns that nobody receives only by waiting.
func Decline(node *transport.Node, why string) error {
	b := &mailbox{node: node}
	b.deliver = func(m message, back transport.Request) { b.refuse(m, back, why) }
	return b.open()
}
