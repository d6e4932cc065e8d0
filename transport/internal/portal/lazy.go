package portal

import (
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/internal/share"
	"github.com/lnetgo/lnetgo/wire"
)

// Account stands for one address. The zero value is ready for use.
type Account struct {
	lazy atomic.Pointer[[2]share.Account]
}

func (m *Message) claims() [2]share.Claim {
	lazy := &m.Account.lazy
	if lazy.Load() == nil {
		lazy.CompareAndSwap(nil, new([2]share.Account))
	}
	accounts := lazy.Load()
	return [...]share.Claim{{From: &accounts[0], Units: 1}, {From: &accounts[1], Units: int64(m.Header.PayloadLength)}}
}

// Filter says which PUTs may wait on a lazy portal: those whose match bits equal
// MatchBits outside IgnoreBits.
type Filter struct{ MatchBits, IgnoreBits uint64 }

func (f *Filter) admits(h *wire.Header) bool {
	return f != nil && h.Type == wire.Put && (f.MatchBits^h.MatchBits)&^f.IgnoreBits == 0
}

// Resolved is a message that has ceased to wait, and what became of it.
type Resolved struct {
	Message *Message
	Outcome Outcome
}

// SetLazy makes a portal lazy for the PUTs that pass f, or for none if f is nil. It
// returns the PUTs that may no longer wait.
func (t *Table) SetLazy(index uint32, f *Filter) (dropped []Resolved) {
	p := t.openPortal(index)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.lazy.Store(f)
	for m := range p.waiting.All() {
		if m.state == Held && !f.admits(m.Header) {
			t.stopWaiting(m)
			dropped = append(dropped, Resolved{m, NoMatch})
		}
	}
	return dropped
}

func (t *Table) wait(p *portal, m *Message, now time.Duration) Outcome {
	if !p.lazy.Load().admits(m.Header) || t.closed.Load() {
		return NoMatch
	}
	claims := m.claims()
	if !t.lazy[0].Take(nil, claims[0], now) {
		return LazyFull
	}
	if !t.lazy[1].Take(nil, claims[1], now) {
		t.lazy[0].Give(nil, claims[0], now, false)
		return LazyFull
	}
	p.arrivals++
	m.waits, m.number, m.since = true, p.arrivals, now
	m.become(Held, &p.waiting)
	return Waiting
}

func (t *Table) stopWaiting(m *Message) {
	m.become(Outside, nil)
	m.copied = false
	t.refund(m)
}

func (t *Table) refund(m *Message) {
	m.waits = false
	for i, claim := range m.claims() {
		t.lazy[i].Give(nil, claim, 0, false) // nothing queues for these pools
	}
}

// offer gives a new buffer to the PUTs that wait, oldest first.
func (t *Table) offer(p *portal, b *Buffer, now time.Duration) (resolved []Resolved) {
	for m := range p.waiting.All() {
		if b.exhausted() {
			break
		}
		if m.state == Held && b.fits(m) {
			p.served, p.servedAt = m.number, now
			outcome := t.take(b, m)
			if outcome == TooLong {
				t.stopWaiting(m)
			} else {
				t.refund(m)
			}
			resolved = append(resolved, Resolved{m, outcome})
		}
	}
	return resolved
}

// StartCopy reports whether the caller may read the payload of a waiting PUT into
// memory of its own, which frees the connection for the messages behind it. It must then
// call EndCopy. Copies stop at an eighth of the limits for one address and at half for
// all, so that a flood is held back by its connection before any of it is dropped.
func (t *Table) StartCopy(m *Message) bool {
	p := t.portalAt(m.Header.Portal)
	p.mu.Lock()
	defer p.mu.Unlock()
	if !m.waits || m.state != Held {
		return false
	}
	for i, claim := range m.claims() {
		if limit := t.lazy[i].Limit(); claim.From.Held() > limit/8 || t.lazy[i].Out() > limit/2 {
			return false
		}
	}
	m.become(Copying, &p.waiting)
	return true
}

// EndCopy offers a PUT to the buffers that were attached while it was copied. If the
// copy failed, the PUT ceases to wait.
func (t *Table) EndCopy(m *Message, copied bool, now time.Duration) Outcome {
	p := t.portalAt(m.Header.Portal)
	p.mu.Lock()
	defer p.mu.Unlock()
	outcome := NoMatch
	if m.copied = copied; copied {
		if outcome = t.matchAny(p, m); outcome == NoMatch && p.lazy.Load().admits(m.Header) {
			m.become(Held, &p.waiting)
			return Waiting
		}
	}
	if outcome < Deferred {
		m.become(Outside, nil)
		m.copied = false
	} else {
		p.served, p.servedAt = m.number, now
	}
	t.refund(m)
	return outcome
}

// Deadline returns when a waiting PUT will have waited too long. Its time starts again
// whenever an older one finds a buffer, since the queue is then moving. If that is past,
// a PUT that is not being copied ceases to wait, and expired is true.
func (t *Table) Deadline(m *Message, timeout, now time.Duration) (deadline time.Duration, expired bool) {
	p := t.portalAt(m.Header.Portal)
	p.mu.Lock()
	defer p.mu.Unlock()
	if !m.waits {
		return now + timeout, false
	}
	if p.served < m.number {
		m.since = max(m.since, p.servedAt)
	}
	if deadline = m.since + timeout; now < deadline || m.state != Held {
		return deadline, false
	}
	t.stopWaiting(m)
	return deadline, true
}
