package capture

import (
	"cmp"
	"fmt"
	"maps"
	"math/bits"
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/wire"
)

const (
	maxPeers  = 1 << 15
	maxListed = 100
)

// Summary totals a capture. A message counts on each hop where it is seen.
type Summary struct {
	Packets    int
	Start, End time.Time
	Messages   Counts
	// Peers is in the order of their NIDs. Any beyond 32,768 are added together
	// under the zero NID.
	Peers []Peer
	// Unanswered lists the first 100 requests that got no ACK or REPLY.
	Unanswered []Request
	// Opcodes totals the Lustre RPCs, in the order of their opcodes. Slowest lists
	// the 100 answered ones that took longest, and Outstanding the 100 oldest with no
	// reply, both longest first.
	Opcodes              []OpcodeTotals
	Slowest, Outstanding []Call
	// Warnings say what the capture lacks.
	Warnings []string
}

func (s *Summary) warnf(format string, args ...any) {
	s.Warnings = append(s.Warnings, fmt.Sprintf(format, args...))
}

// Counts are numbers of LNet messages, and of the bytes that they moved.
type Counts struct {
	Put, Get, Ack, Reply int
	Bytes                int64
}

func (c *Counts) add(h *wire.Header) {
	*[...]*int{wire.Ack: &c.Ack, wire.Put: &c.Put, wire.Get: &c.Get, wire.Reply: &c.Reply}[h.Type]++
	c.Bytes += int64(h.PayloadLength)
}

// Peer is the totals of one NID.
type Peer struct {
	NID            wire.NID
	Sent, Received Counts
	// Responses times the ACKs and REPLYs that it gave, and RPCs its replies to
	// Lustre's calls, each from the end of the request to the end of the response.
	Responses, RPCs Latency
	// Unanswered is how many requests it gave no ACK or REPLY.
	Unanswered int
}

// Latency describes a set of delays. The percentiles are within 1%.
type Latency struct {
	Count              int
	Min, P50, P99, Max time.Duration
}

// histogram is sparse, since a capture may have thousands of peers.
type histogram struct {
	Latency
	buckets map[time.Duration]int
}

func (h *histogram) add(d time.Duration) {
	const keptBits = 8
	if d = max(d, 0); h.Count == 0 {
		h.Min, h.buckets = d, map[time.Duration]int{}
	}
	h.Count, h.Min, h.Max = h.Count+1, min(h.Min, d), max(h.Max, d)
	dropped := max(0, bits.Len64(uint64(d))-keptBits)
	h.buckets[d>>dropped<<dropped]++
}

func (h *histogram) latency() Latency {
	l, below := h.Latency, 0
	for _, bucket := range slices.Sorted(maps.Keys(h.buckets)) {
		if 2*below < l.Count {
			l.P50 = max(bucket, l.Min)
		}
		if 100*below < 99*l.Count {
			l.P99 = max(bucket, l.Min)
		}
		below += h.buckets[bucket]
	}
	return l
}

type peerTally struct {
	Peer
	responses, rpcs histogram
}

// tally builds a Summary.
type tally struct {
	Summary
	peers   map[wire.NID]*peerTally
	latest  [2]*peerTally // most messages have an end in common with the one before
	opcodes map[rpcwire.Opcode]*opcodeTally
	filter  filter
}

func (t *tally) peer(nid wire.NID) *peerTally {
	if p := t.latest[0]; p != nil && p.NID == nid {
		return p
	}
	p := t.latest[1]
	if p == nil || p.NID != nid {
		p = t.findPeer(nid)
	}
	t.latest = [2]*peerTally{p, t.latest[0]}
	return p
}

func (t *tally) findPeer(nid wire.NID) *peerTally {
	if p := t.peers[nid]; p != nil {
		return p
	} else if len(t.peers) >= maxPeers && nid != (wire.NID{}) {
		return t.findPeer(wire.NID{})
	} else if t.peers == nil {
		t.peers = map[wire.NID]*peerTally{}
	}
	t.peers[nid] = &peerTally{Peer: Peer{NID: nid}}
	return t.peers[nid]
}

func (t *tally) count(e *Event) {
	if h := e.Header; h != nil {
		t.Messages.add(h)
		t.peer(h.Src).Sent.add(h)
		t.peer(h.Dst).Received.add(h)
	} else if m, ok := e.Layer.(*O2IB); ok && m.Type == O2IBGetDone && m.Status > 0 {
		// A direct GET moves its bytes with no REPLY.
		t.Messages.Bytes += int64(m.Status)
		t.peer(m.Src).Sent.Bytes += int64(m.Status)
		t.peer(m.Dst).Received.Bytes += int64(m.Status)
	}
}

func (t *tally) unanswered(requests []Request) {
	for i := range requests {
		t.peer(requests[i].Header.Dst).Unanswered++
	}
	all := append(t.Unanswered, requests...)
	slices.SortFunc(all, func(a, b Request) int {
		return cmp.Or(a.Packet-b.Packet, cmp.Compare(a.Header.Handle.Object, b.Header.Handle.Object))
	})
	t.Unanswered = slices.Clone(all[:min(len(all), maxListed)])
}

func (t *tally) summary() *Summary {
	s := t.Summary
	for _, nid := range slices.SortedFunc(maps.Keys(t.peers), wire.NID.Compare) {
		p := t.peers[nid]
		p.Responses, p.RPCs = p.responses.latency(), p.rpcs.latency()
		s.Peers = append(s.Peers, p.Peer)
	}
	return &s
}
