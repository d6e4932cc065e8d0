package rdma

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/internal/backend"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

// A peer is a NID that we have a connection to, or are dialling. It is forgotten
// as soon as neither holds. ni.mu guards it, and is held by every function here
// that does not take it.
type peer struct {
	nid      wire.NID
	serial   uint64 // tells it from every other peer, past or present
	epoch    *epoch
	conns    []*conn
	rotation *rotation // of conns, if there are any
	dial     *dial     // nil if it came to us
	waiting  lnd.Queue // for the first connection
	silent   bool      // as last reported
}

// An epoch ends with the first of its connections, since an answer to any
// message can have been on that one. The others carry on in a new epoch.
type epoch struct {
	id      uint64
	holders int      // connections that may still report a Sent of it
	cause   *failure // nil until it ends
}

func (n *ni) newEpoch() *epoch {
	n.epochs++
	return &epoch{id: n.epochs}
}

// id names every process at the NID, since o2iblnd does not tell them apart.
func (p *peer) id() wire.ProcessID { return wire.ProcessID{NID: p.nid, PID: wire.AnyPID} }

func (n *ni) addPeer(nid wire.NID) *peer {
	p := &peer{nid: nid, epoch: n.newEpoch()}
	p.serial, p.silent = p.epoch.id, n.backoffs.Get(p.id()).Silent
	n.peers[nid] = p
	return p
}

// A rotation is a snapshot of a peer's connections, which Send uses without a lock.
// A connection in an outdated snapshot has failed, and refuses the message.
type rotation struct {
	conns []*conn
	turn  atomic.Uint32
}

// next returns the connection whose turn it is.
func (r *rotation) next() *conn {
	if len(r.conns) == 1 {
		return r.conns[0]
	}
	return r.conns[r.turn.Add(1)%uint32(len(r.conns))]
}

// publish shows a change in p.conns to Send.
func (n *ni) publish(p *peer) {
	if len(p.conns) == 0 {
		p.rotation = nil
		n.ready.Delete(p.nid)
		return
	}
	p.rotation = &rotation{conns: slices.Clone(p.conns)}
	n.ready.Store(p.nid, p.rotation)
}

// attach puts an established connection to use, or closes it if it is not wanted.
// dialled is the peer that it was opened for, or nil if it was accepted.
func (n *ni) attach(c *conn, dialled *peer) bool {
	n.mu.Lock()
	p := n.peers[c.remote.NID]
	if n.unusable() != nil || dialled != nil && dialled != p {
		n.mu.Unlock()
		c.close()
		return false
	}
	defer n.mu.Unlock()
	if p == nil {
		p = n.addPeer(c.remote.NID)
	}
	for _, old := range slices.Clone(p.conns) {
		if old.remote != c.remote {
			old.fail(transferFailure(lnd.RemoteDropped, "%s has restarted", p.nid))
		}
		if old.checkEnded() {
			n.unlink(old)
		}
	}
	c.peer = p
	n.joinEpoch(c)
	c.queue.Take(&p.waiting)
	c.startWatchdog()
	p.conns = append(p.conns, c)
	n.publish(p)
	n.reportSilence(p)
	n.counters.noteConnection(c)
	n.workers.Go(c.run)
	n.workers.Go(c.watch)
	return true
}

// unlink takes a failed connection from its peer, if it is still there.
func (n *ni) unlink(c *conn) bool {
	p := c.peer
	i := slices.Index(p.conns, c)
	if i < 0 {
		return false
	}
	p.conns = slices.Delete(p.conns, i, i+1)
	n.publish(p)
	n.closing[c] = struct{}{}
	c.watchPoller()
	if c.epoch == p.epoch {
		c.epoch.cause = c.failure.Load()
		p.epoch = n.newEpoch()
		for _, survivor := range p.conns {
			survivor.epochEnded.Store(true)
			survivor.Wake()
		}
	}
	return true
}

// detach unlinks a failed connection, and forgets a peer that has no other.
func (n *ni) detach(c *conn) {
	if !n.unlink(c) {
		return
	}
	if len(c.peer.conns) == 0 {
		n.forget(c.peer, false)
	} else {
		n.reportSilence(c.peer)
	}
	if c.failure.Load().requeue {
		var queue lnd.Queue
		c.mu.Lock()
		queue.Take(&c.queue)
		c.mu.Unlock()
		for queue.Len() > 0 {
			n.sendOrDial(queue.Pop())
		}
	}
}

// forget removes a peer, and keeps what its next dial must know.
func (n *ni) forget(p *peer, dialFailed bool) {
	delete(n.peers, p.nid)
	n.backoffs.Record(p.id(), backend.Outcome{At: time.Now(), DialFailed: dialFailed, Silent: p.silent})
	if p.dial != nil {
		p.dial.cancel()
	}
}

// endPeer fails a peer's dial, its connections and every message for it.
func (n *ni) endPeer(p *peer, f *failure) {
	dialFailed := len(p.conns) == 0 && n.unusable() == nil
	for p.waiting.Len() > 0 {
		n.refuse(p.waiting.Pop(), f.outcome(p.epoch.id))
	}
	for _, c := range p.conns {
		c.fail(f)
	}
	for len(p.conns) > 0 {
		n.unlink(p.conns[0])
	}
	n.forget(p, dialFailed)
}

func (n *ni) endPeers(f *failure) {
	for _, p := range n.peers {
		n.endPeer(p, f)
	}
}

// renewEpoch moves a connection that outlived its epoch to the present one. Its
// own goroutine calls it, between callbacks.
func (n *ni) renewEpoch(c *conn) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if p := c.peer; c.epoch != p.epoch && slices.Contains(p.conns, c) {
		n.releaseEpoch(p, c.epoch)
		n.joinEpoch(c)
	}
}

// joinEpoch makes c a holder of its peer's present epoch.
func (n *ni) joinEpoch(c *conn) {
	c.epoch = c.peer.epoch
	if c.epoch.holders++; c.epoch.holders == 1 && n.reportsOpened {
		n.reportPath(c.peer, lnd.Opened, lnd.Result{Epoch: c.epoch.id})
	}
}

// releaseEpoch says that one holder will report no more Sent of e. The last holder
// goes only after the epoch has ended.
func (n *ni) releaseEpoch(p *peer, e *epoch) {
	if e.holders--; e.holders == 0 && !n.closed {
		n.reportPath(p, lnd.Lost, e.cause.outcome(e.id))
	}
}

// setSilent records whether a connection is silent.
func (n *ni) setSilent(c *conn, silent bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	c.reportedSilent = silent
	if slices.Contains(c.peer.conns, c) {
		n.reportSilence(c.peer)
	}
}

// reportSilence tells the handler if the path has turned silent or responsive.
func (n *ni) reportSilence(p *peer) {
	silent := slices.ContainsFunc(p.conns, func(c *conn) bool { return c.reportedSilent })
	if len(p.conns) == 0 {
		silent = p.dial.silent
	}
	if silent == p.silent {
		return
	}
	p.silent = silent
	state := lnd.Responsive
	if silent {
		state = lnd.Silent
		n.suspectMove() // A container cannot see the bond beneath its interface.
	}
	n.reportPath(p, state, lnd.Result{Epoch: p.epoch.id})
}

func (n *ni) reportPath(p *peer, state lnd.PathState, r lnd.Result) {
	n.notifier.Post(func() { n.handler.PathChanged(p.id(), state, r) })
}
