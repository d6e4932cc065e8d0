// Package ops keeps a node's operations: the PUTs and GETs that it has started. An
// operation has a wire handle, a deadline and a record of its retries, and outlives
// the attempts that carry it. The package reads no clock and calls no backend.
package ops

import (
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport/internal/slots"
	"github.com/lnetgo/lnetgo/transport/internal/wheel"
)

// State is how far an operation's answer has come.
//
//	Open <-> Receiving
//	  |          |
//	  '-> Answered <-'
type State uint8

// The states.
const (
	Open      State = iota // it has no answer
	Receiving              // a backend is storing a REPLY in its data
	Answered               // it succeeds as soon as no backend holds its data
)

// Op is one operation. The lock of its Table guards it.
type Op struct {
	// ID is the object cookie of its wire handle.
	ID uint64
	// Owner is for the caller.
	Owner any
	// Data is what a PUT sends or a GET fills.
	Data lnd.Buffer
	// Length is the length in its answer.
	Length int
	// Reply is the id of the receive that stores its REPLY, while it is Receiving.
	Reply uint64
	// StartedAt is when the first tick saw it, or zero before that.
	StartedAt time.Duration

	timeout time.Duration
	timer   wheel.Timer[Op]
	state   State
	_       [40]byte // fills whole cache lines, so that shards share none
}

// State returns the operation's state.
func (o *Op) State() State { return o.state }

func (o *Op) become(next State, reply uint64) {
	if o.state == Answered || o.state == next {
		panic("ops: an operation was answered twice")
	}
	o.state, o.Reply = next, reply
}

// Answer records the ACK, the whole REPLY, or the departure of a PUT that wants no ACK.
func (o *Op) Answer(length int) {
	o.become(Answered, 0)
	o.Length = length
}

// StartReply records that the receive with that id is storing a REPLY.
func (o *Op) StartReply(id uint64) { o.become(Receiving, id) }

// LoseReply records that the REPLY broke off.
func (o *Op) LoseReply() { o.become(Open, 0) }

// Table holds the operations of one shard. The zero value is empty. It is not safe
// for concurrent use.
type Table struct {
	slots     slots.Table[Op]
	deadlines wheel.Wheel[Op]
}

// SetSupply says where the operations are made.
func (t *Table) SetSupply(s *slots.Supply[Op]) { t.slots.Supply = s }

// Len returns the number of operations.
func (t *Table) Len() int { return t.slots.Len() }

// Start adds an operation, whose Data the caller sets. Its time runs from the next tick, so that starting it
// reads no clock.
func (t *Table) Start(serial *slots.Serial, owner any, timeout time.Duration) *Op {
	o, id := t.slots.New(serial)
	o.ID, o.Owner, o.timeout, o.StartedAt, o.state = id, owner, timeout, 0, Open
	t.deadlines.Soon(&o.timer, o)
	return o
}

// Find returns the operation that a handle names, or nil. The id may come from a peer.
func (t *Table) Find(id uint64) *Op { return t.slots.Find(id) }

// End removes an operation. Its handle then names nothing. A timer that is set for the next
// tick stays so, since the next operation in this memory would only set it again.
func (t *Table) End(o *Op) {
	if !t.deadlines.IsSoon(&o.timer) {
		t.deadlines.Stop(&o.timer)
	}
	t.slots.Free(o.ID)
	o.ID, o.Data = 0, lnd.Buffer{}
}

// Review has the next tick visit the operation.
func (t *Table) Review(o *Op) { t.deadlines.Soon(&o.timer, o) }

// Tick visits the operations that are due. It calls expired for each one that is past
// its deadline, once. It calls review for the others, which returns when it wants to
// see the operation again, or wheel.Never. Both may end any operation.
func (t *Table) Tick(now time.Duration, expired func(*Op), review func(*Op) time.Duration) {
	t.deadlines.Expire(now, func(o *Op) *wheel.Timer[Op] { return &o.timer }, func(o *Op) {
		if o.ID == 0 {
			return
		}
		if o.StartedAt == 0 {
			o.StartedAt = now
		}
		id, deadline := o.ID, o.StartedAt+min(o.timeout, wheel.Never-o.StartedAt)
		if now >= deadline {
			expired(o)
		} else if next := review(o); t.slots.Find(id) != nil && !o.timer.Running() {
			t.deadlines.At(&o.timer, o, min(next, deadline))
		}
	})
}

// All returns the operations, in no order.
func (t *Table) All() []*Op {
	all := make([]*Op, 0, t.Len())
	for o := range t.slots.All() {
		all = append(all, o)
	}
	return all
}

// Trim gives up the memory of a burst, if the table is empty.
func (t *Table) Trim() {
	if t.Len() == 0 && t.deadlines.Len() == 0 { // End can leave a timer running, which must keep its wheel
		t.slots.Trim()
		t.deadlines = wheel.Wheel[Op]{}
	}
}
