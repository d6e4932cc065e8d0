package wire

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/lnetgo/lnetgo/internal/escape"
)

// PID tells apart the LNet instances that share a NID.
type PID uint32

const (
	// LustrePID is the PID of every kernel node, and the one that kernels
	// ping, discover and dial.
	LustrePID PID = 12345
	// UserFlag marks a PID as a user-space peer, which kernels never dial.
	UserFlag PID = 0x80000000
	// AnyPID is the wildcard of match entries. It never goes on the wire.
	AnyPID PID = 0xffffffff

	anyPIDText = "LNET_PID_ANY"
)

// IsUser reports whether p has the user flag and is not the wildcard.
func (p PID) IsUser() bool { return p&UserFlag != 0 && p != AnyPID }

// String returns the PID as Lustre prints it: "12345", "U40000" with the user
// flag, or "LNET_PID_ANY".
func (p PID) String() string {
	switch {
	case p == AnyPID:
		return anyPIDText
	case p.IsUser():
		return "U" + strconv.FormatUint(uint64(p&^UserFlag), 10)
	}
	return strconv.FormatUint(uint64(p), 10)
}

// ProcessID names one LNet instance, as reached through one of its NIDs.
type ProcessID struct {
	NID NID
	PID PID
}

// String returns PID-NID, as in "12345-192.0.2.1@tcp".
func (id ProcessID) String() string { return id.PID.String() + "-" + id.NID.String() }

// ParseProcessID reads what String writes. A NID alone means LustrePID, and
// "*" is the wildcard on either side of the dash.
func ParseProcessID(s string) (ProcessID, error) {
	id := ProcessID{PID: LustrePID}
	nidText := s
	if pidText, rest, ok := strings.Cut(s, "-"); ok {
		// A dash after anything else is part of a mistyped NID.
		if pid, ok := parsePID(strings.ToUpper(strings.TrimSpace(pidText))); ok {
			id.PID, nidText = pid, rest
		} else if _, err := ParseNID(rest); err == nil {
			return ProcessID{}, fmt.Errorf("invalid process id %s: %s is not a PID; write one such as 12345 or U40000", escape.Quote(s), escape.Quote(pidText))
		}
	}
	if err := assign(&id.NID, parsePrintedNID, nidText); err != nil {
		return ProcessID{}, err
	}
	return id, nil
}

func parsePID(s string) (PID, bool) {
	if s == anyPIDText || s == "*" {
		return AnyPID, true
	}
	if digits, ok := strings.CutPrefix(s, "U"); ok {
		v, err := strconv.ParseUint(digits, 10, 31)
		return PID(v) | UserFlag, err == nil
	}
	v, err := strconv.ParseUint(s, 10, 32)
	return PID(v), err == nil
}
