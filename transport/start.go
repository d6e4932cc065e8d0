package transport

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/transport/internal/peers"
	"github.com/lnetgo/lnetgo/wire"
)

// StartPut begins a PUT, and never blocks. If it returns an error, nothing was
// sent and op.Done is not called; ErrBusy means that it may succeed later.
func (n *Node) StartPut(op *Op) error { return n.start(op, wire.Put, purposeData, false) }

// StartGet is StartPut for a GET.
func (n *Node) StartGet(op *Op) error { return n.start(op, wire.Get, purposeData, false) }

// Cancel asks for an early end to op, and does nothing if op is not under way.
// Done follows promptly, with ErrCanceled unless the operation had succeeded.
func (n *Node) Cancel(op *Op) { n.cancel(op, ErrCanceled) }

func (n *Node) cancel(op *Op, cause error) {
	id := op.flight.Load()
	sh := n.shardNamedBy(id)
	if id == 0 || sh == nil {
		return
	}
	s := n.lockControl()
	defer s.unlockAside()
	if o := s.hold(sh).ops.Find(id); o != nil && o.Owner.(*message).caller == op {
		s.interrupt(o.Owner.(*message), cause)
	}
}

// Put sends r and returns the number of bytes stored or, without r.Ack, sent.
// The data is the caller's again when it returns, also after ctx has ended. Calls
// that wait for Limits.Operations or OperationBytes go on in the order of their coming.
func (n *Node) Put(ctx context.Context, r Request) (int, error) {
	return n.await(ctx, r, wire.Put, purposeData)
}

// Get fetches into r.Data and returns the number of bytes that came.
func (n *Node) Get(ctx context.Context, r Request) (int, error) {
	return n.await(ctx, r, wire.Get, purposeData)
}

func (n *Node) await(ctx context.Context, r Request, kind wire.MsgType, why purpose) (int, error) {
	if n.insideCallback() {
		return 0, errWouldBlock
	}
	if ctx.Err() != nil {
		return 0, refusal(&r, kind, why, contextCause(ctx))
	}
	op := &Op{Request: r, ended: make(chan struct{})}
	err := n.start(op, kind, why, false)
	if errors.Is(err, ErrBusy) {
		if !n.room.Wait(ctx.Done(), bufferOf(r.Data, r.Segments).Len()) {
			return 0, refusal(&r, kind, why, errors.Join(contextCause(ctx), ErrBusy))
		}
		err = n.start(op, kind, why, true)
	}
	if err != nil {
		return 0, err
	}
	select {
	case <-op.ended:
	case <-ctx.Done():
		n.cancel(op, contextCause(ctx))
		<-op.ended
	}
	return op.Length, op.Err
}

// contextCause returns a context's error in this package's words. It matches both.
func contextCause(ctx context.Context) error {
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return bothErrors{ErrTimeout, ctx.Err()}
	}
	return bothErrors{ErrCanceled, ctx.Err()}
}

// A draft is a request on its way to becoming a message.
type draft struct {
	*Request
	kind    wire.MsgType
	purpose purpose
	data    lnd.Buffer
	target  wire.ProcessID

	request  selector.Request // Dst is nil for the node itself
	path     selector.Path
	selected bool // path has been chosen
}

// start begins a caller's request. With hasRoom, the caller has waited for room, which
// start uses or gives back.
func (n *Node) start(op *Op, kind wire.MsgType, why purpose, hasRoom bool) error {
	var d draft
	d.Request, d.kind, d.purpose = &op.Request, kind, why
	if d.data = lnd.Bytes(op.Data); len(op.Segments) > 0 {
		d.data = lnd.Gather(op.Segments)
	}
	if d.target.NID, d.target.PID = op.Target.NID, op.Target.PID; d.target.PID == 0 {
		d.target.PID = wire.LustrePID
	}
	if err := op.check(kind, d.data.Len()); err != nil {
		return err
	}
	home := n.preselect(&d)
	for flushed := false; ; flushed = true {
		var s *section
		if home != nil {
			s = home.lock()
		} else {
			s = n.lockControl()
		}
		if d.selected && (n.inDoubt(&d.path) || d.path.Route != nil && n.outranked(&d)) {
			if d.selected, home = false, nil; !s.isControl() {
				s = s.escalate()
			}
		}
		err := s.startOp(op, &d, hasRoom)
		if s.unlockAside(); err != ErrBusy { //nolint:errorlint // startOp returns it bare
			return err
		}
		if flushed || !n.room.Stocked() {
			n.counters.refusedOperations.Add(1)
			return err
		}
		n.flushRoom() // some of the room may only be lying in other shards
	}
}

// outranked reports whether a draft has chosen a route that is not proven while another is.
// The discovery that lets it go may have proven that one since.
func (n *Node) outranked(d *draft) bool {
	return !d.path.Route.Proven() && d.request.Via == nil &&
		slices.ContainsFunc(n.selector.RoutesTo(d.path.Dst.NID().Net()), (*selector.Route).Proven)
}

func (n *Node) flushRoom() {
	for _, sh := range n.allShards() {
		sh.mu.Lock()
		n.room.Flush(&sh.room)
		sh.mu.Unlock()
	}
}

// preselect chooses the path of a PUT or GET to a known peer, with no lock. It returns the
// shard of the next hop if that can do the rest alone, and otherwise nil.
func (n *Node) preselect(d *draft) *shard {
	if d.purpose != purposeData {
		return nil
	}
	if n.peers.IsSelf(d.target) {
		return shardOf(n.peers.Self)
	}
	dst := n.peers.Find(d.target)
	if dst == nil || n.describe(d, dst) != nil || d.request.Via != nil && n.peers.ViaRemovedRoute(&d.request) {
		return nil
	}
	needsIntro := d.Portal != wire.PingPortal
	if needsIntro {
		peers.KeepToOneSource(&d.request)
	}
	if d.selected = n.selector.Select(&d.request, &d.path) == nil; !d.selected {
		return nil
	}
	r, hop, now := peers.RailOf(d.path.Local), peers.RemoteOf(d.path.Next), n.now()
	if d.path.PreferredMoved || !r.Ready() || needsIntro && !n.peers.Introduced(hop, r, now) {
		return nil
	}
	if d.path.Dst != d.path.Next && (peers.MayLoop(&d.path) || needsIntro && !n.peers.Introduced(peers.RemoteOf(d.path.Dst), r, now)) {
		return nil
	}
	return shardOf(hop)
}

// describe puts a request's wishes in the selector's terms. It needs no lock.
func (n *Node) describe(d *draft, dst *peers.Remote) error {
	request := &d.request
	request.Dst, request.Exact, request.NUMANode = dst.Cell, d.OnlyTarget, int(d.Near)
	// A node that kernels cannot discover shows them one NID, in pings too.
	request.IgnorePreferred = d.Portal == wire.PingPortal && n.config.discoverable()
	if d.Source != (wire.NID{}) && d.Source.IsValid() && !d.Source.IsAny() { // the first test is the quickest
		if request.Source = n.selector.Local(d.Source); request.Source == nil {
			return fmt.Errorf("local NID %s: %w", d.Source, ErrNotFound)
		}
	}
	if d.Via != (wire.NID{}) && d.Via.IsValid() && d.Via != d.target.NID {
		request.Via = n.selector.Lookup(wire.ProcessID{NID: d.Via, PID: wire.LustrePID})
		if request.OnlyVia = d.onlyVia; d.onlyVia && request.Via == nil {
			return fmt.Errorf("gateway %s: %w", d.Via, ErrNotFound)
		}
	}
	return nil
}

// homeFor completes a draft that has no path yet, and returns the shard for its operation.
func (s *section) homeFor(d *draft) (*shard, error) {
	n := s.node
	switch {
	case !s.isControl():
		return s.shard, nil
	case d.selected:
		return s.hold(shardOf(peers.RemoteOf(d.path.Next))), nil
	case n.peers.IsSelf(d.target):
		d.request = selector.Request{}
		return s.hold(shardOf(n.peers.Self)), nil
	}
	dst, err := s.remember(d.target)
	if err != nil {
		return nil, err
	}
	d.request = selector.Request{}
	return s.hold(shardOf(dst)), n.describe(d, dst)
}

func (s *section) startOp(op *Op, d *draft, hasRoom bool) (err error) {
	n := s.node
	var home *shard
	switch {
	case !n.running():
		err = ErrClosed
	case op.flight.Load() != 0:
		err = ErrInFlight
	default:
		if home, err = s.homeFor(d); err != nil {
			err = refusal(d.Request, d.kind, d.purpose, err)
		}
	}
	switch {
	case err != nil && hasRoom:
		n.room.Cancel(d.data.Len())
		return err
	case err != nil:
		return err
	case d.purpose == purposeData && !hasRoom && !n.room.Take(&home.room, d.data.Len()):
		return ErrBusy
	}
	m := s.newRequest(home, d)
	if !op.flight.CompareAndSwap(0, m.op.ID) { // another goroutine has started it meanwhile
		s.discard(m, false)
		return ErrInFlight
	}
	if m.caller = op; op.Trace != nil {
		*op.Trace = Trace{}
	}
	if !s.isControl() {
		s.launch(m)
		return nil
	}
	m.controlled = true
	if err := s.dispatch(m, d.selected); err != nil {
		s.discard(m, false)
		op.flight.Store(0)
		return refusal(d.Request, d.kind, d.purpose, err)
	}
	return nil
}

// newRequest makes the operation and the message of a draft.
func (s *section) newRequest(home *shard, d *draft) *message {
	n := s.node
	m, timeout := s.newMessage(home, roleRequest), d.Timeout
	if timeout == 0 {
		timeout = n.live.Load().TransactionTimeout
	}
	m.op = home.ops.Start(&home.Serial, m, timeout)
	m.op.Data = d.data
	m.target = d.target
	m.request = d.request
	if m.Request, m.More, m.purpose = true, d.More, d.purpose; d.selected {
		m.setPath(&d.path)
	} else {
		m.path = selector.Path{}
	}
	m.retry.Repeatable, m.retry.Once = d.Repeatable, d.NoResend
	m.wantAnswer, m.exactGet = d.Ack || d.kind == wire.Get, d.Exact && d.kind == wire.Get
	m.needsIntro, m.isAnswer = d.Portal != wire.PingPortal, d.isAnswer
	if d.purpose == purposeData {
		m.Credited = true
		home.operations++
	}

	h := &m.Tx.Header
	h.Type, h.SrcPID, h.DstPID = d.kind, n.config.PID, d.target.PID
	h.Portal, h.MatchBits, h.Offset = d.Portal, d.MatchBits, d.Offset
	if h.Handle = wire.NoHandle(); m.wantAnswer {
		h.Handle = n.handleOf(m)
	}
	if d.kind == wire.Put {
		m.Tx.Payload = d.data
		h.HdrData, h.PayloadLength, h.Length = d.HdrData, uint32(d.data.Len()), 0
	} else {
		h.HdrData, h.PayloadLength, h.Length = 0, 0, uint32(d.data.Len())
	}
	return m
}

// sendOwn starts one of LNet's own requests, under the control lock. It always calls
// then, perhaps at once.
func (s *section) sendOwn(r *Request, kind wire.MsgType, why purpose, then func(outcome, error)) {
	if !s.node.running() {
		then(outcome{}, ErrClosed)
		return
	}
	d := draft{Request: r, kind: kind, purpose: why, data: lnd.Bytes(r.Data), target: r.target()}
	home, err := s.homeFor(&d)
	if err != nil {
		then(outcome{}, refusal(r, kind, why, err))
		return
	}
	m := s.newRequest(home, &d)
	m.controlled, m.then = true, then
	m.request.Probe, m.Tx.Probe = why == purposeProbe && !m.request.OnlyVia, why == purposeProbe
	s.place(m)
}
