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
			return n.afterTransfers(f)
		}
	}
}

// A sleeper holds a place in line, and looks for itself.
type sleeper struct{ _ byte }

func (*sleeper) Wake() {}

// afterTransfers calls f again while the transfers that have memory pinned end,
// and lets no others begin.
func (n *ni) afterTransfers(f func() error) error {
	pins, place := &n.driver.pins, new(sleeper)
	pins.Join(place)
	defer pins.Leave(place)
	for began := time.Now(); ; time.Sleep(10 * time.Millisecond) {
		last := pins.Pins() == 0 || time.Since(began) > pinPatience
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

// A borrower is one connection's standing with a pool. conn.mu guards it.
type borrower struct {
	pool   *pinned.Pool
	held   int  // bytes
	inLine bool // the pool may be holding others back for us
	asked  bool // and we still wanted it in this round of posting
}

// borrow takes a bounce buffer if there is one. With wait, the connection is
// woken when it should try again.
func (c *conn) borrow(b *borrower, size int, wait bool) (pinned.Loan, bool) {
	var waiter pinned.Waiter
	if wait {
		waiter = c
	}
	loan, ok := b.pool.Borrow(size, b.held, c.peer.serial, waiter)
	if ok {
		b.held += size
	}
	if wait {
		if !ok && !b.inLine {
			c.ni.counters.bounceWaits.Add(1)
		}
		b.inLine, b.asked = !ok, !ok
	}
	return loan, ok
}

func (b *borrower) repay(loan *pinned.Loan) {
	if loan.Bytes != nil {
		b.held -= len(loan.Bytes)
		b.pool.Return(*loan)
		*loan = pinned.Loan{}
	}
}

// endRound gives up a place in the line that the connection did not ask for again.
func (b *borrower) endRound(c *conn) {
	if b.inLine && !b.asked {
		b.inLine = false
		b.pool.Leave(c)
	}
	b.asked = false
}
