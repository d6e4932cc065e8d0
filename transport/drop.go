package transport

import (
	"log/slog"

	"github.com/lnetgo/lnetgo/wire"
)

// Drop tells Config.OnDrop of a message that the node has discarded. Its sender is not told.
type Drop struct {
	Kind DropKind
	// Why is the reason in full, as the log has it.
	Why string
	// Header has the message's type, origin, destination, portal, match bits and length.
	Header wire.Header
	// Sender is the last hop, and Local the NID on which the message came.
	Sender wire.ProcessID
	Local  wire.NID
}

// DropKind is the kind of reason for which a message was dropped.
type DropKind string

// The kinds of reason.
const (
	DropNoMatch      DropKind = "no match"      // no buffer matched, or none came to a lazy portal
	DropTooLong      DropKind = "too long"      // for its buffer, or for the GET that it answers
	DropNotAwaited   DropKind = "not awaited"   // an ACK or REPLY that is late, or comes twice
	DropLimit        DropKind = "limit"         // one of Config.Limits
	DropRefused      DropKind = "refused"       // it is misaddressed, forged or harmful
	DropNotForwarded DropKind = "not forwarded" // it is for another node, and cannot be sent on
	DropClosing      DropKind = "closing"
)

// A dropReason says why an incoming message was not taken.
type dropReason struct {
	kind  DropKind
	level slog.Level
	text  string
}

// Ordinary traffic can cause those at the debug level.
var (
	closing       = &dropReason{DropClosing, slog.LevelDebug, "dropped a message: the node or the interface is not open"}
	noRecord      = &dropReason{DropLimit, slog.LevelDebug, "dropped a message: a peer that it names cannot be remembered"}
	notAwaited    = &dropReason{DropNotAwaited, slog.LevelDebug, "dropped an answer that no operation awaits"}
	unwantedReply = &dropReason{DropTooLong, slog.LevelDebug, "dropped a REPLY that is too long for its GET, or whose GET is ending"}
	noMatch       = &dropReason{DropNoMatch, slog.LevelInfo, "dropped a message: no buffer matches"}
	tooLong       = &dropReason{DropTooLong, slog.LevelInfo, "dropped a message that does not fit its buffer"}

	asymmetric       = &dropReason{DropRefused, slog.LevelWarn, "dropped a routed message: its last hop is not a gateway to its source"}
	tooManyResponses = &dropReason{DropLimit, slog.LevelWarn, "dropped a request: too many responses wait to leave, in all or for its address"}
	lazyFull         = &dropReason{DropLimit, slog.LevelWarn, "dropped a PUT: too many wait on lazy portals, in all or from its address"}
	noBufferCame     = &dropReason{DropNoMatch, slog.LevelWarn, "no buffer came for a waiting message"}

	wrongInterface = &dropReason{DropRefused, slog.LevelWarn, "a message was sent to the wrong interface"}
	notForwarding  = &dropReason{DropNotForwarded, slog.LevelWarn, "dropped a message for another node: forwarding is off"}
	noRoute        = &dropReason{DropNotForwarded, slog.LevelWarn, "dropped a message for another node: no route"}
	harmful        = &dropReason{DropRefused, slog.LevelWarn, "dropped a message for another node: it is a ping or push that could harm a kernel"}
	forgedSource   = &dropReason{DropRefused, slog.LevelWarn, "dropped a message for another node: its source is on the destination's own network"}
	noPath         = &dropReason{DropNotForwarded, slog.LevelWarn, "dropped a message for another node: no path is usable"}
	noMemory       = &dropReason{DropNotForwarded, slog.LevelWarn, "dropped a message for another node: no memory for its buffer"}
	nextHopFailed  = &dropReason{DropNotForwarded, slog.LevelWarn, "dropped a message for another node: it could not be sent on"}
	hopStalled     = &dropReason{DropNotForwarded, slog.LevelWarn, "dropped a message for another node: its next hop has stalled, and others need the buffers"}
	senderStalled  = &dropReason{DropNotForwarded, slog.LevelWarn, "dropped a message for another node: its payload does not come, and others need the buffers"}
)

// drop discards a message of which the node has no record. The caller holds no lock.
func (n *Node) drop(a *arrival, h *wire.Header, reason *dropReason) {
	sh := shardOf(n.peers.Self)
	if a.hop != nil {
		sh = shardOf(a.hop)
	}
	s := sh.lock()
	s.countDropped(a, h)
	s.logDrop(a, h, reason)
	if reason == wrongInterface {
		s.disconnect(a.rail, a.from)
	}
	s.later(action{dropPayload, a.rx})
	s.unlock()
}

// dropReceived discards a message that is bound to no buffer, and frees its record.
func (s *section) dropReceived(r *rxMessage, reason *dropReason) {
	if s.isControl() || shardOf(r.hop) == s.shard {
		s.countDropped(&r.arrival, &r.header)
	} else {
		a, h := r.arrival, r.header
		s.later(action{callBackend, func() {
			s := shardOf(a.hop).lock()
			s.countDropped(&a, &h)
			s.unlock()
		}})
	}
	s.logDrop(&r.arrival, &r.header, reason)
	s.dropPayload(r)
	s.release(r)
}

// dropPayload answers a header that has not been answered yet.
func (s *section) dropPayload(r *rxMessage) {
	if r.rx != nil {
		s.later(action{dropPayload, r.rx})
		r.rx = nil
	}
}

func (s *section) countDropped(a *arrival, h *wire.Header) {
	if a.hop == nil {
		s.shard.CountDropped(h.Type, int(h.PayloadLength))
	} else {
		s.pathTo(a.rail, a.hop).CountDropped(h.Type, int(h.PayloadLength))
	}
}

// logDrop tells the log and Config.OnDrop.
func (s *section) logDrop(a *arrival, h *wire.Header, reason *dropReason, details ...any) {
	if onDrop := s.node.config.OnDrop; onDrop != nil {
		d := Drop{Kind: reason.kind, Why: reason.text, Header: *h, Sender: a.from, Local: a.rail.NID}
		s.later(action{callFunc, func() { onDrop(d) }})
	}
	if !s.node.logs(reason.level) {
		return
	}
	details = append([]any{"from", a.from, "type", h.Type, "source", h.Src, "to", h.Dst, "length", h.PayloadLength}, details...)
	if h.Type == wire.Put || h.Type == wire.Get {
		details = append(details, "portal", h.Portal, "match_bits", h.MatchBits)
	}
	s.log(reason.level, reason.text, append(details, "arrived_on", a.rail.NID)...)
}
