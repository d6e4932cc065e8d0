package rdma

import (
	"github.com/lnetgo/lnetgo/internal/o2ibwire"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma/internal/pinned"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
	"github.com/lnetgo/lnetgo/wire"
)

// The states of a transfer, and the ways through them:
//
//	our PUT_REQ      awaitingAck -> writing -> written
//	our GET_REQ      awaitingData -> revoking
//	their IMMEDIATE  unanswered
//	their PUT_REQ    unanswered -> awaitingSink -> awaitingData -> revoking
//	their GET_REQ    unanswered -> writing -> written
//
// A request of theirs that we do not take ends in refusing.
type state uint8

const (
	unused       state = iota
	unanswered         // the handler has the header
	refusing           // in conn.answers: a PUT_NAK or GET_DONE with no data is due
	awaitingAck        // the peer has yet to name a sink
	writing            // in conn.writes
	written            // its DONE is posted
	awaitingSink       // in conn.accepted
	awaitingData       // the peer may write to the sink
	revoking           // the result is known, and the window still open
)

// A transfer is an incoming message, or one of ours that takes more than one
// SEND. conn.mu guards it.
type transfer struct {
	conn   *conn
	cookie uint64 // ours
	state  state
	since  int // the tick at which it entered the state
	next   *transfer

	request     o2ibwire.Type // IMMEDIATE, PUT_REQ or GET_REQ
	peerCookie  uint64
	credit      bool // it holds one of the peer's credits
	asksCredits bool // it is a credit request, and has no owner

	// These describe an incoming request.
	header  wire.Header
	epoch   uint64
	buffer  int    // the receive buffer that holds payload
	payload []byte // of an IMMEDIATE

	// The end is reported with Sent if tx is set, and with Received if receiving is.
	tx        *lnd.Tx
	id        uint64
	receiving bool
	result    lnd.Result // while revoking

	data     lnd.Buffer          // what is left to write, or the sink
	length   int                 // of the sink
	target   o2ibwire.Descriptor // the peer's sink
	fragment int                 // the first of target's that is not full
	status   int32               // for our DONE or NAK
	window   verbs.Window
	loan     pinned.Loan
	budgeted int  // bytes of the adapter's budget
	direct   bool // the adapter has the caller's own memory

	aborted   bool
	abortedAt int // tick
}

// mayHaveArrived reports whether the peer can have all of our message. A PUT_REQ
// is all of it for a peer that keeps none of the payload.
func (t *transfer) mayHaveArrived() bool {
	return t.tx != nil && t.state != writing && (t.state != written || t.status >= 0)
}

func (c *conn) setState(t *transfer, s state) { t.state, t.since = s, c.watchdog.ticks }

// transferTable finds transfers by cookie, whose low bits are an index. Credits
// and the send queue bound its size.
type transferTable struct {
	all, free []*transfer
}

const cookieIndexBits = 16

func (c *conn) newTransfer(s state, request o2ibwire.Type) *transfer {
	table := &c.transfers
	var t *transfer
	if last := len(table.free) - 1; last >= 0 {
		t, table.free = table.free[last], table.free[:last]
	} else {
		t = &transfer{conn: c, cookie: uint64(len(table.all))}
		table.all = append(table.all, t)
	}
	t.cookie += 1 << cookieIndexBits
	t.request = request
	c.setState(t, s)
	return t
}

// find returns the transfer that an answer of the peer's is for, or nil.
func (table *transferTable) find(cookie uint64, s state, request o2ibwire.Type) *transfer {
	if i := cookie % (1 << cookieIndexBits); i < uint64(len(table.all)) {
		if t := table.all[i]; t.cookie == cookie && t.state == s && t.request == request {
			return t
		}
	}
	return nil
}

// report tells the transfer's owner of its end, if there still is an owner. The
// transfer may go on without one, on bounce buffers alone.
func (c *conn) report(t *transfer, r lnd.Result) {
	if t.tx == nil && !t.receiving {
		return
	}
	e := extend(&c.events)
	e.tx, e.id, e.result = t.tx, t.id, r
	if t.aborted {
		e.result = canceled(lnd.StageTransfer)
		e.result.MayHaveArrived = t.mayHaveArrived()
	} else if t.loan.Bytes != nil && r.Status == lnd.OK {
		e.loan, e.dst, t.loan = t.loan, t.data, pinned.Loan{}
		c.sinks.held -= len(e.loan.Bytes)
		if r.Replied {
			e.dst = e.dst.Slice(0, r.Length)
		}
	}
	t.tx, t.receiving, t.data, t.aborted = nil, false, lnd.Buffer{}, false
}

// finish reports and frees a transfer that the adapter no longer uses.
func (c *conn) finish(t *transfer, r lnd.Result) {
	c.report(t, r)
	c.sinks.giveBack(&t.loan)
	c.returnBudget(t)
	if t.window != nil {
		c.recycle(t.window)
	}
	c.releaseCredit(t)
	cookie, frags := t.cookie, t.target.Frags[:0]
	*t = transfer{}
	t.conn, t.cookie, t.target.Frags = c, cookie, frags
	c.transfers.free = append(c.transfers.free, t)
}

func (c *conn) releaseCredit(t *transfer) {
	if t.credit {
		t.credit = false
		c.credits.owed++
	}
}

// transferQueue is a first-in, first-out list.
type transferQueue struct{ head, tail *transfer }

func (q *transferQueue) push(t *transfer) {
	if q.head == nil {
		q.head = t
	} else {
		q.tail.next = t
	}
	q.tail = t
}

func (q *transferQueue) pop() {
	t := q.head
	q.head, t.next = t.next, nil
}
