package transport

import (
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport/internal/portal"
	"github.com/lnetgo/lnetgo/wire"
)

// copiedAtOnce is the largest waiting PUT whose payload is read without delay. A larger
// one is left unread for a tick, in which a busy server will have attached a buffer.
const copiedAtOnce = 16 << 10

// SetLazy makes a portal hold each PUT that matches nothing until a buffer is attached
// for it, within Limits. The node reads a waiting payload into memory of its own, so that
// the messages behind it go on. Past an eighth of Limits.LazyMessages or LazyBytes from one
// address it leaves payloads unread, which holds back that sender. Turning it off drops
// what waits.
func (n *Node) SetLazy(index uint32, lazy bool) error {
	if lazy {
		return n.SetLazyFor(index, 0, ^uint64(0))
	}
	return n.setLazy(index, nil)
}

// SetLazyFor makes a portal lazy only for the PUTs whose match bits equal matchBits outside
// ignoreBits. Any other that matches nothing is dropped at once.
func (n *Node) SetLazyFor(index uint32, matchBits, ignoreBits uint64) error {
	return n.setLazy(index, &portal.Filter{MatchBits: matchBits, IgnoreBits: ignoreBits})
}

func (n *Node) setLazy(index uint32, f *portal.Filter) error {
	if err := checkPortal(index); err != nil {
		return err
	}
	if err := n.checkRunning(); err != nil {
		return err
	}
	n.resumeAside(n.portals.SetLazy(index, f))
	return nil
}

// resumeAside goes on with the PUTs whose wait has ended, on another goroutine, since that
// can lead to callbacks.
func (n *Node) resumeAside(resolved []portal.Resolved) {
	if len(resolved) == 0 {
		return
	}
	actions := convert(resolved, func(r portal.Resolved) action {
		return action{callIndirectly, func() { r.Message.Owner.(*rxMessage).resume(r.Outcome) }}
	})
	n.background.Go(func() { n.perform(actions) })
}

func (s *section) waitLazily(r *rxMessage) {
	r.shard.timers.Soon(&r.timer, r)
	if r.header.PayloadLength <= copiedAtOnce {
		s.startCopy(r)
	}
}

// startCopy reads the payload of a waiting PUT, if it is unread and there is room.
func (s *section) startCopy(r *rxMessage) {
	if n := s.node; r.rx != nil && !r.accepted && r.rail != n.loop && n.portals.StartCopy(&r.match) {
		r.scratch = make([]byte, r.header.PayloadLength)
		r.dst = lnd.Bytes(r.scratch)
		s.accept(r)
	}
}

func (s *section) copyReceived(r *rxMessage, ok bool) {
	s.proceed(r, s.node.portals.EndCopy(&r.match, ok, s.node.now()))
}

// storeCopy moves a payload from the node's memory to the buffer that has come for it.
func (s *section) storeCopy(r *rxMessage) {
	dst, payload := r.dst, r.scratch
	s.later(action{callIndirectly, func() {
		dst.CopyFrom(payload)
		s := r.shard.lock()
		r.path.CountReceived(wire.Put, dst.Len())
		s.conclude(r, nil)
		s.unlock()
	}})
}

func (s *section) reviewLazy(r *rxMessage, now time.Duration) {
	n := s.node
	deadline, expired := n.portals.Deadline(&r.match, n.config.Limits.LazyTimeout, now)
	if expired {
		n.counters.refusedLazy.Add(1)
		s.dropReceived(r, noBufferCame)
		return
	}
	if s.startCopy(r); r.rx != nil && r.rail != n.loop {
		deadline = now // there may be room to read it by the next tick
	}
	r.shard.timers.At(&r.timer, r, deadline)
}
