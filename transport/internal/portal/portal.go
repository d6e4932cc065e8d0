// Package portal matches incoming PUTs and GETs to posted buffers, by the rules
// of kernel LNet. It holds no data and takes no lock.
package portal

import (
	"github.com/lnetgo/lnetgo/transport/internal/list"
	"github.com/lnetgo/lnetgo/wire"
)

// Entry is a match entry with the accounting of its memory descriptor. T is the
// owner's own record.
type Entry[T any] struct {
	Owner *T

	From                  wire.ProcessID // a zero NID or PID matches any
	MatchBits, IgnoreBits uint64
	Put, Get              bool
	ManageRemote          bool
	Truncate              bool
	Length                int
	MaxSize               int // zero for none
	Threshold             int // negative for unlimited

	offset int
	link   list.Link[Entry[T]]
}

// Exhausted reports that the entry can take no more messages.
func (e *Entry[T]) Exhausted() bool {
	return e.Threshold == 0 || e.MaxSize > 0 && e.offset+e.MaxSize > e.Length
}

// Sender knows the NIDs of the peer that sent a message.
type Sender interface {
	Owns(wire.NID) bool
}

// Outcome is the result of a search.
type Outcome uint8

// The outcomes.
const (
	None    Outcome = iota // no entry fits; a lazy portal may hold the message
	Matched                // the entry has taken the message
	Refused                // an entry fits but has no room, which ends the search
)

// Match is the part of an entry that a message takes.
type Match[T any] struct {
	Entry          *Entry[T]
	Offset, Length int
}

// Portal holds the entries of one portal. The zero value is empty.
type Portal[T any] struct {
	loose list.List[Entry[T]]            // those with ignore bits, which are tried first
	exact map[uint64]list.List[Entry[T]] // the others, by match bits
}

// Add puts e behind the entries like it, or before them.
func (p *Portal[T]) Add(e *Entry[T], before bool) {
	entries := p.listOf(e)
	if before {
		entries.PushFront(&e.link, e)
	} else {
		entries.PushBack(&e.link, e)
	}
	p.store(e, entries)
}

// Remove takes out e, which must be in p.
func (p *Portal[T]) Remove(e *Entry[T]) {
	entries := p.listOf(e)
	entries.Remove(&e.link)
	p.store(e, entries)
}

func (p *Portal[T]) listOf(e *Entry[T]) list.List[Entry[T]] {
	if e.IgnoreBits != 0 {
		return p.loose
	}
	return p.exact[e.MatchBits]
}

func (p *Portal[T]) store(e *Entry[T], entries list.List[Entry[T]]) {
	switch {
	case e.IgnoreBits != 0:
		p.loose = entries
	case entries.Len() == 0:
		delete(p.exact, e.MatchBits)
	default:
		if p.exact == nil {
			p.exact = make(map[uint64]list.List[Entry[T]])
		}
		p.exact[e.MatchBits] = entries
	}
}

// Match finds the first entry that fits a PUT or GET, and charges it.
func (p *Portal[T]) Match(h *wire.Header, sender Sender) (Match[T], Outcome) {
	e := firstFit(p.loose.Front(), h, sender)
	if e == nil {
		entries := p.exact[h.MatchBits]
		if e = firstFit(entries.Front(), h, sender); e == nil {
			return Match[T]{}, None
		}
	}
	return e.take(h)
}

func firstFit[T any](link *list.Link[Entry[T]], h *wire.Header, sender Sender) *Entry[T] {
	for ; link != nil; link = link.Next() {
		if e := link.Owner(); e.fits(h, sender) {
			return e
		}
	}
	return nil
}

func (e *Entry[T]) fits(h *wire.Header, sender Sender) bool {
	return (e.MatchBits^h.MatchBits)&^e.IgnoreBits == 0 &&
		(h.Type == wire.Put && e.Put || h.Type == wire.Get && e.Get) &&
		!e.Exhausted() &&
		(e.From.PID == 0 || e.From.PID == h.SrcPID) &&
		(e.From.NID == wire.NID{} || e.From.NID == h.Src || sender.Owns(e.From.NID))
}

func (e *Entry[T]) take(h *wire.Header) (Match[T], Outcome) {
	offset, length := e.offset, int(h.PayloadLength)
	if h.Type == wire.Get {
		length = int(h.Length)
	}
	if e.ManageRemote {
		offset = int(h.Offset)
	}
	room := min(e.Length-offset, wire.MTU)
	if e.MaxSize > 0 {
		room = min(room, e.MaxSize)
	}
	if room < 0 || length > room && !e.Truncate {
		return Match[T]{}, Refused
	}
	length = min(length, room)
	e.offset = offset + length
	if e.Threshold > 0 {
		e.Threshold--
	}
	return Match[T]{e, offset, length}, Matched
}
