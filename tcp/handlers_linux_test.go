package tcp_test

import (
	"fmt"
	"sync/atomic"
	"testing"

	"github.com/lnetgo/lnetgo/internal/sockwire"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/wire"
)

// A waiter is a node whose next callback of one kind waits until the test ends.
type waiter struct {
	*node
	kind             atomic.Value // the callback's name
	entered, release chan struct{}
}

func (w *waiter) wait(kind string) {
	if w.kind.CompareAndSwap(kind, "") {
		close(w.entered)
		<-w.release
	}
}

func (w *waiter) Arrived(rx lnd.Rx)                { w.wait("Arrived"); w.node.Arrived(rx) }
func (w *waiter) Received(id uint64, r lnd.Result) { w.node.Received(id, r); w.wait("Received") }
func (w *waiter) Sent(tx *lnd.Tx, r lnd.Result)    { w.node.Sent(tx, r); w.wait("Sent") }

func TestWaitingCallbackHoldsUpNoSend(t *testing.T) {
	for _, kind := range []string{"Arrived", "Received", "Sent"} {
		for _, busyPoll := range []bool{false, true} {
			t.Run(fmt.Sprint(kind, "/BusyPoll=", busyPoll), func(t *testing.T) {
				config := server(loopbackNID())
				n := newNode(t, &tcp.Driver{Port: testenv.FreePort(t), BusyPoll: busyPoll}, config)
				w := &waiter{node: n, entered: make(chan struct{}), release: make(chan struct{})}
				w.kind.Store(kind)
				var err error
				if n.NI, err = n.driver.Open(t.Context(), config, w); err != nil {
					t.Fatal(err)
				}
				defer n.Close()
				defer close(w.release)
				hello := kernelHello(loopbackNID())
				control, bulkOut := dialIn(n, hello), dialIn(n, withType(hello, sockwire.ConnBulkOut))
				control.put(1)
				if kind != "Arrived" {
					n.wantMessage(1)
				}

				// With Sent, the first of these waits and the others are behind it.
				if kind != "Sent" {
					next(t, w.entered, "the callback")
				}
				for range 3 {
					for range 10 {
						n.start(control.id(), 10)
					}
					for range 10 {
						n.wantSent()
						control.wantPut(10)
					}
				}
				next(t, w.entered, "the callback")

				// Another connection is still read, and its cookies are returned.
				bulkOut.putWithCookie(5000, 7)
				n.wantMessage(5000)
				bulkOut.wantZCAck(7)

				// The peer reads no more, so only Abort or Disconnect can end all of these.
				const count = 40
				for _, end := range []func(*lnd.Tx){
					func(tx *lnd.Tx) { n.Abort(tx.Peer, tx.ID) },
					func(tx *lnd.Tx) { n.Disconnect(tx.Peer) },
				} {
					var sends []*lnd.Tx
					for range count {
						sends = append(sends, n.start(control.id(), wire.MTU))
					}
					for _, tx := range sends {
						end(tx)
					}
					for range count {
						n.result()
					}
				}
			})
		}
	}
}

// The transport takes a buffer back from a host that sends its payload too slowly.
func TestAbortFreesATrickledReceive(t *testing.T) {
	n := newServer(t, &tcp.Driver{})
	n.hold.Store(true)
	s := dialIn(n, kernelHello(loopbackNID()))
	frame := s.bytesOf(s.putFrame(8192))
	s.write(frame[:100])
	id := n.accept(next(t, n.held, "the header"))
	s.write(frame[100:101])
	n.Abort(s.id(), id)
	if m := next(t, n.messages, "the end of the receive"); m.result.Status != lnd.Canceled {
		t.Errorf("it ended with %+v", m.result)
	}
	n.hold.Store(false)
	s.write(frame[101:])
	s.put(3)
	n.wantMessage(3)
}
