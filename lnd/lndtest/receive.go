package lndtest

import (
	"net/netip"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

// inlineLimit is the largest payload that is received before Accept returns.
// Larger ones finish later, so that a handler meets both orders.
const inlineLimit = 4 << 10

// offer gives the connection to the reader if it has work for it. Otherwise it
// returns when it will, or zero.
func (c *conn) offer() (due time.Time) {
	if c.ready {
		return due
	}
	if m := c.held; m != nil {
		if !m.accepted {
			return due
		}
	} else if m = c.inbox.head; m == nil || m.stranded {
		return due
	} else if !m.due.IsZero() && time.Now().Before(m.due) {
		return m.due
	}
	i := c.ni
	c.ready = true
	if i.lastReady == nil {
		i.firstReady = c
	} else {
		i.lastReady.nextReady = c
	}
	i.lastReady = c
	i.wakeReader()
	return due
}

func (i *ni) canRead() bool { return i.firstReady != nil && (i.closed || !i.site.paused) }

func (i *ni) wakeReader() {
	if !i.reading && i.canRead() {
		i.reading = true
		i.owed++
		go i.readFunc()
	}
}

// read serves the ready connections in turn, one step each.
func (i *ni) read() {
	i.net.mu.Lock()
	defer i.net.mu.Unlock()
	defer func() {
		i.reading = false
		i.wakeReader() // There is work left if a handler has ended the goroutine.
		i.repay(1)
	}()
	for i.canRead() {
		c := i.firstReady
		if i.firstReady, c.nextReady = c.nextReady, nil; i.firstReady == nil {
			i.lastReady = nil
		}
		c.readStep()
	}
}

func (c *conn) readStep() {
	defer func() {
		c.ready = false
		c.advance()
	}()
	if c.held != nil {
		c.held.store()
	} else if m := c.inbox.pop(); m != nil {
		c.deliver(m)
	}
}

// deliver shows a message to the observers and the handler, without the lock.
func (c *conn) deliver(m *message) {
	i := c.ni
	c.held = m
	if observers := i.net.observers.list(); len(observers) > 0 && m.kind != noMatch && !i.closed {
		i.unlocked(func() {
			for _, observe := range observers {
				(*observe)(Message{From: c.peer, To: i.id, Header: m.header, Payload: lnd.Bytes(m.data)})
			}
		})
	}
	switch {
	case i.closed:
		m.finish()
	case m.kind == directReply || m.kind == noMatch:
		c.completeGet(m)
		m.finish()
	default:
		m.open = true
		i.unlocked(func() { i.handler.Arrived(m) })
	}
}

func (c *conn) completeGet(answer *message) {
	tx := c.gets.Remove(answer.get)
	if tx == nil {
		return
	}
	var r lnd.Result
	if answer.kind == noMatch {
		r = failure(lnd.NoMatch, lnd.StageResponse, errNoMatch)
		r.MayHaveArrived = true
	} else {
		r = lnd.Result{Replied: true, Length: tx.Sink.CopyFrom(answer.data)}
	}
	r.Epoch = c.epoch
	c.stalledSince = time.Time{}
	c.ni.sent(tx, r)
}

func (m *message) Header() *wire.Header   { return &m.header }
func (m *message) From() wire.ProcessID   { return m.conn.peer }
func (m *message) RemoteAddr() netip.Addr { return m.conn.peer.NID.Addr() }
func (m *message) Direct() bool           { return m.kind == directGet }

// Payload implements lnd.BufferedRx for the smallest messages, so that tests take both ways.
func (m *message) Payload() ([]byte, bool) {
	const maxBuffered = 128
	c := m.conn
	c.ni.net.mu.Lock()
	defer c.ni.net.mu.Unlock()
	return m.data, len(m.data) <= maxBuffered && c.broken.Status == lnd.OK && !c.ni.closed
}

// beginAnswer takes the lock, and returns the message's connection.
func (m *message) beginAnswer() *conn {
	c := m.conn
	if c != nil {
		c.ni.net.mu.Lock()
		if m.open {
			m.open = false
			return c
		}
		c.ni.net.mu.Unlock()
	}
	panic("lndtest: an Rx was answered twice")
}

func (m *message) Accept(id uint64, dst lnd.Buffer) {
	c := m.beginAnswer()
	i := c.ni
	defer i.net.mu.Unlock()
	defer c.advance()
	m.id, m.dst = id, dst
	switch {
	case i.closed:
		m.store()
	case len(m.data) <= inlineLimit:
		i.owed++
		defer i.repay(1)
		m.store()
	default:
		m.accepted = true
	}
}

// store ends an accepted receive, and calls the handler without the lock.
func (m *message) store() {
	c := m.conn
	r := c.broken
	switch {
	case c.ni.closed:
		r = failure(lnd.Canceled, lnd.StageTransfer, errClosed)
	case m.aborted:
		r = failure(lnd.Canceled, lnd.StageTransfer, errAborted)
	case r.Status == lnd.OK:
		m.dst.CopyFrom(m.data)
	}
	r.Epoch = c.epoch
	m.accepted = false
	defer m.finish()
	c.ni.unlocked(func() { c.ni.handler.Received(m.id, r) })
}

func (m *message) Reply(tx *lnd.Tx) {
	if !m.Direct() {
		panic("lndtest: Reply to a message that is not a direct GET")
	}
	i := m.conn.ni
	c := m.beginAnswer()
	defer i.net.mu.Unlock()
	switch {
	case !i.admit(tx):
	case c.ended:
		i.sent(tx, failure(lnd.RemoteDropped, lnd.StageTransfer, errReset))
	default:
		answer := i.net.pool.message(tx)
		answer.kind, answer.get = directReply, m.get
		c.queue.push(answer)
	}
	m.finish()
	c.advance()
}

func (m *message) Drop() {
	c := m.beginAnswer()
	defer c.ni.net.mu.Unlock()
	if m.Direct() && !c.ended {
		answer := c.ni.net.pool.message(nil)
		answer.kind, answer.get = noMatch, m.get
		c.queue.push(answer)
	}
	m.finish()
	c.advance()
}

// finish frees the held message, and its share of the sender's buffer.
func (m *message) finish() {
	c, sender := m.conn, m.conn.other
	c.held = nil
	sender.buffered -= m.size()
	c.ni.net.pool.release(m)
	if sender.queue.head != nil {
		sender.stalledSince = time.Time{}
		sender.advance()
	}
}
