package ptlrpc

import (
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/transport"
)

// busyPause is the wait before another try, when the node has too many operations.
const busyPause = time.Millisecond

// A batcher starts the requests of concurrent calls together, so that a backend
// can write them in one system call. Replies come in batches and wake their callers
// in batches, but each caller alone would find the connection idle.
type batcher struct {
	calls atomic.Int32 // under way

	mu             sync.Mutex
	pending, spare []*attempt
}

func (b *batcher) send(a *attempt) {
	if b.calls.Load() == 1 {
		a.launch()
		return
	}
	b.mu.Lock()
	b.pending = append(b.pending, a)
	first := len(b.pending) == 1
	if b.mu.Unlock(); !first {
		return
	}
	runtime.Gosched() // the other callers that are ready add theirs meanwhile
	b.mu.Lock()
	batch := b.pending
	b.pending, b.spare = b.spare, nil
	b.mu.Unlock()
	for _, a := range batch {
		a.launch()
	}
	b.mu.Lock()
	b.spare = batch[:0]
	b.mu.Unlock()
}

// launch starts the PUT of the request, unless the attempt has been given up.
func (a *attempt) launch() {
	a.mu.Lock()
	defer a.unlock()
	err := transport.ErrCanceled
	if !a.closing {
		err = a.node.StartPut(&a.put)
	}
	if errors.Is(err, transport.ErrBusy) {
		time.AfterFunc(busyPause, a.launch)
	} else if err != nil {
		a.lent--
		a.fail(lostError{err})
	}
}
