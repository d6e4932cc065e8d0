package backend

import (
	"maps"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

// The delay before a dial doubles with each failure in a row, between these bounds.
const (
	MinBackoff = 10 * time.Millisecond
	MaxBackoff = time.Second
)

// backoffMemory is how long a failure is remembered at least.
const backoffMemory = time.Minute

// NextBackoff returns the delay that follows last, which is zero at first.
func NextBackoff(last time.Duration) time.Duration { return min(max(2*last, MinBackoff), MaxBackoff) }

// An Outcome is how an epoch ended.
type Outcome struct {
	At time.Time
	// DialFailed reports that it never had a connection, and was not cancelled.
	DialFailed bool
	// Silent reports that lnd.Silent was reported and not withdrawn, so that the
	// next epoch owes the Responsive.
	Silent bool
	// Diagnosis is an explanation of the failure that is costly to find again.
	Diagnosis lnd.Result
}

// A Backoff is what a peer's last epoch left for its next one.
type Backoff struct {
	Outcome
	delay time.Duration
}

// NextDial returns the earliest time for a dial that is not a probe's.
func (b Backoff) NextDial() time.Time { return b.At.Add(b.delay) }

// Backoffs remembers the peers whose last epoch ended badly. The zero value is
// empty, and it is not safe for concurrent use.
type Backoffs struct {
	peers      map[wire.ProcessID]Backoff
	sinceSweep int
}

// Get returns the zero Backoff, which delays nothing, for a peer with no record.
func (t *Backoffs) Get(peer wire.ProcessID) Backoff { return t.peers[peer] }

// Clear forgets every peer, as is right when the local link comes back.
func (t *Backoffs) Clear() { t.peers = nil }

// Record notes the end of an epoch. It must come before the callbacks that fail
// the epoch's messages, so that a resend from one of them finds the back-off.
func (t *Backoffs) Record(peer wire.ProcessID, o Outcome) {
	if !o.DialFailed && !o.Silent {
		delete(t.peers, peer)
		return
	}
	b := Backoff{Outcome: o}
	if o.DialFailed {
		b.delay = NextBackoff(t.peers[peer].delay)
	}
	if t.peers == nil {
		t.peers = map[wire.ProcessID]Backoff{}
	}
	t.peers[peer] = b
	// Sweeping after half as many records as there are entries costs O(1) each.
	if t.sinceSweep++; 2*t.sinceSweep >= len(t.peers) {
		t.sinceSweep = 0
		maps.DeleteFunc(t.peers, func(_ wire.ProcessID, old Backoff) bool { return o.At.Sub(old.At) > backoffMemory })
	}
}
