// Package cm is InfiniBand's connection manager for one IPv4 address, in both
// roles, as rdma_cm uses it.
//
// It does no I/O, takes no lock and reads no clock. Its owner gives it messages,
// and calls [Manager.Tick] at [Manager.Deadline]. Times are durations since any
// fixed moment in the past.
package cm

import (
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/lnetgo/lnetgo/internal/rocewire"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// What strangers can make a Manager hold and send is bounded.
const (
	// MaxHalfOpen limits the requests that are not yet confirmed, and
	// MaxHalfOpenPerAddress those of one address.
	MaxHalfOpen           = 1024
	MaxHalfOpenPerAddress = 128
	// MaxLingering limits the ended connections that are kept to repeat a REJ or DREQ.
	MaxLingering = 1024
	// AnswersPerSecond limits the answers to messages that belong to no
	// connection, and is also the largest burst of them.
	AnswersPerSecond = 1000
)

// Our GUIDs begin with a locally administered prefix, and have 40 random bits.
const ownGUID, ownGUIDMask = 0x02676f << 40, 0xffffff << 40

// A Host is what a Manager needs of its owner. It must not call the Manager.
type Host interface {
	// Send sends a message, and keeps no reference to it.
	Send(to netip.Addr, m *rocewire.CM)
	// Requested takes a new request, whose Owner it sets, or returns the reason to reject it.
	Requested(c *Conn) (reason uint16)
}

// An Owner hears what becomes of one connection. It must not call the Manager.
type Owner interface {
	// Established says that the peer has replied to our request, or confirmed our
	// reply. The queue pair must be ready when it returns.
	Established()
	// Ended says that the peer or a timeout has ended the connection, with
	// verbs.ErrDisconnected or a *verbs.ConnError. No call follows it, or Close.
	Ended(err error)
}

// Counters count what a Manager has met.
type Counters struct {
	Resent   uint64 // messages
	Ignored  uint64 // messages that were malformed or fitted no connection
	Refused  uint64 // requests past the limits on half-open connections
	Withheld uint64 // answers past AnswersPerSecond
}

// remoteID and remoteQP name a connection by its other end.
type (
	remoteID struct {
		addr netip.Addr
		id   uint32
	}
	remoteQP struct {
		addr netip.Addr
		guid uint64
		qpn  uint32
	}
)

// A Manager holds the connections of one address. It is not safe for concurrent use.
type Manager struct {
	Counters Counters

	addr   netip.Addr
	host   Host
	random *rand.Rand
	guid   uint64

	conns     map[uint32]*Conn
	requests  map[remoteID]*Conn // those that peers asked for
	queues    map[remoteQP]*Conn // those that are established or have our reply
	timed     map[*Conn]struct{}
	deadline  time.Duration
	halfOpen  map[netip.Addr]int
	halfOpens int
	lingering int
	// answered is when the answers to strangers so far would all have left, at the allowed rate.
	answered time.Duration
}

// New returns a Manager whose GUID, ids and PSNs come from random. A GUID made
// from the MAC address could be another stack's, whose connections a server would end.
func New(addr netip.Addr, host Host, random *rand.Rand) *Manager {
	return &Manager{
		addr: addr, host: host, random: random, guid: ownGUID | random.Uint64()&^ownGUIDMask,
		conns: map[uint32]*Conn{}, requests: map[remoteID]*Conn{}, queues: map[remoteQP]*Conn{},
		timed: map[*Conn]struct{}{}, halfOpen: map[netip.Addr]int{},
	}
}

// Len returns the number of connections that it holds, in any state.
func (m *Manager) Len() int { return len(m.conns) }

// Deadline returns when Tick should next be called, or 0 if there is no such time.
func (m *Manager) Deadline() time.Duration { return m.deadline }

// Tick resends what is unanswered, and gives up on what has been for too long.
func (m *Manager) Tick(now time.Duration) {
	m.deadline = 0
	for c := range m.timed {
		if now >= c.deadline {
			c.expire(now)
		} else {
			c.setTimer(c.deadline)
		}
	}
}

// Receive takes a message that came from an address.
func (m *Manager) Receive(now time.Duration, from netip.Addr, msg *rocewire.CM) {
	if msg.Kind == rocewire.REQ {
		m.receiveRequest(now, from, msg)
		return
	}
	c := m.conns[msg.RemoteID]
	if msg.Kind == rocewire.REJ && msg.RemoteID == 0 { // a dialler gives up before it knows our id
		if c = m.requests[remoteID{from, msg.LocalID}]; c != nil && c.Request.GUID != msg.GUID {
			c = nil
		}
	}
	switch {
	case c != nil && c.Remote == from && c.receive(now, msg):
	case msg.Kind == rocewire.DREQ && c == nil:
		m.answerStranger(now, from, &rocewire.CM{Kind: rocewire.DREP, Transaction: msg.Transaction, LocalID: msg.RemoteID, RemoteID: msg.LocalID})
	default:
		m.Counters.Ignored++
	}
}

// Undeliverable ends the dial with that id, whose request the network has returned.
func (m *Manager) Undeliverable(to netip.Addr, localID uint32, err *verbs.ConnError) {
	if c := m.conns[localID]; c != nil && c.Remote == to && c.state == requestSent {
		c.end(err)
		c.moveTo(closed)
	}
}

func (m *Manager) receiveRequest(now time.Duration, from netip.Addr, req *rocewire.CM) {
	if c := m.requests[remoteID{from, req.LocalID}]; c != nil {
		c.receiveRepeatedRequest(now)
		return
	}
	reason := m.checkRequest(from, req)
	if reason == 0 && m.endStale(now, remoteQP{from, req.GUID, req.QPN}) {
		reason = rocewire.ReasonStale
	}
	if reason == 0 {
		c := m.newConn(from)
		c.Request, c.remoteID, c.transaction = keep(req), req.LocalID, req.Transaction
		m.requests[remoteID{from, req.LocalID}] = c
		c.moveTo(requestReceived)
		if reason = m.host.Requested(c); reason == 0 {
			return
		}
		c.moveTo(closed)
	}
	m.answerStranger(now, from, &rocewire.CM{Kind: rocewire.REJ, Transaction: req.Transaction, RemoteID: req.LocalID, Reason: reason})
}

func (m *Manager) checkRequest(from netip.Addr, req *rocewire.CM) (reason uint16) {
	switch {
	case req.Transport != 0:
		return rocewire.ReasonTransport
	case req.SrcGID != from || req.DstGID != m.addr:
		return rocewire.ReasonBadGID
	case req.Service&^0xffff != rocewire.TCPService || req.Dst != m.addr || req.Src.Addr() != from:
		return rocewire.ReasonNoListener
	case req.MTU == 0:
		return rocewire.ReasonBadMTU
	case m.halfOpens >= MaxHalfOpen || m.halfOpen[from] >= MaxHalfOpenPerAddress:
		m.Counters.Refused++
		return rocewire.ReasonNoResources
	}
	return 0
}

// endStale ends the connection to a queue pair that the peer has put to another
// use, as after a restart, and reports whether there was one.
func (m *Manager) endStale(now time.Duration, q remoteQP) bool {
	old := m.queues[q]
	if old != nil {
		old.end(verbs.ErrDisconnected)
		old.Close(now)
	}
	return old != nil
}

// answerStranger sends an answer that a forged source address could have asked for.
func (m *Manager) answerStranger(now time.Duration, to netip.Addr, msg *rocewire.CM) {
	if m.answered = max(m.answered, now); m.answered >= now+time.Second {
		m.Counters.Withheld++
		return
	}
	m.answered += time.Second / AnswersPerSecond
	m.host.Send(to, msg)
}

func (m *Manager) newConn(remote netip.Addr) *Conn {
	c := &Conn{Remote: remote, manager: m}
	for c.localID == 0 || m.conns[c.localID] != nil {
		c.localID = m.random.Uint32()
	}
	m.conns[c.localID] = c
	return c
}

// keep copies a message, and its private data too.
func keep(msg *rocewire.CM) rocewire.CM {
	kept := *msg
	kept.Private = append([]byte(nil), msg.Private...)
	return kept
}
