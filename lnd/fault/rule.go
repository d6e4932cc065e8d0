// Package fault injects faults into any backend, by the rules of `lnetctl fault`:
// messages are dropped, delayed, or failed with a chosen status.
//
// A [Set] holds a node's rules, and [Set.Wrap] applies them to a driver. Rules
// may change at any time. While there are none, a message costs one atomic load
// more, and no allocation. For anything that rules cannot say, see package intercept.
//
// The data of a direct GET on o2ib arrives without a REPLY message, so only the
// node that answers it can apply a rule to it.
package fault

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/lnd/intercept"
	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/wire"
)

// ErrInjected is the cause of every failure that a rule forces.
var ErrInjected = errors.New("failed by a fault rule")

// Kind is what a rule does to the messages that it hits.
type Kind uint8

const (
	// Drop silently discards a message as it is received. A rule with Statuses
	// fails it as it is sent instead.
	Drop Kind = iota
	// Delay holds a message for Latency, as it is sent or received. A held send
	// keeps its credits, and a held receive may hold back its connection.
	Delay
)

// String returns "drop" or "delay".
func (k Kind) String() string {
	if k == Delay {
		return "delay"
	}
	return "drop"
}

// A Rule picks messages and says what befalls them. A field that is left empty
// matches every message.
type Rule struct {
	Kind Kind

	// Source and Dest match a message's origin and final destination, and Local
	// the interface that it passes through.
	Source, Dest, Local wire.Pattern
	// Portals limits the rule to PUTs and GETs on those portals.
	Portals []uint32
	Types   []wire.MsgType
	// MatchBits limits the rule to PUTs, GETs and ACKs that have one of them.
	MatchBits []uint64
	// Opcodes limits the rule to those Lustre RPCs: to their requests and their
	// replies, unless Portals or the ends tell the two apart. Bulk and early replies
	// do not match.
	Opcodes []rpcwire.Opcode

	// Rate hits one random message in each run of so many that match; 1 hits all.
	Rate int
	// Interval, in place of Rate, hits one message at a random time in each.
	Interval time.Duration
	// Random, in place of either, hits each message with even odds.
	Random bool
	// All makes a drop rule hit every match in both directions: it discards what
	// is received, and fails what is sent, with HealthStatuses if it has no Statuses.
	All bool
	// Count, if not zero, is how many messages the rule hits before it lets all pass.
	Count int

	// Statuses are the failures that a drop rule forces, one picked at random
	// each time. The message is not sent.
	Statuses []lnd.Status
	// Latency is how long a delay rule holds a message.
	Latency time.Duration
}

// HealthStatuses returns the kernel's failure statuses, among which lnetctl's
// "--health_error random" chooses.
func HealthStatuses() []lnd.Status {
	return []lnd.Status{
		lnd.LocalInterrupt, lnd.LocalDropped, lnd.LocalAborted, lnd.LocalNoRoute, lnd.LocalError, lnd.LocalTimeout,
		lnd.RemoteError, lnd.RemoteDropped, lnd.RemoteTimeout, lnd.NetworkTimeout,
	}
}

func hasPortal(t wire.MsgType) bool { return t == wire.Put || t == wire.Get }

func hasMatchBits(t wire.MsgType) bool { return t != wire.Reply }

func carriesRPCs(portal uint32) bool {
	role := rpcwire.PortalRole(portal)
	return role == rpcwire.CarriesRequests || role == rpcwire.CarriesReplies
}

func mayHoldRPC(h *wire.Header) bool { return h.Type == wire.Put && carriesRPCs(h.Portal) }

func (r *Rule) validate() error {
	for _, portal := range r.Portals {
		if portal >= wire.MaxPortals {
			return fmt.Errorf("there is no portal %d: they go from 0 to %d", portal, wire.MaxPortals-1)
		}
	}
	for _, t := range r.Types {
		if t > wire.Reply {
			return fmt.Errorf("there is no message type %d", uint32(t))
		}
	}
	for _, s := range r.Statuses {
		if s == lnd.OK || s == lnd.Canceled || s == lnd.NoMatch || s > lnd.Unexpected {
			return fmt.Errorf("the status %v is not a fault that can be forced", s)
		}
	}
	switch {
	case r.Kind > Delay:
		return fmt.Errorf("there is no kind of rule %d", r.Kind)
	case len(r.Portals) > 0 && len(r.Types) > 0 && !slices.ContainsFunc(r.Types, hasPortal):
		return errors.New("only PUT and GET have a portal")
	case len(r.MatchBits) > 0 && len(r.Types) > 0 && !slices.ContainsFunc(r.Types, hasMatchBits):
		return errors.New("a REPLY has no match bits")
	case len(r.Opcodes) > 0 && len(r.Types) > 0 && !slices.Contains(r.Types, wire.Put):
		return errors.New("only a PUT has an opcode: an RPC's reply is a PUT too")
	case len(r.Opcodes) > 0 && len(r.Portals) > 0 && !slices.ContainsFunc(r.Portals, carriesRPCs):
		return errors.New("only Lustre's request and reply portals have opcodes")
	case r.Rate < 0 || r.Interval < 0 || r.Count < 0:
		return errors.New("the rate, interval or count is negative")
	case r.Rate > 0 && r.Interval > 0:
		return errors.New("give a rate or an interval, not both")
	case r.Rate == 0 && r.Interval == 0 && !r.Random && !r.All:
		return errors.New("give a rate or an interval")
	case r.Kind == Delay && r.Latency <= 0:
		return errors.New("give a latency above zero")
	case r.Kind == Delay && (r.All || len(r.Statuses) > 0):
		return errors.New("only a drop rule can drop all or force a status")
	case r.Kind == Drop && r.Latency != 0:
		return errors.New("only a delay rule has a latency")
	}
	return nil
}

func (r Rule) clone() Rule {
	r.Portals, r.Types, r.Statuses = slices.Clone(r.Portals), slices.Clone(r.Types), slices.Clone(r.Statuses)
	r.MatchBits, r.Opcodes = slices.Clone(r.MatchBits), slices.Clone(r.Opcodes)
	return r
}

func (r *Rule) matches(m *intercept.Message) bool {
	h, local, sending := &m.Header, m.From.NID, !m.Incoming
	if m.Incoming {
		local = m.To.NID
	}
	fits := func(p *wire.Pattern, nid wire.NID) bool { return p.IsZero() || p.MatchNID(nid) }
	return (r.Kind == Delay || r.All || sending == (len(r.Statuses) > 0)) &&
		(len(r.Types) == 0 || slices.Contains(r.Types, h.Type)) &&
		(len(r.Portals) == 0 || hasPortal(h.Type) && slices.Contains(r.Portals, h.Portal)) &&
		fits(&r.Source, h.Src) && fits(&r.Dest, h.Dst) && fits(&r.Local, local) &&
		(len(r.MatchBits) == 0 || hasMatchBits(h.Type) && slices.Contains(r.MatchBits, h.MatchBits)) &&
		(len(r.Opcodes) == 0 || mayHoldRPC(h) && r.matchesOpcode(m.Payload))
}

func (r *Rule) matchesOpcode(payload lnd.Buffer) bool {
	var head [rpcwire.HeadSize]byte
	var rpc rpcwire.Message
	if rpc.DecodeHead(head[:payload.CopyTo(head[:])]) != nil {
		return false
	}
	early := rpc.Body.Type != rpcwire.TypeRequest && rpc.Checksum != 0
	return !early && slices.Contains(r.Opcodes, rpc.Body.Opcode)
}

// Stats counts what a rule has done since it was added or reset.
type Stats struct {
	// Matched counts the messages that fit the rule, and Hit those of them that it
	// dropped, failed or delayed.
	Matched, Hit uint64
	// Put, Get, Ack and Reply divide Hit by message type.
	Put, Get, Ack, Reply uint64
}

// An Entry is a rule in a Set, with its counters.
type Entry struct {
	Rule
	Stats Stats
}

// An active rule knows which message it hits next. The Set's lock guards it.
type active struct {
	Entry
	hitAt     uint64    // by rate: the value of Stats.Matched
	hitTime   time.Time // by interval
	periodEnd time.Time
}

func (a *active) restart(random *rand.Rand) {
	a.Stats = Stats{}
	if a.Interval > 0 {
		a.beginPeriod(time.Now(), random)
	}
}

func (a *active) beginPeriod(start time.Time, random *rand.Rand) {
	a.hitTime, a.periodEnd = start.Add(time.Duration(random.Int64N(int64(a.Interval)))), start.Add(a.Interval)
}

func (a *active) spent() bool { return a.Count > 0 && a.Stats.Hit >= uint64(a.Count) }

// hits counts a message that matches, and decides its fate.
func (a *active) hits(t wire.MsgType, random *rand.Rand) (hit bool) {
	switch matched := a.Stats.Matched; {
	case a.spent():
	case a.All:
		hit = true
	case a.Random:
		hit = random.IntN(2) == 0
	case a.Rate > 0:
		if matched%uint64(a.Rate) == 0 {
			a.hitAt = matched + random.Uint64N(uint64(a.Rate))
		}
		// As in the kernel, a rate of 2 begins with a hit; scripts count on it.
		if matched == 0 && a.Rate == 2 {
			a.hitAt = 0
		}
		hit = matched == a.hitAt
	default:
		now := time.Now()
		if hit = !now.Before(a.hitTime); hit {
			if now.Before(a.periodEnd) {
				now = a.periodEnd
			}
			a.beginPeriod(now, random)
		}
	}
	a.Stats.Matched++
	if hit {
		a.Stats.count(t)
	}
	return hit
}

func (s *Stats) count(t wire.MsgType) {
	s.Hit++
	switch t {
	case wire.Put:
		s.Put++
	case wire.Get:
		s.Get++
	case wire.Ack:
		s.Ack++
	case wire.Reply:
		s.Reply++
	}
}

// failure picks the result that a drop rule forces on a send.
func (a *active) failure(random *rand.Rand) lnd.Result {
	statuses := a.Statuses
	if len(statuses) == 0 {
		statuses = HealthStatuses()
	}
	status, stage := statuses[random.IntN(len(statuses))], lnd.StageTransfer
	switch status {
	case lnd.AddressError, lnd.Unreachable:
		stage = lnd.StageRoute
	case lnd.ConnectError:
		stage = lnd.StageConnect
	case lnd.Rejected:
		stage = lnd.StageHandshake
	}
	return lnd.Result{
		Status: status, Err: &lnd.Error{Stage: stage, Err: ErrInjected},
		// A real failure of these kinds leaves the sender in doubt.
		MayHaveArrived: status > lnd.LocalError,
	}
}
