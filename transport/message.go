package transport

import (
	"cmp"
	"fmt"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/transport/internal/list"
	"github.com/lnetgo/lnetgo/wire"
)

// A message is something that the node sends, from its start, through all its
// attempts, to the answer. It makes one attempt at a time:
//
//	unplaced -> (parked ->) (atPeerGate ->) (atRailGate ->) sending -> awaitingAnswer
//	    ^________________________ resend or move _____________|____________|
//
// An answer can overtake the attempt's completion, so only settle ends one.
type message struct {
	tx   lnd.Tx
	id   uint64
	link list.Link[message] // in a gate's queue or a discovery's

	role       role
	purpose    purpose
	state      state
	target     wire.ProcessID
	data       lnd.Buffer // a request's payload or sink
	wantAnswer bool
	repeatable bool
	exactGet   bool
	oneAttempt bool // not even a free move may follow it
	needsIntro bool // waits for the discovery of its peer
	refreshes  bool // a peer on its path is to be discovered again
	credited   bool // needs credits; ACKs and LNet's own traffic do not
	burdensHop bool // counts in hop.unanswered
	retries    int  // resends left
	moves      int
	resent     bool

	request  selector.Request
	path     selector.Path
	rail     *rail   // of the current attempt
	hop      *remote // likewise
	parkedOn *discovery
	epoch    uint64

	timeout time.Duration
	seenAt  instant // by the first tick; zero before it
	nudgeAt instant

	answered bool
	length   int
	arrived  bool       // some attempt may have reached the target
	moving   bool       // its attempt is being aborted, to try another path
	failure  lnd.Result // of the current attempt
	cause    lnd.Result // of the last attempt that failed
	verdict  error      // why it must end, whatever its attempt does
	reply    *receipt   // a REPLY that is being stored in data

	op       *Op
	then     func(outcome, error) // runs under the lock, in place of op.Done
	source   *receipt             // what a REPLY answers, or a forwarded message came in
	debtor   *remote              // whose share of Limits.Responses it uses
	directRx lnd.Rx
}

// outcome is what one of LNet's own requests learns when it ends.
type outcome struct {
	length     int
	routedFrom *rail // the source of its last attempt, if that was routed
}

type role uint8

const (
	roleRequest  role = iota // a PUT or GET
	roleResponse             // an ACK or REPLY
	roleForward
)

// purpose tells a caller's traffic from LNet's own.
type purpose uint8

const (
	purposeData purpose = iota
	purposePing         // a caller's ping
	purposeDiscovery
	purposeProbe
)

type state uint8

const (
	unplaced state = iota
	parked
	atPeerGate
	atRailGate
	sending
	awaitingAnswer
)

func opName(kind wire.MsgType, why purpose) string {
	switch {
	case why == purposeData && kind == wire.Put:
		return "put"
	case why == purposeData:
		return "get"
	case kind == wire.Put:
		return "push"
	}
	return "ping"
}

func (n *Node) newMessage(role role, target wire.ProcessID) *message {
	n.wake()
	m, id := n.messages.New(&n.serial)
	m.id, m.role, m.target = id, role, target
	m.timeout, m.retries = n.config.TransactionTimeout, max(n.config.RetryCount, 0)
	n.stats.MessagesMax = max(n.stats.MessagesMax, n.messages.Len())
	return m
}

// newRequest makes the message of a checked request.
func (n *Node) newRequest(r *Request, kind wire.MsgType, why purpose, data lnd.Buffer) (*message, error) {
	target := r.target()
	var path selector.Request
	if !n.isSelf(target) {
		if err := n.describe(&path, r, target); err != nil {
			return nil, err
		}
	}
	m := n.newMessage(roleRequest, target)
	m.request, m.purpose, m.data = path, why, data
	m.timeout = cmp.Or(r.Timeout, m.timeout)
	m.repeatable = r.Repeatable
	m.wantAnswer = r.Ack || kind == wire.Get
	m.exactGet = r.Exact && kind == wire.Get
	m.needsIntro = r.Portal != wire.PingPortal
	m.oneAttempt = r.NoResend
	if why == purposeData {
		m.credited = true
		n.load.operations++
		n.load.operationBytes += int64(data.Len())
	}

	h := &m.tx.Header
	h.Type, h.SrcPID, h.DstPID = kind, n.config.PID, target.PID
	h.Portal, h.MatchBits, h.Offset = r.Portal, r.MatchBits, r.Offset
	h.Handle = wire.NoHandle()
	if m.wantAnswer {
		h.Handle = n.handleOf(m)
	}
	if kind == wire.Put {
		h.HdrData, h.PayloadLength, m.tx.Payload = r.HdrData, uint32(data.Len()), data
	} else {
		h.Length = uint32(data.Len())
	}
	return m, nil
}

// describe puts a request's wishes in the selector's terms.
func (n *Node) describe(path *selector.Request, r *Request, target wire.ProcessID) error {
	dst, err := n.remoteFor(target)
	if err != nil {
		return err
	}
	path.Dst, path.Exact, path.NUMANode = dst.cell, r.OnlyTarget, int(r.Near)
	// A node that kernels cannot discover shows them one NID, in pings too.
	path.Unpinned = r.Portal == wire.PingPortal && n.discoverable()
	if r.Source.IsValid() && !r.Source.IsAny() {
		source, err := n.findRail(r.Source)
		if err != nil {
			return err
		}
		path.Source = source.cell
	}
	if r.Via.IsValid() && r.Via != target.NID {
		path.Via = n.sel.Lookup(wire.ProcessID{NID: r.Via, PID: wire.LustrePID})
		if path.OnlyVia = r.onlyVia; r.onlyVia && path.Via == nil {
			return fmt.Errorf("gateway %s: %w", r.Via, ErrNotFound)
		}
	}
	return nil
}

func (n *Node) isSelf(id wire.ProcessID) bool {
	return id.NID.Net().Type() == wire.Lo || id.PID == n.config.PID && n.sel.Local(id.NID) != nil
}

// sendOwn starts one of LNet's own requests. It always calls then, perhaps at once.
func (n *Node) sendOwn(r Request, kind wire.MsgType, why purpose, then func(outcome, error)) {
	if n.phase != running {
		then(outcome{}, ErrClosed)
		return
	}
	m, err := n.newRequest(&r, kind, why, lnd.Bytes(r.Data))
	if err != nil {
		then(outcome{}, refusal(&r, kind, why, err))
		return
	}
	m.then = then
	m.request.Probe, m.tx.Probe = why == purposeProbe && !m.request.OnlyVia, why == purposeProbe
	n.place(m)
}

// finish ends a message that no backend or queue holds.
func (n *Node) finish(m *message, err *Error) {
	var failure error
	length := m.length
	if err != nil {
		failure, length = err, 0
		n.countFailure(m)
	} else if m.resent {
		n.stats.SuccessfulResends++
	}
	op, then, source := m.op, m.then, m.source
	var routedFrom *rail
	if m.path.Next != m.path.Dst {
		routedFrom = m.rail
	}
	if rx := m.directRx; rx != nil && m.tx.ID == 0 { // never handed over
		n.later(action{other: rx.Drop})
	}
	n.discard(m)
	switch {
	case op != nil:
		op.Length, op.Err = length, failure
		n.later(action{done: op})
	case then != nil:
		then(outcome{length, routedFrom}, failure)
	case source != nil:
		n.conclude(source, failure)
	}
}

func (n *Node) discard(m *message) {
	switch {
	case m.role == roleRequest && m.purpose == purposeData:
		n.load.operations--
		n.load.operationBytes -= int64(m.data.Len())
	case m.role == roleResponse:
		n.load.responses--
		m.debtor.responses--
	}
	n.messages.Free(m.id)
	n.load.signal()
}

// errorOf describes the failure of m.
func errorOf(m *message, stage lnd.Stage, cause error) *Error {
	return &Error{
		Op: opName(m.tx.Header.Type, m.purpose), Target: m.target, Stage: stage,
		Status: m.cause.Status, MayHaveArrived: m.arrived, Err: cause,
	}
}
