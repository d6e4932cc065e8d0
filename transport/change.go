package transport

import (
	"sync"

	"github.com/lnetgo/lnetgo/transport/internal/peers"
	"github.com/lnetgo/lnetgo/wire"
)

// Change reports news of an interface, a peer or a route to Config.OnChange.
type Change struct {
	Kind ChangeKind
	// NID is the local NID, the peer's NID or the route's gateway.
	NID wire.NID
	// Local is the new preferred NI, or the local end of a silent path or a connection.
	Local wire.NID
	// PID is the process at the other end of a connection. It is wire.AnyPID if the
	// backend cannot tell.
	PID wire.PID
	// Net is a route's remote network.
	Net wire.Net
}

// ChangeKind says what changed.
type ChangeKind string

// The kinds of change.
const (
	InterfaceAdded    ChangeKind = "interface added"
	InterfaceRemoved  ChangeKind = "interface removed"
	InterfaceUp       ChangeKind = "interface up"
	InterfaceDown     ChangeKind = "interface down"
	PeerChanged       ChangeKind = "peer changed" // discovery altered its NIDs; NID is the primary
	PeerInterfaceUp   ChangeKind = "peer interface up"
	PeerInterfaceDown ChangeKind = "peer interface down"
	PeerConnected     ChangeKind = "peer connected"    // the first connection between two NIDs has opened
	PeerDisconnected  ChangeKind = "peer disconnected" // they have all closed
	PathSilent        ChangeKind = "path silent"
	PathRestored      ChangeKind = "path restored"
	PreferredMoved    ChangeKind = "preferred NI moved"
	RouteUp           ChangeKind = "route up"
	RouteDown         ChangeKind = "route down"
)

var changeKinds = [...]ChangeKind{
	peers.PeerChanged: PeerChanged, peers.PeerNIUp: PeerInterfaceUp, peers.PeerNIDown: PeerInterfaceDown,
	peers.PathSilent: PathSilent, peers.PathRestored: PathRestored, peers.RouteUp: RouteUp, peers.RouteDown: RouteDown,
}

// maxQueuedChanges bounds what peers can make wait for a slow Config.OnChange.
const maxQueuedChanges = 1 << 16

// changeQueue holds the changes that have yet to be reported. The first is being reported.
type changeQueue struct {
	mu      sync.Mutex
	changes []Change
}

// notify reports changes one at a time and in order, on a goroutine that holds up no
// connection. It needs the control lock.
func (s *section) notify(c Change) {
	n := s.node
	if n.config.OnChange == nil && n.config.Logger == nil {
		return
	}
	q := &n.changes
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.changes) == maxQueuedChanges {
		n.counters.refusedChanges.Add(1)
		s.warn("dropped news of a change: OnChange is too slow", "change", c.Kind, "nid", c.NID)
		return
	}
	if q.changes = append(q.changes, c); len(q.changes) == 1 {
		n.background.Go(n.reportChanges)
	}
}

func (n *Node) reportChanges() {
	q := &n.changes
	q.mu.Lock()
	c := q.changes[0]
	q.mu.Unlock()
	advance := func() (more bool) {
		q.mu.Lock()
		defer q.mu.Unlock()
		if q.changes = q.changes[1:]; len(q.changes) == 0 {
			q.changes = nil
			return false
		}
		c = q.changes[0]
		return true
	}
	more := true
	defer func() {
		if more && advance() { // OnChange has ended its goroutine
			n.background.Go(n.reportChanges)
		}
	}()
	for ; more; more = advance() {
		n.logChange(c)
		if n.config.OnChange != nil {
			n.callBack(action{callFunc, func() { n.config.OnChange(c) }})
		}
	}
}

func (n *Node) logChange(c Change) {
	details := []any{"nid", c.NID}
	if c.Local.IsValid() {
		details = append(details, "local", c.Local)
	}
	if c.Net != 0 {
		details = append(details, "net", c.Net)
	}
	switch c.Kind {
	case InterfaceDown, PeerInterfaceDown, PathSilent, PreferredMoved, RouteDown:
		n.log.Warn(string(c.Kind), details...)
	case PeerConnected, PeerDisconnected: // the backends log them
	default:
		n.log.Info(string(c.Kind), details...)
	}
}
