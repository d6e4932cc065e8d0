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
	counter *atomic.Uint64 // may be nil
	err     error
	// stranger keeps our incarnation and limits from a peer that has no business
	// here, as a kernel does if it has no such NID.
	stranger bool
	// depth is the queue depth to offer, if it is less than the setting's.
	depth int
}

func (n *ni) listen() {
	for {
		id, data, err := n.listener.Next()
		if err != nil {
			if !errors.Is(err, verbs.ErrClosed) {
				n.log.Error("no longer listening", "error", err)
			}
			return
		}
		var request o2ibwire.Msg
		r := n.checkRequest(&request, data, id.RemoteAddr())
		if r == nil {
			r = n.admit(id, &request)
		}
		if r != nil {
			n.reject(id, r)
			_ = id.Close()
		}
	}
}

// checkRequest decodes and judges a CONNREQ. There is no CONN_RACE: kernel
// releases rank a race differently, and all are content with two connections.
func (n *ni) checkRequest(m *o2ibwire.Msg, data []byte, from netip.AddrPort) *refusal {
	count := &n.counters
	fatal := func(counter *atomic.Uint64, format string, args ...any) *refusal {
		return &refusal{why: o2ibwire.RejectFatal, counter: counter, err: fmt.Errorf(format, args...), stranger: true}
	}
	err := m.Decode(data)
	src, asked := m.Src.NID, m.Params
	switch {
	case errors.Is(err, o2ibwire.ErrVersion), err == nil && m.Version != o2ibwire.Version:
		return &refusal{why: o2ibwire.RejectIncompatible, counter: &count.refusedBadRequest, err: fmt.Errorf("it speaks version %#x", m.Version), stranger: true}
	case err != nil:
		return fatal(&count.refusedBadRequest, "%w", err)
	case m.Type != o2ibwire.ConnReq:
		return fatal(&count.refusedBadRequest, "it sent a %s", m.Type)
	case m.Dst.NID != n.local.NID:
		return fatal(&count.refusedBadRequest, "%s asks for %s", src, m.Dst.NID)
	case src.Net() != n.local.NID.Net() || checkNID(src) != nil:
		return fatal(&count.refusedBadRequest, "its NID %s is not one of our network", src)
	case !n.driver.AllowNAT && src.Addr() != from.Addr():
		return fatal(&count.refusedAddress, "it claims to be %s; set AllowNAT if that is right", src)
	case !n.allow.IsEmpty() && !n.allow.Contains(src):
		return fatal(&count.refusedNotAllowed, "%s is not on the list of allowed NIDs", src)
	case asked.QueueDepth < leastDepth || asked.MaxMsgSize > o2ibwire.MaxMsgSize:
		return fatal(&count.refusedBadRequest, "%s asks for a queue depth of %d and messages of %d bytes", src, asked.QueueDepth, asked.MaxMsgSize)
	case n.driver.RequirePrivilegedPort && from.Port() >= firstOpenPort:
		// The only FATAL that bears our incarnation, so that a dial can name the cause.
		return &refusal{why: o2ibwire.RejectFatal, counter: &count.refusedPort, err: errors.New("its source port is not privileged")}
	case m.Dst.Stamp != 0 && m.Dst.Stamp != n.local.Stamp:
		return &refusal{why: o2ibwire.RejectStale, err: fmt.Errorf("%s asks for an earlier incarnation", src)}
	case asked.MaxFrags > o2ibwire.MaxFragments:
		return &refusal{why: o2ibwire.RejectFragments, counter: &count.refusedBadRequest, err: fmt.Errorf("%s asks for %d fragments", src, asked.MaxFrags)}
	case int(asked.QueueDepth) > n.grantDepth:
		return &refusal{why: o2ibwire.RejectQueueDepth, counter: &count.refusedDepth, err: fmt.Errorf(
			"%s asks for a queue depth of %d, and QueueDepth (peer_credits, at most %d) is %d", src, asked.QueueDepth, mostDepth, n.grantDepth)}
	}
	return nil
}

func (n *ni) reject(id verbs.Conn, r *refusal) {
	reject := o2ibwire.Reject{Why: r.why, Params: o2ibwire.ConnParams{MaxMsgSize: o2ibwire.MaxMsgSize}}
	if !r.stranger {
		reject.Incarnation, reject.Params = n.local.Stamp, connParams(cmp.Or(r.depth, n.grantDepth))
	}
	if r.counter != nil {
		r.counter.Add(1)
		n.log.Warn("connection refused", "from", id.RemoteAddr(), "reason", r.why, "error", r.err)
	}
	_ = id.Reject(reject.Bytes()) // it fails only if the peer has given up
}

// admit starts the handshake of a good request, if the limits leave room.
func (n *ni) admit(id verbs.Conn, request *o2ibwire.Msg) *refusal {
	from := id.RemoteAddr().Addr()
	full := func(counter *atomic.Uint64, setting string, limit int) *refusal {
		return &refusal{why: o2ibwire.RejectNoResources, counter: counter, err: fmt.Errorf("%w: %s is %d", lnd.ErrLimit, setting, limit)}
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	switch {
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
	ctx, cancel := context.WithTimeout(n.ctx, n.timeout)
	h := &handshake{time.Now(), cancel}
	n.handshakes = append(n.handshakes, h)
	n.conns++
	n.perAddress[from]++
	c := &conn{ni: n, id: id, from: from}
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
		r := &refusal{why: o2ibwire.RejectNoResources, counter: &n.counters.refusedMemory, err: hostError(lnd.StageHandshake, err)}
		if r.depth = c.depthThatFits(ctx, depth); r.depth > 0 {
			r.why = o2ibwire.RejectQueueDepth
			r.err = fmt.Errorf("%s asks for a queue depth of %d, and %d fits: %w", request.Src.NID, depth, r.depth, r.err)
		}
		n.reject(c.id, r)
		return err
	}
	c.establish(request.Src, depth)
	return c.id.Accept(ctx, verbs.Params{Data: data, RNRRetries: endlessRNR})
}

// depthThatFits halves a depth that could not be prepared until one can. It
// returns 0 if even a kernel's default is too much.
func (c *conn) depthThatFits(ctx context.Context, depth int) int {
	for depth > kernelDepth && c.qp == nil && ctx.Err() == nil {
		c.freeQueues()
		c.cq, c.buffers = nil, nil
		if depth = max(depth/2, kernelDepth); c.prepare(ctx, depth) == nil {
			return depth
		}
	}
	return 0
}

// admitDial counts a connection that we open, if there is room.
func (n *ni) admitDial() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.conns >= n.maxConns {
		n.counters.refusedConns.Add(1)
		return false
	}
	n.conns++
	return true
}

// discharge undoes admit or admitDial.
func (n *ni) discharge(c *conn) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.conns--
	delete(n.dying, c)
	if c.from.IsValid() {
		if n.perAddress[c.from]--; n.perAddress[c.from] == 0 {
			delete(n.perAddress, c.from)
		}
	}
}
