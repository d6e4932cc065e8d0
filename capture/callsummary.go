package capture

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
)

// maxOpcodes is well above what Lustre has. Any more are added to UnknownOpcode.
const maxOpcodes = 256

// OpcodeTotals describes the calls of one opcode.
type OpcodeTotals struct {
	Opcode rpcwire.Opcode
	// Latency is of the answered calls, and the phases of those that had bulk.
	Latency, BeforeBulk, InBulk, AfterBulk Latency
	// Failed calls had a negative status.
	Failed, Outstanding, EarlyReplies, Resends int
}

type opcodeTally struct {
	OpcodeTotals
	latency, before, during, after histogram
}

// countCall returns the tally of a call's opcode, or nil if the filter leaves it out.
func (t *tally) countCall(c *Call) *opcodeTally {
	if !t.filter.takesOpcode(c.Opcode) || c.Duration < t.filter.MinLatency && t.filter.MinLatency > 0 {
		return nil
	}
	op := c.Opcode
	if t.opcodes[op] == nil && len(t.opcodes) >= maxOpcodes {
		op = UnknownOpcode
	}
	o := t.opcodes[op]
	if o == nil {
		o = &opcodeTally{OpcodeTotals: OpcodeTotals{Opcode: op}}
		t.opcodes[op] = o
	}
	o.EarlyReplies, o.Resends = o.EarlyReplies+c.EarlyReplies, o.Resends+c.Resends
	return o
}

func (t *tally) answeredCall(c *Call) {
	o := t.countCall(c)
	if o == nil {
		return
	}
	t.peer(c.Server).rpcs.add(c.Duration)
	if o.latency.add(c.Duration); c.Status < 0 {
		o.Failed++
	}
	if c.HasBulk {
		before, during, after := c.Phases()
		o.before.add(before)
		o.during.add(during)
		o.after.add(after)
	}
	t.Slowest = keepFirst(t.Slowest, c, func(a, b *Call) int { return cmp.Compare(b.Duration, a.Duration) })
}

func (t *tally) outstandingCall(c *Call) {
	if o := t.countCall(c); o != nil {
		o.Outstanding++
		t.Outstanding = keepFirst(t.Outstanding, c, func(a, b *Call) int { return a.Time.Compare(b.Time) })
	}
}

// keepFirst adds c to a sorted list, if it is among the first maxListed.
func keepFirst(list []Call, c *Call, order func(a, b *Call) int) []Call {
	at := len(list)
	for at > 0 && cmp.Or(order(c, &list[at-1]), c.Packet-list[at-1].Packet, cmp.Compare(c.XID, list[at-1].XID)) < 0 {
		at--
	}
	if at == maxListed {
		return list
	}
	return slices.Insert(list[:min(len(list), maxListed-1)], at, *c)
}

func (t *tally) summarizeCalls(s *Summary, end time.Time) {
	for _, op := range slices.Sorted(maps.Keys(t.opcodes)) {
		o := t.opcodes[op]
		o.Latency, o.BeforeBulk, o.InBulk, o.AfterBulk = o.latency.latency(), o.before.latency(), o.during.latency(), o.after.latency()
		s.Opcodes = append(s.Opcodes, o.OpcodeTotals)
	}
	for i := range s.Outstanding {
		s.Outstanding[i].Duration = max(end.Sub(s.Outstanding[i].Time), 0)
	}
}
