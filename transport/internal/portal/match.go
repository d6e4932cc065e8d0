package portal

import (
	"sync"

	"github.com/lnetgo/lnetgo/internal/list"
	"github.com/lnetgo/lnetgo/transport/internal/slots"
	"github.com/lnetgo/lnetgo/wire"
)

// A bucket holds some buffers and the lock that guards them: those of one portal that
// have ignore bits, or those without whose portal and match bits hash alike.
type bucket struct {
	mu      sync.Mutex
	serial  slots.Serial
	buffers slots.Table[Buffer]
	loose   list.List[Buffer]
	exact   map[key]list.List[Buffer]
	_       [24]byte // fills two cache lines, so that buckets share none
	recent  *Buffer  // the first of the list in exact that was last searched, or nil
}

type key struct {
	bits   uint64
	portal uint64 // as wide as bits, so that the key hashes as plain memory
}

func (k *bucket) link(b *Buffer, before bool) {
	buffers := k.listOf(b)
	if before {
		buffers.PushFront(&b.link, b)
	} else {
		buffers.PushBack(&b.link, b)
	}
	k.store(b, buffers)
}

func (k *bucket) unlink(b *Buffer) {
	buffers := k.listOf(b)
	buffers.Remove(&b.link)
	k.store(b, buffers)
}

func (k *bucket) listOf(b *Buffer) list.List[Buffer] {
	if b.IgnoreBits != 0 {
		return k.loose
	}
	return k.exact[key{b.MatchBits, uint64(b.Portal)}]
}

func (k *bucket) store(b *Buffer, buffers list.List[Buffer]) {
	k.recent = nil
	switch name := (key{b.MatchBits, uint64(b.Portal)}); {
	case b.IgnoreBits != 0:
		k.loose = buffers
	case buffers.Len() == 0:
		delete(k.exact, name)
	default:
		if k.exact == nil {
			k.exact = make(map[key]list.List[Buffer])
		}
		k.exact[name] = buffers
	}
}

// matchIn gives m to the first of the buffers that fits it. It needs their lock.
func (t *Table) matchIn(first *list.Link[Buffer], m *Message) Outcome {
	for link := first; link != nil; link = link.Next() {
		if b := link.Owner(); b.fits(m) {
			return t.take(b, m)
		}
	}
	return NoMatch
}

func (t *Table) matchExact(m *Message) Outcome {
	k := t.stripeOf(m.Header.Portal, m.Header.MatchBits).Load()
	if k == nil {
		return NoMatch
	}
	k.mu.Lock()
	h, outcome := m.Header, NoMatch
	if k.recent == nil || k.recent.MatchBits != h.MatchBits || k.recent.Portal != h.Portal {
		buffers := k.exact[key{h.MatchBits, uint64(h.Portal)}]
		k.recent = buffers.Front().Owner()
	}
	if k.recent != nil {
		outcome = t.matchIn(&k.recent.link, m)
	}
	k.mu.Unlock()
	return outcome
}

func (b *Buffer) exhausted() bool {
	return b.Threshold == 0 || b.MaxSize > 0 && b.offset+b.MaxSize > b.size
}

func (b *Buffer) fits(m *Message) bool {
	h := m.Header
	return (b.MatchBits^h.MatchBits)&^b.IgnoreBits == 0 &&
		(h.Type == wire.Put && b.Put || h.Type == wire.Get && b.Get) &&
		!b.exhausted() &&
		(b.From.PID == 0 || b.From.PID == h.SrcPID) &&
		(b.From.NID == wire.NID{} || b.From.NID == h.Src || m.Sender.Owns(b.From.NID))
}

// take gives m its part of a buffer that fits it.
func (t *Table) take(b *Buffer, m *Message) Outcome {
	h := m.Header
	offset, length := b.offset, int(h.PayloadLength)
	if h.Type == wire.Get {
		length = int(h.Length)
	}
	if b.ManageRemote {
		offset = int(h.Offset)
	}
	room := min(b.size-offset, wire.MTU)
	if b.MaxSize > 0 {
		room = min(room, b.MaxSize)
	}
	if room < 0 || length > room && !b.Truncate {
		return TooLong
	}
	length = min(length, room)
	b.offset = offset + length
	if b.Threshold > 0 {
		b.Threshold--
	}
	m.Offset, m.Length = offset, length
	if b.exhausted() && !b.Retain {
		t.detach(b)
	}
	return t.bind(b, m)
}
