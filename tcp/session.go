package tcp

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/internal/backend"
	"github.com/lnetgo/lnetgo/internal/sockwire"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

// A session is one epoch: the dial and the connections to one peer.
//
//	open --NI.Close--> closing --all delivered--> ended --> gone from the NI
//	  \______________ any failure ________________/
type session struct {
	ni    *ni
	peer  wire.ProcessID
	epoch uint64

	reports    *backend.Notifier // orders the path reports of all the peer's sessions
	workers    sync.WaitGroup    // readers and the dialer
	settled    chan struct{}     // closed once ended and no writer is left
	wakeDialer chan struct{}     // tells the dialer to look at the session again

	unflushed atomic.Bool // there is output for the spinner

	mu         sync.Mutex
	closing    bool
	ended      bool
	closeMode  closeMode
	result     lnd.Result // why it ended
	conns      []*conn
	onlyChoice [frameClasses]*conn // what pick returns, or nil if that depends on the backlog
	waiting    lnd.Queue           // for the first connection
	unreported lnd.Queue           // lone messages that have left; see sendLone
	sentTimer  *time.Timer
	sentArmed  bool

	writers   int       // goroutines that own a connection's output
	callbacks int       // goroutines that are making Sent callbacks
	idle      sync.Cond // signals that either count is zero, once the session has ended
	reporting []*sentBatch

	corks            int    // readers that will flush when their callbacks are done
	batches          uint64 // how often a reader has corked, which shows that the peer is alive
	uncorkedFor      int    // batches during which sends do not wait for a reader
	spinner          *conn  // the reader that busy-polls, and so writes too
	callbacksWatched bool   // checkCallbacks is due

	version         uint32 // of all its connections
	peerIncarnation uint64
	dial            dialState
	watch           watchState
}

// newSession begins an epoch for a peer whose last session, if any, has ended. It
// needs n.mu. The session is returned locked, since senders find it without n.mu.
func (n *ni) newSession(peer wire.ProcessID) *session {
	n.epoch++
	s := &session{ni: n, peer: peer, epoch: n.epoch, settled: make(chan struct{}), wakeDialer: make(chan struct{}, 1)}
	s.idle.L = &s.mu
	s.mu.Lock()
	if last := n.sessions[peer]; last != nil {
		n.replaced[last] = struct{}{}
		s.reports, s.watch.silent = last.reports, last.watch.silent
	} else {
		s.reports, s.watch.silent = new(backend.Notifier), n.backoffs.Get(peer).Silent
	}
	n.sessions[peer] = s
	n.index.Store(peer, s)
	n.newest.Store(s)
	n.tasks.Add(1)
	return s
}

// ownMark is set in our incarnations, which peers compare only for equality. A
// kernel's is a time in nanoseconds, and so lacks it until the year 2262. It tells
// a listener that the dialer will understand the reason for a refusal.
const ownMark = 1 << 63

// incarnation returns the value for the session's HELLOs, which differs for each
// epoch. A peer may still hold the connections of an earlier one, if our resets
// never reached it. It then drops those, and does not refuse the new ones as
// duplicates.
func (s *session) incarnation() uint64 { return s.ni.baseIncarnation + s.epoch }

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// send takes tx, unless the session is no longer open.
func (s *session) send(tx *lnd.Tx) bool {
	s.mu.Lock()
	if s.ended || s.closing {
		s.mu.Unlock()
		return false
	}
	switch c := s.enqueue(tx); {
	case c == nil || c.writing || s.leavesToReader():
	case tx.Lone:
		c.sendLone(tx)
	default:
		c.startWriter()
	}
	s.mu.Unlock()
	return true
}

// leavesToReader reports whether new output can wait for a reader, which will
// write it when its callbacks are done. It needs the lock.
func (s *session) leavesToReader() bool {
	if s.corks == 0 || s.uncorkedFor > 0 {
		return false
	}
	s.watchCallbacks()
	return true
}

// enqueue returns the connection that tx now waits on, if any.
func (s *session) enqueue(tx *lnd.Tx) *conn {
	if len(s.conns) == 0 {
		s.waiting.Push(tx)
		if tx.Probe {
			s.dial.probeWaiting = true
			signal(s.wakeDialer)
		}
		return nil
	}
	if err := backend.CheckSmallNIDs(tx); err != nil && s.version != sockwire.V4 {
		s.complete(tx, backend.Unsendable(err))
		return nil
	}
	if tx.Header.Portal == wire.PingPortal && tx.Header.Type == wire.Put && s.conns[0].alias.IsValid() {
		s.complete(tx, failure(lnd.Unexpected, lnd.StageDiscovery, "", "%w, %s", lnd.ErrTranslated, s.conns[0].alias))
		return nil
	}
	frameClass := smallFrame
	if s.conns[0].outFormat.IsBulk(int(tx.Header.PayloadLength)) && !tx.Probe {
		frameClass = bulkFrame
	}
	c := s.onlyChoice[frameClass]
	if c == nil {
		c = s.pick(frameClass)
	}
	c.queue.Push(tx)
	c.backlog += c.frameSize(tx)
	return c
}

// A frameClass is a kind of frame, for the choice of a connection.
type frameClass int

const (
	smallFrame frameClass = iota
	bulkFrame
	noopFrame
	frameClasses
)

// preference ranks the connection types for each class. A receiver takes any frame
// on any connection, so the lowest rank can still be used.
var preference = [...][4]int{
	smallFrame: {sockwire.ConnControl: 3, sockwire.ConnAny: 2, sockwire.ConnBulkOut: 1},
	bulkFrame:  {sockwire.ConnBulkOut: 3, sockwire.ConnAny: 2, sockwire.ConnControl: 1},
	noopFrame:  {sockwire.ConnBulkIn: 3, sockwire.ConnControl: 2, sockwire.ConnAny: 1},
}

// pick returns the connection of the highest rank, and among equals the one with the
// least backlog.
func (s *session) pick(l frameClass) *conn {
	best, rank := s.conns[0], &preference[l]
	for _, c := range s.conns[1:] {
		if d := rank[c.kind] - rank[best.kind]; d > 0 || d == 0 && c.backlog < best.backlog {
			best = c
		}
	}
	return best
}

func (s *session) count(kind sockwire.ConnType) (n int) {
	for _, c := range s.conns {
		if c.kind == kind {
			n++
		}
	}
	return n
}

// lacksBulk reports whether kind is a bulk type of which a connected session has
// none. No limit refuses that one: a kernel that lacks it logs errors and dials
// again and again, and in version 4 Lustre 2.16 and 2.17.0 can reach an assertion.
func (s *session) lacksBulk(kind sockwire.ConnType) bool {
	return !s.ended && len(s.conns) > 0 && !isFirst(kind) && s.count(kind) == 0
}

// attach adds a connection whose handshake is done, and starts its reader.
func (s *session) attach(c *conn, hello *sockwire.Hello) {
	s.version, s.peerIncarnation = hello.Version, hello.SrcIncarnation
	if s.conns = append(s.conns, c); len(s.conns) == 1 && s.ni.config.ReportOpened {
		s.reports.Post(func() { s.ni.handler.PathChanged(s.peer, lnd.Opened, lnd.Result{Epoch: s.epoch}) })
	}
	for l := range frameClasses {
		if s.onlyChoice[l] = s.pick(l); s.count(s.onlyChoice[l].kind) > 1 {
			s.onlyChoice[l] = nil
		}
	}
	s.ni.counters.Add(backend.Connections, 1)
	s.setSilent(false)
	signal(s.wakeDialer)
	for s.waiting.Len() > 0 {
		s.enqueue(s.waiting.Pop())
	}
	if c.hasOutput() {
		c.startWriter()
	}
	c.mustSync.Store(true) // The session may be closing.
	s.workers.Go(c.readLoop)
}

func (s *session) endWriter() {
	if s.writers--; s.writers == 0 && s.ended {
		s.idle.Broadcast()
	}
}

func (s *session) abort(id uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range s.conns {
		c.abortReceive(id)
	}
	if s.ended {
		return // Its sends are failing already.
	}
	if tx := s.waiting.Remove(id); tx != nil {
		s.complete(tx, s.dialProgress(lnd.Canceled))
		return
	}
	for _, c := range s.conns {
		if c.backlog > 0 {
			c.aborts = append(c.aborts, id)
			c.interruptWriter()
		}
	}
}

// setSilent reports a change between Silent and Responsive.
func (s *session) setSilent(silent bool) {
	if s.watch.silent == silent || s.ended {
		return
	}
	s.watch.silent = silent
	state := lnd.Responsive
	if silent {
		state = lnd.Silent
		s.ni.counters.silences.Add(1)
	}
	s.reports.Post(func() { s.ni.handler.PathChanged(s.peer, state, lnd.Result{Epoch: s.epoch}) })
}
