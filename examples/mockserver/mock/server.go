package mock

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/examples/ptlrpc"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// Config describes a Server. Every zero value works; the default stands in brackets.
type Config struct {
	// FileSystem is the name of the one file system ["mock"].
	FileSystem string
	// Targets is its target list [an MDT and an OST, both on this node]. Whatever
	// it says, the server itself is the MGS and OST0000.
	Targets []ptlrpc.Target
	// Buffers and BufferSize describe the request buffers of each portal [4, 128 KiB].
	Buffers, BufferSize int
	// Workers is how many requests of a portal are served at once [8].
	Workers int
	// Delay is how long each request takes. The client gets early replies if that
	// is longer than it allows.
	Delay time.Duration
}

// Version is the release that a Server claims to be.
const Version ptlrpc.Version = 0x02110000

// Stats counts a Server's work.
type Stats struct {
	// Requests have been served, and request buffers posted again Reposts times.
	Requests, Reposts uint64
	// Clients are connected now.
	Clients int
}

// A Server answers RPCs on a node.
type Server struct {
	node      *transport.Node
	config    Config
	ctx       context.Context
	cancel    context.CancelFunc
	listeners []*listener
	workers   sync.WaitGroup
	requests  atomic.Uint64
	closing   sync.Once

	mu      sync.Mutex
	clients map[uint64]bool // by handle
	objects map[ptlrpc.FID][]byte
}

// Start serves on node, which should listen with PID 12345.
func Start(node *transport.Node, c Config) (*Server, error) {
	c.FileSystem = cmp.Or(c.FileSystem, "mock")
	c.Buffers, c.BufferSize, c.Workers = cmp.Or(c.Buffers, 4), cmp.Or(c.BufferSize, 128<<10), cmp.Or(c.Workers, 8)
	if err := ptlrpc.CheckFileSystemName(c.FileSystem); err != nil {
		return nil, err
	}
	if c.Buffers < 0 || c.Workers < 0 || c.BufferSize < maxRequest {
		return nil, errors.New("a server needs workers, and buffers of at least 7 KiB")
	}
	if c.Targets == nil {
		c.Targets = []ptlrpc.Target{{Type: ptlrpc.TypeMDT, NIDs: node.NIDs()}, {Type: ptlrpc.TypeOST, NIDs: node.NIDs()}}
	}
	s := &Server{node: node, config: c, clients: map[uint64]bool{}, objects: map[ptlrpc.FID][]byte{}}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	const ostIOPortal = 6
	for portal, service := range map[uint32]*ptlrpc.Service{
		ptlrpc.MGS.RequestPortal: &ptlrpc.MGS, ptlrpc.OST.RequestPortal: &ptlrpc.OST, ostIOPortal: &ptlrpc.OST,
	} {
		l, err := listen(node, portal, &c, &s.workers, func(r *request) { s.serve(service, r) })
		if err != nil {
			s.Close()
			return nil, err
		}
		s.listeners = append(s.listeners, l)
	}
	return s, nil
}

// Close stops the server, and leaves its node open.
func (s *Server) Close() {
	s.closing.Do(func() {
		s.cancel()
		for _, l := range s.listeners {
			l.close()
		}
		s.workers.Wait()
	})
}

// Stats returns the counters.
func (s *Server) Stats() Stats {
	s.mu.Lock()
	defer s.mu.Unlock()
	stats := Stats{Requests: s.requests.Load(), Clients: len(s.clients)}
	for _, l := range s.listeners {
		stats.Reposts += l.reposts.Load()
	}
	return stats
}

// An rpc is a request that is being served.
type rpc struct {
	*Server
	*request
	*ptlrpc.Message
	service *ptlrpc.Service
	reply   ptlrpc.Message
}

func (s *Server) serve(service *ptlrpc.Service, r *request) {
	m, err := ptlrpc.Parse(r.data)
	if err != nil || m.Body.Type != ptlrpc.TypeRequest {
		return // as in Lustre, it gets no reply
	}
	c := &rpc{Server: s, request: r, Message: m, service: service}
	c.reply.Body = ptlrpc.Body{Type: ptlrpc.TypeReply, Version: 3, Opcode: m.Body.Opcode, ServiceTime: 1, Timeout: 1}
	c.dawdle()
	if err := c.dispatch(); err != nil {
		errno := ptlrpc.ErrProtocol
		errors.As(err, &errno)
		c.reply.Body.Type, c.reply.Body.Status, c.reply.Buffers = ptlrpc.TypeError, -int32(errno), nil
	}
	s.requests.Add(1)
	var offset uint32
	if m.Flags&ptlrpc.FlagEarlyReplies != 0 {
		offset = ptlrpc.EarlyReplySize
	}
	c.send(&c.reply, offset)
}

// send PUTs a reply into the buffer that the client posted for this xid.
func (c *rpc) send(m *ptlrpc.Message, offset uint32) {
	put := c.back
	put.Portal, put.MatchBits, put.Offset, put.Data = c.service.ReplyPortal, c.xid, offset, m.Bytes()
	_, _ = c.node.Put(c.ctx, put) // a client that hears nothing times out
}

// dawdle takes Config.Delay, and asks for more time whenever half has gone.
func (c *rpc) dawdle() {
	allowed := max(time.Duration(c.Body.Timeout), 1) * time.Second
	for spent := time.Duration(0); spent < c.config.Delay; allowed *= 2 {
		next := min(c.config.Delay, allowed/2)
		select {
		case <-time.After(next - spent):
		case <-c.ctx.Done():
			return
		}
		if spent = next; spent < c.config.Delay && c.Flags&ptlrpc.FlagEarlyReplies != 0 {
			early := ptlrpc.Message{Body: c.reply.Body}
			early.Body.Timeout = uint32(2 * allowed / time.Second)
			early.Checksum = early.Body.Checksum()
			c.send(&early, 0)
		}
	}
}

func (c *rpc) dispatch() error {
	op := c.Body.Opcode
	if op == c.service.Connect {
		return c.connect()
	}
	c.mu.Lock()
	connected := c.clients[c.Body.Handle]
	if op == c.service.Disconnect {
		delete(c.clients, c.Body.Handle)
	}
	c.mu.Unlock()
	switch mgs := c.service == &ptlrpc.MGS; {
	case !connected:
		return ptlrpc.ErrNotConnected
	case op == ptlrpc.OBDPing || op == c.service.Disconnect:
		return nil
	case mgs && op == ptlrpc.LogOpen:
		return c.openLog()
	case mgs && op == ptlrpc.MGSConfigRead:
		return c.listTargets()
	case !mgs && (op == ptlrpc.OSTRead || op == ptlrpc.OSTWrite):
		return c.transfer()
	}
	return ptlrpc.ErrNotSupported
}

// text returns a C string.
func text(b []byte) string {
	b, _, _ = bytes.Cut(b, []byte{0})
	return string(b)
}

func (c *rpc) connect() error {
	var data ptlrpc.ConnectData
	if err := c.Unpack(3, &data); err != nil {
		return err
	}
	target := "MGS"
	if c.service == &ptlrpc.OST {
		target = c.config.FileSystem + "-OST0000_UUID"
	}
	switch {
	case text(c.Buffers[0]) != target:
		return ptlrpc.ErrNoTarget
	case data.Flags&ptlrpc.ConnectFull20 == 0:
		return ptlrpc.ErrProtocol
	}
	data.Flags, data.Version, data.BulkSize = data.Flags&c.service.Flags, Version, min(data.BulkSize, maxBulk)
	c.reply.Body.Handle, c.reply.Buffers = rand.Uint64()|1, [][]byte{ptlrpc.Pack(&data)}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.clients[c.reply.Body.Handle] = true
	return nil
}

// bulk moves data in pieces of 1 MiB, all at once. The request has the match bits
// of the last piece, and the first has them without those of mask. Every piece
// that the client posted is used, if need be with no bytes.
func (c *rpc) bulk(start func(*transport.Op) error, data []byte, mask uint64) error {
	last := cmp.Or(c.Body.MatchBits, c.xid)
	pieces := int(last&mask) + 1
	if pieces < ptlrpc.Pieces(len(data)) || pieces > ptlrpc.Pieces(maxBulk) {
		return ptlrpc.ErrProtocol
	}
	ops, done := make([]transport.Op, pieces), make(chan error, pieces)
	for i := range ops {
		op, size := &ops[i], min(len(data), wire.MTU)
		op.Request, op.Done = c.back, func(op *transport.Op) { done <- op.Err }
		op.Portal, op.MatchBits, op.Ack, op.Exact = c.service.BulkPortal, last&^mask+uint64(i), true, true
		op.Data, data, op.Timeout = data[:size], data[size:], 30*time.Second
		if err := start(op); err != nil {
			done <- err
		}
	}
	defer context.AfterFunc(c.ctx, func() {
		for i := range ops {
			c.node.Cancel(&ops[i])
		}
	})()
	var err error
	for range ops {
		err = errors.Join(err, <-done)
	}
	return err
}
