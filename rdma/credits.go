package rdma

import (
	"github.com/lnetgo/lnetgo/internal/o2ibwire"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

// credits is the flow control of one connection. Of our receive buffers, depth
// take the peer's requests and depth take the answers to ours.
type credits struct {
	ours     int // requests that we may send
	reserved int // answers that we have room for
	theirs   int // requests that the peer may send
	owed     int // credits to hand back with the next message

	// kept is how many of ours only a credit request may use. It is zero unless the
	// peer may never return credits unasked; see isOldRelease.
	kept   int
	asking bool // a credit request is unanswered
	mayAsk bool // a message has left, or a tick has passed, since the last one
}

// keptCredits is two, because the answer to a credit request returns the credit of
// the request before it, and not its own.
const keptCredits = 2

// maxNoops is how many NOOPs the protocol lets us have uncompleted.
const maxNoops = 2

// postNoop returns the credits that no other message has carried: at the
// high-water mark, or sooner if unanswered headers have left the peer with none.
func (c *conn) postNoop() {
	owed := c.credits.owed
	due := c.watchdog.keepalive || owed >= c.depth/2 || owed > 0 && c.credits.theirs == 0
	if due && c.sends.noops < maxNoops && c.sends.hasRoom(1) {
		c.addMessage(o2ibwire.Noop, lnd.Buffer{}).noop = true
		c.sends.noops++
	}
}

// postCreditRequest makes the peer send a message, which carries the credits that
// it owes. The request is a ping for no bytes: every release answers that with a
// GET_DONE on the same connection, writes nothing and logs nothing.
func (c *conn) postCreditRequest() {
	cr := &c.credits
	starved := c.queue.Len() > 0 && cr.ours > 0 && cr.ours <= cr.kept
	if !starved || cr.asking || !cr.mayAsk || cr.reserved == 0 || !c.sends.hasRoom(1) {
		return
	}
	c.ni.counters.creditRequests.Add(1)
	cr.ours--
	cr.asking, cr.mayAsk = true, false
	t := c.newTransfer(awaitingData, o2ibwire.GetReq)
	t.asksCredits = true
	c.out.Header = wire.Header{
		Type: wire.Get, Src: c.ni.local.NID, SrcPID: c.ni.pid, Dst: c.remote.NID, DstPID: wire.LustrePID,
		Portal: wire.PingPortal, MatchBits: wire.PingMatchBits,
	}
	c.out.Sink.Key, c.out.Sink.Frags = 0, append(c.out.Sink.Frags[:0], o2ibwire.Fragment{})
	c.addRequest(t, nil)
}
