package ptlrpc

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// A Handler serves a request, and fills in Call.Reply. An rpcwire.Errno that it
// returns is the reply's status, ErrNoReply sends nothing, and any other error is
// sent as EPROTO. The Call and its request are valid only until it returns.
type Handler interface {
	ServeRPC(*Call) error
}

// ErrNoReply, from a Handler, leaves the request unanswered.
var ErrNoReply = errors.New("no reply is sent")

// HandlerFunc makes a Handler of a function.
type HandlerFunc func(*Call) error

// ServeRPC calls f.
func (f HandlerFunc) ServeRPC(c *Call) error { return f(c) }

// A Mux is a Handler that has a function for each opcode, and refuses the others.
type Mux map[rpcwire.Opcode]HandlerFunc

// ServeRPC calls the function for the request's opcode.
func (m Mux) ServeRPC(c *Call) error {
	if f := m[c.Request.Body.Opcode]; f != nil {
		return f(c)
	}
	return c.Reject(rpcwire.ENOTSUPP)
}

// ServerConfig describes a Server. Service and Handler are needed; for the others
// the default stands in brackets.
type ServerConfig struct {
	Service Service
	Handler Handler
	// Workers is how many requests are served at once [256]. Others wait their turn.
	Workers int
	// MaxRequest is the size of the largest request; larger ones are dropped [16 KiB].
	MaxRequest int
	// BufferSize is the size of a request buffer [8 times MaxRequest]. A portal
	// starts with two, and gets more while requests wait, up to MaxBuffers [256].
	// After that, senders wait for transport.Limits.LazyTimeout.
	BufferSize, MaxBuffers int
	// NoEarlyReplies lets a slow request run into its client's timeout.
	NoEarlyReplies bool
}

// ServerStats counts a Server's work.
type ServerStats struct {
	// Requests have been served. Malformed messages get no reply.
	Requests, Malformed, EarlyReplies uint64
	// Waiting requests have no worker yet.
	Waiting int
	// Buffers is how many request buffers there are.
	Buffers int
}

// A Server answers the RPCs of one Service on a node. Connections are its
// Handler's business; package ptlrpctest shows how.
type Server struct {
	node      *transport.Node
	config    ServerConfig
	ctx       context.Context
	cancel    context.CancelFunc
	listeners []*listener
	busy      sync.WaitGroup // workers, and buffers that the node has

	mu      sync.Mutex
	ready   sync.Cond // a request waits, or the server has closed
	closed  bool
	calls   Call  // the head of a ring of requests with no reply yet, oldest first
	waiting *Call // the first in the ring that has no worker, or the head
	workers int
	asleep  int // workers that wait, and have not been signalled
	awake   int // workers that are about to look for a request
	sweep   *time.Timer
	ticking bool
	stats   ServerStats
}

// A Call is a request that is being served.
type Call struct {
	// Request points into a request buffer.
	Request rpcwire.Message
	// Reply starts as an empty success.
	Reply rpcwire.Message
	// From is the client, by its primary NID.
	From wire.ProcessID
	XID  uint64

	server *Server
	back   transport.Request
	buffer *requestBuffer
	put    transport.Op

	// These are guarded by the server's lock. The times are in seconds.
	previous, next *Call
	age, allowed   uint32
	opcode         rpcwire.Opcode
}

var calls sync.Pool

func newCall() *Call {
	if c, ok := calls.Get().(*Call); ok {
		return c
	}
	c := new(Call)
	c.put.Done = func(*transport.Op) { c.free() }
	return c
}

func (c *Call) free() {
	clear(c.Request.Buffers)
	c.server, c.buffer, c.Reply.Buffers, c.put.Err = nil, nil, nil, nil
	calls.Put(c)
}

// Context ends when the server closes.
func (c *Call) Context() context.Context { return c.server.ctx }

// Reject returns status, and marks the reply as one to a request that was not
// served at all. A client reconnects when it is rejected with ENOTCONN or ENODEV.
func (c *Call) Reject(status rpcwire.Errno) error {
	c.Reply.Body.Type = rpcwire.TypeError
	return status
}

// Callback returns a Client for calling the sender back, on the service Callbacks
// and by the way that its request came. It outlives the Call, and neither pings
// nor resends.
func (c *Call) Callback() *Client {
	client := newClient(c.server.node, Callbacks, Dialer{NoResend: true})
	client.adopt(&session{route: c.back, count: 1})
	return client
}

// Serve starts a Server. A node that clients connect to listens with PID 12345;
// one that only takes Callbacks need not.
func Serve(node *transport.Node, c ServerConfig) (*Server, error) {
	c.Workers, c.MaxRequest, c.MaxBuffers = cmp.Or(c.Workers, 256), cmp.Or(c.MaxRequest, 16<<10), cmp.Or(c.MaxBuffers, 256)
	c.BufferSize = cmp.Or(c.BufferSize, 8*c.MaxRequest)
	switch {
	case c.Handler == nil:
		return nil, invalid("a server needs a handler")
	case c.Workers < 0 || c.MaxBuffers < 0:
		return nil, invalid("the number of workers or buffers is negative")
	case c.MaxRequest < rpcwire.EarlyReplySize || c.MaxRequest > min(c.BufferSize, wire.MTU):
		return nil, invalid("MaxRequest is not from %d bytes to BufferSize, or exceeds 1 MiB", rpcwire.EarlyReplySize)
	}
	s := &Server{node: node, config: c}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	s.ready.L, s.calls.previous, s.calls.next, s.waiting = &s.mu, &s.calls, &s.calls, &s.calls
	portals := []uint32{c.Service.RequestPortal}
	if c.Service.IOPortal != 0 {
		portals = append(portals, c.Service.IOPortal)
	}
	for _, portal := range portals {
		if err := s.listen(portal); err != nil {
			s.Close()
			return nil, err
		}
	}
	return s, nil
}

// Close stops the server and waits for its handlers, so it must not be called from
// one. It leaves the node open.
func (s *Server) Close() {
	s.cancel()
	s.mu.Lock()
	if !s.closed {
		s.closed = true
		for _, l := range s.listeners {
			l.close()
		}
		if s.sweep != nil {
			s.sweep.Stop()
		}
		s.ready.Broadcast()
	}
	s.mu.Unlock()
	s.busy.Wait()
}

// Stats returns the counters.
func (s *Server) Stats() ServerStats {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.stats
}

// enqueue adds a request to the ring.
func (s *Server) enqueue(c *Call) {
	c.previous, c.next = s.calls.previous, &s.calls
	c.previous.next, s.calls.previous = c, c
	if s.stats.Waiting++; s.waiting == &s.calls {
		s.waiting = c
	}
	if !s.ticking && !s.config.NoEarlyReplies {
		s.ticking, s.sweep = true, time.AfterFunc(time.Second, s.tick)
	}
	s.rouse()
}

// rouse sees to it that a worker is on its way while requests wait. One is enough:
// it rouses the next before it serves, and quick handlers then share a goroutine.
func (s *Server) rouse() {
	switch {
	case s.stats.Waiting == 0 || s.awake > 0:
	case s.asleep > 0:
		s.asleep, s.awake = s.asleep-1, s.awake+1
		s.ready.Signal()
	case s.workers < s.config.Workers:
		s.workers, s.awake = s.workers+1, s.awake+1
		s.busy.Go(s.work)
	}
}

func (s *Server) work() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.awake--; !s.closed; {
		c := s.waiting
		if c == &s.calls {
			s.asleep++
			s.ready.Wait()
			s.awake--
			continue
		}
		s.waiting, s.stats.Waiting = c.next, s.stats.Waiting-1
		s.rouse()
		s.handle(c)
	}
}

// handle serves a request without the lock, which its caller holds.
func (s *Server) handle(c *Call) {
	s.mu.Unlock()
	var answer, returned bool
	defer func() { // t.Fatal in a handler ends the goroutine
		s.mu.Lock()
		c.previous.next, c.next.previous = c.next, c.previous
		s.stats.Requests++
		c.buffer.release()
		c.put.More = s.stats.Waiting > 0 && s.waiting.From == c.From
		s.mu.Unlock()
		if !answer || c.startWhenFree(s.node.StartPut, &c.put) != nil { // a client that hears nothing times out
			c.free()
		}
		if s.mu.Lock(); !returned {
			s.workers--
			s.rouse()
		}
	}()
	answer = c.serve()
	returned = true
}

// serve runs the handler, and reports whether there is a reply in c.put.
func (c *Call) serve() bool {
	c.Reply = emptyReply(c.opcode, 1)
	var offset uint32
	if c.Request.Flags&rpcwire.HeaderEarlyReplies != 0 {
		offset = rpcwire.EarlyReplySize
	}
	if err := c.server.config.Handler.ServeRPC(c); err != nil {
		status, ok := errors.AsType[rpcwire.Errno](err)
		if errors.Is(err, ErrNoReply) || c.server.ctx.Err() != nil {
			return false
		} else if !ok {
			status, c.Reply.Body.Type = rpcwire.EPROTO, rpcwire.TypeError
		}
		c.Reply.Body.Status = -int32(status)
	}
	c.put.Request = c.replyPut(c.Reply.Append(c.put.Data[:0]), offset)
	return true
}

func emptyReply(op rpcwire.Opcode, timeout uint32) rpcwire.Message {
	const format = 3
	return rpcwire.Message{Body: rpcwire.Body{Type: rpcwire.TypeReply, Version: format, Opcode: op, ServiceTime: 1, Timeout: timeout}}
}

// replyPut addresses the buffer that the client posted for this xid.
func (c *Call) replyPut(data []byte, offset uint32) transport.Request {
	put := c.back
	put.Portal, put.MatchBits, put.Offset, put.Data = c.server.config.Service.ReplyPortal, c.XID, offset, data
	return put
}

// tick runs each second while there are requests, and asks for more time for
// those whose clients are about to give up.
func (s *Server) tick() {
	const margin, extension = 5, 30
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ticking = !s.closed && s.calls.next != &s.calls; !s.ticking {
		return
	}
	s.sweep.Reset(time.Second)
	for c := s.calls.next; c != &s.calls; c = c.next {
		if c.age++; c.allowed == 0 || c.age+margin < c.allowed {
			continue
		}
		early := emptyReply(c.opcode, c.age+extension)
		early.Body.ServiceTime = c.age
		early.Checksum = rpcwire.Checksum(early.Bytes())
		if s.node.StartPut(&transport.Op{Request: c.replyPut(early.Bytes(), 0)}) == nil {
			c.allowed = early.Body.Timeout
			s.stats.EarlyReplies++
		}
	}
}
