package transport

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

// Request describes a PUT or a GET.
type Request struct {
	// Target is any NID of the peer. A zero PID means 12345.
	Target    wire.ProcessID
	Portal    uint32
	MatchBits uint64
	// Offset is used by a target buffer with ManageRemote. A kernel does not
	// check it, so it must not lie beyond that buffer's end.
	Offset uint32
	// HdrData is handed to the target's event. It is for a PUT.
	HdrData uint64

	// Data is what a PUT sends or a GET fills, at most wire.MTU bytes. Segments is
	// the same in pieces; set one of the two.
	Data     []byte
	Segments [][]byte

	// Ack makes a PUT end when the target has stored it, not when it has left.
	Ack bool
	// Exact promises that the target of a GET has enough bytes to fill Data, which
	// saves a round trip over RDMA. A shorter reply is then an error.
	Exact bool
	// Repeatable says that the target may get the message twice, so that it can
	// be resent even if it may have arrived.
	Repeatable bool
	// NoResend gives up after one failed attempt.
	NoResend bool
	// Timeout replaces Config.TransactionTimeout. It is kept to within 100 ms.
	Timeout time.Duration

	// Source fixes the local NID.
	Source wire.NID
	// OnlyTarget keeps to Target.NID although the peer has other NIDs.
	OnlyTarget bool
	// Via names the gateway to prefer, such as the Sender of a routed event.
	Via wire.NID
	// Near says where Data is, so that the nearest adapter is preferred.
	Near NUMAHint

	onlyVia bool // no other gateway than Via may be taken
}

// NUMAHint names a NUMA node. The zero value names none.
type NUMAHint int

// OnNUMANode returns the hint for a NUMA node.
func OnNUMANode(node int) NUMAHint { return NUMAHint(node + 1) }

// Op is a PUT or GET under way. From a successful start until Done is called, the
// Op and its data belong to the node; after that it may be started again, from
// inside Done too.
type Op struct {
	Request
	// Done is called exactly once, and may be nil. See Callbacks in the overview.
	Done func(*Op)

	// Length is the number of bytes that the target stored or returned, or that a
	// PUT without Ack sent. Err is nil or an *Error. Both are set before Done.
	Length int
	Err    error

	flight atomic.Uint64 // the message's id, or zero
}

func (op *Op) complete() {
	done := op.Done
	op.flight.Store(0)
	if done != nil {
		done(op)
	}
}

// StartPut begins a PUT, and never blocks. If it returns an error, nothing was
// sent and op.Done is not called; ErrBusy means that it may succeed later.
func (n *Node) StartPut(op *Op) error { return n.start(op, wire.Put, purposeData) }

// StartGet is StartPut for a GET.
func (n *Node) StartGet(op *Op) error { return n.start(op, wire.Get, purposeData) }

// Cancel asks for an early end to op, and does nothing if op is not under way.
// Done follows promptly, with ErrCanceled unless the operation had succeeded.
func (n *Node) Cancel(op *Op) { n.cancel(op, ErrCanceled) }

func (n *Node) cancel(op *Op, cause error) {
	n.mu.Lock()
	defer n.unlockAside()
	if m := n.messages.Find(op.flight.Load()); m != nil && m.op == op {
		n.interrupt(m, cause)
	}
}

// Put sends r and returns the number of bytes stored or, without r.Ack, sent.
// The data is the caller's again when it returns, also after ctx has ended.
func (n *Node) Put(ctx context.Context, r Request) (int, error) {
	return n.await(ctx, r, wire.Put, purposeData)
}

// Get fetches into r.Data and returns the number of bytes that came.
func (n *Node) Get(ctx context.Context, r Request) (int, error) {
	return n.await(ctx, r, wire.Get, purposeData)
}

func (n *Node) await(ctx context.Context, r Request, kind wire.MsgType, why purpose) (int, error) {
	if insideCallback() {
		return 0, errWouldBlock
	}
	done := make(chan struct{})
	op := &Op{Request: r, Done: func(*Op) { close(done) }}
	if ctx.Err() != nil {
		return 0, refusal(&r, kind, why, contextCause(ctx))
	}
	for {
		err := n.start(op, kind, why)
		if err == nil {
			break
		}
		if !errors.Is(err, ErrBusy) {
			return 0, err
		}
		length := bufferOf(r.Data, r.Segments).Len()
		if n.waitUntil(ctx, func() bool { return n.phase != running || n.hasRoom(length) }) != nil {
			return 0, refusal(&r, kind, why, errors.Join(contextCause(ctx), ErrBusy))
		}
	}
	select {
	case <-done:
	case <-ctx.Done():
		n.cancel(op, contextCause(ctx))
		<-done
	}
	return op.Length, op.Err
}

// ended is a context's error in this package's words. It matches both.
type ended struct{ ours, theirs error }

func (e ended) Error() string   { return e.ours.Error() }
func (e ended) Unwrap() []error { return []error{e.ours, e.theirs} }

func contextCause(ctx context.Context) error {
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return ended{ErrTimeout, ctx.Err()}
	}
	return ended{ErrCanceled, ctx.Err()}
}

func (n *Node) start(op *Op, kind wire.MsgType, why purpose) error {
	data := bufferOf(op.Data, op.Segments)
	if err := op.check(kind, data.Len()); err != nil {
		return err
	}
	n.mu.Lock()
	defer n.unlockAside()
	switch {
	case n.phase != running:
		return ErrClosed
	case op.flight.Load() != 0:
		return ErrInFlight
	case why == purposeData && !n.hasRoom(data.Len()):
		n.stats.Refused.Operations++
		return ErrBusy
	}
	m, err := n.newRequest(&op.Request, kind, why, data)
	if err != nil {
		return refusal(&op.Request, kind, why, err)
	}
	if !op.flight.CompareAndSwap(0, m.id) { // another node took it meanwhile
		n.discard(m)
		return ErrInFlight
	}
	m.op = op
	if err := n.dispatch(m); err != nil {
		n.discard(m)
		op.flight.Store(0)
		return refusal(&op.Request, kind, why, err)
	}
	return nil
}

func (n *Node) hasRoom(length int) bool {
	limits := &n.config.Limits
	return n.load.operations == 0 ||
		n.load.operations < limits.Operations && n.load.operationBytes+int64(length) <= limits.OperationBytes
}

func bufferOf(data []byte, segments [][]byte) lnd.Buffer {
	if len(segments) > 0 {
		return lnd.Gather(segments)
	}
	return lnd.Bytes(data)
}

// check refuses what cannot be sent, and what would hurt a kernel.
func (r *Request) check(kind wire.MsgType, length int) error {
	switch {
	case !r.Target.NID.IsValid() || r.Target.NID.IsAny():
		return invalid("the target has no NID")
	case r.Target.PID == wire.AnyPID:
		return invalid("the wildcard cannot be a target's PID")
	case r.Portal >= wire.MaxPortals:
		return invalid("portal %d is not below %d", r.Portal, wire.MaxPortals)
	case len(r.Data) > 0 && len(r.Segments) > 0:
		return invalid("both Data and Segments are set")
	case length > wire.MTU:
		return invalid("%d bytes exceed the LNet MTU of %d", length, wire.MTU)
	case r.Timeout < 0:
		return invalid("the timeout is negative")
	case r.Portal == wire.PingPortal && kind == wire.Put:
		return invalid("portal 0 belongs to LNet: a PUT there can hang a kernel's connection or corrupt its peer table")
	case r.Portal == wire.PingPortal && r.Offset != 0:
		return invalid("a kernel does not check an offset into its ping buffer on portal 0")
	}
	return nil
}

func (r *Request) target() wire.ProcessID {
	return wire.ProcessID{NID: r.Target.NID, PID: cmp.Or(r.Target.PID, wire.LustrePID)}
}

// refusal is the error of a request that was never sent.
func refusal(r *Request, kind wire.MsgType, why purpose, cause error) *Error {
	return &Error{Op: opName(kind, why), Target: r.target(), Stage: lnd.StageRoute, Err: cause}
}
