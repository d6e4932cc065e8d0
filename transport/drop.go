package transport

import (
	"log/slog"

	"github.com/lnetgo/lnetgo/wire"
)

// A dropReason says why an incoming message was not taken.
type dropReason struct {
	level slog.Level
	text  string
}

// Ordinary traffic can cause those at the debug level.
var (
	closing    = &dropReason{slog.LevelDebug, "dropped a message: the node or the interface is not open"}
	noRecord   = &dropReason{slog.LevelDebug, "dropped a message: a peer that it names cannot be remembered"}
	notAwaited = &dropReason{slog.LevelDebug, "dropped an answer that no operation awaits"}
	noMatch    = &dropReason{slog.LevelDebug, "dropped a message: no buffer matches"}
	tooLong    = &dropReason{slog.LevelDebug, "dropped a message that does not fit its buffer"}

	asymmetric       = &dropReason{slog.LevelWarn, "dropped a routed message: its last hop is not a gateway to its source"}
	tooManyResponses = &dropReason{slog.LevelWarn, "dropped a request: too many responses wait to leave, in all or for its address"}
	lazyFull         = &dropReason{slog.LevelWarn, "dropped a PUT: too many wait on lazy portals, in all or from its address"}
	noBufferCame     = &dropReason{slog.LevelWarn, "no buffer came for a waiting message"}

	wrongInterface = &dropReason{slog.LevelWarn, "a message was sent to the wrong interface"}
	notForwarding  = &dropReason{slog.LevelWarn, "dropped a message for another node: forwarding is off"}
	noRoute        = &dropReason{slog.LevelWarn, "dropped a message for another node: no route"}
	harmful        = &dropReason{slog.LevelWarn, "dropped a message for another node: it is a ping or push that could harm a kernel"}
	forgedSource   = &dropReason{slog.LevelWarn, "dropped a message for another node: its source is on the destination's own network"}
	noPath         = &dropReason{slog.LevelWarn, "dropped a message for another node: no path is usable"}
	noMemory       = &dropReason{slog.LevelWarn, "dropped a message for another node: no memory for its buffer"}
	hopStalled     = &dropReason{slog.LevelWarn, "dropped a message for another node: its next hop has stalled, and others need the buffers"}
	senderStalled  = &dropReason{slog.LevelWarn, "dropped a message for another node: its payload does not come, and others need the buffers"}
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

func (s *section) logDrop(a *arrival, h *wire.Header, reason *dropReason) {
	if !s.node.logs(reason.level) {
		return
	}
	details := []any{"from", a.from, "type", h.Type, "source", h.Src, "to", h.Dst, "length", h.PayloadLength}
	if h.Type == wire.Put || h.Type == wire.Get {
		details = append(details, "portal", h.Portal, "match_bits", h.MatchBits)
	}
	s.log(reason.level, reason.text, append(details, "arrived_on", a.rail.NID)...)
}
