package rdma

import "github.com/lnetgo/lnetgo/lnd"

// abort cancels the send or receive with that id, and reports whether the
// connection has it.
//
// Most can be handed back at once, because the adapter has only a copy. If it has
// the caller's own memory, the transfer gets a moment to end by itself, and then
// the watchdog closes the connection: nothing else stops a write, and revoking a
// key that the peer is about to use would break the connection as well.
func (c *conn) abort(id uint64) bool {
	c.mu.Lock()
	defer c.unlock()
	if tx := c.queue.Remove(id); tx != nil {
		c.emit(event{tx: tx, result: canceled(lnd.StageTransfer)})
		return true
	}
	for s, i := &c.sends, c.sends.retired+1; i <= s.posted; i++ {
		if w := s.at(i); w.tx != nil && w.tx.ID == id {
			r := canceled(lnd.StageTransfer)
			r.MayHaveArrived = true
			c.emit(event{tx: w.tx, result: r})
			w.tx = nil
			return true
		}
	}
	for _, t := range c.transfers.all {
		if t.tx != nil && t.tx.ID == id || t.receiving && t.id == id {
			c.abortTransfer(t)
			return true
		}
	}
	return false
}

func (c *conn) abortTransfer(t *transfer) {
	if t.aborted {
		return
	}
	t.aborted, t.abortedAt = true, c.watchdog.ticks
	if t.state == writing {
		t.data, t.status = lnd.Buffer{}, statusCanceled
	}
	if !t.direct {
		c.report(t, lnd.Result{})
	}
}
