// Package portal matches incoming PUTs and GETs to attached buffers by the rules of
// kernel LNet, holds the PUTs that wait on lazy portals, and queues each buffer's
// events. It reads no clock and calls no handler.
//
// Everything is safe for concurrent use. Each portal has a lock for its waiting PUTs
// and its buffers with ignore bits. The other buffers are hashed over a number of
// stripes, each with a lock that may be taken under a portal's.
package portal

import (
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/internal/list"
	"github.com/lnetgo/lnetgo/internal/share"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport/internal/slots"
	"github.com/lnetgo/lnetgo/wire"
)

// MaxStripes is the most stripes that a Table has.
const MaxStripes = slots.MaxShards - wire.MaxPortals

// Spec is a match entry and its memory descriptor.
type Spec struct {
	Portal                uint32
	From                  wire.ProcessID // a zero NID or PID matches any
	MatchBits, IgnoreBits uint64
	Data                  lnd.Buffer
	MaxSize               int // zero for none
	Threshold             int // negative for unlimited

	Put, Get, ManageRemote, Truncate, Retain bool
	// Contiguous says that Data is in one piece.
	Contiguous bool
	// The rest is for the caller. A buffer whose Handler is nil queues no events.
	NoAck        bool
	Handler, Tag any
}

// Buffer is a Spec in use. It lives until its last event has been delivered, and its
// Spec, but for Threshold, may be read by whoever has a Message that is bound to it.
type Buffer struct {
	Spec
	ID uint64
	// First is Data.First(), which would copy Data for each message.
	First []byte
	// Returned is for the caller to set when the last event reaches the handler.
	Returned atomic.Bool

	detached   bool // it matches no more
	delivering bool
	bucket     *bucket
	link       list.Link[Buffer]
	offset     int
	size       int // of Data
	transfers  list.List[Message]
	backlog    *backlog
}

// Sender knows the NIDs of the peer that sent a message.
type Sender interface {
	Owns(wire.NID) bool
}

// Outcome is what became of a message.
type Outcome uint8

// The outcomes.
const (
	NoMatch  Outcome = iota // no buffer fits
	TooLong                 // a buffer fits but has no room, which ends the search
	LazyFull                // it would wait on a lazy portal, but a limit is reached
	Waiting                 // it waits on a lazy portal
	Deferred                // it is bound, but must not be transferred until Delivered resumes it
	Matched                 // it is bound: transfer it, and then call Finish

	// These are for a message with a Payload, which has been stored and finished.
	Stored    // there is no handler, and Message.Buffer may have been reused
	Notify    // run the handler, and then call Delivered
	Postponed // a later Delivered returns it
)

// Config describes a Table.
type Config struct {
	// Stripes is from 1 to MaxStripes.
	Stripes int
	// LazyMessages and LazyBytes bound the PUTs that wait on lazy portals.
	LazyMessages int
	LazyBytes    int64
}

// Table is the portals of one node.
type Table struct {
	portals atomic.Pointer[portalArray] // nil until a portal is opened, which many clients never do
	stripes []atomic.Pointer[bucket]
	closed  atomic.Bool
	lazy    [2]share.Pool // messages and bytes
}

type portalArray [wire.MaxPortals]atomic.Pointer[portal]

type portal struct {
	bucket
	loose atomic.Int32 // buffers in bucket.loose
	lazy  atomic.Pointer[Filter]

	waiting  list.List[Message]
	arrivals uint64 // numbers the waiting PUTs
	served   uint64 // the number of the last that found a buffer
	servedAt time.Duration
}

// New returns a table with no buffer.
func New(c Config) *Table {
	t := &Table{stripes: make([]atomic.Pointer[bucket], c.Stripes)}
	t.lazy[0].Init(share.Rules{Limit: int64(c.LazyMessages)})
	t.lazy[1].Init(share.Rules{Limit: c.LazyBytes})
	return t
}

func (t *Table) stripeNumber(index uint32, bits uint64) int {
	const golden = 0x9e3779b97f4a7c15
	return int(((bits + uint64(index)<<32) * golden >> 32) * uint64(len(t.stripes)) >> 32)
}

func (t *Table) stripeOf(index uint32, bits uint64) *atomic.Pointer[bucket] {
	return &t.stripes[t.stripeNumber(index, bits)]
}

// portalAt returns a portal, or nil if it has never been opened.
func (t *Table) portalAt(index uint32) *portal {
	if all := t.portals.Load(); all != nil {
		return all[index].Load()
	}
	return nil
}

func (t *Table) openPortal(index uint32) *portal {
	if t.portals.Load() == nil {
		t.portals.CompareAndSwap(nil, new(portalArray))
	}
	if t.portalAt(index) == nil {
		t.portals.Load()[index].CompareAndSwap(nil, &portal{bucket: bucket{serial: slots.Serial{Shard: uint8(index)}}})
	}
	return t.portalAt(index)
}

func (t *Table) openStripe(number int) *bucket {
	if t.stripes[number].Load() == nil {
		t.stripes[number].CompareAndSwap(nil, t.newStripe(number))
	}
	return t.stripes[number].Load()
}

// A stripePage keeps a stripe and its first buffer away from the others: see slots.Supply.
type stripePage struct {
	bucket
	supply slots.Supply[Buffer]
	_      [slots.PageSize * 13 / 16]byte // nearly fills the page
}

func (t *Table) newStripe(number int) (k *bucket) {
	if len(t.stripes) == 1 {
		k = new(bucket)
	} else {
		p := new(stripePage)
		k, p.buffers.Supply = &p.bucket, &p.supply
	}
	k.serial.Shard = uint8(wire.MaxPortals + number)
	return k
}

// bucketAt returns the bucket with that number, or nil. The portals come first.
func (t *Table) bucketAt(number int) *bucket {
	if stripe := number - wire.MaxPortals; stripe >= len(t.stripes) {
		return nil
	} else if stripe >= 0 {
		return t.stripes[stripe].Load()
	}
	if p := t.portalAt(uint32(number)); p != nil {
		return &p.bucket
	}
	return nil
}

// Attach adds a buffer behind those like it, or before them, and offers it to the PUTs
// that wait. It returns those whose wait has ended, or an id of zero if the table is
// closed or full.
func (t *Table) Attach(spec *Spec, before bool, now time.Duration) (id uint64, resolved []Resolved) {
	p := t.openPortal(spec.Portal)
	k := &p.bucket
	if spec.IgnoreBits == 0 {
		k = t.openStripe(t.stripeNumber(spec.Portal, spec.MatchBits))
		k.mu.Lock()
		defer k.mu.Unlock()
		if p.lazy.Load() == nil { // a PUT that waits from now on will have looked here
			id, _ = t.add(k, spec, before)
			return id, nil
		}
		k.mu.Unlock()
		p.mu.Lock()
		k.mu.Lock()
	} else {
		p.mu.Lock()
	}
	defer p.mu.Unlock()
	id, b := t.add(k, spec, before)
	if b == nil {
		return 0, nil
	}
	return id, t.offer(p, b, now)
}

func (t *Table) add(k *bucket, spec *Spec, before bool) (uint64, *Buffer) {
	if t.closed.Load() || k.buffers.Full() {
		return 0, nil
	}
	b, id := k.buffers.New(&k.serial)
	b.Spec, b.ID, b.bucket = *spec, id, k
	b.First, b.size = spec.Data.First(), spec.Data.Len()
	k.link(b, before)
	if b.IgnoreBits != 0 {
		t.portalAt(b.Portal).loose.Add(1)
	}
	return id, b
}

func (t *Table) detach(b *Buffer) {
	if b.detached {
		return
	}
	b.detached = true
	b.bucket.unlink(b)
	if b.IgnoreBits != 0 {
		t.portalAt(b.Portal).loose.Add(-1)
	}
}

// Match finds the first buffer that fits a PUT or GET. Those with ignore bits are tried
// first. The header's portal must be below wire.MaxPortals.
func (t *Table) Match(m *Message, now time.Duration) Outcome {
	p := t.portalAt(m.Header.Portal)
	if p == nil {
		return NoMatch
	}
	if p.loose.Load() == 0 {
		if outcome := t.matchExact(m); outcome != NoMatch || p.lazy.Load() == nil {
			return outcome
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if outcome := t.matchAny(p, m); outcome != NoMatch {
		return outcome
	}
	return t.wait(p, m, now)
}

// matchAny needs the portal's lock.
func (t *Table) matchAny(p *portal, m *Message) Outcome {
	if outcome := t.matchIn(p.bucket.loose.Front(), m); outcome != NoMatch {
		return outcome
	}
	return t.matchExact(m)
}

// Unlink detaches a buffer. If it has transfers, it returns their Message.ID, for the
// caller to cut short. Otherwise it binds last, which stands for the unlink event, and
// the caller must Finish that. It finds no buffer whose last event is due already.
func (t *Table) Unlink(id uint64, last *Message) (transfers []uint64, found bool) {
	k := t.bucketAt(slots.ShardOf(id))
	if k == nil {
		return nil, false
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	b := k.buffers.Find(id)
	if b == nil || b.detached && (b.transfers.Len() == 0 || b.transfers.Front().Owner().unlinks) {
		return nil, false
	}
	t.detach(b)
	for m := range b.transfers.All() {
		transfers = append(transfers, m.ID)
	}
	if len(transfers) == 0 {
		last.Buffer, last.unlinks = b, true
		last.become(Transferring, &b.transfers)
	}
	return transfers, true
}

// Visit calls f for every buffer, under its lock.
func (t *Table) Visit(f func(*Buffer)) {
	t.eachBucket(func(k *bucket) {
		for b := range k.buffers.All() {
			f(b)
		}
	})
}

func (t *Table) eachBucket(f func(*bucket)) {
	for number := range wire.MaxPortals + len(t.stripes) {
		if k := t.bucketAt(number); k != nil {
			k.mu.Lock()
			f(k)
			k.mu.Unlock()
		}
	}
}

// Len returns the number of buffers.
func (t *Table) Len() (buffers int) {
	t.eachBucket(func(k *bucket) { buffers += k.buffers.Len() })
	return buffers
}

// Trim gives up the memory of a burst.
func (t *Table) Trim() {
	t.eachBucket(func(k *bucket) {
		if k.buffers.Trim(); len(k.exact) == 0 {
			k.exact = nil // A map never shrinks.
		}
	})
}

// Close makes Attach fail and stops all waiting. It returns the buffers that are still
// attached, for the caller to unlink, and the PUTs that waited.
func (t *Table) Close() (attached []uint64, dropped []Resolved) {
	t.closed.Store(true)
	for index := range uint32(wire.MaxPortals) {
		if t.portalAt(index) != nil {
			dropped = append(dropped, t.SetLazy(index, nil)...)
		}
	}
	t.Visit(func(b *Buffer) {
		if !b.detached {
			attached = append(attached, b.ID)
		}
	})
	return attached, dropped
}
