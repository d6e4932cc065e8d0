package verbstest

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

const firstOpenPort = 1024

// A binding holds a port. If it has requests, it is a Listener.
type binding struct {
	host     *Host
	stack    *stack // nil for a kernel's
	module   string
	port     uint16
	adapter  int
	requests chan *conn
}

func (s *stack) bind(local netip.AddrPort) (*binding, error) {
	h, port := s.host, local.Port()
	if err := s.holds(local.Addr()); err != nil {
		return nil, err
	}
	switch {
	case port == 0:
		port = h.pickPort()
	case port < firstOpenPort && h.unprivileged:
		return nil, &verbs.HostError{Kind: verbs.ErrPrivilege, Detail: "binding " + local.String()}
	case h.binding(port) != nil:
		return nil, &verbs.HostError{Kind: verbs.ErrAddrInUse, Detail: local.String()}
	}
	b := &binding{host: h, stack: s, port: port, adapter: h.adapter}
	h.bindings = append(h.bindings, b)
	s.count(1)
	return b, nil
}

func (h *Host) pickPort() uint16 {
	h.nextPort = max(h.nextPort+1, 32768)
	return h.nextPort
}

func (h *Host) binding(port uint16) *binding {
	if i := slices.IndexFunc(h.bindings, func(b *binding) bool { return b.port == port }); i >= 0 {
		return h.bindings[i]
	}
	return nil
}

func (s *stack) Listen(local netip.AddrPort) (verbs.Listener, error) {
	defer s.fabric.lock()()
	b, err := s.bind(local)
	if err != nil {
		return nil, err
	}
	b.requests = make(chan *conn, 4096)
	return b, nil
}

func (s *stack) Reserve(local netip.AddrPort) (release func(), err error) {
	defer s.fabric.lock()()
	b, err := s.bind(local)
	if err != nil {
		return nil, err
	}
	return func() { _ = b.Close() }, nil
}

func (b *binding) Addr() netip.AddrPort { return netip.AddrPortFrom(b.host.addr, b.port) }

func (b *binding) Next() (verbs.Conn, []byte, error) {
	c, ok := <-b.requests
	if !ok {
		return nil, nil, verbs.ErrClosed
	}
	return c, c.data, nil
}

func (b *binding) Close() error {
	defer b.host.fabric.lock()()
	if b.host.binding(b.port) != b {
		return nil
	}
	b.host.bindings = remove(b.host.bindings, b)
	b.stack.count(-1)
	if b.requests != nil {
		close(b.requests)
		for c := range b.requests {
			c.close()
		}
	}
	return nil
}

func (s *stack) Endpoints(local netip.Addr) (list []verbs.Endpoint, err error) {
	defer s.fabric.lock()()
	if err := s.holds(local); err != nil {
		return nil, err
	}
	for _, b := range s.host.bindings {
		e := verbs.Endpoint{Local: b.Addr(), Listening: b.requests != nil || b.stack == nil, Module: b.module}
		if b.stack != nil {
			e.PID = b.stack.pid
		}
		list = append(list, e)
	}
	for _, c := range s.host.conns {
		list = append(list, verbs.Endpoint{Local: c.local, Remote: c.remote, PID: c.stack.pid})
	}
	return list, nil
}

type conn struct {
	stack         *stack
	fabric        *Fabric
	local, remote netip.AddrPort
	adapter       int
	peer          *conn
	qp            *qp
	data          []byte        // the peer's private data
	established   chan struct{} // closed when the peer accepts
	connected     bool
	disconnected  bool // by this side
	done          chan struct{}
	err           error
	closed        bool
}

func (s *stack) newConn(local, remote netip.AddrPort) *conn {
	c := &conn{stack: s, adapter: s.host.adapter, fabric: s.fabric, local: local, remote: remote, established: make(chan struct{}), done: make(chan struct{})}
	s.host.conns = append(s.host.conns, c)
	s.count(1)
	return c
}

// await waits, with the lock held before and after, until h reaches addr.
func (h *Host) await(ctx context.Context, addr netip.Addr, limit time.Duration, late error) error {
	f := h.fabric
	timer := time.NewTimer(limit)
	defer timer.Stop()
	var err error
	for err == nil && !h.reaches(f.hosts[addr]) {
		changed := f.changed
		f.mu.Unlock()
		select {
		case <-changed:
		case <-timer.C:
			err = late
		case <-ctx.Done():
			err = ctx.Err()
		}
		f.mu.Lock()
	}
	return err
}

// Resolve finds any host that exists, even one that is cut off, as a cache would.
func (s *stack) Resolve(ctx context.Context, r verbs.Route) (verbs.Conn, error) {
	defer s.fabric.lock()()
	h, to := s.host, r.Remote.Addr()
	h.stats.LastRoute = r
	if err := cmp.Or(s.holds(r.Local.Addr()), ctx.Err()); err != nil {
		return nil, err
	}
	port := h.pickPort()
	if r.Privileged {
		if h.unprivileged {
			return nil, &verbs.HostError{Kind: verbs.ErrPrivilege, Detail: "binding a port below 1024"}
		}
		port = firstOpenPort - 1
	}
	if !netip.PrefixFrom(h.addr, 16).Contains(to) {
		return nil, &verbs.ConnError{Kind: verbs.ErrAddr, Cause: syscall.ENETUNREACH}
	}
	if s.fabric.hosts[to] == nil {
		if err := h.await(ctx, to, cmp.Or(r.Timeout, 5*time.Second), &verbs.ConnError{Kind: verbs.ErrAddr, Cause: syscall.ETIMEDOUT}); err != nil {
			return nil, err
		}
	}
	return s.newConn(netip.AddrPortFrom(h.addr, port), r.Remote), nil
}

func (c *conn) Device() verbs.Device       { return device{c.stack, c.adapter} }
func (c *conn) LocalAddr() netip.AddrPort  { return c.local }
func (c *conn) RemoteAddr() netip.AddrPort { return c.remote }
func (c *conn) Done() <-chan struct{}      { return c.done }

func (c *conn) Err() error {
	defer c.fabric.lock()()
	return c.err
}

func (c *conn) end(err error) {
	if c.err == nil {
		c.err = err
		close(c.done)
	}
}

func (c *conn) padded(data []byte, size int) []byte {
	if len(data) > size {
		c.fabric.mistake(Misuse, "%d bytes of private data, where %d fit", len(data), size)
	}
	padded := make([]byte, size)
	copy(padded, data)
	return padded
}

func (c *conn) ready() error {
	if c.qp == nil && c.err == nil {
		c.fabric.mistake(Misuse, "a connection is set up without a queue pair")
		return verbs.ErrBadRequest
	}
	return c.err
}

func (c *conn) Connect(ctx context.Context, p verbs.Params) ([]byte, error) {
	if err := c.request(ctx, p); err != nil {
		return nil, err
	}
	select {
	case <-c.established:
	case <-c.done:
	case <-ctx.Done():
	}
	defer c.fabric.lock()()
	if c.connected {
		return c.data, nil
	}
	if c.err == nil {
		c.refuse(verbs.ReasonTimeout, nil)
		c.end(ctx.Err())
	}
	return nil, c.err
}

func (c *conn) request(ctx context.Context, p verbs.Params) error {
	defer c.fabric.lock()()
	h := c.stack.host
	if err := c.ready(); err != nil {
		return err
	}
	h.stats.Requests++
	if err := h.await(ctx, c.remote.Addr(), UnreachableTime, &verbs.ConnError{Kind: verbs.ErrUnreachable, Cause: syscall.ETIMEDOUT}); err != nil {
		c.end(err)
	} else if b := c.fabric.hosts[c.remote.Addr()].binding(c.remote.Port()); b == nil || b.requests == nil || b.adapter != b.host.adapter {
		c.end(&verbs.ConnError{Kind: verbs.ErrRejected, Reason: verbs.ReasonNoListener})
	} else if c.err == nil {
		c.peer = b.stack.newConn(c.remote, c.local)
		c.peer.peer, c.peer.data = c, c.padded(p.Data, verbs.MaxConnectData)
		b.requests <- c.peer
	}
	return c.err
}

func (c *conn) Accept(ctx context.Context, p verbs.Params) error {
	defer c.fabric.lock()()
	if err := c.ready(); err != nil {
		return err
	}
	h := c.stack.host
	if err := h.await(ctx, c.remote.Addr(), UnreachableTime, &verbs.ConnError{Kind: verbs.ErrUnreachable, Cause: syscall.ETIMEDOUT}); err != nil {
		c.end(err)
	}
	if c.peer.stack.host.stalling && c.err == nil {
		c.fabric.mu.Unlock()
		select {
		case <-ctx.Done():
		case <-c.done:
		}
		c.fabric.mu.Lock()
		c.end(ctx.Err())
	}
	if c.err == nil {
		c.connected, c.peer.connected = true, true
		c.peer.data = c.padded(p.Data, verbs.MaxAcceptData)
		close(c.peer.established)
	}
	return c.err
}

func (c *conn) Reject(data []byte) error { return c.RejectAs(verbs.ReasonConsumer, data) }

// RejectAs is Reject with a reason that only a connection manager would give.
func (c *conn) RejectAs(reason int, data []byte) error {
	defer c.fabric.lock()()
	if c.connected {
		c.fabric.mistake(Misuse, "an established connection is rejected, which crashes Lustre 2.15")
	}
	if c.err != nil {
		return c.err
	}
	c.refuse(reason, data)
	return nil
}

func (c *conn) refuse(reason int, data []byte) {
	if c.peer != nil {
		c.peer.end(&verbs.ConnError{Kind: verbs.ErrRejected, Reason: reason, Data: c.padded(data, verbs.MaxRejectData)})
	}
}

func (c *conn) Disconnect() error {
	defer c.fabric.lock()()
	if c.closed {
		return verbs.ErrClosed
	}
	c.disconnect()
	return nil
}

func (c *conn) disconnect() {
	if c.qp != nil {
		c.qp.fail()
	}
	if c.connected {
		c.disconnected = true
		c.peer.passDisconnect()
		c.end(verbs.ErrDisconnected)
	}
}

// passDisconnect tells c that its peer has gone, once the news can reach it.
func (c *conn) passDisconnect() {
	if c.connected && c.peer.disconnected && c.stack.host.reaches(c.peer.stack.host) {
		c.end(verbs.ErrDisconnected)
	}
}

func (c *conn) Close() error {
	defer c.fabric.lock()()
	c.close()
	return nil
}

func (c *conn) close() {
	if c.closed {
		return
	}
	c.closed = true
	if !c.connected {
		c.refuse(verbs.ReasonConsumer, nil)
	}
	c.end(verbs.ErrClosed)
	c.disconnect()
	if c.qp != nil {
		c.qp.destroy()
	}
	c.stack.host.conns = remove(c.stack.host.conns, c)
	c.stack.count(-1)
}
