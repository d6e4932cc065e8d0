package transport

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

// Nodes of this package know each other by a mark that kernels never see. Their
// pings and pushes carry nativeMark in the top of the wire handle's interface
// cookie, which only its issuer interprets, and which for a kernel is a time that
// would lie in the year 2217. Only such a ping gets nativeTrailer after its answer.
const (
	cookieBits    = 48
	nativeMark    = 0x6c67
	nativeTrailer = "lnetgo\x00\x01" // the last byte is a version
)

func (n *Node) handleOf(m *message) wire.Handle {
	h := wire.Handle{Interface: n.cookie, Object: m.id}
	if m.purpose != purposeData {
		h.Interface |= nativeMark << cookieBits
	}
	return h
}

func isNative(h wire.Handle) bool { return h.Interface>>cookieBits == nativeMark }

// PingResult is a node's description of itself.
type PingResult struct {
	wire.PingInfo
	// Native reports that the node runs this package.
	Native bool
	// RoundTrip includes the dial, if there had to be one.
	RoundTrip time.Duration

	routedFrom *rail // the source of one of LNet's own pings, if that was routed
}

// PingRequest describes a ping in full.
type PingRequest struct {
	// Target and Source are those of Request.
	Target wire.ProcessID
	Source wire.NID
	// Via is the only gateway that a routed ping may take, whatever the state of its route.
	Via wire.NID
	// NoResend gives up after one failed attempt. A routed ping without Via still
	// leaves a gateway that proves not to lead to the target.
	NoResend bool
}

// Ping asks the interface nid for its node's description. It changes nothing at
// the peer, nor in what this node knows of its NIDs.
func (n *Node) Ping(ctx context.Context, nid wire.NID) (PingResult, error) {
	return n.PingWith(ctx, PingRequest{Target: wire.ProcessID{NID: nid}})
}

// PingWith is Ping with more choices.
func (n *Node) PingWith(ctx context.Context, p PingRequest) (PingResult, error) {
	r := pingRequest(p.Target)
	r.Source, r.NoResend, r.OnlyTarget = p.Source, p.NoResend, true
	r.Via, r.onlyVia = p.Via, p.Via.IsValid()
	for {
		start := time.Now()
		length, err := n.await(ctx, r, wire.Get, purposePing)
		roundTrip := time.Since(start)
		result, err := readPing(&r, length, err)
		if err == nil {
			result.RoundTrip = roundTrip
		}
		if !enlargePing(&r, length, err) {
			return result, err
		}
	}
}

// firstPingSize holds the answer of a node with wire.MaxInterfaces IPv6 NIDs.
const firstPingSize = 32 + 24*(wire.MaxInterfaces-1) + len(nativeTrailer)

// enlargePing gives r the buffer that its cut-off answer asks for, and reports
// whether to ping again. It does so once, so that a peer cannot keep us asking.
func enlargePing(r *Request, length int, err error) bool {
	short, ok := errors.AsType[*wire.ShortPingError](err)
	if !ok || length != firstPingSize || len(r.Data) != firstPingSize {
		return false
	}
	r.Data = make([]byte, short.Need+len(nativeTrailer))
	return true
}

func pingRequest(target wire.ProcessID) Request {
	return Request{
		Target: target, Portal: wire.PingPortal, MatchBits: wire.PingMatchBits, Repeatable: true,
		Data: make([]byte, firstPingSize),
	}
}

func readPing(r *Request, length int, err error) (PingResult, error) {
	if err != nil {
		return PingResult{}, err
	}
	answer := r.Data[:length]
	info, err := wire.ParsePingInfo(answer)
	if err != nil {
		return PingResult{}, &Error{Op: "ping", Target: r.target(), Stage: lnd.StageResponse, Err: fmt.Errorf("%w: %w", ErrBadReply, err)}
	}
	mark := nativeTrailer[:len(nativeTrailer)-1]
	return PingResult{PingInfo: info, Native: bytes.HasSuffix(answer[:length-1], []byte(mark))}, nil
}

// sendPing starts one of LNet's own pings.
func (n *Node) sendPing(r Request, why purpose, then func(PingResult, error)) {
	n.sendOwn(r, wire.Get, why, func(o outcome, err error) {
		result, err := readPing(&r, o.length, err)
		if enlargePing(&r, o.length, err) {
			n.sendPing(r, why, then)
			return
		}
		result.routedFrom = o.routedFrom
		then(result, err)
	})
}

// receiveOwn serves portal 0: pings and pushes.
func (n *Node) receiveOwn(a *arrival) verdict {
	h := a.header
	if h.MatchBits != wire.PingMatchBits {
		return n.drop(a)
	}
	if h.Type == wire.Put {
		r := n.newReceipt(a, forPush)
		r.scratch = make([]byte, min(h.PayloadLength, wire.MaxPingInfoSize))
		r.dst = lnd.Bytes(r.scratch)
		return verdict{accept: r}
	}
	answer := n.announced.forNative
	if !isNative(h.Handle) {
		answer = n.announced.info
		if !n.discoverable() && a.rail != n.loop {
			answer = n.soleInfo(a.rail)
		}
	}
	if int(h.Offset) > len(answer) {
		return n.drop(a)
	}
	answer = answer[h.Offset:]
	return n.reply(a, nil, lnd.Bytes(answer[:min(len(answer), int(h.Length))]))
}

// unpinFirstPings lets a client's pings leave a silent path that has never carried
// anything. No peer has seen their pin yet.
func (n *Node) unpinFirstPings(silent pathKey) {
	if silent.hop.cell.EverHeard() || n.discoverable() {
		return
	}
	for m := range n.messages.All() {
		if m.purpose != purposePing || m.arrived || m.oneAttempt || !silent.carries(m) {
			continue
		}
		free, dst := m.request, n.remoteOf(m.request.Dst)
		free.Unpinned = true
		if !dst.pinnedByCaller && dst.known == nil && dst.discovery == nil && n.sel.HasAlternative(&free, m.path) {
			n.sel.ClearPin(dst.cell)
		}
	}
}
