package selftest

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"

	"github.com/lnetgo/lnetgo/bench/selftest/internal/srpc"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// A call makes RPCs to one process, one after another, allocating nothing. Each
// ends when its request has left and its reply and bulk buffers are back.
type call struct {
	node    *transport.Node
	op      transport.Op
	onReply func(*transport.Event)
	onBulk  func(*transport.Event)
	done    func(reply *srpc.Message, err error)

	mu            sync.Mutex
	lastID        uint64
	pending       int
	err           error
	service       srpc.Service
	buffers       [2]transport.BufferID
	request, data [srpc.Size]byte
	reply         srpc.Message
	bulkMoved     int
}

func newCall(node *transport.Node, path transport.Request, done func(*srpc.Message, error)) *call {
	c := &call{node: node, done: done, lastID: rand.Uint64()}
	c.op.Target, c.op.Source, c.op.OnlyTarget, c.op.Via = path.Target, path.Source, path.OnlyTarget, path.Via
	if c.op.Target.PID == 0 {
		c.op.Target.PID = wire.LustrePID
	}
	c.op.Data = c.request[:]
	c.op.Done = func(op *transport.Op) {
		c.mu.Lock()
		c.partDone(op.Err)
	}
	c.onReply, c.onBulk = c.replied, c.bulkDone
	return c
}

// start sends m, offering bulk for the access given. Done follows in any case.
func (c *call) start(m *srpc.Message, bulk []byte, access transport.Options) {
	c.mu.Lock()
	c.lastID += 2
	m.ReplyID, m.BulkID = c.lastID, c.lastID+1
	m.Encode(&c.request)
	c.service, c.err, c.pending, c.bulkMoved, c.buffers = m.Service, nil, 1, 0, [2]transport.BufferID{}
	c.op.Portal, c.op.MatchBits = m.Service.Portal(), uint64(m.Service)

	err := c.offer(0, m.ReplyID, c.data[:], transport.OpPut, c.onReply)
	if err == nil && bulk != nil {
		err = c.offer(1, m.BulkID, bulk, access, c.onBulk)
	}
	if err == nil {
		err = c.node.StartPut(&c.op)
	}
	if err == nil {
		c.mu.Unlock()
		return
	}
	go c.partDone(err) // never inside start, whose caller may hold a lock
}

func (c *call) offer(slot int, bits uint64, data []byte, access transport.Options, handler func(*transport.Event)) (err error) {
	c.buffers[slot], err = c.node.Attach(transport.Buffer{
		Portal: srpc.ReplyPortal, MatchBits: bits, From: c.op.Target,
		Data: data, Options: access, Threshold: 1, Handler: handler,
	})
	if err == nil {
		c.pending++
	}
	return err
}

func (c *call) replied(e *transport.Event) {
	c.mu.Lock()
	err := eventError(e)
	if err == nil {
		err = c.reply.Decode(e.Data)
	}
	switch {
	case err != nil:
	case !c.reply.Reply || c.reply.Service != c.service:
		err = errors.New("the reply is of another type than the request")
	case c.reply.Status != srpc.OK:
		err = c.reply.Status
	}
	c.partDone(err)
}

func (c *call) bulkDone(e *transport.Event) {
	c.mu.Lock()
	c.bulkMoved = e.Length
	c.partDone(eventError(e))
}

func eventError(e *transport.Event) error {
	if e.Kind == transport.EventUnlink {
		return transport.ErrCanceled
	}
	return e.Err
}

// partDone is called with the lock held, and releases it.
func (c *call) partDone(err error) {
	if err != nil {
		c.fail(err)
	}
	c.pending--
	last, err := c.pending == 0, c.err
	c.mu.Unlock()
	if last {
		c.done(&c.reply, err)
	}
}

func (c *call) fail(err error) {
	if c.err != nil {
		return
	}
	c.err = err
	c.node.Cancel(&c.op)
	for _, id := range c.buffers {
		_ = c.node.Unlink(id) // it may have been used up
	}
}

func (c *call) cancel(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.pending > 0 {
		c.fail(cause)
	}
}

var errNoAnswer = fmt.Errorf("%w waiting for the reply", transport.ErrTimeout)

// ask makes one RPC. The reply is valid with an srpc.Status error too.
func ask(ctx context.Context, node *transport.Node, to wire.NID, m srpc.Message, bulk []byte) (srpc.Message, error) {
	done := make(chan error, 1)
	c := newCall(node, transport.Request{Target: wire.ProcessID{NID: to}}, func(_ *srpc.Message, err error) { done <- err })
	c.start(&m, bulk, transport.OpGet)
	defer context.AfterFunc(ctx, func() {
		if errors.Is(ctx.Err(), context.DeadlineExceeded) {
			c.cancel(errNoAnswer)
		} else {
			c.cancel(ctx.Err())
		}
	})()
	err := <-done
	return c.reply, err
}
