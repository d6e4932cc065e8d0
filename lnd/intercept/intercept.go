// Package intercept puts functions between a node and any backend. Each sees a message
// with its payload, and passes, drops, delays, duplicates, shortens, alters or fails it.
// On a router it sees what is forwarded twice: as it comes in, and as it goes out.
//
// [Chain.Wrap] applies a [Chain] to a driver. Functions may come and go at any time.
// While there are none, a message costs one atomic load more, and no allocation.
//
// Package fault has ready-made rules, and package record writes a pcap file.
package intercept

import (
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

// ErrInjected is the cause of a failure whose Action gave none.
var ErrInjected = errors.New("failed by an interceptor")

// Message is one hop of an LNet message. The answer to a direct GET appears as a REPLY.
type Message struct {
	// From and To are the ends of the hop.
	From, To wire.ProcessID
	// Incoming is set where the message is received, and not where it is sent.
	Incoming bool
	Header   wire.Header
	// Payload must not be changed, nor kept after the function returns.
	Payload lnd.Buffer
}

// Bytes returns a copy of the payload, which may be changed for Action.Payload.
func (m Message) Bytes() []byte { return copyOf(m.Payload) }

func copyOf(b lnd.Buffer) []byte {
	data := make([]byte, b.Len())
	b.CopyTo(data)
	return data
}

// Action is what becomes of a message. The zero value lets it pass, and the fields
// can be combined.
//
// A direct GET on o2ib is one exchange with its answer. The node that answers can
// duplicate neither, and if it drops one, the sender learns that nothing matched.
type Action struct {
	// Drop loses the message on the way; its sender sees success.
	Drop bool
	// Delay makes this message alone take longer on the way. Later ones overtake it.
	Delay time.Duration
	// Hold stalls the message where it is. A send keeps its credits and can be cancelled.
	// A receive whose payload has not been read holds back its connection.
	Hold time.Duration
	// Duplicates is how many more times the message is delivered.
	Duplicates int
	// Payload, unless it is nil, replaces the payload, and Header the header. The header's
	// PayloadLength is set to fit. The function must not change them afterwards.
	Payload []byte
	Header  *wire.Header
	// Fail, if it has a Status, is the sender's result. The message is still delivered if
	// Fail.MayHaveArrived is set and Drop is not. An incoming message breaks off with it.
	Fail lnd.Result
	// Tag names the message for Chain.Release.
	Tag any
}

func (a *Action) fails() bool { return a.Fail.Status != lnd.OK }

func (a *Action) alters() bool { return a.Payload != nil || a.Header != nil }

func (a *Action) passes() bool {
	return !a.Drop && a.Delay <= 0 && a.Hold <= 0 && a.Duplicates <= 0 && !a.alters() && !a.fails()
}

// apply returns a message's header and payload as the action leaves them.
func (a *Action) apply(h wire.Header, payload lnd.Buffer) (wire.Header, lnd.Buffer) {
	if a.Header != nil {
		h = *a.Header
	}
	if a.Payload != nil {
		payload = lnd.Bytes(a.Payload)
	}
	h.PayloadLength = uint32(payload.Len())
	return h, payload
}

// A Func decides the fate of a message. It runs on the goroutines of senders and
// backends, several at once, and must neither block nor call the node.
type Func func(Message) Action

// A Chain is a list of functions, for any number of drivers and nodes. A message meets
// the oldest first, until one acts. The zero value is empty and ready, and all methods
// may be called from any goroutine.
type Chain struct {
	links atomic.Pointer[[]*link] // nil if there are none

	mu   sync.Mutex
	open map[*ni]bool
}

type link struct {
	f     Func
	reads func(*wire.Header) bool // nil if f sees only what is sent
}

// Add has f see every message that is sent or received, until remove is called. Incoming
// payloads are copied once more, and GETs are not direct, so that f sees their REPLY.
func (c *Chain) Add(f Func) (remove func()) {
	return c.add(&link{f, func(*wire.Header) bool { return true }})
}

// AddOutgoing is Add for the messages that are sent. Those that pass are not copied.
func (c *Chain) AddOutgoing(f Func) (remove func()) { return c.add(&link{f: f}) }

// AddHeaders is Add for a function that needs few incoming payloads. It is sure to get
// only those for which reads is true. Of a message whose payload has not been read, only
// Drop and the time that it waits can be chosen.
func (c *Chain) AddHeaders(f Func, reads func(*wire.Header) bool) (remove func()) {
	return c.add(&link{f, reads})
}

func (c *Chain) add(l *link) (remove func()) {
	c.edit(func(links []*link) []*link { return append(links, l) })
	return func() {
		c.edit(func(links []*link) []*link {
			return slices.DeleteFunc(links, func(other *link) bool { return other == l })
		})
	}
}

func (c *Chain) edit(change func([]*link) []*link) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if links := change(slices.Clone(c.list())); len(links) > 0 {
		c.links.Store(&links)
	} else {
		c.links.Store(nil)
	}
}

func (c *Chain) list() []*link {
	if links := c.links.Load(); links != nil {
		return *links
	}
	return nil
}

// reads reports whether any function wants the payload of an incoming message.
func (c *Chain) reads(h *wire.Header) bool {
	return slices.ContainsFunc(c.list(), func(l *link) bool { return l.reads != nil && l.reads(h) })
}

func (c *Chain) judge(m Message) Action {
	for _, l := range c.list() {
		if m.Incoming && l.reads == nil {
			continue
		}
		if a := l.f(m); !a.passes() {
			if a.fails() && a.Fail.Err == nil {
				a.Fail.Err = &lnd.Error{Stage: lnd.StageTransfer, Err: ErrInjected}
			}
			return a
		}
	}
	return Action{}
}

// Release ends the wait of the delayed and held messages whose Action had that Tag,
// which must be comparable. A test can so put messages in any order, with no clock.
func (c *Chain) Release(tag any) {
	c.mu.Lock()
	open := slices.Collect(maps.Keys(c.open))
	c.mu.Unlock()
	for _, i := range open {
		i.hasten(func(w *waiting) bool { return w.tag == tag }, lnd.Result{})
	}
}

func (c *Chain) setOpen(i *ni, open bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.open == nil {
		c.open = map[*ni]bool{}
	}
	if c.open[i] = true; !open {
		delete(c.open, i)
	}
}
