package capture

import (
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/wire"
)

const (
	// maxWaiting bounds the requests that are remembered. One that is pushed
	// out counts as unanswered.
	maxWaiting = 1 << 16
	// maxSightings bounds the requests that share a key: the hops of one
	// message, or several messages from one buffer.
	maxSightings = 8
)

// pairKey is what a response repeats of its request.
type pairKey struct {
	asker wire.NID
	token wire.Handle
	kind  pairKind
}

type pairKind uint32

const (
	byHandle pairKind = iota // ACK and REPLY
	byCookie                 // GET_DONE
)

// pairer matches responses with requests.
type pairer struct {
	tally   *tally
	waiting recent[pairKey, []Request]
	// early holds the times of responses that came first, as they do when the
	// request is held up behind a hole in its stream.
	early   recent[pairKey, time.Time]
	matched Request
}

func (p *pairer) init(t *tally) {
	p.tally = t
	p.waiting = recent[pairKey, []Request]{limit: maxWaiting, forget: func(all [][]Request) { t.unanswered(slices.Concat(all...)) }}
	p.early.limit = maxWaiting / 4
}

func (p *pairer) observe(e *Event) {
	h := e.Header
	m, _ := e.Layer.(*O2IB)
	switch {
	case e.Cut:
	case m != nil && m.Type == O2IBGetReq:
		p.ask(e, pairKey{m.Src, wire.Handle{Interface: m.SrcStamp, Object: m.Cookie}, byCookie})
	case m != nil && m.Type == O2IBGetDone:
		p.answer(e, pairKey{m.Dst, wire.Handle{Interface: m.DstStamp, Object: m.Cookie}, byCookie})
	case h == nil:
	case h.Type == wire.Ack || h.Type == wire.Reply:
		p.answer(e, pairKey{h.Dst, h.Handle, byHandle})
	case h.Type == wire.Get || !h.Handle.IsNone():
		p.ask(e, pairKey{h.Src, h.Handle, byHandle})
	}
}

func (p *pairer) ask(e *Event, key pairKey) {
	if answered, ok := p.early.get(key); ok {
		p.early.remove(key)
		p.tally.peer(e.Header.Dst).responses.add(answered.Sub(e.Time))
	} else if pushedOut := p.remember(e, key); len(pushedOut) > 0 {
		p.tally.unanswered(pushedOut)
	}
}

func (p *pairer) answer(e *Event, key pairKey) {
	if p.match(e, key) {
		p.tally.peer(e.Request.Header.Dst).responses.add(e.Time.Sub(e.Request.Time))
	} else {
		p.early.put(key, e.Time)
	}
}

func (p *pairer) remember(e *Event, key pairKey) (pushedOut []Request) {
	sightings, _ := p.waiting.get(key)
	if len(sightings) == maxSightings {
		pushedOut, sightings = sightings[:1], sightings[1:]
	}
	p.waiting.put(key, append(sightings, Request{e.Time, e.Packet, *e.Header, e.From.Addr()}))
	return pushedOut
}

// match sets e.Request. A capture made on a router holds a request twice, so
// it prefers the one that came from where the response is going.
func (p *pairer) match(e *Event, key pairKey) bool {
	sightings, ok := p.waiting.get(key)
	if !ok {
		return false
	}
	i := max(0, slices.IndexFunc(sightings, func(r Request) bool { return r.hop == e.To.Addr() }))
	p.matched, e.Request = sightings[i], &p.matched
	if len(sightings) == 1 {
		p.waiting.remove(key)
	} else {
		p.waiting.put(key, slices.Delete(sightings, i, i+1))
	}
	return true
}
