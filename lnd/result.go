package lnd

import (
	"fmt"
	"strings"
)

// Result is the outcome of a send or a receive. The zero value is success.
type Result struct {
	Status Status
	// MayHaveArrived reports that the peer can have received all of a message
	// whose send failed or was cancelled. When in doubt, it is true.
	MayHaveArrived bool
	// Replied reports that a direct GET has stored Length bytes in Tx.Sink.
	Replied bool
	Length  int
	// Epoch is the one that carried the message or failed it, or zero if none did.
	Epoch uint64
	// Err is the cause of a failure, normally an *Error. After NI.Abort it names
	// the stage that the message had reached.
	Err error
}

// Status says how a transfer ended, and whose fault a failure was. Beyond the
// four ways of failing to reach a peer, the values are the kernel's.
type Status uint8

// The transport resends a message that cannot have arrived after any status from
// AddressError to RemoteDropped.
const (
	OK Status = iota

	AddressError // the NID gives no usable address
	Unreachable  // there is no route to the host or its network
	ConnectError // refused, reset or timed out while connecting
	Rejected     // the peer refused the handshake

	LocalInterrupt // a local operation was interrupted
	LocalDropped   // the local link or adapter is down
	LocalAborted   // the backend gave the message up, as when its NI is removed
	LocalNoRoute   // the local interface has no usable address
	LocalTimeout   // the message never left the queue
	RemoteDropped  // the connection closed, or there is none and none may be dialled

	LocalError     // a local fault that would recur, such as a missing privilege
	RemoteError    // the peer reported an error or broke the protocol
	RemoteTimeout  // the peer is there but makes no progress
	NetworkTimeout // nothing is acknowledged; either end may be the cause

	Canceled   // by NI.Abort or NI.Close; nobody is at fault
	NoMatch    // nothing at the peer matched a direct GET
	Unexpected // of no known kind; never resent, and nobody is charged
)

var statusNames = [...]string{
	"ok", "address_error", "unreachable", "connect_error", "connection_rejected",
	"local_interrupt", "local_dropped", "local_aborted", "local_no_route", "local_timeout", "remote_dropped",
	"local_error", "remote_error", "remote_timeout", "network_timeout",
	"canceled", "no_match", "unexpected",
}

// String returns the name that lnetctl uses, such as local_timeout.
func (s Status) String() string {
	if int(s) < len(statusNames) {
		return statusNames[s]
	}
	return fmt.Sprintf("status_%d", uint8(s))
}

// ParseStatus is the inverse of Status.String, in any letter case.
func ParseStatus(name string) (Status, error) {
	for s, known := range statusNames {
		if strings.EqualFold(name, known) {
			return Status(s), nil
		}
	}
	return 0, fmt.Errorf("unknown status %q: use one of %s", name, strings.Join(statusNames[1:], ", "))
}
