package rdma

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/lnetgo/lnetgo/internal/backend"
	"github.com/lnetgo/lnetgo/internal/o2ibwire"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma/internal/pinned"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// handshakeGrace is the age at which a handshake yields to a new one at the limit.
const handshakeGrace = time.Second

// A refusal is why we reject a request.
type refusal struct {
	why o2ibwire.Reason
	err error // is logged unless it is nil, and names the setting that would allow the request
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
	fatal := func(format string, args ...any) *refusal {
		return &refusal{why: o2ibwire.RejectFatal, err: fmt.Errorf(format, args...), anonymous: true}
	}
	bad := func(format string, args ...any) *refusal {
		count.refusedBadRequest.Add(1)
		return fatal(format, args...)
	}
	src, asked := m.Src.NID, m.Params
	switch {
	case decodeErr != nil:
		return bad("%w", decodeErr)
	case m.Version != o2ibwire.Version:
		return bad("it speaks version %#x, and only %#x is supported", m.Version, o2ibwire.Version)
	case m.Type != o2ibwire.ConnReq:
		return bad("it sent a %s", m.Type)
	case m.Dst.NID != n.local.NID || !n.listens:
		return bad("%s asks for %s, which is not among the NIDs that listen here (--nid, --networks)", src, m.Dst.NID)
	case src.Net() != n.local.NID.Net() || checkNID(src) != nil:
		return bad("its NID %s is not one of our network", src)
	case !n.driver.AllowNAT && src.Addr() != from.Addr():
		count.Add(backend.RefusedAddressMismatch, 1)
		return fatal("it claims to be %s; set AllowNAT (--allow-nat) if that is right", src)
	case !n.allow.IsEmpty() && !n.allow.Contains(src):
		count.Add(backend.RefusedNotAllowed, 1)
		return fatal("%s is not on the list of allowed NIDs (--allow)", src)
	case asked.QueueDepth < minDepth || asked.MaxMsgSize > o2ibwire.MaxMsgSize:
		return bad("%s asks for a queue depth of %d and messages of %d bytes", src, asked.QueueDepth, asked.MaxMsgSize)
	case n.driver.RequirePrivilegedPort && from.Port() >= firstOpenPort:
		count.Add(backend.RefusedUnprivileged, 1)
		// This is the only FATAL that bears our incarnation, so that our own dials can name the cause.
		return &refusal{why: o2ibwire.RejectFatal, err: errors.New(
			"its source port is above 1023, and RequirePrivilegedPort (require_privileged_port) is set")}
	case m.Dst.Stamp != 0 && m.Dst.Stamp != n.local.Stamp:
		return &refusal{why: o2ibwire.RejectStale} // It asks again at once.
	case asked.MaxFrags > o2ibwire.MaxFragments:
		count.refusedBadRequest.Add(1)
		return &refusal{why: o2ibwire.RejectFragments, err: fmt.Errorf("%s asks for %d fragments", src, asked.MaxFrags)}
	case int(asked.QueueDepth) > n.grantDepth:
		count.refusedDepth.Add(1)
		return &refusal{why: o2ibwire.RejectQueueDepth, err: fmt.Errorf(
			"%s asks for a queue depth of %d, and QueueDepth (--peer-credits, at most %d) is %d", src, asked.QueueDepth, maxDepth, n.grantDepth)}
	}
	return nil
}

func (n *ni) reject(id verbs.Conn, r *refusal) {
	reject := o2ibwire.Reject{Why: r.why, Params: o2ibwire.ConnParams{MaxMsgSize: o2ibwire.MaxMsgSize}}
	if !r.anonymous {
		reject.Incarnation, reject.Params = n.local.Stamp, connParams(cmp.Or(r.depth, n.grantDepth))
	}
	if r.err != nil {
		n.log.Warn("connection refused", "from", id.RemoteAddr(), "reason", r.why, "error", r.err)
	}
	_ = id.Reject(reject.Bytes()) // It fails only if the peer has given up.
}

// admit starts the handshake of a good request, if the limits leave room.
func (n *ni) admit(id verbs.Conn, request *o2ibwire.Msg) *refusal {
	n.mu.Lock()
	defer n.mu.Unlock()
	c, err := n.newConn(id, id.RemoteAddr().Addr())
	if err != nil {
		return &refusal{why: o2ibwire.RejectNoResources, err: err}
	}
	admission := &n.endpoint.admission
	ctx, cancel := context.WithTimeout(c.adapter.ctx, n.timeout)
	handshake, full := admission.BeginHandshake(c.from, time.Now(), cancel)
	if full != nil {
		cancel()
		n.releaseConn(c)
		return &refusal{why: o2ibwire.RejectNoResources, err: full}
	}
	n.workers.Go(func() {
		defer cancel()
		err := n.accept(ctx, c, request)
		admission.EndHandshake(handshake)
		if err != nil {
			n.counters.Add(backend.HandshakeFailures, 1)
			n.log.Debug("handshake failed", "peer", request.Src.NID, "error", err)
			c.close()
		} else if n.attach(c, nil) {
			n.counters.Add(backend.Accepts, 1)
		}
	})
	return nil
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
			n.counters.refusedMemory.Add(1)
			r.depth = c.depthThatFits(ctx, depth)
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
	return c.id.Accept(ctx, verbs.Params{Data: data, RNRRetries: rnrRetries})
}

// depthThatFits halves a depth for which memory is short until its buffers can be had.
// It returns 0 if even a kernel's default is too much. It keeps none of that memory,
// because the peer dials again as soon as it is rejected.
func (c *conn) depthThatFits(ctx context.Context, depth int) int {
	n := c.ni
	c.freeQueues()
	c.cq, c.buffers = nil, nil
	for depth > kernelDepth && ctx.Err() == nil {
		depth = max(depth/2, kernelDepth)
		err := n.withMemory(ctx, func() error {
			trial, err := c.adapter.account.Allocate(bufferBytes(depth))
			if err == nil {
				trial.Free()
			}
			return err
		})
		if err == nil {
			return depth
		} else if !pinned.IsShortage(err) {
			break
		}
	}
	return 0
}
