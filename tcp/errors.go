package tcp

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"syscall"

	"github.com/lnetgo/lnetgo/lnd"
)

// These are the ways in which a handshake fails, for errors.Is. An earlier failure
// wraps the system's error, such as syscall.ECONNREFUSED, and a timeout wraps
// os.ErrDeadlineExceeded.
var (
	// ErrHungUp means that the listener closed the connection and said nothing,
	// as it does for a NID that it lacks. If it likely refused our source port,
	// the error wraps lnd.ErrPrivilege or lnd.ErrLimit as well.
	ErrHungUp = errors.New("closed the connection without an answer")
	// ErrNotLNet means that the listener speaks another protocol.
	ErrNotLNet = errors.New("does not speak LNet")
	// ErrWrongPeer means that the answer came from another NID or PID.
	ErrWrongPeer = errors.New("answered under another name")
	// ErrVersion means that the two ends share no protocol version.
	ErrVersion = errors.New("has no protocol version in common with us")
	// ErrRefused means that the listener answered with a refusal each time.
	ErrRefused = errors.New("refused the connection")
	// ErrWrongSource comes with ErrRefused from a node of this module that sees
	// another address than our NID's, as it does through NAT.
	ErrWrongSource = errors.New("the NID does not match the source address or the network")
)

const privilegeCure = "run as root or with CAP_NET_BIND_SERVICE"

func failure(status lnd.Status, stage lnd.Stage, cure, format string, args ...any) lnd.Result {
	return lnd.Result{Status: status, Err: &lnd.Error{Stage: stage, Err: fmt.Errorf(format, args...), Cure: cure}}
}

// cause strips the descriptor's name and addresses from a system error.
func cause(err error) error {
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return errno
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return os.ErrDeadlineExceeded
	}
	return err
}

func isHangUp(err error) bool {
	return err == io.EOF || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)
}

func isOutOfDescriptors(err error) bool {
	return errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE)
}

func failedCall(err error) string {
	if call, ok := errors.AsType[*os.SyscallError](err); ok {
		return call.Syscall
	}
	return ""
}

// connectFailure explains why there is no TCP connection from local to remote.
func connectFailure(err error, local netip.Addr, remote netip.AddrPort) lnd.Result {
	errno := cause(err)
	switch {
	case isOutOfDescriptors(err):
		return failure(lnd.LocalError, lnd.StageConnect, "raise the limit with ulimit -n", "%w: %w", lnd.ErrLimit, errno)
	case failedCall(err) == "bind" && errno == syscall.EADDRNOTAVAIL:
		return failure(lnd.LocalNoRoute, lnd.StageRoute, "check that the interface still has it", "cannot use the address %s: %w", local, errno)
	}
	switch errno {
	case syscall.ENETDOWN:
		return failure(lnd.LocalDropped, lnd.StageRoute, "check the link", "cannot send from %s: %w", local, errno)
	case syscall.EHOSTUNREACH, syscall.EHOSTDOWN:
		return failure(lnd.Unreachable, lnd.StageRoute, "check that the host is up and that no firewall rejects the port",
			"cannot reach %s from %s: %w", remote, local, errno)
	case syscall.ENETUNREACH, syscall.EINVAL, syscall.EACCES, syscall.EPERM: // The last three come from black-hole and prohibited routes.
		return failure(lnd.Unreachable, lnd.StageRoute, "check the address and this host's IP routes",
			"no route from %s to %s: %w", local, remote.Addr(), errno)
	case syscall.ECONNREFUSED:
		return failure(lnd.ConnectError, lnd.StageConnect, "check that LNet is up there, on that acceptor port, and that no firewall rejects it",
			"%s: %w", remote, errno)
	case syscall.ETIMEDOUT, os.ErrDeadlineExceeded:
		return failure(lnd.ConnectError, lnd.StageConnect, silentPortCure, "no answer from %s: %w", remote, errno)
	case syscall.ECONNRESET, syscall.ECONNABORTED:
		return failure(lnd.ConnectError, lnd.StageConnect, "", "%s: %w", remote, errno)
	case syscall.EADDRNOTAVAIL, syscall.EADDRINUSE:
		return failure(lnd.LocalError, lnd.StageConnect, morePortsCure, "%w: %s has no free source port towards %s", lnd.ErrLimit, local, remote)
	}
	return failure(lnd.LocalError, lnd.StageConnect, "", "%s: %w", remote, err)
}

const (
	silentPortCure = "check that the host is up and that no firewall drops the port"
	mutePortCure   = "check that what listens on that port is LNet"
	morePortsCure  = "spread the nodes over more addresses"
)

// A refusal is a listener's reason to turn a HELLO down. We send it to any dialer
// that cannot be a kernel, in the unused DstIncarnation of an answer of type NONE,
// so the values must not change.
type refusal uint64

const (
	notRefused refusal = iota
	refusedRace
	refusedNotAllowed
	refusedAddress
	refusedMaxConns
	refusedMaxPerAddress
	refusedClosing
)

var refusals = map[refusal]struct {
	why     string
	cure    string // for the dialer
	setting string // for the listener's log
	atLimit bool
}{
	refusedNotAllowed: {"the NID is not among those allowed", "add it to the peer's --allow list", "Allow (--allow)", false},
	refusedAddress:    {ErrWrongSource.Error(), "if NAT is on the path, let the peer allow NAT", "AllowNAT (--allow-nat)", false},
	refusedMaxConns:   {"too many connections", "raise the peer's MaxConns", "MaxConns (--limit connections)", true},
	refusedMaxPerAddress: {
		"too many connections from one address", "raise the peer's MaxConnsPerAddress",
		"MaxConnsPerAddress (--limit connections-per-address)", true,
	},
}
