package rdma

import (
	"fmt"
	"net/netip"

	"github.com/lnetgo/lnetgo/internal/o2ibwire"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

// An unanswered transfer is the handler's Rx. It holds one of the peer's credits,
// which is all the back-pressure there is: the connection goes on reading.
var (
	_ lnd.Rx         = (*transfer)(nil)
	_ lnd.BufferedRx = (*transfer)(nil)
)

func (t *transfer) Header() *wire.Header { return &t.header }

func (t *transfer) From() wire.ProcessID {
	from := wire.ProcessID{NID: t.conn.remote.NID, PID: wire.LustrePID}
	if t.header.Src == from.NID {
		from.PID = t.header.SrcPID
	}
	return from
}

func (t *transfer) RemoteAddr() netip.Addr { return t.conn.id.RemoteAddr().Addr() }

func (t *transfer) Direct() bool { return t.request == o2ibwire.GetReq }

// Payload implements lnd.BufferedRx, with no lock. If the connection is torn down
// during the callback, the takeover that allows this has held the buffers.
func (t *transfer) Payload() ([]byte, bool) {
	if t.request != o2ibwire.Immediate || t.conn.hasFailed() {
		return nil, false
	}
	return t.conn.recvBuffer(t.buffer)[o2ibwire.PayloadOffset:][:t.header.PayloadLength], true
}

// answer takes conn.mu for Accept, Reply or Drop, and checks that none came before.
func (t *transfer) answer() *conn {
	c := t.conn
	c.mu.Lock()
	if t.state != unanswered {
		c.mu.Unlock()
		panic("rdma: an Rx was answered twice")
	}
	return c
}

func (t *transfer) Accept(id uint64, dst lnd.Buffer) {
	c := t.answer()
	dst = dst.Slice(0, min(dst.Len(), int(t.header.PayloadLength)))
	r := lnd.Result{Epoch: t.epoch}
	switch {
	case t.request == o2ibwire.Immediate || dst.Len() == 0:
		dst.CopyFrom(t.payload)
	case c.closed:
		r = c.failure.Load().outcome(t.epoch)
	default:
		t.id, t.receiving, t.data = id, true, dst
		c.setState(t, awaitingSink)
		c.accepted.push(t)
		c.unlock()
		return
	}
	c.drop(t, o2ibwire.StatusNoMatch)
	c.unlock()
	c.ni.handler.Received(id, r)
}

func (t *transfer) Reply(tx *lnd.Tx) {
	c := t.answer()
	defer c.unlock()
	size := tx.Payload.Len()
	switch {
	case c.closed:
		f := c.failure.Load()
		c.ni.refuse(tx, lnd.Result{Status: f.queued, Err: f.err})
	case !t.Direct() || size > wire.MTU || uint64(size) > uint64(t.header.Length):
		// A kernel reaches an assertion if it is told of more than its header asked for.
		err := fmt.Errorf("a direct reply of %d bytes does not fit a %s for %d", size, t.request, t.header.Length)
		c.ni.refuse(tx, failed(lnd.LocalError, lnd.StageTransfer, err, "").outcome(0))
	default:
		t.tx, t.data, t.status = tx, tx.Payload, int32(size)
		c.setState(t, writing)
		c.writes.push(t)
		return
	}
	c.drop(t, statusTooLong)
}

func (t *transfer) Drop() {
	c := t.answer()
	defer c.unlock()
	c.drop(t, o2ibwire.StatusNoMatch)
}

// drop declines a request, or frees one that has been read. A GET_REQ is told getStatus, and a PUT_REQ 0,
// which its sender takes for success.
func (c *conn) drop(t *transfer, getStatus int32) {
	switch {
	case t.request == o2ibwire.Immediate:
		c.repost(t.buffer)
	case !c.closed:
		if t.Direct() {
			t.status = getStatus
		}
		c.setState(t, refusing)
		c.answers.push(t)
		return
	}
	c.finish(t, lnd.Result{})
}
