package xfer

import "time"

const (
	leastDepth = 2
	firstDepth = 8
	// railDepth keeps a rail busy while one chunk's ACK is on its way.
	railDepth = 2
	// queueTime is the wait that a chunk may have beyond a few round trips. On a fast path,
	// a longer queue only pushes the chunks out of the cache.
	queueTime = time.Millisecond
	slowAck   = 400 * time.Millisecond
)

// A pace sets the chunks in flight by the time that an ACK takes: enough to fill
// the rails, so few that a chunk resent from a failed one has little to wait
// behind, and on a slow path so few that none is overdue.
type pace struct {
	depth       int
	rails, most int

	largest  int
	quickest time.Duration // of the ACKs for chunks of about that size
}

func (p *pace) acknowledged(size int, took time.Duration) {
	if size > 2*p.largest {
		p.largest, p.quickest = size, took
	} else if 2*size >= p.largest {
		p.quickest = min(p.quickest, took)
	}
	switch busy := railDepth * max(p.rails, 2); {
	case took >= slowAck:
		p.depth = max(p.depth-1, leastDepth)
	case took < 3*p.quickest+queueTime || p.depth < busy:
		p.depth = min(p.depth+1, p.most)
	case p.depth > busy:
		p.depth--
	}
}
