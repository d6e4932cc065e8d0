package rdma

import (
	"cmp"
	"errors"
	"fmt"
	"syscall"

	"github.com/lnetgo/lnetgo/internal/o2ibwire"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
	"github.com/lnetgo/lnetgo/wire"
)

// Causes that an *[lnd.Error] of this package can wrap, beside those of package
// lnd and *[RejectError].
var (
	// ErrNoDevice means that no RDMA device has the NID's address, and
	// ErrUnsupportedDriver that the device is neither mlx5 nor rxe. Both come
	// with lnd.ErrNoInterface.
	ErrNoDevice          = verbs.ErrNoDevice
	ErrUnsupportedDriver = verbs.ErrUnsupportedDriver
	// ErrDeviceGone means that the device failed or was removed while in use.
	ErrDeviceGone = verbs.ErrDeviceGone
	// ErrPortDown means that the local port or its network interface is down.
	ErrPortDown = errors.New("the RDMA port is down")
	// ErrNoListener means that the peer's adapter answered, but no LNet is there.
	ErrNoListener = errors.New("nothing listens")
	// ErrNoRoCE means that the peer's host refused UDP port 4791. Only RoCE in software can tell.
	ErrNoRoCE = errors.New("the host answers, but not to RoCE")
	// ErrMTU means that the peer's link cannot carry our packets. A kernel never says so.
	ErrMTU = errors.New("the MTU of the peer's link is less than ours")
	// ErrProtocol means that the peer broke the rules of o2iblnd.
	ErrProtocol = errors.New("o2iblnd protocol error")
	// ErrShortReply means that a kernel answered a direct GET with less than the
	// sink holds. Kernels then drop the end of the data without saying so.
	ErrShortReply = errors.New("the reply is shorter than its sink and may be incomplete")
)

// A RejectError is a peer's refusal of a connection.
type RejectError struct {
	Peer wire.NID
	// Reason is Lustre's name for it, such as FATAL, NO_RESOURCES or
	// MSG_QUEUE_SIZE. It is empty if what refused is not an LNet.
	Reason string
	// QueueDepth is the most that the peer accepts, or 0 if it did not say.
	QueueDepth int
	// Unprivileged reports that our source port was above 1023. A kernel that
	// minds this says FATAL, as it does for a NID that it does not have.
	Unprivileged bool
}

func (e *RejectError) Error() string {
	if e.Reason == "" {
		return fmt.Sprintf("%s refused the connection, and not in o2iblnd's words", e.Peer)
	}
	return fmt.Sprintf("%s refused the connection (%s)", e.Peer, e.Reason)
}

// withSentinel is an error that also matches a sentinel, whose text it does not repeat.
type withSentinel struct {
	error
	sentinel error
}

func (e withSentinel) Unwrap() []error { return []error{e.error, e.sentinel} }

var hostFaults = []struct {
	kind, sentinel error
	cure           string
}{
	{verbs.ErrNoDevice, lnd.ErrNoInterface, "`lnet devices` lists the o2ib NIDs of this host"},
	{verbs.ErrUnsupportedDriver, lnd.ErrNoInterface, "use an mlx5 or rxe device, or a tcp NID"},
	{verbs.ErrAddrInUse, lnd.ErrInUse, "use a second address"},
	{verbs.ErrMemlock, lnd.ErrMemoryLock, verbs.MemlockCure},
	{verbs.ErrPrivilege, lnd.ErrPrivilege, verbs.LowPortCure},
	{lnd.ErrLimit, lnd.ErrLimit, "raise MaxRegisteredBytes (--limit registered-bytes)"},
}

// hostError puts a fault of this host in the terms of package lnd.
func hostError(stage lnd.Stage, err error) *lnd.Error {
	if e, ok := errors.AsType[*lnd.Error](err); ok {
		return e
	}
	var cure string
	if e, ok := err.(*verbs.HostError); ok {
		cure, err = e.Cure, &verbs.HostError{Kind: e.Kind, Detail: e.Detail}
	}
	for _, f := range hostFaults {
		if errors.Is(err, f.kind) {
			return &lnd.Error{Stage: stage, Err: withSentinel{err, f.sentinel}, Cure: cmp.Or(cure, f.cure)}
		}
	}
	return &lnd.Error{Stage: stage, Err: err, Cure: cure}
}

// A failure is why a connection or a dial ended.
type failure struct {
	status lnd.Status // of what was under way
	queued lnd.Status // of the messages that had not left
	err    error
	// provisional marks a mere symptom, which a failed completion may yet explain.
	provisional bool
	// requeue says that nothing is wrong with the path, so that the messages that
	// had not left should take another connection.
	requeue bool
}

func failed(status lnd.Status, stage lnd.Stage, err error, cure string) *failure {
	return failedWith(status, &lnd.Error{Stage: stage, Err: err, Cure: cure})
}

// failedWith makes a failure. If another transfer was the cause, the messages that
// never left get a status that lets the transport send them again.
func failedWith(status lnd.Status, err *lnd.Error) *failure {
	f := &failure{status: status, queued: status, err: err}
	if err.Stage == lnd.StageTransfer {
		switch status {
		case lnd.NetworkTimeout, lnd.RemoteTimeout:
			f.queued = lnd.LocalTimeout
		case lnd.RemoteError:
			f.queued = lnd.RemoteDropped
		case lnd.LocalError, lnd.Unexpected:
			f.queued = lnd.LocalAborted
		}
	}
	return f
}

var (
	errClosed   = errors.New("the interface is closed")
	errMoving   = errors.New("its address is moving to another RDMA device")
	errCanceled = errors.New("canceled")
	errGivenUp  = errors.New("the path was given up")
)

func canceled(stage lnd.Stage) lnd.Result {
	return lnd.Result{Status: lnd.Canceled, Err: &lnd.Error{Stage: stage, Err: errCanceled}}
}

func transferFailure(status lnd.Status, format string, args ...any) *failure {
	return failed(status, lnd.StageTransfer, fmt.Errorf(format, args...), "")
}

// deviceFailure classifies an error of the verbs on an established connection.
func deviceFailure(peer wire.NID, err error) *failure {
	switch {
	case errors.Is(err, verbs.ErrDeviceGone):
		return failed(lnd.LocalDropped, lnd.StageTransfer, err, deviceGoneCure)
	case errors.Is(err, verbs.ErrDisconnected):
		f := transferFailure(lnd.RemoteDropped, "%s closed the connection", peer)
		f.provisional = true
		return f
	case errors.Is(err, verbs.ErrQueuePair), errors.Is(err, verbs.Flushed):
		f := transferFailure(lnd.RemoteDropped, "the connection to %s broke: %w", peer, err)
		f.provisional = true
		return f
	}
	status := lnd.LocalError
	completion, _ := errors.AsType[verbs.Status](err)
	switch completion {
	case verbs.RetriesExceeded:
		status = lnd.NetworkTimeout
	case verbs.ReceiverNotReady:
		status = lnd.RemoteTimeout
	case verbs.LocalLength, verbs.BadResponse, verbs.RemoteInvalidRequest, verbs.RemoteAccess, verbs.RemoteOperation, verbs.RemoteAborted:
		status = lnd.RemoteError // We post no buffer that is too short for a proper message.
	case verbs.UnexpectedCompletion:
		status = lnd.Unexpected
	}
	return transferFailure(status, "the connection to %s failed: %w", peer, err)
}

const deviceGoneCure = "see the kernel's log (dmesg); the interface comes up again when the device is back"

// Statuses that we send: negated errnos, by Linux's numbers on every system.
const (
	statusNoMemory = -12
	statusProtocol = -71
	statusTooLong  = -90
	statusCanceled = -125
)

// wireStatus returns the status to send. A kernel hands it to Lustre as the event's
// error, so a kernel gets only the failures that another kernel would send it.
func (c *conn) wireStatus(kind o2ibwire.Type, status int32) int32 {
	switch {
	case status >= 0 || kind == o2ibwire.PutNak || isOwnStamp(c.remote.Stamp):
		return status
	case kind == o2ibwire.GetDone:
		return o2ibwire.StatusNoMatch
	}
	return statusProtocol
}

// remoteResult classifies the negative status of a PUT_NAK, PUT_DONE or GET_DONE.
func remoteResult(peer wire.NID, status int32) lnd.Result {
	err := fmt.Errorf("%s gave the transfer up with status %d (%s)", peer, status, syscall.Errno(-int64(status)).Error())
	r := lnd.Result{Status: lnd.RemoteError, Err: &lnd.Error{Stage: lnd.StageTransfer, Err: err}}
	if status == statusCanceled {
		r.Status = lnd.Canceled // The peer aborted it, for which nobody is charged.
	}
	return r
}
