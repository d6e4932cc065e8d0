package doctor

import (
	"context"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/lnetgo/lnetgo/internal/native"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// A probe is a local NI that sends pings and filler, and answers nothing.
type probe struct {
	ni     lnd.NI
	id     wire.ProcessID
	device string
	cookie uint64 // tells our replies from those to an earlier owner of the NID

	mu      sync.Mutex
	lastID  uint64
	pending map[uint64]*exchange
	dials   map[wire.NID]dial
}

// dial is how the first connection to a peer went.
type dial struct {
	passed   [lnd.Established + 1]time.Time
	highPort bool
	knownAs  wire.NID
}

func (d *dial) reached(m lnd.Milestone) bool { return !d.passed[m].IsZero() }

// exchange is a ping that waits for its answer. The probe's lock guards it.
type exchange struct {
	hop    wire.NID
	answer []byte
	via    wire.NID
	done   chan error
}

// A path leads from a local NI, through hop, to target. Without a router, the hop
// is the target.
type path struct {
	*probe
	hop, target wire.ProcessID
}

func (p path) routed() bool { return p.hop != p.target }

func directPath(p *probe, to wire.ProcessID) path { return path{p, to, to} }

func lustreAt(nid wire.NID) wire.ProcessID { return wire.ProcessID{NID: nid, PID: wire.LustrePID} }

// A contact is one ping along a path, and all that was seen of it.
type contact struct {
	path
	dial
	began, ended time.Time
	info         wire.PingInfo
	via          wire.NID // the last hop of the answer
	native       bool     // the target is an lnetgo node
	err          error
	icmp         bool // an ICMP "unreachable" came to this host meanwhile
}

func (c *contact) took() time.Duration { return c.ended.Sub(c.began) }

func (e *exam) openProbe(driver lnd.Driver, nid wire.NID) (*probe, error) {
	p := &probe{
		id: wire.ProcessID{NID: nid, PID: e.pid}, cookie: native.Mark<<native.CookieBits | uint64(time.Now().UnixNano())&(1<<native.CookieBits-1),
		pending: map[uint64]*exchange{}, dials: map[wire.NID]dial{},
	}
	// The backend's own timeout must not end a wait before ours does.
	config := lnd.Config{NID: nid, PID: e.pid, Timeout: 2 * e.Timeout, Logger: e.Logger, Trace: p.trace}
	var err error
	if p.ni, err = driver.Open(context.WithoutCancel(e.ctx), config, p); err != nil {
		return nil, err
	}
	p.device = p.ni.Info().Device
	return p, nil
}

func (p *probe) trace(progress lnd.Progress) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if d := p.dials[progress.Peer]; !d.reached(progress.Passed) {
		d.passed[progress.Passed], d.highPort, d.knownAs = time.Now(), progress.HighPort, progress.KnownAs
		p.dials[progress.Peer] = d
	}
}

// exchange sends any filler and then a ping, on the same connection. Silence gives
// os.ErrDeadlineExceeded.
func (p path) exchange(ctx context.Context, filler []byte) (*exchange, error) {
	x := &exchange{hop: p.hop.NID, done: make(chan error, 1)}
	p.mu.Lock()
	p.lastID += 2
	id := p.lastID
	p.pending[id] = x
	p.mu.Unlock()
	defer func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.pending, id)
	}()

	if len(filler) > 0 {
		// A REPLY that nobody awaits is read and dropped, and can match no portal.
		p.send(id-1, wire.Header{Type: wire.Reply, Handle: wire.NoHandle()}, filler)
	}
	p.send(id, wire.Header{
		Type: wire.Get, Portal: wire.PingPortal, MatchBits: wire.PingMatchBits, Length: wire.MaxPingInfoSize,
		Handle: wire.Handle{Interface: p.cookie, Object: id},
	}, nil)
	select {
	case err := <-x.done:
		return x, err
	case <-ctx.Done():
		return x, os.ErrDeadlineExceeded
	}
}

// ping is an exchange with that many bytes of filler, and all that was seen of it.
func (p path) ping(ctx context.Context, filler int) *contact {
	unreachables := countUnreachables()
	c := &contact{path: p, began: time.Now()}
	x, err := p.exchange(ctx, make([]byte, filler))
	c.err, c.ended = err, time.Now()

	p.mu.Lock()
	c.dial, c.via = p.dials[p.hop.NID], x.via
	p.mu.Unlock()
	switch c.err {
	case nil:
		c.native = native.Answered(x.answer)
		if c.info, c.err = wire.ParsePingInfo(x.answer); c.err != nil {
			c.err = &lnd.Error{Stage: lnd.StageResponse, Err: fmt.Errorf("%w: %w", transport.ErrBadReply, c.err)}
		}
	case os.ErrDeadlineExceeded:
		c.err = &lnd.Error{Stage: c.stageReached(), Err: silence{}}
		if !c.reached(lnd.Established) || filler > 0 {
			p.ni.Disconnect(p.hop)
		}
	default:
		c.icmp = countUnreachables() > unreachables
	}
	return c
}

// silence is the error of a wait that we ended.
type silence struct{}

func (silence) Error() string { return "no answer" }
func (silence) Unwrap() error { return os.ErrDeadlineExceeded }

func (c *contact) stageReached() lnd.Stage {
	switch {
	case c.reached(lnd.Established):
		return lnd.StageResponse
	case c.reached(lnd.Connected):
		return lnd.StageHandshake
	case c.reached(lnd.Resolved) || !isRDMA(c.hop.NID):
		return lnd.StageConnect
	}
	return lnd.StageRoute
}

func isRDMA(nid wire.NID) bool { return nid.Net().Type() == wire.O2IB }

func (p path) send(id uint64, h wire.Header, payload []byte) {
	h.Src, h.SrcPID, h.Dst, h.DstPID, h.PayloadLength = p.id.NID, p.id.PID, p.target.NID, p.target.PID, uint32(len(payload))
	p.ni.Send(&lnd.Tx{ID: id, Peer: p.hop, Header: h, Payload: lnd.Bytes(payload), Probe: true, Lone: true})
}

func (x *exchange) end(r lnd.Result) {
	err := r.Err
	if err == nil && r.Status != lnd.OK {
		err = fmt.Errorf("%v", r.Status)
	}
	select {
	case x.done <- err:
	default:
	}
}

// Arrived implements lnd.Handler, as do the methods below.
func (p *probe) Arrived(rx lnd.Rx) {
	h := rx.Header()
	var sink []byte
	p.mu.Lock()
	if x := p.pending[h.Handle.Object]; x != nil && x.answer == nil && h.Type == wire.Reply && h.Handle.Interface == p.cookie {
		sink = make([]byte, min(h.PayloadLength, wire.MaxPingInfoSize))
		x.answer, x.via = sink, rx.From().NID
	}
	p.mu.Unlock()
	if sink == nil {
		rx.Drop()
		return
	}
	rx.Accept(h.Handle.Object|receiveBit, lnd.Bytes(sink))
}

// receiveBit keeps the ids of receives apart from those of sends.
const receiveBit = 1 << 63

func (p *probe) Received(id uint64, r lnd.Result) { p.end(id&^receiveBit, r) }

func (p *probe) Sent(tx *lnd.Tx, r lnd.Result) {
	if r.Status != lnd.OK {
		p.end(tx.ID, r)
	}
}

func (p *probe) end(id uint64, r lnd.Result) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if x := p.pending[id]; x != nil {
		x.end(r)
	}
}

func (p *probe) PathChanged(peer wire.ProcessID, state lnd.PathState, r lnd.Result) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, x := range p.pending {
		if state == lnd.Lost && r.Status != lnd.OK && x.hop == peer.NID {
			x.end(r)
		}
	}
}

func (p *probe) LinkChanged(bool) {}
