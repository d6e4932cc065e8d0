//go:build linux && (amd64 || arm64)

package host

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/lnetgo/lnetgo/rdma/internal/abi"
	"github.com/lnetgo/lnetgo/rdma/internal/rdmacm"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// A phase is how far a connection has come. From any of them it can go
// straight to finished or closed.
//
//	resolving -> connecting -> connected -> finished -> closed
//	requested ----------------^
type phase int

const (
	resolving  phase = iota // or resolved; nothing has been sent
	requested               // a peer's request awaits our answer
	connecting              // our request awaits the peer's
	connected               // the peer may regard the connection as established
	finished                // disconnected or rejected
	closed
)

type conn struct {
	stack  *stack
	tag    uint64            // of the id and of the queue pair
	events chan rdmacm.Event // those that report progress, at most three
	endState

	// These are set before the conn is handed out.
	device        atomic.Pointer[device]
	local, remote netip.AddrPort

	mu    sync.Mutex // held across commands, never across a wait for the peer
	id    rdmacm.ID
	phase phase
	qp    *qp
	// owesDisconnect says that the peer has yet to be told of a disconnect.
	owesDisconnect bool
}

// newConn takes over an id.
func (s *stack) newConn(tag uint64, id rdmacm.ID, p phase) (*conn, error) {
	c := &conn{stack: s, tag: tag, id: id, phase: p, events: make(chan rdmacm.Event, 4), endState: newEndState()}
	if err := s.add(tag, c); err != nil {
		_ = id.Destroy()
		return nil, err
	}
	return c, nil
}

func (c *conn) Device() verbs.Device       { return c.device.Load() }
func (c *conn) LocalAddr() netip.AddrPort  { return c.local }
func (c *conn) RemoteAddr() netip.AddrPort { return c.remote }

func (c *conn) handle(e rdmacm.Event) {
	if d := c.device.Load(); d != nil && e.Kind == abi.CMEventDeviceRemoval {
		d.deviceLost(verbs.DeviceRemoved)
	}
	if err := eventError(e); err != nil {
		c.end(err)
		return
	}
	select {
	case c.events <- e:
	default:
	}
}

func (c *conn) deviceLost(d *device) {
	if d == c.device.Load() {
		c.end(verbs.ErrDeviceGone)
	}
}

// await waits for an event of one kind. It counts even if the end came just after.
func (c *conn) await(ctx context.Context, kind uint32) (rdmacm.Event, error) {
	for {
		select {
		case e := <-c.events:
			if e.Kind == kind {
				return e, nil
			}
		case <-c.Done():
			if len(c.events) == 0 {
				return rdmacm.Event{}, c.Err()
			}
		case <-ctx.Done():
			return rdmacm.Event{}, ctx.Err()
		}
	}
}

// step runs f under the lock, if the connection lives and is in one of some phases.
func (c *conn) step(f func() error, allowed ...phase) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.phase == closed {
		return verbs.ErrClosed
	}
	if err := c.Err(); err != nil {
		return err
	}
	if slices.Contains(allowed, c.phase) {
		return f()
	}
	return fmt.Errorf("%w: a step of connection setup is out of order", verbs.ErrBadRequest)
}

func (s *stack) Resolve(ctx context.Context, r verbs.Route) (verbs.Conn, error) {
	if !r.Remote.Addr().Is4() {
		return nil, &verbs.ConnError{Kind: verbs.ErrAddr, Cause: syscall.EAFNOSUPPORT}
	}
	tag := s.tags.Add(1)
	id, err := s.newID(tag)
	if err != nil {
		return nil, err
	}
	c, err := s.newConn(tag, id, resolving)
	if err != nil {
		return nil, err
	}
	if err := c.resolve(ctx, r); err != nil {
		_ = c.Close()
		return nil, err
	}
	return c, nil
}

func (c *conn) resolve(ctx context.Context, r verbs.Route) error {
	timeout := cmp.Or(r.Timeout, 5*time.Second)
	err := c.step(func() (err error) {
		if r.Local, err = c.bindSource(r); err != nil {
			return err
		}
		return refused(verbs.ErrAddr, c.id.ResolveAddr(r.Local, r.Remote, timeout))
	}, resolving)
	if err != nil {
		return err
	}
	if _, err := c.await(ctx, abi.CMEventAddrResolved); err != nil {
		return err
	}
	if err := c.locate(); err != nil {
		return err
	}
	err = c.step(func() error {
		if r.TOS != 0 {
			if err := c.id.SetTOS(r.TOS); err != nil {
				return wrap("set the type of service", err)
			}
		}
		return refused(verbs.ErrRoute, c.id.ResolveRoute(timeout))
	}, resolving)
	if err != nil {
		return err
	}
	_, err = c.await(ctx, abi.CMEventRouteResolved)
	return err
}

// bindSource binds the id to the route's source, if it has one, and returns that.
func (c *conn) bindSource(r verbs.Route) (netip.AddrPort, error) {
	local := r.Local
	if !r.Privileged {
		if !local.IsValid() {
			return local, nil
		}
		if err := c.id.Bind(local); err != nil {
			return local, c.stack.bindError(local, err)
		}
		return local, nil
	}
	err := c.id.SharePort()
	if err != nil {
		return local, wrap("share a source port", err)
	}
	// RoCE derives the UDP source port from this one, so each dial takes another:
	// otherwise ECMP and LAG would put all queue pairs to a peer on one path.
	const lowest, count = 512, 512
	for range count {
		port := uint16(lowest + c.stack.dials.Add(1)%count)
		if port == r.Remote.Port() { // The service's own port is left to a listener.
			continue
		}
		local = netip.AddrPortFrom(cmp.Or(r.Local.Addr(), netip.IPv4Unspecified()), port)
		if err = c.id.Bind(local); err == nil {
			break
		}
		if err = c.stack.bindError(local, err); !errors.Is(err, verbs.ErrAddrInUse) {
			break
		}
	}
	return local, err
}

// refused gives a command's errno the form that the same failure has as an event.
func refused(kind, err error) error {
	if _, ok := err.(syscall.Errno); ok {
		return &verbs.ConnError{Kind: kind, Cause: err}
	}
	return err
}

// locate learns the connection's addresses and device.
func (c *conn) locate() error {
	return c.step(func() error {
		route, err := c.id.Route()
		if err != nil {
			return wrap("query the route", err)
		}
		c.local, c.remote = route.SrcAddr.AddrPort(), route.DstAddr.AddrPort()
		d, err := c.stack.deviceOf(route)
		c.device.Store(d)
		return err
	}, resolving, requested)
}

func (c *conn) NewQP(config verbs.QPConfig) (verbs.QP, error) {
	var q *qp
	err := c.step(func() (err error) {
		if c.qp != nil {
			return fmt.Errorf("%w: the connection has its queue pair", verbs.ErrBadRequest)
		}
		if q, err = c.device.Load().newQP(config, c.tag); err != nil {
			return err
		}
		c.qp = q
		return c.advance(0, abi.StateInit)
	}, resolving, requested)
	if err != nil {
		return nil, err
	}
	return q.asVerbsQP(), nil
}

// advance takes the queue pair through some states, with the path and the
// sequence numbers that the connection manager has worked out.
func (c *conn) advance(ackTimeout uint8, states ...uint32) error {
	for _, state := range states {
		a, err := c.id.QPAttr(state)
		if err != nil { // The peer has given up meanwhile.
			return refused(verbs.ErrConnect, err)
		}
		// The kernel would grant reads and atomics to any peer that asks for them.
		a.QPAccessFlags &= abi.AccessRemoteWrite
		a.MaxRdAtomic, a.MaxDestRdAtomic = 0, 0
		a.QPState, a.Timeout = state, cmp.Or(min(ackTimeout, 31), a.Timeout)
		if err := c.qp.modify(&a); err != nil {
			return &verbs.ConnError{Kind: verbs.ErrConnect, Cause: err}
		}
	}
	return nil
}

// ready checks what Connect and Accept need.
func (c *conn) ready(data []byte, limit int) error {
	if c.qp == nil {
		return fmt.Errorf("%w: the connection has no queue pair", verbs.ErrBadRequest)
	}
	return checkData(data, limit)
}

func (c *conn) Connect(ctx context.Context, p verbs.Params) ([]byte, error) {
	err := c.step(func() error {
		if err := cmp.Or(c.ready(p.Data, verbs.MaxConnectData), ctx.Err()); err != nil {
			return err
		}
		c.phase = connecting
		return refused(verbs.ErrConnect, c.id.Connect(c.qp.Number(), p))
	}, resolving)
	if err != nil {
		return nil, c.failSetup(err)
	}
	answer, err := c.await(ctx, abi.CMEventConnectResponse)
	if err != nil {
		return nil, c.failSetup(err)
	}
	err = c.step(func() error {
		// Only now does the first state come with the right to write.
		if err := c.advance(p.AckTimeout, abi.StateInit, abi.StateRTR, abi.StateRTS); err != nil {
			return err
		}
		c.phase = connected
		return refused(verbs.ErrConnect, c.id.Confirm())
	}, connecting)
	if err != nil {
		return nil, c.failSetup(err)
	}
	return padded(answer.Data, verbs.MaxAcceptData), nil
}

func (c *conn) Accept(ctx context.Context, p verbs.Params) error {
	err := c.step(func() error {
		if err := c.ready(p.Data, verbs.MaxAcceptData); err != nil {
			return err
		}
		if err := c.advance(p.AckTimeout, abi.StateRTR, abi.StateRTS); err != nil {
			return err
		}
		c.phase = connected
		return refused(verbs.ErrConnect, c.id.Accept(c.tag, c.qp.Number(), p))
	}, requested)
	if err == nil {
		_, err = c.await(ctx, abi.CMEventEstablished)
	}
	return c.failSetup(err)
}

// failSetup ends the connection if err is the connection manager's.
func (c *conn) failSetup(err error) error {
	if _, ok := errors.AsType[*verbs.ConnError](err); ok {
		c.end(err)
	}
	return err
}

// confirmed is called when data arrives before the peer's confirmation, which
// may have been lost.
func (c *conn) confirmed() {
	_ = c.step(func() error { return c.id.AssumeConfirmed() }, connected)
}

func (c *conn) Reject(data []byte) error {
	return c.step(func() error {
		if err := checkData(data, verbs.MaxRejectData); err != nil {
			return err
		}
		c.phase = finished
		return wrap("reject a connection", c.id.Reject(data))
	}, requested)
}

func (c *conn) Disconnect() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.phase == closed {
		return verbs.ErrClosed
	}
	c.end(verbs.ErrDisconnected)
	return c.disconnect()
}

func (c *conn) disconnect() (err error) {
	if c.qp != nil && c.phase != finished {
		err = c.qp.Fail()
	}
	c.owesDisconnect = c.owesDisconnect || c.phase == connected
	if c.owesDisconnect && !c.device.Load().cannotSend() {
		c.sendDisconnect()
	}
	c.phase = finished
	if errors.Is(err, verbs.ErrDeviceGone) {
		return nil
	}
	return err
}

func (c *conn) sendDisconnect() {
	if c.owesDisconnect {
		// An accepted request that is not yet confirmed cannot be disconnected, and
		// destroying it sends a reject. The peer may be established by then, and that
		// crashes Lustre 2.15. Either command fails only if there is nothing to do.
		_ = c.id.AssumeConfirmed()
		_ = c.id.Disconnect()
		c.owesDisconnect = false
	}
}

func (c *conn) destroyID() error {
	c.sendDisconnect()
	return wrap("destroy an rdma_cm id", c.id.Destroy())
}

func (c *conn) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.phase == closed {
		return nil
	}
	c.end(verbs.ErrClosed)
	_ = c.disconnect() // Destroying the queue pair stops it in any case.
	c.phase = closed
	var err error
	if c.qp != nil {
		err = c.qp.close()
	}
	if !c.device.Load().deferIfDown(func() { _ = c.destroyID() }) {
		err = errors.Join(err, c.destroyID())
	}
	c.stack.remove(c.tag)
	return err
}
