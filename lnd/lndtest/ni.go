package lndtest

import (
	"cmp"
	"errors"
	"slices"
	"sync"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

var (
	errAborted  = errors.New("aborted")
	errClosed   = errors.New("the interface is closed")
	errLinkDown = errors.New("the link is down")
	errNoDial   = errors.New("no connection, and a user-space peer is never dialled")
	errNoMatch  = errors.New("nothing at the peer matched")
	errNoRoute  = errors.New("the peer is on another network")
	errRefused  = errors.New("connection refused")
	errRejected = errors.New("the peer refused the handshake")
	errReset    = errors.New("connection closed by the peer")
	errScripted = errors.New("scripted failure")
	errTimedOut = errors.New("timed out")
)

func failure(status lnd.Status, stage lnd.Stage, cause error) lnd.Result {
	return lnd.Result{Status: status, Err: &lnd.Error{Stage: stage, Err: cause}}
}

// An ni makes its callbacks from two goroutines, each alive only while it has
// work: the reporter (Sent, PathChanged, LinkChanged, in order) and the reader
// (Arrived, Received). So, as on a real network, an answer can overtake a Sent.
type ni struct {
	net     *Network
	site    *site
	id      wire.ProcessID
	config  lnd.Config
	info    lnd.Info
	handler lnd.Handler
	rdma    bool

	// Bound once, since a go statement on a method allocates.
	reportFunc, readFunc func()

	// The rest is guarded by net.mu.
	conns   map[wire.ProcessID]*conn
	silent  map[wire.ProcessID]bool // Silent has been reported and not withdrawn
	regions map[*byte]bool
	epoch   uint64
	dials   uint64
	closed  bool

	events, spare []event
	reporting     bool

	firstReady, lastReady *conn // connections that have work for the reader
	reading               bool

	owed    int // callbacks that Close must wait for
	settled sync.Cond
}

func newNI(n *Network, s *site, c lnd.Config, h lnd.Handler) *ni {
	i := &ni{
		net: n, site: s, config: c, info: s.info, handler: h,
		id:    wire.ProcessID{NID: c.NID, PID: c.PID},
		rdma:  c.NID.Net().Type() == wire.O2IB,
		conns: map[wire.ProcessID]*conn{}, silent: map[wire.ProcessID]bool{}, regions: map[*byte]bool{},
	}
	i.info.Credits = cmp.Or(i.info.Credits, 256)
	i.info.PeerCredits = cmp.Or(i.info.PeerCredits, 8)
	i.info.Shared = s.listener != nil
	i.info.Down = s.down
	i.reportFunc, i.readFunc = i.report, i.read
	i.settled.L = &n.mu
	return i
}

func (i *ni) Info() lnd.Info { return i.info }

func (i *ni) Send(tx *lnd.Tx) {
	i.net.mu.Lock()
	defer i.net.mu.Unlock()
	if !i.admit(tx) {
		return
	}
	c := i.conns[tx.Peer]
	if c != nil && c.abandoned() {
		c.end(failure(lnd.RemoteDropped, lnd.StageTransfer, errReset), afterReading)
		c = nil
	}
	if c == nil {
		if tx.Peer.PID.IsUser() {
			i.sent(tx, failure(lnd.RemoteDropped, lnd.StageConnect, errNoDial))
			return
		}
		i.dials++
		c = i.newConn(tx.Peer)
	}
	m := i.net.pool.message(tx)
	if i.rdma && tx.Header.Type == wire.Get && tx.Sink.Len() > 0 {
		m.kind, m.get = directGet, tx.ID
	}
	c.queue.push(m)
	c.advance()
}

// admit fails a message that is not to reach a connection.
func (i *ni) admit(tx *lnd.Tx) bool {
	switch {
	case i.closed:
		i.sent(tx, failure(lnd.Canceled, lnd.StageTransfer, errClosed))
	case i.site.down:
		i.sent(tx, failure(lnd.LocalDropped, lnd.StageTransfer, errLinkDown))
	case tx.Payload.Len() > wire.MTU || tx.Payload.Len() != int(tx.Header.PayloadLength):
		i.sent(tx, failure(lnd.LocalError, lnd.StageTransfer, wire.ErrBadHeader))
	default:
		return true
	}
	return false
}

// withConn runs f on the connection to peer, if there is one.
func (i *ni) withConn(peer wire.ProcessID, f func(*conn)) {
	i.net.mu.Lock()
	defer i.net.mu.Unlock()
	if c := i.conns[peer]; c != nil {
		f(c)
	}
}

func (i *ni) Abort(peer wire.ProcessID, id uint64) {
	i.withConn(peer, func(c *conn) { c.abort(id) })
}

func (i *ni) Nudge(peer wire.ProcessID) {
	i.withConn(peer, func(c *conn) {
		c.unacknowledged = c.unacknowledged || c.severed()
		c.advance()
	})
}

func (i *ni) Disconnect(peer wire.ProcessID) {
	i.withConn(peer, func(c *conn) { c.timeOut(lnd.NetworkTimeout) })
}

func (i *ni) Close() error {
	i.net.mu.Lock()
	defer i.net.mu.Unlock()
	if !i.closed {
		delete(i.site.nis, i.id.PID)
		if i.site.listener == i {
			i.site.listener = nil
		}
		i.endAll(failure(lnd.Canceled, lnd.StageTransfer, errClosed), gracefully)
		i.net.registered -= len(i.regions)
		clear(i.regions)
		i.closed = true
		i.wakeReader()
	}
	for i.owed > 0 {
		i.settled.Wait()
	}
	return nil
}

func (i *ni) endAll(r lnd.Result, how ending) {
	for _, c := range i.conns {
		c.end(r, how)
	}
}

// Counters implements lnd.Counting.
func (i *ni) Counters() map[string]uint64 {
	i.net.mu.Lock()
	defer i.net.mu.Unlock()
	return map[string]uint64{"connections": uint64(len(i.conns)), "dials_total": i.dials}
}

// repay notes that a callback counted in owed has returned.
func (i *ni) repay(callbacks int) {
	if i.owed -= callbacks; i.owed == 0 && i.closed {
		i.settled.Broadcast()
	}
}

type eventKind uint8

const (
	sentEvent eventKind = iota
	pathEvent
	linkEvent
)

// An event is a callback that waits for the reporter.
type event struct {
	kind   eventKind
	owed   bool
	up     bool
	state  lnd.PathState
	tx     *lnd.Tx
	peer   wire.ProcessID
	result lnd.Result
}

func (i *ni) sent(tx *lnd.Tx, r lnd.Result) { i.post(event{kind: sentEvent, tx: tx, result: r}) }

func (i *ni) post(e event) {
	if e.owed = !i.closed; e.owed {
		i.owed++
	}
	i.events = append(i.events, e)
	if !i.reporting {
		i.reporting = true
		go i.reportFunc()
	}
}

// unlocked makes callbacks without the lock. Its callers clean up in deferred
// calls, because a test's handler may end the goroutine with t.Fatal.
func (i *ni) unlocked(callbacks func()) {
	i.net.mu.Unlock()
	defer i.net.mu.Lock()
	callbacks()
}

func (i *ni) report() {
	i.net.mu.Lock()
	defer i.net.mu.Unlock()
	defer func() {
		if i.reporting = len(i.events) > 0; i.reporting {
			go i.reportFunc()
		}
	}()
	for len(i.events) > 0 {
		i.reportBatch()
	}
}

func (i *ni) reportBatch() {
	batch, begun, owed := i.events, 0, 0
	i.events = i.spare[:0]
	defer func() {
		i.events = slices.Insert(i.events, 0, batch[begun:]...)
		clear(batch)
		i.spare = batch
		i.repay(owed)
	}()
	i.unlocked(func() {
		for k := range batch {
			e := &batch[k]
			if begun++; e.owed {
				owed++
			}
			switch e.kind {
			case sentEvent:
				i.handler.Sent(e.tx, e.result)
			case pathEvent:
				i.handler.PathChanged(e.peer, e.state, e.result)
			case linkEvent:
				i.handler.LinkChanged(e.up)
			}
		}
	})
}

// A registrar is an NI on an o2ib net. It only keeps the books.
type registrar struct{ *ni }

func (r registrar) Register(mem []byte, _ bool) error {
	r.net.mu.Lock()
	defer r.net.mu.Unlock()
	switch {
	case r.closed:
		return errClosed
	case len(mem) == 0 || r.regions[&mem[0]]:
		return errors.New("the memory is empty or already registered")
	}
	r.regions[&mem[0]] = true
	r.net.registered++
	return nil
}

func (r registrar) Deregister(mem []byte) error {
	r.net.mu.Lock()
	defer r.net.mu.Unlock()
	if r.closed {
		return nil
	}
	if len(mem) == 0 || !r.regions[&mem[0]] {
		return errors.New("the memory is not registered")
	}
	delete(r.regions, &mem[0])
	r.net.registered--
	return nil
}
