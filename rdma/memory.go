package rdma

import (
	"context"
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma/internal/pinned"
	"github.com/lnetgo/lnetgo/wire"
)

// Bounce buffers come from two pools, because one would let two nodes fill it
// with sinks and wait for each other's sources. As it is, a source buffer waits
// only for the adapter, and a sink buffer only for a peer's source.
const (
	sourceChunk = 256 << 10 // a source is copied and written piece by piece
	poolSlabs   = 64
)

func (n *ni) openMemory(ctx context.Context) error {
	n.account = pinned.NewAccount(n.stack, n.device, n.maxRegisteredBytes)
	n.onClose = append(n.onClose, n.account.Close)
	for pool, config := range map[**pinned.Pool]pinned.PoolConfig{
		&n.sources: {SlabSize: sourceChunk, MaxSlabs: poolSlabs},
		&n.sinks:   {SlabSize: wire.MTU, MaxSlabs: poolSlabs, Scrub: true},
	} {
		err := n.withMemory(ctx, func() (err error) {
			*pool, err = pinned.NewPool(n.account, config)
			return err
		})
		if err != nil {
			return err
		}
		n.onClose = append(n.onClose, (*pool).Close)
	}
	n.driver.add(n)
	n.onClose = append(n.onClose, func() { n.driver.remove(n) })
	return nil
}

// withMemory calls f until it has the locked memory that it needs, which it takes
// from the bounce buffers of every interface, since the limit is the process's.
func (n *ni) withMemory(ctx context.Context, f func() error) error {
	shrink := func(n *ni) bool { return n.sinks.Shrink(ctx) || n.sources.Shrink(ctx) }
	for {
		err := f()
		if !pinned.IsShortage(err) {
			return err
		}
		if !slices.ContainsFunc(n.driver.interfaces(), shrink) {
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

func (n *ni) Register(mem []byte, peerWritable bool) error {
	ctx, cancel := context.WithTimeout(n.ctx, n.timeout)
	defer cancel()
	if err := n.withMemory(ctx, func() error { return n.account.Register(mem, peerWritable) }); err != nil {
		if pinned.IsShortage(err) {
			n.counters.refusedMemory.Add(1)
		}
		return hostError(lnd.StageOpen, err)
	}
	return nil
}

func (n *ni) Deregister(mem []byte) error {
	if err := n.account.Deregister(mem); err != nil {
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
