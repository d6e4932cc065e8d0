package rdma

import (
	"github.com/lnetgo/lnetgo/internal/o2ibwire"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
	"github.com/lnetgo/lnetgo/wire"
)

// maxWriteBytes keeps the adapter busy, yet lets the request for the next
// transfer out, and answered, before the last write has left.
const maxWriteBytes = 4 * wire.MTU

// post gives the adapter everything that is ready, with conn.mu held. A step that
// lacks a credit or a buffer stops without holding up the later steps, and post is
// called again when one comes free.
func (c *conn) post() {
	if c.hasFailed() {
		return
	}
	if err := c.postRecvs(); err != nil {
		c.failPost(err)
		return
	}
	c.postAnswers()
	c.postSinks()
	c.postRequests()
	c.postCreditRequest()
	c.postWrites()
	c.postNoop()
	if c.watchdog.probe && c.sends.outstanding() == 0 {
		c.add(verbs.OpWrite) // It needs no key, credit or receive buffer.
	}
	c.watchdog.probe = false
	c.ringDoorbell()
	c.sources.endRound(c)
	c.sinks.endRound(c)
	if !c.watchdog.running && (c.sends.outstanding() > 0 || c.queue.Len() > 0 || c.accepted.head != nil) {
		c.runWatchdog()
	}
}

func (c *conn) postAnswers() {
	for t := c.answers.head; t != nil && c.sends.hasRoom(1); t = c.answers.head {
		c.answers.pop()
		if t.state == revoking {
			c.addWindowOp(verbs.OpRevoke, t.window).transfer = t
			continue
		}
		c.addRefusal(t)
	}
	if len(c.sends.batch) > 0 && c.writes.head != nil {
		c.sends.signalLast() // A revoked sink should not wait for the writes behind it.
	}
}

func (c *conn) addRefusal(t *transfer) {
	kind := o2ibwire.PutNak
	if t.request == o2ibwire.GetReq {
		kind = o2ibwire.GetDone
	}
	c.out.Cookie, c.out.Status = t.peerCookie, c.wireStatus(kind, t.status)
	c.finish(t, lnd.Result{})
	c.addMessage(kind, lnd.Buffer{})
}

// postRequests sends the queued messages, in order.
func (c *conn) postRequests() {
	for c.queue.Len() > 0 && c.credits.ours > c.credits.kept && c.sends.hasRoom(2) {
		tx := c.queue.Front()
		large := tx.Payload.Len() > o2ibwire.MaxImmediate
		if large && c.credits.reserved == 0 {
			return
		}
		c.queue.Pop()
		c.credits.ours--
		c.credits.mayAsk = true
		c.watchdog.lastDequeue = c.watchdog.ticks
		c.out.Header = tx.Header
		if large {
			t := c.newTransfer(awaitingAck, o2ibwire.PutReq)
			t.data = tx.Payload
			c.addRequest(t, tx)
		} else if t := c.directGet(tx); t != nil {
			c.addRequest(t, tx)
		} else {
			c.addMessage(o2ibwire.Immediate, tx.Payload).tx = tx
		}
	}
}

func (c *conn) addRequest(t *transfer, tx *lnd.Tx) {
	c.credits.reserved--
	t.tx, c.out.Cookie = tx, t.cookie
	c.addMessage(t.request, lnd.Buffer{})
}

// directGet opens the sink of a GET that can go as a GET_REQ. It returns nil in place
// of waiting for a buffer, since any GET works as an IMMEDIATE too.
func (c *conn) directGet(tx *lnd.Tx) *transfer {
	h, size := &tx.Header, tx.Sink.Len()
	if size <= o2ibwire.MaxImmediate || size > wire.MTU || c.credits.reserved == 0 ||
		h.Type != wire.Get || int(h.Length) != size || h.Dst != c.remote.NID {
		return nil
	}
	t := c.newTransfer(awaitingSink, o2ibwire.GetReq)
	t.data = tx.Sink
	if c.openSink(t, false) != nil {
		c.finish(t, lnd.Result{})
		return nil
	}
	return t
}

// postWrites writes each transfer's data, and then its DONE.
func (c *conn) postWrites() {
	for t := c.writes.head; t != nil; t = c.writes.head {
		for t.data.Len() > 0 {
			if c.sends.writeBytes >= maxWriteBytes || !c.sends.hasRoom(1) || !c.addWrite(t) {
				return
			}
		}
		if !c.sends.hasRoom(1) {
			return
		}
		c.writes.pop()
		kind := o2ibwire.PutDone
		if t.request == o2ibwire.GetReq {
			kind = o2ibwire.GetDone
		}
		c.releaseCredit(t)
		c.setState(t, written)
		c.out.Cookie, c.out.Status = t.peerCookie, c.wireStatus(kind, t.status)
		c.addMessage(kind, lnd.Buffer{}).transfer = t
		if t.status >= sourceChunk {
			c.sends.signalLast() // A large transfer gets a completion of its own.
			if !t.direct {
				c.ringDoorbell() // The adapter can start while we copy the next.
			}
		}
	}
}

// addWrite writes the next piece of t.data, unless it needs a bounce buffer and
// there is none.
func (c *conn) addWrite(t *transfer) bool {
	for t.target.Frags[t.fragment].Length == 0 {
		t.fragment++
	}
	fragment := &t.target.Frags[t.fragment]
	data, room := t.data.First(), int(min(fragment.Length, wire.MTU))
	var request *verbs.Send
	var w *work
	if region := c.adapter.account.Find(data); region != nil {
		t.direct = true
		request, w = c.add(verbs.OpWrite)
		request.Data, request.Key = data[:min(len(data), room)], region.Key()
	} else {
		loan, ok := c.borrow(&c.sources, min(t.data.Len(), room, sourceChunk), true)
		if !ok {
			return false
		}
		c.ni.counters.bouncedBytes.Add(uint64(t.data.CopyTo(loan.Bytes)))
		request, w = c.add(verbs.OpWrite)
		request.Data, request.Key, w.loan = loan.Bytes, loan.Key, loan
	}
	size := len(request.Data)
	request.Remote.Addr, request.Remote.Key, w.bytes = fragment.Addr, t.target.Key, size
	c.sends.writeBytes += size
	t.data, t.since = t.data.Skip(size), c.watchdog.ticks
	fragment.Addr += uint64(size)
	fragment.Length -= uint32(size)
	return true
}
