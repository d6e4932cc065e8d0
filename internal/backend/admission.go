package backend

import (
	"container/list"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
)

// Limits bounds the connections of one local address.
type Limits struct {
	MaxConns           int // dialled and accepted
	MaxConnsPerAddress int // accepted from one remote address
	MaxHandshakes      int // accepted and not finished
	// HandshakeGrace is the age until which a handshake yields only to an address
	// that has fewer under way.
	HandshakeGrace time.Duration
}

// A LimitError says which limit refused a connection. It matches lnd.ErrLimit.
type LimitError struct {
	Counter Counter // the one that has counted it
	Setting string  // the Driver's field and the flag
	Limit   int
}

func (e *LimitError) Error() string {
	return fmt.Sprintf("%v: %s is %d", lnd.ErrLimit, e.Setting, e.Limit)
}
func (e *LimitError) Unwrap() error { return lnd.ErrLimit }

// An Admission applies Limits. All NIs that listen at one address share one. It
// is ready once Limits is set, and its lock comes after every other.
type Admission struct {
	Limits
	// Counters has the level of handshakes, the evictions and the refusals at a
	// limit. The backend may add what else belongs to the address and not to an NI.
	Counters Counters

	mu         sync.Mutex
	conns      int
	connsFrom  map[netip.Addr]int
	handshakes list.List // of *Handshake, oldest first
	pending    map[netip.Addr][]*Handshake
}

func (a *Admission) refuse(counter Counter, setting string, limit int) *LimitError {
	a.Counters.Add(counter, 1)
	return &LimitError{counter, setting, limit}
}

// Admit counts a connection from that address, or returns why there is no room.
// The zero Addr stands for a connection that we dial.
func (a *Admission) Admit(from netip.Addr) *LimitError {
	a.mu.Lock()
	defer a.mu.Unlock()
	switch {
	case a.conns >= a.MaxConns:
		return a.refuse(RefusedMaxConns, "MaxConns (--limit connections)", a.MaxConns)
	case from.IsValid() && a.connsFrom[from] >= a.MaxConnsPerAddress:
		return a.refuse(RefusedMaxConnsPerAddress, "MaxConnsPerAddress (--limit connections-per-address)", a.MaxConnsPerAddress)
	}
	a.count(from, 1)
	return nil
}

// AdmitPastLimit counts a connection that an established peer cannot do without.
func (a *Admission) AdmitPastLimit(from netip.Addr) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.count(from, 1)
}

// Release undoes Admit or AdmitPastLimit.
func (a *Admission) Release(from netip.Addr) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.count(from, -1)
}

func (a *Admission) count(from netip.Addr, delta int) {
	if a.conns += delta; !from.IsValid() {
		return
	}
	if a.connsFrom == nil {
		a.connsFrom = map[netip.Addr]int{}
	}
	if a.connsFrom[from] += delta; a.connsFrom[from] == 0 {
		delete(a.connsFrom, from)
	}
}

// A Handshake is the place of an accepted connection among the unfinished ones.
type Handshake struct {
	from    netip.Addr
	began   time.Time
	evict   func()
	element *list.Element // nil once it has ended or been evicted
}

// BeginHandshake makes room for a handshake, or returns why it cannot. Should the
// handshake lose its place to another, evict is called under the lock, and so must
// only interrupt it.
func (a *Admission) BeginHandshake(from netip.Addr, now time.Time, evict func()) (*Handshake, *LimitError) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.handshakes.Len() >= a.MaxHandshakes {
		// An address that floods us displaces its own handshakes, not those of others.
		victim, own := a.oldest(), a.pending[from]
		if len(own) > len(a.pending[victim.from]) {
			victim = own[0]
		}
		if now.Sub(victim.began) < a.HandshakeGrace && len(a.pending[victim.from]) <= len(own)+1 {
			return nil, a.refuse(RefusedMaxHandshakes, "MaxHandshakes (--limit handshakes)", a.MaxHandshakes)
		}
		a.evict(victim)
	}
	h := &Handshake{from: from, began: now, evict: evict}
	if a.pending == nil {
		a.pending = map[netip.Addr][]*Handshake{}
	}
	h.element, a.pending[from] = a.handshakes.PushBack(h), append(a.pending[from], h)
	a.Counters.Add(Handshakes, 1)
	return h, nil
}

// EndHandshake gives h's place up. It reports false if h had been evicted.
func (a *Admission) EndHandshake(h *Handshake) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	if h.element == nil {
		return false
	}
	a.remove(h)
	return true
}

// EvictHandshakes evicts those that began no later than the given time.
func (a *Admission) EvictHandshakes(until time.Time) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for a.handshakes.Len() > 0 && !a.oldest().began.After(until) {
		a.evict(a.oldest())
	}
}

func (a *Admission) oldest() *Handshake { return a.handshakes.Front().Value.(*Handshake) }

func (a *Admission) evict(h *Handshake) {
	a.remove(h)
	a.Counters.Add(HandshakesEvicted, 1)
	h.evict()
}

func (a *Admission) remove(h *Handshake) {
	a.handshakes.Remove(h.element)
	h.element = nil
	own := a.pending[h.from]
	at := slices.Index(own, h)
	if a.pending[h.from] = slices.Delete(own, at, at+1); len(own) == 1 {
		delete(a.pending, h.from)
	}
	a.Counters.Add(Handshakes, -1)
}
