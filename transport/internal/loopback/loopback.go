// Package loopback is the backend of 0@lo: it hands a node's messages back to it.
package loopback

import (
	"net/netip"
	"sync"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

// NI delivers in order, on a goroutine that lives only while there is work.
type NI struct {
	handler lnd.Handler
	running sync.WaitGroup

	mu         sync.Mutex
	queue      lnd.Queue
	delivering bool
	held       map[uint64]*arrival // by Tx.ID, those that are handed up and not yet answered
}

// New returns a loopback interface that reports to h.
func New(h lnd.Handler) *NI { return &NI{handler: h} }

// Info implements lnd.NI.
func (*NI) Info() lnd.Info { return lnd.Info{Device: "lo", NUMANode: -1} }

// Send implements lnd.NI.
func (ni *NI) Send(tx *lnd.Tx) {
	ni.mu.Lock()
	defer ni.mu.Unlock()
	ni.queue.Push(tx)
	if !ni.delivering {
		ni.delivering = true
		ni.running.Go(ni.deliver)
	}
}

func (ni *NI) deliver() {
	finished := false
	defer func() {
		if !finished { // a callback has ended this goroutine, as t.Fatal does
			ni.running.Go(ni.deliver)
		}
	}()
	for a := ni.next(); a != nil; a = ni.next() {
		ni.handler.Arrived(a)
	}
	finished = true
}

func (ni *NI) next() *arrival {
	ni.mu.Lock()
	defer ni.mu.Unlock()
	tx := ni.queue.Pop()
	if ni.delivering = tx != nil; tx == nil {
		return nil
	}
	if ni.held == nil {
		ni.held = make(map[uint64]*arrival)
	}
	a := &arrival{ni: ni, header: tx.Header, id: tx.ID, tx: tx}
	ni.held[a.id] = a
	return a
}

// Abort implements lnd.NI. A PUT that is aborted before it is accepted is never stored,
// but a GET is served as soon as its header has been handed up.
func (ni *NI) Abort(_ wire.ProcessID, id uint64) {
	ni.mu.Lock()
	defer ni.mu.Unlock()
	var tx *lnd.Tx
	result := lnd.Result{Status: lnd.Canceled}
	if a := ni.held[id]; a != nil {
		tx, a.tx = a.tx, nil
		result.MayHaveArrived = a.header.Type != wire.Put
	} else {
		tx = ni.queue.Remove(id)
	}
	if tx != nil {
		ni.running.Go(func() { ni.handler.Sent(tx, result) })
	}
}

// Nudge implements lnd.NI.
func (*NI) Nudge(wire.ProcessID) {}

// Disconnect implements lnd.NI.
func (*NI) Disconnect(wire.ProcessID) {}

// Close waits for deliveries. Its node calls it once nothing is under way.
func (ni *NI) Close() error {
	ni.running.Wait()
	return nil
}

type arrival struct {
	ni     *NI
	header wire.Header
	id     uint64
	tx     *lnd.Tx // nil once aborted
}

func (a *arrival) Header() *wire.Header   { return &a.header }
func (a *arrival) Direct() bool           { return false }
func (a *arrival) RemoteAddr() netip.Addr { return netip.Addr{} }
func (a *arrival) Reply(*lnd.Tx)          { panic("loopback: Reply to a GET that is not direct") }

func (a *arrival) From() wire.ProcessID {
	return wire.ProcessID{NID: a.header.Src, PID: a.header.SrcPID}
}

func (a *arrival) Accept(id uint64, dst lnd.Buffer) {
	tx := a.claim()
	if tx == nil {
		a.ni.handler.Received(id, lnd.Result{Status: lnd.Canceled})
		return
	}
	lnd.Copy(dst, tx.Payload)
	defer a.ni.handler.Received(id, lnd.Result{})
	a.ni.handler.Sent(tx, lnd.Result{})
}

func (a *arrival) Drop() {
	if tx := a.claim(); tx != nil {
		a.ni.handler.Sent(tx, lnd.Result{})
	}
}

func (a *arrival) claim() *lnd.Tx {
	a.ni.mu.Lock()
	defer a.ni.mu.Unlock()
	delete(a.ni.held, a.id)
	return a.tx
}
