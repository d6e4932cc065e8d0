package transport

import (
	"errors"
	"log/slog"

	"github.com/lnetgo/lnetgo/internal/share"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/transport/internal/ops"
	"github.com/lnetgo/lnetgo/transport/internal/paths"
	"github.com/lnetgo/lnetgo/transport/internal/peers"
	"github.com/lnetgo/lnetgo/wire"
)

// A message is something that the node sends. It joins the present attempt to what that
// serves: an operation, an incoming message that it answers, or one that it forwards.
//
// An answer can overtake the attempt's completion, so only settle ends a message.
type message struct {
	paths.Attempt
	messageState

	// Whoever makes a message sets these, so they are not cleared for the next.
	target  wire.ProcessID
	request selector.Request
	path    selector.Path

	// home is the shard that has op and source. The attempt is in the same one until the
	// message is controlled: from then on it is touched only under the control lock.
	home       *shard
	next       *message // among the spares of home
	generation uint32   // counts the messages that have used this memory
}

type messageState struct {
	op     *ops.Op    // of a request
	source *rxMessage // what a REPLY from a buffer answers, or a forwarded message came in

	role       role
	purpose    purpose
	controlled bool
	queued     bool // it is on its way to the control section
	wantAnswer bool
	exactGet   bool
	needsIntro bool // it waits for the discovery of its peer
	isAnswer   bool // it goes back the way that a message came
	refreshes  bool // a peer on its path is to be discovered again
	left       bool // it is not a request, and its attempt has succeeded
	retry      ops.Retry
	trouble    *trouble // nil until something goes wrong

	rail *peers.Rail   // of path
	hop  *peers.Remote // likewise

	caller   *Op
	then     func(outcome, error) // runs under the control lock, in place of Op.Done
	debtor   *peers.Address       // whose share of Limits.Responses it uses
	directRx lnd.Rx
}

type trouble struct {
	failure    lnd.Result // of the present attempt
	cause      lnd.Result // of the last attempt that failed
	abortCause error      // why the message must end, whatever its attempt does
	moving     bool       // its attempt is being aborted, to try another path
}

// troubled needs the control lock.
func (m *message) troubled() *trouble {
	if m.trouble == nil {
		m.trouble = new(trouble)
	}
	return m.trouble
}

func (m *message) aborted() bool { return m.trouble != nil && m.trouble.abortCause != nil }

func (m *message) succeeded() bool { return m.left || m.op != nil && m.op.State() == ops.Answered }

func (m *message) routed() bool { return m.path.Next != m.path.Dst }

// outcome is what one of LNet's own requests learns when it ends.
type outcome struct {
	length     int
	routedFrom *peers.Rail // the source of its last attempt, if that was routed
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

func messageOf(a *paths.Attempt) *message { return a.Tx.Owner.(*message) }

// newMessage returns a message of a shard that the section holds. The caller sets the whole
// header, the target, the request and the path.
func (s *section) newMessage(home *shard, role role) *message {
	home.use()
	m := home.spare
	if m == nil {
		m = home.supplies.messages.New()
		m.home, m.Tx.Owner = home, m
	}
	home.spare = m.next
	home.messages++
	home.mostMessages = max(home.mostMessages, home.messages)
	m.role = role
	m.retry.Left = uint8(max(s.node.live.Load().RetryCount, 0))
	return m
}

// control takes the locks of a message, and keeps it under the control lock from now on.
// The caller holds one of those locks, or knows that the message is controlled.
func (s *section) control(m *message) {
	s.holdMessage(m)
	m.controlled = true
}

func (s *section) holdMessage(m *message) {
	if s.hold(m.home); m.Path != nil {
		s.hold(shardOfPath(m.Path))
	}
}

// needsControl reports whether the success of m is more than its own shard can deal with.
func (n *Node) needsControl(m *message) bool {
	return m.controlled || m.path.Route != nil && n.provesRoute(m)
}

func (n *Node) provesRoute(m *message) bool {
	return n.hasOtherRoutes(m) && !n.peers.WorkedAsUsual(&m.path, m.answerProvesRoute(), n.now())
}

// A messageRef names a message that may end, and its memory be reused, before its turn comes.
type messageRef struct {
	*message
	was uint32
}

func refTo(m *message) messageRef { return messageRef{m, m.generation} }

func (r messageRef) alive() bool { return r.generation == r.was }

// eachOf takes control of the messages that have not ended, and calls f for each. The
// section must not have yielded since it found them.
func (s *section) eachOf(refs []messageRef, f func(*message)) {
	for _, ref := range refs {
		if ref.alive() {
			s.control(ref.message)
			f(ref.message)
		}
	}
}

// finish ends a message that no backend or queue holds.
func (s *section) finish(m *message, err *Error) {
	var failure error
	var result outcome
	if err != nil {
		failure = err
		s.countFailure(m)
		if m.role == roleResponse && s.node.running() {
			s.log(slog.LevelInfo, "dropped a response that could not be sent", "type", m.Tx.Header.Type, "to", m.target, "cause", err.Err)
		}
	} else if m.op != nil {
		result.length = m.op.Length
	}
	if m.retry.Resent && err == nil {
		s.node.counters.successfulResends.Add(1)
	}
	if m.then != nil && m.routed() {
		result.routedFrom = m.rail
	}
	if m.directRx != nil && m.Tx.ID == 0 { // it was never handed over
		s.later(action{dropPayload, m.directRx})
	}
	if m.traced() {
		m.traceEnd()
	}
	caller, then, source := m.caller, m.then, m.source
	s.discard(m, err == nil)
	switch {
	case caller != nil:
		kind := completeOp
		if caller.Length, caller.Err = result.length, failure; caller.ended != nil {
			kind = releaseCaller
		}
		s.later(action{kind, caller})
	case then != nil:
		then(result, failure)
	case source == nil:
	case source.use == forForwarding:
		if err != nil && !errors.Is(err, errStalled) && s.node.running() { // a stall has been reported
			s.logDrop(&source.arrival, &source.header, nextHopFailed, "cause", err.Err)
		}
		s.endForwarding(source, err == nil)
	case err != nil:
		s.conclude(source, incomplete(err.Status, err.Err))
	default:
		s.conclude(source, nil)
	}
}

// discard gives back everything that an unplaced message holds.
func (s *section) discard(m *message, succeeded bool) {
	n, home := s.node, m.home
	switch {
	case m.op != nil:
		if m.purpose == purposeData {
			home.operations--
			n.room.Give(&home.room, m.op.Data.Len())
		}
		home.ops.End(m.op)
	case m.debtor == nil:
	case succeeded && !m.controlled && n.responses.Keep(&m.Path.Responses):
		m.Path.Review()
	default:
		n.responses.Give(&home.responses, responseClaim(m.debtor), s.now(), succeeded)
	}
	if m.exactGet {
		m.Tx.Sink = lnd.Buffer{}
	}
	m.Tx.ID, m.Tx.Payload, m.Path, m.Credited, m.Request, m.Tx.Probe = 0, lnd.Buffer{}, nil, false, false, false
	m.messageState = messageState{}
	m.generation++
	m.next, home.spare = home.spare, m
	home.messages--
}

func responseClaim(a *peers.Address) share.Claim { return share.Claim{From: &a.Responses, Units: 1} }

func (s *section) countFailure(m *message) {
	c := &s.node.counters
	if c.errors.Add(1); m.retry.Resent {
		c.failedResends.Add(1)
	}
	switch kind, length := m.Tx.Header.Type, m.Tx.Payload.Len(); {
	case m.retry.Arrived:
	case m.hop != nil:
		s.pathTo(m.rail, m.hop).CountDropped(kind, length)
	default:
		m.home.CountDropped(kind, length)
	}
}

// pathTo returns a path, with its shard held.
func (s *section) pathTo(r *peers.Rail, hop *peers.Remote) *paths.Path {
	s.hold(shardOf(hop))
	return hop.From(&r.Rail)
}

// errorOf describes the failure of m.
func errorOf(m *message, stage lnd.Stage, cause error) *Error {
	err := &Error{Op: opName(m.Tx.Header.Type, m.purpose), Target: m.target, Stage: stage, MayHaveArrived: m.retry.Arrived, Err: cause}
	if m.trouble != nil {
		err.Status = m.trouble.cause.Status
	}
	return err
}
