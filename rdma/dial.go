package rdma

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/lnetgo/lnetgo/internal/o2ibwire"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

const (
	transportRetries = 7
	// endlessRNR lets the peer's adapter wait while this process is paused. Both
	// ends have a timeout of their own.
	endlessRNR = 7
	// maxResolveTime leaves a host that is not there to fail as such, well before
	// the whole dial times out.
	maxResolveTime = 5 * time.Second
)

// A dial opens a peer's connections, on a goroutine of its own.
type dial struct {
	ni      *ni
	peer    *peer
	cancel  context.CancelFunc
	stage   atomic.Value // lnd.Stage
	silent  bool         // guarded by ni.mu
	request o2ibwire.Msg // as the peer's rejects have amended it
}

func (d *dial) currentStage() lnd.Stage { return d.stage.Load().(lnd.Stage) }

// startDial is called with ni.mu held.
func (n *ni) startDial(p *peer) {
	ctx, cancel := context.WithTimeout(n.ctx, n.timeout)
	d := &dial{ni: n, peer: p, cancel: cancel, request: o2ibwire.Msg{
		Type: o2ibwire.ConnReq, Src: n.local, Dst: o2ibwire.Endpoint{NID: p.nid}, Params: connParams(n.askDepth),
	}}
	d.stage.Store(lnd.StageRoute)
	p.dial = d
	var old []verbs.Conn
	for c := range n.dying {
		if c.remote.NID == p.nid {
			old = append(old, c.id)
		}
	}
	n.workers.Go(func() {
		defer cancel()
		for _, id := range old {
			_ = id.Disconnect() // first, or the peer might answer on it
		}
		d.run(ctx)
	})
}

func connParams(depth int) o2ibwire.ConnParams {
	return o2ibwire.ConnParams{QueueDepth: uint16(depth), MaxFrags: o2ibwire.MaxFragments, MaxMsgSize: o2ibwire.MaxMsgSize}
}

func (d *dial) run(ctx context.Context) {
	n, p := d.ni, d.peer
	for range n.connsPerPeer {
		n.counters.dials.Add(1)
		c, f := d.connect(ctx)
		if f != nil {
			d.giveUp(f)
			return
		}
		if c == nil || !n.attach(c, p) {
			break
		}
	}
	// The link can have gone down and come back while a connection was ready.
	d.endIfUnconnected(failed(lnd.LocalDropped, lnd.StageConnect, ErrPortDown, ""))
}

func (d *dial) giveUp(f *failure) {
	if d.endIfUnconnected(f) {
		d.ni.counters.dialFailures.Add(1)
	}
	d.ni.log.Debug("dial failed", "peer", d.peer.nid, "error", f.err)
}

func (d *dial) endIfUnconnected(f *failure) bool {
	n, p := d.ni, d.peer
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.peers[p.nid] != p || len(p.conns) > 0 {
		return false
	}
	if down := n.unusable(); down != nil {
		f = down
	}
	n.endPeer(p, f)
	return true
}

// connect makes one connection, asking again for as long as the peer's rejects
// invite it. It returns neither if the peer's own dial has won a race.
func (d *dial) connect(ctx context.Context) (*conn, *failure) {
	var refused *failure
	for pause := time.Duration(0); ; pause = min(4*pause+time.Millisecond, time.Second) {
		c, err := d.attempt(ctx)
		if err == nil {
			return c, nil
		}
		if refused != nil && ctx.Err() != nil {
			return nil, refused
		}
		reject, ok := errors.AsType[*verbs.ConnError](err)
		if !ok || reject.Kind != verbs.ErrRejected || noListener(reject) || reject.Reason == verbs.ReasonTimeout {
			return nil, d.classify(err)
		}
		var why o2ibwire.Reason
		var again bool
		if refused, why, again = d.rejected(reject); !again {
			return nil, refused
		}
		if why == o2ibwire.RejectConnRace {
			pause = max(pause, 20*time.Millisecond)
		}
		select {
		case <-ctx.Done():
			return nil, refused
		case <-time.After(pause):
		}
		if why == o2ibwire.RejectConnRace && d.connected() {
			return nil, nil
		}
	}
}

// noListener also knows the empty reject of a host on which the port is in use,
// but only at another of its addresses.
func noListener(e *verbs.ConnError) bool {
	return e.Reason == verbs.ReasonNoListener ||
		e.Reason == verbs.ReasonConsumer && !slices.ContainsFunc(e.Data, func(b byte) bool { return b != 0 })
}

func (d *dial) connected() bool {
	d.ni.mu.RLock()
	defer d.ni.mu.RUnlock()
	return len(d.peer.conns) > 0
}

// attempt sends one CONNREQ.
func (d *dial) attempt(ctx context.Context) (*conn, error) {
	n := d.ni
	if err := n.checkStillOwner(); err != nil {
		return nil, err
	}
	d.stage.Store(lnd.StageRoute)
	id, err := d.resolve(ctx)
	if err != nil {
		return nil, err
	}
	d.stage.Store(lnd.StageConnect)
	n.trace.Report(lnd.Progress{Peer: d.peer.nid, Passed: lnd.Resolved})
	if !n.admitDial() {
		_ = id.Close()
		return nil, &lnd.Error{Stage: lnd.StageConnect, Err: fmt.Errorf("%w: %d connections are open", lnd.ErrLimit, n.maxConns), Cure: "raise MaxConns"}
	}
	c := &conn{ni: n, id: id}
	if err = c.prepare(ctx, int(d.request.Params.QueueDepth)); err == nil {
		err = d.handshake(ctx, c)
	}
	if err != nil {
		c.close()
		return nil, err
	}
	return c, nil
}

// resolve takes a privileged source port if it may, as a kernel does.
func (d *dial) resolve(ctx context.Context) (verbs.Conn, error) {
	n := d.ni
	defer d.watchForSilence()()
	route := verbs.Route{
		Local: n.address(0), Remote: netip.AddrPortFrom(d.peer.nid.Addr(), n.port),
		Privileged: !n.unprivileged.Load(), TOS: uint8(n.driver.TOS), Timeout: min(n.timeout/2, maxResolveTime),
	}
	id, err := n.stack.Resolve(ctx, route)
	if route.Privileged && errors.Is(err, verbs.ErrPrivilege) {
		n.unprivileged.Store(true)
		route.Privileged = false
		id, err = n.stack.Resolve(ctx, route)
	}
	return id, err
}

func (d *dial) handshake(ctx context.Context, c *conn) error {
	request := make([]byte, o2ibwire.ConnMsgSize)
	if _, err := d.request.Encode(request); err != nil {
		return err
	}
	stop := d.watchForSilence()
	data, err := c.id.Connect(ctx, verbs.Params{Data: request, Retries: transportRetries, RNRRetries: endlessRNR})
	stop()
	if err != nil {
		return err
	}
	var ack o2ibwire.Msg
	if err = ack.Decode(data); err == nil {
		err = checkConnAck(&ack, &d.request)
	}
	if err != nil {
		d.ni.counters.protocolErrors.Add(1)
		return &lnd.Error{Stage: lnd.StageHandshake, Err: fmt.Errorf("%w: bad CONNACK from %s: %w", ErrProtocol, d.peer.nid, err)}
	}
	d.request.Params.QueueDepth = ack.Params.QueueDepth
	c.establish(ack.Src, int(ack.Params.QueueDepth))
	d.ni.trace.Report(lnd.Progress{Peer: d.peer.nid, Passed: lnd.Established, HighPort: d.ni.unprivileged.Load(), KnownAs: ack.Dst.NID})
	return nil
}

func checkConnAck(ack, request *o2ibwire.Msg) error {
	got, asked := ack.Params, request.Params
	switch {
	case ack.Type != o2ibwire.ConnAck:
		return fmt.Errorf("it is a %s", ack.Type)
	case ack.Version != o2ibwire.Version:
		return fmt.Errorf("it has version %#x", ack.Version)
	case ack.Src.NID != request.Dst.NID:
		return fmt.Errorf("it comes from %s", ack.Src.NID)
	case ack.Dst != request.Src:
		return fmt.Errorf("it is for %s, incarnation %d", ack.Dst.NID, ack.Dst.Stamp)
	case got.QueueDepth < leastDepth || got.QueueDepth > asked.QueueDepth:
		return fmt.Errorf("its queue depth of %d is not from %d to %d", got.QueueDepth, leastDepth, asked.QueueDepth)
	case got.MaxFrags > asked.MaxFrags:
		return fmt.Errorf("its %d fragments are more than %d", got.MaxFrags, asked.MaxFrags)
	case got.MaxMsgSize > asked.MaxMsgSize:
		return fmt.Errorf("its messages of %d bytes are larger than %d", got.MaxMsgSize, asked.MaxMsgSize)
	}
	return nil
}

// watchForSilence reports the path as silent unless stop is called soon.
func (d *dial) watchForSilence() (stop func() bool) {
	return time.AfterFunc(silentAfter, func() {
		n := d.ni
		n.mu.Lock()
		defer n.mu.Unlock()
		if n.peers[d.peer.nid] == d.peer {
			d.silent = true
			n.reportSilence(d.peer)
		}
	}).Stop
}

// rejected reads a reject, and amends the request if asking again could help.
func (d *dial) rejected(e *verbs.ConnError) (f *failure, why o2ibwire.Reason, again bool) {
	n, asked := d.ni, &d.request.Params
	if e.Reason != verbs.ReasonConsumer {
		return failed(lnd.Rejected, lnd.StageConnect, fmt.Errorf("%s: %w", d.peer.nid, e), ""), 0, e.Reason == verbs.ReasonStale
	}
	refusal := &RejectError{Peer: d.peer.nid, Unprivileged: n.unprivileged.Load()}
	var reject o2ibwire.Reject
	if reject.Decode(e.Data) != nil {
		return failed(lnd.Rejected, lnd.StageHandshake, refusal, fmt.Sprintf("check that LNet is what listens on its port %d", n.port)), 0, false
	}
	offered := reject.Params
	refusal.Reason, refusal.QueueDepth = reject.Why.String(), int(offered.QueueDepth)
	d.request.Dst.Stamp = reject.Incarnation
	var err error = refusal
	var cure string
	switch reject.Why {
	case o2ibwire.RejectConnRace, o2ibwire.RejectStale:
		again = true
	case o2ibwire.RejectQueueDepth:
		cure = fmt.Sprintf("it offers a queue depth of %d for our %d; raise its peer_credits", offered.QueueDepth, asked.QueueDepth)
		if again = offered.QueueDepth >= leastDepth && offered.QueueDepth < asked.QueueDepth; again {
			n.log.Info("the peer accepts only a lower queue depth", "peer", d.peer.nid, "asked", asked.QueueDepth, "offered", offered.QueueDepth)
			n.counters.depthLowered.Add(1)
			asked.QueueDepth = offered.QueueDepth
		}
	case o2ibwire.RejectFragments:
		if again = offered.MaxFrags > 0 && offered.MaxFrags < asked.MaxFrags; again {
			asked.MaxFrags = offered.MaxFrags
		}
	case o2ibwire.RejectNoResources:
		cure = "it is out of memory or at a limit; see its log"
	case o2ibwire.RejectEarly:
		cure = "its LNet is still starting; try again"
	case o2ibwire.RejectIncompatible:
		cure = fmt.Sprintf("it wants o2iblnd version %#x, and only %#x is supported", reject.Version, o2ibwire.Version)
	case o2ibwire.RejectFatal:
		cure = "check the network number, and that it allows our NID"
		if refusal.Unprivileged && reject.Incarnation != 0 { // it has the NID; see checkRequest
			err, cure = tagged{refusal, lnd.ErrPrivilege}, "it wants a source port below 1024; grant CAP_NET_BIND_SERVICE"
		} else if refusal.Unprivileged {
			cure += "; if it wants a source port below 1024, grant CAP_NET_BIND_SERVICE"
		}
	}
	return failed(lnd.Rejected, lnd.StageHandshake, err, cure), reject.Why, again
}

// classify sorts the other ways for a dial to fail.
func (d *dial) classify(err error) *failure {
	n, nid, stage := d.ni, d.peer.nid, d.currentStage()
	const silentCure = "check that it is up and has RDMA, and for RoCE that UDP port 4791 is open"
	e, fromPeer := errors.AsType[*verbs.ConnError](err)
	named := fmt.Errorf("%s: %w", nid, err)
	switch {
	case errors.Is(err, ErrProtocol):
		return failedWith(lnd.Rejected, hostError(stage, err))
	case errors.Is(err, verbs.ErrDeviceGone):
		return failed(lnd.LocalDropped, stage, err, deviceGoneCure)
	case errors.Is(err, context.DeadlineExceeded):
		return failed(lnd.ConnectError, stage, tagged{fmt.Errorf("no answer from %s in %s", nid, n.timeout), err}, silentCure)
	case errors.Is(err, syscall.EADDRNOTAVAIL), errors.Is(err, verbs.ErrNoDevice):
		return failedWith(lnd.LocalNoRoute, hostError(stage, err))
	case errors.Is(err, verbs.ErrDisconnected):
		return failed(lnd.ConnectError, stage, named, "")
	case !fromPeer:
		return failedWith(lnd.LocalError, hostError(stage, err))
	case e.Kind == verbs.ErrRoute, errors.Is(err, syscall.ENETUNREACH):
		return failed(lnd.Unreachable, stage, named, fmt.Sprintf("check that %s has a route to it", n.info.Device))
	case e.Kind == verbs.ErrAddr:
		return failed(lnd.AddressError, stage, named, fmt.Sprintf("check the address, and that the host answers on %s", n.info.Device))
	case e.Kind == verbs.ErrUnreachable:
		return failed(lnd.Unreachable, stage, named, silentCure)
	case noListener(e):
		return failed(lnd.ConnectError, stage, fmt.Errorf("%w on rdma_cm port %d of %s", ErrNoListener, n.port, nid.Addr()),
			"check that LNet is up there with an o2ib NID on that address, and the port")
	}
	return failed(lnd.ConnectError, stage, named, "")
}
