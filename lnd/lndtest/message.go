package lndtest

import (
	"math/bits"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

type messageKind uint8

const (
	plain messageKind = iota
	directGet
	directReply // the answers to a direct GET, which no handler sees
	noMatch
)

// A message is one hop, from Send to its answer. It is the receiver's lnd.Rx.
type message struct {
	next *message
	kind messageKind
	get  uint64 // the Tx.ID of the direct GET that this is or answers

	// Until it is written.
	tx *lnd.Tx

	// Afterwards.
	conn     *conn // the receiving end
	header   wire.Header
	data     []byte
	due      time.Time
	stranded bool // behind a cut

	open     bool // handed up and not yet answered
	accepted bool // waiting for the reader to store it
	aborted  bool
	id       uint64
	dst      lnd.Buffer
}

func (m *message) size() int { return wire.LargeHeaderSize + len(m.data) }

// messages is a first-in, first-out list.
type messages struct{ head, tail *message }

func (l *messages) push(m *message) {
	if l.tail == nil {
		l.head = m
	} else {
		l.tail.next = m
	}
	l.tail = m
}

func (l *messages) pop() *message { return l.remove(func(*message) bool { return true }) }

// remove takes out the first message that is wanted, or returns nil.
func (l *messages) remove(wanted func(*message) bool) *message {
	var before *message
	for link := &l.head; *link != nil; before, link = *link, &(*link).next {
		if m := *link; wanted(m) {
			if *link, m.next = m.next, nil; l.tail == m {
				l.tail = before
			}
			return m
		}
	}
	return nil
}

// A pool keeps messages, and payload buffers by their power of two.
type pool struct {
	free    messages
	buffers [21][][]byte
}

func (p *pool) message(tx *lnd.Tx) *message {
	m := p.free.pop()
	if m == nil {
		m = new(message)
	}
	m.tx = tx
	return m
}

func sizeClass(n int) int { return bits.Len(uint(n - 1)) }

func (p *pool) bytes(n int) []byte {
	if n == 0 {
		return nil
	}
	list := &p.buffers[sizeClass(n)]
	if len(*list) == 0 {
		return make([]byte, n, 1<<sizeClass(n))
	}
	b := (*list)[len(*list)-1]
	*list = (*list)[:len(*list)-1]
	return b[:n]
}

// release wipes the message, so that a handler that keeps an Rx is found out.
func (p *pool) release(m *message) {
	if n := len(m.data); n > 0 {
		p.buffers[sizeClass(n)] = append(p.buffers[sizeClass(n)], m.data)
	}
	*m = message{}
	p.free.push(m)
}
