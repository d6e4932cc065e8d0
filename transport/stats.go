package transport

import (
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport/internal/routerpool"
	"github.com/lnetgo/lnetgo/wire"
)

// Counts counts messages by type, and their payload bytes.
type Counts struct {
	Put, Get, Ack, Reply uint64
	Bytes                uint64
}

// Messages returns the count of all types.
func (c Counts) Messages() uint64 { return c.Put + c.Get + c.Ack + c.Reply }

func (c *Counts) add(kind wire.MsgType, length int) {
	c.Bytes += uint64(length)
	switch kind {
	case wire.Put:
		c.Put++
	case wire.Get:
		c.Get++
	case wire.Ack:
		c.Ack++
	case wire.Reply:
		c.Reply++
	}
}

// Traffic is what a node or an interface has carried. Dropped is what came and was
// not taken, and what could not be sent.
type Traffic struct {
	Sent, Received, Dropped Counts
}

// Failures counts failed attempts, indexed by lnd.Status.
type Failures [lnd.Unexpected + 1]uint64

// failureCounts is Failures that takes no room until something fails.
type failureCounts struct{ counts *Failures }

func (f *failureCounts) add(status lnd.Status) {
	if f.counts == nil {
		f.counts = new(Failures)
	}
	f.counts[status]++
}

func (f failureCounts) read() (counts Failures) {
	if f.counts != nil {
		counts = *f.counts
	}
	return counts
}

// Stats are a node's counters, and its present levels.
type Stats struct {
	Traffic
	// Routed is the part of Sent that was forwarded.
	Routed   Counts
	Failures Failures
	// Errors counts the messages that failed for good, cancelled ones included.
	Errors uint64

	Resends, SuccessfulResends, FailedResends uint64
	ResponseTimeouts                          uint64
	Repins, PeersExpired                      uint64
	Refused                                   Refusals

	// Messages is how many are being sent now, and MessagesMax the most that were.
	Messages, MessagesMax int
	// Operations is the number of unfinished PUTs and GETs, and AwaitingAnswer the
	// number of messages that have left and wait for an ACK or REPLY.
	Operations, AwaitingAnswer int
	// Receiving is the number of incoming messages that are held or unfinished.
	Receiving      int
	Peers, Buffers int
	// RouterPools describes the tiny, small and large buffers of a router.
	RouterPools [routerpool.Classes]RouterPool
}

// Refusals counts what each of the Limits, and the router's buffers, turned away.
type Refusals struct {
	Peers, PeerNIDs, Operations, Responses, Lazy, RouterBuffers uint64
}

// RouterPool is the state of the router buffers of one size.
type RouterPool struct {
	Size, Total, InUse, MostInUse int
}

// Stats returns the node's counters.
func (n *Node) Stats() Stats {
	n.mu.Lock()
	defer n.mu.Unlock()
	s := n.stats
	s.Messages, s.Operations, s.Receiving = n.messages.Len(), n.load.operations, n.receipts.Len()
	s.Peers, s.Buffers = n.sel.Len(), n.passive.attachments.Len()
	for m := range n.messages.All() {
		if m.state == awaitingAnswer {
			s.AwaitingAnswer++
		}
	}
	if pool, b := n.router.pool, n.config.RouterBuffers; pool != nil {
		for class, total := range [...]int{b.Tiny, b.Small, b.Large} {
			inUse, most := pool.Usage(class)
			s.RouterPools[class] = RouterPool{routerpool.Sizes[class], total, inUse, most}
		}
	}
	return s
}

// ResetStats zeroes the counters of the node, its interfaces and its peers.
func (n *Node) ResetStats() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.stats = Stats{}
	for _, r := range n.rails {
		r.traffic, r.failures = Traffic{}, failureCounts{}
	}
	for peer := range n.sel.Peers() {
		for _, ni := range peer.NIs() {
			p := n.remoteOf(ni)
			p.traffic, p.failures = Traffic{}, failureCounts{}
		}
	}
}

func (n *Node) countSent(m *message) {
	kind, length := m.tx.Header.Type, m.tx.Payload.Len()
	n.stats.Sent.add(kind, length)
	m.rail.traffic.Sent.add(kind, length)
	m.hop.traffic.Sent.add(kind, length)
	if m.role == roleForward {
		n.stats.Routed.add(kind, length)
	}
}

func (n *Node) countReceived(r *rail, hop *remote, kind wire.MsgType, length int) {
	n.stats.Received.add(kind, length)
	r.traffic.Received.add(kind, length)
	hop.traffic.Received.add(kind, length)
}

// countDropped takes a nil rail or hop for one that is not known.
func (n *Node) countDropped(r *rail, hop *remote, kind wire.MsgType, length int) {
	n.stats.Dropped.add(kind, length)
	if r != nil {
		r.traffic.Dropped.add(kind, length)
	}
	if hop != nil {
		hop.traffic.Dropped.add(kind, length)
	}
}

func (n *Node) countStatus(r *rail, hop *remote, status lnd.Status) {
	status = min(status, lnd.Unexpected)
	n.stats.Failures[status]++
	r.failures.add(status)
	hop.failures.add(status)
}

func (n *Node) countFailure(m *message) {
	n.stats.Errors++
	if m.resent {
		n.stats.FailedResends++
	}
	if !m.arrived {
		n.countDropped(m.rail, m.hop, m.tx.Header.Type, m.tx.Payload.Len())
	}
}
