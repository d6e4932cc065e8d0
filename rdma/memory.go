package rdma

import (
	"context"
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma/internal/pinned"
)

// withMemory calls f until it has the locked memory that it needs, which it takes
// from the bounce buffers of every interface, since the limit is the process's.
func (n *ni) withMemory(ctx context.Context, f func() error) error {
	shrink := func(a *adapter) bool { return a.sinks.Shrink(ctx) || a.sources.Shrink(ctx) }
	for {
		err := f()
		if !pinned.IsShortage(err) {
			return err
		}
		if !slices.ContainsFunc(n.driver.adapters(), shrink) {
			return n.retryAsTransfersEnd(f)
		}
	}
}

// A pollingWaiter holds a place in a wait queue for a caller that polls, and so
// needs no wake-up. It has a size, so that each one has an address of its own.
type pollingWaiter struct{ _ byte }

func (*pollingWaiter) Wake() {}

// retryAsTransfersEnd calls f again while the transfers that have memory pinned end,
// and lets no others begin.
func (n *ni) retryAsTransfersEnd(f func() error) error {
	memlock, place := &n.driver.memlock, new(pollingWaiter)
	memlock.Join(place)
	defer memlock.Leave(place)
	for began := time.Now(); ; time.Sleep(10 * time.Millisecond) {
		last := memlock.Pins() == 0 || time.Since(began) > memlockWait
		if err := f(); last || !pinned.IsShortage(err) {
			return err
		}
	}
}

// A registration is memory that the caller has registered.
type registration struct {
	mem          []byte
	peerWritable bool
}

// Register only records mem while the interface is between two adapters.
func (n *ni) Register(mem []byte, peerWritable bool) (err error) {
	ctx, cancel := context.WithTimeout(n.ctx, n.timeout)
	defer cancel()
	n.memoryMu.Lock()
	defer n.memoryMu.Unlock()
	if a := n.adapter.Load(); !a.closed || n.ctx.Err() != nil || len(mem) == 0 {
		err = n.withMemory(ctx, func() error { return a.account.Register(mem, peerWritable) })
	}
	if err != nil {
		if pinned.IsShortage(err) {
			n.counters.refusedMemory.Add(1)
		}
		return hostError(lnd.StageOpen, err)
	}
	n.registrations = append(n.registrations, registration{mem, peerWritable})
	return nil
}

func (n *ni) Deregister(mem []byte) error {
	n.memoryMu.Lock()
	defer n.memoryMu.Unlock()
	n.registrations = slices.DeleteFunc(n.registrations, func(r registration) bool {
		return len(r.mem) == len(mem) && &r.mem[0] == &mem[0]
	})
	if err := n.adapter.Load().account.Deregister(mem); err != nil {
		return hostError(lnd.StageOpen, err)
	}
	return nil
}

// A poolClient is what one connection has borrowed from a pool. conn.mu guards it.
type poolClient struct {
	pool   *pinned.Pool
	held   int  // bytes
	queued bool // the connection has a place in the pool's wait queue
	asked  bool // it asked again in this round of posting
}

// borrow takes a bounce buffer if there is one. With wait, the connection is
// woken when it should try again.
func (c *conn) borrow(b *poolClient, size int, wait bool) (pinned.Loan, bool) {
	var waiter pinned.Waiter
	if wait {
		waiter = c
	}
	loan, ok := b.pool.Borrow(size, b.held, c.peer.serial, waiter)
	if ok {
		b.held += size
	}
	if wait {
		if !ok && !b.queued {
			c.ni.counters.bounceWaits.Add(1)
		}
		b.queued, b.asked = !ok, !ok
	}
	return loan, ok
}

func (b *poolClient) giveBack(loan *pinned.Loan) {
	if loan.Bytes != nil {
		b.held -= len(loan.Bytes)
		b.pool.Return(*loan)
		*loan = pinned.Loan{}
	}
}

// endRound gives up a place in the wait queue that the connection did not ask for again.
func (b *poolClient) endRound(c *conn) {
	if b.queued && !b.asked {
		b.queued = false
		b.pool.Leave(c)
	}
	b.asked = false
}
