package rdma

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/lnetgo/lnetgo/internal/o2ibwire"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// closeAside closes the node on another goroutine, and reports how long that took.
func (n *node) closeAside() <-chan time.Duration {
	took, start := make(chan time.Duration, 1), time.Now()
	go func() {
		_ = n.ni.Close()
		took <- time.Since(start)
	}()
	synctest.Wait()
	return took
}

func TestCloseLetsAKernelsSendsComplete(t *testing.T) {
	subtest(t, "OpenSink", func(r *rig) {
		a, l := r.pair()
		data := pattern(64 << 10)
		ack, _ := l.offer(a, make([]byte, len(data)))
		closed := a.closeAside()
		time.Sleep(100 * time.Millisecond)
		equal(r, "the status of the write", l.write(ack.Sink, 0, data), verbs.Success)
		l.send(putDone(ack, len(data)))
		l.awaitDisconnect()
		next(r, "the end of Close", closed)
		equal(r, "the status of the receive", a.received().Status, lnd.Canceled)
	})
	subtest(t, "EndlessSender", func(r *rig) {
		a, l := r.pair()
		l.offer(a, make([]byte, 64<<10))
		closed := a.closeAside()
		for range 9 {
			time.Sleep(100 * time.Millisecond)
			l.send(o2ibwire.Msg{Type: o2ibwire.Noop})
		}
		equal(r, "the time that Close takes", next(r, "the end of Close", closed), maxLinger)
	})
	subtest(t, "Idle", func(r *rig) {
		a, _ := r.pair()
		time.Sleep(time.Second)
		equal(r, "the time that Close takes", next(r, "the end of Close", a.closeAside()), 0)
	})
}
