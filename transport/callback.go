package transport

// A call that waits for a node must know whether it is inside one of that node's callbacks,
// where it would wait for itself. Go keeps nothing for a goroutine but its stack. So each
// node has a small number, its tag, and reaches its callbacks through one stack frame for
// each binary digit of that.

import (
	"runtime"
	"slices"
	"sync"
)

var errWouldBlock = invalid("this call blocks, and so cannot be made from one of the node's callbacks")

//go:noinline
func (n *Node) callBack(a action) { n.nextDigit(n.tag, a) }

//go:noinline
func (n *Node) nextDigit(digits uint, a action) {
	switch {
	case digits == 0:
		n.runCallback(a)
	case digits%2 == 0:
		n.digitZero(digits/2, a)
	default:
		n.digitOne(digits/2, a)
	}
}

//go:noinline
func (n *Node) digitZero(digits uint, a action) { n.nextDigit(digits, a) }

//go:noinline
func (n *Node) digitOne(digits uint, a action) { n.nextDigit(digits, a) }

// These are the return addresses that callBack, digitZero and digitOne leave on the stack.
var inCallBack, inDigitZero, inDigitOne uintptr

func init() {
	(&Node{tag: 0b10}).callBack(action{callFunc, func() {
		var callers [5]uintptr
		runtime.Callers(4, callers[:]) // past Callers, this function, runCallback and nextDigit
		inDigitOne, inDigitZero, inCallBack = callers[0], callers[2], callers[4]
	}})
}

// tagsOnStack returns the tags of the nodes in whose callbacks the caller is.
func tagsOnStack() (found []uint) {
	var callers [32]uintptr
	var tag uint
	for skip, count := 2, len(callers); count == len(callers); skip += count {
		count = runtime.Callers(skip, callers[:])
		for _, caller := range callers[:count] {
			switch caller {
			case inDigitZero:
				tag *= 2
			case inDigitOne:
				tag = 2*tag + 1
			case inCallBack:
				found, tag = append(found, tag), 0
			}
		}
	}
	return found
}

// insideCallback reports whether the caller is in one of this node's callbacks. A node
// that has stopped has given up its tag.
func (n *Node) insideCallback() bool {
	return slices.Contains(tagsOnStack(), n.tag) && n.phase.Load() != stopped
}

// tagRegistry issues tags, and knows which nodes have a callback that waits for another
// node to close.
type tagRegistry struct {
	mu    sync.Mutex
	free  []uint
	next  uint
	waits []*closeWait
}

type closeWait struct {
	callbacksOf []uint
	closing     uint
}

var tags tagRegistry

func (t *tagRegistry) take() uint {
	t.mu.Lock()
	defer t.mu.Unlock()
	if last := len(t.free) - 1; last >= 0 {
		tag := t.free[last]
		t.free = t.free[:last]
		return tag
	}
	t.next++
	return t.next - 1
}

func (t *tagRegistry) release(tag uint) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.free = append(t.free, tag)
}

// startWaiting reports whether the caller may wait for a node to close. It may not if that
// node waits for the caller, directly or through other calls of Close.
func (t *tagRegistry) startWaiting(closing uint) (stop func(), ok bool) {
	wait := &closeWait{tagsOnStack(), closing}
	if len(wait.callbacksOf) == 0 {
		return func() {}, true
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for awaited, i := []uint{closing}, 0; i < len(awaited); i++ {
		if slices.Contains(wait.callbacksOf, awaited[i]) {
			return nil, false
		}
		for _, other := range t.waits {
			if slices.Contains(other.callbacksOf, awaited[i]) && !slices.Contains(awaited, other.closing) {
				awaited = append(awaited, other.closing)
			}
		}
	}
	t.waits = append(t.waits, wait)
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.waits = slices.DeleteFunc(t.waits, func(other *closeWait) bool { return other == wait })
	}, true
}
