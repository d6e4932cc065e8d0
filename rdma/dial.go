package rdma

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/internal/backend"
	"github.com/lnetgo/lnetgo/internal/o2ibwire"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma/internal/pinned"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

const (
	// These counts govern the peer's queue pair too, and must run out. Seven is endless for
	// RNR, and on Soft-RoCE for both. A 2.15 kernel whose send then times out can never
	// shut its network down.
	transportRetries, rnrRetries = 6, 6
	// maxResolveTime lets an absent host fail with an address error, well before
	// the whole dial times out.
	maxResolveTime = 5 * time.Second
)

// A dial opens a peer's connections, on a goroutine of its own.
type dial struct {
	ni          *ni
	peer        *peer
	cancel      context.CancelFunc
	skipBackoff context.CancelFunc // A probe does not wait.
	stage       atomic.Value       // lnd.Stage
	silent      bool               // guarded by ni.mu
	request     o2ibwire.Msg       // as the peer's rejects have amended it
	limits      peerLimits         // zero until the peer has stated them
}

func (d *dial) currentStage() lnd.Stage { return d.stage.Load().(lnd.Stage) }

// startDial is called with ni.mu held.
func (n *ni) startDial(p *peer) {
	ctx, cancel := context.WithTimeout(n.ctx, n.timeout)
	d := &dial{ni: n, peer: p, cancel: cancel, request: o2ibwire.Msg{
		Type: o2ibwire.ConnReq, Src: n.local, Dst: o2ibwire.Endpoint{NID: p.nid}, Params: connParams(n.askDepth),
	}}
	if limits, ok := n.knownLimits[p.nid]; ok {
		d.adopt(limits)
	}
	d.stage.Store(lnd.StageRoute)
	p.dial = d
	backoff, skip := context.WithDeadline(ctx, n.backoffs.Get(p.id()).NextDial())
	d.skipBackoff = skip
	var old []verbs.Conn
	for c := range n.closing {
		if c.remote.NID == p.nid {
			old = append(old, c.id)
		}
	}
	n.workers.Go(func() {
		defer cancel()
		for _, id := range old {
			_ = id.Disconnect() // Otherwise the peer might answer on the old connection.
		}
		<-backoff.Done()
		d.run(ctx)
	})
}

// adopt fits the request to the peer's limits.
func (d *dial) adopt(l peerLimits) {
	d.limits, d.request.Dst.Stamp, d.request.Params = l, l.stamp, d.ni.paramsFor(l)
}

func connParams(depth int) o2ibwire.ConnParams {
	return o2ibwire.ConnParams{QueueDepth: uint16(depth), MaxFrags: o2ibwire.MaxFragments, MaxMsgSize: o2ibwire.MaxMsgSize}
}

func (d *dial) run(ctx context.Context) {
	n, p := d.ni, d.peer
	for range n.connsPerPeer {
		n.counters.Add(backend.Dials, 1)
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
		d.ni.counters.Add(backend.DialFailures, 1)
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
// invite it. It returns two nils if the peer's own dial has won a race.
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
		if asked := &d.request.Params; pinned.IsShortage(err) && int(asked.QueueDepth) > d.ni.askDepth {
			asked.QueueDepth = uint16(d.ni.askDepth) // An old release's own depth does not fit after all.
			continue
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

func (d *dial) connected() bool {
	d.ni.mu.Lock()
	defer d.ni.mu.Unlock()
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
	n.mu.Lock()
	c, err := n.newConn(id, netip.Addr{})
	n.mu.Unlock()
	if err != nil {
		_ = id.Close()
		return nil, err
	}
	if err = c.prepare(ctx, int(d.request.Params.QueueDepth)); err == nil {
		err = d.handshake(ctx, c)
	}
	if err != nil {
		c.close()
		return nil, err
	}
	return c, nil
}

// resolve finds the path to the peer. Like a kernel, it takes a privileged source
// port if the process may have one.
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
	data, err := c.id.Connect(ctx, verbs.Params{Data: request, Retries: transportRetries, RNRRetries: rnrRetries})
	stop()
	if err != nil {
		return err
	}
	var ack o2ibwire.Msg
	if err = ack.Decode(data); err == nil {
		err = checkConnAck(&ack, &d.request)
	}
	if err != nil {
		d.ni.counters.Add(backend.ProtocolErrors, 1)
		return &lnd.Error{Stage: lnd.StageHandshake, Err: fmt.Errorf("%w: bad CONNACK from %s: %w", ErrProtocol, d.peer.nid, err)}
	}
	d.request.Params.QueueDepth = ack.Params.QueueDepth
	c.establish(ack.Src, ack.Params, ack.Params.QueueDepth != d.limits.depth)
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
	case got.QueueDepth < minDepth || got.QueueDepth > asked.QueueDepth:
		return fmt.Errorf("its queue depth of %d is not from %d to %d", got.QueueDepth, minDepth, asked.QueueDepth)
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
