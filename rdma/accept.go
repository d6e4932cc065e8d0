package rdma

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/internal/o2ibwire"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma/internal/pinned"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// staleHandshake is the age at which a handshake yields to a new one at the limit.
const staleHandshake = time.Second

// A handshake is an accepted connection that the peer has not confirmed.
type handshake struct {
	began  time.Time
	cancel context.CancelFunc
}

// A refusal is why we reject a request.
type refusal struct {
	why     o2ibwire.Reason
	counter *atomic.Uint64 // nil for a refusal that is part of an ordinary handshake
	err     error          // names the setting that would allow the request, if one would
	// anonymous leaves our incarnation and limits out of the reject, as a kernel
	// does if it has no such NID.
	anonymous bool
	// depth is the queue depth to offer, if it is less than the setting's.
	depth int
}

// handleRequest answers a connection request, whose decoding gave decodeErr.
func (n *ni) handleRequest(id verbs.Conn, request *o2ibwire.Msg, decodeErr error) {
	r := n.checkRequest(request, decodeErr, id.RemoteAddr())
	if r == nil {
		r = n.admit(id, request)
	}
	if r != nil {
		n.reject(id, r)
		_ = id.Close()
	}
}

// checkRequest judges a CONNREQ. It never answers CONN_RACE: kernel releases rank
// a race differently, and all of them work with two connections.
func (n *ni) checkRequest(m *o2ibwire.Msg, decodeErr error, from netip.AddrPort) *refusal {
	count := &n.counters
	fatal := func(counter *atomic.Uint64, format string, args ...any) *refusal {
		return &refusal{why: o2ibwire.RejectFatal, counter: counter, err: fmt.Errorf(format, args...), anonymous: true}
	}
	src, asked := m.Src.NID, m.Params
	switch {
	case decodeErr != nil:
		return fatal(&count.refusedBadRequest, "%w", decodeErr)
	case m.Version != o2ibwire.Version:
		return fatal(&count.refusedBadRequest, "it speaks version %#x, and only %#x is supported", m.Version, o2ibwire.Version)
	case m.Type != o2ibwire.ConnReq:
		return fatal(&count.refusedBadRequest, "it sent a %s", m.Type)
	case m.Dst.NID != n.local.NID || !n.listens:
		return fatal(&count.refusedBadRequest, "%s asks for %s, which is not among the NIDs that listen here (--nid, --networks)", src, m.Dst.NID)
	case src.Net() != n.local.NID.Net() || checkNID(src) != nil:
		return fatal(&count.refusedBadRequest, "its NID %s is not one of our network", src)
	case !n.driver.AllowNAT && src.Addr() != from.Addr():
		return fatal(&count.refusedAddress, "it claims to be %s; set AllowNAT (--allow-nat) if that is right", src)
	case !n.allow.IsEmpty() && !n.allow.Contains(src):
		return fatal(&count.refusedNotAllowed, "%s is not on the list of allowed NIDs (--allow)", src)
	case asked.QueueDepth < leastDepth || asked.MaxMsgSize > o2ibwire.MaxMsgSize:
		return fatal(&count.refusedBadRequest, "%s asks for a queue depth of %d and messages of %d bytes", src, asked.QueueDepth, asked.MaxMsgSize)
	case n.driver.RequirePrivilegedPort && from.Port() >= firstOpenPort:
		// This is the only FATAL that bears our incarnation, so that our own dials can name the cause.
		return &refusal{why: o2ibwire.RejectFatal, counter: &count.refusedPort, err: errors.New(
			"its source port is above 1023, and RequirePrivilegedPort (require_privileged_port) is set")}
	case m.Dst.Stamp != 0 && m.Dst.Stamp != n.local.Stamp:
		return &refusal{why: o2ibwire.RejectStale, err: fmt.Errorf("%s asks for an earlier incarnation", src)}
	case asked.MaxFrags > o2ibwire.MaxFragments:
		return &refusal{why: o2ibwire.RejectFragments, counter: &count.refusedBadRequest, err: fmt.Errorf("%s asks for %d fragments", src, asked.MaxFrags)}
	case int(asked.QueueDepth) > n.grantDepth:
		return &refusal{why: o2ibwire.RejectQueueDepth, counter: &count.refusedDepth, err: fmt.Errorf(
			"%s asks for a queue depth of %d, and QueueDepth (--peer-credits, at most %d) is %d", src, asked.QueueDepth, mostDepth, n.grantDepth)}
	}
	return nil
}

func (n *ni) reject(id verbs.Conn, r *refusal) {
	reject := o2ibwire.Reject{Why: r.why, Params: o2ibwire.ConnParams{MaxMsgSize: o2ibwire.MaxMsgSize}}
	if !r.anonymous {
		reject.Incarnation, reject.Params = n.local.Stamp, connParams(cmp.Or(r.depth, n.grantDepth))
	}
	if r.counter != nil {
		r.counter.Add(1)
		n.log.Warn("connection refused", "from", id.RemoteAddr(), "reason", r.why, "error", r.err)
	}
	_ = id.Reject(reject.Bytes()) // It fails only if the peer has given up.
}

// admit starts the handshake of a good request, if the limits leave room.
func (n *ni) admit(id verbs.Conn, request *o2ibwire.Msg) *refusal {
	from := id.RemoteAddr().Addr()
	full := func(counter *atomic.Uint64, setting string, limit int) *refusal {
		return &refusal{why: o2ibwire.RejectNoResources, counter: counter, err: fmt.Errorf("%w: %s is %d", lnd.ErrLimit, setting, limit)}
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	switch down := n.unusable(); {
	case down != nil:
		return &refusal{why: o2ibwire.RejectNoResources, err: down.err}
	case n.conns >= n.maxConns:
		return full(&n.counters.refusedConns, "MaxConns", n.maxConns)
	case n.perAddress[from] >= n.maxConnsPerAddress:
		return full(&n.counters.refusedPerAddress, "MaxConnsPerAddress", n.maxConnsPerAddress)
	case len(n.handshakes) < n.maxHandshakes:
	case time.Since(n.handshakes[0].began) < staleHandshake:
		return full(&n.counters.refusedHandshakes, "MaxHandshakes", n.maxHandshakes)
	default:
		n.counters.refusedHandshakes.Add(1)
		n.endHandshake(n.handshakes[0])
	}
	c := n.newConn(id)
	ctx, cancel := context.WithTimeout(c.adapter.ctx, n.timeout)
	h := &handshake{time.Now(), cancel}
	n.handshakes = append(n.handshakes, h)
	n.perAddress[from]++
	c.from = from
	n.workers.Go(func() {
		err := n.accept(ctx, c, request)
		n.mu.Lock()
		n.endHandshake(h)
		n.mu.Unlock()
		if err != nil {
			n.counters.handshakeFailures.Add(1)
			n.log.Debug("handshake failed", "peer", request.Src.NID, "error", err)
			c.close()
		} else if n.attach(c, nil) {
			n.counters.accepts.Add(1)
		}
	})
	return nil
}

// endHandshake is called with ni.mu held.
func (n *ni) endHandshake(h *handshake) {
	h.cancel()
	n.handshakes = slices.DeleteFunc(n.handshakes, func(other *handshake) bool { return other == h })
}

// accept answers with a CONNACK, which must repeat the depth that was asked for.
// A kernel allocates for that depth and frees by the CONNACK's, so a lower one
// can crash it when the connection closes.
func (n *ni) accept(ctx context.Context, c *conn, request *o2ibwire.Msg) error {
	depth := int(request.Params.QueueDepth)
	ack := o2ibwire.Msg{Type: o2ibwire.ConnAck, Src: n.local, Dst: request.Src, Params: connParams(depth)}
	ack.Params.MaxFrags = request.Params.MaxFrags
	data := make([]byte, o2ibwire.ConnMsgSize)
	if _, err := ack.Encode(data); err != nil {
		return err
	}
	if err := c.prepare(ctx, depth); err != nil {
		r := &refusal{why: o2ibwire.RejectNoResources, err: hostError(lnd.StageHandshake, err)}
		if pinned.IsShortage(err) {
			r.counter, r.depth = &n.counters.refusedMemory, c.depthThatFits(ctx, depth)
		} else {
			n.log.Warn("cannot prepare a connection", "peer", request.Src.NID, "error", r.err)
		}
		if r.depth > 0 {
			r.why = o2ibwire.RejectQueueDepth
			r.err = fmt.Errorf("%s asks for a queue depth of %d, and %d fits: %w", request.Src.NID, depth, r.depth, r.err)
		}
		n.reject(c.id, r)
		return err
	}
	// A kernel names our incarnation only once it has heard from us, and it may have
	// lowered its depth then. Its first request states its own limits.
	first := request.Dst.Stamp == 0
	if first && isOldRelease(request.Params.MaxFrags) && request.Params.MaxFrags > 0 {
		n.rememberLimits(request.Src.NID, peerLimits{request.Src.Stamp, request.Params.QueueDepth, request.Params.MaxFrags})
	}
	c.establish(request.Src, request.Params, !first)
	return c.id.Accept(ctx, verbs.Params{Data: data, RNRRetries: endlessRNR})
}

// depthThatFits halves a depth for which memory is short until it can be prepared.
// It returns 0 if even a kernel's default is too much.
func (c *conn) depthThatFits(ctx context.Context, depth int) int {
	for depth > kernelDepth && ctx.Err() == nil {
		c.freeQueues()
		c.cq, c.buffers = nil, nil
		depth = max(depth/2, kernelDepth)
		if err := c.prepare(ctx, depth); err == nil {
			return depth
		} else if !pinned.IsShortage(err) {
			break
		}
	}
	return 0
}

// admitDial returns a connection for a dial, if there is room.
func (n *ni) admitDial(id verbs.Conn) (*conn, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if down := n.unusable(); down != nil {
		return nil, down.err
	}
	if n.conns >= n.maxConns {
		n.counters.refusedConns.Add(1)
		return nil, &lnd.Error{Stage: lnd.StageConnect, Err: fmt.Errorf("%w: %d connections are open", lnd.ErrLimit, n.maxConns), Cure: "raise MaxConns"}
	}
	return n.newConn(id), nil
}

// newConn counts a connection on the present adapter. The caller holds ni.mu.
func (n *ni) newConn(id verbs.Conn) *conn {
	c := &conn{ni: n, adapter: n.adapter.Load(), id: id}
	c.adapter.conns.Add(1)
	n.conns++
	return c
}

// uncount undoes admit or admitDial.
func (n *ni) uncount(c *conn) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.conns--
	c.adapter.conns.Done()
	delete(n.closing, c)
	if c.from.IsValid() {
		if n.perAddress[c.from]--; n.perAddress[c.from] == 0 {
			delete(n.perAddress, c.from)
		}
	}
}
