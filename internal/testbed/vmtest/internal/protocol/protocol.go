// Package protocol is what a test and the agent in its guest say to each
// other: one JSON value a message, over a virtio serial port. The stream has
// no state, so any test can take over a guest that resumed from a snapshot.
package protocol

import "time"

// Where the agent finds what the host gives it.
const (
	ModuleDir = "/modules" // in the initramfs; loaded in the order of their names
	RootTag   = "root"     // the 9p share of the host's files
)

// A Request goes to the agent. Exactly one of its pointers is set.
type Request struct {
	ID     int
	Resume *Resume `json:",omitempty"` // answered by an exit
	Start  *Start  `json:",omitempty"` // answered by output, then an exit
	Signal *int    `json:",omitempty"` // for the process started with this ID
}

// Resume turns a copy of the snapshot into a guest of its own.
type Resume struct {
	Name    string
	Now     time.Time
	Entropy []byte
}

// Start runs a program.
type Start struct {
	Args, Env []string
	Dir       string
	Stdin     []byte
	UID       int
}

// An Event comes from the agent. The first, with ID 0, says that it has booted.
type Event struct {
	ID             int
	Stdout, Stderr []byte `json:",omitempty"`
	Exit           *int   `json:",omitempty"`
}
