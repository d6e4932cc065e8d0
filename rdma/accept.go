package rdma

import (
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
		return &refusal{o2ibwire.RejectFatal, counter, fmt.Errorf(format, args...), true}
	}
	err := m.Decode(data)
	src, asked := m.Src.NID, m.Params
	switch {
	case errors.Is(err, o2ibwire.ErrVersion), err == nil && m.Version != o2ibwire.Version:
		return &refusal{o2ibwire.RejectIncompatible, &count.refusedBadRequest, fmt.Errorf("it speaks version %#x", m.Version), true}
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
		return &refusal{o2ibwire.RejectFatal, &count.refusedPort, errors.New("its source port is not privileged"), false}
	case m.Dst.Stamp != 0 && m.Dst.Stamp != n.local.Stamp:
		return &refusal{o2ibwire.RejectStale, nil, fmt.Errorf("%s asks for an earlier incarnation", src), false}
	case asked.MaxFrags > o2ibwire.MaxFragments:
		return &refusal{o2ibwire.RejectFragments, &count.refusedBadRequest, fmt.Errorf("%s asks for %d fragments", src, asked.MaxFrags), false}
	}
	return nil
}

func (n *ni) reject(id verbs.Conn, r *refusal) {
	reject := o2ibwire.Reject{Why: r.why, Params: o2ibwire.ConnParams{MaxMsgSize: o2ibwire.MaxMsgSize}}
	if !r.stranger {
		reject.Incarnation, reject.Params = n.local.Stamp, connParams(n.grantDepth)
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
		return &refusal{o2ibwire.RejectNoResources, counter, fmt.Errorf("%w: %s is %d", lnd.ErrLimit, setting, limit), false}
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

// accept answers with a CONNACK. A peer that asks for too deep a queue is given
// less, which saves it a second attempt.
func (n *ni) accept(ctx context.Context, c *conn, request *o2ibwire.Msg) error {
	ack := o2ibwire.Msg{Type: o2ibwire.ConnAck, Src: n.local, Dst: request.Src, Params: connParams(min(int(request.Params.QueueDepth), n.grantDepth))}
	ack.Params.MaxFrags = request.Params.MaxFrags
	data := make([]byte, o2ibwire.ConnMsgSize)
	if _, err := ack.Encode(data); err != nil {
		return err
	}
	if err := c.prepare(ctx, int(ack.Params.QueueDepth)); err != nil {
		n.reject(c.id, &refusal{o2ibwire.RejectNoResources, &n.counters.refusedMemory, hostError(lnd.StageHandshake, err), false})
		return err
	}
	c.establish(request.Src, int(ack.Params.QueueDepth))
	return c.id.Accept(ctx, verbs.Params{Data: data, RNRRetries: endlessRNR})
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
