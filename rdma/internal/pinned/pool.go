package pinned

import (
	"context"
	"math/bits"
	"slices"
	"sync"
	"time"
)

const (
	// units is the number of pieces that a slab is lent out in: one bit each.
	units = 64
	// shortageHold is how long a pool stays small after memory ran out.
	shortageHold = 30 * time.Second
	// idleTimeout is how long an unused pool keeps what it has grown.
	idleTimeout = 10 * time.Second
)

// A Pool lends bounce buffers. It always holds one slab, so that whoever waits
// is served in the end; it grows in the background while there is demand and
// memory, and shrinks when either ends.
type Pool struct {
	account *Account
	config  PoolConfig

	mu        sync.Mutex
	slabs     []*slab
	ceiling   int           // slabs that it may have at present
	overShare []Waiter      // have their share, and wait for the pool to grow
	waiters   []Waiter      // first come, first served
	wanted    bool          // a request found no room
	active    bool          // there was a request since idle last fired
	adjusting bool          // the goroutine that adds and frees slabs is running
	freed     chan struct{} // closed and replaced when a slab has gone
	capUntil  time.Time     // when a lowered ceiling may rise again
	idle      *time.Timer
	closed    bool
	returned  sync.Cond // Close waits on it
	adjuster  sync.WaitGroup
}

// PoolConfig sizes a Pool.
type PoolConfig struct {
	SlabSize int // also the largest loan; a multiple of 64
	MaxSlabs int
	// Scrub zeroes memory before it passes to another owner. Without it, a peer
	// that claims to have filled a buffer is credited with another's data.
	Scrub bool
}

type slab struct {
	*Block
	lent   uint64
	owners [units]uint64
}

// A Loan is a buffer of a Pool. The zero value is none.
type Loan struct {
	Bytes []byte
	Key   uint32

	slab *slab
	mask uint64
}

// NewPool returns a pool with its first slab.
func NewPool(a *Account, config PoolConfig) (*Pool, error) {
	block, err := a.Allocate(config.SlabSize)
	if err != nil {
		return nil, err
	}
	p := &Pool{account: a, config: config, slabs: []*slab{{Block: block}}, freed: make(chan struct{})}
	p.ceiling, p.returned.L = config.MaxSlabs, &p.mu
	p.idle = time.AfterFunc(idleTimeout, p.trim)
	p.idle.Stop()
	return p, nil
}

// Borrow lends size bytes, from 1 to SlabSize, and never blocks. If it cannot,
// and w is not nil, w is woken when it should ask again, and may keep a place in
// the wait queue until it is served or calls Leave.
//
// The borrower already has held bytes. It gets no more than three quarters of the
// pool, so that a stalled peer leaves something for the others; past that it must
// also ask again when it has returned some.
func (p *Pool) Borrow(size, held int, owner uint64, w Waiter) (Loan, bool) {
	unit := p.config.SlabSize / units
	count := (size + unit - 1) / unit

	p.mu.Lock()
	p.active = true
	var s *slab
	var first int
	greedy := held > 0 && held+size > len(p.usable())*p.config.SlabSize/4*3
	if !greedy && (len(p.waiters) == 0 || p.waiters[0] == w) {
		s, first = p.findRoom(count)
	}
	if s == nil {
		p.askForMore()
		if !greedy {
			p.waiters = join(p.waiters, w)
		} else if p.waiters = leave(p.waiters, w); p.wanted {
			p.overShare = join(p.overShare, w)
		}
		p.mu.Unlock()
		return Loan{}, false
	}
	mask := ^uint64(0) >> (units - count) << first
	s.lent |= mask
	p.waiters = leave(p.waiters, w)
	p.mu.Unlock()

	for i := first; p.config.Scrub && i < first+count; i++ {
		if s.owners[i] != owner {
			s.owners[i] = owner
			clear(s.Bytes[i*unit : (i+1)*unit])
		}
	}
	return Loan{s.Bytes[first*unit:][:size:size], s.Key, s, mask}, true
}

// usable leaves out the slabs above the ceiling, so that they drain.
func (p *Pool) usable() []*slab { return p.slabs[:min(len(p.slabs), p.ceiling)] }

// findRoom returns the first run of count free units.
func (p *Pool) findRoom(count int) (s *slab, first int) {
	for _, s := range p.usable() {
		starts := ^s.lent
		for run := 1; run < count && starts != 0; {
			step := min(run, count-run)
			starts &= starts >> step
			run += step
		}
		if starts != 0 {
			return s, bits.TrailingZeros64(starts)
		}
	}
	return nil, 0
}

// Return ends a loan.
func (p *Pool) Return(l Loan) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if l.slab.lent&l.mask != l.mask {
		panic("pinned: a bounce buffer was returned twice")
	}
	l.slab.lent &^= l.mask
	p.returned.Signal()
	wakeFirst(p.waiters)
	if l.slab.lent == 0 && p.surplus() > 0 {
		p.startAdjusting()
	}
}

// Leave takes w out of the wait queue.
func (p *Pool) Leave(w Waiter) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.waiters = leave(p.waiters, w)
}

// surplus is the number of slabs above the ceiling, or minus the room below it.
func (p *Pool) surplus() int { return len(p.slabs) - p.ceiling }

func (p *Pool) askForMore() {
	if p.ceiling < p.config.MaxSlabs && !time.Now().Before(p.capUntil) {
		p.ceiling = p.config.MaxSlabs
	}
	if p.surplus() < 0 {
		p.wanted = true
		p.startAdjusting()
	}
}

func (p *Pool) lowerCeiling(slabs int, hold time.Duration) {
	p.ceiling = max(1, slabs)
	p.capUntil = time.Now().Add(hold)
	p.startAdjusting()
}

func (p *Pool) startAdjusting() {
	if !p.adjusting && !p.closed {
		p.adjusting = true
		p.adjuster.Go(p.adjust)
	}
}

// adjust makes the slow system calls that no borrower may wait for.
func (p *Pool) adjust() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for !p.closed {
		unused := slices.IndexFunc(p.slabs, func(s *slab) bool { return s.lent == 0 })
		if p.surplus() > 0 && unused >= 0 {
			p.freeSlab(unused)
		} else if p.surplus() < 0 && p.wanted {
			p.addSlab()
		} else {
			break
		}
		wakeFirst(p.waiters)
	}
	p.adjusting, p.wanted = false, false
}

func (p *Pool) freeSlab(i int) {
	s := p.slabs[i]
	p.slabs = slices.Delete(p.slabs, i, i+1)
	p.mu.Unlock()
	s.Free()
	p.mu.Lock()
	close(p.freed)
	p.freed = make(chan struct{})
}

func (p *Pool) addSlab() {
	p.mu.Unlock()
	block, err := p.account.Allocate(p.config.SlabSize)
	p.mu.Lock()
	p.wanted = false
	for _, w := range p.overShare {
		w.Wake()
	}
	p.overShare = nil
	if err != nil {
		// Connections need locked memory too, so give one back if two are unused.
		keep, unused := len(p.slabs), slices.DeleteFunc(slices.Clone(p.slabs), func(s *slab) bool { return s.lent != 0 })
		if len(unused) >= 2 {
			keep--
		}
		p.lowerCeiling(min(keep, p.ceiling), shortageHold)
		return
	}
	p.slabs = append(p.slabs, &slab{Block: block})
	p.idle.Reset(idleTimeout)
}

func (p *Pool) trim() {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.closed || len(p.slabs) == 1:
	case p.active || len(p.waiters) > 0:
		p.active = false
		p.idle.Reset(idleTimeout)
	default:
		p.lowerCeiling(1, 0)
	}
}

// Halve frees half of the slabs as their loans end, to make room for a connection
// or a registration.
func (p *Pool) Halve() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.lowerCeiling(min(p.ceiling, len(p.slabs)/2), shortageHold)
}

// Shrink halves the pool as Halve does, and waits for the first slab to go. It reports whether one did.
func (p *Pool) Shrink(ctx context.Context) bool {
	p.mu.Lock()
	if p.closed || len(p.slabs) == 1 && !p.adjusting {
		p.mu.Unlock()
		return false
	}
	p.lowerCeiling(len(p.slabs)/2, shortageHold)
	freed, timeout := p.freed, time.Duration(1<<62)
	if len(p.slabs) == 1 {
		timeout = 10 * time.Millisecond // A slab is on its way in or out.
	}
	p.mu.Unlock()
	select {
	case <-freed:
	case <-time.After(timeout):
	case <-ctx.Done():
		return false
	}
	return true
}

// Close frees the pool, once its loans have ended.
func (p *Pool) Close() {
	p.mu.Lock()
	p.closed = true
	for slices.ContainsFunc(p.slabs, func(s *slab) bool { return s.lent != 0 }) {
		p.returned.Wait()
	}
	p.mu.Unlock()
	p.adjuster.Wait()

	p.mu.Lock()
	defer p.mu.Unlock()
	p.idle.Stop()
	for len(p.slabs) > 0 {
		p.freeSlab(0)
	}
}
