package transport

import (
	"cmp"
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
	// More hints that further messages to the peer follow at once, so that a backend
	// may write them together. The message is sent promptly even if none does.
	More bool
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
	// Trace, unless it is nil, is filled in with the way and the times of the operation.
	Trace *Trace

	onlyVia  bool // no other gateway than Via may be taken
	isAnswer bool // it was made by Event.Back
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

	flight atomic.Uint64 // the operation's id, or zero
	ended  chan struct{} // for a blocking call, in place of Done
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
