package lnd

import "github.com/lnetgo/lnetgo/wire"

// The ids from FirstWrapperID to LastWrapperID are left to a driver that wraps another,
// for sends and receives of its own. A node uses none of them.
const FirstWrapperID, LastWrapperID uint64 = 1 << 31, 1<<32 - 1

// Tx is one attempt to send a message one hop. A backend does not change it.
type Tx struct {
	// ID names the attempt to NI.Abort. It differs from every other send's and
	// receive's.
	ID uint64
	// Peer is the next hop.
	Peer wire.ProcessID
	// Header goes on the wire as it is. Its PayloadLength is Payload.Len().
	Header  wire.Header
	Payload Buffer
	// Sink, if not empty, offers a direct GET: the peer is the target and will
	// fill all of Sink. A backend may fetch the data straight into it and set
	// Result.Replied, or ignore it and let a REPLY arrive.
	Sink Buffer
	// Probe marks a test of the path, such as a recovery ping. It dials at once in
	// spite of any back-off, and takes a small message's way whatever its size.
	Probe bool
	// Lone hints that the node has nothing else under way to this peer, so that
	// holding the message back for a batch would gain nothing.
	Lone bool
	// Owner is the sender's own record of the message. A backend ignores it.
	Owner any

	next *Tx
}

// Queue is a first-in, first-out list of messages that allocates nothing. A Tx
// is in at most one at a time. The zero value is empty, and it is not safe for
// concurrent use.
type Queue struct {
	head, tail *Tx
	length     int
}

// Len returns the number of messages.
func (q *Queue) Len() int { return q.length }

// Front returns the oldest message, or nil.
func (q *Queue) Front() *Tx { return q.head }

// After returns the message behind tx, or nil.
func (q *Queue) After(tx *Tx) *Tx { return tx.next }

// Push adds tx at the back.
func (q *Queue) Push(tx *Tx) {
	tx.next = nil
	if q.tail == nil {
		q.head = tx
	} else {
		q.tail.next = tx
	}
	q.tail = tx
	q.length++
}

// Pop removes and returns the oldest message, or nil.
func (q *Queue) Pop() *Tx {
	tx := q.head
	if tx != nil {
		q.unlink(nil, tx)
	}
	return tx
}

// Remove takes out and returns the message with that id, or nil.
func (q *Queue) Remove(id uint64) *Tx {
	var before *Tx
	for tx := q.head; tx != nil; before, tx = tx, tx.next {
		if tx.ID == id {
			q.unlink(before, tx)
			return tx
		}
	}
	return nil
}

// Take moves every message of from to the back of q.
func (q *Queue) Take(from *Queue) {
	if from.head == nil {
		return
	}
	if q.tail == nil {
		q.head = from.head
	} else {
		q.tail.next = from.head
	}
	q.tail = from.tail
	q.length += from.length
	*from = Queue{}
}

func (q *Queue) unlink(before, tx *Tx) {
	if before == nil {
		q.head = tx.next
	} else {
		before.next = tx.next
	}
	if q.tail == tx {
		q.tail = before
	}
	tx.next = nil
	q.length--
}
