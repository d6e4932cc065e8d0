package portal

import (
	"time"

	"github.com/lnetgo/lnetgo/internal/list"
	"github.com/lnetgo/lnetgo/internal/share"
	"github.com/lnetgo/lnetgo/wire"
)

// State is how far a Message has come.
//
//	Outside -> (Held <-> Copying) -> (Paused ->) Transferring -> (Queued ->) Delivering -> Outside
type State uint8

// The states.
const (
	Outside      State = iota
	Held               // it waits on a lazy portal
	Copying            // likewise, while its payload is read into memory of the caller's
	Paused             // it is bound, and its sender has too many events queued
	Transferring       // it is bound, and the caller moves its payload
	Queued             // its event waits for the handler
	Delivering         // the caller runs the handler
)

// Message is an incoming PUT or GET, or an unlink event. It can be used again once it is
// Outside. The caller sets the first fields, and may read the next once the message is bound to a buffer.
type Message struct {
	ID      uint64
	Owner   any
	Header  *wire.Header
	Sender  Sender
	Account *Account // of the address that it came from
	// Payload is a small PUT's, for Match to store at once. It is nil for any other message.
	Payload []byte

	Buffer         *Buffer
	Offset, Length int
	NoAck          bool // the buffer's
	// Last is set before delivery if this is the buffer's last event.
	Last bool

	state   State
	unlinks bool
	copied  bool // the caller has its payload
	link    list.Link[Message]
	list    *list.List[Message]
	turn    list.Link[Message] // in a backlog

	// The portal's lock guards these.
	waits  bool   // it is Held or Copying
	number uint64 // in the order of waiting
	since  time.Duration
}

// become is the one place where the state changes. It needs the lock of the list that
// the message leaves, and of the one that it joins.
func (m *Message) become(next State, into *list.List[Message]) {
	if m.state = next; m.list != into {
		m.move(into)
	}
}

func (m *Message) move(into *list.List[Message]) {
	if m.list != nil {
		m.list.Remove(&m.link)
	}
	if m.list = into; into != nil {
		into.PushBack(&m.link, m)
	}
}

// MaxQueuedEvents is how many events one address may have waiting for one buffer's
// handler. Further messages from it stay unread, which holds back their sender.
const MaxQueuedEvents = 128

// A backlog is what waits for a buffer's handler. Addresses are served in turn.
type backlog struct {
	events, paused share.Queue[*Account, Message]
	// copies are the PUTs that waited on a lazy portal and are being stored from the
	// caller's memory. Their connections have moved on, so later messages pause behind them.
	copies share.Queue[*Account, Message]
	unlink *Message // comes after all others
}

func (t *Table) bind(b *Buffer, m *Message) Outcome {
	m.Buffer, m.NoAck = b, b.NoAck
	inTurn := m.copied && m.state == Held // the caller stores those that Attach finds one after the other
	if q, a := b.backlog, m.Account; q != nil &&
		(q.events.LenOf(a) >= MaxQueuedEvents || q.paused.LenOf(a) > 0 || !inTurn && q.copies.LenOf(a) > 0) {
		m.become(Paused, &b.transfers)
		q.paused.Push(m.Account, &m.turn, m)
		return Deferred
	}
	if m.state == Outside && m.Payload != nil { // The caller may clear the Payload of one that waits.
		return b.store(m)
	}
	b.startTransfer(m)
	return Matched
}

// store copies under the lock, which for a small payload costs less than taking that again.
func (b *Buffer) store(m *Message) Outcome {
	if b.Contiguous {
		copy(b.First[m.Offset:][:m.Length], m.Payload)
	} else {
		b.Data.Slice(m.Offset, m.Length).CopyFrom(m.Payload)
	}
	switch {
	case b.Handler == nil:
		b.freeIfDone()
		return Stored
	case !b.delivering:
		b.deliver(m)
		return Notify
	}
	m.become(Queued, nil)
	b.openBacklog().events.Push(m.Account, &m.turn, m)
	return Postponed
}

func (b *Buffer) startTransfer(m *Message) {
	m.become(Transferring, &b.transfers)
	if m.copied && b.Handler != nil {
		b.openBacklog().copies.Push(m.Account, &m.turn, m)
	}
}

func (b *Buffer) openBacklog() *backlog {
	if b.backlog == nil {
		b.backlog = new(backlog)
	}
	return b.backlog
}

// Finish ends the transfer of a bound message, well or badly, and returns its state. If
// that is Delivering, the caller runs the handler and then calls Delivered. If it is
// Queued, a later Delivered returns the message. Outside means that there is no handler,
// and that Message.Buffer may have been reused.
func (t *Table) Finish(m *Message) State {
	b := m.Buffer
	k := b.bucket
	k.mu.Lock()
	if m.copied && b.Handler != nil {
		b.backlog.copies.Remove(m.Account, &m.turn)
	}
	m.copied = false
	switch {
	case b.Handler == nil:
		m.become(Outside, nil)
		m.unlinks = false
		b.freeIfDone()
	case !b.delivering:
		b.deliver(m)
	default:
		if m.become(Queued, nil); m.unlinks {
			b.openBacklog().unlink = m
		} else {
			b.openBacklog().events.Push(m.Account, &m.turn, m)
		}
	}
	state := m.state
	k.mu.Unlock()
	return state
}

func (b *Buffer) deliver(m *Message) {
	m.become(Delivering, nil)
	q := b.backlog
	b.delivering = true
	m.Last = b.detached && b.transfers.Len() == 0 && (q == nil || q.events.Len() == 0 && q.unlink == nil)
}

// Delivered records that the handler has returned for m. It returns the next event to
// deliver, and deferred messages that may now be transferred. Any may be nil. Two can
// resume for one event, so that a queue that has once been full comes to an end.
func (t *Table) Delivered(m *Message) (next *Message, resumed [2]*Message) {
	b := m.Buffer
	k := b.bucket
	k.mu.Lock()
	m.become(Outside, nil)
	m.unlinks, b.delivering = false, false
	if q := b.backlog; q != nil {
		for i := range resumed {
			first := q.paused.First(m.Account)
			if first == nil || q.copies.LenOf(m.Account) > 0 || q.events.LenOf(m.Account)+i >= MaxQueuedEvents {
				break
			}
			q.paused.Remove(m.Account, &first.turn)
			b.startTransfer(first)
			resumed[i] = first
		}
		if next = q.events.Turn(); next != nil {
			q.events.Remove(next.Account, &next.turn)
		} else {
			next, q.unlink = q.unlink, nil
		}
	}
	if next != nil {
		b.deliver(next)
	}
	b.freeIfDone()
	k.mu.Unlock()
	return next, resumed
}

func (b *Buffer) freeIfDone() {
	if b.detached && b.transfers.Len() == 0 && !b.delivering {
		b.bucket.buffers.Free(b.ID)
		*b = Buffer{backlog: b.backlog}
	}
}
