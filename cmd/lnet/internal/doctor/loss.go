package doctor

import (
	"fmt"
	"time"
)

// connections is what TCP knows of ours to one address. It is zero if there is none.
type connections struct {
	retransmissions int
	segment         int // the largest that both ends have agreed to
}

const (
	// lossPings find a loss of 5% in all but one run of 400.
	lossPings = 200
	// leastLossPings are the fewest that a verdict of no loss may rest on.
	leastLossPings = 100
	// lossyAfter retransmissions are no accident.
	lossyAfter = 3
)

// checkLoss pings each first hop many times, one at a time, and counts TCP's
// retransmissions. A lost answer shows there too, since it carries the acknowledgement.
func (e *exam) checkLoss(paths []path) {
	ctx, cancel := e.share(0.4)
	defer cancel()
	type series struct {
		path
		answered, resent int
		took             time.Duration
	}
	for _, s := range inParallel(paths, func(p path) series {
		s, start, peer := series{path: p}, time.Now(), p.hop.NID.Addr()
		before := readConnections(peer)
		for before.segment > 0 && !isRDMA(p.hop.NID) && s.answered < lossPings && s.resent < lossyAfter && ctx.Err() == nil {
			began := time.Now()
			if _, err := directPath(p.probe, p.hop).exchange(ctx, nil); err != nil && ctx.Err() == nil {
				break
			} else if err == nil {
				s.answered++
			}
			// A retransmission takes longer than this, and counting is slower than a ping.
			if time.Since(began) > 10*time.Millisecond {
				s.resent = readConnections(peer).retransmissions - before.retransmissions
			}
		}
		s.took = time.Since(start)
		return s
	}) {
		switch hop := s.hop.NID; {
		case s.resent >= lossyAfter:
			e.step("loss", Warned, s.took, "%d retransmissions in %d pings from %s to %s", s.resent, s.answered, s.id.NID, hop)
			e.find(Warned, certain(Lossy, fmt.Sprintf("look for errors and drops with `ip -s link show %s`, there, and on the switch ports between", s.device),
				"packets are lost between %s and %s: TCP sent %d again in %d pings", s.id.NID, hop, s.resent, s.answered))
		case s.answered < leastLossPings:
			e.untested("packet loss to " + hop.String())
		default:
			e.step("loss", Passed, s.took, "%d retransmissions in %d pings from %s to %s", s.resent, s.answered, s.id.NID, hop)
		}
		if s.routed() {
			e.untested("packet loss beyond the gateway")
		}
	}
}
