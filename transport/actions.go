package transport

import (
	"slices"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport/internal/paths"
	"github.com/lnetgo/lnetgo/transport/internal/portal"
)

// An action is a call out of a section. Code that holds a lock only queues actions, and
// whoever releases the lock performs them.
type action struct {
	kind    actionKind
	subject any
}

type actionKind uint8

const (
	// These never run a user's code.
	sendMessage actionKind = iota
	grantCredit
	releaseCaller
	callBackend

	// These can lead to it, since a backend may call back at once.
	acceptPayload
	dropPayload
	grantBuffer
	resumeMessage
	placeMessage
	callIndirectly

	// These are a user's code.
	completeOp
	deliverEvent
	deliverEvents
	callFunc
)

func (a action) mayCallBack() bool { return a.kind >= acceptPayload }

func (s *section) later(a action) { s.actions = append(s.actions, a) }

// unlock releases the section's locks and performs its actions.
func (s *section) unlock() {
	switch sh := s.shard; {
	case sh == nil || len(s.actions) > 1 || !s.node.running():
		s.unlockThen(nil)
	case len(s.actions) == 0:
		sh.mu.Unlock()
	default:
		a := s.actions[0]
		s.actions[0].subject, s.actions = nil, s.actions[:0]
		if sh.mu.Unlock(); a.kind == sendMessage {
			a.subject.(*message).handOver()
		} else {
			s.node.performOne(a)
		}
	}
}

// unlockThen is unlock that calls f, unless that is nil, before the actions.
func (s *section) unlockThen(f func()) {
	n := s.node
	var room [4]action
	actions := room[:0]
	for i, a := range s.actions { // for so few, copy and clear would cost more
		actions, s.actions[i].subject = append(actions, a), nil
	}
	s.actions = s.actions[:0]
	if !n.running() {
		select {
		case n.progress <- struct{}{}:
		default:
		}
		if len(actions) > 0 { // Close must see the end of these calls
			n.background.Add(1)
			defer n.background.Done()
		}
	}
	s.releaseLocks()
	if f != nil {
		f()
	}
	n.perform(actions)
}

func (s *section) releaseLocks() {
	if s.shard != nil {
		s.shard.mu.Unlock()
		return
	}
	s.yield()
	s.node.controlMu.Unlock()
}

// unlockAside is unlock for the node's exported methods. It moves callbacks to another
// goroutine, since the caller may hold a lock that they take.
func (s *section) unlockAside() {
	for _, a := range s.actions {
		if a.mayCallBack() {
			n, actions := s.node, slices.Clone(s.actions)
			clear(s.actions)
			s.actions = s.actions[:0]
			n.background.Go(func() { n.perform(actions) })
			break
		}
	}
	s.unlock()
}

// unlockApart is unlock for a tick, whose actions are those of many peers. Each callback gets
// a goroutine, so that a slow one holds up nothing else.
func (s *section) unlockApart() {
	var callbacks []action
	s.actions = slices.DeleteFunc(s.actions, func(a action) bool {
		if a.kind >= completeOp {
			callbacks = append(callbacks, a)
		}
		return a.kind >= completeOp
	})
	n := s.node
	s.unlockThen(func() { n.callBackApart(callbacks) })
}

// callBackApart has each goroutine start the next, so that quick callbacks need few at a time.
func (n *Node) callBackApart(callbacks []action) {
	if len(callbacks) > 0 {
		n.background.Go(func() {
			n.callBackApart(callbacks[1:])
			n.callBack(callbacks[0])
		})
	}
}

// perform leaves for last whatever can run a user's code, which may be slow.
func (n *Node) perform(actions []action) {
	left := actions[:0]
	for _, a := range actions {
		if a.mayCallBack() {
			left = append(left, a)
		} else {
			n.performOne(a)
		}
	}
	if len(left) == 1 {
		n.performOne(left[0])
	} else if len(left) > 1 {
		n.performEach(left)
	}
}

func (n *Node) performEach(actions []action) {
	defer func() {
		if len(actions) > 0 { // a callback has ended this goroutine, as t.Fatal does
			rest := slices.Clone(actions)
			n.background.Go(func() { n.performEach(rest) })
		}
	}()
	for len(actions) > 0 {
		a := actions[0]
		actions = actions[1:]
		n.performOne(a)
	}
}

func (n *Node) performOne(a action) {
	switch a.kind {
	case sendMessage:
		a.subject.(*message).handOver()
	case grantCredit:
		p := a.subject.(*paths.Path)
		s := shardOfPath(p).lock()
		p.CreditGranted(n.now())
		s.unlock()
	case releaseCaller:
		close(a.subject.(*Op).ended)
	case acceptPayload:
		r := a.subject.(*rxMessage)
		r.rx.Accept(r.id, r.dst)
	case dropPayload:
		a.subject.(lnd.Rx).Drop()
	case grantBuffer:
		n.bufferGranted(a.subject.(*rxMessage))
	case resumeMessage:
		a.subject.(*rxMessage).resume(portal.Matched)
	case placeMessage:
		n.placeUnderControl(a.subject.(*message))
	case callBackend, callIndirectly:
		a.subject.(func())()
	default:
		n.callBack(a)
	}
}

// runCallback is called by way of callBack.
//
//go:noinline
func (n *Node) runCallback(a action) {
	switch a.kind {
	case completeOp:
		op := a.subject.(*Op)
		done := op.Done
		if op.flight.Store(0); done != nil {
			done(op)
		}
	case deliverEvent:
		n.deliver(a.subject.(*rxMessage), nil)
	case deliverEvents:
		for next := a.subject.(*rxMessage); next != nil; {
			r := next
			next = nil
			n.deliver(r, &next)
		}
	default:
		a.subject.(func())()
	}
}
