package selector

import "math"

// A rank orders paths (S36). It is a row of penalties packed into three words,
// the most significant in the highest bits, and the lower rank wins.
type rank struct {
	path, policy, load uint64
}

func (r rank) beats(o rank) bool {
	if r.path != o.path {
		return r.path < o.path
	}
	if r.policy != o.policy {
		return r.policy < o.policy
	}
	return r.load < o.load
}

// The fields of rank.path.
const (
	shiftRemoved       = 60 // the peer NI has been removed
	shiftDown          = 59 // the peer NI is down
	shiftUnhealthy     = 58 // either end is unhealthy
	shiftSuspect       = 57 // the pair is suspect, or the destination avoids the route
	shiftOtherEnd      = 56 // a resend does not keep the end that S5 or S43 would have it keep
	shiftUsed          = 54 // 2 bits: how many of source, peer NI and pair have been tried
	shiftSecondChoice  = 53 // a forwarded message leaves the NI it names, or another takes a route that is not proven
	shiftOtherGateway  = 52 // no policy prefers the gateway
	shiftRoutePriority = 20 // 32 bits
	shiftHops          = 12 // 8 bits
	shiftHealth        = 0  // 12 bits: what both ends lack, summed
)

// The fields of rank.policy: places of priorities, then the NUMA distance.
const (
	placeBits    = 12
	distanceBits = 16

	shiftPeerNet  = distanceBits + 3*placeBits
	shiftLocalNet = distanceBits + 2*placeBits
	shiftLocalNI  = distanceBits + placeBits
	shiftPeerNI   = distanceBits
	shiftDistance = 0
)

// The fields of rank.load.
const (
	shiftUnpaired = 40 // no policy pairs the source with this peer NI
	shiftCredits  = 0  // what both ends lack of the most possible, summed
)

func bit(b bool) uint64 {
	if b {
		return 1
	}
	return 0
}

// withLocal adds the share of the source, which is the same for all its peer NIs.
func (c *selection) withLocal(r rank, l *Local) rank {
	policy := l.resolved()
	r.path += uint64(l.own.status.Load() & lostHealthMask)
	r.policy |= uint64(policy.net.place)<<shiftLocalNet | uint64(policy.nid.place)<<shiftLocalNI
	if c.request.NUMANode > 0 {
		r.policy |= uint64(c.s.distance(c.request.NUMANode-1, l))
	}
	r.load += uint64(math.MaxInt32 - int64(l.own.credits.Load()))
	return r
}

// rankPair adds the share of the peer NI, and of the two together.
func (c *selection) rankPair(r rank, l *Local, ni *PeerNI, status uint32, h *hop) rank {
	if status != 0 {
		r.path += uint64(status & lostHealthMask)
		r.path |= bit(status&flagRemoved != 0)<<shiftRemoved | bit(status&unusable != 0)<<shiftDown |
			bit(!c.s.healthy(status))<<shiftUnhealthy | bit(ni.suspectBy.Load()&l.bit() != 0)<<shiftSuspect
	}
	if history := &c.request.History; history.count > 0 {
		local, next, pair := history.used(l, ni)
		otherEnd := history.afterPeerFailure() && (l != history.local || next) || // S5, S49
			history.afterLocalFailure() && ni != history.next // S43
		r.path |= bit(otherEnd)<<shiftOtherEnd | (bit(local)+bit(next)+bit(pair))<<shiftUsed
	}
	r.path |= bit(h.wanted != nil && h.wanted != ni) << shiftSecondChoice
	policy := ni.resolved()
	r.policy |= uint64(policy.net.place)<<shiftPeerNet | uint64(policy.nid.place)<<shiftPeerNI
	r.load += uint64(math.MaxInt32 - int64(ni.state.credits.Load()))
	r.load |= bit(!policy.rules.meets(l.resolved().rules)) << shiftUnpaired
	return r
}

// distance returns the NUMA distance from a node to l. An adapter on
// no known node counts as near.
func (s *Selector) distance(from int, l *Local) int {
	to := l.numaNode
	if to < 0 {
		to = from
	}
	d := 10
	if s.config.Distance != nil {
		d = s.config.Distance(from, to)
	} else if from != to {
		d = 20
	}
	return min(max(d, int(s.numaRange.Load()), 0), 1<<distanceBits-1)
}
