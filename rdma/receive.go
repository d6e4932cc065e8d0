package rdma

import (
	"fmt"

	"github.com/lnetgo/lnetgo/internal/o2ibwire"
	"github.com/lnetgo/lnetgo/lnd"
)

// receive takes in the message in a buffer, and reports whether the adapter had
// that buffer. Everything here runs on the connection's goroutine, under conn.mu.
func (c *conn) receive(id uint64, size int) bool {
	if id >= uint64(len(c.recvs.posted)) || !c.recvs.posted[id] || size > bufferSize {
		return false
	}
	buffer, m := int(id), &c.in
	c.recvs.posted[buffer] = false
	if c.recvs.ignoreRest || c.ni.ctx.Err() != nil {
		return true
	}
	err := m.Decode(c.recvBuffer(buffer)[:size])
	if err == nil {
		err = m.CheckOnConn(c.ni.local, c.remote)
	}
	switch {
	case err != nil:
		c.protocolError("%w", err)
		return true
	case m.Version != o2ibwire.Version:
		c.protocolError("a %s of version %#x", m.Type, m.Version)
		return true
	case c.credits.ours+int(m.Credits) > c.depth:
		c.protocolError("it returns %d credits, and holds only %d", m.Credits, c.depth-c.credits.ours)
		return true
	}
	c.credits.ours += int(m.Credits)
	if m.Type != o2ibwire.Immediate {
		c.repost(buffer) // All of it has been decoded.
	}
	switch m.Type {
	case o2ibwire.Immediate, o2ibwire.PutReq, o2ibwire.GetReq:
		c.receiveRequest(m, buffer)
	case o2ibwire.PutAck, o2ibwire.PutNak:
		c.receivePutAnswer(m)
	case o2ibwire.PutDone:
		c.receivePutDone(m)
	case o2ibwire.GetDone:
		c.receiveGetDone(m)
	}
	return true
}

func (c *conn) receiveRequest(m *o2ibwire.Msg, buffer int) {
	switch {
	case c.credits.theirs == 0:
		c.protocolError("a %s without a credit", m.Type)
		return
	case m.Type == o2ibwire.GetReq && m.Header.Dst != c.ni.local.NID:
		c.protocolError("a GET_REQ for %s, which cannot be forwarded", m.Header.Dst)
		return
	case m.Type == o2ibwire.GetReq && m.Sink.Size() < uint64(m.Header.Length):
		c.protocolError("a GET_REQ for %d bytes with a sink of %d", m.Header.Length, m.Sink.Size())
		return
	}
	c.credits.theirs--
	if m.Type != o2ibwire.Immediate && c.hasFailed() {
		return // Its data can no longer move.
	}
	t := c.newTransfer(unanswered, m.Type)
	t.header, t.peerCookie, t.credit, t.epoch = m.Header, m.Cookie, true, c.epoch.id
	t.buffer, t.payload = buffer, m.Payload
	t.setTarget(&m.Sink)
	extend(&c.events).rx = t
}

func (t *transfer) setTarget(d *o2ibwire.Descriptor) {
	t.target.Key, t.target.Frags = d.Key, append(t.target.Frags[:0], d.Frags...)
}

// answered returns the transfer that m answers. An answer may overtake the
// completion of our own request, which does no harm.
func (c *conn) answered(m *o2ibwire.Msg, s state, request o2ibwire.Type) *transfer {
	t := c.transfers.find(m.Cookie, s, request)
	if t == nil {
		c.protocolError("a %s with the cookie %#x, which nothing is waiting for", m.Type, m.Cookie)
	}
	return t
}

func (c *conn) receivePutAnswer(m *o2ibwire.Msg) {
	t := c.answered(m, awaitingAck, o2ibwire.PutReq)
	if t == nil {
		return
	}
	c.credits.reserved++
	size := m.Sink.Size()
	switch {
	case m.Type == o2ibwire.PutNak && m.Status >= 0:
		c.finish(t, lnd.Result{}) // The peer wants none of the payload.
		return
	case m.Type == o2ibwire.PutNak:
		c.finish(t, remoteResult(c.remote.NID, m.Status))
		return
	case t.tx == nil:
		t.status = statusCanceled
	case size > uint64(t.data.Len()):
		c.protocolError("a PUT_ACK with a sink of %d bytes for a payload of %d", size, t.data.Len())
		return
	default:
		t.data, t.status = t.data.Slice(0, int(size)), int32(size)
		t.setTarget(&m.Sink)
	}
	t.peerCookie = m.DstCookie
	c.setState(t, writing)
	c.writes.push(t)
}

func (c *conn) receivePutDone(m *o2ibwire.Msg) {
	t := c.answered(m, awaitingData, o2ibwire.PutReq)
	switch {
	case t == nil:
	case m.Status < 0:
		c.closeSink(t, remoteResult(c.remote.NID, m.Status))
	case int(m.Status) != t.length:
		c.protocolError("a PUT_DONE of %d bytes for a sink of %d", m.Status, t.length)
	default:
		c.closeSink(t, lnd.Result{})
	}
}

func (c *conn) receiveGetDone(m *o2ibwire.Msg) {
	t := c.answered(m, awaitingData, o2ibwire.GetReq)
	if t == nil {
		return
	}
	c.credits.reserved++
	if t.asksCredits {
		c.credits.asking = false
	}
	r := lnd.Result{Replied: true, Length: int(m.Status)}
	switch {
	case m.Status == o2ibwire.StatusNoMatch:
		r = lnd.Result{Status: lnd.NoMatch, Err: &lnd.Error{Stage: lnd.StageResponse, Err: fmt.Errorf("nothing at %s matches the GET", c.remote.NID)}}
	case m.Status < 0:
		r = remoteResult(c.remote.NID, m.Status)
	case r.Length > t.length:
		c.protocolError("a GET_DONE of %d bytes for a sink of %d", m.Status, t.length)
		return
	case r.Length > 0 && r.Length < t.length && !isOwnStamp(c.remote.Stamp):
		r = lnd.Result{Status: lnd.Unexpected, Err: &lnd.Error{
			Stage: lnd.StageResponse,
			Err:   fmt.Errorf("%w: %s reports %d of %d bytes", ErrShortReply, c.remote.NID, r.Length, t.length),
			Cure:  "offer a sink only for a reply that fills it",
		}}
	}
	r.MayHaveArrived = r.Status != lnd.OK
	c.closeSink(t, r)
}
