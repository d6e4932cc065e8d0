package ptlrpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// Causes, for errors.Is. A server's refusal is an rpcwire.Errno, and a reply that
// cannot be read matches rpcwire.ErrMalformed.
var (
	// ErrEvicted means that the server has forgotten the client, with its locks and
	// perhaps its latest changes. Every later call fails too; connect anew.
	ErrEvicted = errors.New("evicted by the server")
	// ErrDisconnected means that Disconnect has been called.
	ErrDisconnected = errors.New("the client has disconnected")
	// ErrBulk means that the bulk data does not agree with the reply.
	ErrBulk = errors.New("bad bulk transfer")
	// ErrReplySize means that the reply did not fit in Request.ReplySize.
	ErrReplySize = errors.New("the reply is too large")
)

// Request is one RPC.
type Request struct {
	Opcode rpcwire.Opcode
	// Buffers follow the body. Client.Pack makes one from a struct.
	Buffers [][]byte
	// ReplySize is the room for the reply, and at least 1 KiB.
	ReplySize int
	// Bulk is memory for the server to PUT into or, with BulkOut, to GET from, in
	// pieces of 1 MiB.
	Bulk    []byte
	BulkOut bool

	// Timeout replaces Dialer.Timeout.
	Timeout time.Duration
	// NoResend gives up after one attempt, and does not reconnect.
	NoResend bool

	// The portals replace those that are usual for the service and the opcode.
	Portal, ReplyPortal, BulkPortal uint32
	// XID replaces the next xid. MatchBits replaces the match bits of the first
	// bulk piece in the first attempt. No other call on the node may be using them.
	XID, MatchBits uint64
	// Edit may change any field of the message, before each attempt.
	Edit func(*rpcwire.Message)
}

// Reply is the answer to a Request.
type Reply struct {
	rpcwire.Message
	// XID is the request's.
	XID uint64
	// BulkLength is the number of bulk bytes that moved, all at the start of
	// Request.Bulk.
	BulkLength int
	// EarlyReplies is how often the server asked for more time, and Resends how
	// often the request was sent again.
	EarlyReplies, Resends int
	// Way is the rails and the router by which the reply came.
	Way transport.Way
}

// A Client is a connection to one target. Calls may run at the same time.
type Client struct {
	node    *transport.Node
	service Service
	target  string
	servers []wire.NID
	options Dialer
	jobID   [32]byte
	cookie  uint64 // our handle for the connection
	outbox  outbox

	// ctx ends, with the cause, when the client is evicted or disconnects.
	ctx context.Context
	end context.CancelCauseFunc
	// session is nil until the first connect has succeeded.
	session      atomic.Pointer[session]
	connectCount atomic.Uint32
	tookLocks    atomic.Bool

	mu          sync.Mutex
	reconnect   *reconnection // the one under way
	pinger      *time.Timer
	transno     uint64   // the highest that a reply has had
	fileSystems []string // those whose client log this MGS has shown
	stats       ClientStats
}

// A session is the outcome of one connect. It does not change.
type session struct {
	route  transport.Request
	handle uint64
	count  uint32
	server ConnectData
	flags  uint32 // the OpFlags of the connect's reply
	// ended is closed when a later session replaces it, or the client ends. It is nil
	// until the session is adopted.
	ended <-chan struct{}
	end   context.CancelFunc
}

func (s *session) hasEnded() bool {
	select {
	case <-s.ended:
		return true
	default:
		return false
	}
}

// ClientStats counts a Client's troubles.
type ClientStats struct {
	Resends, Reconnects int
	// Evictions includes those from an MGS, after which a client that has asked
	// for no lock carries on.
	Evictions int
}

// Server returns what the server said of itself.
func (c *Client) Server() ConnectData { return c.session.Load().server }

// NID returns the NID at which the target was last reached.
func (c *Client) NID() wire.NID { return c.session.Load().route.Target.NID }

// Stats returns the counters.
func (c *Client) Stats() ClientStats {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.stats
}

// Done is closed when the client has been evicted or has disconnected.
func (c *Client) Done() <-chan struct{} { return c.ctx.Done() }

// Err returns nil until Done is closed, and then ErrEvicted or ErrDisconnected.
func (c *Client) Err() error { return context.Cause(c.ctx) }

// Pack returns the bytes, in the client's byte order, of a value that has the
// wire's layout.
func (c *Client) Pack(fixed any) []byte {
	return (&rpcwire.Message{BigEndian: c.options.BigEndian}).Pack(fixed)
}

// Ping tells the server that the client is alive.
func (c *Client) Ping(ctx context.Context) error {
	_, err := c.Call(ctx, Request{Opcode: rpcwire.OBDPing})
	return err
}

// Call makes one RPC. If the server refuses, the error matches an rpcwire.Errno
// and the Reply is returned with it. If no reply comes, or the server does not
// know the client, Call reconnects and resends for up to Dialer.RecoveryTimeout.
// Whatever happens, the bulk memory is the caller's again when it returns.
func (c *Client) Call(ctx context.Context, r Request) (*Reply, error) {
	// Call is inlined, so a Reply that the caller does not keep stays on its stack.
	return c.call(ctx, &r, new(Reply))
}

func (c *Client) call(ctx context.Context, r *Request, into *Reply) (*Reply, error) {
	reply, err := c.sendUntilAnswered(ctx, r, into)
	if err != nil {
		err = fmt.Errorf("%v to %v: %w", r.Opcode, c.NID(), err)
	}
	return reply, err
}

func (c *Client) sendUntilAnswered(ctx context.Context, r *Request, into *Reply) (*Reply, error) {
	if r.Opcode == rpcwire.LDLMEnqueue {
		c.tookLocks.Store(true)
	}
	var giveUp time.Time
	ids := newIDs(r)
	for resends := 0; ; resends++ {
		if c.ctx.Err() != nil {
			return nil, c.Err()
		}
		s := c.session.Load()
		reply, err := c.attempt(ctx, s, r, ids, into)
		if reply != nil {
			reply.Resends = resends
			c.learn(r, reply)
		}
		switch {
		case err == nil:
			return reply, nil
		case c.ctx.Err() != nil:
			return nil, c.Err()
		case r.NoResend || c.options.NoResend || ctx.Err() != nil || !recoverable(reply, err):
			return reply, err
		case resends == 0:
			giveUp = time.Now().Add(c.options.RecoveryTimeout)
		}
		if failure := c.recover(ctx, s, resends, giveUp); failure != nil {
			return nil, fmt.Errorf("%w; then %w", err, failure)
		}
		ids = ids.again()
		c.count(&c.stats.Resends)
	}
}

// A lostError is a failure that a resend may cure.
type lostError struct{ error }

func (e lostError) Unwrap() error { return e.error }

// recoverable tells a broken connection from an operation's own failure, which
// has a reply of the ordinary type.
func recoverable(reply *Reply, err error) bool {
	if reply != nil {
		return reply.Body.Type == rpcwire.TypeError && (errors.Is(err, rpcwire.ENOTCONN) || errors.Is(err, rpcwire.ENODEV))
	}
	return errors.As(err, new(lostError)) && !errors.Is(err, transport.ErrClosed) && !errors.Is(err, transport.ErrInvalid)
}

// learn keeps what later calls and reconnects need from a reply.
func (c *Client) learn(r *Request, reply *Reply) {
	opened := r.Opcode == rpcwire.LogOpen && reply.Body.Status == 0 && len(r.Buffers) > 1
	if reply.Body.Transno == 0 && !opened {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.transno = max(c.transno, reply.Body.Transno)
	if opened {
		if name := fileSystemOf(rpcwire.Text(r.Buffers[1])); !slices.Contains(c.fileSystems, name) {
			c.fileSystems = append(c.fileSystems, name)
		}
	}
}

func (c *Client) count(counter *int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	*counter++
}

const (
	// xidStep leaves each RPC an aligned run of match bits for its bulk pieces.
	xidStep = 128
	// replyRoom is the least room for a reply.
	replyRoom = 1024
)

// lastXID is shared by all clients, since those of one node share its portals.
var lastXID atomic.Uint64

func init() { lastXID.Store(uint64(time.Now().Unix()) << 20) }

// ids are the numbers of one attempt. Bulk pieces take the match bits from first
// upwards. The request bears the last, from which the server works out the rest.
type ids struct {
	xid, first uint64
	resent     bool
}

func newIDs(r *Request) ids {
	first := r.MatchBits
	if first == 0 {
		first = lastXID.Add(xidStep)
	}
	return ids{xid: cmp.Or(r.XID, lastBits(first, r)), first: first}
}

func lastBits(first uint64, r *Request) uint64 { return first + uint64(max(Pieces(len(r.Bulk)), 1)-1) }

// again keeps the xid, by which the server knows a request that it has served. The
// match bits change, so that late bulk of the last attempt matches nothing.
func (i ids) again() ids { return ids{xid: i.xid, first: lastXID.Add(xidStep), resent: true} }
