// Package loopback is the backend of 0@lo: it hands a node's messages back to it.
package loopback

import (
	"net/netip"
	"slices"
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
	held       []*arrival // handed up and not yet answered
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
	for {
		ni.mu.Lock()
		tx := ni.queue.Pop()
		if tx == nil {
			ni.delivering = false
			ni.mu.Unlock()
			return
		}
		a := &arrival{ni: ni, header: tx.Header, tx: tx}
		ni.held = append(ni.held, a)
		ni.mu.Unlock()
		ni.handler.Arrived(a)
	}
}

// Abort implements lnd.NI. Only a message that a lazy portal holds can be late.
func (ni *NI) Abort(_ wire.ProcessID, id uint64) {
	ni.mu.Lock()
	defer ni.mu.Unlock()
	for _, a := range ni.held {
		if tx := a.tx; tx != nil && tx.ID == id {
			a.tx = nil
			ni.running.Go(func() { ni.handler.Sent(tx, lnd.Result{Status: lnd.Canceled}) })
		}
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
	a.ni.handler.Sent(tx, lnd.Result{})
	a.ni.handler.Received(id, lnd.Result{})
}

func (a *arrival) Drop() {
	if tx := a.claim(); tx != nil {
		a.ni.handler.Sent(tx, lnd.Result{})
	}
}

func (a *arrival) claim() *lnd.Tx {
	a.ni.mu.Lock()
	defer a.ni.mu.Unlock()
	a.ni.held = slices.DeleteFunc(a.ni.held, func(other *arrival) bool { return other == a })
	return a.tx
}
