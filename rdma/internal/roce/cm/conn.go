package cm

import (
	"net/netip"
	"syscall"
	"time"

	"github.com/lnetgo/lnetgo/internal/rocewire"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// A state is how far a connection has come. From any of them it can go to closed.
//
//	requestSent -----------------> established -> disconnecting -> closed
//	requestReceived -> replySent ------^ ------------^
//	       +---------> rejected ----------------------------------^
type state uint8

const (
	closed state = iota
	requestSent
	requestReceived // the owner has yet to answer
	replySent
	established
	disconnecting // our DREQ awaits its DREP
	rejected      // a repeated REQ gets the REJ again
)

const (
	// An unanswered message is sent again after firstWait, and then ever later.
	firstWait = 250 * time.Millisecond
	longWait  = 4 * time.Second
	// A REQ or REP is tried for about a minute, as by Linux.
	setupResends      = 15
	disconnectResends = 3
	rejectedLife      = 5 * time.Second

	// Linux resends its REP by our time, so 1 s recovers a lost one sooner than its own 4 s.
	ourAnswerTime  rocewire.Timeout = 18
	peerAnswerTime rocewire.Timeout = 20
	mraTime        rocewire.Timeout = 24
	// ackDelay is 8 ms, which covers the time for which our queue pairs hold an ACK back.
	ackDelay rocewire.Timeout = 11
)

// A Conn is one connection, from its request to its end.
type Conn struct {
	Remote netip.Addr
	Owner  Owner
	// Request and Reply are those of the handshake, whichever side sent them.
	Request, Reply rocewire.CM

	manager           *Manager
	state             state
	dialled           bool
	localID, remoteID uint32
	transaction       uint64

	pending  rocewire.CM // the message to repeat
	resends  int         // that are left
	wait     time.Duration
	deadline time.Duration
}

// Dial sends a request. The caller sets its addresses, path, queue pair and private
// data, and Dial the rest.
func (m *Manager) Dial(now time.Duration, req *rocewire.CM, owner Owner) *Conn {
	c := m.newConn(req.Dst)
	c.Owner, c.dialled, c.transaction = owner, true, m.random.Uint64()
	r := keep(req)
	r.Kind, r.GUID, r.PSN = rocewire.REQ, m.guid, m.random.Uint32()&rocewire.Mask24
	r.SrcGID, r.DstGID = m.addr, req.Dst
	r.SenderTime, r.ReceiverTime, r.CMRetries = ourAnswerTime, peerAnswerTime, setupResends
	c.Request = r
	c.moveTo(requestSent)
	c.sendUntilAnswered(now, r, setupResends)
	return c
}

// Accept answers a request that is still open. It calls ready once Reply is set, and
// then sends that, since the peer's packets can follow at once.
func (c *Conn) Accept(now time.Duration, qpn uint32, p verbs.Params, ready func()) {
	if c.state != requestReceived {
		return
	}
	m := c.manager
	c.Reply = keep(&rocewire.CM{
		Kind: rocewire.REP, GUID: m.guid, QPN: qpn, PSN: m.random.Uint32() & rocewire.Mask24,
		RNRRetries: p.RNRRetries, Timeout: ackDelay, Private: p.Data,
	})
	ready()
	c.moveTo(replySent)
	c.sendUntilAnswered(now, c.Reply, setupResends)
}

// Reject refuses a request that is still open.
func (c *Conn) Reject(now time.Duration, reason uint16, private []byte) {
	if c.state != requestReceived {
		return
	}
	c.Owner, c.pending = nil, keep(&rocewire.CM{Kind: rocewire.REJ, About: rocewire.AboutREQ, Reason: reason, Private: private})
	c.send(c.pending)
	if c.linger(rejected) {
		c.resends = 0
		c.setTimer(now + rejectedLife)
	}
}

// Confirm says that data has come, which stands for an RTU that was lost.
func (c *Conn) Confirm() {
	if c.state == replySent {
		c.moveTo(established)
		c.Owner.Established()
	}
}

// Close ends the connection in the way that its state calls for. Once we have
// replied, that is never a REJ: the peer may regard the connection as established,
// and a reject then crashes Lustre 2.15.
func (c *Conn) Close(now time.Duration) {
	c.Owner = nil
	switch c.state {
	case requestSent:
		c.send(rocewire.CM{Kind: rocewire.REJ, About: rocewire.AboutOther, Reason: rocewire.ReasonTimeout, GUID: c.manager.guid})
		c.moveTo(closed)
	case requestReceived:
		c.Reject(now, rocewire.ReasonConsumer, nil)
	case replySent, established:
		c.transaction = c.manager.random.Uint64()
		request := rocewire.CM{Kind: rocewire.DREQ, QPN: c.Peer().QPN}
		if c.linger(disconnecting) {
			c.sendUntilAnswered(now, request, disconnectResends)
		} else {
			c.send(request)
		}
	}
}

// Ours returns the message of the handshake that we sent.
func (c *Conn) Ours() *rocewire.CM {
	if c.dialled {
		return &c.Request
	}
	return &c.Reply
}

// Peer returns the message of the handshake that the peer sent.
func (c *Conn) Peer() *rocewire.CM {
	if c.dialled {
		return &c.Reply
	}
	return &c.Request
}

// PeerIsOurs reports whether the peer is another Manager.
func (c *Conn) PeerIsOurs() bool { return c.Peer().GUID&ownGUIDMask == ownGUID }

// receive reports whether the message fitted.
func (c *Conn) receive(now time.Duration, msg *rocewire.CM) bool {
	fromPeer := msg.LocalID == c.remoteID
	switch kind := msg.Kind; {
	case kind == rocewire.REP && c.state == requestSent:
		c.Reply, c.remoteID = keep(msg), msg.LocalID
		c.manager.endStale(now, c.peerQP())
		c.moveTo(established)
		c.Owner.Established()
		fallthrough
	case kind == rocewire.REP && c.state == established && c.dialled && fromPeer:
		c.send(rocewire.CM{Kind: rocewire.RTU})
	case kind == rocewire.RTU && fromPeer:
		c.Confirm()
	case kind == rocewire.MRA && (c.state == requestSent || c.state == replySent && fromPeer):
		// Resends go on, slowly, since a REJ that was lost is not repeated by itself.
		c.wait = longWait
		c.setTimer(now + c.wait)
	case kind == rocewire.REJ && (c.state == requestSent || fromPeer || msg.LocalID == 0 && c.state == replySent):
		err := verbs.ErrDisconnected
		if c.state != established {
			err = &verbs.ConnError{Kind: verbs.ErrRejected, Reason: int(msg.Reason), Data: keep(msg).Private}
		}
		c.end(err)
		c.moveTo(closed)
	case kind == rocewire.DREQ && fromPeer && c.state >= replySent && c.state != rejected && msg.QPN == c.Ours().QPN:
		c.transaction = msg.Transaction
		c.send(rocewire.CM{Kind: rocewire.DREP})
		c.end(verbs.ErrDisconnected)
		c.moveTo(closed)
	case kind == rocewire.DREP && fromPeer && c.state == disconnecting:
		c.moveTo(closed)
	default:
		return false
	}
	return true
}

func (c *Conn) receiveRepeatedRequest(now time.Duration) {
	answer := c.pending
	switch c.state {
	case requestReceived:
		answer = rocewire.CM{Kind: rocewire.MRA, About: rocewire.AboutREQ, Timeout: mraTime}
	case replySent, rejected:
	default:
		return
	}
	c.manager.answerStranger(now, c.Remote, c.addressed(answer))
}

func (c *Conn) expire(now time.Duration) {
	if c.resends > 0 {
		c.manager.Counters.Resent++
		c.resends, c.wait = c.resends-1, min(2*c.wait, longWait)
		c.setTimer(now + c.wait)
		c.send(c.pending)
		return
	}
	if c.state == requestSent || c.state == replySent {
		c.end(&verbs.ConnError{Kind: verbs.ErrUnreachable, Cause: syscall.ETIMEDOUT})
		c.Close(now)
	} else {
		c.moveTo(closed)
	}
}

func (c *Conn) end(err error) {
	if owner := c.Owner; owner != nil {
		c.Owner = nil
		owner.Ended(err)
	}
}

func (c *Conn) addressed(msg rocewire.CM) *rocewire.CM {
	msg.Transaction, msg.LocalID, msg.RemoteID = c.transaction, c.localID, c.remoteID
	return &msg
}

func (c *Conn) send(msg rocewire.CM) { c.manager.host.Send(c.Remote, c.addressed(msg)) }

func (c *Conn) sendUntilAnswered(now time.Duration, msg rocewire.CM, resends int) {
	c.pending, c.resends, c.wait = msg, resends, firstWait
	c.setTimer(now + c.wait)
	c.send(msg)
}

func (c *Conn) setTimer(at time.Duration) {
	m := c.manager
	c.deadline, m.timed[c] = at, struct{}{}
	if m.deadline == 0 || at < m.deadline {
		m.deadline = at
	}
}

// linger moves an ended connection to s if there is room to keep it, and otherwise closes it.
func (c *Conn) linger(s state) bool {
	if c.manager.lingering >= MaxLingering {
		s = closed
	}
	c.moveTo(s)
	return s != closed
}

func (c *Conn) peerQP() remoteQP { return remoteQP{c.Remote, c.Peer().GUID, c.Peer().QPN} }

// moveTo is the only place where the state changes. It stops the timer, and keeps
// the Manager's tables and counts.
func (c *Conn) moveTo(s state) {
	m := c.manager
	c.count(-1)
	c.state = s
	c.count(1)
	delete(m.timed, c)
	if s == replySent || s == established {
		m.queues[c.peerQP()] = c
	} else if m.queues[c.peerQP()] == c {
		delete(m.queues, c.peerQP())
	}
	if s == closed {
		delete(m.conns, c.localID)
		if !c.dialled {
			delete(m.requests, remoteID{c.Remote, c.remoteID})
		}
	}
}

func (c *Conn) count(n int) {
	switch m := c.manager; c.state {
	case requestReceived, replySent:
		m.halfOpens += n
		if m.halfOpen[c.Remote] += n; m.halfOpen[c.Remote] == 0 {
			delete(m.halfOpen, c.Remote)
		}
	case disconnecting, rejected:
		m.lingering += n
	}
}
