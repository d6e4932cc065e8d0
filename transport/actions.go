package transport

import (
	"runtime"
	"slices"
)

// An action is a call out of the node. Code that holds the lock only queues
// them; whoever releases the lock makes them. One of the fields is set.
type action struct {
	send    *message
	done    *Op
	event   *receipt
	backend func() // calls nothing back
	other   func()
}

func (n *Node) later(a action) { n.actions = append(n.actions, a) }

// unlock releases the lock and makes the queued calls.
func (n *Node) unlock() {
	if len(n.actions) == 0 {
		n.mu.Unlock()
		return
	}
	var room [4]action
	todo := room[:1]
	if len(n.actions) == 1 { // as for every message, where append and clear would cost two calls
		room[0], n.actions[0] = n.actions[0], action{}
	} else {
		todo = append(room[:0], n.actions...)
		clear(n.actions)
	}
	n.actions = n.actions[:0]
	if n.phase != running { // Close must see the end of these calls
		n.background.Add(1)
		defer n.background.Done()
	}
	n.mu.Unlock()
	n.perform(todo)
}

// unlockAside is unlock for the node's exported methods. It moves callbacks to
// another goroutine, since the caller may hold a lock that they take.
func (n *Node) unlockAside() {
	if slices.ContainsFunc(n.actions, action.callsBack) {
		todo := n.actions
		n.actions = nil
		n.background.Go(func() { n.perform(todo) })
	}
	n.unlock()
}

func (a action) callsBack() bool { return a.send == nil && a.backend == nil }

// perform is a frame of its own, by which insideCallback knows it.
//
//go:noinline
func (n *Node) perform(todo []action) { n.performEach(todo) }

//go:noinline
func (n *Node) performEach(todo []action) {
	for i := range todo {
		switch a := &todo[i]; {
		case a.send != nil:
			a.send.handOver()
		case a.done != nil:
			a.done.complete()
		case a.event != nil:
			n.deliver(a.event)
		case a.backend != nil:
			a.backend()
		default:
			a.other()
		}
	}
}

// inPerform is the return address that perform leaves on the stack.
var inPerform uintptr

func init() {
	(*Node).perform(nil, []action{{other: func() {
		var callers [1]uintptr
		runtime.Callers(3, callers[:]) // past Callers, this function and performEach
		inPerform = callers[0]
	}}})
}

// insideCallback reports whether perform is on the caller's stack. A call that
// waits for the node needs to know, since there it may wait for itself.
func insideCallback() bool {
	var callers [32]uintptr
	for skip := 2; ; skip += len(callers) {
		found := runtime.Callers(skip, callers[:])
		if slices.Contains(callers[:found], inPerform) {
			return true
		}
		if found < len(callers) {
			return false
		}
	}
}

var errWouldBlock = invalid("this call blocks, and so cannot be made from a callback")
