package fault

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

// Wrap returns a driver that is d with the rules applied. Its NIs are an
// lnd.Registrar or lnd.Counting where d's are.
func (s *Set) Wrap(d lnd.Driver) lnd.Driver { return driver{s, d} }

type driver struct {
	set   *Set
	inner lnd.Driver
}

func (d driver) Open(ctx context.Context, c lnd.Config, h lnd.Handler) (lnd.NI, error) {
	i := &ni{set: d.set, nid: c.NID, handler: h}
	i.idle.L = &i.mu
	d.set.setOpen(i, true)
	inner, err := d.inner.Open(ctx, c, handler{h, i})
	if err != nil {
		i.stop()
		return nil, err
	}
	i.NI = inner

	registrar, registers := inner.(lnd.Registrar)
	counting, counts := inner.(lnd.Counting)
	switch {
	case registers && counts:
		return struct {
			*ni
			lnd.Registrar
			lnd.Counting
		}{i, registrar, counting}, nil
	case registers:
		return struct {
			*ni
			lnd.Registrar
		}{i, registrar}, nil
	case counts:
		return struct {
			*ni
			lnd.Counting
		}{i, counting}, nil
	}
	return i, nil
}

// An ni keeps the messages that rules have hit, until they are due.
type ni struct {
	lnd.NI
	set     *Set
	nid     wire.NID
	handler lnd.Handler

	mu        sync.Mutex
	held      []*held // the soonest first
	timer     *time.Timer
	releasing bool
	closed    bool
	idle      sync.Cond
}

// held is a send (tx), a receive (rx), or the answer to a direct GET (both).
type held struct {
	tx      *lnd.Tx
	rx      lnd.Rx
	rule    *active
	due     time.Time
	failure lnd.Result // if it has a status, the message goes no further
}

func (i *ni) Send(tx *lnd.Tx) {
	if !i.set.inUse.Load() || !i.holdSend(tx, nil) {
		i.NI.Send(tx)
	}
}

func (i *ni) holdSend(tx *lnd.Tx, get lnd.Rx) bool {
	rule, failure := i.set.judge(i.nid, &tx.Header, true)
	return rule != nil && i.hold(&held{tx: tx, rx: get, rule: rule, failure: failure})
}

type handler struct {
	lnd.Handler
	ni *ni
}

func (h handler) Arrived(rx lnd.Rx) {
	if !h.ni.set.inUse.Load() {
		h.Handler.Arrived(rx)
		return
	}
	rule, _ := h.ni.set.judge(h.ni.nid, rx.Header(), false)
	if rx.Direct() {
		rx = directGet{rx, h.ni}
	}
	switch {
	case rule != nil && rule.Kind == Drop:
		rx.Drop()
	case rule == nil || !h.ni.hold(&held{rx: rx, rule: rule}):
		h.Handler.Arrived(rx)
	}
}

// A directGet applies the rules to its answer.
type directGet struct {
	lnd.Rx
	ni *ni
}

func (g directGet) Reply(tx *lnd.Tx) {
	if !g.ni.holdSend(tx, g.Rx) {
		g.Rx.Reply(tx)
	}
}

// hold takes a message, unless the NI is closing.
func (i *ni) hold(h *held) bool {
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.closed {
		return false
	}
	h.due = time.Now().Add(h.rule.Latency)
	at := len(i.held)
	for at > 0 && i.held[at-1].due.After(h.due) {
		at--
	}
	i.held = slices.Insert(i.held, at, h)
	i.arm()
	return true
}

// hasten makes the chosen messages due now, and fails them if failure has a status.
func (i *ni) hasten(chosen func(*held) bool, failure lnd.Result) {
	i.mu.Lock()
	defer i.mu.Unlock()
	for _, h := range i.held {
		if chosen(h) {
			h.due = time.Time{}
			if h.failure.Status == lnd.OK {
				h.failure = failure
			}
		}
	}
	slices.SortStableFunc(i.held, func(a, b *held) int { return a.due.Compare(b.due) })
	i.arm()
}

func (i *ni) arm() {
	switch {
	case i.releasing || len(i.held) == 0:
	case i.timer == nil:
		i.timer = time.AfterFunc(time.Until(i.held[0].due), i.releaseDue)
	default:
		i.timer.Reset(time.Until(i.held[0].due))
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
	for len(i.held) > 0 && !time.Now().Before(i.held[0].due) {
		h := i.held[0]
		i.held[0], i.held = nil, i.held[1:]
		i.release(h)
	}
}

func (i *ni) release(h *held) {
	// A send goes down under the lock, so that Abort finds it here or there.
	if h.tx != nil && h.failure.Status == lnd.OK {
		if h.rx != nil {
			h.rx.Reply(h.tx)
		} else {
			i.NI.Send(h.tx)
		}
		return
	}
	i.mu.Unlock()
	defer i.mu.Lock()
	if h.failure.Status == lnd.OK {
		i.handler.Arrived(h.rx)
		return
	}
	if h.rx != nil {
		h.rx.Drop()
	}
	if h.tx != nil {
		i.handler.Sent(h.tx, h.failure)
	}
}

var (
	errHeld  = &lnd.Error{Stage: lnd.StageTransfer, Err: errors.New("given up while a delay rule held it")}
	canceled = lnd.Result{Status: lnd.Canceled, Err: errHeld}
)

func (i *ni) Abort(peer wire.ProcessID, id uint64) {
	i.hasten(func(h *held) bool { return h.tx != nil && h.tx.ID == id }, canceled)
	i.NI.Abort(peer, id)
}

func (i *ni) Disconnect(peer wire.ProcessID) {
	i.hasten(func(h *held) bool { return h.tx != nil && h.tx.Peer == peer }, lnd.Result{Status: lnd.LocalTimeout, Err: errHeld})
	i.NI.Disconnect(peer)
}

func (i *ni) Close() error {
	i.stop()
	return i.NI.Close()
}

// stop cancels what is held, and waits until the handler has heard of it.
func (i *ni) stop() {
	i.set.setOpen(i, false)
	i.mu.Lock()
	i.closed = true
	i.mu.Unlock()
	i.hasten(func(*held) bool { return true }, canceled)
	i.mu.Lock()
	defer i.mu.Unlock()
	for i.releasing || len(i.held) > 0 {
		i.idle.Wait()
	}
}
