package selftest

import (
	"errors"
	"fmt"

	"github.com/lnetgo/lnetgo/bench/selftest/internal/srpc"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// Kind is what a test's RPCs do.
type Kind uint8

// The kinds of test.
const (
	Ping  Kind = iota // no bulk
	Read              // bulk moves from the server to the client
	Write             // bulk moves from the client to the server
)

// Check is how much of the bulk its receiver verifies.
type Check uint8

// The checks.
const (
	CheckNone   Check = iota
	CheckSimple       // the first and last word
	CheckFull
)

// Work describes the RPCs of a test.
type Work struct {
	Kind Kind
	// Size is the bulk of a Read or Write: a multiple of 8, up to wire.MTU.
	Size  int
	Check Check
}

// Validate refuses work that cannot be done, or would halt a kernel.
func (w Work) Validate() error {
	switch {
	case w.Kind > Write || w.Check > CheckFull:
		return errors.New("unknown kind of selftest or of check")
	case w.Kind == Ping:
		return nil
	}
	return srpc.CheckLength(w.Size)
}

func (w Work) service() srpc.Service {
	if w.Kind == Ping {
		return srpc.Ping
	}
	return srpc.BRW
}

// describe fills in the fields that a BRW request and a Test share.
func (w Work) describe(m *srpc.Message) {
	if w.Kind != Ping { // the values of Kind are the protocol's, and those of Check one less
		m.Operation, m.Length, m.Check = uint32(w.Kind), uint32(w.Size), uint32(w.Check)+1
	}
}

// DataError reports bulk that failed its check.
type DataError struct {
	// Offset is that of the first bad word of a Read. For a Write it is -1, as the
	// server does not say.
	Offset int
}

func (e *DataError) Error() string {
	if e.Offset < 0 {
		return "the server found bad data; its log has the offset"
	}
	return fmt.Sprintf("bad data at offset %d", e.Offset)
}

// A Load is the client side of one test on one node. It holds the memory that its
// callers share.
type Load struct {
	node   *transport.Node
	work   Work
	memory *transport.Memory
}

// NewLoad prepares work. Its servers must be given it first, with Session.Serve:
// a kernel that is not expecting a test RPC stalls the connection.
func NewLoad(node *transport.Node, work Work) (*Load, error) {
	if err := work.Validate(); err != nil {
		return nil, err
	}
	l := &Load{node: node, work: work}
	var err error
	switch {
	case work.Kind == Write:
		if l.memory, err = node.Alloc(work.Size); err == nil {
			srpc.Fill(l.memory.Bytes())
		}
	case work.Kind == Read && work.Check == CheckNone:
		l.memory, err = node.AllocPeerWritable(work.Size)
	}
	if err != nil {
		return nil, err
	}
	return l, nil
}

// Close frees the memory. No RPC may be under way.
func (l *Load) Close() error {
	if l.memory == nil {
		return nil
	}
	return l.memory.Free()
}

// A Caller makes one test RPC at a time.
type Caller struct {
	work    Work
	call    *call
	request srpc.Message
	bulk    []byte
	access  transport.Options
}

// NewCaller returns a caller of path.Target, which also takes Source, OnlyTarget
// and Via from path. Done is called once for each Start, under the rules of a
// transport callback, and may call Start again.
func (l *Load) NewCaller(path transport.Request, done func(error)) *Caller {
	c := &Caller{work: l.work, access: transport.OpPut}
	// The length is in bytes whatever the session's features. Otherwise a server with
	// larger pages than ours would refuse it, and 2.16 and 2.17 halt when they refuse.
	c.request = srpc.Message{Service: l.work.service(), Features: srpc.FeatureBulkLength, Magic: srpc.PingMagic}
	l.work.describe(&c.request)
	switch {
	case l.memory != nil:
		c.bulk = l.memory.Bytes()
	case l.work.Kind == Read:
		c.bulk = make([]byte, l.work.Size)
	}
	if l.work.Kind == Write {
		c.access = transport.OpGet
	}
	c.call = newCall(l.node, path, func(reply *srpc.Message, err error) { done(c.judge(reply, err)) })
	return c
}

// Start begins an RPC. It has no timeout of its own; see Cancel.
func (c *Caller) Start() {
	c.request.Sequence++
	c.call.start(&c.request, c.bulk, c.access)
}

// Cancel ends the RPC under way, if there is one.
func (c *Caller) Cancel() { c.call.cancel(transport.ErrCanceled) }

func (c *Caller) judge(reply *srpc.Message, err error) error {
	switch {
	case err != nil && errors.Is(err, srpc.BadData):
		return &DataError{Offset: -1}
	case err != nil:
		return err
	case c.work.Kind == Ping && (reply.Magic != srpc.PingMagic || reply.Sequence != c.request.Sequence):
		return errors.New("the reply does not echo the ping")
	case c.call.bulkMoved != len(c.bulk):
		return fmt.Errorf("%d of %d bytes of bulk moved", c.call.bulkMoved, len(c.bulk))
	case c.work.Kind == Read:
		if offset := srpc.Verify(c.bulk, c.request.Check, reply.BigEndian); offset >= 0 {
			return &DataError{Offset: offset}
		}
	}
	return nil
}

// nid64 returns a NID in the only form that selftest messages have.
func nid64(nid wire.NID) (uint64, error) {
	v, ok := nid.Uint64()
	if !ok {
		return 0, fmt.Errorf("selftest cannot name %s: it has room for IPv4 NIDs only", nid)
	}
	return v, nil
}
