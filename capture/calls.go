package capture

import (
	"cmp"
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/internal/escape"
	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/wire"
)

// UnknownOpcode is the opcode of a Call whose messages the capture does not show.
const UnknownOpcode = ^rpcwire.Opcode(0)

// Call is one Lustre RPC, from its first request to its reply.
type Call struct {
	Opcode rpcwire.Opcode
	// Time and Packet are those of the first request.
	Time           time.Time
	Packet         int
	Client, Server wire.NID
	XID            uint64
	// JobID may be empty. What is not printable in it is written as \xNN.
	JobID string

	EarlyReplies, Resends int
	// Answered is set by the reply, with its Status. Duration is the time until
	// then or, for an outstanding call in a Summary, until the end of the capture.
	Answered bool
	Status   int32
	Duration time.Duration
	// BulkStart and BulkEnd are when the bulk of the latest attempt was first and
	// last seen, counted from Time. They count only if HasBulk is set.
	HasBulk            bool
	BulkStart, BulkEnd time.Duration
}

// Phases divides the Duration of a call that has bulk.
func (c *Call) Phases() (before, during, after time.Duration) {
	return c.BulkStart, c.BulkEnd - c.BulkStart, max(c.Duration-c.BulkEnd, 0)
}

// callKey finds a call by a number that only its client can have used. It has no
// padding, so that it is hashed in one piece.
type callKey struct {
	handle, bits uint64
	client       wire.NID
	kind         callKeyKind
}

type callKeyKind uint64

const (
	byXID       callKeyKind = iota
	byExport                // a resend may come from another NID of the client
	byReplyBits             // newer servers reply to the match bits of the attempt
	byBulkBlock
)

// bulkBlock is the alignment of the oldest clients' match bits, and bulkRun that of
// the newest. An RPC's pieces lie within one such run.
const bulkBlock, bulkRun = 16, 128

// An openCall is a Call, and what is needed to find the rest of its messages.
type openCall struct {
	Call
	// sightings has the first request on each hop that has had no reply. A capture
	// made on a router holds every message twice.
	sightings    []Request
	aliases      []callKey
	matchBits    uint64
	connectCount uint32
	// viaRouter is set if the capture shows the client hand the request to a router.
	// Only a reply that reaches the client then answers it, since the router may lose one.
	viaRouter bool
}

// callTracker puts requests, bulk and replies together.
type callTracker struct {
	tally   *tally
	open    recent[callKey, *openCall] // by xid
	aliases recent[callKey, *openCall]
	// orphans are replies that came first, as they do when the request is held up
	// behind a hole in its stream, or was captured under another clock.
	orphans recent[callKey, orphan]
	matched Request
	closed  []*openCall // for reuse
}

type orphan struct {
	time   time.Time
	status int32
}

func (t *callTracker) init(tally *tally) {
	t.tally = tally
	t.open = recent[callKey, *openCall]{limit: maxWaiting, forget: t.giveUp}
	t.aliases.limit, t.orphans.limit = 2*maxWaiting, maxWaiting/4
}

// giveUp counts calls as outstanding, at the end or when there is no room for them.
func (t *callTracker) giveUp(calls []*openCall) {
	for _, c := range calls {
		if t.dropAliases(c); !c.Answered {
			c.Duration = t.tally.End.Sub(c.Time)
			t.tally.outstandingCall(&c.Call)
		}
	}
}

func (t *callTracker) dropAliases(c *openCall) {
	for _, key := range c.aliases {
		t.aliases.remove(key)
	}
	c.aliases = c.aliases[:0]
}

// observe runs after the pairer, and sets e.Call.
func (t *callTracker) observe(e *Event) {
	switch {
	case e.RPC != nil && e.RPC.Kind == RPCRequest:
		t.request(e)
	case e.RPC != nil:
		t.reply(e)
	case e.Request != nil: // the ACK or the data of a bulk piece
		t.bulk(e, &e.Request.Header)
	case e.Header != nil && !e.Cut && (e.Header.Type == wire.Put || e.Header.Type == wire.Get):
		t.bulk(e, e.Header)
	}
}

func (t *callTracker) request(e *Event) {
	h, body := e.Header, e.RPC.Body
	if body == nil {
		body = &rpcwire.Body{Opcode: UnknownOpcode}
	}
	key, export := callKey{client: h.Src, bits: h.MatchBits}, callKey{handle: body.Handle, bits: h.MatchBits, kind: byExport}
	resent, matchBits := body.Flags&(rpcwire.FlagResent|rpcwire.FlagReplay) != 0, cmp.Or(body.MatchBits, h.MatchBits)
	c, known := t.open.get(key)
	if !known && resent && body.Handle != 0 {
		c, known = t.aliases.get(export)
	}
	again := known && resent && (matchBits != c.matchBits || body.ConnectCount != c.connectCount)
	if again && c.Answered { // the reply was lost beyond the capture, and the wait starts anew
		t.close(c)
		known, again = false, false
	}
	if !known {
		c = t.newCall()
		c.Opcode, c.Time, c.Packet, c.Client, c.Server, c.XID = body.Opcode, e.Time, e.Packet, h.Src, h.Dst, h.MatchBits
		c.JobID = escape.Line(body.Job())
		t.open.put(key, c)
	} else if again {
		c.Resends, c.Server, c.HasBulk = c.Resends+1, h.Dst, false
	}
	if e.Call = &c.Call; !known || again {
		c.matchBits, c.connectCount = matchBits, body.ConnectCount
		t.index(c, h.Src, export)
	}
	hop := e.From.Addr()
	c.viaRouter = c.viaRouter || hop == h.Src.Addr() && e.To.Addr() != h.Dst.Addr()
	if len(c.sightings) < maxSightings && !slices.ContainsFunc(c.sightings, func(r Request) bool { return r.hop == hop }) {
		c.sightings = append(c.sightings, Request{e.Time, e.Packet, *h, hop})
	}
	if reply, ok := t.orphans.get(key); ok && !resent {
		t.orphans.remove(key)
		t.answer(c, reply.time, reply.status)
		t.close(c)
	}
}

// index replaces the aliases of c with those of its latest attempt.
func (t *callTracker) index(c *openCall, client wire.NID, export callKey) {
	add := func(key callKey, wanted bool) {
		if wanted {
			c.aliases = append(c.aliases, key)
			t.aliases.put(key, c)
		}
	}
	t.dropAliases(c)
	add(export, export.handle != 0)
	add(callKey{client: client, bits: c.XID, kind: byReplyBits}, client != c.Client)
	add(callKey{client: client, bits: c.matchBits, kind: byReplyBits}, c.matchBits != c.XID)
	add(callKey{client: client, bits: c.matchBits / bulkBlock, kind: byBulkBlock}, mayHaveBulk(c.Opcode))
}

func mayHaveBulk(op rpcwire.Opcode) bool {
	switch op {
	case rpcwire.OSTRead, rpcwire.OSTWrite, rpcwire.OSTQuotactl, rpcwire.MDSReadpage, rpcwire.MDSWritepage, rpcwire.MDSQuotactl,
		rpcwire.MDSBatch, rpcwire.MGSConfigRead, rpcwire.MGSTargetReg, rpcwire.OBDIdxRead, rpcwire.OutUpdate, UnknownOpcode:
		return true
	}
	return false
}

func (t *callTracker) reply(e *Event) {
	key, final := callKey{client: e.Header.Dst, bits: e.Header.MatchBits}, e.RPC.Kind != RPCEarlyReply
	c, known := t.open.get(key)
	if !known {
		c, known = t.aliases.get(callKey{client: key.client, bits: key.bits, kind: byReplyBits})
	}
	var status int32
	if body := e.RPC.Body; body != nil {
		if status = body.Status; known && c.Opcode == UnknownOpcode {
			c.Opcode = body.Opcode
		}
	}
	if !known {
		if final {
			t.orphans.put(key, orphan{e.Time, status})
		}
		return
	}
	arrived := !c.viaRouter || e.To.Addr() == e.Header.Dst.Addr()
	i := slices.IndexFunc(c.sightings, func(r Request) bool { return r.hop == e.To.Addr() })
	if i < 0 && !arrived { // it returns through another router
		i = len(c.sightings) - 1
	}
	i = max(i, 0)
	t.matched, e.Request, e.Call = c.sightings[i], &t.matched, &c.Call
	switch {
	case !final:
		if i == 0 && arrived {
			c.EarlyReplies++
		}
		return
	case arrived:
		t.answer(c, e.Time, status)
	case len(c.sightings) == 1 && !c.Answered:
		return
	}
	if c.sightings = slices.Delete(c.sightings, i, i+1); len(c.sightings) == 0 {
		t.close(c)
	}
}

func (t *callTracker) answer(c *openCall, when time.Time, status int32) {
	if !c.Answered {
		c.Answered, c.Status, c.Duration = true, status, max(when.Sub(c.Time), 0)
		t.tally.answeredCall(&c.Call)
	}
}

func (t *callTracker) close(c *openCall) {
	t.open.remove(callKey{client: c.Client, bits: c.XID})
	t.dropAliases(c)
	t.closed = append(t.closed, c)
}

func (t *callTracker) newCall() *openCall {
	last := len(t.closed) - 1
	if last < 0 {
		return new(openCall)
	}
	c := t.closed[last]
	*c, t.closed = openCall{sightings: c.sightings[:0], aliases: c.aliases[:0]}, t.closed[:last]
	return c
}

// bulk takes a message that belongs to the PUT or GET h, if that is a bulk piece.
// Its call has the match bits of the last piece.
func (t *callTracker) bulk(e *Event, h *wire.Header) {
	if rpcwire.PortalRole(h.Portal) != rpcwire.CarriesBulk {
		return
	}
	for block := h.MatchBits / bulkBlock; block <= (h.MatchBits|(bulkRun-1))/bulkBlock; block++ {
		c, ok := t.aliases.get(callKey{client: h.Dst, bits: block, kind: byBulkBlock})
		if !ok || c.matchBits < h.MatchBits {
			continue
		}
		if e.Call = &c.Call; !c.Answered {
			start := max(cmp.Or(e.began, e.Time).Sub(c.Time), 0)
			if !c.HasBulk || start < c.BulkStart {
				c.BulkStart = start
			}
			c.HasBulk, c.BulkEnd = true, max(c.BulkEnd, e.Time.Sub(c.Time), start)
		}
		return
	}
}
