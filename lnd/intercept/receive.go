package intercept

import (
	"net/netip"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

// roomPause is how long an incoming message waits before it asks for room again.
const roomPause = 10 * time.Millisecond

func (h handler) Arrived(rx lnd.Rx) {
	if h.ni.chain.links.Load() == nil {
		h.Handler.Arrived(rx)
	} else {
		h.ni.arrived(rx)
	}
}

func (i *ni) arrived(rx lnd.Rx) {
	h := rx.Header()
	if rx.Direct() || !i.chain.reads(h) {
		i.judgeHeader(rx)
		return
	}
	if i.full() && i.wait(&waiting{rx: lateRx{rx}, unjudged: true}, roomPause) {
		return
	}
	c := &copiedRx{ni: i, header: *h, from: rx.From(), addr: rx.RemoteAddr(), payload: lnd.Bytes(make([]byte, h.PayloadLength))}
	if h.Type == wire.Ack || h.Type == wire.Get {
		rx.Drop()
		i.judgeWhole(c)
		return
	}
	id := newID()
	i.charge(1, c.payload.Len())
	i.reading.Store(id, c)
	rx.Accept(id, c.payload)
}

func (i *ni) judgeHeader(rx lnd.Rx) {
	a := i.chain.judge(Message{From: rx.From(), To: i.id, Incoming: true, Header: *rx.Header()})
	if a.Drop || a.fails() {
		rx.Drop()
		return
	}
	if rx.Direct() {
		get := &directGet{rx, i, *rx.Header()}
		if rx = get; a.Header != nil && a.Header.Type == wire.Get {
			get.header, _ = a.apply(get.header, lnd.Buffer{})
		}
	}
	i.handUp(rx, &a)
}

func (h handler) Received(id uint64, r lnd.Result) {
	if id >= lnd.FirstWrapperID && id <= lnd.LastWrapperID {
		if value, ours := h.ni.reading.LoadAndDelete(id); ours {
			c := value.(*copiedRx)
			if h.ni.charge(-1, c.payload.Len()); r.Status == lnd.OK {
				h.ni.judgeWhole(c)
			} else {
				c.result = r // the node learns that it broke off
				h.ni.handUpCopy(*c, &Action{})
			}
			return
		}
	}
	h.Handler.Received(id, r)
}

func (i *ni) judgeWhole(c *copiedRx) {
	a := i.chain.judge(Message{From: c.from, To: i.id, Incoming: true, Header: c.header, Payload: c.payload})
	c.header, c.payload = a.apply(c.header, c.payload)
	c.result = a.Fail
	allHeader := c.header.Type == wire.Ack || c.header.Type == wire.Get
	// No backend would hand up a header that is malformed.
	if a.Drop || a.fails() && allHeader || a.alters() && c.header.Validate() != nil {
		return
	}
	for range 1 + max(a.Duplicates, 0) {
		i.handUpCopy(*c, &a)
	}
}

func (i *ni) handUpCopy(c copiedRx, a *Action) {
	i.charge(1, c.payload.Len())
	i.handUp(&c, a)
}

func (i *ni) handUp(rx lnd.Rx, a *Action) {
	if wait := max(a.Hold, 0) + max(a.Delay, 0); wait == 0 || !i.wait(&waiting{rx: lateRx{rx}, tag: a.Tag}, wait) {
		i.handler.Arrived(rx)
	}
}

// A lateRx is handed up after the backend's call of Arrived has returned. It hides
// lnd.BufferedRx, whose payload is valid only during that call.
type lateRx struct{ lnd.Rx }

// A copiedRx is an incoming message that the backend is done with.
type copiedRx struct {
	ni      *ni
	header  wire.Header
	from    wire.ProcessID
	addr    netip.Addr
	payload lnd.Buffer
	result  lnd.Result
}

func (c *copiedRx) Header() *wire.Header   { return &c.header }
func (c *copiedRx) From() wire.ProcessID   { return c.from }
func (c *copiedRx) RemoteAddr() netip.Addr { return c.addr }
func (c *copiedRx) Direct() bool           { return false }
func (c *copiedRx) Reply(*lnd.Tx)          { panic("intercept: Reply to a message that is not a direct GET") }
func (c *copiedRx) Drop()                  { c.ni.charge(-1, c.payload.Len()) }

func (c *copiedRx) Accept(id uint64, dst lnd.Buffer) {
	if c.result.Status == lnd.OK {
		lnd.Copy(dst, c.payload)
	}
	c.Drop()
	c.ni.handler.Received(id, c.result)
}

// A directGet applies the chain to its answer.
type directGet struct {
	lnd.Rx
	ni     *ni
	header wire.Header
}

func (g *directGet) Header() *wire.Header { return &g.header }
func (g *directGet) Reply(tx *lnd.Tx)     { g.ni.send(tx, g.Rx) }
