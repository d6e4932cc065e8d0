package selftest

import (
	"context"
	"os"
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/bench/selftest/internal/srpc"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// The kernel's timers, and what one session may make a member hold.
const (
	sessionTimeout = 100 * time.Second
	rpcTimeout     = 64 * time.Second
	listTimeout    = 5 * time.Second
	// leaseTimeout replaces sessionTimeout in the sessions of our own consoles.
	leaseTimeout = 8 * time.Second

	maxTests        = 1024
	maxUnits        = 1 << 15
	maxSessionBytes = 1 << 30
)

// memberSession is a member's side of a session. Member.mu guards it.
type memberSession struct {
	id         srpc.SessionID
	name       string
	features   uint32
	references int
	began      time.Time
	console    wire.ProcessID
	timeout    time.Duration
	// silence is how many ticks ago the console was last heard. A process that was
	// not given the processor misses ticks, and so does not blame its console.
	silence atomic.Int32
	ctx     context.Context
	end     context.CancelFunc

	batches             map[uint64][]*clientTest // nil stands for a server's test
	tests, units, bytes int
}

// handle answers a framework request, unless the protocol has no answer for it.
func (m *Member) handle(request *srpc.Message, back transport.Request, listed bool) (reply srpc.Message, answer bool) {
	reply = srpc.Message{Service: request.Service, Reply: true, Session: srpc.NoSessionID(), Features: srpc.FeatureBulkLength}
	if !listed {
		m.log.Warn("refused a selftest console that is not on the list", "nid", back.Target.NID)
		reply.Status = srpc.NotPermitted
		return reply, true
	}
	if request.Service == srpc.Batch && (request.Operation < srpc.BatchRun || request.Operation > srpc.BatchQuery) {
		return reply, false
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if reply.Status = m.admit(request); reply.Status == srpc.OK {
		reply.Status = m.perform(request, &reply, back)
	}
	if s := m.session; s != nil {
		if reply.Status == srpc.OK && request.Session == s.id {
			s.silence.Store(0)
		}
		reply.Session, reply.Features, reply.Timeout = s.id, s.features, uint32(s.timeout/time.Second)
		if request.Service == srpc.Debug || reply.Status == srpc.Busy {
			reply.Name = s.name
		}
	}
	return reply, true
}

// admit checks a request's version, features and session.
func (m *Member) admit(request *srpc.Message) srpc.Status {
	s, service := m.session, request.Service
	opening := service == srpc.MakeSession || service == srpc.Debug
	switch {
	case m.closed.Load():
		return srpc.NoSession
	case request.Version != srpc.Version,
		opening && request.Features&^srpc.FeatureBulkLength != 0,
		!opening && s != nil && request.Features != s.features:
		return srpc.Protocol
	case service != srpc.Debug && service != srpc.Batch && wire.NIDFromUint64(request.Session.NID).IsAny():
		return srpc.Invalid
	case service == srpc.MakeSession, s != nil && (service == srpc.Debug || request.Session == s.id):
		return srpc.OK
	case service == srpc.Test:
		return srpc.NoEntry
	case service == srpc.RemoveSession && s != nil:
		return srpc.Busy
	}
	return srpc.NoSession
}

func (m *Member) perform(request, reply *srpc.Message, back transport.Request) srpc.Status {
	switch request.Service {
	case srpc.MakeSession:
		return m.makeSession(request, back.Target)
	case srpc.RemoveSession:
		if m.session.references--; m.session.references == 0 {
			m.endSession()
		}
	case srpc.Test:
		return m.addTest(request, back)
	case srpc.Batch:
		return m.controlBatch(request, reply)
	case srpc.QueryStat:
		reply.Counters = m.counters()
	}
	return srpc.OK
}

func (m *Member) makeSession(request *srpc.Message, console wire.ProcessID) srpc.Status {
	switch s := m.session; {
	case s != nil && s.id == request.Session:
		s.references++
		return srpc.OK
	case s != nil && request.Force == 0:
		return srpc.Busy
	}
	m.endSession()
	s := &memberSession{
		id: request.Session, name: request.Name, features: request.Features, references: 1,
		began: time.Now(), console: console, timeout: sessionTimeout, batches: make(map[uint64][]*clientTest),
	}
	if s.id.Leased() {
		s.timeout = leaseTimeout
	}
	s.ctx, s.end = context.WithCancel(context.Background())
	m.session = s
	m.counts.brwErrors.Store(0)
	m.counts.pingErrors.Store(0)
	m.log.Info("selftest session began", "name", s.name, "console", console.NID)
	m.handling.Go(func() { m.watch(s) })
	return srpc.OK
}

func (m *Member) endSession() {
	if s := m.session; s != nil {
		m.session = nil
		m.tests.serving.Store(nil)
		s.eachTest(func(t *clientTest) { t.stop(true) })
		s.end()
	}
}

// isConsole reports whether id is the console, or a worker in its process. A kernel
// on the console's host is neither.
func (s *memberSession) isConsole(id wire.ProcessID) bool {
	return id == s.console || id.PID.IsUser() && id.NID == s.console.NID
}

func (s *memberSession) eachTest(visit func(*clientTest)) {
	for _, tests := range s.batches {
		for _, t := range tests {
			if t != nil {
				visit(t)
			}
		}
	}
}

// watch times the session and its RPCs out, and frees its tests when it has ended.
func (m *Member) watch(s *memberSession) {
	ticker := time.NewTicker(time.Second)
	defer ticker.Stop()
	for {
		select {
		case <-s.ctx.Done():
			s.eachTest((*clientTest).close)
			m.log.Info("selftest session ended", "name", s.name)
			return
		case <-ticker.C:
		}
		m.mu.Lock()
		s.eachTest((*clientTest).expire)
		if m.session == s && time.Duration(s.silence.Add(1))*time.Second > s.timeout {
			m.log.Warn("the console of a selftest session has gone", "name", s.name, "console", s.console.NID)
			m.endSession()
		}
		m.mu.Unlock()
	}
}

// workOf returns the work that a Test or a BRW request describes.
func workOf(service srpc.Service, request *srpc.Message, length uint64) (Work, bool) {
	if service == srpc.Ping {
		return Work{}, true
	}
	check := request.Check
	if check == srpc.CheckDiscard {
		check = srpc.CheckNone
	}
	valid := service == srpc.BRW && (request.Operation == srpc.Read || request.Operation == srpc.Write) &&
		check >= srpc.CheckNone && check <= srpc.CheckFull && length <= wire.MTU
	work := Work{Kind: Kind(request.Operation), Size: int(length), Check: Check(check - 1)}
	return work, valid && work.Validate() == nil
}

func (m *Member) addTest(request *srpc.Message, back transport.Request) srpc.Status {
	s := m.session
	switch {
	case request.Tested != srpc.Ping && request.Tested != srpc.BRW, request.Loop == 0,
		request.Concurrency < 1 || request.Concurrency > MaxConcurrency:
		return srpc.Invalid
	case activeTests(s.batches[request.BatchID]) > 0:
		return srpc.Busy
	case s.tests >= maxTests:
		return srpc.NoMemory
	}
	var test *clientTest
	if request.IsClient {
		var status srpc.Status
		if test, status = m.makeClientTest(request, back); status != srpc.OK {
			return status
		}
	} else if err := m.tests.prepare(s); err != nil {
		m.log.Warn("cannot serve a selftest", "cause", err)
		return srpc.NoMemory
	}
	s.tests++
	s.batches[request.BatchID] = append(s.batches[request.BatchID], test)
	return srpc.OK
}

func (m *Member) makeClientTest(request *srpc.Message, back transport.Request) (*clientTest, srpc.Status) {
	s, length := m.session, uint64(request.Length)
	if s.features&srpc.FeatureBulkLength == 0 {
		length *= uint64(os.Getpagesize())
	}
	work, valid := workOf(request.Tested, request, length)
	if !valid || request.Destinations < 1 || request.Destinations > srpc.MaxDestinations {
		return nil, srpc.Invalid
	}
	m.mu.Unlock()
	servers, status := m.fetchDestinations(s.ctx, request, back)
	m.mu.Lock()
	units, bytes := len(servers)*int(request.Concurrency), work.Size
	if work.Kind == Read && work.Check != CheckNone {
		bytes *= units
	}
	switch {
	case status != srpc.OK:
		return nil, status
	case m.session != s:
		return nil, srpc.NoEntry
	case s.units+units > maxUnits || s.bytes+bytes > maxSessionBytes:
		return nil, srpc.NoMemory
	}
	load, err := NewLoad(m.node, work)
	if err != nil {
		m.log.Warn("cannot run a selftest", "cause", err)
		return nil, srpc.NoMemory
	}
	s.units, s.bytes = s.units+units, s.bytes+bytes
	return newClientTest(m, load, servers, request), srpc.OK
}

func (m *Member) fetchDestinations(ctx context.Context, request *srpc.Message, back transport.Request) ([]wire.ProcessID, srpc.Status) {
	back.MatchBits, back.Timeout = request.BulkID, listTimeout
	back.Data = make([]byte, request.Destinations*srpc.DestinationSize)
	if length, err := m.node.Get(ctx, back); err != nil || length != len(back.Data) {
		return nil, srpc.IOError
	}
	servers, err := srpc.ParseDestinations(back.Data, request.BigEndian)
	if err != nil {
		return nil, srpc.Invalid
	}
	return servers, srpc.OK
}

func activeTests(tests []*clientTest) (active uint32) {
	for _, t := range tests {
		if t != nil && t.runningUnits() > 0 {
			active++
		}
	}
	return active
}

func (m *Member) controlBatch(request, reply *srpc.Message) srpc.Status {
	tests, known := m.session.batches[request.BatchID]
	if !known {
		return srpc.NoEntry
	}
	active := activeTests(tests)
	if request.Operation == srpc.BatchQuery {
		switch index := request.TestIndex; {
		case index == 0:
			reply.Active = active
		case index > uint32(len(tests)):
			return srpc.NoEntry
		case tests[index-1] != nil:
			reply.Active = uint32(tests[index-1].runningUnits())
		}
		return srpc.OK
	}
	for _, t := range tests {
		switch {
		case t == nil:
		case request.Operation == srpc.BatchStop:
			t.stop(request.Abort != 0)
		case active == 0:
			t.run()
		}
	}
	return srpc.OK
}

func (m *Member) counters() srpc.Counters {
	lnet, counts := m.node.Stats(), &m.counts
	c := srpc.Counters{
		RunningMillis: uint32(time.Since(m.session.began).Milliseconds()),
		BRWErrors:     counts.brwErrors.Load(), PingErrors: counts.pingErrors.Load(),
		RPCsSent: counts.sent.Load(), RPCsReceived: counts.received.Load(),
		RPCsDropped: counts.dropped.Load(), RPCsExpired: counts.expired.Load(),
		BulkGet: counts.bulkGet.Load(), BulkPut: counts.bulkPut.Load(),

		MessagesAllocated: uint32(lnet.Messages), MessagesMax: uint32(lnet.MessagesMax), Errors: uint32(lnet.Errors),
		Sent: uint32(lnet.Sent.Messages()), Received: uint32(lnet.Received.Messages()),
		Routed: uint32(lnet.Routed.Messages()), Dropped: uint32(lnet.Dropped.Messages()),
		SentBytes: lnet.Sent.Bytes, ReceivedBytes: lnet.Received.Bytes,
		RoutedBytes: lnet.Routed.Bytes, DroppedBytes: lnet.Dropped.Bytes,
	}
	for _, tests := range m.session.batches {
		c.ActiveBatches += min(activeTests(tests), 1)
	}
	return c
}
