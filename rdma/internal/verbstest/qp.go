package verbstest

import (
	"cmp"
	"slices"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

type qp struct {
	conn   *conn
	stack  *stack
	fabric *Fabric
	cq     *cq
	config verbs.QPConfig
	number uint32
	failed bool

	// A send request is posted, executed, completed, and retired by a poll.
	sends                                []send // a ring
	posted, executed, completed, retired uint64
	retry                                *time.Timer
	retrying                             bool

	recvs     []recv // oldest first
	recvsHeld int    // those, and the ones in the completion queue
	windows   []*window
}

type send struct {
	verbs.Send
	region *region
	inline []byte
	sum    uint64 // of Data, when it was posted
}

type recv struct {
	verbs.Recv
	region *region
}

func (c *conn) NewQP(config verbs.QPConfig) (verbs.QP, error) {
	defer c.fabric.lock()()
	if err := cmp.Or(c.stack.usable(), c.err); err != nil {
		return nil, err
	}
	queue, info := config.CQ.(*cq), c.Device().Info()
	if c.qp != nil || queue.stack != c.stack || config.Sends > info.MaxSends || config.Recvs > info.MaxRecvs || config.Inline > info.MaxInline {
		c.fabric.mistake(Misuse, "a queue pair that cannot be made: %+v", config)
		return nil, verbs.ErrBadRequest
	}
	q := &qp{conn: c, stack: c.stack, fabric: c.fabric, cq: queue, config: config, number: c.fabric.nextSerial(), sends: make([]send, config.Sends)}
	inline := make([]byte, config.Sends*config.Inline)
	for i := range q.sends {
		q.sends[i].inline = inline[i*config.Inline:][:config.Inline]
	}
	q.retry = time.AfterFunc(RetryTime, q.giveUp)
	q.retry.Stop()
	c.qp = q
	queue.users++
	return q, nil
}

func (q *qp) Number() uint32 { return q.number }

func (q *qp) at(number uint64) *send { return &q.sends[number%uint64(len(q.sends))] }

func (q *qp) usable() error {
	if q.conn.closed {
		return verbs.ErrClosed
	}
	return q.stack.usable()
}

func (q *qp) PostRecv(batch []verbs.Recv) error {
	q.fabric.mu.Lock()
	defer q.fabric.mu.Unlock()
	if err := q.usable(); err != nil {
		return err
	}
	if q.recvsHeld+len(batch) > q.config.Recvs {
		q.fabric.mistake(Misuse, "a receive queue of %d is overrun", q.config.Recvs)
		return verbs.ErrQueueFull
	}
	for _, r := range batch {
		if slices.ContainsFunc(q.recvs, func(other recv) bool { return address(other.Data) == address(r.Data) }) {
			q.fabric.mistake(Misuse, "a receive buffer is posted twice")
		}
		q.recvs = append(q.recvs, recv{r, q.use(r.Data, r.Key)})
		q.recvsHeld++
	}
	if q.failed {
		q.fail()
	} else if q.conn.connected {
		q.conn.peer.qp.run()
	}
	return nil
}

func (q *qp) PostSend(batch []verbs.Send) error {
	q.fabric.mu.Lock()
	defer q.fabric.mu.Unlock()
	if err := q.usable(); err != nil {
		return err
	}
	if int(q.posted-q.retired)+len(batch) > len(q.sends) {
		q.fabric.mistake(Misuse, "a send queue of %d is overrun", len(q.sends))
		return verbs.ErrQueueFull
	}
	if !q.conn.connected || slices.ContainsFunc(batch, func(s verbs.Send) bool { return s.Inline && len(s.Data) > q.config.Inline }) {
		q.fabric.mistake(Misuse, "a send is too long to go inline, or comes before the connection")
		return verbs.ErrBadRequest
	}
	q.stack.host.stats.Doorbells++
	for _, request := range batch {
		q.posted++
		q.enter(q.at(q.posted), request)
	}
	q.run()
	return nil
}

func (q *qp) enter(s *send, request verbs.Send) {
	s.Send, s.region = request, nil
	stats := &q.stack.host.stats
	if s.Signal {
		stats.Signalled++
	}
	switch s.Op {
	case verbs.OpSend:
		stats.Sends++
	case verbs.OpWrite:
		stats.Writes++
	default:
		s.Window.(*window).enter(q, s.Op)
	}
	if s.Inline {
		s.Data = s.inline[:copy(s.inline, s.Data)]
	} else if len(s.Data) > 0 {
		s.region, s.sum = q.use(s.Data, s.Key), xxhash.Sum64(s.Data)
	}
}

// run executes and completes as many send requests as it can.
func (q *qp) run() {
	host := q.stack.host
	if q.conn.closed || host.gone {
		return
	}
	if q.failed {
		q.fail()
		return
	}
	status, progressed := verbs.Success, false
	for q.executed < q.posted && status == verbs.Success {
		if status = q.execute(q.at(q.executed + 1)); status == verbs.Success {
			q.executed++
			progressed = true
		}
	}
	held := status == verbs.RetriesExceeded || status == verbs.ReceiverNotReady
	for q.completed < q.executed && (!host.slow || status != verbs.Success && !held) {
		q.complete(verbs.Success)
	}
	if status != verbs.Success && !held {
		q.complete(status)
		q.fail()
	}
	if lost := status == verbs.RetriesExceeded; lost && (progressed || !q.retrying) {
		q.retrying = true
		q.retry.Reset(RetryTime)
	} else if !lost && q.retrying {
		q.retrying = false
		q.retry.Stop()
	}
}

// execute returns RetriesExceeded or ReceiverNotReady for a request that must wait.
func (q *qp) execute(s *send) verbs.Status {
	if s.Op == verbs.OpGrant || s.Op == verbs.OpRevoke {
		return s.Window.(*window).execute(s.Op)
	}
	if !s.Inline && len(s.Data) > 0 && s.region == nil {
		return verbs.LocalProtection
	}
	peer := q.conn.peer.qp
	if peer.failed || !q.stack.host.reaches(peer.stack.host) {
		return verbs.RetriesExceeded
	}
	if s.Op == verbs.OpWrite {
		return peer.takeWrite(s.Data, s.Remote)
	}
	if len(peer.recvs) == 0 {
		q.fabric.mistake(NotReady, "%s has no buffer for a send from %s", peer.stack.host.addr, q.stack.host.addr)
		return verbs.ReceiverNotReady
	}
	if r := peer.recvs[0]; len(s.Data) > len(r.Data) {
		peer.completeRecv(verbs.LocalLength, 0)
		peer.fail()
		return verbs.RemoteInvalidRequest
	}
	peer.completeRecv(verbs.Success, copy(peer.recvs[0].Data, s.Data))
	return verbs.Success
}

func (q *qp) takeWrite(data []byte, to verbs.Remote) verbs.Status {
	var allowed []byte
	if r := q.stack.regions[to.Key]; r != nil && r.access == verbs.RemoteWrite {
		allowed = r.bytes
	}
	for _, w := range q.windows {
		if w.open && w.key == to.Key {
			allowed = w.bytes
		}
	}
	sink := part(allowed, to.Addr, len(data))
	if sink == nil && len(data) > 0 {
		q.fabric.mistake(BadRemoteAccess, "key %d does not let %d bytes be written to %s", to.Key, len(data), q.stack.host.addr)
		q.fail()
		return verbs.RemoteAccess
	}
	copy(sink, data)
	return verbs.Success
}

func (q *qp) complete(status verbs.Status) {
	q.completed++
	q.executed = max(q.executed, q.completed)
	if s := q.at(q.completed); s.Signal || status != verbs.Success {
		q.cq.push(entry{Completion: verbs.Completion{ID: s.ID, QP: q.number, Status: status}, qp: q, send: q.completed})
	}
}

func (q *qp) completeRecv(status verbs.Status, size int) {
	r := q.recvs[0]
	q.recvs = slices.Delete(q.recvs, 0, 1)
	q.cq.push(entry{Completion: verbs.Completion{ID: r.ID, QP: q.number, Bytes: uint32(size), Status: status}, qp: q, recv: r.region})
}

// retire gives the requests up to that number back to the program.
func (q *qp) retire(number uint64) {
	for q.retired < number {
		q.retired++
		s := q.at(q.retired)
		if s.region != nil && xxhash.Sum64(s.Data) != s.sum {
			q.fabric.mistake(Misuse, "a buffer of %d bytes changed while the adapter of %s had it", len(s.Data), q.stack.host.addr)
		}
		s.region.release()
		if s.Op == verbs.OpRevoke {
			s.Window.(*window).busy = false
		}
		s.Send, s.region = verbs.Send{}, nil
	}
}

func (q *qp) giveUp() {
	defer q.fabric.lock()()
	if !q.retrying || q.failed || q.stack.host.gone {
		return
	}
	for q.completed < q.executed {
		q.complete(verbs.Success)
	}
	q.complete(verbs.RetriesExceeded)
	q.fail()
}

func (q *qp) Fail() error {
	defer q.fabric.lock()()
	err := q.usable()
	if err == nil {
		q.fail()
	}
	return err
}

// fail enters the error state, and flushes.
func (q *qp) fail() {
	q.failed = true
	q.retry.Stop()
	if q.usable() != nil {
		return
	}
	for q.completed < q.posted {
		q.complete(verbs.Flushed)
	}
	for len(q.recvs) > 0 {
		q.completeRecv(verbs.Flushed, 0)
	}
}

func (q *qp) destroy() {
	q.retire(q.posted)
	for _, r := range q.recvs {
		r.region.release()
	}
	q.cq.entries = slices.DeleteFunc(q.cq.entries, func(e entry) bool {
		if e.qp == q {
			e.recv.release()
		}
		return e.qp == q
	})
	for _, w := range q.windows {
		_ = w.execute(verbs.OpRevoke)
	}
	q.cq.users--
}
