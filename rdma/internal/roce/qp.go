package roce

import (
	"fmt"
	"math"
	"sync"
	"time"

	"github.com/lnetgo/lnetgo/internal/rocewire"
	"github.com/lnetgo/lnetgo/rdma/internal/roce/packet"
	"github.com/lnetgo/lnetgo/rdma/internal/roce/rc"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// A qp is a queue pair. Whoever holds its lock sends what is ready.
type qp struct {
	conn   *conn
	device *device
	cq     *cq
	number uint32
	peer   [4]byte
	inline int

	touched bool // guarded by reader.mu

	mu          sync.Mutex
	rc          *rc.QP
	path        packet.Path
	timer       alarm
	windows     []*window
	completed   bool // there was a completion since the reader last looked
	unconfirmed bool // it has our reply, and the peer has not confirmed that
	closed      bool
}

func (q *qp) Number() uint32 { return q.number }

func (q *qp) PostSend(batch []verbs.Send) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case q.closed:
		return verbs.ErrClosed
	case len(batch) > q.rc.SendRoom():
		return verbs.ErrQueueFull
	case !q.rc.Started():
		return fmt.Errorf("%w: the queue pair is not connected", verbs.ErrBadRequest)
	}
	for i := range batch {
		if !q.takes(&batch[i]) {
			return fmt.Errorf("%w: request %d of the batch", verbs.ErrBadRequest, i)
		}
	}
	for i := range batch {
		s, status := &batch[i], verbs.Success
		switch {
		case s.Op == verbs.OpGrant || s.Op == verbs.OpRevoke:
			s.Window.(*window).open = s.Op == verbs.OpGrant
		case !s.Inline:
			status = q.device.check(s.Data, s.Key)
		}
		q.rc.PostSend(s, status)
	}
	q.transmit(now())
	return nil
}

func (q *qp) takes(s *verbs.Send) bool {
	if s.Inline && len(s.Data) > q.inline {
		return false
	}
	switch s.Op {
	case verbs.OpSend, verbs.OpWrite:
		return len(s.Data) <= math.MaxInt32
	case verbs.OpGrant, verbs.OpRevoke:
		w, ok := s.Window.(*window)
		return ok && w.qp == q && w.bytes != nil
	}
	return false
}

func (q *qp) PostRecv(batch []verbs.Recv) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case q.closed:
		return verbs.ErrClosed
	case len(batch) > q.rc.RecvRoom():
		return verbs.ErrQueueFull
	}
	for i := range batch {
		if len(batch[i].Data) == 0 {
			return fmt.Errorf("%w: an empty receive buffer", verbs.ErrBadRequest)
		}
	}
	for i := range batch {
		q.rc.PostRecv(&batch[i], q.device.check(batch[i].Data, batch[i].Key))
	}
	return nil
}

func (q *qp) Fail() error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return verbs.ErrClosed
	}
	q.rc.Fail()
	q.transmit(now()) // what has arrived is acknowledged
	return nil
}

func (q *qp) start(terms rc.Terms, unconfirmed bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.rc.Start(terms)
	q.unconfirmed = unconfirmed
}

func (q *qp) close() error {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.closed = true
	q.timer.stop()
	q.cq.detach(q.number)
	return q.path.Close()
}

func (q *qp) receive(at time.Duration, h *rocewire.Header, payload []byte, congested bool) {
	q.mu.Lock()
	if !q.closed {
		q.rc.Receive(at, h, payload, congested)
	}
	confirms := q.unconfirmed
	q.unconfirmed = false
	q.mu.Unlock()
	if confirms {
		q.conn.confirm()
	}
}

// transmit is called with mu held.
func (q *qp) transmit(at time.Duration) {
	if !q.closed {
		q.rc.Transmit(at, q.path)
		q.timer.setBy(q.rc.Deadline())
	}
}

func (q *qp) lockAndTransmit() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.transmit(now())
}

func (q *qp) tick() {
	q.mu.Lock()
	deadline := q.rc.Deadline()
	q.mu.Unlock()
	if deadline != 0 && deadline <= now() {
		q.device.adapter.reader.poll(nil) // the ACK may be waiting to be read
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.timer.rang()
	q.transmit(now())
}

// Complete implements rc.Host.
func (q *qp) Complete(done verbs.Completion) {
	done.QP, q.completed = q.number, true
	q.cq.add(done)
}

// Write implements rc.Host.
func (q *qp) Write(to verbs.Remote, length uint32, data []byte) bool {
	i := int(to.Key & regionIndex)
	if i == regionIndex {
		return q.device.write(to, length, data)
	}
	return i < len(q.windows) && q.windows[i].open && q.windows[i].write(to, length, data)
}

// A window is an entry in its queue pair's table, whose lock guards it. It opens
// and closes as soon as that is posted.
type window struct {
	target
	qp    *qp
	index uint32
	open  bool
}

func (q *qp) NewWindow() (verbs.Window, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return nil, verbs.ErrClosed
	}
	if err := checkRange("windows", len(q.windows)+1, 1, regionIndex); err != nil {
		return nil, err
	}
	w := &window{qp: q, index: uint32(len(q.windows))}
	q.windows = append(q.windows, w)
	return w, nil
}

func (w *window) Aim(b []byte, key uint32) (verbs.Remote, error) {
	w.qp.mu.Lock()
	defer w.qp.mu.Unlock()
	switch {
	case w.qp.closed:
		return verbs.Remote{}, verbs.ErrClosed
	case w.open || len(b) == 0 || w.qp.device.check(b, key) != verbs.Success:
		return verbs.Remote{}, fmt.Errorf("%w: the window is open, or its buffer empty or not registered", verbs.ErrBadRequest)
	}
	w.target = target{b, newRemote(w.index)}
	return w.remote, nil
}
