package ptlrpc

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

const (
	// MaxBulk is the most bulk data of one RPC.
	MaxBulk = 64 * wire.MTU
	// xidStep leaves each RPC an aligned run of match bits for its bulk pieces.
	xidStep = 128
	// replyRoom is the default size of a reply.
	replyRoom = 1024
	// latency is allowed for the network, on top of the server's time.
	latency = 5 * time.Second
)

// lastXID is shared by all clients, since those of one node share its portals.
var lastXID atomic.Uint64

func init() { lastXID.Store(uint64(time.Now().Unix()) << 20) }

// Request is one RPC.
type Request struct {
	Opcode  Opcode
	Buffers [][]byte
	// ReplySize is the room for the reply; zero means 1 KiB.
	ReplySize int
	// Bulk is memory for the server to PUT into or, with BulkOut, to GET from, in
	// pieces of 1 MiB.
	Bulk    []byte
	BulkOut bool

	opFlags uint32
}

// Reply is the answer to a Request.
type Reply struct {
	*Message
	// BulkLength is the number of bulk bytes that moved.
	BulkLength int
	// EarlyReplies is how often the server asked for more time.
	EarlyReplies int
}

// Pieces returns how many LNet messages carry so many bytes of bulk.
func Pieces(bulk int) int { return (bulk + wire.MTU - 1) / wire.MTU }

// A call is an RPC under way. Its handlers run on the node's goroutines, and
// must not block.
type call struct {
	node     *transport.Node
	attached []transport.BufferID
	linked   sync.WaitGroup // buffers whose memory the node still has

	early        chan *Message
	earlyReplies atomic.Int32
	reply        chan outcome
	pieces       chan outcome
}

type outcome struct {
	data   []byte
	length int
	err    error
}

// Call makes one RPC. An error reply is an Errno. Whatever happens, the bulk
// memory is the caller's again when it returns.
func (c *Client) Call(ctx context.Context, r Request) (*Reply, error) {
	reply, err := c.call(ctx, &r)
	if err != nil {
		return nil, fmt.Errorf("RPC %d to %v: %w", r.Opcode, c.server.NID, err)
	}
	return reply, nil
}

func (c *Client) call(ctx context.Context, r *Request) (*Reply, error) {
	if len(r.Bulk) > MaxBulk {
		return nil, fmt.Errorf("%w: %d bytes of bulk exceed %d", transport.ErrInvalid, len(r.Bulk), MaxBulk)
	}
	// Pieces take the match bits from an aligned base upwards. The request bears
	// the last, from which the server works out the first and their number.
	pieces, first := Pieces(len(r.Bulk)), lastXID.Add(xidStep)
	xid := first + uint64(max(pieces, 1)-1)
	replySize := max(r.ReplySize, replyRoom)
	request := Message{
		Flavor: c.service.Flavor, ReplySize: uint32(replySize), Flags: FlagEarlyReplies, Buffers: r.Buffers,
		Body: Body{
			Handle: c.handle, Type: TypeRequest, Version: r.Opcode.version(), Opcode: r.Opcode, OpFlags: r.opFlags,
			ConnectCount: 1, Timeout: uint32((c.Timeout + time.Second - 1) / time.Second), MatchBits: xid,
		},
	}

	// All buffers are posted before the request leaves: nothing waits for them.
	call := &call{node: c.node, early: make(chan *Message, 1), reply: make(chan outcome, 1), pieces: make(chan outcome, pieces)}
	defer call.unlink()
	err := call.attach(transport.Buffer{
		Portal: c.service.ReplyPortal, MatchBits: xid, From: c.server,
		Data: make([]byte, EarlyReplySize+replySize), Options: transport.OpPut | transport.ManageRemote | transport.Truncate,
	}, call.onReply)
	piece := transport.Buffer{Portal: c.service.BulkPortal, MatchBits: first, From: c.server, Threshold: 1, Options: transport.OpPut}
	if r.BulkOut {
		piece.Options = transport.OpGet
	}
	for piece.Data = range slices.Chunk(r.Bulk, wire.MTU) {
		if err == nil {
			err = call.attach(piece, call.onPiece)
		}
		piece.MatchBits++
	}
	if err != nil {
		return nil, err
	}

	portal := c.service.RequestPortal
	if r.Opcode == OSTRead || r.Opcode == OSTWrite {
		portal = ostIOPortal
	}
	_, err = c.node.Put(ctx, transport.Request{Target: c.server, Portal: portal, MatchBits: xid, Data: request.Bytes(), Timeout: c.Timeout})
	if err != nil {
		return nil, err
	}
	return call.wait(ctx, c.Timeout, pieces)
}

func (c *call) attach(b transport.Buffer, handler func(*transport.Event)) error {
	c.linked.Add(1)
	b.Handler = func(e *transport.Event) {
		if e.Kind != transport.EventUnlink {
			handler(e)
		}
		if e.Unlinked {
			c.linked.Done()
		}
	}
	id, err := c.node.Attach(b)
	if err != nil {
		c.linked.Done()
		return err
	}
	c.attached = append(c.attached, id)
	return nil
}

// unlink withdraws the buffers, and waits until the node has let go of them.
func (c *call) unlink() {
	for _, id := range c.attached {
		_ = c.node.Unlink(id) // a piece that has moved has unlinked itself
	}
	c.linked.Wait()
}

func (c *call) onPiece(e *transport.Event) { c.pieces <- outcome{length: e.Length, err: e.Err} }

func (c *call) onReply(e *transport.Event) {
	// The server may write here again, so the bytes are copied.
	got := outcome{data: slices.Clone(e.Data), err: e.Err}
	if e.Err == nil && e.Requested > e.Length {
		got.err = fmt.Errorf("the reply has %d bytes, more than Request.ReplySize", e.Requested)
	}
	if e.Offset == 0 && got.err == nil {
		if m, err := Parse(got.data); err == nil && m.Checksum == m.bodyChecksum {
			c.earlyReplies.Add(1)
			select {
			case <-c.early: // a later one replaces it
			default:
			}
			c.early <- m
		}
		return
	}
	select {
	case c.reply <- got:
	default:
	}
}

// wait returns once the reply has come and every bulk piece has moved. Pieces
// past the end of a short read come too, empty.
func (c *call) wait(ctx context.Context, timeout time.Duration, pieces int) (*Reply, error) {
	sent := time.Now()
	deadline := time.NewTimer(timeout + latency)
	defer deadline.Stop()
	reply := new(Reply)
	for reply.Message == nil || pieces > 0 {
		var err error
		select {
		case early := <-c.early:
			deadline.Reset(time.Until(sent.Add(time.Duration(early.Body.Timeout)*time.Second + latency)))
		case piece := <-c.pieces:
			pieces, reply.BulkLength, err = pieces-1, reply.BulkLength+piece.length, piece.err
		case got := <-c.reply:
			if err = got.err; err == nil {
				reply.Message, err = parseReply(got.data)
			}
		case <-deadline.C:
			err = fmt.Errorf("no reply: %w", transport.ErrTimeout)
		case <-c.node.Done():
			err = transport.ErrClosed
		case <-ctx.Done():
			err = fmt.Errorf("no reply: %w", ctx.Err())
		}
		if err != nil {
			return nil, err
		}
	}
	reply.EarlyReplies = int(c.earlyReplies.Load())
	return reply, nil
}

func parseReply(b []byte) (*Message, error) {
	m, err := Parse(b)
	switch {
	case err != nil:
		return nil, err
	case m.Body.Status < 0:
		return nil, Errno(-m.Body.Status)
	case m.Body.Type != TypeReply:
		return nil, fmt.Errorf("%w: a reply of type %d", ErrMalformed, m.Body.Type)
	}
	return m, nil
}
