package transport

import (
	"sync/atomic"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport/internal/paths"
	"github.com/lnetgo/lnetgo/transport/internal/peers"
	"github.com/lnetgo/lnetgo/transport/internal/router"
)

// Counts counts messages by type, and their payload bytes.
type Counts struct {
	Put, Get, Ack, Reply uint64
	Bytes                uint64
}

// Messages returns the count of all types.
func (c Counts) Messages() uint64 { return c.Put + c.Get + c.Ack + c.Reply }

// Traffic is what a node or an interface has carried. Dropped is what came and was
// not taken, and what could not be sent.
type Traffic struct {
	Sent, Received, Dropped Counts
}

// Failures counts failed attempts, indexed by lnd.Status.
type Failures [lnd.Unexpected + 1]uint64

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
	// ProbesDelayed counts the recovery pings that had to wait for others, and
	// CreditsForfeited the credits of local NIs that were taken from a stalled peer.
	ProbesDelayed, CreditsForfeited uint64

	// Messages is how many are being sent now, and MessagesMax the most that were. That
	// adds up the peaks of different peers within 50 ms, so it can be too high.
	Messages, MessagesMax int
	// Operations is the number of unfinished PUTs and GETs, and AwaitingAnswer the
	// number of messages that have left and wait for an ACK or REPLY.
	Operations, AwaitingAnswer int
	// Receiving is the number of incoming messages that are held or unfinished.
	Receiving      int
	Peers, Buffers int
	// RouterPools describes the tiny, small and large buffers of a router.
	RouterPools [3]RouterPool
}

// Refusals counts what each of the Limits, and the router's buffers, turned away.
type Refusals struct {
	Peers, PeerNIDs, Operations, Responses, Lazy, RouterBuffers uint64
	// Changes counts those that Config.OnChange was too slow to be told of.
	Changes uint64
}

// RouterPool is the state of the router buffers of one size.
type RouterPool struct {
	Size, Total, InUse, MostInUse int
}

// counters are those of events that healthy traffic does not have.
type counters struct {
	errors, resends, successfulResends, failedResends atomic.Uint64
	responseTimeouts, repins, creditsForfeited        atomic.Uint64

	refusedOperations, refusedResponses, refusedLazy atomic.Uint64
	refusedRouterBuffers, refusedChanges             atomic.Uint64
}

// publish pairs each counter with its place in s.
func (c *counters) publish(s *Stats, f func(*atomic.Uint64, *uint64)) {
	f(&c.errors, &s.Errors)
	f(&c.resends, &s.Resends)
	f(&c.successfulResends, &s.SuccessfulResends)
	f(&c.failedResends, &s.FailedResends)
	f(&c.responseTimeouts, &s.ResponseTimeouts)
	f(&c.repins, &s.Repins)
	f(&c.creditsForfeited, &s.CreditsForfeited)
	f(&c.refusedOperations, &s.Refused.Operations)
	f(&c.refusedResponses, &s.Refused.Responses)
	f(&c.refusedLazy, &s.Refused.Lazy)
	f(&c.refusedRouterBuffers, &s.Refused.RouterBuffers)
	f(&c.refusedChanges, &s.Refused.Changes)
}

func readCounters(c *paths.Counters) (Traffic, Failures) {
	dropped, failures := c.Trouble()
	return Traffic{Counts(c.Sent), Counts(c.Received), Counts(dropped)}, Failures(failures)
}

// Stats returns the node's counters. Under traffic they are not all of one instant.
func (n *Node) Stats() (stats Stats) {
	s := n.lockControl()
	defer s.unlockAside()
	var total paths.Counters
	var routed paths.Counts
	var cached [router.Classes]int
	s.eachShard(func(sh *shard) {
		total.Add(&sh.Counters)
		stats.Messages += sh.messages
		stats.MessagesMax += sh.mostMessages
		stats.Operations += sh.operations
		stats.AwaitingAnswer += sh.Unanswered
		stats.Receiving += sh.receiving.Len()
		if f := sh.forwarding; f != nil {
			routed.Add(f.routed)
			for class := range cached {
				cached[class] += f.buffers.Stocked(class)
			}
		}
	})
	stats.Traffic, stats.Failures = readCounters(&total)
	stats.Routed, stats.MessagesMax = Counts(routed), max(stats.MessagesMax, n.mostMessages)
	n.counters.publish(&stats, func(c *atomic.Uint64, to *uint64) { *to = c.Load() })
	control := &n.peers.Counters
	stats.Refused.Peers, stats.Refused.PeerNIDs = control.RefusedPeers, control.RefusedNIDs
	stats.PeersExpired, stats.ProbesDelayed = control.Expired, control.ProbesDelayed
	stats.Peers, stats.Buffers = n.selector.Len(), n.portals.Len()
	if r := n.router.Load(); r != nil {
		for class, count := range n.live.Load().RouterBuffers.counts() {
			out, most := r.Usage(class)
			stats.RouterPools[class] = RouterPool{router.Sizes[class], count, max(out-cached[class], 0), most}
		}
	}
	return stats
}

// ResetStats zeroes the counters of the node, its interfaces and its peers.
func (n *Node) ResetStats() {
	s := n.lockControl()
	defer s.unlockAside()
	n.counters.publish(new(Stats), func(c *atomic.Uint64, _ *uint64) { c.Store(0) })
	n.peers.Counters, n.mostMessages = peers.Counters{}, 0
	s.eachShard(func(sh *shard) {
		sh.ResetCounters()
		if sh.mostMessages = 0; sh.forwarding != nil {
			sh.forwarding.routed = paths.Counts{}
		}
	})
	for peer := range n.selector.Peers() {
		for _, ni := range peer.NIs() {
			p := peers.RemoteOf(ni)
			s.hold(shardOf(p))
			p.Counters = paths.Counters{}
		}
		s.yield()
	}
}
