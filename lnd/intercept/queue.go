package intercept

import (
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
)

// A waiting message is a send (tx), a receive (rx), or the answer to a direct GET (both).
type waiting struct {
	tx  *lnd.Tx
	rx  lnd.Rx
	tag any
	due time.Time

	reported bool       // the node has been told that it was sent
	unjudged bool       // it waits for room to read its payload
	ends     bool       // it goes no further
	result   lnd.Result // what its sender is then told
}

// wait queues a message, and reports whether it could: an NI that is closing takes none.
func (i *ni) wait(w *waiting, d time.Duration) bool {
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.closed {
		return false
	}
	w.due = time.Now().Add(d)
	at := len(i.queue)
	for at > 0 && i.queue[at-1].due.After(w.due) {
		at--
	}
	i.queue = slices.Insert(i.queue, at, w)
	i.arm()
	return true
}

// hasten makes the chosen messages due now, and fails them if failure has a status.
func (i *ni) hasten(chosen func(*waiting) bool, failure lnd.Result) {
	i.mu.Lock()
	defer i.mu.Unlock()
	for _, w := range i.queue {
		if chosen(w) {
			w.due = time.Time{}
			if !w.ends && failure.Status != lnd.OK {
				w.ends, w.result = true, failure
			}
		}
	}
	slices.SortStableFunc(i.queue, func(a, b *waiting) int { return a.due.Compare(b.due) })
	i.arm()
}

func (i *ni) arm() {
	switch {
	case i.releasing || len(i.queue) == 0:
	case i.timer == nil:
		i.timer = time.AfterFunc(time.Until(i.queue[0].due), i.releaseDue)
	default:
		i.timer.Reset(time.Until(i.queue[0].due))
	}
}

func (i *ni) releaseDue() {
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.releasing {
		return
	}
	i.releasing = true
	defer func() { // A handler may end the goroutine.
		i.releasing = false
		i.arm()
		i.idle.Broadcast()
	}()
	for len(i.queue) > 0 && !time.Now().Before(i.queue[0].due) {
		w := i.queue[0]
		i.queue[0], i.queue = nil, i.queue[1:]
		i.release(w)
	}
}

func (i *ni) release(w *waiting) {
	// A send goes down under the lock, so that Abort finds it here or there.
	if w.tx != nil && !w.ends {
		i.transmit(w.tx, w.rx)
		return
	}
	i.mu.Unlock()
	defer i.mu.Lock()
	switch {
	case w.ends:
		if w.rx != nil {
			w.rx.Drop()
		}
		if w.tx != nil {
			i.sent(w.tx, w.result)
		}
	case w.unjudged:
		i.arrived(w.rx)
	default:
		i.handler.Arrived(w.rx)
	}
}
