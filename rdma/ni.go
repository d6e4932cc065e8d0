package rdma

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/cpu"

	"github.com/lnetgo/lnetgo/internal/backend"
	"github.com/lnetgo/lnetgo/internal/o2ibwire"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
	"github.com/lnetgo/lnetgo/wire"
)

// An ni is one open interface. Locks are taken in this order: endpoint.mu or
// ni.memoryMu, ni.mu, conn.mu, and then a pool's or the notifier's. A message on an
// established connection takes only conn.mu.
type ni struct {
	// These do not change after Open.
	settings
	driver        *Driver
	handler       lnd.Handler
	allow         wire.NIDList
	log           *slog.Logger
	trace         lnd.Trace
	reportsOpened bool
	local         o2ibwire.Endpoint
	pid           wire.PID
	listens       bool
	info          lnd.Info
	endpoint      *endpoint
	stack         verbs.Stack
	moveSuspected chan struct{}
	onClose       []func()        // Close runs these in reverse, after the workers have ended.
	ctx           context.Context // ends at Close
	cancel        context.CancelFunc

	// Every send reads these, and they change only with a connection or the link.
	ready    sync.Map // from a wire.NID to its *rotation
	linkDown atomic.Bool
	adapter  atomic.Pointer[adapter]
	_        cpu.CacheLinePad

	workers      sync.WaitGroup
	closeOnce    sync.Once
	notifier     backend.Notifier
	refusals     sync.WaitGroup // the calls of Sent that refuse has under way
	flushed      bool           // Close waits for no more of those; only the notifier touches it
	counters     counters
	vectors      atomic.Uint32 // completion queues made so far
	unprivileged atomic.Bool   // a low source port was denied

	memoryMu      sync.Mutex
	registrations []registration // the caller's memory, which follows the adapter

	mu          sync.Mutex
	peers       map[wire.NID]*peer
	knownLimits map[wire.NID]peerLimits
	closing     map[*conn]struct{} // taken from their peers, and not yet closed
	backoffs    backend.Backoffs
	epochs      uint64
	link        link
	closed      bool
}

var (
	_ lnd.Registrar = (*ni)(nil)
	_ lnd.Counting  = (*ni)(nil)
)

func (n *ni) open(ctx context.Context) error {
	if err := n.watchNetdev(); err != nil {
		return err
	}
	n.endpoint = n.driver.endpointAt(n.address(n.port), n.limits)
	n.onClose = append(n.onClose, func() {
		n.closeAdapter()
		n.endpoint.leave(n)
		n.driver.dropEndpoint(n.endpoint)
	})
	at, err := n.endpoint.join(n)
	if err != nil {
		return err
	}
	n.info.NUMANode, n.info.Verbs = at.device.Info().Node, verbsOf(at.device)
	n.local.Stamp = newStamp(n.info.Verbs)
	n.info.PeerCredits = max(4*kernelDepth, 2*n.askDepth*n.connsPerPeer)
	n.info.Credits = max(256, 4*n.info.PeerCredits)
	if err := n.openAdapter(ctx, at); err != nil {
		return err
	}
	n.driver.add(n)
	n.onClose = append(n.onClose, func() { n.driver.remove(n) })
	n.startLink()
	if n.info.Down || n.driver.onHost() && hostHasBonds() {
		n.suspectMove()
	}
	n.workers.Go(n.followAddress)
	n.endpoint.serve(n)
	return nil
}

func (n *ni) address(port uint16) netip.AddrPort {
	return netip.AddrPortFrom(n.local.NID.Addr(), port)
}

func (n *ni) Info() lnd.Info { return n.info }

func (n *ni) Send(tx *lnd.Tx) {
	if err := cmp.Or(backend.CheckSmallNIDs(tx), backend.CheckTx(tx)); err != nil {
		n.refuse(tx, backend.Unsendable(err))
		return
	}
	if r, ok := n.ready.Load(tx.Peer.NID); ok && !n.linkDown.Load() && r.(*rotation).next().send(tx) {
		return
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.sendOrDial(tx)
}

// sendOrDial is the slow path of Send. ni.mu is held.
func (n *ni) sendOrDial(tx *lnd.Tx) {
	nid := tx.Peer.NID
	f, p := n.unusable(), n.peers[nid]
	for ; f == nil && p != nil && len(p.conns) > 0; p = n.peers[nid] {
		c := p.rotation.next()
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
	if tx.Probe {
		p.dial.skipBackoff()
	}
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

// refuse ends a send that no connection holds. The notifier keeps these callbacks in
// order, but does not wait long for one, so that a blocked handler holds up no others.
func (n *ni) refuse(tx *lnd.Tx, r lnd.Result) {
	n.notifier.Post(func() {
		done := make(chan struct{})
		call := func() {
			defer close(done)
			n.handler.Sent(tx, r)
		}
		if n.flushed {
			go call()
		} else {
			n.refusals.Go(call)
		}
		select {
		case <-done:
		case <-time.After(tickTime):
		}
	})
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
	if r, ok := n.ready.Load(to.NID); ok {
		for _, c := range r.(*rotation).conns {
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

// Close implements lnd.NI. It has nothing to flush: a message is reported as sent only once the peer's
// adapter has acknowledged it.
func (n *ni) Close() error {
	n.closeOnce.Do(func() {
		n.mu.Lock()
		n.closed = true
		n.endPeers(n.unusable())
		n.mu.Unlock()

		n.cancel()
		n.workers.Wait()
		n.notifier.Post(func() { n.flushed = true })
		n.notifier.Flush()
		n.refusals.Wait()
		for _, release := range slices.Backward(n.onClose) {
			release()
		}
	})
	return nil
}
