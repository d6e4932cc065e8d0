package capture

import (
	"net/netip"
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/wire"
)

// Filter narrows what Merge reports. The zero value takes everything.
type Filter struct {
	// NIDs, if there are any, leaves out of the events and the Summary all that is
	// not to, from or through one of them.
	NIDs []wire.NID
	// Opcodes, if there are any, keeps only the events of those RPCs, with their bulk.
	// MinLatency keeps only the responses that took at least so long. In the Summary,
	// both narrow what is said of RPCs, and leave the totals of LNet messages whole.
	Opcodes    []rpcwire.Opcode
	MinLatency time.Duration
}

type filter struct {
	Filter
	nids  map[wire.NID]bool
	addrs map[netip.Addr]bool
}

func newFilter(f Filter) filter {
	nids, addrs := map[wire.NID]bool{}, map[netip.Addr]bool{}
	for _, nid := range f.NIDs {
		nids[nid], addrs[nid.Addr()] = true, true
	}
	return filter{f, nids, addrs}
}

// takesEnds goes by an address only where no NID of the event accounts for it,
// since one address may have a NID on several nets.
func (f *filter) takesEnds(e *Event) bool {
	if len(f.NIDs) == 0 {
		return true
	}
	src, dst := e.NIDs()
	from, to := e.From.Addr(), e.To.Addr()
	return f.nids[src] || f.nids[dst] || f.addrs[from] && from != src.Addr() || f.addrs[to] && to != dst.Addr()
}

func (f *filter) takesOpcode(op rpcwire.Opcode) bool {
	return len(f.Opcodes) == 0 || slices.Contains(f.Opcodes, op)
}

func (f *filter) shows(e *Event) bool {
	if latency, ok := e.Latency(); f.MinLatency > 0 && (!ok || latency < f.MinLatency) {
		return false
	}
	return f.takesOpcode(e.Opcode())
}
