package tcp

import (
	"maps"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

const (
	minBackoff = 10 * time.Millisecond
	maxBackoff = time.Second
	// backoffMemory is how long a failure is remembered.
	backoffMemory = time.Minute
)

func nextBackoff(last time.Duration) time.Duration { return min(max(2*last, minBackoff), maxBackoff) }

// backoff is what a session that ended badly leaves for the peer's next one.
type backoff struct {
	failed time.Time
	delay  time.Duration
	silent bool       // Silent was reported and not withdrawn
	hungUp lnd.Result // the diagnosis of a hang-up, which costs the peer a log line
}

type backoffs map[wire.ProcessID]backoff

// noteOutcome records how an ended session fared.
func (n *ni) noteOutcome(s *session) {
	n.mu.Lock()
	defer n.mu.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	b := backoff{failed: time.Now(), silent: s.watch.silent}
	if len(s.conns) == 0 && s.result.Status != lnd.Canceled {
		n.counters[countDialFailures].Add(1)
		b.delay, b.hungUp = nextBackoff(n.backoffs[s.peer].delay), s.dial.hungUp
	}
	if b.delay == 0 && !b.silent || s.peer.PID.IsUser() {
		delete(n.backoffs, s.peer)
		return
	}
	if n.backoffs == nil {
		n.backoffs = backoffs{}
	}
	n.backoffs[s.peer] = b
	// Sweeping once in as many epochs as there are entries costs O(1) each.
	if s.epoch%uint64(len(n.backoffs)) == 0 {
		maps.DeleteFunc(n.backoffs, func(_ wire.ProcessID, old backoff) bool { return b.failed.Sub(old.failed) > backoffMemory })
	}
}
