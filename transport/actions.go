package transport

import (
	"reflect"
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
	todo := append(room[:0], n.actions...)
	clear(n.actions)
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

//go:noinline
func (n *Node) perform(todo []action) {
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

// insideCallback reports whether perform is on the caller's stack. Close needs
// to know, since it would wait for itself there.
func insideCallback() bool {
	perform := runtime.FuncForPC(reflect.ValueOf((*Node).perform).Pointer()).Name()
	callers := make([]uintptr, 256)
	frames := runtime.CallersFrames(callers[:runtime.Callers(2, callers)])
	for {
		frame, more := frames.Next()
		if frame.Function == perform {
			return true
		}
		if !more {
			return false
		}
	}
}
