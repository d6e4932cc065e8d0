package lndtest

import (
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

const (
	// window is the size of a connection's buffer. The message that fills it may
	// be of any size.
	window = 256 << 10
	// silentAfter is how long a cut goes unnoticed.
	silentAfter = 250 * time.Millisecond
)

// A conn is one end of a connection, and one epoch. Whatever happens to it is
// followed by advance, which does all that has become possible.
//
//	Send -> queue -> write -> the other end's inbox -> read -> held -> answered
type conn struct {
	ni    *ni
	peer  wire.ProcessID
	far   *site
	epoch uint64
	other *conn // nil while dialling

	queue    messages  // not yet written
	buffered int       // bytes written that the other end has not consumed
	gets     lnd.Queue // direct GETs written and not yet answered

	inbox     messages
	held      *message // handed up, and not yet done with
	ready     bool     // in the reader's list, or in its hands
	nextReady *conn

	unacknowledged bool // something was sent into a cut
	toldSilent     bool
	silentSince    time.Time
	stalledSince   time.Time
	timer          *time.Timer

	ended  bool
	broken lnd.Result // why what is unread will never be, once ended
}

func (i *ni) newConn(peer wire.ProcessID) *conn {
	i.epoch++
	c := &conn{ni: i, peer: peer, far: i.net.site(peer.NID), epoch: i.epoch}
	i.conns[peer] = c
	i.site.conns[c], c.far.conns[c] = true, true
	return c
}

func (c *conn) severed() bool { return c.ni.net.severed(c.ni.site, c.far) }

// abandoned reports that the other end has gone, and that this one can tell.
func (c *conn) abandoned() bool { return c.other != nil && c.other.ended && !c.severed() }

func (c *conn) advance() {
	if !c.ended && c.other == nil {
		c.dial()
	}
	if !c.ended && c.abandoned() {
		read := c.inbox.head == nil && c.held == nil && !c.ready
		if read || c.queue.head != nil {
			c.end(failure(lnd.RemoteDropped, lnd.StageTransfer, errReset), afterReading)
		}
	}
	for c.other != nil && c.queue.head != nil && c.buffered < window {
		c.write(c.queue.pop())
	}
	var next time.Time
	if !c.ended {
		next = c.watch()
	}
	c.wakeAt(earlier(next, c.offer()))
}

func (c *conn) dial() {
	from, listener := c.ni, c.far.listener
	switch status := c.far.dialFailure; {
	case status == lnd.AddressError || status == lnd.Unreachable:
		c.end(failure(status, lnd.StageRoute, errScripted), abruptly)
	case c.peer.NID.Net() != from.id.NID.Net():
		c.end(failure(lnd.Unreachable, lnd.StageRoute, errNoRoute), abruptly)
	case c.severed():
		// It hangs.
	case status == lnd.Rejected:
		c.end(failure(status, lnd.StageHandshake, errScripted), abruptly)
	case status != lnd.OK:
		c.end(failure(status, lnd.StageConnect, errScripted), abruptly)
	case listener == nil:
		c.end(failure(lnd.ConnectError, lnd.StageConnect, errRefused), abruptly)
	case listener.id != c.peer || !listener.config.Allow.IsEmpty() && !listener.config.Allow.Contains(from.id.NID):
		c.end(failure(lnd.Rejected, lnd.StageHandshake, errRejected), abruptly)
	default:
		// The listener may be dialling too, or still hold an earlier connection.
		other := listener.conns[from.id]
		if other != nil && other.other != nil {
			other.end(failure(lnd.RemoteDropped, lnd.StageTransfer, errReset), afterReading)
			other = nil
		}
		if other == nil {
			other = listener.newConn(from.id)
		}
		c.other, other.other = other, c
		if c.opened(); other != c {
			other.opened()
		}
		other.advance()
	}
}

func (c *conn) opened() {
	if c.ni.config.ReportOpened {
		c.report(lnd.Opened, lnd.Result{})
	}
}

// write moves a message from the queue to the other end.
func (c *conn) write(m *message) {
	pool := &c.ni.net.pool
	tx := m.tx
	m.tx = nil
	if tx != nil {
		m.header = tx.Header
		m.data = pool.bytes(tx.Payload.Len())
		tx.Payload.CopyTo(m.data)
		if m.kind == directGet {
			c.gets.Push(tx)
		} else {
			c.ni.sent(tx, lnd.Result{Epoch: c.epoch})
		}
	}
	if c.queue.head != nil || c.gets.Len() == 0 {
		c.stalledSince = time.Time{}
	}
	m.stranded = c.severed()
	c.unacknowledged = c.unacknowledged || m.stranded
	c.buffered += m.size()
	if c.other.ended {
		pool.release(m)
		return
	}
	if delay := c.ni.site.delay + c.far.delay; delay > 0 {
		m.due = time.Now().Add(delay)
	}
	m.conn = c.other
	c.other.inbox.push(m)
	if c.other.inbox.head == m {
		c.other.advance()
	}
}

// releaseStranded lets in what a cut held up, if it has healed.
func (c *conn) releaseStranded() {
	if !c.severed() {
		for m := c.inbox.head; m != nil; m = m.next {
			m.stranded = false
		}
	}
}

// watch reports silence and ends an epoch that makes no progress. It returns
// when it must look again, or zero.
func (c *conn) watch() (next time.Time) {
	severed := c.severed()
	c.unacknowledged = severed && (c.unacknowledged || c.queue.head != nil)
	if !c.unacknowledged {
		c.silentSince, c.toldSilent = time.Time{}, false
	}
	if !severed && len(c.ni.silent) > 0 && c.ni.silent[c.peer] {
		delete(c.ni.silent, c.peer)
		c.report(lnd.Responsive, lnd.Result{})
	}
	if !c.unacknowledged && c.queue.head == nil && c.gets.Len() == 0 {
		c.stalledSince = time.Time{}
		return next
	}

	now := time.Now()
	since, status := &c.stalledSince, lnd.RemoteTimeout
	if c.unacknowledged {
		c.stalledSince = time.Time{}
		since, status = &c.silentSince, lnd.NetworkTimeout
	}
	if since.IsZero() {
		*since = now
	}
	next = since.Add(c.ni.config.Timeout)
	if !now.Before(next) {
		c.timeOut(status)
		return time.Time{}
	}
	if c.unacknowledged && !c.toldSilent {
		if at := since.Add(silentAfter); now.Before(at) {
			return earlier(next, at)
		}
		c.toldSilent, c.ni.silent[c.peer] = true, true
		c.report(lnd.Silent, lnd.Result{})
	}
	return next
}

func (c *conn) report(state lnd.PathState, r lnd.Result) {
	r.Epoch = c.epoch
	c.ni.post(event{kind: pathEvent, peer: c.peer, state: state, result: r})
}

// wakeAt has advance run at a time, or never if it is zero.
func (c *conn) wakeAt(t time.Time) {
	switch {
	case t.IsZero():
		if c.timer != nil {
			c.timer.Stop()
		}
	case c.timer != nil:
		c.timer.Reset(time.Until(t))
	default:
		c.timer = time.AfterFunc(time.Until(t), func() {
			c.ni.net.mu.Lock()
			defer c.ni.net.mu.Unlock()
			c.advance()
		})
	}
}

// earlier returns the earlier of two times, of which zero means never.
func earlier(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

func (c *conn) stage() lnd.Stage {
	if c.other == nil {
		return lnd.StageConnect
	}
	return lnd.StageTransfer
}

func (c *conn) abort(id uint64) {
	if m := c.held; m != nil && m.accepted && m.id == id {
		m.aborted = true
		return
	}
	tx, stage, written := c.gets.Remove(id), lnd.StageResponse, true
	if tx == nil {
		m := c.queue.remove(func(m *message) bool { return m.tx != nil && m.tx.ID == id })
		if m == nil {
			return
		}
		tx, stage, written = m.tx, c.stage(), false
		c.ni.net.pool.release(m)
	}
	r := failure(lnd.Canceled, stage, errAborted)
	r.Epoch, r.MayHaveArrived = c.epoch, written
	c.ni.sent(tx, r)
	c.advance()
}

func (c *conn) timeOut(status lnd.Status) {
	if c.other == nil {
		status = lnd.ConnectError
	}
	c.end(failure(status, c.stage(), errTimedOut), abruptly)
}

// An ending says what becomes of unread messages when an epoch ends.
type ending uint8

const (
	abruptly     ending = iota // both ends lose them
	gracefully                 // the NI is closing; the other end still reads
	afterReading               // the other end has gone; this one still reads
)

func (c *conn) end(r lnd.Result, how ending) {
	if c.ended {
		return
	}
	c.ended = true
	r.Epoch = c.epoch
	delete(c.ni.conns, c.peer)
	delete(c.ni.site.conns, c)
	delete(c.far.conns, c)
	c.failSends(r)
	if how != afterReading {
		c.broken = r
	}
	c.discardUnreadable()
	c.wakeAt(c.offer())
	if c.other == nil {
		return
	}
	if how != gracefully {
		c.report(lnd.Lost, r)
	}
	c.other.discardUnreadable()
	switch {
	case how == abruptly && !c.severed():
		c.other.end(failure(lnd.RemoteDropped, lnd.StageTransfer, errReset), abruptly)
	case c.other != c:
		c.other.advance()
	}
}

func (c *conn) failSends(r lnd.Result) {
	written := r
	written.MayHaveArrived = true
	for tx := c.gets.Pop(); tx != nil; tx = c.gets.Pop() {
		c.ni.sent(tx, written)
	}
	if r.Status == lnd.NetworkTimeout {
		r.Status = lnd.LocalTimeout
	}
	for m := c.queue.pop(); m != nil; m = c.queue.pop() {
		if m.tx != nil {
			c.ni.sent(m.tx, r)
		}
		c.ni.net.pool.release(m)
		// The peer held up the first; the rest never had their turn.
		if r.Status == lnd.RemoteTimeout {
			r.Status = lnd.LocalTimeout
		}
	}
}

// discardUnreadable empties the inbox of what can no longer be delivered, now
// that one of the ends has gone.
func (c *conn) discardUnreadable() {
	all := c.inbox
	c.inbox = messages{}
	for m := all.pop(); m != nil; m = all.pop() {
		if m.stranded || c.broken.Status != lnd.OK {
			c.ni.net.pool.release(m)
		} else {
			c.inbox.push(m)
		}
	}
}
