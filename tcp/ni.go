package tcp

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/internal/backend"
	"github.com/lnetgo/lnetgo/internal/hostnet"
	"github.com/lnetgo/lnetgo/internal/linkwatch"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

// ni is an open interface. Its lock comes before any session's.
type ni struct {
	driver          *Driver
	config          lnd.Config
	handler         lnd.Handler
	addr            netip.Addr
	baseIncarnation uint64 // the time of Open in nanoseconds, with ownMark set

	// These are set by start.
	info         lnd.Info
	link         *linkwatch.Link
	listener     *listener
	admission    *backend.Admission // the listener's, if there is one
	connsPerPeer int

	counters counters
	// Sends find their session in these two, without writing to shared memory.
	newest  atomic.Pointer[session]
	index   sync.Map             // a copy of sessions
	spinner atomic.Pointer[conn] // the one connection that may busy-poll
	tasks   sync.WaitGroup       // sessions, and callbacks that belong to none
	closing sync.Once

	mu       sync.RWMutex
	sessions map[wire.ProcessID]*session // each peer's latest, until it has gone
	replaced map[*session]struct{}       // earlier ones that are still being read
	backoffs backend.Backoffs
	epoch    uint64
	down     bool
	closed   bool
}

var _ lnd.Counting = (*ni)(nil)

func newNI(d *Driver, c lnd.Config, h lnd.Handler) *ni {
	return &ni{
		driver: d, config: c, handler: h, addr: c.NID.Addr(), baseIncarnation: uint64(time.Now().UnixNano()) | ownMark,
		admission: &backend.Admission{Limits: d.limits()},
		sessions:  map[wire.ProcessID]*session{}, replaced: map[*session]struct{}{},
	}
}

func (n *ni) start() error {
	d := n.driver
	n.mu.Lock() // This keeps a change of the link from overtaking its first state.
	link, err := d.links.Watch(n.addr, n.linkChanged)
	n.link, n.down = link, err == nil && !link.Up
	n.mu.Unlock()
	if errors.Is(err, lnd.ErrNoInterface) {
		return &lnd.Error{Stage: lnd.StageOpen, Err: err, Cure: "use a NID that `lnet devices` lists"}
	} else if err != nil {
		return &lnd.Error{Stage: lnd.StageOpen, Err: err}
	}
	n.info = lnd.Info{
		Device: link.Name, NUMANode: hostnet.NUMANode(link.Name),
		Credits: niCredits, PeerCredits: peerCredits, Down: !link.Up,
	}
	if n.connsPerPeer = d.ConnsPerPeer; n.connsPerPeer == 0 {
		n.connsPerPeer = connsForSpeed(hostnet.Speed(link.Name))
	}
	n.info.Shared = d.ownedElsewhere(n.config.NID)
	switch {
	case n.info.Shared && (n.config.Listen || !n.config.PID.IsUser()):
		err = n.inUse(d.port()) // Two stacks under one name would evict each other.
	case n.config.Listen:
		err = d.listen(n)
	}
	if err != nil {
		link.Close()
	}
	return err
}

func (n *ni) inUse(port uint16) error {
	return &lnd.Error{
		Stage: lnd.StageOpen,
		Err:   fmt.Errorf("%w: a kernel LNet or another program has %s on port %d", lnd.ErrInUse, n.config.NID, port),
		Cure:  "use another address, or another port on both ends",
	}
}

func (n *ni) Info() lnd.Info { return n.info }

func (n *ni) Send(tx *lnd.Tx) {
	if err := backend.CheckTx(tx); err != nil {
		n.refuse(tx, backend.Unsendable(err))
		return
	}
	if s := n.lookup(tx.Peer); s != nil && s.send(tx) {
		return
	}
	if r := n.sendFirst(tx); r.Status != lnd.OK {
		n.refuse(tx, r)
	}
}

func (n *ni) lookup(peer wire.ProcessID) *session {
	if s := n.newest.Load(); s != nil && s.peer == peer {
		return s
	}
	found, _ := n.index.Load(peer)
	s, _ := found.(*session)
	return s
}

// sendFirst queues tx for a peer that had no open session, or says why not.
func (n *ni) sendFirst(tx *lnd.Tx) lnd.Result {
	n.mu.Lock()
	defer n.mu.Unlock()
	switch s := n.sessions[tx.Peer]; {
	case n.closed:
		return closedResult()
	case s != nil && s.send(tx):
		return lnd.Result{}
	case n.down:
		return n.linkDownResult()
	case tx.Peer.PID&wire.UserFlag != 0:
		return failure(lnd.RemoteDropped, lnd.StageConnect, "", "%s has no connection to us, and a user process cannot be dialled", tx.Peer)
	case tx.Peer.PID != wire.LustrePID && n.knowsListener(tx.Peer.NID):
		// The dial would fail, and its new incarnation would end the other session.
		return failure(lnd.Rejected, lnd.StageHandshake, "check the PID", "%s %w: its PID is %s, not %s",
			tx.Peer.NID, ErrWrongPeer, wire.LustrePID, tx.Peer.PID)
	}
	s := n.newSession(tx.Peer)
	s.waiting.Push(tx)
	s.startDial(n.backoffs.Get(tx.Peer), tx.Probe)
	return lnd.Result{}
}

// knowsListener reports whether an open session shows that what listens at nid
// has Lustre's PID. It needs n.mu.
func (n *ni) knowsListener(nid wire.NID) bool {
	s := n.sessions[wire.ProcessID{NID: nid, PID: wire.LustrePID}]
	if s == nil {
		return false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	// A node of this module that has dialled us need not be the one that listens.
	return !s.ended && len(s.conns) > 0 && (!s.conns[0].accepted || s.peerIncarnation&ownMark == 0)
}

func closedResult() lnd.Result {
	return failure(lnd.Canceled, lnd.StageTransfer, "", "the interface was closed")
}

func (n *ni) linkDownResult() lnd.Result {
	return failure(lnd.LocalDropped, lnd.StageRoute, "check its cable and `ip link`", "the link of %s is down", n.link.Name)
}

// refuse fails a message that belongs to no epoch.
func (n *ni) refuse(tx *lnd.Tx, r lnd.Result) {
	n.mu.RLock()
	defer n.mu.RUnlock()
	if n.closed {
		go n.handler.Sent(tx, r)
	} else {
		n.tasks.Go(func() { n.handler.Sent(tx, r) })
	}
}

func (n *ni) Abort(peer wire.ProcessID, id uint64) {
	n.mu.RLock()
	defer n.mu.RUnlock()
	if s := n.sessions[peer]; s != nil {
		s.abort(id)
	}
	for s := range n.replaced {
		if s.peer == peer {
			s.abort(id)
		}
	}
}

func (n *ni) Nudge(peer wire.ProcessID) {
	if s := n.lookup(peer); s != nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.nudge()
	}
}

func (n *ni) Disconnect(peer wire.ProcessID) {
	if s := n.lookup(peer); s != nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.end(s.timeoutResult(true), reset)
	}
}

// everySession returns the current and the replaced sessions. It needs n.mu.
func (n *ni) everySession() []*session {
	return slices.AppendSeq(slices.Collect(maps.Values(n.sessions)), maps.Keys(n.replaced))
}

func (n *ni) linkChanged(up bool) {
	if up {
		n.mu.Lock()
		n.down = false
		n.backoffs.Clear()
		n.mu.Unlock()
	}
	n.handler.LinkChanged(up)
	if up {
		return
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.down = true
	for _, s := range n.everySession() {
		s.mu.Lock()
		s.end(n.linkDownResult(), reset)
		s.mu.Unlock()
	}
}

func (n *ni) Close() error {
	n.closing.Do(func() {
		n.link.Close()
		n.mu.Lock()
		n.closed = true
		for _, s := range n.everySession() {
			s.startClose()
		}
		n.mu.Unlock()
		if n.listener != nil {
			n.driver.unlisten(n)
		}
		n.tasks.Wait()
	})
	return nil
}
