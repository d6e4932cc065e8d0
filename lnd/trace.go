package lnd

import "github.com/lnetgo/lnetgo/wire"

// A Milestone is a point that a dial has passed.
type Milestone uint8

// The milestones, in order. A backend reports those that it can tell apart.
const (
	Resolved    Milestone = iota // the way to the peer's address is known
	Connected                    // the peer's host has taken the connection
	Answered                     // its LNet has answered the greeting
	Established                  // the answer was good, and messages can flow
)

// Progress tells Config.Trace of a milestone in dialling a peer.
type Progress struct {
	Peer   wire.NID
	Passed Milestone
	// These are set with Established.
	HighPort bool     // our source port is above 1023
	KnownAs  wire.NID // our NID as the peer has it, which NAT can change
}

// A Trace follows dials, for diagnosis. It must not block or call the NI.
type Trace func(Progress)

// Report calls t, unless it is nil.
func (t Trace) Report(p Progress) {
	if t != nil {
		t(p)
	}
}
