// Package outside is about the smallest backend that keeps the contract: it
// copies messages between the NIs of one process. It is a module of its own, and
// so can use nothing internal.
package outside

import (
	"context"
	"errors"
	"net/netip"
	"sync"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

// Driver joins the NIs that it opens.
type Driver struct {
	mu   sync.Mutex
	open map[wire.ProcessID]*ni
}

type ni struct {
	*Driver
	config  lnd.Config
	handler lnd.Handler

	epochs    map[*ni]uint64
	lastEpoch uint64
	closed    bool
	last      chan struct{} // closed after the latest callback
}

// Open implements lnd.Driver.
func (d *Driver) Open(_ context.Context, c lnd.Config, h lnd.Handler) (lnd.NI, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	n := &ni{Driver: d, config: c, handler: h, epochs: map[*ni]uint64{}, last: make(chan struct{})}
	close(n.last)
	if d.open == nil {
		d.open = map[wire.ProcessID]*ni{}
	}
	if d.open[n.id()] != nil {
		return nil, &lnd.Error{Stage: lnd.StageOpen, Err: lnd.ErrInUse}
	}
	d.open[n.id()] = n
	return n, nil
}

func (n *ni) id() wire.ProcessID { return wire.ProcessID{NID: n.config.NID, PID: n.config.PID} }

// later makes a callback after those before it, without the lock.
func (n *ni) later(callback func()) {
	before, done := n.last, make(chan struct{})
	n.last = done
	go func() {
		defer close(done)
		<-before
		callback()
	}()
}

func failure(status lnd.Status, epoch uint64) lnd.Result {
	return lnd.Result{Status: status, Epoch: epoch, Err: &lnd.Error{Stage: lnd.StageConnect, Err: errors.New(status.String())}}
}

func (n *ni) Info() lnd.Info { return lnd.Info{NUMANode: -1, Credits: 8, PeerCredits: 8} }

func (n *ni) Send(tx *lnd.Tx) {
	n.mu.Lock()
	defer n.mu.Unlock()
	peer := n.open[tx.Peer]
	result := n.connect(tx.Peer, peer)
	if result.Status == lnd.OK {
		m := &message{to: peer, from: n.id(), header: tx.Header, payload: make([]byte, tx.Payload.Len())}
		tx.Payload.CopyTo(m.payload)
		peer.later(func() { peer.handler.Arrived(m) })
	}
	n.later(func() { n.handler.Sent(tx, result) })
}

func (n *ni) connect(id wire.ProcessID, peer *ni) lnd.Result {
	switch {
	case n.closed:
		return failure(lnd.Canceled, 0)
	case n.epochs[peer] != 0:
		return lnd.Result{Epoch: n.epochs[peer]}
	case id.PID.IsUser():
		return failure(lnd.RemoteDropped, 0)
	}
	n.lastEpoch++
	switch {
	case peer == nil || !peer.config.Listen:
		return failure(lnd.ConnectError, n.lastEpoch)
	case !peer.config.Allow.IsEmpty() && !peer.config.Allow.Contains(n.config.NID):
		return failure(lnd.Rejected, n.lastEpoch)
	}
	peer.lastEpoch++
	n.epochs[peer], peer.epochs[n] = n.lastEpoch, peer.lastEpoch
	return lnd.Result{Epoch: n.lastEpoch}
}

// Abort and Nudge have nothing to do, as every transfer ends at once.
func (n *ni) Abort(wire.ProcessID, uint64) {}
func (n *ni) Nudge(wire.ProcessID)         {}

func (n *ni) Disconnect(id wire.ProcessID) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if peer := n.open[id]; n.epochs[peer] != 0 {
		n.lose(peer, lnd.NetworkTimeout)
		peer.lose(n, lnd.RemoteDropped)
	}
}

func (n *ni) lose(peer *ni, status lnd.Status) {
	result := failure(status, n.epochs[peer])
	delete(n.epochs, peer)
	n.later(func() { n.handler.PathChanged(peer.id(), lnd.Lost, result) })
}

func (n *ni) Close() error {
	n.mu.Lock()
	n.closed = true
	delete(n.open, n.id())
	for peer := range n.epochs {
		peer.lose(n, lnd.RemoteDropped)
	}
	clear(n.epochs)
	last := n.last
	n.mu.Unlock()
	<-last
	return nil
}

type message struct {
	to      *ni
	from    wire.ProcessID
	header  wire.Header
	payload []byte
}

func (m *message) Header() *wire.Header   { return &m.header }
func (m *message) From() wire.ProcessID   { return m.from }
func (m *message) RemoteAddr() netip.Addr { return m.from.NID.Addr() }
func (m *message) Direct() bool           { return false }
func (m *message) Reply(*lnd.Tx)          { panic("no GET is direct") }
func (m *message) Drop()                  {}

func (m *message) Accept(id uint64, dst lnd.Buffer) {
	dst.CopyFrom(m.payload)
	m.to.mu.Lock()
	defer m.to.mu.Unlock()
	m.to.later(func() { m.to.handler.Received(id, lnd.Result{}) })
}
