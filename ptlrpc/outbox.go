package ptlrpc

import (
	"errors"
	"runtime"
	"sync"
	"time"

	"github.com/lnetgo/lnetgo/internal/list"
	"github.com/lnetgo/lnetgo/transport"
)

const (
	// busyPause is the wait for a node that has too many operations under way.
	busyPause = time.Millisecond
	// sweepAfter is the longest that a caller sleeps without a timer of its own.
	sweepAfter = 500 * time.Millisecond
)

// An outbox has a Client's attempts while they are under way.
//
// It sends the requests of concurrent callers back to back, so that a backend can write
// them in one system call. Replies come in batches and wake their callers in batches, but
// each caller alone would find the connection idle.
type outbox struct {
	mu             sync.Mutex
	active         list.List[attempt]
	pending, spare []*attempt  // those that wait for the next batch
	sweep          *time.Timer // nil unless it is running
}

func (o *outbox) send(a *attempt) {
	o.mu.Lock()
	o.active.PushBack(&a.link, a)
	if o.sweep == nil {
		o.sweep = time.AfterFunc(sweepAfter, o.wakeCallers)
	}
	if o.active.Len() == 1 {
		o.mu.Unlock()
		a.launch(false)
		return
	}
	o.pending = append(o.pending, a)
	first := len(o.pending) == 1
	if o.mu.Unlock(); !first {
		return
	}
	runtime.Gosched() // the other callers that are ready join the batch
	o.mu.Lock()
	batch := o.pending
	o.pending, o.spare = o.spare, nil
	o.mu.Unlock()
	for i, a := range batch {
		a.launch(i+1 < len(batch))
	}
	clear(batch)
	o.mu.Lock()
	o.spare = batch[:0]
	o.mu.Unlock()
}

func (o *outbox) remove(a *attempt) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.active.Remove(&a.link)
}

// wakeCallers makes those that sleep without a timer look at their deadline and session.
func (o *outbox) wakeCallers() {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.sweep != nil {
		o.sweep.Stop()
		o.sweep = nil
	}
	for a := range o.active.All() {
		a.wakeCaller()
	}
}

// launch starts the PUT of the request, unless the attempt has been given up.
func (a *attempt) launch(more bool) {
	a.mu.Lock()
	defer a.unlock()
	err := transport.ErrCanceled
	if a.put.More = more; a.waiting {
		err = a.node.StartPut(&a.put)
	}
	if errors.Is(err, transport.ErrBusy) {
		time.AfterFunc(busyPause, func() { a.launch(false) })
	} else if err != nil {
		a.lent--
		a.fail(lostError{err})
	}
}
