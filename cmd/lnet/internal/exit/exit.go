// Package exit gives each error the exit status that it ends a command with.
package exit

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport"
)

// The exit statuses.
const (
	OK      = 0
	Failure = 1 // a peer did not answer, or a transfer or check failed
	Usage   = 2 // bad usage or a bad file
	Host    = 3 // this host cannot do it
)

type statusError struct {
	status int
	err    error // nil if the command has said all there is to say
}

func (e *statusError) Error() string {
	if e.err == nil {
		return ""
	}
	return e.err.Error()
}

func (e *statusError) Unwrap() error { return e.err }

// With makes err, unless it is nil, end the command with that status.
func With(status int, err error) error {
	if err == nil {
		return nil
	}
	return &statusError{status, err}
}

// Usagef returns an error for bad usage or a bad file.
func Usagef(format string, args ...any) error { return With(Usage, fmt.Errorf(format, args...)) }

// Quietly ends a command with that status, and prints nothing more.
func Quietly(status int) error { return &statusError{status: status} }

// Status returns the exit status of err.
func Status(err error) int {
	if err == nil {
		return OK
	}
	if marked, ok := errors.AsType[*statusError](err); ok {
		return marked.status
	}
	for _, cause := range []error{lnd.ErrPrivilege, lnd.ErrNoInterface, lnd.ErrInUse, lnd.ErrMemoryLock, errors.ErrUnsupported, syscall.EMFILE, syscall.ENFILE} {
		if errors.Is(err, cause) {
			return Host
		}
	}
	if errors.Is(err, transport.ErrInvalid) {
		return Usage
	}
	return Failure
}
