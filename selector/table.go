package selector

import (
	"math/bits"
	"math/rand/v2"
	"sync/atomic"

	"github.com/lnetgo/lnetgo/wire"
)

// table finds peer NIs by address. It is open-addressed with linear probing.
// Readers take no lock; the one writer fills slots in place, leaves a tombstone
// where it removes, and swaps in a new array when the old one is half used.
type table struct {
	array atomic.Pointer[slotArray]
	// The salts keep a peer from announcing NIDs that it knows will collide.
	salt, pidSalt uint64
	live, used    int // used counts tombstones too
}

type slotArray struct {
	slots []slot
	shift uint8
}

type slot struct {
	hash atomic.Uint64          // zero if the slot was never used
	ni   atomic.Pointer[PeerNI] // nil in a tombstone
	// peer repeats ni.peer, so that Lookup can fetch both from memory at once.
	peer atomic.Pointer[Peer]
}

const minSlots = 4

func (t *table) init() {
	t.salt, t.pidSalt = rand.Uint64()|1, rand.Uint64()|1<<63
	t.array.Store(newSlotArray(minSlots))
}

func newSlotArray(atLeast int) *slotArray {
	n := bits.Len(uint(max(atLeast, minSlots) - 1))
	return &slotArray{slots: make([]slot, 1<<n), shift: uint8(64 - n)}
}

// keyPID returns the PID under which a peer is filed.
func keyPID(pid wire.PID) wire.PID {
	if pid.IsUser() {
		return pid
	}
	return wire.LustrePID
}

// hash mixes a 64-bit NID with one wide multiplication, since every message is looked up.
func (t *table) hash(nid wire.NID, pid wire.PID) uint64 {
	word, short := nid.Uint64()
	if !short {
		word = nid.Hash()
	}
	high, low := bits.Mul64(word^t.salt, t.pidSalt^uint64(pid))
	return (high^low)*t.salt | 1
}

// Lookup returns the peer NI with that address, or nil. The PID matters only if
// it has the user flag.
func (s *Selector) Lookup(id wire.ProcessID) *PeerNI {
	pid := keyPID(id.PID)
	hash := s.table.hash(id.NID, pid)
	a := s.table.array.Load()
	for i := hash >> (a.shift % 64); ; i = (i + 1) & uint64(len(a.slots)-1) {
		slot := &a.slots[i]
		switch slot.hash.Load() {
		case 0:
			return nil
		case hash:
			if p := slot.peer.Load(); p != nil {
				p.prefetch()
			}
			if ni := slot.ni.Load(); ni != nil && ni.nid == id.NID && ni.pid == pid {
				return ni
			}
		}
	}
}

// probe returns the slot that holds ni; for nil, the first that is free.
func (a *slotArray) probe(hash uint64, ni *PeerNI) *slot {
	i := hash >> a.shift
	for a.slots[i].ni.Load() != ni {
		i = (i + 1) & uint64(len(a.slots)-1)
	}
	return &a.slots[i]
}

func (s *slot) fill(hash uint64, ni *PeerNI) {
	s.peer.Store(ni.Peer())
	s.ni.Store(ni)
	s.hash.Store(hash)
}

func (t *table) slotOf(ni *PeerNI) *slot { return t.array.Load().probe(t.hash(ni.nid, ni.pid), ni) }

// insert adds ni, which has its record and is not in the table.
func (t *table) insert(ni *PeerNI) {
	if 2*t.used >= len(t.array.Load().slots) {
		t.rebuild()
	}
	hash := t.hash(ni.nid, ni.pid)
	slot := t.array.Load().probe(hash, nil)
	if slot.hash.Load() == 0 {
		t.used++
	}
	t.live++
	slot.fill(hash, ni)
}

func (t *table) remove(ni *PeerNI) {
	slot := t.slotOf(ni)
	slot.ni.Store(nil)
	slot.peer.Store(nil)
	t.live--
	if n := len(t.array.Load().slots); n > minSlots && 16*t.live < n {
		t.rebuild()
	}
}

// rebuild drops the tombstones and leaves the array at most a third full.
func (t *table) rebuild() {
	old, next := t.array.Load(), newSlotArray(3*t.live)
	for i := range old.slots {
		if ni := old.slots[i].ni.Load(); ni != nil {
			hash := old.slots[i].hash.Load()
			next.probe(hash, nil).fill(hash, ni)
		}
	}
	t.used = t.live
	t.array.Store(next)
}

// all yields every peer NI, in no order.
func (t *table) all(yield func(*PeerNI) bool) {
	a := t.array.Load()
	for i := range a.slots {
		if ni := a.slots[i].ni.Load(); ni != nil && !yield(ni) {
			return
		}
	}
}
