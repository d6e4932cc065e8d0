package transport

import (
	"errors"
	"fmt"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/wire"
)

// Causes, for errors.Is. Those that lie with this host are in package lnd.
var (
	ErrClosed   = errors.New("the node is closed")
	ErrInvalid  = errors.New("invalid argument")
	ErrNotFound = errors.New("not found")
	// ErrBusy means that Limits.Operations or OperationBytes is reached.
	ErrBusy = errors.New("too many operations are under way")
	// ErrInFlight means that an Op or a Memory is still in use.
	ErrInFlight = errors.New("still in use by an operation")
	ErrCanceled = errors.New("canceled")
	ErrTimeout  = errors.New("timed out")
	// ErrMayHaveArrived matches a failure after which the target may have the
	// message. After any other failure it does not have it.
	ErrMayHaveArrived = errors.New("the message may have arrived")
	// ErrNoMatch means that the target refused an Exact GET over RDMA. Any other
	// message that matches nothing gets no answer.
	ErrNoMatch = errors.New("no buffer at the target matches")
	// ErrBadReply means that an answer has an impossible length or content.
	ErrBadReply = errors.New("bad reply")
	// ErrIncomplete matches every Event.Err: the transfer broke off.
	ErrIncomplete = errors.New("the transfer is incomplete")
	// ErrNoRoute means that no local network or live route leads to the target.
	ErrNoRoute = selector.ErrNoRoute
	// ErrPreferredNI means that the preferred local NI for a peer that is not
	// Multi-Rail is unhealthy. Node.ClearPreferred lets another be chosen.
	ErrPreferredNI = selector.ErrPreferredUnhealthy
	// ErrNoHealthyInterface means that every local NI that leads to the target is
	// down or unhealthy, and ErrSourceDown that Request.Source is down.
	ErrNoHealthyInterface = selector.ErrNoHealthyLocal
	ErrSourceDown         = selector.ErrSourceDown
)

// Error is the failure of a PUT, GET or ping.
type Error struct {
	Op     string // "put", "get", "ping" or "push"
	Target wire.ProcessID
	Stage  lnd.Stage
	// Status is how the last attempt failed, or lnd.OK if none did.
	Status         lnd.Status
	MayHaveArrived bool
	Err            error

	notResent error // why selection found no path for a resend
}

func (e *Error) Error() string {
	var target fmt.Stringer = e.Target
	if e.Target.PID == wire.LustrePID {
		target = e.Target.NID
	}
	text := fmt.Sprintf("%s %s: %s", e.Op, target, e.Reason())
	if e.MayHaveArrived && e.Op == "put" {
		text += " (" + ErrMayHaveArrived.Error() + ")"
	}
	return text
}

// Reason returns the stage and the cause, without the operation and its target.
func (e *Error) Reason() string {
	text := e.Err.Error()
	if staged := (*lnd.Error)(nil); !errors.As(e.Err, &staged) {
		text = string(e.Stage) + ": " + text
	}
	if errors.Is(e.notResent, ErrPreferredNI) {
		text += "; " + e.notResent.Error()
	}
	return text
}

// Unwrap returns the cause and, where they apply, ErrMayHaveArrived and the
// reason that no resend was possible.
func (e *Error) Unwrap() []error {
	causes := []error{e.Err}
	if e.MayHaveArrived {
		causes = append(causes, ErrMayHaveArrived)
	}
	if e.notResent != nil {
		causes = append(causes, e.notResent)
	}
	return causes
}

// incomplete returns the Event.Err of a transfer that broke off.
func incomplete(status lnd.Status, cause error) error {
	if status == lnd.LocalTimeout || status == lnd.RemoteTimeout || status == lnd.NetworkTimeout {
		cause = bothErrors{cause, ErrTimeout}
	}
	return fmt.Errorf("%w: %w", ErrIncomplete, cause)
}

// bothErrors matches two errors, and reads as the first.
type bothErrors struct{ shown, other error }

func (e bothErrors) Error() string   { return e.shown.Error() }
func (e bothErrors) Unwrap() []error { return []error{e.shown, e.other} }

// stageOf returns the stage that a backend's error names, or otherwise.
func stageOf(err error, otherwise lnd.Stage) lnd.Stage {
	if staged := (*lnd.Error)(nil); errors.As(err, &staged) {
		return staged.Stage
	}
	return otherwise
}

// causeOf returns the error of a failed transfer, which a backend may leave out.
func causeOf(r *lnd.Result) error {
	switch {
	case r.Status == lnd.NoMatch:
		return ErrNoMatch
	case r.Err != nil:
		return r.Err
	}
	return errors.New(r.Status.String())
}
