package selftest

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/lnetgo/lnetgo/bench/selftest/internal/srpc"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// What a member holds for the RPCs that it serves. The first two are shared out
// among the nodes that the RPCs come from.
const (
	maxServed       = 1 << 14
	maxCheckedBytes = 1 << 30
	keptBytes       = 64 << 20
)

// testServer serves pings and bulk while its member's session has a server's test.
type testServer struct {
	member  *Member
	serving atomic.Pointer[memberSession]
	// Every read comes from source, and every unchecked write goes to sink.
	source, sink *transport.Memory
	busy         sync.WaitGroup

	mu               sync.Mutex
	all, spare       []*servedRPC
	served, checking shares
	// idleBytes is the size of the buffers that the spare RPCs have kept.
	idleBytes int
}

// A servedRPC moves its bulk, if it has any, and then sends its reply.
type servedRPC struct {
	server  *testServer
	op      transport.Op
	replied func(*transport.Op)
	moved   func(*transport.Op)

	session   *memberSession
	hop       wire.NID
	checking  int // bytes of the hop's share
	work      Work
	replyID   uint64
	bigEndian bool
	renews    bool // it is the console's own
	reply     srpc.Message
	data      [srpc.Size]byte
	checked   []byte
}

func (s *testServer) prepare(session *memberSession) (err error) {
	node := s.member.node
	if s.source == nil {
		if s.source, err = node.Alloc(wire.MTU); err != nil {
			return err
		}
		srpc.Fill(s.source.Bytes())
	}
	if s.sink == nil {
		if s.sink, err = node.AllocPeerWritable(wire.MTU); err != nil {
			return err
		}
	}
	s.serving.Store(session)
	return nil
}

func (s *testServer) close() (err error) {
	s.mu.Lock()
	for _, r := range s.all {
		s.member.node.Cancel(&r.op)
	}
	s.mu.Unlock()
	s.busy.Wait()
	for _, memory := range []*transport.Memory{s.source, s.sink} {
		if memory != nil {
			err = errors.Join(err, memory.Free())
		}
	}
	return err
}

// take returns nil if there is no test, or hop has all the RPCs that it may.
func (s *testServer) take(hop wire.NID) (r *servedRPC) {
	s.mu.Lock()
	defer s.mu.Unlock()
	session := s.serving.Load()
	if session == nil || !s.served.take(hop, 1, maxServed) {
		return nil
	}
	s.busy.Add(1)
	if last := len(s.spare) - 1; last >= 0 {
		r, s.spare = s.spare[last], s.spare[:last]
		s.idleBytes -= len(r.checked)
	} else {
		r = s.newRPC()
	}
	r.session, r.hop = session, hop
	return r
}

func (s *testServer) newRPC() *servedRPC {
	r := &servedRPC{server: s}
	r.moved, r.replied = r.bulkMoved, func(*transport.Op) { s.give(r) }
	s.all = append(s.all, r)
	return r
}

func (s *testServer) give(r *servedRPC) {
	s.mu.Lock()
	s.served.give(r.hop, 1)
	s.checking.give(r.hop, r.checking)
	if s.idleBytes+len(r.checked) > keptBytes {
		r.checked = nil
	}
	s.idleBytes += len(r.checked)
	r.session, r.checking = nil, 0
	s.spare = append(s.spare, r)
	s.mu.Unlock()
	s.busy.Done()
}

// roomToCheck gives r a buffer of its own for a write that is to be checked.
func (s *testServer) roomToCheck(r *servedRPC) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	size := max(r.work.Size, len(r.checked))
	if !s.checking.take(r.hop, size, maxCheckedBytes) {
		return false
	}
	if r.checking = size; size > len(r.checked) {
		r.checked = make([]byte, size)
	}
	return true
}

func (s *testServer) serve(request *srpc.Message, back *transport.Request, e *transport.Event) {
	var r *servedRPC
	if request.Service != srpc.Ping || request.Magic == srpc.PingMagic {
		r = s.take(back.Via)
	}
	if r == nil {
		s.member.counts.dropped.Add(1)
		return
	}
	r.renews = r.session.id.Leased() && r.session.isConsole(e.Source) && s.member.genuine(e)
	r.op.Request, r.replyID, r.bigEndian = *back, request.ReplyID, request.BigEndian
	r.reply = srpc.Message{Service: request.Service, Reply: true, Features: request.Features, Magic: request.Magic, Sequence: request.Sequence}
	var valid bool
	r.work, valid = workOf(request.Service, request, uint64(request.Length))
	switch {
	case request.Version != srpc.Version || request.Features&^srpc.FeatureBulkLength != 0:
		r.reply.Features = srpc.FeatureBulkLength
		r.answer(srpc.Protocol)
	case !valid:
		r.answer(srpc.Invalid)
	case r.work.Kind == Ping:
		r.answer(srpc.OK)
	default:
		r.moveBulk(request.BulkID)
	}
}

func (r *servedRPC) moveBulk(id uint64) {
	s, node := r.server, r.server.member.node
	r.op.MatchBits, r.op.Done, r.op.Exact = id, r.moved, true
	var err error
	switch {
	case r.work.Kind == Read:
		r.op.Data = s.source.Bytes()[:r.work.Size]
		err = node.StartPut(&r.op)
	case r.work.Check == CheckNone:
		r.op.Data = s.sink.Bytes()[:r.work.Size]
		err = node.StartGet(&r.op)
	case s.roomToCheck(r):
		r.op.Data = r.checked[:r.work.Size]
		err = node.StartGet(&r.op)
	default:
		r.answer(srpc.NoMemory)
	}
	if err != nil {
		r.answer(srpc.IOError)
	}
}

func (r *servedRPC) bulkMoved(op *transport.Op) {
	m := r.server.member
	switch {
	case op.Err != nil:
		r.answer(srpc.IOError)
	case r.work.Kind == Read:
		m.counts.bulkPut.Add(uint64(op.Length))
		r.answer(srpc.OK)
	default:
		m.counts.bulkGet.Add(uint64(op.Length))
		status := srpc.OK
		if offset := srpc.Verify(op.Data, uint32(r.work.Check)+1, r.bigEndian); offset >= 0 {
			m.log.Warn("a selftest write has bad data", "client", op.Target, "offset", offset)
			status = srpc.BadData
		}
		r.answer(status)
	}
}

func (r *servedRPC) answer(status srpc.Status) {
	m := r.server.member
	if status == srpc.OK && r.renews {
		r.session.silence.Store(0) // its keepalives may be waiting behind its own load
	}
	r.reply.Status = status
	r.reply.Encode(&r.data)
	r.op.MatchBits, r.op.Data, r.op.Done = r.replyID, r.data[:], r.replied
	if m.closed.Load() || m.node.StartPut(&r.op) != nil {
		m.counts.dropped.Add(1)
		r.server.give(r)
	}
}
