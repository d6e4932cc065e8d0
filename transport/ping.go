package transport

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/lnetgo/lnetgo/internal/native"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

// cookieBits leaves room for the mark by which nodes of this package know each other.
const cookieBits = native.CookieBits

func (n *Node) handleOf(m *message) wire.Handle {
	h := wire.Handle{Interface: n.cookie, Object: m.op.ID}
	if m.purpose != purposeData {
		h.Interface |= native.Mark << cookieBits
	}
	return h
}

func isNative(h wire.Handle) bool { return h.Interface>>cookieBits == native.Mark }

// PingResult is a node's description of itself.
type PingResult struct {
	wire.PingInfo
	// Native reports that the node runs this package.
	Native bool
	// RoundTrip includes the dial, if there had to be one.
	RoundTrip time.Duration
}

// PingRequest describes a ping in full.
type PingRequest struct {
	// Target and Source are those of Request.
	Target wire.ProcessID
	Source wire.NID
	// Via is the only gateway that a routed ping may take. It fails if that route is down.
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
const firstPingSize = 32 + 24*(wire.MaxInterfaces-1) + len(native.Trailer)

// enlargePing gives r the buffer that its cut-off answer asks for, and reports
// whether to ping again. It does so once, so that a peer cannot keep us asking.
func enlargePing(r *Request, length int, err error) bool {
	short, ok := errors.AsType[*wire.ShortPingError](err)
	if !ok || length != firstPingSize || len(r.Data) != firstPingSize {
		return false
	}
	r.Data = make([]byte, short.Need+len(native.Trailer))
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
	return PingResult{PingInfo: info, Native: native.Answered(answer)}, nil
}

// receiveOwn serves portal 0: pings and pushes.
func (s *section) receiveOwn(r *rxMessage) {
	h := &r.header
	if h.MatchBits != wire.PingMatchBits {
		s.dropReceived(r, noMatch)
		return
	}
	if h.Type == wire.Put {
		r.use, r.scratch = forPush, make([]byte, min(h.PayloadLength, wire.MaxPingInfoSize))
		r.dst = lnd.Bytes(r.scratch)
		s.accept(r)
		return
	}
	answer := s.node.peers.PingInfo(r.rail, isNative(h.Handle))
	if int(h.Offset) > len(answer) {
		s.dropReceived(r, tooLong)
		return
	}
	answer = answer[h.Offset:]
	r.use, r.dst = forPing, lnd.Bytes(answer[:min(len(answer), int(h.Length))])
	s.reply(r)
	s.release(r)
}

// pushReceived needs the control lock.
func (s *section) pushReceived(r *rxMessage) {
	if n := s.node; r.rail != n.loop && n.running() {
		n.peers.Pushed(r.hop, r.origin, r.scratch, isNative(r.header.Handle))
	}
	s.acknowledge(r, r.dst.Len())
}
