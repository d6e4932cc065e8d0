package rdma

import (
	"runtime"
	"syscall"
	"time"

	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

const (
	pollBatch = 64
	// spinTime is how long a busy-polling connection spins after its last message.
	spinTime = 2 * time.Second
)

// A poller is the state that a connection's goroutine has to itself.
type poller struct {
	*conn
	batch      []verbs.Completion
	delivery   delivery
	inCallback bool
}

// run is the connection's goroutine. It ends when the connection is torn down, or
// when it has been replaced; see deliver.go.
func (c *conn) run() {
	p := &poller{conn: c, batch: make([]verbs.Completion, pollBatch)}
	defer p.survive()
	c.woken.Store(true) // Messages may have waited for the dial, or events for a takeover.
	for !c.hasFailed() {
		n, err := p.next()
		if err != nil {
			c.fail(deviceFailure(c.remote.NID, err))
		}
		c.woken.Store(false)
		if c.epochEnded.Load() && c.epochEnded.Swap(false) {
			c.ni.renewEpoch(c)
		}
		if !p.handle(p.batch[:n]) {
			return
		}
	}
	p.tearDown()
}

// next waits until there are completions, or the connection is woken.
func (p *poller) next() (n int, err error) {
	for spin := p.ni.driver.BusyPoll; ; spin = false {
		if n, err = p.cq.Poll(p.batch); n > 0 || err != nil || p.woken.Load() {
			return n, err
		}
		if spin {
			if n, err = p.spin(); n > 0 || err != nil || p.woken.Load() {
				return n, err
			}
		}
		if err = p.cq.Arm(); err != nil {
			return 0, err
		}
		if n, err = p.cq.Poll(p.batch); n > 0 || err != nil || p.woken.Load() {
			return n, err
		}
		if err = p.cq.Wait(); err != nil {
			return 0, err
		}
	}
}

// spin polls for a while, if there is a processor to spare.
func (p *poller) spin() (n int, err error) {
	spinners := &p.ni.driver.spinners
	defer spinners.Add(-1)
	if int(spinners.Add(1)) > p.ni.maxSpinners {
		return 0, nil
	}
	for began := time.Now(); time.Since(began) < spinTime; runtime.Gosched() {
		for range 256 {
			if n, err = p.cq.Poll(p.batch); n > 0 || err != nil || p.woken.Load() {
				return n, err
			}
		}
	}
	return 0, nil
}

// handle takes in a batch of completions and makes its callbacks. Whatever those
// send leaves afterwards, with one doorbell. It returns false if the poller has been
// replaced meanwhile.
func (p *poller) handle(batch []verbs.Completion) bool {
	p.mu.Lock()
	if !p.watchdog.running && len(batch) > 0 {
		wakeMonitor()
	}
	for i := range batch {
		p.complete(&batch[i])
	}
	if p.watchdog.due {
		p.watchdog.due = false
		p.tick()
	}
	if p.hasFailed() {
		p.watchdog.timer.Reset(tickTime) // The teardown must not wait for a blocked callback.
	}
	if !p.deliver() {
		return false
	}
	silent := p.watchdog.silent
	p.unlock()
	if silent != p.reportedSilent {
		p.ni.setSilent(p.conn, silent)
	}
	return true
}

// wakeMonitor makes an ordinary system call, which wakes the Go runtime's monitor
// thread. The verbs' raw calls do not, and in an idle process that thread preempts
// nothing until the next timer. A running watchdog supplies such a timer.
func wakeMonitor() { _, _ = syscall.Read(-1, nil) }

func (c *conn) complete(done *verbs.Completion) {
	ok := done.QP == c.qp.Number()
	switch {
	case done.Status != verbs.Success:
		if f := c.failure.Load(); f == nil || f.provisional && done.Status != verbs.Flushed {
			c.fail(deviceFailure(c.remote.NID, done.Err()))
		}
		return
	case ok && done.ID&recvID != 0:
		ok = c.receive(done.ID&^recvID, int(done.Bytes))
	case ok:
		ok = c.retire(done.ID)
	}
	if !ok {
		c.recvs.ignoreRest = true
		c.fail(deviceFailure(c.remote.NID, verbs.UnexpectedCompletion))
	}
	c.watchdog.lastCompletion, c.watchdog.progressed, c.watchdog.silent = c.watchdog.ticks, true, false
}
