package rdma

import (
	"crypto/subtle"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lnetgo/lnetgo/internal/o2ibwire"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
	"github.com/lnetgo/lnetgo/rdma/internal/verbstest"
	"github.com/lnetgo/lnetgo/wire"
)

// The steps of a conversation. Each is followed by one byte, its argument.
const (
	stepImmediate = iota // from the peer
	stepPutReq
	stepGetReq
	stepNoop
	stepAnswer  // one of our messages, properly
	stepRefuse  // one of our messages, with an error
	stepRepeat  // the last message
	stepCorrupt // the next message
	stepReconnect

	stepPut // from us
	stepGet
	stepAccept
	stepDrop
	stepAbort
	stepHold // our completions, or stop doing so
	stepSleep
	steps
)

// A conversation plays the steps between a node and a script.
type conversation struct {
	*line
	node    *node
	arena   []byte // registered
	used    int
	heard   []*o2ibwire.Msg // that want an answer
	last    []byte
	corrupt []byte
	ids     []uint64
}

// FuzzConversation checks that after any sequence of messages, calls and faults,
// each send and receive has ended once, the adapter was used properly, nothing has
// leaked, and another peer is still served.
func FuzzConversation(f *testing.F) {
	f.Add([]byte{stepImmediate, 9, stepAccept, 0, stepPut, 1, stepNoop, 1})
	f.Add([]byte{stepPutReq, 40, stepPutReq, 41, stepAccept, 40, stepAccept, 33, stepAnswer, 1, stepRefuse, 0})
	f.Add([]byte{stepPut, 40, stepPut, 41, stepGet, 42, stepGet, 43, stepAnswer, 0, stepAnswer, 0, stepAnswer, 0, stepAnswer, 0, stepRepeat, 0})
	f.Add([]byte{stepGetReq, 40, stepGetReq, 41, stepHold, 1, stepAccept, 41, stepDrop, 0, stepAbort, 0, stepSleep, 3, stepReconnect, 1})
	f.Add([]byte{stepPutReq, 41, stepAccept, 41, stepGet, 40, stepAbort, 0, stepAbort, 1, stepCorrupt, 56, stepAnswer, 0, stepSleep, 255})
	for seed := range 60 {
		f.Add(pattern(68 + seed))
	}
	f.Fuzz(func(t *testing.T, program []byte) {
		onModel(t, func(r *rig) {
			r.fabric.Expect(verbstest.BadRemoteAccess)
			r.host(nidA).SetMemlock(4 << 20)
			if len(program)%2 == 1 {
				r.host(nidA).PinWindows()
			}
			var c conversation
			c.node, c.line = r.pair()
			c.arena = c.node.registered(1<<20, false)
			_ = c.listener.Close()
			for i := 0; i+1 < min(len(program), 128); i += 2 {
				c.step(program[i]%steps, int(program[i+1]))
				synctest.Wait()
			}
			c.audit()
		})
	})
}

// FuzzHandshake changes a proper CONNREQ, CONNACK and reject by the same mask. A
// dial must end in time, and nothing may be left over or disturb another peer.
func FuzzHandshake(f *testing.F) {
	f.Add([]byte{})
	for _, offset := range []int{0, 4, 6, 8, 12, 16, 24, 32, 40, 48, 50, 53} {
		f.Add(append(make([]byte, offset), 6))
	}
	f.Fuzz(func(t *testing.T, mask []byte) {
		masked := func(b []byte) []byte {
			subtle.XORBytes(b, b, mask)
			return b
		}
		onModel(t, func(r *rig) {
			a, b, c := r.open(nidA), r.script(nidB), r.open(nidC)
			epoch := a.reaches(c, 1)
			if l, _, _ := b.ask(nidA, masked(b.encode(b.connReq(nidA)))); l != nil {
				_ = l.id.Close()
			}
			synctest.Wait()

			a.put(nidB, nil)
			l := b.next()
			l.start()
			ack := b.encode(l.addressed(o2ibwire.Msg{Type: o2ibwire.ConnAck, Params: l.request.Params}))
			r.must(l.id.Accept(r.Context(), verbs.Params{Data: masked(ack)}))
			if result := a.sent(); result.Status != lnd.OK {
				r.fails(result, lnd.Rejected, ErrProtocol)
			}
			_ = l.id.Close()
			synctest.Wait()

			a.put(nidB, nil)
			l = b.next()
			reject := o2ibwire.Reject{Why: o2ibwire.RejectQueueDepth, Incarnation: kernelStamp, Params: connParams(4)}
			r.must(l.id.Reject(masked(reject.Bytes())))
			_ = b.listener.Close()
			result := a.sent()
			r.explains(result.Err, "10.0.0.2")
			equal(r, "MayHaveArrived", result.MayHaveArrived, false)

			synctest.Wait()
			equal(r, "registered_bytes", a.counter("registered_bytes"), interfaceCost+connectionCost)
			equal(r, "a bystander's epoch", a.reaches(c, 1), epoch)
		})
	})
}

func (c *conversation) step(step byte, arg int) {
	a, size := c.node, arg*200
	switch step {
	case stepImmediate:
		c.say(c.immediate(pattern(arg)))
	case stepPutReq:
		c.say(c.putReq(size))
	case stepGetReq:
		c.say(c.getReq(size, c.sink(arg, size-arg)))
	case stepNoop:
		c.say(o2ibwire.Msg{Type: o2ibwire.Noop, Credits: uint8(arg % 10)})
	case stepAnswer, stepRefuse:
		c.answer(arg, step == stepAnswer)
	case stepRepeat:
		c.transmit(c.last)
	case stepCorrupt:
		c.corrupt = append(c.corrupt, byte(arg))
	case stepReconnect:
		c.local.Stamp += uint64(arg % 2)
		if a.counter("connections") < 4 {
			c.line, c.heard = c.dial(a), nil
		}
	case stepPut:
		c.ids = append(c.ids, a.put(nidB, c.buffer(arg)))
	case stepGet:
		c.ids = append(c.ids, a.get(nidB, c.buffer(arg)))
	case stepAccept, stepDrop:
		if len(a.arrivals) > 0 {
			c.take(a.arrived(), arg, step == stepAccept)
		}
	case stepAbort:
		if len(c.ids) > 0 {
			a.ni.Abort(process(nidB), c.ids[arg%len(c.ids)])
		}
	case stepHold:
		c.host(nidA).HoldCompletions(arg%2 == 1)
	case stepSleep:
		time.Sleep(time.Duration(arg*arg) * time.Millisecond)
	}
}

// buffer returns memory that nothing else uses, registered for an odd argument.
func (c *conversation) buffer(arg int) []byte {
	size := arg * 200
	if arg%2 == 0 || c.used+size > len(c.arena) {
		return make([]byte, size)
	}
	c.used += size
	return c.arena[c.used-size : c.used]
}

func (c *conversation) take(rx lnd.Rx, arg int, wanted bool) {
	tx := c.node.tx(wire.Reply, nidB, c.buffer(arg))
	switch {
	case !wanted:
		rx.Drop()
		return
	case rx.Direct():
		rx.Reply(tx)
	default:
		rx.Accept(tx.ID, tx.Payload)
	}
	c.ids = append(c.ids, tx.ID)
}

func (c *conversation) say(m o2ibwire.Msg) {
	c.last = c.encode(c.addressed(m))
	for _, at := range c.corrupt {
		c.last[int(at)%len(c.last)] += at | 1
	}
	c.corrupt = nil
	c.transmit(c.last)
}

func (c *conversation) transmit(b []byte) {
	if c.id.Err() == nil {
		_ = c.sendBytes(b)
	}
}

func (c *conversation) answer(arg int, properly bool) {
	for len(c.inbox) > 0 {
		if m := <-c.inbox; m.Type == o2ibwire.PutReq || m.Type == o2ibwire.PutAck || m.Type == o2ibwire.GetReq {
			c.heard = append(c.heard, m)
		}
	}
	if len(c.heard) == 0 {
		return
	}
	i := arg % len(c.heard)
	m := c.heard[i]
	c.heard = append(c.heard[:i], c.heard[i+1:]...)
	reply := o2ibwire.Msg{Type: o2ibwire.PutNak, Cookie: m.Cookie, Status: int32(-arg), Credits: 1}
	switch {
	case m.Type == o2ibwire.PutAck:
		reply = putDone(m, -arg)
	case m.Type == o2ibwire.GetReq:
		reply.Type = o2ibwire.GetDone
	case properly:
		reply.Type, reply.Sink = o2ibwire.PutAck, c.sink(arg, int(m.Header.PayloadLength)-arg)
	}
	if properly && m.Type != o2ibwire.PutReq && c.id.Err() == nil && c.write(m.Sink, 0, pattern(int(m.Sink.Size()))) == verbs.Success {
		reply.Status = int32(m.Sink.Size())
	}
	c.say(reply)
}

func (c *conversation) audit() {
	a := c.node
	c.host(nidA).HoldCompletions(false)
	a.ni.Disconnect(process(nidB))
	synctest.Wait()
	for len(a.arrivals) > 0 {
		c.take(a.arrived(), 30, true)
	}
	synctest.Wait()
	ends := map[uint64]int{}
	for _, outcomes := range []chan outcome{a.sends, a.receives} {
		for len(outcomes) > 0 {
			ends[(<-outcomes).id]++
		}
	}
	for _, id := range c.ids {
		equal(c.rig, "the number of callbacks for a transfer", ends[id], 1)
	}
	equal(c.rig, "the number of transfers that ended", len(ends), len(c.ids))
	equal(c.rig, "connections", a.counter("connections"), 0)
	equal(c.rig, "the number of open windows", c.host(nidA).Stats().OpenWindows, 0)

	// With no room to grow, a bounce buffer that was never returned would show.
	c.node.ni.adapter.Load().sinks.Halve()
	c.node.ni.adapter.Load().sources.Halve()
	other := c.open(nidC)
	other.reaches(a, wire.MTU)
	a.reaches(other, sourceChunk)
}
