package rdma

import (
	"github.com/lnetgo/lnetgo/internal/o2ibwire"
	"github.com/lnetgo/lnetgo/wire"
)

// A kernel logs a warning or an error for each request that exceeds its limits, so
// an interface remembers them and asks for no more the next time. Such a request
// names the kernel's incarnation: one that has restarted since, perhaps with other
// options, rejects it as stale and states its limits again.

// maxKnownLimits bounds the number of kernels whose limits an interface remembers.
const maxKnownLimits = 16384

// peerLimits are the most that one incarnation of a peer accepts.
type peerLimits struct {
	stamp        uint64
	depth, frags uint16
}

// isOldRelease reports whether a fragment count is that of Lustre 2.14 or older.
//
// Up to 2.12.2 a kernel returns credits unasked only when it owes half or more of
// its own peer_credits, whatever depth was agreed, so one-way traffic on a shallower
// connection stalls. The wire does not tell those releases from the others that
// have fewer than 257 fragments.
func isOldRelease(frags uint16) bool { return frags < o2ibwire.MaxFragments }

// rememberLimits records a kernel's limits if a dial has any use for them.
func (n *ni) rememberLimits(nid wire.NID, l peerLimits) {
	n.mu.Lock()
	defer n.mu.Unlock()
	delete(n.knownLimits, nid)
	if isOwnStamp(l.stamp) || l.stamp == 0 || !isOldRelease(l.frags) && int(l.depth) >= n.askDepth {
		return
	}
	for other := range n.knownLimits {
		if len(n.knownLimits) < maxKnownLimits {
			break
		}
		delete(n.knownLimits, other) // A forgotten peer costs only one more reject.
	}
	n.knownLimits[nid] = l
}

// paramsFor returns what to ask of a peer with those limits. An old release is
// asked for its own depth, if our setting allows that and the connection leaves
// half of the registered memory to others.
func (n *ni) paramsFor(l peerLimits) o2ibwire.ConnParams {
	depth := min(n.askDepth, int(l.depth))
	if own := min(n.grantDepth, int(l.depth)); isOldRelease(l.frags) {
		if account := n.adapter.Load().account; account.Used()+int64(bufferBytes(own)) <= account.Limit()/2 {
			depth = own
		}
	}
	p := connParams(depth)
	p.MaxFrags = min(p.MaxFrags, l.frags)
	return p
}
