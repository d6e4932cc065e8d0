package tcp

import (
	"net/netip"
	"sync/atomic"

	"github.com/lnetgo/lnetgo/internal/sockwire"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

// These are the states of an rx.
//
//	answered --> offered --> awaited --> abandoned
//	   ^____________/___________/___________/
const (
	answered  uint32 = iota
	offered          // the reader is in Handler.Arrived
	awaited          // the reader is parked
	abandoned        // the reader has gone on without it
)

// rx is an incoming message. A connection reuses one until it abandons it.
type rx struct {
	conn  *conn
	frame sockwire.Frame
	whole bool // the payload has been read already, so there is nothing to abort
	state atomic.Uint32

	accepted bool
	id       uint64
	dst      lnd.Buffer
	failure  lnd.Result // why it was abandoned
}

func (r *rx) Header() *wire.Header   { return &r.frame.Header }
func (r *rx) From() wire.ProcessID   { return r.conn.session.peer }
func (r *rx) RemoteAddr() netip.Addr { return r.conn.remote }
func (r *rx) Direct() bool           { return false }

// Payload implements lnd.BufferedRx. A payload with a checksum is verified only as it is stored.
func (r *rx) Payload() ([]byte, bool) {
	if !r.whole || r.frame.Checksum != 0 {
		return nil, false
	}
	return r.conn.unread[:r.frame.Header.PayloadLength], true
}

func (r *rx) Accept(id uint64, dst lnd.Buffer) {
	c := r.conn
	r.accepted, r.id, r.dst = true, id, dst
	var late bool
	if r.whole {
		late = r.answer()
	} else {
		c.session.mu.Lock()
		if late = r.answer(); !late {
			c.receiving, c.receivingID = true, id
		}
		c.session.mu.Unlock()
	}
	if late {
		c.session.ni.handler.Received(id, r.failure)
	}
}

// Reply is for direct GETs, which TCP never has. It sends tx as a message.
func (r *rx) Reply(tx *lnd.Tx) {
	n := r.conn.session.ni
	r.Drop()
	n.Send(tx)
}

func (r *rx) Drop() {
	r.accepted = false
	r.answer()
}

// answer hands r back to the reader, and reports whether that came too late.
func (r *rx) answer() (late bool) {
	switch r.state.Swap(answered) {
	case answered:
		panic("tcp: an incoming message was answered twice")
	case awaited:
		signal(r.conn.wakeReader)
	case abandoned:
		return true
	}
	return false
}

// offer hands up a header and waits for the answer. It reports false if the
// session stopped or began to close first.
func (c *conn) offer(r *rx, whole bool) bool {
	s := c.session
	r.whole = whole
	r.state.Store(offered)
	c.cork()
	s.ni.handler.Arrived(r)
	if r.state.Load() == answered || !r.state.CompareAndSwap(offered, awaited) {
		return true
	}
	c.uncork()
	c.stopSpinning()
	for r.state.Load() != answered {
		if c.syncWithSession() == nil && !c.closing {
			<-c.wakeReader
			continue
		}
		s.mu.Lock()
		if r.failure = s.result; s.closing {
			r.failure = s.canceledReceive()
		}
		s.mu.Unlock()
		if r.state.CompareAndSwap(awaited, abandoned) {
			c.rx = nil
			return false
		}
	}
	return true
}
