// Package mock is a Lustre server for tests: an MGS and an OST that know a few
// operations. Its point is the passive side of package transport, used as
// Lustre's services use LNet; see listener.go.
package mock

import (
	"sync"
	"sync/atomic"

	"github.com/lnetgo/lnetgo/transport"
)

// Requests of other sizes are dropped.
const minRequest, maxRequest = 192, 7 << 10

// A listener takes the requests of one portal.
//
// Requests are not copied. Many land one after another in a large buffer, which
// unlinks itself once the largest might not fit, and is posted again when the
// last of them has been served. If the workers fall behind, no buffer is left;
// the portal is lazy, so that senders then wait and nothing is lost.
type listener struct {
	node    *transport.Node
	portal  uint32
	serve   func(*request)
	buffers []*requestBuffer
	queue   chan *request
	reposts atomic.Uint64

	mu     sync.Mutex
	closed bool
	posted sync.WaitGroup // buffers that the node has, or whose requests are being served
}

type requestBuffer struct {
	memory []byte
	id     transport.BufferID // guarded by the listener's lock
	users  atomic.Int32       // the node while it is attached, and each request in it
}

// A request is a message in a requestBuffer.
type request struct {
	data   []byte
	xid    uint64
	buffer *requestBuffer
	// back addresses the client by the way that the request came.
	back transport.Request
}

func listen(node *transport.Node, portal uint32, c *Config, workers *sync.WaitGroup, serve func(*request)) (*listener, error) {
	if err := node.SetLazy(portal, true); err != nil {
		return nil, err
	}
	// The queue holds all that the buffers can, so the handler never blocks.
	l := &listener{node: node, portal: portal, serve: serve, queue: make(chan *request, c.Buffers*(c.BufferSize/minRequest+1))}
	for range c.Workers {
		workers.Go(l.work)
	}
	for range c.Buffers {
		b := &requestBuffer{memory: make([]byte, c.BufferSize)}
		l.buffers = append(l.buffers, b)
		if err := l.post(b); err != nil {
			l.close()
			return nil, err
		}
	}
	return l, nil
}

func (l *listener) post(b *requestBuffer) (err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return transport.ErrClosed
	}
	b.users.Store(1)
	l.posted.Add(1)
	b.id, err = l.node.Attach(transport.Buffer{
		Portal: l.portal, IgnoreBits: ^uint64(0), // any xid, from anyone
		Data: b.memory, MaxSize: maxRequest, Options: transport.OpPut,
		Handler: l.onEvent, Tag: b,
	})
	if err != nil {
		l.posted.Done()
	}
	return err
}

func (l *listener) onEvent(e *transport.Event) {
	b := e.Tag.(*requestBuffer)
	if e.Kind == transport.EventPut && e.Err == nil && e.Length >= minRequest {
		b.users.Add(1)
		l.queue <- &request{data: e.Data, xid: e.MatchBits, buffer: b, back: e.Back()}
	}
	if e.Unlinked {
		l.release(b)
	}
}

func (l *listener) work() {
	for r := range l.queue {
		l.serve(r)
		l.release(r.buffer)
	}
}

func (l *listener) release(b *requestBuffer) {
	if b.users.Add(-1) > 0 {
		return
	}
	// It fails only when the listener or its node has closed.
	if l.post(b) == nil {
		l.reposts.Add(1)
	}
	l.posted.Done()
}

// close withdraws the buffers, waits for their requests, and ends the workers.
func (l *listener) close() {
	// Either call fails only if its work is done already.
	_ = l.node.SetLazy(l.portal, false)
	l.mu.Lock()
	l.closed = true
	for _, b := range l.buffers {
		_ = l.node.Unlink(b.id)
	}
	l.mu.Unlock()
	l.posted.Wait()
	close(l.queue)
}
