package lnd

import "errors"

// Causes that lie with this host. Backends wrap them, for errors.Is.
var (
	ErrPrivilege   = errors.New("missing privilege")
	ErrNoInterface = errors.New("no such interface or device")
	ErrInUse       = errors.New("NID is in use")
	ErrMemoryLock  = errors.New("locked memory limit is too low")
	ErrLimit       = errors.New("limit reached")
)

// ErrTranslated is why a backend keeps a push from a peer that knows this NI by
// another NID, as through NAT. That NID may be another LNet's, whose record at the
// peer the push would replace. The status is Unexpected.
var ErrTranslated = errors.New("the peer knows us by another NID")

// Stage is how far a message or an interface had come when it failed.
type Stage string

// The stages, in order.
const (
	StageOpen      Stage = "open"      // bringing up the local interface
	StageRoute     Stage = "route"     // finding a way to the peer's address
	StageConnect   Stage = "connect"   // the TCP or rdma_cm connection
	StageHandshake Stage = "handshake" // acceptor request and HELLO, or CONNREQ
	StageDiscovery Stage = "discovery" // the ping and push that precede other traffic
	StageTransfer  Stage = "transfer"  // moving the message
	StageResponse  Stage = "response"  // waiting for the ACK or REPLY
)

// Error is a backend's account of a failure.
type Error struct {
	Stage Stage
	// Err is the cause. It wraps the system's error where there is one.
	Err error
	// Cure says what the user might do about it, and may be empty.
	Cure string
}

func (e *Error) Error() string {
	text := string(e.Stage) + ": " + e.Err.Error()
	if e.Cure != "" {
		text += "; " + e.Cure
	}
	return text
}

func (e *Error) Unwrap() error { return e.Err }
