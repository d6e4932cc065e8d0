package ptlrpc

import (
	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/transport"
)

// postedBuffers is how many request buffers a portal keeps attached.
const postedBuffers = 2

// A listener takes the requests of one portal. The server's lock guards it.
//
// Requests are not copied. Many land one after another in a large buffer, which
// unlinks itself once the largest might not fit. Another takes its place at once,
// and it is free again when the last of its requests has been served. The portal
// is lazy, so senders wait when no buffer is left.
type listener struct {
	server *Server
	portal uint32
	posted map[*requestBuffer]transport.BufferID
	free   []*requestBuffer
	count  int
}

type requestBuffer struct {
	listener *listener
	memory   []byte
	users    int // the node while it is attached, and each request in it
}

func (s *Server) listen(portal uint32) error {
	if err := s.node.SetLazy(portal, true); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	l := &listener{server: s, portal: portal, posted: map[*requestBuffer]transport.BufferID{}}
	s.listeners = append(s.listeners, l)
	return l.refill()
}

// refill attaches buffers until there are enough. It fails only if the node has closed.
func (l *listener) refill() error {
	s := l.server
	for len(l.posted) < postedBuffers && !s.closed {
		var b *requestBuffer
		switch last := len(l.free) - 1; {
		case last >= 0:
			b, l.free = l.free[last], l.free[:last]
		case l.count < s.config.MaxBuffers:
			b = &requestBuffer{listener: l, memory: make([]byte, s.config.BufferSize)}
			l.count++
			s.stats.Buffers++
		default:
			return nil
		}
		id, err := s.node.Attach(transport.Buffer{
			Portal: l.portal, IgnoreBits: ^uint64(0), // any xid, from anyone
			Data: b.memory, MaxSize: s.config.MaxRequest, Options: transport.OpPut, Handler: b.onEvent,
		})
		if err != nil {
			l.free = append(l.free, b)
			return err
		}
		b.users, l.posted[b] = 1, id
		s.busy.Add(1)
	}
	return nil
}

func (b *requestBuffer) onEvent(e *transport.Event) {
	l, s := b.listener, b.listener.server
	var c *Call
	arrived := e.Kind == transport.EventPut && e.Err == nil
	if arrived {
		c = b.parse(e)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if c != nil && !s.closed {
		b.users++
		s.enqueue(c)
	} else if arrived && c == nil {
		s.stats.Malformed++
	}
	if e.Unlinked {
		delete(l.posted, b)
		b.release()
		_ = l.refill()
		s.busy.Done()
	}
}

// parse returns nil for what is no request.
func (b *requestBuffer) parse(e *transport.Event) *Call {
	c := newCall()
	if c.Request.Decode(e.Data) != nil || c.Request.Body.Type != rpcwire.TypeRequest {
		c.free()
		return nil
	}
	c.server, c.buffer, c.back, c.From, c.XID = b.listener.server, b, e.Back(), e.Initiator, e.MatchBits
	c.opcode, c.age, c.allowed = c.Request.Body.Opcode, 0, 0
	if c.Request.Flags&rpcwire.HeaderEarlyReplies != 0 {
		c.allowed = max(c.Request.Body.Timeout, 1)
	}
	return c
}

// release ends one use. Buffers that a burst has left over go to the collector.
func (b *requestBuffer) release() {
	if b.users--; b.users > 0 {
		return
	}
	if l := b.listener; len(l.free) < postedBuffers {
		l.free = append(l.free, b)
		_ = l.refill()
	} else {
		l.count--
		l.server.stats.Buffers--
	}
}

func (l *listener) close() {
	// Either call fails only if its work is done already.
	_ = l.server.node.SetLazy(l.portal, false)
	for _, id := range l.posted {
		_ = l.server.node.Unlink(id)
	}
}
