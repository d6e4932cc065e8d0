package ops

import "github.com/lnetgo/lnetgo/lnd"

// maxMoves bounds the changes of path that cost a message no retry.
const maxMoves = 16

// Retry decides whether a message gets another attempt. Responses and forwarded
// messages have one too, although they are not operations.
type Retry struct {
	// Left is the number of resends that the message may still have.
	Left uint8
	// Moves counts its changes of path that cost no resend.
	Moves uint8
	// Repeatable says that the target may get the message twice.
	Repeatable bool
	// Once allows no further attempt after one has failed, not even a free move.
	Once bool
	// Arrived says that some attempt may have reached the target.
	Arrived bool
	// Resent says that the message has had a resend.
	Resent bool
}

// CanMove reports whether the message has a free move left.
func (r *Retry) CanMove() bool { return r.Moves < maxMoves }

// Step is what follows a failed attempt.
type Step uint8

// The steps.
const (
	Fail    Step = iota
	Move         // to another path, at no cost
	Restart      // on whichever path is best, at no cost: the node withdrew it, and the other path has gone
	Resend       // at the cost of one retry
)

// Circumstances are what the node knows about a failed attempt, beyond its result.
type Circumstances struct {
	// Withdrawn says that the node aborted the attempt in order to move it.
	Withdrawn bool
	// PathFailed says that the path was known to be bad, so the message is not at fault.
	PathFailed bool
	// HasOtherPath is asked only if a move is in question.
	HasOtherPath func() bool
}

// After decides on the step that follows a failure, and spends the retry of a Resend.
func (r *Retry) After(failure *lnd.Result, c Circumstances) Step {
	status := failure.Status
	blameless := c.Withdrawn || c.PathFailed || status == lnd.Canceled
	switch {
	case r.Once || failure.MayHaveArrived && !r.Repeatable || status >= lnd.NoMatch:
		return Fail
	case blameless && r.CanMove() && c.HasOtherPath():
		return Move
	case c.Withdrawn && status == lnd.Canceled:
		return Restart
	case r.Left > 0 && status != lnd.Canceled && (r.Repeatable || status <= lnd.RemoteDropped):
		r.Left--
		return Resend
	}
	return Fail
}
