package intercept

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

// Wrap returns a driver that is d with the chain applied. Its NIs are an
// lnd.Registrar or lnd.Counting where d's are.
func (c *Chain) Wrap(d lnd.Driver) lnd.Driver { return driver{c, d} }

type driver struct {
	chain *Chain
	inner lnd.Driver
}

func (d driver) Open(ctx context.Context, c lnd.Config, h lnd.Handler) (lnd.NI, error) {
	i := &ni{chain: d.chain, id: wire.ProcessID{NID: c.NID, PID: c.PID}, handler: h}
	i.idle.L = &i.mu
	d.chain.setOpen(i, true)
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

// mostBytes bounds the copies that an NI keeps. Beyond it, senders wait.
const mostBytes = 256 << 20

// lastID numbers the sends and receives that chains start themselves. They share it,
// since one may wrap another.
var lastID atomic.Uint64

func newID() uint64 {
	return lnd.FirstWrapperID + lastID.Add(1)%(lnd.LastWrapperID-lnd.FirstWrapperID+1)
}

// An ni is the node's side of a wrapped interface, and a handler the backend's.
type ni struct {
	lnd.NI
	chain   *Chain
	id      wire.ProcessID
	handler lnd.Handler

	bytes   atomic.Int64 // in copies
	reading sync.Map     // the *copiedRx that the backend is filling, by id

	mu        sync.Mutex
	queue     []*waiting // the soonest first
	timer     *time.Timer
	releasing bool
	closed    bool
	idle      sync.Cond
}

type handler struct {
	lnd.Handler
	ni *ni
}

// charge counts a copy, or with a sign of -1 its end. An empty message takes memory too.
func (i *ni) charge(sign, length int) { i.bytes.Add(int64(sign * (length + 512))) }

func (i *ni) full() bool { return i.bytes.Load() >= mostBytes }

var (
	errHeld  = &lnd.Error{Stage: lnd.StageTransfer, Err: errors.New("given up while an interceptor held it")}
	canceled = lnd.Result{Status: lnd.Canceled, Err: errHeld}
)

func (i *ni) Abort(peer wire.ProcessID, id uint64) {
	i.hasten(func(w *waiting) bool { return w.tx != nil && w.tx.ID == id }, canceled)
	i.NI.Abort(peer, id)
}

func (i *ni) Disconnect(peer wire.ProcessID) {
	i.hasten(func(w *waiting) bool { return w.tx != nil && w.tx.Peer == peer }, lnd.Result{Status: lnd.LocalTimeout, Err: errHeld})
	i.NI.Disconnect(peer)
}

func (i *ni) Close() error {
	i.stop()
	return i.NI.Close()
}

// stop cancels what waits, and returns when the handler has heard of it. What has been
// reported as sent goes on at once.
func (i *ni) stop() {
	i.chain.setOpen(i, false)
	i.mu.Lock()
	i.closed = true
	i.mu.Unlock()
	i.hasten(func(w *waiting) bool { return !w.reported }, canceled)
	i.hasten(func(w *waiting) bool { return w.reported }, lnd.Result{})
	i.mu.Lock()
	defer i.mu.Unlock()
	for i.releasing || len(i.queue) > 0 {
		i.idle.Wait()
	}
}
