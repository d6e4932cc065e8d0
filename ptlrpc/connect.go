package ptlrpc

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// A Dialer holds a Client's options. Every zero value works; the default stands
// in brackets.
type Dialer struct {
	// Timeout is how long a server is given for an RPC, unless it asks for more
	// [30 s]. Five seconds are added for the network.
	Timeout time.Duration
	// RecoveryTimeout is how long a call goes on reconnecting and resending [5 min].
	RecoveryTimeout time.Duration
	// NoResend is Request.NoResend for every call.
	NoResend bool
	// PingInterval is the time between the pings that keep a server from evicting
	// the client [25 s]. If it is negative there are none.
	PingInterval time.Duration

	// Data is what the client says of itself [Service.ConnectData].
	Data *ConnectData
	// UUID names the client to the server ["lnetgo-" and a random text].
	UUID string
	// JobID goes in every request, for the server's statistics.
	JobID string
	// BigEndian sends messages as a big-endian host does. Lustre 2.17.0 does not
	// answer them.
	BigEndian bool

	// Callbacks is the Server that answers the service Callbacks on the client's
	// node. Without one, the client asks for no lock. With one, it dials again as
	// soon as its connection is lost, so that the server can reach it.
	Callbacks *Server
	// Allow lists the harmful requests that are sent all the same.
	Allow []Hazard
}

const (
	uuidSize = 40
	// failoverTimeout is a server's time to answer a connect, if others remain to be tried.
	failoverTimeout = 5 * time.Second
	// disconnectTimeout is the time that a disconnect always gets.
	disconnectTimeout = 5 * time.Second
)

// Connect connects to a target at any NID of its server, with default options.
func Connect(ctx context.Context, node *transport.Node, server wire.NID, service Service, target string) (*Client, error) {
	return Dialer{}.Connect(ctx, node, [][]wire.NID{{server}}, service, target)
}

// Connect connects to a target. The servers are its failover nodes, each with its
// NIDs, as in a MountSource. Each NID is tried once, and has its share of the time
// that ctx leaves.
func (d Dialer) Connect(ctx context.Context, node *transport.Node, servers [][]wire.NID, service Service, target string) (*Client, error) {
	d.UUID = cmp.Or(d.UUID, "lnetgo-"+rand.Text())
	c := newClient(node, service, d)
	c.target, c.servers, c.cookie = target, slices.Concat(servers...), lastXID.Add(xidStep)
	var err error
	switch {
	case len(c.servers) == 0:
		err = invalid("no server is given")
	case len(target) >= uuidSize || len(d.UUID) >= uuidSize:
		err = invalid("a target's name and a UUID have at most %d bytes", uuidSize-1)
	case len(d.JobID) >= len(c.jobID):
		err = invalid("a job id has at most %d bytes", len(c.jobID)-1)
	case d.Timeout < 0 || d.RecoveryTimeout < 0:
		err = invalid("a timeout is negative")
	default:
		var s *session
		if s, _, err = c.connectToAny(ctx, nil); err == nil {
			c.adopt(s)
			c.schedulePing()
			return c, nil
		}
	}
	return nil, fmt.Errorf("connecting to %q: %w", target, err)
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", transport.ErrInvalid, fmt.Sprintf(format, args...))
}

func newClient(node *transport.Node, service Service, d Dialer) *Client {
	d.Timeout, d.RecoveryTimeout = cmp.Or(d.Timeout, 30*time.Second), cmp.Or(d.RecoveryTimeout, 5*time.Minute)
	d.PingInterval = cmp.Or(d.PingInterval, 25*time.Second)
	if d.Data == nil {
		d.Data = new(service.ConnectData())
	}
	d.Data, d.Allow = new(*d.Data), slices.Clone(d.Allow)
	c := &Client{node: node, service: service, options: d}
	c.ctx, c.end = context.WithCancelCause(context.Background())
	copy(c.jobID[:], d.JobID)
	return c
}

// connectToAny tries each NID once, starting with that of the last session.
func (c *Client) connectToAny(ctx context.Context, last *session) (*session, *Reply, error) {
	var start int
	if last != nil {
		start = slices.Index(c.servers, last.route.Target.NID)
	}
	var failures []error
	for i := range c.servers {
		nid, left, timeout := c.servers[(start+i)%len(c.servers)], len(c.servers)-i, c.options.Timeout
		if left > 1 || last != nil && i > 0 {
			timeout = min(timeout, failoverTimeout)
		}
		share, cancel := shareOf(ctx, left)
		s, reply, err := c.connectTo(share, nid, last, timeout)
		if cancel(); err == nil {
			return s, reply, nil
		}
		failures = append(failures, fmt.Errorf("at %v: %w", nid, err))
		if ctx.Err() != nil || errors.Is(err, ErrHarmful) {
			break
		}
	}
	return nil, nil, errors.Join(failures...)
}

// shareOf returns a context with one of so many parts of the time that ctx has left.
func shareOf(ctx context.Context, parts int) (context.Context, context.CancelFunc) {
	if deadline, ok := ctx.Deadline(); ok && parts > 1 {
		return context.WithTimeout(ctx, time.Until(deadline)/time.Duration(parts))
	}
	return ctx, func() {}
}

func (c *Client) connectTo(ctx context.Context, nid wire.NID, last *session, timeout time.Duration) (*session, *Reply, error) {
	s := &session{route: transport.Request{Target: wire.ProcessID{NID: nid, PID: wire.LustrePID}}, count: c.connectCount.Add(1)}
	uuid := func(text string) []byte { return append([]byte(text), make([]byte, uuidSize-len(text))...) }
	r := &Request{Opcode: c.service.Connect, Timeout: timeout, Buffers: [][]byte{
		uuid(c.target), uuid(c.options.UUID), c.Pack(c.cookie), c.Pack(c.options.Data),
	}}
	if last == nil {
		r.Edit = func(m *rpcwire.Message) { m.Body.OpFlags = rpcwire.OpInitial }
	} else {
		s.handle = last.handle
	}
	reply, err := c.attempt(ctx, s, r, newIDs(r), new(Reply))
	if err != nil {
		return nil, nil, err
	}
	s.handle, s.flags = reply.Body.Handle, reply.Body.OpFlags
	if err := reply.Unpack(0, &s.server); err != nil {
		c.abandon(s)
		return nil, nil, err
	}
	return s, reply, nil
}

// adopt makes s the session of later calls.
func (c *Client) adopt(s *session) {
	ctx, cancel := context.WithCancel(c.ctx)
	s.ended, s.end = ctx.Done(), cancel
	c.session.Store(s)
	if c.options.Callbacks != nil {
		go func() { _ = c.node.KeepConnected(ctx, s.route.Target.NID) }() // it ends with the session or the node
	}
}

// stop ends the calls under way and the pings. It reports whether the client was
// running, and returns the reconnection that is under way.
func (c *Client) stop(cause error) (running bool, r *reconnection) {
	c.mu.Lock()
	defer c.mu.Unlock()
	running = c.ctx.Err() == nil
	if c.end(cause); c.pinger != nil {
		c.pinger.Stop()
	}
	c.outbox.wakeCallers()
	return running, c.reconnect
}

// Disconnect ends the calls under way, and makes the server forget the client. The
// server is given at least 5 s, even if ctx ends sooner, as after an interrupt. After an
// eviction or an earlier Disconnect it does nothing.
func (c *Client) Disconnect(ctx context.Context) error {
	running, r := c.stop(ErrDisconnected)
	if !running || c.servers == nil { // a client for callbacks has no connection
		return nil
	}
	ctx, cancel := lastingAtLeast(ctx, disconnectTimeout)
	defer cancel()
	if r != nil {
		select {
		case <-r.done:
		case <-ctx.Done():
		}
	}
	s := c.session.Load()
	switch err := c.disconnect(ctx, s); {
	case err == nil || errors.Is(err, rpcwire.ENOTCONN):
		return nil
	case ctx.Err() != nil:
		return fmt.Errorf("disconnecting from %q at %v: no reply: %w", c.target, s.route.Target.NID, context.Cause(ctx))
	default:
		return fmt.Errorf("disconnecting from %q at %v: %w", c.target, s.route.Target.NID, err)
	}
}

// lastingAtLeast returns a context that ends once parent has ended and d has passed.
func lastingAtLeast(parent context.Context, d time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(context.WithoutCancel(parent))
	timer := time.AfterFunc(d, func() {
		select {
		case <-parent.Done():
			cancel(parent.Err())
		case <-ctx.Done():
		}
	})
	return ctx, func() {
		timer.Stop()
		cancel(nil)
	}
}

func (c *Client) disconnect(ctx context.Context, s *session) error {
	// A connect whose reply was lost may have raised the server's count.
	last := &session{route: s.route, handle: s.handle, count: c.connectCount.Load(), server: s.server}
	r := &Request{Opcode: c.service.Disconnect}
	_, err := c.attempt(ctx, last, r, newIDs(r), new(Reply))
	return err
}

// abandon disconnects a session that nobody will use. If that fails, the server
// evicts it in time.
func (c *Client) abandon(s *session) {
	ctx, cancel := context.WithTimeout(context.Background(), disconnectTimeout)
	defer cancel()
	_ = c.disconnect(ctx, s)
}
