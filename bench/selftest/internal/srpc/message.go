// Package srpc encodes and decodes the messages of LNet selftest. It does no I/O.
package srpc

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/bits"
	"math/rand/v2"
)

// Size is the length of every request and reply.
const Size = 160

const (
	magic      = 0xeeb0f00d
	bodyOffset = 24
	nameSize   = 32

	// Version is the only protocol version.
	Version = 1
	// FeatureBulkLength, the only feature, gives bulk in bytes instead of pages.
	FeatureBulkLength = 1
	// PingMagic is in every ping and its reply.
	PingMagic = 0xbabeface
)

// Portals.
const (
	TestPortal      = 50
	FrameworkPortal = 51
	ReplyPortal     = 52 // bulk too
)

// Service is what a request asks for, and its match bits.
type Service uint32

// The services.
const (
	Debug         Service = 0
	MakeSession   Service = 1
	RemoveSession Service = 2
	Batch         Service = 3
	Test          Service = 4
	QueryStat     Service = 5
	BRW           Service = 11
	Ping          Service = 12
)

// services is indexed by half the message type: a reply's is its request's plus one.
var services = [...]Service{MakeSession, RemoveSession, Batch, QueryStat, Test, Debug, BRW, Ping}

// Portal returns where the service's requests go.
func (s Service) Portal() uint32 {
	if s >= BRW {
		return TestPortal
	}
	return FrameworkPortal
}

// Values of Message.Operation, for a batch and for bulk.
const (
	BatchRun   = 1
	BatchStop  = 2
	BatchQuery = 3

	Read  = 1 // the server PUTs
	Write = 2 // the server GETs
)

// Values of Message.Check.
const (
	CheckNone   = 1
	CheckSimple = 2
	CheckFull   = 3
	// CheckDiscard, new after 2.17, is CheckNone with leave to drop the data. It must
	// never be sent: 2.16 and 2.17 halt on any BRW request that they refuse.
	CheckDiscard = 4
)

// Status is a positive Linux errno, whatever the host's own numbers are.
type Status uint32

// The statuses that selftest uses.
const (
	OK           Status = 0
	NotPermitted Status = 1
	NoEntry      Status = 2
	NoSession    Status = 3
	IOError      Status = 5
	NoMemory     Status = 12
	Busy         Status = 16
	Invalid      Status = 22
	Protocol     Status = 71
	BadData      Status = 74
)

var statusTexts = map[Status]string{
	NotPermitted: "this console is not on the node's list",
	NoEntry:      "no such batch or session",
	NoSession:    "no such session",
	IOError:      "the bulk transfer failed",
	NoMemory:     "the node has too little memory for the test",
	Busy:         "busy",
	Invalid:      "invalid request",
	Protocol:     "version or features differ",
	BadData:      "the written data failed its check",
}

func (s Status) Error() string {
	if text, ok := statusTexts[s]; ok {
		return text
	}
	return fmt.Sprintf("errno %d", uint32(s))
}

// SessionID is a console's 64-bit NID and a stamp.
type SessionID struct{ NID, Stamp uint64 }

// leaseMark fills the top of the stamp of a console that renews its sessions every
// few seconds. A kernel's stamp is its uptime in milliseconds, and never has it.
const leaseMark, leaseShift = 0x6c67, 48

// NewLeasedSessionID returns a fresh id that Leased recognises.
func NewLeasedSessionID(nid uint64) SessionID {
	return SessionID{nid, leaseMark<<leaseShift | rand.Uint64N(1<<leaseShift)}
}

// Leased reports whether the session's console is one of ours.
func (id SessionID) Leased() bool { return id.Stamp>>leaseShift == leaseMark }

// NoSessionID is the id that a node without a session gives.
func NoSessionID() SessionID { return SessionID{^uint64(0), ^uint64(0)} }

// Counters is the body of a QueryStat reply.
type Counters struct {
	RunningMillis, ActiveBatches, ZombieSessions, BRWErrors, PingErrors uint32

	RPCErrors, RPCsSent, RPCsReceived, RPCsDropped, RPCsExpired uint32
	BulkGet, BulkPut                                            uint64

	MessagesAllocated, MessagesMax, Errors, Sent, Received, Routed, Dropped uint32
	SentBytes, ReceivedBytes, RoutedBytes, DroppedBytes                     uint64
}

// Message is a request or reply of any service. Each uses only some fields; walk
// says which.
type Message struct {
	Service  Service
	Reply    bool
	Version  uint32
	Features uint32
	// BigEndian is the sender's byte order, which its bulk data has too.
	BigEndian bool

	ReplyID, BulkID uint64
	Status          Status
	Session         SessionID
	Name            string
	Force           uint32
	Timeout         uint32 // in seconds

	BatchID   uint64
	Operation uint32
	TestIndex uint32
	Abort     uint32
	Active    uint32

	Tested                Service
	Loop, Concurrency     uint32
	IsClient, StopOnError bool
	Destinations          uint32
	Check                 uint32
	Length                uint32 // in pages for a Test without FeatureBulkLength
	Offset                uint32

	Magic, Sequence      uint32
	Seconds, Nanoseconds uint64

	Counters Counters
}

// Encode writes m in little-endian order.
func (m *Message) Encode(b *[Size]byte) {
	*b = [Size]byte{}
	var kind uint32
	for i, s := range services {
		if s == m.Service {
			kind = uint32(2 * i)
		}
	}
	if m.Reply {
		kind++
	}
	le := binary.LittleEndian
	le.PutUint32(b[0:], magic)
	le.PutUint32(b[4:], Version)
	le.PutUint32(b[8:], kind)
	le.PutUint32(b[20:], m.Features)
	m.walk(&cursor{rest: b[bodyOffset:], writing: true})
}

// Decode reads a message in either byte order. It does not judge the version.
func (m *Message) Decode(b []byte) error {
	if len(b) != Size {
		return fmt.Errorf("a selftest message of %d bytes, not %d", len(b), Size)
	}
	*m = Message{}
	switch got := binary.LittleEndian.Uint32(b); got {
	case magic:
	case bits.ReverseBytes32(magic):
		m.BigEndian = true
	default:
		return fmt.Errorf("a selftest message with magic number %#08x", got)
	}
	var kind uint32
	c := cursor{rest: b[4:], swap: m.BigEndian}
	c.u32(&m.Version, &kind)
	c.skip(8)
	c.u32(&m.Features)
	if kind/2 >= uint32(len(services)) {
		return fmt.Errorf("a selftest message of unknown type %d", kind)
	}
	m.Service, m.Reply = services[kind/2], kind%2 == 1
	m.walk(&c)
	return nil
}

// walk visits the fields of the body in their wire order, to read or write them.
func (m *Message) walk(c *cursor) {
	if m.Reply {
		m.walkReply(c)
		return
	}
	c.u64(&m.ReplyID)
	if m.Service == Test || m.Service == BRW {
		c.u64(&m.BulkID)
	}
	if m.Service < BRW {
		c.u64(&m.Session.NID, &m.Session.Stamp)
	}
	switch m.Service {
	case MakeSession:
		c.u32(&m.Force)
		c.name(&m.Name)
	case Batch:
		c.u64(&m.BatchID)
		c.u32(&m.Operation, &m.TestIndex, &m.Abort)
	case Test:
		m.walkTest(c)
	case BRW:
		c.u32(&m.Operation, &m.Length, &m.Check)
	case Ping:
		c.u32(&m.Magic, &m.Sequence)
		c.u64(&m.Seconds, &m.Nanoseconds)
	}
}

func (m *Message) walkTest(c *cursor) {
	c.u64(&m.BatchID)
	c.u32((*uint32)(&m.Tested), &m.Loop, &m.Concurrency)
	c.flag(&m.IsClient)
	c.flag(&m.StopOnError)
	c.u32(&m.Destinations)
	switch {
	case m.Tested != BRW:
	case m.Features&FeatureBulkLength != 0:
		c.u16(&m.Operation)
		c.u16(&m.Check)
		c.u32(&m.Length, &m.Offset)
	default:
		c.u32(&m.Operation, &m.Length, &m.Check)
	}
}

func (m *Message) walkReply(c *cursor) {
	c.u32((*uint32)(&m.Status))
	if m.Service < BRW {
		c.u64(&m.Session.NID, &m.Session.Stamp)
	}
	switch m.Service {
	case MakeSession:
		c.u32(&m.Timeout)
		c.name(&m.Name)
	case Debug:
		c.u32(&m.Timeout, &m.Active)
		c.name(&m.Name)
	case Batch:
		c.u32(&m.Active)
	case QueryStat:
		n := &m.Counters
		c.u32(&n.RunningMillis, &n.ActiveBatches, &n.ZombieSessions, &n.BRWErrors, &n.PingErrors)
		c.u32(&n.RPCErrors, &n.RPCsSent, &n.RPCsReceived, &n.RPCsDropped, &n.RPCsExpired)
		c.u64(&n.BulkGet, &n.BulkPut)
		c.u32(&n.MessagesAllocated, &n.MessagesMax, &n.Errors, &n.Sent, &n.Received, &n.Routed, &n.Dropped)
		c.u64(&n.SentBytes, &n.ReceivedBytes, &n.RoutedBytes, &n.DroppedBytes)
	case Ping:
		c.u32(&m.Magic, &m.Sequence)
	}
}

type cursor struct {
	rest          []byte
	writing, swap bool
}

func (c *cursor) skip(n int) []byte {
	field := c.rest[:n]
	c.rest = c.rest[n:]
	return field
}

func (c *cursor) flag(v *bool) {
	if field := c.skip(1); !c.writing {
		*v = field[0] != 0
	} else if *v {
		field[0] = 1
	}
}

func (c *cursor) u16(v *uint32) {
	switch field := c.skip(2); {
	case c.writing:
		binary.LittleEndian.PutUint16(field, uint16(*v))
	case c.swap:
		*v = uint32(binary.BigEndian.Uint16(field))
	default:
		*v = uint32(binary.LittleEndian.Uint16(field))
	}
}

func (c *cursor) u32(values ...*uint32) {
	for _, v := range values {
		switch field := c.skip(4); {
		case c.writing:
			binary.LittleEndian.PutUint32(field, *v)
		case c.swap:
			*v = binary.BigEndian.Uint32(field)
		default:
			*v = binary.LittleEndian.Uint32(field)
		}
	}
}

func (c *cursor) u64(values ...*uint64) {
	for _, v := range values {
		switch field := c.skip(8); {
		case c.writing:
			binary.LittleEndian.PutUint64(field, *v)
		case c.swap:
			*v = binary.BigEndian.Uint64(field)
		default:
			*v = binary.LittleEndian.Uint64(field)
		}
	}
}

func (c *cursor) name(v *string) {
	field := c.skip(nameSize)[:nameSize-1]
	if c.writing {
		copy(field, *v)
		return
	}
	text, _, _ := bytes.Cut(field, []byte{0})
	*v = string(text)
}
