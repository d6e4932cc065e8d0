package roce

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"syscall"

	"github.com/lnetgo/lnetgo/internal/rocewire"
	"github.com/lnetgo/lnetgo/rdma/internal/roce/cm"
	"github.com/lnetgo/lnetgo/rdma/internal/roce/rc"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// ackTimeout is 0.54 s. With 6 retries, either side bears a pause of 3.7 s in the other.
const ackTimeout rocewire.Timeout = 17

// A conn joins a connection of the manager to a queue pair.
type conn struct {
	device        *device
	local, remote netip.AddrPort
	class         uint8
	mtu           int  // that a dial asks for
	requested     bool // by the peer
	established   chan struct{}
	done          chan struct{}

	// adapter.mu guards the rest.
	err      error    // set before done is closed
	cm       *cm.Conn // nil until a dial connects
	qp       *qp
	answered bool // Connect, Accept or Reject was called
	closed   bool
}

// newConn is called with adapter.mu held.
func (d *device) newConn(local, remote netip.AddrPort, class uint8) (*conn, error) {
	if class&ecnBits == ecnBits {
		class-- // only a switch may say that it met congestion
	}
	c := &conn{device: d, local: local, remote: remote, class: class, established: make(chan struct{}), done: make(chan struct{})}
	if err := d.stack.own(c); err != nil {
		return nil, err
	}
	d.adapter.conns[c] = struct{}{}
	return c, nil
}

// Resolve implements verbs.Stack. It only looks the route up: a host that does not
// answer ARP fails Connect, with verbs.ErrAddr.
func (s *Stack) Resolve(ctx context.Context, r verbs.Route) (verbs.Conn, error) {
	d, err := s.device(r.Local.Addr())
	if err = cmp.Or(err, ctx.Err()); err != nil {
		return nil, err
	}
	if !r.Remote.Addr().Is4() {
		return nil, &verbs.ConnError{Kind: verbs.ErrAddr, Cause: syscall.EAFNOSUPPORT}
	}
	a := d.adapter
	if err := a.check.repeat(now()); err != nil {
		return nil, err
	}
	linkMTU, err := a.link.RouteMTU(r.Remote.Addr())
	if errno, ok := err.(syscall.Errno); ok {
		return nil, &verbs.ConnError{Kind: verbs.ErrAddr, Cause: errno}
	} else if err != nil {
		return nil, err
	} else if rocewire.PathMTU(linkMTU) == 0 {
		return nil, &verbs.ConnError{Kind: verbs.ErrRoute, Cause: syscall.EMSGSIZE}
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	port := r.Local.Port()
	if r.Privileged {
		for port = firstOpenPort - 1; port > 1 && (a.ports[port] != nil || port == r.Remote.Port()); {
			port--
		}
	}
	local, err := a.freePort(port)
	if err != nil {
		return nil, err
	}
	c, err := d.newConn(local, r.Remote, r.TOS)
	if err != nil {
		return nil, err
	}
	c.mtu = rocewire.PathMTU(linkMTU)
	return c, nil
}

func (c *conn) Device() verbs.Device       { return c.device }
func (c *conn) LocalAddr() netip.AddrPort  { return c.local }
func (c *conn) RemoteAddr() netip.AddrPort { return c.remote }
func (c *conn) Done() <-chan struct{}      { return c.done }

func (c *conn) Err() error {
	select {
	case <-c.done:
		return c.err
	default:
		return nil
	}
}

// step runs f under the adapter's lock, if the connection lives and awaits its answer.
func (c *conn) step(f func(a *adapter) error) error {
	a := c.device.adapter
	a.mu.Lock()
	defer a.unlock()
	switch {
	case c.closed:
		return verbs.ErrClosed
	case c.err != nil:
		return c.err
	case c.answered:
		return errOutOfOrder
	}
	return f(a)
}

var errOutOfOrder = fmt.Errorf("%w: a step of connection setup is out of order", verbs.ErrBadRequest)

func (c *conn) NewQP(config verbs.QPConfig) (verbs.QP, error) {
	info := c.device.Info()
	queue, ok := config.CQ.(*cq)
	if !ok || queue.device != c.device {
		return nil, fmt.Errorf("%w: the completion queue is of another device", verbs.ErrBadRequest)
	}
	if err := cmp.Or(checkRange("sends", config.Sends, 1, info.MaxSends), checkRange("receives", config.Recvs, 1, info.MaxRecvs),
		checkRange("inline bytes", config.Inline, 0, info.MaxInline)); err != nil {
		return nil, err
	}
	q := &qp{conn: c, device: c.device, cq: queue, peer: c.remote.Addr().As4(), inline: config.Inline}
	q.rc = rc.New(config, q, &c.device.adapter.counters.rc)
	q.timer.init(q.tick)
	err := c.step(func(a *adapter) (err error) {
		if c.qp != nil {
			return errOutOfOrder
		}
		if q.path, err = a.link.NewPath(c.remote.Addr(), c.class); err != nil {
			return err
		}
		if err := queue.attach(); err != nil {
			return errors.Join(err, q.path.Close())
		}
		const firstOrdinary, multicast = 0x100, rocewire.Mask24
		for q.number == 0 || a.qps[q.number] != nil {
			q.number = firstOrdinary + rand.Uint32N(multicast-firstOrdinary)
		}
		c.qp, a.qps[q.number] = q, q
		return nil
	})
	if err != nil {
		return nil, err
	}
	return q, nil
}

// answer checks what Connect, Accept and Reject need, and lets only one of them pass.
func (c *conn) answer(inOrder bool, data []byte, limit int) error {
	if !inOrder {
		return errOutOfOrder
	}
	err := checkRange("bytes of private data", len(data), 0, limit)
	c.answered = err == nil
	return err
}

func (c *conn) Connect(ctx context.Context, p verbs.Params) ([]byte, error) {
	err := c.step(func(a *adapter) error {
		if err := cmp.Or(ctx.Err(), c.answer(c.qp != nil && !c.requested, p.Data, verbs.MaxConnectData)); err != nil {
			return err
		}
		c.cm = a.manager.Dial(now(), &rocewire.CM{
			QPN: c.qp.number, RNRRetries: min(p.RNRRetries, 7), Private: p.Data,
			Timeout: cmp.Or(rocewire.Timeout(min(p.AckTimeout, 31)), ackTimeout),
			Request: rocewire.Request{
				Service: rocewire.TCPService | uint64(c.remote.Port()), Src: c.local, Dst: c.remote.Addr(),
				Retries: min(p.Retries, 7), MTU: c.mtu, Class: c.class,
				FlowLabel: uint32(c.qp.path.Port() & 0x3fff), // from which mlx5 derives the same source port
			},
		}, c)
		return nil
	})
	if err == nil {
		err = c.await(ctx)
	}
	if err != nil {
		return nil, err
	}
	return c.cm.Reply.Private, nil
}

func (c *conn) Accept(ctx context.Context, p verbs.Params) error {
	err := c.step(func(*adapter) error {
		if err := c.answer(c.qp != nil && c.requested, p.Data, verbs.MaxAcceptData); err != nil {
			return err
		}
		p.RNRRetries = min(p.RNRRetries, 7)
		c.cm.Accept(now(), c.qp.number, p, c.startQP)
		return nil
	})
	if err != nil {
		return err
	}
	return c.await(ctx)
}

// await waits for the connection to be established. That counts even if it ended just after.
func (c *conn) await(ctx context.Context) error {
	select {
	case <-c.established:
	case <-c.done:
	case <-ctx.Done():
	}
	select {
	case <-c.established:
		return nil
	default:
		return cmp.Or(c.Err(), ctx.Err())
	}
}

func (c *conn) startQP() {
	request, ours, peer := &c.cm.Request, c.cm.Ours(), c.cm.Peer()
	c.device.adapter.counters.pathMTU.Store(uint32(request.MTU))
	c.qp.start(rc.Terms{
		PeerQP: peer.QPN, SendPSN: peer.PSN, RecvPSN: ours.PSN, MTU: request.MTU,
		JoinACKs: c.cm.PeerIsOurs(), Segments: c.qp.path.Start(request.MTU),
		// A timeout that suits an adapter would fail a process that is only busy.
		Retries: request.Retries, AckTimeout: max(request.Timeout, ackTimeout).Duration(), RNRRetries: peer.RNRRetries,
	}, c.requested)
}

// Established implements cm.Owner.
func (c *conn) Established() {
	if !c.requested {
		c.startQP()
	}
	close(c.established)
}

// Ended implements cm.Owner. The first cause stands.
func (c *conn) Ended(err error) {
	if c.err == nil {
		c.err = err
		close(c.done)
	}
}

// confirm is called when data arrives, which may be before the peer's confirmation.
func (c *conn) confirm() {
	a := c.device.adapter
	a.mu.Lock()
	defer a.mu.Unlock()
	c.cm.Confirm()
}

func (c *conn) Reject(data []byte) error {
	return c.step(func(*adapter) error {
		if err := c.answer(c.requested, data, verbs.MaxRejectData); err != nil {
			return err
		}
		c.cm.Reject(now(), rocewire.ReasonConsumer, data)
		return nil
	})
}

func (c *conn) Disconnect() error {
	a := c.device.adapter
	a.mu.Lock()
	defer a.unlock()
	if c.closed {
		return verbs.ErrClosed
	}
	c.disconnect(verbs.ErrDisconnected)
	return nil
}

func (c *conn) disconnect(cause error) {
	c.Ended(cause)
	if c.qp != nil {
		_ = c.qp.Fail()
	}
	if c.cm != nil {
		c.cm.Close(now())
	}
}

func (c *conn) Close() error {
	a := c.device.adapter
	a.mu.Lock()
	defer a.unlock()
	return c.close()
}

func (c *conn) close() error {
	if c.closed {
		return nil
	}
	c.closed = true
	c.disconnect(verbs.ErrClosed)
	delete(c.device.adapter.conns, c)
	c.device.stack.disown(c)
	if c.qp == nil {
		return nil
	}
	delete(c.device.adapter.qps, c.qp.number)
	return c.qp.close()
}
