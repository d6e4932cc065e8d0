package rdma

import (
	"errors"
	"time"

	"github.com/lnetgo/lnetgo/internal/o2ibwire"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// A sink is where a peer writes the data of one transfer. It is opened under a key
// of its own, and closed before its owner is told that the data is there.

// memlockWait is how long a sink waits for locked memory that no transfer holds.
const memlockWait = time.Second

var (
	errNoBounce      = errors.New("no bounce buffer is free")
	errMemlockQueued = errors.New("others wait for locked memory")
)

// postSinks answers accepted PUT_REQs.
func (c *conn) postSinks() {
	memlock := &c.ni.driver.memlock
	for t := c.accepted.head; t != nil && c.sends.hasRoom(2); t = c.accepted.head {
		var err error
		if t.receiving { // An abort clears this.
			if err = c.openSink(t, true); err == errNoBounce || err == errNoBudget {
				break
			}
			if c.shouldWaitForMemory(t, err) {
				memlock.Join(c)
				return
			}
		}
		memlock.Leave(c)
		c.leaveBudgetQueue()
		c.accepted.pop()
		if err != nil {
			c.report(t, lnd.Result{Status: lnd.LocalError, Err: hostError(lnd.StageTransfer, err)})
			t.status = statusNoMemory
		}
		if !t.receiving {
			c.addRefusal(t)
			continue
		}
		c.out.Cookie, c.out.DstCookie = t.peerCookie, t.cookie
		c.addMessage(o2ibwire.PutAck, lnd.Buffer{})
	}
	memlock.Leave(c)
	if !c.sends.hasRoom(2) {
		c.leaveBudgetQueue() // It could not take its turn, and would hold the others up.
	}
}

// shouldWaitForMemory reports whether the locked memory that a sink lacks can come free.
func (c *conn) shouldWaitForMemory(t *transfer, err error) bool {
	d := c.ni.driver
	switch {
	case !errors.Is(err, verbs.ErrMemlock):
		return err == errMemlockQueued
	case c.watchdog.age(t.since) >= c.ni.timeout:
		return false
	case d.memlock.Pins() > 0:
		c.watchdog.lastMemoryWait = c.watchdog.ticks
		return true
	}
	for _, a := range d.adapters() {
		a.sinks.Halve()
		a.sources.Halve()
	}
	return c.watchdog.age(max(t.since, c.watchdog.lastMemoryWait)) < memlockWait
}

// openSink lets the peer write to t.data or a bounce buffer, and describes it in c.out.
// The description is exact, since it is what sets the length of a PUT.
func (c *conn) openSink(t *transfer, wait bool) error {
	if !c.takeBudget(t, wait) {
		return errNoBudget
	}
	sink := t.data.First()
	region := c.adapter.account.Find(sink)
	direct := region != nil && len(sink) == t.data.Len()
	var remote verbs.Remote
	var err error
	switch {
	case direct && region.PeerWritable:
		remote = region.Remote(sink)
	case !c.ni.driver.memlock.IsFirst(c):
		c.watchdog.lastMemoryWait, err = c.watchdog.ticks, errMemlockQueued
	case direct:
		remote, err = c.grant(t, sink, region.Key())
	default:
		var ok bool
		if t.loan, ok = c.borrow(&c.sinks, t.data.Len(), wait); !ok {
			c.watchdog.lastMemoryWait = c.watchdog.ticks
			return errNoBounce
		}
		if remote, err = c.grant(t, t.loan.Bytes, t.loan.Key); err != nil {
			c.sinks.giveBack(&t.loan)
		}
	}
	if err != nil {
		return err
	}
	t.direct, t.length = direct, t.data.Len()
	if !direct {
		c.ni.counters.bouncedBytes.Add(uint64(t.length))
	}
	c.setState(t, awaitingData)
	c.out.Sink.Key = remote.Key
	c.out.Sink.Frags = append(c.out.Sink.Frags[:0], o2ibwire.Fragment{Addr: remote.Addr, Length: uint32(t.length)})
	return nil
}

// grant opens a window on sink.
func (c *conn) grant(t *transfer, sink []byte, key uint32) (verbs.Remote, error) {
	if len(c.windows) == 0 {
		window, err := c.qp.NewWindow()
		if err != nil {
			return verbs.Remote{}, err
		}
		c.windows = append(c.windows, window)
	}
	last := len(c.windows) - 1
	remote, err := c.windows[last].Aim(sink, key)
	if err != nil {
		return remote, err
	}
	t.window, c.windows = c.windows[last], c.windows[:last]
	if _, ok := t.window.(verbs.PinningWindow); ok {
		c.ni.driver.memlock.Pinned()
	} else {
		c.addWindowOp(verbs.OpGrant, t.window)
	}
	return remote, nil
}

// closeSink ends a transfer into our memory, once the peer can no longer write.
func (c *conn) closeSink(t *transfer, r lnd.Result) {
	t.result = r
	c.returnBudget(t)
	c.setState(t, revoking)
	switch window := t.window.(type) {
	case nil:
		c.finish(t, r)
	case verbs.PinningWindow:
		if err := window.Unpin(); err != nil {
			c.fail(deviceFailure(c.remote.NID, err))
		} else {
			c.finish(t, r)
		}
	default:
		c.answers.push(t)
	}
}

// recycle takes back a window that is closed.
func (c *conn) recycle(window verbs.Window) {
	c.windows = append(c.windows, window)
	if _, ok := window.(verbs.PinningWindow); ok {
		c.ni.driver.memlock.Unpinned()
	}
}
