package rdma

import (
	"context"
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/lnetgo/lnetgo/internal/backend"
	"github.com/lnetgo/lnetgo/internal/o2ibwire"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma/internal/pinned"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

const (
	bufferSize = o2ibwire.MaxMsgSize
	// noopBuffers receive NOOPs, which cost no credit. The protocol allows for two, but
	// a peer counts only those that its adapter has not completed, and we may not have
	// read the earlier ones yet.
	noopBuffers = 6
	// inlineSize covers every control message and a small payload, in four mlx5 blocks.
	inlineSize = 220
)

// A conn is one queue pair to a peer, with a completion queue of its own. It is
// prepared, established and attached by whoever dials or accepts it. From then
// on its poller (poll.go) makes the callbacks and in the end closes it, while any
// goroutine may take mu and post work (post.go).
type conn struct {
	// These do not change once it is attached.
	ni         *ni
	adapter    *adapter
	peer       *peer
	remote     o2ibwire.Endpoint
	from       netip.Addr // of an accepted connection
	id         verbs.Conn
	qp         verbs.QP
	cq         verbs.CQ
	buffers    *pinned.Block // to receive into, then to send from
	queueBytes int           // what the adapter pins for the two queues
	depth      int
	inline     int

	// Its poller writes these, under ni.mu.
	epoch          *epoch
	reportedSilent bool

	failure    atomic.Pointer[failure] // nil while it works
	woken      atomic.Bool             // its poller has other work than completions
	epochEnded atomic.Bool             // its epoch has ended

	mu       sync.Mutex
	closed   bool // nothing but unanswered headers is left
	credits  credits
	sends    sendQueue
	recvs    recvQueue
	watchdog watchdog
	in, out  o2ibwire.Msg

	events     []event     // callbacks to make
	delivering *delivery   // not nil while the poller makes callbacks; it posts afterwards
	backlogged bool        // a replaced poller is still in a callback
	backlog    []*transfer // arrivals that wait for it

	queue     lnd.Queue     // messages that wait for a credit
	answers   transferQueue // refusals to send and windows to close
	accepted  transferQueue // PUT_REQs that wait for a sink
	writes    transferQueue // data to write
	transfers transferTable
	windows   []verbs.Window // closed ones
	sources   poolClient
	sinks     poolClient

	awaitsBudget bool // it has a place in the line for the adapter's budget
}

// newConn admits a connection on the present adapter. It was accepted from that
// address or, with the zero Addr, is dialled. The caller holds ni.mu.
func (n *ni) newConn(id verbs.Conn, from netip.Addr) (*conn, error) {
	if down := n.unusable(); down != nil {
		return nil, down.err
	}
	if full := n.endpoint.admission.Admit(from); full != nil {
		return nil, &lnd.Error{Stage: lnd.StageConnect, Err: full}
	}
	c := &conn{ni: n, adapter: n.adapter.Load(), id: id, from: from}
	c.adapter.conns.Add(1)
	n.counters.Add(backend.Connections, 1)
	return c, nil
}

// releaseConn undoes newConn. The caller holds ni.mu.
func (n *ni) releaseConn(c *conn) {
	delete(n.closing, c)
	n.endpoint.admission.Release(c.from)
	n.counters.Add(backend.Connections, -1)
	c.adapter.conns.Done()
}

// bufferCounts returns how many message buffers a connection of that depth has.
func bufferCounts(depth int) (recvs, sends int) { return 2*depth + noopBuffers, 2 * depth }

func bufferBytes(depth int) int {
	recvs, sends := bufferCounts(depth)
	return (recvs + sends) * bufferSize
}

// prepare makes the queues and posts the receive buffers, for at most that depth.
func (c *conn) prepare(ctx context.Context, depth int) error {
	n, a, device := c.ni, c.adapter, c.id.Device()
	info := device.Info()
	if device != a.device {
		n.suspectMove()
		return fmt.Errorf("the path to %s leads through %s, and %s is on %s", c.id.RemoteAddr().Addr(), info.Name, n.local.NID, a.device.Info().Name)
	}
	recvs, slots := bufferCounts(depth)
	config := verbs.QPConfig{Sends: min(8*max(depth, kernelDepth), info.MaxSends, info.MaxCQ-recvs), Recvs: recvs, Inline: min(inlineSize, info.MaxInline)}
	vector := int(n.vectors.Add(1)-1) % info.Vectors
	err := n.withMemory(ctx, func() (err error) {
		if c.buffers == nil {
			if c.buffers, err = a.account.Allocate(bufferBytes(depth)); err != nil {
				return err
			}
		}
		if pinner, ok := device.(verbs.QueuePinner); ok && c.queueBytes == 0 {
			size := pinner.QueueBytes(config, config.Sends+config.Recvs)
			if err = a.account.Charge(size); err != nil {
				return err
			}
			c.queueBytes = size
		}
		if c.cq == nil {
			if config.CQ, err = device.NewCQ(config.Sends+config.Recvs, vector); err != nil {
				return err
			}
			c.cq = config.CQ
		}
		c.qp, err = c.id.NewQP(config)
		return err
	})
	if err != nil {
		return err
	}
	c.inline = config.Inline
	c.sources.pool, c.sinks.pool = a.sources, a.sinks
	c.sends = sendQueue{work: make([]work, config.Sends), slots: c.buffers.Bytes[recvs*bufferSize:], freeSlots: slots}
	c.recvs.posted = make([]bool, recvs)
	for i := range recvs {
		c.repost(i)
	}
	return c.postRecvs()
}

// establish adopts what the handshake has settled. With shallow, the depth may be
// less than the peer's own.
func (c *conn) establish(remote o2ibwire.Endpoint, agreed o2ibwire.ConnParams, shallow bool) {
	c.remote, c.depth = remote, int(agreed.QueueDepth)
	c.credits = credits{ours: c.depth, reserved: c.depth, theirs: c.depth}
	if shallow && isOldRelease(agreed.MaxFrags) && c.depth > 2*keptCredits {
		c.credits.kept = keptCredits
	}
	c.out.Src, c.out.Dst = c.ni.local, remote
}

// close releases a connection that holds no message.
func (c *conn) close() {
	_ = c.id.Close()
	c.freeQueues()
	c.ni.mu.Lock()
	defer c.ni.mu.Unlock()
	c.ni.releaseConn(c)
}

func (c *conn) freeQueues() {
	if c.cq != nil {
		_ = c.cq.Close()
	}
	if c.buffers != nil {
		c.buffers.Free()
	}
	c.adapter.account.Refund(c.queueBytes)
	c.queueBytes = 0
}

// Wake makes the poller look for work.
func (c *conn) Wake() {
	if !c.woken.Swap(true) {
		c.cq.Wake()
	}
}

// fail ends the connection. The first cause stands, unless it is provisional. It may
// be called with or without any lock.
func (c *conn) fail(f *failure) {
	if old := c.failure.Load(); old == nil || old.provisional && !f.provisional && f.status != lnd.Canceled {
		c.failure.CompareAndSwap(old, f)
	}
	c.Wake()
}

func (c *conn) hasFailed() bool { return c.failure.Load() != nil }

// checkEnded fails the connection if the connection manager has reported its end,
// which watch may not have seen yet. It reports whether the connection has failed.
func (c *conn) checkEnded() bool {
	select {
	case <-c.id.Done():
		if !c.hasFailed() {
			c.fail(deviceFailure(c.remote.NID, c.id.Err()))
		}
	default:
	}
	return c.hasFailed()
}

// watchPoller makes sure that a blocked callback does not hold up the teardown.
func (c *conn) watchPoller() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.delivering != nil {
		c.runWatchdog()
	}
}

// watch waits for the connection manager to report the end, as it does at the
// latest when the connection is closed.
func (c *conn) watch() {
	<-c.id.Done()
	c.checkEnded()
	c.watchPoller()
}

// protocolError ends the connection to a peer that has broken the protocol.
func (c *conn) protocolError(format string, args ...any) {
	c.ni.counters.Add(backend.ProtocolErrors, 1)
	c.recvs.ignoreRest = true
	c.fail(transferFailure(lnd.RemoteError, "%w from %s: %w", ErrProtocol, c.remote.NID, fmt.Errorf(format, args...)))
}

// unlock posts whatever the holder of mu has made possible, and releases it.
func (c *conn) unlock() {
	if c.delivering == nil {
		c.post()
	} else if !c.watchdog.running {
		c.runWatchdog() // The timer notices if the callback blocks.
	}
	wake := len(c.events) > 0
	c.mu.Unlock()
	if wake {
		c.Wake()
	}
}

// send queues a message, unless the connection has failed.
func (c *conn) send(tx *lnd.Tx) bool {
	c.mu.Lock()
	if c.hasFailed() {
		c.mu.Unlock()
		return false
	}
	if c.queue.Len() == 0 {
		c.watchdog.lastDequeue = c.watchdog.ticks
	}
	c.queue.Push(tx)
	if !tx.Lone && c.sends.signalled >= 2 {
		// The adapter has work to go on with, and its next completion will post
		// this message along with those that follow it.
		c.mu.Unlock()
	} else {
		c.unlock()
	}
	return true
}

func (c *conn) nudge() {
	c.mu.Lock()
	defer c.unlock()
	c.watchdog.probe = true
}
