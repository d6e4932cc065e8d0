package lndtest

import (
	"bytes"
	"context"
	"math/rand/v2"
	"reflect"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

// A node is an NI under test, and the handler that records and checks its
// callbacks. A message is known by its key, which is in Header.Handle.Object.
type node struct {
	*lab
	id wire.ProcessID
	ni lnd.NI

	// Guarded by lab.mu.
	answer     func(*receive) // what Arrived does; nil holds the header
	onCallback func(name string)
	sends      map[*lnd.Tx]*send
	receives   map[uint64]*receive // by key
	accepted   map[uint64]*receive // by id
	held       []*receive
	paths      []pathReport
	links      []bool
	closing    bool
	closed     bool
}

type send struct {
	tx, original *lnd.Tx
	key          uint64
	late         bool // not known to have begun before Close
	done         bool
	result       lnd.Result
	sink         []byte // what Tx.Sink held at Sent
}

type receive struct {
	rx     lnd.Rx
	header wire.Header
	from   wire.ProcessID
	direct bool
	id     uint64
	dst    lnd.Buffer
	late   bool
	done   bool
	result lnd.Result
	data   []byte // what dst held at Received
}

type pathReport struct {
	peer   wire.ProcessID
	state  lnd.PathState
	result lnd.Result
}

var noise = sync.OnceValue(func() []byte {
	b := make([]byte, wire.MTU+1<<16)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b) // it never fails
	return b
})

// content returns the first n bytes of the payload of the message with that key.
func content(key uint64, n int) []byte { return noise()[key*251%(1<<16):][:n] }

func flatten(b lnd.Buffer) []byte {
	flat := make([]byte, b.Len())
	b.CopyTo(flat)
	return flat
}

// open opens a listening node at the k'th NID, which accepts all that arrives.
func (l *lab) open(k int, options ...func(*lnd.Config)) *node {
	l.t.Helper()
	c := lnd.Config{NID: l.NIDs[k], PID: wire.LustrePID, Listen: true, Timeout: 2 * patience}
	for _, option := range options {
		option(&c)
	}
	n := &node{
		lab: l, id: wire.ProcessID{NID: c.NID, PID: c.PID},
		sends: map[*lnd.Tx]*send{}, receives: map[uint64]*receive{}, accepted: map[uint64]*receive{},
	}
	n.answer = n.acceptAll
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel() // which must not affect the NI
	ni, err := l.driver.Open(ctx, c, n)
	l.require(err == nil, "Open brings up an NI at a NID that is free", "%v: %v", n.id, err)
	l.locked(func() { n.ni, l.nodes = ni, append(l.nodes, n) })
	return n
}

func asClient(pid wire.PID) func(*lnd.Config) {
	return func(c *lnd.Config) { c.PID, c.Listen = wire.UserFlag|pid, false }
}

// message returns a message to a peer, with a key of its own and a payload to match.
func (n *node) message(to wire.ProcessID, kind wire.MsgType, size int) *lnd.Tx {
	id := n.lastID.Add(1)
	return &lnd.Tx{
		ID: id, Peer: to, Payload: lnd.Bytes(bytes.Clone(content(id, size))),
		Header: wire.Header{
			Dst: to.NID, DstPID: to.PID, Src: n.id.NID, SrcPID: n.id.PID,
			Type: kind, PayloadLength: uint32(size), Handle: wire.Handle{Interface: 0x1122334455667788, Object: id},
		},
	}
}

func (n *node) put(to *node, size int) *send { return n.send(n.message(to.id, wire.Put, size)) }

func (n *node) send(tx *lnd.Tx) *send {
	return n.sendWith(n.ni.Send, tx)
}

func (n *node) sendWith(start func(*lnd.Tx), tx *lnd.Tx) *send {
	original := *tx
	s := &send{tx: tx, original: &original, key: tx.Header.Handle.Object, late: true}
	n.locked(func() { n.sends[tx] = s })
	noCallbacks(func() { start(tx) })
	n.locked(func() { s.late = n.closing })
	return s
}

func (n *node) abort(peer wire.ProcessID, id uint64) { noCallbacks(func() { n.ni.Abort(peer, id) }) }
func (n *node) nudge(peer wire.ProcessID)            { noCallbacks(func() { n.ni.Nudge(peer) }) }
func (n *node) disconnect(peer wire.ProcessID)       { noCallbacks(func() { n.ni.Disconnect(peer) }) }

// noCallbacks marks the stack for insideCall.
//
//go:noinline
func noCallbacks(call func()) { call() }

func insideCall() bool {
	marker := reflect.ValueOf(noCallbacks).Pointer()
	var stack [64]uintptr
	return slices.ContainsFunc(stack[:runtime.Callers(2, stack[:])], func(pc uintptr) bool {
		f := runtime.FuncForPC(pc - 1)
		return f != nil && f.Entry() == marker
	})
}

func (n *node) setAnswer(answer func(*receive)) { n.locked(func() { n.answer = answer }) }

// release answers the headers that are held, and those to come.
func (n *node) release(answer func(*receive)) {
	var held []*receive
	n.locked(func() { held, n.held, n.answer = n.held, nil, answer })
	for _, r := range held {
		answer(r)
	}
}

func (n *node) acceptAll(r *receive) {
	if r.header.Type == wire.Get || r.header.Type == wire.Ack {
		n.drop(r)
		return
	}
	n.accept(r, lnd.Bytes(make([]byte, r.header.PayloadLength)))
}

func (n *node) accept(r *receive, dst lnd.Buffer) {
	id := n.lastID.Add(1)
	n.locked(func() { r.id, r.dst, r.late, n.accepted[id] = id, dst, true, r })
	r.rx.Accept(id, dst)
	n.locked(func() { r.late = n.closing })
}

func (n *node) drop(r *receive) {
	r.rx.Drop()
	n.locked(func() { r.done = true })
}

// callback checks what holds for all callbacks, and records one. record returns
// whether the callback may come after Close.
func (n *node) callback(name string, record func() (late bool)) {
	inside := insideCall()
	var hook func(string)
	n.locked(func() {
		if inside {
			n.broken("Send, Abort, Nudge and Disconnect never call the handler on the calling goroutine", "%s at %v", name, n.id)
		}
		if late := record(); n.closed && !late {
			n.broken("Close returns after the last callback", "%s at %v", name, n.id)
		}
		hook = n.onCallback
	})
	if hook != nil {
		hook(name)
	}
}

func (n *node) Arrived(rx lnd.Rx) {
	r := &receive{rx: rx, header: *rx.Header(), from: rx.From(), direct: rx.Direct()}
	addr := rx.RemoteAddr()
	if buffered, ok := rx.(lnd.BufferedRx); ok {
		if got, ok := buffered.Payload(); ok && !bytes.Equal(got, content(r.header.Handle.Object, int(r.header.PayloadLength))) {
			n.broken("Payload returns the whole payload", "%d bytes, or wrong ones, for a %v of %d", len(got), r.header.Type, r.header.PayloadLength)
		}
	}
	var answer func(*receive)
	n.callback("Arrived", func() bool {
		// The suite's nodes connect from their NIDs' addresses, and forward for others.
		if addr != r.from.NID.Addr() {
			n.broken("RemoteAddr returns the other end of the connection", "%v got %v for a message by way of %v", n.id, addr, r.from)
		}
		key := r.header.Handle.Object
		if n.receives[key] != nil {
			n.broken("a backend does not resend", "%v got message %d twice", n.id, key)
		}
		if r.direct && r.header.Type != wire.Get {
			n.broken("only a GET is direct", "%v got a direct %v", n.id, r.header.Type)
		}
		n.receives[key] = r
		if answer = n.answer; answer == nil {
			n.held = append(n.held, r)
		}
		return false
	})
	if answer != nil {
		answer(r)
	}
}

func (n *node) Received(id uint64, result lnd.Result) {
	n.callback("Received", func() bool {
		r := n.accepted[id]
		if r == nil || r.done {
			n.broken("exactly one Received follows Accept, and none follows Drop", "id %d at %v: %+v", id, n.id, result)
			return true
		}
		r.done, r.result, r.data = true, result, flatten(r.dst)
		n.checkCause(result)
		if result.Status == lnd.OK && !bytes.Equal(r.data, content(r.header.Handle.Object, len(r.data))) {
			n.broken("Accept stores the first dst.Len() bytes of the payload", "wrong bytes among %d of a %v of %d",
				len(r.data), r.header.Type, r.header.PayloadLength)
		}
		return r.late
	})
}

func (n *node) Sent(tx *lnd.Tx, result lnd.Result) {
	n.callback("Sent", func() bool {
		s := n.sends[tx]
		if s == nil || s.done {
			n.broken("exactly one Sent follows Send, with the same Tx", "at %v: %+v", n.id, result)
			return true
		}
		s.done, s.result, s.sink = true, result, flatten(s.original.Sink)
		n.checkSent(s)
		// The Tx and its payload are the caller's again: a backend that still
		// reads them sends the wrong bytes, or meets the race detector.
		for b := s.original.Payload; b.Len() > 0; b = b.Skip(len(b.First())) {
			clear(b.First())
		}
		*tx = lnd.Tx{}
		return s.late
	})
}

func (n *node) checkSent(s *send) {
	tx, was, r := s.tx, s.original, s.result
	if tx.ID != was.ID || tx.Peer != was.Peer || tx.Header != was.Header ||
		tx.Payload.Len() != was.Payload.Len() || tx.Sink.Len() != was.Sink.Len() {
		n.broken("a backend does not change a Tx", "%+v became %+v", was.Header, tx.Header)
	}
	n.checkCause(r)
	if r.Status == lnd.OK && r.Epoch == 0 {
		n.broken("a Result has the epoch that carried the message", "a success has epoch 0")
	}
	if r.Replied && (r.Status != lnd.OK || was.Sink.Len() == 0 || r.Length > was.Sink.Len()) {
		n.broken("Replied reports that a direct GET has stored Length bytes in Tx.Sink", "%+v for a sink of %d", r, was.Sink.Len())
	}
	if r.Epoch != 0 && n.reported(was.Peer, lnd.Lost, r.Epoch) {
		n.broken("Lost comes after every Sent of its epoch", "%+v at %v", r, n.id)
	}
}

func (n *node) checkCause(r lnd.Result) {
	if r.Status != lnd.NoMatch && (r.Status == lnd.OK) != (r.Err == nil) {
		n.broken("a failure has a cause, and a success has none", "%+v", r)
	}
}

func (n *node) PathChanged(peer wire.ProcessID, state lnd.PathState, r lnd.Result) {
	n.callback("PathChanged", func() bool {
		if state == lnd.Lost && (r.Epoch == 0 || n.reported(peer, lnd.Lost, r.Epoch)) {
			n.broken("Lost names an epoch, once", "%v: %+v", peer, r)
		}
		if state == lnd.Responsive && !n.reported(peer, lnd.Silent, 0) {
			n.broken("Responsive withdraws an earlier Silent", "%v was not silent", peer)
		}
		n.paths = append(n.paths, pathReport{peer, state, r})
		return false
	})
}

// reported says whether a state was reported for a peer, in one epoch or, given
// zero, in any.
func (n *node) reported(peer wire.ProcessID, state lnd.PathState, epoch uint64) bool {
	return slices.ContainsFunc(n.paths, func(p pathReport) bool {
		return p.peer.NID == peer.NID && (p.peer.PID == peer.PID || p.peer.PID == wire.AnyPID) &&
			p.state == state && (epoch == 0 || p.result.Epoch == epoch)
	})
}

func (n *node) LinkChanged(up bool) {
	n.callback("LinkChanged", func() bool {
		n.links = append(n.links, up)
		return false
	})
}

// result waits for the end of a send.
func (l *lab) result(s *send) lnd.Result {
	l.t.Helper()
	l.await("exactly one Sent follows Send", func() bool { return s.done })
	return s.result
}

func (l *lab) succeeds(s *send) lnd.Result {
	l.t.Helper()
	r := l.result(s)
	l.require(r.Status == lnd.OK, "a send to a peer that reads succeeds", "%v of %d bytes: %v: %v",
		s.original.Header.Type, s.original.Payload.Len(), r.Status, r.Err)
	return r
}

// arrival waits for the header of a message.
func (n *node) arrival(s *send) (r *receive) {
	n.t.Helper()
	n.await("a message that is sent arrives", func() bool {
		if r = n.receives[s.key]; r == nil && s.done && s.result.Status != lnd.OK {
			return !s.result.MayHaveArrived
		}
		return r != nil
	})
	if r == nil {
		n.succeeds(s)
	}
	n.require(r.header == s.original.Header, "the header goes on the wire as it is", "sent %+v, got %+v", s.original.Header, r.header)
	return r
}

// gets waits until the messages have been sent, and received by n.
func (n *node) gets(sends ...*send) (last *receive) {
	n.t.Helper()
	for _, s := range sends {
		n.succeeds(s)
		last = n.arrival(s)
		n.await("exactly one Received follows Accept", func() bool { return last.done })
		n.require(last.result.Status == lnd.OK, "a message that is sent is received", "%v: %v", last.result.Status, last.result.Err)
	}
	return last
}

// reaches sends until a message gets through, as one may not just after a
// failure, and returns the epoch that carried it.
func (n *node) reaches(to *node) uint64 {
	n.t.Helper()
	for deadline := time.Now().Add(patience); ; time.Sleep(20 * time.Millisecond) {
		tx := n.message(to.id, wire.Put, 8)
		tx.Probe = true
		s := n.send(tx)
		r := n.result(s)
		if r.Status == lnd.OK {
			arrived := false
			n.await("a message that is sent arrives, or its epoch is Lost", func() bool {
				got := to.receives[s.key]
				arrived = got != nil && got.done
				return arrived || n.reported(to.id, lnd.Lost, r.Epoch)
			})
			if arrived {
				return r.Epoch
			}
		}
		n.require(time.Now().Before(deadline), "Send dials if it must", "%v stays out of reach: %v: %v", to.id, r.Status, r.Err)
	}
}

// close closes the NI, and checks that it has finished all that it had begun.
func (n *node) close() {
	n.t.Helper()
	var err error
	n.locked(func() { n.closing = true })
	go func() {
		closeErr := n.ni.Close()
		n.locked(func() { n.closed, err = true, closeErr })
	}()
	n.await("Close returns", func() bool { return n.closed })
	n.require(err == nil, "Close succeeds", "%v", err)
}

// idle reports that no send or receive is unfinished.
func (n *node) idle() bool {
	for _, s := range n.sends {
		if !s.done {
			return false
		}
	}
	for _, r := range n.accepted {
		if !r.done {
			return false
		}
	}
	return true
}

// closeAndAudit ends a subtest with the checks that need hindsight.
func (l *lab) closeAndAudit() {
	for _, n := range l.nodes {
		n.release(n.drop)
	}
	for _, n := range l.nodes {
		if !n.closing {
			n.close()
		}
		l.await("every Send and Accept completes, even after Close", n.idle)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, n := range l.nodes {
		for _, r := range n.accepted {
			if !bytes.Equal(flatten(r.dst), r.data) {
				l.broken("after Received the backend no longer touches the destination", "%v changed it after %+v", n.id, r.result)
			}
		}
		for _, s := range n.sends {
			l.audit(s)
		}
	}
}

func (l *lab) audit(s *send) {
	if !bytes.Equal(flatten(s.original.Sink), s.sink) {
		l.broken("after Sent the backend no longer touches the buffers", "a sink changed after %+v", s.result)
	}
	if s.result.Status == lnd.OK || s.result.Status == lnd.NoMatch || s.result.MayHaveArrived {
		return
	}
	for _, n := range l.nodes {
		r := n.receives[s.key]
		if r != nil && r.result.Status == lnd.OK && r.dst.Len() == int(r.header.PayloadLength) {
			l.broken("MayHaveArrived is true when in doubt", "%v received all of a %v that ended in %+v", n.id, r.header.Type, s.result)
		}
	}
}
