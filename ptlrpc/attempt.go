package ptlrpc

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/lnetgo/lnetgo/internal/list"
	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// latency is allowed for the network, on top of the server's time.
const latency = 5 * time.Second

// An attempt is one sending of a request. It posts its buffers, sends, waits for
// the reply and the bulk pieces, and takes its buffers back.
//
// Each reply buffer takes one message, so that a duplicate cannot land on bytes
// that are being read. An early reply uses one up, and its handler posts another.
// A slow RPC also has a spare, for a reply that comes on the heels of an early one.
type attempt struct {
	node    *transport.Node
	request rpcwire.Message
	put     transport.Op
	room    []byte           // the memory of the first reply buffer
	replies transport.Buffer // the pattern for reply buffers
	onPiece func(*transport.Event)
	wake    chan struct{} // tells the caller to look at the state, which may be unchanged
	started time.Time
	link    list.Link[attempt] // in the client's outbox

	mu       sync.Mutex // the handlers run on the node's goroutines
	attached []transport.BufferID
	lent     int           // buffers and operations that the node has not given back
	waiting  bool          // the caller still wants the outcome
	allowed  time.Duration // the server's time
	early    int
	first    uint64 // the match bits of the first piece
	pieces   []int  // the length of each
	missing  int    // pieces that have not moved
	answered bool   // reply is the final one
	reply    Reply
	err      error
}

// attempts is shared by all clients, so that an idle one keeps none.
var attempts = sync.Pool{New: func() any {
	a := &attempt{room: make([]byte, replyRoom)}
	a.put.Done, a.replies.Handler, a.onPiece = a.sent, a.replied, a.moved
	return a
}}

func newAttempt(node *transport.Node) *attempt {
	a := attempts.Get().(*attempt)
	// A channel belongs to the testing/synctest bubble that made it, as a node does.
	if a.node != node || len(a.wake) > 0 {
		a.node, a.wake = node, make(chan struct{}, 1)
	}
	return a
}

func (a *attempt) free() {
	a.request.Buffers, a.reply.Buffers, a.replies.Data = nil, nil, nil
	a.attached, a.answered, a.err = a.attached[:0], false, nil
	if cap(a.put.Data) > replyRoom {
		a.put.Data = nil
	}
	attempts.Put(a)
}

// attempt sends r once, and returns reply, filled in, or nil. A refusal has a reply.
func (c *Client) attempt(ctx context.Context, s *session, r *Request, ids ids, reply *Reply) (*Reply, error) {
	switch {
	case len(r.Bulk) > MaxBulk:
		return nil, invalid("%d bytes of bulk exceed %d", len(r.Bulk), MaxBulk)
	case r.ReplySize > wire.MTU || r.Timeout < 0:
		return nil, invalid("the reply size exceeds 1 MiB, or the timeout is negative")
	case ctx.Err() != nil:
		return nil, ctx.Err()
	}
	a := newAttempt(c.node)
	defer a.free()
	a.prepare(c, s, r, ids)
	if err := c.guard(&a.request, r); err != nil {
		return nil, err
	}
	a.put.Data = a.request.Append(a.put.Data[:0])
	if err := a.post(r, cmp.Or(r.BulkPortal, c.service.BulkPortal)); err != nil {
		return nil, err
	}
	c.outbox.send(a)
	err := a.wait(ctx, s)
	if c.outbox.remove(a); err != nil {
		return nil, err
	}
	*reply = a.reply
	reply.XID, reply.EarlyReplies = ids.xid, a.early
	if reply.Body.Status < 0 {
		return reply, rpcwire.Errno(-reply.Body.Status)
	}
	if reply.BulkLength, err = checkBulk(r, reply, a.pieces); err != nil {
		return nil, err
	}
	return reply, nil
}

func (a *attempt) prepare(c *Client, s *session, r *Request, ids ids) {
	a.allowed, a.early, a.first = cmp.Or(r.Timeout, c.options.Timeout), 0, ids.first
	a.missing = Pieces(len(r.Bulk))
	a.pieces = append(a.pieces[:0], make([]int, a.missing)...)
	m := &a.request
	*m = rpcwire.Message{
		BigEndian: c.options.BigEndian, Flavor: c.service.Flavor, ReplySize: uint32(max(r.ReplySize, replyRoom)),
		Flags: rpcwire.HeaderEarlyReplies, Buffers: r.Buffers,
	}
	b := &m.Body
	b.Handle, b.Type, b.Version, b.Opcode = s.handle, rpcwire.TypeRequest, r.Opcode.Version(), r.Opcode
	b.ConnectCount, b.Timeout, b.MatchBits, b.JobID = s.count, seconds(a.allowed), lastBits(ids.first, r), c.jobID
	if ids.resent {
		b.Flags = rpcwire.FlagResent
	}
	if r.Edit != nil {
		r.Edit(m)
	}
	portal, replyPortal := c.service.portals(r.Opcode)
	data := a.put.Data
	a.put.Request = s.route
	a.put.Portal, a.put.MatchBits, a.put.Timeout, a.put.Data = cmp.Or(r.Portal, portal), ids.xid, a.allowed+latency, data

	p := &a.replies
	p.Portal, p.MatchBits, p.From = cmp.Or(r.ReplyPortal, replyPortal), ids.xid, s.route.Target
	p.Options, p.Threshold, p.Data = transport.OpPut|transport.Truncate, 1, a.room
	if r.ReplySize > len(a.room) {
		p.Data = make([]byte, r.ReplySize)
	}
	if s.server.has2(Connect2ReplyMatchBits) {
		p.MatchBits = cmp.Or(b.MatchBits, ids.xid)
	}
}

func seconds(d time.Duration) uint32 { return uint32((d + time.Second - 1) / time.Second) }

// post attaches every buffer before the request leaves, since nothing waits for them.
func (a *attempt) post(r *Request, bulkPortal uint32) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	err := a.attach(&a.replies)
	if len(r.Bulk) > 0 {
		piece := transport.Buffer{
			Portal: bulkPortal, MatchBits: a.first, From: a.replies.From, Threshold: 1,
			Options: transport.OpPut | transport.Truncate, Handler: a.onPiece,
		}
		if r.BulkOut {
			piece.Options = transport.OpGet | transport.Truncate
		}
		for piece.Data = range slices.Chunk(r.Bulk, wire.MTU) {
			if err == nil {
				err = a.attach(&piece)
			}
			piece.MatchBits++
		}
	}
	if err != nil {
		a.close()
		return err
	}
	a.lent++ // the request
	a.waiting, a.started = true, time.Now()
	return nil
}

func (a *attempt) attach(b *transport.Buffer) error {
	id, err := a.node.Attach(*b)
	if err == nil {
		a.attached = append(a.attached, id)
		a.lent++
	}
	return err
}

// attachSpare posts one more reply buffer.
func (a *attempt) attachSpare() {
	if a.waiting && !a.answered {
		spare := a.replies
		spare.Data = make([]byte, len(spare.Data))
		a.fail(a.attach(&spare))
	}
}

// fail keeps the first error. Nothing that comes after the outcome changes it.
func (a *attempt) fail(err error) {
	if !a.settled() && a.waiting {
		a.err = err
	}
}

// settled reports whether the outcome is known. A server that refuses may leave
// the bulk alone. Otherwise it moves every piece, if need be with no bytes.
func (a *attempt) settled() bool {
	return a.err != nil || a.answered && (a.missing == 0 || a.reply.Body.Status < 0)
}

// unlock ends a handler, and wakes the caller if it has something to do.
func (a *attempt) unlock() {
	if !a.waiting && a.lent == 0 || a.waiting && a.settled() {
		a.wakeCaller()
	}
	a.mu.Unlock()
}

func (a *attempt) sent(op *transport.Op) {
	a.mu.Lock()
	defer a.unlock()
	if a.lent--; op.Err != nil && !a.answered {
		a.fail(lostError{op.Err})
	}
}

// returned accounts for the only event of a buffer, and reports whether that
// brought a whole message that is still wanted.
func (a *attempt) returned(e *transport.Event) bool {
	switch a.lent--; {
	case e.Kind == transport.EventUnlink:
		a.fail(transport.ErrClosed)
	case e.Err != nil:
		a.fail(lostError{e.Err})
	default:
		return a.waiting
	}
	return false
}

func (a *attempt) moved(e *transport.Event) {
	a.mu.Lock()
	defer a.unlock()
	if !a.returned(e) {
		return
	}
	i := e.MatchBits - a.first
	if e.Requested > e.Length {
		a.fail(fmt.Errorf("%w: piece %d has room for %d bytes, and the server's has %d", ErrBulk, i, e.Length, e.Requested))
	}
	a.pieces[i], a.missing = e.Length, a.missing-1
}

func (a *attempt) replied(e *transport.Event) {
	a.mu.Lock()
	defer a.unlock()
	if !a.returned(e) || a.answered {
		return
	}
	if e.Requested > e.Length {
		a.fail(fmt.Errorf("%w: it has %d bytes, and Request.ReplySize leaves room for %d", ErrReplySize, e.Requested, e.Length))
		return
	}
	reply := &a.reply
	if err := reply.Decode(e.Data); err != nil {
		a.fail(err)
		return
	}
	for i, buffer := range reply.Buffers {
		reply.Buffers[i] = slices.Clone(buffer) // the memory is used again
	}
	if reply.Checksum != 0 { // only an early reply has one; a damaged one is ignored
		if reply.Checksum == rpcwire.Checksum(e.Data) {
			a.allowed, a.early = max(a.allowed, time.Duration(reply.Body.Timeout)*time.Second), a.early+1
		}
		a.attachSpare()
		return
	}
	if err := checkReply(&reply.Body, a.request.Body.Opcode); err != nil {
		a.fail(err)
		return
	}
	reply.Way, a.answered = e.Way(), true
}

func checkReply(b *rpcwire.Body, asked rpcwire.Opcode) error {
	refusal := b.Type == rpcwire.TypeError && b.Status < 0
	switch {
	case b.Type != rpcwire.TypeReply && !refusal:
		return fmt.Errorf("%w: a reply of type %d with status %d", rpcwire.ErrMalformed, b.Type, b.Status)
	case b.Opcode != asked && (!refusal || b.Opcode != 0): // a server that could not read the request names none
		return fmt.Errorf("%w: the reply is to %v", rpcwire.ErrMalformed, b.Opcode)
	}
	return nil
}
