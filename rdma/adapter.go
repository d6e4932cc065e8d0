package rdma

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/lnetgo/lnetgo/internal/hostnet"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma/internal/pinned"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
	"github.com/lnetgo/lnetgo/wire"
)

// Bounce buffers come from two pools, because one would let two nodes fill it
// with sinks and wait for each other's sources. With two, a source buffer waits
// only for the adapter, and a sink buffer only for a peer's source.
const (
	sourceChunk = 256 << 10 // a source is copied and written piece by piece
	poolSlabs   = 64
)

// The kernel moves an address some time after it has announced the change, so the
// address is located again and again, with pauses that double between these bounds.
const (
	firstLocatePause = 5 * time.Millisecond
	lastLocatePause  = time.Second
)

// An adapter is what an interface holds on the RDMA device that has its address.
// When a bond moves the address to another device, the interface replaces it.
type adapter struct {
	devicePort
	account        *pinned.Account
	sources, sinks *pinned.Pool
	budget         verbs.Budget // nil but for RoCE in software
	warnOfBudget   sync.Once
	stopWatching   func()

	ctx    context.Context // ends when the interface closes or leaves the adapter
	cancel context.CancelFunc
	conns  sync.WaitGroup // rises only under ni.mu, while the link is up
	closed bool           // guarded by ni.memoryMu
}

// openAdapter registers the bounce buffers and the caller's memory on a device,
// and makes that the interface's adapter.
func (n *ni) openAdapter(ctx context.Context, at devicePort) error {
	n.memoryMu.Lock()
	defer n.memoryMu.Unlock()
	a := &adapter{devicePort: at, account: pinned.NewAccount(n.stack, at.device, n.maxRegisteredBytes)}
	a.ctx, a.cancel = context.WithCancel(n.ctx)
	if software, ok := at.device.(verbs.SoftwareDevice); ok {
		a.budget = software.Budget()
	}
	err := n.watchPort(a)
	if err == nil {
		err = n.withMemory(ctx, a.openPools)
	}
	for _, r := range n.registrations {
		if err == nil {
			err = n.withMemory(ctx, func() error { return a.account.Register(r.mem, r.peerWritable) })
		}
	}
	if err != nil {
		a.close()
		return err
	}
	n.adapter.Store(a)
	return nil
}

// openPools makes the pools that are still missing.
func (a *adapter) openPools() (err error) {
	if a.sources == nil {
		a.sources, err = pinned.NewPool(a.account, pinned.PoolConfig{SlabSize: sourceChunk, MaxSlabs: poolSlabs})
	}
	if err == nil {
		a.sinks, err = pinned.NewPool(a.account, pinned.PoolConfig{SlabSize: wire.MTU, MaxSlabs: poolSlabs, Scrub: true})
	}
	return err
}

// closeAdapter releases the adapter once its connections have closed. The caller
// has made the interface unusable, which ends them.
func (n *ni) closeAdapter() {
	if a := n.adapter.Load(); a != nil {
		a.cancel()
		a.conns.Wait()
		n.memoryMu.Lock()
		defer n.memoryMu.Unlock()
		a.close()
	}
}

func (a *adapter) close() {
	if a.closed {
		return
	}
	a.closed = true
	a.cancel()
	a.stopWatching()
	for _, pool := range []*pinned.Pool{a.sources, a.sinks} {
		if pool != nil {
			pool.Close()
		}
	}
	a.account.Close()
}

// suspectMove makes followAddress check which device has the address.
func (n *ni) suspectMove() {
	select {
	case n.moveSuspected <- struct{}{}:
	default:
	}
}

// followAddress keeps the interface on the device that has its address. It looks
// for a second after each hint, and for as long as the adapter is down. On a host with
// bonds it never stops, because rdma_cm announces a failover only if the bond's hardware
// address changes, which on Ethernet it usually does not.
func (n *ni) followAddress() {
	var retry <-chan time.Time
	for pause := firstLocatePause; ; pause *= 2 {
		select {
		case <-n.ctx.Done():
			return
		case <-n.moveSuspected:
			pause = firstLocatePause
		case <-retry:
		}
		err := n.relocate()
		pause, retry = min(pause, lastLocatePause), nil
		if pause < lastLocatePause || err != nil || n.adapterIsDown() || n.driver.onHost() && hostHasBonds() {
			retry = time.After(pause)
		}
	}
}

func hostHasBonds() bool { return hostnet.Attribute(hostnet.Sysfs, "class/net/bonding_masters") != "" }

// relocate moves the interface if its address is on another device or port. The
// old registrations go first, since the memlock limit may not hold both.
func (n *ni) relocate() error {
	at, err := n.endpoint.locate(n)
	if errors.Is(err, verbs.ErrNoDevice) {
		return err // The address is between two devices, or gone, which the link shows.
	}
	old := n.adapter.Load()
	if err == nil && at == old.devicePort && old.ctx.Err() == nil {
		return nil
	}
	if err == nil {
		n.changeLink(func(l *link) { l.moving = true })
		n.closeAdapter()
		n.changeLink(func(l *link) { l.port, l.deviceGone = linkState{}, false })
		ctx, cancel := context.WithTimeout(n.ctx, n.timeout)
		defer cancel()
		err = n.openAdapter(ctx, at)
	}
	if err != nil {
		n.log.Warn("cannot follow the address to its RDMA device", "error", hostError(lnd.StageOpen, err))
		return err
	}
	n.counters.deviceChanges.Add(1)
	n.log.Info("the address has moved", "from", old.device.Info().Name, "to", at.device.Info().Name, "port", at.port)
	n.changeLink(func(l *link) { l.moving = false })
	return nil
}
