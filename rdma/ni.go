package rdma

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/lnetgo/lnetgo/internal/o2ibwire"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma/internal/pinned"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
	"github.com/lnetgo/lnetgo/wire"
)

// An ni is one open interface. Locks are taken in this order: ni.mu, conn.mu,
// then a pool's or the notifier's.
type ni struct {
	// These do not change after Open.
	settings
	driver     *Driver
	handler    lnd.Handler
	allow      wire.NIDList
	log        *slog.Logger
	trace      lnd.Trace
	local      o2ibwire.Endpoint
	info       lnd.Info
	stack      verbs.Stack
	device     verbs.Device
	listener   verbs.Listener
	unreserved bool // the service port is not held
	account    *pinned.Account
	sources    *pinned.Pool
	sinks      *pinned.Pool
	onClose    []func() // run in reverse, once nothing else does

	ctx       context.Context // ends at Close
	cancel    context.CancelFunc
	workers   sync.WaitGroup
	closeOnce sync.Once
	notifier  notifier
	counters  counters

	vectors      atomic.Uint32 // completion queues made so far
	unprivileged atomic.Bool   // a low source port was denied

	mu         sync.RWMutex
	peers      map[wire.NID]*peer
	dying      map[*conn]struct{} // taken from their peers, and not yet closed
	leftSilent map[wire.NID]bool  // forgotten peers whose Silent stands
	epochs     uint64
	link       link
	closed     bool
	conns      int
	perAddress map[netip.Addr]int
	handshakes []*handshake // oldest first
}

var (
	_ lnd.Registrar = (*ni)(nil)
	_ lnd.Counting  = (*ni)(nil)
)

func (n *ni) open(ctx context.Context, listen bool) error {
	addr := n.local.NID.Addr()
	stack, err := n.driver.newStack(addr)
	if err != nil {
		return err
	}
	n.stack = stack
	n.onClose = append(n.onClose, func() { _ = stack.Close() })
	device, port, err := stack.Device(addr)
	if err != nil {
		return err
	}
	n.device = device
	peerCredits := max(4*kernelDepth, 2*n.askDepth*n.connsPerPeer)
	n.info = lnd.Info{Device: device.Info().Name, NUMANode: device.Info().Node, Credits: max(256, 4*peerCredits), PeerCredits: peerCredits}
	if err := n.watchLink(port); err != nil {
		return err
	}
	if err := n.claim(listen); err != nil {
		return err
	}
	if err := n.openMemory(ctx); err != nil {
		return err
	}
	if listen {
		n.workers.Go(n.listen)
	}
	return nil
}

func (n *ni) Info() lnd.Info { return n.info }

func (n *ni) Send(tx *lnd.Tx) {
	if err := checkTx(tx); err != nil {
		n.refuse(tx, failed(lnd.LocalError, lnd.StageTransfer, err, "").outcome(0))
		return
	}
	var c *conn
	n.mu.RLock()
	if p := n.peers[tx.Peer.NID]; p != nil && n.link.failure == nil {
		c = p.pick()
	}
	n.mu.RUnlock()
	if c == nil || !c.send(tx) {
		n.mu.Lock()
		defer n.mu.Unlock()
		n.sendOrDial(tx)
	}
}

// checkTx refuses what would make a peer close the connection.
func checkTx(tx *lnd.Tx) error {
	h := &tx.Header
	switch {
	case h.Src.IsLarge() || h.Dst.IsLarge():
		return wire.ErrLargeNID
	case int(h.PayloadLength) != tx.Payload.Len():
		return fmt.Errorf("%w: it announces %d bytes, and the payload has %d", wire.ErrBadHeader, h.PayloadLength, tx.Payload.Len())
	}
	return h.Validate()
}

// sendOrDial is the slow path of Send. ni.mu is held.
func (n *ni) sendOrDial(tx *lnd.Tx) {
	nid := tx.Peer.NID
	f, p := n.unusable(), n.peers[nid]
	for ; f == nil && p != nil && len(p.conns) > 0; p = n.peers[nid] {
		c := p.pick()
		if c.send(tx) {
			return
		}
		n.detach(c)
	}
	if f == nil && p == nil {
		if err := checkNID(nid); err != nil {
			f = failed(lnd.AddressError, lnd.StageRoute, err, "")
		} else if tx.Peer.PID.IsUser() {
			f = failed(lnd.RemoteDropped, lnd.StageConnect, fmt.Errorf("%s has no connection to us, and takes none", tx.Peer), "")
		} else {
			p = n.addPeer(nid)
			n.startDial(p)
		}
	}
	if f != nil {
		n.refuse(tx, f.outcome(0))
		return
	}
	p.waiting.Push(tx)
}

// unusable says why the interface can have no connection now. ni.mu is held.
func (n *ni) unusable() *failure {
	if n.closed {
		return failed(lnd.Canceled, lnd.StageOpen, errClosed, "")
	}
	return n.link.failure
}

// outcome is the result of a transfer that f ended.
func (f *failure) outcome(epoch uint64) lnd.Result {
	return lnd.Result{Status: f.status, Epoch: epoch, Err: f.err}
}

// refuse ends a send that no connection holds.
func (n *ni) refuse(tx *lnd.Tx, r lnd.Result) {
	n.notifier.post(func() { n.handler.Sent(tx, r) })
}

func (n *ni) Abort(to wire.ProcessID, id uint64) {
	n.mu.Lock()
	defer n.mu.Unlock()
	p := n.peers[to.NID]
	if p == nil {
		return
	}
	if tx := p.waiting.Remove(id); tx != nil {
		r := canceled(p.dial.currentStage())
		r.Epoch = p.epoch.id
		n.refuse(tx, r)
		return
	}
	for _, c := range p.conns {
		if c.abort(id) {
			return
		}
	}
}

func (n *ni) Nudge(to wire.ProcessID) {
	n.mu.RLock()
	defer n.mu.RUnlock()
	if p := n.peers[to.NID]; p != nil {
		for _, c := range p.conns {
			c.nudge()
		}
	}
}

func (n *ni) Disconnect(to wire.ProcessID) {
	n.mu.Lock()
	defer n.mu.Unlock()
	p := n.peers[to.NID]
	if p == nil {
		return
	}
	err := fmt.Errorf("no answer from %s: %w", to.NID, errGivenUp)
	if len(p.conns) == 0 {
		n.endPeer(p, failed(lnd.ConnectError, p.dial.currentStage(), err, ""))
	} else {
		n.endPeer(p, failed(lnd.NetworkTimeout, lnd.StageTransfer, err, ""))
	}
}

// Close has nothing to flush: a message is reported as sent only once the peer's
// adapter has acknowledged it.
func (n *ni) Close() error {
	n.closeOnce.Do(func() {
		n.mu.Lock()
		n.closed = true
		n.endPeers(n.unusable())
		n.mu.Unlock()

		n.cancel()
		if n.listener != nil {
			_ = n.listener.Close()
		}
		n.workers.Wait()
		n.notifier.flush()
		for _, release := range slices.Backward(n.onClose) {
			release()
		}
	})
	return nil
}
