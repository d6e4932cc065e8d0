package roce

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// budget is a verbs.Budget.
type budget struct {
	limit int
	waits atomic.Uint64

	mu      sync.Mutex
	lent    int
	waiters []verbs.Waiter
}

func (b *budget) Take(bytes int, w verbs.Waiter) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if (len(b.waiters) == 0 || b.waiters[0] == w) && (b.lent == 0 || b.lent+bytes <= b.limit) {
		b.lent += bytes
		b.leave(w)
		return true
	}
	if w != nil && !slices.Contains(b.waiters, w) {
		b.waits.Add(1)
		b.waiters = append(b.waiters, w)
	}
	return false
}

func (b *budget) Return(bytes int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.lent -= bytes
	b.wakeFirst()
}

func (b *budget) Leave(w verbs.Waiter) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.leave(w)
}

func (b *budget) Limit() int { return b.limit }

func (b *budget) leave(w verbs.Waiter) {
	if i := slices.Index(b.waiters, w); i >= 0 {
		b.waiters = slices.Delete(b.waiters, i, i+1)
		b.wakeFirst()
	}
}

func (b *budget) wakeFirst() {
	if len(b.waiters) > 0 {
		b.waiters[0].Wake()
	}
}
