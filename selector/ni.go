package selector

import (
	"math"
	"sync"
	"sync/atomic"

	"github.com/lnetgo/lnetgo/wire"
)

// state is all that the usual selection reads of an interface.
type state struct {
	// status holds the health that the interface has lost, and its flags. It is usually zero.
	status  atomic.Uint32
	credits atomic.Int32
}

const (
	lostHealthMask = 1<<10 - 1
	flagDown       = 1 << 10
	flagRemoved    = 1 << 11
	flagSuspect    = 1 << 12 // some pair with this peer NI is suspect

	unusable = flagDown | flagRemoved
)

func (st *state) setFlag(flag uint32, on bool) {
	if on {
		st.status.Or(flag)
	} else {
		st.status.And(^flag)
	}
}

func healthOf(status uint32) int { return MaxHealth - int(status&lostHealthMask) }

// changeHealth replaces the health h with next(h), kept within its range.
func (st *state) changeHealth(next func(h int) int) {
	for {
		old := st.status.Load()
		h := min(max(next(healthOf(old)), 0), MaxHealth)
		if st.status.CompareAndSwap(old, old&^lostHealthMask|uint32(MaxHealth-h)) {
			return
		}
	}
}

// A stateLine is one cache line with the states of one peer's NIs. A selection then
// reads them together, and messages to different peers write to different lines.
type stateLine struct {
	states [7]state
	used   int
}

// takeState gives a new interface its state, beside a sibling's if there is room.
func (ni *PeerNI) takeState(siblings []*PeerNI) {
	for _, sibling := range siblings {
		if sibling != nil && sibling.line.used < len(sibling.line.states) {
			ni.line = sibling.line
			break
		}
	}
	if ni.line == nil {
		ni.line = new(stateLine)
	}
	ni.state = &ni.line.states[ni.line.used]
	ni.line.used++
}

// NI is what a Local and a PeerNI have in common.
type NI struct {
	nid    wire.NID
	state  *state
	policy atomic.Pointer[resolved] // nil if no policy matches

	// Owner is for the caller's own state. The selector never reads it.
	Owner any
}

// NID returns the interface's address.
func (c *NI) NID() wire.NID { return c.nid }

// Health returns a value from 0 to MaxHealth.
func (c *NI) Health() int { return healthOf(c.state.status.Load()) }

// SetHealth forces the health to h, or to the nearest value in range.
func (c *NI) SetHealth(h int) { c.state.changeHealth(func(int) int { return h }) }

// Down reports whether the interface was set down or has been removed.
func (c *NI) Down() bool { return c.state.status.Load()&unusable != 0 }

// SetDown records that the link is lost or announced down, or that it is back.
func (c *NI) SetDown(down bool) { c.state.setFlag(flagDown, down) }

// Removed reports whether the interface has left its Selector.
func (c *NI) Removed() bool { return c.state.status.Load()&flagRemoved != 0 }

// Credits returns what SetCredits last published.
func (c *NI) Credits() int { return int(c.state.credits.Load()) }

// SetCredits publishes how much room the interface has. Only differences count, so
// it may be minus the number of messages under way.
func (c *NI) SetCredits(n int) {
	c.state.credits.Store(int32(min(max(n, math.MinInt32), math.MaxInt32)))
}

// Priority returns the priority that a policy gives the interface, if any does.
func (c *NI) Priority() (int, bool) { return c.resolved().nid.get() }

// NetPriority returns the priority that a policy gives the interface's network,
// if any does.
func (c *NI) NetPriority() (int, bool) { return c.resolved().net.get() }

func (c *NI) resolved() *resolved {
	if r := c.policy.Load(); r != nil {
		return r
	}
	return &noPolicy
}

// Local is an interface of this node.
type Local struct {
	NI
	own      state
	received atomic.Uint32 // rises when messages arrive, for H5
	counted  atomic.Bool   // received has risen since the last Tick
	alone    atomic.Bool   // it is the node's only interface
	slot     uint8
	numaNode int

	mu sync.Mutex
	// Two generations of the incidents charged, so that the set stays bounded.
	incidents, oldIncidents map[uint64]struct{}
	receivedAtTimeout       atomic.Uint32
}

// SetCredits publishes the interface's credits only if that can change a selection, since
// all cores read the value. It ignores a change of less than an eighth in the number of
// messages under way, and does nothing for a node's only interface.
func (l *Local) SetCredits(n int) {
	if old := l.Credits(); !l.alone.Load() && max(n-old, old-n) > max(-old/8, 0) {
		l.NI.SetCredits(n)
	}
}

func (l *Local) bit() localSet { return 1 << (l.slot % MaxLocals) }

// PeerNI is an interface of a peer.
type PeerNI struct {
	// Lookup and Select find all they need in the first cache line.
	peer   atomic.Pointer[Peer]
	pid    wire.PID
	serial uint32 // names it in a History
	NI

	preferred atomic.Pointer[Local] // used only in the NI that preferredHolder returns
	suspectBy atomic.Uint64         // a localSet
	heardBy   atomic.Uint64         // a localSet
	everHeard atomic.Bool
	avoided   atomic.Pointer[[]*Route] // see SetAvoided
	line      *stateLine               // holds the state
	_         [8]byte                  // fills two cache lines, which makes the allocator align it
}

// ID returns the address to send to. Its PID is wire.LustrePID unless the peer's
// has the user flag.
func (ni *PeerNI) ID() wire.ProcessID { return wire.ProcessID{NID: ni.nid, PID: ni.pid} }

// Peer returns the present record of the interface's node. A removed interface
// keeps the record from the time of its removal, which may not list it.
func (ni *PeerNI) Peer() *Peer { return ni.peer.Load() }

// EverHeard reports whether a message has ever come from the interface.
func (ni *PeerNI) EverHeard() bool { return ni.everHeard.Load() }

func unlessRemoved(l *Local) *Local {
	if l == nil || l.Removed() {
		return nil
	}
	return l
}
